"""Convert a `KNNState` to and from the contents of a model file.

The string keys belong to the file format, and must not change when a field is renamed.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from fastneighbors.core.algorithms.stored_values import STORED_DTYPES, narrow_values
from fastneighbors.core.arrays import Array
from fastneighbors.core.data.groups import read_group_labels
from fastneighbors.core.data.table import MAX_SQUARABLE, InputConstraints, Schema, Table
from fastneighbors.core.serialization.reader import FieldReader
from fastneighbors.estimators.knn.fitted_state import KNNState
from fastneighbors.estimators.knn.preprocessing import SCALES, CategoryEncoder, FeatureTransformer
from fastneighbors.estimators.knn.row_labels import serialize_row_labels
from fastneighbors.estimators.knn.tuning.cross_validation import ValidationResult
from fastneighbors.estimators.knn.tuning.index_settings import IndexSettings
from fastneighbors.estimators.knn.tuning.validation_curve import ValidationCurve
from fastneighbors.estimators.serialization import (
    deserialize_targets,
    deserialize_training_index,
    serialize_targets,
)
from fastneighbors.estimators.targets import WEIGHT_NAMES, TrainingTargets, VoteParams
from fastneighbors.index.serialization import deserialize_whitening, serialize_whitening
from fastneighbors.metrics.metric import DISTANCE_KERNELS

_RAW_ROW_CONSTRAINTS = InputConstraints(MAX_SQUARABLE, allows_any_column_type=True, allows_sparse=False)


def serialize_state(state: KNNState, n_jobs: int | None) -> dict[str, Any]:
    """Return everything in `state` except its schema, which `TableEstimator.save` writes."""
    raw_rows = narrow_values(np.concatenate(state.raw_batches)) if state.raw_batches else None
    source = _transform_raw_rows(raw_rows, state.transformer, state.schema)
    return {
        "k": int(state.vote_params.k),
        "weights": state.vote_params.weights,
        "settings": _serialize_index_settings(state.index_settings),
        "embedding": _serialize_transformer(state.transformer),
        "index": state.index.serialize_state(n_jobs, source=source),
        "voters": serialize_targets(state.targets),
        "sample_weights": state.sample_weights,
        "class_weight": state.class_weight,
        "training_rows": state.positions,
        "n_seen": int(state.n_rows_seen),
        "n_tentative": int(state.provisional_sample_size),
        "encoded": raw_rows,
        "smoothing": [output.fraction for output in state.vote_params.smoothing] or None,
        "row_labels": None if state.row_labels is None else serialize_row_labels(state.row_labels),
        "group_labels": state.group_labels,
        "n_baseline_rows": int(state.n_baseline_rows),
        "n_refit_rows": int(state.n_refit_rows),
        "validation": None if state.validation is None else _serialize_validation(state.validation),
    }


def deserialize_state(
    reader: FieldReader, schema: Schema, is_classifier: bool, n_jobs: int | None
) -> KNNState:
    """Validate and read what `serialize_state` returned, in any version of the file format."""
    transformer = _deserialize_transformer(reader["embedding"], schema)
    raw_rows = reader["encoded"].read_optional(_deserialize_raw_rows, transformer, schema)
    source = _transform_raw_rows(raw_rows, transformer, schema)
    index = deserialize_training_index(reader["index"], transformer.n_output_columns, n_jobs, source)
    n_rows = len(index)
    reader["encoded"].check_condition(raw_rows is None or len(raw_rows) == n_rows, f"have {n_rows} rows")
    n_rows_seen = reader["n_seen"].read_int(n_rows)
    targets = deserialize_targets(reader["voters"], n_rows, is_classifier)
    vote_params = _deserialize_vote_params(reader, targets)
    provisional_sample_size = reader["n_tentative"].read_int()
    if transformer.category_encoders or provisional_sample_size or schema.count_all_missing_columns():
        reader["encoded"].check_condition(raw_rows is not None, "hold the training rows")
    state = KNNState(
        schema=schema,
        index_settings=_deserialize_index_settings(reader["settings"]),
        transformer=transformer,
        index=index,
        targets=targets,
        vote_params=vote_params,
        validation=reader["validation"].read_optional(_deserialize_validation, vote_params),
        sample_weights=reader["sample_weights"].read_optional(
            FieldReader.read_floats, (n_rows,), 0, MAX_SQUARABLE
        ),
        class_weight=reader["class_weight"].read_value(),
        positions=reader["training_rows"].read_optional(FieldReader.read_ints, (n_rows,), 0, n_rows_seen - 1),
        n_rows_seen=n_rows_seen,
        raw_batches=() if raw_rows is None else (index.share_rows(raw_rows),),
        provisional_sample_size=provisional_sample_size,
        n_baseline_rows=n_rows,
    )
    if reader.version < 2:
        return state
    return replace(
        state,
        n_baseline_rows=reader["n_baseline_rows"].read_int(1, n_rows),
        n_refit_rows=reader["n_refit_rows"].read_int(),
        row_labels=reader["row_labels"].read_optional(FieldReader.read_array, (n_rows,)),
        group_labels=reader["group_labels"].read_optional(_deserialize_group_labels, n_rows),
    )


def _deserialize_group_labels(reader: FieldReader, n_rows: int) -> Array:
    return read_group_labels(reader.read_array((n_rows,)), n_rows)


def _deserialize_vote_params(reader: FieldReader, targets: TrainingTargets) -> VoteParams:
    fractions = []
    if reader.version >= 2:
        items = reader["smoothing"].read_optional(FieldReader.read_list, len(targets.classes or ()))
        fractions = [item.read_float(0, 1) for item in items or ()]
    return VoteParams(
        k=reader["k"].read_int(1, targets.n_rows),
        weights=reader["weights"].read_choice(WEIGHT_NAMES),
        smoothing=targets.make_smoothing(fractions),
    )


def _serialize_index_settings(settings: IndexSettings) -> dict[str, Any]:
    return {
        "metric": settings.metric,
        "p": settings.p,
        "backend": settings.backend,
        "recall": settings.recall,
        "seed": settings.seed,
    }


def _deserialize_index_settings(reader: FieldReader) -> IndexSettings:
    return IndexSettings(
        metric=reader["metric"].read_choice(DISTANCE_KERNELS),
        p=reader["p"].read_value(),
        backend=reader["backend"].read_value(),
        recall=reader["recall"].read_value(),
        seed=reader["seed"].read_int(0, 2**32 - 1),
    )


def _serialize_transformer(transformer: FeatureTransformer) -> dict[str, Any]:
    return {
        "scale": transformer.scale,
        "numbers": transformer.numeric_columns,
        "fills": transformer.fill_values,
        "centres": transformer.centers,
        "factors": transformer.factors,
        "flagged": transformer.indicator_columns,
        "flag_sizes": transformer.indicator_scales,
        "categories": [_serialize_category_encoder(encoder) for encoder in transformer.category_encoders],
        "whitening": serialize_whitening(transformer.whitening),
    }


def _deserialize_transformer(reader: FieldReader, schema: Schema) -> FeatureTransformer:
    numeric_columns = reader["numbers"].read_increasing_ints(0, schema.n_columns - 1)
    indicator_columns = reader["flagged"].read_increasing_ints(0, schema.n_columns - 1)
    # Without encodings, `n_columns` is an unchecked number from the file, so no array of that size is made.
    category_counts = schema.count_categories() if schema.encodings else np.empty(0, np.int64)
    return FeatureTransformer(
        scale=reader["scale"].read_choice(SCALES),
        numeric_columns=numeric_columns,
        fill_values=reader["fills"].read_floats(numeric_columns.shape),
        centers=reader["centres"].read_floats(numeric_columns.shape),
        factors=reader["factors"].read_floats(numeric_columns.shape),
        indicator_columns=indicator_columns,
        indicator_scales=reader["flag_sizes"].read_floats(indicator_columns.shape),
        category_encoders=tuple(
            _deserialize_category_encoder(item, category_counts) for item in reader["categories"].read_list()
        ),
        whitening=reader["whitening"].read_optional(deserialize_whitening, len(numeric_columns)),
    )


def _serialize_category_encoder(encoder: CategoryEncoder) -> dict[str, Any]:
    return {
        "column": encoder.column,
        "weight": encoder.weight,
        "has_gaps": encoder.has_missing,
        "points": encoder.vectors,
    }


def _deserialize_category_encoder(reader: FieldReader, category_counts: Array) -> CategoryEncoder:
    column = reader["column"].read_int(0, len(category_counts) - 1)
    n_categories = int(category_counts[column])
    reader["column"].check_condition(n_categories, "be a categorical column")
    return CategoryEncoder(
        column=column,
        weight=reader["weight"].read_float(),
        has_missing=reader["has_gaps"].read_bool(),
        vectors=reader["points"].read_floats((1 + n_categories, None)),
    )


def _transform_raw_rows(
    raw_rows: Array | None, transformer: FeatureTransformer, schema: Schema
) -> Table | None:
    """Return the table from which the index's rows can be computed again, if the model keeps one."""
    if raw_rows is None:
        return None
    dtype = np.promote_types(raw_rows.dtype, np.float32)
    return transformer.transform_table(Table([raw_rows], schema, "X", _RAW_ROW_CONSTRAINTS, dtype))


