"""Seeded synthetic datasets. Different values of `seed` sample the same distribution."""

import numpy as np
import scipy.sparse

CLASS_BOUNDARIES = {"binary": [0.55], "multiclass": [-2, -1, 0, 1, 2, 3]}


def make_table(n_rows, n_columns=28, seed=0, task="binary"):
    """Return float32 features and a noisy binary, multiclass or regression target.

    The first twelve columns are informative, and every third column is log-normal.
    """
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n_rows, max(n_columns, 12)), dtype=np.float32)
    signal = np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] + 0.7 * np.abs(X[:, 3]) + 0.5 * X[:, 4:10].sum(axis=1)
    y = signal + (X[:, 10] > 0.5) * X[:, 11] + 1.5 * rng.standard_normal(n_rows)
    X[:, ::3] = np.exp(X[:, ::3])
    X = np.ascontiguousarray(X[:, :n_columns])
    if task == "regression":
        return X, y
    return X, np.digitize(y, CLASS_BOUNDARIES[task])


def make_integer_table(n_rows, seed=0, task="binary"):
    """Return eight float32 columns of 2 to 100 integer values, and a noisy binary or regression target."""
    rng = np.random.default_rng(seed)
    value_counts = np.array([2, 3, 5, 7, 12, 24, 50, 100])
    X = rng.integers(0, value_counts, (n_rows, len(value_counts))).astype(np.float32)
    scaled = (X - (value_counts - 1) / 2) / np.sqrt((value_counts**2 - 1) / 12)
    signal = scaled[:, 0] * scaled[:, 3] + np.sin(2 * scaled[:, 5]) + 0.5 * scaled[:, [1, 2, 4, 6, 7]].sum(1)
    y = signal + rng.standard_normal(n_rows)
    return X, y if task == "regression" else (y > 0).astype(np.int64)


def make_word_counts(n_rows, n_words, seed=0):
    """Return sparse float32 rows of 50 words each, with word frequencies that follow Zipf's law."""
    rng = np.random.default_rng(seed)
    row_indices = np.arange(n_rows, dtype=np.int32).repeat(50)
    column_indices = (n_words ** rng.random(len(row_indices))).astype(np.int32) - 1
    values = rng.random(len(row_indices), np.float32)
    return scipy.sparse.csr_array((values, (row_indices, column_indices)), (n_rows, n_words))


def make_near_duplicates(n_rows, n_columns):
    """Return float32 rows that form tight clusters of about 30, in random order."""
    cluster_indices = np.random.default_rng(1).integers(n_rows // 30, size=n_rows)
    offsets, centers = np.split(make_noise(n_rows + n_rows // 30, n_columns), [n_rows])
    return centers[cluster_indices] + 0.02 * offsets


def make_embeddings(n_rows, n_columns=128, seed=0):
    """Return float32 rows from 1,000 overlapping clusters, with a decaying spectrum and a random rotation."""
    distribution_rng = np.random.default_rng(n_columns)
    spectrum = (1.0 + np.arange(n_columns)) ** -0.7
    centers = (distribution_rng.standard_normal((1000, n_columns)) * spectrum).astype(np.float32)
    rotation = np.linalg.qr(distribution_rng.standard_normal((n_columns, n_columns))).Q.astype(np.float32)
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n_rows, n_columns), dtype=np.float32) * (0.8 * spectrum).astype(np.float32)
    return (X + centers[rng.integers(0, 1000, n_rows)]) @ rotation


def make_noise(n_rows, n_columns=64, seed=0):
    """Return Gaussian float32 rows, which have no structure for an index to exploit."""
    return np.random.default_rng(seed).standard_normal((n_rows, n_columns), dtype=np.float32)


def make_point_cloud(n_rows, n_columns=3, seed=0):
    """Return float64 points from 200 Gaussian clusters of very different densities."""
    distribution_rng = np.random.default_rng(n_columns)
    centers = distribution_rng.random((200, n_columns))
    stds = 10 ** distribution_rng.uniform(-3, -1, 200)
    rng = np.random.default_rng(seed)
    cluster_indices = rng.integers(0, 200, n_rows)
    return centers[cluster_indices] + rng.standard_normal((n_rows, n_columns)) * stds[cluster_indices, None]
