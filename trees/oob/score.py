"""Out-of-bag predictions of the training rows, and their score after each tree.

A row's out-of-bag prediction is the mean over the trees that did not draw it (Breiman, "Random Forests",
2001). Each new tree updates running sums for its own out-of-bag rows only, so the whole curve of scores
costs little more than its last point.
"""

import contextlib
from typing import NamedTuple

import numpy as np

from fastneighbors.core.arrays import Array
from fastneighbors.core.jit.decorators import implements, kernel
from fastneighbors.core.parallel.pool import Job
from fastneighbors.core.scoring import compute_default_score, compute_r2_from_sums
from fastneighbors.core.user_warnings import warn_user
from trees.model.ensemble import Ensemble
from trees.model.leaves import ClassLeaves, Leaves, ValueLeaves, accumulate_leaf, prefetch_leaf
from trees.oob.named_scorer import NamedScorer

# Sums over the rows that have a prediction. A target's offset is (target - origin) / scale, so that its
# square neither overflows nor loses digits to a large common term.
_RUNNING_SUMS_DTYPE = np.dtype(
    [
        ("n_rows", np.float64),
        ("offset_sum", np.float64),
        ("squared_offset_sum", np.float64),
        ("loss", np.float64),  # The number of misclassified rows, or the sum of (error / scale) ** 2.
        ("origin", np.float64),
        ("scale", np.float64),
    ]
)


class OobPredictions(NamedTuple):
    """The result of all the trees on their out-of-bag rows."""

    outputs: list[Array]  # For each output, each row's predicted value or class index.
    is_scored: Array  # bool[n_rows]: whether the row is out of bag in some tree.
    curve: Array  # float64[n_trees]: the score after each tree.
    probabilities: Array | None = None  # `oob_decision_function_`, for a classifier with few classes.
    leaf_indices: Array | None = None  # [tree, row], which replaces `probabilities` for many classes.
    scorer_name: str | None = None  # The scorer of `curve`; None for accuracy or R².


class _OutputState(NamedTuple):
    """The accumulated out-of-bag results of one output."""

    y_true: Array  # [n_rows]: float64 values or uint32 class indices.
    accumulated: Array  # float64[n_rows, n_classes or 1]: the sum of the votes, or the running mean.
    tree_counts: Array  # uint32[n_rows]: the number of trees in which the row is out of bag.
    is_misclassified: Array  # uint8[n_rows]; unused in regression.
    running_sums: Array  # _RUNNING_SUMS_DTYPE[1]


class OobAccumulator:
    """Accumulates out-of-bag predictions. Trees must be added in order, so that rounding is reproducible."""

    def __init__(self, targets: Array, n_classes: list[int], scorer: NamedScorer | None = None) -> None:
        """`targets` is [output, row]. `n_classes` has an entry for each output, which is 0 in regression."""
        self._is_classification = bool(n_classes[0])
        self._states = [
            _allocate_output_state(y_true, class_count)
            for y_true, class_count in zip(targets, n_classes, strict=True)
        ]
        self._scorer = scorer
        self._curve: dict[int, float] = {}  # The score by tree count.
        self._tree_count = 0

    def add_tree(self, leaves: list[Leaves], rows: Array, leaf_indices: Array) -> None:
        """Add the next tree, given its out-of-bag `rows` and the leaves that they reach."""
        for output_leaves, state in zip(leaves, self._states, strict=True):
            _accumulate_tree(output_leaves, rows, leaf_indices, state)
        self._tree_count += 1
        if self._scorer is None:
            score = self._compute_accuracy() if self._is_classification else self._compute_r2()
            self._curve[self._tree_count] = score
        elif self._scorer.is_checkpoint(self._tree_count):
            self._curve[self._tree_count] = np.nan
            with contextlib.suppress(ValueError):  # The rows that are scored so far may lack a class.
                self._curve[self._tree_count] = self._apply_scorer(self._scorer, leaves)

    def build_predictions(self, ensemble: Ensemble, job: Job) -> OobPredictions:
        """Average the votes. A row that every tree has drawn gets NaN."""
        if self._scorer:
            try:
                self._curve[self._tree_count] = self._apply_scorer(self._scorer, ensemble.leaves)
            except ValueError as error:  # Raising would discard the fitted trees.
                warn_user(
                    f"oob_score_ is NaN, because {self._scorer.name!r} rejects the predictions: {error}"
                )
                self._curve[self._tree_count] = np.nan
        means = []
        for leaves, state in zip(ensemble.leaves, self._states, strict=True):
            state.accumulated[state.tree_counts == 0] = np.nan
            means.append(leaves.finalize_mean(state.accumulated, state.tree_counts[:, None]))
        if self._is_classification:
            outputs = [probabilities.argmax(axis=1) for probabilities in means]
        else:
            outputs = [values[:, 0] for values in means]
        is_scored = self._states[0].tree_counts > 0
        curve = np.interp(np.arange(self._tree_count) + 1, list(self._curve), list(self._curve.values()))
        if is_scored.any() and not self._scorer:
            # The last point is `oob_score_`, so recompute it without the rounding error of the running sums.
            y_true = [state.y_true[is_scored] for state in self._states]
            y_pred = [output[is_scored] for output in outputs]
            curve[-1] = compute_default_score(y_true, y_pred, self._is_classification)
        return OobPredictions(
            outputs=outputs,
            is_scored=is_scored,
            curve=curve,
            probabilities=stack_probabilities(means) if self._is_classification else None,
            scorer_name=self._scorer.name if self._scorer else None,
        )

    def _apply_scorer(self, scorer: NamedScorer, leaves: list[Leaves]) -> float:
        """Return the score of the trees so far, on the rows that have a prediction."""
        rows = np.flatnonzero(self._states[0].tree_counts)
        means = [
            output_leaves.finalize_mean(state.accumulated[rows], state.tree_counts[rows, None])
            for output_leaves, state in zip(leaves, self._states, strict=True)
        ]
        return scorer.compute_score(means, rows) if len(rows) else np.nan

    def _compute_accuracy(self) -> float:
        """Return the fraction of the scored rows for which all outputs are correct."""
        sums = self._states[0].running_sums[0]
        n_rows = float(sums["n_rows"])
        if not n_rows:
            return np.nan
        n_errors = sums["loss"]
        if len(self._states) > 1:
            n_errors = np.any([state.is_misclassified for state in self._states], axis=0).sum()
        return float((n_rows - n_errors) / n_rows)

    def _compute_r2(self) -> float:
        """Return the mean R² of the outputs, on the scored rows."""
        scores = []
        for state in self._states:
            sums = state.running_sums[0]
            n_rows = int(sums["n_rows"])
            total_sum = float(sums["squared_offset_sum"]) - float(sums["offset_sum"]) ** 2 / max(n_rows, 1)
            scores.append(compute_r2_from_sums(float(sums["loss"]), total_sum, n_rows))
        return sum(scores) / len(scores)


