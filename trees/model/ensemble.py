"""Trees concatenated in shared arrays. A single decision tree is an ensemble with one tree."""

import itertools
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fastneighbors.core.arrays import Array
from trees.model.fitted_tree import FittedTree, FlatTrees, TreeStats
from trees.model.leaves import Leaves
from trees.model.topology import LEAF, Topology, build_topology

_CAPACITY_FACTOR = 1.05  # A growable array allocates this multiple of its estimated final length,
_EXTRA_CAPACITY = 16  # and this many more entries.


class ParentIndex(NamedTuple):
    """The parents and depths of the nodes of all trees, each tree in the preorder of its `Topology`."""

    starts: Array  # int64[n_trees + 1]: the index of each tree's root, and then the total number of nodes.
    parents: Array  # int32[n_nodes], relative to the root of the node's tree.
    depths: Array  # int32[n_nodes]


@dataclass(eq=False)
class Ensemble:
    """The fitted trees of one model. A leaf index counts the leaves of all the earlier trees too."""

    nodes: Array  # int64[n_leaves, 2], in the format of `trees.model.nodes`.
    category_encodings: Array | None  # int32[n_trees, table_size]; None without categorical columns.
    leaves: list[Leaves]  # One entry for each output.
    roots: Array  # int64[n_trees]: indices into `nodes`.
    starts: Array  # int64[n_trees + 1]: each tree's first node and leaf, and then their total number.
    tree_stats: list[TreeStats]  # One entry for each tree.
    child_offset_bits: int  # The width of a child offset in a node header.
    has_missing: Array  # bool[n_columns]: whether the column had missing values in training.

    def __len__(self) -> int:
        return len(self.roots)

    def __getstate__(self) -> dict[str, Any]:
        """Omit the cached properties from a pickle."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def get_tree(self, tree_index: int) -> FittedTree:
        """Return one tree. Its nodes are a view of the ensemble's."""
        leaf_range = self._get_leaf_range(tree_index)
        encodings = self.category_encodings
        return FittedTree(
            nodes=self.nodes[leaf_range],
            root=int(self.roots[tree_index] - leaf_range.start),
            category_encodings=None if encodings is None else encodings[tree_index],
            leaves=[leaves.select_range(leaf_range) for leaves in self.leaves],
            stats=self.tree_stats[tree_index],
        )

    def select_tree(self, tree_index: int) -> Ensemble:
        """Return an ensemble that contains only one of the trees."""
        return self.select_trees(tree_index, tree_index + 1)

    def select_trees(self, start: int, stop: int) -> Ensemble:
        """Return the trees from index `start` up to `stop`. Their nodes are a view of the ensemble's."""
        leaf_range = slice(self.starts[start], self.starts[stop])
        encodings = self.category_encodings
        return Ensemble(
            nodes=self.nodes[leaf_range],
            category_encodings=None if encodings is None else encodings[start:stop],
            leaves=[leaves.select_range(leaf_range) for leaves in self.leaves],
            roots=self.roots[start:stop] - leaf_range.start,
            starts=self.starts[start : stop + 1] - leaf_range.start,
            tree_stats=self.tree_stats[start:stop],
            child_offset_bits=self.child_offset_bits,
            has_missing=self.has_missing,
        )

    def get_flat_trees(self, tree_range: slice) -> FlatTrees:
        """Return the trees in `tree_range`, in the form that traversal reads."""
        encodings = self.category_encodings
        return FlatTrees(
            nodes=self.nodes,
            child_offset_bits=self.child_offset_bits,
            roots=self.roots[tree_range],
            category_encodings=None if encodings is None else encodings[tree_range],
            max_depth=self.max_depth,
        )

    def build_topology(self, tree_index: int) -> Topology:
        """Return the preorder arrays of one tree."""
        leaf_range = self._get_leaf_range(tree_index)
        root = int(self.roots[tree_index] - leaf_range.start)
        return build_topology(self.nodes[leaf_range], root, self.child_offset_bits)

    def get_leaf_samples(self, tree_index: int, output: int) -> Array:
        """Return the target of one random training row in each leaf of a regression tree."""
        samples = self.tree_stats[tree_index].leaf_samples
        if samples is None:  # The leaves are pure, so any row's target is the prediction.
            return self.leaves[output].get_column_values(0)[self._get_leaf_range(tree_index)]
        return samples[output]

    def compute_mdi_importances(self) -> Array:
        """Return each column's fraction of a tree's gain, averaged over the trees with a positive gain."""
        importances = np.zeros(len(self.has_missing))
        for stats in self.tree_stats:
            importances[stats.used_columns] += stats.column_gains / (stats.column_gains.sum() or 1.0)
        return importances / (importances.sum() or 1.0)

    def compute_oob_importances(self) -> Array:
        """Return each column's fraction of the out-of-bag gain, or the MDI importances if there is none."""
        oob_gains = np.zeros(len(self.has_missing))
        for stats in self.tree_stats:
            if stats.column_oob_gains is not None:
                oob_gains[stats.used_columns] += stats.column_oob_gains
        if not oob_gains.any():
            return self.compute_mdi_importances()
        oob_gains = np.maximum(oob_gains, 0)
        return oob_gains / (oob_gains.sum() or 1.0)

    @cached_property
    def flat_trees(self) -> FlatTrees:
        """All the trees, in the form that traversal reads."""
        return self.get_flat_trees(slice(None))

    @cached_property
    def used_columns(self) -> Array:
        """bool[n_columns], true for each column that some split reads."""
        is_used = np.zeros(len(self.has_missing), bool)
        for stats in self.tree_stats:
            is_used[stats.used_columns] = True
        return is_used

    @cached_property
    def max_depth(self) -> int:
        """The depth of the deepest tree."""
        return max(stats.depth for stats in self.tree_stats)

    @cached_property
    def leaf_node_indices(self) -> Array:
        """int32[n_leaves]: the preorder index of each leaf within its tree."""
        topologies = map(self.build_topology, range(len(self)))
        return np.concatenate(
            [np.flatnonzero(topology.children_left == LEAF).astype(np.int32) for topology in topologies]
        )

    @cached_property
    def parent_index(self) -> ParentIndex:
        """The parent and the depth of every node."""
        starts = 2 * self.starts - np.arange(len(self.starts))  # A tree with m leaves has 2m - 1 nodes.
        parents, depths = np.empty((2, starts[-1]), np.int32)
        for tree_index, (start, stop) in enumerate(itertools.pairwise(starts)):
            topology = self.build_topology(tree_index)
            parents[start:stop] = topology.parents
            depths[start:stop] = topology.depths
        return ParentIndex(starts=starts, parents=parents, depths=depths)

    @cached_property
    def leaf_samples(self) -> list[Array]:
        """For each output, float64[n_leaves]: the result of `get_leaf_samples` for all the trees."""
        if all(stats.leaf_samples is None for stats in self.tree_stats):
            return [leaves.get_column_values(0) for leaves in self.leaves]
        return [
            np.concatenate([self.get_leaf_samples(tree_index, output) for tree_index in range(len(self))])
            for output in range(len(self.leaves))
        ]

    def _get_leaf_range(self, tree_index: int) -> slice:
        return slice(self.starts[tree_index], self.starts[tree_index + 1])


