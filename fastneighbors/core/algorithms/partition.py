"""In-place partition of several parallel arrays, with no unpredictable branch for each row.

`plan_partition_swaps` compares the keys a vector at a time, and pairs up the rows that are on the wrong side.
`apply_swaps` then exchanges only those pairs in each array. The partition is not stable.
"""

import numpy as np

from fastneighbors.core import simd
from fastneighbors.core.arrays import Array
from fastneighbors.core.jit.decorators import as_int, inline

MASK_LANES = 32  # The number of keys that are compared at a time. Key arrays need this much padding.


@inline
def make_lane_mask(count: int) -> int:
    """Return a bit mask of the first `min(count, MASK_LANES)` lanes."""
    return (1 << min(count, MASK_LANES)) - 1


@inline
def append_set_bits(mask: int, start: int, indices: Array, count: int) -> int:
    """Append `start + bit` for each set bit of `mask` to `indices[:count]`, and return the new count.

    `indices` is a 1-D integer array with capacity for them.
    """
    while mask:
        indices[np.uint64(count)] = start + simd.count_trailing_zeros(mask)
        mask &= mask - 1
        count += 1
    return count


@inline
def plan_partition_swaps(
    keys: Array, n_keys: int, threshold: float, is_reversed: bool, swap_indices: Array
) -> tuple[int, int]:
    """Plan the swaps that move the keys `<= threshold` to the left, or the other keys if `is_reversed`.

    `keys` is a 1-D numeric array, padded to `n_keys + MASK_LANES` elements. `swap_indices` is uint32[n_keys].
    Returns the size of the left side and `n_swaps`. Swap i exchanges the rows `swap_indices[i]` and
    `swap_indices[n_swaps + i]`.
    """
    n_left = 0
    n_misplaced = 0
    inversion_mask = -as_int(is_reversed)  # All ones if `is_reversed`.
    for start in range(0, n_keys, MASK_LANES):
        goes_left = _compare_keys(keys, start, threshold) ^ inversion_mask
        n_left += simd.count_set_bits(goes_left & make_lane_mask(n_keys - start))
    for start in range(0, n_left, MASK_LANES):
        goes_right = _compare_keys(keys, start, threshold) ^ ~inversion_mask
        misplaced = goes_right & make_lane_mask(n_left - start)
        n_misplaced = append_set_bits(misplaced, start, swap_indices, n_misplaced)
    for start in range(n_left, n_keys, MASK_LANES):
        goes_left = _compare_keys(keys, start, threshold) ^ inversion_mask
        misplaced = goes_left & make_lane_mask(n_keys - start)
        n_misplaced = append_set_bits(misplaced, start, swap_indices, n_misplaced)
    return n_left, n_misplaced // 2


@inline
def _compare_keys(keys: Array, start: int, threshold: float) -> int:
    """Return the bit mask of `keys[start : start + MASK_LANES] <= threshold`."""
    return simd.to_bitmask(simd.load(keys, start, MASK_LANES) <= threshold)


@inline
def apply_swaps(values: Array, swap_indices: Array, n_swaps: int) -> None:
    """Apply the swaps that `plan_partition_swaps` has planned to the 1-D array `values`."""
    right_indices = swap_indices[n_swaps:]
    for swap in range(n_swaps):
        left = swap_indices[swap]
        right = right_indices[swap]
        values[left], values[right] = values[right], values[left]
