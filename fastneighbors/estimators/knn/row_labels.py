"""Read and store the pandas index labels by which `explain` identifies rows."""

from typing import Any

import numpy as np
from narwhals.dependencies import is_pandas_dataframe, is_pandas_series

from fastneighbors.core.arrays import Array
from fastneighbors.core.serialization.json_codec import is_serializable


def read_row_labels(X: Any, first_position: int = 0) -> Array | None:
    """Return a copy of the index of `X`, or None if it has none or it counts up from `first_position`."""
    if not (is_pandas_dataframe(X) or is_pandas_series(X)):
        return None
    # An extension dtype would turn integers into floats if one label is missing.
    labels = X.index.to_numpy(None if isinstance(X.index.dtype, np.dtype) else object, copy=True)
    is_positional = labels.dtype.kind in "iu" and np.array_equal(
        labels, first_position + np.arange(len(labels))
    )
    return None if is_positional else labels


def concatenate_row_labels(first: Array, second: Array) -> Array:
    """Concatenate without NumPy's type promotion, which would turn integer labels into floats."""
    if first.dtype == second.dtype:
        return np.concatenate([first, second])
    return np.concatenate([_convert_to_objects(first), _convert_to_objects(second)])


def serialize_row_labels(labels: Array) -> Array:
    """Replace each label of a type that a model file cannot hold with its text."""
    if labels.dtype.kind != "O":
        return labels
    return np.fromiter(map(_serialize_label, labels), object, len(labels))


def format_row_label(label: object) -> str:
    """Return the text that an explanation prints for `label`."""
    return str(_convert_to_objects(np.array([label]))[0] if isinstance(label, np.datetime64) else label)


def _serialize_label(label: object) -> object:
    if not is_serializable(label):
        return str(label)
    # The file would store each NumPy scalar as a separate array.
    return label.item() if isinstance(label, np.generic) and label.dtype.kind not in "Mm" else label


def _convert_to_objects(labels: Array) -> Array:
    """Return `labels` as an object array."""
    # NumPy converts nanosecond times to integers, so truncate them to microseconds first.
    if labels.dtype.kind in "Mm":
        labels = labels.astype(f"{labels.dtype.kind}8[us]")
    return labels.astype(object, copy=False)
