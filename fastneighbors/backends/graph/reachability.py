"""Changes a few links so that a search of the bottom layer can reach every node, wherever it starts.

Pruning can leave a node or a whole cluster with no incoming link. Every node that a search can start from
gets a link to node 0. A breadth-first search from node 0 then builds a spanning tree, and each node that it
misses gets a link from a node in the tree.
"""

from typing import NamedTuple

import numpy as np

from fastneighbors.backends.graph.layered_graph import LayeredGraph
from fastneighbors.core import simd
from fastneighbors.core.arrays import Array
from fastneighbors.core.jit.decorators import as_int, inline, kernel

_NODES_PER_CALL = 1 << 18  # Ctrl-C takes effect between calls.
_PREFETCH_NODES = 8


class _SpanningTree(NamedTuple):
    parents: Array  # int32[node], or -1 if the node has not been reached
    queue: Array  # int32[node]: the reached nodes, in order


def restore_reachability(graph: LayeredGraph) -> None:
    """Change `graph.links` in place. The maximum degree must be at least 2."""
    links = graph.links
    n_nodes = len(links)
    entry_nodes = np.arange(1, graph.upper_offsets[:2].max())
    entry_nodes = entry_nodes[(links[entry_nodes, :-1] != 0).all(axis=1)]
    # The link to node 0 goes first, since the spanning tree can replace a node's last link.
    links[entry_nodes, 1:] = links[entry_nodes, :-1]
    links[entry_nodes, 0] = 0
    tree = _SpanningTree(parents=np.full(n_nodes, -1, np.int32), queue=np.zeros(n_nodes, np.int32))
    tree.parents[0] = 0
    n_reached = 1
    next_missed = 0
    for start in range(0, n_nodes, _NODES_PER_CALL):
        stop = min(start + _NODES_PER_CALL, n_nodes)
        n_reached, next_missed = _grow_tree(links, tree, start, stop, n_reached, next_missed)


@kernel
def _grow_tree(
    links: Array, tree: _SpanningTree, start: int, stop: int, n_reached: int, next_missed: int
) -> tuple[int, int]:
    """Expand `tree.queue[start:stop]`. Return `n_reached` and `next_missed`, below which all are reached."""
    for index in range(start, stop):
        if index == n_reached:
            while tree.parents[next_missed] >= 0:
                next_missed += 1
            tree.parents[next_missed] = _link_from_tree(links, tree, next_missed, tree.queue[index - 1])
            tree.queue[index] = next_missed
            n_reached += 1
        simd.prefetch_row(links, tree.queue[min(index + _PREFETCH_NODES, n_reached - 1)])
        node = tree.queue[index]
        for neighbor in links[node]:
            if tree.parents[np.uint64(neighbor)] < 0:
                tree.parents[neighbor] = node
                tree.queue[n_reached] = neighbor
                n_reached += 1
    return n_reached, next_missed


@inline
def _link_from_tree(links: Array, tree: _SpanningTree, node: int, leaf: int) -> int:
    """Link to `node` from its first neighbor that can spare a link, or else from `leaf`. Return that node."""
    parent = as_int(leaf)
    for neighbor in links[node]:
        last_link = links[neighbor, -1]
        if tree.parents[neighbor] >= 0 and (last_link == neighbor or tree.parents[last_link] != neighbor):
            parent = as_int(neighbor)
            break
    slot = links.shape[1] - 1
    while slot > 0 and links[parent, slot - 1] == parent:
        slot -= 1
    links[parent, slot] = node
    return parent
