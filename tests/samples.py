"""Seeded data from distributions that stress distance bounds, ties and rounding."""

import numpy as np
from hypothesis import strategies as st


def _generate_outliers(rng, shape):
    return rng.standard_normal(shape) * 10.0 ** rng.choice([0, 0, 0, 0, 0, 0, 9, 30, -20], (shape[0], 1))


DISTRIBUTIONS = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "grid": lambda rng, shape: rng.integers(0, 4, shape) * 1.0,
    "tenths": lambda rng, shape: rng.integers(-30, 30, shape) / 10,
    "sparse": lambda rng, shape: rng.standard_normal(shape) * (rng.random(shape) < 0.05),
    "offset": lambda rng, shape: 1.7e9 + rng.random(shape),
    "units": lambda rng, shape: rng.standard_normal(shape) * 10.0 ** (np.arange(shape[1]) % 13 - 6),
    "clumps": lambda rng, shape: rng.integers(0, 3, (shape[0], 1)) + 1e-6 * rng.standard_normal(shape),
    "sorted": lambda rng, shape: np.sort(rng.standard_normal(shape), axis=0),
    "copies": lambda rng, shape: rng.standard_normal((5, shape[1]))[rng.integers(0, 5, shape[0])],
    "correlated": lambda rng, shape: rng.standard_cauchy((shape[0], 1)) + 0.1 * rng.standard_normal(shape),
    "outliers": _generate_outliers,
}

distribution_names = st.sampled_from(sorted(DISTRIBUTIONS))
generators = st.integers(0, 2**32).map(np.random.default_rng)
dtypes = st.sampled_from([np.float64, np.float32])


def make_mixed_rows(rng, n_rows, has_categories):
    """Return X with missing values, y, and parameters that may make the last two columns categorical."""
    X = np.column_stack([rng.standard_normal((n_rows, 2)), rng.integers(0, [5, 20], (n_rows, 2))])
    y = X[:, 0] * X[:, 1] + X[:, 2] % 2 + 2 * np.sin(X[:, 3]) + rng.standard_normal(n_rows) / 3
    X[rng.random(X.shape) < 0.1] = np.nan
    X[:20, 2:] = np.arange(20)[:, None] % [5, 20]  # Every category occurs.
    return X, y, {"categorical_features": [2, 3] if has_categories else None}