def stack_probabilities(outputs: list[Array]) -> Array:
    """Return the only output, or (n_rows, n_classes, n_outputs), padded with zeros along the class axis."""
    if len(outputs) == 1:
        return outputs[0]
    stacked = np.zeros((len(outputs[0]), max(output.shape[1] for output in outputs), len(outputs)))
    for index, probabilities in enumerate(outputs):
        stacked[:, : probabilities.shape[1], index] = probabilities
    return stacked


def _allocate_output_state(y_true: Array, n_classes: int) -> _OutputState:
    running_sums = np.zeros(1, _RUNNING_SUMS_DTYPE)
    running_sums["origin"] = y_true[0]
    running_sums["scale"] = np.ptp(y_true) or 1
    return _OutputState(
        y_true=y_true,
        accumulated=np.zeros((len(y_true), n_classes or 1)),
        tree_counts=np.zeros(len(y_true), np.uint32),
        is_misclassified=np.zeros(len(y_true), np.uint8),
        running_sums=running_sums,
    )


def _update_prediction(leaves: Leaves, leaf: int, state: _OutputState, row: int) -> float:
    """Add `leaf` to the prediction of `row`, and return the change in that row's loss."""
    raise NotImplementedError


@implements(_update_prediction, ClassLeaves)
def _update_class_prediction(leaves: Leaves, leaf: int, state: _OutputState, row: int) -> float:
    accumulate_leaf(leaves, leaf, state.accumulated, row, state.tree_counts[row])
    votes = state.accumulated[row]
    true_label = state.y_true[row]
    is_misclassified = False
    for label in range(len(votes)):
        wins_tie = (votes[label] == votes[true_label]) & (label < true_label)
        is_misclassified |= (votes[label] > votes[true_label]) | wins_tie
    was_misclassified = state.is_misclassified[row]
    state.is_misclassified[row] = is_misclassified
    return 1.0 * is_misclassified - was_misclassified


@implements(_update_prediction, ValueLeaves)
def _update_value_prediction(leaves: Leaves, leaf: int, state: _OutputState, row: int) -> float:
    scale = state.running_sums[0].scale
    old_error = (state.accumulated[row, 0] - state.y_true[row]) * (state.tree_counts[row] > 0) / scale
    accumulate_leaf(leaves, leaf, state.accumulated, row, state.tree_counts[row])
    new_error = (state.accumulated[row, 0] - state.y_true[row]) / scale
    return new_error**2 - old_error**2


@kernel
def _accumulate_tree(leaves: Leaves, rows: Array, leaf_indices: Array, state: _OutputState) -> None:
    """Add one tree to `state`. `rows` and `leaf_indices` are uint32[n_oob_rows]."""
    sums = state.running_sums[0]
    n_new_rows = offset_sum = squared_offset_sum = loss_change = 0.0
    for index in range(len(rows)):
        row = rows[index]
        prefetch_leaf(leaves, leaf_indices, index)
        is_new = 1.0 * (state.tree_counts[row] == 0)
        offset = is_new * (state.y_true[row] - sums.origin) / sums.scale
        n_new_rows += is_new
        offset_sum += offset
        squared_offset_sum += offset * offset
        loss_change += _update_prediction(leaves, leaf_indices[index], state, row)
        state.tree_counts[row] += 1
    sums.n_rows += n_new_rows
    sums.offset_sum += offset_sum
    sums.squared_offset_sum += squared_offset_sum
    sums.loss += loss_change
