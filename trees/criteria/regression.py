"""Squared error and Poisson deviance, the criteria whose leaves predict a mean.

Positive and negative residuals have separate channels, because the gain bounds need the extremes of their
sum s (see `base`). The third channel holds the weights.
"""

from typing import NamedTuple

import numpy as np

from fastneighbors.core import simd
from fastneighbors.core.arrays import Array
from fastneighbors.core.jit.decorators import as_int, implements, inline
from fastneighbors.core.simd import Vector
from trees.criteria import base
from trees.criteria.base import (
    MIN_SCALE,
    NodeStats,
    bound_variance_gain,
    compute_information,
    compute_right_weight,
    get_output_offset,
)
from trees.criteria.histogram import (
    HISTOGRAM_LANES,
    PER_THRESHOLD,
    Histogram,
    add_to_entries,
    add_to_entry,
    load_sums,
    select_left_lanes,
)

_POSITIVE_CHANNEL = 0
_NEGATIVE_CHANNEL = 1
_WEIGHT_CHANNEL = 2
_N_CHANNELS = 3
_MIN_POISSON_FRACTION = 1e-12  # A child with less of the node's target sum has only rounding error.


class SquaredError(NamedTuple):
    residuals: Array  # float64[n_outputs * n_rows]: weight times (target - node mean), in `target_unit`.


class Poisson(NamedTuple):
    residuals: Array  # float64[n_outputs * n_rows]: weight times (target - node mean), in `target_unit`.


type MeanCriterion = SquaredError | Poisson


def allocate_residuals(n_rows: int, n_outputs: int) -> Array:
    return np.empty(n_outputs * n_rows)


@implements(base.select_output, SquaredError)
def _select_squared_error_output(criterion: SquaredError, output: int, n_outputs: int) -> SquaredError:
    return SquaredError(criterion.residuals[get_output_offset(criterion.residuals, output, n_outputs) :])


@implements(base.select_output, Poisson)
def _select_poisson_output(criterion: Poisson, output: int, n_outputs: int) -> Poisson:
    return Poisson(criterion.residuals[get_output_offset(criterion.residuals, output, n_outputs) :])


@inline
def summarize_target_offsets(targets: Array, weights: Array) -> tuple[float, float, float]:
    """Return the total weight, and the mean and the largest magnitude of `targets - targets[0]`.

    Both arrays are float64, without padding. Offsets lose no digits to a large common term, and are exactly
    zero in a pure node.
    """
    first_target = targets[0]
    n_vectorized = len(targets) & -HISTOGRAM_LANES
    weight = offset_sum = max_abs_offset = 0.0
    if n_vectorized:
        weight_sums = offset_sums = max_abs_offsets = simd.splat(0.0, HISTOGRAM_LANES)
        for start in range(0, n_vectorized, HISTOGRAM_LANES):
            offsets = simd.load(targets, start, HISTOGRAM_LANES) - first_target
            row_weights = simd.load(weights, start, HISTOGRAM_LANES)
            weight_sums += row_weights
            offset_sums += row_weights * offsets
            max_abs_offsets = simd.maximum(max_abs_offsets, simd.maximum(offsets, 0.0 - offsets))
        weight = simd.reduce_sum(weight_sums)
        offset_sum = simd.reduce_sum(offset_sums)
        max_abs_offset = simd.reduce_max(max_abs_offsets)
    for row in range(n_vectorized, len(targets)):
        weight += weights[row]
        offset_sum += weights[row] * (targets[row] - first_target)
        max_abs_offset = max(max_abs_offset, abs(targets[row] - first_target))
    return weight, offset_sum / weight, max_abs_offset


@inline
def _compute_residuals(
    residuals: Array, targets: Array, weights: Array, min_weight: float, is_squared: bool
) -> NodeStats:
    weight, mean_offset, max_abs_offset = summarize_target_offsets(targets, weights)
    unit = max(max_abs_offset, MIN_SCALE)  # In this unit, squares neither overflow nor underflow.
    inverse_unit = 1.0 / unit
    first_target = targets[0]
    for row in range(len(targets)):
        residuals[row] = (targets[row] - first_target - mean_offset) * inverse_unit * weights[row]
    return NodeStats(
        weight=weight,
        min_weight=min_weight,
        n_channels=_N_CHANNELS,
        n_orderings=1,
        is_pure=max_abs_offset == 0.0,
        target_center=first_target + mean_offset,
        target_unit=unit,
        gain_scale=unit * unit if is_squared else unit,
    )


@implements(base.summarize_node, SquaredError)
def _summarize_squared_error_node(
    criterion: SquaredError, targets: Array, weights: Array, min_weight: float
) -> NodeStats:
    return _compute_residuals(criterion.residuals, targets, weights, min_weight, True)


@implements(base.summarize_node, Poisson)
def _summarize_poisson_node(
    criterion: Poisson, targets: Array, weights: Array, min_weight: float
) -> NodeStats:
    return _compute_residuals(criterion.residuals, targets, weights, min_weight, False)


