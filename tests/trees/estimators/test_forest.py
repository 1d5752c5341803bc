"""Fitting, row sampling, out-of-bag results and warm starts of the forests."""

import pickle

import numpy as np
import pytest
import sklearn.ensemble
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import accuracy_score, r2_score

from tests.checks import predict_outputs
from tests.samples import dtypes, generators
from tests.trees import references
from trees import ExtraTreesClassifier, RandomForestClassifier, RandomForestRegressor
from trees.model.nodes import count_child_offset_bits

parametrize_forest_class = pytest.mark.parametrize(
    "forest_class", [RandomForestClassifier, RandomForestRegressor]
)


def make_data(forest_class, n_rows, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n_rows, 9))
    y = X[:, 0] * X[:, 1] + X[:, 2] + 0.5 * rng.standard_normal(n_rows)
    return X, np.digitize(y, [-1, 0.5]) if forest_class is RandomForestClassifier else y


def get_oob_predictions(model):
    return model.oob_decision_function_ if hasattr(model, "classes_") else model.oob_prediction_[:, None]


@parametrize_forest_class
@given(rng=generators, dtype=dtypes, n_trees=st.integers(1, 6), min_samples_leaf=st.sampled_from([1, 4, 200]))
def test_predictions_average_the_leaf_values(forest_class, rng, dtype, n_trees, min_samples_leaf):
    seed = int(rng.integers(1000))
    X, y = make_data(forest_class, 60, seed)
    rows = np.vstack([X, rng.standard_normal((150, 9))]).astype(dtype)
    model = forest_class(n_trees, min_samples_leaf=min_samples_leaf, random_state=seed).fit(rows[:60], y)
    targets = y[:, None] == model.classes_ if forest_class is RandomForestClassifier else y[:, None]
    counts = np.array([np.bincount(row_indices, minlength=60) for row_indices in model.estimators_samples_])
    tree_predictions = np.empty((n_trees, len(rows), targets.shape[1]))
    for tree_index, tree in enumerate(model.estimators_):
        for _, _, node_rows, sides in references.traverse_tree(tree.tree_, rows):
            if sides is None:
                training_rows = node_rows[node_rows < 60]
                tree_predictions[tree_index, node_rows] = np.average(
                    targets[training_rows], axis=0, weights=counts[tree_index, training_rows]
                )
        assert_allclose(predict_outputs(tree, rows), tree_predictions[tree_index], atol=1e-12)
    assert_allclose(predict_outputs(model, rows), tree_predictions.mean(axis=0), atol=1e-12)

    is_oob = (counts == 0)[..., None]
    is_scored = is_oob.any(axis=(0, 2))
    expected = (tree_predictions[:, :60] * is_oob).sum(axis=0)[is_scored] / is_oob.sum(axis=0)[is_scored]
    assert_allclose(get_oob_predictions(model)[is_scored], expected, atol=1e-12)
    assert np.isnan(get_oob_predictions(model)[~is_scored]).all()


@parametrize_forest_class
def test_rows_without_oob_trees_are_not_scored(forest_class):
    X, y = make_data(forest_class, 50)
    model = forest_class(2, random_state=0).fit(X, y + 1000)
    is_scored = ~np.isnan(get_oob_predictions(model)[:, 0])
    assert 0 < is_scored.sum() < 50
    if forest_class is RandomForestClassifier:
        expected = accuracy_score(y[is_scored], get_oob_predictions(model)[is_scored].argmax(axis=1))
    else:
        expected = r2_score(y[is_scored] + 1000, model.oob_prediction_[is_scored])
    assert model.oob_score_ == pytest.approx(expected)


