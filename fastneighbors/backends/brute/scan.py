"""The quantized scan of a block of queries against panels of rows, and the reranking of its candidates.

Each query has a distance bound: its radius, or an upper bound on its k-th distance. A row passes the query's
threshold if its quantized distance is consistent with that bound.

In a k-nearest search, a passing row joins the query's candidate list with its lower bound. Its upper bound
goes to a top-k buffer, whose k-th value becomes the new distance bound. When the list is full, it drops the
candidates whose lower bounds exceed the distance bound. If that frees too little, and always at the end, the
candidates are reranked in float64. Their exact distances tighten the distance bound further.

In a radius search, the bound is constant, so passing slots are only listed and then reranked.
"""

from typing import Any, NamedTuple

import numpy as np

from fastneighbors.backends.base import Neighbors, SearchRequest, SearchResults
from fastneighbors.backends.brute.quantization import (
    PANEL_ROWS,
    QUERY_STATE,
    TILE_QUERIES,
    EncodingScratch,
    PackedRows,
    QuantizerParams,
    QueryTile,
    allocate_encoding_scratch,
    center_row,
    compute_distance_bounds,
    compute_pass_mask,
    compute_row_scale,
    compute_scores,
    compute_tile_sums,
    convert_to_scan_units,
    encode_row,
    set_query_threshold,
)
from fastneighbors.backends.common.rerank import (
    RerankScratch,
    allocate_rerank_scratch,
    find_eligible_duplicate,
    rerank_candidates,
)
from fastneighbors.backends.common.result_handlers import (
    finish_query,
    get_distance_bound,
    get_excluded_row,
    get_result_handler,
)
from fastneighbors.backends.common.stored_rows import StoredRows
from fastneighbors.backends.common.top_k import (
    TopKBuffer,
    allocate_top_k,
    get_threshold,
    push_masked_candidates,
    reset_buffer,
    select_buffer,
    tighten_threshold,
)
from fastneighbors.core import simd
from fastneighbors.core.algorithms.partition import make_lane_mask
from fastneighbors.core.arrays import Array, make_chunks
from fastneighbors.core.jit.decorators import as_int, inline, kernel
from fastneighbors.core.parallel.pool import TaskGenerator
from fastneighbors.metrics.distance import DistanceKernel
from fastneighbors.metrics.traits import get_traits

# Work is counted in multiplications of codes.
_WORK_PER_YIELD = 2 * 10**9  # About 50 ms.
_WORK_PER_RERANKED_VALUE = 100
WORK_PER_CANDIDATE = 2000  # The cost of keeping a row in a top-k buffer with a large k.
WORK_PER_THRESHOLD_TEST = 8

# Early in a scan, a whole panel passes. This many of its rows already tighten the bound for the others.
_ROWS_PER_BOUND_UPDATE = 16
_MAX_K_FOR_HALF_UPDATE = 6  # Up to this k, half as many do.
_ZERO_OFFSET: Any = np.float32(0)
_EXTRA_CANDIDATES_PER_BLOCK = 1 << 14  # List capacity beyond 2 * k, divided among a block's queries.

# The columns of `ScanPlan.groups`.
PANEL_START, PANEL_STOP, QUERY_START, QUERY_STOP = range(4)


class ScanPlan(NamedTuple):
    """The (query, panel) pairs to scan. Each group pairs a range of panels with a range of `queries`."""

    groups: Array  # int64[n_groups, 4]: PANEL_START, PANEL_STOP, QUERY_START and QUERY_STOP
    queries: Array  # int32 indices in the block. Each range is padded to whole tiles with the block's size.


class QueryBlock(NamedTuple):
    """The scan state of consecutive queries of a request, and of the padding query (see `QueryTile`)."""

    first_query: int  # The index of the block's first query in the request.
    k: int  # It is 0 in a radius search.
    tile: QueryTile
    upper_bounds: TopKBuffer  # For each query, the k smallest upper bounds, in scan units.
    candidate_ids: Array  # int32[n_queries + 1, max_candidates + PANEL_ROWS]: row ids, or slots if k is 0
    candidate_lower_bounds: Array  # float64 in scan units, with the shape of `candidate_ids`
    new_upper_bounds: Array  # float64[_ROWS_PER_BOUND_UPDATE] scratch
    scores: Array  # float32[PANEL_ROWS] scratch
    max_candidates: int  # The length at which a candidate list is full.


def estimate_bytes_per_query(n_columns: int, k: int) -> int:
    """Return the approximate size of one query's scan state."""
    return 4 * n_columns + 200 * k + 4000


