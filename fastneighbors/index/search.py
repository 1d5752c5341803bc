"""The search of a snapshot: splits the queries into batches, and visits each segment."""

import copy
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastneighbors.backends.all_points.search import find_all_neighbors, plan_all_points
from fastneighbors.backends.base import (
    EMPTY_INDICES,
    RESULT_BYTES,
    Neighbors,
    RadiusResults,
    SearchRequest,
    SearchResults,
)
from fastneighbors.backends.registry import Brute, resolve_query_recall
from fastneighbors.core.arrays import Array, as_read_only, make_balanced_chunks, make_chunks
from fastneighbors.core.data.gathered_rows import GatheredRows
from fastneighbors.core.data.table import Table, wrap_rows
from fastneighbors.core.jit.decorators import kernel
from fastneighbors.core.parallel.pool import Job
from fastneighbors.index.exclusion import Exclusions
from fastneighbors.index.radius_search import (
    MIN_BUFFER_BYTES_PER_QUERY,
    BatchSearch,
    check_estimated_matches,
    collect_matches,
)
from fastneighbors.index.snapshot import Segment, Snapshot

_BATCH_BYTES = 1 << 24  # the working memory of one batch of queries
_ELEMENTS_PER_TASK = 1 << 17  # for the tasks that only copy or convert arrays
_COUNT_BYTES_PER_QUERY = 32  # the radius, count, start and stop in `RadiusResults`
# The number of additional neighbors with which a search with exclusions starts. Exact search is hardly slower
# for more, whereas approximate search is.
_EXACT_EXTRA_NEIGHBORS = 128
_APPROXIMATE_EXTRA_NEIGHBORS = 16
_EXTRA_NEIGHBORS_GROWTH = 4
_MIN_REORDERED_FRACTION = 1 / 16  # Fewer of the rows, as queries, gain too little from the searcher's order.


class Queries(NamedTuple):
    table: Table  # already transformed by the metric
    excluded_positions: Array = EMPTY_INDICES  # int32[n_queries] if the queries are indexed rows, or empty

    def select_queries(self, indices: Array) -> Queries:
        """Return a lazy view of the queries at `indices`."""
        table = self.table
        rows = GatheredRows([0], lambda _, rows: table.read_rows(rows), indices, table.n_columns, table.dtype)
        excluded = self.excluded_positions[indices] if len(self.excluded_positions) else EMPTY_INDICES
        return Queries(table=wrap_rows(rows), excluded_positions=excluded)


def make_self_queries(snapshot: Snapshot, positions: Array) -> Queries:
    """Return the rows at `positions` as queries, each of which excludes itself."""
    return Queries(table=snapshot.gather_rows(positions), excluded_positions=positions.astype(np.int32))


