"""Deletes nodes from a layered graph, and relinks the nodes that had links to them.

Such a node keeps its other links. Its candidates for new ones are the remaining nodes that it reached
through deleted nodes, so the number of distance computations is proportional to the links that are lost.
"""

from typing import NamedTuple

import numpy as np

from fastneighbors.backends.common.stored_rows import StoredRows
from fastneighbors.backends.graph.layered_graph import LayeredGraph
from fastneighbors.backends.graph.scalar_quantizer import (
    ScalarQuantizer,
    compute_code_distance,
    encode_queries,
)
from fastneighbors.core.arrays import Array, allocate_aligned, as_read_only, make_balanced_chunks, make_chunks
from fastneighbors.core.jit.decorators import as_int, inline, kernel
from fastneighbors.core.parallel.pool import Job, TaskGenerator
from fastneighbors.metrics.distance import DistanceKernel

_MAX_EXPANDED_NODES = 1024  # deleted nodes, per relinked node
_MAX_CANDIDATES = 512
_VALUES_PER_CHUNK = 1 << 17
_NODE_MASK = 2**32 - 1  # A candidate is distance << 32 | node.


class _NodeCodes(NamedTuple):
    """The remaining nodes, by their new numbers, as both operands of `compute_code_distance`."""

    as_rows: Array  # int8 [node, padded column]
    as_queries: Array  # int16 [node, padded column]


class _RepairScratch(NamedTuple):
    last_visitor: Array  # int32 by old node: the latest node whose search visited it, or -1
    queue: Array  # int32 [_MAX_EXPANDED_NODES + 1], of old nodes
    candidates: Array  # int64 [_MAX_CANDIDATES]


