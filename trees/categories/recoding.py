"""Convert fitted trees and row hashes from one schema's category codes to another's.

The two schemas have the same columns. A category that only the target schema has goes where missing values
go, unless it is ordered. A category that only the source schema has must be one that no split needs.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fastneighbors.core.arrays import Array
from fastneighbors.core.columns.encodings import CategoryEncoding, Encoding
from fastneighbors.core.data.table import Schema, Table
from fastneighbors.core.parallel.pool import Job
from trees.data.categorical import MAX_LOW_CARDINALITY
from trees.data.source import DenseSource
from trees.model.ensemble import Ensemble
from trees.model.nodes import (
    ENCODING_OFFSET_SHIFT,
    ENCODING_THRESHOLD_MASK,
    MISSING,
    SPLIT_BY_CATEGORY_ENCODING,
    SPLIT_BY_CATEGORY_SET,
    get_split_column,
)

_UNKNOWN_CODE = -1


def get_category_encodings(schema: Schema) -> dict[int, CategoryEncoding]:
    """Return the encodings of the ordered and unordered categorical columns, by column index."""
    return {
        column: encoding
        for column, encoding in enumerate(schema.encodings or ())
        if isinstance(encoding, CategoryEncoding)
    }


def replace_encodings(schema: Schema, replacements: Mapping[int, Encoding]) -> Schema:
    """Return `schema` with the encodings in `replacements`, which are given by column index."""
    encodings = (replacements.get(column, old) for column, old in enumerate(schema.encodings or ()))
    return schema._replace(encodings=tuple(encodings))


def get_splits(ensemble: Ensemble, tree_index: int) -> tuple[Array, Array, Array]:
    """Return the payload (a writable view), header and column index of each split of one tree."""
    payloads, headers = ensemble.nodes[ensemble.starts[tree_index] : ensemble.starts[tree_index + 1] - 1].T
    return payloads, headers, get_split_column(headers, ensemble.child_offset_bits)


def find_encoding_offsets(payloads: Array, headers: Array, columns: Array) -> dict[int, int]:
    """Return the offset in the tree's `category_encodings` of each column with a target-encoded split."""
    is_encoded = headers & SPLIT_BY_CATEGORY_ENCODING > 0
    encoded_columns, first_splits = np.unique(columns[is_encoded], return_index=True)
    offsets = payloads[is_encoded][first_splits] >> ENCODING_OFFSET_SHIFT
    return dict(zip(encoded_columns.tolist(), offsets.tolist(), strict=True))


def recode_trees(ensemble: Ensemble, source: Schema, target: Schema) -> Ensemble:
    """Return trees that read `target`'s codes. `ensemble.nodes` is modified in place."""
    source_encodings = get_category_encodings(source)
    target_encodings = get_category_encodings(target)
    used_columns = [column for column in source_encodings if ensemble.used_columns[column]]
    source_codes = {
        column: _map_codes(target_encodings[column], source_encodings[column]) for column in used_columns
    }
    changed_columns = [
        column
        for column in used_columns
        if source_encodings[column].categories != target_encodings[column].categories
    ]
    encoding_tables = []
    for tree_index in range(len(ensemble)):
        payloads, headers, columns = get_splits(ensemble, tree_index)
        for column in changed_columns:
            if source_encodings[column].is_ordered:
                splits = columns == column
                thresholds = payloads[splits].view(np.float64)
                payloads[splits] = _recode_thresholds(thresholds, source_codes[column]).view(np.int64)
            else:
                splits = (columns == column) & (headers & SPLIT_BY_CATEGORY_SET > 0)
                payloads[splits] = _recode_bitsets(payloads[splits], source_codes[column])
        segments = [np.zeros(1, np.int32)]  # The other types of split read entry 0, and ignore it.
        for column, offset in find_encoding_offsets(payloads, headers, columns).items():
            assert ensemble.category_encodings is not None
            splits = (columns == column) & (headers & SPLIT_BY_CATEGORY_ENCODING > 0)
            new_offset = sum(map(len, segments))
            payloads[splits] = (new_offset << ENCODING_OFFSET_SHIFT) | (
                payloads[splits] & ENCODING_THRESHOLD_MASK
            )
            # A segment starts with the encoding of a missing value, which _UNKNOWN_CODE selects too.
            source_entries = offset + 1 + np.r_[_UNKNOWN_CODE, source_codes[column]]
            segments.append(ensemble.category_encodings[tree_index, source_entries])
        encoding_tables.append(np.concatenate(segments))
    if not target.count_categories().any():
        return replace(ensemble, category_encodings=None)
    padded_tables = np.zeros((len(ensemble), max(map(len, encoding_tables))), np.int32)
    for padded_table, table in zip(padded_tables, encoding_tables, strict=True):
        padded_table[: len(table)] = table
    return replace(ensemble, category_encodings=padded_tables)


