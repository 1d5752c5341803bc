"""Lookup of the leaves that dense or sparse rows reach.

`find_leaves` is the entry point. It uses `trees.traversal.top_levels` for the top of each tree where that
applies, and `trees.traversal.interleaved` for the rest.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from fastneighbors.core import simd
from fastneighbors.core.algorithms.sorting import find_last_at_most
from fastneighbors.core.arrays import Array
from fastneighbors.core.jit.decorators import as_int, implements, inline, kernel
from trees.model.fitted_tree import FlatTrees
from trees.traversal.interleaved import (
    SLOT_ENCODING_OFFSET,
    SLOT_ROW_OFFSET,
    TraversalData,
    get_value_index,
    make_traversal_data,
    run_traversals,
    start_traversal,
)
from trees.traversal.top_levels import MIN_TOP_LEVEL_ROWS, traverse_top_levels

_PREFETCH_DISTANCE = 16  # In rows.
_MIN_FILTER_BITS_PER_ENTRY = 32  # This keeps the false positive rate of a typical row's filter under 1/32.


class _SparseRowIndex(NamedTuple):
    """The CSR structure of sparse rows, with a filter that avoids the binary search for most zeros."""

    row_starts: Array  # int64[n_rows + 1]: the index of each row's first entry.
    columns: Array  # uint32[n_entries + 1], sorted within each row. The last element is padding.
    # int64[n_rows, n_words], where n_words is a power of two. Each row is a Bloom filter of its columns with
    # one hash function: the column index modulo the number of bits.
    column_filters: Array


class TraversalRows(NamedTuple):
    """The feature values of dense or sparse rows."""

    values: Array  # float32 or float64: [n_rows, n_columns], or the sparse entries followed by one zero.
    has_missing: bool  # May be False only if `values` has no NaN.
    sparse_index: _SparseRowIndex | None = None  # None for dense rows.


class _DenseTraversals(NamedTuple):
    """The traversals of the same rows in each of several trees. A slot stores the offset of its row."""

    start_nodes: Array  # int64: the root of each tree, or the first node of each traversal.
    has_start_per_traversal: bool  # Which of those two `start_nodes` contains.
    row_indices: Array  # uint32
    encoding_table_size: int  # The length of one tree's category encodings.


class _SparseTraversals(NamedTuple):
    """The same for sparse rows, which always start at the root. A slot stores the index of its row."""

    roots: Array  # int64[n_trees]
    row_indices: Array  # uint32
    encoding_table_size: int  # The length of one tree's category encodings.
    sparse_index: _SparseRowIndex


def wrap_sparse_rows(matrix: csr_array) -> TraversalRows:
    """Index `matrix`, a result of `Table.read_csr`, for traversal."""
    n_rows, n_columns = matrix.shape
    n_filter_bits = min(_MIN_FILTER_BITS_PER_ENTRY * matrix.nnz // n_rows, n_columns)
    n_words = 1 << (max(n_filter_bits - 1, 0) // 64).bit_length()
    sparse_index = _SparseRowIndex(
        row_starts=matrix.indptr.astype(np.int64),
        columns=np.append(matrix.indices, 0).astype(np.uint32),
        column_filters=np.zeros((n_rows, n_words), np.int64),
    )
    _fill_column_filters(sparse_index)
    return TraversalRows(
        values=np.pad(matrix.data, (0, 1)),
        has_missing=bool(np.isnan(matrix.data).any()),
        sparse_index=sparse_index,
    )


def find_leaves(trees: FlatTrees, rows: TraversalRows, row_indices: Array) -> Array:
    """Return a uint64 array with the leaf of row `row_indices[i]` in tree t at `t * len(row_indices) + i`."""
    data = make_traversal_data(trees.nodes, trees.child_offset_bits, rows.values, rows.has_missing)
    encodings = trees.category_encodings
    table_size = 0 if encodings is None else encodings.shape[-1]
    traversals: _DenseTraversals | _SparseTraversals
    if rows.sparse_index is not None:
        traversals = _SparseTraversals(
            roots=trees.roots,
            row_indices=row_indices,
            encoding_table_size=table_size,
            sparse_index=rows.sparse_index,
        )
    else:
        start_nodes = trees.roots
        uses_top_levels = len(row_indices) >= MIN_TOP_LEVEL_ROWS and encodings is None
        if uses_top_levels:
            node_indices, are_leaves = traverse_top_levels(data, trees.roots, trees.max_depth, row_indices)
            if are_leaves:
                return node_indices
            start_nodes = node_indices.view(np.int64)
        traversals = _DenseTraversals(
            start_nodes=start_nodes,
            has_start_per_traversal=uses_top_levels,
            row_indices=row_indices,
            encoding_table_size=table_size,
        )
    flat_encodings = None if encodings is None else encodings.reshape(-1)
    return run_traversals(traversals, len(trees.roots), len(row_indices), data, flat_encodings)


@implements(start_traversal, _DenseTraversals)
def _start_dense_traversal(
    traversals: _DenseTraversals, data: TraversalData, tree: int, index: int, pool: Array, slot: int
) -> int:
    rows = traversals.row_indices
    row_stride = data.row_stride
    pool[SLOT_ROW_OFFSET + slot] = rows[np.uint64(index)] * row_stride
    pool[SLOT_ENCODING_OFFSET + slot] = tree * traversals.encoding_table_size
    # Out-of-bag rows are not contiguous, so the hardware prefetcher misses them. Prefetch the first, the
    # middle and the last value of a later row.
    later_offset = rows[np.uint64(min(index + _PREFETCH_DISTANCE, len(rows) - 1))] * row_stride
    for n_halves in range(3):
        simd.prefetch(data.values, later_offset + n_halves * (row_stride - 1) // 2)
    start_index = tree * len(rows) + index if traversals.has_start_per_traversal else tree
    return traversals.start_nodes[np.uint64(start_index)]


@implements(get_value_index, _DenseTraversals)
def _get_dense_value_index(
    traversals: _DenseTraversals, data: TraversalData, pool: Array, slot: int, column: int
) -> int:
    return pool[SLOT_ROW_OFFSET + slot] + column


@implements(start_traversal, _SparseTraversals)
def _start_sparse_traversal(
    traversals: _SparseTraversals, data: TraversalData, tree: int, index: int, pool: Array, slot: int
) -> int:
    pool[SLOT_ROW_OFFSET + slot] = traversals.row_indices[np.uint64(index)]
    pool[SLOT_ENCODING_OFFSET + slot] = tree * traversals.encoding_table_size
    return traversals.roots[np.uint64(tree)]


@implements(get_value_index, _SparseTraversals)
def _get_sparse_value_index(
    traversals: _SparseTraversals, data: TraversalData, pool: Array, slot: int, column: int
) -> int:
    row_starts = traversals.sparse_index.row_starts
    columns = traversals.sparse_index.columns
    filters = traversals.sparse_index.column_filters
    row = pool[SLOT_ROW_OFFSET + slot]
    zero_index = len(columns) - 1
    if not (filters[np.uint64(row), _get_filter_word_index(filters, column)] >> (column & 63)) & 1:
        return zero_index
    entry = find_last_at_most(columns, row_starts[np.uint64(row)], row_starts[np.uint64(row + 1)], column)
    return simd.select_scalar(columns[np.uint64(entry)] == column, entry, zero_index)


@inline
def _get_filter_word_index(filters: Array, column: int) -> np.uint64:
    return np.uint64((column >> 6) & (filters.shape[1] - 1))


@kernel
def _fill_column_filters(sparse_index: _SparseRowIndex) -> None:
    """Set the bit of each entry in `sparse_index.column_filters`, which must be zero."""
    filters = sparse_index.column_filters
    for row in range(len(filters)):
        for column in sparse_index.columns[sparse_index.row_starts[row] : sparse_index.row_starts[row + 1]]:
            filters[row, _get_filter_word_index(filters, as_int(column))] |= 1 << (as_int(column) & 63)
