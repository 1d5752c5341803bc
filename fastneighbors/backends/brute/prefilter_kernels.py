"""The filtered scan: int8 lower bounds select the (query, row) pairs whose int16 codes are multiplied.

For each panel, a list starts with all queries. Each stage adds more axes to the listed queries' sums, and
removes the queries for which no row passes the test that `prefilter_encoding` derives. The rows that pass the
last stage get the same int16 test as in the unfiltered scan.
"""

from typing import NamedTuple

import numpy as np

from fastneighbors.backends.base import SearchRequest
from fastneighbors.backends.brute.int16_bounds import scale_distance_bounds
from fastneighbors.backends.brute.prefilter_encoding import (
    WRAPAROUND_DISTANCE,
    ProjectedQueries,
    ProjectedRows,
    compute_thresholds,
)
from fastneighbors.backends.brute.quantization import (
    PANEL_ROWS,
    TILE_QUERIES,
    PackedRows,
    QueryTile,
    compute_pass_mask,
    compute_tile_sums,
)
from fastneighbors.backends.brute.scan import WORK_PER_CANDIDATE, QueryBlock, add_tile_candidates
from fastneighbors.core import simd
from fastneighbors.core.arrays import Array, allocate_aligned_zeros
from fastneighbors.core.jit.decorators import as_int, inline, kernel, noinline
from fastneighbors.core.simd import Vector
from fastneighbors.metrics.distance import DistanceKernel

# The columns of `FilterScratch.pass_counts`.
PASSED_QUERIES, PASSED_ROWS = range(2)

_FILTER_ROWS = 64 if simd.HAS_AVX512 else 32  # The sums of TILE_QUERIES queries then take 8 registers.
_FILTER_WORDS = _FILTER_ROWS // 2
_QUERY_LANES = 16
_DOT_WORDS = 16
_TRANSPOSE_SIZE = 4  # Rows and words of one in-register transpose.
_MAX_SEPARATE_ROWS = 40  # If more rows pass in a tile, multiplying the whole panel is faster.


class FilterScratch(NamedTuple):
    """One thread's buffers for a block of queries. `n_slots` is as in `ProjectedQueries`."""

    distance_bounds: Array  # float32[n_slots]: in projected units
    thresholds: Array  # int32[n_slots]: from `compute_thresholds`, for the current panel and stage
    sums: Array  # int16[n_slots, PANEL_ROWS]: the sums of byte products so far
    queries: Array  # int32[n_slots + _QUERY_LANES]: the list, padded to whole tiles with the padding query
    row_masks: Array  # int64[n_slots + TILE_QUERIES]: for each list entry, a bit for each row that passed
    query_words: Array  # int32[n_queries + 1, width]: `QueryTile.words`, padded to whole vectors with zeros
    row_words: Array  # int32[PANEL_ROWS, width]: the codes of the rows that passed, padded likewise
    pass_counts: Array  # int64[n_stages, 2]: running totals of PASSED_QUERIES and PASSED_ROWS


class _StageInputs(NamedTuple):
    """The parts of `ProjectedRows` and `ProjectedQueries` for one test of one panel."""

    row_byte_pairs: Array  # int16[n_axis_pairs, PANEL_ROWS]
    half_squared_norms: Array  # int16[PANEL_ROWS]
    query_byte_pairs: Array  # int32[n_slots, >= n_axis_pairs]
    query_offsets: Array  # int32[n_slots]
    first_pair: np.uint64  # `FilterScratch.sums` covers the axis pairs before this one.
    stop_pair: np.uint64
    is_last: bool  # Whether no later test needs the sums.


def allocate_filter_scratch(queries: ProjectedQueries, tile: QueryTile) -> FilterScratch:
    """Return the scratch for the block whose queries are `tile`."""
    n_stages, n_slots = queries.errors.shape
    n_words = tile.words.shape[1]
    width = n_words + -n_words % _DOT_WORDS
    query_words = allocate_aligned_zeros((len(tile.words), width), np.int32)
    query_words[:, :n_words] = tile.words
    return FilterScratch(
        distance_bounds=allocate_aligned_zeros((n_slots,), np.float32),
        thresholds=allocate_aligned_zeros((n_slots,), np.int32),
        sums=allocate_aligned_zeros((n_slots, PANEL_ROWS), np.int16),
        queries=np.empty(n_slots + _QUERY_LANES, np.int32),
        row_masks=np.empty(n_slots + TILE_QUERIES, np.int64),
        query_words=query_words,
        row_words=allocate_aligned_zeros((PANEL_ROWS, width), np.int32),
        pass_counts=np.zeros((n_stages, 2), np.int64),
    )


