"""The interface that every criterion implements, and the arithmetic that several criteria share.

A gain is the decrease in weight times impurity. A gain or a bound of -1 means that there is no valid split.
Functions that take `first_bin` return one float64 lane for each of HISTOGRAM_LANES bins from that one on.
An "edge" is the split between a bin and the next.

Gini and squared error share one formula. Let s be the sum, over the left child, of weight times
(target - node mean), and let L and R be the children's weights. The gain is s^2 (L + R) / (L R), which Gini
sums over each class's 0/1 indicator. For a split inside a bin, s is lowest if only the bin's rows with
negative residuals go left, and highest if only those with positive residuals do. L R is concave in L, so it
is smallest at one end of the bin. Together these give an upper bound on the gain.
"""

from typing import Any, NamedTuple

import numpy as np

from fastneighbors.core import simd
from fastneighbors.core.arrays import Array
from fastneighbors.core.jit.decorators import inline
from fastneighbors.core.simd import Vector
from trees.criteria.histogram import HISTOGRAM_LANES, Histogram, RowChannels, load_sums

type Criterion = tuple[Any, ...]  # A NamedTuple that implements the interface below.

MAX_ORDERINGS = 8  # of the categories of one column in one node
GAIN_CHANNEL = 0  # A sweep criterion's prefix sums in this channel are the gains.
MIN_SCALE = 1e-300  # Keeps a unit or a scale from being zero.
MIN_WEIGHT_FRACTION = 1e-15  # of a node's weight, for its right child

_MANTISSA_BITS = 52
_EXPONENT_BIAS = 1023
_ONE_BITS = int(np.float64(1.0).view(np.int64))
_SQRT_HALF_BITS = int(np.float64(0.5**0.5).view(np.int64))
_TWO_TO_52_BITS = int(np.float64(2.0**52).view(np.int64))


class NodeStats(NamedTuple):
    """The statistics of the node that is being split."""

    weight: float  # The total weight of its rows.
    min_weight: float  # A lower bound on the weight of any row.
    n_channels: int  # The number of histogram channels that the criterion fills.
    n_orderings: int  # The number of category orderings to try, at most MAX_ORDERINGS.
    is_pure: bool  # Whether all its targets are equal.
    target_center: float  # Histograms hold (target - target_center) / target_unit.
    target_unit: float  # See `target_center`.
    gain_scale: float  # The true gain is the computed gain times this.


def summarize_node(criterion: Criterion, targets: Array, weights: Array, min_weight: float) -> NodeStats:
    """Prepare `criterion` for a new node, and return the node's statistics.

    `weights` is float64[n_node_rows]. `targets` has the same length, and holds float64 values or uint32 class
    indices. With several outputs, it holds uint32 indices of training rows.
    """
    raise NotImplementedError


def fill_histogram(
    criterion: Criterion, histogram: Histogram, bins: Array, rows: Array, weights: Array
) -> None:
    """Add row `rows[i]` of the node to bin `bins[i]` of a cleared histogram.

    `bins` is int32, padded to whole vectors. `rows` is uint32, and is 0, 1, 2, ... if it has all the node's
    rows, as it always does for a sweep criterion. `weights` is float64[n_node_rows].
    """
    raise NotImplementedError


def compute_edge_gains(criterion: Criterion, node: NodeStats, histogram: Histogram, first_bin: int) -> Vector:
    """Return the gain of the split after each bin, or -1 where the criterion forbids it."""
    raise NotImplementedError


def compute_gain_bounds(
    criterion: Criterion, node: NodeStats, histogram: Histogram, first_bin: int
) -> Vector:
    """Return an upper bound on the gain of any split strictly inside each bin."""
    raise NotImplementedError


def compute_child_values(
    criterion: Criterion, node: NodeStats, histogram: Histogram, first_bin: int
) -> tuple[Vector, Vector]:
    """Return the predictions of the left and right children at each edge, for monotonic constraints.

    For classification, a prediction is the probability of class 1.
    """
    raise NotImplementedError


