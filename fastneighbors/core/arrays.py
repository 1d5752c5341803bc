"""The array type, aligned allocation, and the division of a range into chunks."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

type Array = NDArray[Any]

CACHE_LINE = 64  # bytes

_MIN_REALIGNED_BYTES = 1 << 16
_GOLDEN_RATIO_32 = 0x9E3779B9  # 2**32 divided by the golden ratio


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Return an uninitialized C-contiguous array that starts on a cache line."""
    return _allocate_on_cache_line(np.empty, shape, dtype)


def allocate_aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Return a C-contiguous array of zeros that starts on a cache line."""
    return _allocate_on_cache_line(np.zeros, shape, dtype)


def _allocate_on_cache_line(
    allocate: Callable[..., Array], shape: tuple[int, ...], dtype: DTypeLike
) -> Array:
    """Align the array, so that a vector load of one cache line does not straddle two."""
    n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = allocate(n_bytes + CACHE_LINE, np.uint8)
    offset = -buffer.ctypes.data % CACHE_LINE
    return buffer[offset : offset + n_bytes].view(dtype).reshape(shape)


def realign_arrays(item: Any) -> Any:
    """Return an unpickled array, or a NamedTuple of arrays, with large arrays copied to aligned memory.

    The new allocation also lets a large array use huge pages. Read-only arrays, such as memory maps, are not
    copied.
    """
    if isinstance(item, tuple) and hasattr(item, "_make"):
        return item._make(map(realign_arrays, item))
    if not isinstance(item, np.ndarray) or not item.flags.writeable or item.nbytes < _MIN_REALIGNED_BYTES:
        return item
    copy = allocate_aligned(item.shape, item.dtype)
    copy[...] = item
    return copy


def as_read_only(array: Array) -> Array:
    """Return a read-only view. Kernels receive user data only in this form, so they compile once for it."""
    view = array.view()
    view.setflags(write=False)
    return view


def count_bytes(root: object) -> int:
    """Return the total size of the distinct arrays in nested tuples, lists and dataclasses."""
    bytes_by_address = {}
    pending = [root]
    while pending:
        item = pending.pop()
        if isinstance(item, np.ndarray):
            bytes_by_address[item.ctypes.data] = item.nbytes
        elif isinstance(item, tuple | list):
            pending.extend(item)
        elif dataclasses.is_dataclass(item):
            pending.extend(vars(item).values())
    return sum(bytes_by_address.values())


def make_chunks(n_items: int, chunk_size: int) -> list[slice]:
    """Return consecutive slices of at most `chunk_size` items that cover `range(n_items)`."""
    chunk_size = max(chunk_size, 1)
    return [slice(start, min(start + chunk_size, n_items)) for start in range(0, n_items, chunk_size)]


def make_balanced_chunks(n_items: int, max_size: int, n_threads: int) -> list[slice]:
    """Return slices of at most `max_size` items, sized to give each of `n_threads` threads equal work."""
    n_rounds = math.ceil(n_items / (max(max_size, 1) * n_threads))
    return make_chunks(n_items, math.ceil(n_items / max(n_rounds * n_threads, 1)))


def sample_evenly(n_rows: int, n_samples: int) -> Array:
    """Return `n_samples` evenly spread row indices, which may repeat.

    They are the fractional parts of multiples of the golden ratio, so they do not alias with periodic rows.
    """
    fractions = np.arange(n_samples) * _GOLDEN_RATIO_32 & 0xFFFFFFFF  # in units of 2 ** -32
    return fractions * n_rows >> 32


def downcast_integers(integers: Array) -> Array:
    """Return `integers` in the smallest integer dtype that holds them all."""
    min_value = int(integers.min(initial=0))
    max_value = int(integers.max(initial=0))
    return integers.astype(
        np.min_scalar_type(min(min_value, -max_value - 1) if min_value < 0 else max_value), copy=False
    )
