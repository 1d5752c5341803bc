"""Store the targets of the training rows, and predict from the targets of a query's neighbors.

Targets are stored encoded, as [n_outputs, n_rows]: float64 values for regression, and uint32 indices into
each output's sorted classes (class codes) for classification.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fastneighbors.backends.base import Neighbors
from fastneighbors.core.arrays import Array, as_read_only
from fastneighbors.core.data.conversion import as_array
from fastneighbors.core.data.targets import (
    read_label_outputs,
    read_regression_outputs,
    split_outputs,
    stack_outputs,
)
from fastneighbors.core.parameters import raise_invalid_parameter
from fastneighbors.core.scoring import compute_default_score
from fastneighbors.estimators.smoothing import Smoothing, make_smoothing, smooth_probabilities
from fastneighbors.estimators.voting import (
    VoteInputs,
    fill_class_probabilities,
    fill_vote_fractions,
    predict_classes,
    predict_values,
)

WEIGHT_NAMES = ("uniform", "distance")

type Weights = str | Callable[[Array], Array]

_NO_WEIGHTS = np.empty((0, 0))


class VoteParams(NamedTuple):
    """The hyperparameters of a vote."""

    k: int  # Number of neighbors that vote.
    weights: Weights  # One of WEIGHT_NAMES, or a function of the distances.
    smoothing: tuple[Smoothing, ...] = ()  # One per output, or empty for unsmoothed probabilities.


def check_weights(weights: object, options: tuple[str | None, ...], metric: str) -> None:
    """Raise `ValueError` unless `weights` is a function or one of `options`, and suits `metric`."""
    if not callable(weights) and not (isinstance(weights, str | None) and weights in options):
        expected = f"{', '.join(map(repr, options))} or a function of the distances"
        raise_invalid_parameter("weights", weights, expected)
    if metric == "inner_product" and weights == "distance":
        raise ValueError(
            "weights='distance' is not supported with metric='inner_product', because inner products are "
            "not distances. Use weights='uniform' or a function."
        )


@dataclass(frozen=True)
class TrainingTargets:
    """The encoded targets of the training rows, in the order of their ids in the index."""

    values: Array  # [n_outputs, n_rows] of float64 values or uint32 class codes.
    classes: list[Array] | None  # The sorted labels of each output. None for regression.
    is_1d: bool  # Whether predictions have shape (n_rows,) and not (n_rows, n_outputs).
    row_weights: Array | None = None  # float64[n_rows] in [0, 1], which multiplies each row's vote.

    @property
    def n_outputs(self) -> int:
        return len(self.values)

    @property
    def n_rows(self) -> int:
        return self.values.shape[1]

    @property
    def score_name(self) -> str:
        return "accuracy" if self.classes else "R²"

    def select_rows(self, rows: Array) -> TrainingTargets:
        """Return the targets of the rows with the indices `rows`."""
        row_weights = None if self.row_weights is None else self.row_weights[rows]
        return replace(self, values=self.values.take(rows, axis=1), row_weights=row_weights)

    def decode_targets(self, encoded: Array) -> Array:
        """Convert `encoded`, [n_outputs, n_rows], to the labels and the layout of the user's `y`."""
        if not self.classes:
            return encoded[0] if self.is_1d else np.ascontiguousarray(encoded.T)
        return stack_outputs([labels[codes] for labels, codes in zip(self.classes, encoded, strict=True)])

    def score(self, rows: Array, y_pred: Array, sample_weights: Array | None = None) -> float:
        """Return the accuracy or R² of the encoded predictions `y_pred` for the training rows `rows`."""
        return compute_default_score(self.values[:, rows], y_pred, bool(self.classes), sample_weights)

    def make_smoothing(self, fractions: Iterable[float]) -> tuple[Smoothing, ...]:
        """Return the smoothing for these targets. `fractions` has one element per output, or none."""
        outputs = zip(fractions, self.values, self.classes or (), strict=False)
        return tuple(make_smoothing(fraction, codes, len(labels)) for fraction, codes, labels in outputs)

    def gather_neighbor_targets(self, neighbors: Neighbors) -> NeighborTargets:
        """Look up the target and the row weight of each of `neighbors`."""
        return NeighborTargets(
            classes=self.classes,
            distances=neighbors.distances,
            values=self.values.take(neighbors.ids, axis=1),
            row_weights=_NO_WEIGHTS if self.row_weights is None else self.row_weights.take(neighbors.ids),
        )


