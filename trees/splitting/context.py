"""What all splitters share: the node being split, its best split, tie-breaking and minimum leaf sizes.

Gains that differ only by rounding are tied. The candidate that was sampled first then wins, at its lowest
threshold. A tree therefore does not depend on how its rows were binned, ordered or repeated.
"""

from typing import Any, NamedTuple

import numpy as np

from fastneighbors.core import simd
from fastneighbors.core.algorithms.partition import MASK_LANES
from fastneighbors.core.arrays import Array
from fastneighbors.core.jit.decorators import as_int, inline
from fastneighbors.core.simd import Vector
from trees.criteria.base import Criterion, NodeStats, fill_histogram
from trees.criteria.histogram import (
    HISTOGRAM_LANES,
    PER_THRESHOLD,
    Histogram,
    add_to_entries,
    add_to_entry,
    clear_histogram,
    load_sums,
    select_left_lanes,
)
from trees.splitting.binning import KEY_LANES

type Record = Any  # One element of a structured array. Kernels access its fields as attributes.

PADDING = MASK_LANES  # elements
NO_GAIN = -0.5  # Below every valid gain, which includes 0, and above the -1 of an invalid split.
GAIN_TOLERANCE = 1e-12  # relative
ROUNDING_GAIN_PER_WEIGHT = 1e-26  # Rounding alone can produce this gain per unit of node weight.
MAX_LIMIT_CHANNELS = 2  # They follow the criterion's channels, and hold row counts and then weights.

_MAX_ROUNDING_GAIN = 0.25  # Keeps NO_GAIN, plus or minus the tie margin, between -1 and 0.

BEST_SPLIT = np.dtype(
    [
        ("gain", np.float64),  # In units of `NodeStats.gain_scale`.
        ("middle_value", np.float64),  # The mean of the children's predictions, for monotonic constraints.
        ("candidate", np.int64),  # draw * MAX_ORDERINGS + variant, or -1. The node's first column is draw 0.
        ("split_key", np.int64),  # The largest key that goes left.
    ]
)


class SplitContext(NamedTuple):
    """The targets and limits of the node that is being split."""

    criterion: Criterion  # Prepared for this node by `summarize_node`.
    node: NodeStats  # The result of that call.
    weights: Array  # float64[n_node_rows]
    min_leaf_rows: int  # The minimum row count of a child.
    min_leaf_weight: float  # The minimum weight of a child.
    best: Record  # The BEST_SPLIT so far, which the search updates.


class NodeLocation(NamedTuple):
    """A node's rows and its position in the tree."""

    rows: Array  # uint32[n_node_rows]: indices of training rows.
    seed: np.uint64  # Depends only on the tree's seed and the path from the root.
    branch: int  # 1 + 2 * parent split + side, or 0 for the root.
    start: int  # The offset of `rows` in the tree's sample.


@inline
def get_padded_size(n_rows: int) -> int:
    """Return the length of a padded array of keys, which is a whole number of vectors."""
    return (n_rows + PADDING + KEY_LANES - 1) & -KEY_LANES


@inline
def get_tie_margin(context: SplitContext, gain: float) -> float:
    rounding_gain = min(context.node.weight * ROUNDING_GAIN_PER_WEIGHT, _MAX_ROUNDING_GAIN)
    return max(gain, 0.0) * GAIN_TOLERANCE + rounding_gain


@inline
def get_required_gain(context: SplitContext, candidate_index: int) -> float:
    """Return the gain to exceed: a later candidate must beat the best split, and any other must tie it."""
    margin = get_tie_margin(context, context.best.gain)
    return context.best.gain + (margin if candidate_index > context.best.candidate else -margin)


@inline
def count_channels(context: SplitContext) -> int:
    """Return the number of histogram channels, including those for the minimum leaf sizes."""
    n_limit_channels = 2 if context.min_leaf_weight > 0 else 1 if context.min_leaf_rows > 1 else 0
    return context.node.n_channels + n_limit_channels


@inline
def build_histogram(context: SplitContext, histogram: Histogram, bins: Array, rows: Array) -> int:
    """Clear and fill every channel, and return their number. The arrays are as in `fill_histogram`."""
    n_channels = count_channels(context)
    clear_histogram(histogram, n_channels)
    fill_histogram(context.criterion, histogram, bins, rows, context.weights)
    for channel in range(context.node.n_channels, n_channels):
        is_row_count = channel == context.node.n_channels
        sums = simd.splat(0.0, HISTOGRAM_LANES)
        for i in range(len(rows)):
            value = 1.0 if is_row_count else context.weights[rows[i]]
            if histogram.layout == PER_THRESHOLD:
                sums += select_left_lanes(as_int(bins[i]), value)
            else:
                add_to_entry(histogram, channel, as_int(bins[i]), value)
        if histogram.layout == PER_THRESHOLD:
            add_to_entries(histogram, channel, sums)
    return n_channels


@inline
def apply_leaf_limits(
    context: SplitContext, histogram: Histogram, lower_bin: int, upper_bin: int, gains: Vector
) -> Vector:
    """Set `gains` to -1 where every split between two edges has a child below the minimum leaf size.

    Lane i covers the splits from the edge after `lower_bin + i` to the edge after `upper_bin + i`.
    """
    for channel in range(context.node.n_channels, count_channels(context)):
        is_row_count = channel == context.node.n_channels
        min_left = float(context.min_leaf_rows) if is_row_count else context.min_leaf_weight
        max_left = (float(len(context.weights)) if is_row_count else context.node.weight) - min_left
        upper = load_sums(histogram, channel, upper_bin)
        lower = load_sums(histogram, channel, lower_bin)
        gains = simd.where((upper >= min_left) & (lower <= max_left), gains, -1.0)
    return gains
