"""Gini impurity and entropy. Each histogram channel holds the weight of one class."""

from typing import NamedTuple

import numpy as np

from fastneighbors.core import simd
from fastneighbors.core.arrays import Array
from fastneighbors.core.jit.decorators import as_int, implements, inline
from fastneighbors.core.simd import Vector
from trees.criteria import base
from trees.criteria.base import (
    MAX_ORDERINGS,
    NodeStats,
    bound_variance_gain,
    compute_information,
    compute_right_weight,
    get_output_offset,
    select_output_channels,
)
from trees.criteria.histogram import (
    HISTOGRAM_LANES,
    PER_THRESHOLD,
    Histogram,
    RowChannels,
    add_rows_by_channel,
    add_to_entries,
    allocate_row_channels,
    load_sums,
    select_left_lanes,
)

_N_PARTIAL_SUMS = 4  # Independent accumulators per class, which avoid a dependency chain.
# [ordering, channel]: 1 where they are equal. A comparison would compile to a branch.
_CHANNEL_INDICATOR = np.eye(MAX_ORDERINGS, MAX_ORDERINGS + 1)


class ClassCounts(NamedTuple):
    """The classes of a node. Only those that are present get channels, so absent classes cost nothing."""

    row_channels: RowChannels  # The channel of each row.
    channel_classes: Array  # uint32[n_outputs * n_classes]: the class of each channel.
    channel_weights: Array  # float64[n_outputs * n_classes]: the total weight of each channel.
    class_channels: Array  # int32[n_classes]: the channel of each class. All -1 between calls.
    partial_sums: Array  # float64[n_classes * _N_PARTIAL_SUMS]. All 0 between calls.


class Gini(NamedTuple):
    counts: ClassCounts


class Entropy(NamedTuple):
    counts: ClassCounts


def allocate_class_counts(n_rows: int, n_classes: int, n_outputs: int) -> ClassCounts:
    return ClassCounts(
        row_channels=allocate_row_channels(n_rows, n_outputs),
        channel_classes=np.empty(n_outputs * n_classes, np.uint32),
        channel_weights=np.empty(n_outputs * n_classes),
        class_channels=np.full(n_classes, -1, np.int32),
        partial_sums=np.zeros(n_classes * _N_PARTIAL_SUMS),
    )


@inline
def _select_output_counts(counts: ClassCounts, output: int, n_outputs: int) -> ClassCounts:
    start = get_output_offset(counts.channel_classes, output, n_outputs)
    return ClassCounts(
        row_channels=select_output_channels(counts.row_channels, output, n_outputs),
        channel_classes=counts.channel_classes[start:],
        channel_weights=counts.channel_weights[start:],
        class_channels=counts.class_channels,
        partial_sums=counts.partial_sums,
    )


@implements(base.select_output, Gini)
def _select_gini_output(criterion: Gini, output: int, n_outputs: int) -> Gini:
    return Gini(_select_output_counts(criterion.counts, output, n_outputs))


@implements(base.select_output, Entropy)
def _select_entropy_output(criterion: Entropy, output: int, n_outputs: int) -> Entropy:
    return Entropy(_select_output_counts(criterion.counts, output, n_outputs))


@inline
def _count_binary_classes(counts: ClassCounts, targets: Array, weights: Array) -> int:
    """Count 0/1 `targets`, and return the number of classes that are present."""
    first_class = as_int(targets[0])
    n_vectorized = len(targets) & -HISTOGRAM_LANES
    first_weights = second_weights = simd.splat(0.0, HISTOGRAM_LANES)
    for offset in range(0, n_vectorized, HISTOGRAM_LANES):
        channels = simd.load(targets, offset, HISTOGRAM_LANES) ^ first_class
        row_weights = simd.load(weights, offset, HISTOGRAM_LANES)
        simd.store(counts.row_channels.channels, offset, channels)
        first_weights += simd.where(channels == 0, row_weights, 0.0)
        second_weights += simd.where(channels == 0, 0.0, row_weights)
    first_weight = simd.reduce_sum(first_weights)
    second_weight = simd.reduce_sum(second_weights)
    for row in range(n_vectorized, len(targets)):
        channel = targets[row] ^ first_class
        counts.row_channels.channels[row] = channel
        first_weight += weights[row] * (1 - channel)
        second_weight += weights[row] * channel
    counts.channel_classes[0] = first_class
    counts.channel_classes[1] = first_class ^ 1
    counts.channel_weights[0] = first_weight
    counts.channel_weights[1] = second_weight
    return 1 + as_int(second_weight > 0)


