"""Result handlers, which let one search kernel serve both k-nearest and radius queries.

For each query, a kernel calls `begin_query`, reports rows to the handler from `get_result_handler`, and calls
`finish_query`. The type of `out` selects the implementations at compile time: `Neighbors` uses a `TopKBuffer`
as its handler, and `RadiusResults` uses a `RadiusHandler`. Rows are numbered within the searcher.
"""

from typing import Any, NamedTuple

import numpy as np

from fastneighbors.backends.base import Neighbors, RadiusResults, SearchRequest, SearchResults
from fastneighbors.backends.common.top_k import (
    TopKBuffer,
    get_threshold,
    passes_threshold,
    push_candidate,
    push_masked_candidates,
    reset_buffer,
    sort_top_k,
)
from fastneighbors.core import simd
from fastneighbors.core.arrays import Array
from fastneighbors.core.jit.decorators import as_int, implements, inline

CANDIDATE_LANES = 64  # The length of the `distances` argument of `add_masked_results`.


class RadiusHandler(NamedTuple):
    """One query's view of `RadiusResults`. It counts all results, and stores those that fit."""

    radius: float  # Inclusive.
    first_position: int  # The position of the searcher's row 0.
    counter: Array  # int64[>= 1]: its first entry is the number of results so far
    distances: Array  # float64[capacity]
    ids: Array  # int32[capacity]: positions


type ResultHandler = TopKBuffer | RadiusHandler


def begin_query(out: SearchResults, request: SearchRequest, query_index: int, top_k: TopKBuffer) -> None:
    """Prepare for one query. `top_k` is in use until `finish_query`."""
    raise NotImplementedError


def get_result_handler(
    out: SearchResults, request: SearchRequest, query_index: int, top_k: TopKBuffer
) -> Any:
    """Return the query's `ResultHandler`, whose class depends on that of `out`."""
    raise NotImplementedError


def finish_query(out: SearchResults, request: SearchRequest, query_index: int, top_k: TopKBuffer) -> None:
    """Merge the query's results into `out`."""
    raise NotImplementedError


def prefetch_results(out: SearchResults, query_index: int) -> None:
    """Prefetch the entries of `out` that a later query will use."""
    raise NotImplementedError


def get_distance_bound(handler: ResultHandler) -> float:
    """Return the distance beyond which the handler accepts no row."""
    raise NotImplementedError


def accepts_candidate(handler: ResultHandler, distance: float, row: int) -> bool:
    """Return whether the row can still be a result."""
    raise NotImplementedError


def add_result(handler: ResultHandler, distance: float, row: int) -> None:
    """Add a row for which `accepts_candidate` is true."""
    raise NotImplementedError


def add_masked_results(handler: ResultHandler, lane_mask: int, distances: Array, rows: Array) -> None:
    """Add the acceptable rows among those at the set bits of `lane_mask`.

    `distances` is float64[CANDIDATE_LANES] and `rows` is int32. At most MAX_CANDIDATES_PER_PUSH bits are set.
    """
    raise NotImplementedError


@inline
def get_excluded_row(request: SearchRequest, query_index: int) -> int:
    """Return the searcher's row that the query must not return. It is out of range if there is none."""
    if not len(request.excluded_positions):
        return -1
    return as_int(request.excluded_positions[query_index]) - request.first_position


@inline
def is_eligible(request: SearchRequest, row: int, excluded_row: int) -> bool:
    """Return whether `row` is neither excluded nor deleted. The tombstones must be in row order."""
    return row != excluded_row and (
        not len(request.tombstones) or request.tombstones[row] < request.visibility_threshold
    )


@implements(begin_query, Neighbors)
def _begin_knn_query(out: Neighbors, request: SearchRequest, query_index: int, top_k: TopKBuffer) -> None:
    # Earlier searchers have lower ids, so their k-th neighbor wins a tie.
    reset_buffer(top_k, out.distances[query_index, top_k.k - 1] if request.first_position else np.inf)


@implements(get_result_handler, Neighbors)
def _get_knn_handler(
    out: Neighbors, request: SearchRequest, query_index: int, top_k: TopKBuffer
) -> TopKBuffer:
    return top_k


