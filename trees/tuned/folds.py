"""The rows that a forest may draw and the rows that validate it. A group of rows is never divided."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastneighbors.core.arrays import Array
from trees.model.bootstrap import RowSampler

NO_FOLD = 255
_MIN_FOLD_COUNT = 5


class ShuffledGroups(NamedTuple):
    """The groups in a random order, in which any range is a random sample. A row without a group is one."""

    ranks: Array  # intp[n_rows]: the index of each row's group in that order; `group_count` for zero weight.
    group_count: int  # The number of groups with a positive weight.
    row_count: int  # The number of rows with a positive weight.

    def count_groups(self, row_count: int) -> int:
        """Return the number of groups that have about `row_count` rows, from 1 to all of them."""
        return min(max(row_count * self.group_count // self.row_count, 1), self.group_count)

    def find_rows(self, group_range: range) -> Array:
        """Return the sorted uint32 indices of the rows of the groups in `group_range`."""
        is_member = (self.ranks >= group_range.start) & (self.ranks < group_range.stop)
        return np.flatnonzero(is_member).astype(np.uint32)

    def count_draws(self, population: range, excluded: range, sample_fraction: float, seed: int) -> Array:
        """Return uint32[n_rows]: a bootstrap of the first groups, `population`, without those `excluded`."""
        group_count = len(population) - len(excluded)
        draw_count = max(round(sample_fraction * group_count), 1)
        drawn = RowSampler(n_rows=group_count, n_bootstrap_samples=draw_count).count_draws(seed)
        counts = np.zeros(self.group_count + 1, np.uint32)
        counts[: excluded.start] = drawn[: excluded.start]
        counts[excluded.stop : population.stop] = drawn[excluded.start :]
        return counts.take(self.ranks)


class Fold(NamedTuple):
    """The rows that one chain never draws."""

    group_range: range  # In the order of `ShuffledGroups`.
    rows: Array  # Sorted uint32 indices.


@dataclass(frozen=True, eq=False, kw_only=True)
class FoldSampler(RowSampler):
    """The sampler that a fitted model stores, from which `permutation_importance` finds independent trees.

    A tree depends on every row outside its chain's fold, through the residuals. So all those rows count as
    drawn, and a tree's `seed` is the index of its fold.
    """

    row_folds: Array  # uint8[n_rows]: the index of each row's fold, or NO_FOLD.

    def count_draws(self, seed: int) -> Array:
        return (self.row_folds != seed).astype(np.uint32)


def make_fold_sampler(folds: list[Fold], row_hashes: Array) -> FoldSampler:
    """Return the sampler for `folds`. `row_hashes` has an entry for each training row."""
    row_folds = np.full(len(row_hashes), NO_FOLD, np.uint8)
    for fold_index, fold in enumerate(folds):
        row_folds[fold.rows] = fold_index
    return FoldSampler(n_rows=len(row_hashes), row_hashes=row_hashes, row_folds=row_folds)


def shuffle_groups(
    groups: Array | None, weights: Array | None, n_rows: int, rng: np.random.Generator
) -> ShuffledGroups:
    """Order the consecutive codes in `groups` randomly. Rows with zero weight belong to no group."""
    rows = np.arange(n_rows) if weights is None else np.flatnonzero(weights)
    codes = np.arange(len(rows)) if groups is None else np.unique(groups[rows], return_inverse=True)[1]
    group_count = int(codes.max()) + 1
    ranks = np.full(n_rows, group_count)
    ranks[rows] = rng.permutation(group_count)[codes]
    return ShuffledGroups(ranks=ranks, group_count=group_count, row_count=len(rows))


def make_folds(groups: ShuffledGroups, max_fold_count: int, max_row_count: int) -> list[Fold]:
    """Return disjoint folds with at most about `max_row_count` rows in all.

    A fold has at most a fifth of the groups, or one group. A single group gives one empty fold.
    """
    if groups.group_count == 1:
        return [Fold(group_range=range(0), rows=groups.find_rows(range(0)))]
    fold_count = min(max_fold_count, groups.group_count)
    group_count = min(groups.count_groups(max_row_count), groups.group_count * fold_count // _MIN_FOLD_COUNT)
    group_count = max(group_count, fold_count)
    group_ranges = [
        range(group_count * fold // fold_count, group_count * (fold + 1) // fold_count)
        for fold in range(fold_count)
    ]
    return [Fold(group_range=group_range, rows=groups.find_rows(group_range)) for group_range in group_ranges]
