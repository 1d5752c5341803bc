"""Decide which categories a tree model stores: a warm start adds some, and a fit drops the unused ones."""

from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from itertools import compress, pairwise
from typing import Any

import numpy as np

from fastneighbors.core.arrays import Array
from fastneighbors.core.columns.encodings import (
    ALL_MISSING,
    NUMBERS,
    CategoryEncoding,
    Encoding,
    choose_encoding,
)
from fastneighbors.core.columns.reading import CategoryColumn, Column
from fastneighbors.core.data.numeric_categories import read_categories_as_numbers
from fastneighbors.core.data.sources import open_matching_source
from fastneighbors.core.data.table import Schema, Table
from fastneighbors.core.data.validation import (
    ANY_COLUMNS,
    read_additional_training_table,
    read_matching_table,
)
from trees.categories.recoding import (
    find_encoding_offsets,
    get_category_encodings,
    get_splits,
    recode_trees,
    replace_encodings,
)
from trees.data.categorical import MAX_LOW_CARDINALITY
from trees.model.ensemble import Ensemble
from trees.model.nodes import MISSING, SPLIT_BY_CATEGORY_SET


def drop_unused_categories(schema: Schema, ensemble: Ensemble) -> tuple[Schema, Ensemble]:
    """Remove the categories that no split needs. `ensemble.nodes` is modified in place."""
    encodings = get_category_encodings(schema)
    replacements = {
        column: encodings[column].select_categories(list(compress(encodings[column].categories, is_needed)))
        for column, is_needed in _find_needed_categories(encodings, ensemble).items()
        if not is_needed.all()
    }
    if not replacements:
        return schema, ensemble
    reduced_schema = replace_encodings(schema, replacements)
    return reduced_schema, recode_trees(ensemble, schema, reduced_schema)


def read_warm_start_table(
    X: Any, schema: Schema, ensemble: Ensemble, estimator_name: str, categorical_features: Any
) -> Table:
    """Read `X` with `schema`, extended by new categories and by the types of all-missing columns."""
    if not (get_category_encodings(schema) or schema.count_all_missing_columns()):
        return read_matching_table(X, ANY_COLUMNS, schema, estimator_name)
    schema = _prepare_encodings(X, schema, ensemble, estimator_name)
    table = read_additional_training_table(X, ANY_COLUMNS, schema, estimator_name, categorical_features)
    # Sorted codes make a warm start on the same rows equal to a single fit. Only the first
    # MAX_LOW_CARDINALITY codes have a bit, so the categories of a bit-set split must not move beyond them.
    has_bitsets = _merge_bitsets(ensemble) != 0
    replacements = {}
    for column, encoding in get_category_encodings(table.schema).items():
        if not encoding.is_ordered and not (
            has_bitsets[column] and len(encoding.categories) > MAX_LOW_CARDINALITY
        ):
            sorted_encoding = choose_encoding(_make_category_column(encoding.categories), True, "X")
            if (
                isinstance(sorted_encoding, CategoryEncoding)
                and sorted_encoding.categories != encoding.categories
            ):
                replacements[column] = replace(encoding, categories=sorted_encoding.categories)
    if not replacements:
        return table
    return read_matching_table(X, ANY_COLUMNS, replace_encodings(table.schema, replacements), estimator_name)


def read_without_categories(
    X: Any, table: Table, estimator_name: str, earlier_schema: Schema | None = None
) -> Table:
    """Apply `categorical_features=None` to `table`, except in the categorical columns of `earlier_schema`."""
    table = read_categories_as_numbers(X, table, estimator_name, earlier_schema)
    fixed_columns = get_category_encodings(earlier_schema) if earlier_schema else {}
    for column, encoding in get_category_encodings(table.schema).items():
        if not encoding.is_ordered and column not in fixed_columns:
            column_name = table.schema.format_column_name(column)
            raise ValueError(
                f"X column {column_name} holds categories that are not all numbers, such as "
                f"{encoding.categories[-1]!r}, but categorical_features=None means that no column is "
                "categorical. Pass categorical_features='from_dtype'."
            )
    return table


def _make_category_column(categories: list[Any]) -> CategoryColumn:
    return CategoryColumn(categories, np.arange(len(categories)))


