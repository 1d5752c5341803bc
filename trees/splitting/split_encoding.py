"""Converts the best split of a node's keys to a condition that the fitted tree can apply to any row."""

import numpy as np

from fastneighbors.core.arrays import Array
from fastneighbors.core.jit.decorators import as_int, inline
from trees.data.categorical import HIGH_CARDINALITY, LOW_CARDINALITY, MAX_CATEGORY_ENCODING
from trees.data.source import ROW_PAIR_SHIFT
from trees.model.nodes import MISSING, MISSING_GOES_RIGHT, SPLIT_BY_CATEGORY_ENCODING, SPLIT_BY_CATEGORY_SET
from trees.splitting.binning import find_adjacent_rows
from trees.splitting.sort_keys import ColumnState, SplitKeys, get_column_type
from trees.splitting.split_records import BETWEEN_ROWS, REQUIRES_FLOAT64

_TABLE_START_SHIFT = 32  # bits, in the payload of a SPLIT_BY_CATEGORY_ENCODING node


@inline
def encode_split(
    columns: ColumnState,
    rows: Array,
    column: int,
    codes: Array,
    keys: SplitKeys,
    split_key: int,
    n_left: int,
) -> tuple[int, int]:
    """Return the split's payload and flags, as `trees.model.nodes` and `split_records` define them.

    `rows` is uint32[n_node_rows]. `codes` and `keys` are the results of `finish_search`.
    """
    has_threshold = keys.threshold == keys.threshold
    below, above = (0, 0) if has_threshold else find_adjacent_rows(keys.keys, len(rows), split_key)
    # If the node has no missing values, those that occur at prediction time go to the larger child.
    missing_goes_right = keys.missing_key > split_key if keys.missing_key >= 0 else 2 * n_left <= len(rows)
    missing_flag = MISSING_GOES_RIGHT * missing_goes_right
    column_type = get_column_type(columns, column)
    if column_type == LOW_CARDINALITY:
        mask = _find_right_categories(codes, keys.keys, len(rows), split_key, missing_goes_right)
        return mask, SPLIT_BY_CATEGORY_SET | (MISSING_GOES_RIGHT * ((mask >> MISSING) & 1))
    if column_type == HIGH_CARDINALITY:
        next_key = as_int(keys.keys[above])
        if has_threshold:
            encoding = int(min(keys.threshold, MAX_CATEGORY_ENCODING))
        elif keys.missing_key == split_key:  # Only missing values go left.
            encoding = MISSING
        elif keys.missing_key == next_key:  # Only missing values go right.
            encoding = MAX_CATEGORY_ENCODING
        else:
            encoding = (split_key + next_key) // 2
        payload = (columns.layout.table_starts[column] << _TABLE_START_SHIFT) | encoding
        return payload, SPLIT_BY_CATEGORY_ENCODING | missing_flag
    if has_threshold:
        threshold_bits = as_int(np.float64(keys.threshold).view(np.int64))
        return threshold_bits, missing_flag | (REQUIRES_FLOAT64 * keys.requires_float64)
    return (as_int(rows[below]) << ROW_PAIR_SHIFT) | as_int(rows[above]), BETWEEN_ROWS | missing_flag


@inline
def _find_right_categories(
    codes: Array, keys: Array, n_rows: int, split_key: int, missing_goes_right: bool
) -> int:
    """Return a bit mask of the codes that go right. Categories that the node lacks follow missing values."""
    present_mask = right_mask = 0
    for i in range(n_rows):
        present_mask |= 1 << as_int(codes[i])
        right_mask |= as_int(keys[i] > split_key) << as_int(codes[i])
    if (present_mask >> MISSING) & 1:
        missing_goes_right = ((right_mask >> MISSING) & 1) != 0
    return right_mask | ~present_mask if missing_goes_right else right_mask