@parametrize_forest_class
def test_results_do_not_depend_on_threads_or_batches(forest_class):
    X, y = make_data(forest_class, 5000)
    single_threaded, multithreaded = (
        forest_class(13, min_samples_leaf=2, n_jobs=n_jobs, random_state=1).fit(X, y) for n_jobs in (1, 4)
    )
    assert pickle.dumps(single_threaded._ensemble) == pickle.dumps(multithreaded._ensemble)
    assert_array_equal(get_oob_predictions(single_threaded), get_oob_predictions(multithreaded))
    assert single_threaded.oob_score_ == multithreaded.oob_score_
    assert_array_equal(predict_outputs(single_threaded, X), predict_outputs(multithreaded, X))
    assert_array_equal(predict_outputs(single_threaded, X[7:8]), predict_outputs(multithreaded, X)[7:8])
    assert not np.array_equal(
        predict_outputs(single_threaded, X),
        predict_outputs(forest_class(13, min_samples_leaf=2, random_state=2).fit(X, y), X),
    )


@parametrize_forest_class
def test_score_is_close_to_scikit_learn_and_to_oob_score(forest_class):
    X, y = make_data(forest_class, 4000)
    test_data = make_data(forest_class, 4000, seed=1)
    model = forest_class(60, max_features=3, random_state=0).fit(X, y)
    reference = getattr(sklearn.ensemble, forest_class.__name__)(60, max_features=3, random_state=0).fit(X, y)
    assert model.score(*test_data) == pytest.approx(reference.score(*test_data), abs=0.015)
    assert model.oob_score_ == pytest.approx(model.score(*test_data), abs=0.04)


@pytest.mark.parametrize(("n_trees", "min_samples_leaf"), [(1, 1), (4, 1), (31, 1), (20, 5)])
@pytest.mark.parametrize("n_classes", [1, 2, 3])
def test_early_stopping_of_votes_changes_no_prediction(n_trees, min_samples_leaf, n_classes):
    X, y = make_data(RandomForestClassifier, 4000)
    model = RandomForestClassifier(n_trees, min_samples_leaf=min_samples_leaf, random_state=0).fit(
        X[:500], y[:500] % n_classes
    )
    assert_array_equal(model.predict(X), model.predict_proba(X).argmax(axis=1))


def test_columns_are_sampled_uniformly():
    X = np.random.default_rng(0).random((30, 5))
    model = RandomForestRegressor(2000, max_features=1, max_depth=1, random_state=0).fit(X, X[:, 0])
    roots = [tree.tree_.feature[0] for tree in model]
    assert_allclose(np.bincount(roots), 400, atol=70)


@pytest.mark.parametrize(
    ("value", "count"), [("sqrt", 3), ("log2", 3), ("third", 4), (None, 10), (0.25, 2), (7, 7)]
)
def test_max_features_resolves_to_a_count(value, count):
    assert RandomForestRegressor(1, max_features=value).fit(np.eye(10), np.arange(10)).max_features_ == count


def test_oob_attributes_follow_the_oob_score_parameter():
    X, y = make_data(RandomForestClassifier, 100)
    model = RandomForestClassifier(50, random_state=0, oob_score=lambda y_true, y_pred: y_true.min()).fit(
        X, y + 40
    )
    assert model.oob_score_ == 40
    assert not hasattr(model.set_params(oob_score=False).fit(X, y), "oob_score_")
    assert not hasattr(model.set_params(oob_score="auto", bootstrap=False).fit(X, y), "oob_score_")
    with pytest.raises(ValueError, match="only available if bootstrap=True"):
        model.set_params(oob_score=True).fit(X, y)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n_estimators", 0),
        ("criterion", "squared_error"),
        ("max_depth", 0),
        ("max_depth", 2.5),
        ("min_samples_leaf", 1.0),
        ("max_features", 0),
        ("max_features", "auto"),
        ("max_leaf_nodes", 1),
        ("min_impurity_decrease", np.nan),
        ("bootstrap", "no"),
        ("oob_score", "yes"),
        ("n_jobs", 0),
        ("min_samples_split", 1),
        ("min_weight_fraction_leaf", 0.6),
        ("ccp_alpha", -1),
        ("max_samples", 0),
        ("class_weight", "even"),
        ("monotonic_cst", [1, 0]),
        ("categorical_features", "all"),
    ],
)
def test_invalid_parameter_error_names_the_parameter(name, value):
    with pytest.raises(ValueError, match=f"{name} must be"):
        RandomForestClassifier(**{name: value}).fit(np.eye(4), [0, 1, 0, 1])


