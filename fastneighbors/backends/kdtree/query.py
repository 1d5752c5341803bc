"""Depth-first search of the KD-tree, which visits the nearest bounding box first.

A child is skipped if the reduced distance to its box exceeds that of the result handler's distance bound.
`KDTreeArrays` describes the arrays.
"""

from typing import NamedTuple

import numpy as np

from fastneighbors.backends.base import SearchRequest, SearchResults
from fastneighbors.backends.common.result_handlers import (
    CANDIDATE_LANES,
    ResultHandler,
    accepts_candidate,
    add_masked_results,
    begin_query,
    finish_query,
    get_distance_bound,
    get_excluded_row,
    get_result_handler,
    prefetch_results,
)
from fastneighbors.backends.common.top_k import MAX_CANDIDATES_PER_PUSH, TopKBuffer, allocate_top_k
from fastneighbors.backends.kdtree.build import FANOUT, HIGH, LOW, MIN_ID, SIZE, START
from fastneighbors.backends.kdtree.points import TreeBytes, compute_point_distances
from fastneighbors.core import simd
from fastneighbors.core.algorithms.stored_values import FLOAT32_TYPE, FLOAT64_TYPE, load_as_float64
from fastneighbors.core.arrays import Array
from fastneighbors.core.jit.decorators import as_int, inline, kernel
from fastneighbors.core.simd import Vector
from fastneighbors.metrics.distance import (
    EUCLIDEAN,
    POINT_LANES,
    DistanceKernel,
    accumulate_column,
    find_nearest_in_interval,
    get_max_reduced_distance,
    get_min_distance,
    write_distances,
)

# Work is counted in values read.
_WORK_PER_YIELD = 10**8  # About 50 ms.
_WORK_PER_CANDIDATE = 32  # The cost of adding one candidate to the results.
_PREFETCH_QUERIES = 4


class TreeSearchScratch(NamedTuple):
    """One thread's traversal stack and buffers."""

    node_stack: Array  # int64[depth]: the ancestors of the current node
    box_distance_stack: (
        Array  # float64[depth, FANOUT]: their children's reduced distances, or inf once visited
    )
    point_distances: Array  # float64[CANDIDATE_LANES]: for a batch of a leaf's points
    points: Array  # float64[batch size // POINT_LANES, n_columns, POINT_LANES]: see `compute_point_distances`
    top_k: TopKBuffer  # Unused in a radius search.


