"""Links rows into a layered graph in bulk. Candidate links come from partitions, and not from searches.

The upper layers hold random samples of the nodes, as in HNSW. They are built first, and the links of each
layer are candidates in the next, which joins clusters that no partition does.

Wide rows get their candidates from a projection, but are pruned by their full distances.

A few rows are added to an existing bottom layer instead. Their candidates come from each other and from a
search of the old graph, and only the nodes that get a candidate are pruned again.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fastneighbors.backends.base import Neighbors, SearchRequest
from fastneighbors.backends.graph.layered_graph import LayeredGraph
from fastneighbors.backends.graph.pruning import (
    LinkLists,
    add_edges,
    count_list_slots,
    prune_candidates,
)
from fastneighbors.backends.graph.reachability import restore_reachability
from fastneighbors.backends.graph.searcher import GraphSearcher, LinkRequest
from fastneighbors.backends.partitioning.nearest import find_nearest_members
from fastneighbors.backends.partitioning.points import Points, quantize_points
from fastneighbors.backends.partitioning.reduction import reduce_points
from fastneighbors.backends.partitioning.splitting import iterate_partitions
from fastneighbors.core.arrays import Array, allocate_aligned, as_read_only, make_chunks
from fastneighbors.core.memory import check_memory_request
from fastneighbors.core.parallel.pool import Job

_LAYER_RATIO = 16
_MAX_PARTITION_SIZE = 512
_SECOND_FANOUT = 3
_UPPER_FANOUTS = (3, 2)

# In each partition, a node takes its k nearest in group 0, and its k // 2 nearest in group 1, which is a
# sixteenth of the members. Without those, each set of near duplicates would link only to itself.
_TILE_GROUPS = np.array([0, 0, 0, 1, *[0] * 12])
_K = 2
_LARGE_K = 6  # for the layers in which a node is in few partitions
_MIN_SMALL_K_NODES = 4096

_MAX_INSERTED_FRACTION = 0.2  # To link more new rows than this fraction of the old, a new build is faster.
_INSERTION_K = 24
_INSERTION_EF = 64
_VALUES_PER_CHUNK = 1 << 20


class GraphBuilder:
    """Builds the graph of one `LinkRequest`. The old graph, if there is one, is not changed."""

    def __init__(self, request: LinkRequest, max_degree: int, fanout: int, job: Job) -> None:
        self._request = request
        self._max_degree = max_degree
        self._fanouts = (fanout, _SECOND_FANOUT)
        self._job = job
        self._rng = np.random.default_rng(request.seed)

    def build_graph(self) -> LayeredGraph:
        request = self._request
        old_ids = request.new_ids[:0] if request.graph is None else request.graph.row_ids
        n_nodes = len(old_ids) + len(request.new_ids)
        check_memory_request(
            n_nodes * (4 * count_list_slots(self._max_degree) + 2 * request.rows.shape[1]),
            f"Building a graph of {n_nodes:,} rows with degree={self._max_degree}",
            "degree, or use backend='ivf'",
        )
        if request.searcher is None or len(request.new_ids) > _MAX_INSERTED_FRACTION * len(old_ids):
            row_ids, layers = self._link_all_rows(old_ids)
        else:
            row_ids, layers = self._insert_new_rows(request.searcher)
        # The points have been freed, so this copy does not add to the peak memory.
        links = allocate_aligned(layers[0].shape, np.int32)
        links[:] = layers.pop(0)
        graph = LayeredGraph.from_layers(row_ids, [links, *layers])
        restore_reachability(graph)
        return graph

    def _link_all_rows(self, old_ids: Array) -> tuple[Array, list[Array]]:
        """Return the row of each node, and the links of each layer from the bottom up."""
        row_ids = self._rng.permutation(np.concatenate([old_ids, self._request.new_ids]))
        points = self._quantize_rows(row_ids)
        reduced_points = reduce_points(points, self._job)
        order = self._order_nodes(reduced_points)
        row_ids = row_ids[order]
        points.permute_points(order, self._job)
        if reduced_points is not points:
            reduced_points.permute_points(order, self._job)
        del order
        lists = self._start_bottom_layer(points, row_ids)
        upper_layers = self._link_upper_layers(lists, reduced_points)
        self._link_layer(lists, reduced_points, upper_layers, is_bottom=True)
        return row_ids, [lists.links, *upper_layers]

    def _order_nodes(self, points: Points) -> Array:
        """Return the first points, for the upper layers, and then the others with near ones together."""
        n_upper_nodes = len(points.pairs) // _LAYER_RATIO
        bottom_points = points.select_points(slice(n_upper_nodes, None))
        batches = iterate_partitions(bottom_points, (), _MAX_PARTITION_SIZE, self._request.seed, self._job)
        return np.concatenate(
            [np.arange(n_upper_nodes), *(n_upper_nodes + partitions.members for partitions, _ in batches)]
        )

    def _insert_new_rows(self, searcher: GraphSearcher) -> tuple[Array, list[Array]]:
        old_graph = searcher.graph
        new_ids = self._request.new_ids
        # At random positions, the new rows join the upper layers in proportion.
        positions = self._rng.integers(len(old_graph.row_ids), size=len(new_ids))
        row_ids = np.insert(old_graph.row_ids, positions, new_ids)
        row_nodes = np.full(len(self._request.rows) + 1, -1, np.int32)  # The last entry maps -1 to -1.
        row_nodes[row_ids] = np.arange(len(row_ids))
        old_nodes = row_nodes[old_graph.row_ids]
        new_nodes = row_nodes[new_ids]
        lists = self._start_bottom_layer(self._quantize_rows(row_ids), row_ids)
        for chunk in make_chunks(len(old_nodes), _VALUES_PER_CHUNK // self._max_degree):
            lists.links[old_nodes[chunk]] = old_nodes[old_graph.links[chunk]]

        upper_layers = self._link_upper_layers(lists, lists.points)
        if upper_layers:
            upper_nodes = new_nodes[new_nodes < len(upper_layers[0])]
            add_edges(lists, upper_nodes, upper_layers[0][upper_nodes], self._job)
        for chunk, neighbor_ids in self._search_old_rows(searcher):
            add_edges(lists, new_nodes[chunk], row_nodes[neighbor_ids], self._job)
        for sources, targets, _ in self._find_pairs(lists.points.select_points(new_nodes), is_bottom=True):
            add_edges(lists, new_nodes[sources], np.where(targets < 0, -1, new_nodes[targets]), self._job)
        prune_candidates(lists, self._job)
        return row_ids, [lists.links, *upper_layers]

    def _search_old_rows(self, searcher: GraphSearcher) -> Iterator[tuple[slice, Array]]:
        """Yield chunks of the new rows, with the ids of their nearest distinct old rows, or -1."""
        # Without profiles, a probe keeps its result in a cluster that the codes cannot resolve.
        searcher = replace(searcher, next_duplicate=np.full_like(searcher.next_duplicate, -1), profiles=())
        rows = self._request.rows
        new_ids = self._request.new_ids
        for chunk in make_chunks(len(new_ids), _VALUES_PER_CHUNK // (rows.shape[1] + _INSERTION_K)):
            queries = as_read_only(rows[new_ids[chunk]].astype(np.float64))
            neighbors = Neighbors.allocate_results(len(queries), min(_INSERTION_K, searcher.n_rows))
            searcher.probe_neighbors(
                SearchRequest(queries), _INSERTION_EF, neighbors, self._job.without_progress()
            )
            yield chunk, neighbors.ids
            self._job.advance_progress(self._request.progress * len(queries) / len(new_ids))

    def _quantize_rows(self, row_ids: Array) -> Points:
        return quantize_points(self._request.distance_kernel, self._request.rows, row_ids, self._job)

    def _start_bottom_layer(self, points: Points, row_ids: Array) -> LinkLists:
        is_held_out = np.isin(row_ids, self._request.calibration_rows)
        return LinkLists.allocate_lists(points, self._max_degree, is_held_out)

    def _link_upper_layers(self, lower: LinkLists, reduced_points: Points) -> list[Array]:
        """Return the links of the layers above `lower`, from the bottom up."""
        n_nodes = len(lower.links) // _LAYER_RATIO
        if n_nodes < 2:
            return []
        nodes = slice(n_nodes)
        lists = LinkLists.allocate_lists(
            lower.points.select_points(nodes), self._max_degree // 2, lower.is_held_out
        )
        upper_layers = self._link_upper_layers(lists, reduced_points)
        self._link_layer(lists, reduced_points.select_points(nodes), upper_layers, is_bottom=False)
        return [lists.links.copy(), *upper_layers]

    def _link_layer(
        self, lists: LinkLists, reduced_points: Points, upper_layers: list[Array], is_bottom: bool
    ) -> None:
        """Candidates are found among `reduced_points`, and pruned by the distances of `lists.points`."""
        if upper_layers:
            add_edges(lists, np.arange(len(upper_layers[0]), dtype=np.int32), upper_layers[0], self._job)
        for sources, targets, fraction in self._find_pairs(reduced_points, is_bottom):
            add_edges(lists, sources, targets, self._job)
            self._job.advance_progress(self._request.progress * fraction if is_bottom else 0)
        prune_candidates(lists, self._job)

    def _find_pairs(self, points: Points, is_bottom: bool) -> Iterator[tuple[Array, Array, float]]:
        """Yield the `sources` and `targets` of `add_edges` in batches, each with its fraction of the work."""
        fanouts = self._fanouts if is_bottom else _UPPER_FANOUTS
        k = _K if is_bottom and len(points.pairs) >= _MIN_SMALL_K_NODES else _LARGE_K
        seed = int(self._rng.integers(2**32))
        for partitions, fraction in iterate_partitions(points, fanouts, _MAX_PARTITION_SIZE, seed, self._job):
            nearest = find_nearest_members(points, partitions, k, self._job, _TILE_GROUPS)[0]
            yield partitions.members, nearest[:, : k + k // 2].copy(), fraction