def test_row_count_beyond_the_child_offset_range_raises():
    assert count_child_offset_bits(2**26, 63) == 27
    with pytest.raises(ValueError, match="the limit is 67,108,864"):
        count_child_offset_bits(2**26 + 1, 63)


@parametrize_forest_class
@pytest.mark.parametrize("n_outputs", [1, 2])
def test_oob_curve_is_the_score_of_each_smaller_forest(forest_class, n_outputs):
    X, y = make_data(forest_class, 300)
    y = y if n_outputs == 1 else np.column_stack([y, y[::-1] > 0])
    curve = forest_class(9, min_samples_leaf=3, random_state=0).fit(X, y).oob_curve_
    assert_allclose(
        curve,
        [forest_class(n, min_samples_leaf=3, random_state=0).fit(X, y).oob_score_ for n in range(1, 10)],
    )


@parametrize_forest_class
def test_warm_start_equals_one_fit_and_excludes_old_trees_from_oob_on_new_rows(forest_class):
    X, y = make_data(forest_class, 300)
    single_fit = forest_class(12, random_state=0).fit(X, y)
    warm_started = forest_class(5, random_state=0, warm_start=True).fit(X, y)
    warm_started.set_params(n_estimators=12).fit(X, y)
    assert_array_equal(predict_outputs(warm_started, X), predict_outputs(single_fit, X))
    assert_array_equal(warm_started.oob_curve_, single_fit.oob_curve_)
    warm_started.set_params(n_estimators=13).fit(X[::-1], y[::-1])
    assert np.isnan(warm_started.oob_curve_[:12]).all()
    assert_array_equal(
        np.isnan(get_oob_predictions(warm_started)[:, 0]),
        np.isin(range(300), warm_started.estimators_samples_[12]),
    )


def test_warm_start_rejects_different_classes():
    model = RandomForestClassifier(2, warm_start=True).fit(np.eye(3), [0, 1, 2])
    with pytest.raises(ValueError, match="same outputs and classes"):
        model.set_params(n_estimators=3).fit(np.eye(3), [0, 1, 3])


def test_weights_set_the_bootstrap_probabilities():
    X = np.arange(400.0)[:, None]
    y = np.tile([0, 0, 0, 1], 100)
    for parameters, weights, probabilities in [
        ({}, [1, 0, 3, 4] * 100, [1 / 8, 0, 3 / 8, 1 / 2]),
        ({"class_weight": {1: 5}}, [1, 2, 2, 1] * 100, [0.1, 0.2, 0.2, 0.5]),
        ({"class_weight": "balanced"}, None, [1 / 6, 1 / 6, 1 / 6, 1 / 2]),
    ]:
        model = RandomForestClassifier(10, max_samples=4000, random_state=0, **parameters).fit(X, y, weights)
        assert_allclose(
            np.bincount(np.ravel(model.estimators_samples_) % 4) / 40_000, probabilities, atol=0.01
        )


@pytest.mark.parametrize("forest_class", [RandomForestClassifier, ExtraTreesClassifier])
def test_balanced_subsample_balances_the_classes_of_each_tree(forest_class):
    X, y = make_data(RandomForestClassifier, 300)
    for tree in forest_class(3, class_weight="balanced_subsample").fit(X, y):
        assert_allclose(tree.tree_.value[0, 0], 1 / 3)


@pytest.mark.parametrize(
    ("weights", "message"),
    [([1, -1], "-1 to row 1"), ([np.nan, 1], r"\(NaN\) at row 0"), ([0, 0], "zero"), ([1], "shape")],
)
def test_invalid_sample_weight_raises(weights, message):
    with pytest.raises(ValueError, match=f"sample_weight .*{message}"):
        RandomForestRegressor().fit(np.eye(2), [0, 1], weights)
