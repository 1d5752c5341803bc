"""Reranking: exact float64 distances for the candidates that a low-precision search has selected."""

from typing import NamedTuple

import numpy as np

from fastneighbors.backends.base import SearchRequest
from fastneighbors.backends.common.result_handlers import (
    ResultHandler,
    accepts_candidate,
    add_result,
    get_distance_bound,
    get_excluded_row,
    is_eligible,
)
from fastneighbors.backends.common.stored_rows import RowBytes, StoredRows
from fastneighbors.core import simd
from fastneighbors.core.algorithms.partition import make_lane_mask
from fastneighbors.core.algorithms.stored_values import load_as_float64
from fastneighbors.core.arrays import Array
from fastneighbors.core.jit.decorators import as_int, inline, noinline
from fastneighbors.metrics.distance import (
    POINT_LANES,
    DistanceKernel,
    accumulate_columns,
    get_max_reduced_distance,
    write_distances,
)
from fastneighbors.metrics.traits import get_traits
from fastneighbors.metrics.transforms import normalize_columns, scale_values

_TRANSPOSE_SIZE = 4  # Rows and columns of one in-register transpose.
_MAX_GATHERED_COLUMNS = 128  # Wider rows are processed in column chunks that fit the L1 cache.


class RerankScratch(NamedTuple):
    """The indexed rows, and one thread's buffers for a batch of POINT_LANES candidates."""

    rows: RowBytes
    next_duplicate: Array  # int32[n_rows]: the next id with an identical row, or -1
    gathered_columns: Array  # float64[columns per chunk, POINT_LANES]: the batch, transposed
    distances: Array  # float64[POINT_LANES]


def allocate_rerank_scratch(
    distance_kernel: DistanceKernel, rows: StoredRows, next_duplicate: Array
) -> RerankScratch:
    """Return the scratch for one thread."""
    n_columns = rows.shape[1]
    # Normalization needs whole rows, and so does `write_distances` with an approximate reduced distance.
    if not (
        rows.row_bytes.decoder.normalizes or get_traits(distance_kernel).has_approximate_reduced_distance
    ):
        n_columns = min(n_columns, _MAX_GATHERED_COLUMNS)
    return RerankScratch(
        rows=rows.row_bytes,
        next_duplicate=next_duplicate,
        gathered_columns=np.zeros((n_columns, POINT_LANES)),
        distances=np.empty(POINT_LANES),
    )


@inline
def find_eligible_duplicate(
    request: SearchRequest, next_duplicate: Array, row: int, excluded_row: int
) -> int:
    """Return the first eligible row among `row` and its later duplicates, or -1."""
    while row >= 0 and not is_eligible(request, row, excluded_row):
        row = as_int(next_duplicate[row])
    return row


@inline
def rerank_candidates(
    distance_kernel: DistanceKernel,
    scratch: RerankScratch,
    request: SearchRequest,
    query_index: int,
    ids: Array,
    handler: ResultHandler,
) -> None:
    """Compute the distances of the rows `ids`, int32[n_candidates], and pass them to `handler`.

    The rows must be eligible. Each one also stands for its later duplicates.
    """
    query = request.queries[query_index]
    excluded_row = get_excluded_row(request, query_index)
    # The hardware prefetcher is enough for wide rows.
    n_prefetched = len(ids) * (len(query) <= _MAX_GATHERED_COLUMNS)
    for index in range(min(POINT_LANES, n_prefetched)):
        simd.prefetch_row(scratch.rows.data, ids[index])
    for start in range(0, len(ids), POINT_LANES):
        batch = ids[start : start + POINT_LANES]
        for index in range(len(batch)):
            if start + POINT_LANES + index < n_prefetched:
                simd.prefetch_row(scratch.rows.data, ids[start + POINT_LANES + index])
            simd.prefetch(scratch.next_duplicate, batch[index])

        reduced = simd.splat(0.0, POINT_LANES)
        for first_column in range(0, len(query), len(scratch.gathered_columns)):
            query_chunk = query[first_column : first_column + len(scratch.gathered_columns)]
            _gather_columns(scratch.rows, batch, first_column, scratch.gathered_columns[: len(query_chunk)])
            reduced = accumulate_columns(distance_kernel, reduced, scratch.gathered_columns, 0, query_chunk)
        max_reduced = get_max_reduced_distance(distance_kernel, get_distance_bound(handler))
        lane_mask = simd.to_bitmask(reduced <= max_reduced) & make_lane_mask(len(batch))
        write_distances(
            distance_kernel, reduced, lane_mask, scratch.gathered_columns, 0, query, scratch.distances
        )

        while lane_mask:
            lane = simd.count_trailing_zeros(lane_mask)
            lane_mask &= lane_mask - 1
            row = as_int(batch[lane])
            while row >= 0 and accepts_candidate(handler, scratch.distances[lane], row):
                add_result(handler, scratch.distances[lane], row)
                next_row = as_int(scratch.next_duplicate[row])
                row = find_eligible_duplicate(request, scratch.next_duplicate, next_row, excluded_row)


@noinline
def _gather_columns(rows: RowBytes, batch: Array, first_column: int, out: Array) -> None:
    """Fill `out`, float64[n_columns, POINT_LANES], with columns of the transformed rows `batch`."""
    decoder = rows.decoder
    n_columns = len(out) - decoder.normalizes
    n_vectorized = n_columns & -_TRANSPOSE_SIZE
    last = len(batch) - 1  # The last row pads a short batch.
    for lane in range(0, len(batch), _TRANSPOSE_SIZE):
        ids = batch[lane], batch[min(lane + 1, last)], batch[min(lane + 2, last)], batch[min(lane + 3, last)]
        for column in range(0, n_vectorized, _TRANSPOSE_SIZE):
            start = first_column + column
            block = (
                load_as_float64(rows.data, decoder.value_type, ids[0], start, _TRANSPOSE_SIZE),
                load_as_float64(rows.data, decoder.value_type, ids[1], start, _TRANSPOSE_SIZE),
                load_as_float64(rows.data, decoder.value_type, ids[2], start, _TRANSPOSE_SIZE),
                load_as_float64(rows.data, decoder.value_type, ids[3], start, _TRANSPOSE_SIZE),
            )
            for offset, values in enumerate(simd.transpose(block)):
                simd.store(out, (column + offset, lane), values)
    for column in range(n_vectorized, n_columns):
        for lane in range(len(batch)):
            value = load_as_float64(rows.data, decoder.value_type, batch[lane], first_column + column, 1)
            simd.store(out, (column, lane), value)
    for column in range(n_columns if len(decoder.scaling) else 0):
        unscaled = simd.load(out, (column, 0), POINT_LANES)
        simd.store(out, (column, 0), scale_values(decoder.scaling, first_column + column, unscaled))
    if decoder.normalizes:
        normalize_columns(decoder, out)
