"""Converts the grower's split records to the packed nodes of a fitted tree.

The search sees only ranks, so a record usually holds the two rows on either side of its threshold. Their
values are read here, for all splits at once, and the threshold is their midpoint.
"""

from typing import NamedTuple

import numpy as np

from fastneighbors.core.arrays import Array
from fastneighbors.core.jit.decorators import as_int, inline, simd_kernel
from trees.data.source import FeatureSource
from trees.model.nodes import FLAG_BITS, allocate_nodes, interpolate_threshold, link_child, requires_float64

# Flags that records have in addition to those of nodes.
BETWEEN_ROWS = 1 << FLAG_BITS  # The payload is the pair of rows adjacent to the threshold.
REQUIRES_FLOAT64 = 2 << FLAG_BITS  # A cast to float32 would move a row across the threshold.

SPLIT_RECORD = np.dtype(
    [
        ("payload", np.int64),  # As in a node, unless BETWEEN_ROWS is set.
        ("gain", np.float64),  # The decrease in weight times impurity.
        ("middle", np.int32),  # The right child's start in the sample, or 0 if the split is discarded.
        ("parent", np.int32),  # The index of the parent's record, which comes earlier, or -1.
        ("column", np.int32),  # The column that is split.
        ("flags", np.uint8),  # The flags of a node, and the two above.
    ]
)

_NODE_FLAGS_MASK = (1 << FLAG_BITS) - 1
_UNUSED_COLUMN_GAIN = -1.0


class LinkedTree(NamedTuple):
    """One tree's nodes, and the ranges of its leaves in the sample that it was grown on."""

    nodes: Array  # int64[n_leaves, 2], in the format of `trees.model.nodes`.
    root: int  # The index of the root in `nodes`.
    depth: int  # The depth of the deepest leaf.
    leaf_starts: Array  # uint32[n_leaves + 1]
    used_columns: Array  # The columns that have a split, in ascending order.
    column_gains: Array  # float64: the total gain of each of `used_columns`.
    float64_column: int  # A column with a split that requires float64, or -1.


def link_tree(splits: Array, n_rows: int, source: FeatureSource, child_offset_bits: int) -> LinkedTree:
    """Build a tree from an array of SPLIT_RECORD, for a sample of `n_rows` rows of `source`."""
    node_indices = np.zeros(n_rows + 1, np.uint32)
    leaf_starts = np.empty(len(splits) + 2, np.uint32)
    n_leaves = _assign_node_indices(splits, node_indices, leaf_starts)
    nodes = allocate_nodes(n_leaves)
    column_gains = np.full(source.shape[1], _UNUSED_COLUMN_GAIN)
    value_pairs = source.read_value_pairs(splits, BETWEEN_ROWS)
    depths = np.empty(len(splits), np.uint32)
    root, depth, float64_column = _write_nodes(
        splits, node_indices, value_pairs, child_offset_bits, depths, nodes, column_gains
    )
    used_columns = np.flatnonzero(column_gains != _UNUSED_COLUMN_GAIN)
    return LinkedTree(
        nodes=nodes,
        root=root,
        depth=depth,
        leaf_starts=leaf_starts[: n_leaves + 1],
        used_columns=used_columns,
        column_gains=column_gains[used_columns],
        float64_column=float64_column,
    )


@inline
def _compute_midpoint(below: float, above: float) -> float:
    if below != below or above != above:  # The split separates the missing values from all others.
        return np.inf if above != above else -np.inf
    return interpolate_threshold(below, above, 0.5)


@simd_kernel
def _assign_node_indices(splits: Array, node_indices: Array, leaf_starts: Array) -> int:
    """Number the splits from left to right, fill `leaf_starts`, and return the number of leaves.

    `node_indices` is uint32[n_rows + 1], must be zero, and then maps a split's `middle` to its node.
    `leaf_starts` is uint32[len(splits) + 2].
    """
    for split in splits:
        node_indices[split.middle] = 1
    node_indices[0] = 0
    node_indices[-1] = 1
    leaf_starts[0] = 0
    n_leaves = 0
    for offset in range(1, len(node_indices)):
        leaf_starts[np.uint64(n_leaves + 1)] = offset
        is_leaf_end = node_indices[offset]
        node_indices[offset] = n_leaves
        n_leaves += is_leaf_end
    return n_leaves


@simd_kernel
def _write_nodes(
    splits: Array,
    node_indices: Array,
    value_pairs: Array,
    child_offset_bits: int,
    depths: Array,
    nodes: Array,
    column_gains: Array,
) -> tuple[int, int, int]:
    """Fill `nodes` and `column_gains`. Return the `root`, `depth` and `float64_column` of a `LinkedTree`.

    `value_pairs` is float32 or float64[len(splits), 2], `depths` is uint32[len(splits)] scratch, `nodes` is
    int64[n_leaves, 2], and `column_gains` is float64[n_columns].
    """
    root = 0
    max_depth = 0
    float64_column = -1
    for i in range(len(splits)):
        split = splits[i]
        if not split.middle:
            continue
        node = as_int(node_indices[split.middle])
        payload = split.payload
        if split.flags & BETWEEN_ROWS:
            below, above = value_pairs[i, 0], value_pairs[i, 1]
            threshold = _compute_midpoint(np.float64(below), np.float64(above))
            payload = np.float64(threshold).view(np.int64)
            if requires_float64(below, threshold) or requires_float64(above, threshold):
                float64_column = split.column
        elif split.flags & REQUIRES_FLOAT64:
            float64_column = split.column
        nodes[node, 0] = payload
        nodes[node, 1] = (as_int(split.column) << FLAG_BITS) | (split.flags & _NODE_FLAGS_MASK)
        column_gains[split.column] = max(column_gains[split.column], 0.0) + split.gain
        if split.parent < 0:
            root = node
            depths[i] = 1
        else:
            depths[i] = depths[split.parent] + 1
            link_child(nodes, as_int(node_indices[splits[split.parent].middle]), node, child_offset_bits)
        max_depth = max(max_depth, as_int(depths[i]))
    return root, max_depth, float64_column
