"""Builds radius search and post-filtered search from k-nearest searches of growing depth.

The depth is the k of the inner search. It grows until the results pass the radius, or hold enough eligible
rows, so the outer search inherits the recall of the inner one.
"""

import math
from collections.abc import Callable

import numpy as np

from fastneighbors.backends.base import Neighbors, RadiusResults, SearchRequest, SearchResults
from fastneighbors.core.arrays import Array, make_chunks

MAX_DEPTH = 4096

_DEPTH_GROWTH = 1.5
_FIRST_RADIUS_DEPTH = 16
_RADIUS_DEPTH_GROWTH = 4
_MAX_HELD_NEIGHBORS = 1 << 20

# Fills the `Neighbors`, and returns the indices of the queries that it leaves to exact search.
type NearestSearch = Callable[[SearchRequest, Neighbors], Array]


def choose_filtered_depth(request: SearchRequest, k: int) -> int:
    """Return a depth that holds `k` eligible rows for most queries, if those rows are spread evenly."""
    if not len(request.tombstones):
        return k
    fraction = request.eligible_fraction
    min_expected_count = k + 1.3 * math.sqrt(k * (1 - fraction)) - 0.5  # about the binomial 90% quantile
    depth = k
    while depth * fraction < min_expected_count and depth <= MAX_DEPTH:
        depth = _grow_depth(depth)
    return depth


def search_by_deepening(search_nearest: NearestSearch, request: SearchRequest, out: SearchResults) -> Array:
    """Fill `out`, and return the indices of the queries that need exact search."""
    pending = np.arange(len(request.queries))
    needs_exact_search = np.ones(len(pending), bool)
    depth = choose_filtered_depth(request, out.k) if out.k else _FIRST_RADIUS_DEPTH
    while len(pending) and depth <= MAX_DEPTH:
        unfinished = []
        for chunk in make_chunks(len(pending), _MAX_HELD_NEIGHBORS // depth):
            queries = pending[chunk]
            neighbors = Neighbors.allocate_results(len(queries), depth)
            if len(abandoned := search_nearest(request.select_queries(queries), neighbors)):
                searched = np.delete(np.arange(len(queries)), abandoned)
                queries = queries[searched]
                neighbors = neighbors.select_queries(searched)
            is_eligible = _find_eligible(request, neighbors.ids)
            if isinstance(out, Neighbors):
                is_finished = _copy_nearest(neighbors, is_eligible, queries, out)
            else:
                is_finished = _copy_within_radius(neighbors, is_eligible, queries, out)
            needs_exact_search[queries[is_finished]] = False
            unfinished.append(queries[~is_finished])
        pending = np.concatenate(unfinished)
        depth = _grow_depth(_grow_depth(depth)) if out.k else _RADIUS_DEPTH_GROWTH * depth
    return np.flatnonzero(needs_exact_search)


def _grow_depth(depth: int) -> int:
    return math.ceil(depth * _DEPTH_GROWTH)


def _find_eligible(request: SearchRequest, ids: Array) -> Array:
    """Return which of `ids` may be results. None of a query that found too few rows may."""
    is_eligible = np.broadcast_to(ids[:, -1:] >= 0, ids.shape)
    if len(request.tombstones):
        return is_eligible & (request.tombstones[ids] < request.visibility_threshold)
    return is_eligible


def _copy_nearest(neighbors: Neighbors, is_eligible: Array, queries: Array, out: Neighbors) -> Array:
    """Write the results of those `queries` that have `out.k` eligible neighbors, and return their mask."""
    ranks = is_eligible.cumsum(axis=1)
    is_finished = ranks[:, -1] >= out.k
    is_copied = is_eligible & (ranks <= out.k) & is_finished[:, None]
    out.distances[queries[is_finished]] = neighbors.distances[is_copied].reshape(-1, out.k)
    out.ids[queries[is_finished]] = neighbors.ids[is_copied].reshape(-1, out.k)
    return is_finished


def _copy_within_radius(
    neighbors: Neighbors, is_eligible: Array, queries: Array, out: RadiusResults
) -> Array:
    """Write the results of those `queries` whose last neighbor is past the radius, and return their mask."""
    radii = out.radii[queries]
    is_finished = (neighbors.distances[:, -1] > radii) & (neighbors.ids[:, -1] >= 0)
    is_copied = is_eligible & (neighbors.distances <= radii[:, None]) & is_finished[:, None]
    out.counts[queries] = is_copied.sum(axis=1)
    offsets = out.starts[queries, None] + is_copied.cumsum(axis=1) - 1
    is_copied &= offsets < out.stops[queries, None]
    out.distances[offsets[is_copied]] = neighbors.distances[is_copied]
    out.ids[offsets[is_copied]] = neighbors.ids[is_copied]
    return is_finished
