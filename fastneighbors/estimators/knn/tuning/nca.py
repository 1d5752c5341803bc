"""Learn the column weights of scale="relevance", by a diagonal form of neighborhood components analysis.

The effect of a column on y (see `feature_weights`) says little about the resolution that its distance needs.
So those weights are only the starting point of a gradient descent on the leave-one-out squared error of a
softmax-weighted vote. A Gaussian prior holds the weights near the starting point, so that a few hundred rows
change them little. The loss is evaluated on a subset of the rows, the anchors, with fixed neighbors.

J. Goldberger, S. Roweis, G. Hinton and R. Salakhutdinov, "Neighbourhood Components Analysis", Advances in
Neural Information Processing Systems 17, 2004. The squared-error form is that of K. Weinberger and
G. Tesauro, "Metric Learning for Kernel Regression", AISTATS, 2007.
"""

import numpy as np

from fastneighbors.core.arrays import Array
from fastneighbors.core.data.table import Table
from fastneighbors.core.parallel.pool import Job
from fastneighbors.estimators.knn.preprocessing import fit_transformer
from fastneighbors.estimators.knn.tuning.feature_weights import compute_relevance_weights, make_target_matrix
from fastneighbors.estimators.targets import TrainingTargets
from fastneighbors.index.dense_index import DenseIndex
from fastneighbors.metrics.moments import Moments

_N_NEIGHBORS = 40  # Per anchor.
_MAX_ANCHORS = 3000
_MAX_DIFFERENCE_ELEMENTS = 3_000_000  # Anchors times neighbors times columns.
_MAX_Z_SCORE = 1e4
_INITIAL_SQUARED_DISTANCE = 3  # The mean for an anchor's farthest neighbor. It sets the softmax temperature.
_N_ITERATIONS = 24
_LEARNING_RATE = 0.4
_MOMENTUM = 0.6
_PRIOR_VARIANCE = 1.0  # Of the change in the logarithm of a squared weight.


def learn_column_weights(table: Table, targets: TrainingTargets, moments: Moments, job: Job) -> Array:
    """Return a weight in [0, 1] for each column. The rows of `table` must be in random order."""
    rows = table.read_matrix(job)
    is_categorical = table.schema.count_categories() > 0
    target_matrix = make_target_matrix(targets)
    weights = compute_relevance_weights(rows, is_categorical, target_matrix)
    n_used_columns = int(np.count_nonzero(weights))
    if not n_used_columns:
        return np.ones(len(weights))
    if len(rows) <= 2 * _N_NEIGHBORS:
        return weights

    transformer = fit_transformer("relevance", table, moments, job, weights)
    index = DenseIndex.from_table(transformer.transform_table(table), n_jobs=job.n_threads)
    max_anchors = max(1, min(_MAX_ANCHORS, _MAX_DIFFERENCE_ELEMENTS // (_N_NEIGHBORS * n_used_columns)))
    anchors = np.arange(min(len(rows), max_anchors))
    neighbor_ids = index.find_neighbors_by_id(anchors, _N_NEIGHBORS, job.n_threads).ids

    z_scores = np.nan_to_num((rows - moments.means) / np.where(moments.stds, moments.stds, 1))
    features = np.where(is_categorical, np.fmax(rows, -1), z_scores.clip(-_MAX_Z_SCORE, _MAX_Z_SCORE))
    return _optimize_weights(weights, features, is_categorical, target_matrix.values, neighbor_ids)


def _optimize_weights(
    weights: Array, features: Array, is_categorical: Array, target_values: Array, neighbor_ids: Array
) -> Array:
    """Return `weights` after gradient descent, scaled to a maximum of 1. A weight of 0 stays 0.

    `features` is [n_rows, n_columns] of z-scores and category codes, without NaN. `target_values` is
    [n_rows, n_components]. `neighbor_ids` is [n_anchors, n_neighbors], and the anchors are the first rows.
    """
    n_anchors = len(neighbor_ids)
    used_columns = np.flatnonzero(weights)
    features = features[:, used_columns].astype(np.float32)
    is_categorical = is_categorical[used_columns]
    squared_differences = np.square(features[neighbor_ids] - features[:n_anchors, None])
    squared_differences[..., is_categorical] = 2 * (squared_differences[..., is_categorical] > 0)
    squared_weights = weights[used_columns] ** 2
    mean_squared_distance = (squared_differences[:, -1] @ squared_weights).mean()
    if len(used_columns) < 2 or not 0 < mean_squared_distance < np.inf:
        return weights

    neighbor_targets = target_values[neighbor_ids]
    anchor_targets = target_values[:n_anchors]
    initial_logs = np.log(squared_weights * _INITIAL_SQUARED_DISTANCE / mean_squared_distance)
    logs = initial_logs.copy()  # The logarithms of the squared weights.
    velocity = np.zeros_like(logs)
    mean_squared_gradient = np.zeros_like(logs)
    for iteration in range(1, _N_ITERATIONS + 1):
        # The prior ignores a change that is common to all columns, which only alters the temperature.
        change = logs - initial_logs
        prior_gradient = (change - change.mean()) / _PRIOR_VARIANCE
        loss_gradient = _compute_gradient(squared_differences, np.exp(logs), neighbor_targets, anchor_targets)
        gradient = loss_gradient + prior_gradient
        velocity = _MOMENTUM * velocity + (1 - _MOMENTUM) * gradient
        mean_squared_gradient += (gradient**2 - mean_squared_gradient) / iteration
        learning_rate = _LEARNING_RATE * (1 - iteration / (_N_ITERATIONS + 4))
        logs -= learning_rate * velocity / (np.sqrt(mean_squared_gradient) + 1e-9)
    optimized_weights = np.zeros(len(weights))
    optimized_weights[used_columns] = np.exp((logs - logs.max()) / 2)
    return optimized_weights


def _compute_gradient(
    squared_differences: Array, squared_weights: Array, neighbor_targets: Array, anchor_targets: Array
) -> Array:
    """Return the gradient of the loss with respect to the logarithms of `squared_weights`.

    The loss is the Gaussian negative log likelihood, n_anchors / 2 * log(mean squared error + 0.001).
    `squared_differences` is [n_anchors, n_neighbors, n_columns], `neighbor_targets` is
    [n_anchors, n_neighbors, n_components], and `anchor_targets` is [n_anchors, n_components].
    """
    n_anchors, n_neighbors, n_columns = squared_differences.shape
    pair_differences = squared_differences.reshape(-1, n_columns)
    distances = (pair_differences @ squared_weights.astype(np.float32)).reshape(n_anchors, n_neighbors)
    softmax = np.exp(distances.min(axis=1, keepdims=True) - distances)
    softmax /= softmax.sum(axis=1, keepdims=True)
    y_pred = np.einsum("an,ant->at", softmax, neighbor_targets)
    errors = y_pred - anchor_targets
    # The derivative of half the squared error with respect to each squared distance.
    distance_gradients = softmax * (
        (errors * y_pred).sum(axis=1, keepdims=True) - np.einsum("ant,at->an", neighbor_targets, errors)
    )
    variance = (errors**2).sum() / n_anchors + 1e-3
    return squared_weights * (distance_gradients.astype(np.float32).ravel() @ pair_differences) / variance
