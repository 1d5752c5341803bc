"""A 64-bit hash of a row that does not depend on its dtype: the sum of the hashes of its elements."""

import numpy as np
from scipy.sparse import csr_array

from fastneighbors.core.algorithms.random import GOLDEN_RATIO_64, mix_bits
from fastneighbors.core.arrays import Array, as_read_only
from fastneighbors.core.jit.decorators import inline, kernel


def hash_matrix_rows(matrix: Array) -> Array:
    """Return the uint64 hash of each row of `matrix`, which is C-contiguous float32 or float64."""
    hashes = np.empty(len(matrix), np.uint64)
    _fill_matrix_hashes(as_read_only(matrix), hashes)
    return hashes


def hash_csr_rows(entries: csr_array) -> Array:
    """Return the hashes of the dense form of `entries`, whose rows must not list a column twice."""
    hashes = np.empty(entries.shape[0], np.uint64)
    _fill_csr_hashes(entries.indptr, entries.indices, entries.data, entries.shape[1], hashes)
    return hashes


@kernel
def _fill_matrix_hashes(matrix: Array, hashes: Array) -> None:
    """`matrix` is float32 or float64[n_rows, n_columns], and `hashes` is uint64[n_rows]."""
    for row in range(len(hashes)):
        hashes[row] = hash_row(matrix[row])


@kernel
def _fill_csr_hashes(row_starts: Array, columns: Array, values: Array, n_columns: int, hashes: Array) -> None:
    """The inputs are the `indptr`, `indices` and `data` of a CSR matrix, and `hashes` is uint64[n_rows]."""
    # A row's hash is a sum over its columns, so each entry replaces the term of a zero.
    zero_row_hash = np.uint64(0)
    for column in range(n_columns):
        zero_row_hash += hash_cell(0.0, column)
    for row in range(len(hashes)):
        row_hash = zero_row_hash
        for entry in range(row_starts[row], row_starts[row + 1]):
            row_hash += hash_cell(values[entry], columns[entry]) - hash_cell(0.0, columns[entry])
        hashes[row] = row_hash


@inline
def hash_row(values: Array) -> np.uint64:
    """Return the hash of `values`, a 1-D float32 or float64 array."""
    total = np.uint64(0)
    for column in range(len(values)):
        total += hash_cell(values[column], column)
    return total


@inline
def hash_cell(value: float, column: int) -> np.uint64:
    """Return the hash of one element of a row. It depends on both `value` and `column`."""
    # Adding 0.0 turns -0.0 into 0.0. Every NaN hashes as infinity, which valid rows do not contain.
    canonical = np.float64(value + 0.0 if value == value else np.inf)
    return mix_bits(canonical.view(np.uint64) + np.uint64(column) * np.uint64(GOLDEN_RATIO_64))
