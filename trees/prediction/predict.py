"""Predictions of an ensemble. Threads process blocks of rows, and each block visits the trees in order."""

from collections.abc import Callable

import numpy as np

from fastneighbors.core.arrays import Array, make_balanced_chunks, make_chunks
from fastneighbors.core.data.table import Table
from fastneighbors.core.memory import check_memory_request
from fastneighbors.core.parallel.pool import Job, TaskGenerator, count_threads
from trees.model.ensemble import Ensemble
from trees.model.leaves import accumulate_trees, filter_undecided_rows
from trees.traversal.interleaved import count_max_traversals
from trees.traversal.leaf_lookup import TraversalRows, find_leaves, wrap_sparse_rows

# Each block reads every tree once, so blocks are as large as these limits allow.
_MAX_BLOCK_BYTES = 1 << 23
_MAX_BLOCK_ROWS = 1 << 16

_MAX_DENSIFIED_ELEMENTS = 1 << 18  # A sparse table up to this size is faster to densify than to index.
_BYTES_PER_SPARSE_ENTRY = 40  # In the copies of an entry and in its index.

# A traversal is that of one row in one tree.
_SECONDS_PER_TRAVERSAL = 7e-8
_TRAVERSALS_PER_YIELD = 1 << 15
_MIN_TRAVERSALS_FOR_NAN_SCAN = 4096  # With fewer, a scan for NaN costs more than the faster kernel saves.

# `predict_classes` drops the rows whose class is decided, between chunks of trees.
_MIN_EARLY_STOPPING_ROWS = 512  # In a smaller block, the checks cost more than they save.
_N_EARLY_STOPPING_CHUNKS = 10

_SINGLE_ROW_INDICES = np.zeros(1, np.uint32)


def check_output_size(row_count: int, values_per_row: int) -> None:
    """Raise if a result with `values_per_row` 8-byte values for each row of X cannot fit in memory."""
    check_memory_request(
        8 * row_count * values_per_row,
        f"A result with {values_per_row:,} values for each of {row_count:,} rows",
        "the number of rows of X in each call",
    )


def predict_means(ensemble: Ensemble, table: Table, n_jobs: int | None) -> list[Array]:
    """Return, for each output, the mean of the trees' predictions as float64[n_rows, n_classes or 1]."""
    if len(table) == 1:
        return _predict_single_row(ensemble, table, n_jobs)
    check_output_size(len(table), sum(leaves.width for leaves in ensemble.leaves))
    outputs = [np.zeros((len(table), leaves.width)) for leaves in ensemble.leaves]

    def predict_block(block: slice) -> TaskGenerator:
        means = [output[block] for output in outputs]
        return _compute_block_means(ensemble, table, block, means, stops_early=False)

    _run_blocks(ensemble, predict_block, table, n_jobs)
    return outputs


def predict_classes(
    ensemble: Ensemble, table: Table, n_jobs: int | None, classes: list[Array]
) -> list[Array]:
    """Return, for each output, each row's most probable class. A tie goes to the first of `classes`."""
    if len(table) == 1:
        return select_classes(classes, _predict_single_row(ensemble, table, n_jobs))
    outputs = [np.empty(len(table), labels.dtype) for labels in classes]

    def predict_block(block: slice) -> TaskGenerator:
        n_rows = block.stop - block.start
        votes = [np.zeros((n_rows, len(labels))) for labels in classes]
        stops_early = len(classes) == 1 and n_rows >= _MIN_EARLY_STOPPING_ROWS
        yield from _compute_block_means(ensemble, table, block, votes, stops_early)
        for output, predictions in zip(outputs, select_classes(classes, votes), strict=True):
            output[block] = predictions

    _run_blocks(ensemble, predict_block, table, n_jobs)
    return outputs


def select_classes(classes: list[Array], means: list[Array]) -> list[Array]:
    """Convert a result of `predict_means` to that of `predict_classes`."""
    return [classes[output][probabilities.argmax(1)] for output, probabilities in enumerate(means)]


def find_leaf_nodes(ensemble: Ensemble, table: Table, n_jobs: int | None) -> Array:
    """Return int64[n_rows, n_trees]: the preorder index of the leaf that each row reaches in each tree."""
    check_output_size(len(table), len(ensemble))
    result = np.empty((len(ensemble), len(table)), np.int64)
    leaf_node_indices = ensemble.leaf_node_indices

    def store_block(block: slice, leaf_indices: Array) -> None:
        result[:, block] = leaf_node_indices[leaf_indices]

    visit_leaves(ensemble, table, n_jobs, store_block)
    return result.T


