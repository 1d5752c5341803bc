"""Measures in one beam search what a series of searches of growing `ef` would find.

A wider search expands the nodes that a narrower one does, and then more. So a search that has ended at one
`ef` is resumed at the next, in a beam that has kept the nodes beyond the first `ef`. No row is reranked:
a true neighbor in the beam is in the result, unless the byte codes rank it too far behind the k-th node.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastneighbors.backends.graph.beam_search import (
    NODES_PER_YIELD,
    BeamSearchScratch,
    EncodedQueries,
    Visits,
    clear_visits,
    compute_rerank_bounds,
    compute_traversal_distance,
    expand_beam,
    is_in_beam,
    rescore_beam,
    start_beam,
)
from fastneighbors.backends.graph.scalar_quantizer import compute_code_distance, convert_to_code_units
from fastneighbors.core.arrays import Array
from fastneighbors.core.jit.decorators import as_int, inline, kernel
from fastneighbors.metrics.distance import DistanceKernel

# An insertion takes time in proportion to the capacity of the beam, so the search restarts in stages.
_FIRST_STAGE_WIDTH = 100
_STAGE_WIDTH_RATIO = 6
_MAX_VISIT_RATIO = 2  # A query is not resumed once it has visited this many times `max_mean_visits`.


class WidthTrace(NamedTuple):
    """The inputs and the results of the searches."""

    widths: Array  # int64[width], increasing
    true_nodes: Array  # int32[query, rank]
    max_mean_visits: int  # No stage follows one that exceeds this.
    first_found: Array  # int8[query, rank]: the index of the first width that finds the node, or len(widths)
    visit_counts: Array  # int32[query, width], or 0 if a narrower search has found all true nodes
    code_distances: Array  # float32[query, rank]: of the true nodes, by their byte codes and in code units
    rerank_bounds: Array  # float32[query, k - 1]: see `compute_rerank_bounds`

    @classmethod
    def allocate_trace(cls, widths: Array, true_nodes: Array, max_mean_visits: int) -> WidthTrace:
        return cls(
            widths=widths,
            true_nodes=true_nodes,
            max_mean_visits=max_mean_visits,
            first_found=np.full(true_nodes.shape, len(widths), np.int8),
            visit_counts=np.zeros((len(true_nodes), len(widths)), np.int32),
            code_distances=np.zeros(true_nodes.shape, np.float32),
            rerank_bounds=np.full(true_nodes.shape, np.inf, np.float32),
        )

    def iterate_stages(self, query_order: Array) -> Iterator[tuple[int, int, Array]]:
        """Yield the range of widths of each stage, and the queries that the earlier stages left pending."""
        start = 0
        while start < len(self.widths):
            is_incomplete = (self.first_found == len(self.widths)).any(axis=1)
            is_pending = is_incomplete & (self.visit_counts[:, start] == 0)
            if not is_pending.any() or (self.compute_mean_visits()[:start] > self.max_mean_visits).any():
                return
            max_width = max(_FIRST_STAGE_WIDTH, _STAGE_WIDTH_RATIO * self.widths[start])
            stop = int(self.widths.searchsorted(max_width, "right"))
            yield start, stop, query_order[is_pending[query_order]]
            start = stop

    def count_hits(self, ks: Array) -> Array:
        """Return int64[k, width, query]: how many of the k true nodes are in the result."""
        n_queries = len(self.first_found)
        n_widths = len(self.widths)
        bins = self.first_found * np.intp(n_queries) + np.arange(n_queries)[:, None]
        hit_counts = np.empty((len(ks), n_widths, n_queries), np.int64)
        for counts, k in zip(hit_counts, ks.tolist(), strict=True):
            is_reranked = self.code_distances[:, :k] <= self.rerank_bounds[:, k - 1 : k]
            new_hits = np.bincount(bins[:, :k][is_reranked], minlength=counts.size)[: counts.size]
            new_hits.reshape(counts.shape).cumsum(axis=0, out=counts)
        return hit_counts

    def compute_mean_visits(self) -> Array:
        """Return the mean visits of the pending queries, for each width at which there are any."""
        n_pending = np.count_nonzero(self.visit_counts, axis=0)
        n_widths = np.count_nonzero(np.minimum.accumulate(n_pending))
        return self.visit_counts.sum(axis=0)[:n_widths] / n_pending[:n_widths]


@kernel
def trace_queries(
    distance_kernel: DistanceKernel,
    links: Array,
    codes: Array,
    byte_codes: Array,
    queries: EncodedQueries,
    query_order: Array,
    scratch: BeamSearchScratch,
    true_distances: Array,
    trace: WidthTrace,
    start: int,
    stop: int,
) -> int:
    """Search the first queries of `query_order` at `trace.widths[start:stop]`, and return their number.

    `true_distances` is int64[rank] scratch. The other arguments are as for `search_graph`.
    """
    n_traced = 0
    n_visited = 0
    while n_traced < len(query_order) and n_visited < NODES_PER_YIELD:
        query = query_order[n_traced]
        for rank, node in enumerate(trace.true_nodes[query]):
            true_distances[rank] = compute_traversal_distance(
                distance_kernel, codes, as_int(node), queries, query
            )
        visits = start_beam(queries, query, scratch)
        ef = 0
        for index in range(start, stop):
            ef = trace.widths[index]
            visits = expand_beam(distance_kernel, links, codes, queries, query, scratch, ef, visits)
            if _record_width(trace, query, index, scratch, true_distances, visits):
                break
        n_visited += visits.n_visited
        clear_visits(scratch, visits)
        rescore_beam(distance_kernel, byte_codes, queries, query, scratch, ef)
        compute_rerank_bounds(distance_kernel, scratch, trace.rerank_bounds[query])
        query_code = (queries.byte_codes if len(queries.byte_codes) else queries.codes)[query]
        for rank, node in enumerate(trace.true_nodes[query]):
            distance = compute_code_distance(distance_kernel, byte_codes, as_int(node), query_code)
            trace.code_distances[query, rank] = convert_to_code_units(distance_kernel, distance)
        n_traced += 1
    return n_traced


@inline
def _record_width(
    trace: WidthTrace,
    query: int,
    index: int,
    scratch: BeamSearchScratch,
    true_distances: Array,
    visits: Visits,
) -> bool:
    """Record the result at `trace.widths[index]`, and return whether the query is finished."""
    first_found = trace.first_found[query]
    n_found = 0
    for rank, node in enumerate(trace.true_nodes[query]):
        is_found = is_in_beam(scratch, trace.widths[index], as_int(node), true_distances[rank])
        first_found[rank] = min(first_found[rank], index if is_found else len(trace.widths))
        n_found += first_found[rank] <= index
    trace.visit_counts[query, index] = max(visits.n_visited, 1)
    if n_found == len(first_found):
        return True
    if visits.n_visited <= _MAX_VISIT_RATIO * trace.max_mean_visits:
        return False
    trace.visit_counts[query, index:] = visits.n_visited
    return True
