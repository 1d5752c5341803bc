"""Detection of identical rows, so that a search computes one distance for each group of them.

Rows are hashed into a table with linear probing, and rows with equal hashes are compared. Each group becomes
a linked list in increasing order of id: `first_ids` holds the heads, and `next_duplicate` the links.

A tagged hash is a uint64 with a row's hash in the high 32 bits and its id in the low 32 bits.

The hash is not `core.algorithms.hashing.hash_row`. That one mixes each value separately, so that it is
independent of dtype and sparsity. This one is vectorized, since rows are compared afterward and a weak hash
is enough. It also fixes the order of `first_ids`, on which the approximate backends' results depend.
"""

import math

import numpy as np

from fastneighbors.backends.common.stored_rows import StoredRows, store_rows
from fastneighbors.core import simd
from fastneighbors.core.algorithms.random import mix_bits
from fastneighbors.core.arrays import Array, as_read_only, make_chunks
from fastneighbors.core.data.table import Table
from fastneighbors.core.jit.decorators import as_int, inline, kernel
from fastneighbors.core.parallel.pool import Job
from fastneighbors.core.serialization.reader import FieldReader

_ID_BITS = 32
_ID_MASK = np.uint64((1 << _ID_BITS) - 1)
_EMPTY_BUCKET = ~np.uint64(0)
_MAX_EXTRA_BUCKETS = 1 << 15  # A lower load factor pays only while the hash table stays in the cache.
_PREFETCH_ROWS = 16
_VALUES_PER_COMPARISON = 1 << 16
_HASH_LANES = 8
_HASH_MULTIPLIER = 0x2C1B3C6D
# The sample has this many times sqrt(n_rows) rows. If each row had one duplicate, it would hold eight pairs.
_SAMPLE_SIZE_FACTOR = 4


def draw_duplicate_free_sample(table: Table) -> Array | None:
    """Return a random sample of the rows, or None if it contains duplicates.

    If it contains none, the table has too few duplicates to slow a search much.
    """
    n_sampled = min(_SAMPLE_SIZE_FACTOR * math.isqrt(len(table)), len(table))
    rows = table.read_rows(np.sort(np.random.default_rng(0).choice(len(table), n_sampled, replace=False)))
    tagged_hashes = np.empty(n_sampled, np.uint64)
    _hash_rows(rows, 0, tagged_hashes)
    first_ids, _ = _group_duplicates(rows, tagged_hashes, Job(1))
    return rows if len(first_ids) == n_sampled else None


def read_deduplicated_rows(table: Table, job: Job) -> tuple[StoredRows, Array, Array]:
    """Return a copy of all the rows, `first_ids` and `next_duplicate`.

    `first_ids` is int32[n_groups], the lowest id of each group of identical rows. `next_duplicate` is
    int32[n_rows], the next higher id in each row's group, or -1.

    `first_ids` is roughly in hash order. That shuffles sorted data, in which each scanned row would otherwise
    displace the previous one from a query's top k.
    """
    tagged_hashes = np.empty(len(table), np.uint64)

    def hash_block(block: Array, chunk: slice) -> None:
        _hash_rows(as_read_only(block), chunk.start, tagged_hashes[chunk])

    rows = store_rows(table, job, hash_block)
    return rows, *_group_duplicates(rows, tagged_hashes, job)


def find_first_duplicates(next_duplicate: Array) -> Array:
    """Return the first row of each row's group, by pointer jumping."""
    first_rows = np.arange(len(next_duplicate))
    has_next = next_duplicate >= 0
    first_rows[next_duplicate[has_next]] = np.flatnonzero(has_next)
    while not np.array_equal(earlier_rows := first_rows[first_rows], first_rows):
        first_rows = earlier_rows
    return first_rows


def read_duplicate_links(
    reader: FieldReader, first_ids_reader: FieldReader, first_ids: Array, n_rows: int
) -> Array:
    """Return a file's `next_duplicate`, whose lists from `first_ids` must cover each row once."""
    if reader.raw is None:
        next_duplicate = np.full(n_rows, -1, np.int32)
    else:
        next_duplicate = reader.read_ints((n_rows,), -1, n_rows - 1, np.int32)
    linked_rows = np.flatnonzero(next_duplicate >= 0)
    reader.check_condition((next_duplicate[linked_rows] > linked_rows).all(), "refer to later rows")
    is_covered = np.zeros(n_rows, bool)
    is_covered[first_ids] = True
    is_covered[next_duplicate[linked_rows]] = True
    first_ids_reader.check_condition(
        is_covered.all() and len(first_ids) + len(linked_rows) == n_rows,
        "list each row once, except for the duplicates of earlier rows",
    )
    return next_duplicate


def serialize_duplicate_links(next_duplicate: Array) -> Array | None:
    return next_duplicate if next_duplicate.max() >= 0 else None


