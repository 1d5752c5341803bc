"""A buffer for the k nearest candidates so far, in the order of (distance, id).

Candidates are appended unsorted. A threshold, which is a (distance, id) pair, says which ones can no longer
be in the top k. When the buffer is full, it is compacted to about k candidates.

For k up to _MAX_K_WITH_KEYS, each candidate also gets an int32 key: its distance as a float32, with the low
bits replaced by its index in the buffer. Branch-free vector insertion keeps the lowest keys sorted. They
tighten the threshold after every push, and they give the final order except among near ties.

For a larger k, the threshold changes only during compaction, which uses a histogram of the distances.
"""

import math
from typing import NamedTuple

import numpy as np

from fastneighbors.backends.common.sorting import (
    fill_histogram,
    get_bucket,
    is_ordered_before,
    sort_by_insertion,
    sort_candidates,
)
from fastneighbors.core import simd
from fastneighbors.core.arrays import Array
from fastneighbors.core.jit.decorators import as_int, inline, noinline

MAX_CANDIDATES_PER_PUSH = 48  # After compaction, every buffer has space for these and one more.

_KEY_LANES = 16
_MAX_K_WITH_KEYS = 191  # For a larger k, shifting the keys for each candidate costs more than histograms do.
_MAX_INT32 = 2**31 - 1
_MIN_KEY = -(2**31)
_EMPTY_KEY = _MAX_INT32
_MIN_OVERFLOW_KEY = 0x7F000000  # Keys from here on represent distances that may not fit in a float32.
_ID_ACCEPTING_TIES = _MAX_INT32  # With this threshold id, a candidate at the threshold distance passes.
_ID_REJECTING_TIES = -1

# The header follows the candidates. These are offsets from index `capacity`.
_THRESHOLD_OFFSET = 0  # In both `distances` and `ids`.
_SIZE_OFFSET = 1  # In `ids` only.
_HEADER_LENGTH = 2


class TopKBuffer(NamedTuple):
    """One buffer, or an array of buffers if the arrays have leading axes (see `select_buffer`).

    A tuple is immutable, so the threshold and the size are stored in the arrays, which also hold the scratch
    space. Only the accessors below and `allocate_top_k` depend on that layout.
    """

    distances: Array  # float64: candidates[capacity], header, sorted output[capacity]
    ids: Array  # int32: candidates[capacity], header, sorted output[capacity], histogram[capacity]
    keys: Array  # int32[a multiple of _KEY_LANES above k], in increasing order. It is empty for a large k.
    k: int  # At least 1.
    capacity: int  # With keys, it is a power of two minus 1, and also the mask of a key's index bits.


def allocate_top_k(k: int, *shape: int) -> TopKBuffer:
    """Allocate one buffer, or an array of buffers with this `shape`. Call `reset_buffer` before each use.

    With `k=0`, the result is a placeholder for a radius search, and nothing may be pushed to it.
    """
    if 0 < k <= _MAX_K_WITH_KEYS:
        n_keys = k + _KEY_LANES - k % _KEY_LANES
        capacity = (1 << (2 * k + 40).bit_length()) - 1
    else:
        n_keys = 0
        capacity = k + k // 2 + 4
    n_buffers = math.prod(shape)
    n_distances = 2 * capacity + _HEADER_LENGTH
    n_ids = 3 * capacity + _HEADER_LENGTH
    # The allocator reuses one large block for the next call, but would return several to the system.
    words = np.empty(n_buffers * (2 * n_distances + n_ids + n_keys), np.int32)
    ids_start = n_buffers * 2 * n_distances
    keys_start = ids_start + n_buffers * n_ids
    return TopKBuffer(
        distances=words[:ids_start].view(np.float64).reshape(*shape, n_distances),
        ids=words[ids_start:keys_start].reshape(*shape, n_ids),
        keys=words[keys_start:].reshape(*shape, n_keys),
        k=max(k, 1),
        capacity=capacity,
    )


@inline
def select_buffer(buffers: TopKBuffer, index: int) -> TopKBuffer:
    """Return a view of an array of buffers at `index` on its first axis."""
    return TopKBuffer(
        distances=buffers.distances[index],
        ids=buffers.ids[index],
        keys=buffers.keys[index],
        k=buffers.k,
        capacity=buffers.capacity,
    )


@inline
def get_threshold(top_k: TopKBuffer) -> float:
    """Return the threshold distance, beyond which no candidate can be a result."""
    return top_k.distances[np.uint64(top_k.capacity + _THRESHOLD_OFFSET)]


@inline
def _get_threshold_id(top_k: TopKBuffer) -> int:
    return top_k.ids[np.uint64(top_k.capacity + _THRESHOLD_OFFSET)]


@inline
def _set_threshold(top_k: TopKBuffer, distance: float, row_id: int) -> None:
    top_k.distances[np.uint64(top_k.capacity + _THRESHOLD_OFFSET)] = distance
    top_k.ids[np.uint64(top_k.capacity + _THRESHOLD_OFFSET)] = row_id


@inline
def _get_size(top_k: TopKBuffer) -> int:
    return as_int(top_k.ids[np.uint64(top_k.capacity + _SIZE_OFFSET)])


