"""Permutes columns of X in its original container type, for custom scorers and other libraries' models."""

from typing import Any

import narwhals as nw
import numpy as np
import scipy.sparse

from fastneighbors.core.arrays import Array
from fastneighbors.core.data.containers import as_frame, list_columns, open_container
from fastneighbors.core.data.conversion import as_array
from fastneighbors.core.data.table import Schema


class NativeTable:
    """A table whose values are not encoded. `data` is a data frame, a dict of columns or a matrix.

    `model_schema` is given for this library's estimators, which accept more container types than others do.
    """

    def __init__(self, X: Any, model_schema: Schema | None = None) -> None:
        if model_schema is not None:
            data, labels, _ = open_container(X, "X", model_schema.labels)
        elif (data := as_frame(X, "X")) is not None:
            labels = tuple(data.columns)
        else:
            data = X if scipy.sparse.issparse(X) else as_array(X, "X")
            labels = ()
        shape = data.shape
        if len(shape) != 2 or not shape[0]:
            raise ValueError(f"X must be 2-D, with at least one row, but has shape {shape}.")
        self.schema = Schema.from_labels(shape[1], labels)
        self._n_rows = int(shape[0])
        self._frame = data if isinstance(data, nw.DataFrame) else None
        if self._frame is not None:
            self.data: Any = self._frame.to_native()
        elif labels:
            columns = (nw.to_native(column, pass_through=True) for column in list_columns(data))
            self.data = dict(zip(labels, columns, strict=True))
        else:
            self.data = data.tocsr() if scipy.sparse.issparse(data) else data

    def __len__(self) -> int:
        return self._n_rows

    def permute_columns(self, columns: Array, permutation: Array) -> Any:
        """Return a copy of `data` in which row `i` takes its `columns` from row `permutation[i]`."""
        if self._frame is not None and self._frame.implementation.is_pandas_like():
            permuted = self.data.copy(deep=False)
            for column in columns.tolist():  # Assign by position, since pandas would align rows by index.
                permuted.isetitem(column, self.data.iloc[:, column].array.take(permutation))
            return permuted
        if self._frame is not None:
            permuted_columns = [self._frame[:, column][permutation] for column in columns.tolist()]
            return self._frame.with_columns(*permuted_columns).to_native()
        if isinstance(self.data, dict):
            labels = [self.schema.labels[column] for column in columns]
            return self.data | {label: take_rows(self.data[label], permutation) for label in labels}
        if scipy.sparse.issparse(self.data):
            # Select each column from the original or from a permuted copy that is appended to it.
            all_columns = np.arange(self.schema.n_columns)
            column_offsets = np.isin(all_columns, columns) * self.schema.n_columns
            stacked = scipy.sparse.hstack([self.data, self.data[permutation]], format="csr")
            return stacked[:, all_columns + column_offsets]
        permuted = self.data.copy()
        permuted[:, columns] = self.data[permutation[:, None], columns]
        return permuted


def take_rows(data: Any, row_indices: Array) -> Any:
    """Select rows of a table, a column or targets, in the same container type where possible."""
    if isinstance(data, dict):
        return {label: take_rows(column, row_indices) for label, column in data.items()}
    wrapped = nw.from_native(data, eager_only=True, allow_series=True, pass_through=True)
    if isinstance(wrapped, nw.DataFrame | nw.Series):
        return wrapped[row_indices].to_native()
    return data[row_indices] if scipy.sparse.issparse(data) else as_array(data, "y")[row_indices]