def delete_nodes(
    distance_kernel: DistanceKernel,
    graph: LayeredGraph,
    node_rows: Array,
    rows: StoredRows,
    quantizer: ScalarQuantizer,
    codes: Array,
    job: Job,
) -> LayeredGraph:
    """A new graph without the nodes whose entry in `node_rows` is -1. The others keep their order.

    `node_rows` gives each remaining node's index in `rows`, and `codes` holds only the remaining nodes.
    """
    old_nodes = np.flatnonzero(node_rows >= 0)
    new_nodes = np.full(len(node_rows), -1, np.int32)
    new_nodes[old_nodes] = np.arange(len(old_nodes))
    node_codes = _NodeCodes(
        codes, _encode_as_queries(distance_kernel, quantizer, rows, node_rows[old_nodes], job)
    )

    def repair_layer(old_links: Array) -> Array:
        new_links = allocate_aligned(
            (int(old_nodes.searchsorted(len(old_links))), old_links.shape[1]), np.int32
        )
        old_links = as_read_only(old_links)

        def repair_nodes(nodes: slice) -> TaskGenerator:
            scratch = _RepairScratch(
                last_visitor=np.full(len(old_links), -1, np.int32),
                queue=np.empty(_MAX_EXPANDED_NODES + 1, np.int32),
                candidates=np.empty(_MAX_CANDIDATES, np.int64),
            )
            for chunk in make_chunks(nodes.stop - nodes.start, _VALUES_PER_CHUNK // quantizer.code_length):
                chunk_nodes = old_nodes[nodes][chunk]
                _relink_nodes(
                    distance_kernel, node_codes, old_links, new_nodes, chunk_nodes, scratch, new_links
                )
                yield 0

        job.run(repair_nodes, make_balanced_chunks(len(new_links), len(new_links), job.n_threads))
        return new_links

    layers = [repair_layer(links) for links in graph.list_layers() if len(links) > old_nodes[0]]
    return LayeredGraph.from_layers(node_rows[old_nodes], layers)


def _encode_as_queries(
    distance_kernel: DistanceKernel, quantizer: ScalarQuantizer, rows: StoredRows, node_rows: Array, job: Job
) -> Array:
    codes = np.zeros((len(node_rows), quantizer.code_length), np.int16)
    is_clipped = np.empty(len(node_rows), bool)

    def encode_chunk(chunk: slice) -> None:
        queries = as_read_only(rows[node_rows[chunk]].astype(np.float64))
        encode_queries(
            distance_kernel, quantizer, queries, quantizer.max_query_code, codes[chunk], is_clipped[chunk]
        )

    job.run(encode_chunk, make_chunks(len(codes), _VALUES_PER_CHUNK // rows.shape[1]))
    return codes


@kernel
def _relink_nodes(
    distance_kernel: DistanceKernel,
    codes: _NodeCodes,
    old_links: Array,
    new_nodes: Array,
    old_nodes: Array,
    scratch: _RepairScratch,
    new_links: Array,
) -> None:
    """Fill the rows of `new_links` for the int64 `old_nodes`.

    `old_links` and `new_links` are int32[node, max_degree]. `new_nodes` is int32[old node], and holds each
    node's new number or -1.
    """
    for old_node in old_nodes:
        node = as_int(new_nodes[old_node])
        links = new_links[node]
        links[:] = node
        old_degree = 0
        degree = 0
        for neighbor in old_links[old_node]:
            old_degree += neighbor != old_node
            if neighbor != old_node and new_nodes[neighbor] >= 0:
                links[degree] = new_nodes[neighbor]
                degree += 1
        if degree == old_degree:
            continue

        candidates = scratch.candidates[: _collect_candidates(old_links, new_nodes, old_node, scratch)]
        for i, candidate in enumerate(candidates):
            candidates[i] |= (
                compute_code_distance(distance_kernel, codes.as_rows, candidate, codes.as_queries[node]) << 32
            )
        _sort_candidates(candidates)
        # HNSW's neighbor selection heuristic first, and then the nearest of the rest, up to the old degree.
        n_rejected = 0
        for entry in candidates:
            candidate = entry & _NODE_MASK
            if degree < len(links) and not _is_occluded(
                distance_kernel, codes, node, links[:degree], candidate
            ):
                links[degree] = candidate
                degree += 1
            else:
                candidates[n_rejected] = candidate
                n_rejected += 1
        for i in range(min(old_degree - degree, n_rejected)):
            links[degree + i] = candidates[i]


@inline
def _collect_candidates(old_links: Array, new_nodes: Array, old_node: int, scratch: _RepairScratch) -> int:
    """Search breadth first through deleted nodes. Returns the count of `scratch.candidates`, as new nodes.

    It expands the node's deleted neighbors, and continues only while there are fewer candidates than links.
    """
    scratch.last_visitor[old_node] = old_node
    scratch.queue[0] = old_node
    queue_length = 1
    n_required = 1
    n_expanded = 0
    n_candidates = 0
    while n_expanded < queue_length and (n_expanded < n_required or n_candidates < old_links.shape[1]):
        for neighbor in old_links[scratch.queue[n_expanded]]:
            if scratch.last_visitor[neighbor] == old_node:
                continue
            scratch.last_visitor[neighbor] = old_node
            if new_nodes[neighbor] < 0:
                if queue_length < len(scratch.queue):
                    scratch.queue[queue_length] = neighbor
                    queue_length += 1
            elif n_expanded > 0 and n_candidates < len(scratch.candidates):
                scratch.candidates[n_candidates] = new_nodes[neighbor]
                n_candidates += 1
        if n_expanded == 0:
            n_required = queue_length
        n_expanded += 1
    return n_candidates


@inline
def _is_occluded(
    distance_kernel: DistanceKernel, codes: _NodeCodes, node: int, neighbors: Array, candidate: int
) -> bool:
    """Whether `candidate` is nearer to one of `neighbors` than to `node`."""
    query = codes.as_queries[candidate]
    node_distance = compute_code_distance(distance_kernel, codes.as_rows, node, query)
    for neighbor in neighbors:
        if compute_code_distance(distance_kernel, codes.as_rows, neighbor, query) < node_distance:
            return True
    return False


@inline
def _sort_candidates(candidates: Array) -> None:
    """Insertion sort: the arrays are short, and Numba's `sort` takes seconds to compile."""
    for i in range(1, len(candidates)):
        entry = candidates[i]
        index = i
        while index > 0 and candidates[index - 1] > entry:
            candidates[index] = candidates[index - 1]
            index -= 1
        candidates[index] = entry
