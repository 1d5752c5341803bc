"""Open the container that the user passed, and match its columns with those of a schema."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
import scipy.sparse

from fastneighbors.core.arrays import Array
from fastneighbors.core.columns.reading import Column, is_missing, read_cells, read_series
from fastneighbors.core.data.column_labels import match_labels, resolve_columns
from fastneighbors.core.data.containers import (
    ColumnList,
    Container,
    is_sparse_dtype,
    list_columns,
    open_container,
)
from fastneighbors.core.data.conversion import convert_cells, has_large_values
from fastneighbors.core.data.table import InputConstraints, Schema
from fastneighbors.core.parameters import raise_invalid_parameter

_MAX_COPIED_VALUES = 1 << 18  # Up to this size, one copy is faster than reading column by column.
_ID_LABEL = re.compile(r"(?i:(.*[\W_])?(id|idx|index|key)_*)|.*[a-z]I[dD]|__index_level_\d+__|Unnamed: 0")


class TableSource(NamedTuple):
    """The user's data with its columns selected and ordered, before they are encoded."""

    data: Any  # A 2-D array, a CSR matrix, a narwhals frame or a `ColumnList`.
    schema: Schema  # The column count and labels, without encodings.
    input_name: str  # The name of this input in error messages, such as "X".

    def get_numeric_matrix(self) -> Any:
        """Return the data if it is one dense or sparse numeric matrix, and otherwise None."""
        if isinstance(self.data, nw.DataFrame | ColumnList):
            return None
        return self.data if self.data.dtype.kind in "biuf" else None

    def iter_columns(self) -> Iterator[tuple[Column, str]]:
        """Yield each column, with its name in error messages."""
        if scipy.sparse.issparse(self.data):
            columns: Any = (column.toarray().ravel() for column in self.data.T.tocsr())
        else:
            columns = list_columns(self.data)
        for index, column in enumerate(columns):
            column_name = f"{self.input_name} column {self.schema.format_column_name(index)}"
            if not isinstance(column, np.ndarray):
                yield read_series(column, column_name), column_name
            elif column.ndim == 1:
                yield read_cells(column, column_name), column_name
            else:
                raise ValueError(
                    f"{column_name} has shape {column.shape}, but in training it held one value a row."
                )


def open_source(
    data: Any, input_name: str, constraints: InputConstraints, training_schema: Schema | None
) -> TableSource:
    """Return `data` as a 2-D source. Its columns are matched with any labels in `training_schema`."""
    container = open_container(
        data,
        input_name,
        training_schema.labels if training_schema else None,
        training_schema.n_columns if training_schema else 0,
    )
    if (
        training_schema
        and (indices := match_labels(container.labels, training_schema.labels, input_name)) is not None
    ):
        container = container.select_columns(indices)
    elif not training_schema and not constraints.allows_any_column_type:
        _check_no_id_column(container, input_name)
    data = container.data
    if isinstance(data, nw.DataFrame):
        data = convert_uniform_frame(data, constraints)
    elif isinstance(data, np.ndarray):
        if container.labels and data.dtype.kind == "O" and training_schema and training_schema.is_numeric():
            # Rows given as dicts. Reading them column by column would dominate the time of a small batch.
            data = convert_cells(data.ravel().tolist(), input_name).reshape(data.shape)
    elif scipy.sparse.issparse(data):
        if not constraints.allows_sparse:
            raise TypeError(
                f"{input_name} is a sparse matrix, which is not supported. Pass {input_name}.toarray()."
            )
        data = data.tocsr() if data.ndim == 2 else data
    _check_shape(data.shape, input_name)
    return TableSource(data, Schema.from_labels(data.shape[1], container.labels), input_name)


def open_matching_source(
    data: Any, input_name: str, constraints: InputConstraints, schema: Schema, model_name: str
) -> TableSource:
    """Return `data` as a source with the columns of `schema`, or raise a ValueError."""
    source = open_source(data, input_name, constraints, schema)
    if source.schema.n_columns != schema.n_columns:
        raise ValueError(
            f"{input_name} has {source.schema.n_columns} features, but {model_name} is expecting "
            f"{schema.n_columns} features as input."
        )
    return source


