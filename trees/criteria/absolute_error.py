"""Absolute error, whose leaves predict a weighted median.

It is not a sum over rows, so it is a sweep criterion. `fill_histogram` visits the rows in bin order, once
from each end, and keeps the visited rows in a Fenwick tree that is indexed by target rank. That gives the
median and the loss of each child in O(log n) time per row. The channels hold the differences between
consecutive edges, so their prefix sums are the gain and the two medians.

Reference: P. M. Fenwick, "A new data structure for cumulative frequency tables", 1994.
"""

from typing import NamedTuple

import numpy as np

from fastneighbors.core.algorithms.sorting import (
    RadixSortScratch,
    allocate_radix_scratch,
    argsort_by_heap,
    argsort_by_radix,
)
from fastneighbors.core.arrays import Array
from fastneighbors.core.jit.decorators import as_int, implements, inline
from fastneighbors.core.simd import Vector
from trees.criteria import base
from trees.criteria.base import GAIN_CHANNEL, NodeStats, get_output_offset
from trees.criteria.histogram import Histogram, add_to_bin, load_sums
from trees.criteria.regression import summarize_target_offsets

_LEFT_MEDIAN_CHANNEL = GAIN_CHANNEL + 1
_RIGHT_MEDIAN_CHANNEL = GAIN_CHANNEL + 2
_N_CHANNELS = 3

# The columns of the Fenwick tree.
_WEIGHT_SUM = 0
_OFFSET_SUM = 1  # of weight times target offset
_ROW_WEIGHT = 2  # of the one row with that rank, or 0 if it has not been visited


class AbsoluteError(NamedTuple):
    ranks: Array  # uint32[n_outputs * n_rows]: the rank of each row's target in the node.
    sorted_offsets: Array  # float64[n_outputs * n_rows]: target minus `target_center`, by rank.
    sorter: RadixSortScratch  # Sorts the rows by bin.
    fenwick_tree: Array  # float64[n_rows + 1, 3], indexed by rank + 1.


def allocate_absolute_error(n_rows: int, n_outputs: int) -> AbsoluteError:
    return AbsoluteError(
        ranks=np.empty(n_outputs * n_rows, np.uint32),
        sorted_offsets=np.empty(n_outputs * n_rows),
        sorter=allocate_radix_scratch(n_rows),
        fenwick_tree=np.empty((n_rows + 1, 3)),
    )


@implements(base.select_output, AbsoluteError)
def _select_output(criterion: AbsoluteError, output: int, n_outputs: int) -> AbsoluteError:
    start = get_output_offset(criterion.ranks, output, n_outputs)
    return AbsoluteError(
        ranks=criterion.ranks[start:],
        sorted_offsets=criterion.sorted_offsets[start:],
        sorter=criterion.sorter,
        fenwick_tree=criterion.fenwick_tree,
    )