class Search:
    """The state of one search call: the segments to visit, and the conversion of their results.

    The metric has multiplied the rows by `2**scale_exponent`. `is_allowed` is a mask by position that is
    false for removed rows, or None to allow all live rows. `recall` overrides the index's target. Results
    hold positions, which the caller converts to ids.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        scale_exponent: int,
        is_allowed: Array | None,
        n_queries: int,
        job: Job,
        recall: float | None = None,
    ) -> None:
        self._recall = resolve_query_recall(snapshot.backend, recall)
        self._is_filtered = is_allowed is not None
        self._snapshot = snapshot
        self._scale_exponent = scale_exponent
        self._job = job
        self._segments = snapshot.segments
        self._visibility_threshold = snapshot.visibility_threshold
        self._eligible_fraction = len(snapshot) / max(snapshot.n_positions, 1)
        self._subset_positions: Array | None = None  # set if the allowed rows have their own searcher
        if is_allowed is not None:
            self._apply_filter(is_allowed, n_queries)

    def find_neighbors(self, queries: Queries, k: int, exclusions: Exclusions | None = None) -> Neighbors:
        if exclusions is not None:
            return self._find_remaining_neighbors(queries, k, exclusions)
        n_queries = len(queries.table)
        neighbors = Neighbors.allocate_results(n_queries, k)
        batch_size = self._get_batch_size(0)
        if n_queries <= batch_size:
            self._fill_neighbors(queries, slice(0, n_queries), neighbors)
        else:
            for batch in make_chunks(n_queries, batch_size):
                self._fill_neighbors(queries, batch, neighbors.select_queries(batch))
        return neighbors

    def iter_neighbor_batches(self, queries: Queries, k: int) -> Iterator[tuple[slice, Neighbors]]:
        for batch in make_chunks(len(queries.table), self._get_batch_size(RESULT_BYTES * k)):
            neighbors = Neighbors.allocate_results(batch.stop - batch.start, k)
            self._fill_neighbors(queries, batch, neighbors)
            yield batch, neighbors

    def find_self_neighbors(self, k: int, include_self: bool, exclusions: Exclusions | None) -> Neighbors:
        """Return the neighbors of all live rows. With `include_self`, each row is the first of its `k`."""
        positions = self._snapshot.get_live_positions()

        def find_other_rows(count: int) -> Neighbors:
            if exclusions is not None:
                return self.find_neighbors(make_self_queries(self._snapshot, positions), count, exclusions)
            neighbors = self.find_all_neighbors(count, excludes_self=True)
            return neighbors or self.find_neighbors_by_position(positions, count)

        if not include_self:
            return find_other_rows(k)
        neighbors = Neighbors.allocate_results(len(positions), k)
        neighbors.distances[:, 0] = 0.0
        neighbors.ids[:, 0] = positions
        if k > 1:
            others = find_other_rows(k - 1)
            neighbors.distances[:, 1:] = others.distances
            neighbors.ids[:, 1:] = others.ids
        return neighbors

    def find_all_neighbors(self, k: int, excludes_self: bool) -> Neighbors | None:
        """Return approximate neighbors of all live rows, or None if they should be ordinary queries."""
        snapshot = self._snapshot
        searcher = snapshot.main_searcher
        shape = len(snapshot), snapshot.n_columns
        plan = plan_all_points(snapshot.backend, searcher, shape, k, excludes_self, self._recall)
        if plan is None or self._is_filtered:
            return None
        positions = snapshot.get_live_positions()
        if snapshot.n_removed or len(snapshot.segments) > 1:
            rows = snapshot.gather_rows(positions)
            searcher = Brute().build_searcher(rows, snapshot.distance_kernel, self._job.without_progress())
        neighbors = find_all_neighbors(searcher, plan, self._job)
        if neighbors is not None:
            if snapshot.n_removed:
                positions.take(neighbors.ids, out=neighbors.ids, mode="clip")
            self._convert_results(neighbors.distances, neighbors.ids)
        return neighbors

    def find_neighbors_by_position(self, positions: Array, k: int) -> Neighbors:
        """Return the neighbors of the rows at the distinct `positions`, excluding each row itself.

        The rows are searched in the order in which the searchers have the best locality.
        """
        snapshot = self._snapshot
        if len(positions) < _MIN_REORDERED_FRACTION * snapshot.n_positions:
            return self.find_neighbors(make_self_queries(snapshot, positions), k)
        neighbors = Neighbors.allocate_results(len(positions), k)
        output_indices = np.full(snapshot.n_positions, -1, np.int32)
        output_indices[positions] = np.arange(len(positions), dtype=np.int32)
        order = np.concatenate(
            [segment.first_position + segment.searcher.get_search_order() for segment in snapshot.segments]
        )
        order = order[output_indices[order] >= 0]
        for batch, batch_neighbors in self.iter_neighbor_batches(make_self_queries(snapshot, order), k):
            _scatter_neighbors(batch_neighbors, output_indices[order[batch]], neighbors, self._job)
        return neighbors

    def count_within_radius(self, queries: Queries, radii: Array) -> Array:
        counts = np.empty(len(radii), np.int64)
        for batch in make_chunks(len(radii), self._get_batch_size(_COUNT_BYTES_PER_QUERY)):
            request = self._make_request(queries, batch)
            counts[batch] = self._search_radius(request, radii[batch], 0, self._job).counts
        return counts

    def find_within_radius(self, queries: Queries, radii: Array) -> tuple[Array, Array, Array]:
        def prepare_batch(batch: slice) -> BatchSearch:
            request = self._make_request(queries, batch)
            return lambda selection, capacity, job: self._search_radius(
                request.select_queries(selection), radii[batch][selection], capacity, job
            )

        def count_matches(indices: Array) -> Array:
            request = self._make_request(queries.select_queries(indices), slice(0, len(indices)))
            return self._search_radius(request, radii[indices], 0, self._job.without_progress()).counts

        max_batch_size = self._get_batch_size(MIN_BUFFER_BYTES_PER_QUERY)
        n_rows = self._snapshot.n_positions
        check_estimated_matches(len(radii), max_batch_size, n_rows, count_matches)
        distances, positions, offsets = collect_matches(
            len(radii), max_batch_size, n_rows, prepare_batch, self._job
        )
        self._convert_results(distances, positions)
        return distances, positions, offsets

    def _find_remaining_neighbors(self, queries: Queries, k: int, exclusions: Exclusions) -> Neighbors:
        """Return the `k` nearest of the rows that `exclusions` leaves to each query.

        It searches for more than `k` rows and drops the excluded ones. Queries that are left with fewer than
        `k` are repeated with a growing number, so a long list costs time only if its rows are near.
        """
        neighbors = Neighbors.allocate_results(len(queries.table), k)
        is_approximate = self._snapshot.main_searcher.is_approximate(k, self._recall)
        max_extra = max(k, _APPROXIMATE_EXTRA_NEIGHBORS if is_approximate else _EXACT_EXTRA_NEIGHBORS)
        pending = np.arange(len(queries.table))
        search = self
        while len(pending):
            max_count = int(exclusions.counts[pending].max())
            depth = k + min(max_count, max_extra)
            if is_approximate:
                # All the neighbors that the search misses may be among the k that remain.
                target = self._recall or getattr(self._snapshot.backend, "recall", 1.0)
                search = copy.copy(search)
                search._recall = 1 - (1 - target) * k / depth
            incomplete = []
            for batch, candidates in search.iter_neighbor_batches(queries, depth):
                is_complete = exclusions.copy_remaining(candidates, pending[batch], neighbors)
                incomplete.append(batch.start + np.flatnonzero(~is_complete))
            indices = np.concatenate(incomplete)
            pending = pending[indices]
            if len(pending):
                assert max_extra < max_count
                queries = queries.select_queries(indices)
                max_extra *= _EXTRA_NEIGHBORS_GROWTH
                search = copy.copy(search)
                search._job = self._job.without_progress()
        return neighbors

    def _apply_filter(self, is_allowed: Array, n_queries: int) -> None:
        """Index the allowed rows separately, or hide the others by tombstones, whichever is faster."""
        n_allowed = int(np.count_nonzero(is_allowed))
        if not n_allowed:
            self._segments = ()
            return
        main = self._snapshot.main_searcher
        if main.prefers_subset(n_allowed, n_queries):
            self._subset_positions = np.flatnonzero(is_allowed)
            rows = self._snapshot.gather_rows(self._subset_positions)
            searcher = main.get_exact_backend().build_searcher(
                rows, main.distance_kernel, self._job.without_progress()
            )
            self._segments = (Segment(searcher=searcher, first_position=0),)
        else:
            tombstones = (~is_allowed).astype(np.int32)
            self._visibility_threshold = 1
            self._eligible_fraction = n_allowed / len(is_allowed)
            self._segments = tuple(segment.apply_tombstones(tombstones) for segment in self._segments)

    def _get_batch_size(self, result_bytes_per_query: int) -> int:
        """Return how many queries fit in the working memory, with their float64 values and their results."""
        return _BATCH_BYTES // (8 * (self._snapshot.n_columns + 1) + result_bytes_per_query)

    def _make_request(self, queries: Queries, batch: slice) -> SearchRequest:
        rows = self._read_batch(queries.table, batch)
        excluded = queries.excluded_positions[batch]
        if self._subset_positions is not None and len(excluded):
            subset_indices = self._subset_positions.searchsorted(excluded).astype(np.int32)
            is_in_subset = self._subset_positions.take(subset_indices, mode="clip") == excluded
            excluded = np.where(is_in_subset, subset_indices, -1)
        return SearchRequest(queries=rows, excluded_positions=excluded)

    def _read_batch(self, table: Table, batch: slice) -> Array:
        """Return the rows of `batch` as read-only float64. A large conversion runs on all threads."""
        n_rows = batch.stop - batch.start
        rows_per_task = _ELEMENTS_PER_TASK // table.n_columns
        if n_rows <= rows_per_task or (table.dtype == np.float64 and table.is_contiguous_matrix()):
            rows = table.read_rows(batch)
            return rows if rows.dtype == np.float64 else as_read_only(rows.astype(np.float64))
        converted = np.empty((n_rows, table.n_columns))

        def read_chunk(chunk: slice) -> None:
            converted[chunk] = table.read_rows(slice(batch.start + chunk.start, batch.start + chunk.stop))

        self._job.run(read_chunk, make_chunks(n_rows, rows_per_task))
        return as_read_only(converted)

    def _search_segments(self, request: SearchRequest, out: SearchResults, job: Job) -> None:
        for segment in self._segments:
            segment_request = SearchRequest(
                queries=request.queries,
                excluded_positions=request.excluded_positions,
                first_position=segment.first_position,
                tombstones=segment.tombstones,
                visibility_threshold=self._visibility_threshold,
                eligible_fraction=self._eligible_fraction,
                recall=self._recall,
            )
            # Only the main segment reports progress, so that each query is counted once.
            segment_job = job.without_progress() if segment.first_position else job
            segment.searcher.search(segment_request, out, segment_job)

    def _fill_neighbors(self, queries: Queries, batch: slice, out: Neighbors) -> None:
        if len(out.ids):
            self._search_segments(self._make_request(queries, batch), out, self._job)
            self._convert_results(out.distances, out.ids)

    def _search_radius(
        self, request: SearchRequest, radii: Array, capacity: Array | int, job: Job
    ) -> RadiusResults:
        with np.errstate(over="ignore"):
            scaled_radii = np.ldexp(radii, self._scale_exponent)
        results = RadiusResults.allocate_results(scaled_radii, np.full(len(radii), capacity))
        self._search_segments(request, results, job)
        return results

    def _convert_results(self, distances: Array, positions: Array) -> None:
        """Convert `distances` to the user's units and `positions` to the snapshot's, in place."""
        if self._scale_exponent:
            np.ldexp(distances, -self._scale_exponent, out=distances)
        if self._subset_positions is not None:
            self._subset_positions.take(positions, out=positions, mode="clip")


def _scatter_neighbors(source: Neighbors, output_indices: Array, out: Neighbors, job: Job) -> None:
    chunks = make_balanced_chunks(len(output_indices), _ELEMENTS_PER_TASK // source.k, 1)
    job.run(lambda chunk: _copy_neighbors(source.select_queries(chunk), output_indices[chunk], out), chunks)


@kernel
def _copy_neighbors(source: Neighbors, output_indices: Array, out: Neighbors) -> None:
    """Copy query `i` of `source` to query `output_indices[i]` of `out`.

    `output_indices` is int32[n_queries of source], without padding. Both results have the same k.
    """
    for query, output_index in enumerate(output_indices):
        for rank in range(out.ids.shape[1]):
            out.distances[output_index, rank] = source.distances[query, rank]
            out.ids[output_index, rank] = source.ids[query, rank]