@implements(finish_query, Neighbors)
def _merge_neighbors(out: Neighbors, request: SearchRequest, query_index: int, top_k: TopKBuffer) -> None:
    new_distances, new_ids = sort_top_k(top_k)
    k = top_k.k
    distances = out.distances[query_index]
    ids = out.ids[query_index]
    if not request.first_position:  # This is the first searcher, so `out` is uninitialized.
        for rank in range(len(new_ids)):
            distances[rank] = new_distances[rank]
            ids[rank] = new_ids[rank]
        for rank in range(len(new_ids), k):
            distances[rank] = np.inf
            ids[rank] = -1
        return
    # Count the new neighbors that enter the top k, then merge in place from the back.
    n_new = 0
    while n_new < len(new_ids) and new_distances[n_new] < distances[k - 1 - n_new]:
        n_new += 1
    n_old = k - n_new
    while n_new:
        if n_old and distances[n_old - 1] > new_distances[n_new - 1]:
            n_old -= 1
            distances[n_old + n_new] = distances[n_old]
            ids[n_old + n_new] = ids[n_old]
        else:
            n_new -= 1
            distances[n_old + n_new] = new_distances[n_new]
            ids[n_old + n_new] = request.first_position + new_ids[n_new]


@implements(prefetch_results, Neighbors)
def _prefetch_neighbors(out: Neighbors, query_index: int) -> None:
    for rank in (0, out.ids.shape[1] - 1):
        simd.prefetch(out.distances, (query_index, rank))
        simd.prefetch(out.ids, (query_index, rank))


implements(get_distance_bound, TopKBuffer)(get_threshold)
implements(accepts_candidate, TopKBuffer)(passes_threshold)
implements(add_result, TopKBuffer)(push_candidate)
implements(add_masked_results, TopKBuffer)(push_masked_candidates)


@implements(begin_query, RadiusResults)
@implements(finish_query, RadiusResults)
def _do_nothing(out: RadiusResults, request: SearchRequest, query_index: int, top_k: TopKBuffer) -> None:
    """A `RadiusHandler` writes to `out` directly."""


@implements(get_result_handler, RadiusResults)
def _get_radius_handler(
    out: RadiusResults, request: SearchRequest, query_index: int, top_k: TopKBuffer
) -> RadiusHandler:
    start = out.starts[query_index]
    stop = out.stops[query_index]
    return RadiusHandler(
        radius=out.radii[query_index],
        first_position=request.first_position,
        counter=out.counts[query_index:],
        distances=out.distances[start:stop],
        ids=out.ids[start:stop],
    )


@implements(prefetch_results, RadiusResults)
def _prefetch_radius_results(out: RadiusResults, query_index: int) -> None:
    simd.prefetch(out.radii, query_index)
    simd.prefetch(out.counts, query_index)
    simd.prefetch(out.starts, query_index)
    simd.prefetch(out.stops, query_index)


@implements(get_distance_bound, RadiusHandler)
def _get_radius(handler: RadiusHandler) -> float:
    return handler.radius


@implements(accepts_candidate, RadiusHandler)
def _is_within_radius(handler: RadiusHandler, distance: float, row: int) -> bool:
    return distance <= handler.radius


@implements(add_result, RadiusHandler)
def _append_result(handler: RadiusHandler, distance: float, row: int) -> None:
    count = handler.counter[0]
    if count < len(handler.ids):
        handler.distances[np.uint64(count)] = distance
        handler.ids[np.uint64(count)] = handler.first_position + row
    handler.counter[0] = count + 1


@implements(add_masked_results, RadiusHandler)
def _append_masked_results(handler: RadiusHandler, lane_mask: int, distances: Array, rows: Array) -> None:
    lane_mask &= simd.to_bitmask(simd.load(distances, 0, CANDIDATE_LANES) <= handler.radius)
    while lane_mask and handler.counter[0] < len(handler.ids):
        lane = simd.count_trailing_zeros(lane_mask)
        lane_mask &= lane_mask - 1
        add_result(handler, distances[lane], rows[lane])
    handler.counter[0] += simd.count_set_bits(lane_mask)  # These did not fit.