@implements(base.fill_histogram, SquaredError, Poisson)
def _fill_histogram(
    criterion: MeanCriterion, histogram: Histogram, bins: Array, rows: Array, weights: Array
) -> None:
    residuals = criterion.residuals
    if histogram.layout == PER_THRESHOLD:
        # This layout has no bounds, so one channel takes the residuals of both signs.
        residual_sums = weight_sums = simd.splat(0.0, HISTOGRAM_LANES)
        for i in range(len(rows)):
            residual_sums += select_left_lanes(as_int(bins[i]), residuals[rows[i]])
            weight_sums += select_left_lanes(as_int(bins[i]), weights[rows[i]])
        add_to_entries(histogram, _POSITIVE_CHANNEL, residual_sums)
        add_to_entries(histogram, _WEIGHT_CHANNEL, weight_sums)
        return
    for i in range(len(rows)):
        bin_index = as_int(bins[i])
        residual = residuals[rows[i]]
        weight = weights[rows[i]]
        channel = simd.select_scalar(residual < 0.0, _NEGATIVE_CHANNEL, _POSITIVE_CHANNEL)
        add_to_entry(histogram, channel, bin_index, abs(residual))
        add_to_entry(histogram, _WEIGHT_CHANNEL, bin_index, weight)


@implements(base.get_ordering_value, SquaredError, Poisson)
def _get_ordering_value(criterion: MeanCriterion, ordering: int, row: int, weight: float) -> float:
    return criterion.residuals[row]


@inline
def _load_left_child(histogram: Histogram, first_bin: int) -> tuple[Vector, Vector]:
    """Return the left child's weight and its residual sum s."""
    positive_sum = load_sums(histogram, _POSITIVE_CHANNEL, first_bin)
    negative_sum = load_sums(histogram, _NEGATIVE_CHANNEL, first_bin)
    return load_sums(histogram, _WEIGHT_CHANNEL, first_bin), positive_sum - negative_sum


@inline
def _bound_residual_sum(histogram: Histogram, first_bin: int) -> tuple[Vector, Vector, Vector]:
    """Return the largest |s| inside each bin, and the left child's weight at the bin's start and end."""
    positive_start = load_sums(histogram, _POSITIVE_CHANNEL, first_bin - 1)
    positive_end = load_sums(histogram, _POSITIVE_CHANNEL, first_bin)
    negative_start = load_sums(histogram, _NEGATIVE_CHANNEL, first_bin - 1)
    negative_end = load_sums(histogram, _NEGATIVE_CHANNEL, first_bin)
    return (
        simd.maximum(positive_end - negative_start, negative_end - positive_start),
        load_sums(histogram, _WEIGHT_CHANNEL, first_bin - 1),
        load_sums(histogram, _WEIGHT_CHANNEL, first_bin),
    )


@implements(base.compute_child_values, SquaredError, Poisson)
def _compute_child_values(
    criterion: MeanCriterion, node: NodeStats, histogram: Histogram, first_bin: int
) -> tuple[Vector, Vector]:
    left_weight, residual_sum = _load_left_child(histogram, first_bin)
    return (
        node.target_center + residual_sum / left_weight * node.target_unit,
        node.target_center - residual_sum / compute_right_weight(node, left_weight) * node.target_unit,
    )


@implements(base.compute_edge_gains, SquaredError)
def _compute_squared_error_gains(
    criterion: SquaredError, node: NodeStats, histogram: Histogram, first_bin: int
) -> Vector:
    left_weight, residual_sum = _load_left_child(histogram, first_bin)
    return residual_sum * residual_sum * node.weight / (left_weight * compute_right_weight(node, left_weight))


@implements(base.compute_gain_bounds, SquaredError)
def _compute_squared_error_bounds(
    criterion: SquaredError, node: NodeStats, histogram: Histogram, first_bin: int
) -> Vector:
    max_abs_sum, start_weight, end_weight = _bound_residual_sum(histogram, first_bin)
    return bound_variance_gain(node, max_abs_sum * max_abs_sum, start_weight, end_weight)


@implements(base.compute_edge_gains, Poisson)
def _compute_poisson_gains(
    criterion: Poisson, node: NodeStats, histogram: Histogram, first_bin: int
) -> Vector:
    """A split is forbidden if a child would predict 0."""
    left_weight, residual_sum = _load_left_child(histogram, first_bin)
    mean = node.target_center / node.target_unit
    left_sum = residual_sum + mean * left_weight
    total = mean * node.weight
    gains = simd.maximum(compute_information(node, left_sum, left_weight, total) * np.log(2.0), 0.0)
    return simd.where(simd.minimum(left_sum, total - left_sum) > _MIN_POISSON_FRACTION * total, gains, -1.0)


@implements(base.compute_gain_bounds, Poisson)
def _compute_poisson_bounds(
    criterion: Poisson, node: NodeStats, histogram: Histogram, first_bin: int
) -> Vector:
    """A child with sum a and expected sum b gains a ln(a / b) - a + b <= (a - b)^2 / (b + min(a, b))."""
    max_abs_sum, start_weight, end_weight = _bound_residual_sum(histogram, first_bin)
    mean = node.target_center / node.target_unit
    expected_left = mean * (start_weight + node.min_weight)
    expected_right = mean * compute_right_weight(node, end_weight - node.min_weight)
    left_factor = 1.0 / (expected_left + simd.maximum(expected_left - max_abs_sum, 0.0))
    right_factor = 1.0 / (expected_right + simd.maximum(expected_right - max_abs_sum, 0.0))
    bounds = max_abs_sum * max_abs_sum * (left_factor + right_factor)
    return simd.where(end_weight - start_weight >= 2 * node.min_weight, bounds, -1.0)
