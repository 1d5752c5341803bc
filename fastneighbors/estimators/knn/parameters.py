"""Validate the parameters of a KNN estimator, and expand each "auto" to its candidates."""

from typing import Any, NamedTuple

from fastneighbors.backends.registry import BackendChoice, resolve_backend
from fastneighbors.core.algorithms.random import RandomState, resolve_fixed_seed
from fastneighbors.core.parameters import check_option, is_integer, raise_invalid_parameter
from fastneighbors.estimators.knn.preprocessing import SCALES
from fastneighbors.estimators.knn.tuning.index_settings import IndexSettings
from fastneighbors.estimators.knn.tuning.scoring import Scoring, check_scoring
from fastneighbors.estimators.targets import WEIGHT_NAMES, Weights, check_weights
from fastneighbors.metrics.metric import check_metric

# Scaling the columns would change the meaning of these metrics, or have no effect on them.
_UNSCALED_METRICS = ("haversine", "cosine", "mahalanobis", "inner_product")


class FitParams(NamedTuple):
    """The validated parameters of one fit."""

    scales: tuple[str | None, ...]  # Candidate scales, simplest first.
    k: int | None  # None if k is to be chosen. It is not yet checked against the number of rows.
    weightings: tuple[Weights, ...]  # Candidate weightings.
    scoring: Scoring  # What validation maximizes.
    index_settings: IndexSettings  # For every index that is built.
    class_weight: Any  # None for a regressor.
    n_jobs: int | None  # Number of threads.

    @property
    def requires_validation(self) -> bool:
        has_alternatives = self.k is None or len(self.weightings) > 1 or len(self.scales) > 1
        return has_alternatives or "relevance" in self.scales


def resolve_fit_params(
    *,
    n_neighbors: Any,
    weights: Weights,
    scale: str | None,
    metric: str,
    p: float | None,
    scoring: Scoring,
    backend: BackendChoice,
    recall: float | None,
    random_state: RandomState,
    class_weight: Any,
    n_jobs: int | None,
) -> FitParams:
    """Check the estimator's parameters before any expensive work, and return them in resolved form."""
    check_metric(metric, p)
    check_scoring(scoring)
    resolve_backend(backend, recall, 0)
    check_option("scale", scale, ("auto", *SCALES))
    check_weights(weights, ("auto", *WEIGHT_NAMES), metric)
    is_auto_k = isinstance(n_neighbors, str) and n_neighbors == "auto"
    if not is_auto_k and not is_integer(n_neighbors):
        raise_invalid_parameter("n_neighbors", n_neighbors, "'auto' or an integer")
    if metric == "haversine" and scale not in ("auto", None):
        raise ValueError(
            f"scale must be 'auto' or None for metric='haversine', which takes angles, got {scale!r}."
        )
    return FitParams(
        scales=_list_scales(scale, metric),
        k=None if is_auto_k else n_neighbors,
        weightings=_list_weightings(weights, metric),
        scoring=scoring,
        index_settings=IndexSettings(
            metric=metric, p=p, backend=backend, recall=recall, seed=resolve_fixed_seed(random_state)
        ),
        class_weight=class_weight,
        n_jobs=n_jobs,
    )


def _list_scales(scale: str | None, metric: str) -> tuple[str | None, ...]:
    if scale != "auto":
        return (scale,)
    return (None,) if metric in _UNSCALED_METRICS else SCALES


def _list_weightings(weights: Weights, metric: str) -> tuple[Weights, ...]:
    if weights != "auto":
        return (weights,)
    return ("uniform",) if metric == "inner_product" else WEIGHT_NAMES
