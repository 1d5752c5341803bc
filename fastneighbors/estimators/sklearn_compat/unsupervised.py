"""Replacements for scikit-learn's `NearestNeighbors` and `KNeighborsTransformer`."""

from itertools import pairwise
from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin

from fastneighbors.backends.registry import BackendChoice
from fastneighbors.core.arrays import Array
from fastneighbors.core.data.table import Table
from fastneighbors.core.data.validation import read_training_table
from fastneighbors.core.parameters import check_number, check_option
from fastneighbors.estimators.sklearn_compat.base import GRAPH_MODES, BaseNeighbors, SparseGraph
from fastneighbors.index.dense_index import DenseIndex


class NearestNeighbors(BaseNeighbors):
    """Unsupervised search for the nearest training rows, by count or by radius.

    A replacement for `sklearn.neighbors.NearestNeighbors`. See `NeighborIndex` for an index that also
    supports updates and filters.

    Parameters
    ----------
    n_neighbors : int, default=5
        Default number of neighbors for `kneighbors`.
    radius : float or None, default=1.0
        Default radius for `radius_neighbors`.
    algorithm : {"auto", "ball_tree", "kd_tree", "brute"}, default="auto"
        Validated for compatibility with scikit-learn, and ignored. See `backend`.
    leaf_size : int, default=30
        Validated for compatibility with scikit-learn, and ignored.
    metric : str, default="minkowski"
        One of "minkowski" (or "p"), "euclidean" ("l2"), "manhattan" ("l1", "cityblock"), "chebyshev"
        ("infinity"), "cosine", "mahalanobis", "haversine" and "inner_product".
    p : float or None, default=2
        Power of the "minkowski" metric.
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

    Examples
    --------
    >>> from fastneighbors import NearestNeighbors
    >>> model = NearestNeighbors(n_neighbors=2).fit([[0, 0], [3, 4], [6, 8]])
    >>> model.kneighbors([[0, 0]])
    (array([[0., 5.]]), array([[0, 1]]))
    >>> model.radius_neighbors([[6, 8]], radius=5, return_distance=False)[0]
    array([2, 1])
    """

    radius: float | None

    def __init__(
        self,
        *,
        n_neighbors: int = 5,
        radius: float | None = 1.0,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: str = "minkowski",
        p: float | None = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        backend: BackendChoice = "auto",
        recall: float | None = None,
    ) -> None:
        self._store_parameters(locals())

    def fit(self, X: Any, y: Any = None) -> Self:
        """Index a copy of the training rows.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_rows, n_features)
            Training rows, which must be numeric and finite.
        y : ignored, default=None
            Accepted for compatibility with pipelines.

        Returns
        -------
        self
            The fitted estimator.
        """
        if self.radius is not None and self.metric != "inner_product":
            check_number("radius", self.radius)
        table = read_training_table(X, self._input_constraints)
        self._set_index(table.schema, self._fit_index(table))
        return self

    def radius_neighbors(
        self,
        X: Any = None,
        radius: float | None = None,
        return_distance: bool = True,
        sort_results: bool = False,
    ) -> tuple[Array, Array] | Array:
        """Find the training rows within a radius of each query.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_queries, n_features), default=None
            Queries. If None, each training row is a query, and is excluded from its own neighbors.
        radius : float, array-like of shape (n_queries,) or None, default=None
            Maximum distance, inclusive. None means the estimator's `radius`.
        return_distance : bool, default=True
            Whether to return the distances too.
        sort_results : bool, default=False
            Accepted for compatibility with scikit-learn, and ignored. Results are always nearest first.

        Returns
        -------
        distances : ndarray of shape (n_queries,), dtype object
            An array of distances for each query. Returned only if `return_distance` is true.
        positions : ndarray of shape (n_queries,), dtype object
            For each query, an array of the positions of its neighbors among the training rows.
        """
        distances, ids, offsets = self._find_within_radius(X, radius)
        if return_distance:
            return _split_by_query(distances, offsets), _split_by_query(ids, offsets)
        return _split_by_query(ids, offsets)

    def radius_neighbors_graph(
        self,
        X: Any = None,
        radius: float | None = None,
        mode: str = "connectivity",
        sort_results: bool = False,
    ) -> SparseGraph:
        """Return the training rows within a radius of each query, as a sparse graph.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_queries, n_features), default=None
            Queries. If None, each training row is a query, and is excluded from its own neighbors.
        radius : float, array-like of shape (n_queries,) or None, default=None
            Maximum distance, inclusive. None means the estimator's `radius`.
        mode : {"connectivity", "distance"}, default="connectivity"
            Whether the graph stores ones or distances.
        sort_results : bool, default=False
            Accepted for compatibility with scikit-learn, and ignored. Results are always nearest first.

        Returns
        -------
        sparse CSR matrix or array of shape (n_queries, n_samples_fit_)
            The graph, in the type that scikit-learn's `sparse_interface` setting selects.
        """
        check_option("mode", mode, GRAPH_MODES)
        distances, ids, offsets = self._find_within_radius(X, radius)
        return self._build_graph(mode, distances, ids, offsets)

    def _find_within_radius(self, X: Any, radius: float | None) -> tuple[Array, Array, Array]:
        queries = self._read_queries(X)
        return self._index.find_within_radius(queries, self.radius if radius is None else radius, self.n_jobs)


class KNeighborsTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseNeighbors):
    """Transformer that maps rows to a sparse graph of their nearest training rows.

    A replacement for `sklearn.neighbors.KNeighborsTransformer`. Its output suits estimators that accept
    `metric="precomputed"`.

    Parameters
    ----------
    mode : {"distance", "connectivity"}, default="distance"
        Whether the graph stores distances or ones.
    n_neighbors : int, default=5
        Number of neighbors per row. The "distance" mode adds one, since a training row finds itself.
    algorithm : {"auto", "ball_tree", "kd_tree", "brute"}, default="auto"
        Validated for compatibility with scikit-learn, and ignored. See `backend`.
    leaf_size : int, default=30
        Validated for compatibility with scikit-learn, and ignored.
    metric : str, default="minkowski"
        One of "minkowski" (or "p"), "euclidean" ("l2"), "manhattan" ("l1", "cityblock"), "chebyshev"
        ("infinity"), "cosine", "mahalanobis", "haversine" and "inner_product".
    p : float or None, default=2
        Power of the "minkowski" metric.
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

    Examples
    --------
    >>> from fastneighbors import KNeighborsTransformer
    >>> graph = KNeighborsTransformer(n_neighbors=1).fit_transform([[0], [1], [3]])
    >>> graph.toarray().tolist()
    [[0.0, 1.0, 0.0], [1.0, 0.0, 0.0], [0.0, 2.0, 0.0]]
    """

    mode: str

    def __init__(
        self,
        *,
        mode: str = "distance",
        n_neighbors: int = 5,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: str = "minkowski",
        p: float | None = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        backend: BackendChoice = "auto",
        recall: float | None = None,
    ) -> None:
        self._store_parameters(locals())

    def fit(self, X: Any, y: Any = None) -> Self:
        """Index a copy of the training rows.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_rows, n_features)
            Training rows, which must be numeric and finite.
        y : ignored, default=None
            Accepted for compatibility with pipelines.

        Returns
        -------
        self
            The fitted estimator.
        """
        self._fit_table(X)
        return self

    def fit_transform(self, X: Any, y: Any = None) -> SparseGraph:
        """Index a copy of the training rows, and return the graph of their nearest training rows.

        With exact search, the result equals `fit(X).transform(X)`. With `recall` below 1, it meets the same
        target by a faster method, so the two can differ in which neighbors they miss.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_rows, n_features)
            Training rows, which must be numeric and finite.
        y : ignored, default=None
            Accepted for compatibility with pipelines.

        Returns
        -------
        sparse CSR matrix or array of shape (n_rows, n_rows)
            The graph. Each row has `n_neighbors` entries, or one more in the "distance" mode.
        """
        table = self._fit_table(X)
        index = self._index
        find_neighbors = (
            index.find_training_neighbors if isinstance(index, DenseIndex) else index.find_neighbors
        )
        neighbors = find_neighbors(table, self._count_row_entries(), self.n_jobs, k_name="n_neighbors")
        return self._build_kneighbors_graph(self.mode, neighbors.distances, neighbors.ids)

    def transform(self, X: Any) -> SparseGraph:
        """Return the nearest training rows to each row, as a sparse graph.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_queries, n_features)
            Rows to transform.

        Returns
        -------
        sparse CSR matrix or array of shape (n_queries, n_samples_fit_)
            The graph. Each row has `n_neighbors` entries, or one more in the "distance" mode.
        """
        return self.kneighbors_graph(X, self._count_row_entries(), self.mode)

    def _fit_table(self, X: Any) -> Table:
        """Fit the estimator, and return `X` as a table."""
        check_option("mode", self.mode, GRAPH_MODES)
        table = read_training_table(X, self._input_constraints)
        self._set_index(table.schema, self._fit_index(table))
        return table

    def _count_row_entries(self) -> int:
        return self.n_neighbors + 1 if self.mode == "distance" else self.n_neighbors

    @property
    def _n_features_out(self) -> int:
        return len(self._index)


def _split_by_query(values: Array, offsets: Array) -> Array:
    """Return an object array that holds the slice of `values` for each query."""
    # Unlike a list of `slice` objects, a list of offsets adds no work for the garbage collector.
    views = [values[start:stop] for start, stop in pairwise(offsets.tolist())]
    return np.fromiter(views, object, len(views))
