"""A forest on the targets, followed by forests on the out-of-bag residuals of each chain."""

import math
from typing import NamedTuple

import numpy as np

from fastneighbors.core.algorithms.random import draw_seeds
from fastneighbors.core.arrays import Array, make_balanced_chunks
from fastneighbors.core.parallel.pool import Job, TaskGenerator
from trees.model.fitted_tree import FittedTree
from trees.tuned import budget
from trees.tuned.folds import ShuffledGroups, make_folds
from trees.tuned.growth import ForestParams, TreeFactory, TreeRequest, add_leaf_vectors, sum_products
from trees.tuned.targets import TargetVectors

# Limits of the later stages. A classifier's residuals are so noisy that finer trees only cost time.
_MIN_REGRESSOR_LEAF_SIZE = 3
_MIN_CLASSIFIER_LEAF_SIZE = 12
_MAX_CLASSIFIER_SAMPLE = 0.7
# A stage must lower the validation loss by this fraction, and by this many standard errors.
_MIN_ACCEPTED_GAIN = 0.002
_MIN_Z_SCORE = 1.0
_MIN_PROMISING_GAIN = 0.005  # Gains decrease, so a smaller one ends the fit.
# A step below this shows that a stage is mostly noise, so the next one has larger leaves.
_NOISY_STEP = 0.7
_LEAF_GROWTH_FACTOR = 4
_MAX_RETRIED_LEAF_SIZE = 10  # If the second stage fails with leaves this small, it is tried once more.

_VARIANCE_CHAIN_TREES = 4  # The variance is averaged over the validation rows, so a few trees are enough.

_MIN_BLOCK_ROWS = 4096  # A smaller block is mostly Python calls, which contend for the GIL.
_MAX_BLOCK_ROWS = 32_768


class Forest(NamedTuple):
    """The trees of one stage in all chains, and their predictions for the rows that they did not draw."""

    trees: list[FittedTree]  # Tree i belongs to chain `i % n_chains`.
    sums: Array  # float64[n_chains, n_tracked_rows, width]: the sum of the out-of-bag predictions.
    tree_counts: Array  # uint8[n_chains, n_tracked_rows]: the number of terms in each sum.


class Stage(NamedTuple):
    """One term of the model: `step` times the mean of `trees`."""

    trees: list[FittedTree]
    step: float
    oob_tree_counts: Array  # [n_validation_rows]: the number of trees that did not draw each row.


