"""Assigns a node's keys to ordered bins.

`keys` and `bins` are padded int32 arrays. The padding of `keys` must hold copies of a real key (`pad_keys`).
"""

import numpy as np

from fastneighbors.core import simd
from fastneighbors.core.algorithms.sorting import RadixSortScratch, argsort_by_radix
from fastneighbors.core.arrays import Array
from fastneighbors.core.jit.decorators import as_int, inline

KEY_LANES = 16  # int32 keys per vector
MAX_KEY = 2**31 - 1
MAX_PAIRWISE_KEYS = 64  # Up to this count, comparing every pair of keys is faster than binning and refining.
MAX_BINS = 1024  # A two-class histogram then fits in the L1 cache.

# A bin loosens the bound on the gain by about its row count divided by sqrt(n_rows). This many bins per
# sqrt(n_rows) leave little to refine, and cost less to evaluate than to fill.
_BINS_PER_SQRT_ROWS = 6.0


@inline
def pad_keys(keys: Array, n_rows: int) -> None:
    simd.store(keys, n_rows, simd.splat(keys[0], KEY_LANES))


@inline
def assign_bins(
    keys: Array, n_rows: int, max_bins: int, sorter: RadixSortScratch | None, bins: Array
) -> tuple[int, bool]:
    """Fill `bins`. Return the last bin, and whether a bin may hold several distinct keys.

    The first and last bins each hold exactly one distinct key, so a last bin of 0 means that the keys are
    constant. With a `sorter`, no bin holds more than one distinct key, and `max_bins` may be exceeded.
    """
    min_key, max_key = _find_key_range(keys, n_rows)
    if max_key - min_key < min(n_rows, max_bins):
        for offset in range(0, n_rows, KEY_LANES):
            simd.store(bins, offset, simd.load(keys, offset, KEY_LANES) - min_key)
        return max_key - min_key, False
    if n_rows <= MAX_PAIRWISE_KEYS:
        return _rank_pairwise(keys, n_rows, bins), False
    if sorter is not None:
        return _rank_by_sorting(keys, n_rows, sorter, bins), False
    # A multiple of 4, so that the two halves fill whole histogram vectors.
    bins_per_half = min(int(_BINS_PER_SQRT_ROWS / 2 * np.sqrt(n_rows)) + 3, max_bins // 2) & -4
    _assign_tapered_bins(keys, n_rows, min_key, max_key, bins_per_half, bins)
    return 2 * bins_per_half - 1, True


@inline
def find_max_key(keys: Array, bins: Array, n_rows: int, last_bin: int) -> int:
    """Return the largest key in the bins up to and including `last_bin`."""
    max_keys = simd.splat(np.int32(0), KEY_LANES)
    for offset in range(0, n_rows, KEY_LANES):
        is_included = simd.load(bins, offset, KEY_LANES) <= last_bin
        max_keys = simd.maximum(max_keys, simd.where(is_included, simd.load(keys, offset, KEY_LANES), 0))
    return as_int(simd.reduce_max(max_keys))


@inline
def find_adjacent_rows(keys: Array, n_rows: int, split_key: int) -> tuple[int, int]:
    """Return the first index of `split_key` in `keys`, and the first index of the next larger key."""
    next_keys = simd.splat(np.int32(MAX_KEY), KEY_LANES)
    for offset in range(0, n_rows, KEY_LANES):
        vector = simd.load(keys, offset, KEY_LANES)
        next_keys = simd.where(vector > split_key, simd.minimum(next_keys, vector), next_keys)
    return _find_key(keys, split_key), _find_key(keys, as_int(simd.reduce_min(next_keys)))


@inline
def _find_key(keys: Array, key: int) -> int:
    """Return the first index of `key`, which must be present."""
    offset = 0
    while not simd.to_bitmask(simd.load(keys, offset, KEY_LANES) == key):
        offset += KEY_LANES
    return offset + simd.count_trailing_zeros(simd.to_bitmask(simd.load(keys, offset, KEY_LANES) == key))


@inline
def _rank_pairwise(keys: Array, n_rows: int, bins: Array) -> int:
    """Set each row's bin to the number of smaller keys, and return the last bin."""
    max_bins = simd.splat(np.int32(0), KEY_LANES)
    for offset in range(0, n_rows, KEY_LANES):
        vector = simd.load(keys, offset, KEY_LANES)
        n_smaller = simd.splat(np.int32(0), KEY_LANES)
        for other in range(n_rows):
            n_smaller -= (keys[other] - vector) >> 31  # The shifted sign bit is -1 or 0.
        simd.store(bins, offset, n_smaller)
        max_bins = simd.maximum(max_bins, n_smaller)
    return as_int(simd.reduce_max(max_bins))


@inline
def _rank_by_sorting(keys: Array, n_rows: int, sorter: RadixSortScratch, bins: Array) -> int:
    """Set each row's bin to the number of smaller distinct keys, and return the last bin."""
    argsort_by_radix(sorter, keys, n_rows)
    order = sorter.order
    rank = 0
    for i in range(n_rows):
        rank += i > 0 and keys[order[i]] != keys[order[i - 1]]
        bins[order[i]] = rank
    simd.store(bins, n_rows, simd.splat(bins[0], KEY_LANES))
    return rank


@inline
def _find_key_range(keys: Array, n_rows: int) -> tuple[int, int]:
    min_keys = max_keys = simd.load(keys, 0, KEY_LANES)
    for offset in range(KEY_LANES, n_rows, KEY_LANES):
        vector = simd.load(keys, offset, KEY_LANES)
        min_keys = simd.minimum(min_keys, vector)
        max_keys = simd.maximum(max_keys, vector)
    return as_int(simd.reduce_min(min_keys)), as_int(simd.reduce_max(max_keys))


@inline
def _assign_tapered_bins(
    keys: Array, n_rows: int, min_key: int, max_key: int, bins_per_half: int, bins: Array
) -> None:
    """Assign bins that narrow toward both ends of the key range, where one row changes the gain the most.

    A key's distance in bins from the nearer end grows as the square root of its distance in keys.
    """
    scale = 2.0 * (bins_per_half - 1) * (bins_per_half - 1) / (max_key - min_key)
    for offset in range(0, n_rows, KEY_LANES):
        vector = simd.load(keys, offset, KEY_LANES)
        above_min = vector - min_key
        below_max = max_key - vector
        key_distance = simd.minimum(above_min, below_max)
        root = simd.convert(simd.sqrt(simd.convert(key_distance, np.float32) * scale), np.int32)
        # Only the extreme key gets distance 0.
        bin_distance = simd.minimum(root + simd.minimum(key_distance, 1), bins_per_half - 1)
        row_bins = simd.where(above_min <= below_max, bin_distance, 2 * bins_per_half - 1 - bin_distance)
        simd.store(bins, offset, row_bins)
