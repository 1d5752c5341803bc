"""Pairs of a replacement estimator and the scikit-learn estimator of the same name."""

import numpy as np
import sklearn.neighbors

import fastneighbors

_rng = np.random.default_rng(0)
X = _rng.random((200, 2))
Q = _rng.random((30, 2))


def make_estimator_pair(name, **params):
    """Return this package's estimator `name` and scikit-learn's, both with `params`."""
    return getattr(fastneighbors, name)(**params), getattr(sklearn.neighbors, name)(**params)