@kernel
def scan_filtered_panels(
    distance_kernel: DistanceKernel,
    packed_rows: PackedRows,
    request: SearchRequest,
    block: QueryBlock,
    rows: ProjectedRows,
    queries: ProjectedQueries,
    scratch: FilterScratch,
    stages: Array,
    first_panel: int,
    stop_panel: int,
    work_budget: int,
) -> tuple[int, bool]:
    """Scan a range of panels for all queries, until it ends, the budget is spent, or a list is full.

    `stages` is int64[n >= 1], the increasing indices of the stages at whose ends the bounds are tested.
    Return the number of panels scanned, and whether a candidate list needs reranking.
    """
    tile = block.tile
    n_queries = len(tile.states) - 1
    for query in range(n_queries):
        _update_distance_bound(packed_rows, rows, tile, query, scratch)
    is_full = False
    panel = first_panel
    while panel < stop_panel and work_budget >= 0 and not is_full:
        n_listed = _filter_panel(packed_rows.words, rows, queries, scratch, stages, panel, n_queries)
        _transpose_passed_rows(packed_rows.words[panel], n_listed, scratch)
        for tile_start in range(0, n_listed, TILE_QUERIES):
            query_indices = scratch.queries[tile_start:]
            row_masks = scratch.row_masks[tile_start:]
            if _count_tile_rows(row_masks) > _MAX_SEPARATE_ROWS:
                compute_tile_sums(distance_kernel, packed_rows, panel, query_indices, tile)
            else:
                _compute_masked_sums(scratch, query_indices, row_masks, tile.sums)
            for tile_index in range(TILE_QUERIES):
                state = tile.states[np.uint64(query_indices[tile_index])]
                tile.pass_masks[tile_index] = row_masks[tile_index] & compute_pass_mask(
                    distance_kernel, packed_rows, panel, state, tile.sums[tile_index]
                )
            n_passed = _count_tile_rows(tile.pass_masks)
            if n_passed:
                is_full |= add_tile_candidates(
                    distance_kernel, packed_rows, request, block, query_indices, panel
                )
                work_budget -= n_passed * WORK_PER_CANDIDATE
                for query in query_indices[:TILE_QUERIES]:
                    _update_distance_bound(packed_rows, rows, tile, query, scratch)
        work_budget -= (n_queries + n_listed) * PANEL_ROWS * request.queries.shape[1] // 2
        panel += 1
    return panel - first_panel, is_full


@inline
def _update_distance_bound(
    packed_rows: PackedRows, rows: ProjectedRows, tile: QueryTile, query: int, scratch: FilterScratch
) -> None:
    bound = scale_distance_bounds(packed_rows.quantizer, tile.states[np.uint64(query)].distance_bound)
    scratch.distance_bounds[np.uint64(query)] = min(bound * rows.projection.scale, WRAPAROUND_DISTANCE)


@inline
def _count_tile_rows(row_masks: Array) -> int:
    n_rows = 0
    for tile_index in range(TILE_QUERIES):
        n_rows += simd.count_set_bits(row_masks[tile_index])
    return n_rows