def _deserialize_raw_rows(reader: FieldReader, transformer: FeatureTransformer, schema: Schema) -> Array:
    rows = reader.read_array((None, schema.n_columns), *STORED_DTYPES)
    for encoder in transformer.category_encoders:
        n_categories = len(encoder.vectors) - 1
        reader.check_range(np.fmax(rows[:, encoder.column], -1.0), -1, n_categories - 1)  # NaN becomes -1.
    return rows


def _serialize_validation(validation: ValidationResult) -> dict[str, Any]:
    curve = validation.curve
    return {
        "merits": validation.paired_scores,
        "score": float(validation.score),
        "has_skill": bool(validation.has_skill),
        "tied_share": float(validation.tie_fraction),
        "scoring": curve.scoring,
        "n_neighbors": curve.n_neighbors,
        "curves": [{"weights": name, "scores": scores} for name, scores in curve.scores.items()],
    }


def _deserialize_validation(reader: FieldReader, vote_params: VoteParams) -> ValidationResult:
    k_values = reader["n_neighbors"].read_increasing_ints(1, 2**31)
    scores = {
        item["weights"].read_string(): item["scores"].read_array(k_values.shape, np.float64)
        for item in reader["curves"].read_list()
    }
    return ValidationResult(
        vote_params=vote_params,
        paired_scores=reader["merits"].read_array((None,), np.float64),
        score=reader["score"].read_value(float),
        has_skill=reader["has_skill"].read_bool(),
        tie_fraction=reader["tied_share"].read_value(float),
        curve=ValidationCurve(n_neighbors=k_values, scores=scores, scoring=reader["scoring"].read_string()),
    )
