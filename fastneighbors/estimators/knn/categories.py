"""Remove the categories that a model does not need, so that its files and pickles do not hold them."""

from dataclasses import replace
from typing import Any

import numpy as np

from fastneighbors.core.arrays import Array
from fastneighbors.core.columns.encodings import ALL_MISSING, CategoryEncoding
from fastneighbors.core.data.table import Schema, Table
from fastneighbors.core.parallel.pool import Job

# Every value is read as missing, and partial_fit adds no category to an ordered encoding.
_DISCARDED = CategoryEncoding([], True)


def remove_absent_categories(table: Table, job: Job, previous_schema: Schema | None = None) -> Table:
    """Remove the unordered categories that are in no row of `table` and not in `previous_schema`."""
    category_counts = table.schema.count_categories()
    previous_counts = (
        previous_schema.count_categories() if previous_schema else np.zeros_like(category_counts)
    )
    columns = np.flatnonzero(category_counts > previous_counts)
    if not len(columns):
        return table
    rows = table.copy_matrix(job)
    encodings: list[Any] = list(table.schema.encodings or ())
    for column in columns:
        is_present = ~np.isnan(rows[:, column])
        codes = rows[is_present, column].astype(np.intp)
        is_retained = np.arange(category_counts[column]) < previous_counts[column]
        is_retained[codes] = True
        rows[is_present, column] = (np.cumsum(is_retained) - 1)[codes]
        categories = [encodings[column].categories[code] for code in np.flatnonzero(is_retained)]
        encodings[column] = replace(encodings[column], categories=categories) if categories else ALL_MISSING
    return replace(table, parts=[rows], schema=table.schema._replace(encodings=tuple(encodings)))


def discard_columns(schema: Schema, is_discarded: Array) -> Schema:
    """Return `schema` without the categories of the columns in the mask `is_discarded`."""
    if not is_discarded.any():
        return schema
    pairs = zip(schema.encodings or (), is_discarded, strict=True)
    return schema._replace(encodings=tuple(_DISCARDED if flag else encoding for encoding, flag in pairs))


def find_discarded_columns(schema: Schema) -> list[int]:
    """Return the indices of the columns whose categories `discard_columns` removed."""
    return [column for column, encoding in enumerate(schema.encodings or ()) if encoding == _DISCARDED]
