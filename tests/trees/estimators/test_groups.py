"""Forests draw whole groups, so their out-of-bag results describe unseen groups."""

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import GroupKFold, cross_validate

from trees import ExtraTreesClassifier, RandomForestClassifier, RandomForestRegressor, permutation_importance

GROUP_COUNT = 300


def make_near_copies(seed=0):
    """Return 1 to 5 near copies of each of GROUP_COUNT rows, their random labels, and their groups."""
    rng = np.random.default_rng(seed)
    groups = rng.permutation(np.repeat(np.arange(GROUP_COUNT), rng.integers(1, 6, GROUP_COUNT)))
    X = rng.standard_normal((GROUP_COUNT, 4))[groups] + 1e-3 * rng.standard_normal((len(groups), 4))
    return X, rng.integers(2, size=GROUP_COUNT)[groups], groups


def make_noisy_rows(row_count, seed):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((row_count, 4))
    return X, X[:, 0] + 1.5 * rng.standard_normal(row_count)


def count_draws(forest, row_count):
    return np.array([np.bincount(rows, minlength=row_count) for rows in forest.estimators_samples_])


@pytest.mark.parametrize("forest_class", [RandomForestClassifier, ExtraTreesClassifier])
@pytest.mark.parametrize("class_weight", [None, {0: 1, 1: 3}, "balanced_subsample"])
def test_random_group_labels_score_at_chance(forest_class, class_weight):
    X, y, groups = make_near_copies()
    forest = forest_class(30, bootstrap=True, class_weight=class_weight, random_state=0)
    assert forest.fit(X, y).oob_score_ > 0.8
    assert forest.fit(X, y, groups=groups).oob_score_ == pytest.approx(0.5, abs=0.1)
    result = permutation_importance(forest, X, y, n_repeats=2, random_state=0)
    assert result.oob
    assert result.baseline_score == pytest.approx(forest.oob_score_)


@pytest.mark.parametrize("weight_type", [None, "by group", "by row"])
def test_oob_predictions_use_only_trees_without_the_group(weight_type):
    X, y, groups = make_near_copies()
    weights = {
        None: None,
        "by group": np.where(groups % 10 == 0, 40.0, 1.0),
        "by row": np.where(np.arange(len(y)) % 10 == 0, 40.0, 1.0),
    }[weight_type]
    forest = RandomForestRegressor(30, random_state=0).fit(X, y, weights, groups=groups)
    counts = count_draws(forest, len(y))
    group_counts = np.zeros((len(forest), GROUP_COUNT), int)
    group_counts[:, groups] = counts
    assert_array_equal(counts, group_counts[:, groups])
    predictions = np.array([tree.predict(X) for tree in forest])
    assert_allclose(forest.oob_prediction_, np.average(predictions, axis=0, weights=counts == 0), atol=1e-12)


def test_expected_row_weights_do_not_depend_on_groups():
    X, _, groups = make_near_copies()
    y = np.arange(len(X)) % 4
    weights = np.array([0.0, 1.0, 2.0, 9.0])[y]
    forest = RandomForestClassifier(60, min_samples_split=10**6, max_samples=500, random_state=0)
    forest.fit(X, y, weights, groups=groups)
    assert_allclose(forest.predict_proba(X[:1])[0], np.array([0, 1, 2, 9]) / 12, atol=0.01)
    assert np.mean([tree.tree_.weighted_n_node_samples[0] for tree in forest]) == pytest.approx(500, rel=0.05)
    assert not count_draws(forest, len(y))[:, y == 0].any()


def test_result_depends_only_on_which_rows_share_a_group():
    X, y, groups = make_near_copies()
    forest = RandomForestClassifier(5, random_state=0)
    expected = forest.fit(X, y, groups=groups).predict_proba(X)
    for labels in ([f"id {group}" for group in groups], 2**62 - groups, groups[:, None] / 3):
        assert_array_equal(forest.fit(X, y, groups=labels).predict_proba(X), expected)
    assert_array_equal(
        forest.fit(X, y, groups=np.arange(len(y))).predict_proba(X), forest.fit(X, y).predict_proba(X)
    )


def test_warm_start_after_loading_equals_one_fit(tmp_path):
    X, y, groups = make_near_copies()
    expected = RandomForestClassifier(12, random_state=0).fit(X, y, groups=groups)
    RandomForestClassifier(5, warm_start=True, random_state=0).fit(X, y, groups=groups).save(tmp_path / "a")
    forest = RandomForestClassifier.load(tmp_path / "a").set_params(n_estimators=12)
    with pytest.raises(ValueError, match="Pass the same groups again"):
        forest.fit(X, y)
    assert_array_equal(forest.fit(X, y, groups=groups).oob_curve_, expected.oob_curve_)
    assert_array_equal(count_draws(forest, len(y)), count_draws(expected, len(y)))


def test_warm_start_does_not_validate_trees_that_ignored_the_groups():
    X, y, groups = make_near_copies()
    X = np.column_stack([X, np.where(np.arange(len(y)) % 5, y, 1 - y)])
    forest = RandomForestClassifier(40, warm_start=True, random_state=0).fit(X, y)
    forest.set_params(n_estimators=60).fit(X, y, groups=groups)
    assert np.isnan(forest.oob_curve_[:40]).all()
    assert forest.oob_score_ < 0.85
    assert forest.feature_importances_[-1] > 0.85
    assert permutation_importance(forest, X, y, n_repeats=1).baseline_score < 0.85


def test_metadata_routing_passes_groups_by_default():
    X, y, groups = make_near_copies()
    forest = RandomForestClassifier(20, random_state=0)
    with sklearn.config_context(enable_metadata_routing=True):
        result = cross_validate(
            forest, X, y, cv=GroupKFold(2), params={"groups": groups}, return_estimator=True
        )
    assert max(model.oob_score_ for model in result["estimator"]) < 0.65


@pytest.mark.parametrize("copy_count", [2, 5])
def test_duplicates_leave_the_bag_together_by_default(copy_count):
    X, y = make_noisy_rows(600, seed=0)
    X_test, y_test = make_noisy_rows(2000, seed=1)
    forest = RandomForestRegressor(60, random_state=0)
    forest.fit(np.tile(X, (copy_count, 1)), np.tile(y, copy_count))
    lower, upper = forest.predict_interval(X_test)
    assert np.mean((lower <= y_test) & (y_test <= upper)) > 0.85
    assert forest.oob_score_ == pytest.approx(forest.score(X_test, y_test), abs=0.1)


def test_natural_repeats_keep_their_accuracy():
    rng = np.random.default_rng(0)
    X = rng.integers(6, size=(4000, 3)).astype(float)
    y = rng.standard_normal((6, 6, 6))[tuple(X.astype(int).T)]
    assert RandomForestRegressor(20, random_state=0).fit(X, y).oob_score_ > 0.99
