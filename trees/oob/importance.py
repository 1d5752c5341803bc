"""The gain of each column's splits on the out-of-bag rows of a tree.

A split's gain is the weight of its rows times the covariance of their targets with the values of the children
that they go to. Its out-of-bag gain is the same sum over the node's out-of-bag rows, with the values
learned from the in-bag rows. A split that only fits noise is independent of the out-of-bag targets, so its
expected out-of-bag gain is 0, whereas its in-bag gain is always positive. Classes count as 0/1 indicators.

One pass over the leaves, from left to right, computes all the gains: a stack holds the statistics of complete
subtrees, and two of them are merged as soon as they are the children of one split.
"""

from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from fastneighbors.core import simd
from fastneighbors.core.algorithms.counting_sort import group_by_key
from fastneighbors.core.arrays import Array, make_chunks
from fastneighbors.core.jit.decorators import as_int, implements, inline, kernel
from trees.model.fitted_tree import FittedTree
from trees.model.leaves import ClassLeaves, Leaves, ValueLeaves, accumulate_leaf
from trees.model.nodes import RIGHT, get_child_offset, get_split_column

_VALUES_PER_YIELD = 1 << 22  # The work between two yields, in leaf values.
_LEAF_OVERHEAD = 64  # The fixed cost of a leaf, in the same unit.
_PREFETCH_DISTANCE = 32  # In rows.
_MIN_WEIGHT = 1e-300  # Prevents 0 / 0 at a split that no out-of-bag row reaches.

# The columns of `_SubtreeStack.weights`.
_IN_BAG_COLUMN = 0
_OOB_COLUMN = 1


class OobTargets(NamedTuple):
    """One output of the training rows. Regression targets are used as (y_true - origin) / scale."""

    y_true: Array  # [n_rows]: float64 values or uint32 class indices.
    weights: Array | None  # float64[n_rows] with mean 1; None if unweighted.
    origin: float  # Subtracting it prevents cancellation in the covariances.
    scale: float  # Dividing by it prevents overflow and underflow in their products.


class _RowsByLeaf(NamedTuple):
    """The out-of-bag rows, grouped by the leaf that they reach."""

    starts: Array  # [n_leaves + 1]: the start of each leaf's rows in `rows`.
    rows: Array  # uint32[n_oob_rows]


class _SubtreeStack(NamedTuple):
    """The complete subtrees to the left of the next leaf. Axis 0 has length depth + 1."""

    values: Array  # float64[subtree, width]: the mean in-bag target.
    oob_sums: Array  # float64[subtree, width]: the weighted sum of the out-of-bag targets.
    weights: Array  # float64[subtree, 2]: the total weight of the in-bag and of the out-of-bag rows.
    next_splits: Array  # int64[subtree]: the split immediately to the right of the subtree.


def prepare_oob_targets(targets: Array, weights: Array | None) -> list[OobTargets]:
    """Return a record for each output of `targets[output, row]`."""
    scale = float(np.ptp(targets, axis=1).max()) if targets.dtype.kind == "f" else 1.0
    weights = None if weights is None else weights / weights.mean()
    return [
        OobTargets(y_true=y_true, weights=weights, origin=float(y_true[0]), scale=scale or 1.0)
        for y_true in targets
    ]


