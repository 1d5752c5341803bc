"""Naive NumPy reference implementations of searches and votes."""

import numpy as np


def compute_distances(X, Q, metric="euclidean", p=None):
    """Return the distances as [query, row]. Columns are summed in order, as the documentation specifies."""
    X = np.asarray(X, np.float64)
    Q = np.asarray(Q, np.float64)
    if metric == "cosine":
        X, Q = (_normalize_rows(rows) for rows in (X, Q))
        return np.where(X.any(axis=1) | Q.any(axis=1)[:, None], 1 - Q @ X.T, 0)
    if metric == "haversine":
        haversines = np.sin((X - Q[:, None]) / 2) ** 2
        return 2 * np.arcsin(
            np.sqrt(haversines[..., 0] + np.cos(X[:, 0]) * np.cos(Q[:, :1]) * haversines[..., 1])
        )
    if metric == "mahalanobis":
        differences = X - Q[:, None]
        inverse = np.linalg.pinv(np.atleast_2d(np.cov(X.T)), rcond=1e-12)
        return np.sqrt(np.einsum("qxa,ab,qxb->qx", differences, inverse, differences))
    if metric == "minkowski":
        differences = np.abs(X - Q[:, None])
        scales = differences.max(axis=2, keepdims=True, initial=1e-300)
        return ((differences / scales) ** p).sum(axis=2) ** (1 / p) * scales[..., 0]
    total = np.zeros((len(Q), len(X)))
    for values, query in zip(X.T, Q.T[:, :, None], strict=True):
        if metric == "chebyshev":
            total = np.maximum(total, np.abs(values - query))
        elif metric == "inner_product":
            total -= values * query
        else:
            total += np.abs(values - query) ** (2 if metric == "euclidean" else 1)
    return np.sqrt(total) if metric == "euclidean" else total


def _normalize_rows(rows):
    rows = rows / np.abs(rows).max(axis=1, keepdims=True, initial=1e-300)
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-300)


def compute_eligible_distances(X, Q, metric="euclidean", is_allowed=None):
    """Return the distances, with NaN for excluded rows. With Q=None, each row queries the others."""
    distance_matrix = compute_distances(X, X if Q is None else Q, metric)
    if Q is None:
        np.fill_diagonal(distance_matrix, np.nan)
    return distance_matrix if is_allowed is None else np.where(is_allowed, distance_matrix, np.nan)


def find_neighbors(X, Q, k, metric="euclidean", is_allowed=None):
    distance_matrix = compute_eligible_distances(X, Q, metric, is_allowed)
    ids = np.argsort(distance_matrix, axis=1, kind="stable")[:, :k]
    return np.take_along_axis(distance_matrix, ids, axis=1), ids


def find_within_radius(X, Q, radius, metric="euclidean", is_allowed=None):
    sorted_distances, ids = find_neighbors(X, Q, len(X), metric, is_allowed)
    is_inside = sorted_distances <= np.reshape(radius, (-1, 1))
    return sorted_distances[is_inside], ids[is_inside], np.r_[0, np.cumsum(is_inside.sum(axis=1))]


def compute_vote_weights(distances, weights):
    if weights == "uniform":
        unnormalized = np.ones_like(distances)
    else:
        is_exact_match = distances == 0
        unnormalized = np.where(
            is_exact_match.any(axis=1, keepdims=True),
            is_exact_match,
            1 / np.where(is_exact_match, 1, distances),
        )
    return unnormalized / unnormalized.sum(axis=1, keepdims=True)
