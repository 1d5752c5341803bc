"""Quantiles of a regression forest's targets, calibrated on out-of-bag rows.

Each leaf stores the target of one random training row. The trees therefore give a new row one sample each
from the targets of similar rows, as in Meinshausen, "Quantile Regression Forests" (2006).

The k-th of n sorted samples is assigned the normal score ndtri(k / (n + 1)). Linear interpolation between the
samples, and a normal tail beyond each end, map any score to a target value. Calibration records the score of
each out-of-bag row's true target. The q-quantile of a new row is then its value at the q-quantile of those
scores. If the scores are larger for some kinds of rows, a noise model (`trees.estimators.noise_model`) gives
each row a factor on them.

Sampled targets would not obey monotonic constraints. A constrained forest therefore gives each row one
sample, its prediction, so that a score is a scaled residual.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtri

from fastneighbors.core.arrays import Array
from fastneighbors.core.data.table import Schema, Table
from fastneighbors.core.jit.decorators import kernel
from fastneighbors.core.parallel.pool import Job
from fastneighbors.core.parameters import is_float, raise_invalid_parameter
from trees.model.bootstrap import IN_BAG
from trees.model.ensemble import Ensemble
from trees.prediction.predict import check_output_size, predict_means, visit_leaves

_MIN_CALIBRATION_ROWS = 4096  # With this many, the standard error of a coverage of 0.9 is 0.005.
# A large table, whose fit hides the cost, uses more. The noise model then finds rarer kinds of rows.
_MAX_CALIBRATION_ROWS = 16_384
_ROWS_PER_CALIBRATION_ROW = 16
# A row's standard deviation is shrunk toward the pooled one with the weight of this many samples, because a
# few samples can agree by chance.
_N_PRIOR_SAMPLES = 2
_MAX_RESIDUAL_LEAVES = 10_000


class Calibration(NamedTuple):
    """The calibration of one output."""

    normal_scores: Array  # float64: the score of each calibration row's true target.
    pooled_std: float  # The standard deviation of a row's samples, pooled over the calibration rows.
    tail_score: float  # The score of the largest sample, for a row with the mean number of out-of-bag trees.
    min_target: float  # The minimum of the training targets.
    max_target: float  # The maximum of the training targets.


class OobScores(NamedTuple):
    """The calibration rows that are out of bag for some tree, and their scores."""

    rows: Array  # Sorted indices into the training table.
    calibrations: list[Calibration]  # For each output, with `normal_scores` in the order of `rows`.


class NoiseModel(NamedTuple):
    """Trees that predict the factor on a row's scores, as the product of one factor from each."""

    schema: Schema  # The training columns, with only the categories that these trees need.
    ensemble: Ensemble  # Its leaves hold the logarithms of the factors.


class QuantileModel(NamedTuple):
    """What a regression forest needs to predict quantiles, apart from its trees."""

    # For each output, with sorted scores that are divided by their factors. None without out-of-bag rows.
    calibrations: list[Calibration] | None = None
    noise_model: NoiseModel | None = None  # None if every factor is 1.
    is_monotonic: bool = False  # Whether the quantiles must obey monotonic constraints.


