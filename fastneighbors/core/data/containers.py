"""Recognize the container that holds a table, and find its columns and their labels."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence, Sized
from itertools import chain, count, pairwise
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
import scipy.sparse

from fastneighbors.core.arrays import Array
from fastneighbors.core.data.column_labels import (
    Labels,
    canonicalize_labels,
    find_labels,
    has_default_labels,
    normalize_label,
)
from fastneighbors.core.data.conversion import as_array, as_series, convert_cells
from fastneighbors.core.data.vectors import make_element_label, read_vectors

type RawColumn = Array | nw.Series[Any]

_RENAMED_FIELD = re.compile(r"_[0-9]+")  # What a named tuple makes of a label that is not an identifier.


class ColumnList(NamedTuple):
    """Columns of equal length that no data frame holds together."""

    columns: list[RawColumn]  # The values of each column.
    shape: tuple[int, int]  # (n_rows, n_columns)


class Container(NamedTuple):
    """A table in one of the internal representations, with its column labels."""

    data: Any  # An array, a sparse matrix, a narwhals frame or a `ColumnList`.
    labels: Labels = ()  # The column labels, or empty if there are none.
    vectors: tuple[tuple[Any, int, Array], ...] = ()  # (label, first column, matrix) of each vector column

    def select_columns(self, indices: list[int]) -> Container:
        """Return the columns at `indices`. Selecting exactly one vector column needs no copy."""
        labels = tuple(self.labels[index] for index in indices)
        for _, start, matrix in self.vectors:
            if indices == list(range(start, start + matrix.shape[1])):
                return Container(matrix, labels)
        if isinstance(self.data, ColumnList):
            columns = [self.data.columns[index] for index in indices]
            return Container(ColumnList(columns, (self.data.shape[0], len(columns))), labels)
        return Container(self.data[:, np.array(indices)], labels)


def open_container(data: Any, input_name: str, expected: Labels | None, n_columns: int = 0) -> Container:
    """Return the columns of `data`, with one for each element of a column of vectors.

    `expected` holds the labels seen in training, and is None during training. `n_columns` is the number
    of columns in training: if they had no labels, a table of that width is not searched for vectors.
    A `Container` is returned unchanged.
    """
    if isinstance(data, Container):
        return data
    container = _recognize_container(data, input_name, expected)
    labels = container.labels
    if not labels or (expected and (labels == expected or set(expected) <= set(labels))):
        return container
    if not expected and len(labels) == n_columns:
        return container
    return _expand_vectors(container, input_name, expected or ())


def as_frame(data: Any, input_name: str) -> nw.DataFrame[Any] | None:
    """Return `data` as a narwhals data frame, or None if it is not a data frame."""
    try:
        frame = nw.from_native(data, pass_through=True)
    except nw.exceptions.DuplicateError:
        names = getattr(data, "column_names", data.columns)
        repeated = [name for name, frequency in Counter(names).items() if frequency > 1]
        raise ValueError(f"{input_name} has more than one column named {repeated[0]!r}.") from None
    if frame is data and hasattr(data, "__arrow_c_stream__") and hasattr(data, "schema"):
        return nw.from_arrow(data, backend="pyarrow")  # such as a record batch
    if isinstance(frame, nw.LazyFrame):
        raise TypeError(f"{input_name} is a lazy frame. Collect it first.")
    return frame if isinstance(frame, nw.DataFrame) else None


def list_columns(data: Any) -> list[RawColumn]:
    """Return the columns of a frame, a `ColumnList` or a 2-D array."""
    if isinstance(data, nw.DataFrame):
        return list(map(_prepare_series, data.iter_columns()))
    return data.columns if isinstance(data, ColumnList) else list(data.T)


def is_sparse_dtype(dtype: Any) -> bool:
    return type(dtype).__name__ == "SparseDtype"


def _prepare_series(series: nw.Series[Any]) -> RawColumn:
    if series.implementation.is_polars():
        return series.alias("")  # polars reads a name such as "^a.*$" as a pattern, even within a series.
    if series.implementation.is_pandas() and is_sparse_dtype(series.to_native().dtype):
        return np.asarray(series.to_native())
    return series


def _recognize_container(data: Any, input_name: str, expected: Labels | None) -> Container:
    if isinstance(data, Mapping) and not scipy.sparse.issparse(data):  # A DOK matrix is a dict too.
        return _open_mapping(data, input_name, expected)
    if isinstance(data, list | tuple):
        if data and isinstance(data[0], Mapping):
            return _open_records(data, input_name, expected)
        if data and expected != () and (records := _convert_labeled_rows(data, expected)):
            return _open_records(records, input_name, expected)
    elif not isinstance(data, np.ndarray):
        if (frame := as_frame(data, input_name)) is not None:
            return Container(frame, canonicalize_labels(frame.columns))
        if scipy.sparse.issparse(data):
            return Container(data)
        if (series := as_series(data)) is not None:
            matrix = read_vectors(_prepare_series(series), input_name)
            if matrix is not None:
                return Container(matrix)
            raise ValueError(
                f"{input_name} must be 2-D, with one row for each sample, but has shape ({len(series)},). "
                f"Reshape your data: pass [{input_name}] if it is one row, or "
                f"numpy.asarray({input_name}).reshape(-1, 1) if it is one column."
            )
        elif type(data).__module__.startswith("xarray.") and data.ndim == 2:
            index = getattr(data, "indexes", {}).get(data.dims[1])
            labels = canonicalize_labels(index) if index is not None and index.is_unique else ()
            return Container(_convert_text_to_objects(np.asarray(data)), labels)
    array = data if isinstance(data, np.ndarray) else as_array(data, input_name)
    if field_names := array.dtype.names:
        array = np.atleast_1d(array)
        return _open_mapping({name: array[name] for name in field_names}, input_name, expected)
    array = as_array(array, input_name)
    matrix = read_vectors(array, input_name) if array.ndim == 1 and array.dtype.kind == "O" else None
    return Container(array if matrix is None else matrix)


def _open_mapping(data: Mapping[Any, Any], input_name: str, expected: Labels | None) -> Container:
    """Read a dict of columns. A dict that holds a scalar is one row, whose sequences are vectors."""
    labels = canonicalize_labels(data)
    values = list(data.values())
    if not all(map(_is_sequence, values)):
        if expected is None and any(map(_is_sequence, values)):
            label = next(label for label, value in data.items() if not _is_sequence(value))
            raise ValueError(
                f"{input_name} holds both sequences and scalars, such as {label!r}. Repeat each scalar for "
                f"every row, or pass [{input_name}] if it is one row."
            )
        cells = [value.item() if getattr(value, "dims", None) == () else value for value in values]
        return Container(np.fromiter(cells, object, len(cells))[None], labels)
    _check_equal_indexes(data, input_name)
    columns = [_open_column(value, input_name) for value in values]
    n_rows = len(columns[0]) if columns else 0
    for label, column in zip(labels, columns, strict=True):
        if len(column) != n_rows:
            raise ValueError(
                f"The columns of {input_name} must all have the same length, but {labels[0]!r} has {n_rows} "
                f"values and {label!r} has {len(column)}."
            )
    return Container(ColumnList(columns, (n_rows, len(columns))), labels)


def _check_equal_indexes(data: Mapping[Any, Any], input_name: str) -> None:
    """Reject pandas series with different indexes, whose rows may not correspond by position."""
    indexes = [(label, values.index) for label, values in data.items() if hasattr(type(values), "iloc")]
    for (label, index), (next_label, next_index) in pairwise(indexes):
        if not index.equals(next_index):
            raise ValueError(
                f"The series {label!r} and {next_label!r} of {input_name} have different indexes. Pass "
                f"pandas.DataFrame({input_name}) to align them by index, or convert each with .to_numpy() to "
                "match them by position."
            )


def _is_sequence(value: Any) -> bool:
    if isinstance(value, float | int | str | bytes | Mapping):
        return False
    return isinstance(value, Sized) and getattr(value, "ndim", 1) != 0


def _open_column(values: Any, input_name: str) -> RawColumn:
    if not isinstance(values, Sequence | np.ndarray) and (series := as_series(values)) is not None:
        return _prepare_series(series)
    if hasattr(values, "__array__"):
        return _convert_text_to_objects(as_array(values, input_name))
    return convert_cells(list(values), input_name)


def _convert_text_to_objects(array: Array) -> Array:
    """A string array of mixed rows may hold numbers, whereas a text column of a labeled table is text."""
    return array.astype(object) if array.dtype.kind in "SUT" else array


def _open_records(records: Sequence[Any], input_name: str, expected: Labels | None) -> Container:
    """Read a list of dicts, in which an absent key is a missing value."""
    for row, record in enumerate(records):
        if not isinstance(record, Mapping):
            raise TypeError(
                f"Row 0 of {input_name} is a dict, but row {row} has type {type(record).__name__}. "
                "Pass every row as a dict."
            )
    layouts = dict.fromkeys(map(tuple, records))
    if expected and len(layouts) > 1:
        # Each row is matched alone, so that its values do not depend on how other rows spell their keys.
        renamed = {layout: _rename_keys(layout, expected) for layout in layouts}
        records = [dict(zip(renamed[tuple(record)], record.values(), strict=True)) for record in records]
        layouts = dict.fromkeys(renamed.values())
    keys = tuple(dict.fromkeys(chain.from_iterable(layouts)))
    cells = np.fromiter((record.get(key) for record in records for key in keys), object)
    return Container(cells.reshape(len(records), len(keys)), canonicalize_labels(keys))


def _convert_labeled_rows(rows: Sequence[Any], expected: Labels | None) -> list[dict[Any, Any]]:
    """Return named tuples or pandas series as dicts, or [] if they are to be matched by position.

    Their keys count as column labels if all rows have the same names, or if each has all `expected` labels.
    Other keys, such as the row numbers in windows of a time series, say nothing about the columns.
    """
    cls = type(rows[0])
    is_named_tuple = hasattr(cls, "_asdict")
    is_series = hasattr(cls, "iloc") and rows[0].ndim == 1
    if not (is_named_tuple or is_series) or any(type(row) is not cls for row in rows):
        return []
    records = [row._asdict() if is_named_tuple else dict(row.items()) for row in rows]
    layouts = set(map(tuple, records))
    has_same_keys = len(set(map(frozenset, layouts))) == 1 and len(records[0]) == len(rows[0])
    if has_same_keys and all(
        isinstance(key, str) and not _RENAMED_FIELD.fullmatch(key) for key in records[0]
    ):
        return records
    if expected and all(-1 not in find_labels(canonicalize_labels(keys), expected) for keys in layouts):
        return records
    return []


def _rename_keys(keys: Labels, expected: Labels) -> Labels:
    label_by_index = dict(zip(find_labels(canonicalize_labels(keys), expected), expected, strict=True))
    return tuple(label_by_index.get(index, key) for index, key in enumerate(keys))


def _can_hold_vectors(data: Any) -> bool:
    """Decide by dtypes alone, since visiting each column of a wide frame is slow."""
    if not isinstance(data, nw.DataFrame):
        return isinstance(data, ColumnList) or data.dtype.kind == "O"
    if data.implementation.is_pandas():
        return any(dtype.kind == "O" for dtype in set(data.to_native().dtypes.tolist()))
    if data.implementation.is_polars():
        return not all(dtype.is_numeric() for dtype in data.to_native().dtypes)
    return not all(dtype.is_numeric() for dtype in data.schema.dtypes())


def _expand_vectors(container: Container, input_name: str, expected: Labels) -> Container:
    """Replace each column of vectors by a column for each element. Unused extra columns are unchanged."""
    is_positional = has_default_labels(expected)
    expected_keys = set() if is_positional else set(map(normalize_label, expected))
    if is_positional and not _can_hold_vectors(container.data):
        return container
    if not is_positional and not any(key.endswith("[0]") for key in expected_keys):
        return container
    columns: list[RawColumn] = []
    labels: list[Any] = []
    vectors = []
    for label, column in zip(container.labels, list_columns(container.data), strict=True):
        keys = (normalize_label(make_element_label(label, index)) for index in count())
        width = next(index for index, key in enumerate(keys) if key not in expected_keys)
        column_name = f"{input_name} column {label!r}"
        matrix = read_vectors(column, column_name, width) if width or is_positional else None
        if matrix is None:
            columns.append(column)
            labels.append(label)
        else:
            vectors.append((label, len(columns), matrix))
            columns.extend(matrix.T)
            labels.extend(make_element_label(label, index) for index in range(matrix.shape[1]))
    if not vectors:
        return container
    label, frequency = Counter(labels).most_common(1)[0]
    if frequency > 1:
        raise ValueError(f"{input_name} has more than one column named {label!r} once vectors are expanded.")
    if len(container.labels) == 1:
        return Container(vectors[0][2], tuple(labels), tuple(vectors))
    data = ColumnList(columns, (container.data.shape[0], len(columns)))
    return Container(data, tuple(labels), tuple(vectors))
