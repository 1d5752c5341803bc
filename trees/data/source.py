"""Access to the values of the training table.

The dense split search reads ranks, and values are needed only for thresholds and for out-of-bag rows. A large
table that is not one C-ordered matrix is therefore read in place, unless the caller needs a matrix.
"""

from collections.abc import Iterator

import numpy as np
from scipy.sparse import csr_array

from fastneighbors.core import simd
from fastneighbors.core.arrays import Array, as_read_only, make_chunks
from fastneighbors.core.data.table import Table
from fastneighbors.core.jit.decorators import simd_kernel
from fastneighbors.core.parallel.pool import Job
from trees.data.row_hashes import hash_dense_rows, hash_sparse_rows
from trees.traversal.leaf_lookup import TraversalRows, wrap_sparse_rows

# A split record's payload can hold a pair of rows, as (first << ROW_PAIR_SHIFT) | second.
ROW_PAIR_SHIFT = 32  # bits
_SECOND_ROW_MASK = (1 << ROW_PAIR_SHIFT) - 1

_MAX_COPY_BYTES = 1 << 25  # Up to this size, the speed of a copy is worth its memory.
_MAX_CHUNK_VALUES = 1 << 19
_PREFETCH_SPLITS = 32
_PREFETCH_ROWS = 64


class DenseSource:
    """A dense table. `matrix` is its C-ordered form, or None if the columns are read in place."""

    def __init__(self, table: Table, job: Job, needs_matrix: bool = False) -> None:
        self.shape = (len(table), table.n_columns)
        self.dtype = table.dtype
        self.matrix: Array | None = None
        self._table = table
        is_small = len(table) * table.n_columns * self.dtype.itemsize <= _MAX_COPY_BYTES
        has_array_parts = isinstance(table.parts[0], np.ndarray)
        if needs_matrix or is_small or table.is_contiguous_matrix() or not has_array_parts:
            self.load_matrix(job)
        else:
            table.check_values(job)
            self._column_views = [column for part in table.parts for column in part.T]

    def load_matrix(self, job: Job) -> Array:
        """Return `matrix`, after copying the table to it if it is None."""
        if self.matrix is None:
            self.matrix = self._table.read_matrix(job)
        return self.matrix

    def read_columns(self, selection: slice) -> Array:
        """Return a copy of a range of columns, with shape [n_selected, n_rows]."""
        if self.matrix is None:
            return np.array(self._column_views[selection], self.dtype)
        columns = np.empty((selection.stop - selection.start, self.shape[0]), self.dtype)
        _read_columns(self.matrix, selection.start, columns)
        return columns

    def hash_rows(self, targets: Array, job: Job) -> Array:
        """Return a uint32 hash of each row and its `targets`, which have shape [n_outputs, n_rows]."""
        row_hashes = np.empty(self.shape[0], np.uint32)

        def hash_chunk(chunk: slice) -> None:
            block = self._table.read_rows(chunk) if self.matrix is None else self.matrix[chunk]
            hash_dense_rows(block, targets[:, chunk].T.astype(np.float64, "C"), row_hashes[chunk])

        job.run(hash_chunk, self._table.make_row_chunks())
        return row_hashes

    def iterate_row_chunks(
        self, rows: Array, max_rows: int, has_missing: bool
    ) -> Iterator[tuple[slice, TraversalRows, Array]]:
        """Yield each chunk of the sorted `rows`, data that contains those rows, and their indices in it."""
        if self.matrix is not None:
            for chunk in make_chunks(len(rows), max_rows):
                yield chunk, TraversalRows(self.matrix, has_missing), rows[chunk]
            return
        for chunk in make_chunks(len(rows), min(max_rows, _MAX_CHUNK_VALUES // self.shape[1])):
            chunk_rows = rows[chunk].astype(np.intp)
            block = np.array([column[chunk_rows] for column in self._column_views], self.dtype).T.copy()
            yield (
                chunk,
                TraversalRows(as_read_only(block), has_missing),
                np.arange(len(block), dtype=np.uint32),
            )

    def read_value_pairs(self, splits: Array, flag: int) -> Array:
        """For each split record with `flag`, read its column's values in the pair of rows in its payload.

        The result has shape [len(splits), 2], and is uninitialized for the other records.
        """
        pairs = np.empty((len(splits), 2), self.dtype)
        if self.matrix is not None:
            _read_value_pairs(self.matrix, splits, flag, pairs)
            return pairs
        n_columns = self.shape[1]
        split_columns = np.where(splits["flags"] & flag, splits["column"], n_columns)
        split_columns = split_columns.astype(np.min_scalar_type(n_columns))  # Narrow integers sort by radix.
        order = split_columns.argsort(kind="stable")
        ends = np.cumsum(np.bincount(split_columns, minlength=n_columns))
        for column, indices in zip(self._column_views, np.split(order, ends), strict=False):
            payloads = splits["payload"][indices]
            pairs[indices, 0] = column[payloads >> ROW_PAIR_SHIFT]
            pairs[indices, 1] = column[payloads & _SECOND_ROW_MASK]
        return pairs


class SparseSource:
    """A table in CSR form. Its methods have the same contracts as those of `DenseSource`."""

    matrix = None

    def __init__(self, entries: csr_array) -> None:
        self.shape = entries.shape
        self.entries = entries
        self._traversal_rows = wrap_sparse_rows(entries)

    def hash_rows(self, targets: Array, job: Job) -> Array:
        entries = self.entries
        row_targets = targets.T.astype(np.float64, "C")
        row_hashes = np.empty(self.shape[0], np.uint32)
        hash_sparse_rows(
            entries.indptr, entries.indices, entries.data, self.shape[1], row_targets, row_hashes
        )
        return row_hashes

    def iterate_row_chunks(
        self, rows: Array, max_rows: int, has_missing: bool
    ) -> Iterator[tuple[slice, TraversalRows, Array]]:
        for chunk in make_chunks(len(rows), max_rows):
            yield chunk, self._traversal_rows, rows[chunk]

    def read_value_pairs(self, splits: Array, flag: int) -> Array:
        pairs = np.empty((len(splits), 2), self.entries.dtype)
        indices = np.flatnonzero(splits["flags"] & flag)
        if len(indices):
            payloads = splits["payload"][indices]
            columns = splits["column"][indices]
            pairs[indices, 0] = self.entries[payloads >> ROW_PAIR_SHIFT, columns]
            pairs[indices, 1] = self.entries[payloads & _SECOND_ROW_MASK, columns]
        return pairs


type FeatureSource = DenseSource | SparseSource


@simd_kernel
def _read_columns(matrix: Array, first_column: int, out: Array) -> None:
    """Transpose the columns of `matrix` from `first_column` on into `out`.

    `matrix` is float32 or float64[n_rows, n_columns], and `out` is a float array [n_selected, n_rows].
    """
    for row in range(len(matrix)):
        simd.prefetch(matrix, (row + _PREFETCH_ROWS, first_column))
        values = matrix[row, first_column:]
        for column in range(len(out)):
            out[column, row] = values[column]


@simd_kernel
def _read_value_pairs(matrix: Array, splits: Array, flag: int, out: Array) -> None:
    """Fill `out` for the splits that have `flag`, as `DenseSource.read_value_pairs` describes.

    `matrix` is float32 or float64[n_rows, n_columns], `splits` is SPLIT_RECORD[n_splits], and `out` is
    [n_splits, 2] with the dtype of `matrix`.
    """
    for i in range(len(splits)):
        upcoming = splits[min(i + _PREFETCH_SPLITS, len(splits) - 1)]
        simd.prefetch(matrix, (upcoming.payload >> ROW_PAIR_SHIFT, upcoming.column))
        simd.prefetch(matrix, (upcoming.payload & _SECOND_ROW_MASK, upcoming.column))
        split = splits[i]
        if split.flags & flag:
            out[i, 0] = matrix[split.payload >> ROW_PAIR_SHIFT, split.column]
            out[i, 1] = matrix[split.payload & _SECOND_ROW_MASK, split.column]
