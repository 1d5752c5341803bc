"""Read a column that holds a vector in each row, such as an embedding, as a matrix."""

from typing import Any

import narwhals as nw
import numpy as np

from fastneighbors.core.arrays import Array
from fastneighbors.core.columns.reading import is_missing
from fastneighbors.core.data.column_labels import format_label


def make_element_label(label: Any, index: int) -> str:
    """Return the label of the column that holds element `index` of the vectors in column `label`."""
    return f"{format_label(label)}[{index}]"


def read_vectors(column: Array | nw.Series[Any], column_name: str, expected_width: int = 0) -> Array | None:
    """Return a matrix with one row for each vector, or None if `column` does not hold vectors of numbers.

    A missing vector becomes a row of NaN. `expected_width` is the width in training, or 0 if it is unknown.
    """
    if isinstance(column, np.ndarray) and column.ndim > 1:
        if column.ndim > 2:
            raise ValueError(
                f"{column_name} has shape {column.shape}. Reshape it with .reshape({len(column)}, -1)."
            )
        _check_widths(np.array(column.shape[1:]), expected_width, column_name)
        return column
    if not len(column) and isinstance(column.dtype, nw.Array):
        expected_width = expected_width or column.dtype.size
    if (flattened := _flatten_vectors(column)) is None:
        return None
    is_present, widths, values = flattened
    if not len(widths):
        return np.full((len(column), expected_width), np.nan, np.float32) if expected_width else None
    _check_widths(widths, expected_width, column_name)
    vectors = values.reshape(len(widths), widths[0])
    if is_present.all():
        return vectors
    matrix = np.full((len(column), widths[0]), np.nan, np.result_type(vectors, np.float32))
    matrix[is_present] = vectors
    return matrix


def _check_widths(widths: Array, expected_width: int, column_name: str) -> None:
    if widths.min() != widths.max() or not widths[0]:
        raise ValueError(
            f"{column_name} holds nested values of lengths from {widths.min()} to {widths.max()}, but "
            "vectors must all have the same positive length. Pad them to one length, or drop the column."
        )
    if expected_width and widths[0] != expected_width:
        raise ValueError(
            f"{column_name} holds vectors of length {widths[0]}, but in training their length was "
            f"{expected_width}."
        )


def _flatten_vectors(column: Array | nw.Series[Any]) -> tuple[Array, Array, Array] | None:
    """Return the mask of rows that hold a vector, the length of each vector, and their joined values."""
    if isinstance(column, np.ndarray):
        return _flatten_cells(column) if column.dtype.kind == "O" or np.all(column != column) else None
    dtype = column.dtype
    if not isinstance(dtype, nw.List | nw.Array):
        if dtype == nw.Object or _has_object_dtype(column) or column.null_count() == len(column):
            return _flatten_cells(np.fromiter(column.to_list(), object, len(column)))
        return None
    has_numbers = dtype.inner.is_numeric() or dtype.inner == nw.Boolean
    if column.null_count() < len(column) and (not has_numbers or len(getattr(dtype, "shape", ())) > 1):
        return None
    if column.implementation.is_polars():
        vectors = column.to_native().drop_nulls()
        widths = (vectors.list if isinstance(dtype, nw.List) else vectors.arr).len().to_numpy()
        values = vectors.explode().to_numpy()
    else:
        vectors = column.to_arrow().drop_null()
        widths = vectors.value_lengths().to_numpy()
        values = vectors.flatten().to_numpy(zero_copy_only=False)
    return ~column.is_null().to_numpy(), widths, values


def _has_object_dtype(series: nw.Series[Any]) -> bool:
    """narwhals reports a pandas object column as text if its first values are all missing."""
    return series.implementation.is_pandas() and series.to_native().dtype == object


def _flatten_cells(cells: Array) -> tuple[Array, Array, Array] | None:
    is_present = np.zeros(len(cells), bool)
    for row, cell in enumerate(cells):
        if isinstance(cell, list | tuple) or (isinstance(cell, np.ndarray) and cell.ndim == 1):
            is_present[row] = True
        elif isinstance(cell, np.ndarray) or not is_missing(cell):
            return None
    vectors = cells[is_present].tolist()
    try:
        values = np.concatenate(vectors) if vectors else np.empty(0)
    except ValueError:  # The vectors hold nested values themselves.
        return None
    if values.ndim != 1 or values.dtype.kind not in "biufO":
        return None
    return is_present, np.fromiter(map(len, vectors), np.int64, len(vectors)), values
