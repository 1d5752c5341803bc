"""The nodes on each row's path through each tree, as a sparse indicator matrix.

A path is recovered by following parent indices up from its leaf, so the trees are traversed only once.
"""

import numpy as np
from scipy.sparse import csr_array, csr_matrix

from fastneighbors.core.arrays import Array, make_balanced_chunks
from fastneighbors.core.data.table import Table
from fastneighbors.core.estimator import as_sparse_result
from fastneighbors.core.jit.decorators import kernel
from fastneighbors.core.parallel.pool import Job
from trees.model.ensemble import Ensemble, ParentIndex
from trees.prediction.predict import check_output_size, find_leaf_nodes

_SECONDS_PER_NONZERO = 5e-9
_MAX_NONZEROS_PER_TASK = 1 << 22


def compute_decision_paths(ensemble: Ensemble, table: Table, n_jobs: int | None) -> csr_array | csr_matrix:
    """Return a matrix with a row for each row of `table`, and a column for each node of each tree."""
    parent_index = ensemble.parent_index
    leaf_nodes = find_leaf_nodes(ensemble, table, n_jobs).T
    n_rows = len(table)
    n_nodes = len(parent_index.parents)
    row_starts = np.zeros(n_rows + 1, np.int64)
    _count_path_nodes(parent_index, leaf_nodes, row_starts[1:])
    row_starts.cumsum(out=row_starts)
    n_nonzeros = int(row_starts[-1])
    index_dtype = np.int32 if max(n_nonzeros, n_nodes) < 2**31 else np.int64  # SciPy would copy any other.
    check_output_size(n_rows, 3 * n_nonzeros // (2 * max(n_rows, 1)))  # A nonzero takes 12 bytes.
    node_indices = np.empty(n_nonzeros, index_dtype)
    ones = np.empty(n_nonzeros, np.int64)

    def fill_rows(rows: slice) -> None:
        _write_paths(parent_index, leaf_nodes, rows.start, row_starts[rows].copy(), node_indices)
        ones[row_starts[rows.start] : row_starts[rows.stop]] = 1

    job = Job(n_jobs)
    n_threads = job.count_useful_threads(n_nonzeros * _SECONDS_PER_NONZERO)
    max_rows = _MAX_NONZEROS_PER_TASK * n_rows // max(n_nonzeros, 1)
    job.run(fill_rows, make_balanced_chunks(n_rows, max_rows, n_threads))
    return as_sparse_result((ones, node_indices, row_starts.astype(index_dtype)), (n_rows, n_nodes))


@kernel
def _count_path_nodes(parent_index: ParentIndex, leaf_nodes: Array, counts: Array) -> None:
    """Add the lengths of each row's paths to `counts`, int64[n_rows]. `leaf_nodes` is int64[tree, row]."""
    for tree in range(len(leaf_nodes)):
        depths = parent_index.depths[parent_index.starts[tree] :]
        for row in range(len(counts)):
            counts[row] += depths[np.uint64(leaf_nodes[tree, row])] + 1


@kernel
def _write_paths(
    parent_index: ParentIndex, leaf_nodes: Array, first_row: int, write_offsets: Array, node_indices: Array
) -> None:
    """Write the paths of consecutive rows, from `first_row` on, to `node_indices`, the CSR column indices.

    `leaf_nodes` is int64[n_trees, n_rows]. `write_offsets` is int64, with the index in `node_indices` at
    which each of the rows starts. It is overwritten.
    """
    for tree in range(len(leaf_nodes)):
        tree_start = parent_index.starts[tree]
        parents = parent_index.parents[tree_start:]
        depths = parent_index.depths[tree_start:]
        for row in range(len(write_offsets)):
            node = np.uint32(leaf_nodes[tree, first_row + row])
            path_start = write_offsets[row]
            write_offsets[row] += depths[node] + 1
            for offset in range(write_offsets[row] - 1, path_start - 1, -1):
                node_indices[np.uint64(offset)] = tree_start + node
                node = np.uint32(parents[node])