def resolve_categorical_features(value: Any, schema: Schema) -> set[int]:
    """Return the indices of the columns that the parameter `categorical_features` lists."""
    if value is None or (isinstance(value, str) and value == "from_dtype"):
        return set()
    if isinstance(value, str) or not np.iterable(value):
        raise_invalid_parameter(
            "categorical_features", value, "'from_dtype', or a list of column labels, positions or flags"
        )
    items = list(value)
    if items and all(isinstance(item, bool | np.bool_) for item in items):
        if len(items) != schema.n_columns:
            raise ValueError(
                f"categorical_features is a mask of {len(items)} flags, but X has {schema.n_columns} columns."
            )
        return set(np.flatnonzero(items).tolist())
    return set(resolve_columns(items, schema.labels, schema.n_columns, "categorical_features"))


def find_column_indices(data: Any, schema: Schema) -> tuple[Array, int]:
    """Return the index in `data` of each column of `schema`, and the number of columns in `data`.

    A column of vectors that the model uses counts as one column for each element.
    """
    labels = open_container(data, "X", schema.labels).labels if schema.labels else ()
    if (indices := match_labels(labels, schema.labels, "X")) is None:
        return np.arange(schema.n_columns), schema.n_columns
    return np.array(indices), len(labels)


def _check_shape(shape: tuple[int, ...], input_name: str) -> None:
    if len(shape) != 2:
        remedy = (
            f"numpy.asarray({input_name}).reshape(len({input_name}), -1) to flatten each sample into one row"
            if len(shape) > 2
            else ".reshape(1, -1) if it is one row, or .reshape(-1, 1) if it is one column"
        )
        raise ValueError(
            f"{input_name} must be 2-D, with one row for each sample, but has shape {shape}. Reshape your "
            f"data with {remedy}."
        )
    if not shape[1]:
        raise ValueError(f"{input_name} has 0 feature(s) (shape={shape}) while a minimum of 1 is required.")


def _check_no_id_column(container: Container, input_name: str) -> None:
    """Reject an id beside vectors. As an unscaled coordinate, an integer id would decide every distance."""
    if not container.vectors:
        return
    for label in container.labels:
        if isinstance(label, str) and _ID_LABEL.fullmatch(label):
            vector_labels = [vector_label for vector_label, _, _ in container.vectors]
            raise ValueError(
                f"{input_name} has the id column {label!r} beside the vectors in {vector_labels}, and every "
                f"column counts in the distance. Select only {vector_labels}, or rename {label!r} if it is "
                "a coordinate."
            )


def convert_uniform_frame(frame: nw.DataFrame[Any], constraints: InputConstraints) -> Any:
    """Return `frame` as one dense or sparse matrix if that is exact and fast, and otherwise unchanged."""
    native = frame.to_native()
    if frame.implementation.is_pandas():
        # pandas is slow column by column, and usually keeps columns of one dtype as one array.
        dtypes = set(native.dtypes.tolist())
        if len(dtypes) == 1 and all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes):
            return native.to_numpy()
        if constraints.allows_sparse and dtypes and _is_sparse_matrix(dtypes):
            matrix = _join_sparse_columns([column.array for _, column in native.items()])
            # Integer columns beside float ones are converted to floats, which would round 64-bit ids.
            if len(dtypes) == 1 or not has_large_values(matrix.data):
                return matrix
    elif frame.implementation.is_polars() and math.prod(frame.shape) <= _MAX_COPIED_VALUES:
        dtypes = set(native.dtypes)
        if len(dtypes) == 1 and dtypes.pop().is_float():
            return native.to_numpy()
    return frame


def _join_sparse_columns(columns: list[Any]) -> Any:
    """Return a CSR matrix. pandas' own `to_coo` fails on booleans beside numbers."""
    values = np.concatenate([column.sp_values for column in columns])
    rows = np.concatenate([column.sp_index.to_int_index().indices for column in columns])
    offsets = np.cumsum([0, *(column.npoints for column in columns)])
    return scipy.sparse.csc_array((values, rows, offsets), (len(columns[0]), len(columns))).tocsr()


def _is_sparse_matrix(dtypes: set[Any]) -> bool:
    """Return whether pandas columns of these dtypes are sparse numbers whose implicit value is zero."""
    if not all(is_sparse_dtype(dtype) and dtype.kind in "biuf" for dtype in dtypes):
        return False
    return all(not is_missing(dtype.fill_value) and dtype.fill_value == 0 for dtype in dtypes)
