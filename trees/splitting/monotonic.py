"""Monotonic constraints.

A split on a constrained column must put its children's predictions in the required order. Their mean then
bounds the predictions in both subtrees, and the leaves are clipped to their bounds. Without constraints, each
function here receives None and compiles to nothing.
"""

from types import NoneType
from typing import NamedTuple

import numpy as np

from fastneighbors.core import simd
from fastneighbors.core.arrays import Array
from fastneighbors.core.jit.decorators import implements, inline
from fastneighbors.core.simd import Vector
from trees.criteria.base import compute_child_values
from trees.criteria.histogram import HISTOGRAM_LANES, Histogram
from trees.splitting.context import SplitContext

_LOWER = 0
_UPPER = 1


class MonotonicState(NamedTuple):
    """The constraints of one tree."""

    signs: Array  # float64[n_columns]: 1 for increasing, -1 for decreasing, 0 for unconstrained.
    bounds: (
        Array  # float64[1 + 2 * max_splits, 2]: the _LOWER and _UPPER bound of each `NodeLocation.branch`.
    )


class MonotonicConstraint(NamedTuple):
    """The constraint on the splits of one column in one node."""

    sign: float  # The column's entry in `MonotonicState.signs`.
    lower_bound: float  # On both children's predictions.
    upper_bound: float  # On both children's predictions.


def allocate_monotonic_state(signs: Array, max_splits: int) -> MonotonicState:
    bounds = np.empty((1 + 2 * max_splits, 2))
    bounds[0] = -np.inf, np.inf
    return MonotonicState(signs=signs, bounds=bounds)


def compute_leaf_bounds(monotonic: MonotonicState, ordered_splits: Array) -> tuple[Array, Array]:
    """Return each leaf's lower and upper bound, given the indices of the splits from left to right."""
    # One of the two splits adjacent to a leaf is its parent, whose bounds lie within those of the other.
    from_left = monotonic.bounds[np.r_[0, 2 + 2 * ordered_splits]]
    from_right = monotonic.bounds[np.r_[1 + 2 * ordered_splits, 0]]
    return (
        np.maximum(from_left[:, _LOWER], from_right[:, _LOWER]),
        np.minimum(from_left[:, _UPPER], from_right[:, _UPPER]),
    )


def get_constraint(monotonic: MonotonicState | None, branch: int, column: int) -> MonotonicConstraint | None:
    """Return the constraint on `column` in the node at `branch`, or None if `monotonic` is None."""
    raise NotImplementedError


@implements(get_constraint, NoneType)
def _get_no_constraint(monotonic: None, branch: int, column: int) -> None:
    return None


@implements(get_constraint, MonotonicState)
def _get_constraint(monotonic: MonotonicState, branch: int, column: int) -> MonotonicConstraint:
    return MonotonicConstraint(
        sign=monotonic.signs[column],
        lower_bound=monotonic.bounds[branch, _LOWER],
        upper_bound=monotonic.bounds[branch, _UPPER],
    )


@inline
def apply_constraint(
    constraint: MonotonicConstraint | None,
    context: SplitContext,
    histogram: Histogram,
    first_bin: int,
    gains: Vector,
) -> Vector:
    """Set `gains` to -1 at the edges that violate `constraint`."""
    if constraint is None:
        return gains
    left, right = compute_child_values(context.criterion, context.node, histogram, first_bin)
    is_above_lower = simd.minimum(left, right) >= constraint.lower_bound
    is_below_upper = simd.maximum(left, right) <= constraint.upper_bound
    is_allowed = is_above_lower & is_below_upper & ((right - left) * constraint.sign >= 0.0)
    return simd.where(is_allowed, gains, -1.0) if constraint.sign else gains


@inline
def compute_middle_value(
    constraint: MonotonicConstraint | None, context: SplitContext, histogram: Histogram, edge: int
) -> float:
    """Return the mean of the two children's predictions at `edge`."""
    if constraint is None:
        return 0.0
    left, right = compute_child_values(context.criterion, context.node, histogram, edge & -HISTOGRAM_LANES)
    is_edge = simd.lane_indices(np.int64, HISTOGRAM_LANES) == edge % HISTOGRAM_LANES
    return simd.reduce_sum(simd.where(is_edge, left / 2.0 + right / 2.0, 0.0))


@inline
def set_child_bounds(
    monotonic: MonotonicState | None, branch: int, split_index: int, column: int, middle_value: float
) -> None:
    """Set the bounds of both children of the node at `branch`, which has been split on `column`."""
    if monotonic is None:
        return
    for side in range(2):
        child = 1 + 2 * split_index + side
        sign = monotonic.signs[column] * (2 * side - 1)
        monotonic.bounds[child, _LOWER] = middle_value if sign > 0 else monotonic.bounds[branch, _LOWER]
        monotonic.bounds[child, _UPPER] = middle_value if sign < 0 else monotonic.bounds[branch, _UPPER]