class EnsembleBuilder:
    """Concatenates trees as they arrive, so that two copies of the whole ensemble never exist."""

    def __init__(self, n_trees: int, child_offset_bits: int, n_leaves: int = 0) -> None:
        """`n_leaves` is the total over all the trees, or 0 if it is not known."""
        self._n_trees = n_trees
        self._child_offset_bits = child_offset_bits
        self._n_leaves = n_leaves
        self._roots: list[int] = []
        self._starts = [0]
        self._tree_stats: list[TreeStats] = []
        self._category_encodings: Array | None = None

    def append_tree(self, tree: FittedTree) -> None:
        """Copy `tree` to the end of the ensemble."""
        if not self._roots:
            self._allocate_arrays(tree)
        if tree.category_encodings is not None:
            self._store_encodings(len(self._roots), tree.category_encodings)
        self._roots.append(self._nodes.length + tree.root)
        self._nodes.append_part(tree.nodes)
        self._starts.append(self._nodes.length)
        self._tree_stats.append(tree.stats)
        for arrays, leaves in zip(self._leaf_arrays, tree.leaves, strict=True):
            shifted_leaves = leaves.shift_indices([array.length for array in arrays])
            for array, part in zip(arrays, shifted_leaves, strict=True):
                array.append_part(part)

    def build_ensemble(self, has_missing: Array) -> Ensemble:
        """Return the ensemble. The builder must not be used afterward."""
        return Ensemble(
            nodes=self._nodes.trim_to_length(),
            category_encodings=self._category_encodings,
            leaves=[
                self._leaves_class(*(array.trim_to_length() for array in arrays))
                for arrays in self._leaf_arrays
            ],
            roots=np.array(self._roots),
            starts=np.array(self._starts),
            tree_stats=self._tree_stats,
            child_offset_bits=self._child_offset_bits,
            has_missing=has_missing,
        )

    def _allocate_arrays(self, first_tree: FittedTree) -> None:
        n_parts = self._n_leaves / len(first_tree.nodes) or self._n_trees
        self._leaves_class = type(first_tree.leaves[0])
        self._nodes = _GrowableArray(first_tree.nodes, n_parts)
        # For each output, one array for each field of its `Leaves`.
        self._leaf_arrays = [
            [_GrowableArray(field, n_parts) for field in leaves] for leaves in first_tree.leaves
        ]
        if first_tree.category_encodings is not None:
            table_size = len(first_tree.category_encodings)
            self._category_encodings = np.zeros((self._n_trees, table_size), np.int32)

    def _store_encodings(self, tree_index: int, table: Array) -> None:
        if self._category_encodings is None:
            return
        # After a warm start, the earlier and the new trees can have tables of different sizes.
        if (extra_size := len(table) - self._category_encodings.shape[1]) > 0:
            self._category_encodings = np.pad(self._category_encodings, ((0, 0), (0, extra_size)))
        self._category_encodings[tree_index, : len(table)] = table


class _GrowableArray:
    """An array that grows along axis 0. It is resized in place, and pages never written use no memory."""

    def __init__(self, first_part: Array, n_expected_parts: float) -> None:
        """Allocate for `n_expected_parts` parts like `first_part`, which is not appended yet."""
        self.length = 0
        self._n_parts = 0
        self._n_expected_parts = n_expected_parts
        capacity = self._estimate_capacity(len(first_part))
        self._array = np.empty((capacity, *first_part.shape[1:]), first_part.dtype)

    def append_part(self, part: Array) -> None:
        start = self.length
        self.length += len(part)
        if self.length > len(self._array):
            self._set_capacity(self._estimate_capacity(self.length))
        self._array[start : self.length] = part
        self._n_parts += 1

    def trim_to_length(self) -> Array:
        """Release the unused capacity, and return the array."""
        self._set_capacity(self.length)
        return self._array

    def _estimate_capacity(self, length: int) -> int:
        """Extrapolate to all the parts, given the total `length` up to and including the next one."""
        growth_factor = max(self._n_expected_parts / (self._n_parts + 1), 1)
        return int(_CAPACITY_FACTOR * length * growth_factor) + _EXTRA_CAPACITY

    def _set_capacity(self, capacity: int) -> None:
        self._array.resize((capacity, *self._array.shape[1:]), refcheck=False)
