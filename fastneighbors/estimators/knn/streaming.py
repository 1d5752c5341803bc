"""Add a batch of `partial_fit` to a `KNNState`.

A batch normally extends the index with the settings unchanged. The settings are chosen again on all rows (a
refit) if they were provisional and the effective sample size has doubled, or if a column has drifted.
"""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fastneighbors.core.arrays import Array
from fastneighbors.core.columns.encodings import ALL_MISSING, NUMBERS
from fastneighbors.core.data.table import Schema, Table
from fastneighbors.core.data.targets import check_output_count, read_labels
from fastneighbors.core.parallel.pool import Job
from fastneighbors.estimators.knn.categories import remove_absent_categories
from fastneighbors.estimators.knn.drift import DriftMonitor, create_drift_monitor
from fastneighbors.estimators.knn.fitted_state import KNNState, replace_rows
from fastneighbors.estimators.knn.parameters import FitParams
from fastneighbors.estimators.knn.row_labels import concatenate_row_labels
from fastneighbors.estimators.knn.training import assign_row_weights, compute_effective_sample_size, fit_state
from fastneighbors.estimators.targets import TrainingTargets, VoteParams

# Refits for drift process at most this multiple of the training rows in total, which keeps a stream linear.
MAX_REFIT_RATIO = 12


class Batch(NamedTuple):
    """The validated arguments of one `partial_fit` call."""

    table: Table  # Its schema extends the model's schema with any new categories.
    targets: TrainingTargets  # Encoded with the batch's classes only.
    sample_weights: Array | None  # None if the user gave none.
    row_labels: Array | None  # pandas index labels. None if they equal the positions.
    group_labels: Array | None  # None if the user gave no `groups`.


def add_batch(
    state: KNNState, batch: Batch, resolve_params: Callable[[], FitParams], n_jobs: int | None
) -> KNNState:
    """Return a new state that includes `batch`. `resolve_params` is called only for a refit."""
    appended, table = _append_rows(state, batch, Job(n_jobs))
    provisional_size = appended.provisional_sample_size
    if provisional_size and compute_effective_sample_size(appended.targets) >= 2 * provisional_size:
        return _refit_state(appended, table, resolve_params(), appended.n_refit_rows)
    n_refit_rows = appended.n_refit_rows + appended.n_rows
    is_within_budget = n_refit_rows <= MAX_REFIT_RATIO * appended.n_rows
    if is_within_budget and appended.drift_monitor is not None and appended.drift_monitor.has_drift():
        return _refit_state(appended, table, resolve_params(), n_refit_rows)
    return _extend_index(appended, table, state.schema, n_jobs)


def add_declared_classes(targets: TrainingTargets, classes: Any) -> TrainingTargets:
    """Return `targets` with the `classes` argument of `partial_fit` merged into its classes."""
    if classes is None or not targets.classes:
        return targets
    outputs = [classes] if targets.is_1d else classes
    declared = TrainingTargets(
        values=np.empty((len(outputs), 0), np.uint32),
        classes=[read_labels(labels, len(labels))[0] for labels in outputs],
        is_1d=targets.is_1d,
    )
    return _concatenate_targets(targets, declared)


def _append_rows(state: KNNState, batch: Batch, job: Job) -> tuple[KNNState, Table]:
    """Return a state with the batch in everything but the index, and the batch's rows of positive weight."""
    table = batch.table
    if state.raw_batches:
        table = replace_rows(table, table.copy_matrix(job))  # Copying validates the values.
    else:
        table.check_values(job)
    n_old_rows = state.n_rows
    n_new_rows = len(table)
    new_positions = np.arange(state.n_rows_seen, state.n_rows_seen + n_new_rows)

    sample_weights = None
    if state.sample_weights is not None or batch.sample_weights is not None:
        old_weights = np.ones(n_old_rows) if state.sample_weights is None else state.sample_weights
        new_weights = np.ones(n_new_rows) if batch.sample_weights is None else batch.sample_weights
        sample_weights = np.concatenate([old_weights, new_weights])
    row_labels = None
    if state.row_labels is not None or batch.row_labels is not None:
        old_labels = state.get_all_positions() if state.row_labels is None else state.row_labels
        new_labels = new_positions if batch.row_labels is None else batch.row_labels
        row_labels = concatenate_row_labels(old_labels, new_labels)
    group_labels = _concatenate_group_labels(state.group_labels, batch.group_labels)
    targets = _concatenate_targets(state.targets, batch.targets)
    targets, retained_rows = assign_row_weights(targets, sample_weights, state.class_weight)
    positions = None
    if state.positions is not None or retained_rows is not None:
        positions = np.concatenate([state.get_all_positions(), new_positions])

    if retained_rows is not None:
        assert positions is not None
        # All old rows have a positive weight, so only rows of the batch are dropped.
        table = table.select_rows(retained_rows[n_old_rows:] - n_old_rows)
        table = remove_absent_categories(table, job, state.schema)
        table = replace_rows(table, table.copy_matrix(job))
        targets = targets.select_rows(retained_rows)
        positions = positions[retained_rows]
        sample_weights = None if sample_weights is None else sample_weights[retained_rows]
        row_labels = None if row_labels is None else row_labels[retained_rows]
        group_labels = None if group_labels is None else group_labels[retained_rows]

    appended = replace(
        state,
        schema=table.schema,
        targets=targets,
        vote_params=_update_smoothing(state.vote_params, targets),
        sample_weights=sample_weights,
        positions=positions,
        n_rows_seen=state.n_rows_seen + n_new_rows,
        raw_batches=(*state.raw_batches, table.parts[0]) if state.raw_batches else (),
        row_labels=row_labels,
        group_labels=group_labels,
        drift_monitor=_get_drift_monitor(state, table, job).add_rows(table) if state.raw_batches else None,
    )
    return appended, table


