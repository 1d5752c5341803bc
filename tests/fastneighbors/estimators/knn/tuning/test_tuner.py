"""The choice of the scale, and the sampling and ordering of the rows that it is validated on."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.datasets import load_wine
from sklearn.model_selection import StratifiedKFold, cross_val_score

from fastneighbors import KNNClassifier, KNNRegressor, neighbor_contrast
from fastneighbors.estimators.knn.tuning import sampling, tuner
from tests.fastneighbors.estimators.knn.tables import make_mixed_table


def test_wine_data_is_standardized():
    X, y = load_wine(return_X_y=True)
    model = KNNClassifier().fit(X, y)
    assert model.scale_ == "standard"
    assert model.validation_score_ > 0.93
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    assert cross_val_score(KNNClassifier(), X, y, cv=folds).mean() > 0.93


def test_columns_stay_unscaled_if_scaling_would_amplify_noise():
    X = np.random.default_rng(0).standard_normal((500, 8)) * np.r_[1, [0.001] * 7]
    assert KNNRegressor().fit(X, np.sin(3 * X[:, 0])).scale_ is None


def test_outliers_and_constant_columns_do_not_lower_the_score():
    X, X_test = np.random.default_rng(0).standard_normal((2, 1000, 4)) * [1, 1000, 1, 1]
    y = X[:, 0] + X[:, 2]
    y_test = X_test[:, 0] + X_test[:, 2]

    X_with_sentinels = X.copy()
    X_with_sentinels[:3, 0] += 999_999
    assert KNNRegressor().fit(X_with_sentinels, y).score(X_test, y_test) > 0.95

    y_with_outlier = np.r_[1e6, y[1:]]
    assert np.median(np.abs(KNNRegressor().fit(X, y_with_outlier).predict(X_test) - y_test)) < 0.1

    model = KNNRegressor().fit(np.c_[X, np.zeros(1000)], y)
    assert model.score(np.c_[X_test, np.full(1000, 1e12)], y_test) > 0.95

    assert KNNRegressor().fit(X[:4], y[:4]).scale_ is not None


@pytest.mark.parametrize("backend", ["auto", "ivf", "hnsw"])
def test_large_table_is_validated_on_a_sample(backend, monkeypatch):
    monkeypatch.setattr(sampling, "MAX_VALIDATION_ROWS", 300)
    monkeypatch.setattr(tuner, "MAX_VALIDATION_ROWS", 300)
    monkeypatch.setattr(tuner, "_MIN_SAMPLE_ROWS", 900)
    monkeypatch.setattr(tuner, "_MAX_SAMPLE_ROWS", 900)
    model = KNNClassifier(backend=backend).fit(*make_mixed_table(2500))
    assert model.scale_ == "relevance"
    assert model.n_samples_fit_ == 2500
    assert model.validation_curve_.n_neighbors[-1] == 100
    assert model.score(*make_mixed_table(300, seed=1)) > 0.97


def test_very_rare_class_is_included_in_the_validation_sample():
    X = np.random.default_rng(0).standard_normal((15_000, 3)) * [1, 1000, 1]
    y = X[:, 0] > np.sort(X[:, 0])[-13]
    model = KNNClassifier().fit(X, y)
    assert model.predict([[4.5, 0, 0], [2, 0, 0]]).tolist() == [True, False]
    assert model.validation_score_ > 0.999


@pytest.mark.parametrize("estimator_class", [KNNClassifier, KNNRegressor])
def test_repeated_rows_sorted_by_target_do_not_bias_the_vote(estimator_class):
    rng = np.random.default_rng(0)
    X = rng.integers(0, 2, (6000, 3))
    y = (rng.random(6000) < np.where(X[:, 0], 0.9, 0.2)).astype(int)
    order = np.argsort(y[:5000], kind="stable")
    X_sorted = X[order]
    y_sorted = y[order]
    reference_score = estimator_class().fit(X[:5000], y[:5000]).score(X[5000:], y[5000:])
    assert estimator_class().fit(X_sorted, y_sorted).score(X[5000:], y[5000:]) > reference_score - 0.03

    model = estimator_class(scale=None).fit(X_sorted, y_sorted)
    assert_array_equal(X_sorted[model.kneighbors(X[:9], 1)[1][:, 0]], X[:9])
    nearest_positions = model.kneighbors(n_neighbors=1)[1][:, 0]
    assert_array_equal(X_sorted[nearest_positions], X_sorted)
    assert (nearest_positions != np.arange(5000)).all()


def test_duplicate_rows_do_not_validate_each_other():
    X, y = make_mixed_table(400)
    X_doubled = pd.concat([X, X])
    assert KNNClassifier().fit(X_doubled, np.r_[y, y]).score(*make_mixed_table(300, seed=1)) > 0.95
    random_labels = np.tile(np.random.default_rng(0).permutation(400) % 2, 2)
    for model in (KNNClassifier(), KNNClassifier(1, "uniform", "standard")):
        assert model.fit(X_doubled.drop(columns="town"), random_labels).validation_score_ < 0.6


def test_rows_that_are_equal_by_chance_validate_each_other():
    bits = np.random.default_rng(0).integers(0, 2, (2000, 6))
    assert KNNClassifier().fit(bits, bits.sum(axis=1) % 2).validation_score_ == 1


def test_duplicate_rows_do_not_hide_a_lost_contrast():
    X = np.random.default_rng(0).random((200, 100))
    assert neighbor_contrast(np.vstack([X, X])).ratio > 0.7
