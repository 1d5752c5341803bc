"""The leaf values of one output, and the kernels that average them over trees.

`ClassLeaves` and `ValueLeaves` have the same methods. Kernels select between them at compile time.
"""

from typing import NamedTuple

import numpy as np

from fastneighbors.core import simd
from fastneighbors.core.arrays import Array
from fastneighbors.core.jit.decorators import implements, inline, kernel

_PREFETCH_DISTANCE = 64  # In leaves.
_VOTE_TOLERANCE = 0.01  # In votes. It is far larger than the rounding error of their sum.

type _Index = int | np.uint64


class ClassLeaves(NamedTuple):
    """Class probabilities. Most leaves are pure, so only the mixed leaves store one for every class.

    In the later stages of a tuned forest, the values are corrections of any sign that sum to 0.
    """

    labels: Array  # int32[n_leaves]: a pure leaf's class index, or -1 - i for row i of `mixed_probabilities`.
    mixed_probabilities: Array  # float64[n_mixed_leaves, n_classes], in the order of the leaves.

    @classmethod
    def from_values(cls, values: Array) -> ClassLeaves:
        """Return leaves that all store their row of `values`, which is float64[n_leaves, n_classes]."""
        labels = -1 - np.arange(len(values), dtype=np.int32)
        return cls(labels=labels, mixed_probabilities=np.ascontiguousarray(values))

    @property
    def width(self) -> int:
        """The number of values that a leaf predicts: one for each class."""
        return int(self.mixed_probabilities.shape[1])

    def get_values(self) -> Array:
        """Return the probabilities as float64[n_leaves, n_classes]."""
        probabilities = np.zeros((len(self.labels), self.width))
        is_pure = self.labels >= 0
        probabilities[is_pure, self.labels[is_pure]] = 1.0
        probabilities[~is_pure] = self.mixed_probabilities[-1 - self.labels[~is_pure]]
        return probabilities

    def get_column_values(self, column: int) -> Array:
        """Return `get_values()[:, column]`, without computing the other columns."""
        probabilities = (self.labels == column).astype(np.float64)
        is_mixed = self.labels < 0
        probabilities[is_mixed] = self.mixed_probabilities[-1 - self.labels[is_mixed], column]
        return probabilities

    def compute_mean(self, weights: Array) -> Array:
        """Return the mean of `get_values()` over the leaves, with a weight for each leaf."""
        fractions = weights / weights.sum(dtype=np.float64)
        is_pure = self.labels >= 0
        pure_sums = np.bincount(self.labels[is_pure], fractions[is_pure], self.width)
        return pure_sums + fractions[~is_pure] @ self.mixed_probabilities

    def with_bounds(self, low: Array, high: Array) -> ClassLeaves:
        """Return a copy with each leaf's probability of the second of two classes clipped to its bounds."""
        positive = np.clip(self.get_values()[:, -1], low, high)
        return ClassLeaves.from_values(np.column_stack([1 - positive, positive][-self.width :]))

    def select_range(self, leaf_range: slice) -> ClassLeaves:
        """Return the consecutive leaves in `leaf_range`."""
        labels = self.labels[leaf_range]
        mixed_rows = -1 - labels[labels < 0]
        start, stop = (int(mixed_rows[0]), int(mixed_rows[-1]) + 1) if len(mixed_rows) else (0, 0)
        selected = ClassLeaves(labels=labels, mixed_probabilities=self.mixed_probabilities[start:stop])
        return selected.shift_indices([0, -start])

    def shift_indices(self, field_offsets: list[int]) -> ClassLeaves:
        """Return these leaves for concatenation after others, whose fields have lengths `field_offsets`."""
        if not len(self.mixed_probabilities):
            return self
        _, mixed_offset = field_offsets
        return self._replace(labels=np.where(self.labels < 0, self.labels - mixed_offset, self.labels))

    def finalize_mean(self, accumulated: Array, n_trees: Array | int) -> Array:
        """Convert the result of accumulating `n_trees` leaves to their mean, in place."""
        accumulated /= n_trees
        return accumulated


class ValueLeaves(NamedTuple):
    """Regression values. See `ClassLeaves` for the contracts of the methods."""

    predictions: Array  # float64[n_leaves]

    @property
    def width(self) -> int:
        return 1

    def get_values(self) -> Array:
        return self.predictions[:, None]

    def get_column_values(self, column: int) -> Array:
        return self.predictions

    def compute_mean(self, weights: Array) -> Array:
        # Averaging the offsets from the first value is exact if all the values are equal.
        return self.predictions[:1] + np.average(self.predictions - self.predictions[0], weights=weights)

    def with_bounds(self, low: Array, high: Array) -> ValueLeaves:
        return ValueLeaves(np.clip(self.predictions, low, high))

    def select_range(self, leaf_range: slice) -> ValueLeaves:
        return ValueLeaves(self.predictions[leaf_range])

    def shift_indices(self, field_offsets: list[int]) -> ValueLeaves:
        return self

    def finalize_mean(self, accumulated: Array, n_trees: Array | int) -> Array:
        return accumulated  # It is a running mean already.


