"""A few small trees that find the kinds of rows whose prediction intervals are too narrow or too wide.

A forest splits by the mean of the target, so a column that changes only its noise barely affects the samples
that the quantiles are read from. The out-of-bag normal scores (`trees.prediction.quantiles`) of noisy rows
are then larger than those of the others. Each tree of the noise model is fitted to the magnitudes of the
scores, with only the significant splits. The scores are divided by a factor for each leaf, and the next tree
is fitted to the result.
"""

import math
from dataclasses import replace

import numpy as np

from fastneighbors.core.arrays import Array
from fastneighbors.core.data.groups import encode_groups
from fastneighbors.core.data.table import Table
from trees.categories.stored_categories import drop_unused_categories
from trees.criteria import SquaredError
from trees.data.parameters import TreeParams
from trees.data.targets import Targets
from trees.model.bootstrap import RowSampler
from trees.model.ensemble import Ensemble, EnsembleBuilder
from trees.model.fitted_tree import FittedTree
from trees.model.leaves import Leaves, ValueLeaves
from trees.prediction.predict import visit_leaves
from trees.prediction.quantiles import NoiseModel, OobScores, QuantileModel
from trees.training.fit import TrainingPlan, fit_ensemble

_MAX_TREES = 3
_MAX_DEPTH = 3
_MIN_LEAF_ROWS = 20
_MIN_Z_SCORE = 5.0  # Of a split. It is high because the best of all thresholds is tested.
_CLIPPING_QUANTILE = 0.95  # Of the magnitudes in a leaf, so that one outlier cannot set its factor.
_MAX_FACTOR = 100
# Where nearly all scores are 0, a lower factor would inflate the few others, and so every row's tails.
_MIN_FACTOR = 0.5


def fit_quantile_model(
    scores: OobScores | None, table: Table, params: TreeParams, groups: Array | None, n_jobs: int | None
) -> QuantileModel:
    """Return the quantile model of a forest with `params`, whose `scores` are for some rows of `table`."""
    is_monotonic = params.monotonic is not None
    if scores is None:
        return QuantileModel(is_monotonic=is_monotonic)
    normal_scores = np.array([calibration.normal_scores for calibration in scores.calibrations])
    trees: list[FittedTree] = []
    if len(scores.rows) >= 2 * _MIN_LEAF_ROWS:
        features = _select_features(table, scores.rows, params.monotonic)
        row_groups = None if groups is None else encode_groups(groups[scores.rows])
        while len(trees) < _MAX_TREES:
            magnitudes = np.abs(normal_scores)
            tree = _fit_tree(features, magnitudes, params, row_groups, n_jobs)
            if len(tree.nodes) == 1:
                break
            leaf_indices = _find_leaves(tree, features)
            factors = _compute_leaf_factors(magnitudes, leaf_indices, len(tree.nodes))
            normal_scores /= factors[:, leaf_indices]
            leaves: list[Leaves] = [ValueLeaves(log_factors) for log_factors in np.log(factors)]
            trees.append(tree.get_tree(0)._replace(leaves=leaves))
    noise_model = None
    if trees:
        builder = EnsembleBuilder(len(trees), tree.child_offset_bits)
        for fitted_tree in trees:
            builder.append_tree(fitted_tree)
        noise_model = NoiseModel(
            *drop_unused_categories(table.schema, builder.build_ensemble(tree.has_missing))
        )
    calibrations = [
        calibration._replace(normal_scores=np.sort(output_scores))
        for calibration, output_scores in zip(scores.calibrations, normal_scores, strict=True)
    ]
    return QuantileModel(calibrations=calibrations, noise_model=noise_model, is_monotonic=is_monotonic)


def _select_features(table: Table, rows: Array, monotonic: Array | None) -> Table:
    """Return a copy of `rows` without the values that the tree must not split on.

    A factor that changes along a constrained column would make some quantile fall. A rare category would
    let a row's own score decide its factor.
    """
    is_constrained = np.zeros(table.n_columns, bool) if monotonic is None else monotonic != 0
    if table.is_sparse:
        entries = table.parts[0][rows]
        entries.data[is_constrained[entries.indices]] = 0
        return replace(table, parts=[entries])
    values = table.read_rows(rows).copy()
    values[:, is_constrained] = 0
    for column in np.flatnonzero(table.schema.count_categories()):
        _, indices, counts = np.unique(values[:, column], return_inverse=True, return_counts=True)
        values[counts[indices] < _MIN_LEAF_ROWS // 2, column] = np.nan
    return replace(table, parts=[values])


def _fit_tree(
    features: Table, magnitudes: Array, params: TreeParams, groups: Array | None, n_jobs: int | None
) -> Ensemble:
    """Fit a tree to `magnitudes[output, row]`, with only the splits that chance cannot explain."""
    n_rows = len(features)
    # Savage scores are the most powerful ranks for a test of scale, and they bound the effect of outliers.
    values = np.array([-np.log1p(-_compute_rank_fractions(output)) for output in magnitudes])
    values -= values.mean(axis=1, keepdims=True)
    variance = np.mean(values**2)
    design_effect = 1.0  # The factor by which dependence within groups raises the variance of a mean.
    if groups is not None and variance:
        group_sums = np.array([np.bincount(groups, output) for output in values])
        design_effect = max(np.sum(group_sums**2) / np.sum(values**2), 1.0)
    tree_params = params._replace(
        criterion=SquaredError,
        is_random=False,
        max_features=features.n_columns,
        max_depth=_MAX_DEPTH,
        max_leaves=0,
        min_split_rows=2,
        min_leaf_rows=math.ceil(_MIN_LEAF_ROWS * design_effect),
        min_weight_fraction=0.0,
        min_impurity_decrease=float(_MIN_Z_SCORE**2 * variance * design_effect / n_rows),
        ccp_alpha=0.0,
        monotonic=None,
    )
    plan = TrainingPlan(tree_params, RowSampler(n_rows, groups=groups), seeds=[0], n_jobs=n_jobs)
    return fit_ensemble(features, Targets(values=values, classes=None, weights=None), plan).ensemble


def _compute_rank_fractions(values: Array) -> Array:
    """Return the mean rank of each value among its ties, scaled into (0, 1)."""
    _, indices, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - counts / 2)[indices] / len(values)


def _find_leaves(tree: Ensemble, features: Table) -> Array:
    leaf_indices = np.empty(len(features), np.intp)
    visit_leaves(tree, features, 1, lambda block, leaves: np.copyto(leaf_indices[block], leaves[0]))
    return leaf_indices


def _compute_leaf_factors(magnitudes: Array, leaf_indices: Array, leaf_count: int) -> Array:
    """Return float64[output, leaf]: the typical magnitude in each leaf, over that of all rows."""

    def compute_scales(values: Array) -> Array:
        return np.minimum(values, np.quantile(values, _CLIPPING_QUANTILE, axis=1, keepdims=True)).mean(axis=1)

    overall_scales = compute_scales(magnitudes)
    factors = np.ones((len(magnitudes), leaf_count))
    for leaf in np.unique(leaf_indices):
        scales = compute_scales(magnitudes[:, leaf_indices == leaf])
        np.divide(scales, overall_scales, out=factors[:, leaf], where=overall_scales > 0)
    return factors.clip(_MIN_FACTOR, _MAX_FACTOR)
