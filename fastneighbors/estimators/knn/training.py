"""Fit a `KNNState` to a table: weight the rows, choose the settings, and build the index."""

from dataclasses import replace
from typing import Any

import numpy as np

from fastneighbors.contrast import MAX_SUFFICIENT_RATIO, measure_contrast
from fastneighbors.core.arrays import Array
from fastneighbors.core.data.class_weights import apply_class_weight
from fastneighbors.core.data.duplicates import find_duplicate_groups
from fastneighbors.core.data.groups import encode_groups
from fastneighbors.core.data.table import Schema, Table
from fastneighbors.core.parallel.pool import Job
from fastneighbors.core.user_warnings import warn_user
from fastneighbors.estimators.knn.categories import discard_columns, remove_absent_categories
from fastneighbors.estimators.knn.drift import has_low_variance_column
from fastneighbors.estimators.knn.fitted_state import KNNState
from fastneighbors.estimators.knn.parameters import FitParams
from fastneighbors.estimators.knn.tuning.cross_validation import ValidationResult, evaluate_candidates
from fastneighbors.estimators.knn.tuning.groups import find_validation_neighbors, has_several_groups
from fastneighbors.estimators.knn.tuning.index_settings import IndexSettings
from fastneighbors.estimators.knn.tuning.sampling import MAX_VALIDATION_ROWS, sample_rows
from fastneighbors.estimators.knn.tuning.scoring import Scoring
from fastneighbors.estimators.knn.tuning.tuner import Tuner, TuningResult
from fastneighbors.estimators.targets import TrainingTargets, VoteParams
from fastneighbors.index.validation import check_k

_MIN_EFFECTIVE_SAMPLE_SIZE = 50  # A stream's settings are provisional if they were chosen on fewer rows.
_IDENTIFIER_FRACTION = 0.9  # A column with more categories per row than this identifies the rows.
_MIN_CONTRAST_DIMENSION = 16  # With fewer rows or columns, a low contrast is not due to high dimensionality.


def fit_state(
    table: Table,
    targets: TrainingTargets,
    sample_weights: Array | None,
    group_labels: Array | None,
    params: FitParams,
    *,
    is_stream: bool,
    allow_provisional: bool,
) -> KNNState:
    """Choose the settings and index the rows of `table` whose weight is positive.

    `is_stream` means that more rows are expected. With `allow_provisional`, settings that the rows do not
    determine reliably are marked as provisional, so that `partial_fit` chooses them again.
    """
    table.check_dense_size()
    targets, positions = assign_row_weights(targets, sample_weights, params.class_weight)
    n_rows = len(table) if positions is None else len(positions)
    k = None if params.k is None else check_k(params.k, n_rows, "sample(s)", "n_neighbors")
    with Job(params.n_jobs, "Fitting", 1) as job:
        tuner = Tuner(
            table=table,
            targets=targets,
            sample_weights=sample_weights,
            scales=params.scales,
            k=k,
            weightings=params.weightings,
            scoring=params.scoring,
            index_settings=params.index_settings,
            job=job,
            groups=None if group_labels is None else encode_groups(group_labels),
        )
        if positions is not None:
            tuner = tuner.select_rows(positions)
            tuner = replace(tuner, table=remove_absent_categories(tuner.table, job))
        schema = tuner.table.schema
        if params.requires_validation and n_rows > 1 and has_several_groups(tuner.groups):
            tuner, result, permutation = tuner.tune_settings()
            if permutation is not None:
                positions = permutation if positions is None else positions[permutation]
        else:
            result = tuner.fit_without_validation()

        # A later batch can change a categorical encoding, give an all-missing column a type, or show drift.
        is_data_dependent = _has_data_dependent_settings(params, schema)
        needs_raw_rows = (
            result.transformer.category_encoders
            or schema.count_all_missing_columns()
            or (is_data_dependent and (is_stream or has_low_variance_column(tuner.table, job)))
        )
        raw_batches = (tuner.table.copy_matrix(job),) if needs_raw_rows else ()

    validation = result.validation
    sample_size = compute_effective_sample_size(tuner.targets)
    lacks_skill = params.requires_validation and not (validation and validation.has_skill)
    is_unreliable = sample_size < _MIN_EFFECTIVE_SAMPLE_SIZE or lacks_skill
    is_provisional = allow_provisional and is_data_dependent and is_unreliable
    if not is_provisional:
        _warn_if_contrast_is_lost(result, params.index_settings, params.n_jobs)
        schema = _discard_ignored_categories(schema, result, raw_batches)
    if group_labels is not None and positions is not None:
        group_labels = group_labels[positions]
    return KNNState(
        schema=schema,
        index_settings=params.index_settings,
        transformer=result.transformer,
        index=result.dense_index,
        targets=tuner.targets,
        vote_params=validation.vote_params if validation else VoteParams(k or 1, params.weightings[0]),
        validation=validation,
        sample_weights=tuner.sample_weights,
        class_weight=params.class_weight,
        positions=positions,
        n_rows_seen=len(table),
        raw_batches=tuple(map(result.dense_index.share_rows, raw_batches)),
        provisional_sample_size=sample_size if is_provisional else 0,
        n_baseline_rows=n_rows,
        group_labels=group_labels,
    )


