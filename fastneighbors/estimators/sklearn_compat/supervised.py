"""Replacements for scikit-learn's `KNeighborsClassifier` and `KNeighborsRegressor`."""

from typing import Any, Self

from numpy.typing import ArrayLike

from fastneighbors.backends.registry import BackendChoice
from fastneighbors.core.data.table import Schema
from fastneighbors.core.data.validation import read_training_table
from fastneighbors.core.serialization.reader import FieldReader
from fastneighbors.estimators.prediction import (
    ClassifierVoteMixin,
    PredictionTask,
    RegressorVoteMixin,
    VoteMixin,
    get_class_attributes,
)
from fastneighbors.estimators.serialization import deserialize_targets, serialize_targets
from fastneighbors.estimators.sklearn_compat.base import BaseNeighbors
from fastneighbors.estimators.sklearn_compat.fitted_index import deserialize_fitted_index
from fastneighbors.estimators.targets import (
    WEIGHT_NAMES,
    TrainingTargets,
    VoteParams,
    Weights,
    check_weights,
    read_training_targets,
)

_WEIGHT_OPTIONS = (*WEIGHT_NAMES, None)


class _SupervisedNeighbors(VoteMixin, BaseNeighbors):
    """Adds training targets to `BaseNeighbors`."""

    weights: Weights | None

    _targets: TrainingTargets

    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        weights: Weights | None = "uniform",
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float | None = 2,
        metric: str = "minkowski",
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        backend: BackendChoice = "auto",
        recall: float | None = None,
    ) -> None:
        self._store_parameters(locals())

    def fit(self, X: Any, y: ArrayLike) -> Self:
        """Index a copy of the training rows, and store their targets.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_rows, n_features)
            Training rows, which must be numeric and finite.
        y : array-like of shape (n_rows,) or (n_rows, n_outputs)
            Class labels or target values.

        Returns
        -------
        self
            The fitted estimator.
        """
        check_weights(self.weights, _WEIGHT_OPTIONS, self.metric)
        table = read_training_table(X, self._input_constraints)
        targets = read_training_targets(y, len(table), self._is_classifier)
        self._set_index(
            table.schema, self._fit_index(table), _targets=targets, **get_class_attributes(targets)
        )
        return self

    def _make_prediction_task(self, X: Any) -> PredictionTask:
        queries = self._read_queries(X)
        # As in scikit-learn, `weights` and `n_neighbors` may be changed after the fit.
        vote_params = VoteParams(k=self.n_neighbors, weights=self.weights or "uniform")
        check_weights(self.weights, _WEIGHT_OPTIONS, self._index.metric_name)
        return PredictionTask(
            search_index=self._index,
            queries=queries,
            targets=self._targets,
            vote_params=vote_params,
            n_jobs=self.n_jobs,
        )

    def _serialize_state(self) -> dict[str, Any]:
        return super()._serialize_state() | {"voters": serialize_targets(self._targets)}

    def _deserialize_state(self, reader: FieldReader, schema: Schema) -> None:
        fitted = deserialize_fitted_index(reader, schema.n_columns, self.n_jobs)
        targets = deserialize_targets(reader["voters"], len(fitted.search_index), self._is_classifier)
        self._set_index(schema, fitted, _targets=targets, **get_class_attributes(targets))


