"""scikit-learn's meaning of `categorical_features=None`, in which a categorical dtype is ignored."""

from typing import Any

from fastneighbors.core.columns.encodings import NUMBERS, CategoryEncoding, Encoding, are_floats
from fastneighbors.core.data.table import Schema, Table
from fastneighbors.core.data.validation import read_matching_table


def read_categories_as_numbers(
    X: Any, table: Table, model_name: str, previous_schema: Schema | None = None
) -> Table:
    """Return `table`, which was read from `X`, with numbers in each column whose categories are numbers.

    The categorical columns of `previous_schema`, from a model that is being extended, are left unchanged.
    """
    encodings = list(table.schema.encodings or ())
    previous_encodings = (previous_schema and previous_schema.encodings) or (NUMBERS,) * len(encodings)
    numeric_columns = [
        column
        for column, encoding in enumerate(encodings)
        if not isinstance(previous_encodings[column], CategoryEncoding) and _has_numeric_categories(encoding)
    ]
    if not numeric_columns:
        return table
    for column in numeric_columns:
        encodings[column] = NUMBERS
    return read_matching_table(
        X, table.constraints, table.schema._replace(encodings=tuple(encodings)), model_name
    )


def _has_numeric_categories(encoding: Encoding) -> bool:
    return isinstance(encoding, CategoryEncoding) and are_floats(encoding.categories)
