"""The operators that compute the mean prediction of an ensemble.

A leaf of ONNX's `TreeEnsemble` adds one number to one target, so it cannot hold class probabilities or
several outputs. Here each tree has its own target, and a leaf's number is its index, with which its values
are then gathered. They are added in tree order, as in `predict_proba`, so classes that tie there tie here.
"""

from typing import NamedTuple

import numpy as np

from fastneighbors.core.arrays import Array, make_chunks
from trees.categories.recoding import find_encoding_offsets
from trees.data.categorical import MAX_LOW_CARDINALITY
from trees.export.graph import GraphBuilder, Tensor
from trees.export.inputs import FIRST_SET_MEMBER, Features
from trees.model.ensemble import Ensemble
from trees.model.leaves import ClassLeaves
from trees.model.nodes import (
    ENCODING_THRESHOLD_MASK,
    MISSING,
    MISSING_GOES_RIGHT,
    SPLIT_BY_CATEGORY_ENCODING,
    SPLIT_BY_CATEGORY_SET,
    get_split_column,
)
from trees.model.topology import LEAF

# Trees are evaluated in chunks, which bounds the size of each intermediate tensor for one row.
_MAX_CHUNK_TREES = 16
_MAX_CHUNK_VALUES = 256
MAX_DEPTH = 5000  # onnxruntime loads a tree recursively, and a much deeper one overflows its stack.
_MIN_BYTES_PER_LEAF = 31  # The size of a leaf and a split in the attributes of `TreeEnsemble`.

# The values of the attribute `nodes_modes`.
_BRANCH_LEQ = 0
_BRANCH_MEMBER = 6


class _LeafTable(NamedTuple):
    """The values of one or more outputs."""

    values: Tensor  # float64[n_entries, width]
    entries: Tensor | None  # int32[n_leaves]: each leaf's row in `values`. None means its own index.


class _TreeAttributes(NamedTuple):
    """One tree's part of the attributes of `TreeEnsemble`, with their names. The true branch is the left."""

    tree_roots: Array
    nodes_featureids: Array
    nodes_modes: Array
    nodes_splits: Array
    nodes_missing_value_tracks_true: Array
    nodes_trueleafs: Array
    nodes_truenodeids: Array
    nodes_falseleafs: Array
    nodes_falsenodeids: Array
    membership_values: Array
    leaf_targetids: Array
    leaf_weights: Array