class KNeighborsClassifier(ClassifierVoteMixin, _SupervisedNeighbors):
    """Classifier that predicts by a vote of the k nearest training rows.

    A replacement for `sklearn.neighbors.KNeighborsClassifier`. See `KNNClassifier` for an estimator that
    accepts any column type and chooses k and the scaling.

    Parameters
    ----------
    n_neighbors : int, default=5
        Number of neighbors that vote.
    weights : {"uniform", "distance"}, callable or None, default="uniform"
        Weight of each neighbor. "distance" uses the inverse of the distance, and None means "uniform".
        A callable maps an array of distances to non-negative weights of the same shape.
    algorithm : {"auto", "ball_tree", "kd_tree", "brute"}, default="auto"
        Validated for compatibility with scikit-learn, and ignored. See `backend`.
    leaf_size : int, default=30
        Validated for compatibility with scikit-learn, and ignored.
    p : float or None, default=2
        Power of the "minkowski" metric.
    metric : str, default="minkowski"
        One of "minkowski" (or "p"), "euclidean" ("l2"), "manhattan" ("l1", "cityblock"), "chebyshev"
        ("infinity"), "cosine", "mahalanobis", "haversine" and "inner_product".
    metric_params : dict or None, default=None
        "p" for "minkowski", and the covariance "V" or its inverse "VI" for "mahalanobis".
    n_jobs : int or None, default=None
        Number of threads. None uses every core that the process may use.
    backend : {"auto", "brute", "kdtree", "graph", "hnsw", "ivf"} or backend settings, default="auto"
        Search structure. "brute" and "kdtree" are exact, and the other three are approximate. "auto" selects
        the fastest for the data, and is exact unless `recall` is below 1.
    recall : float in (0, 1] or None, default=None
        Target mean recall. None means exact search, or 0.95 for an approximate backend.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,), or a list with one such array per output
        Sorted class labels.
    outputs_2d_ : bool
        Whether `y` has several outputs.
    effective_metric_ : str
        Name of the metric in use, such as "euclidean" for "minkowski" with `p=2`.
    effective_metric_params_ : dict
        Parameters of that metric.
    n_samples_fit_ : int
        Number of training rows.
    n_features_in_ : int
        Number of columns in `X`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Names of the columns. Defined only if `X` has column names that are strings.

    References
    ----------
    .. [1] T. Cover and P. Hart, "Nearest Neighbor Pattern Classification", IEEE Transactions on Information
       Theory 13(1), 1967.

    Examples
    --------
    >>> from fastneighbors import KNeighborsClassifier
    >>> model = KNeighborsClassifier(n_neighbors=4).fit([[0], [1], [2], [3], [9]], ["a", "a", "a", "b", "b"])
    >>> model.predict([[1]]).tolist()
    ['a']
    >>> model.predict_proba([[1]]).tolist()
    [[0.75, 0.25]]
    """


class KNeighborsRegressor(RegressorVoteMixin, _SupervisedNeighbors):
    """Regressor that predicts the mean target of the k nearest training rows.

    A replacement for `sklearn.neighbors.KNeighborsRegressor`. See `KNNRegressor` for an estimator that
    accepts any column type and chooses k and the scaling.

    Parameters
    ----------
    n_neighbors : int, default=5
        Number of neighbors that are averaged.
    weights : {"uniform", "distance"}, callable or None, default="uniform"
        Weight of each neighbor. "distance" uses the inverse of the distance, and None means "uniform".
        A callable maps an array of distances to non-negative weights of the same shape.
    algorithm : {"auto", "ball_tree", "kd_tree", "brute"}, default="auto"
        Validated for compatibility with scikit-learn, and ignored. See `backend`.
    leaf_size : int, default=30
        Validated for compatibility with scikit-learn, and ignored.
    p : float or None, default=2
        Power of the "minkowski" metric.
    metric : str, default="minkowski"
        One of "minkowski" (or "p"), "euclidean" ("l2"), "manhattan" ("l1", "cityblock"), "chebyshev"
        ("infinity"), "cosine", "mahalanobis", "haversine" and "inner_product".
    metric_params : dict or None, default=None
        "p" for "minkowski", and the covariance "V" or its inverse "VI" for "mahalanobis".
    n_jobs : int or None, default=None
        Number of threads. None uses every core that the process may use.
    backend : {"auto", "brute", "kdtree", "graph", "hnsw", "ivf"} or backend settings, default="auto"
        Search structure. "brute" and "kdtree" are exact, and the other three are approximate. "auto" selects
        the fastest for the data, and is exact unless `recall` is below 1.
    recall : float in (0, 1] or None, default=None
        Target mean recall. None means exact search, or 0.95 for an approximate backend.

    Attributes
    ----------
    effective_metric_ : str
        Name of the metric in use, such as "euclidean" for "minkowski" with `p=2`.
    effective_metric_params_ : dict
        Parameters of that metric.
    n_samples_fit_ : int
        Number of training rows.
    n_features_in_ : int
        Number of columns in `X`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Names of the columns. Defined only if `X` has column names that are strings.

    References
    ----------
    .. [1] N. S. Altman, "An Introduction to Kernel and Nearest-Neighbor Nonparametric Regression", The
       American Statistician 46(3), 1992.

    Examples
    --------
    >>> from fastneighbors import KNeighborsRegressor
    >>> model = KNeighborsRegressor(n_neighbors=2).fit([[0], [1], [5], [6]], [10, 20, 50, 60])
    >>> model.predict([[0], [7]]).tolist()
    [15.0, 55.0]
    """
