"""Assertions and helpers that several test modules share."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal


def predict_outputs(model, X):
    """Return class probabilities as [row, class], or regression predictions as [row, 0]."""
    return model.predict_proba(X) if hasattr(model, "classes_") else model.predict(X)[:, None]


def assert_arrays_equal(actual, expected):
    """Assert that two sequences of arrays are equal, in dtype and shape too."""
    for actual_array, expected_array in zip(actual, expected, strict=True):
        assert_array_equal(actual_array, expected_array, strict=True)


def assert_nearest(actual, distance_matrix, k, rtol=1e-9, atol=0.0):
    """Assert that `actual` holds the k nearest rows, given the distances as [query, row]."""
    distances, ids = actual
    assert_allclose(distances, np.sort(distance_matrix, axis=1)[:, :k], rtol, atol)
    assert_allclose(distances, np.take_along_axis(distance_matrix, ids, axis=1), rtol, atol)
    assert all(len(set(row)) == k for row in ids.tolist())