def add_mean_prediction(graph: GraphBuilder, ensemble: Ensemble, features: Features) -> Tensor:
    """Return float64[rows, total width]: the results of `predict_means`, side by side."""
    if ensemble.max_depth > MAX_DEPTH:
        raise ValueError(
            f"The model cannot be exported: a tree has depth {ensemble.max_depth:,}, which may overflow the "
            f"stack of an ONNX runtime. Set max_depth to at most {MAX_DEPTH:,}, and fit again."
        )
    graph.check_size(_MIN_BYTES_PER_LEAF * len(ensemble.nodes))
    tables = _add_leaf_tables(graph, ensemble)
    width = sum(leaves.width for leaves in ensemble.leaves)
    partial_sums: list[Tensor] = []  # Empty, or the sum over the earlier chunks as float64[rows, 1, width].
    for chunk in make_chunks(len(ensemble), max(min(_MAX_CHUNK_TREES, _MAX_CHUNK_VALUES // width), 1)):
        converter = _TreeConverter(graph, ensemble, features)
        leaf_indices = converter.add_leaf_indices(range(chunk.start, chunk.stop))
        parts = [_add_leaf_values(graph, table, leaf_indices) for table in tables]
        values = parts[0] if len(parts) == 1 else graph.add_node("Concat", *parts, axis=2)
        # Unlike `ReduceSum`, `CumSum` adds in order.
        sums = graph.add_node("CumSum", graph.add_concatenation([*partial_sums, values]), 1)
        partial_sums = [graph.add_node("Gather", sums, np.array([-1]), axis=1)]
    total = graph.add_node("Squeeze", partial_sums[0], np.array([1]))
    return graph.add_node("Div", total, float(len(ensemble)))


def _add_leaf_tables(graph: GraphBuilder, ensemble: Ensemble) -> list[_LeafTable]:
    if not isinstance(ensemble.leaves[0], ClassLeaves):
        values = np.hstack([leaves.get_values() for leaves in ensemble.leaves])
        return [_LeafTable(values=graph.add_constant(values), entries=None)]
    tables = []
    for leaves in ensemble.leaves:
        assert isinstance(leaves, ClassLeaves)
        graph.check_size(8 * leaves.width**2 + leaves.mixed_probabilities.nbytes)
        # A label is a class index or, for a mixed leaf, a negative index, which counts from the end.
        values = np.vstack([np.eye(leaves.width), leaves.mixed_probabilities[::-1]])
        tables.append(
            _LeafTable(values=graph.add_constant(values), entries=graph.add_constant(leaves.labels))
        )
    return tables


def _add_leaf_values(graph: GraphBuilder, table: _LeafTable, leaf_indices: Tensor) -> Tensor:
    entries = graph.add_node("Gather", table.entries, leaf_indices) if table.entries else leaf_indices
    return graph.add_node("Gather", table.values, entries)


class _TreeConverter:
    """Converts one chunk of trees to a `TreeEnsemble` operator.

    A tree's target encodings of a column become an extra feature, since a set of categories for each split
    would make the model's size the product of their numbers.
    """

    def __init__(self, graph: GraphBuilder, ensemble: Ensemble, features: Features) -> None:
        self._graph = graph
        self._ensemble = ensemble
        self._features = features
        self._split_count = 0
        self._leaf_count = 0
        self._feature_count = features.feature_count
        # For each column, the index of each extra feature and its int32[n_categories + 1] encodings.
        self._encodings: dict[int, dict[int, Array]] = {}

    def add_leaf_indices(self, tree_indices: range) -> Tensor:
        """Return int32[rows, n_trees]: the leaf of each row in each tree. Call it only once."""
        trees = [self._convert_tree(tree_index, target) for target, tree_index in enumerate(tree_indices)]
        attributes = _TreeAttributes._make(map(np.concatenate, zip(*trees, strict=True)))
        # The extra features were numbered by tree, but the matrix holds them by column.
        order = [
            *range(self._features.feature_count),
            *(index for each in self._encodings.values() for index in each),
        ]
        attributes = attributes._replace(nodes_featureids=np.argsort(order)[attributes.nodes_featureids])
        parts = [self._features.matrix, *map(self._add_encodings, self._encodings)]
        leaf_indices = self._graph.add_node(
            "TreeEnsemble",
            self._graph.add_concatenation(parts),
            n_targets=len(trees),
            **{name: values for name, values in attributes._asdict().items() if len(values)},
        )
        return self._graph.add_cast(leaf_indices, np.int32)

    def _add_encodings(self, column: int) -> Tensor:
        graph = self._graph
        table = np.column_stack(list(self._encodings[column].values()))
        encodings = graph.add_node("Gather", table, self._features.category_numbers[column])
        encodings = graph.add_cast(encodings, np.float64)
        return graph.add_node("Where", graph.add_node("Equal", encodings, float(MISSING)), np.nan, encodings)

    def _convert_tree(self, tree_index: int, target: int) -> _TreeAttributes:
        """Return the splits in preorder, in which onnx's reference runtime reads their sets."""
        ensemble = self._ensemble
        first_leaf, stop_leaf = ensemble.starts[tree_index : tree_index + 2]
        topology = ensemble.build_topology(tree_index)
        is_leaf = topology.children_left == LEAF
        splits = np.flatnonzero(~is_leaf)
        if len(splits):
            payloads, headers = ensemble.nodes[first_leaf + topology.storage_indices[splits]].T
            children = np.array([topology.children_left[splits], topology.children_right[splits]])
            split_ids = self._split_count + np.cumsum(~is_leaf) - 1
            child_ids = np.where(is_leaf, self._leaf_count + topology.storage_indices, split_ids)[children]
            is_child_leaf = is_leaf[children].astype(np.int64)
        else:
            # onnxruntime reads the wrong leaf if both branches have the same one, so the leaf is repeated.
            payloads, headers = np.zeros((2, 1), np.int64)
            child_ids = self._leaf_count + np.array([[0], [1]])
            is_child_leaf = np.ones((2, 1), np.int64)
        columns = get_split_column(headers, ensemble.child_offset_bits)
        is_set = headers & SPLIT_BY_CATEGORY_SET > 0
        is_encoded = headers & SPLIT_BY_CATEGORY_ENCODING > 0
        thresholds = np.where(is_encoded, payloads & ENCODING_THRESHOLD_MASK, payloads.view(np.float64))
        feature_ids = self._features.indices[columns]
        for column, offset in find_encoding_offsets(payloads, headers, columns).items():
            feature_ids[is_encoded & (columns == column)] = self._append_feature(tree_index, column, offset)
        leaf_count = len(headers) + 1
        attributes = _TreeAttributes(
            tree_roots=np.array([self._split_count]),
            nodes_featureids=feature_ids,
            nodes_modes=np.where(is_set, _BRANCH_MEMBER, _BRANCH_LEQ).astype(np.uint8),
            nodes_splits=np.where(is_set, 0.0, thresholds),
            nodes_missing_value_tracks_true=(~is_set & (headers & MISSING_GOES_RIGHT == 0)).astype(np.int64),
            nodes_trueleafs=is_child_leaf[0],
            nodes_truenodeids=child_ids[0],
            nodes_falseleafs=is_child_leaf[1],
            nodes_falsenodeids=child_ids[1],
            membership_values=_list_members(
                payloads[is_set], self._features.category_counts[columns[is_set]]
            ),
            leaf_targetids=np.full(leaf_count, target),
            leaf_weights=np.minimum(first_leaf + np.arange(leaf_count), stop_leaf - 1).astype(np.float64),
        )
        self._split_count += len(headers)
        self._leaf_count += leaf_count
        return attributes

    def _append_feature(self, tree_index: int, column: int, offset: int) -> int:
        """Add the target encodings at `offset` in a tree's table as a feature, and return its index."""
        assert self._ensemble.category_encodings is not None
        stop = offset + self._features.category_counts[column] + 1
        encodings = self._ensemble.category_encodings[tree_index, offset:stop]
        self._encodings.setdefault(column, {})[self._feature_count] = encodings
        self._feature_count += 1
        return self._feature_count - 1


def _list_members(bitsets: Array, category_counts: Array) -> Array:
    """Return, as float64, the members that each bit set sends left. A NaN ends each set."""
    bit_count = MAX_LOW_CARDINALITY + 1
    goes_right = np.unpackbits(bitsets.astype("<i8").view(np.uint8), bitorder="little").reshape(-1, bit_count)
    goes_left = (goes_right == 0) & (np.arange(bit_count) <= category_counts[:, None])
    # onnxruntime cannot load an empty set, which therefore gets a member that no row has.
    is_listed = np.column_stack([goes_left, ~goes_left.any(axis=1), np.ones(len(bitsets), bool)])
    members = np.r_[FIRST_SET_MEMBER + np.arange(bit_count + 1), np.nan]
    return np.broadcast_to(members, is_listed.shape)[is_listed]
