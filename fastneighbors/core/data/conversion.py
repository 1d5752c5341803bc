"""Convert lists, masked arrays and the series of any library to NumPy arrays, without rounding integers."""

import importlib
from collections.abc import Sequence
from typing import Any

import narwhals as nw
import numpy as np

from fastneighbors.core.arrays import Array

_MAX_EXACT_INTEGER = 2**53  # float64 holds every integer of a smaller magnitude.
_MAX_COPIED_VALUES = 4096  # Up to this size, a temporary array is faster than two reductions.
_NUMBER_TYPES = {bool, int, float, np.bool_, np.int32, np.int64, np.float32, np.float64}


def as_array(data: Any, input_name: str) -> Array:
    """Return `data` as a plain array of any dtype, in which masked entries and nulls are missing values."""
    if type(data) is np.ndarray:
        return data
    if isinstance(data, list | tuple):
        return _convert_sequence(data, input_name)
    if np.ma.is_masked(data):
        is_exact = data.dtype.kind in "bf" or (data.dtype.kind in "iu" and not has_large_values(data.data))
        return data.astype(np.result_type(data, np.float16) if is_exact else object).filled(np.nan)
    if (series := as_series(data)) is not None:
        return convert_series(series)
    if isinstance(frame := nw.from_native(data, pass_through=True), nw.DataFrame) and frame.columns:
        columns = list(map(convert_series, frame.iter_columns()))
        is_exact = len({column.dtype for column in columns}) == 1 or all(
            column.dtype.kind in "biuf" and not has_large_values(column) for column in columns
        )
        return np.stack(columns, axis=1, dtype=None if is_exact else object)
    return _convert_sequence(data, input_name)


def as_series(data: Any) -> nw.Series[Any] | None:
    """Return `data` as a series if it is a 1-D container of pandas, polars or pyarrow."""
    library = type(data).__module__.partition(".")[0]
    if library == "pyarrow" and isinstance(data, (pyarrow := importlib.import_module(library)).Array):
        data = pyarrow.chunked_array([data])
    elif library == "pandas" and getattr(data, "ndim", None) == 1:
        data = data.to_flat_index() if hasattr(type(data), "to_flat_index") else data  # a MultiIndex
        data = importlib.import_module(library).Series(data, copy=False)
    series = nw.from_native(data, series_only=True, pass_through=True)
    return series if isinstance(series, nw.Series) else None


def convert_series(series: nw.Series[Any]) -> Array:
    """Return the values of `series`, with None or NaN for nulls."""
    if series.implementation.is_pandas():
        return np.asarray(series.to_native())
    # NumPy has no 128-bit integers, and pyarrow converts the nulls of a dictionary to its last value.
    if series.dtype in (nw.Int128, nw.UInt128) or series.null_count():
        return np.fromiter(series.to_list(), object, len(series))
    return np.asarray(series.to_native())


def convert_cells(cells: Sequence[Any], input_name: str) -> Array:
    """Return a 1-D array of `cells`, whose dtype is object unless all of them are numbers."""
    if set(map(type, cells)) <= _NUMBER_TYPES:
        return _convert_sequence(cells, input_name)
    return np.fromiter(cells, object, len(cells))


def _convert_sequence(data: Any, input_name: str) -> Array:
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise ValueError(f"The rows of {input_name} must all have the same length.") from error
    if not isinstance(data, list | tuple):
        return array
    if array.dtype.kind in "SU":  # One string makes NumPy convert every cell to text.
        return np.asarray(data, object)
    if array.dtype.kind == "f" and has_large_values(array):  # One float makes it round every integer.
        cells = np.asarray(data, object)
        large_cells = cells[np.abs(array, dtype=np.float64) >= _MAX_EXACT_INTEGER]
        if any(isinstance(cell, int | np.integer) for cell in large_cells):
            return cells
    return array


def has_large_values(array: Array) -> bool:
    """Return whether a value has a magnitude at which float64 rounds integers. NaN is ignored."""
    if array.size > _MAX_COPIED_VALUES:
        largest = max(-float(np.fmin.reduce(array, None)), float(np.fmax.reduce(array, None)))
        return largest >= _MAX_EXACT_INTEGER
    return bool(np.count_nonzero(np.abs(array, dtype=np.float64) >= _MAX_EXACT_INTEGER))
