"""SHAP values, compared with their definition and with the shap library."""

import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from tests.samples import generators, make_mixed_rows
from tests.trees import references
from trees import DecisionTreeClassifier, DecisionTreeRegressor, RandomForestClassifier, RandomForestRegressor

with warnings.catch_warnings(action="ignore"):  # shap calls deprecated matplotlib functions on import.
    import shap


@pytest.mark.parametrize("forest_class", [RandomForestClassifier, RandomForestRegressor])
@pytest.mark.parametrize("has_categories", [False, True])
@settings(max_examples=6)
@given(rng=generators, min_samples_leaf=st.sampled_from([1, 6, 200]))
def test_shap_values_match_the_shapley_definition(forest_class, has_categories, rng, min_samples_leaf):
    X, y, category_options = make_mixed_rows(rng, 150, has_categories)
    y = np.digitize(y, [-1, 1]) if forest_class is RandomForestClassifier else y
    model = forest_class(
        2, max_depth=6, min_samples_leaf=min_samples_leaf, random_state=0, **category_options
    ).fit(X[:110], y[:110])
    expected = np.mean([references.compute_shapley_values(tree.tree_, X[100:]) for tree in model], axis=0)
    assert_allclose(model.shap_values(X[100:]), expected.squeeze(), atol=1e-12)
    assert_allclose(model.expected_value_, np.mean([tree.tree_.value[0] for tree in model], axis=0).squeeze())


@pytest.mark.filterwarnings("ignore:::shap")
@pytest.mark.parametrize(
    ("model", "make_target"),
    [
        (RandomForestClassifier(3), lambda y: y > 0),
        (DecisionTreeClassifier(), lambda y: np.digitize(y, [-1, 0, 1])),
        (RandomForestRegressor(3), lambda y: y),
        (DecisionTreeRegressor(), lambda y: np.column_stack([y, y**2])),
    ],
)
def test_shap_values_match_the_shap_library(model, make_target):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((1500, 30)).round(3).astype(np.float32).astype(np.float64)
    y = make_target(X[:, 0] * X[:, 1] + rng.standard_normal(1500))
    X[rng.random(X.shape) < 0.05] = np.nan
    explainer = shap.TreeExplainer(model.set_params(random_state=0).fit(X[:1450], y[:1450]).to_sklearn())
    assert_allclose(model.shap_values(X[1440:]), explainer.shap_values(X[1440:]), atol=1e-9)
    assert_allclose(model.expected_value_, explainer.expected_value, atol=1e-12)


def test_shap_values_sum_to_the_prediction_in_a_deep_tree():
    X = np.eye(300)
    y = 1e9 + np.arange(300) ** 2
    model = DecisionTreeRegressor().fit(X, y, np.where(np.arange(300) % 3, 1, 1e-18))
    assert model.get_depth() == 299
    assert_allclose(
        model.expected_value_ + model.shap_values(X[::10]).sum(axis=1), y[::10], atol=1e-5, rtol=0
    )


def test_shap_values_do_not_depend_on_threads_batches_or_chunks(monkeypatch):
    X, y, category_options = make_mixed_rows(np.random.default_rng(0), 700, True)
    model = RandomForestClassifier(7, n_jobs=1, random_state=0, **category_options).fit(X, y > 0)
    expected = model.shap_values(X)
    monkeypatch.setattr("trees.inspection.tree_shap._ELEMENTS_PER_YIELD", 1)
    assert_array_equal(model.set_params(n_jobs=4).shap_values(X), expected)
    assert_array_equal(model.shap_values(X[555:556]), expected[555:556])
    assert model.shap_values(X[:0]).shape == (0, 4, 2)
