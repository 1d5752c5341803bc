"""The structure of a fitted tree as arrays in preorder, which is how scikit-learn numbers nodes."""

from typing import NamedTuple

import numpy as np

from fastneighbors.core.arrays import Array
from fastneighbors.core.jit.decorators import kernel
from trees.model.nodes import LEFT, RIGHT, get_child_offset

LEAF = -1  # The child index of a leaf, and the parent index of the root.


class Topology(NamedTuple):
    """Each field is int64[2 * n_leaves - 1], with an entry for every split and leaf in preorder."""

    children_left: Array  # The left child, or LEAF.
    children_right: Array  # The right child, or LEAF.
    parents: Array  # -1 for the root.
    depths: Array  # 0 for the root.
    first_leaf: Array  # The leaf index of the subtree's leftmost leaf.
    last_leaf: Array  # The leaf index of the subtree's rightmost leaf.
    storage_indices: Array  # The index in the packed nodes for a split, and the leaf index for a leaf.


def build_topology(nodes: Array, root: int, child_offset_bits: int) -> Topology:
    """Return the topology of the tree whose packed nodes are `nodes`."""
    topology = Topology._make(np.full((len(Topology._fields), 2 * len(nodes) - 1), LEAF))
    _fill_topology(nodes, root, child_offset_bits, topology)
    return topology


def find_split_nodes(topology: Topology) -> Array:
    """Return the preorder index of each split, in the order of the packed nodes."""
    split_nodes = np.flatnonzero(topology.children_left != LEAF)
    reordered = np.empty_like(split_nodes)
    reordered[topology.storage_indices[split_nodes]] = split_nodes
    return reordered


def compute_leaf_ranges(nodes: Array, root: int, child_offset_bits: int) -> tuple[Array, Array]:
    """Return the start and the exclusive end of the leaf indices below each packed split."""
    topology = build_topology(nodes, root, child_offset_bits)
    split_nodes = find_split_nodes(topology)
    return topology.first_leaf[split_nodes], topology.last_leaf[split_nodes] + 1


def sum_over_subtrees(topology: Topology, leaf_values: Array) -> Array:
    """Return, for each node, the sum of `leaf_values[leaf, ...]` over the leaves of its subtree."""
    sums = np.zeros((len(topology.parents), *leaf_values.shape[1:]))
    sums[topology.children_left == LEAF] = leaf_values
    add_to_parents(topology.parents, sums.reshape(len(sums), -1))
    return sums


@kernel
def add_to_parents(parents: Array, sums: Array) -> None:
    """Add each row of `sums`, float64[n_nodes, width], to its ancestors. `parents` is int64[n_nodes]."""
    for node in range(len(parents) - 1, 0, -1):
        for column in range(sums.shape[1]):
            sums[parents[node], column] += sums[node, column]


@kernel
def _fill_topology(nodes: Array, root: int, child_offset_bits: int, topology: Topology) -> None:
    """Fill `topology`, whose entries must all be LEAF, from `nodes`, which is int64[n_leaves, 2].

    A subtree with m leaves has 2m - 1 nodes, which gives the index of each right child without a stack.
    """
    topology.storage_indices[0] = root
    topology.depths[0] = 0
    topology.first_leaf[0] = 0
    topology.last_leaf[0] = len(nodes) - 1
    for node in range(len(topology.storage_indices)):
        split = topology.storage_indices[node]
        first_leaf = topology.first_leaf[node]
        last_leaf = topology.last_leaf[node]
        if first_leaf == last_leaf:
            topology.storage_indices[node] = first_leaf
            continue
        header = nodes[split, 1]
        left = node + 1
        right = node + 2 * (split + 1 - first_leaf)
        topology.children_left[node] = left
        topology.children_right[node] = right
        topology.parents[left] = topology.parents[right] = node
        topology.depths[left] = topology.depths[right] = topology.depths[node] + 1
        topology.storage_indices[left] = split + get_child_offset(LEFT, header, child_offset_bits)
        topology.first_leaf[left] = first_leaf
        topology.last_leaf[left] = split
        topology.storage_indices[right] = split + get_child_offset(RIGHT, header, child_offset_bits)
        topology.first_leaf[right] = split + 1
        topology.last_leaf[right] = last_leaf