def visit_leaves(
    ensemble: Ensemble, table: Table, n_jobs: int | None, callback: Callable[[slice, Array], None]
) -> None:
    """Call `callback`, on any thread, with each block of rows and its leaf indices as int64[tree, row]."""

    def visit_block(block: slice) -> TaskGenerator:
        rows = _read_block(ensemble, table, block)
        n_rows = block.stop - block.start
        row_indices = np.arange(n_rows, dtype=np.uint32)
        leaf_indices = np.empty((len(ensemble), n_rows), np.int64)
        for tree_range in make_chunks(len(ensemble), _count_trees_per_yield(ensemble, n_rows)):
            trees = ensemble.get_flat_trees(tree_range)
            leaf_indices[tree_range] = find_leaves(trees, rows, row_indices).reshape(-1, n_rows)
            yield leaf_indices[tree_range].size
        callback(block, leaf_indices)

    _run_blocks(ensemble, visit_block, table, n_jobs, n_extra_values=len(ensemble))


def _predict_single_row(ensemble: Ensemble, table: Table, n_jobs: int | None) -> list[Array]:
    """Return `predict_means` for one row, whose traversals take less time than planning blocks would."""
    count_threads(n_jobs)  # An invalid `n_jobs` must raise for any number of rows.
    rows = _read_block(ensemble, table, slice(0, 1))
    leaf_indices = find_leaves(ensemble.flat_trees, rows, _SINGLE_ROW_INDICES)
    means = []
    for leaves in ensemble.leaves:
        accumulated = np.zeros((1, leaves.width))
        accumulate_trees(leaves, _SINGLE_ROW_INDICES, leaf_indices, 0, accumulated)
        means.append(leaves.finalize_mean(accumulated, len(leaf_indices)))
    return means


def _compute_block_means(
    ensemble: Ensemble, table: Table, block: slice, outputs: list[Array], stops_early: bool
) -> TaskGenerator:
    """Write the mean predictions for the rows in `block` to `outputs`, which must be zero.

    With `stops_early`, a row skips the trees that cannot change its leading class, so only the argmax of its
    result is valid.
    """
    n_trees = len(ensemble)
    n_rows = block.stop - block.start
    rows = _read_block(ensemble, table, block)
    row_indices = np.arange(n_rows, dtype=np.uint32)
    chunk_size = _count_trees_per_yield(ensemble, n_rows)
    if stops_early:
        chunk_size = min(chunk_size, n_trees // _N_EARLY_STOPPING_CHUNKS)
    for tree_range in make_chunks(n_trees, chunk_size):
        if stops_early and 2 * tree_range.start > n_trees:  # No row is decided before half of the trees.
            n_undecided = filter_undecided_rows(outputs[0], row_indices, n_trees - tree_range.start)
            row_indices = row_indices[:n_undecided]
        if len(row_indices):
            leaf_indices = find_leaves(ensemble.get_flat_trees(tree_range), rows, row_indices)
            for leaves, accumulated in zip(ensemble.leaves, outputs, strict=True):
                accumulate_trees(leaves, row_indices, leaf_indices, tree_range.start, accumulated)
        yield n_rows * (tree_range.stop - tree_range.start)
    for leaves, accumulated in zip(ensemble.leaves, outputs, strict=True):
        leaves.finalize_mean(accumulated, n_trees)


def _count_trees_per_yield(ensemble: Ensemble, n_rows: int) -> int:
    return min(_TRAVERSALS_PER_YIELD, count_max_traversals(ensemble.max_depth)) // n_rows


def _uses_sparse_traversal(table: Table) -> bool:
    n_elements = len(table) * table.n_columns
    return table.is_sparse and n_elements > _MAX_DENSIFIED_ELEMENTS and table.is_mostly_zero()


def _estimate_input_row_bytes(table: Table) -> int:
    """Return the mean size of a row in the result of `_read_block`."""
    if _uses_sparse_traversal(table):
        return 1 + _BYTES_PER_SPARSE_ENTRY * int(table.parts[0].nnz) // len(table)
    return table.n_columns * table.dtype.itemsize


def _read_block(ensemble: Ensemble, table: Table, block: slice) -> TraversalRows:
    if _uses_sparse_traversal(table):
        return wrap_sparse_rows(table.read_csr(block))
    matrix = table.read_rows(block)
    skips_scan = len(matrix) * len(ensemble) < _MIN_TRAVERSALS_FOR_NAN_SCAN
    return TraversalRows(values=matrix, has_missing=skips_scan or bool(np.isnan(matrix.min())))


def _run_blocks(
    ensemble: Ensemble,
    task: Callable[[slice], TaskGenerator],
    table: Table,
    n_jobs: int | None,
    n_extra_values: int = 0,
) -> None:
    """Run `task` on each block of rows. It stores `n_extra_values` 8-byte values a row besides its result."""
    n_traversals = len(table) * len(ensemble)
    n_values = n_extra_values + sum(leaves.width for leaves in ensemble.leaves)
    row_bytes = _estimate_input_row_bytes(table) + 8 * n_values
    max_rows = min(_MAX_BLOCK_ROWS, _MAX_BLOCK_BYTES // row_bytes, count_max_traversals(ensemble.max_depth))
    with Job(n_jobs, "Predicting", n_traversals) as job:
        n_threads = job.count_useful_threads(n_traversals * _SECONDS_PER_TRAVERSAL)
        job.run(task, make_balanced_chunks(len(table), max_rows, n_threads))
