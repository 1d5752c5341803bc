"""Bootstrap sampling: the training rows of each tree, and their weights.

A row with m expected draws is out of bag with probability exp(-m), so a plain bootstrap puts a row with a
large weight in every tree. Such forests use a holdout: each run of `HOLDOUT_FOLD_COUNT` trees splits the
rows into that many random folds, and each tree draws from all the folds but one. The folds ignore the
weights, so a row's expected draws rise by about the same factor in every tree that may draw it. That
compensates for the one tree that excludes it.

The "units" that a tree draws are groups of rows if there are groups, and otherwise rows. A group is drawn in
proportion to the mean weight of its rows, and each row then counts in proportion to its own weight. So a
row's expected weight in a tree does not depend on the groups.
"""

import math
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from fastneighbors.core.algorithms.random import RandomState, draw_seeds, draw_uniform
from fastneighbors.core.arrays import Array
from fastneighbors.core.data.class_weights import compute_balanced_weights
from fastneighbors.core.data.validation import MAX_ROWS
from fastneighbors.core.jit.decorators import kernel
from fastneighbors.core.memory import check_memory_request
from fastneighbors.core.parameters import is_float, is_integer, raise_invalid_parameter
from fastneighbors.core.user_warnings import warn_user

IN_BAG = -1  # Replaces an out-of-bag leaf index for a row that the tree has drawn.
HOLDOUT_FOLD_COUNT = 6  # Fewer folds cost accuracy, and more leave a heavy row too few out-of-bag trees.
_MAX_EXPECTED_DRAWS = math.log(4)  # Above it, a plain bootstrap omits a row from under 1/4 of the trees.
_BYTES_PER_WEIGHTED_DRAW = 20  # A float64 variate, its int64 row index, and that index as int32.
# A bootstrap sample may have this many times the rows of the table, or _MIN_SAMPLE_LIMIT rows.
_MAX_OVERSAMPLING_FACTOR = 100
_MIN_SAMPLE_LIMIT = 10**7
_SMALL_SAMPLE_ROWS = 10  # Fewer draws than this suggest that a fractional `max_samples` was unintended.


class _Units(NamedTuple):
    """The rows or groups that a bootstrap draws."""

    unit_count: int
    draw_count: int  # For each tree.
    weights: Array | None = None  # float64[unit_count]: relative draw probabilities; None if they are equal.
    row_factors: Array | None = None  # float64[n_rows]: a row's weight over its group's; None if all are 1.


