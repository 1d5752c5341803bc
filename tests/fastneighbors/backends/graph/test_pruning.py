"""Collecting and pruning candidate links, and restoring reachability, against naive references."""

import numpy as np
import pytest

from fastneighbors.backends.graph.layered_graph import LayeredGraph
from fastneighbors.backends.graph.pruning import (
    OCCLUSION_RATIO,
    LinkLists,
    add_edges,
    allocate_empty_links,
    prune_candidates,
)
from fastneighbors.backends.graph.reachability import restore_reachability
from fastneighbors.backends.partitioning.points import quantize_points
from fastneighbors.core.parallel.pool import Job
from fastneighbors.metrics.distance import TO_EUCLIDEAN, SquaredL2


def prune_naively(node, others, distances, is_held_out, max_degree):
    """Distances from `node` lose their lowest 9 bits, and the order of `others` breaks ties."""
    keys = distances[node, others].view(np.int32) & -512 | np.arange(len(others))
    limits = (distances * np.float32(OCCLUSION_RATIO)).view(np.int32)
    links = []
    for key, other in sorted(zip(keys, others, strict=True)):
        if other not in links and all(is_held_out[link] or key < limits[link, other] for link in links):
            links.append(other)
    return links[:max_degree]


@pytest.mark.parametrize(("n_columns", "max_degree"), [(2, 32), (40, 5)])
def test_links_match_the_reference(n_columns, max_degree):
    rng = np.random.default_rng(0)
    points = quantize_points(SquaredL2(TO_EUCLIDEAN), rng.random((90, n_columns)), np.arange(90), Job(1))
    is_held_out = rng.random(90) < 0.1
    lists = LinkLists.allocate_lists(points, max_degree, is_held_out)
    sources = rng.integers(80, size=2000, dtype=np.int32)
    targets = rng.integers(-1, 85, size=(2000, 3), dtype=np.int32)

    add_edges(lists, sources, targets, Job(3))
    prune_candidates(lists, Job(3))

    coordinates = points.pairs.view(np.int16).astype(np.int64)
    distances = np.square(coordinates[:, None] - coordinates).sum(axis=2).astype(np.float32)
    edges = np.column_stack([sources.repeat(3), targets.ravel()])
    for node in range(90):
        links = []
        candidates = []
        for other in edges[:, ::-1][edges == node].tolist():
            if other not in (-1, node, *candidates, *links):
                candidates.append(other)
            if len(links + candidates) == lists.slots.shape[1]:
                links = prune_naively(node, links + candidates, distances, is_held_out, max_degree)
                candidates = []
        if candidates:
            links = prune_naively(node, links + candidates, distances, is_held_out, max_degree)
        assert lists.links[node].tolist() == links + [node] * (max_degree - len(links))
        assert (lists.slots[node, max_degree:] == node).all()


def find_reachable_nodes(links, start):
    nodes = {start}
    while (expanded := nodes | set(links[list(nodes)].ravel().tolist())) != nodes:
        nodes = expanded
    return nodes


@pytest.mark.parametrize("n_used_links", [0, 2, 4])
def test_every_node_becomes_reachable_from_every_entry(n_used_links):
    """Links lead only to the first five nodes of each block of 50."""
    links = allocate_empty_links(200, 4)
    nodes = np.arange(200)[:, None]
    links[:, :n_used_links] = nodes // 50 * 50 + (nodes + np.arange(1, n_used_links + 1)) % 5
    graph = LayeredGraph.from_layers(np.arange(200), [links, allocate_empty_links(60, 2)])
    restore_reachability(graph)
    for entry in range(60):
        assert len(find_reachable_nodes(links, entry)) == 200
    is_unused = links == nodes
    assert (is_unused[:, 1:] >= is_unused[:, :-1]).all()
    repaired_links = links.copy()
    restore_reachability(graph)
    assert (links == repaired_links).all()