@inline
def _set_size(top_k: TopKBuffer, size: int) -> None:
    top_k.ids[np.uint64(top_k.capacity + _SIZE_OFFSET)] = size


@inline
def _get_output_arrays(top_k: TopKBuffer) -> tuple[Array, Array]:
    start = top_k.capacity + _HEADER_LENGTH
    return top_k.distances[start:], top_k.ids[start:]


@inline
def _get_histogram_start(top_k: TopKBuffer) -> int:
    """Return the index of the histogram in `ids`."""
    return 2 * top_k.capacity + _HEADER_LENGTH


@inline
def reset_buffer(top_k: TopKBuffer, distance_bound: float) -> None:
    """Empty the buffer. Only candidates strictly nearer than `distance_bound` pass the threshold."""
    _set_threshold(top_k, distance_bound, _ID_REJECTING_TIES)
    _set_size(top_k, 0)
    for start in range(0, len(top_k.keys), _KEY_LANES):
        simd.store(top_k.keys, start, simd.splat(np.int32(_EMPTY_KEY), _KEY_LANES))


@inline
def passes_threshold(top_k: TopKBuffer, distance: float, row_id: int) -> bool:
    """Return whether the candidate can still be in the top k."""
    return is_ordered_before(distance, row_id, get_threshold(top_k), _get_threshold_id(top_k))


@inline
def push_candidate(top_k: TopKBuffer, distance: float, row_id: int) -> None:
    """Add one candidate."""
    _reserve_capacity(top_k, 1)
    size = _get_size(top_k)
    _insert_key(top_k.keys, _store_candidate(top_k, size, distance, row_id))
    _set_size(top_k, size + 1)
    _update_threshold_from_keys(top_k)


@inline
def push_masked_candidates(top_k: TopKBuffer, lane_mask: int, distances: Array, ids: Array) -> None:
    """Add the candidates at the set bits of `lane_mask`, which number at most MAX_CANDIDATES_PER_PUSH."""
    _reserve_capacity(top_k, simd.count_set_bits(lane_mask) + 1)
    size = _get_size(top_k)
    if len(top_k.keys) == _KEY_LANES:  # The keys then stay in registers, which speeds a KD-tree query up.
        keys = simd.load(top_k.keys, 0, _KEY_LANES)
        while lane_mask:  # Each insertion waits for the previous one, so two are made at once.
            lane = np.uint64(simd.count_trailing_zeros(lane_mask))
            remaining_mask = lane_mask & lane_mask - 1
            has_second = remaining_mask != 0
            second_lane = np.uint64(
                simd.count_trailing_zeros(simd.select_scalar(has_second, remaining_mask, lane_mask))
            )
            lane_mask = remaining_mask & remaining_mask - 1
            key = _store_candidate(top_k, size, distances[lane], ids[lane])
            second_key = _store_candidate(top_k, size + 1, distances[second_lane], ids[second_lane])
            second_key = simd.select_scalar(has_second, second_key, _EMPTY_KEY)
            keys = _insert_two_keys(keys, min(key, second_key), max(key, second_key))
            size += 1 + has_second
        simd.store(top_k.keys, 0, keys)
    while lane_mask:
        lane = np.uint64(simd.count_trailing_zeros(lane_mask))
        lane_mask &= lane_mask - 1
        _insert_key(top_k.keys, _store_candidate(top_k, size, distances[lane], ids[lane]))
        size += 1
    _set_size(top_k, size)
    _update_threshold_from_keys(top_k)


@inline
def tighten_threshold(top_k: TopKBuffer) -> None:
    """Bring the threshold close to the k-th distance. With keys, it always is."""
    if not len(top_k.keys) and _get_size(top_k) > top_k.k:
        _compact_buffer(top_k)


@inline
def sort_top_k(top_k: TopKBuffer) -> tuple[Array, Array]:
    """Return the distances and ids of up to k candidates in sorted order, as views of the buffer."""
    tighten_threshold(top_k)
    return _write_sorted_output(top_k)


@inline
def _reserve_capacity(top_k: TopKBuffer, n_new: int) -> None:
    if _get_size(top_k) + n_new > top_k.capacity:
        _compact_buffer(top_k)


@inline
def _store_candidate(top_k: TopKBuffer, index: int, distance: float, row_id: int) -> int:
    """Store a candidate at `index`, and return its key."""
    top_k.distances[np.uint64(index)] = distance
    top_k.ids[np.uint64(index)] = row_id
    distance_bits = _convert_float_order(as_int(np.float32(distance).view(np.int32)))
    return (distance_bits & ~top_k.capacity) | index


@inline
def _convert_float_order(bits: int) -> int:
    """Map the bits of a float32 to an int32 with the same order. The function is its own inverse."""
    return bits ^ (bits >> 31 & _MAX_INT32)