@dataclass(frozen=True, eq=False)
class RowSampler:
    """Computes the bootstrap sample and the row weights of a tree from its seed."""

    n_rows: int  # The number of rows in the training table.
    n_bootstrap_samples: int = 0  # The expected size of a tree's sample; 0 if every tree uses every row.
    weights: Array | None = None  # float64[n_rows]. With a bootstrap, these are relative draw probabilities.
    is_rebalanced: bool = False  # Whether row weights have factors other than draw counts and `weights`.
    row_hashes: Array | None = None  # uint32[n_rows], to recognize the training rows of a bootstrap later.
    has_holdout: bool = False  # Whether each tree excludes one fold of the rows from its draws.
    groups: Array | None = None  # uint32[n_rows] group codes; None if the rows are independent.

    def make_tree_seeds(self, random_state: RandomState, tree_count: int) -> list[int]:
        """Return a 32-bit seed for each tree. A larger `tree_count` leaves the first seeds unchanged."""
        if not self.has_holdout:
            return draw_seeds(random_state, tree_count)
        fold_seeds = draw_seeds(random_state, math.ceil(tree_count / HOLDOUT_FOLD_COUNT))
        # `_exclude_holdout_fold` recovers the fold seed and the fold with divmod.
        return [
            fold_seed % (2**32 // HOLDOUT_FOLD_COUNT) * HOLDOUT_FOLD_COUNT + fold
            for fold_seed in fold_seeds
            for fold in range(HOLDOUT_FOLD_COUNT)
        ][:tree_count]

    def with_required_holdout(self) -> RowSampler:
        """Return a copy that has a holdout if a plain bootstrap would leave some row out of too few trees."""
        units = self._get_units()
        weights = units.weights
        max_probability = 1 / units.unit_count if weights is None else weights.max() / weights.sum()
        return replace(self, has_holdout=bool(units.draw_count * max_probability > _MAX_EXPECTED_DRAWS))

    def draw_rows(self, seed: int) -> Array:
        """Return the int32 row indices of one tree's sample, with repetitions."""
        if not self.n_bootstrap_samples:
            return np.arange(self.n_rows, dtype=np.int32)
        if self.groups is None:
            return self._draw_units(self._get_units(), seed)
        counts = self.count_draws(seed)
        if self.weights is not None:
            counts[self.weights == 0] = 0
        return np.repeat(np.arange(self.n_rows, dtype=np.int32), counts)

    def count_draws(self, seed: int) -> Array:
        """Return uint32[n_rows]: the number of times that one tree has drawn each row, or its group."""
        if not self.n_bootstrap_samples:
            return np.ones(self.n_rows, np.uint32)
        return self._count_unit_draws(self._get_units(), seed)

    def find_oob_rows(self, seed: int) -> Array:
        """Return the sorted uint32 indices of the rows that one tree has not drawn."""
        return _find_zero_counts(self.count_draws(seed))

    def compute_tree_weights(self, seed: int, targets: Array) -> tuple[Array, Array]:
        """Return each row's weight in one tree, and the sorted uint32 indices of its out-of-bag rows."""
        if not self.n_bootstrap_samples:
            weights = np.ones(self.n_rows) if self.weights is None else self.weights.copy()
            return weights, np.empty(0, np.uint32)
        units = self._get_units()
        counts = self._count_unit_draws(units, seed)
        weights = counts if units.row_factors is None else counts * units.row_factors
        if self.is_rebalanced:
            weights = weights * compute_balanced_weights(targets, weights)
        return weights, _find_zero_counts(counts)

    def get_row_factors(self) -> Array | None:
        """Return the float64 factors by which `weights` multiplies the draw counts, or None if all are 1."""
        return self._get_units().row_factors if self.n_bootstrap_samples else self.weights

    @property
    def has_integer_weights(self) -> bool:
        """Whether the row weights of every tree are integer counts."""
        return not self.is_rebalanced and self.get_row_factors() is None

    def has_same_rows(self, other: RowSampler) -> bool:
        """Return whether both samplers have row hashes, and those are equal."""
        if self.row_hashes is None or other.row_hashes is None:
            return False
        return self.row_hashes is other.row_hashes or np.array_equal(self.row_hashes, other.row_hashes)

    def has_same_groups(self, other: RowSampler) -> bool:
        """Return whether `other` has the same groups, or both have none."""
        if self.groups is None or other.groups is None:
            return self.groups is other.groups
        return np.array_equal(self.groups, other.groups)

    def compute_oob_weights(self) -> Array | None:
        """Return each row's weight divided by its probability of being out of bag, or None if unweighted.

        A sum over one tree's out-of-bag rows with these weights estimates the weighted sum over all rows.
        """
        units = self._get_units()
        if self.weights is None or units.weights is None:
            return None
        holdout_fraction = self.has_holdout / HOLDOUT_FOLD_COUNT
        expected_draws = self._expand_to_rows(units.weights / units.weights.sum() * units.draw_count)
        undrawn_probabilities = np.exp(-expected_draws / (1 - holdout_fraction))
        return self.weights / (holdout_fraction + (1 - holdout_fraction) * undrawn_probabilities)

    def drop_unused_weights(self) -> RowSampler:
        """Return the sampler that a fitted tree stores. It needs weights and groups only to repeat draws."""
        if self.n_bootstrap_samples or (self.weights is None and self.groups is None):
            return self
        return replace(self, weights=None, groups=None, is_rebalanced=not self.has_integer_weights)

    def _get_units(self) -> _Units:
        if self.groups is None:
            return _Units(unit_count=self.n_rows, draw_count=self.n_bootstrap_samples, weights=self.weights)
        group_count = int(self.groups.max()) + 1
        group_weights = row_factors = None
        draws_per_row = group_count / self.n_rows
        if self.weights is not None:
            group_weights = np.empty(group_count)
            group_weights[self.groups] = self.weights
            if not np.array_equal(group_weights[self.groups], self.weights):
                group_weights = np.bincount(self.groups, self.weights) / np.bincount(self.groups)
                row_factors = self.weights / np.where(group_weights > 0, group_weights, 1)[self.groups]
            draws_per_row = group_weights.sum() / self.weights.sum()
        return _Units(
            unit_count=group_count,
            draw_count=max(round(self.n_bootstrap_samples * draws_per_row), 1),
            weights=group_weights,
            row_factors=row_factors,
        )

    def _expand_to_rows(self, unit_values: Array) -> Array:
        return unit_values if self.groups is None else unit_values.take(self.groups)

    def _count_unit_draws(self, units: _Units, seed: int) -> Array:
        """Return uint32[n_rows]: the number of draws of each row's unit."""
        counts = np.zeros(units.unit_count, np.uint32)
        _count_occurrences(self._draw_units(units, seed), counts)
        return self._expand_to_rows(counts)

    def _draw_units(self, units: _Units, seed: int) -> Array:
        """Return the int32 index of the unit of each draw."""
        weights = _exclude_holdout_fold(units, seed) if self.has_holdout else units.weights
        if weights is None:
            indices = np.empty(units.draw_count, np.int32)
            _fill_uniform(np.uint64(seed), units.unit_count, indices)
            return indices
        variates = np.empty(units.draw_count)
        _fill_uniform(np.uint64(seed), 1, variates)
        variates.sort()  # The binary search then reads `cumulative_weights` in order, which is faster.
        cumulative_weights = np.cumsum(weights)
        distribution = cumulative_weights / cumulative_weights[-1]
        return np.searchsorted(distribution, variates, side="right").astype(np.int32)


def _exclude_holdout_fold(units: _Units, seed: int) -> Array | None:
    """Return the weights of `units`, with 0 for the fold that the tree with this `seed` holds out."""
    fold_seed, holdout_fold = divmod(seed, HOLDOUT_FOLD_COUNT)
    folds = np.empty(units.unit_count, np.int32)
    _fill_uniform(np.uint64(fold_seed), HOLDOUT_FOLD_COUNT, folds)
    weights = np.where(folds == holdout_fold, 0.0, 1.0 if units.weights is None else units.weights)
    # With few units, one fold can contain every unit with a positive weight.
    return weights if weights.any() else units.weights


def is_balanced_subsample(class_weight: object) -> bool:
    """Return whether `class_weight` requests class weights that are computed for each bootstrap sample."""
    return isinstance(class_weight, str) and class_weight == "balanced_subsample"


def resolve_max_samples(max_samples: Any, n_rows: int, weights: Array | None, bootstrap: bool) -> int:
    """Validate `max_samples`, and return the number of draws for each tree, or 0 without a bootstrap."""
    if max_samples is None:
        return n_rows if bootstrap else 0
    if not bootstrap:
        # scikit-learn's tests match this text, including its spelling of the parameter.
        raise ValueError(
            "`max_sample` cannot be set if `bootstrap=False`. Either switch to `bootstrap=True` or set "
            "`max_sample=None`."
        )
    if not ((is_integer(max_samples) or is_float(max_samples)) and max_samples > 0):
        raise_invalid_parameter("max_samples", max_samples, "None, a positive integer or a positive fraction")
    total_weight = n_rows if weights is None else float(weights.sum())
    n_draws = int(max_samples) if is_integer(max_samples) else float(max_samples) * total_weight
    max_draws = min(max(_MAX_OVERSAMPLING_FACTOR * n_rows, _MIN_SAMPLE_LIMIT), MAX_ROWS)
    if n_draws > max_draws:
        # The format would convert a huge int to float, which overflows.
        raise ValueError(
            f"max_samples={max_samples!r} asks for {Decimal(n_draws):,.0f} draws; the limit for this table "
            f"is {max_draws:,}. Lower max_samples."
        )
    draw_bytes = int(n_draws) * _BYTES_PER_WEIGHTED_DRAW
    check_memory_request(draw_bytes, f"A bootstrap sample of {int(n_draws):,} rows", "max_samples")
    if (
        is_float(max_samples)
        and weights is not None
        and n_draws < min(_SMALL_SAMPLE_ROWS, max_samples * n_rows)
    ):
        warn_user(
            f"max_samples={max_samples} is a fraction of the sum of the weights, so a tree draws "
            f"{int(n_draws)} rows. Pass an integer instead."
        )
    return max(int(n_draws), 1)


def _find_zero_counts(counts: Array) -> Array:
    return np.flatnonzero(counts == 0).astype(np.uint32)


@kernel
def _fill_uniform(seed: np.uint64, upper_bound: int, variates: Array) -> None:
    """Fill `variates`, a float64 or int32 vector, with uniform random numbers in [0, upper_bound)."""
    for index in range(len(variates)):
        variates[index] = draw_uniform(seed, index) * upper_bound


@kernel
def _count_occurrences(rows: Array, counts: Array) -> None:
    """Increment `counts`, which is uint32[n_rows], at each int32 index in `rows`."""
    for row in rows:
        counts[np.uint32(row)] += 1
