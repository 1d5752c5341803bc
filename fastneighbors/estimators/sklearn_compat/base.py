"""The neighbor queries that all replacements for scikit-learn's estimators share."""

from typing import Any

import numpy as np
import scipy.sparse
from sklearn.base import MultiOutputMixin
from sklearn.utils import Tags

from fastneighbors.backends.registry import BackendChoice
from fastneighbors.core.arrays import Array
from fastneighbors.core.data.table import SQUARABLE_NUMBERS, Schema, Table
from fastneighbors.core.estimator import TableEstimator, as_sparse_result
from fastneighbors.core.parameters import check_count, check_option
from fastneighbors.core.serialization.reader import FieldReader
from fastneighbors.estimators.sklearn_compat.fitted_index import (
    EffectiveMetric,
    FittedIndex,
    deserialize_fitted_index,
    fit_index,
    resolve_metric,
    serialize_fitted_index,
)
from fastneighbors.index.interface import SearchIndex
from fastneighbors.index.serialization import BACKEND_CODECS

GRAPH_MODES = ("connectivity", "distance")

type SparseGraph = scipy.sparse.csr_matrix | scipy.sparse.csr_array


class BaseNeighbors(MultiOutputMixin, TableEstimator):
    """An estimator with scikit-learn's neighbor parameters that holds an index of its training rows."""

    n_neighbors: int
    algorithm: str
    leaf_size: int
    metric: str
    p: float | None
    metric_params: dict[str, Any] | None
    n_jobs: int | None
    backend: BackendChoice
    recall: float | None

    effective_metric_: str
    effective_metric_params_: dict[str, Any]

    _codecs = BACKEND_CODECS
    _input_constraints = SQUARABLE_NUMBERS._replace(allows_sparse=True)
    _index: SearchIndex

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def kneighbors(
        self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> tuple[Array, Array] | Array:
        """Find the nearest training rows to each query.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_queries, n_features), default=None
            Queries. If None, each training row is a query, and is excluded from its own neighbors.
        n_neighbors : int or None, default=None
            Number of neighbors per query. None means the estimator's `n_neighbors`.
        return_distance : bool, default=True
            Whether to return the distances too.

        Returns
        -------
        distances : ndarray of shape (n_queries, n_neighbors)
            Distances to the neighbors, nearest first. Returned only if `return_distance` is true.
        positions : ndarray of shape (n_queries, n_neighbors)
            Positions of the neighbors among the training rows. Equal distances are in order of position.
        """
        queries = self._read_queries(X)
        k = self.n_neighbors if n_neighbors is None else n_neighbors
        neighbors = self._index.find_neighbors(queries, k, self.n_jobs, k_name="n_neighbors")
        return (neighbors.distances, neighbors.ids) if return_distance else neighbors.ids

    def kneighbors_graph(
        self, X: Any = None, n_neighbors: int | None = None, mode: str = "connectivity"
    ) -> SparseGraph:
        """Return the nearest training rows to each query, as a sparse graph.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_queries, n_features), default=None
            Queries. If None, each training row is a query, and is excluded from its own neighbors.
        n_neighbors : int or None, default=None
            Number of neighbors per query. None means the estimator's `n_neighbors`.
        mode : {"connectivity", "distance"}, default="connectivity"
            Whether the graph stores ones or distances.

        Returns
        -------
        sparse CSR matrix or array of shape (n_queries, n_samples_fit_)
            The graph, in the type that scikit-learn's `sparse_interface` setting selects. The entries of each
            row are stored nearest first.
        """
        check_option("mode", mode, GRAPH_MODES)
        distances, ids = self.kneighbors(X, n_neighbors)
        return self._build_kneighbors_graph(mode, distances, ids)

    def _fit_index(self, table: Table) -> FittedIndex:
        """Validate the shared parameters and index `table`, without changing the estimator."""
        check_option("algorithm", self.algorithm, ("auto", "ball_tree", "kd_tree", "brute"))
        check_count("leaf_size", self.leaf_size)
        if self.n_neighbors is not None:
            check_count("n_neighbors", self.n_neighbors)
        metric = resolve_metric(self.metric, self.p, self.metric_params)
        return fit_index(table, metric, self.backend, self.recall, self.n_jobs)

    def _set_index(self, schema: Schema, fitted: FittedIndex, **other_attributes: Any) -> None:
        """Replace the index and all fitted attributes in one assignment."""
        self._set_fitted_state(
            schema,
            _index=fitted.search_index,
            n_samples_fit_=len(fitted.search_index),
            effective_metric_=fitted.metric.name,
            effective_metric_params_=fitted.metric.params,
            **other_attributes,
        )

    def _read_queries(self, X: Any) -> Table | None:
        self._check_fitted()
        return None if X is None else self._read_table(X)

    def _build_kneighbors_graph(self, mode: str, distances: Array, ids: Array) -> SparseGraph:
        """Return a CSR graph of `distances` and `ids`, which have shape (n_queries, k)."""
        offsets = np.arange(0, ids.size + 1, ids.shape[1])
        return self._build_graph(mode, distances.ravel(), ids.ravel(), offsets)

    def _build_graph(self, mode: str, distances: Array, ids: Array, offsets: Array) -> SparseGraph:
        """Return a CSR graph in which query `i` has the entries `offsets[i]:offsets[i + 1]`."""
        # Several routines in scikit-learn and SciPy accept only 32-bit indices.
        index_dtype = np.int32 if len(ids) < 2**31 else np.int64
        values = distances if mode == "distance" else np.ones(len(ids))
        shape = (len(offsets) - 1, len(self._index))
        return as_sparse_result((values, ids.astype(index_dtype), offsets.astype(index_dtype)), shape)

    def _serialize_state(self) -> dict[str, Any]:
        metric = EffectiveMetric(self.effective_metric_, self.effective_metric_params_)
        return serialize_fitted_index(FittedIndex(self._index, metric), self.n_jobs)

    def _deserialize_state(self, reader: FieldReader, schema: Schema) -> None:
        self._set_index(schema, deserialize_fitted_index(reader, schema.n_columns, self.n_jobs))
