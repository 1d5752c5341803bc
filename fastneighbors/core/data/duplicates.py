"""Detection of training rows that a join or oversampling has duplicated.

A duplicate leaks its target into the validation of its copies, so they must form one group. In a table of a
few discrete columns, however, equal rows are independent observations, and new rows will repeat them too.

A "record" is a distinct combination of features and targets, and a "cell" is a distinct combination of
features alone. Independent rows in one cell are a "conflict" if their targets differ. The rows of a record
are duplicates if one of three tests excludes chance:

1. The columns have too many combinations for rows to share a cell, and conflicts are rare. The first
   condition assumes independent columns, and the second catches the tables where that is wrong.
2. The target is continuous and noisy, so independent rows do not share a record even if they share a cell.
3. The target is noisy, and the row counts of all records have a common divisor.
"""

from typing import Any

import numpy as np

from fastneighbors.core.algorithms.hashing import hash_csr_rows, hash_matrix_rows
from fastneighbors.core.algorithms.random import GOLDEN_RATIO_64
from fastneighbors.core.arrays import Array
from fastneighbors.core.data.groups import encode_groups, read_groups
from fastneighbors.core.data.table import Table
from fastneighbors.core.parallel.pool import Job

_MIN_RECORDS = 30  # Fewer are no evidence for any of the tests.
_MAX_ROWS_PER_SQUARED_RECORD_COUNT = 0.25  # With more rows, the table lists a few records many times.
_MAX_CONFLICT_FRACTION = 0.15  # Of the rows that share a cell, those whose cell has a conflict.
_MAX_COLLISIONS_PER_RECORD = 0.05  # The expected number of other records in its cell.
_MIN_EXCESS_FACTOR = 10  # The observed repeats over those that chance explains.
_MIN_DISTINCT_TARGET_FRACTION = 0.9  # Of the records, for a target to count as continuous.
_MAX_SAMPLE_ELEMENTS = 1 << 16  # Rows times columns, for the estimate of chance collisions.
# A record with more rows is a default value, unless oversampling has produced at least that many of them.
_MIN_DEFAULT_VALUE_ROWS = 257
_MIN_OVERSAMPLED_RECORDS = 5
_PILOT_ROWS = 32_768  # A large table is first tested on a sample of about this size.
_MIN_PILOT_REPEATS = 30  # Cells with several rows.


def resolve_groups(groups: Any, table: Table, target_values: Array, job: Job) -> Array | None:
    """Return the group codes of the user's `groups`, or `find_duplicate_groups` if that is None."""
    if groups is None:
        return find_duplicate_groups(table, target_values, job)
    return read_groups(groups, len(table))