@inline
def _update_threshold_from_keys(top_k: TopKBuffer) -> None:
    """Lower the threshold to just above every distance that the k-th key can represent."""
    if len(top_k.keys) and top_k.keys[np.uint64(top_k.k - 1)] < _MIN_OVERFLOW_KEY:
        next_key = (top_k.keys[np.uint64(top_k.k - 1)] | top_k.capacity) + 1
        bound = np.float64(np.int32(_convert_float_order(next_key)).view(np.float32))
        threshold = get_threshold(top_k)
        threshold_id = simd.select_scalar(bound < threshold, _ID_ACCEPTING_TIES, _get_threshold_id(top_k))
        _set_threshold(top_k, min(bound, threshold), threshold_id)


@inline
def _insert_key(keys: Array, key: int) -> None:
    """Insert `key` in order and drop the highest key, by `keys[i] = min(keys[i], max(keys[i - 1], key))`."""
    for start in range(len(keys) - _KEY_LANES, -1, -_KEY_LANES):
        previous_key = keys[np.uint64(start - 1)] if start else _MIN_KEY
        vector = simd.load(keys, start, _KEY_LANES)
        simd.store(keys, start, simd.minimum(vector, simd.maximum(simd.shift_in(previous_key, vector), key)))


@inline
def _insert_two_keys(keys: simd.Vector, lower_key: int, higher_key: int) -> simd.Vector:
    """Return one vector of sorted `keys` after both insertions."""
    shifted_once = simd.shift_in(_MIN_KEY, keys)
    is_first_lane = simd.lane_indices(np.int32, _KEY_LANES) == 0
    shifted_twice = simd.where(is_first_lane, _EMPTY_KEY, simd.shift_in(_MIN_KEY, shifted_once))
    with_lower_key = simd.minimum(keys, simd.maximum(shifted_once, lower_key))
    return simd.minimum(with_lower_key, simd.maximum(shifted_twice, higher_key))


@inline
def _write_sorted_output(top_k: TopKBuffer) -> tuple[Array, Array]:
    """Sort up to k candidates into the output arrays, and return views of them."""
    keys = top_k.keys
    index_mask = top_k.capacity
    size = _get_size(top_k)
    out_distances, out_ids = _get_output_arrays(top_k)
    n_results = min(size, top_k.k)
    # A candidate with the same rounded distance as the k-th may precede it in the exact order.
    n_sorted = n_results
    while (
        n_sorted < min(size, len(keys))
        and keys[np.uint64(n_sorted)] | index_mask == keys[top_k.k - 1] | index_mask
    ):
        n_sorted += 1
    if n_sorted < len(keys):  # The keys cover all such candidates.
        has_ties = False
        for rank in range(n_sorted):
            index = np.uint64(keys[rank] & index_mask)
            out_distances[rank] = top_k.distances[index]
            out_ids[rank] = top_k.ids[index]
            has_ties |= keys[rank] | index_mask == keys[rank + 1] | index_mask
        if has_ties:
            sort_by_insertion(out_distances, out_ids, n_sorted, 1)
    else:
        _sort_all_candidates(top_k)
    return out_distances[:n_results], out_ids[:n_results]


@noinline
def _sort_all_candidates(top_k: TopKBuffer) -> None:
    out_distances, out_ids = _get_output_arrays(top_k)
    histogram = top_k.ids[_get_histogram_start(top_k) :]
    sort_candidates(top_k.distances[: _get_size(top_k)], top_k.ids, out_distances, out_ids, histogram)


@noinline
def _compact_buffer(top_k: TopKBuffer) -> None:
    """Reduce a buffer of more than k candidates to k, or slightly more, and lower the threshold."""
    if not len(top_k.keys) and _try_compact_by_histogram(top_k):
        return
    distances, ids = _write_sorted_output(top_k)
    k = top_k.k
    if passes_threshold(top_k, distances[k - 1], ids[k - 1]):
        _set_threshold(top_k, distances[k - 1], ids[k - 1])
    top_k.keys[k:] = _EMPTY_KEY
    for rank in range(k):
        key = _store_candidate(top_k, rank, distances[rank], ids[rank])
        if len(top_k.keys):
            top_k.keys[rank] = key
    _set_size(top_k, k)


@inline
def _try_compact_by_histogram(top_k: TopKBuffer) -> bool:
    """Drop the buckets beyond that of the k-th candidate. Return False if that would keep too many."""
    distances = top_k.distances
    ids = top_k.ids
    size = _get_size(top_k)
    counts = ids[_get_histogram_start(top_k) :][: top_k.capacity // 2]
    min_distance, scale = fill_histogram(distances[:size], counts)
    n_kept = 0
    n_kept_buckets = 0
    while n_kept < top_k.k:
        n_kept += counts[n_kept_buckets]
        n_kept_buckets += 1
    if 2 * n_kept > top_k.k + top_k.capacity:
        return False

    out_index = np.uint64(0)
    for index in range(size):
        distance = distances[index]
        distances[out_index] = distance
        ids[out_index] = ids[index]
        out_index += np.uint64(get_bucket(distance, min_distance, scale) < np.uint64(n_kept_buckets))
    max_distance = min_distance
    for index in range(n_kept):
        max_distance = max(max_distance, distances[index])
    if max_distance < get_threshold(top_k):
        _set_threshold(top_k, max_distance, _ID_ACCEPTING_TIES)
    _set_size(top_k, n_kept)
    return True
