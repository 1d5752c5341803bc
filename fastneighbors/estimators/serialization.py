"""Serialize the targets and the index, which both families of estimators store.

The string keys belong to the file format, and must not change when a field is renamed.
"""

from typing import Any

import numpy as np

from fastneighbors.core.arrays import downcast_integers
from fastneighbors.core.data.table import MAX_SQUARABLE, Table
from fastneighbors.core.serialization.reader import FieldReader
from fastneighbors.core.serialization.schema import deserialize_classes
from fastneighbors.estimators.targets import TrainingTargets
from fastneighbors.index.dense_index import DenseIndex


def serialize_targets(targets: TrainingTargets) -> dict[str, Any]:
    return {
        "classes": targets.classes,
        "targets": downcast_integers(targets.values) if targets.classes else targets.values,
        "is_flat": targets.is_1d,
        "weights": targets.row_weights,
    }


def deserialize_targets(reader: FieldReader, n_rows: int, is_classifier: bool) -> TrainingTargets:
    classes = deserialize_classes(reader["classes"]) if is_classifier else None
    if classes:
        values = reader["targets"].read_ints((len(classes), n_rows), 0, 2**32 - 1, np.uint32)
        for labels, codes in zip(classes, values, strict=True):
            reader["targets"].check_range(codes, 0, len(labels) - 1)
    else:
        values = reader["targets"].read_floats((None, n_rows), -MAX_SQUARABLE, MAX_SQUARABLE)
        reader["targets"].check_condition(len(values), "have at least one output")
    return TrainingTargets(
        values=values,
        classes=classes,
        is_1d=reader["is_flat"].read_bool(),
        row_weights=reader["weights"].read_optional(FieldReader.read_floats, (n_rows,), 0, 1),
    )


def deserialize_training_index(
    reader: FieldReader, n_columns: int, n_jobs: int | None, source: Table | None = None
) -> DenseIndex:
    """Read an index whose ids must be consecutive from 0, because an estimator looks targets up by id."""
    index = DenseIndex.deserialize_state(reader, n_columns, n_jobs, source)
    reader.check_condition(0 < len(index) == index.next_id, "have a row for each id")
    return index