def compute_oob_gains(
    tree: FittedTree,
    child_offset_bits: int,
    outputs: list[OobTargets],
    oob_rows: Array,
    leaf_indices: Array,
    n_columns: int,
) -> Generator[float, None, Array]:
    """Return each column's gain per out-of-bag row. `leaf_indices` are the leaves that `oob_rows` reach."""
    n_leaves = len(tree.nodes)
    order, starts = group_by_key(leaf_indices, n_leaves)
    rows_by_leaf = _RowsByLeaf(starts=starts, rows=oob_rows.take(order))
    gains = np.zeros(n_columns)
    capacity = tree.stats.depth + 1
    for leaves, targets in zip(tree.leaves, outputs, strict=True):
        stack = _SubtreeStack(
            values=np.empty((capacity, leaves.width)),
            oob_sums=np.empty((capacity, leaves.width)),
            weights=np.empty((capacity, 2)),
            next_splits=np.empty(capacity, np.int64),
        )
        top = -1
        for chunk in make_chunks(n_leaves, _VALUES_PER_YIELD // (leaves.width + _LEAF_OVERHEAD)):
            weights = tree.stats.leaf_weights[chunk].astype(np.float64)
            top = _accumulate_gains(
                leaves,
                weights,
                tree.nodes,
                child_offset_bits,
                targets,
                rows_by_leaf,
                chunk.start,
                stack,
                top,
                gains,
            )
            yield 0
    return gains / max(len(oob_rows), 1)


@kernel
def _accumulate_gains(
    leaves: Leaves,
    leaf_weights: Array,
    nodes: Array,
    child_offset_bits: int,
    targets: OobTargets,
    rows_by_leaf: _RowsByLeaf,
    first_leaf: int,
    stack: _SubtreeStack,
    top: int,
    gains: Array,
) -> int:
    """Process consecutive leaves from `first_leaf` on, and return the new index of the top of `stack`.

    `leaf_weights` is the float64 in-bag weight of each of those leaves, and `nodes` is int64[n_leaves, 2].
    The gain of each split that they complete is added to `gains`, which is float64[n_columns].
    """
    for leaf in range(first_leaf, first_leaf + len(leaf_weights)):
        top += 1
        _push_leaf(
            leaves, leaf, leaf_weights[leaf - first_leaf], targets, rows_by_leaf, stack, np.uint64(top)
        )
        # The child offset to a leaf is 0, so the split on the left of a leaf represents that leaf.
        subtree_root = leaf - 1
        while top:
            split = stack.next_splits[np.uint64(top - 1)]
            header = nodes[np.uint64(split), 1]
            if split + get_child_offset(RIGHT, header, child_offset_bits) != subtree_root:
                break
            top -= 1
            subtree_root = split
            column = get_split_column(header, child_offset_bits)
            gains[np.uint64(column)] += _merge_subtrees(stack, top, targets.scale)
        stack.next_splits[np.uint64(top)] = leaf
    return top


@inline
def _push_leaf(
    leaves: Leaves,
    leaf: int,
    in_bag_weight: float,
    targets: OobTargets,
    rows_by_leaf: _RowsByLeaf,
    stack: _SubtreeStack,
    top: np.uint64,
) -> None:
    """Write the statistics of `leaf` to entry `top` of `stack`."""
    for label in range(stack.values.shape[1]):
        stack.values[top, label] = stack.oob_sums[top, label] = 0.0
    accumulate_leaf(leaves, leaf, stack.values, as_int(top), 0)
    oob_weight = 0.0
    last_index = len(rows_by_leaf.rows) - 1
    for index in range(as_int(rows_by_leaf.starts[leaf]), as_int(rows_by_leaf.starts[leaf + 1])):
        later_row = rows_by_leaf.rows[np.uint64(min(index + _PREFETCH_DISTANCE, last_index))]
        simd.prefetch(targets.y_true, later_row)
        row = rows_by_leaf.rows[np.uint64(index)]
        weight = _get_row_weight(targets.weights, row)
        _add_target(leaves, targets, row, weight, stack.oob_sums[top])
        oob_weight += weight
    stack.weights[top, _IN_BAG_COLUMN] = in_bag_weight
    stack.weights[top, _OOB_COLUMN] = oob_weight


@inline
def _merge_subtrees(stack: _SubtreeStack, top: int, scale: float) -> float:
    """Merge entry `top + 1` into entry `top`, and return the out-of-bag gain of the split between them."""
    left = np.uint64(top)
    right = np.uint64(top + 1)
    values = stack.values
    sums = stack.oob_sums
    weights = stack.weights
    left_weight = weights[left, _OOB_COLUMN]
    right_weight = weights[right, _OOB_COLUMN]
    weights[left, _IN_BAG_COLUMN] += weights[right, _IN_BAG_COLUMN]
    weights[left, _OOB_COLUMN] = left_weight + right_weight
    right_fraction = weights[right, _IN_BAG_COLUMN] / weights[left, _IN_BAG_COLUMN]
    covariance = 0.0
    for label in range(values.shape[1]):
        difference = values[right, label] - values[left, label]
        covariance += difference * (left_weight * sums[right, label] - right_weight * sums[left, label])
        values[left, label] += right_fraction * difference
        sums[left, label] += sums[right, label]
    return covariance / scale / max(left_weight + right_weight, _MIN_WEIGHT)


@inline
def _get_row_weight(weights: Array | None, row: int) -> float:
    # Numba removes the dead branch only if `weights` is an argument.
    if weights is None:
        return 1.0
    return weights[row]


def _add_target(leaves: Leaves, targets: OobTargets, row: int, weight: float, sums: Array) -> None:
    """Add the target of `row`, times `weight`, to `sums`, float64[width]. `leaves` only selects the code."""
    raise NotImplementedError


@implements(_add_target, ClassLeaves)
def _add_class_target(leaves: Leaves, targets: OobTargets, row: int, weight: float, sums: Array) -> None:
    sums[targets.y_true[row]] += weight


@implements(_add_target, ValueLeaves)
def _add_value_target(leaves: Leaves, targets: OobTargets, row: int, weight: float, sums: Array) -> None:
    sums[0] += weight * (targets.y_true[row] - targets.origin) / targets.scale