def count_calibration_rows(n_rows: int) -> int:
    """Return the number of rows, out of `n_rows`, on which quantiles are calibrated."""
    return min(n_rows, _MAX_CALIBRATION_ROWS, max(n_rows // _ROWS_PER_CALIBRATION_ROW, _MIN_CALIBRATION_ROWS))


class Calibrator:
    """Records the out-of-bag leaves of a subset of the training rows, and calibrates on them."""

    def __init__(self, n_trees: int, n_rows: int, weights: Array | None) -> None:
        self._weighted_rows = slice(None) if weights is None else weights > 0
        rows = np.arange(n_rows, dtype=np.uint32)[self._weighted_rows]
        if (row_count := count_calibration_rows(len(rows))) < len(rows):
            rows = np.sort(np.random.default_rng(0).choice(rows, row_count, replace=False))
        self._rows = rows
        self._leaf_indices = np.full((n_trees, len(rows)), IN_BAG, np.int32)

    def add_tree(self, tree_index: int, oob_rows: Array, oob_leaf_indices: Array) -> None:
        """Record one tree. `oob_rows` must be sorted and not empty."""
        indices = np.minimum(oob_rows.searchsorted(self._rows), len(oob_rows) - 1)
        is_oob = oob_rows[indices] == self._rows
        np.copyto(self._leaf_indices[tree_index], oob_leaf_indices[indices], "unsafe", where=is_oob)

    def compute_scores(
        self, ensemble: Ensemble, targets: Array, is_monotonic: bool, job: Job
    ) -> OobScores | None:
        """Return the scores of `targets[output, row]`, or None if no row is out of bag."""
        is_scored = (self._leaf_indices != IN_BAG).any(axis=0)
        if not is_scored.any():
            return None
        leaf_indices = self._leaf_indices[:, is_scored].astype(np.intp, "C")
        rows = self._rows[is_scored].astype(np.intp)
        is_oob = leaf_indices != IN_BAG
        nan_if_in_bag = np.where(is_oob, 0.0, np.nan)
        tail_score = 0.0 if is_monotonic else float(-_compute_normal_scores(0, is_oob.sum(axis=0).mean()))
        calibrations = {}

        def calibrate_output(output: int) -> None:
            if is_monotonic:
                predictions = ensemble.leaves[output].get_column_values(0)
                oob_predictions = predictions[leaf_indices + ensemble.starts[:-1, None]]
                samples = oob_predictions.mean(axis=0, where=is_oob)[:, None]
            else:
                samples = np.array(
                    [
                        ensemble.get_leaf_samples(tree_index, output).take(tree_leaf_indices)
                        for tree_index, tree_leaf_indices in enumerate(leaf_indices)
                    ]
                )
                samples = np.add(samples.T, nan_if_in_bag.T, order="C")
                samples.sort()
            deviation_sums, counts = _sum_deviations(samples)
            y_true = targets[output, self._weighted_rows]
            pooled_std = float(deviation_sums.sum() / max(counts.sum(), 1) or np.ptp(y_true) or 1.0)
            stds = _estimate_stds(deviation_sums, counts, pooled_std)
            calibrations[output] = Calibration(
                normal_scores=_compute_target_scores(targets[output, rows], samples, stds),
                pooled_std=pooled_std,
                tail_score=tail_score,
                min_target=float(y_true.min()),
                max_target=float(y_true.max()),
            )

        job.run(calibrate_output, range(len(targets)))
        return OobScores(rows=rows, calibrations=[calibrations[output] for output in range(len(targets))])


def read_quantiles(quantiles: ArrayLike) -> Array:
    """Validate `quantiles`, and return it as a float64 array with zero or one dimension."""
    array = np.asarray(quantiles)
    if (
        array.dtype.kind not in "iuf"
        or array.ndim > 1
        or not array.size
        or not ((array >= 0) & (array <= 1)).all()
    ):
        raise_invalid_parameter("quantiles", quantiles, "a number from 0 to 1, or a list of them")
    return array.astype(np.float64)


def read_interval_quantiles(coverage: float) -> list[float]:
    """Validate `coverage`, and return the quantiles that bound a central interval with that coverage."""
    if not (is_float(coverage) and 0 < coverage < 1):
        raise_invalid_parameter("coverage", coverage, "a fraction between 0 and 1")
    return [(1 - coverage) / 2, (1 + coverage) / 2]


def predict_quantiles(
    ensemble: Ensemble,
    table: Table,
    noise_table: Table,
    n_jobs: int | None,
    quantiles: Array,
    model: QuantileModel,
) -> Array:
    """Return float64[row, output, quantile]. Without calibrations, these are the empirical quantiles.

    `noise_table` has the same rows as `table`, in the schema of the noise model if there is one.
    """
    check_output_size(len(table), len(ensemble.leaves) * len(quantiles))
    result = np.empty((len(table), len(ensemble.leaves), len(quantiles)))
    factors = None
    if model.noise_model:
        noise_trees = model.noise_model.ensemble
        factors = [
            np.exp(means * len(noise_trees)) for means in predict_means(noise_trees, noise_table, n_jobs)
        ]
    samples_by_output = ensemble.leaf_samples
    residuals = None
    if model.is_monotonic:  # Such a forest has one output.
        samples_by_output = [ensemble.leaves[0].get_column_values(0)]
        residuals = None if model.calibrations else _compute_tree_residuals(ensemble)
    # "weibull" uses the same plotting positions as `_compute_normal_scores`.
    scores_by_output = [
        np.quantile(calibration.normal_scores, quantiles, method="weibull")[None]
        for calibration in model.calibrations or ()
    ]

    def predict_block(block: slice, leaf_indices: Array) -> None:
        for output, leaf_samples in enumerate(samples_by_output):
            samples = leaf_samples[leaf_indices].T.copy()
            if residuals is not None:
                samples += residuals
            elif model.is_monotonic:
                samples = samples.mean(axis=1, keepdims=True)
            samples.sort()
            if model.calibrations:
                scores = scores_by_output[output] * (factors[output][block] if factors else 1)
                result[block, output] = _convert_scores(samples, scores, model.calibrations[output])
            else:
                result[block, output] = _interpolate_samples(samples, quantiles[None] * (len(ensemble) - 1))

    visit_leaves(ensemble, table, n_jobs, predict_block)
    return result


def _compute_tree_residuals(ensemble: Ensemble) -> Array:
    """Return evenly spaced quantiles of the training residuals, one for each tree.

    A tree's prediction plus its constant is a sample of the target that is as monotonic as the tree.
    """
    leaves = slice(None, None, len(ensemble.nodes) // _MAX_RESIDUAL_LEAVES + 1)
    residuals = ensemble.leaf_samples[0][leaves] - ensemble.leaves[0].get_column_values(0)[leaves]
    weights = np.concatenate([stats.leaf_weights for stats in ensemble.tree_stats])[leaves]
    probabilities = (np.arange(len(ensemble)) + 0.5) / len(ensemble)
    return np.quantile(residuals, probabilities, weights=weights.astype(np.float64), method="inverted_cdf")


def _convert_scores(samples: Array, scores: Array, calibration: Calibration) -> Array:
    """Return the target values at `scores[row or 0, quantile]`. Each row of `samples` is sorted."""
    n_samples = samples.shape[1]
    ranks = np.arange(n_samples)
    # The tails start at the same score as they did for the out-of-bag rows, which had fewer samples.
    clipped_scores = np.clip(scores, -calibration.tail_score, calibration.tail_score)
    fractional_ranks = np.interp(clipped_scores, _compute_normal_scores(ranks, n_samples), ranks)
    values = _interpolate_samples(samples, fractional_ranks)
    excess_scores = scores - clipped_scores
    if excess_scores.any():
        values += excess_scores * _estimate_stds(*_sum_deviations(samples), calibration.pooled_std)[:, None]
    return np.clip(values, calibration.min_target, calibration.max_target)


def _compute_target_scores(y_true: Array, samples: Array, stds: Array) -> Array:
    """Return the normal score of each row's target, which inverts the mapping from scores to values.

    Each row of `samples` is sorted and padded with NaN. A target that equals several samples gets the middle
    of their scores.
    """
    transposed = samples.T.copy()  # NumPy is slow to sum along a short last axis.
    n_samples = (transposed == transposed).sum(axis=0)
    n_less = (transposed < y_true).sum(axis=0)
    n_less_or_equal = (transposed <= y_true).sum(axis=0)
    low_ranks, high_ranks = np.clip([n_less_or_equal - 1, n_less], 0, n_samples - 1)
    rows = np.arange(len(samples))
    low = samples[rows, low_ranks]
    high = samples[rows, high_ranks]
    fractions = np.divide(y_true - low, high - low, out=np.full(len(y_true), 0.5), where=high > low)
    low_scores = _compute_normal_scores(low_ranks, n_samples)
    high_scores = _compute_normal_scores(high_ranks, n_samples)
    scores = low_scores * (1 - fractions) + high_scores * fractions
    return scores + (y_true - np.clip(y_true, low, high)) / stds


def _interpolate_samples(samples: Array, ranks: Array) -> Array:
    """Interpolate each sorted row of `samples` at fractional, 0-based `ranks[row or 0, quantile]`."""
    low = np.take_along_axis(samples, np.floor(ranks).astype(int), axis=1)
    high = np.take_along_axis(samples, np.ceil(ranks).astype(int), axis=1)
    return np.minimum(low + ranks % 1 * (high - low), high)


def _compute_normal_scores(ranks: Array | int, n_samples: Array | float) -> Array:
    """Return the normal score of each 0-based rank.

    A target that is exchangeable with n samples is below the k-th with probability k / (n + 1), for any n.
    """
    return ndtri((ranks + 1) / (n_samples + 1))


def _estimate_stds(deviation_sums: Array, counts: Array, pooled_std: float) -> Array:
    return (deviation_sums + _N_PRIOR_SAMPLES * pooled_std) / (counts + _N_PRIOR_SAMPLES)


def _sum_deviations(samples: Array) -> tuple[Array, Array]:
    """Return two numbers for each row, whose ratio estimates its standard deviation.

    The estimate uses absolute deviations (Peters' formula), because squares could overflow.
    """
    deviation_sums, counts = np.empty((2, len(samples)))
    _fill_deviation_sums(samples, deviation_sums, counts)
    return deviation_sums, counts


@kernel
def _fill_deviation_sums(samples: Array, deviation_sums: Array, counts: Array) -> None:
    """`samples` is float64[n_rows, n_trees], each row padded with NaN. The outputs are float64[n_rows]."""
    for row in range(len(samples)):
        values = samples[row]
        n_samples = 0
        offset_sum = 0.0
        while n_samples < len(values) and not np.isnan(values[n_samples]):
            offset_sum += values[n_samples] - values[0]
            n_samples += 1
        deviation_sum = 0.0
        for index in range(n_samples):
            deviation_sum += abs(values[index] - values[0] - offset_sum / n_samples)
        deviation_sums[row] = np.sqrt(np.pi / 2) * deviation_sum
        counts[row] = np.sqrt(n_samples * (n_samples - 1))