class Chains:
    """Grows one forest at a time in all chains.

    Out-of-bag predictions are tracked for all rows, or only for the validation rows if a classifier has too
    many classes for that. It then has a single stage.
    """

    def __init__(
        self,
        factory: TreeFactory,
        vectors: TargetVectors,
        groups: ShuffledGroups,
        params: ForestParams,
        rng: np.random.Generator,
        job: Job,
    ) -> None:
        self._factory = factory
        self._groups = groups
        self._rng = rng
        self._job = job
        self._width = vectors.width
        self.row_count = groups.row_count
        chain_count = budget.count_chains(params, groups.row_count)
        max_validation_rows = budget.count_validation_rows(groups.row_count, chain_count, vectors.width)
        self.folds = make_folds(groups, chain_count, max_validation_rows)
        max_values = max(
            budget.MAX_MATRIX_VALUES, min(factory.n_columns, budget.MAX_ROW_VALUES) * factory.n_rows
        )
        fits_in_memory = len(self) * factory.n_rows * vectors.width <= max_values
        self.tracks_all_rows = fits_in_memory or vectors.initial_residuals is not None
        self.validation_rows = np.concatenate([fold.rows for fold in self.folds])
        self.validation_weights = factory.get_weights(self.validation_rows)
        self.validation_chains = np.repeat(np.arange(len(self)), [len(fold.rows) for fold in self.folds])
        self.tracked_rows = np.sort(self.validation_rows)
        if self.tracks_all_rows:
            self.tracked_rows = np.arange(factory.n_rows, dtype=np.uint32)
        self._validation_indices = self.tracked_rows.searchsorted(self.validation_rows)

    def __len__(self) -> int:
        return len(self.folds)

    def grow_forest(
        self, params: ForestParams, chain_tree_count: int, residuals: list[Array] | None
    ) -> Forest:
        """Fit each chain's trees to its `residuals[chain]`, or to a classifier's labels for None."""
        seeds = draw_seeds(self._rng, len(self) * chain_tree_count)
        population = range(self._groups.group_count)
        trees: dict[int, FittedTree] = {}
        is_oob = np.empty((len(seeds), len(self.tracked_rows)), bool)

        def grow_tree(tree_index: int) -> TaskGenerator:
            chain = tree_index % len(self)
            fold = self.folds[chain]
            seed = seeds[tree_index]
            draw_counts = self._groups.count_draws(population, fold.group_range, params.max_samples, seed)
            is_oob[tree_index] = (
                draw_counts if self.tracks_all_rows else draw_counts[self.tracked_rows]
            ) == 0
            request = TreeRequest(
                params=params,
                seed=seed,
                draw_counts=draw_counts,
                residuals=None if residuals is None else residuals[chain],
                # Half of each chain's trees are enough for the importances.
                importance_rows=fold.rows[:0] if tree_index // len(self) % 2 else fold.rows,
            )
            trees[tree_index] = yield from self._factory.grow_tree(request)

        self._job.run(grow_tree, range(len(seeds)))
        return self._predict_tracked_rows([tree for _, tree in sorted(trees.items())], is_oob)

    def count_oob_trees(self, forest: Forest) -> Array:
        """Return the number of trees in all chains that did not draw each validation row."""
        return forest.tree_counts[:, self._validation_indices].sum(axis=0)

    def predict_out_of_bag(self, forest: Forest) -> Array:
        """Predict each validation row by the trees of all chains that did not draw it."""
        tree_counts = self.count_oob_trees(forest)
        return forest.sums[:, self._validation_indices].sum(axis=0) / tree_counts[:, None]

    def predict_held_out(self, forest: Forest) -> Array:
        """Predict each validation row by the chain that excludes it."""
        entries = self.validation_chains, self._validation_indices
        return forest.sums[entries] / forest.tree_counts[entries][:, None]

    def estimate_tree_variances(self, trees: list[FittedTree]) -> Array:
        """Return float64[n_validation_rows, width]: the variance among the trees of each row's own chain."""
        variances: dict[int, Array] = {}

        def estimate_chain_variances(chain: int) -> TaskGenerator:
            predictions = []
            for tree in trees[chain :: len(self)][:_VARIANCE_CHAIN_TREES]:
                leaf_indices = yield from self._factory.find_leaves(tree, self.folds[chain].rows)
                predictions.append(tree.leaves[0].get_values()[leaf_indices])
            variances[chain] = np.var(predictions, axis=0, ddof=1)

        self._job.run(estimate_chain_variances, range(len(self)))
        return np.concatenate([variances[chain] for chain in range(len(self))])

    def is_significant(self, gains: Array) -> bool:
        """Return whether the sum of `gains`, one for each validation row, is too large for chance."""
        group_gains = np.bincount(self._groups.ranks[self.validation_rows], gains)
        return bool(group_gains.sum() > _MIN_Z_SCORE * group_gains.std() * math.sqrt(len(group_gains)))

    def _predict_tracked_rows(self, trees: list[FittedTree], is_oob: Array) -> Forest:
        """Sum the predictions where `is_oob[tree, row]`. A block of rows stays in the cache for all trees."""
        row_count = len(self.tracked_rows)
        sums = np.zeros((len(self), row_count, self._width))
        tree_counts = np.zeros((len(self), row_count), np.uint8)

        def predict_block(block: slice) -> TaskGenerator:
            for tree_index, tree in enumerate(trees):
                chain = tree_index % len(self)
                indices = np.flatnonzero(is_oob[tree_index, block])
                leaf_indices = yield from self._factory.find_leaves(tree, self.tracked_rows[block][indices])
                add_leaf_vectors(tree, leaf_indices, indices.astype(np.uint32), sums[chain, block])
                tree_counts[chain, block] += is_oob[tree_index, block]

        block_count = min(self._job.n_threads, math.ceil(row_count / _MIN_BLOCK_ROWS))
        self._job.run(predict_block, make_balanced_chunks(row_count, _MAX_BLOCK_ROWS, max(block_count, 1)))
        return Forest(trees=trees, sums=sums, tree_counts=tree_counts)


class StagedFit(NamedTuple):
    """The result of `fit_stages`."""

    stages: list[Stage]
    predictions: Array  # float64[n_validation_rows, width], as described in `_fit_pooled_fraction`.
    pooled_fraction: float  # The weight of the pooled corrections in `predictions`, from 0 to 1.
    residuals: Array | None  # float64[n_chains, n_rows, width]; None unless all rows are tracked.


