"""Selects the splitter for a fit, and converts the table to the form which that splitter reads."""

from typing import NamedTuple

import numpy as np

from fastneighbors.core.arrays import Array
from fastneighbors.core.data.table import Table
from fastneighbors.core.parallel.pool import Job
from trees.criteria import requires_sweep
from trees.data.categorical import TargetEncoder, plan_column_layout, write_category_codes
from trees.data.packed_ranks import pack_ranks
from trees.data.parameters import TreeParams
from trees.data.ranks import rank_columns
from trees.data.source import DenseSource, FeatureSource, SparseSource
from trees.model.bootstrap import RowSampler
from trees.splitting.plan import DenseInputs, SingleThresholdInputs, SparseInputs, SplitterPlan
from trees.splitting.sparse import rank_entries, supports_sparse_search

# For a smaller dense table, another splitter saves less time than it takes to compile.
_MIN_SPECIALIZED_VALUES = 1 << 16


class TrainingSpec(NamedTuple):
    """The inputs of a fit. Together with a seed, they determine a tree."""

    table: Table  # The features.
    targets: Array  # [n_outputs, n_rows]: float64 values or uint32 class indices.
    n_classes: list[int]  # For each output. 0 for regression.
    params: TreeParams  # The resolved hyperparameters.
    sampler: RowSampler  # Gives each tree's row weights.
    layout_rows: int  # The row count that determines the `ColumnLayout`, which all trees must share.


class TrainingData(NamedTuple):
    """The preprocessed inputs, which all trees of a fit share."""

    source: FeatureSource  # The feature values.
    plan: SplitterPlan  # The splitter and the data that it reads.
    all_row_indices: Array  # uint32[n_rows]: 0, 1, 2, ...
    targets: Array  # As in `TrainingSpec`.
    n_classes: list[int]  # As in `TrainingSpec`.


def prepare_training_data(
    spec: TrainingSpec, job: Job
) -> tuple[TrainingData, dict[int, TargetEncoder], Array]:
    """Return the preprocessed data, and the `encoders` and `has_missing` of its plan."""
    plan, source = select_splitter(spec, job)
    data = TrainingData(
        source=source,
        plan=plan,
        all_row_indices=np.arange(len(spec.table), dtype=np.uint32),
        targets=spec.targets,
        n_classes=spec.n_classes,
    )
    return data, plan.encoders, plan.has_missing


def select_splitter(spec: TrainingSpec, job: Job) -> tuple[SplitterPlan, FeatureSource]:
    """Select the splitter and prepare its inputs. Also return the source of the table's values.

    The first rule that applies decides:

    1. `SparseSplitter`, if `open_feature_source` reads the table as sparse.
    2. `SingleThresholdSplitter` with random thresholds, for `splitter="random"`.
    3. `SingleThresholdSplitter` with midpoints, for a large numeric table with at most two values per column.
    4. `DenseSplitter`.
    """
    source = open_feature_source(spec, job)
    if isinstance(source, SparseSource):
        inputs = SparseInputs(entries=rank_entries(source.entries), is_random=spec.params.is_random)
        has_missing = np.zeros(spec.table.n_columns, bool)
        layout = plan_column_layout(np.zeros(spec.table.n_columns, np.int64), has_missing, spec.layout_rows)
        plan = SplitterPlan(
            inputs=inputs, use_sweep=False, layout=layout, has_missing=has_missing, encoders={}
        )
        return plan, source
    if spec.params.is_random:
        return _plan_single_threshold(spec, source, job), source
    ranks, max_ranks, has_missing = rank_columns(source, job)
    is_numeric = not (spec.table.schema.count_categories().any() or has_missing.any())
    if is_numeric and _is_large_binary_table(len(ranks), max_ranks):
        del ranks  # Free them before the table is copied.
        return _plan_single_threshold(spec, source, job), source
    return _plan_dense(spec, source, ranks, max_ranks, has_missing, job), source


def open_feature_source(spec: TrainingSpec, job: Job) -> FeatureSource:
    """Open the table as sparse if it is mostly zero and `SparseSplitter` supports the fit, else as dense."""
    table = spec.table
    is_large = len(table) * table.n_columns >= _MIN_SPECIALIZED_VALUES
    can_be_sparse = table.is_sparse or (is_large and not table.schema.count_categories().any())
    # A sweep visits every row, so it cannot treat the zeros as one sum.
    if can_be_sparse and not _requires_sweep(spec, spec.params.is_random) and table.is_mostly_zero():
        entries = table.read_csr(slice(None))
        if supports_sparse_search(entries, spec.sampler.get_row_factors()):
            return SparseSource(entries)
    return DenseSource(table, job, needs_matrix=spec.params.is_random)


def _plan_dense(
    spec: TrainingSpec, source: DenseSource, ranks: Array, max_ranks: Array, has_missing: Array, job: Job
) -> SplitterPlan:
    layout = plan_column_layout(spec.table.schema.count_categories(), has_missing, spec.layout_rows)
    encoders = write_category_codes(layout, source, ranks, spec.targets, spec.sampler, job)
    for column in np.flatnonzero(layout.n_categories):
        max_ranks[column] = ranks[:, column].max()
    return SplitterPlan(
        inputs=DenseInputs(pack_ranks(ranks, max_ranks)),
        use_sweep=_requires_sweep(spec, is_single_threshold=False),
        layout=layout,
        has_missing=has_missing,
        encoders=encoders,
    )


def _plan_single_threshold(spec: TrainingSpec, source: DenseSource, job: Job) -> SplitterPlan:
    matrix = source.load_matrix(job)
    has_missing = np.isnan(matrix.min(axis=0)) if np.isnan(matrix.min()) else np.zeros(matrix.shape[1], bool)
    layout = plan_column_layout(spec.table.schema.count_categories(), has_missing, spec.layout_rows)
    # Only the pages of the categorical columns are ever committed.
    category_codes = np.zeros(matrix.shape[::-1] if layout.n_categories.any() else (0, 0), np.int32)
    encoders = write_category_codes(layout, source, category_codes.T, spec.targets, spec.sampler, job)
    return SplitterPlan(
        inputs=SingleThresholdInputs(
            matrix=matrix, category_codes=category_codes, is_random=spec.params.is_random
        ),
        use_sweep=_requires_sweep(spec, is_single_threshold=True),
        layout=layout,
        has_missing=has_missing,
        encoders=encoders,
    )


def _requires_sweep(spec: TrainingSpec, is_single_threshold: bool) -> bool:
    return requires_sweep(spec.params.criterion, len(spec.targets), is_single_threshold)


def _is_large_binary_table(n_rows: int, max_ranks: Array) -> bool:
    # On 1,000,000 x 30 binary values, midpoints took 13% less time than `DenseSplitter` for Gini, and about
    # the same for squared error. The two sum in different orders, so regression gains differ in their last
    # bits.
    return bool(n_rows * len(max_ranks) >= _MIN_SPECIALIZED_VALUES and max_ranks.max() <= 2)
