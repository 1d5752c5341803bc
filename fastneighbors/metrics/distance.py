"""The distance kernels: the only definition of every distance between dense rows.

A distance kernel accumulates the columns in order into a reduced distance, which is cheaper than the distance
and increases with it (the squared distance, for Euclidean). It uses float64 and no fused operations, so a
distance has the same bits on every backend and in any batch. Searches prune by reduced distance, and convert
only the remaining candidates to distances.

Each kernel is a NamedTuple, whose class selects the implementations at compile time. As tuples, kernels of
different classes can compare equal, so Python code uses `traits.get_traits` and `Metric.name` instead.
"""

import math
from typing import NamedTuple

import numpy as np

from fastneighbors.core import simd
from fastneighbors.core.arrays import Array
from fastneighbors.core.jit.decorators import implements, inline
from fastneighbors.core.simd import Vector
from fastneighbors.metrics.minkowski import approximate_power, bound_power_sum, compute_minkowski_distance

POINT_LANES = 16  # Points whose distances are computed together.

# Below this distance, squares lose digits to underflow, so a computed distance may be too small by as much.
MIN_RELIABLE_DISTANCE = 1e-150
MAX_DISTANCE = float(np.finfo(np.float64).max)

# The values of `SquaredL2.conversion`. The last two assume unit vectors.
TO_EUCLIDEAN = 0
TO_COSINE = 1
TO_ANGLE = 2


class SquaredL2(NamedTuple):
    """Kernel whose reduced distance is the sum of squared differences."""

    conversion: int  # How that sum becomes the distance: TO_EUCLIDEAN, TO_COSINE or TO_ANGLE.


class L1OrLinf(NamedTuple):
    """Kernel whose reduced distance is the Manhattan or Chebyshev distance itself."""

    is_linf: bool  # Whether to take the maximum of the absolute differences instead of their sum.


class Minkowski(NamedTuple):
    """Kernel whose reduced distance approximates the sum of the absolute differences to the power `p`."""

    p: float  # Positive and finite.


class InnerProduct(NamedTuple):
    """Kernel whose reduced distance and distance are both the negated inner product."""

    unused: bool = False  # Numba distinguishes NamedTuple classes only if they have a field.


type DistanceKernel = SquaredL2 | L1OrLinf | Minkowski | InnerProduct

EUCLIDEAN = SquaredL2(conversion=TO_EUCLIDEAN)


def accumulate_column(
    distance_kernel: DistanceKernel, reduced: Vector, values: Vector, query_value: float
) -> Vector:
    """Return the reduced distances after one more column, in which the rows have `values`."""
    raise NotImplementedError


def find_nearest_in_interval(
    distance_kernel: DistanceKernel, low: Vector, high: Vector, query_value: float
) -> Vector:
    """Return, for each lane, the value in [low, high] that adds least to a reduced distance."""
    raise NotImplementedError


def get_max_reduced_distance(distance_kernel: DistanceKernel, distance: float) -> float:
    """Return an upper bound on the reduced distance of any row within `distance`."""
    raise NotImplementedError


def get_min_distance(distance_kernel: DistanceKernel, reduced: float) -> float:
    """Return a lower bound on the distance of any row whose reduced distance is at least `reduced`."""
    raise NotImplementedError


def write_distances(
    distance_kernel: DistanceKernel,
    reduced: Vector,
    lane_mask: int,
    columns: Array,
    start: int,
    query: Array,
    out: Array,
) -> None:
    """Convert the result of `compute_reduced_distances(distance_kernel, columns, start, query)` to distances.

    `out` is float64[POINT_LANES] or longer. Only the entries at the set bits of `lane_mask` are defined.
    """
    raise NotImplementedError


@inline
def compute_reduced_distances(
    distance_kernel: DistanceKernel, columns: Array, start: int, query: Array
) -> Vector:
    """Return the reduced distances from `query` to the POINT_LANES points from index `start` on.

    `columns` is float32 or float64[n_columns, >= start + POINT_LANES], and `query` is float64[n_columns].
    """
    return accumulate_columns(distance_kernel, simd.splat(0.0, POINT_LANES), columns, start, query)


@inline
def accumulate_columns(
    distance_kernel: DistanceKernel, reduced: Vector, columns: Array, start: int, query: Array
) -> Vector:
    """Continue `compute_reduced_distances` from `reduced`, the result for earlier columns."""
    for column in range(len(query)):
        values = simd.convert(simd.load(columns, (column, start), POINT_LANES), np.float64)
        reduced = accumulate_column(distance_kernel, reduced, values, query[column])
    return reduced


@implements(accumulate_column, SquaredL2)
def _accumulate_square(
    distance_kernel: SquaredL2, reduced: Vector, values: Vector, query_value: float
) -> Vector:
    difference = values - query_value
    return reduced + difference * difference


