"""The mean of any criterion over several outputs.

Each output that varies in the node gets a range of histogram channels. The `targets` that the grower passes
are indices of training rows, from which this criterion gathers one output at a time.
"""

from typing import NamedTuple

import numpy as np

from fastneighbors.core import simd
from fastneighbors.core.arrays import Array
from fastneighbors.core.jit.decorators import implements, inline
from fastneighbors.core.simd import Vector
from trees.criteria import base
from trees.criteria.base import MAX_ORDERINGS, MIN_SCALE, Criterion, NodeStats, select_output
from trees.criteria.histogram import HISTOGRAM_LANES, Histogram

_OUTPUT_STATS = np.dtype(
    [
        ("output", np.int64),  # The index of the output.
        ("first_channel", np.int64),  # The start of its range of channels.
        ("n_channels", np.int64),  # The length of that range.
        ("target_center", np.float64),  # See `NodeStats`.
        ("target_unit", np.float64),  # See `NodeStats`.
        ("gain_scale", np.float64),  # Relative to the largest scale of any output.
    ]
)


class MultiOutput(NamedTuple):
    inner: Criterion  # The wrapped criterion, with scratch memory for every output.
    targets: Array  # [n_outputs, n_rows]: all training targets.
    node_targets: Array  # [n_rows]: scratch for one output's targets in the node.
    varying_outputs: Array  # _OUTPUT_STATS[n_outputs]: the outputs that vary in the node.
    n_varying: Array  # int64[1]: the number of valid entries in `varying_outputs`.


def allocate_multi_output(inner: Criterion, targets: Array) -> MultiOutput:
    return MultiOutput(
        inner=inner,
        targets=targets,
        node_targets=np.empty_like(targets[0]),
        varying_outputs=np.empty(len(targets), _OUTPUT_STATS),
        n_varying=np.zeros(1, np.int64),
    )


@implements(base.summarize_node, MultiOutput)
def _summarize_node(criterion: MultiOutput, targets: Array, weights: Array, min_weight: float) -> NodeStats:
    n_outputs = len(criterion.targets)
    node_targets = criterion.node_targets[: len(targets)]
    n_varying = 0
    n_channels = 0
    weight = 0.0
    max_scale = MIN_SCALE
    for output in range(n_outputs):
        for i in range(len(targets)):
            node_targets[i] = criterion.targets[output, targets[i]]
        inner = select_output(criterion.inner, output, n_outputs)
        node = base.summarize_node(inner, node_targets, weights, min_weight)
        if not node.is_pure:
            stats = criterion.varying_outputs[n_varying]
            stats.output = output
            stats.first_channel = n_channels
            stats.n_channels = node.n_channels
            stats.target_center = node.target_center
            stats.target_unit = node.target_unit
            stats.gain_scale = max(node.gain_scale, MIN_SCALE)
            n_varying += 1
            n_channels += node.n_channels
            max_scale = max(max_scale, node.gain_scale)
        weight = node.weight
    criterion.n_varying[0] = n_varying
    for stats in criterion.varying_outputs[:n_varying]:
        stats.gain_scale /= max_scale
    return NodeStats(
        weight=weight,
        min_weight=min_weight,
        n_channels=n_channels,
        n_orderings=min(n_varying, MAX_ORDERINGS),
        is_pure=n_varying == 0,
        target_center=0.0,
        target_unit=1.0,
        gain_scale=max_scale / n_outputs,
    )


@inline
def _get_output_criterion(criterion: MultiOutput, index: int) -> Criterion:
    return select_output(criterion.inner, criterion.varying_outputs[index].output, len(criterion.targets))


@inline
def _get_output_histogram(criterion: MultiOutput, index: int, histogram: Histogram) -> Histogram:
    start = criterion.varying_outputs[index].first_channel * histogram.stride
    return Histogram(sums=histogram.sums[start:], stride=histogram.stride, layout=histogram.layout)


@inline
def _get_output_stats(criterion: MultiOutput, index: int, node: NodeStats) -> NodeStats:
    stats = criterion.varying_outputs[index]
    return NodeStats(
        weight=node.weight,
        min_weight=node.min_weight,
        n_channels=stats.n_channels,
        n_orderings=1,
        is_pure=False,
        target_center=stats.target_center,
        target_unit=stats.target_unit,
        gain_scale=stats.gain_scale,
    )


@implements(base.fill_histogram, MultiOutput)
def _fill_histogram(
    criterion: MultiOutput, histogram: Histogram, bins: Array, rows: Array, weights: Array
) -> None:
    for index in range(criterion.n_varying[0]):
        output_histogram = _get_output_histogram(criterion, index, histogram)
        base.fill_histogram(_get_output_criterion(criterion, index), output_histogram, bins, rows, weights)


@implements(base.get_ordering_value, MultiOutput)
def _get_ordering_value(criterion: MultiOutput, ordering: int, row: int, weight: float) -> float:
    """Ordering i is the first ordering of varying output i."""
    return base.get_ordering_value(_get_output_criterion(criterion, ordering), 0, row, weight)


@implements(base.compute_edge_gains, MultiOutput)
def _compute_edge_gains(
    criterion: MultiOutput, node: NodeStats, histogram: Histogram, first_bin: int
) -> Vector:
    total = min_gains = simd.splat(0.0, HISTOGRAM_LANES)
    for index in range(criterion.n_varying[0]):
        inner = _get_output_criterion(criterion, index)
        stats = _get_output_stats(criterion, index, node)
        output_histogram = _get_output_histogram(criterion, index, histogram)
        gains = base.compute_edge_gains(inner, stats, output_histogram, first_bin)
        total += gains * stats.gain_scale
        min_gains = simd.minimum(gains, min_gains)
    return simd.where(min_gains < 0.0, -1.0, total)


@implements(base.compute_gain_bounds, MultiOutput)
def _compute_gain_bounds(
    criterion: MultiOutput, node: NodeStats, histogram: Histogram, first_bin: int
) -> Vector:
    total = simd.splat(0.0, HISTOGRAM_LANES)
    for index in range(criterion.n_varying[0]):
        inner = _get_output_criterion(criterion, index)
        stats = _get_output_stats(criterion, index, node)
        output_histogram = _get_output_histogram(criterion, index, histogram)
        total += base.compute_gain_bounds(inner, stats, output_histogram, first_bin) * stats.gain_scale
    return total