def _concatenate_group_labels(old: Array | None, new: Array | None) -> Array | None:
    if old is not None and new is not None:
        return concatenate_row_labels(old, new)
    if old is None and new is None:
        return None
    raise ValueError(
        "groups must be passed with every batch or with none, because a row without a group could validate "
        f"the rows of its own group. The earlier rows have {'no ' if old is None else ''}groups."
    )


def _extend_index(state: KNNState, table: Table, previous_schema: Schema, n_jobs: int | None) -> KNNState:
    """Return a state whose index also holds `table`, the rows that `_append_rows` returned."""
    transformer = state.transformer.extend_categories(table.schema)
    if previous_schema.count_all_missing_columns():
        # A column that has just received a type has no scale until the next refit.
        new_encodings = table.schema.encodings or (NUMBERS,) * table.n_columns
        encodings = zip(previous_schema.encodings or (), new_encodings, strict=True)
        newly_typed_columns = [
            column for column, (old, new) in enumerate(encodings) if old == ALL_MISSING and new != ALL_MISSING
        ]
        transformer = transformer.ignore_values(newly_typed_columns)
    if transformer.preserves_category_vectors(state.transformer):
        index = copy.copy(state.index)  # Concurrent readers keep the old index.
        index.add_rows(transformer.transform_table(table), n_jobs)
        return replace(state, transformer=transformer, index=index)
    raw_table = state.make_raw_table(table)
    index = state.index_settings.build_index(transformer, raw_table, n_jobs)
    return replace(state, transformer=transformer, index=index, raw_batches=tuple(raw_table.parts))


def _refit_state(state: KNNState, template: Table, params: FitParams, n_refit_rows: int) -> KNNState:
    """Choose the settings again on all rows of `state`, which have the columns of `template`."""
    refitted = fit_state(
        state.make_raw_table(template),
        state.targets,
        state.sample_weights,
        state.group_labels,
        params,
        is_stream=True,
        allow_provisional=state.provisional_sample_size > 0,
    )
    positions = state.positions
    row_labels = state.row_labels
    # The positions in `refitted` refer to its input rows, so they are ids in `state`.
    if (old_ids := refitted.positions) is not None:
        positions = state.get_positions(old_ids)
        row_labels = None if row_labels is None else row_labels[old_ids]
    return replace(
        refitted,
        positions=positions,
        row_labels=row_labels,
        n_rows_seen=state.n_rows_seen,
        n_refit_rows=n_refit_rows,
    )


def _get_drift_monitor(state: KNNState, template: Table, job: Job) -> DriftMonitor:
    """Return the monitor of all rows in `state`, which is computed if it was just fitted or loaded."""
    if state.drift_monitor is not None:
        return state.drift_monitor
    rows = state.raw_batches[0] if len(state.raw_batches) == 1 else np.concatenate(state.raw_batches)
    monitor = create_drift_monitor(replace_rows(template, rows[: state.n_baseline_rows]), job)
    return monitor.add_rows(replace_rows(template, rows[state.n_baseline_rows :]))


def _update_smoothing(params: VoteParams, targets: TrainingTargets) -> VoteParams:
    """Return `params` with a smoothing that covers every class that has a row in `targets`."""
    # Recomputing reads all targets, so skip it unless a class may have received its first row.
    outputs = zip(params.smoothing, targets.classes or (), strict=False)
    if all(np.count_nonzero(smoothing.offsets) >= len(labels) for smoothing, labels in outputs):
        return params
    return params._replace(smoothing=targets.make_smoothing(output.fraction for output in params.smoothing))


def _concatenate_targets(old: TrainingTargets, new: TrainingTargets) -> TrainingTargets:
    """Return the rows of both, without row weights, encoded with the union of their classes."""
    check_output_count(new.n_outputs, old.n_outputs)
    values = np.concatenate([old.values, new.values], axis=1)
    if not old.classes or not new.classes:
        return TrainingTargets(values=values, classes=old.classes, is_1d=old.is_1d)
    merged_classes = []
    for codes, old_classes, new_classes in zip(values, old.classes, new.classes, strict=True):
        classes, old_code_map, new_code_map = _merge_classes(old_classes, new_classes)
        merged_classes.append(classes)
        if old_code_map is not None:
            codes[: old.n_rows] = old_code_map[codes[: old.n_rows]]
        codes[old.n_rows :] = new_code_map[codes[old.n_rows :]]
    return TrainingTargets(values=values, classes=merged_classes, is_1d=old.is_1d)


def _merge_classes(old_classes: Array, new_classes: Array) -> tuple[Array, Array | None, Array]:
    """Return the sorted union of two sorted arrays of labels, and the index in it of each label of each.

    If there is no new class, the union is `old_classes` and its indices are None.
    """
    has_same_kind = old_classes.dtype.kind == new_classes.dtype.kind
    if has_same_kind and old_classes.dtype.kind != "O":
        # Known labels need no validation, which takes time for every class.
        indices = old_classes.searchsorted(new_classes)
        if (old_classes.take(indices, mode="clip") == new_classes).all():
            return old_classes, None, indices
    labels = np.concatenate([old_classes, new_classes], dtype=None if has_same_kind else object)
    classes, indices = read_labels(labels, len(labels))
    n_old_classes = len(old_classes)
    if len(classes) == n_old_classes:
        return old_classes, None, indices[n_old_classes:]
    return classes, indices[:n_old_classes], indices[n_old_classes:]
