"""Searches the layered graph on quantized codes, and reranks the best nodes from the original rows.

The method is that of Malkov and Yashunin, "Efficient and robust approximate nearest neighbor search using
hierarchical navigable small world graphs" (2018): a greedy descent through the upper layers, and then a beam
search of the bottom layer that keeps the `ef` nearest nodes.

Both run on the traversal codes, which are byte codes or 4-bit codes. In the second case, the whole final beam
is scored again with the byte codes. The result for k is therefore a prefix of the result for any larger k at
the same `ef`, which calibration relies on.
"""

from typing import NamedTuple

import numpy as np

from fastneighbors.backends.base import Neighbors, SearchRequest
from fastneighbors.backends.common.rerank import RerankScratch, find_eligible_duplicate, rerank_candidates
from fastneighbors.backends.common.result_handlers import begin_query, finish_query, get_excluded_row
from fastneighbors.backends.common.top_k import TopKBuffer, allocate_top_k
from fastneighbors.backends.graph.int4_quantizer import estimate_int4_distance
from fastneighbors.backends.graph.layered_graph import LayeredGraph
from fastneighbors.backends.graph.scalar_quantizer import compute_code_distance, convert_to_code_units
from fastneighbors.core import simd
from fastneighbors.core.arrays import Array
from fastneighbors.core.jit.decorators import as_int, inline, kernel
from fastneighbors.metrics.distance import DistanceKernel

NO_QUERY_CODES = np.empty((0, 0), np.int16)

_BEAM_LANES = 8
_RESCORE_PREFETCH_DISTANCE = 4  # in nodes
NODES_PER_YIELD = 10**6
_RERANK_MARGIN = 1.0  # in code units. Rounding seldom swaps two nodes whose distances differ by more.

# A beam entry is distance << 32 | node << 1 | whether the node has been expanded. With _EXPONENT_BIT set as
# well, it is a normal float64 of the same order, and every CPU has a vector minimum for those.
_EXPANDED_BIT = 1
_LOW_WORD_MASK = 2**32 - 1
_EXPONENT_BIT = 1 << 52
_EMPTY_ENTRY = (0x7FE << 52) | _EXPANDED_BIT

# The descent compares distance << _NODE_BITS | node.
_NODE_BITS = 31
_NODE_MASK = 2**_NODE_BITS - 1


class EncodedQueries(NamedTuple):
    codes: Array  # int16[query, query code length]: the traversal codes
    hidden_nodes: Array  # int32[query, n_hidden]: nodes that the search treats as absent
    entry_nodes: Array  # int64[query]: where the search of the bottom layer starts
    path_keys: Array  # int64[query]: equal in the high bits for queries whose descents start alike
    byte_codes: Array = NO_QUERY_CODES  # int16[query, byte code length], only if `codes` are 4-bit codes


class BeamSearchScratch(NamedTuple):
    """The working memory of one thread."""

    visited_bits: Array  # int64[n_nodes // 64 + 1], all zero between queries
    visited_nodes: Array  # int32[n_nodes + 1], in order of visit
    beam: Array  # int64: _BEAM_LANES zeros, and then `ef` sorted entries, padded to a multiple of _BEAM_LANES
    new_entries: Array  # int64[2 M]: the neighbors of one node, on their way into the beam
    candidate_ids: Array  # int32[ef]: the rows to rerank
    top_k: TopKBuffer
    rerank: RerankScratch


class Visits(NamedTuple):
    """How far one query's search has advanced through `visited_nodes`."""

    n_scored: int
    n_visited: int


