"""The records of one fitted tree, and the view of several trees that traversal reads."""

from typing import Any, NamedTuple

from fastneighbors.core.arrays import Array
from trees.model.bootstrap import RowSampler
from trees.model.leaves import Leaves


class TreeStats(NamedTuple):
    """Training statistics of a tree. `trees.inspection.tree_view` derives those of splits from the leaves."""

    seed: int  # With `sampler`, this reproduces the tree's bootstrap sample.
    sampler: RowSampler  # Shared by the trees of one fit.
    criterion: Any  # A criterion class from `trees.criteria`.
    depth: int  # The number of splits on the longest path.
    used_columns: Array  # The sorted indices of the columns that some split reads.
    column_gains: Array  # float64: the total gain of each of `used_columns`.
    column_oob_gains: Array | None  # The same on out-of-bag rows; None if there are none.
    float64_column: int  # A column with a split that needs float64 precision, or -1.
    leaf_row_counts: Array  # unsigned[n_leaves]: the number of distinct training rows in each leaf.
    leaf_weights: Array  # [n_leaves]: float64, or unsigned if all weights are integers.
    leaf_impurities: Array | None  # float64[n_leaves]; None if the leaf values determine them.
    leaf_samples: Array | None  # float64[n_outputs, n_leaves]: a random row's target; None for pure leaves.
    gains: Array | None  # float64[n_splits]; None if the values of the children determine them.
    split_values: Array | None  # float64[n_splits, n_outputs]; None if each is the mean of its leaves.


class FittedTree(NamedTuple):
    """One tree, with split and leaf indices that start at 0."""

    nodes: Array  # int64[n_leaves, 2], in the format of `trees.model.nodes`.
    root: int  # The index of the root in `nodes`.
    category_encodings: Array | None  # int32[table_size] target encodings; None without categorical columns.
    leaves: list[Leaves]  # One entry for each output.
    stats: TreeStats  # Not needed for prediction.


class FlatTrees(NamedTuple):
    """Some trees that share one array of nodes, without their leaf values."""

    nodes: Array  # int64[n_leaves, 2], in the format of `trees.model.nodes`. It may contain other trees too.
    child_offset_bits: int  # The width of a child offset in a node header.
    roots: Array  # int64[n_trees]: indices into `nodes`.
    category_encodings: Array | None  # int32[n_trees, table_size]; None without categorical columns.
    max_depth: int  # An upper bound on the depth of the trees.