@inline
def _count_classes(counts: ClassCounts, targets: Array, weights: Array) -> int:
    """Count `targets` of any number of classes, and return the number of classes that are present."""
    n_present = 0
    for row in range(len(targets)):
        label = targets[row]
        channel = as_int(counts.class_channels[label])
        if channel < 0:
            channel = n_present
            counts.class_channels[label] = channel
            counts.channel_classes[channel] = label
            n_present += 1
        counts.row_channels.channels[row] = channel
        accumulator = channel * _N_PARTIAL_SUMS + (row & (_N_PARTIAL_SUMS - 1))
        counts.partial_sums[np.uint64(accumulator)] += weights[row]
    for index in range(n_present):
        start = index * _N_PARTIAL_SUMS
        counts.channel_weights[index] = simd.reduce_sum(
            simd.load(counts.partial_sums, start, _N_PARTIAL_SUMS)
        )
        simd.store(counts.partial_sums, start, simd.splat(0.0, _N_PARTIAL_SUMS))
        counts.class_channels[counts.channel_classes[index]] = -1
    return n_present


@implements(base.summarize_node, Gini, Entropy)
def _summarize_node(
    criterion: Gini | Entropy, targets: Array, weights: Array, min_weight: float
) -> NodeStats:
    counts = criterion.counts
    if len(counts.class_channels) == 2:
        n_present = _count_binary_classes(counts, targets, weights)
    else:
        n_present = _count_classes(counts, targets, weights)
    weight = 0.0
    for channel in range(n_present):
        weight += counts.channel_weights[channel]
    return NodeStats(
        weight=weight,
        min_weight=min_weight,
        n_channels=n_present,
        n_orderings=1 if n_present == 2 else min(n_present, MAX_ORDERINGS),
        is_pure=n_present == 1,
        target_center=0.0,
        target_unit=1.0,
        gain_scale=1.0,
    )


@implements(base.fill_histogram, Gini, Entropy)
def _fill_histogram(
    criterion: Gini | Entropy, histogram: Histogram, bins: Array, rows: Array, weights: Array
) -> None:
    row_channels = criterion.counts.row_channels
    if histogram.layout != PER_THRESHOLD or len(criterion.counts.class_channels) != 2:
        add_rows_by_channel(histogram, row_channels, bins, rows, weights)
        return
    first_sums = second_sums = simd.splat(0.0, HISTOGRAM_LANES)
    for i in range(len(rows)):
        weight = weights[rows[i]]
        second_weight = weight * row_channels.channels[rows[i]]
        first_sums += select_left_lanes(as_int(bins[i]), weight - second_weight)
        second_sums += select_left_lanes(as_int(bins[i]), second_weight)
    add_to_entries(histogram, 0, first_sums)
    add_to_entries(histogram, 1, second_sums)


@implements(base.get_ordering_value, Gini, Entropy)
def _get_ordering_value(criterion: Gini | Entropy, ordering: int, row: int, weight: float) -> float:
    """Ordering i sorts categories by the probability of the class in channel i."""
    channel = min(criterion.counts.row_channels.channels[row], MAX_ORDERINGS)
    return weight * _CHANNEL_INDICATOR[ordering, np.uint64(channel)]


@implements(base.compute_child_values, Gini, Entropy)
def _compute_child_values(
    criterion: Gini | Entropy, node: NodeStats, histogram: Histogram, first_bin: int
) -> tuple[Vector, Vector]:
    channel = 0 if criterion.counts.channel_classes[0] == 1 else 1
    left_sum = load_sums(histogram, channel, first_bin)
    right_sum = criterion.counts.channel_weights[channel] - left_sum
    left_weight = _compute_left_weight(node, histogram, first_bin)
    return left_sum / left_weight, right_sum / compute_right_weight(node, left_weight)


