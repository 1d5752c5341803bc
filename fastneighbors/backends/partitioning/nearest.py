"""The nearest targets of each query within the same partition, by a register-tiled matrix product.

Each vector lane holds one query, and keeps its nearest targets sorted by a network of minima and maxima, so
the selection has no branch. It compares *keys*: the bits of a squared distance as a float32, with the
target's index in its partition in place of the lowest bits.
"""

import itertools
from typing import NamedTuple

import numpy as np

from fastneighbors.backends.partitioning.points import Points
from fastneighbors.core import simd
from fastneighbors.core.arrays import Array, allocate_aligned
from fastneighbors.core.jit.decorators import as_int, inline, kernel
from fastneighbors.core.parallel.pool import Job

MAX_TARGETS = 1 << 10  # in one partition
TILE_TARGETS = 4

_QUERY_LANES = 32 if simd.HAS_AVX512 else 16
_INDEX_MASK = MAX_TARGETS - 1
_EMPTY_KEY = 0x7F800000  # infinity
_WORK_PER_TASK = 1 << 26  # pairs of columns, over all pairs of points: under a millisecond
_OVERHEAD_PAIRS = 16  # The selection takes about as long as this many more pairs of columns.
_ONE_GROUP = np.zeros(1, np.int64)


class Partitions(NamedTuple):
    """Sets of points. Set `i` is `members[offsets[i] : offsets[i + 1]]`."""

    members: Array  # int32
    offsets: Array  # int64[n_partitions + 1]

    @classmethod
    def from_sizes(cls, members: Array, sizes: Array) -> Partitions:
        return cls(members=members, offsets=np.concatenate([[0], sizes], dtype=np.int64).cumsum())

    @property
    def sizes(self) -> Array:
        return np.diff(self.offsets)

    def select_partitions(self, is_selected: Array) -> Partitions:
        return Partitions.from_sizes(self.members[is_selected.repeat(self.sizes)], self.sizes[is_selected])


class _Search(NamedTuple):
    queries: Partitions
    targets: Partitions  # as many partitions as `queries` has
    labels: Array  # int32[len(targets.members)]: what to report for each target
    excludes_self: bool
    k: int  # for each group
    tile_groups: Array  # int64: the group of each tile of targets, repeated cyclically
    nearest: Array  # int32[len(queries.members), n_groups * k]: labels, or -1
    distances: Array  # float32, with the shape of `nearest`


class _Scratch(NamedTuple):
    panel: Array  # int32[n_pairs, _QUERY_LANES]: the transposed queries
    squared_norms: Array  # int32[_QUERY_LANES]
    excluded_points: Array  # int32[_QUERY_LANES]
    keys: Array  # int32[n_groups * k, _QUERY_LANES], increasing within each group


def find_nearest_members(
    points: Points, partitions: Partitions, k: int, job: Job, tile_groups: Array = _ONE_GROUP
) -> tuple[Array, Array]:
    """Return each member's `k` nearest other points in its partition, and their squared distances.

    They are int32 and float32[member, k], nearest first, and padded with -1 and inf. Distances are truncated
    to 14 significant bits.

    `tile_groups` divides each partition into groups, and the result then has `k` columns for each group.
    Member `i` of a partition is in group `tile_groups[i // TILE_TARGETS % len(tile_groups)]`.
    """
    return _run_search(points, partitions, partitions, partitions.members, True, k, tile_groups, job)


def find_nearest_leaders(
    points: Points, partitions: Partitions, leaders: Partitions, k: int, job: Job
) -> Array:
    """Return int32[member, k]: the nearest leaders of its partition, as indices into `leaders.members`."""
    labels = np.arange(len(leaders.members), dtype=np.int32)
    return _run_search(points, partitions, leaders, labels, False, k, _ONE_GROUP, job)[0]


