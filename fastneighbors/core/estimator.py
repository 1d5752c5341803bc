"""The base class of all estimators, which owns the input schema, the fitted state and model files."""

from typing import Any, ClassVar, Self

import numpy as np
import scipy.sparse
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from fastneighbors.core.arrays import Array
from fastneighbors.core.columns.reading import Column, as_category_column, find_present_rows
from fastneighbors.core.data.table import InputConstraints, Schema, Table
from fastneighbors.core.data.validation import read_matching_table
from fastneighbors.core.serialization.archive import FilePath, load_model, save_model
from fastneighbors.core.serialization.json_codec import Codecs
from fastneighbors.core.serialization.reader import FieldReader
from fastneighbors.core.serialization.schema import deserialize_schema, serialize_schema
from fastneighbors.core.user_warnings import warn_user

# A batch causes a warning if this many of its rows, and this fraction, have unseen categories.
_MIN_UNSEEN_ROWS = 50
_MIN_UNSEEN_FRACTION = 0.9


class TableEstimator(BaseEstimator):
    """An estimator that records the schema of its training table, and whose `fit` is atomic."""

    _schema: Schema
    _input_constraints: InputConstraints
    _cached_attributes: tuple[str, ...] = ()  # Cached properties, which refitting and pickling discard.
    _codecs: ClassVar[Codecs] = {}  # Codecs for parameter types that the standard ones do not cover.

    def __sklearn_is_fitted__(self) -> bool:
        return "_schema" in vars(self)

    def save(self, path: FilePath) -> None:
        """Write the fitted model to a file that `load` reads.

        An existing file is replaced atomically, so it stays intact if saving fails.

        Parameters
        ----------
        path : str or path-like
            Destination. No extension is appended.
        """
        self._check_fitted()
        state = {"parameters": self.get_params(deep=False), "columns": serialize_schema(self._schema)}
        save_model(path, type(self).__name__, state | self._serialize_state(), self._codecs)

    @classmethod
    def load(cls, path: FilePath) -> Self:
        """Read a model that `save` wrote. Unlike unpickling, this runs no code from the file.

        Parameters
        ----------
        path : str or path-like
            File to read.

        Returns
        -------
        estimator
            The fitted model.

        Raises
        ------
        ValueError
            If the file is damaged, holds a model of another class, or is from a newer release.
        """

        def deserialize_state(reader: FieldReader) -> Any:
            model = cls(**reader["parameters"].read_value(dict))
            model._deserialize_state(reader, deserialize_schema(reader["columns"]))
            return model

        return load_model(path, cls.__name__, deserialize_state, cls._codecs)

    def _serialize_state(self) -> dict[str, Any]:
        """Return the fitted state for a model file, apart from the parameters and the schema."""
        raise NotImplementedError

    def _deserialize_state(self, reader: FieldReader, schema: Schema) -> None:
        """Validate the state that `_serialize_state` returned, and set the fitted attributes from it."""
        raise NotImplementedError

    def _store_parameters(self, arguments: dict[str, Any]) -> None:
        """Store a constructor's `locals()` unmodified, as scikit-learn's `clone` requires."""
        self.__dict__.update((name, value) for name, value in arguments.items() if name != "self")

    def _check_fitted(self) -> None:
        # `check_is_fitted` is too slow for single-row predictions, so it is called only to raise its error.
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)

    def _set_fitted_state(self, schema: Schema, **fitted_attributes: Any) -> None:
        """Replace all fitted attributes at once. Call it last, so that a failed fit changes nothing."""
        fitted_attributes.update(_schema=schema, n_features_in_=schema.n_columns)
        if schema.names:
            fitted_attributes["feature_names_in_"] = np.array(schema.names, object)
        unfitted_attributes = {
            name: value for name, value in self._get_persistent_state().items() if not name.endswith("_")
        }
        self.__dict__ = unfitted_attributes | fitted_attributes

    def _read_table(self, X: Any) -> Table:
        """Return `X` as a table with the columns and encodings of the training schema."""
        self._check_fitted()
        return read_matching_table(
            X, self._input_constraints, self._schema, type(self).__name__, "X", self._warn_if_unseen
        )

    def _warn_if_unseen(self, index: int, column: Column, encoded: Array, column_name: str) -> None:
        """Warn if almost every row of a large batch has an unseen category in a column that is used."""
        if len(encoded) < _MIN_UNSEEN_ROWS:
            return
        is_present = find_present_rows(column)
        unseen_rows = np.flatnonzero(is_present & np.isnan(encoded))
        if len(unseen_rows) < max(_MIN_UNSEEN_ROWS, _MIN_UNSEEN_FRACTION * is_present.sum()):
            return
        encoding: Any = (self._schema.encodings or ())[index]
        # With most categories dropped, even the training rows look unseen.
        if encoding.n_dropped > len(encoding.categories):
            return
        if not (encoding.categories and self._get_used_columns()[index]):
            return
        categorical = as_category_column(column)
        example = categorical.categories[categorical.codes[unseen_rows[0]]]
        warn_user(
            f"{column_name} has a category that the model does not know in {len(unseen_rows):,} of "
            f"{len(encoded):,} rows, such as {example!r}. They are read as missing. If they are "
            f"training categories, spell them as in training, such as {encoding.categories[0]!r}."
        )

    def _get_used_columns(self) -> Array:
        """Return bool[n_columns], true for each column that can change a prediction."""
        return np.ones(self._schema.n_columns, bool)

    def _get_persistent_state(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in self._cached_attributes}

    def __getstate__(self) -> dict[str, Any]:
        return self._get_persistent_state()


def as_sparse_result(csr_arrays: tuple[Array, Array, Array], shape: tuple[int, int]) -> Any:
    """Return (data, indices, indptr) as the CSR class that scikit-learn's `sparse_interface` selects."""
    is_array = get_config()["sparse_interface"] == "sparray"
    return (scipy.sparse.csr_array if is_array else scipy.sparse.csr_matrix)(csr_arrays, shape)
