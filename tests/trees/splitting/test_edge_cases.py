"""Numerical and structural edge cases. Each runs on trees and on forests without bootstrap."""

import pickle
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from trees import (
    DecisionTreeClassifier,
    DecisionTreeRegressor,
    ExtraTreesRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)

REGRESSORS = [DecisionTreeRegressor, partial(RandomForestRegressor, 7, bootstrap=False, max_features=None)]
CLASSIFIERS = [
    DecisionTreeClassifier,
    partial(DecisionTreeClassifier, criterion="entropy"),
    partial(RandomForestClassifier, 3, bootstrap=False, max_features=None),
]
parametrize_models = pytest.mark.parametrize("model", CLASSIFIERS + REGRESSORS)


def get_thresholds(model):
    tree = getattr(model, "estimators_", [model])[0].tree_
    return tree.threshold[tree.feature >= 0].tolist()


@parametrize_models
@pytest.mark.parametrize("x", [1.7e9 + np.arange(20), 1e-9 * np.arange(20), 1e-320 * np.arange(20)])
def test_close_values_are_separated(model, x):
    X = x[:, None]
    y = np.arange(20) // 10
    fitted = model().fit(X, y)
    assert len(get_thresholds(fitted)) == 1
    assert_array_equal(fitted.predict(X), y)


@parametrize_models
@pytest.mark.parametrize(
    ("low", "high"),
    [
        (1.0, np.nextafter(1.0, 2)),
        (np.nextafter(1.0, 0), 1.0),
        (1e308, 1.7e308),
        (-1.7e308, 1.7e308),
        (-0.0, 5e-324),
        (-5e-324, 0.0),
        (np.float32(1), np.nextafter(np.float32(1), 2)),
    ],
)
def test_threshold_lies_between_any_two_floats(model, low, high):
    X = np.array([[low], [high]])
    fitted = model().fit(X, [0, 1])
    assert float(low) <= get_thresholds(fitted)[0] < float(high)
    assert fitted.predict(X).tolist() == fitted.predict(X + 0.0).tolist() == [0, 1]


@pytest.mark.parametrize("model", REGRESSORS)
@pytest.mark.parametrize(("unit", "offset"), [(1e-9, 0), (1, 1e9), (1e-250, 0), (1e130, 0)])
def test_targets_of_any_size_are_predicted_exactly(model, unit, offset):
    X = np.arange(4.0)[:, None]
    y = np.array([0, 0, 1, 1]) * unit + offset
    fitted = model().fit(X, y)
    assert get_thresholds(fitted) == [1.5]
    assert_array_equal(fitted.predict(X), y)


@parametrize_models
def test_sampling_continues_past_constant_columns(model):
    X = np.zeros((40, 100))
    y = np.arange(40) % 2
    X[:, 63] = y
    assert_array_equal(model(max_features=1).fit(X, y).predict(X), y)


@parametrize_models
def test_threshold_is_midpoint_of_values_in_the_node(model):
    X = np.array([[0, 0], [0, 100], *[[1, x] for x in range(-3, 104)]], float)
    assert get_thresholds(model().fit(X, [0, 1] + [5] * 107)) == [0.5, 50]


@parametrize_models
def test_five_rows_in_a_million_are_separated(model):
    y = np.zeros(1_000_005, int)
    y[[5, 77, 500_000, 999_999, 1_000_004]] = 1
    assert model().fit(y[:, None], y).predict([[0], [1]]).tolist() == [0, 1]


@parametrize_models
def test_xor_is_fitted_despite_zero_root_gain(model):
    X = np.array([[0, 0], [0, 1], [1, 0], [1, 1]] * 50)
    assert_array_equal(model().fit(X, X[:, 0] ^ X[:, 1]).predict(X), X[:, 0] ^ X[:, 1])


@pytest.mark.parametrize("model", [DecisionTreeClassifier, DecisionTreeRegressor])
def test_depth_can_reach_the_row_count(model):
    X = np.arange(20000.0)[:, None]
    y = np.arange(20000) % 2
    fitted = pickle.loads(pickle.dumps(model().fit(X, y)))
    assert fitted.get_depth() == 19_999
    assert_array_equal(fitted.predict(X), y)
    deepest = fitted.tree_.compute_node_depths()[fitted.apply(X)].argmax()
    assert fitted.decision_path(X[[deepest]]).sum() == 20_000
    assert len(str(fitted.rules()).splitlines()) == 20_000
    explained = fitted.explain(X[[deepest]])
    assert str(explained).count("x0") == 19_999
    assert_allclose(explained.baseline + explained.contributions.sum(axis=1), explained.votes, atol=1e-9)
    assert_array_equal(fitted.to_sklearn().predict(X[::97]), y[::97])


@parametrize_models
def test_split_can_separate_only_missing_values(model):
    X = np.array([[5, 5, 5, np.nan, np.nan], [1, 3, 5, 2, 4]]).T
    y = [0, 0, 0, 1, 1]
    fitted = model().fit(X, y)
    assert get_thresholds(fitted) == [np.inf]
    assert fitted.predict([*X, [1e300, 0], [-1e300, 0]]).tolist() == [*y, 0, 0]


@pytest.mark.parametrize("larger", [0, 1])
def test_unseen_missing_values_go_to_the_larger_child(larger):
    y = np.array([0, larger, 1])
    assert DecisionTreeRegressor().fit([[0], [1], [2]], y).predict([[np.nan]]) == larger


@pytest.mark.parametrize("model", [*REGRESSORS, RandomForestRegressor, ExtraTreesRegressor])
def test_rows_without_weight_are_never_used(model):
    X = np.arange(100.0)[:, None]
    y = np.arange(100.0)
    weights = np.zeros(100)
    y[[20, 70]] = 7
    weights[[20, 70]] = 1
    assert_array_equal(model().fit(X, y, weights).predict(X), 7)


@pytest.mark.parametrize("model", [*CLASSIFIERS, *REGRESSORS, RandomForestRegressor])
@pytest.mark.parametrize("weights", [(1, 1e-18), (1e-200, 1e-290), (1e130, 1)])
def test_importances_are_valid_with_extreme_weights(model, weights):
    rng = np.random.default_rng(0)
    X = rng.random((500, 3))
    y = rng.integers(0, 3, 500)
    weights = rng.choice(weights, 500)
    fitted = model().fit(X, y, weights)
    assert (fitted.mdi_importances_ > 0).all()
    assert (fitted.feature_importances_ >= 0).all()
    assert fitted.mdi_importances_.sum() == pytest.approx(1)
    assert fitted.feature_importances_.sum() == pytest.approx(1)
    if not getattr(fitted, "bootstrap", False):
        assert_array_equal(fitted.predict(X), y)
    assert model().fit(X, np.ones(500), weights).feature_importances_.tolist() == [0, 0, 0]


@parametrize_models
def test_importances_are_zero_when_all_gains_are_zero(model):
    X = np.repeat(np.arange(9.0), 2)[:, None]
    assert model().fit(X, np.arange(18) % 2).feature_importances_.tolist() == [0]