def _merge_bitsets(ensemble: Ensemble) -> Array:
    """Return int64[n_columns], with bit `code + 1` set if a split separates that code from missing values."""
    merged = np.zeros(len(ensemble.has_missing), np.int64)
    for tree_index in range(len(ensemble)):
        payloads, headers, columns = get_splits(ensemble, tree_index)
        is_bitset = headers & SPLIT_BY_CATEGORY_SET > 0
        bitsets = payloads[is_bitset]
        np.bitwise_or.at(merged, columns[is_bitset], bitsets ^ -(bitsets >> MISSING & 1))
    return merged


def _find_needed_categories(encodings: dict[int, CategoryEncoding], ensemble: Ensemble) -> dict[int, Array]:
    """Return a mask of each column's categories. Rules name both sides of a split, so both are needed."""
    if not encodings:
        return {}
    bitsets = _merge_bitsets(ensemble)
    masks = {}
    for column, encoding in encodings.items():
        masks[column] = mask = np.zeros(len(encoding.categories), bool)
        if encoding.is_ordered:
            mask[:] = ensemble.used_columns[column]
        elif len(mask) <= MAX_LOW_CARDINALITY:
            mask[:] = bitsets[column] != 0
        else:
            mask[:MAX_LOW_CARDINALITY] = bitsets[column] >> np.arange(1, MAX_LOW_CARDINALITY + 1) & 1
    encoding_tables = () if ensemble.category_encodings is None else ensemble.category_encodings
    for tree_index, encoding_table in enumerate(encoding_tables):
        for column, offset in find_encoding_offsets(*get_splits(ensemble, tree_index)).items():
            masks[column] |= encoding_table[offset + 1 :][: len(masks[column])] != MISSING
    return masks


def _prepare_encodings(X: Any, schema: Schema, ensemble: Ensemble, estimator_name: str) -> Schema:
    """Make the changes to `schema` that `read_additional_training_table` leaves to the model."""
    replacements: dict[int, Encoding] = {}
    ordered_encodings = {}
    for column, encoding in enumerate(schema.encodings or ()):
        if encoding == ALL_MISSING and ensemble.used_columns[column]:
            replacements[column] = NUMBERS  # A warm start in format version 1 could split this column.
        elif isinstance(encoding, CategoryEncoding) and encoding.is_ordered:
            if encoding.categories:
                ordered_encodings[column] = encoding
            else:
                replacements[column] = ALL_MISSING  # No split uses it, so any order is valid.
    if ordered_encodings:
        source = open_matching_source(X, "X", ANY_COLUMNS, schema, estimator_name)
        for column, (values, description) in enumerate(source.iter_columns()):
            if column in ordered_encodings:
                replacements[column] = _extend_order(ordered_encodings[column], values, description)
    return replace_encodings(schema, replacements)


def _extend_order(encoding: CategoryEncoding, values: Column, description: str) -> CategoryEncoding:
    """Insert the new categories of `values` at the positions that its dtype declares."""
    observed = CategoryEncoding([], False).with_new_categories(values).categories
    is_new = np.isnan(encoding.encode_column(_make_category_column(observed), description))
    if not is_new.any():
        return encoding
    if isinstance(values, CategoryColumn) and values.is_ordered:
        codes = encoding.encode_column(_make_category_column(values.categories), description).tolist()
        declared = [
            category if np.isnan(code) else encoding.categories[int(code)]
            for category, code in zip(values.categories, codes, strict=True)
        ]
        if merged := _merge_orders(encoding.categories, declared):
            return replace(encoding, categories=merged)
    raise ValueError(
        f"With warm_start, {description} has the new category {observed[is_new.argmax()]!r}, whose position "
        "among the ordered categories of the earlier fit is not known. Give the column an ordered "
        "categorical dtype that lists the earlier categories in their earlier order, and the new ones."
    )


def _merge_orders(first: list[Any], second: list[Any]) -> list[Any] | None:
    """Return the only order that agrees with both lists, or None if there is none or more than one."""
    adjacent_pairs = {*pairwise(first), *pairwise(second)}
    sorter = TopologicalSorter[Any](dict.fromkeys(first + second, ()))
    for lower, higher in adjacent_pairs:
        sorter.add(higher, lower)
    try:
        merged = list(sorter.static_order())
    except CycleError:
        return None
    return merged if adjacent_pairs.issuperset(pairwise(merged)) else None
