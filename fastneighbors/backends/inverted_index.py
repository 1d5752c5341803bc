"""Exact search of sparse rows with an inverted index.

The dot products of a query with all rows are accumulated from the row lists of its nonzero columns. Squared
distances follow from |x|^2 + |q|^2 - 2 x.q. Where that difference cancels, the distance is recomputed from
the two rows' entries.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse

from fastneighbors.backends.base import SearchRequest, SearchResults
from fastneighbors.backends.common.result_handlers import (
    ResultHandler,
    accepts_candidate,
    add_result,
    begin_query,
    finish_query,
    get_distance_bound,
    get_excluded_row,
    get_result_handler,
)
from fastneighbors.backends.common.top_k import TopKBuffer
from fastneighbors.core import simd
from fastneighbors.core.algorithms.partition import make_lane_mask
from fastneighbors.core.arrays import Array
from fastneighbors.core.jit.decorators import inline, kernel, noinline
from fastneighbors.metrics.distance import (
    POINT_LANES,
    TO_COSINE,
    SquaredL2,
    get_max_reduced_distance,
    get_min_distance,
)

# Work is counted in values read.
_WORK_PER_YIELD = 3 * 10**7
_RECOMPUTE_WORK_PER_ENTRY = 10
# A squared distance below this fraction of the sum of the squared norms has lost digits to cancellation.
_CANCELLATION_RATIO = 1e-4


class CsrArrays(NamedTuple):
    """The arrays of a CSR matrix, or of a CSC matrix read as its transpose."""

    starts: Array  # int32 or int64[n_rows + 1]
    indices: Array  # int32 or int64[n_nonzeros], increasing within each row
    values: Array  # float64[n_nonzeros]

    @classmethod
    def from_matrix(cls, matrix: scipy.sparse.csr_array | scipy.sparse.csc_array) -> CsrArrays:
        """Return the arrays of `matrix`, without a copy."""
        return cls(starts=matrix.indptr, indices=matrix.indices, values=matrix.data)


class InvertedIndex(NamedTuple):
    """The indexed matrix in both orientations."""

    rows: CsrArrays  # The nonzero columns of each row.
    columns: CsrArrays  # The nonzero rows of each column.
    squared_norms: Array  # float64[n_rows + POINT_LANES]


@kernel
def search_inverted_index(
    distance_kernel: SquaredL2,
    index: InvertedIndex,
    queries: CsrArrays,
    request: SearchRequest,
    start: int,
    stop: int,
    dot_products: Array,
    top_k: TopKBuffer,
    out: SearchResults,
) -> int:
    """Answer the queries in [start, stop) until the work reaches _WORK_PER_YIELD. Return the next index.

    `request.queries` is float64[n_queries, 1] and holds the queries' squared norms. `dot_products` is
    float64[n_rows + POINT_LANES]. It must be zero, and is zero again on return.
    """
    query_index = start
    work = 0
    while query_index < stop and work < _WORK_PER_YIELD:
        query_columns, query_values = _get_entries(queries, query_index)
        for entry in range(len(query_columns)):
            rows, row_values = _get_entries(index.columns, query_columns[entry])
            query_value = query_values[entry]
            work += len(rows)
            for offset in range(len(rows)):
                dot_products[np.uint64(rows[offset])] += query_value * row_values[offset]
        begin_query(out, request, query_index, top_k)
        handler = get_result_handler(out, request, query_index, top_k)
        squared_norm = request.queries[query_index, 0]
        excluded_row = get_excluded_row(request, query_index)
        work += _collect_results(
            distance_kernel,
            index,
            query_columns,
            query_values,
            squared_norm,
            excluded_row,
            dot_products,
            handler,
        )
        finish_query(out, request, query_index, top_k)
        query_index += 1
    return query_index


@inline
def _get_entries(matrix: CsrArrays, row: int) -> tuple[Array, Array]:
    start = matrix.starts[row]
    stop = matrix.starts[row + 1]
    return matrix.indices[start:stop], matrix.values[start:stop]


@inline
def _collect_results(
    distance_kernel: SquaredL2,
    index: InvertedIndex,
    query_columns: Array,
    query_values: Array,
    query_squared_norm: float,
    excluded_row: int,
    dot_products: Array,
    handler: ResultHandler,
) -> int:
    """Turn one query's dot products into results, and reset them to zero. Return the work done."""
    n_rows = len(index.rows.starts) - 1
    work = n_rows
    for start in range(0, n_rows, POINT_LANES):
        norm_sums = simd.load(index.squared_norms, start, POINT_LANES) + query_squared_norm
        squared_distances = norm_sums - simd.load(dot_products, start, POINT_LANES) * 2.0
        max_reduced = get_max_reduced_distance(distance_kernel, get_distance_bound(handler))
        limits = simd.maximum(norm_sums * _CANCELLATION_RATIO, max_reduced)
        lane_mask = simd.to_bitmask(squared_distances <= limits) & make_lane_mask(n_rows - start)
        while lane_mask:
            row = start + simd.count_trailing_zeros(lane_mask)
            lane_mask &= lane_mask - 1
            norm_sum = index.squared_norms[row] + query_squared_norm
            squared_distance = norm_sum - dot_products[row] * 2.0
            if squared_distance <= _CANCELLATION_RATIO * norm_sum:
                row_columns, row_values = _get_entries(index.rows, row)
                squared_distance = _compute_squared_distance(
                    query_columns, query_values, row_columns, row_values
                )
                work += _RECOMPUTE_WORK_PER_ENTRY * len(query_columns)
            # For cosine, norms are 1 or 0, and a zero row is orthogonal to every nonzero row.
            has_one_zero_row = distance_kernel.conversion == TO_COSINE and norm_sum == 1
            distance = 1.0 if has_one_zero_row else get_min_distance(distance_kernel, squared_distance)
            if row != excluded_row and accepts_candidate(handler, distance, row):
                add_result(handler, distance, row)
        simd.store(dot_products, start, simd.splat(0.0, POINT_LANES))
    return work


@noinline
def _compute_squared_distance(
    left_columns: Array, left_values: Array, right_columns: Array, right_values: Array
) -> float:
    """Return the squared distance between two sparse rows, by merging their sorted columns."""
    left = 0
    right = 0
    total = 0.0
    while left < len(left_columns) or right < len(right_columns):
        has_left = right == len(right_columns) or (
            left < len(left_columns) and left_columns[left] <= right_columns[right]
        )
        has_right = left == len(left_columns) or (
            right < len(right_columns) and right_columns[right] <= left_columns[left]
        )
        difference = (left_values[left] if has_left else 0.0) - (right_values[right] if has_right else 0.0)
        total += difference * difference
        left += has_left
        right += has_right
    return total
