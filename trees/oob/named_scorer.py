"""Evaluation of a scikit-learn scorer, given by name, on out-of-bag predictions."""

import math
import warnings
from dataclasses import dataclass

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

from fastneighbors.core.arrays import Array
from fastneighbors.core.data.targets import stack_outputs
from trees.data.targets import Targets
from trees.model.output_shapes import unwrap_single_output

# A scorer takes longer than growing a tree. With more predicted values than this, it runs only when the
# number of trees has grown by `_CHECKPOINT_RATIO`.
_MAX_VALUES_FOR_FULL_CURVE = 50_000
_CHECKPOINT_RATIO = 1.5


class NamedScorer:
    """Scores predictions for the rows of `targets`. It raises at once if the scorer rejects those."""

    def __init__(self, name: str, targets: Targets) -> None:
        from sklearn.metrics import get_scorer  # It is slow to import.

        self.name = name
        self._scorer = get_scorer(name)
        self._y_true = targets.values
        n_rows = targets.values.shape[1]
        self._has_full_curve = (
            n_rows * sum(count or 1 for count in targets.n_classes) <= _MAX_VALUES_FOR_FULL_CURVE
        )
        self._classes = targets.classes
        if targets.classes:
            constants = [
                np.bincount(codes, minlength=count) / n_rows
                for codes, count in zip(targets.values, targets.n_classes, strict=True)
            ]
        else:
            constants = list(targets.values.mean(axis=1, keepdims=True))
        # Indices are scored faster than text, and they make the second class the positive one. A regression
        # metric must see the text, so that it rejects it.
        if targets.classes and not self._scorer._score_func.__module__.endswith("regression"):
            self._classes = [
                labels if labels.dtype.kind in "biuf" else np.arange(len(labels))
                for labels in targets.classes
            ]
        try:
            self.compute_score([np.tile(constant, (n_rows, 1)) for constant in constants], slice(None))
        except (AttributeError, TypeError, ValueError) as error:
            raise ValueError(
                f"oob_score={name!r} cannot score this model's y. Choose a scorer for its task and its "
                f"number of classes, such as {self._suggest_name()!r}. scikit-learn reports: {error}"
            ) from None

    def is_checkpoint(self, tree_count: int) -> bool:
        """Return whether the curve is computed after `tree_count` trees, instead of being interpolated."""
        if self._has_full_curve or tree_count == 1:
            return True
        previous_step = math.floor(math.log(tree_count - 1, _CHECKPOINT_RATIO))
        return math.floor(math.log(tree_count, _CHECKPOINT_RATIO)) > previous_step

    def compute_score(self, means: list[Array], rows: Array | slice) -> float:
        """Return the score of `means`, each output's float64[n_selected_rows, width] for these `rows`."""
        y_true = list(self._y_true[:, rows])
        proxy: BaseEstimator = _RegressorProxy(means)
        if self._classes:
            y_true = list(map(np.take, self._classes, y_true, strict=True))
            proxy = _ClassifierProxy(means, self._classes)
        # The first few trees predict poorly, so warnings such as an undefined precision are not useful.
        with warnings.catch_warnings(action="ignore"):
            return float(self._scorer(proxy, None, stack_outputs(y_true)))

    def _suggest_name(self) -> str:
        if not self._classes:
            return "r2"
        return "roc_auc_ovr" if len(self._classes) == 1 else "accuracy"


@dataclass
class _RegressorProxy(RegressorMixin, BaseEstimator):
    """An estimator that returns `means` for any `X`."""

    means: list[Array]

    def predict(self, X: None) -> Array:
        return stack_outputs([values[:, 0] for values in self.means])


@dataclass
class _ClassifierProxy(ClassifierMixin, BaseEstimator):
    """An estimator that returns the probabilities `means` for any `X`."""

    means: list[Array]
    classes: list[Array]

    @property
    def classes_(self) -> Array | list[Array]:
        return unwrap_single_output(self.classes)

    def predict(self, X: None) -> Array:
        outputs = zip(self.classes, self.means, strict=True)
        return stack_outputs([labels[probabilities.argmax(axis=1)] for labels, probabilities in outputs])

    def predict_proba(self, X: None) -> Array | list[Array]:
        return unwrap_single_output(self.means)
