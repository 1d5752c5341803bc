"""Encodes a table of one row cell by cell, since the fixed cost of each column would dominate its latency.

The cells go through the same parsers and lookups as columns do. Anything invalid or unusual is left to the
code for columns, which therefore raises every error.
"""

import datetime as dt
from typing import Any

import narwhals as nw
import numpy as np

from fastneighbors.core.arrays import Array
from fastneighbors.core.columns.encodings import NUMBERS
from fastneighbors.core.columns.reading import read_cell
from fastneighbors.core.data.column_labels import match_labels
from fastneighbors.core.data.containers import ColumnList, Container
from fastneighbors.core.data.conversion import convert_cells
from fastneighbors.core.data.sources import convert_uniform_frame
from fastneighbors.core.data.table import InputConstraints, Schema

_EXTENSION_MESSAGE = "The scalar of an extension type may be its storage, such as a period's ordinal."


def encode_single_row(
    container: Container, schema: Schema, constraints: InputConstraints, input_name: str
) -> Array | None:
    """Return an array of shape (1, n_columns), or None if `container` must be read column by column."""
    data = container.data
    shape = data.shape
    if len(shape) != 2 or shape[0] != 1:
        return None
    indices = match_labels(container.labels, schema.labels, input_name) or range(shape[1])
    if len(indices) != schema.n_columns:
        return None
    is_plain = schema.accepts_plain_numbers()
    if is_plain and isinstance(data, nw.DataFrame):
        data = convert_uniform_frame(data, constraints)
    if is_plain and isinstance(data, np.ndarray) and data.dtype.kind in "biuf":
        return data if isinstance(indices, range) else data[:, indices]
    try:
        if (cells := _list_cells(data, indices)) is None:
            return None
        if is_plain and (numbers := convert_cells(cells, input_name)).dtype.kind in "biuf":
            return numbers[None]
        encodings = schema.encodings or (NUMBERS,) * schema.n_columns
        values = [
            np.nan if (value := read_cell(cell)) is None else encoding.encode_value(value)
            for encoding, cell in zip(encodings, cells, strict=True)
        ]
    except ValueError, TypeError, OverflowError:
        return None
    return None if None in values else np.array([values], np.float64)


def _list_cells(data: Any, indices: list[int] | range) -> list[Any] | None:
    """Return the values in the columns `indices`, in a time that does not depend on their categories."""
    if isinstance(data, np.ndarray):
        return list(map(data[0].__getitem__, indices))
    if isinstance(data, ColumnList):
        columns = [data.columns[index] for index in indices]
        are_arrays = all(isinstance(column, np.ndarray) for column in columns)
        return [column[0] for column in columns] if are_arrays else None
    if not isinstance(data, nw.DataFrame):
        return None
    native = data.to_native()
    if data.implementation.is_pandas():
        # The public accessors build a series for each column, or convert all of a column's categories.
        get_array = getattr(native, "_get_column_array", None)
        return get_array and [get_array(index)[0] for index in indices]
    if data.implementation.is_polars():
        return [_read_polars_cell(native.to_series(index)) for index in indices]
    if data.implementation.is_pyarrow():
        return [_read_arrow_cell(native.column(index)) for index in indices]
    return None


def _read_polars_cell(series: Any) -> Any:
    cell = series.item()
    if cell is None or isinstance(cell, str):  # The `dtype` of an enum would copy all its categories.
        return cell
    if hasattr(series.dtype, "ext_name"):
        raise TypeError(_EXTENSION_MESSAGE)
    is_time = isinstance(cell, dt.datetime | dt.timedelta)
    if is_time and getattr(series.dtype, "time_unit", None) == "ns" and series.to_physical()[0] % 1000:
        raise ValueError("Python's times would truncate the nanoseconds.")
    return cell


def _read_arrow_cell(column: Any) -> Any:
    if hasattr(getattr(column.type, "value_type", column.type), "extension_name"):
        raise TypeError(_EXTENSION_MESSAGE)
    return column[0].as_py()