@inline
def _filter_panel(
    words: Array,
    rows: ProjectedRows,
    queries: ProjectedQueries,
    scratch: FilterScratch,
    stages: Array,
    panel: int,
    n_queries: int,
) -> int:
    """Fill `scratch.queries` and `scratch.row_masks` for `panel`, and return the unpadded list length.

    Meanwhile, prefetch the panel's `words`, which are those of `PackedRows`, and the next panel's bytes.
    """
    for start in range(0, n_queries + TILE_QUERIES, _QUERY_LANES):
        indices = simd.lane_indices(np.int32, _QUERY_LANES) + start
        simd.store(scratch.queries, start, simd.minimum(indices, n_queries))
    n_listed = n_queries
    next_panel = min(panel + 1, len(words) - 1)
    simd.prefetch_row(rows.max_errors, next_panel)
    first_pair = 0
    for stage in stages:
        simd.prefetch_row(rows.half_squared_norms[next_panel], stage)
        for start in range(0, n_queries, _QUERY_LANES):
            bounds = simd.load(scratch.distance_bounds, start, _QUERY_LANES)
            errors = simd.load(queries.errors, (stage, start), _QUERY_LANES)
            thresholds = compute_thresholds(bounds + errors + rows.max_errors[panel, stage])
            simd.store(scratch.thresholds, start, thresholds)
        inputs = _StageInputs(
            row_byte_pairs=rows.byte_pairs[panel],
            half_squared_norms=rows.half_squared_norms[panel, stage],
            query_byte_pairs=queries.byte_pairs,
            query_offsets=queries.offsets[stage],
            first_pair=np.uint64(first_pair),
            stop_pair=np.uint64(rows.projection.stage_stops[stage]),
            is_last=stage == stages[-1],
        )
        n_listed = _filter_listed_queries(
            inputs, scratch, n_listed, words[panel], rows.byte_pairs[next_panel]
        )
        while n_listed and scratch.queries[n_listed - 1] == n_queries:  # The padding query may have passed.
            n_listed -= 1
        simd.store(scratch.queries, n_listed, simd.splat(np.int32(n_queries), TILE_QUERIES))
        simd.store(scratch.row_masks, n_listed, simd.splat(0, TILE_QUERIES))
        n_rows = 0
        for row_mask in scratch.row_masks[:n_listed]:
            n_rows += simd.count_set_bits(row_mask)
        scratch.pass_counts[stage, PASSED_QUERIES] += n_listed
        scratch.pass_counts[stage, PASSED_ROWS] += n_rows
        if not n_listed:
            break
        first_pair = rows.projection.stage_stops[stage]
    return n_listed


@noinline
def _filter_listed_queries(
    inputs: _StageInputs, scratch: FilterScratch, n_listed: int, panel_words: Array, next_byte_pairs: Array
) -> int:
    """Keep the list entries for which a row passes the stage, and return their number.

    The first stage also prefetches `panel_words` and `next_byte_pairs`, which has no more rows.
    """
    listed_queries = scratch.queries
    n_prefetched = len(panel_words) if inputs.first_pair else 0
    prefetches_per_tile = len(panel_words) * TILE_QUERIES // n_listed + 1
    n_kept = np.uint64(0)
    for tile_start in range(0, n_listed, TILE_QUERIES):
        if n_prefetched < len(panel_words):
            for word in range(n_prefetched, n_prefetched + prefetches_per_tile):
                simd.prefetch_row(panel_words, min(word, len(panel_words) - 1))
                simd.prefetch_row(next_byte_pairs, min(word, len(next_byte_pairs) - 1))
            n_prefetched += prefetches_per_tile
        query0 = np.uint64(listed_queries[np.uint64(tile_start)])
        query1 = np.uint64(listed_queries[np.uint64(tile_start + 1)])
        query2 = np.uint64(listed_queries[np.uint64(tile_start + 2)])
        query3 = np.uint64(listed_queries[np.uint64(tile_start + 3)])
        mask0, mask1, mask2, mask3 = _test_tile(inputs, scratch, query0, query1, query2, query3)
        n_kept = _keep_passed_query(scratch, n_kept, query0, mask0)
        n_kept = _keep_passed_query(scratch, n_kept, query1, mask1)
        n_kept = _keep_passed_query(scratch, n_kept, query2, mask2)
        n_kept = _keep_passed_query(scratch, n_kept, query3, mask3)
    return as_int(n_kept)


@inline
def _keep_passed_query(
    scratch: FilterScratch, n_kept: np.uint64, query: np.uint64, row_mask: int
) -> np.uint64:
    """Append `query` to the first `n_kept` list entries if a row passed, and return their new number."""
    scratch.queries[n_kept] = query
    scratch.row_masks[n_kept] = row_mask
    return n_kept + np.uint64(row_mask != 0)


@inline
def _broadcast_int16(word: int) -> Vector:
    return simd.reinterpret(simd.splat(word, _FILTER_WORDS), np.int16)