def validate_state(state: KNNState, scoring: Scoring, n_jobs: int | None) -> ValidationResult | None:
    """Validate the settings of a fit that had nothing to choose. Return None for one row or group."""
    groups = None if state.group_labels is None else encode_groups(state.group_labels)
    if state.n_rows == 1 or not has_several_groups(groups):
        return None
    job = Job(n_jobs)
    rows = sample_rows(state.n_rows, MAX_VALIDATION_ROWS, state.index_settings.seed)
    if groups is None:
        groups = find_duplicate_groups(state.index.get_transformed_rows(), state.targets.values, job)
    return evaluate_candidates(
        neighbors=find_validation_neighbors(state.index, rows, state.vote_params.k, groups, n_jobs),
        targets=state.targets,
        rows=rows,
        candidates=[state.vote_params],
        scoring=scoring,
        sample_weights=None if state.sample_weights is None else state.sample_weights[rows],
        job=job,
    )


def assign_row_weights(
    targets: TrainingTargets, sample_weights: Array | None, class_weight: Any
) -> tuple[TrainingTargets, Array | None]:
    """Return `targets` with row weights, and the indices of the rows of positive weight unless all are."""
    weights = apply_class_weight(class_weight, targets.classes or [], targets.values, sample_weights)
    if weights is None:
        return targets if targets.row_weights is None else replace(targets, row_weights=None), None
    retained_rows = None if weights.all() else np.flatnonzero(weights)
    return replace(targets, row_weights=weights / weights.max()), retained_rows


def compute_effective_sample_size(targets: TrainingTargets) -> int:
    """Return the number of rows, excluding the largest class of a classifier, but at least 1."""
    n_majority_rows = int(np.bincount(targets.values[0]).max()) if targets.classes else 0
    return max(1, targets.n_rows - n_majority_rows)


def _has_data_dependent_settings(params: FitParams, schema: Schema) -> bool:
    """Return whether a fit on other rows could choose another vote or define another distance."""
    return (
        params.requires_validation
        or params.scales != (None,)
        or params.index_settings.metric == "mahalanobis"
        or bool(schema.get_time_mask().any())
    )


def _discard_ignored_categories(
    schema: Schema, result: TuningResult, raw_batches: tuple[Array, ...]
) -> Schema:
    """Return `schema` without the categories that neither prediction nor a refit on `raw_batches` can use.

    The codes of those categories are overwritten in `raw_batches`.
    """
    max_retained_categories = _IDENTIFIER_FRACTION * len(result.dense_index) if raw_batches else 0
    is_ignored = ~result.transformer.get_used_columns(schema.n_columns)
    is_discarded = is_ignored & (schema.count_categories() > max_retained_categories)
    for rows in raw_batches:
        rows[:, is_discarded] = np.nan
    return discard_columns(schema, is_discarded)


def _warn_if_contrast_is_lost(result: TuningResult, settings: IndexSettings, n_jobs: int | None) -> None:
    """Warn if validation shows no skill and all rows are at nearly the same distance from each other."""
    if not result.validation or result.validation.has_skill or settings.metric == "inner_product":
        return
    if min(result.transformer.n_output_columns, len(result.dense_index)) < _MIN_CONTRAST_DIMENSION:
        return
    ratio = measure_contrast(result.dense_index, settings.seed, n_jobs).ratio
    if ratio > MAX_SUFFICIENT_RATIO:
        warn_user(
            f"Neighbor contrast is lost: the distance to a row's nearest neighbor is {ratio:.0%} of the "
            "distance to the farthest row, and the validation score is no better than a constant prediction. "
            "Try fewer columns, PCA, more rows, or a random forest."
        )
