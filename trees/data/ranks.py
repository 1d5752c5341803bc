"""Replaces each value by its rank among the distinct values of its column.

Ranks count from 1, and a missing value has rank MISSING. The split search needs only the order of values, so
it reads these int32 ranks for any dtype. They are stored in row-major order: a node's rows then occupy few
cache lines, and a small subtree stays in the cache.

A column of integers in a narrow range is ranked with a lookup table. Other columns are ranked by sorting
uint64 "sort keys", which hold a value's leading bits followed by its row index.

In the kernels, `columns` is float32 or float64, `ranks` is int32 and `sort_keys` is uint64. All three have
shape [n_columns, n_rows], without padding.
"""

import numpy as np

from fastneighbors.core import simd
from fastneighbors.core.arrays import Array, make_chunks
from fastneighbors.core.jit.decorators import as_int, inline, kernel, simd_kernel
from fastneighbors.core.parallel.pool import Job, TaskGenerator
from trees.data.source import DenseSource
from trees.model.nodes import MISSING

_VALUES_PER_TASK = 1 << 17
_MAX_LOOKUP_SIZE = 1 << 16  # entries
_PREFETCH_ROWS = 64
_COLUMNS_PER_PASS = 4  # They are read in one pass over the rows, into 4 to 8 bytes per row each.
_WIDE_COLUMNS_PER_PASS = 32  # In a wide table, a pass uses whole cache lines of each row.
_MIN_WIDE_PASSES = 12  # For each thread. This keeps the copies of columns a small part of the table.
_MAX_MOVES_PER_ROW = 4  # Beyond this, insertion sort is abandoned.
_SIGN_BIT = -1 << 63


