"""Out-of-bag results for a classifier with many classes, in memory proportional to rows times trees."""

import numpy as np

from fastneighbors.core.arrays import Array, downcast_integers, make_chunks
from fastneighbors.core.jit.decorators import kernel
from fastneighbors.core.memory import check_memory_request
from fastneighbors.core.parallel.pool import Job
from trees.model.bootstrap import IN_BAG
from trees.model.ensemble import Ensemble
from trees.model.leaves import ClassLeaves, Leaves, accumulate_leaf, accumulate_trees
from trees.oob.score import OobPredictions, stack_probabilities

_MAX_BLOCK_OPERATIONS = 1 << 26  # The worst case of one kernel call: rows times trees times classes.
_MAX_BLOCK_VOTES = 1 << 18  # In rows times trees.


class OobLeafRecorder:
    """The counterpart of `OobAccumulator` that records leaf indices, not a probability for each class."""

    def __init__(self, targets: Array, tree_count: int) -> None:
        self._targets = targets
        self._leaf_indices = np.full((tree_count, targets.shape[1]), IN_BAG, np.int32)
        self._tree_index = 0

    def add_tree(self, leaves: list[Leaves], rows: Array, leaf_indices: Array) -> None:
        """Record the next tree's out-of-bag `rows` and the leaves that they reach."""
        self._leaf_indices[self._tree_index, rows] = leaf_indices
        self._tree_index += 1

    def build_predictions(self, ensemble: Ensemble, job: Job) -> OobPredictions:
        """Compute the predictions and the curve from the recorded leaves, one block of rows at a time."""
        tree_count, row_count = self._leaf_indices.shape
        predictions = np.empty(self._targets.shape, np.intp)
        block_counts = []

        def predict_block(rows: slice) -> None:
            leaf_indices = self._leaf_indices[:, rows].T.copy()
            running_predictions = np.empty_like(leaf_indices)
            is_correct = np.ones(leaf_indices.shape, bool)
            for output, leaves in enumerate(ensemble.leaves):
                assert isinstance(leaves, ClassLeaves)
                votes = np.zeros((1, leaves.width))
                _predict_after_each_tree(leaves, ensemble.starts, leaf_indices, votes, running_predictions)
                is_correct &= running_predictions == self._targets[output, rows, None]
                predictions[output, rows] = running_predictions[:, -1]
            block_counts.append([is_correct.sum(axis=0), (running_predictions != IN_BAG).sum(axis=0)])

        class_count = sum(leaves.width for leaves in ensemble.leaves)
        block_size = min(_MAX_BLOCK_VOTES, _MAX_BLOCK_OPERATIONS // class_count) // tree_count
        job.run(predict_block, make_chunks(row_count, block_size))
        correct_counts, scored_counts = np.sum(block_counts, axis=0)
        curve = np.divide(correct_counts, scored_counts, np.full(tree_count, np.nan), where=scored_counts > 0)
        return OobPredictions(
            outputs=list(predictions),
            is_scored=predictions[0] != IN_BAG,
            curve=curve,
            leaf_indices=downcast_integers(self._leaf_indices),
        )


def compute_oob_probabilities(ensemble: Ensemble, leaf_indices: Array) -> Array:
    """Return `oob_decision_function_` from `leaf_indices[tree, row]`, which is `IN_BAG` for a drawn row."""
    row_count = leaf_indices.shape[1]
    class_count = max(leaves.width for leaves in ensemble.leaves)
    check_memory_request(
        8 * row_count * class_count * len(ensemble.leaves),
        f"oob_decision_function_ for {row_count:,} rows and {class_count:,} classes",
        "the number of classes in y, or use oob_score_",
    )
    outputs = [np.zeros((row_count, leaves.width)) for leaves in ensemble.leaves]
    for tree_index, tree_leaf_indices in enumerate(leaf_indices):
        rows = np.flatnonzero(tree_leaf_indices != IN_BAG).astype(np.uint32)
        if len(rows):
            ensemble_leaves = (ensemble.starts[tree_index] + tree_leaf_indices[rows]).astype(np.uint32)
            for leaves, probabilities in zip(ensemble.leaves, outputs, strict=True):
                accumulate_trees(leaves, rows, ensemble_leaves, tree_index, probabilities)
    tree_counts = np.count_nonzero(leaf_indices != IN_BAG, axis=0)
    for probabilities in outputs:
        probabilities /= np.where(tree_counts > 0, tree_counts, np.nan)[:, None]
    return stack_probabilities(outputs)


@kernel
def _predict_after_each_tree(
    leaves: ClassLeaves, tree_starts: Array, leaf_indices: Array, votes: Array, predictions: Array
) -> None:
    """Write the leading class of each row after each tree, or `IN_BAG` before the row's first vote.

    `tree_starts` is int64[n_trees + 1]. `leaf_indices` and `predictions` are int32[n_rows, n_trees].
    `votes` is float64[1, n_classes] of scratch, which must be zero and is left zero.
    A pure leaf takes constant time, whatever the number of classes. A tie goes to the lower class index.
    """
    for row in range(len(leaf_indices)):
        leading_class = IN_BAG
        has_mixed_leaf = False
        for tree in range(leaf_indices.shape[1]):
            if leaf_indices[row, tree] != IN_BAG:
                leaf = tree_starts[tree] + leaf_indices[row, tree]
                accumulate_leaf(leaves, leaf, votes, 0, 0)
                label = leaves.labels[leaf]
                if label < 0:
                    has_mixed_leaf = True
                    leading_class = votes[0].argmax()
                elif leading_class == IN_BAG or votes[0, label] > votes[0, leading_class]:
                    leading_class = label
                elif votes[0, label] == votes[0, leading_class]:
                    leading_class = min(label, leading_class)
            predictions[row, tree] = leading_class
        if has_mixed_leaf:
            votes[:] = 0.0
        else:
            for tree in range(leaf_indices.shape[1]):
                if leaf_indices[row, tree] != IN_BAG:
                    votes[0, leaves.labels[tree_starts[tree] + leaf_indices[row, tree]]] = 0.0
