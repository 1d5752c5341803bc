"""The values and weights of the leaves of a grown tree.

After growth, the sample is ordered by leaf. In this module, `labels` (uint32), `values` (float64) and
`weights` (float64) have an entry for each row in that order, and leaf i has the rows in
`starts[i] : starts[i + 1]`. No leaf is empty.
"""

from collections.abc import Generator

import numpy as np

from fastneighbors.core.algorithms.random import draw_uniform
from fastneighbors.core.algorithms.sorting import argsort_by_heap
from fastneighbors.core.arrays import Array
from fastneighbors.core.jit.decorators import inline, kernel, simd_kernel
from trees.criteria.regression import summarize_target_offsets
from trees.model.leaves import ClassLeaves, ValueLeaves

_ROWS_PER_YIELD = 1 << 18
_HALF_WEIGHT_TOLERANCE = 1e-13  # The relative error within which a sum equals half of the total weight.


def compute_class_leaves(labels: Array, weights: Array, starts: Array, n_classes: int) -> ClassLeaves:
    """Return the weighted class frequencies of each leaf."""
    leaf_labels = np.empty(len(starts) - 1, np.int32)
    n_mixed_leaves = _fill_leaf_labels(labels, starts, leaf_labels)
    leaves = ClassLeaves(labels=leaf_labels, mixed_probabilities=np.zeros((n_mixed_leaves, n_classes)))
    if n_mixed_leaves:
        _fill_mixed_probabilities(labels, weights, starts, leaves)
    return leaves


def compute_mean_leaves(values: Array, weights: Array, starts: Array) -> tuple[ValueLeaves, bool]:
    """Return the weighted mean of each leaf, and whether all the leaves are pure."""
    means = np.empty(len(starts) - 1)
    are_pure = _fill_means(values, weights, starts, means)
    return ValueLeaves(means), are_pure


def compute_weighted_medians(
    values: Array, weights: Array, starts: Array, ends: Array
) -> Generator[float, None, Array]:
    """Return the weighted median of each range `starts[i] : ends[i]`. The ranges may overlap."""
    medians = np.empty(len(starts))
    scratch = np.empty(len(values), np.uint32)
    n_done = 0
    while n_done < len(medians):
        n_done += _fill_medians(values, weights, starts[n_done:], ends[n_done:], scratch, medians[n_done:])
        yield 0
    return medians


def sum_leaf_weights(weights: Array, starts: Array) -> Array:
    """Return the total weight of each leaf."""
    totals = np.empty(len(starts) - 1)
    _fill_totals(weights, starts, totals)
    return totals


def sample_leaf_rows(weights: Array, starts: Array, seed: int) -> Array:
    """Return the index of one random row of each leaf, with probabilities proportional to `weights`."""
    sampled_rows = np.empty(len(starts) - 1, np.uint32)
    _fill_sampled_rows(weights, starts, np.uint64(seed), sampled_rows)
    return sampled_rows


@simd_kernel
def _fill_totals(weights: Array, starts: Array, totals: Array) -> None:
    """Fill `totals`, which is float64[n_leaves]."""
    for leaf in range(len(totals)):
        total = 0.0
        for weight in weights[starts[leaf] : starts[leaf + 1]]:
            total += weight
        totals[leaf] = total


@simd_kernel
def _fill_sampled_rows(weights: Array, starts: Array, seed: np.uint64, sampled_rows: Array) -> None:
    """Fill `sampled_rows`, which is uint32[n_leaves]."""
    for leaf in range(len(sampled_rows)):
        leaf_weights = weights[starts[leaf] : starts[leaf + 1]]
        total_weight = summarize_target_offsets(leaf_weights, leaf_weights)[0]
        # The bootstrap uses the random stream of `seed` itself.
        remaining_weight = draw_uniform(~seed, leaf) * total_weight
        index = 0
        while index < len(leaf_weights) - 1 and remaining_weight >= leaf_weights[index]:
            remaining_weight -= leaf_weights[index]
            index += 1
        sampled_rows[leaf] = starts[leaf] + index


@simd_kernel
def _fill_means(values: Array, weights: Array, starts: Array, means: Array) -> bool:
    """Fill `means`, which is float64[n_leaves]. Return whether all the leaves are pure."""
    are_pure = True
    for leaf in range(len(means)):
        leaf_values = values[starts[leaf] : starts[leaf + 1]]
        leaf_weights = weights[starts[leaf] : starts[leaf + 1]]
        _, mean_offset, max_abs_offset = summarize_target_offsets(leaf_values, leaf_weights)
        means[leaf] = leaf_values[0] + mean_offset
        are_pure &= max_abs_offset == 0
    return are_pure


@kernel
def _fill_medians(
    values: Array, weights: Array, starts: Array, ends: Array, scratch: Array, medians: Array
) -> int:
    """Fill a prefix of `medians`, float64[n_ranges], from about _ROWS_PER_YIELD rows. Return its length.

    `scratch` is uint32[n_rows]. If the weight divides evenly between two values, the median is their mean.
    """
    n_done = n_rows = 0
    while n_done < len(medians) and n_rows < _ROWS_PER_YIELD:
        range_values = values[starts[n_done] : ends[n_done]]
        range_weights = weights[starts[n_done] : ends[n_done]]
        half_weight = summarize_target_offsets(range_values, range_weights)[0] / 2
        order = scratch[: len(range_values)]
        argsort_by_heap(range_values, order)
        rank = 0
        cumulative_weight = range_weights[order[0]]
        while cumulative_weight < half_weight * (1 - _HALF_WEIGHT_TOLERANCE):
            rank += 1
            cumulative_weight += range_weights[order[rank]]
        divides_evenly = cumulative_weight <= half_weight * (1 + _HALF_WEIGHT_TOLERANCE)
        low = range_values[order[rank]]
        high = range_values[order[rank + divides_evenly]]
        medians[n_done] = low + (high - low) / 2
        n_done += 1
        n_rows += len(range_values)
    return n_done


@simd_kernel
def _fill_leaf_labels(labels: Array, starts: Array, leaf_labels: Array) -> int:
    """Fill `leaf_labels`, int32[n_leaves], as `ClassLeaves.labels`. Return the number of mixed leaves."""
    n_mixed = 0
    for leaf in range(len(leaf_labels)):
        is_mixed = _has_distinct_labels(labels[starts[leaf] : starts[leaf + 1]])
        n_mixed += is_mixed
        leaf_labels[leaf] = -n_mixed if is_mixed else labels[starts[leaf]]
    return n_mixed


@inline
def _has_distinct_labels(labels: Array) -> bool:
    has_distinct = False
    for index in range(len(labels)):
        has_distinct |= labels[index] != labels[0]
    return has_distinct


@kernel
def _fill_mixed_probabilities(labels: Array, weights: Array, starts: Array, leaves: ClassLeaves) -> None:
    """Fill `leaves.mixed_probabilities`, float64[n_mixed_leaves, n_classes], which must start as zeros."""
    for leaf in range(len(leaves.labels)):
        if leaves.labels[leaf] < 0:
            probabilities = leaves.mixed_probabilities[-1 - leaves.labels[leaf]]
            total_weight = 0.0
            for row in range(starts[leaf], starts[leaf + 1]):
                probabilities[labels[row]] += weights[row]
                total_weight += weights[row]
            for label in range(len(probabilities)):
                probabilities[label] /= total_weight