type Leaves = ClassLeaves | ValueLeaves


def accumulate_leaf(leaves: Leaves, leaf: int, accumulated: Array, row: int, n_earlier_trees: int) -> None:
    """Add the prediction of `leaf` to `accumulated[row]`, which contains those of `n_earlier_trees` trees.

    `accumulated` is float64[n_rows, width] and starts at zero. It holds a sum of class probabilities, or a
    running mean of regression values.
    """
    raise NotImplementedError


@implements(accumulate_leaf, ClassLeaves)
def _accumulate_class_leaf(
    leaves: ClassLeaves, leaf: int, accumulated: Array, row: int, n_earlier_trees: int
) -> None:
    _add_probabilities(leaves, leaf, accumulated, row, 1.0)


@implements(accumulate_leaf, ValueLeaves)
def _accumulate_value_leaf(
    leaves: ValueLeaves, leaf: int, accumulated: Array, row: int, n_earlier_trees: int
) -> None:
    # Unlike a sum that is divided at the end, a running mean is exact if the trees agree.
    accumulated[row, 0] += (leaves.predictions[leaf] - accumulated[row, 0]) / (n_earlier_trees + 1)


def replace_leaf(
    leaves: Leaves, old_leaf: np.uint64, new_leaf: np.uint64, sums: Array, row: np.uint64
) -> None:
    """Add the prediction of `new_leaf` minus that of `old_leaf` to a row of `sums`, float64[:, width]."""
    raise NotImplementedError


@implements(replace_leaf, ClassLeaves)
def _replace_class_leaf(
    leaves: ClassLeaves, old_leaf: np.uint64, new_leaf: np.uint64, sums: Array, row: np.uint64
) -> None:
    _add_probabilities(leaves, old_leaf, sums, row, -1.0)
    _add_probabilities(leaves, new_leaf, sums, row, 1.0)


@implements(replace_leaf, ValueLeaves)
def _replace_value_leaf(
    leaves: ValueLeaves, old_leaf: np.uint64, new_leaf: np.uint64, sums: Array, row: np.uint64
) -> None:
    sums[row, 0] += leaves.predictions[new_leaf] - leaves.predictions[old_leaf]


@inline
def _add_probabilities(leaves: ClassLeaves, leaf: _Index, sums: Array, row: _Index, factor: float) -> None:
    label = leaves.labels[leaf]
    if label >= 0:
        sums[row, label] += factor
    else:
        for class_index in range(sums.shape[1]):
            sums[row, class_index] += factor * leaves.mixed_probabilities[-1 - label, class_index]


@inline
def prefetch_leaf(leaves: Leaves, leaf_indices: Array, index: int) -> None:
    """Prefetch the leaf that a loop over `leaf_indices` reads _PREFETCH_DISTANCE entries after `index`."""
    leaf = leaf_indices[np.uint64(min(index + _PREFETCH_DISTANCE, len(leaf_indices) - 1))]
    simd.prefetch(leaves[0], leaf)  # In both types of `Leaves`, field 0 has an entry for each leaf.


@kernel
def accumulate_trees(
    leaves: Leaves, rows: Array, leaf_indices: Array, first_tree: int, accumulated: Array
) -> None:
    """Add the predictions of consecutive trees, from `first_tree` on, to some rows of `accumulated`.

    `rows` is uint32 and not empty. `leaf_indices` is unsigned[n_trees * len(rows)], in tree-major order.
    `accumulated` is float64[n_rows, width].
    """
    for tree in range(len(leaf_indices) // len(rows)):
        tree_leaf_indices = leaf_indices[tree * len(rows) :]
        for index in range(len(rows)):
            prefetch_leaf(leaves, tree_leaf_indices, index)
            accumulate_leaf(leaves, tree_leaf_indices[index], accumulated, rows[index], first_tree + tree)


@kernel
def filter_undecided_rows(votes: Array, rows: Array, n_remaining_trees: int) -> int:
    """Move the rows whose leading class can still change to the front of `rows`, and return their number.

    `votes` is float64[n_rows, n_classes], and `rows` contains uint32 indices into it.
    """
    n_undecided = 0
    for row in rows:
        largest = second_largest = 0.0
        for label in range(votes.shape[1]):
            second_largest = max(second_largest, min(largest, votes[row, label]))
            largest = max(largest, votes[row, label])
        rows[np.uint64(n_undecided)] = row
        n_undecided += largest - second_largest < n_remaining_trees + _VOTE_TOLERANCE
    return n_undecided
