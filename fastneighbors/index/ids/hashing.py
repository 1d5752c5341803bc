"""An open-addressing hash table over `EncodedIds`, with linear probing.

The table is an int32 array of *slots*, each of which is `EMPTY_SLOT` or the index of an id. Its length is a
power of two, and at least half of the slots are empty. If an id repeats, its slot has the highest index.
Files store the slots, so the hash function is part of the file format.
"""

import numpy as np

from fastneighbors.core import simd
from fastneighbors.core.algorithms.random import mix_bits
from fastneighbors.core.arrays import Array
from fastneighbors.core.jit.decorators import as_int, inline, kernel
from fastneighbors.index.ids.encoding import EncodedIds, get_string_range

EMPTY_SLOT = -1

_IDS_PER_CALL = 1 << 20  # Python handles Ctrl-C between kernel calls.
_IDS_PER_BLOCK = 32  # The cache misses of this many lookups overlap.
# The parameters of 64-bit FNV-1a (Fowler, Noll and Vo).
_FNV_OFFSET_BASIS = 0xCBF29CE484222325
_FNV_PRIME = 0x100000001B3


def count_slots(n_ids: int) -> int:
    """Return the length of the smallest table that can hold `n_ids`."""
    return 1 << max(2 * n_ids - 1, 0).bit_length()


def allocate_slots(capacity: int) -> tuple[Array, Array]:
    """Return the arguments `slots` and `previous` of `insert_ids`, for up to `capacity` ids."""
    return np.full(count_slots(capacity), EMPTY_SLOT, np.int32), np.full(capacity, -1, np.int32)


def insert_ids(ids: EncodedIds, start: int, stop: int, slots: Array, previous: Array) -> None:
    """Insert the ids in [start, stop). Set `previous[i]` to the last earlier index of id `i`, or to -1."""
    for first in range(start, stop, _IDS_PER_CALL):
        _insert_ids(*ids, first, min(first + _IDS_PER_CALL, stop), slots, previous)


def find_ids(ids: EncodedIds, slots: Array, queries: EncodedIds) -> Array:
    """Return the highest index in `ids` of each of `queries`, or -1. `slots` must be read-only."""
    n_queries = len(queries.values)
    indices = np.empty(n_queries, np.int64)
    for first in range(0, n_queries, _IDS_PER_CALL):
        _find_ids(*ids, slots, *queries, first, min(first + _IDS_PER_CALL, n_queries), indices)
    return indices


@inline
def _compute_first_slot(values: Array, text: Array, index: int, n_slots: int) -> int:
    """Return the slot at which the probes for the id at `index` start."""
    bits = np.uint64(values[index])
    if len(text):
        bits = np.uint64(_FNV_OFFSET_BASIS)
        for byte in text[get_string_range(values, index)]:
            bits = (bits ^ np.uint64(byte)) * np.uint64(_FNV_PRIME)
    return as_int(mix_bits(bits)) & (n_slots - 1)


@inline
def _find_slot(
    values: Array,
    text: Array,
    slots: Array,
    slot: int,
    query_values: Array,
    query_text: Array,
    query_index: int,
) -> int:
    """Probe from `slot`. Return the slot that holds the query, or else the empty one that would hold it."""
    mask = len(slots) - 1
    if not len(query_text):
        while slots[slot] != EMPTY_SLOT and values[slots[slot]] != query_values[query_index]:
            slot = (slot + 1) & mask
        return slot
    string = query_text[get_string_range(query_values, query_index)]
    while slots[slot] != EMPTY_SLOT and not _are_equal(text[get_string_range(values, slots[slot])], string):
        slot = (slot + 1) & mask
    return slot


@inline
def _are_equal(first: Array, second: Array) -> bool:
    if len(first) != len(second):
        return False
    offset = 0
    while offset < len(first) and first[offset] == second[offset]:
        offset += 1
    return offset == len(first)


@kernel
def _insert_ids(values: Array, text: Array, start: int, stop: int, slots: Array, previous: Array) -> None:
    """Insert the ids in [start, stop) of an `EncodedIds`. `previous` is int32, of length at least `stop`."""
    for index in range(start, stop):
        slot = _compute_first_slot(values, text, index, len(slots))
        slot = _find_slot(values, text, slots, slot, values, text, index)
        previous[index] = slots[slot]
        slots[slot] = index


@kernel
def _find_ids(
    values: Array,
    text: Array,
    slots: Array,
    query_values: Array,
    query_text: Array,
    start: int,
    stop: int,
    out: Array,
) -> None:
    """Look up the queries in [start, stop) of an `EncodedIds`. `out` is int64[n_queries]."""
    for block_start in range(start, stop, _IDS_PER_BLOCK):
        block = range(block_start, min(block_start + _IDS_PER_BLOCK, stop))
        # Each pass prefetches what the next one reads for the first probe.
        for index in block:
            out[index] = _compute_first_slot(query_values, query_text, index, len(slots))
            simd.prefetch(slots, out[index])
        for index in block:
            simd.prefetch(values, max(slots[out[index]], 0))
        for index in block:
            entry = slots[out[index]]
            if len(text) and entry > 0:
                simd.prefetch(text, values[entry - 1])
        for index in block:
            out[index] = slots[_find_slot(values, text, slots, out[index], query_values, query_text, index)]