def rank_columns(source: DenseSource, job: Job) -> tuple[Array, Array, Array]:
    """Return the ranks, each column's largest rank, and whether each column has missing values.

    The ranks are int32[n_rows, n_columns + n_columns % 2], so that `pack_ranks` can pack them in place.
    """
    n_rows, n_columns = source.shape
    ranks = np.zeros((n_rows, n_columns + n_columns % 2), np.int32)
    max_ranks = np.empty(n_columns, np.int64)
    has_missing = np.empty(n_columns, bool)

    def rank_group(group: slice) -> TaskGenerator:
        columns = source.read_columns(group)
        column_ranks = np.empty(columns.shape, np.int32)
        for chunk in make_chunks(len(columns), _VALUES_PER_TASK // n_rows):
            fill_ranks(columns[chunk], column_ranks[chunk])
            yield 0
        has_missing[group] = column_ranks.min(axis=1) == MISSING
        max_ranks[group] = column_ranks.max(axis=1)
        _write_columns(column_ranks, group.start, ranks)

    columns_per_thread = n_columns // job.n_threads
    columns_per_pass = max(
        min(_COLUMNS_PER_PASS, columns_per_thread // 2),
        min(_WIDE_COLUMNS_PER_PASS, columns_per_thread // _MIN_WIDE_PASSES),
    )
    job.run(rank_group, make_chunks(n_columns, max(columns_per_pass, _VALUES_PER_TASK // n_rows)))
    return ranks, max_ranks, has_missing


def fill_ranks(columns: Array, ranks: Array) -> None:
    """Write the ranks of `columns` to `ranks`. Both have shape [n_columns, n_rows]."""
    needs_sort = np.empty(len(columns), bool)
    lookup = np.empty(min(columns.shape[1], _MAX_LOOKUP_SIZE), np.int32)
    _rank_integers(columns, lookup, ranks, needs_sort)
    if needs_sort.all():
        _rank_by_sorting(columns, ranks)
    elif needs_sort.any():
        remaining_ranks = ranks[needs_sort]
        _rank_by_sorting(columns[needs_sort], remaining_ranks)
        ranks[needs_sort] = remaining_ranks


def _rank_by_sorting(columns: Array, ranks: Array) -> None:
    """Fill `ranks` by sorting packed keys, which is several times faster than the fallback, `argsort`."""
    row_bits = columns.shape[1].bit_length()
    sort_keys = np.empty(columns.shape, np.uint64)
    is_lossless = _pack_sort_keys(columns, row_bits, sort_keys)
    sort_keys.sort()
    while not _rank_sorted_keys(columns, sort_keys, row_bits, is_lossless, ranks):
        sort_keys = columns.argsort().view(np.uint64)


@simd_kernel
def _write_columns(ranks: Array, first_column: int, matrix: Array) -> None:
    """Transpose `ranks` into `matrix`, int32[n_rows, any], from `first_column` on."""
    for row in range(len(matrix)):
        simd.prefetch(matrix, (row + _PREFETCH_ROWS, first_column))
        out = matrix[row, first_column:]
        for column in range(len(ranks)):
            out[column] = ranks[column, row]


@simd_kernel
def _rank_integers(columns: Array, lookup: Array, ranks: Array, needs_sort: Array) -> None:
    """Rank the integer columns whose range fits in `lookup`, int32. Flag the others in `needs_sort`, bool."""
    for column in range(len(columns)):
        values = columns[column]
        low = np.inf
        high = -np.inf
        for value in values:
            low = value if value < low else low  # These comparisons ignore NaN.
            high = value if value > high else high
            needs_sort[column] = np.floor(value) < value or high - low >= len(lookup)
            if needs_sort[column]:
                break
        if needs_sort[column]:
            continue
        table = lookup[: int(max(high - low + 1, 0))]
        table[:] = 0
        for value in values:
            if value == value:
                table[np.uint32(value - low)] = 1
        rank = 0
        for index in range(len(table)):
            rank += table[index]
            table[index] = rank
        for row in range(len(values)):
            ranks[column, row] = (
                table[np.uint32(values[row] - low)] if values[row] == values[row] else MISSING
            )


@inline
def _to_sortable_bits(value: float) -> np.uint64:
    """Return an integer that sorts as `value` does. NaN gives 0, unlike the leading bits of any number."""
    bits = np.float64(value + 0.0).view(np.int64)  # Adding zero turns -0.0 into 0.0.
    return np.uint64((bits ^ ((bits >> 63) | _SIGN_BIT)) & -as_int(value == value))


@kernel
def _pack_sort_keys(columns: Array, row_bits: int, sort_keys: Array) -> bool:
    """Fill `sort_keys`, and return whether the row indices replaced only zero bits of the values."""
    shift = np.uint64(row_bits)
    used_bits = 0
    for column in range(len(columns)):
        for row in range(columns.shape[1]):
            leading_bits = _to_sortable_bits(columns[column, row]) >> shift << shift
            sort_keys[column, row] = leading_bits | np.uint64(row)
            used_bits |= as_int(np.float64(columns[column, row]).view(np.int64))
    return not used_bits & ((1 << row_bits) - 1)


@simd_kernel
def _rank_sorted_keys(
    columns: Array, sort_keys: Array, row_bits: int, is_lossless: bool, ranks: Array
) -> bool:
    """Fill `ranks` from sorted keys, or return False if truncation left too many values out of order."""
    row_mask = np.uint64((1 << row_bits) - 1)
    for column in range(len(columns)):
        values = columns[column]
        keys = sort_keys[column]
        column_ranks = ranks[column]
        if not is_lossless and not _sort_tied_keys(values, keys, row_mask):
            return False
        rank = 0
        previous_bits = np.uint64(0)
        for i in range(len(keys)):
            row = keys[i] & row_mask
            prefetch_row = keys[np.uint64(min(i + _PREFETCH_ROWS, len(keys) - 1))] & row_mask
            simd.prefetch(column_ranks, prefetch_row)
            if is_lossless:
                bits = keys[i] ^ row
            else:
                simd.prefetch(values, prefetch_row)
                bits = _to_sortable_bits(values[row])
            rank += bits != previous_bits
            column_ranks[row] = rank if bits else MISSING
            previous_bits = bits
    return True


@inline
def _sort_tied_keys(values: Array, keys: Array, row_mask: np.uint64) -> bool:
    """Insertion-sort one column's keys that have equal leading bits. Return False if that takes too long."""
    remaining_moves = _MAX_MOVES_PER_ROW * len(keys)
    for i in range(1, len(keys)):
        key = keys[i]
        index = i
        while (
            index
            and (keys[index - 1] ^ key) <= row_mask
            and values[keys[index - 1] & row_mask] > values[key & row_mask]
        ):
            keys[index] = keys[index - 1]
            index -= 1
        keys[index] = key
        remaining_moves -= i - index
        if remaining_moves < 0:
            return False
    return True
