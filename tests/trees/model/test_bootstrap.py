"""Every row is out of bag in some trees, whatever the weights."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import roc_auc_score

from tests.serialization.models import FIXTURE_DIRECTORY
from trees import (
    DecisionTreeClassifier,
    ExtraTreesClassifier,
    RandomForestClassifier,
    RandomForestRegressor,
    permutation_importance,
)
from trees.model.bootstrap import HOLDOUT_FOLD_COUNT

ROW_COUNT = 1000
ROW_INDICES = np.arange(ROW_COUNT)
IS_RARE = ROW_INDICES % 20 == 0
UNEVEN_SAMPLING_CASES = {
    "rare heavy rows": (np.where(IS_RARE, 50.0, 1.0), None),
    "one dominant row": (np.where(ROW_INDICES == 7, 1e9, 1.0), None),
    "mostly zero weights": (IS_RARE * 1.0, None),
    "large max_samples": (None, 20.0),
    "max_samples as a fraction of large weights": (np.full(ROW_COUNT, 30.0), 0.5),
}


def make_features(row_count=ROW_COUNT, seed=0):
    return np.random.default_rng(seed).standard_normal((row_count, 4))


def count_draws(forest):
    return np.array([np.bincount(rows, minlength=ROW_COUNT) for rows in forest.estimators_samples_])


@pytest.mark.parametrize(
    ("weights", "max_samples"), UNEVEN_SAMPLING_CASES.values(), ids=UNEVEN_SAMPLING_CASES
)
def test_one_tree_per_fold_covers_every_row(weights, max_samples):
    X = make_features()
    forest = RandomForestRegressor(HOLDOUT_FOLD_COUNT, max_samples=max_samples, random_state=0)
    forest.fit(X, X[:, 0], weights)
    is_oob = count_draws(forest) == 0
    assert is_oob.any(axis=0).all()
    predictions = np.array([tree.predict(X) for tree in forest])
    assert_allclose(forest.oob_prediction_, np.average(predictions, axis=0, weights=is_oob), atol=1e-12)


@pytest.mark.parametrize("forest_class", [RandomForestClassifier, ExtraTreesClassifier])
def test_balanced_oob_score_on_noise_includes_the_rare_class(forest_class):
    forest = forest_class(bootstrap=True, class_weight="balanced", random_state=0)
    forest.fit(make_features(), IS_RARE)
    assert not np.isnan(forest.oob_decision_function_).any()
    assert 0.9 < forest.oob_score_ < 0.955
    assert forest.oob_curve_[HOLDOUT_FOLD_COUNT:].max() < 0.955
    assert roc_auc_score(IS_RARE, forest.oob_decision_function_[:, 1]) == pytest.approx(0.5, abs=0.12)


def test_balanced_importances_find_the_informative_column():
    X = make_features()
    y = X[:, 2] > 1.65
    forest = RandomForestClassifier(40, class_weight="balanced", random_state=0).fit(X, y)
    assert forest.feature_importances_[2] > 0.95
    result = permutation_importance(forest, X, y, scoring="balanced_accuracy", random_state=0)
    assert result.oob
    assert_allclose(result.importances_mean, [0, 0, 0.5, 0], atol=0.06)


def test_feature_importances_follow_the_weights():
    X = make_features(4000)
    is_heavy = np.arange(4000) % 10 == 0
    X[:, 2] = is_heavy
    X[:, :2] = X[:, :2] > 0
    # Each group has half of the weight and one informative column.
    y = np.where(is_heavy, X[:, 0], X[:, 1]) + 10 * is_heavy
    forest = RandomForestRegressor(40, max_features=None, random_state=0).fit(X, y, 1 + 8 * is_heavy)
    assert forest.feature_importances_[0] == pytest.approx(forest.feature_importances_[1], rel=0.15)


def test_expected_draws_are_proportional_to_weights():
    weights = np.tile([0, 1, 1, 2, 16], ROW_COUNT // 5)
    forest = RandomForestRegressor(200, max_depth=1, random_state=0).fit(make_features(), IS_RARE, weights)
    counts = count_draws(forest)
    assert (counts.sum(axis=1) == ROW_COUNT).all()
    assert_allclose(counts.reshape(-1, 5).mean(axis=0), weights[:5] / weights.mean(), rtol=0.03)


@pytest.mark.parametrize("max_samples", [None, 10_000])
def test_intervals_are_calibrated_with_heavy_rows(max_samples):
    X = make_features(4000)
    is_noisy = X[:, 1] > 0.8
    y = X[:, 0] + np.where(is_noisy, 2, 0.2) * np.random.default_rng(1).standard_normal(4000)
    weights = np.where(is_noisy, 100, 1)[:ROW_COUNT] if max_samples is None else None
    forest = RandomForestRegressor(max_samples=max_samples, random_state=0)
    low, high = forest.fit(X[:ROW_COUNT], y[:ROW_COUNT], weights).predict_interval(X[ROW_COUNT:])
    assert np.mean((low <= y[ROW_COUNT:]) & (y[ROW_COUNT:] <= high)) == pytest.approx(0.9, abs=0.04)


@pytest.mark.parametrize("weights", [[0, 0, 1], [0, 1, 1], [1e-100, 1, 1e100]])
def test_tiny_table_never_draws_a_zero_weight_row(weights):
    forest = RandomForestRegressor(200, random_state=0).fit(np.eye(3), [0.0, 1.0, 2.0], weights)
    assert np.take(weights, forest.estimators_samples_).all()


def test_warm_start_after_loading_equals_one_fit(tmp_path):
    X = make_features()
    options = {"class_weight": "balanced", "random_state": 0}
    expected = RandomForestClassifier(19, **options).fit(X, IS_RARE)
    RandomForestClassifier(5, warm_start=True, **options).fit(X, IS_RARE).save(tmp_path / "forest")
    forest = RandomForestClassifier.load(tmp_path / "forest").set_params(n_estimators=19).fit(X, IS_RARE)
    assert_array_equal(forest.estimators_samples_, expected.estimators_samples_)
    assert_array_equal(forest.oob_decision_function_, expected.oob_decision_function_)


def test_version_1_samples_are_unchanged(tmp_path):
    forest = RandomForestClassifier.load(FIXTURE_DIRECTORY / "balanced_forest.v1")
    forest.save(tmp_path / "forest")
    unweighted = RandomForestClassifier(3, random_state=0).fit(make_features(40), np.arange(40) < 3)
    with np.load(FIXTURE_DIRECTORY / "balanced_forest.answers.npz") as expected:
        assert_array_equal(unweighted.estimators_samples_, expected["unweighted_samples"])
        for loaded in (forest, RandomForestClassifier.load(tmp_path / "forest")):
            assert_array_equal(loaded.estimators_samples_, expected["samples"])
            assert_array_equal(loaded.oob_decision_function_, expected["oob"])


@pytest.mark.parametrize("model", [DecisionTreeClassifier(), ExtraTreesClassifier(2)], ids=type)
def test_row_weights_are_not_stored_without_bootstrap(model, tmp_path):
    weights = np.random.default_rng(0).random(ROW_COUNT)
    model.fit(make_features(), IS_RARE, weights).save(tmp_path / "model")
    assert weights[:4].tobytes() not in (tmp_path / "model").read_bytes()
    assert weights[:4].tobytes() not in pickle.dumps(model)
