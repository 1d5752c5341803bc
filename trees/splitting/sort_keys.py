"""Converts a column's ranks in a node to the keys by which the threshold search orders rows.

Missing values and categories become ordinary keys, so one search handles them. A column can have several
variants: missing values on the right and on the left, or several orderings of its categories.

With two classes, or with squared error, sorting categories by their mean target finds the best of all subsets
(Breiman, Friedman, Olshen and Stone, "Classification and Regression Trees", 1984).

`ranks`, `codes`, `keys` and `out` are padded int32 arrays with one element per row of the node.
"""

from typing import NamedTuple

import numpy as np

from fastneighbors.core import simd
from fastneighbors.core.arrays import Array
from fastneighbors.core.jit.decorators import as_int, inline
from trees.criteria.base import get_ordering_value
from trees.data.categorical import (
    HIGH_CARDINALITY,
    LOW_CARDINALITY,
    MAX_LOW_CARDINALITY,
    NUMERIC,
    ColumnLayout,
)
from trees.model.nodes import MISSING
from trees.splitting.binning import KEY_LANES, MAX_KEY, pad_keys
from trees.splitting.context import SplitContext

NO_MISSING_KEY = -1

# The columns of `ColumnState.category_stats`.
_WEIGHT = 0
_MEAN = 1


class ColumnState(NamedTuple):
    """The state for columns with missing values or categories."""

    layout: ColumnLayout  # The type of each column.
    fold_keys: Array  # int32[n_fold_codes]: this tree's target encoding of each fold code.
    is_uninformative: Array  # bool[n_columns]: whether this tree encodes all its categories as MISSING.
    category_stats: Array  # float64[MAX_LOW_CARDINALITY + 1, 2]: _WEIGHT and _MEAN. All 0 between calls.
    category_keys: Array  # int32[MAX_LOW_CARDINALITY + 1]: each category's key in the latest ordering.


class SplitKeys(NamedTuple):
    """The keys of a candidate, and what `split_encoding` needs to convert a split of them."""

    keys: Array  # int32[n_node_rows], padded.
    missing_key: int  # The key of the missing values, or NO_MISSING_KEY.
    threshold: float  # NaN unless the splitter chose the threshold itself.
    requires_float64: bool  # Whether a cast to float32 would move a row across `threshold`.


def allocate_column_state(layout: ColumnLayout) -> ColumnState:
    return ColumnState(
        layout=layout,
        fold_keys=np.zeros(layout.n_fold_codes, np.int32),
        is_uninformative=np.zeros(len(layout.column_types), bool),
        category_stats=np.zeros((MAX_LOW_CARDINALITY + 1, 2)),
        category_keys=np.zeros(MAX_LOW_CARDINALITY + 1, np.int32),
    )


@inline
def get_column_type(columns: ColumnState, column: int) -> int:
    return as_int(columns.layout.column_types[np.uint64(column)])


@inline
def compute_keys(
    columns: ColumnState, context: SplitContext, column: int, ranks: Array, variant: int, out: Array
) -> tuple[Array, int, int]:
    """Return the keys of `variant`, which are `ranks` or `out`, the missing key, and the variant count."""
    column_type = get_column_type(columns, column)
    if column_type == NUMERIC:
        return ranks, NO_MISSING_KEY, 1
    keys = compute_category_keys(columns, context, column, ranks, variant, out)
    # `keys` may be `out`. That is safe, because each vector is read before it is written.
    missing_key = _assign_missing_key(column_type, keys, len(context.weights), variant, out)
    if missing_key >= 0:
        return out, missing_key, 2
    return keys, NO_MISSING_KEY, context.node.n_orderings if column_type == LOW_CARDINALITY else 1


@inline
def compute_category_keys(
    columns: ColumnState, context: SplitContext, column: int, codes: Array, ordering: int, out: Array
) -> Array:
    """Write a categorical column's keys to `out` and return it. For a numeric column, return `codes`."""
    column_type = get_column_type(columns, column)
    if column_type == LOW_CARDINALITY:
        _sort_categories(columns, context, codes, ordering)
    elif column_type != HIGH_CARDINALITY:
        return codes
    key_table = columns.category_keys if column_type == LOW_CARDINALITY else columns.fold_keys
    n_rows = len(context.weights)
    for i in range(n_rows):
        out[i] = key_table[np.uint32(codes[i])]
    pad_keys(out, n_rows)
    return out


@inline
def _sort_categories(columns: ColumnState, context: SplitContext, codes: Array, ordering: int) -> None:
    """Give the node's categories, including MISSING, keys from 1 up in the order of their means."""
    stats = columns.category_stats
    present_mask = 0
    for row in range(len(context.weights)):
        code = np.uint32(codes[row])
        weight = context.weights[row]
        stats[code, _WEIGHT] += weight
        stats[code, _MEAN] += get_ordering_value(context.criterion, ordering, row, weight)
        present_mask |= 1 << as_int(code)

    pending_mask = present_mask
    while pending_mask:
        category = simd.count_trailing_zeros(pending_mask)
        pending_mask &= pending_mask - 1
        stats[category, _MEAN] /= stats[category, _WEIGHT]
        columns.category_keys[category] = 1
        lower_mask = present_mask & ((1 << category) - 1)
        while lower_mask:
            other = simd.count_trailing_zeros(lower_mask)
            lower_mask &= lower_mask - 1
            is_after = stats[other, _MEAN] <= stats[category, _MEAN]
            columns.category_keys[category] += is_after
            columns.category_keys[other] += not is_after

    while present_mask:
        category = simd.count_trailing_zeros(present_mask)
        present_mask &= present_mask - 1
        stats[category, _WEIGHT] = 0.0
        stats[category, _MEAN] = 0.0


@inline
def find_nonmissing_range(keys: Array, n_rows: int) -> tuple[int, int, bool]:
    """Return the smallest and largest keys other than MISSING, and whether MISSING occurs."""
    min_keys = simd.splat(np.int32(MAX_KEY), KEY_LANES)
    max_keys = simd.splat(np.int32(MISSING), KEY_LANES)
    missing_mask = 0
    for offset in range(0, n_rows, KEY_LANES):
        vector = simd.load(keys, offset, KEY_LANES)
        min_keys = simd.minimum(min_keys, simd.where(vector == MISSING, MAX_KEY, vector))
        max_keys = simd.maximum(max_keys, vector)
        missing_mask |= simd.to_bitmask(vector == MISSING)
    return as_int(simd.reduce_min(min_keys)), as_int(simd.reduce_max(max_keys)), missing_mask != 0


@inline
def _assign_missing_key(column_type: int, keys: Array, n_rows: int, variant: int, out: Array) -> int:
    """Copy `keys` to `out`, with MISSING just above the other keys (variant 0) or just below (variant 1).

    Return the new key of the missing values. If none or all are missing, only return NO_MISSING_KEY.
    """
    if column_type == LOW_CARDINALITY:
        return NO_MISSING_KEY
    min_key, max_key, has_missing = find_nonmissing_range(keys, n_rows)
    if not has_missing or min_key > max_key:
        return NO_MISSING_KEY
    missing_key = min_key - 1 if variant else max_key + 1
    for offset in range(0, n_rows, KEY_LANES):
        vector = simd.load(keys, offset, KEY_LANES)
        simd.store(out, offset, simd.where(vector == MISSING, missing_key, vector))
    return missing_key
