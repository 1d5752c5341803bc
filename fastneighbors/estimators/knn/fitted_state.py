"""The immutable state of a fitted KNN estimator."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastneighbors.core.arrays import Array
from fastneighbors.core.data.table import Schema, Table
from fastneighbors.estimators.knn.drift import DriftMonitor
from fastneighbors.estimators.knn.preprocessing import FeatureTransformer
from fastneighbors.estimators.knn.tuning.cross_validation import ValidationResult
from fastneighbors.estimators.knn.tuning.index_settings import IndexSettings
from fastneighbors.estimators.targets import TrainingTargets, VoteParams
from fastneighbors.index.dense_index import DenseIndex


@dataclass(frozen=True)
class KNNState:
    """Everything that `fit` and `partial_fit` learn. Arrays with one element per row are indexed by id.

    A row's id is its number in `index`. Its position is its number among all rows that the user has passed.
    The two differ if rows of weight 0 were dropped, or if the rows were shuffled.
    """

    schema: Schema  # The input columns.
    index_settings: IndexSettings  # For rebuilding `index`.
    transformer: FeatureTransformer  # Maps input rows to the space of `index`.
    index: DenseIndex  # Of the transformed training rows.
    targets: TrainingTargets  # With row weights that combine `sample_weights` and `class_weight`.
    vote_params: VoteParams  # The chosen k, weighting and smoothing.
    validation: ValidationResult | None  # None if the fit had nothing to choose.
    sample_weights: Array | None  # As the user gave them.
    class_weight: Any  # The estimator's parameter at the time of the fit.
    positions: Array | None  # Of each row. None if they equal the ids.
    n_rows_seen: int  # All rows that the user has passed, including the dropped ones.
    # The rows before `transformer`, in any stored dtype. Empty if no refit can need them.
    raw_batches: tuple[Array, ...]
    # If the settings are provisional, the effective sample size that they were chosen on. Otherwise 0.
    provisional_sample_size: int
    n_baseline_rows: int  # The settings were chosen on this many leading rows.
    n_refit_rows: int = 0  # Total rows that refits for drift have processed.
    row_labels: Array | None = None  # pandas index labels. None if they equal the positions.
    group_labels: Array | None = None  # The user's `groups`, which later batches may share.
    drift_monitor: DriftMonitor | None = None  # Derived from `raw_batches` by the first added batch.

    @property
    def n_rows(self) -> int:
        return self.targets.n_rows

    def get_positions(self, ids: Array) -> Array:
        return ids if self.positions is None else self.positions[ids]

    def get_all_positions(self) -> Array:
        return np.arange(self.n_rows) if self.positions is None else self.positions

    def get_row_labels(self, ids: Array) -> Array:
        return self.get_positions(ids) if self.row_labels is None else self.row_labels[ids]

    def make_raw_table(self, template: Table) -> Table:
        """Return a copy of all rows before the transform, as a table with the columns of `template`."""
        return replace_rows(template, np.concatenate(self.raw_batches))


def replace_rows(table: Table, rows: Array) -> Table:
    """Return a table with the columns of `table` that holds the matrix `rows`."""
    return replace(table, parts=[rows], dtype=np.promote_types(rows.dtype, np.float32))
