"""Counting sort of small non-negative integers, called from Python."""

import numpy as np

from fastneighbors.core.arrays import Array
from fastneighbors.core.jit.decorators import kernel


def argsort_by_counting(keys: Array) -> Array:
    """Return the stable argsort of small non-negative integers, as uint32."""
    return group_by_key(keys, int(keys.max(initial=0)) + 1)[0]


def group_by_key(keys: Array, n_buckets: int) -> tuple[Array, Array]:
    """Return the stable argsort of `keys`, integers in [0, n_buckets), and the offset of each bucket in it.

    Both are uint32. The indices with a given key are `sorted_indices[offsets[key] : offsets[key + 1]]`.
    """
    sorted_indices = np.empty(len(keys), np.uint32)
    offsets = np.zeros(n_buckets + 2, np.uint32)
    # The kernel leaves the end of each bucket, which is the start of the next one.
    _fill_buckets(keys, offsets[1:], sorted_indices)
    return sorted_indices, offsets[:-1]


@kernel
def _fill_buckets(keys: Array, offsets: Array, sorted_indices: Array) -> None:
    """Write the stable argsort of `keys`, integers in [0, n_buckets), to `sorted_indices`, uint32[len(keys)].

    `offsets` is uint32[n_buckets + 1] and must be zero. On return, `offsets[key]` is the end of that bucket.
    """
    for key in keys:
        offsets[key + 1] += 1
    for key in range(1, len(offsets)):
        offsets[key] += offsets[key - 1]
    for index, key in enumerate(keys):
        sorted_indices[offsets[key]] = index
        offsets[key] += 1