@implements(base.summarize_node, AbsoluteError)
def _summarize_node(criterion: AbsoluteError, targets: Array, weights: Array, min_weight: float) -> NodeStats:
    # The sorter's output array is free here: `fill_histogram` sorts again before it reads that array.
    order = criterion.sorter.order[: len(targets)]
    argsort_by_heap(targets, order)
    weight, _, max_abs_offset = summarize_target_offsets(targets, weights)
    center = targets[order[len(order) // 2]]
    for rank in range(len(order)):
        criterion.ranks[order[rank]] = rank
        criterion.sorted_offsets[rank] = targets[order[rank]] - center
    return NodeStats(
        weight=weight,
        min_weight=min_weight,
        n_channels=_N_CHANNELS,
        n_orderings=1,
        is_pure=max_abs_offset == 0.0,
        target_center=center,
        target_unit=1.0,
        gain_scale=1.0,
    )


@implements(base.fill_histogram, AbsoluteError)
def _fill_histogram(
    criterion: AbsoluteError, histogram: Histogram, bins: Array, rows: Array, weights: Array
) -> None:
    order = criterion.sorter.order[: len(rows)]
    tree = criterion.fenwick_tree[: len(rows) + 1]
    argsort_by_radix(criterion.sorter, bins, len(rows))
    for is_backward in range(2):
        tree[:] = 0.0
        weight = offset_sum = loss = median = 0.0  # These describe the visited rows.
        weight_below = offset_sum_below = 0.0  # These describe the visited rows below `median_rank`.
        median_rank = 0
        for i in range(len(order)):
            row = order[len(order) - 1 - i if is_backward else i]
            rank = as_int(criterion.ranks[row])
            row_weight = weights[row]
            weighted_offset = row_weight * criterion.sorted_offsets[rank]
            _insert_row(tree, rank, row_weight, weighted_offset)
            weight += row_weight
            offset_sum += weighted_offset
            if rank < median_rank:
                weight_below += row_weight
                offset_sum_below += weighted_offset
            # The median is often unchanged, which saves the search.
            if not weight_below < weight / 2 <= weight_below + tree[median_rank + 1, _ROW_WEIGHT]:
                median_rank, weight_below, offset_sum_below = _find_median_rank(tree, weight / 2)
            previous_loss = loss
            previous_median = median
            median = criterion.sorted_offsets[median_rank]
            loss = offset_sum - 2 * offset_sum_below + median * (2 * weight_below - weight)
            if is_backward:  # Moving the edge past this row's bin removes the row from the right child.
                add_to_bin(histogram, GAIN_CHANNEL, bins[row], loss - previous_loss)
                add_to_bin(histogram, _RIGHT_MEDIAN_CHANNEL, bins[row], previous_median - median)
            else:
                add_to_bin(histogram, GAIN_CHANNEL, bins[row], previous_loss - loss)
                add_to_bin(histogram, _LEFT_MEDIAN_CHANNEL, bins[row], median - previous_median)
    add_to_bin(histogram, _RIGHT_MEDIAN_CHANNEL, 0, median)


@inline
def _insert_row(tree: Array, rank: int, weight: float, weighted_offset: float) -> None:
    index = rank + 1
    tree[index, _ROW_WEIGHT] = weight
    while index < len(tree):
        tree[np.uint64(index), _WEIGHT_SUM] += weight
        tree[np.uint64(index), _OFFSET_SUM] += weighted_offset
        index += index & -index


@inline
def _find_median_rank(tree: Array, half_weight: float) -> tuple[int, float, float]:
    """Return the first rank whose cumulative weight reaches `half_weight`, and both sums over lower ranks."""
    rank = 0
    weight = offset_sum = 0.0
    stride = 1
    while 2 * stride < len(tree):
        stride *= 2
    while stride:
        index = np.uint64(min(rank + stride, len(tree) - 1))
        if (rank + stride < len(tree) - 1) & (weight + tree[index, _WEIGHT_SUM] < half_weight):
            rank += stride
            weight += tree[index, _WEIGHT_SUM]
            offset_sum += tree[index, _OFFSET_SUM]
        stride //= 2
    return rank, weight, offset_sum


@implements(base.get_ordering_value, AbsoluteError)
def _get_ordering_value(criterion: AbsoluteError, ordering: int, row: int, weight: float) -> float:
    return weight * criterion.ranks[row]


@implements(base.compute_child_values, AbsoluteError)
def _compute_child_values(
    criterion: AbsoluteError, node: NodeStats, histogram: Histogram, first_bin: int
) -> tuple[Vector, Vector]:
    return (
        node.target_center + load_sums(histogram, _LEFT_MEDIAN_CHANNEL, first_bin),
        node.target_center + load_sums(histogram, _RIGHT_MEDIAN_CHANNEL, first_bin),
    )


implements(base.compute_edge_gains, AbsoluteError)(base.load_sweep_gains)
implements(base.compute_gain_bounds, AbsoluteError)(base.get_infinite_bounds)
