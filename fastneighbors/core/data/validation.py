"""The entry points that convert arrays, lists, sparse matrices and data frames to a `Table`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse

from fastneighbors.core.arrays import Array
from fastneighbors.core.columns.encodings import (
    ALL_MISSING,
    NUMBERS,
    CategoryEncoding,
    Encoding,
    choose_matrix_encodings,
    choose_number_encoding,
    extend_encoding,
    requires_text_parsing,
)
from fastneighbors.core.columns.reading import Column
from fastneighbors.core.data.containers import open_container
from fastneighbors.core.data.single_row import encode_single_row
from fastneighbors.core.data.sources import (
    TableSource,
    open_matching_source,
    open_source,
    resolve_categorical_features,
)
from fastneighbors.core.data.table import MAX_FINITE, InputConstraints, Schema, Table

MAX_ROWS = 2**31 - 64  # Kernels index rows with 32-bit integers, and pad them to whole vectors.

ANY_COLUMNS = InputConstraints(MAX_FINITE, allows_any_column_type=True, allows_sparse=True)

_FLOAT32 = np.dtype(np.float32)
_FLOAT64 = np.dtype(np.float64)

# Called with a categorical column's index, its values as given and as encoded, and its name in messages.
type CategoryHook = Callable[[int, Column, Array, str], None]


def read_training_table(data: Any, constraints: InputConstraints, categorical_features: Any = None) -> Table:
    """Return a table of training rows, and choose the encoding of each column."""
    source = open_source(data, "X", constraints, None)
    _check_row_count(source)
    schema = source.schema
    listed_columns = resolve_categorical_features(categorical_features, source.schema)
    if not constraints.allows_any_column_type:
        return _fit_number_encodings(source, constraints)
    if not listed_columns and (matrix := source.get_numeric_matrix()) is not None:
        return _make_table(
            [matrix], schema._replace(encodings=choose_matrix_encodings(matrix)), "X", constraints
        )
    if scipy.sparse.issparse(source.data):
        Table([source.data], schema, "X", constraints, _FLOAT64).check_dense_size()
    return _fit_encodings(
        source, schema._replace(encodings=(ALL_MISSING,) * schema.n_columns), listed_columns, constraints
    )


def read_matching_table(
    data: Any,
    constraints: InputConstraints,
    schema: Schema,
    model_name: str,
    input_name: str = "X",
    on_categories: CategoryHook | None = None,
) -> Table:
    """Return a table for a model that was fitted on `schema`. Labeled columns are matched by label."""
    # Without this fast path, predicting one row or searching for one query takes about 25% longer.
    is_float_array = type(data) is np.ndarray and (data.dtype is _FLOAT64 or data.dtype is _FLOAT32)
    if is_float_array and data.shape[1:] == (schema.n_columns,) and schema.accepts_plain_numbers():
        return Table([data], schema, input_name, constraints, data.dtype)
    container = open_container(data, input_name, schema.labels, schema.n_columns)
    if (row := encode_single_row(container, schema, constraints, input_name)) is not None:
        return _make_table([row], schema, input_name, constraints)
    return _encode_source(
        open_matching_source(container, input_name, constraints, schema, model_name),
        schema,
        constraints,
        on_categories,
    )


def read_additional_training_table(
    data: Any,
    constraints: InputConstraints,
    schema: Schema,
    model_name: str,
    categorical_features: Any = None,
) -> Table:
    """Return a table of further training rows for a model that was fitted on `schema`.

    The table's schema adds any new unordered categories, and a type for each column that had only missing
    values so far.
    """
    source = open_matching_source(data, "X", constraints, schema, model_name)
    _check_row_count(source)
    if not (schema.encodings and constraints.allows_any_column_type):
        return _encode_source(source, schema, constraints)
    listed_columns = resolve_categorical_features(categorical_features, schema)
    return _fit_encodings(source, schema, listed_columns, constraints)


def check_not_empty(n_rows: int) -> None:
    """Raise a ValueError if `n_rows` is zero."""
    if not n_rows:
        raise ValueError("X has no rows; at least 1 sample is required.")


def _check_row_count(source: TableSource) -> None:
    check_not_empty(n_rows := source.data.shape[0])
    if n_rows > MAX_ROWS:
        raise ValueError(f"X has {n_rows:,} rows; the limit is {MAX_ROWS:,}.")


def _fit_encodings(
    source: TableSource, schema: Schema, listed_columns: set[int], constraints: InputConstraints
) -> Table:
    """Extend each encoding of `schema` with the values of `source`, and return the encoded table."""
    encodings = list(schema.encodings or ())
    parts = []
    for index, (column, column_name) in enumerate(source.iter_columns()):
        encodings[index] = extend_encoding(encodings[index], column, index in listed_columns, column_name)
        parts.append(encodings[index].encode_column(column, column_name)[:, None])
    return _make_table(parts, _replace_encodings(schema, encodings), "X", constraints)


def _fit_number_encodings(source: TableSource, constraints: InputConstraints) -> Table:
    """Return the encoded table for a model that accepts only numbers."""
    if (matrix := source.get_numeric_matrix()) is not None:
        return _make_table([matrix], source.schema, source.input_name, constraints)
    encodings = []
    parts = []
    for column, column_name in source.iter_columns():
        encodings.append(choose_number_encoding(column, column_name))
        parts.append(encodings[-1].encode_column(column, column_name)[:, None])
    return _make_table(parts, _replace_encodings(source.schema, encodings), source.input_name, constraints)


def _replace_encodings(schema: Schema, encodings: list[Encoding]) -> Schema:
    is_plain = all(encoding == NUMBERS and not requires_text_parsing(encoding) for encoding in encodings)
    return schema._replace(encodings=None if is_plain else tuple(encodings))


def _encode_source(
    source: TableSource,
    schema: Schema,
    constraints: InputConstraints,
    on_categories: CategoryHook | None = None,
) -> Table:
    """Return `source` as a table, encoded with the fixed encodings of `schema`."""
    if schema.accepts_plain_numbers() and (matrix := source.get_numeric_matrix()) is not None:
        return _make_table([matrix], schema, source.input_name, constraints)
    parts = []
    for index, (column, column_name) in enumerate(source.iter_columns()):
        encoding = schema.encodings[index] if schema.encodings else NUMBERS
        encoded = encoding.encode_column(column, column_name)
        if on_categories and isinstance(encoding, CategoryEncoding):
            on_categories(index, column, encoded, column_name)
        parts.append(encoded[:, None])
    return _make_table(parts, schema, source.input_name, constraints)


def _make_table(parts: list[Any], schema: Schema, input_name: str, constraints: InputConstraints) -> Table:
    """Return a table whose dtype is float32 if that holds every part exactly, and otherwise float64."""
    for part in parts:
        if part.dtype is not _FLOAT32 and not np.can_cast(part.dtype, _FLOAT32):
            return Table(parts, schema, input_name, constraints, _FLOAT64)
    return Table(parts, schema, input_name, constraints, _FLOAT32)