def get_ordering_value(criterion: Criterion, ordering: int, row: int, weight: float) -> float:
    """Return `weight` times the row's value whose mean sorts categories in ordering number `ordering`."""
    raise NotImplementedError


def select_output(criterion: Criterion, output: int, n_outputs: int) -> Criterion:
    """Return a view of the part of the criterion's scratch arrays that belongs to `output`."""
    raise NotImplementedError


def load_sweep_gains(criterion: Criterion, node: NodeStats, histogram: Histogram, first_bin: int) -> Vector:
    """Implement `compute_edge_gains` for a sweep criterion."""
    return simd.maximum(load_sums(histogram, GAIN_CHANNEL, first_bin), 0.0)


def get_infinite_bounds(
    criterion: Criterion, node: NodeStats, histogram: Histogram, first_bin: int
) -> Vector:
    """Implement `compute_gain_bounds` for a sweep criterion. The call is compiled, but never runs."""
    return simd.splat(np.inf, HISTOGRAM_LANES)


@inline
def get_output_offset(scratch: Array, output: int, n_outputs: int) -> int:
    """Return the start of part `output` of an array with `n_outputs` equal parts."""
    return output * (len(scratch) // n_outputs)


@inline
def select_output_channels(row_channels: RowChannels, output: int, n_outputs: int) -> RowChannels:
    start = get_output_offset(row_channels.channels, output, n_outputs)
    return RowChannels(channels=row_channels.channels[start:], offsets=row_channels.offsets)


@inline
def compute_right_weight(node: NodeStats, left_weight: Vector) -> Vector:
    """Return the right child's weight, kept positive where rounding would cancel rows of tiny weight."""
    return simd.maximum(node.weight - left_weight, MIN_WEIGHT_FRACTION * node.weight)


@inline
def bound_variance_gain(
    node: NodeStats, max_squared_sum: Vector, start_weight: Vector, end_weight: Vector
) -> Vector:
    """Bound the gain inside each bin, given a bound on s^2 and the left child's weight at the bin's ends."""
    # A split inside a bin leaves at least one of its rows on each side.
    min_left = start_weight + node.min_weight
    max_left = end_weight - node.min_weight
    min_product = simd.minimum(
        min_left * compute_right_weight(node, min_left), max_left * compute_right_weight(node, max_left)
    )
    return simd.where(min_left <= max_left, max_squared_sum * node.weight / min_product, -1.0)


@inline
def compute_information(node: NodeStats, left_sum: Vector, left_weight: Vector, total: float) -> Vector:
    """Return the information, in bits, in `left_sum` of `total` lying in a child of weight `left_weight`.

    It is a sum of relative entropies, so it is convex in `left_sum` and `left_weight`.
    """
    right_sum = total - left_sum
    left_term = left_sum * log2(left_sum * node.weight / (left_weight * total))
    right_term = right_sum * log2(right_sum * node.weight / (compute_right_weight(node, left_weight) * total))
    return simd.where(left_sum > 0.0, left_term, 0.0) + simd.where(right_sum > 0.0, right_term, 0.0)


@inline
def log2(values: Vector) -> Vector:
    """Return the base-2 logarithms of positive, normal float64 values, to within a few ulps."""
    # Write each value as 2^exponent * mantissa, with the mantissa between sqrt(1/2) and sqrt(2). Then sum
    # the series of ln(mantissa) = 2 atanh((mantissa - 1) / (mantissa + 1)).
    bits = simd.reinterpret(values, np.int64) + (_ONE_BITS - _SQRT_HALF_BITS)
    biased_exponent = simd.reinterpret((bits >> _MANTISSA_BITS) | _TWO_TO_52_BITS, np.float64)
    exponent = biased_exponent - (2.0**52 + _EXPONENT_BIAS)
    mantissa = simd.reinterpret((bits & ((1 << _MANTISSA_BITS) - 1)) + _SQRT_HALF_BITS, np.float64)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    squared_ratio = ratio * ratio
    series = simd.splat(0.0, HISTOGRAM_LANES)
    for term in range(10):
        series = series * squared_ratio + 1.0 / (19 - 2 * term)
    return exponent + ratio * series * (2.0 / np.log(2.0))