def rehash_rows(
    ensemble: Ensemble, table: Table, targets: Array, source: Schema, target: Schema, n_jobs: int | None
) -> Ensemble:
    """Convert the row hashes of the trees that were fitted on `table` and `targets` to `target`'s codes."""
    samplers = {stats.sampler for stats in ensemble.tree_stats if stats.sampler.row_hashes is not None}
    if not samplers:
        return ensemble
    with Job(n_jobs) as job:
        source_hashes, target_hashes = (
            DenseSource(_recode_table(table, schema), job).hash_rows(targets, job)
            for schema in (source, target)
        )
    replacements = {
        sampler: replace(sampler, row_hashes=target_hashes)
        for sampler in samplers
        if sampler.row_hashes is not None and np.array_equal(sampler.row_hashes, source_hashes)
    }
    tree_stats = [
        stats._replace(sampler=replacements.get(stats.sampler, stats.sampler))
        for stats in ensemble.tree_stats
    ]
    return replace(ensemble, tree_stats=tree_stats)


def _map_codes(source: CategoryEncoding, target: CategoryEncoding) -> Array:
    """Return the code in `target` of each category of `source`, or _UNKNOWN_CODE."""
    codes = {category: code for code, category in enumerate(target.categories)}
    return np.array([codes.get(category, _UNKNOWN_CODE) for category in source.categories], np.int64)


def _recode_table(table: Table, schema: Schema) -> Table:
    """Return a view of `table` with the category codes of `schema`."""
    encodings = get_category_encodings(schema)
    lookups = {}
    for column, encoding in get_category_encodings(table.schema).items():
        if column in encodings and encodings[column].categories != encoding.categories:
            codes = np.r_[_UNKNOWN_CODE, _map_codes(encoding, encodings[column])]
            lookups[column] = np.where(codes == _UNKNOWN_CODE, np.nan, codes)

    def recode_block(block: Array) -> Array:
        block = block.astype(np.float64)
        for column, lookup in lookups.items():
            block[:, column] = lookup[np.fmax(block[:, column] + 1, MISSING).astype(np.intp)]
        return block

    return table.with_transform(recode_block) if lookups else table


def _recode_bitsets(bitsets: Array, source_codes: Array) -> Array:
    """Return category sets for the new codes. Bit `code + 1` is a category, and bit 0 a missing value."""
    recoded = -(bitsets >> MISSING & 1)  # Every category starts on the side of missing values.
    differences = bitsets ^ recoded
    for code, source_code in enumerate(source_codes[:MAX_LOW_CARDINALITY].tolist()):
        if 0 <= source_code < MAX_LOW_CARDINALITY:
            recoded ^= ((differences >> (source_code + 1)) & 1) << (code + 1)
    return recoded


def _recode_thresholds(thresholds: Array, source_codes: Array) -> Array:
    """Move each threshold midway between the new codes of the two ordered categories that it separates."""
    codes = np.flatnonzero(source_codes != _UNKNOWN_CODE)
    # A threshold beyond all categories separates only missing values, and must stay beyond the new ones.
    midpoints = np.r_[-np.inf, (codes[:-1] + codes[1:]) / 2, np.inf]
    return midpoints[np.arange(len(codes)).searchsorted(thresholds, "right")]