def fit_stages(chains: Chains, vectors: TargetVectors, params: ForestParams) -> StagedFit:
    """Grow the first stage, and add stages while they lower the loss of the validation rows."""
    targets = None if vectors.initial_residuals is None else [vectors.initial_residuals] * len(chains)
    forest = chains.grow_forest(params, budget.FIRST_STAGE_CHAIN_TREES, targets)
    rows, weights = chains.validation_rows, chains.validation_weights
    # No residual has entered the first stage, so every tree that did not draw a row is independent of it.
    predictions = chains.predict_out_of_bag(forest)
    stages = [Stage(trees=forest.trees, step=1.0, oob_tree_counts=chains.count_oob_trees(forest))]
    if not (chains.tracks_all_rows and len(weights)):
        return StagedFit(stages=stages, predictions=predictions, pooled_fraction=0.0, residuals=None)

    residuals = _average_predictions(forest)
    np.subtract(vectors.encode_rows(chains.tracked_rows), residuals, out=residuals)
    residuals[forest.tree_counts == 0] = 0.0
    leaf_size = _MIN_REGRESSOR_LEAF_SIZE
    if targets is None:
        leaf_size = _MIN_CLASSIFIER_LEAF_SIZE
        params = params._replace(max_samples=min(params.max_samples, _MAX_CLASSIFIER_SAMPLE))
    tree_count = len(chains) * budget.LATER_STAGE_CHAIN_TREES
    min_leaf_size = budget.compute_min_leaf_size(params, chains.row_count, tree_count, vectors.width)
    leaf_size = max(params.min_samples_leaf, min_leaf_size, leaf_size)
    losses = vectors.compute_losses(predictions, rows, weights)
    pooled_predictions = predictions.copy()
    for attempt in range(budget.MAX_STAGE_COUNT - 1):
        if not (losses.any() and residuals.any()):
            break
        del forest  # This frees its sums.
        stage_params = params._replace(min_samples_leaf=leaf_size)
        forest = chains.grow_forest(stage_params, budget.LATER_STAGE_CHAIN_TREES, list(residuals))
        corrections = chains.predict_held_out(forest)
        step = _fit_step(corrections, residuals[chains.validation_chains, rows], weights, budget.MAX_STEP)
        new_predictions = predictions + step * corrections
        new_losses = vectors.compute_losses(new_predictions, rows, weights) if step else losses
        gain = 1 - new_losses.sum() / losses.sum() if chains.is_significant(losses - new_losses) else 0.0
        if gain > _MIN_ACCEPTED_GAIN:
            stages.append(
                Stage(trees=forest.trees, step=step, oob_tree_counts=chains.count_oob_trees(forest))
            )
            predictions, losses = new_predictions, new_losses
            pooled_predictions += step * chains.predict_out_of_bag(forest)
            residuals -= _average_predictions(forest, step)
        if gain < _MIN_PROMISING_GAIN and (attempt or leaf_size > _MAX_RETRIED_LEAF_SIZE):
            break
        if gain < _MIN_PROMISING_GAIN or step < _NOISY_STEP:
            leaf_size *= _LEAF_GROWTH_FACTOR
    fraction = _fit_pooled_fraction(predictions, pooled_predictions, vectors.encode_rows(rows), weights)
    predictions = predictions + fraction * (pooled_predictions - predictions)
    return StagedFit(stages=stages, predictions=predictions, pooled_fraction=fraction, residuals=residuals)


def estimate_excess_variances(chains: Chains, fit: StagedFit) -> Array:
    """Return float64[n_validation_rows, width]: the variance of `fit.predictions` minus that of the model.

    A validation row is predicted by fewer trees than a new row, which adds this much to its squared error.
    """
    excess = np.zeros_like(fit.predictions)
    if len(chains) == 1:  # No tree has drawn a validation row.
        return excess
    for stage_index, stage in enumerate(fit.stages):
        # A weighted mean of independent trees has the variance of one times the sum of the squared weights.
        squared_weights = 1 / stage.oob_tree_counts
        if stage_index:  # The trees of the row's own chain are a subset of its out-of-bag trees.
            chain_tree_count = len(stage.trees) / len(chains)
            squared_weights += (1 - fit.pooled_fraction) ** 2 * (1 / chain_tree_count - squared_weights)
        factors = stage.step**2 * (squared_weights - 1 / len(stage.trees))
        excess += factors[:, None] * chains.estimate_tree_variances(stage.trees)
    return excess


def _fit_pooled_fraction(held_out: Array, pooled: Array, y_true: Array, weights: Array) -> float:
    """Return the weight of `pooled` in the best mixture of two predictions, both worse than the model's.

    `held_out` has the corrections of one chain, whose few trees add variance. `pooled` has the out-of-bag
    corrections of all chains. A row's target pulls the earlier predictions of its neighbors toward it, and
    so pushes their residuals, and its pooled correction, away from it.
    """
    return _fit_step(pooled - held_out, y_true - held_out, weights, 1.0)


def _average_predictions(forest: Forest, factor: float = 1.0) -> Array:
    """Convert `forest.sums` in place to `factor` times the means, which are 0 without an out-of-bag tree."""
    return np.multiply(forest.sums, factor / np.maximum(forest.tree_counts, 1)[..., None], out=forest.sums)


def _fit_step(corrections: Array, errors: Array, weights: Array, max_step: float) -> float:
    """Return the multiple of `corrections` that best fits `errors`, from 0 to `max_step`."""
    covariance = (weights * sum_products(corrections, errors)).sum()
    variance = (weights * sum_products(corrections, corrections)).sum()
    return float(min(covariance / variance, max_step)) if covariance > 0 and variance > 0 else 0.0
