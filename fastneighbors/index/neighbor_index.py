"""`NeighborIndex`: reads the user's data into tables, and delegates to a `DenseIndex`."""

import copy
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from fastneighbors.backends.registry import BackendChoice
from fastneighbors.core.algorithms.random import RandomState, resolve_fixed_seed
from fastneighbors.core.arrays import Array
from fastneighbors.core.data.sources import open_source
from fastneighbors.core.data.table import SQUARABLE_NUMBERS, Table, wrap_rows
from fastneighbors.core.data.validation import read_matching_table, read_training_table
from fastneighbors.core.parameters import raise_invalid_parameter
from fastneighbors.core.serialization.archive import FilePath, load_model, save_model
from fastneighbors.core.serialization.reader import FieldReader
from fastneighbors.core.serialization.schema import deserialize_schema, serialize_schema
from fastneighbors.index.dense_index import DenseIndex
from fastneighbors.index.mapped_index import deserialize_index
from fastneighbors.index.serialization import BACKEND_CODECS
from fastneighbors.index.validation import Ids, IdsOrMask, check_include_self


class NeighborIndex:
    """Index for k-nearest-neighbor and radius queries, whose rows can be added, replaced and removed.

    Search is exact unless `recall` is below 1 or `backend` is an approximate one. An index may be queried
    from several threads, also while it is being updated.

    Parameters
    ----------
    X : array-like or data frame of shape (n_rows, n_features)
        Numeric rows to index. A dict of columns, a list of dicts and a column of vectors are also accepted.
        The index keeps its own copy. There may be no rows, as in `numpy.empty((0, n_features))`.
    metric : str, default="euclidean"
        One of "euclidean", "manhattan", "chebyshev", "minkowski", "cosine", "mahalanobis", "haversine"
        (latitude and longitude in radians) and "inner_product" (the distance is the negated product).
    backend : {"auto", "brute", "kdtree", "graph", "hnsw", "ivf"} or backend settings, default="auto"
        Search algorithm. "brute" and "kdtree" return the same exact results; the other three are
        approximate. "auto" selects the backend with the lowest estimated cost on `X`, and considers "ivf"
        only if `recall` is below 1.
    recall : float in (0, 1] or None, default=None
        Target for the mean fraction of the true neighbors that a query returns. None means exact search,
        or 0.95 for an approximate backend.
    n_jobs : int or None, default=None
        Number of threads. None uses every core that is available to the process.
    random_state : int, RandomState, Generator or None, default=None
        Seeds the samples with which backends are selected, built and calibrated. None is a fixed seed.
    p : float or None, default=None
        Exponent of the "minkowski" metric. None means 2.
    covariance : array-like or data frame of shape (n_features, n_features), default=None
        Covariance matrix of the "mahalanobis" metric. If None, it is estimated from `X`, and is not updated
        when rows are added. A data frame is matched to the columns of `X` by label.
    ids : array-like of shape (n_rows,), default=None
        Unique id of each row: all 64-bit integers, or all strings. Methods take and return these ids, strings
        in arrays of dtype object. If None, the id of a row is its position in `X`.

    Attributes
    ----------
    metric : str
        Name of the metric.
    backend : str
        Name of the backend in use.
    ids : ndarray of shape (n_rows,)
        Ids of the rows that have not been removed, in order of insertion.
    nbytes : int
        Memory that the index holds, in bytes.
    n_jobs : int or None
        Number of threads for later calls. It may be assigned.

    Examples
    --------
    >>> from fastneighbors import NeighborIndex
    >>> index = NeighborIndex([[0.0, 0.0], [3.0, 4.0], [6.0, 8.0]])
    >>> index.query([[0.0, 0.0]], k=2)
    (array([[0., 5.]]), array([[0, 1]]))
    >>> index.add([[0.0, 1.0]])
    array([3])
    >>> index.remove([0])
    >>> index.query([[0.0, 0.0]], k=2)
    (array([[1., 5.]]), array([[3, 1]]))

    >>> index = NeighborIndex([[0.0, 0.0], [3.0, 4.0]], ids=["a", "b"])
    >>> index.upsert([[0.0, 2.0], [0.0, 1.0]], ids=["b", "c"])
    >>> index.query([[0.0, 0.0]], k=2, exclude=[["a"]])
    (array([[1., 2.]]), array([['c', 'b']], dtype=object))
    """

    def __init__(
        self,
        X: Any,
        metric: str = "euclidean",
        backend: BackendChoice = "auto",
        recall: float | None = None,
        n_jobs: int | None = None,
        random_state: RandomState = None,
        *,
        p: float | None = None,
        covariance: ArrayLike | None = None,
        ids: Ids | None = None,
    ) -> None:
        seed = resolve_fixed_seed(random_state)
        table = _read_initial_rows(X)
        self.n_jobs = n_jobs
        self._schema = table.schema
        self._index = DenseIndex.from_table(
            table, metric, backend, recall, n_jobs, seed, p=p, covariance=covariance, ids=ids
        )

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        """Create an instance with the attributes in `state`, without building an index."""
        instance = cls.__new__(cls)
        vars(instance).update(state)
        return instance

    def __len__(self) -> int:
        return len(self._index)

    def __contains__(self, row_id: object) -> bool:
        """Return whether a row has the id `row_id`."""
        return row_id in self._index

    def __repr__(self) -> str:
        shape = f"{len(self):,} x {self._schema.n_columns:,}"
        return f"NeighborIndex({shape}, metric={self.metric!r}, backend={self.backend!r})"

    def __sizeof__(self) -> int:
        """Return `nbytes`, which Dask uses to decide what to transfer between workers and what to spill."""
        return self.nbytes

    def __copy__(self) -> Self:
        """Return an index that shares the indexed rows with this one, but is updated independently."""
        return self._from_state(vars(self) | {"_index": copy.copy(self._index)})

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copy the index without `__getstate__`, whose compaction can change approximate results."""
        duplicate = memo[id(self)] = self._from_state({})
        vars(duplicate).update(copy.deepcopy(vars(self), memo))
        return duplicate

    def __getstate__(self) -> dict[str, Any]:
        """Return a compacted state, so that a pickle holds no removed row."""
        return vars(self) | {"_index": self._index.copy_compacted(self.n_jobs)}

    @property
    def metric(self) -> str:
        """Name of the metric."""
        return self._index.metric_name

    @property
    def backend(self) -> str:
        """Name of the backend in use: "brute", "kdtree", "graph", "hnsw" or "ivf"."""
        return self._index.backend_name

    @property
    def nbytes(self) -> int:
        """Memory that the index holds, in bytes."""
        return self._index.nbytes

    @property
    def ids(self) -> Array:
        """Ids of the rows that have not been removed, in order of insertion."""
        return self._index.ids

    def query(
        self,
        Q: Any = None,
        k: int = 10,
        *,
        allowed: IdsOrMask | None = None,
        exclude: Iterable[Ids] | None = None,
        recall: float | None = None,
        include_self: bool = False,
    ) -> tuple[Array, Array]:
        """Find the `k` nearest rows to each query.

        Parameters
        ----------
        Q : array-like or data frame of shape (n_queries, n_features), default=None
            Queries. If None, each indexed row is a query, in the order of `ids`, and is excluded from its
            own results unless `include_self` is true.
        k : int, default=10
            Number of neighbors per query.
        allowed : collection of ids or array-like of bool, default=None
            Rows that may be returned. None allows all rows. Without `ids=`, it may be a boolean mask indexed
            by id. With `ids=`, each id must be in the index, unless they are a frozenset, whose lookup is
            also cached for later calls.
        exclude : sequence of n_queries collections of ids, default=None
            Ids that each query must not return. The results are the `k` nearest of the other rows. Ids of
            removed rows are ignored, and with `ids=`, so is any other id that is not in the index.
        recall : float in (0, 1] or None, default=None
            Target recall for this call. None means the index's target. An exact backend ignores it,
            except that with `Q=None`, `backend="auto"` approximates wherever that is faster.
        include_self : bool, default=False
            Whether each row is its own first neighbor, at distance 0, as UMAP's `precomputed_knn` expects.
            It counts toward `k`, and precedes its duplicates, whatever `allowed` and the metric are.
            `Q` must be None.

        Returns
        -------
        distances : ndarray of shape (n_queries, k), dtype float64
            Distances to the neighbors, nearest first.
        ids : ndarray of shape (n_queries, k)
            Ids of the neighbors. Rows at equal distances are in order of insertion.
        """
        check_include_self(include_self, has_queries=Q is not None)
        neighbors = self._index.find_neighbors(
            self._read_queries(Q),
            k,
            self.n_jobs,
            allowed=allowed,
            exclude=exclude,
            recall=recall,
            include_self=include_self,
        )
        return neighbors.distances, neighbors.ids

    def query_radius(
        self,
        Q: Any = None,
        radius: ArrayLike | None = None,
        *,
        allowed: IdsOrMask | None = None,
        recall: float | None = None,
    ) -> tuple[Array, Array, Array]:
        """Find the rows within `radius` of each query.

        Parameters
        ----------
        Q : array-like or data frame of shape (n_queries, n_features), default=None
            Queries. If None, each indexed row is a query, in the order of `ids`, and is excluded from its
            own results.
        radius : float or array-like of shape (n_queries,), default=None
            Maximum distance, inclusive. It must be given.
        allowed : collection of ids or array-like of bool, default=None
            Rows that may be returned, as in `query`. None allows all rows.
        recall : float in (0, 1] or None, default=None
            Target recall for this call. None means the index's target. An exact backend ignores it.

        Returns
        -------
        distances : ndarray of shape (n_matches,), dtype float64
            Distances to the matching rows, query after query, and nearest first within a query.
        ids : ndarray of shape (n_matches,)
            Ids of the matching rows.
        offsets : ndarray of shape (n_queries + 1,), dtype int64
            The results of query `i` are at `offsets[i]:offsets[i + 1]`.
        """
        return self._index.find_within_radius(
            self._read_queries(Q), radius, self.n_jobs, allowed=allowed, recall=recall
        )

    def count_radius(
        self,
        Q: Any = None,
        radius: ArrayLike | None = None,
        *,
        allowed: IdsOrMask | None = None,
        recall: float | None = None,
    ) -> Array:
        """Count the rows within `radius` of each query, without storing them.

        Parameters
        ----------
        Q : array-like or data frame of shape (n_queries, n_features), default=None
            Queries. If None, each indexed row is a query, in the order of `ids`, and is excluded from its
            own count.
        radius : float or array-like of shape (n_queries,), default=None
            Maximum distance, inclusive. It must be given.
        allowed : collection of ids or array-like of bool, default=None
            Rows that may be counted, as in `query`. None allows all rows.
        recall : float in (0, 1] or None, default=None
            Target recall for this call. None means the index's target. An exact backend ignores it.

        Returns
        -------
        counts : ndarray of shape (n_queries,), dtype int64
            Number of rows that `query_radius` returns for each query.
        """
        return self._index.count_within_radius(
            self._read_queries(Q), radius, self.n_jobs, allowed=allowed, recall=recall
        )

    def add(self, X: Any, ids: Ids | None = None) -> Array:
        """Add rows to the index.

        Parameters
        ----------
        X : array-like or data frame of shape (n_new_rows, n_features)
            Rows to add, with the columns of the indexed rows.
        ids : array-like of shape (n_new_rows,), default=None
            Ids of the new rows, which an index that was built with `ids=` requires. Any other index assigns
            consecutive ids and never reuses one, unless it was built empty and its first rows have `ids`.

        Returns
        -------
        ids : ndarray of shape (n_new_rows,)
            Ids of the new rows.

        Raises
        ------
        ValueError
            If an id is already in the index, or is repeated, missing or of another type. No row is added in
            that case.
        """
        return self._index.add_rows(self._read_rows(X, "X"), self.n_jobs, ids)

    def upsert(self, X: Any, ids: Ids) -> None:
        """Replace the rows whose ids are in the index, and add the others, in one atomic step.

        The index must have been built with `ids=`, or without rows. A replaced row counts as newly inserted,
        so it moves to the end of `ids`.

        Parameters
        ----------
        X : array-like or data frame of shape (n_new_rows, n_features)
            Rows to store, with the columns of the indexed rows.
        ids : array-like of shape (n_new_rows,)
            Id of each row of `X`.

        Raises
        ------
        ValueError
            If an id is repeated, missing or of another type. The index is unchanged in that case.
        """
        if ids is None:
            raise_invalid_parameter("ids", ids, "one id for each row of X")
        self._index.add_rows(self._read_rows(X, "X"), self.n_jobs, ids, is_upsert=True)

    def remove(self, ids: Ids) -> None:
        """Remove rows from the index. The other rows keep their ids.

        Parameters
        ----------
        ids : id or collection of ids
            Ids of the rows to remove.

        Raises
        ------
        ValueError
            If an id is not in the index. No row is removed in that case.
        """
        self._index.remove_rows(ids, self.n_jobs)

    def get_rows(self, ids: Ids) -> Array:
        """Return a copy of the rows with these ids, with the values that were passed for them.

        Parameters
        ----------
        ids : id or array-like of shape (n_ids,)
            Ids of the rows, which may repeat. An array of more dimensions is flattened.

        Returns
        -------
        rows : ndarray of shape (n_ids, n_features), dtype float32 or float64
            One row for each id, also for a single id, so that the result can be passed to `query`. The dtype
            is float32 if that holds the dtypes of all rows that were passed, such as uint8 and float16.

        Raises
        ------
        ValueError
            If an id is not in the index, or if the index comes from a version 1 file that holds only
            transformed rows, as for the "cosine" metric.
        """
        return self._index.get_rows(ids, self.n_jobs)

    def compact(self) -> None:
        """Rebuild the index now, to free the memory of removed rows and to make queries as fast as possible.

        Updates do this by themselves when it is due, so it is never required. Ids and exact results stay the
        same, and other threads can query meanwhile.
        """
        self._index.merge_segments(self.n_jobs)

    def save(self, path: FilePath) -> None:
        """Write the index to a file that holds only plain data, and no removed row.

        Parameters
        ----------
        path : str or path-like
            Path of the file. No extension is appended. An existing file is replaced atomically.
        """
        state = {
            "n_jobs": self.n_jobs,
            "columns": serialize_schema(self._schema),
            **self._index.serialize_state(self.n_jobs, is_mappable=True),
        }
        save_model(path, "NeighborIndex", state, BACKEND_CODECS)

    @classmethod
    def load(cls, path: FilePath, mmap: bool = False) -> Self:
        """Read an index that `save` wrote. No code from the file is run.

        Parameters
        ----------
        path : str or path-like
            Path of the file.
        mmap : bool, default=False
            Whether to map the file into memory instead of copying it. Loading then takes constant time, and
            processes share the file's pages. The first call that needs the rows verifies the file, and raises
            a ValueError if it is damaged. Updates work in memory, and never modify the file.

        Returns
        -------
        index : NeighborIndex
            An index with the saved rows, ids and settings.

        Raises
        ------
        ValueError
            If the file is damaged or does not hold a `NeighborIndex`.
        """
        return load_model(path, "NeighborIndex", cls._deserialize_state, BACKEND_CODECS, mmap=mmap)

    @classmethod
    def _deserialize_state(cls, reader: FieldReader) -> Self:
        schema = deserialize_schema(reader["columns"])
        n_jobs = reader["n_jobs"].read_value()
        index = deserialize_index(reader, schema.n_columns, n_jobs)
        return cls._from_state({"n_jobs": n_jobs, "_schema": schema, "_index": index})

    def _read_rows(self, data: Any, input_name: str) -> Table:
        return read_matching_table(data, SQUARABLE_NUMBERS, self._schema, "NeighborIndex", input_name)

    def _read_queries(self, Q: Any) -> Table | None:
        return None if Q is None else self._read_rows(Q, "Q")


def _read_initial_rows(X: Any) -> Table:
    """Like `read_training_table`, but `X` may have no rows. Its columns then count as numeric."""
    try:
        return read_training_table(X, SQUARABLE_NUMBERS)
    except ValueError:
        source = None
        with suppress(ValueError):  # Opening `X` only after a failure saves converting a list twice.
            source = open_source(X, "X", SQUARABLE_NUMBERS, None)
        if source is None or source.data.shape[0]:
            raise
    return replace(wrap_rows(np.empty((0, source.schema.n_columns))), schema=source.schema)
