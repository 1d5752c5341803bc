"""The choice of splitter for one fit, and the allocation of each thread's search state from it."""

from typing import NamedTuple

import numpy as np

from fastneighbors.core.arrays import Array, allocate_aligned_zeros
from trees.criteria import AllocatedCriterion
from trees.data.categorical import ColumnLayout, TargetEncoder
from trees.data.packed_ranks import PackedRanks
from trees.splitting.context import BEST_SPLIT, get_padded_size
from trees.splitting.dense import DENSE_BATCH_COLUMNS, allocate_dense_splitter
from trees.splitting.monotonic import MonotonicState
from trees.splitting.node_search import SEARCH_PROGRESS, NodeSearch, Splitter
from trees.splitting.single_threshold import (
    SINGLE_THRESHOLD_BATCH_COLUMNS,
    allocate_single_threshold_splitter,
)
from trees.splitting.sort_keys import allocate_column_state
from trees.splitting.sparse import SPARSE_BATCH_COLUMNS, SparseEntries, allocate_sparse_splitter
from trees.splitting.threshold_search import allocate_threshold_scratch
from trees.splitting.word_cache import allocate_word_cache

_SPARSE_ROOT_BATCH_COLUMNS = 8  # Limits the work between checks for interruption.


class DenseInputs(NamedTuple):
    """The data that a `DenseSplitter` reads."""

    ranks: PackedRanks  # Ranks, or codes in categorical columns.


class SingleThresholdInputs(NamedTuple):
    """The data that a `SingleThresholdSplitter` reads."""

    matrix: Array  # float32 or float64[n_rows, n_columns], C order.
    category_codes: Array  # int32[n_columns, n_rows], defined only in categorical columns.
    is_random: bool  # Whether thresholds are random or midpoints.


class SparseInputs(NamedTuple):
    """The data that a `SparseSplitter` reads."""

    entries: SparseEntries  # The nonzero entries and their ranks.
    is_random: bool  # Whether it tries one random threshold per column, or all thresholds.


class SplitterPlan(NamedTuple):
    """The result of `trees.training.preprocessing.select_splitter`, which all threads share."""

    inputs: DenseInputs | SingleThresholdInputs | SparseInputs  # Its type names the splitter.
    use_sweep: bool  # Whether the criterion sweeps over sorted rows.
    layout: ColumnLayout  # The type of each column.
    has_missing: Array  # bool[n_columns]
    encoders: dict[int, TargetEncoder]  # For each high-cardinality column.


_BATCH_COLUMNS = {
    DenseInputs: DENSE_BATCH_COLUMNS,
    SingleThresholdInputs: SINGLE_THRESHOLD_BATCH_COLUMNS,
    SparseInputs: SPARSE_BATCH_COLUMNS,
}


def allocate_node_search(
    plan: SplitterPlan,
    all_row_indices: Array,
    max_features: int,
    criterion: AllocatedCriterion,
    monotonic: MonotonicState | None,
) -> NodeSearch:
    """Allocate one thread's search state. `all_row_indices` is uint32 and holds 0, 1, ..., n_rows - 1."""
    n_columns = len(plan.has_missing)
    padded_size = get_padded_size(len(all_row_indices))
    slots_per_column = 2 if plan.layout.column_types.any() else 1  # Missing values can go to either side.
    batch_columns = 1 if plan.use_sweep else min(_BATCH_COLUMNS[type(plan.inputs)], max_features)
    max_slots = slots_per_column * batch_columns
    scratch = allocate_threshold_scratch(all_row_indices, criterion, max_slots, plan.use_sweep)
    batch_columns = min(batch_columns, (len(scratch.histograms) - 1) // slots_per_column)

    splitter: Splitter
    n_words = 0
    match plan.inputs:
        case DenseInputs(ranks=ranks):
            splitter = allocate_dense_splitter(ranks, batch_columns, slots_per_column)
            max_batch_keys = len(splitter.batch_ranks)
            n_words = ranks.words.shape[1]
        case SingleThresholdInputs(matrix=matrix, category_codes=codes, is_random=is_random):
            splitter = allocate_single_threshold_splitter(matrix, codes, is_random, batch_columns)
            max_batch_keys = batch_columns * padded_size
        case SparseInputs(entries=entries, is_random=is_random):
            splitter = allocate_sparse_splitter(entries, is_random, criterion.max_channels)
            max_batch_keys = min(batch_columns, _SPARSE_ROOT_BATCH_COLUMNS) * padded_size
    return NodeSearch(
        splitter=splitter,
        columns=allocate_column_state(plan.layout),
        monotonic=monotonic,
        column_order=np.arange(n_columns, dtype=np.uint32),
        swap_indices=np.empty(n_columns, np.uint32),
        constant_ranges=np.empty((n_columns, 2), np.uint32),
        word_cache=allocate_word_cache(len(all_row_indices), n_words, max_features),
        progress=np.zeros(1, SEARCH_PROGRESS),
        best=np.zeros(1, BEST_SPLIT),
        keys=allocate_aligned_zeros((padded_size,), np.int32),
        max_batch_columns=batch_columns,
        max_batch_keys=max_batch_keys,
        scratch=scratch,
    )
