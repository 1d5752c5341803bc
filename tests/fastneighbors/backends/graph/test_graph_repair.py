"""Deleting nodes from a graph, against a naive reference."""

import numpy as np
import pytest

from fastneighbors import HNSW, NeighborIndex
from fastneighbors.backends.graph.graph_repair import delete_nodes
from fastneighbors.core.parallel.pool import Job


def relink_naively(links, node, is_kept, distances):
    """The new neighbors of `node`, by their old numbers."""
    old_neighbors = [other for other in links[node] if other != node]
    neighbors = [other for other in old_neighbors if is_kept[other]]
    queue = [other for other in old_neighbors if not is_kept[other]]
    n_deleted_neighbors = len(queue)
    candidates = []
    for n_expanded, deleted in enumerate(queue):
        if n_expanded >= n_deleted_neighbors and len(candidates) >= links.shape[1]:
            break
        for other in links[deleted]:
            if other not in (node, *neighbors, *queue, *candidates):
                (candidates if is_kept[other] else queue).append(other)
    rejected = []
    for other in sorted(candidates, key=lambda other: (distances[node, other], other)):
        is_diverse = (distances[neighbors, other] >= distances[node, other]).all()
        (neighbors if is_diverse and len(neighbors) < links.shape[1] else rejected).append(other)
    return neighbors + rejected[: max(len(old_neighbors) - len(neighbors), 0)]


@pytest.mark.parametrize("kept_fraction", [0.02, 0.5, 0.9])
def test_links_match_the_reference(kept_fraction):
    rng = np.random.default_rng(0)
    rows = rng.random((300, 5))
    searcher = NeighborIndex(rows, backend=HNSW(3, 20), n_jobs=1)._index.main_searcher
    graph = searcher.graph
    is_kept = rng.random(300) < kept_fraction
    is_kept[0] = False  # the entry point
    codes = searcher.quantizer.encode_rows(rows, graph.row_ids[is_kept], Job(1))
    node_rows = np.where(is_kept, graph.row_ids, -1)

    repaired = delete_nodes(
        searcher.distance_kernel, graph, node_rows, rows, searcher.quantizer, codes, Job(2)
    )

    points = np.rint(searcher.quantizer.scale_rows(rows[graph.row_ids])).astype(int)
    distances = np.square(points[:, None] - points).sum(axis=2)
    old_nodes = np.flatnonzero(is_kept)
    old_layers = [links for links in graph.list_layers() if is_kept[: len(links)].any()]
    for old_links, new_links in zip(old_layers, repaired.list_layers(), strict=True):
        for node, neighbors in zip(old_nodes[old_nodes < len(old_links)], old_nodes[new_links], strict=True):
            expected = relink_naively(old_links, node, is_kept, distances)
            assert neighbors.tolist() == expected + [node] * (len(neighbors) - len(expected))
