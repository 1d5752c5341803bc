"""Exact Euclidean and cosine search of sparse rows, which are never converted to dense form."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple, Self, cast

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

from fastneighbors.backends.base import EMPTY_INDICES, Neighbors, RadiusResults, SearchRequest, SearchResults
from fastneighbors.backends.common.top_k import allocate_top_k
from fastneighbors.backends.inverted_index import CsrArrays, InvertedIndex, search_inverted_index
from fastneighbors.core.arrays import Array, make_balanced_chunks, make_chunks
from fastneighbors.core.data.table import MAX_SQUARABLE, Table
from fastneighbors.core.parallel.pool import Job, TaskGenerator
from fastneighbors.core.serialization.reader import FieldReader
from fastneighbors.index.radius_search import check_estimated_matches, collect_matches
from fastneighbors.index.validation import check_k, check_radii
from fastneighbors.metrics.distance import POINT_LANES, SquaredL2
from fastneighbors.metrics.metric import DISTANCE_KERNELS

SPARSE_METRICS = ("euclidean", "cosine")

_MAX_BATCH_NEIGHBORS = 1 << 20
_MAX_RADIUS_BATCH_QUERIES = 1 << 14
_SECONDS_PER_PAIR = 1.2e-9  # of one query and one row
_TASKS_PER_THREAD = 4  # Queries differ in cost, so several tasks per thread balance the load.


class _SparseRows(NamedTuple):
    """Rows or queries, prepared for the metric."""

    matrix: csr_array  # float64[n_rows, n_columns]; for cosine, nonzero rows have unit length
    squared_norms: Array  # float64[n_rows]
    excluded_rows: Array = EMPTY_INDICES  # int32[n_rows], the indexed row that each query is; or empty

    def select_rows(self, selection: Array | slice) -> _SparseRows:
        n_rows = len(self.squared_norms)
        if isinstance(selection, slice) and selection.indices(n_rows) == (0, n_rows, 1):
            return self  # SciPy would copy the matrix.
        return _SparseRows(
            matrix=self.matrix[selection],
            squared_norms=self.squared_norms[selection],
            excluded_rows=self.excluded_rows[selection] if len(self.excluded_rows) else EMPTY_INDICES,
        )


class SparseIndex:
    """A `SearchIndex` of sparse rows, for a metric in `SPARSE_METRICS`. It does not support updates.

    `rows` and `columns` are a float64 matrix and its transpose. The latter serves as the inverted index.
    """

    backend_name = "sparse"

    def __init__(self, metric_name: str, rows: csr_array, columns: csr_array, squared_norms: Array) -> None:
        self.metric_name = metric_name
        self._rows = rows
        self._columns = columns
        self._squared_norms = squared_norms

    @classmethod
    def from_table(cls, table: Table, metric_name: str) -> Self:
        """Index a copy of `table`."""
        rows = _prepare_rows(table, metric_name)
        return cls(metric_name, rows.matrix, rows.matrix.T.tocsr(), rows.squared_norms)

    @classmethod
    def deserialize_state(cls, reader: FieldReader, metric_name: str, n_columns: int) -> Self:
        """Read the state that `serialize_state` returned."""
        squared_norms = reader["squares"].read_floats((None,), 0)
        n_rows = len(squared_norms)
        reader["squares"].check_condition(n_rows, "have at least one row")
        values = reader["values"].read_floats((None,), -MAX_SQUARABLE, MAX_SQUARABLE)
        row_indices = reader["rows"].read_array(values.shape, np.int32, np.int64)
        reader["rows"].check_range(row_indices, 0, n_rows - 1)
        offsets = reader["column_starts"].read_array((n_columns + 1,), np.int32, np.int64)
        reader["column_starts"].check_condition(
            offsets[0] == 0 and offsets[-1] == len(values) and (offsets[1:] >= offsets[:-1]).all(),
            "be nondecreasing offsets from 0 to the number of values",
        )
        columns = csr_array((values, row_indices, offsets), (n_columns, n_rows))
        return cls(metric_name, columns.T.tocsr(), columns, squared_norms)

    def serialize_state(self, n_jobs: int | None) -> dict[str, Any]:
        return {
            "values": self._columns.data,
            "rows": self._columns.indices,
            "column_starts": self._columns.indptr,
            "squares": self._squared_norms,
        }

    def __len__(self) -> int:
        return len(self._squared_norms)

    def find_neighbors(
        self, queries: Table | None, k: int, n_jobs: int | None, *, k_name: str = "k"
    ) -> Neighbors:
        if queries is None:
            k = check_k(k, len(self) - 1, "other rows", k_name)
        else:
            k = check_k(k, len(self), "rows", k_name)
        query_rows = self._prepare_queries(queries)
        n_queries = len(query_rows.squared_norms)
        with Job(n_jobs, "Searching", n_queries) as job:
            neighbors = Neighbors.allocate_results(n_queries, k)
            self._search(query_rows, neighbors, job)
        return neighbors

    def iter_neighbor_batches(
        self, queries: Table, k: int, job: Job, *, k_name: str = "k"
    ) -> Iterator[tuple[slice, Neighbors]]:
        query_rows = self._prepare_queries(queries)
        k = check_k(k, len(self), "rows", k_name)
        for batch in make_chunks(len(queries), _MAX_BATCH_NEIGHBORS // k):
            neighbors = Neighbors.allocate_results(batch.stop - batch.start, k)
            self._search(query_rows.select_rows(batch), neighbors, job)
            yield batch, neighbors

    def find_within_radius(
        self, queries: Table | None, radius: ArrayLike | None, n_jobs: int | None
    ) -> tuple[Array, Array, Array]:
        query_rows = self._prepare_queries(queries)
        n_queries = len(query_rows.squared_norms)
        radii = check_radii(radius, n_queries)

        def search_batch(
            batch: slice, selection: Array | slice, capacity: Array | int, job: Job
        ) -> RadiusResults:
            selected_radii = radii[batch][selection]
            results = RadiusResults.allocate_results(selected_radii, np.full(len(selected_radii), capacity))
            self._search(query_rows.select_rows(batch).select_rows(selection), results, job)
            return results

        with Job(n_jobs, "Searching", n_queries) as job:
            check_estimated_matches(
                n_queries,
                _MAX_RADIUS_BATCH_QUERIES,
                len(self),
                lambda indices: search_batch(slice(None), indices, 0, job.without_progress()).counts,
            )
            return collect_matches(
                n_queries,
                _MAX_RADIUS_BATCH_QUERIES,
                len(self),
                lambda batch: partial(search_batch, batch),
                job,
            )

    def _prepare_queries(self, queries: Table | None) -> _SparseRows:
        if queries is not None:
            return _prepare_rows(queries, self.metric_name)
        return _SparseRows(
            matrix=self._rows,
            squared_norms=self._squared_norms,
            excluded_rows=np.arange(len(self), dtype=np.int32),
        )

    def _search(self, queries: _SparseRows, out: SearchResults, job: Job) -> None:
        n_queries = len(queries.squared_norms)
        distance_kernel = cast(SquaredL2, DISTANCE_KERNELS[self.metric_name])
        padded_norms = np.pad(self._squared_norms, (0, POINT_LANES))
        inverted_index = InvertedIndex(
            CsrArrays.from_matrix(self._rows), CsrArrays.from_matrix(self._columns), padded_norms
        )
        query_arrays = CsrArrays.from_matrix(queries.matrix)
        # The kernel reads the values from `query_arrays`, so the request carries only the squared norms.
        request = SearchRequest(
            queries=queries.squared_norms.reshape(-1, 1), excluded_positions=queries.excluded_rows
        )
        search_queries = partial(
            search_inverted_index, distance_kernel, inverted_index, query_arrays, request
        )

        def search_chunk(chunk: slice) -> TaskGenerator:
            dot_products = np.zeros(len(padded_norms))
            top_k = allocate_top_k(out.k)
            start = chunk.start
            while start < chunk.stop:
                stop = search_queries(start, chunk.stop, dot_products, top_k, out)
                yield stop - start
                start = stop

        n_threads = job.count_useful_threads(n_queries * len(self) * _SECONDS_PER_PAIR)
        n_tasks = _TASKS_PER_THREAD * n_threads if n_threads > 1 else 1
        job.run(search_chunk, make_balanced_chunks(n_queries, n_queries, n_tasks))


def _prepare_rows(table: Table, metric_name: str) -> _SparseRows:
    """Copy `table` to a float64 CSR matrix, and normalize its rows if the metric is cosine."""
    matrix = table.read_csr(slice(None)).astype(np.float64, copy=False)
    entry_counts = np.diff(matrix.indptr)
    has_entries = entry_counts > 0
    # `reduceat` cannot reduce an empty range, so it is given only the rows that have entries.
    row_starts = matrix.indptr[:-1][has_entries]
    entry_counts = entry_counts[has_entries]
    if metric_name == "euclidean":
        squared_norms = np.zeros(len(has_entries))
        squared_norms[has_entries] = np.add.reduceat(matrix.data**2, row_starts)
        return _SparseRows(matrix=matrix, squared_norms=squared_norms)
    # Dividing by the largest magnitude first prevents the sum of squares from underflowing.
    matrix.data /= np.maximum.reduceat(np.abs(matrix.data), row_starts).repeat(entry_counts)
    matrix.data /= np.sqrt(np.add.reduceat(matrix.data**2, row_starts)).repeat(entry_counts)
    return _SparseRows(matrix=matrix, squared_norms=has_entries.astype(np.float64))