def _group_duplicates(rows: StoredRows | Array, tagged_hashes: Array, job: Job) -> tuple[Array, Array]:
    """Return `first_ids` and `next_duplicate`.

    If a hash collision separates identical rows, they form two groups, which costs only speed.
    """
    buckets = np.full(2 * len(rows) + min(len(rows), _MAX_EXTRA_BUCKETS), _EMPTY_BUCKET)
    first_ids = np.empty(len(rows) + 1, np.int32)
    next_duplicate = np.full(len(rows), -1, np.int32)
    n_hashes = _link_equal_hashes(tagged_hashes, buckets, first_ids, next_duplicate)
    if n_hashes == len(rows):
        return first_ids[:n_hashes], next_duplicate
    linked_rows = np.flatnonzero(next_duplicate >= 0)
    is_collision = np.zeros(len(linked_rows), bool)

    def compare_rows(chunk: slice) -> None:
        is_different = rows[linked_rows[chunk]] != rows[next_duplicate[linked_rows[chunk]]]
        if is_different.any():
            is_collision[chunk] = is_different.any(axis=1)

    job.run(compare_rows, make_chunks(len(linked_rows), _VALUES_PER_COMPARISON // rows.shape[1]))
    colliding_rows = linked_rows[is_collision][::-1]
    first_ids = np.concatenate([next_duplicate[colliding_rows], first_ids[:n_hashes]])
    next_duplicate[colliding_rows] = -1
    return first_ids, next_duplicate


@kernel
def _hash_rows(rows: Array, first_id: int, tagged_hashes: Array) -> None:
    """Fill `tagged_hashes`, uint64[n_rows], from `rows`, float32 or float64[n_rows, n], without padding."""
    n_columns = rows.shape[1]
    lane_indices = simd.convert(simd.lane_indices(np.int32, _HASH_LANES), rows.dtype)
    # With equal seeds, swapping two lanes' columns would not change the hash. Square roots differ in both
    # 32-bit halves of a float64.
    seeds = _mix_lanes(simd.reinterpret(simd.sqrt(lane_indices + 0.5), np.int32))
    for row in range(len(rows)):
        lane_hashes = seeds
        for column in range(0, n_columns - _HASH_LANES + 1, _HASH_LANES):
            values = simd.load(rows, (row, column), _HASH_LANES) + 0.0  # Adding 0.0 turns -0.0 into 0.0.
            lane_hashes = _mix_lanes(lane_hashes + simd.reinterpret(values, np.int32))
        row_hash = np.uint64(as_int(simd.reduce_sum(_mix_lanes(_mix_lanes(lane_hashes)))))
        for column in range(n_columns - n_columns % _HASH_LANES, n_columns):
            row_hash = mix_bits(row_hash + np.float64(rows[row, column] + 0.0).view(np.uint64))
        tagged_hashes[row] = mix_bits(row_hash) & ~_ID_MASK | np.uint64(first_id + row)


@inline
def _mix_lanes(hashes: simd.Vector) -> simd.Vector:
    """Apply one xorshift-multiply round to each int32 lane."""
    return (hashes ^ hashes >> 16 & 0xFFFF) * _HASH_MULTIPLIER


@kernel
def _link_equal_hashes(tagged_hashes: Array, buckets: Array, first_ids: Array, next_duplicate: Array) -> int:
    """Fill `first_ids`, int32[n_rows + 1], and `next_duplicate`, int32[n_rows]. Return the number of hashes.

    `next_duplicate` must be -1, and `buckets`, uint64[> n_rows], must be _EMPTY_BUCKET. A bucket holds only
    the lowest row so far with its hash, so collisions do not lengthen the probe sequences.
    """
    n_groups = 0
    for row in range(len(tagged_hashes) - 1, -1, -1):
        simd.prefetch(
            buckets, _get_initial_bucket(tagged_hashes[np.uint64(max(row - _PREFETCH_ROWS, 0))], buckets)
        )
        tagged_hash = tagged_hashes[np.uint64(row)]
        bucket = _get_initial_bucket(tagged_hash, buckets)
        while buckets[bucket] != _EMPTY_BUCKET and buckets[bucket] ^ tagged_hash > _ID_MASK:
            bucket = np.uint64(as_int(bucket) + 1 if as_int(bucket) + 1 < len(buckets) else 0)
        displaced = buckets[bucket]
        buckets[bucket] = tagged_hash
        if displaced != _EMPTY_BUCKET:
            next_duplicate[row] = displaced & _ID_MASK
    for index in range(len(buckets)):  # The store is unconditional to avoid a branch, hence the extra entry.
        first_ids[np.uint64(n_groups)] = buckets[index] & _ID_MASK
        n_groups += buckets[index] != _EMPTY_BUCKET
    return n_groups


@inline
def _get_initial_bucket(tagged_hash: np.uint64, buckets: Array) -> np.uint64:
    return np.uint64(as_int(as_int(tagged_hash >> np.uint64(_ID_BITS)) * (len(buckets) * 2.0**-32)))