@inline
def _compute_left_weight(node: NodeStats, histogram: Histogram, first_bin: int) -> Vector:
    weight = load_sums(histogram, 0, first_bin) + load_sums(histogram, 1, first_bin)
    for channel in range(2, node.n_channels):
        weight += load_sums(histogram, channel, first_bin)
    return weight


@inline
def _count_gini_terms(node: NodeStats) -> tuple[int, float]:
    """Return the number of classes to sum over, and a multiplier: two classes give the same term twice."""
    return (1, 2.0) if node.n_channels == 2 else (node.n_channels, 1.0)


@implements(base.compute_edge_gains, Gini)
def _compute_gini_gains(criterion: Gini, node: NodeStats, histogram: Histogram, first_bin: int) -> Vector:
    left_weight = _compute_left_weight(node, histogram, first_bin)
    squares = simd.splat(0.0, HISTOGRAM_LANES)
    n_terms, multiplier = _count_gini_terms(node)
    for channel in range(n_terms):
        # This is s times the node's weight, which is exact for integer weights.
        scaled_sum = (
            load_sums(histogram, channel, first_bin) * node.weight
            - left_weight * criterion.counts.channel_weights[channel]
        )
        squares += scaled_sum * scaled_sum
    return squares * multiplier / (left_weight * compute_right_weight(node, left_weight) * node.weight)


@implements(base.compute_gain_bounds, Gini)
def _compute_gini_bounds(criterion: Gini, node: NodeStats, histogram: Histogram, first_bin: int) -> Vector:
    start_weight = _compute_left_weight(node, histogram, first_bin - 1)
    end_weight = _compute_left_weight(node, histogram, first_bin)
    squares = simd.splat(0.0, HISTOGRAM_LANES)
    inverse_weight = 1.0 / node.weight
    n_terms, multiplier = _count_gini_terms(node)
    for channel in range(n_terms):
        probability = criterion.counts.channel_weights[channel] * inverse_weight
        class_start = load_sums(histogram, channel, first_bin - 1)
        class_end = load_sums(histogram, channel, first_bin)
        max_sum = class_end * (1.0 - probability) - (start_weight - class_start) * probability
        min_sum = class_start * (1.0 - probability) - (end_weight - class_end) * probability
        squares += simd.maximum(max_sum * max_sum, min_sum * min_sum)
    return bound_variance_gain(node, squares * multiplier, start_weight, end_weight)


@implements(base.compute_edge_gains, Entropy)
def _compute_entropy_gains(
    criterion: Entropy, node: NodeStats, histogram: Histogram, first_bin: int
) -> Vector:
    left_weight = _compute_left_weight(node, histogram, first_bin)
    gains = simd.splat(0.0, HISTOGRAM_LANES)
    for channel in range(node.n_channels):
        left_sum = load_sums(histogram, channel, first_bin)
        gains += compute_information(node, left_sum, left_weight, criterion.counts.channel_weights[channel])
    return simd.maximum(gains, 0.0)


@implements(base.compute_gain_bounds, Entropy)
def _compute_entropy_bounds(
    criterion: Entropy, node: NodeStats, histogram: Histogram, first_bin: int
) -> Vector:
    """Each class's term is convex, so it is largest at one of four corners.

    At a corner, all or none of the bin's rows of that class go left, and all or none of its other rows.
    """
    start_weight = _compute_left_weight(node, histogram, first_bin - 1)
    end_weight = _compute_left_weight(node, histogram, first_bin)
    bounds = simd.splat(0.0, HISTOGRAM_LANES)
    for channel in range(node.n_channels):
        class_weight = criterion.counts.channel_weights[channel]
        max_term = simd.splat(0.0, HISTOGRAM_LANES)
        for corner in range(4):
            class_goes_right = corner & 1
            others_go_right = corner >> 1
            left_sum = load_sums(histogram, channel, first_bin - class_goes_right)
            edge_weight = start_weight if others_go_right else end_weight
            others_weight = edge_weight - load_sums(histogram, channel, first_bin - others_go_right)
            term = compute_information(node, left_sum, left_sum + others_weight, class_weight)
            max_term = simd.maximum(term, max_term)
        bounds += max_term
    return simd.where(end_weight - start_weight >= 2 * node.min_weight, bounds, -1.0)
