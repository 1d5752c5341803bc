"""The names and values of the table that was passed to `explain`, for the exports of an explanation."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from fastneighbors.core.arrays import Array
from fastneighbors.core.columns.encodings import BooleanEncoding, NumberEncoding, TimeEncoding
from fastneighbors.core.columns.reading import DATES, ZONED_DATES, is_missing, is_number
from fastneighbors.core.data.containers import RawColumn, list_columns, open_container
from fastneighbors.core.data.sources import find_column_indices
from fastneighbors.core.data.table import Schema
from trees.inspection.formatting import get_column_names, get_encoding

_SECONDS_PER_YEAR = 365.2425 * 86400


class _PlottedTime(float):
    """A number that prints as a time. shap's bar plot rejects time objects, and each string gets a tick."""

    text: str

    @classmethod
    def from_cell(cls, number: float, cell: Any) -> _PlottedTime:
        time = cls(number)
        time.text = _format_cell(cell)
        return time

    def __repr__(self) -> str:
        return self.text


class InputColumns(NamedTuple):
    """The columns of a table in its own order, including those that the model ignores."""

    names: list[str]  # The display name of each column.
    model_indices: Array  # The index in the table of each column of the model.
    raw_columns: dict[int, RawColumn]  # By index in the table: the columns that encoding does not preserve.

    def read_values(self, schema: Schema, encoded_rows: Array, row_indices: range) -> Array:
        """Return the rows `row_indices`, as float64 or else as objects. A missing value is NaN."""
        flag_columns = [
            column
            for column, encoding in enumerate(schema.encodings or ())
            if isinstance(encoding, BooleanEncoding)
        ]
        dtype = object if self.raw_columns or flag_columns else np.float64
        values = np.empty((len(row_indices), len(self.names)), dtype)
        values[:, self.model_indices] = encoded_rows
        for column in flag_columns:
            for flag in (False, True):
                values[encoded_rows[:, column] == flag, self.model_indices[column]] = flag
        for index, raw_column in self.raw_columns.items():
            selected = raw_column[np.array(row_indices, np.int64)]
            cells = list(selected) if isinstance(selected, np.ndarray) else selected.to_list()
            values[:, index] = np.fromiter(map(_normalize_cell, cells), object, len(cells))
        return values

    def read_plot_values(
        self, schema: Schema, encoded_rows: Array, row_indices: range
    ) -> tuple[Array, Array]:
        """Return `read_values` as shap's `data` and `display_data`, whose columns are numbers or strings.

        In `data`, dates are fractional years and other times are seconds, so that they can be an axis.
        """
        displayed = self.read_values(schema, encoded_rows, row_indices)
        times = {}
        for column, encoding in enumerate(schema.encodings or ()):
            if isinstance(encoding, TimeEncoding):
                seconds = encoded_rows[:, column].astype(np.float64) + encoding.origin
                is_date = encoding.kind in (DATES, ZONED_DATES)
                times[self.model_indices[column]] = 1970 + seconds / _SECONDS_PER_YEAR if is_date else seconds
        for index in self.raw_columns:
            cells = displayed[:, index]
            if index in times:
                cells[:] = list(map(_PlottedTime.from_cell, times[index], cells, strict=True))
            elif not all(map(is_number, cells)):
                cells[:] = list(map(_format_cell, cells))
        plotted = displayed.copy()
        for index, numbers in times.items():
            plotted[:, index] = numbers
        return plotted, displayed


def capture_input_columns(X: Any, schema: Schema) -> InputColumns:
    """Return the columns of `X`, which must match `schema`. Later changes to `X` do not affect the result."""
    container = open_container(X, "X", schema.labels, schema.n_columns)
    model_indices, column_count = find_column_indices(X, schema)
    has_extra_columns = column_count > schema.n_columns
    names = get_column_names(
        Schema.from_labels(column_count, container.labels) if has_extra_columns else schema
    )
    is_raw = np.ones(column_count, bool)
    for column, (index, name) in enumerate(zip(model_indices, get_column_names(schema), strict=True)):
        names[index] = name
        is_raw[index] = not isinstance(get_encoding(schema, column), NumberEncoding)
    raw_columns = {}
    if is_raw.any():
        data = container.data
        columns = list_columns(data.toarray() if scipy.sparse.issparse(data) else data)
        for index in np.flatnonzero(is_raw).tolist():
            raw_column = columns[index]  # A series of a data frame is immutable or copy-on-write.
            raw_columns[index] = raw_column.copy() if isinstance(raw_column, np.ndarray) else raw_column
    return InputColumns(names=names, model_indices=model_indices, raw_columns=raw_columns)


def _normalize_cell(cell: Any) -> Any:
    if isinstance(cell, np.ndarray):
        return cell
    return np.nan if is_missing(cell) else cell


def _format_cell(cell: Any) -> str:
    return "missing" if cell is np.nan else str(cell)
