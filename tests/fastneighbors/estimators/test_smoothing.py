"""Smoothing of KNNClassifier's probabilities."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import neighbors
from sklearn.metrics import log_loss

from fastneighbors import KNeighborsClassifier, KNNClassifier
from fastneighbors.core.arrays import as_read_only
from fastneighbors.estimators.smoothing import smooth_probabilities
from tests import naive
from tests.serialization.models import FIXTURE_DIRECTORY, make_class_labels, make_mixed_table


def make_noisy_classes(n_rows, n_classes=2, seed=0):
    """Return a fine checkerboard pattern, which needs a small k, with 6% of the labels replaced at random."""
    rng = np.random.default_rng(seed)
    X = rng.random((n_rows, 2))
    y = (8 * X).astype(int).sum(axis=1) % n_classes
    return X, np.where(rng.random(n_rows) < 0.06, rng.integers(0, n_classes, n_rows), y)


def make_unsmoothed_classifier(model):
    return KNNClassifier(model.n_neighbors_, model.weights_, model.scale_)


@pytest.mark.parametrize("n_classes", [2, 5])
def test_smoothing_lowers_log_loss_and_keeps_predictions(n_classes):
    X, y = make_noisy_classes(1500, n_classes)
    X_test, y_test = make_noisy_classes(1500, n_classes, seed=1)
    model = KNNClassifier(scale=None).fit(X, y)
    unsmoothed = make_unsmoothed_classifier(model).fit(X, y)
    probabilities = model.predict_proba(X_test)
    votes = unsmoothed.predict_proba(X_test)
    assert unsmoothed.smoothing_ == 0
    assert_allclose(probabilities, (1 - model.smoothing_) * votes + model.smoothing_ / n_classes)
    assert log_loss(y_test, probabilities) < 0.7 * log_loss(y_test, votes)
    assert_array_equal(model.predict(X_test), unsmoothed.predict(X_test))
    assert_array_equal(model.predict(X_test), probabilities.argmax(axis=1))


@pytest.mark.parametrize("scoring", [None, "neg_log_loss"])
def test_smoothing_minimizes_leave_one_out_log_loss(scoring):
    X, y = make_noisy_classes(600, 3)
    model = KNNClassifier(weights="uniform", scale=None, scoring=scoring).fit(X, y)
    votes = (y[naive.find_neighbors(X, None, model.n_neighbors_)[1]] == y[:, None]).mean(axis=1)

    def compute_loss(fraction):
        return -np.log((1 - fraction) * votes + fraction / 3).mean()

    assert compute_loss(model.smoothing_) < min(map(compute_loss, np.linspace(0.001, 0.999, 500))) + 0.003
    if scoring:
        best_score = model.validation_curve_.scores["uniform"].max()
        assert best_score == pytest.approx(-compute_loss(model.smoothing_))


def test_separable_classes_get_little_smoothing_but_no_zero():
    y = np.arange(400) % 2
    X = np.random.default_rng(0).random((400, 2)) + 10 * y[:, None]
    assert 0 < KNNClassifier().fit(X, y).predict_proba(X).min() < 0.005


def test_kernel_matches_numpy_and_keeps_the_argmax_of_nearly_equal_votes():
    lower_votes = np.random.default_rng(0).uniform(0.34, 0.5, 1000)
    votes = np.column_stack([lower_votes, np.nextafter(lower_votes, 1), 1 - 2 * lower_votes])
    offsets = np.full(3, 0.3)
    expected = (1 - 0.9) * votes + offsets
    smooth_probabilities(votes, 0.9, as_read_only(offsets))
    assert (expected.argmax(axis=1) == 0).any()
    assert (votes.argmax(axis=1) == 1).all()
    assert_allclose(votes, expected, rtol=1e-15)


def test_only_classes_with_rows_get_probability():
    X, y = make_noisy_classes(300, 3)
    model = KNNClassifier(class_weight={0: 1, 1: 0, 2: 1, 3: 1}).partial_fit(X, y, classes=[0, 1, 2, 3])
    assert (model.predict_proba(X) > 0).sum(axis=0).tolist() == [300, 0, 300, 0]
    probabilities = model.partial_fit(X[:1], [3]).predict_proba(X)
    assert (probabilities > 0).sum(axis=0).tolist() == [300, 0, 300, 300]
    assert_allclose(probabilities.sum(axis=1), 1)


def test_each_output_keeps_a_separate_smoothing_after_a_reload(tmp_path):
    X, noisy = make_noisy_classes(600, 4)
    model = KNNClassifier(3, scale=None).fit(X, np.column_stack([noisy, X[:, 0] > 0.5]))
    model.save(tmp_path / "model")
    loaded = KNNClassifier.load(tmp_path / "model")
    assert model.smoothing_[0] > 5 * model.smoothing_[1] > 0
    assert loaded.smoothing_ == model.smoothing_
    np.testing.assert_equal(loaded.predict_proba(X), model.predict_proba(X))


def test_version_1_file_stays_unsmoothed_through_partial_fit_and_save(tmp_path):
    model = KNNClassifier.load(FIXTURE_DIRECTORY / "knn_classifier.v1").partial_fit(
        make_mixed_table(5), make_class_labels(5)
    )
    model.save(tmp_path / "model")
    loaded = KNNClassifier.load(tmp_path / "model")
    assert loaded.smoothing_ == 0
    assert loaded.predict_proba(make_mixed_table(40, 110)).min() == 0


def test_drop_in_keeps_the_probabilities_of_scikit_learn():
    X, y = make_noisy_classes(300, 3)
    expected = neighbors.KNeighborsClassifier().fit(X, y).predict_proba(X + 0.01)
    assert_allclose(KNeighborsClassifier().fit(X, y).predict_proba(X + 0.01), expected)
