"""Kernels that aggregate the targets of each query's neighbors into a prediction.

A neighbor's vote is its row weight times one of: 1, the inverse of its distance, or the result of the user's
`weights` function. With inverse distances, neighbors at distance 0 divide the whole vote among themselves.
Each kernel reads only the first `k` neighbors, so one search serves every smaller k.
"""

from typing import NamedTuple

import numpy as np

from fastneighbors.core.arrays import Array
from fastneighbors.core.jit.decorators import inline, kernel


class VoteInputs(NamedTuple):
    """The neighbors of a batch of queries, for one output.

    Each array has shape [n_queries, at least k], with the nearest neighbor first.
    """

    distances: Array  # float64.
    targets: Array  # uint32 class codes, or float64 values.
    row_weights: Array  # float64 sample weight times class weight. Empty if all are equal.
    custom_weights: Array  # float64 result of the user's `weights` function. Empty if there is none.
    k: int  # Number of neighbors that vote.
    uses_inverse_distance: bool  # True for weights="distance".


@inline
def _compute_weight(inputs: VoteInputs, query: int, rank: int) -> float:
    """Return the unnormalized vote of the neighbor of `query` at `rank`."""
    weight = inputs.custom_weights[query, rank] if len(inputs.custom_weights) else 1.0
    if inputs.uses_inverse_distance and inputs.distances[query, rank] != inputs.distances[query, 0]:
        # Relative to the nearest distance, the inverse cannot overflow.
        weight = inputs.distances[query, 0] / inputs.distances[query, rank]
    return weight * inputs.row_weights[query, rank] if len(inputs.row_weights) else weight


@inline
def _accumulate_class_votes(inputs: VoteInputs, query: int, class_votes: Array) -> float:
    """Add the votes for `query` to `class_votes`, float64[n_classes], and return their sum."""
    total_weight = 0.0
    for rank in range(inputs.k):
        weight = _compute_weight(inputs, query, rank)
        class_votes[inputs.targets[query, rank]] += weight
        total_weight += weight
    return total_weight


@kernel
def fill_vote_fractions(inputs: VoteInputs, fractions: Array) -> None:
    """Write each neighbor's fraction of the vote to `fractions`, float64[n_queries, k]."""
    for query in range(len(fractions)):
        total_weight = 0.0
        for rank in range(inputs.k):
            fractions[query, rank] = _compute_weight(inputs, query, rank)
            total_weight += fractions[query, rank]
        for rank in range(inputs.k):
            fractions[query, rank] /= total_weight


@kernel
def fill_class_probabilities(inputs: VoteInputs, probabilities: Array) -> None:
    """Write each class's fraction of the vote to `probabilities`, a zeroed float64[n_queries, n_classes]."""
    for query in range(len(probabilities)):
        total_weight = _accumulate_class_votes(inputs, query, probabilities[query])
        for class_code in range(probabilities.shape[1]):
            probabilities[query, class_code] /= total_weight


@kernel
def predict_classes(
    inputs: VoteInputs, class_votes: Array, y_pred: Array, y_true: Array, brier_losses: Array
) -> None:
    """Write each query's most probable class to `y_pred`. The lowest class code wins a tie.

    `class_votes` is float64[n_classes] scratch memory, which is zero on entry and on return. `y_pred` and
    `y_true` are uint32[n_queries], and `brier_losses` is float64[n_queries]. If `y_true` is empty, no loss is
    written. A query takes O(k) time, however many classes there are.
    """
    n_classes = len(class_votes)
    for query in range(len(y_pred)):
        total_weight = _accumulate_class_votes(inputs, query, class_votes)
        true_probability = class_votes[y_true[query]] / total_weight if len(y_true) else 0.0
        best_class = np.uint32(0)
        best_probability = 0.0
        sum_of_squares = 0.0
        # Visit the neighbors' classes or all classes, whichever are fewer. A class that occurs twice has
        # been reset to 0 by its first visit.
        for index in range(min(inputs.k, n_classes)):
            class_code = inputs.targets[query, index] if inputs.k < n_classes else np.uint32(index)
            probability = class_votes[class_code] / total_weight
            class_votes[class_code] = 0.0
            sum_of_squares += probability * probability
            if probability > best_probability or (
                probability == best_probability and class_code < best_class
            ):
                best_class = class_code
                best_probability = probability
        y_pred[query] = best_class
        if len(y_true):
            brier_losses[query] = sum_of_squares - 2 * true_probability + 1


@kernel
def predict_values(inputs: VoteInputs, y_pred: Array) -> None:
    """Write the weighted mean of each query's neighbor targets to `y_pred`, float64[n_queries]."""
    for query in range(len(y_pred)):
        # Averaging differences from the nearest target makes the mean exact when all targets are equal.
        nearest_target = inputs.targets[query, 0]
        weighted_sum = 0.0
        total_weight = 0.0
        for rank in range(inputs.k):
            weight = _compute_weight(inputs, query, rank)
            weighted_sum += weight * (inputs.targets[query, rank] - nearest_target)
            total_weight += weight
        y_pred[query] = nearest_target + weighted_sum / total_weight
