"""Keep a row's own group out of its validation. `groups` has a non-negative code for each indexed row."""

import math

import numpy as np

from fastneighbors.backends.base import Neighbors
from fastneighbors.core.algorithms.counting_sort import group_by_key
from fastneighbors.core.arrays import Array
from fastneighbors.index.dense_index import DenseIndex

# The rows of a group up to this size are removed from the results. A larger group is masked in the search.
_MAX_SMALL_GROUP_ROWS = 256
# More large groups than this share their masks, which hides a few percent of the other rows too.
_MAX_MASKED_SEARCHES = 64
_MIN_LEARNING_ROWS = 2048
_MIN_ROWS_PER_SELECTED_ROW = 10  # In a group. Smaller groups are often near copies of one row.


def has_several_groups(groups: Array | None) -> bool:
    """Return whether each row has a row in another group. None means that each row is its own group."""
    return groups is None or bool((groups != groups[0]).any())


def find_validation_neighbors(
    index: DenseIndex, rows: Array, k: int, groups: Array | None, n_jobs: int | None
) -> Neighbors:
    """Return up to `k` neighbors of the indexed `rows`, excluding each row itself and its group.

    The number of neighbors does not depend on `rows`. There must be at least two groups.
    """
    if groups is None:
        return index.find_neighbors_by_id(rows, min(k, len(index) - 1), n_jobs)
    group_sizes = np.bincount(groups)
    is_large = group_sizes > _MAX_SMALL_GROUP_ROWS
    mask_indices = np.where(is_large, (is_large.cumsum() - 1) % _MAX_MASKED_SEARCHES, -1)[groups]
    max_masked_rows = np.bincount(mask_indices + 1)[1:].max(initial=0)
    k = min(k, len(index) - int(max(group_sizes.max(), max_masked_rows)))
    neighbors = Neighbors.allocate_results(len(rows), k)
    for mask_index in np.unique(mask_indices[rows]):
        is_selected = mask_indices[rows] == mask_index
        selected_rows = rows[is_selected]
        if mask_index >= 0:
            result = index.find_neighbors_by_id(selected_rows, k, n_jobs, allowed=mask_indices != mask_index)
        else:
            extra_count = int(group_sizes[groups[selected_rows]].max()) - 1
            result = index.find_neighbors_by_id(selected_rows, k + extra_count, n_jobs)
            result = _remove_own_group(result, groups[result.ids] == groups[selected_rows, None], k)
        neighbors.distances[is_selected] = result.distances
        neighbors.ids[is_selected] = result.ids
    return neighbors


def select_learning_rows(rows: Array, groups: Array, are_duplicates: bool) -> Array:
    """Return the first few of `rows` in each group, from which column weights are learned.

    Learning treats rows as independent, so it takes one row of each group unless the groups are large and
    too few.
    """
    order, starts = group_by_key(groups[rows], int(groups.max()) + 1)
    group_sizes = np.diff(starts)
    max_rows = 1 if are_duplicates else math.ceil(_MIN_LEARNING_ROWS / np.count_nonzero(group_sizes))
    row_limits = np.clip(group_sizes // _MIN_ROWS_PER_SELECTED_ROW, 1, max_rows)
    is_selected = np.arange(len(rows)) < np.repeat(starts[:-1] + row_limits, group_sizes)
    return rows[np.sort(order[is_selected])]


def _remove_own_group(neighbors: Neighbors, is_own_group: Array, k: int) -> Neighbors:
    # A stable sort moves the group to the end, and keeps the other neighbors in order of distance.
    ranks = np.argsort(is_own_group, axis=1, kind="stable")[:, :k]
    return Neighbors(
        distances=np.take_along_axis(neighbors.distances, ranks, axis=1),
        ids=np.take_along_axis(neighbors.ids, ranks, axis=1),
    )