def _run_search(
    points: Points,
    queries: Partitions,
    targets: Partitions,
    labels: Array,
    excludes_self: bool,
    k: int,
    tile_groups: Array,
    job: Job,
) -> tuple[Array, Array]:
    n_results = (int(tile_groups.max()) + 1) * k
    nearest = np.empty((len(queries.members), n_results), np.int32)
    distances = np.empty(nearest.shape, np.float32)
    search = _Search(queries, targets, labels, excludes_self, k, tile_groups, nearest, distances)

    def search_range(bounds: tuple[int, int]) -> None:
        scratch = _Scratch(
            panel=allocate_aligned((points.n_pairs, _QUERY_LANES), np.int32),
            squared_norms=np.empty(_QUERY_LANES, np.int32),
            excluded_points=np.empty(_QUERY_LANES, np.int32),
            keys=allocate_aligned((n_results, _QUERY_LANES), np.int32),
        )
        first_partition = int(queries.offsets.searchsorted(bounds[0], side="right")) - 1
        _search_queries(points, search, first_partition, bounds[0], bounds[1], scratch)

    work = queries.sizes * (targets.sizes + _QUERY_LANES) * (points.n_pairs + _OVERHEAD_PAIRS)
    work_offsets = np.concatenate([[0], work.cumsum()])
    task_offsets = np.linspace(0, work_offsets[-1], work_offsets[-1] // _WORK_PER_TASK + 2)
    query_offsets = np.interp(task_offsets, work_offsets, queries.offsets).round().astype(np.int64)
    job.run(search_range, list(itertools.pairwise(query_offsets.tolist())))
    return nearest, distances


@kernel
def _search_queries(
    points: Points, search: _Search, partition: int, start: int, stop: int, scratch: _Scratch
) -> None:
    """Fill the results of `search.queries.members[start:stop]`, the first of which is in `partition`."""
    while start < stop:
        while search.queries.offsets[partition + 1] <= start:
            partition += 1
        panel_stop = min(start + _QUERY_LANES, search.queries.offsets[partition + 1], stop)
        first_target = search.targets.offsets[partition]
        targets = search.targets.members[first_target : search.targets.offsets[partition + 1]]
        _pack_panel(points, search.queries.members[start:panel_stop], search.excludes_self, scratch)
        scratch.keys[:] = _EMPTY_KEY
        cycle_index = 0
        for tile_start in range(0, len(targets), TILE_TARGETS):
            first_slot = search.tile_groups[cycle_index] * search.k
            _search_tile(points, targets, tile_start, first_slot, search.k, scratch)
            cycle_index = cycle_index + 1 if cycle_index + 1 < len(search.tile_groups) else 0
        for lane in range(panel_stop - start):
            query = np.uint64(start + lane)
            for slot in range(len(scratch.keys)):
                key = scratch.keys[slot, lane]
                target = np.uint64(first_target + (key & _INDEX_MASK))
                search.nearest[query, slot] = search.labels[target] if key < _EMPTY_KEY else -1
                search.distances[query, slot] = np.int32(key & ~_INDEX_MASK).view(np.float32)
        start = panel_stop


@inline
def _pack_panel(points: Points, queries: Array, excludes_self: bool, scratch: _Scratch) -> None:
    """The lanes past `queries` keep stale values, and their results are not read."""
    for lane in range(len(queries)):
        simd.prefetch_row(points.pairs, queries[min(lane + 4, len(queries) - 1)])
        query = np.uint64(queries[lane])
        scratch.squared_norms[lane] = points.squared_norms[query]
        scratch.excluded_points[lane] = queries[lane] if excludes_self else -1
        for pair in range(points.n_pairs):
            scratch.panel[pair, lane] = points.pairs[query, pair]


@inline
def _search_tile(
    points: Points, targets: Array, start: int, first_slot: int, k: int, scratch: _Scratch
) -> None:
    """Merge `targets[start : start + TILE_TARGETS]` into `scratch.keys[first_slot : first_slot + k]`."""
    last = len(targets) - 1
    pairs_0 = points.pairs[np.uint64(targets[np.uint64(start)])]
    pairs_1 = points.pairs[np.uint64(targets[np.uint64(min(start + 1, last))])]
    pairs_2 = points.pairs[np.uint64(targets[np.uint64(min(start + 2, last))])]
    pairs_3 = points.pairs[np.uint64(targets[np.uint64(min(start + 3, last))])]
    sums_0 = sums_1 = sums_2 = sums_3 = simd.splat(np.int32(0), _QUERY_LANES)
    for pair in range(points.n_pairs):
        queries = simd.load(scratch.panel, (pair, 0), _QUERY_LANES)
        sums_0 += simd.dot_int16_pairs(queries, pairs_0[pair])
        sums_1 += simd.dot_int16_pairs(queries, pairs_1[pair])
        sums_2 += simd.dot_int16_pairs(queries, pairs_2[pair])
        sums_3 += simd.dot_int16_pairs(queries, pairs_3[pair])
    keys_0 = _make_keys(points, targets, start, sums_0, scratch)
    keys_1 = _make_keys(points, targets, start + 1, sums_1, scratch)
    keys_2 = _make_keys(points, targets, start + 2, sums_2, scratch)
    keys_3 = _make_keys(points, targets, start + 3, sums_3, scratch)
    for slot in range(first_slot, first_slot + k):
        kept = simd.load(scratch.keys, (slot, 0), _QUERY_LANES)
        kept, keys_0 = simd.minimum(kept, keys_0), simd.maximum(kept, keys_0)
        kept, keys_1 = simd.minimum(kept, keys_1), simd.maximum(kept, keys_1)
        kept, keys_2 = simd.minimum(kept, keys_2), simd.maximum(kept, keys_2)
        kept, keys_3 = simd.minimum(kept, keys_3), simd.maximum(kept, keys_3)
        simd.store(scratch.keys, (slot, 0), kept)


@inline
def _make_keys(
    points: Points, targets: Array, index: int, products: simd.Vector, scratch: _Scratch
) -> simd.Vector:
    """Return the key of `targets[index]` for each query. It is empty if `index` is past the end."""
    if index >= len(targets):
        return simd.splat(np.int32(_EMPTY_KEY), _QUERY_LANES)
    target = as_int(targets[np.uint64(index)])
    norm_sums = simd.load(scratch.squared_norms, 0, _QUERY_LANES) + points.squared_norms[np.uint64(target)]
    distances = simd.convert(norm_sums - products - products, np.float32)
    keys = simd.reinterpret(distances, np.int32) & ~_INDEX_MASK | index
    return simd.where(simd.load(scratch.excluded_points, 0, _QUERY_LANES) == target, _EMPTY_KEY, keys)
