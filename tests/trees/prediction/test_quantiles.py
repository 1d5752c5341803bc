"""Quantiles and prediction intervals of regression forests."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

from trees import ExtraTreesRegressor, RandomForestRegressor
from trees.prediction.quantiles import _sum_deviations


def make_skewed_data(n_rows, seed):
    """Return X and y. The noise is exponential, with five times the scale where column 0 exceeds 0.5."""
    rng = np.random.default_rng(seed)
    X = rng.random((n_rows, 3))
    return X, 3 * X[:, 1] + np.where(X[:, 0] > 0.5, 5, 1) * rng.exponential(size=n_rows)


@pytest.mark.parametrize(
    "settings",
    [{}, {"min_samples_leaf": 30}, {"max_depth": 2}, {"max_features": 3, "oob_score": False}],
    ids=str,
)
def test_quantiles_and_intervals_have_their_nominal_coverage(settings):
    model = RandomForestRegressor(60, random_state=0, **settings).fit(*make_skewed_data(5000, 0))
    X, y = make_skewed_data(8000, 1)
    quantiles = [0.01, 0.1, 0.5, 0.9, 0.99]
    predicted = model.predict_quantiles(X, quantiles)
    assert (np.diff(predicted) >= 0).all()
    assert_allclose((y[:, None] <= predicted).mean(axis=0), quantiles, atol=0.025)
    low, high = model.predict_interval(X)
    assert ((low <= y) & (y <= high)).mean() == pytest.approx(0.9, abs=0.025)
    assert (high - low)[X[:, 0] > 0.5].mean() > 1.5 * (high - low)[X[:, 0] < 0.5].mean()
    assert (high - predicted[:, 2]).mean() > 1.5 * (predicted[:, 2] - low).mean()


def make_marked_data(n_rows, seed):
    """Return X and y, whose noise is 40 times as large in the 5% of the rows that column 3 marks."""
    rng = np.random.default_rng(seed)
    X = np.column_stack([rng.random((n_rows, 3)), rng.random(n_rows) < 0.05])
    return X, 10 * X[:, :3].sum(axis=1) + np.where(X[:, 3], 2, 0.05) * rng.standard_normal(n_rows)


def test_intervals_follow_the_noise_of_a_marked_kind_of_row():
    model = RandomForestRegressor(60, random_state=0).fit(*make_marked_data(3000, 0))
    X, y = make_marked_data(6000, 1)
    is_marked = X[:, 3] == 1
    low, high = model.predict_interval(X)
    is_covered = (low <= y) & (y <= high)
    assert is_covered[is_marked].mean() > 0.8
    assert is_covered[~is_marked].mean() > 0.88
    assert (np.diff(model.predict_quantiles(X, np.linspace(0, 1, 9))) >= 0).all()
    assert_array_equal(model.predict_interval(scipy.sparse.csr_array(X[:7])), (low[:7], high[:7]))


def test_noise_model_keeps_categories_that_the_forest_drops(tmp_path):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.integers(2, size=3000), "sensor": rng.choice(list("abcdefgh"), 3000)})
    is_noisy = (X.sensor == "c").to_numpy()
    noise = rng.standard_normal((3000, 2)) * np.where(is_noisy[:, None], [5, 1], 1)
    y = 50 * X[["x"]].to_numpy() + noise
    model = RandomForestRegressor(40, max_depth=1, max_features=None, random_state=0).fit(X, y)
    model.save(tmp_path / "forest")
    low, high = RandomForestRegressor.load(tmp_path / "forest").predict_interval(X)
    assert_array_equal((low, high), model.predict_interval(X))
    is_covered = (low <= y) & (y <= high)
    assert_allclose([is_covered[is_noisy].mean(axis=0), is_covered[~is_noisy].mean(axis=0)], 0.9, atol=0.06)


def test_uniform_noise_gets_no_noise_model():
    rng = np.random.default_rng(0)
    rows = np.repeat(np.arange(500), 6)
    X = rng.random((500, 4))[rows]
    model = RandomForestRegressor(30, random_state=0).fit(X, rng.standard_normal(500)[rows])
    assert model._quantile_model.noise_model is None


@pytest.mark.parametrize("bootstrap", [True, False])
def test_quantiles_obey_monotonic_constraints(bootstrap, tmp_path):
    model = RandomForestRegressor(40, monotonic_cst=[1, 1, -1], bootstrap=bootstrap, random_state=0)
    model.fit(*make_skewed_data(1500, 0)).set_params(monotonic_cst=None).save(tmp_path / "forest")
    model = RandomForestRegressor.load(tmp_path / "forest")
    X, y = make_skewed_data(3000, 1)
    quantiles = [0, 0.1, 0.5, 0.9, 1]
    predicted = model.predict_quantiles(X, quantiles)
    assert_allclose((y[:, None] <= predicted).mean(axis=0), quantiles, atol=0.04 if bootstrap else 0.12)
    for step in np.diag([0.05, 0.05, -0.05]):
        assert (model.predict_quantiles(X + step, quantiles) >= predicted).all()


def test_quantiles_without_oob_rows_are_those_of_the_tree_predictions():
    X, y = make_skewed_data(300, 0)
    model = RandomForestRegressor(11, bootstrap=False).fit(X[:200], y[:200])
    tree_predictions = [tree.predict(X) for tree in model]
    assert_allclose(
        model.predict_quantiles(X, [0, 0.33, 1]), np.quantile(tree_predictions, [0, 0.33, 1], axis=0).T
    )
    with pytest.raises(ValueError, match="bootstrap=True"):
        ExtraTreesRegressor(2, bootstrap=False).fit(X, y).predict_interval(X)


def test_leaf_samples_are_drawn_in_proportion_to_weights():
    model = RandomForestRegressor(1000, bootstrap=False, random_state=0).fit(
        np.zeros((4, 1)), [1, 2, 3, 4], [1, 0, 6, 3]
    )
    assert model.predict_quantiles([[0]], [0.05, 0.15, 0.65, 0.75]).tolist() == [[1, 3, 3, 4]]


@pytest.mark.parametrize(("scale", "offset"), [(1e-250, 0), (1e130, 0), (1, 1e9), (0, 7)])
def test_intervals_are_equivariant_to_target_scale_and_offset(scale, offset):
    X, y = make_skewed_data(200, 0)
    y = np.rint(y * 16) / 16
    original, transformed = (
        RandomForestRegressor(8, random_state=0).fit(X, targets).predict_interval(X)
        for targets in (y, y * scale + offset)
    )
    assert_allclose(np.array(transformed) - offset, np.array(original) * scale, atol=1e-5 * scale)


def test_multi_output_quantiles_after_pickling_and_warm_start():
    X, y = make_skewed_data(300, 0)
    y = np.column_stack([y, 100 + y])
    single_fit = RandomForestRegressor(9, min_samples_leaf=3, random_state=0).fit(X, y)
    warm_started = RandomForestRegressor(4, min_samples_leaf=3, random_state=0, warm_start=True).fit(X, y)
    warm_started = pickle.loads(pickle.dumps(warm_started)).set_params(n_estimators=9).fit(X, y)
    assert_array_equal(warm_started.predict_interval(X), single_fit.predict_interval(X))
    assert_array_equal(warm_started.feature_importances_, single_fit.feature_importances_)
    assert_allclose(np.diff(single_fit.predict_quantiles(X, 0.3)), 100)
    assert single_fit.predict_quantiles(X[:0], [0.1, 0.2, 0.3]).shape == (0, 2, 3)


def test_invalid_quantiles_and_coverage_are_rejected():
    X, y = make_skewed_data(20, 0)
    model = RandomForestRegressor(3).fit(X, y)
    for quantiles in (90, [], [[0.5]], [np.nan], "median"):
        with pytest.raises(ValueError, match="quantiles must be"):
            model.predict_quantiles(X, quantiles)
    for coverage in (90, 1.0, [0.9]):
        with pytest.raises(ValueError, match="coverage must be"):
            model.predict_interval(X, coverage)


def test_sum_deviations_ignores_nan_padding():
    rng = np.random.default_rng(0)
    counts = rng.integers(1, 8, 50)
    samples = np.where(np.arange(7) < counts[:, None], rng.standard_normal((50, 7)), np.nan)
    expected = np.nansum(np.abs(samples - np.nanmean(samples, axis=1, keepdims=True)), axis=1)
    assert_allclose(
        _sum_deviations(samples), [expected * (np.pi / 2) ** 0.5, (counts**2 - counts) ** 0.5], atol=1e-12
    )
