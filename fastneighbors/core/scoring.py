"""Accuracy and R² for internal validation, such as out-of-bag and leave-one-out scores. They never warn."""

from collections.abc import Iterable

import numpy as np

from fastneighbors.core.arrays import Array


def is_scorer_name(value: object) -> bool:
    """Return whether `value` is the name of a scikit-learn scorer."""
    if not isinstance(value, str):
        return False
    from sklearn.metrics import get_scorer_names  # It is slow to import.

    return value in get_scorer_names()


def compute_accuracy(y_true: Array | bool, y_pred: Array, weights: Array | None = None) -> float:
    """Return the weighted fraction of the rows in which `y_pred` equals `y_true`."""
    return float(np.average(y_true == y_pred, weights=weights))


def compute_r2_from_sums(residual_sum: float, total_sum: float, n_rows: int) -> float:
    """Return R² from the residual and the total sum of squares, which may share any positive scale.

    It is NaN for fewer than two rows. For a constant target, it is 1 if there is no residual and otherwise 0.
    """
    if n_rows < 2:
        return np.nan
    return float(1 - residual_sum / total_sum) if total_sum > 0 else float(not residual_sum)


def compute_r2(y_true: Array, y_pred: Array, weights: Array | None = None) -> float:
    """Return the weighted R² of one output, with the edge cases of `compute_r2_from_sums`."""
    n_rows = len(y_true)
    if n_rows < 2 or not (y_range := np.ptp(y_true)):
        return compute_r2_from_sums(float(np.any(y_true != y_pred)), 0.0, n_rows)
    # Dividing by the range keeps the squares of very small or very large targets representable.
    with np.errstate(over="ignore"):
        offsets = (y_true - y_true[0]) / y_range
        variance = np.average((offsets - np.average(offsets, weights=weights)) ** 2, weights=weights)
        mean_squared_error = np.average(((y_true - y_pred) / y_range) ** 2, weights=weights)
        return compute_r2_from_sums(mean_squared_error, variance, n_rows)


def compute_default_score(
    y_true: Iterable[Array], y_pred: Iterable[Array], is_classification: bool, weights: Array | None = None
) -> float:
    """Return the accuracy or the mean R² of targets that are indexed as [output, row].

    A row counts toward the accuracy only if all of its outputs are correct.
    """
    outputs = zip(y_true, y_pred, strict=True)
    if is_classification:
        is_correct = np.all([expected == predicted for expected, predicted in outputs], axis=0)
        return compute_accuracy(True, is_correct, weights)
    return float(np.mean([compute_r2(expected, predicted, weights) for expected, predicted in outputs]))
