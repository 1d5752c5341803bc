"""A 32-bit hash of each row's values and targets, which does not depend on their dtype or storage format.

In all functions, `targets` is float64[n_rows, n_outputs] and `out` is uint32[n_rows].
"""

import numpy as np
from scipy.sparse import csr_array

from fastneighbors.core.algorithms.hashing import hash_csr_rows, hash_matrix_rows, hash_row
from fastneighbors.core.algorithms.random import mix_bits
from fastneighbors.core.arrays import Array
from fastneighbors.core.jit.decorators import kernel


def hash_dense_rows(matrix: Array, targets: Array, out: Array) -> None:
    """Hash the rows of `matrix`, float32 or float64[n_rows, n_columns]."""
    _combine_with_targets(hash_matrix_rows(matrix), targets, out)


def hash_sparse_rows(
    row_starts: Array, columns: Array, values: Array, n_columns: int, targets: Array, out: Array
) -> None:
    """Hash the rows of a CSR matrix, given its `indptr`, `indices` and `data` arrays."""
    entries = csr_array((values, columns, row_starts), (len(out), n_columns))
    _combine_with_targets(hash_csr_rows(entries), targets, out)


@kernel
def _combine_with_targets(row_hashes: Array, targets: Array, out: Array) -> None:
    """`row_hashes` is uint64[n_rows]."""
    for row in range(len(out)):
        out[row] = mix_bits(row_hashes[row] + mix_bits(hash_row(targets[row]))) >> np.uint64(32)