def allocate_search_scratch(tree: TreeBytes, depth: int, k: int) -> TreeSearchScratch:
    """Return the scratch for a tree of this depth. `k` is 0 for a radius search."""
    n_buffered_columns = (len(tree.columns) + tree.decoder.normalizes) * tree.buffers_points
    return TreeSearchScratch(
        node_stack=np.empty(depth, np.int64),
        box_distance_stack=np.empty((depth, FANOUT)),
        point_distances=np.zeros(CANDIDATE_LANES),
        points=np.empty((MAX_CANDIDATES_PER_PUSH // POINT_LANES, n_buffered_columns, POINT_LANES)),
        top_k=allocate_top_k(k),
    )


@kernel
def find_nearest_subtrees(tree: TreeBytes, max_depth: int, queries: Array, subtrees: Array) -> None:
    """Descend greedily through `max_depth` nodes for each of `queries`, float64[n_queries, n_columns].

    `subtrees`, int64[n_queries], receives `node * FANOUT + child` for the child at which the descent ends.
    """
    for depth in range(max_depth):  # With queries in the inner loop, consecutive iterations are independent.
        for index in range(len(subtrees)):
            node = subtrees[index] // FANOUT if depth else 0
            child = _find_nearest_child(_compute_box_distances(EUCLIDEAN, tree, node, queries[index]))[0]
            is_final = tree.children[node, SIZE, child] > 0 or depth == max_depth - 1
            subtrees[index] = simd.select_scalar(
                is_final, node * FANOUT + child, tree.children[node, START, child] * FANOUT
            )


@kernel
def search_tree(
    tree: TreeBytes,
    distance_kernel: DistanceKernel,
    request: SearchRequest,
    query_indices: Array,
    scratch: TreeSearchScratch,
    out: SearchResults,
) -> tuple[int, int]:
    """Answer the queries in `query_indices`, uint32[n], until the work reaches _WORK_PER_YIELD.

    Return the number of queries answered and the work done.
    """
    n_done = 0
    work = 0
    while n_done < len(query_indices) and work < _WORK_PER_YIELD:
        query_index = query_indices[n_done]
        prefetch_index = query_indices[min(n_done + _PREFETCH_QUERIES, len(query_indices) - 1)]
        simd.prefetch(request.queries, (prefetch_index, 0))
        prefetch_results(out, prefetch_index)
        begin_query(out, request, query_index, scratch.top_k)
        handler = get_result_handler(out, request, query_index, scratch.top_k)
        work += _search_one_query(tree, distance_kernel, request, query_index, scratch, handler)
        finish_query(out, request, query_index, scratch.top_k)
        n_done += 1
    return n_done, work


@inline
def _search_one_query(
    tree: TreeBytes,
    distance_kernel: DistanceKernel,
    request: SearchRequest,
    query_index: int,
    scratch: TreeSearchScratch,
    handler: ResultHandler,
) -> int:
    """Report the query's results to `handler`, and return the work done."""
    query = request.queries[query_index]
    excluded_row = get_excluded_row(request, query_index)
    max_reduced = get_max_reduced_distance(distance_kernel, get_distance_bound(handler))
    work = 0
    node = 0
    depth = 0
    box_distances = _compute_child_distances(tree, distance_kernel, request, 0, query)
    while True:
        if not simd.to_bitmask(box_distances <= max_reduced):  # Backtrack.
            if not depth:
                return work
            depth -= 1
            node = scratch.node_stack[np.uint64(depth)]
            box_distances = simd.load(scratch.box_distance_stack, (depth, 0), FANOUT)
            continue

        child, box_distance = _find_nearest_child(box_distances)
        box_distances = simd.where(simd.lane_indices(np.int64, FANOUT) == child, np.inf, box_distances)
        children = tree.children[np.uint64(node)]
        is_on_bound = box_distance >= max_reduced - 1e-13 * abs(max_reduced) - 1e-319
        if is_on_bound and not accepts_candidate(
            handler, get_min_distance(distance_kernel, box_distance), children[MIN_ID, child]
        ):
            continue  # At best, the child ties with the k-th neighbor, which has a lower id.

        start = as_int(children[START, child])
        size = as_int(children[SIZE, child])
        # An unused child has neither a start nor a size. Only the inner product with a zero query visits one.
        if start and not size:  # Descend.
            simd.prefetch(tree.children, (start, START, 0))
            simd.prefetch(tree.children, (start, MIN_ID, FANOUT - 1))
            scratch.node_stack[np.uint64(depth)] = node
            simd.store(scratch.box_distance_stack, (depth, 0), box_distances)
            node = start
            depth += 1
            box_distances = _compute_child_distances(tree, distance_kernel, request, node, query)
            work += 2 * FANOUT * len(query)

        distances = scratch.point_distances
        for point in range(start, start + size, MAX_CANDIDATES_PER_PUSH):  # Scan a leaf.
            count = min(start + size - point, MAX_CANDIDATES_PER_PUSH)
            simd.prefetch(tree.ids, point)
            simd.prefetch(tree.ids, point + count - 1)
            candidate_mask = _scan_points(
                tree, distance_kernel, request, query, excluded_row, point, count, max_reduced, scratch
            )
            work += (count + -count % POINT_LANES) * len(query)
            work += _WORK_PER_CANDIDATE * simd.count_set_bits(candidate_mask)
            if candidate_mask:
                _convert_to_distances(distance_kernel, query, count, candidate_mask, scratch)
                add_masked_results(handler, candidate_mask, distances, tree.ids[point:])
                max_reduced = get_max_reduced_distance(distance_kernel, get_distance_bound(handler))


@inline
def _compute_box_distances(
    distance_kernel: DistanceKernel, tree: TreeBytes, node: int, query: Array
) -> Vector:
    """Return the reduced distance to the box of each child of `node`.

    The arithmetic is the same as for rows, so rounding never makes a box farther than a row inside it.
    """
    value_type = FLOAT32_TYPE if tree.has_float32_boxes else FLOAT64_TYPE
    reduced = simd.splat(0.0, FANOUT)
    for column in range(len(query)):
        low = load_as_float64(tree.boxes, value_type, node, (2 * column + LOW) * FANOUT, FANOUT)
        high = load_as_float64(tree.boxes, value_type, node, (2 * column + HIGH) * FANOUT, FANOUT)
        nearest_values = find_nearest_in_interval(distance_kernel, low, high, query[column])
        reduced = accumulate_column(distance_kernel, reduced, nearest_values, query[column])
    return reduced


@inline
def _compute_child_distances(
    tree: TreeBytes, distance_kernel: DistanceKernel, request: SearchRequest, node: int, query: Array
) -> Vector:
    """Return the box distances, with infinity for a child whose rows are all deleted or filtered out."""
    reduced = _compute_box_distances(distance_kernel, tree, node, query)
    if len(request.tombstones):
        tombstones = simd.load(request.tombstones, len(tree.ids) + node * FANOUT, FANOUT)
        reduced = simd.where(tombstones < request.visibility_threshold, reduced, np.inf)
    return reduced


@inline
def _find_nearest_child(box_distances: Vector) -> tuple[int, float]:
    """Return a child whose box contains the query, or else the nearest child, and its reduced distance."""
    containing_mask = simd.to_bitmask(box_distances == 0.0)
    if containing_mask:  # This is the usual case during descent, and it avoids a slow reduction.
        return simd.count_trailing_zeros(containing_mask), 0.0
    min_distance = simd.reduce_min(box_distances)
    child = simd.count_trailing_zeros(simd.to_bitmask(box_distances == min_distance)) & (FANOUT - 1)
    return child, min_distance


@inline
def _scan_points(
    tree: TreeBytes,
    distance_kernel: DistanceKernel,
    request: SearchRequest,
    query: Array,
    excluded_row: int,
    start: int,
    count: int,
    max_reduced: float,
    scratch: TreeSearchScratch,
) -> int:
    """Write the reduced distances of `count` points to `scratch`. Return a mask of the eligible near ones.

    One mask for a whole leaf saves branches.
    """
    candidate_mask = 0
    for lane in range(0, count, POINT_LANES):
        points = scratch.points[np.uint64(lane) // np.uint64(POINT_LANES)]
        reduced = compute_point_distances(distance_kernel, tree, start + lane, query, max_reduced, points)
        simd.store(scratch.point_distances, lane, reduced)
        in_range_mask = simd.to_bitmask(reduced <= max_reduced)
        candidate_mask |= (
            in_range_mask & _get_eligible_mask(tree, request, start + lane, excluded_row)
        ) << lane
    return candidate_mask & ((1 << count) - 1)


@inline
def _convert_to_distances(
    distance_kernel: DistanceKernel, query: Array, count: int, candidate_mask: int, scratch: TreeSearchScratch
) -> None:
    """Replace the reduced distances from `_scan_points` by distances, at the set bits of `candidate_mask`."""
    distances = scratch.point_distances
    for lane in range(0, count, POINT_LANES):
        points = scratch.points[np.uint64(lane) // np.uint64(POINT_LANES)]
        reduced = simd.load(distances, lane, POINT_LANES)
        lane_mask = (candidate_mask >> lane) & ((1 << POINT_LANES) - 1)
        write_distances(distance_kernel, reduced, lane_mask, points, 0, query, distances[lane:])


@inline
def _get_eligible_mask(tree: TreeBytes, request: SearchRequest, start: int, excluded_row: int) -> int:
    """Return a mask of the POINT_LANES points from `start` on that are neither excluded nor deleted."""
    mask = (
        ~simd.to_bitmask(simd.load(tree.ids, start, POINT_LANES) == excluded_row) if excluded_row >= 0 else -1
    )
    if len(request.tombstones):
        mask &= simd.to_bitmask(
            simd.load(request.tombstones, start, POINT_LANES) < request.visibility_threshold
        )
    return mask