@inline
def _test_tile(
    inputs: _StageInputs,
    scratch: FilterScratch,
    query0: np.uint64,
    query1: np.uint64,
    query2: np.uint64,
    query3: np.uint64,
) -> tuple[int, int, int, int]:
    """Add the stage's axes to the sums of four queries, and return the masks of the rows that pass."""
    byte_pairs = inputs.query_byte_pairs
    mask0 = mask1 = mask2 = mask3 = 0
    for lane in range(0, PANEL_ROWS, _FILTER_ROWS):
        sums0 = sums1 = sums2 = sums3 = simd.splat(np.int16(0), _FILTER_ROWS)
        if inputs.first_pair:
            sums0 = simd.load(scratch.sums, (query0, lane), _FILTER_ROWS)
            sums1 = simd.load(scratch.sums, (query1, lane), _FILTER_ROWS)
            sums2 = simd.load(scratch.sums, (query2, lane), _FILTER_ROWS)
            sums3 = simd.load(scratch.sums, (query3, lane), _FILTER_ROWS)
        for pair in range(inputs.first_pair, inputs.stop_pair):
            row_bytes = simd.load(inputs.row_byte_pairs, (pair, lane), _FILTER_ROWS)
            sums0 += simd.dot_byte_pairs(row_bytes, _broadcast_int16(byte_pairs[query0, pair]))
            sums1 += simd.dot_byte_pairs(row_bytes, _broadcast_int16(byte_pairs[query1, pair]))
            sums2 += simd.dot_byte_pairs(row_bytes, _broadcast_int16(byte_pairs[query2, pair]))
            sums3 += simd.dot_byte_pairs(row_bytes, _broadcast_int16(byte_pairs[query3, pair]))
        if not inputs.is_last:
            simd.store(scratch.sums, (query0, lane), sums0)
            simd.store(scratch.sums, (query1, lane), sums1)
            simd.store(scratch.sums, (query2, lane), sums2)
            simd.store(scratch.sums, (query3, lane), sums3)
        norms = simd.load(inputs.half_squared_norms, lane, _FILTER_ROWS)
        mask0 |= _test_sums(inputs, scratch, query0, sums0 + norms) << lane
        mask1 |= _test_sums(inputs, scratch, query1, sums1 + norms) << lane
        mask2 |= _test_sums(inputs, scratch, query2, sums2 + norms) << lane
        mask3 |= _test_sums(inputs, scratch, query3, sums3 + norms) << lane
    return mask0, mask1, mask2, mask3


@inline
def _test_sums(inputs: _StageInputs, scratch: FilterScratch, query: np.uint64, sums: Vector) -> int:
    """Return a bit for each lane that passes. `sums` has all terms of the test but the query's offset."""
    half_squares = sums + _broadcast_int16(inputs.query_offsets[query])
    return simd.to_bitmask(half_squares <= _broadcast_int16(scratch.thresholds[query]))


@inline
def _transpose_passed_rows(panel_words: Array, n_listed: int, scratch: FilterScratch) -> None:
    """Copy the rows that passed from `panel_words`, int32[n_words, PANEL_ROWS], to `scratch.row_words`."""
    row_mask = 0
    for index in range(n_listed):
        row_mask |= scratch.row_masks[index]
    n_vectorized = len(panel_words) & -_TRANSPOSE_SIZE
    while row_mask:
        lane = simd.count_trailing_zeros(row_mask) & -_TRANSPOSE_SIZE
        row_mask &= ~(((1 << _TRANSPOSE_SIZE) - 1) << lane)
        for word in range(0, n_vectorized, _TRANSPOSE_SIZE):
            block = (
                simd.load(panel_words, (word, lane), _TRANSPOSE_SIZE),
                simd.load(panel_words, (word + 1, lane), _TRANSPOSE_SIZE),
                simd.load(panel_words, (word + 2, lane), _TRANSPOSE_SIZE),
                simd.load(panel_words, (word + 3, lane), _TRANSPOSE_SIZE),
            )
            for offset, vector in enumerate(simd.transpose(block)):
                simd.store(scratch.row_words, (lane + offset, word), vector)
        for word in range(n_vectorized, len(panel_words)):
            for row in range(lane, lane + _TRANSPOSE_SIZE):
                scratch.row_words[np.uint64(row), word] = panel_words[word, np.uint64(row)]


@inline
def _compute_masked_sums(scratch: FilterScratch, query_indices: Array, row_masks: Array, out: Array) -> None:
    """Write the int16 dot products of a tile to `out`, as in `QueryTile.sums`, but only at the set bits."""
    for tile_index in range(TILE_QUERIES):
        query = np.uint64(query_indices[tile_index])
        row_mask = row_masks[tile_index]
        while row_mask:
            lane = np.uint64(simd.count_trailing_zeros(row_mask))
            row_mask &= row_mask - 1
            sums = simd.splat(np.int32(0), _DOT_WORDS)
            for word in range(0, scratch.row_words.shape[1], _DOT_WORDS):
                sums += simd.dot_int16_pairs(
                    simd.load(scratch.row_words, (lane, word), _DOT_WORDS),
                    simd.load(scratch.query_words, (query, word), _DOT_WORDS),
                )
            out[tile_index, lane] = simd.reduce_sum(sums)
