"""The scaling of numbers, and the encoding of categories and missing values."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.neighbors import KNeighborsRegressor

from fastneighbors import KNNClassifier, KNNRegressor
from tests import naive
from tests.fastneighbors.estimators.knn.tables import make_mixed_table


def test_mixed_table_gives_equal_predictions_in_every_data_frame_library():
    model = KNNClassifier().fit(*make_mixed_table(600))
    X_test, y_test = make_mixed_table(300, seed=1)
    assert model.score(X_test, y_test) > 0.97
    for converted in (pl.from_pandas(X_test), pa.Table.from_pandas(X_test), X_test[X_test.columns[::-1]]):
        assert_array_equal(model.predict_proba(converted), model.predict_proba(X_test))
    with pytest.warns(UserWarning, match="column 'color' has a category"):
        unseen_predictions = model.predict(X_test.assign(color="pink"))
    assert_array_equal(unseen_predictions, model.predict(X_test.assign(color=None)))
    with pytest.raises(ValueError, match=r"column 'size' holds the text 'large'"):
        model.predict(X_test.assign(size="large"))


@pytest.mark.parametrize("n_categories", [2, 3, 16, 5000])
def test_categories_are_unordered_and_take_at_most_16_coordinates(n_categories):
    X = np.arange(n_categories)[:, None]
    model = KNNRegressor(1, "uniform", "standard", categorical_features=[0]).fit(X, X[:, 0])
    distances, positions = model.kneighbors(X[:20], n_categories)
    assert_array_equal(positions[:, 0], X[:20, 0])
    assert model._state.transformer.n_output_columns <= 16
    assert np.mean(distances[:, 1:] ** 2) == pytest.approx(2, rel=0.05)
    if n_categories <= 16:
        assert_allclose(distances[:, 1:], np.sqrt(2))
    else:
        assert abs(np.corrcoef(distances[17], positions[17])[0, 1]) < 0.05


def test_ordered_categories_keep_their_order():
    X = pd.DataFrame({"size": pd.Categorical(["S", "XL", "L", "M"], ["S", "M", "L", "XL"], ordered=True)})
    assert KNNRegressor(1).fit(X, [0, 3, 2, 1]).kneighbors(X[:1], 4)[1].tolist() == [[0, 3, 2, 1]]


@pytest.mark.parametrize("values", [[1, 2, 10, 30], ["1", "2", "10", "30"]])
def test_categorical_features_none_reads_numeric_categories_as_scikit_learn_does(values):
    X = pd.DataFrame({"size": pd.Categorical(values)})
    y = [0, 1, 2, 3]
    model = KNNRegressor(2, "uniform", None, categorical_features=None)
    model.fit(X[:2], y[:2]).partial_fit(X[2:], y[2:])
    assert_allclose(model.kneighbors(X), KNeighborsRegressor(2).fit(X, y).kneighbors(X))


def test_missing_value_is_imputed_by_the_mean_if_training_had_none():
    assert KNNRegressor(1, scale=None).fit([[0], [4], [11]], [1, 2, 3]).predict([[np.nan]]) == [2]


def test_constant_column_is_not_used():
    X = np.column_stack([np.arange(20.0), np.ones(20)])
    assert KNNRegressor(scale="standard").fit(X, X[:, 0])._get_used_columns().tolist() == [True, False]


@pytest.mark.parametrize("n_rows", [100, 100_000])
def test_standardization_matches_numpy(n_rows):
    values = np.sort(np.random.default_rng(0).standard_normal((n_rows, 3)), axis=0)
    X = np.column_stack([values * [1e-200, 1, 1e100] + [0, 1000, 0], np.full(n_rows, 0.1)])
    z_scores = (values - values.mean(axis=0)) / values.std(axis=0)
    expected_distances, expected_positions = naive.find_neighbors(z_scores, z_scores[:5], 3)
    distances, positions = KNNRegressor(3, scale="standard").fit(X, values[:, 0]).kneighbors(X[:5])
    assert_allclose(distances, expected_distances, atol=1e-9)
    assert_array_equal(positions, expected_positions)


def test_whitening_gives_mahalanobis_distances():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((400, 1)) + 0.01 * rng.standard_normal((400, 3))
    y = X[:, 0] > X[:, 1]
    model = KNNClassifier(scale="whiten").fit(X, y)
    assert_allclose(
        model.kneighbors(X[:9], 5)[0], naive.find_neighbors(X, X[:9], 5, "mahalanobis")[0], atol=1e-8
    )
    assert KNNClassifier().fit(X, y).scale_ == "whiten"