def allocate_beam_scratch(links: Array, ef: int, k: int, rerank: RerankScratch) -> BeamSearchScratch:
    n_nodes, max_degree = links.shape
    return BeamSearchScratch(
        visited_bits=np.zeros(n_nodes // 64 + 1, np.int64),
        visited_nodes=np.empty(n_nodes + 1, np.int32),
        beam=np.zeros(_BEAM_LANES + ef + -ef % _BEAM_LANES, np.int64),
        new_entries=np.empty(max_degree, np.int64),
        candidate_ids=np.empty(ef, np.int32),
        top_k=allocate_top_k(k),
        rerank=rerank,
    )


@kernel
def find_entry_nodes(
    distance_kernel: DistanceKernel,
    graph: LayeredGraph,
    codes: Array,
    queries: EncodedQueries,
    start: int,
    stop: int,
) -> None:
    """Descend the upper layers for queries `start` to `stop`, and set their `entry_nodes` and `path_keys`.

    `codes` is int8[node, code_length].
    """
    for query in range(start, stop):
        hidden_nodes = queries.hidden_nodes[query]
        node = 0
        path_key = 0
        distance = 2**31
        if _is_visible(0, hidden_nodes):
            distance = compute_traversal_distance(distance_kernel, codes, 0, queries, query)
        for upper_layer in range(len(graph.upper_offsets) - 2, -1, -1):
            has_moved = True
            while has_moved:
                links = graph.upper_links[graph.upper_offsets[upper_layer] + node]
                best = distance << _NODE_BITS | node
                for neighbor in links:
                    simd.prefetch_row(codes, neighbor)
                for neighbor in links:
                    if neighbor == node:
                        break
                    if _is_visible(neighbor, hidden_nodes):
                        neighbor_distance = compute_traversal_distance(
                            distance_kernel, codes, neighbor, queries, query
                        )
                        best = min(best, neighbor_distance << _NODE_BITS | neighbor)
                has_moved = best & _NODE_MASK != node
                distance = best >> _NODE_BITS
                node = best & _NODE_MASK
            n_key_bits = max(20 - 4 * upper_layer, 0)  # A layer has about a sixteenth of the nodes below it.
            path_key = path_key << n_key_bits | node & (1 << n_key_bits) - 1
        queries.path_keys[query] = path_key
        queries.entry_nodes[query] = node


@inline
def _is_visible(node: int, hidden_nodes: Array) -> bool:
    is_visible = True
    for hidden_node in hidden_nodes:
        is_visible &= hidden_node != node
    return is_visible


@kernel
def search_graph(
    distance_kernel: DistanceKernel,
    graph: LayeredGraph,
    codes: Array,
    byte_codes: Array,
    request: SearchRequest,
    queries: EncodedQueries,
    query_order: Array,
    scratch: BeamSearchScratch,
    out: Neighbors,
) -> tuple[int, int]:
    """Answer the first queries of the int64 `query_order`. Return their number, and the nodes visited.

    `codes` holds the traversal codes. It and `byte_codes` are int8[node, code length].
    """
    ef = len(scratch.candidate_ids)
    n_answered = 0
    n_visited = 0
    while n_answered < len(query_order) and n_visited < NODES_PER_YIELD:
        query = query_order[n_answered]
        visits = start_beam(queries, query, scratch)
        visits = expand_beam(distance_kernel, graph.links, codes, queries, query, scratch, ef, visits)
        n_visited += visits.n_visited
        clear_visits(scratch, visits)
        rescore_beam(distance_kernel, byte_codes, queries, query, scratch, ef)
        begin_query(out, request, query, scratch.top_k)
        n_candidates = _select_candidates(distance_kernel, graph, request, query, scratch)
        candidate_ids = scratch.candidate_ids[:n_candidates]
        rerank_candidates(distance_kernel, scratch.rerank, request, query, candidate_ids, scratch.top_k)
        finish_query(out, request, query, scratch.top_k)
        n_answered += 1
    return n_answered, n_visited


@inline
def start_beam(queries: EncodedQueries, query: int, scratch: BeamSearchScratch) -> Visits:
    """Empty the beam, and visit the hidden nodes and the entry node."""
    scratch.beam[_BEAM_LANES:] = _EMPTY_ENTRY
    n_hidden = 0
    for node in queries.hidden_nodes[query]:
        n_hidden = _visit_node(scratch, as_int(node), n_hidden)
    return Visits(n_hidden, _visit_node(scratch, as_int(queries.entry_nodes[query]), n_hidden))


@inline
def expand_beam(
    distance_kernel: DistanceKernel,
    links: Array,
    codes: Array,
    queries: EncodedQueries,
    query: int,
    scratch: BeamSearchScratch,
    ef: int,
    visits: Visits,
) -> Visits:
    """Expand the nearest unexpanded node among the first `ef` of the beam, until there is none.

    The neighbors that one iteration visits are prefetched, and scored in the next.
    """
    beam = scratch.beam
    visited_nodes = scratch.visited_nodes
    beam_stop = _BEAM_LANES + ef
    last_offset = _BEAM_LANES + len(scratch.candidate_ids) - 1
    n_scored, n_visited = visits
    cursor = _BEAM_LANES
    while True:
        while cursor < beam_stop and beam[np.uint64(cursor)] & _EXPANDED_BIT:
            cursor += 1
        n_prefetched = n_visited
        if cursor < beam_stop:
            beam[cursor] |= _EXPANDED_BIT
            n_visited = _visit_neighbors(scratch, links[np.uint64(_get_node(beam[cursor]))], n_visited)
        elif n_scored == n_visited:
            break
        # Prefetches alternate with distances, to keep the memory system busy.
        n_entries = n_prefetched - n_scored
        for i in range(n_entries):
            simd.prefetch_row(codes, visited_nodes[np.uint64(min(n_prefetched + i, n_visited - 1))])
            node = as_int(visited_nodes[np.uint64(n_scored + i)])
            distance = compute_traversal_distance(distance_kernel, codes, node, queries, query)
            scratch.new_entries[np.uint64(i)] = _make_entry(distance, node)
        for i in range(n_prefetched + n_entries, n_visited):
            simd.prefetch_row(codes, visited_nodes[np.uint64(i)])
        n_accepted = 0
        threshold = beam[np.uint64(last_offset)]
        for entry in scratch.new_entries[:n_entries]:
            scratch.new_entries[np.uint64(n_accepted)] = entry
            n_accepted += entry < threshold
        for entry in scratch.new_entries[:n_accepted]:
            simd.prefetch_row(links, _get_node(entry))
            cursor = min(cursor, _insert_entry(beam, entry))
        n_scored = n_prefetched
    return Visits(n_scored, n_visited)


@inline
def clear_visits(scratch: BeamSearchScratch, visits: Visits) -> None:
    for node in scratch.visited_nodes[: visits.n_visited]:
        scratch.visited_bits[np.uint64(node >> 6)] = 0


@inline
def is_in_beam(scratch: BeamSearchScratch, ef: int, node: int, distance: int) -> bool:
    """Return whether `node`, at that traversal distance, is among the first `ef`. It must not be hidden."""
    is_visited = scratch.visited_bits[np.uint64(node >> 6)] >> (node & 63) & 1 != 0
    return is_visited & (_make_entry(distance, node) <= scratch.beam[_BEAM_LANES + ef - 1])


@inline
def compute_rerank_bounds(distance_kernel: DistanceKernel, scratch: BeamSearchScratch, bounds: Array) -> None:
    """Set `bounds[k - 1]` to the distance, in code units, beyond which no node is reranked for k results."""
    for rank in range(min(len(bounds), len(scratch.candidate_ids))):
        distance = _get_distance(scratch.beam[_BEAM_LANES + rank])
        bounds[rank] = convert_to_code_units(distance_kernel, distance) + _RERANK_MARGIN


@inline
def rescore_beam(
    distance_kernel: DistanceKernel,
    byte_codes: Array,
    queries: EncodedQueries,
    query: int,
    scratch: BeamSearchScratch,
    ef: int,
) -> None:
    """After a traversal of 4-bit codes, sort the first `ef` nodes by byte codes, and drop the others."""
    if not len(queries.byte_codes):
        return
    query_code = queries.byte_codes[query]
    beam = scratch.beam
    nodes = scratch.candidate_ids[:ef]
    n_nodes = 0
    while n_nodes < len(nodes) and beam[_BEAM_LANES + n_nodes] != _EMPTY_ENTRY:
        nodes[n_nodes] = _get_node(beam[_BEAM_LANES + n_nodes])
        n_nodes += 1
    beam[_BEAM_LANES:] = _EMPTY_ENTRY
    for node in nodes[: min(_RESCORE_PREFETCH_DISTANCE, n_nodes)]:
        simd.prefetch_row(byte_codes, node)
    for i in range(n_nodes):
        if i + _RESCORE_PREFETCH_DISTANCE < n_nodes:
            simd.prefetch_row(byte_codes, nodes[i + _RESCORE_PREFETCH_DISTANCE])
        node = as_int(nodes[i])
        distance = compute_code_distance(distance_kernel, byte_codes, node, query_code)
        # The nodes are nearly sorted, so an insertion into the filled part of the beam shifts few entries.
        _insert_entry(beam[: 2 * _BEAM_LANES + i - i % _BEAM_LANES], _make_entry(distance, node))


@inline
def compute_traversal_distance(
    distance_kernel: DistanceKernel, codes: Array, node: int, queries: EncodedQueries, query: int
) -> int:
    """The branch is predictable, and saves compiling the kernels for each kind of code."""
    if len(queries.byte_codes):
        return estimate_int4_distance(codes, node, queries.codes[np.uint64(query)])
    return compute_code_distance(distance_kernel, codes, node, queries.codes[np.uint64(query)])


@inline
def _make_entry(distance: int, node: int) -> int:
    return distance + (_EXPONENT_BIT >> 32) << 32 | node << 1


@inline
def _get_node(entry: int) -> int:
    return (entry & _LOW_WORD_MASK) >> 1


@inline
def _get_distance(entry: int) -> int:
    return entry - _EXPONENT_BIT >> 32


@inline
def _visit_neighbors(scratch: BeamSearchScratch, neighbors: Array, n_visited: int) -> int:
    """All are looked up before any is marked, so that no load waits for the previous store."""
    for start in range(0, len(neighbors), 64):
        group = neighbors[start : start + 64]
        unvisited_mask = 0
        for i in range(len(group)):
            node = as_int(group[i])
            unvisited_mask |= (~scratch.visited_bits[np.uint64(node >> 6)] >> (node & 63) & 1) << i
        while unvisited_mask:
            node = as_int(group[np.uint64(simd.count_trailing_zeros(unvisited_mask))])
            n_visited = _visit_node(scratch, node, n_visited)
            unvisited_mask &= unvisited_mask - 1
    return n_visited


@inline
def _visit_node(scratch: BeamSearchScratch, node: int, n_visited: int) -> int:
    """Append `node` to the visited nodes if it is new, with no branch. Return their number."""
    word = scratch.visited_bits[np.uint64(node >> 6)]
    scratch.visited_nodes[np.uint64(n_visited)] = node
    scratch.visited_bits[np.uint64(node >> 6)] = word | 1 << (node & 63)
    return n_visited + 1 - (word >> (node & 63) & 1)


@inline
def _insert_entry(beam: Array, entry: int) -> int:
    """Shift the larger entries up, a vector at a time. Return an index at or before that of `entry`."""
    offset = len(beam)
    value = np.int64(entry).view(np.float64)
    while True:
        offset -= _BEAM_LANES
        previous_entry = beam[np.uint64(offset - 1)]
        entries = simd.reinterpret(simd.load(beam, offset, _BEAM_LANES), np.float64)
        shifted = simd.shift_in(np.int64(previous_entry).view(np.float64), entries)
        simd.store(
            beam, offset, simd.reinterpret(simd.maximum(shifted, simd.minimum(entries, value)), np.int64)
        )
        if previous_entry < entry:
            return offset


@inline
def _select_candidates(
    distance_kernel: DistanceKernel,
    graph: LayeredGraph,
    request: SearchRequest,
    query: int,
    scratch: BeamSearchScratch,
) -> int:
    """List the first k eligible rows of the beam, and those that only rounding may have put after them."""
    excluded_row = get_excluded_row(request, query)
    n_candidates = 0
    max_distance = np.inf
    for entry in scratch.beam[_BEAM_LANES : _BEAM_LANES + len(scratch.candidate_ids)]:
        distance = convert_to_code_units(distance_kernel, _get_distance(entry))
        if entry == _EMPTY_ENTRY or distance > max_distance:
            break
        row = as_int(graph.row_ids[_get_node(entry)])
        row = find_eligible_duplicate(request, scratch.rerank.next_duplicate, row, excluded_row)
        scratch.candidate_ids[n_candidates] = row
        n_candidates += row >= 0
        if n_candidates == scratch.top_k.k:
            max_distance = min(max_distance, distance + _RERANK_MARGIN)
    return n_candidates
