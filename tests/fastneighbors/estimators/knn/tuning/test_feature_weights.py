"""The column weights of scale="relevance"."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastneighbors import KNNClassifier, KNNRegressor
from fastneighbors.estimators.knn.tuning.nca import _compute_gradient


@pytest.mark.parametrize("estimator_class", [KNNClassifier, KNNRegressor])
def test_noise_columns_of_any_scale_are_dropped(estimator_class):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((3000, 205))
    signal = X[:, :5] @ [1, 1, 0.7, 0.7, 0.5] + np.sin(2 * X[:, 0]) + 0.3 * rng.standard_normal(3000)
    y = signal > 0 if estimator_class is KNNClassifier else signal
    X_rescaled = X * 10.0 ** rng.uniform(-4, 4, 205)
    model = estimator_class().fit(X_rescaled[:1500], y[:1500])
    reference = estimator_class().fit(X[:1500, :5], y[:1500])
    assert model.scale_ == "relevance"
    assert model.score(X_rescaled[1500:], y[1500:]) > reference.score(X[1500:, :5], y[1500:]) - 0.03


@pytest.mark.parametrize("n_noise_columns", [0, 4, 100])
def test_columns_with_only_an_interaction_effect_are_kept(n_noise_columns):
    X = np.random.default_rng(0).uniform(-1, 1, (2000, 3 + n_noise_columns))
    y = ((X[:, 0] > 0) ^ (X[:, 1] > 0)) | (X[:, 2] > 0.8)
    assert KNNClassifier().fit(X[:1000], y[:1000]).score(X[1000:], y[1000:]) > 0.88


def test_nca_gradient_matches_finite_differences():
    rng = np.random.default_rng(0)
    squared_differences = rng.random((30, 6, 3))
    neighbor_targets = rng.random((30, 6, 2))
    anchor_targets = rng.random((30, 2))

    def compute_loss(log_squared_weights):
        votes = np.exp(-squared_differences @ np.exp(log_squared_weights))
        y_pred = np.einsum("an,ant->at", votes / votes.sum(axis=1, keepdims=True), neighbor_targets)
        return 30 / 2 * np.log(((y_pred - anchor_targets) ** 2).sum() / 30 + 1e-3)

    expected = [(compute_loss(delta) - compute_loss(-delta)) / 2e-5 for delta in 1e-5 * np.eye(3)]
    gradient = _compute_gradient(squared_differences, np.ones(3), neighbor_targets, anchor_targets)
    assert_allclose(gradient, expected, rtol=1e-4)
