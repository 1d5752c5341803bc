"""A fitted tree in the layout of scikit-learn's `tree_`.

A fitted model stores statistics only for leaves. Those of internal nodes are derived here, on first use.
"""

import itertools
from functools import cached_property
from typing import Any

import numpy as np

from fastneighbors.core.arrays import Array, as_read_only
from fastneighbors.core.columns.encodings import CategoryEncoding
from fastneighbors.core.jit.decorators import kernel
from trees.criteria.impurity import compute_class_impurity, compute_loss
from trees.inspection.fitted_model import FittedModel
from trees.inspection.formatting import get_encoding
from trees.model.leaves import ClassLeaves
from trees.model.nodes import (
    LEFT,
    MISSING_GOES_RIGHT,
    SPLIT_BY_CATEGORY_ENCODING,
    SPLIT_BY_CATEGORY_SET,
    evaluate_split,
    get_split_column,
)
from trees.model.topology import LEAF, Topology, add_to_parents, build_topology, sum_over_subtrees
from trees.prediction.decision_path import compute_decision_paths
from trees.prediction.predict import find_leaf_nodes

UNDEFINED = -2  # scikit-learn's `feature` and `threshold` of a leaf.


class TreeView:
    """The read-only node arrays of a fitted tree, which is its `tree_`.

    Nodes are numbered in preorder, so the root is 0. A categorical split has a NaN `threshold`, and
    `left_levels` returns its categories.

    Parameters
    ----------
    model : FittedModel
        A model with one tree.

    Attributes
    ----------
    children_left, children_right : ndarray of shape (node_count,)
        Each node's children, or -1 for a leaf.
    parents : ndarray of shape (node_count,)
        Each node's parent.
    topology : Topology
        Those three arrays, with each node's depth and range of leaves.
    node_count : int
        Number of nodes, including leaves.
    n_leaves : int
        Number of leaves.
    max_depth : int
        Maximum number of splits between the root and a leaf.
    n_features : int
        Number of training columns.
    n_outputs : int
        Number of target columns.
    n_classes : ndarray of shape (n_outputs,)
        Number of classes of each output, or 1 for regression.
    max_n_classes : int
        The maximum of `n_classes`.

    Examples
    --------
    >>> from trees import DecisionTreeRegressor
    >>> view = DecisionTreeRegressor().fit([[1], [3]], [10, 20]).tree_
    >>> view.threshold.tolist()
    [2.0, -2.0, -2.0]
    >>> view.value.ravel().tolist()
    [15.0, 10.0, 20.0]
    """

    def __init__(self, model: FittedModel) -> None:
        tree = model.ensemble.get_tree(0)
        topology = build_topology(tree.nodes, tree.root, model.ensemble.child_offset_bits)
        self.topology = Topology(*map(as_read_only, topology))
        self.children_left = self.topology.children_left
        self.children_right = self.topology.children_right
        self.parents = self.topology.parents
        self.node_count = len(self.parents)
        self.n_leaves = len(tree.nodes)
        self.max_depth = tree.stats.depth
        self.n_features = model.schema.n_columns
        self.n_outputs = model.n_outputs
        self.n_classes = as_read_only(np.array([leaves.width for leaves in tree.leaves]))
        self.max_n_classes = int(self.n_classes.max())

        self._model = model
        self._tree = tree
        self._is_leaf = self.children_left == LEAF
        packed_nodes = tree.nodes[self.topology.storage_indices]
        self._split_payloads, self._node_headers = np.where(self._is_leaf, 0, packed_nodes.T)

    @cached_property
    def feature(self) -> Array:
        """The column that each node splits on.

        Returns
        -------
        ndarray of shape (node_count,)
            Column indices, or -2 for a leaf.
        """
        columns = get_split_column(self._node_headers, self._model.ensemble.child_offset_bits)
        return as_read_only(np.where(self._is_leaf, UNDEFINED, columns))

    @cached_property
    def is_categorical(self) -> Array:
        """Whether each node splits on a set of categories.

        Returns
        -------
        ndarray of shape (node_count,)
            Boolean mask, which is False for leaves.
        """
        return as_read_only(self._node_headers & (SPLIT_BY_CATEGORY_SET | SPLIT_BY_CATEGORY_ENCODING) > 0)

    @cached_property
    def threshold(self) -> Array:
        """The threshold of each split. A row goes left if its encoded value is at most the threshold.

        Returns
        -------
        ndarray of shape (node_count,)
            Thresholds, with NaN for a categorical split and -2 for a leaf.
        """
        thresholds = np.where(self.is_categorical, np.nan, self._split_payloads.view(np.float64))
        return as_read_only(np.where(self._is_leaf, UNDEFINED, thresholds))

    @cached_property
    def missing_go_to_left(self) -> Array:
        """Whether each split sends missing values and unseen categories to its left child.

        Returns
        -------
        ndarray of shape (node_count,)
            1 for left, and 0 for right or for a leaf.
        """
        goes_left = ~self._is_leaf & (self._node_headers & MISSING_GOES_RIGHT == 0)
        return as_read_only(goes_left.astype(np.uint8))

    @cached_property
    def n_node_samples(self) -> Array:
        """The number of training rows in each node.

        Returns
        -------
        ndarray of shape (node_count,)
            Row counts. A row that a bootstrap sample repeats counts once.
        """
        row_counts = sum_over_subtrees(self.topology, self._tree.stats.leaf_row_counts)
        return as_read_only(row_counts.astype(np.int64))

    @cached_property
    def weighted_n_node_samples(self) -> Array:
        """The total weight of the training rows in each node.

        Returns
        -------
        ndarray of shape (node_count,)
            Sums of weights, including the repeats of a bootstrap sample.
        """
        return as_read_only(sum_over_subtrees(self.topology, self._tree.stats.leaf_weights))

    @cached_property
    def value(self) -> Array:
        """The prediction of each node.

        Returns
        -------
        ndarray of shape (node_count, n_outputs, max_n_classes)
            Class probabilities, or the predicted value for regression.
        """
        stats = self._tree.stats
        leaf_values = np.zeros((self.n_leaves, self.n_outputs, self.max_n_classes))
        for output, leaves in enumerate(self._tree.leaves):
            leaf_values[:, output, : leaves.width] = leaves.get_values()
        origin = leaf_values.min(axis=0)  # Averaging offsets avoids losing digits to a large common term.
        sums = sum_over_subtrees(self.topology, (leaf_values - origin) * stats.leaf_weights[:, None, None])
        values = origin + sums / self.weighted_n_node_samples[:, None, None]
        values[self._is_leaf] = leaf_values
        if stats.split_values is not None:
            is_split = ~self._is_leaf
            values[is_split, :, 0] = stats.split_values[self.topology.storage_indices[is_split]]
        return as_read_only(values)

    @cached_property
    def gain(self) -> Array:
        """The decrease in weight times impurity from each node to its children.

        Returns
        -------
        ndarray of shape (node_count,)
            Gains, or 0 for a leaf.
        """
        stats = self._tree.stats
        is_split = ~self._is_leaf
        gains = np.zeros(self.node_count)
        if stats.gains is not None:
            gains[is_split] = stats.gains[self.topology.storage_indices[is_split]]
            return as_read_only(gains)
        # The gain is the weighted loss of predicting each child's value by its parent's.
        for children in (self.children_left[is_split], self.children_right[is_split]):
            losses = compute_loss(stats.criterion, self.value[children], self.value[is_split])
            gains[is_split] += self.weighted_n_node_samples[children] * losses.sum(axis=2).mean(axis=1)
        return as_read_only(np.maximum(gains, 0))

    @cached_property
    def impurity(self) -> Array:
        """The impurity of each node by the tree's `criterion`.

        Returns
        -------
        ndarray of shape (node_count,)
            Impurities, averaged over the outputs.
        """
        stats = self._tree.stats
        # A node's weighted impurity is the sum of the gains and the leaves' weighted impurities below it.
        weighted_impurities = self.gain.copy()
        if stats.leaf_impurities is not None:
            weighted_impurities[self._is_leaf] = stats.leaf_impurities * stats.leaf_weights
        elif isinstance(self._tree.leaves[0], ClassLeaves):
            return as_read_only(compute_class_impurity(stats.criterion, self.value).mean(axis=1))
        add_to_parents(self.parents, weighted_impurities[:, None])
        return as_read_only(weighted_impurities / self.weighted_n_node_samples)

    def left_levels(self, node: int) -> list[Any]:
        """Return the categories that a categorical split sends to its left child.

        Parameters
        ----------
        node : int
            Index of a node for which `is_categorical` is true.

        Returns
        -------
        list
            Training categories. Unseen categories go to the same side as missing values.
        """
        return list(itertools.compress(self._get_categories(node), self.compute_left_category_mask(node)))

    def compute_left_category_mask(self, node: int) -> Array:
        """Compute `left_levels` as a mask over the categories of the split's column.

        Parameters
        ----------
        node : int
            Index of a node for which `is_categorical` is true.

        Returns
        -------
        ndarray of shape (n_categories,)
            Boolean mask, indexed by category code.
        """
        goes_left = np.empty(len(self._get_categories(node)), bool)
        _evaluate_categories(
            self._split_payloads[node], self._node_headers[node], self._tree.category_encodings, goes_left
        )
        return goes_left

    def compute_feature_importances(self, normalize: bool = True) -> Array:
        """Compute each column's decrease in impurity on the training rows.

        Parameters
        ----------
        normalize : bool, default=True
            Whether to scale the result so that it sums to 1.

        Returns
        -------
        ndarray of shape (n_features,)
            Sum of `gain` over each column's splits, divided by the weight of the root.
        """
        is_split = ~self._is_leaf
        column_gains = np.bincount(self.feature[is_split], self.gain[is_split], self.n_features)
        importances = column_gains / self.weighted_n_node_samples[0]
        return importances / (importances.sum() or 1.0) if normalize else importances

    def compute_node_depths(self) -> Array:
        """Compute the depth of each node.

        Returns
        -------
        ndarray of shape (node_count,)
            Depths. As in scikit-learn, that of the root is 1.
        """
        return self.topology.depths + 1

    def apply(self, X: Any) -> Array:
        """Find the leaf that each row reaches.

        Parameters
        ----------
        X : table of shape (n_rows, n_features)
            Rows to pass through the tree.

        Returns
        -------
        ndarray of shape (n_rows,)
            Node index of each row's leaf.
        """
        return find_leaf_nodes(self._model.ensemble, self._model.read_table(X), self._model.n_jobs)[:, 0]

    def decision_path(self, X: Any) -> Any:
        """Find the nodes on each row's path from the root to its leaf.

        Parameters
        ----------
        X : table of shape (n_rows, n_features)
            Rows to pass through the tree.

        Returns
        -------
        sparse matrix of shape (n_rows, node_count)
            CSR indicator matrix.
        """
        return compute_decision_paths(self._model.ensemble, self._model.read_table(X), self._model.n_jobs)

    def predict(self, X: Any) -> Array:
        """Return the `value` of the leaf that each row reaches.

        Parameters
        ----------
        X : table of shape (n_rows, n_features)
            Rows to pass through the tree.

        Returns
        -------
        ndarray of shape (n_rows, max_n_classes) or (n_rows, n_outputs, max_n_classes)
            Class probabilities, or predicted values for regression.
        """
        values = self.value[self.apply(X)]
        return values[:, 0] if self.n_outputs == 1 else values

    def _get_categories(self, node: int) -> Any:
        """Return all categories of the column that `node` splits on. The split must be categorical."""
        if not self.is_categorical[node]:
            raise ValueError(f"Node {node} is not a split on a set of categories.")
        encoding = get_encoding(self._model.schema, self.feature[node])
        assert isinstance(encoding, CategoryEncoding)
        return encoding.categories


@kernel
def _evaluate_categories(
    split_payload: int, node_header: int, category_encodings: Array | None, goes_left: Array
) -> None:
    """Set `goes_left`, bool[n_categories], to whether the split sends each category code left.

    `category_encodings` is the tree's int32 table of target encodings.
    """
    for code in range(len(goes_left)):
        side = evaluate_split(split_payload, node_header, float(code), category_encodings, 0, False)
        goes_left[code] = side == LEFT