@implements(accumulate_column, L1OrLinf)
def _accumulate_absolute(
    distance_kernel: L1OrLinf, reduced: Vector, values: Vector, query_value: float
) -> Vector:
    magnitude = simd.absolute(values - query_value)
    return simd.maximum(reduced, magnitude) if distance_kernel.is_linf else reduced + magnitude


@implements(accumulate_column, Minkowski)
def _accumulate_power(
    distance_kernel: Minkowski, reduced: Vector, values: Vector, query_value: float
) -> Vector:
    return reduced + approximate_power(simd.absolute(values - query_value), distance_kernel.p)


@implements(accumulate_column, InnerProduct)
def _accumulate_product(
    distance_kernel: InnerProduct, reduced: Vector, values: Vector, query_value: float
) -> Vector:
    # An empty KD-tree box has infinite bounds, whose product with zero would be NaN.
    return reduced - values * query_value if query_value else reduced


@implements(find_nearest_in_interval, SquaredL2, L1OrLinf, Minkowski)
def _clamp_to_interval(
    distance_kernel: DistanceKernel, low: Vector, high: Vector, query_value: float
) -> Vector:
    return simd.maximum(simd.minimum(high, query_value), low)


@implements(find_nearest_in_interval, InnerProduct)
def _select_max_product_endpoint(
    distance_kernel: InnerProduct, low: Vector, high: Vector, query_value: float
) -> Vector:
    return high if query_value > 0 else low


@implements(get_max_reduced_distance, SquaredL2)
def _get_max_squared_l2(distance_kernel: SquaredL2, distance: float) -> float:
    reduced = distance * distance
    if distance_kernel.conversion == TO_COSINE:
        reduced = 2 * distance if distance < 2 else np.inf
    elif distance_kernel.conversion == TO_ANGLE:
        reduced = 4 * math.sin(distance / 2) ** 2 if distance < np.pi else np.inf
    # The margins cover the rounding of the conversion in both directions, and underflow.
    return min(reduced * (1 + 4e-15) + 1e-320, MAX_DISTANCE)


@implements(get_max_reduced_distance, L1OrLinf, InnerProduct)
def _clip_distance(distance_kernel: DistanceKernel, distance: float) -> float:
    return min(distance, MAX_DISTANCE)


@implements(get_max_reduced_distance, Minkowski)
def _get_max_power_sum(distance_kernel: Minkowski, distance: float) -> float:
    return min(bound_power_sum(distance, distance_kernel.p), MAX_DISTANCE)


@implements(get_min_distance, SquaredL2)
def _convert_squared_l2(distance_kernel: SquaredL2, reduced: float) -> float:
    if distance_kernel.conversion == TO_EUCLIDEAN:
        return math.sqrt(reduced)
    if distance_kernel.conversion == TO_COSINE:
        return min(reduced / 2, 2.0)
    return 2 * math.asin(min(math.sqrt(reduced) / 2, 1.0))


@implements(get_min_distance, L1OrLinf, InnerProduct)
def _get_reduced_distance(distance_kernel: DistanceKernel, reduced: float) -> float:
    return reduced


@implements(get_min_distance, Minkowski)
def _get_trivial_lower_bound(distance_kernel: Minkowski, reduced: float) -> float:
    return 0.0


@implements(write_distances, SquaredL2)
def _write_l2_distances(
    distance_kernel: SquaredL2,
    reduced: Vector,
    lane_mask: int,
    columns: Array,
    start: int,
    query: Array,
    out: Array,
) -> None:
    if distance_kernel.conversion == TO_EUCLIDEAN:
        simd.store(out, 0, simd.sqrt(reduced))
        return
    simd.store(out, 0, reduced)
    while lane_mask:
        lane = simd.count_trailing_zeros(lane_mask)
        lane_mask &= lane_mask - 1
        out[lane] = get_min_distance(distance_kernel, out[lane])


@implements(write_distances, L1OrLinf, InnerProduct)
def _write_reduced_distances(
    distance_kernel: DistanceKernel,
    reduced: Vector,
    lane_mask: int,
    columns: Array,
    start: int,
    query: Array,
    out: Array,
) -> None:
    simd.store(out, 0, reduced)


@implements(write_distances, Minkowski)
def _write_minkowski_distances(
    distance_kernel: Minkowski,
    reduced: Vector,
    lane_mask: int,
    columns: Array,
    start: int,
    query: Array,
    out: Array,
) -> None:
    while lane_mask:
        lane = simd.count_trailing_zeros(lane_mask)
        lane_mask &= lane_mask - 1
        out[lane] = min(
            compute_minkowski_distance(columns, start + lane, query, distance_kernel.p), MAX_DISTANCE
        )