def read_training_targets(
    y: Any, n_rows: int, is_classifier: bool, is_batch: bool = False
) -> TrainingTargets:
    """Validate and encode `y`. `is_batch` suppresses the warning that most labels are unique."""
    outputs = split_outputs(y)
    has_one_output = len(outputs) == 1
    if not is_classifier:
        is_1d = has_one_output and len(getattr(y, "shape", None) or as_array(y, "y").shape) == 1
        return TrainingTargets(values=read_regression_outputs(outputs, n_rows), classes=None, is_1d=is_1d)
    # A single column of labels is read as a vector, with scikit-learn's warning.
    class_codes, classes = read_label_outputs([y] if has_one_output else outputs, n_rows, is_batch)
    return TrainingTargets(values=class_codes, classes=classes, is_1d=has_one_output)


def infer_training_targets(y: Any, n_rows: int) -> TrainingTargets:
    """Read `y` as regression targets if it has floats other than 0 and 1, and as class labels otherwise."""
    first_output = split_outputs(y)[0]
    is_classifier = first_output.dtype.kind != "f" or bool(np.isin(first_output, (0, 1)).all())
    return read_training_targets(y, n_rows, is_classifier)


class NeighborTargets(NamedTuple):
    """The targets of a batch of queries' neighbors, gathered once for any number of `VoteParams`."""

    classes: list[Array] | None  # The sorted labels of each output. None for regression.
    distances: Array  # float64[n_queries, n_neighbors], nearest first.
    values: Array  # [n_outputs, n_queries, n_neighbors] of encoded targets.
    row_weights: Array  # float64[n_queries, n_neighbors], or empty if all are equal.

    def predict_targets(self, params: VoteParams) -> Array:
        """Return the encoded predictions, [n_outputs, n_queries]."""
        y_pred, _ = self.predict_with_losses(params, y_true=self.values[:, :0, 0])
        return y_pred

    def predict_with_losses(self, params: VoteParams, y_true: Array) -> tuple[Array, Array]:
        """Return the encoded predictions, and their Brier losses in the shape of `y_true`.

        `y_true` is [n_outputs, n_queries], or [n_outputs, 0] to skip the losses. For regression, the losses
        are uninitialized.
        """
        y_pred = np.empty(self.values.shape[:2], self.values.dtype)
        losses = np.empty(y_true.shape)
        for output, inputs in enumerate(self._make_vote_inputs(params)):
            if self.classes:
                class_votes = np.zeros(len(self.classes[output]))
                predict_classes(inputs, class_votes, y_pred[output], y_true[output].copy(), losses[output])
            else:
                predict_values(inputs, y_pred[output])
        return y_pred, losses

    def fill_probabilities(self, params: VoteParams, probabilities: list[Array]) -> None:
        """Write to `probabilities`, which has a zeroed float64[n_queries, n_classes] for each output."""
        for inputs, out in zip(self._make_vote_inputs(params), probabilities, strict=True):
            fill_class_probabilities(inputs, out)
        for smoothing, out in zip(params.smoothing, probabilities, strict=False):
            smooth_probabilities(out, smoothing.fraction, as_read_only(smoothing.offsets))

    def compute_vote_fractions(self, params: VoteParams) -> Array:
        """Return each neighbor's fraction of the vote, float64[n_queries, k]."""
        fractions = np.empty((len(self.distances), params.k))
        fill_vote_fractions(self._make_vote_inputs(params)[0], fractions)
        return fractions

    def _make_vote_inputs(self, params: VoteParams) -> list[VoteInputs]:
        """Return the kernel arguments of each output."""
        custom_weights = _NO_WEIGHTS
        if callable(params.weights):
            custom_weights = _compute_custom_weights(params.weights, self.distances[:, : params.k])
        return [
            VoteInputs(
                distances=self.distances,
                targets=targets,
                row_weights=self.row_weights,
                custom_weights=custom_weights,
                k=params.k,
                uses_inverse_distance=params.weights == "distance",
            )
            for targets in self.values
        ]


def _compute_custom_weights(function: Callable[[Array], Array], distances: Array) -> Array:
    """Call the user's `weights` function, validate the result, and scale each query's maximum to 1.

    Infinite weights divide the whole vote among themselves, as they do for weights="distance".
    """
    with np.errstate(divide="ignore"):
        weights = np.array(function(distances.copy()), np.float64, order="C")
    if weights.shape != distances.shape:
        raise ValueError(
            f"weights returned shape {weights.shape} for distances of shape {distances.shape}. "
            "The shapes must be equal."
        )
    is_valid = weights >= 0
    if not is_valid.all():
        raise ValueError(f"weights returned {weights[~is_valid][0]}, but every weight must be at least 0.")
    max_weights = weights.max(axis=1, keepdims=True)
    # If all of a query's weights underflow to 0, use the limit of a decaying function: the nearest neighbor.
    is_all_zero = max_weights == 0
    weights[:, :1] += is_all_zero
    max_weights += is_all_zero
    return np.divide(weights, max_weights, out=np.isinf(weights) * 1.0, where=np.isfinite(max_weights))
