"""Datasets of the importance tests."""

import numpy as np

from tests.samples import make_mixed_rows
from trees import RandomForestClassifier


def make_signal_and_noise(seed, n_rows=1000):
    """A binary column determines the label, with 10% noise. The other column has 300 random values."""
    rng = np.random.default_rng(seed)
    X = rng.integers(0, [2, 300], (n_rows, 2)) * 1.0
    return X, (X[:, 0] > 0) ^ (rng.random(n_rows) < 0.1)


def fit_on_mixed_table(forest_class, rng, has_categories, weights=None, **parameters):
    X, y, category_options = make_mixed_rows(rng, 120, has_categories)
    y = np.digitize(y, [-1, 1]) if forest_class is RandomForestClassifier else y
    return (
        forest_class(random_state=int(rng.integers(1000)), **category_options, **parameters).fit(
            X, y, weights
        ),
        X,
        y,
    )
