"""Selection of the hyperparameters by the out-of-bag loss of small forests, one hyperparameter at a time."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastneighbors.core.arrays import Array, count_bytes
from fastneighbors.core.parallel.ordered_executor import OrderedExecutor
from fastneighbors.core.parallel.pool import Job, TaskGenerator
from trees.tuned import budget
from trees.tuned.folds import ShuffledGroups
from trees.tuned.growth import ForestParams, TreeFactory, TreeRequest, add_leaf_vectors, sum_products
from trees.tuned.targets import TargetVectors

PILOT_TREE_COUNT = 10
TYPICAL_PILOT_COUNT = 8  # It only sizes the progress bar.
_MAX_PILOT_ROWS = 16_000
_FEATURE_FRACTIONS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.4, 0.65, 1.0)
_LEAF_SIZES = (1, 3, 8, 20, 50, 125)
_SAMPLE_FRACTIONS = (0.25, 0.55, 1.25)  # Of a chain's rows, so 1.25 draws as many rows as a small table has.
_INITIAL_PARAMS = ForestParams(max_features=0.4, min_samples_leaf=3, max_samples=1.25)
# A classifier's default is the square root of the column count. These multiples of it bound the time.
_INITIAL_ROOT_MULTIPLE = 2.5
_MAX_ROOT_MULTIPLE = 8
# The relative decrease in loss that justifies twice the time, and another 100 MB.
_PENALTY_PER_DOUBLING = 0.004
_PENALTY_PER_BYTE = 0.02 / 1e8
# The decrease in a classifier's total squared error that justifies twice or half the default column count.
# Without it, a few rows would decide for a table that is almost separable.
_ERRORS_PER_DOUBLING = 2.0


def select_params(
    factory: TreeFactory, vectors: TargetVectors, groups: ShuffledGroups, seeds: list[int], job: Job
) -> ForestParams:
    """Return the best hyperparameters that a coordinate descent finds. Every pilot has the same `seeds`."""
    pilots = _PilotForests(factory, vectors, groups, seeds, job)
    initial_fraction = _INITIAL_PARAMS.max_features
    max_fraction = 1.0
    if vectors.initial_residuals is None:
        initial_fraction = min(initial_fraction, _INITIAL_ROOT_MULTIPLE / math.sqrt(factory.n_columns))
        max_fraction = _MAX_ROOT_MULTIPLE / math.sqrt(factory.n_columns)
    # Of the fractions that give the same number of columns, only the largest remains.
    fraction_by_count = {
        _INITIAL_PARAMS._replace(max_features=fraction).count_features(factory.n_columns): fraction
        for fraction in _FEATURE_FRACTIONS
        if fraction <= max(max_fraction, _FEATURE_FRACTIONS[0])
    }
    fractions = list(fraction_by_count.values())
    initial_fraction = min(fractions, key=lambda fraction: abs(math.log(fraction / initial_fraction)))
    params = _INITIAL_PARAMS._replace(max_features=initial_fraction)
    grids = {"min_samples_leaf": _LEAF_SIZES, "max_features": fractions, "max_samples": _SAMPLE_FRACTIONS}
    for name, values in grids.items():
        params = _descend_axis(params, name, values, pilots.estimate_cost)
    return budget.scale_params(params, groups.row_count, factory.n_columns)


def _descend_axis(
    params: ForestParams, name: str, values: Sequence[Any], estimate_cost: Callable[[ForestParams], float]
) -> ForestParams:
    """Move the field `name` to an adjacent one of `values` for as long as that lowers the cost."""
    while True:
        index = values.index(getattr(params, name))
        adjacent = [params._replace(**{name: value}) for value in values[max(index - 1, 0) : index + 2]]
        best = min([params, *adjacent], key=estimate_cost)
        if best == params:
            return params
        params = best


class _PilotForests:
    """Evaluates hyperparameters on a random subset of the groups."""

    def __init__(
        self, factory: TreeFactory, vectors: TargetVectors, groups: ShuffledGroups, seeds: list[int], job: Job
    ) -> None:
        self._factory = factory
        self._residuals = vectors.initial_residuals
        self._groups = groups
        self._seeds = seeds
        self._job = job
        # A pilot holds several matrices at once.
        max_rows = min(_MAX_PILOT_ROWS, budget.MAX_MATRIX_VALUES // (8 * vectors.width))
        self._population = range(groups.count_groups(max_rows))
        self._rows = groups.find_rows(self._population)
        self._y_true = vectors.encode_rows(self._rows)
        self._costs: dict[ForestParams, float] = {}

    def estimate_cost(self, params: ForestParams) -> float:
        """Return the expected loss of the first stage, with small penalties for its time and size."""
        if params not in self._costs:
            self._costs[params] = self._run_pilot(params)
        return self._costs[params]

    def _run_pilot(self, params: ForestParams) -> float:
        error_sums = np.zeros_like(self._y_true)
        squared_error_sums, tree_counts = np.zeros((2, len(self._rows)))
        tree_sizes = []
        executor = OrderedExecutor()

        def add_tree(tree_index: int) -> TaskGenerator:
            seed = self._seeds[tree_index]
            draw_counts = self._groups.count_draws(self._population, range(0), params.max_samples, seed)
            request = TreeRequest(
                params=params,
                seed=seed,
                draw_counts=draw_counts,
                residuals=self._residuals,
                importance_rows=self._rows[:0],
            )
            tree = yield from self._factory.grow_tree(request)
            tree_sizes.append(count_bytes([tree.nodes, tree.leaves]))
            is_oob = draw_counts[self._rows] == 0
            leaf_indices = yield from self._factory.find_leaves(tree, self._rows[is_oob])
            errors = self._y_true * np.where(is_oob, -1.0, 0.0)[:, None]
            add_leaf_vectors(tree, leaf_indices, np.flatnonzero(is_oob).astype(np.uint32), errors)

            def accumulate_errors() -> None:
                error_sums[:] += errors
                squared_error_sums[:] += sum_products(errors, errors)
                tree_counts[:] += is_oob

            executor.submit(tree_index, accumulate_errors)

        self._job.run(add_tree, range(len(self._seeds)))

        final_params = budget.scale_params(params, self._groups.row_count, self._factory.n_columns)
        tree_count = (
            budget.count_chains(final_params, self._groups.row_count) * budget.FIRST_STAGE_CHAIN_TREES
        )
        loss = self._extrapolate_loss(error_sums, squared_error_sums, tree_counts, tree_count)
        row_ratio = final_params.max_samples * self._groups.row_count / (params.max_samples * len(self._rows))
        leaf_ratio = final_params.min_samples_leaf / params.min_samples_leaf
        stage_bytes = tree_count * row_ratio / leaf_ratio * sum(tree_sizes) / len(tree_sizes)
        feature_count = params.count_features(self._factory.n_columns)
        if self._residuals is None:
            doubling_count = abs(math.log2(feature_count / math.isqrt(self._factory.n_columns)))
            loss += _ERRORS_PER_DOUBLING * doubling_count / len(self._rows)
        relative_time = feature_count * params.max_samples
        return loss * (1 + _PENALTY_PER_DOUBLING * math.log2(relative_time) + _PENALTY_PER_BYTE * stage_bytes)

    def _extrapolate_loss(
        self, error_sums: Array, squared_error_sums: Array, tree_counts: Array, tree_count: int
    ) -> float:
        """Estimate the loss of `tree_count` trees, from sums over each row's `tree_counts` trees."""
        weights = self._factory.get_weights(self._rows) * (tree_counts > 1)
        if not weights.any():
            return math.inf
        weights /= (weights * tree_counts).sum()
        # The loss of n trees is `bias + variance / n`. The product of two different trees' errors estimates
        # the bias, and a tree's squared error estimates the sum.
        pair_sums = sum_products(error_sums, error_sums) - squared_error_sums
        bias = (weights * pair_sums / np.maximum(tree_counts - 1, 1)).sum()
        loss = bias + ((weights * squared_error_sums).sum() - bias) / tree_count

        # A forest shrinks toward the mean, which calibration or a later stage undoes. The loss is therefore
        # that of the best multiple of the centered predictions. Otherwise more columns would look too good.
        row_weights = weights * tree_counts
        y_centered = self._y_true - np.einsum("i,ij->j", row_weights, self._y_true)
        y_variance = (row_weights * sum_products(y_centered, y_centered)).sum()
        covariance = y_variance + (weights * sum_products(error_sums, y_centered)).sum()
        variance = loss - y_variance + 2 * covariance
        if 0 < variance < covariance:
            multiple = min(covariance / variance, budget.MAX_STEP)
            loss = y_variance - 2 * multiple * covariance + multiple**2 * variance
        return max(float(loss), 0.0)
