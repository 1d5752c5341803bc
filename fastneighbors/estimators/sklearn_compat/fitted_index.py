"""Translate scikit-learn's metric parameters into a search index, and serialize the result."""

from typing import Any, NamedTuple

from fastneighbors.backends.registry import BackendChoice, resolve_backend
from fastneighbors.core.data.table import Table
from fastneighbors.core.parallel.pool import Job
from fastneighbors.core.parameters import check_option
from fastneighbors.core.serialization.reader import FieldReader
from fastneighbors.estimators.serialization import deserialize_training_index
from fastneighbors.index.dense_index import DenseIndex
from fastneighbors.index.interface import SearchIndex
from fastneighbors.index.sparse_index import SPARSE_METRICS, SparseIndex
from fastneighbors.metrics.metric import DISTANCE_KERNELS, METRIC_NAMES_BY_POWER, check_metric, fit_metric

_METRIC_ALIASES = {
    "l2": "euclidean",
    "l1": "manhattan",
    "cityblock": "manhattan",
    "infinity": "chebyshev",
    "p": "minkowski",
}
_SUPPORTED_METRIC_PARAMS = {"minkowski": {"p"}, "mahalanobis": {"V", "VI"}}


class EffectiveMetric(NamedTuple):
    """A metric after aliases and special powers are resolved."""

    name: str  # The estimator's `effective_metric_`.
    params: dict[str, Any]  # The estimator's `effective_metric_params_`.


class FittedIndex(NamedTuple):
    """What an unsupervised fit produces."""

    search_index: SearchIndex  # Of the training rows.
    metric: EffectiveMetric  # The metric of `search_index`, in scikit-learn's terms.


def resolve_metric(metric: str, p: float | None, metric_params: dict[str, Any] | None) -> EffectiveMetric:
    """Validate the estimator's three metric parameters, and return the metric that they describe."""
    check_option("metric", metric, [*DISTANCE_KERNELS, *_METRIC_ALIASES])
    name = _METRIC_ALIASES.get(metric, metric)
    params = {key: value for key, value in (metric_params or {}).items() if value is not None}
    if unsupported := set(params) - _SUPPORTED_METRIC_PARAMS.get(name, set()):
        raise ValueError(
            f"metric_params has {min(unsupported)!r}, which is not supported for metric={name!r}."
        )
    if name != "minkowski":
        return EffectiveMetric(name, params)
    power = params.get("p", 2 if p is None else p)
    check_metric(name, power)
    if power in METRIC_NAMES_BY_POWER:
        return EffectiveMetric(METRIC_NAMES_BY_POWER[power], {})
    return EffectiveMetric(name, {"p": power})


def fit_index(
    table: Table, metric: EffectiveMetric, backend: BackendChoice, recall: float | None, n_jobs: int | None
) -> FittedIndex:
    """Index `table`. Sparse rows stay sparse if the metric allows it and `backend` is "auto"."""
    resolve_backend(backend, recall, 0)  # Reject invalid values even if the sparse index ignores them.
    if table.is_sparse and metric.name in SPARSE_METRICS and backend == "auto":
        return FittedIndex(SparseIndex.from_table(table, metric.name), metric)
    table.check_dense_size()
    is_inverse = "VI" in metric.params
    covariance = metric.params.get("VI" if is_inverse else "V")
    fitted_metric = fit_metric(
        metric.name, table, Job(n_jobs), metric.params.get("p"), covariance, is_inverse
    )
    return FittedIndex(DenseIndex.from_table(table, fitted_metric, backend, recall, n_jobs), metric)


def serialize_fitted_index(fitted: FittedIndex, n_jobs: int | None) -> dict[str, Any]:
    index_state = fitted.search_index.serialize_state(n_jobs)
    is_sparse = fitted.search_index.backend_name == "sparse"
    return {
        "metric": fitted.metric.name,
        "metric_params": fitted.metric.params,
        "index": None if is_sparse else index_state,
        "sparse": index_state if is_sparse else None,
    }


def deserialize_fitted_index(reader: FieldReader, n_columns: int, n_jobs: int | None) -> FittedIndex:
    index: SearchIndex
    if reader["sparse"].raw is None:
        index = deserialize_training_index(reader["index"], n_columns, n_jobs)
    else:
        index = SparseIndex.deserialize_state(
            reader["sparse"], reader["metric"].read_choice(SPARSE_METRICS), n_columns
        )
    metric = EffectiveMetric(
        name=reader["metric"].read_choice(DISTANCE_KERNELS), params=reader["metric_params"].read_value(dict)
    )
    return FittedIndex(index, metric)
