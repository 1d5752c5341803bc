"""Apply any scikit-learn scorer to leave-one-out predictions that are already computed.

A scorer expects an estimator and an `X`. It receives a proxy estimator, and an `X` whose only column holds
indices of validation rows. The proxy returns the predictions of those rows.
"""

import contextlib
import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

from fastneighbors.core.arrays import Array
from fastneighbors.core.parameters import raise_invalid_parameter
from fastneighbors.core.scoring import is_scorer_name
from fastneighbors.estimators.targets import NeighborTargets, TrainingTargets, VoteParams

type Scoring = str | Callable[..., float] | None

_N_JACKKNIFE_GROUPS = 10


def check_scoring(scoring: object) -> None:
    """Raise `ValueError` unless `scoring` is None, the name of a scikit-learn scorer, or a scorer."""
    if callable(scoring) or is_scorer_name(scoring):
        _get_scorer(scoring)  # This rejects a metric function that is passed in place of a scorer.
    elif scoring is not None:
        expected = "None, one of sklearn.metrics.get_scorer_names(), or a function of (model, X, y)"
        raise_invalid_parameter("scoring", scoring, expected)


def _get_scorer(scoring: object) -> Any:
    from sklearn.metrics import get_scorer  # It is slow to import.

    return get_scorer(scoring)


class ValidationScorer:
    """Scores predictions for a fixed set of validation rows.

    `y_true` and every `y_pred` are encoded, with shape [n_outputs, n_validation_rows].
    """

    def __init__(
        self,
        scoring: Scoring,
        targets: TrainingTargets,
        y_true: Array,
        neighbor_targets: NeighborTargets,
        sample_weights: Array | None,
    ) -> None:
        self._scorer = _get_scorer(scoring)
        self._targets = targets
        self._y_true = y_true
        self._neighbor_targets = neighbor_targets
        score_function = getattr(self._scorer, "_score_func", self._scorer)
        accepts_weights = "sample_weight" in inspect.signature(score_function).parameters
        self._sample_weights = sample_weights if accepts_weights else None

    def compute_score(self, params: VoteParams, y_pred: Array, subset: Array | slice = slice(None)) -> float:
        """Return the score of `y_pred`, which `params` produced, on a `subset` of the validation rows."""
        y_true = self._y_true[:, subset]
        row_indices = np.arange(y_pred.shape[1])[subset, None]
        proxy_class = _ProxyClassifier if self._targets.classes else _ProxyRegressor
        proxy = proxy_class(
            targets=self._targets,
            neighbor_targets=self._neighbor_targets,
            vote_params=params,
            y_pred=y_pred,
            y_true=y_true,
        )
        options = {} if self._sample_weights is None else {"sample_weight": self._sample_weights[subset]}
        # Poor candidates are expected, so warnings such as an undefined precision are not useful.
        with warnings.catch_warnings(action="ignore"):
            return float(self._scorer(proxy, row_indices, self._targets.decode_targets(y_true), **options))

    def compute_pseudovalues(self, params: VoteParams, y_pred: Array, score: float) -> Array:
        """Return grouped jackknife pseudovalues, centered on `score`, the score on all validation rows.

        They act as independent estimates of a score that is not a mean over rows, such as ROC AUC.
        """
        groups = np.arange(y_pred.shape[1]) % _N_JACKKNIFE_GROUPS
        partial_scores = np.full(_N_JACKKNIFE_GROUPS, np.nan)
        for group in range(_N_JACKKNIFE_GROUPS):
            # A scorer may reject the remaining rows, for example if they have only one class.
            with contextlib.suppress(ValueError):
                partial_scores[group] = self.compute_score(params, y_pred, groups != group)
        partial_scores = np.where(np.isfinite(partial_scores), partial_scores, score)
        return score + (_N_JACKKNIFE_GROUPS - 1) * (partial_scores.mean() - partial_scores)


@dataclass
class _ProxyEstimator(BaseEstimator):
    """An estimator whose `X` is int[n_rows, 1], with indices of validation rows."""

    targets: TrainingTargets  # Decodes the predictions.
    neighbor_targets: NeighborTargets  # Of all validation rows.
    vote_params: VoteParams  # The candidate that is scored.
    y_pred: Array  # Encoded predictions of all validation rows.
    y_true: Array  # Encoded targets of the rows that are scored.

    def predict(self, X: Array) -> Array:
        return self.targets.decode_targets(self.y_pred[:, X[:, 0]])


class _ProxyRegressor(RegressorMixin, _ProxyEstimator):
    pass


class _ProxyClassifier(ClassifierMixin, _ProxyEstimator):
    """Exposes only the classes of the rows that are scored, as scorers of probabilities require."""

    @property
    def classes_(self) -> Array | list[Array]:
        classes = [labels[codes] for labels, codes in self._find_scored_classes()]
        return classes[0] if self.targets.is_1d else classes

    def predict_proba(self, X: Array) -> Array | list[Array]:
        scored_classes = self._find_scored_classes()
        all_probabilities = [np.zeros((self.y_pred.shape[1], len(labels))) for labels, _ in scored_classes]
        self.neighbor_targets.fill_probabilities(self.vote_params, all_probabilities)
        outputs = []
        for probabilities, (_, codes) in zip(all_probabilities, scored_classes, strict=True):
            selected = probabilities[X, codes]
            # Each row must sum to 1, so distribute the probability of the omitted classes evenly.
            omitted = (1 - selected.sum(axis=1, keepdims=True)).round(12)
            outputs.append(selected + omitted / len(codes))
        return outputs[0] if self.targets.is_1d else outputs

    def _find_scored_classes(self) -> list[tuple[Array, Array]]:
        """Return each output's labels, and the codes of those to expose. A binary output exposes both."""
        return [
            (labels, np.unique(codes) if len(labels) > 2 else np.arange(len(labels)))
            for codes, labels in zip(self.y_true, self.targets.classes or (), strict=True)
        ]
