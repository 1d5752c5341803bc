"""The brute-force backend: its public settings and its searcher. The package docstring has an overview."""

from collections.abc import Generator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from fastneighbors.backends.base import Neighbors, Searcher, SearchRequest, SearchResults
from fastneighbors.backends.brute.packing import (
    copy_and_pack_rows,
    deserialize_packed_rows,
    pack_rows,
    serialize_packed_rows,
)
from fastneighbors.backends.brute.pilot_scan import PilotPlan, plan_pilot_scan
from fastneighbors.backends.brute.prefilter import PrefilterCache, scan_with_prefilter
from fastneighbors.backends.brute.prefilter_encoding import ProjectedRows
from fastneighbors.backends.brute.quantization import TILE_QUERIES, PackedRows
from fastneighbors.backends.brute.scan import (
    WORK_PER_THRESHOLD_TEST,
    QuantizedScan,
    estimate_bytes_per_query,
    make_full_plan,
)
from fastneighbors.backends.common.duplicates import (
    draw_duplicate_free_sample,
    read_deduplicated_rows,
    read_duplicate_links,
    serialize_duplicate_links,
)
from fastneighbors.backends.common.stored_rows import StoredRows
from fastneighbors.core.arrays import Array, make_balanced_chunks
from fastneighbors.core.data.table import Table
from fastneighbors.core.parallel.pool import Job, TaskGenerator
from fastneighbors.core.serialization.reader import FieldReader
from fastneighbors.metrics.distance import DistanceKernel
from fastneighbors.metrics.traits import get_traits
from fastneighbors.metrics.transforms import RowLayout

# Each block reads all the panels from memory once. With this many queries, that is a small part of its time.
_BLOCK_QUERIES = 256
_MIN_BLOCK_QUERIES = 64
_PREFILTER_BLOCK_QUERIES = 1024  # The prefilter spends less time on a panel, so it needs more queries.
_SMALL_INDEX_VALUES = 1 << 19
_MAX_BLOCK_BYTES = 1 << 24  # The scan state of one thread.
_MAX_TOTAL_BLOCK_BYTES = 3 << 25  # The scan state of all threads.
_CACHE_BYTES = 1 << 21

_SECONDS_PER_TREE_READ = 1.5e-10  # The unit of `KernelTraits.scan_speedup`.
_SECONDS_PER_NEIGHBOR = 7.5e-8
# Costs for one row, relative to scanning it for one query.
_ROW_BUILD_COST = 200  # Gathering and encoding it.
_ROW_READ_COST = 4  # Reading its codes from memory.
_SCANNED_ROWS_PER_EXACT_ROW = 16  # Scanning this many rows costs about as much as one float64 distance.


def estimate_scan_work(n_rows: int, n_columns: int) -> float:
    """Return the work of a scan for one query, in multiplications of codes."""
    return n_rows * (n_columns + WORK_PER_THRESHOLD_TEST)


@dataclass(frozen=True)
class Brute:
    """Backend for exact brute-force search.

    Every row is compared with every query in low precision, with proven error bounds. The few rows that can
    be neighbors then get float64 distances. That is the fastest exact method when the data has a high
    intrinsic dimension. All metrics are supported, and there are no parameters or attributes.

    Examples
    --------
    >>> from fastneighbors import Brute, NeighborIndex
    >>> index = NeighborIndex([[0.0], [1.0], [3.0]], backend=Brute())
    >>> distances, ids = index.query([[2.5]], k=2)
    >>> ids.tolist()
    [[2, 1]]
    """

    def build_searcher(self, table: Table, distance_kernel: DistanceKernel, job: Job) -> BruteSearcher:
        """Copy and quantize the rows. `NeighborIndex` calls this method.

        Parameters
        ----------
        table : Table
            The rows, after the metric's transform.
        distance_kernel : DistanceKernel
            The distance between transformed rows.
        job : Job
            The threads and the progress bar.

        Returns
        -------
        BruteSearcher
            A searcher with its own copy of the rows.
        """
        # For a table that fits in the cache, two passes take less time than sampling does.
        is_large = len(table) * table.n_columns * table.dtype.itemsize > _CACHE_BYTES
        if is_large and (sample := draw_duplicate_free_sample(table)) is not None:
            rows, packed_rows = copy_and_pack_rows(distance_kernel, table, sample, job)
        else:
            rows, first_ids, next_duplicate = read_deduplicated_rows(table, job)
            packed_rows = pack_rows(distance_kernel, rows, first_ids, next_duplicate, job)
        return BruteSearcher(
            distance_kernel=distance_kernel, n_rows=len(rows), rows=rows, packed_rows=packed_rows
        )