def make_full_plan(n_queries: int, first_panel: int, stop_panel: int) -> ScanPlan:
    """Return the plan that pairs all queries of a block with a range of panels."""
    queries = np.minimum(np.arange(n_queries + -n_queries % TILE_QUERIES, dtype=np.int32), n_queries)
    return ScanPlan(groups=np.array([[first_panel, stop_panel, 0, len(queries)]]), queries=queries)


class QuantizedScan:
    """One thread's search for the queries `chunk` of `request`.

    Run `execute_plan` any number of times, with each (query, panel) pair at most once, and then
    `finish_queries`. Both are generators, which yield often enough for Ctrl-C to interrupt them.

    The first searcher of a k-nearest search may pass `distance_bounds`, float64[n_queries of `chunk`]. The
    scan then finds only rows that are strictly nearer, which may be fewer than k.
    """

    def __init__(
        self,
        distance_kernel: DistanceKernel,
        rows: StoredRows,
        packed_rows: PackedRows,
        request: SearchRequest,
        chunk: slice,
        out: SearchResults,
        distance_bounds: Array | None = None,
    ) -> None:
        self.distance_kernel = distance_kernel
        self.packed_rows = packed_rows
        self.request = request
        self._out = out
        self.work_per_yield = _WORK_PER_YIELD // get_traits(distance_kernel).scan_value_cost
        self._rerank_scratch = allocate_rerank_scratch(distance_kernel, rows, packed_rows.next_duplicate)
        self.n_queries = n_queries = chunk.stop - chunk.start
        tile = QueryTile(
            words=np.zeros((n_queries + 1, packed_rows.words.shape[1]), np.int32),
            states=np.zeros(n_queries + 1, QUERY_STATE),
            sums=np.empty((TILE_QUERIES, PANEL_ROWS), np.int32),
            pass_masks=np.empty(TILE_QUERIES, np.int64),
        )
        max_candidates = _choose_max_candidates(distance_kernel, out.k, n_queries)
        candidates_shape = (n_queries + 1, max_candidates + PANEL_ROWS)
        buffers = allocate_top_k(out.k, 2, n_queries)
        self._exact_top_k = select_buffer(buffers, 1)
        self.block = QueryBlock(
            first_query=chunk.start,
            k=out.k,
            tile=tile,
            upper_bounds=select_buffer(buffers, 0),
            candidate_ids=np.empty(candidates_shape, np.int32),
            candidate_lower_bounds=np.empty(candidates_shape),
            new_upper_bounds=np.empty(_ROWS_PER_BOUND_UPDATE),
            scores=np.empty(PANEL_ROWS, np.float32),
            max_candidates=max_candidates,
        )

        if not isinstance(out, Neighbors):
            distance_bounds = out.radii[chunk]
        elif request.first_position:  # An earlier searcher has already found neighbors.
            distance_bounds = out.distances[chunk, -1].copy()
        elif distance_bounds is None:
            distance_bounds = np.full(n_queries, np.inf)
        scratch = allocate_encoding_scratch(distance_kernel, rows.shape[1], 1, 1)
        _initialize_queries(
            distance_kernel,
            packed_rows.quantizer,
            request.queries[chunk].view(np.uint8),
            distance_bounds,
            self.block,
            self._exact_top_k,
            scratch,
        )

    def execute_plan(self, plan: ScanPlan, total_progress: float) -> TaskGenerator:
        """Scan the pairs in `plan`, which is consumed. The yields add up to `total_progress`."""
        n_panels = sum((plan.groups[:, PANEL_STOP] - plan.groups[:, PANEL_START]).tolist())
        n_pending = n_panels
        while n_pending:
            n_done, is_full = _scan_panels(
                self.distance_kernel,
                self.packed_rows,
                self.request,
                self.block,
                plan,
                self.work_per_yield,
            )
            n_pending -= n_done
            yield total_progress * n_done / n_panels
            if is_full:
                yield from self.rerank_full_lists()

    def rerank_full_lists(self) -> TaskGenerator:
        """Rerank the candidate lists that are at least half full. A scan must do so when one is full."""
        return self._rerank_lists(is_final=False)

    def finish_queries(self) -> TaskGenerator:
        """Rerank the remaining candidates, and write the results."""
        return self._rerank_lists(is_final=True)

    def _rerank_lists(self, is_final: bool) -> TaskGenerator:
        n_columns = len(self.packed_rows.quantizer.center)
        work_per_query = (
            self.block.max_candidates * (_WORK_PER_RERANKED_VALUE * n_columns + WORK_PER_CANDIDATE) // 2
        )
        for chunk in make_chunks(self.n_queries, self.work_per_yield // work_per_query):
            _rerank_candidate_lists(
                self.distance_kernel,
                self.packed_rows,
                self.request,
                self.block,
                self._exact_top_k,
                self._rerank_scratch,
                self._out,
                chunk.start,
                chunk.stop,
                is_final,
            )
            yield 0


def _choose_max_candidates(distance_kernel: DistanceKernel, k: int, n_queries: int) -> int:
    n_extra = _EXTRA_CANDIDATES_PER_BLOCK // n_queries
    if not k:  # A radius never tightens, so a longer list only saves returns to Python.
        return min(max(8 * n_extra, 256), 1024)
    if get_traits(distance_kernel).has_approximate_reduced_distance:
        return 2 * k + 16  # Only reranking tightens the distance bound, so it must happen early.
    return 2 * k + min(max(n_extra, 16), 1024)


@kernel
def _initialize_queries(
    distance_kernel: DistanceKernel,
    quantizer: QuantizerParams,
    queries: Array,
    distance_bounds: Array,
    block: QueryBlock,
    exact_top_k: TopKBuffer,
    scratch: EncodingScratch,
) -> None:
    """Quantize `queries`, the uint8 view of float64[n_queries, n_columns], and set their float64 bounds."""
    tile = block.tile
    centered = scratch.centered[0]
    for query in range(len(queries)):
        state = tile.states[query]
        squared_norm = center_row(quantizer, queries, False, query, centered)
        state.scale, multiplier = compute_row_scale(distance_kernel, quantizer, squared_norm)
        state.norm = encode_row(
            distance_kernel, quantizer, centered, state.scale, multiplier, scratch.codes[0]
        )
        for word in range(tile.words.shape[1]):
            tile.words[query, word] = scratch.words[0, word]
        state.distance_bound = convert_to_scan_units(distance_kernel, distance_bounds[query])
        reset_buffer(select_buffer(exact_top_k, query), distance_bounds[query])
        reset_buffer(select_buffer(block.upper_bounds, query), state.distance_bound)
        set_query_threshold(distance_kernel, quantizer, state)
    padding_state = tile.states[len(queries)]
    padding_state.threshold = np.nan  # Every comparison with NaN fails, so no row passes.
    padding_state.float64_threshold = np.nan


@kernel
def _scan_panels(
    distance_kernel: DistanceKernel,
    packed_rows: PackedRows,
    request: SearchRequest,
    block: QueryBlock,
    plan: ScanPlan,
    work_budget: int,
) -> tuple[int, bool]:
    """Scan until the plan ends, the budget is spent, or a candidate list is full.

    Each group's PANEL_START advances, so the next call resumes. Return the number of panels scanned, and
    whether a list needs reranking.
    """
    n_done = 0
    is_full = False
    for group in plan.groups:
        for panel in range(group[PANEL_START], group[PANEL_STOP]):
            next_panel_words = packed_rows.words[min(panel + 1, len(packed_rows.words) - 1)]
            for tile_start in range(group[QUERY_START], group[QUERY_STOP], TILE_QUERIES):
                # Each tile prefetches one more word of the next panel.
                prefetch_word = (tile_start - group[QUERY_START]) // TILE_QUERIES
                simd.prefetch_row(next_panel_words, min(prefetch_word, len(next_panel_words) - 1))
                query_indices = plan.queries[tile_start:]
                compute_tile_sums(distance_kernel, packed_rows, panel, query_indices, block.tile)
                n_passed, has_filled_list = _filter_tile(
                    distance_kernel, packed_rows, request, block, query_indices, panel
                )
                work_budget -= n_passed * WORK_PER_CANDIDATE
                is_full |= has_filled_list
            n_pairs = (group[QUERY_STOP] - group[QUERY_START]) * PANEL_ROWS
            work_budget -= n_pairs * (request.queries.shape[1] + WORK_PER_THRESHOLD_TEST)
            group[PANEL_START] = panel + 1
            n_done += 1
            if is_full or work_budget < 0:
                return n_done, is_full
    return n_done, False


@inline
def _filter_tile(
    distance_kernel: DistanceKernel,
    packed_rows: PackedRows,
    request: SearchRequest,
    block: QueryBlock,
    query_indices: Array,
    panel: int,
) -> tuple[int, bool]:
    """Test the tile's sums, and list the rows that pass. Return their number, and whether a list is full."""
    pass_masks = block.tile.pass_masks
    n_passed = 0
    for tile_index in range(TILE_QUERIES):
        state = block.tile.states[np.uint64(query_indices[tile_index])]
        pass_masks[tile_index] = compute_pass_mask(
            distance_kernel, packed_rows, panel, state, block.tile.sums[tile_index]
        )
        n_passed += simd.count_set_bits(pass_masks[tile_index])
    if not n_passed:
        return 0, False
    return n_passed, add_tile_candidates(distance_kernel, packed_rows, request, block, query_indices, panel)


@inline
def add_tile_candidates(
    distance_kernel: DistanceKernel,
    packed_rows: PackedRows,
    request: SearchRequest,
    block: QueryBlock,
    query_indices: Array,
    panel: int,
) -> bool:
    """List the rows in the tile's `pass_masks`, and return whether a list needs reranking."""
    pass_masks = block.tile.pass_masks
    is_full = False
    if not block.k:
        for tile_index in range(TILE_QUERIES):
            is_full |= _add_radius_candidates(
                block, np.uint64(query_indices[tile_index]), pass_masks[tile_index], panel
            )
        return is_full
    query_mask = simd.to_bitmask(simd.load(pass_masks, 0, TILE_QUERIES) == 0) ^ ((1 << TILE_QUERIES) - 1)
    while query_mask:  # Visit only the queries for which a row has passed.
        tile_index = simd.count_trailing_zeros(query_mask)
        query_mask &= query_mask - 1
        is_full |= _add_knn_candidates(
            distance_kernel, packed_rows, request, block, query_indices[tile_index], tile_index, panel
        )
    return is_full


@inline
def _add_radius_candidates(block: QueryBlock, query: np.uint64, pass_mask: int, panel: int) -> bool:
    """Append the passing slots to the query's list, and return whether it is full."""
    state = block.tile.states[query]
    slots = block.candidate_ids[query]
    index = np.uint64(state.n_candidates)
    state.n_candidates += simd.count_set_bits(pass_mask)
    # Writing in pairs, and at least one pair, makes the loop predictable. Excess entries are past the count.
    while True:
        for _ in range(2):
            slots[index] = panel * PANEL_ROWS + simd.count_trailing_zeros(pass_mask)
            index += np.uint64(1)
            pass_mask &= pass_mask - 1
        if not pass_mask:
            return state.n_candidates >= block.max_candidates


@inline
def _add_knn_candidates(
    distance_kernel: DistanceKernel,
    packed_rows: PackedRows,
    request: SearchRequest,
    block: QueryBlock,
    query: int,
    tile_index: int,
    panel: int,
) -> bool:
    """List the passing rows and tighten the query's distance bound. Return whether to rerank the list."""
    pass_mask = block.tile.pass_masks[tile_index]
    sums = block.tile.sums[tile_index]
    state = block.tile.states[query]
    excluded_row = get_excluded_row(request, block.first_query + query)
    upper_bounds = select_buffer(block.upper_bounds, query)
    ids = block.candidate_ids[query]
    lower_bounds = block.candidate_lower_bounds[query]
    next_mask = pass_mask
    if simd.count_set_bits(pass_mask) > _ROWS_PER_BOUND_UPDATE > block.k:
        scores = compute_scores(distance_kernel, packed_rows, panel, state.score_factor, _ZERO_OFFSET, sums)
        next_mask &= _select_likely_nearest(scores, block.k, block.scores)
    while pass_mask:
        start = end = np.uint64(state.n_candidates)
        for _ in range(min(simd.count_set_bits(next_mask), _ROWS_PER_BOUND_UPDATE)):
            lane = simd.count_trailing_zeros(next_mask)
            next_mask &= next_mask - 1
            pass_mask ^= 1 << lane
            slot: Any = np.uint64(panel * PANEL_ROWS + lane)
            first_id = as_int(packed_rows.first_ids[slot])
            row = find_eligible_duplicate(request, packed_rows.next_duplicate, first_id, excluded_row)
            if row < 0:
                continue
            lower_bound, upper_bound = compute_distance_bounds(
                distance_kernel, packed_rows, slot, state, sums[lane]
            )
            ids[end] = row
            lower_bounds[end] = lower_bound
            block.new_upper_bounds[end - start] = upper_bound
            end += np.uint64(1)
        state.n_candidates = end
        push_masked_candidates(
            upper_bounds, make_lane_mask(as_int(end - start)), block.new_upper_bounds, ids[start:]
        )
        if get_threshold(upper_bounds) < state.distance_bound:
            state.distance_bound = get_threshold(upper_bounds)
            set_query_threshold(distance_kernel, packed_rows.quantizer, state)
            if pass_mask:
                pass_mask &= compute_pass_mask(distance_kernel, packed_rows, panel, state, sums)
        next_mask = pass_mask
    if state.n_candidates < block.max_candidates:
        return False
    _prune_candidates(state, ids, lower_bounds)
    return 4 * state.n_candidates > 3 * block.max_candidates


@inline
def _select_likely_nearest(scores: simd.Vector, k: int, scratch: Array) -> int:
    """Return a bit for the lowest of every four `scores`, or for a small k of every eight.

    Listing these rows first rejects most of the others, which saves a fifth of an IVF search of small cells.
    """
    simd.store(scratch, 0, scores)
    minima = simd.load(scratch, 0, _ROWS_PER_BOUND_UPDATE)
    for start in range(_ROWS_PER_BOUND_UPDATE, PANEL_ROWS, _ROWS_PER_BOUND_UPDATE):
        minima = simd.minimum(simd.load(scratch, start, _ROWS_PER_BOUND_UPDATE), minima)
    if k <= _MAX_K_FOR_HALF_UPDATE:
        minima = simd.minimum(simd.swap_halves(minima), minima)
    lane_mask = 0
    for start in range(0, PANEL_ROWS, _ROWS_PER_BOUND_UPDATE):
        lane_mask |= simd.to_bitmask(simd.load(scratch, start, _ROWS_PER_BOUND_UPDATE) == minima) << start
    return lane_mask


@inline
def _prune_candidates(state: np.record, ids: Array, lower_bounds: Array) -> None:
    """Remove the candidates whose lower bounds exceed the query's distance bound."""
    n_kept = np.uint64(0)
    for index in range(state.n_candidates):
        lower_bound = lower_bounds[index]
        ids[n_kept] = ids[index]
        lower_bounds[n_kept] = lower_bound
        n_kept += np.uint64(lower_bound <= state.distance_bound)
    state.n_candidates = n_kept


@inline
def _convert_slots_to_rows(
    packed_rows: PackedRows, request: SearchRequest, excluded_row: int, state: np.record, ids: Array
) -> None:
    """Replace each listed slot by its first eligible row, and remove the slots that have none."""
    n_kept = np.uint64(0)
    for slot in ids[: state.n_candidates]:
        first_id = as_int(packed_rows.first_ids[np.uint64(slot)])
        row = find_eligible_duplicate(request, packed_rows.next_duplicate, first_id, excluded_row)
        ids[n_kept] = row
        n_kept += np.uint64(row >= 0)
    state.n_candidates = n_kept


@kernel
def _rerank_candidate_lists(
    distance_kernel: DistanceKernel,
    packed_rows: PackedRows,
    request: SearchRequest,
    block: QueryBlock,
    exact_top_k: TopKBuffer,
    scratch: RerankScratch,
    out: SearchResults,
    start: int,
    stop: int,
    is_final: bool,
) -> None:
    """Rerank and empty the lists of the block's queries in [start, stop) that are at least half full.

    If `is_final`, rerank all of them and write their results. `exact_top_k` has one buffer per query.
    """
    for query in range(start, stop):
        state = block.tile.states[query]
        if not is_final and 2 * state.n_candidates < block.max_candidates:
            continue
        request_index = block.first_query + query
        ids = block.candidate_ids[query]
        if block.k:
            upper_bounds = select_buffer(block.upper_bounds, query)
            tighten_threshold(upper_bounds)
            state.distance_bound = min(state.distance_bound, get_threshold(upper_bounds))
            _prune_candidates(state, ids, block.candidate_lower_bounds[query])
        else:
            _convert_slots_to_rows(packed_rows, request, get_excluded_row(request, request_index), state, ids)
        top_k = select_buffer(exact_top_k, query)
        handler = get_result_handler(out, request, request_index, top_k)
        rerank_candidates(
            distance_kernel, scratch, request, request_index, ids[: state.n_candidates], handler
        )
        state.n_candidates = 0
        exact_bound = convert_to_scan_units(distance_kernel, get_distance_bound(handler))
        state.distance_bound = min(state.distance_bound, exact_bound)
        set_query_threshold(distance_kernel, packed_rows.quantizer, state)
        if is_final:
            finish_query(out, request, request_index, top_k)
