"""Tombstones for the KD-tree, which let a search skip a subtree whose rows are all deleted or filtered out.

The tree's tombstone array is int32[len(tree.ids) + n_nodes * FANOUT]. It holds the tombstone of each point in
tree order, and then the minimum tombstone under each child of each node. A child index is
`node * FANOUT + child`, so the entry of a child is at `len(tree.ids) + child_index`.
"""

import numpy as np

from fastneighbors.backends.kdtree.build import FANOUT, MAX_INT32, SIZE, START, find_min_max
from fastneighbors.backends.kdtree.points import TreeBytes
from fastneighbors.core.arrays import Array
from fastneighbors.core.jit.decorators import as_int, inline, kernel


def build_tree_tombstones(tree: TreeBytes, row_tombstones: Array) -> Array:
    """Return the tree's tombstone array for `row_tombstones`, int32[n_rows] in row order."""
    tombstones = np.empty(len(tree.ids) + FANOUT * len(tree.children), np.int32)
    _fill_tombstones(tree, row_tombstones, tombstones)
    return tombstones


def find_parents(tree: TreeBytes, n_points: int) -> Array:
    """Return, for each entry of the tombstone array, the index of the child above it, or -1 at the root."""
    starts = tree.children[:, START].ravel()
    sizes = tree.children[:, SIZE].ravel()
    leaves = np.flatnonzero(sizes)
    leaves = leaves[np.argsort(starts[leaves])]
    internal_children = np.flatnonzero((sizes == 0) & (starts > 0))
    parents = np.full(len(tree.ids) + len(starts), -1, np.int32)
    parents[:n_points] = np.repeat(leaves.astype(np.int32), sizes[leaves])
    parents[len(tree.ids) :].reshape(-1, FANOUT)[starts[internal_children]] = internal_children[:, None]
    return parents


@kernel
def set_point_tombstones(
    tree: TreeBytes, parents: Array, points: Array, tombstone: int, tombstones: Array
) -> None:
    """Set the tombstones of `points`, int32[n], and update their ancestors (see `find_parents`)."""
    for point in points:
        tombstones[point] = tombstone
        child_index = parents[point]
        while child_index >= 0:
            _update_child_tombstone(tree, child_index, tombstones)
            child_index = parents[len(tree.ids) + child_index]


@kernel
def _fill_tombstones(tree: TreeBytes, row_tombstones: Array, tombstones: Array) -> None:
    """Fill the tree's tombstone array from `row_tombstones`, int32[n_rows], from the leaves up."""
    for point in range(len(row_tombstones)):
        tombstones[point] = row_tombstones[np.uint64(tree.ids[point])]
    for child_index in range(FANOUT * len(tree.children) - 1, -1, -1):
        _update_child_tombstone(tree, child_index, tombstones)


@inline
def _update_child_tombstone(tree: TreeBytes, child_index: int, tombstones: Array) -> None:
    children = tree.children[child_index // FANOUT]
    child = child_index % FANOUT
    start = as_int(children[START, child])
    size = as_int(children[SIZE, child])
    if start and not size:  # The child is a node, so take the minimum over that node's children.
        start = len(tree.ids) + start * FANOUT
        size = FANOUT
    tombstones[len(tree.ids) + child_index] = find_min_max(tombstones, start, size)[0] if size else MAX_INT32