def find_duplicate_groups(table: Table, target_values: Array, job: Job) -> Array | None:
    """Return group codes that are equal only among duplicates, or None if there are no duplicates.

    `target_values` has the encoded targets, [n_outputs, n_rows].
    """
    cell_hashes = _hash_table(table, job)
    if len(table) > 2 * _PILOT_ROWS:
        # A range of hashes is a random sample of whole cells. Enough repeats in it decide the tests.
        rows = np.flatnonzero(cell_hashes < 2**64 * _PILOT_ROWS // len(table))
        repeated_count = _count_distinct(_find_repeats(cell_hashes[rows]))
        if (
            repeated_count >= _MIN_PILOT_REPEATS
            and _label_duplicates(table, rows, cell_hashes[rows], target_values[:, rows]) is None
        ):
            return None
    labels = _label_duplicates(table, None, cell_hashes, target_values)
    return None if labels is None else encode_groups(labels)


def _label_duplicates(
    table: Table, rows: Array | None, cell_hashes: Array, target_values: Array
) -> Array | None:
    """Return labels that are equal only among duplicates, or None if there are none.

    The arrays are for `rows`, which are a sample of whole cells, or for all rows if that is None.
    """
    row_count = len(cell_hashes)
    target_hashes = hash_matrix_rows(target_values.T.astype(np.float64, "C"))
    record_hashes = target_hashes * np.uint64(GOLDEN_RATIO_64)
    record_hashes += cell_hashes
    record_count = _count_distinct(record_hashes)
    sampling_factor = 1.0 if rows is None else len(table) / _PILOT_ROWS
    max_rows = _MAX_ROWS_PER_SQUARED_RECORD_COUNT * record_count**2 * sampling_factor
    if not _MIN_RECORDS <= record_count < row_count <= max_rows:
        return None

    order = record_hashes.argsort()
    sorted_hashes = record_hashes[order]
    record_starts = np.flatnonzero(np.r_[True, sorted_hashes[1:] != sorted_hashes[:-1]])
    row_counts = np.diff(record_starts, append=row_count)
    first_rows = np.minimum.reduceat(order, record_starts)
    is_default_value = row_counts >= _MIN_DEFAULT_VALUE_ROWS
    is_default_value &= np.count_nonzero(is_default_value) < _MIN_OVERSAMPLED_RECORDS
    is_repeated = (row_counts > 1) & ~is_default_value

    cells = cell_hashes[first_rows]
    has_conflict = np.isin(cells, _find_repeats(cells))
    conflicting_row_count = row_counts[has_conflict & ~is_default_value].sum()
    shared_row_count = conflicting_row_count + row_counts[is_repeated & ~has_conflict].sum()
    repeated_count = int(np.count_nonzero(is_repeated))
    has_unique_cells = conflicting_row_count < _MAX_CONFLICT_FRACTION * shared_row_count and _exceeds_chance(
        table, first_rows if rows is None else rows[first_rows], repeated_count, sampling_factor
    )
    has_unique_targets = (
        repeated_count - _count_distinct(cells[is_repeated]) >= _MIN_RECORDS
        and _count_distinct(target_hashes[first_rows]) >= _MIN_DISTINCT_TARGET_FRACTION * record_count
    )
    labels = np.empty(row_count, np.int64)
    if has_unique_cells or has_unique_targets:
        is_single = np.repeat(is_default_value, row_counts)
        labels[order] = np.where(is_single, order, np.repeat(first_rows, row_counts))
    elif has_conflict.any() and (copy_count := np.gcd.reduce(row_counts)) > 1:
        labels[record_hashes.argsort(kind="stable")] = np.arange(row_count) // copy_count
    else:
        return None
    return labels


def _hash_table(table: Table, job: Job) -> Array:
    """Return the uint64 hash of each row."""
    if table.is_sparse and not table.transforms:
        return hash_csr_rows(table.read_csr(slice(None)))
    hashes = np.empty(len(table), np.uint64)

    def hash_chunk(chunk: slice) -> None:
        hashes[chunk] = hash_matrix_rows(table.read_rows(chunk))

    job.run(hash_chunk, table.make_row_chunks())
    return hashes


def _find_repeats(hashes: Array) -> Array:
    """Return `hashes` without the first occurrence of each value."""
    sorted_hashes = np.sort(hashes)  # This is several times faster than `np.unique`.
    return sorted_hashes[1:][sorted_hashes[1:] == sorted_hashes[:-1]]


def _count_distinct(hashes: Array) -> int:
    return len(hashes) - len(_find_repeats(hashes))


def _exceeds_chance(table: Table, first_rows: Array, repeated_count: int, sampling_factor: float) -> bool:
    """Return whether independent columns would repeat far fewer than `repeated_count` of some records.

    `first_rows` has a row of each of those records, and the table has `sampling_factor` times as many.
    """
    sample_size = min(max(_MIN_RECORDS, _MAX_SAMPLE_ELEMENTS // table.n_columns), len(first_rows))
    rows = np.sort(np.random.default_rng(0).choice(np.sort(first_rows), sample_size, replace=False))
    if table.is_sparse and not table.transforms:
        entries = table.parts[0][rows]
        sample = entries[:, np.unique(entries.indices)].toarray()  # The other columns are constant.
    else:
        sample = table.read_rows(rows)
    collision_probability = np.prod(_estimate_collision_probabilities(sample))
    collisions_per_record = collision_probability * len(first_rows) * sampling_factor
    expected_count = collisions_per_record * len(first_rows) / 2
    return bool(
        collisions_per_record <= _MAX_COLLISIONS_PER_RECORD
        and repeated_count >= _MIN_EXCESS_FACTOR * expected_count
    )


def _estimate_collision_probabilities(sample: Array) -> Array:
    """Return, for each column of `sample`, the probability that two independent rows have the same value.

    The sampled rows are distinct, which hides the collisions in a table with one decisive column. So the
    estimate is at least that of a uniform distribution on a grid whose step is the column's smallest one.
    """
    values = np.sort(sample.astype(np.float64) / 2, axis=0)  # Halved, so that differences cannot overflow.
    steps = np.diff(values, axis=0)
    is_equal = (steps == 0) | np.isnan(values[:-1])  # Missing values sort last.
    indices = np.arange(1, len(values))[:, None]
    earlier_equal_counts = indices - np.maximum.accumulate(np.where(is_equal, 0, indices), axis=0)
    pair_fractions = 2 * earlier_equal_counts.sum(axis=0) / (len(values) * (len(values) - 1))
    min_steps = np.min(steps, axis=0, where=steps > 0, initial=np.inf)
    with np.errstate(over="ignore"):
        grid_sizes = np.nansum(steps, axis=0) / min_steps + 1 + np.isnan(values[-1])
    return np.maximum(pair_fractions, 1 / grid_sizes)
