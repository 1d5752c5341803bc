"""Squared error over many outputs, by one sweep over the rows in the order of their bins.

`multi_output` would need three histogram channels per output. Here the outputs are the lanes of vectors, and
the only channel holds the differences between the gains of consecutive edges, whose prefix sums are the
gains.
"""

from typing import NamedTuple

import numpy as np

from fastneighbors.core import simd
from fastneighbors.core.algorithms.sorting import RadixSortScratch, allocate_radix_scratch, argsort_by_radix
from fastneighbors.core.arrays import Array
from fastneighbors.core.jit.decorators import implements
from trees.criteria import base
from trees.criteria.base import GAIN_CHANNEL, MAX_ORDERINGS, MIN_SCALE, MIN_WEIGHT_FRACTION, NodeStats
from trees.criteria.histogram import Histogram, add_to_bin

_OUTPUT_LANES = 4  # outputs per vector


class SquaredErrorSweep(NamedTuple):
    """`n_padded` is `n_outputs` rounded up to a multiple of _OUTPUT_LANES."""

    targets: Array  # float64[n_rows, n_padded]: all training targets, padded with zeros.
    n_outputs: int  # Without the padding.
    residuals: Array  # float64[n_rows, n_padded]: weight times residual, for each row of the node.
    sums: Array  # float64[n_padded]: scratch for a sum of each output.
    max_abs_offsets: Array  # float64[n_padded]: the largest difference from the node's first row.
    varying_outputs: Array  # int64[n_outputs]: starts with the outputs that vary in the node.
    node_weight: Array  # float64[1]
    sorter: RadixSortScratch  # Sorts the rows by bin.


def allocate_squared_error_sweep(targets: Array) -> SquaredErrorSweep:
    n_outputs, n_rows = targets.shape
    n_padded = n_outputs + -n_outputs % _OUTPUT_LANES
    padded_targets = np.zeros((n_rows, n_padded))
    padded_targets[:, :n_outputs] = targets.T
    return SquaredErrorSweep(
        targets=padded_targets,
        n_outputs=n_outputs,
        residuals=np.empty_like(padded_targets),
        sums=np.empty(n_padded),
        max_abs_offsets=np.empty(n_padded),
        varying_outputs=np.empty(n_outputs, np.int64),
        node_weight=np.empty(1),
        sorter=allocate_radix_scratch(n_rows),
    )


@implements(base.summarize_node, SquaredErrorSweep)
def _summarize_node(
    criterion: SquaredErrorSweep, targets: Array, weights: Array, min_weight: float
) -> NodeStats:
    """`targets` holds the indices of the node's training rows."""
    values = criterion.targets
    weight = 0.0
    for row in range(len(targets)):
        weight += weights[row]
    for start in range(0, values.shape[1], _OUTPUT_LANES):
        first_targets = simd.load(values, (targets[0], start), _OUTPUT_LANES)
        sums = max_abs_offsets = simd.splat(0.0, _OUTPUT_LANES)
        for row in range(len(targets)):
            offsets = simd.load(values, (targets[row], start), _OUTPUT_LANES) - first_targets
            sums += offsets * weights[row]
            max_abs_offsets = simd.maximum(max_abs_offsets, simd.absolute(offsets))
        simd.store(criterion.sums, start, sums)
        simd.store(criterion.max_abs_offsets, start, max_abs_offsets)

    unit = MIN_SCALE
    n_varying = 0
    for output in range(criterion.n_outputs):
        criterion.varying_outputs[n_varying] = output
        unit = max(unit, criterion.max_abs_offsets[output])
        n_varying += criterion.max_abs_offsets[output] > 0

    for start in range(0, values.shape[1], _OUTPUT_LANES):
        first_targets = simd.load(values, (targets[0], start), _OUTPUT_LANES)
        mean_offsets = simd.load(criterion.sums, start, _OUTPUT_LANES) / weight
        for row in range(len(targets)):
            offsets = simd.load(values, (targets[row], start), _OUTPUT_LANES) - first_targets
            residuals = (offsets - mean_offsets) * (1.0 / unit)
            simd.store(criterion.residuals, (row, start), residuals * weights[row])
    criterion.node_weight[0] = weight
    return NodeStats(
        weight=weight,
        min_weight=min_weight,
        n_channels=1,
        n_orderings=min(n_varying, MAX_ORDERINGS),
        is_pure=n_varying == 0,
        target_center=0.0,
        target_unit=unit,
        gain_scale=unit * unit / criterion.n_outputs,
    )


@implements(base.fill_histogram, SquaredErrorSweep)
def _fill_histogram(
    criterion: SquaredErrorSweep, histogram: Histogram, bins: Array, rows: Array, weights: Array
) -> None:
    argsort_by_radix(criterion.sorter, bins, len(rows))
    order = criterion.sorter.order
    last_bin = bins[order[len(rows) - 1]]
    weight = criterion.node_weight[0]
    left_sums = criterion.sums
    left_sums[:] = 0.0
    left_weight = 0.0
    previous_gain = 0.0
    for i in range(len(rows) - 1):
        row = order[i]
        if bins[row] == last_bin:
            break
        squares = simd.splat(0.0, _OUTPUT_LANES)
        for start in range(0, len(left_sums), _OUTPUT_LANES):
            residuals = simd.load(criterion.residuals, (row, start), _OUTPUT_LANES)
            sums = simd.load(left_sums, start, _OUTPUT_LANES) + residuals
            simd.store(left_sums, start, sums)
            squares += sums * sums
        left_weight += weights[row]
        if bins[row] != bins[order[i + 1]]:
            right_weight = max(weight - left_weight, MIN_WEIGHT_FRACTION * weight)
            gain = simd.reduce_sum(squares) * weight / (left_weight * right_weight)
            add_to_bin(histogram, GAIN_CHANNEL, bins[row], gain - previous_gain)
            previous_gain = gain


@implements(base.get_ordering_value, SquaredErrorSweep)
def _get_ordering_value(criterion: SquaredErrorSweep, ordering: int, row: int, weight: float) -> float:
    return criterion.residuals[row, criterion.varying_outputs[ordering]]


implements(base.compute_edge_gains, SquaredErrorSweep)(base.load_sweep_gains)
implements(base.compute_gain_bounds, SquaredErrorSweep)(base.get_infinite_bounds)