@dataclass(frozen=True)
class BruteSearcher(Searcher):
    """Rows prepared for brute-force search. `Searcher` documents the inherited methods."""

    name: ClassVar[str] = "brute"
    distance_kernel: DistanceKernel
    n_rows: int
    rows: StoredRows  # For reranking.
    packed_rows: PackedRows  # For the scan.

    def search(self, request: SearchRequest, out: SearchResults, job: Job) -> None:
        n_queries = len(request.queries)
        projected_rows = None
        if get_traits(self.distance_kernel).supports_prefilter:
            projected_rows = self._prefilter_cache.prepare_rows(self.packed_rows, n_queries, job)

        pilot_plan = None
        if not request.first_position:  # Otherwise, the earlier searchers' neighbors give distance bounds.
            pilot_plan = plan_pilot_scan(len(self.packed_rows.words), self.rows.shape[1], out.k)

        def search_block(tiles: slice) -> TaskGenerator:
            chunk = slice(tiles.start * TILE_QUERIES, min(tiles.stop * TILE_QUERIES, n_queries))
            if pilot_plan is None or not isinstance(out, Neighbors):
                return self._scan_block(request, chunk, out, projected_rows)
            return self._scan_block_with_pilot(request, chunk, out, projected_rows, pilot_plan)

        n_tiles = -(-n_queries // TILE_QUERIES)
        max_block_size = self._choose_block_size(out.k, projected_rows is not None, job.n_threads)
        n_threads = job.count_useful_threads(self._estimate_seconds(n_queries, out.k))
        job.run(search_block, make_balanced_chunks(n_tiles, max_block_size // TILE_QUERIES, n_threads))

    def get_rows(self, row_indices: Array) -> Array:
        return self.rows[row_indices]

    def get_input_rows(self, row_indices: Array) -> Array:
        return self.rows.read_input_rows(row_indices)

    def get_layout(self) -> RowLayout:
        return self.rows.layout

    def serialize_structure(self) -> dict[str, Any]:
        return serialize_packed_rows(self.packed_rows) | {
            "slots": self.packed_rows.first_ids,
            "next_duplicate": serialize_duplicate_links(self.packed_rows.next_duplicate),
        }

    @classmethod
    def deserialize_structure(
        cls, reader: FieldReader, distance_kernel: DistanceKernel, rows: StoredRows
    ) -> BruteSearcher:
        first_ids = reader["slots"].read_ints((None,), -1, len(rows) - 1, np.int32)
        next_duplicate = read_duplicate_links(
            reader["next_duplicate"], reader["slots"], first_ids[first_ids >= 0], len(rows)
        )
        packed_rows = deserialize_packed_rows(
            reader, distance_kernel, rows.shape[1], first_ids, next_duplicate
        )
        return cls(distance_kernel=distance_kernel, n_rows=len(rows), rows=rows, packed_rows=packed_rows)

    def get_exact_backend(self) -> Brute:
        return Brute()

    def estimate_query_rows(self) -> float:
        return self.n_rows / _SCANNED_ROWS_PER_EXACT_ROW

    def prefers_subset(self, n_allowed: int, n_queries: int) -> bool:
        return n_allowed * (n_queries + _ROW_BUILD_COST) < self.n_rows * (n_queries + _ROW_READ_COST)

    def _scan_block(
        self,
        request: SearchRequest,
        chunk: slice,
        out: SearchResults,
        projected_rows: ProjectedRows | None,
        distance_bounds: Array | None = None,
    ) -> TaskGenerator:
        """Search all panels for the queries `chunk`. The yields add up to their number."""
        scan = QuantizedScan(
            self.distance_kernel, self.rows, self.packed_rows, request, chunk, out, distance_bounds
        )
        if projected_rows is None:
            plan = make_full_plan(scan.n_queries, 0, len(self.packed_rows.words))
            yield from scan.execute_plan(plan, scan.n_queries)
        else:
            yield from scan_with_prefilter(scan, projected_rows)
        yield from scan.finish_queries()

    def _scan_block_with_pilot(
        self,
        request: SearchRequest,
        chunk: slice,
        out: Neighbors,
        projected_rows: ProjectedRows | None,
        pilot_plan: PilotPlan,
    ) -> TaskGenerator:
        """Run `_scan_block` from estimated distance bounds, and search again where they were too small."""
        pilot = yield from self._find_neighbors(
            request.select_queries(chunk), pilot_plan.k, pilot_plan.n_panels
        )
        estimates = np.nextafter(pilot.distances[:, -1], np.inf)
        yield from self._scan_block(request, chunk, out, projected_rows, estimates)
        incomplete = chunk.start + np.flatnonzero((out.ids[chunk, -1] < 0) & (estimates < np.inf))
        if len(incomplete):
            out.distances[incomplete], out.ids[incomplete] = yield from self._find_neighbors(
                request.select_queries(incomplete), out.k, len(self.packed_rows.words)
            )

    def _find_neighbors(
        self, request: SearchRequest, k: int, n_panels: int
    ) -> Generator[float, None, Neighbors]:
        """Return the neighbors in the first `n_panels`. The yields report no progress."""
        n_queries = len(request.queries)
        neighbors = Neighbors.allocate_results(n_queries, k)
        scan = QuantizedScan(
            self.distance_kernel, self.rows, self.packed_rows, request, slice(0, n_queries), neighbors
        )
        yield from scan.execute_plan(make_full_plan(n_queries, 0, n_panels), 0)
        yield from scan.finish_queries()
        return neighbors

    def _estimate_seconds(self, n_queries: int, k: int) -> float:
        tree_reads = (
            (n_queries + _ROW_READ_COST) * self.rows.size / get_traits(self.distance_kernel).scan_speedup
        )
        return tree_reads * _SECONDS_PER_TREE_READ + n_queries * k * _SECONDS_PER_NEIGHBOR

    def _choose_block_size(self, k: int, uses_prefilter: bool, n_threads: int) -> int:
        """Return the maximum number of queries in a block."""
        query_bytes = estimate_bytes_per_query(self.rows.shape[1], k)
        memory_limit = min(_MAX_BLOCK_BYTES, _MAX_TOTAL_BLOCK_BYTES // n_threads) // query_bytes
        if uses_prefilter:
            return min(_PREFILTER_BLOCK_QUERIES, memory_limit)
        # A block finishes quickly on a small index, so it is doubled, provided that its state stays cached.
        preferred_size = _BLOCK_QUERIES * (2 if self.rows.size < _SMALL_INDEX_VALUES else 1)
        cache_limit = max(_CACHE_BYTES, self.packed_rows.words.nbytes) // query_bytes
        return min(preferred_size, max(cache_limit, _MIN_BLOCK_QUERIES), memory_limit)

    @cached_property
    def _prefilter_cache(self) -> PrefilterCache:
        return PrefilterCache()
