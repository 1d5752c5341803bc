"""A naive implementation of KNN prediction."""

import numpy as np

from tests import naive


def predict_naively(X, Q, targets, k, weights):
    """Return the weighted mean of the neighbors' `targets`. If `Q` is None, predict by leave-one-out."""
    distances, ids = naive.find_neighbors(X, Q, k)
    return np.einsum("qk,qk...->q...", naive.compute_vote_weights(distances, weights), targets[ids])
