"""Approximate search of a layered graph, whichever backend has linked it."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastneighbors.backends.approximate.base import ApproximateSearcher
from fastneighbors.backends.approximate.calibration import draw_calibration_rows, select_calibration_rows
from fastneighbors.backends.approximate.deepening import choose_filtered_depth
from fastneighbors.backends.base import Backend, Neighbors, SearchRequest
from fastneighbors.backends.brute.packing import pack_rows
from fastneighbors.backends.brute.quantization import PackedRows
from fastneighbors.backends.common.duplicates import find_first_duplicates, read_deduplicated_rows
from fastneighbors.backends.common.rerank import allocate_rerank_scratch
from fastneighbors.backends.common.stored_rows import StoredRows
from fastneighbors.backends.graph.beam_search import (
    NO_QUERY_CODES,
    BeamSearchScratch,
    EncodedQueries,
    allocate_beam_scratch,
    find_entry_nodes,
    search_graph,
)
from fastneighbors.backends.graph.compression import (
    N_SAMPLE_NEIGHBORS,
    N_SAMPLE_QUERIES,
    fit_int4_quantizer,
    is_compressible,
)
from fastneighbors.backends.graph.graph_repair import delete_nodes
from fastneighbors.backends.graph.int4_quantizer import Int4Quantizer
from fastneighbors.backends.graph.layered_graph import LayeredGraph
from fastneighbors.backends.graph.reachability import restore_reachability
from fastneighbors.backends.graph.scalar_quantizer import (
    ScalarQuantizer,
    convert_from_code_units,
    encode_queries,
    fit_scalar_quantizer,
)
from fastneighbors.backends.graph.width_trace import WidthTrace, trace_queries
from fastneighbors.core.arrays import Array, as_read_only, make_balanced_chunks, make_chunks
from fastneighbors.core.data.table import Table
from fastneighbors.core.parallel.pool import Job, TaskGenerator
from fastneighbors.metrics.distance import DistanceKernel
from fastneighbors.metrics.traits import get_traits

if TYPE_CHECKING:
    from fastneighbors.backends.graph.backend import GraphBackend

_MAX_CALIBRATED_EF = 1 << 13
_MAX_GROWTH = 2.0  # Past this many times the rows that the quantizer was fitted to, the graph is rebuilt.
_RECALIBRATION_GROWTH = 1.125  # Added rows cause a calibration each time that the index grows by this factor.
_VALUES_PER_TASK = 1 << 19
_QUERIES_PER_TASK = 4096
_TASKS_PER_THREAD = 4  # Queries differ in cost.
_MAX_CACHED_SCRATCHES = 4  # A difficult query is searched at a second width.
_SECONDS_PER_QUERY = 3e-5
_COMPRESSION_PROGRESS = 1 / 3  # as a fraction of the progress that follows linking

# Calibration does not represent a query whose k-th distance is below both of these limits.
_MIN_RESOLVED_CODE_DISTANCE = 16.0  # Below it, the rounding of the codes reorders many neighbors.
_MIN_CALIBRATED_DISTANCE_RATIO = 1 / 3  # to the median distance from a calibration row to its nearest row
_MAX_UNRESOLVED_ROWS = 64  # beyond the first k. With more, such a query is searched exactly.

# Work, in values that the brute-force scan reads.
_WORK_PER_QUERY = 300_000
_WORK_PER_NODE = 1200
_WORK_PER_NODE_COLUMN = 8


class LinkRequest(NamedTuple):
    """Rows to link into a graph."""

    distance_kernel: DistanceKernel
    quantizer: ScalarQuantizer
    graph: LayeredGraph | None  # the graph to extend, or None for a new one
    rows: StoredRows  # all rows, both linked and new
    new_ids: Array  # int32, in random order and not empty: the distinct rows that `graph` lacks
    calibration_rows: Array  # int32, sorted: rows whose absence must leave a graph of normal quality
    seed: int
    progress: float  # the total amount by which linking advances the job
    searcher: GraphSearcher | None = None  # of `graph`


@dataclass(frozen=True, kw_only=True)
class GraphSearcher(ApproximateSearcher):
    """Its search width is `ef`, the number of nodes that the beam search keeps."""

    settings: GraphBackend
    quantizer: ScalarQuantizer
    graph: LayeredGraph  # of the distinct rows
    codes: Array  # int8[node, code_length]
    int4_quantizer: Int4Quantizer | None = None  # None if the traversal reads `codes`
    int4_codes: Array | None = None  # int8[node, int4_quantizer.code_length]

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.settings.name

    @property
    def traversal_codes(self) -> Array:
        return self.codes if self.int4_codes is None else self.int4_codes

    def with_calibration(self, job: Job) -> GraphSearcher:
        """Refit the 4-bit codes and the profiles, and advance `job` by the fraction that follows linking."""
        progress = 1 - self.settings.linking_progress
        searcher = self.with_compression(job)
        job.advance_progress(_COMPRESSION_PROGRESS * progress)
        searcher = searcher.with_profiles(job)
        job.advance_progress((1 - _COMPRESSION_PROGRESS) * progress)
        return searcher

    def with_compression(self, job: Job) -> GraphSearcher:
        """Return this searcher with 4-bit codes that are fitted to its present rows, if they pay."""
        job = job.without_progress()
        searcher = self.with_int4_quantizer(None, job)
        if not is_compressible(self.codes):
            return searcher
        query_ids = self.calibration_rows[:: len(self.calibration_rows) // N_SAMPLE_QUERIES + 1].copy()
        request = SearchRequest(as_read_only(self.rows[query_ids].astype(np.float64)), query_ids)
        neighbors = Neighbors.allocate_results(len(query_ids), N_SAMPLE_NEIGHBORS)
        searcher._search_graph(request, neighbors.k, self._find_nodes(query_ids[:, None]), neighbors, job)
        is_complete = neighbors.ids[:, -1] >= 0
        if not is_complete.any():
            return searcher
        query_codes = np.zeros((len(query_ids), self.codes.shape[1]), np.int16)
        self._encode_queries(request.queries, query_codes, np.empty(len(query_ids), bool))
        int4_quantizer = fit_int4_quantizer(
            self.codes,
            get_traits(self.distance_kernel).is_translation_invariant,
            query_codes[is_complete],
            self._find_nodes(neighbors.ids[is_complete]),
            job,
        )
        return self.with_int4_quantizer(int4_quantizer, job)

    def with_int4_quantizer(self, quantizer: Int4Quantizer | None, job: Job) -> GraphSearcher:
        codes = None if quantizer is None else quantizer.encode_rows(self.codes, job)
        return replace(self, int4_quantizer=quantizer, int4_codes=codes)

    def get_width_range(self, k: int) -> tuple[int, int]:
        return k, max(k, min(len(self.codes), _MAX_CALIBRATED_EF))

    def probe_neighbors(self, request: SearchRequest, width: int, out: Neighbors, job: Job) -> None:
        self._search_eligible_rows(request, width, out, job)
        max_distances = out.distances[:, -1]
        min_distance = self._min_resolved_distance
        if max_distances[max_distances.argmin()] < min_distance:
            unresolved = np.flatnonzero((max_distances > 0) & (max_distances < min_distance))
            if len(unresolved):
                self._repeat_unresolved_queries(request, width, unresolved, out, job)

    def find_reachable(
        self, request: SearchRequest, width: int, true_ids: Array, hidden_ids: Array, job: Job
    ) -> tuple[Array, float]:
        n_queries = len(request.queries)
        neighbors = Neighbors.allocate_results(n_queries, min(width, true_ids.shape[1]))
        hidden_nodes = self._find_nodes(hidden_ids) if hidden_ids.size else hidden_ids.astype(np.int32)
        n_visited = self._search_graph(request, width, hidden_nodes, neighbors, job)
        # Each query gets a range of keys, so that one sorted array serves all of them.
        key_offsets = np.arange(n_queries)[:, None] * (self.n_rows + 1)
        found_keys = (np.sort(neighbors.ids, axis=1) + key_offsets).ravel()
        true_keys = true_ids + key_offsets
        is_found = found_keys.take(found_keys.searchsorted(true_keys), mode="clip") == true_keys
        return is_found, self._estimate_probe_work(width, n_visited / n_queries)

    def trace_widths(
        self,
        request: SearchRequest,
        widths: Array,
        ks: Array,
        true_ids: Array,
        hidden_ids: Array,
        max_work: float,
        job: Job,
    ) -> tuple[Array, Array]:
        """See `WidthTracer`."""
        max_visits = int((max_work - _WORK_PER_QUERY) / _estimate_node_work(self.traversal_codes))
        trace = WidthTrace.allocate_trace(widths, self._find_nodes(true_ids), max_visits)
        queries, is_out_of_range = self._descend_layers(request, self._find_nodes(hidden_ids), job)

        def trace_chunk(stage: tuple[int, int, Array]) -> TaskGenerator:
            start, stop, pending = stage
            scratch = self._allocate_scratch(int(widths[stop - 1]), 1, self.next_duplicate)
            true_distances = np.empty(true_ids.shape[1], np.int64)
            while len(pending):
                n_traced = trace_queries(
                    self.distance_kernel,
                    self.graph.links,
                    self.traversal_codes,
                    self.codes,
                    queries,
                    pending,
                    scratch,
                    true_distances,
                    trace,
                    start,
                    stop,
                )
                pending = pending[n_traced:]
                yield 0

        for start, stop, pending in trace.iterate_stages(queries.path_keys.argsort()):
            chunks = make_balanced_chunks(len(pending), len(pending), _TASKS_PER_THREAD * job.n_threads)
            job.run(trace_chunk, [(start, stop, pending[chunk]) for chunk in chunks])
        trace.first_found[is_out_of_range] = len(widths)
        works = map(self._estimate_probe_work, widths, trace.compute_mean_visits(), strict=False)
        return trace.count_hits(ks), np.array([*works])

    def pack_distinct_rows(self, job: Job) -> PackedRows:
        return pack_rows(self.distance_kernel, self.rows, self.graph.row_ids, self.next_duplicate, job)

    def try_extend(self, table: Table, job: Job) -> GraphSearcher | None:
        if len(table) > _MAX_GROWTH * self.n_fitted:
            return None
        rows, distinct_ids, next_duplicate = read_deduplicated_rows(table, job)
        if not self.quantizer.covers_rows(rows):
            return None
        new_ids = distinct_ids[~np.isin(distinct_ids, self.graph.row_ids)]
        needs_calibration = self._count_growth_steps(len(rows)) > self._count_growth_steps(self.n_rows)
        needs_calibration = needs_calibration or self.quantizer.needs_refit(
            self.distance_kernel, rows, new_ids
        )
        quantizer = self.quantizer
        calibration_rows = self.calibration_rows
        if needs_calibration:
            quantizer = fit_scalar_quantizer(self.distance_kernel, rows, distinct_ids)
            calibration_rows = draw_calibration_rows(distinct_ids, self.seed)
        graph = self.graph
        if len(new_ids):
            progress = self.settings.linking_progress if needs_calibration else 1.0
            request = LinkRequest(
                self.distance_kernel,
                quantizer,
                graph,
                rows,
                new_ids,
                calibration_rows,
                self.seed,
                progress,
                self,
            )
            graph = self.settings.link_rows(request, job)
        searcher = replace(
            self,
            n_rows=len(rows),
            rows=rows,
            next_duplicate=next_duplicate,
            calibration_rows=calibration_rows,
            graph=graph,
            quantizer=quantizer,
            codes=quantizer.encode_rows(rows, graph.row_ids, job),
        )
        if needs_calibration:
            return searcher.with_calibration(job)
        return searcher.with_int4_quantizer(self.int4_quantizer, job)

    def select_rows(self, row_indices: Array, backend: Backend, job: Job) -> GraphSearcher:
        """Repair the graph, with no new build. A node stays while any duplicate of its row does."""
        rows, distinct_ids, next_duplicate = read_deduplicated_rows(self.rows.make_table(row_indices), job)
        kept_nodes = self._find_nodes(find_first_duplicates(self.next_duplicate)[row_indices[distinct_ids]])
        node_rows = np.full(len(self.codes), -1, np.int32)
        node_rows[kept_nodes] = distinct_ids
        # The old center and scale can be values of removed rows.
        quantizer = fit_scalar_quantizer(self.distance_kernel, rows, distinct_ids)
        codes = quantizer.encode_rows(rows, node_rows[node_rows >= 0], job)
        graph = delete_nodes(self.distance_kernel, self.graph, node_rows, rows, quantizer, codes, job)
        restore_reachability(graph)
        job.advance_progress(self.settings.linking_progress)
        return replace(
            self,
            n_rows=len(rows),
            rows=rows,
            next_duplicate=next_duplicate,
            calibration_rows=select_calibration_rows(
                self.calibration_rows, row_indices, distinct_ids, self.seed
            ),
            quantizer=quantizer,
            graph=graph,
            codes=codes,
        ).with_calibration(job)

    def serialize_state(self) -> dict[str, Any]:
        quantizer = self.quantizer
        state = super().serialize_state() | {
            "distinct": self.graph.row_ids,
            "backend": self.settings,
            "grid": {"columns": quantizer.columns, "centre": quantizer.center, "scale": quantizer.scale},
            "layers": self.graph.list_layers(),
        }
        if self.int4_quantizer:
            state["int4"] = self.int4_quantizer.serialize_state()
        return state

    def serialize_structure(self) -> dict[str, Any]:
        return {"codes": self.codes, "int4_codes": self.int4_codes}

    def _search_eligible_rows(self, request: SearchRequest, width: int, out: Neighbors, job: Job) -> None:
        # The beam also holds rows that the filter rejects, and the query's own row.
        min_ef = choose_filtered_depth(request, out.k) + (len(request.excluded_positions) > 0)
        hidden_nodes = np.empty((len(request.queries), 0), np.int32)
        self._search_graph(request, max(width, min_ef), hidden_nodes, out, job)

    def _repeat_unresolved_queries(
        self, request: SearchRequest, width: int, query_indices: Array, out: Neighbors, job: Job
    ) -> None:
        """Rerank all rows within `_min_resolved_distance`, or clear the result to request exact search."""
        depth = min(out.k + _MAX_UNRESOLVED_ROWS, self.n_rows)
        for chunk in make_chunks(len(query_indices), _VALUES_PER_TASK // depth):
            indices = query_indices[chunk]
            neighbors = Neighbors.allocate_results(len(indices), depth)
            self._search_eligible_rows(request.select_queries(indices), width, neighbors, job)
            max_distances = neighbors.distances[:, -1:]
            is_resolved = (max_distances >= self._min_resolved_distance) & (neighbors.ids[:, -1:] >= 0)
            out.distances[indices] = np.where(is_resolved, neighbors.distances[:, : out.k], np.inf)
            out.ids[indices] = np.where(is_resolved, neighbors.ids[:, : out.k], -1)

    @cached_property
    def _min_resolved_distance(self) -> float:
        """The k-th distance below which a query is in a cluster that is too dense for the codes, or -inf."""
        if not self.profiles or not get_traits(self.distance_kernel).is_translation_invariant:
            return -math.inf
        return min(
            convert_from_code_units(self.distance_kernel, self.quantizer.scale, _MIN_RESOLVED_CODE_DISTANCE),
            _MIN_CALIBRATED_DISTANCE_RATIO * float(np.median(self.profiles[0].mean_distances[0])),
        )

    def _search_graph(
        self, request: SearchRequest, ef: int, hidden_nodes: Array, out: Neighbors, job: Job
    ) -> int:
        """Fill `out`, and return the number of nodes visited. `hidden_nodes` also hides duplicates."""
        n_queries = len(request.queries)
        ef = min(ef, len(self.codes))
        next_duplicate = np.full_like(self.next_duplicate, -1) if hidden_nodes.size else self.next_duplicate
        queries, is_out_of_range = self._descend_layers(request, hidden_nodes, job)
        visit_counts = []
        # Allocating the scratch takes as long as one query does, so single queries reuse it.
        scratch_cache = self._scratch_cache if n_queries == 1 and not hidden_nodes.size else {}

        def search_queries(pending: Array) -> TaskGenerator:
            scratch = scratch_cache.pop((ef, out.k), None)
            scratch = scratch or self._allocate_scratch(ef, out.k, next_duplicate)
            while len(pending):
                n_answered, n_visited = search_graph(
                    self.distance_kernel,
                    self.graph,
                    self.traversal_codes,
                    self.codes,
                    request,
                    queries,
                    pending,
                    scratch,
                    out,
                )
                pending = pending[n_answered:]
                visit_counts.append(n_visited)
                yield n_answered
            if len(scratch_cache) >= _MAX_CACHED_SCRATCHES:
                scratch_cache.clear()
            scratch_cache[ef, out.k] = scratch

        query_order = queries.path_keys.argsort()  # Consecutive queries then find their nodes in the cache.
        job.run(search_queries, [query_order[chunk] for chunk in self._divide_queries(n_queries, job)])
        if is_out_of_range.any():
            out.distances[is_out_of_range] = np.inf
            out.ids[is_out_of_range] = -1
        return sum(visit_counts)

    def _descend_layers(
        self, request: SearchRequest, hidden_nodes: Array, job: Job
    ) -> tuple[EncodedQueries, Array]:
        """Return the encoded queries with their entry nodes, and which of them the codes cannot represent."""
        n_queries = len(request.queries)
        int4_quantizer = self.int4_quantizer
        byte_codes = np.zeros((n_queries, self.codes.shape[1]), np.int16)
        queries = EncodedQueries(
            codes=int4_quantizer.allocate_query_codes(n_queries) if int4_quantizer else byte_codes,
            hidden_nodes=hidden_nodes,
            entry_nodes=np.empty(n_queries, np.int64),
            path_keys=np.empty(n_queries, np.int64),
            byte_codes=byte_codes if int4_quantizer else NO_QUERY_CODES,
        )
        is_out_of_range = np.empty(n_queries, bool)

        def descend_chunk(chunk: slice) -> None:
            self._encode_queries(request.queries[chunk], byte_codes[chunk], is_out_of_range[chunk])
            if int4_quantizer:
                int4_quantizer.encode_queries(byte_codes[chunk], queries.codes[chunk])
            find_entry_nodes(
                self.distance_kernel, self.graph, self.traversal_codes, queries, chunk.start, chunk.stop
            )

        job.run(descend_chunk, self._divide_queries(n_queries, job))
        return queries, is_out_of_range

    def _divide_queries(self, n_queries: int, job: Job) -> list[slice]:
        if n_queries == 1:
            return [slice(0, 1)]
        n_threads = job.count_useful_threads(n_queries * _SECONDS_PER_QUERY)
        chunk_size = min(_QUERIES_PER_TASK, _VALUES_PER_TASK // self.codes.shape[1])
        n_tasks = _TASKS_PER_THREAD * n_threads if n_threads > 1 else 1
        return make_balanced_chunks(n_queries, chunk_size, n_tasks)

    def _allocate_scratch(self, ef: int, k: int, next_duplicate: Array) -> BeamSearchScratch:
        rerank_scratch = allocate_rerank_scratch(self.distance_kernel, self.rows, next_duplicate)
        return allocate_beam_scratch(self.graph.links, ef, k, rerank_scratch)

    def _count_growth_steps(self, n_rows: int) -> int:
        """Return the number of times that the rows of the last full build have grown by the factor."""
        return math.floor(math.log(n_rows / self.n_fitted, _RECALIBRATION_GROWTH))

    def _encode_queries(self, queries: Array, codes: Array, is_out_of_range: Array) -> None:
        max_code = self.quantizer.max_query_code
        encode_queries(self.distance_kernel, self.quantizer, queries, max_code, codes, is_out_of_range)

    def _estimate_probe_work(self, ef: int, n_visited: float) -> float:
        work = _WORK_PER_QUERY + n_visited * _estimate_node_work(self.traversal_codes)
        if self.int4_quantizer:
            work += ef * _estimate_node_work(self.codes) + 2 * self.int4_quantizer.panels.size
        return work

    @cached_property
    def _scratch_cache(self) -> dict[tuple[int, int], BeamSearchScratch]:
        """Idle scratches by ef and k. A thread removes one while it uses it."""
        return {}

    def _find_nodes(self, distinct_ids: Array) -> Array:
        row_nodes = np.empty(self.n_rows, np.int32)
        row_nodes[self.graph.row_ids] = np.arange(len(self.codes), dtype=np.int32)
        return row_nodes[distinct_ids]


def _estimate_node_work(codes: Array) -> float:
    return _WORK_PER_NODE + _WORK_PER_NODE_COLUMN * codes.shape[1]
