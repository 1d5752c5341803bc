"""The `score` method of every estimator. It validates `y` and `sample_weight` as `fit` does."""

from typing import Any

import numpy as np
import scipy.sparse
from sklearn.base import ClassifierMixin, RegressorMixin

from fastneighbors.core.arrays import Array
from fastneighbors.core.data.targets import (
    check_known_labels,
    check_output_count,
    encode_labels,
    read_regression_outputs,
    read_weights,
    split_outputs,
)
from fastneighbors.core.data.validation import check_not_empty


class AccuracyScoreMixin(ClassifierMixin):
    """scikit-learn's `ClassifierMixin`, with a `score` that reads the same targets as `fit`."""

    classes_: Any

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy of `predict`. With several outputs, a row counts only if all are correct.

        Parameters
        ----------
        X : table of shape (n_rows, n_columns)
            Rows to predict.
        y : array-like of shape (n_rows,) or (n_rows, n_outputs)
            True labels, none of which may be missing.
        sample_weight : array-like of shape (n_rows,) or None, default=None
            Non-negative weight of each row.

        Returns
        -------
        float
            Weighted fraction of the rows that are predicted correctly.
        """
        y_pred, outputs, weights = _read_score_arguments(self, X, y, sample_weight)
        classes = self.classes_ if isinstance(self.classes_, list) else [self.classes_]
        is_correct = np.ones(y_pred.shape[1], bool)
        for predicted, output, known in zip(y_pred, outputs, classes, strict=True):
            labels, codes = encode_labels(output, len(predicted))
            check_known_labels(labels, known)
            is_correct &= labels[codes] == predicted
        return float(np.average(is_correct, weights=weights))


class R2ScoreMixin(RegressorMixin):
    """scikit-learn's `RegressorMixin`, with a `score` that reads the same targets as `fit`."""

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the coefficient of determination (R²) of `predict`, averaged over the outputs.

        Parameters
        ----------
        X : table of shape (n_rows, n_columns)
            Rows to predict.
        y : array-like of shape (n_rows,) or (n_rows, n_outputs)
            True values, which must be finite.
        sample_weight : array-like of shape (n_rows,) or None, default=None
            Non-negative weight of each row.

        Returns
        -------
        float
            The value of `sklearn.metrics.r2_score`.
        """
        from sklearn.metrics import r2_score  # It is slow to import, since it loads scipy.stats.

        y_pred, outputs, weights = _read_score_arguments(self, X, y, sample_weight)
        y_true = read_regression_outputs(outputs, y_pred.shape[1])
        return float(r2_score(y_true.T, y_pred.T, sample_weight=weights))


def _read_score_arguments(
    model: Any, X: Any, y: Any, sample_weight: Any
) -> tuple[Array, list[Array], Array | None]:
    """Return the predictions as [output, row], the columns of `y`, and the weights."""
    y_pred = np.atleast_2d(np.asarray(model.predict(X)).T)
    check_not_empty(y_pred.shape[1])
    outputs = split_outputs(y.toarray() if scipy.sparse.issparse(y) else y)
    check_output_count(len(outputs), len(y_pred))
    return y_pred, outputs, read_weights(sample_weight, y_pred.shape[1])
