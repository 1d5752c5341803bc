"""A warm start learns new categories, and the earlier trees keep their predictions."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

import trees
from tests.serialization.models import FIXTURE_DIRECTORY
from trees import RandomForestClassifier, RandomForestRegressor, permutation_importance

FORESTS = ["RandomForestClassifier", "RandomForestRegressor", "ExtraTreesClassifier", "ExtraTreesRegressor"]


def make_store_table(store_ids, row_count, seed=0):
    """Return a table and targets that are the parity of the store id. Store names do not sort by id."""
    rng = np.random.default_rng(seed)
    stores = rng.choice(store_ids, row_count)
    names = [f"store {store * 7919 % 1009}" for store in stores]
    return pd.DataFrame({"store": names, "noise": rng.random(row_count)}), stores % 2


def make_ordered_table(categories, row_count=400):
    rng = np.random.default_rng(0)
    codes = rng.integers(-1, len(categories), row_count)
    sizes = pd.Categorical.from_codes(codes, categories, ordered=True)
    return pd.DataFrame({"size": sizes, "noise": rng.random(row_count)})


def predict_each_tree(estimators, X):
    return np.array([tree.predict(X) for tree in estimators])


@pytest.mark.parametrize("name", FORESTS)
@pytest.mark.parametrize(("first_count", "second_count"), [(4, 8), (6, 30), (30, 200), (63, 64), (100, 200)])
def test_new_trees_learn_new_categories(name, first_count, second_count, tmp_path):
    first_X, first_y = make_store_table(range(first_count), 60 * first_count)
    X, y = make_store_table(range(second_count), 4000, seed=1)
    forest = getattr(trees, name)(4, warm_start=True, max_features=None, random_state=0).fit(first_X, first_y)
    earlier_trees = list(forest.estimators_)
    expected = predict_each_tree(earlier_trees, X)

    forest.set_params(n_estimators=8).fit(X, y).save(tmp_path / "forest")

    assert_array_equal(predict_each_tree(earlier_trees, X), expected)
    for model in (forest, type(forest).load(tmp_path / "forest"), pickle.loads(pickle.dumps(forest))):
        predictions = predict_each_tree(model.estimators_, X)
        assert_array_equal(predictions[:4], expected)
        assert np.mean(predictions[4:].mean(axis=0).round() == y) > 0.99
        assert_array_equal(model.predict(X), forest.predict(X))


# The first forest knows 5 of the 220 stores that it predicts for.
@pytest.mark.filterwarnings("ignore:.*has a category that the model does not know")
@pytest.mark.parametrize("convert", [pl.from_pandas, pa.Table.from_pandas, lambda X: X.to_numpy()])
def test_repeated_warm_starts_on_each_container(convert):
    forest = RandomForestRegressor(warm_start=True, max_features=None, random_state=0)
    all_X = convert(make_store_table(range(220), 1000)[0])
    expected = np.empty((0, 1000))
    for batch_index, store_ids in enumerate([range(5), range(5, 100), range(3, 9), range(90, 220)]):
        X, y = make_store_table(store_ids, 3000, batch_index)
        forest.set_params(n_estimators=2 * batch_index + 2).fit(convert(X), y)
        predictions = predict_each_tree(forest.estimators_, all_X)
        assert_array_equal(predictions[:-2], expected)
        assert np.mean(forest[-1].predict(convert(X)).round() == y) > 0.99
        expected = predictions


def test_contributions_sum_to_the_prediction_with_both_categorical_split_types():
    X, y = make_store_table(range(150), 3000)
    forest = RandomForestRegressor(3, warm_start=True, random_state=0).fit(*make_store_table(range(6), 300))
    forest.set_params(n_estimators=6).fit(X, y)
    total = forest.shap_values(X[:200]).sum(axis=1) + forest.expected_value_
    assert total == pytest.approx(forest.predict(X[:200]))


@pytest.mark.parametrize("values", [["a", "b"], [0.5, 1.5], pd.to_datetime(["2020-01-01", "2024-01-01"])])
def test_column_that_had_only_missing_values_gets_a_type(values):
    rng = np.random.default_rng(0)
    y = rng.integers(0, 2, 300)
    X = pd.DataFrame({"late": pd.Series(values).take(y).to_numpy(), "noise": rng.random(300)})
    forest = RandomForestClassifier(3, warm_start=True, max_features=None, random_state=0)
    expected = predict_each_tree(forest.fit(X.assign(late=np.nan), y).estimators_, X)
    predictions = predict_each_tree(forest.set_params(n_estimators=6).fit(X, y).estimators_, X)
    assert_array_equal(predictions[:3], expected)
    assert (predictions[3:] == y).all()


@pytest.mark.parametrize("name", FORESTS)
@pytest.mark.parametrize("categories", [["XS", "S", "M", "L", "XL", "XXL"], ["XL", "XXL", "XXXL"]])
def test_new_ordered_categories_take_their_declared_positions(name, categories, tmp_path):
    first_X = make_ordered_table(["S", "L", "XL"])
    forest = getattr(trees, name)(4, warm_start=True, max_features=None, random_state=0)
    forest.fit(first_X, first_X["size"].cat.codes % 2)
    expected = predict_each_tree(forest.estimators_, first_X)
    X = make_ordered_table(categories)
    y = X["size"].cat.codes.to_numpy() % 2

    forest.set_params(n_estimators=8).fit(X, y).save(tmp_path / "forest")

    for model in (forest, type(forest).load(tmp_path / "forest")):
        assert_array_equal(predict_each_tree(model[:4], first_X), expected)
        assert np.mean(predict_each_tree(model[4:], X) == y) > 0.99


@pytest.mark.parametrize(
    "dtype", [str, pd.CategoricalDtype(["L", "M", "S"], True), pd.CategoricalDtype(["M"], True)]
)
def test_new_ordered_category_without_a_position_is_rejected(dtype):
    first_X = make_ordered_table(["S", "L"])
    forest = RandomForestClassifier(2, warm_start=True, random_state=0).fit(first_X, first_X["size"] == "S")
    expected = forest.predict_proba(first_X)
    X = first_X.assign(size=pd.Series(["M"] * len(first_X), dtype=dtype))
    y = X["noise"] > 0.5
    with pytest.raises(ValueError, match=r"'size' has the new category 'M'.*ordered categorical dtype"):
        forest.set_params(n_estimators=4).fit(X, y)
    assert_array_equal(forest.predict_proba(first_X), expected)
    X["size"] = pd.Categorical(X["size"].astype(str), ["S", "M", "L"], ordered=True)
    assert len(forest.fit(X, y)) == 4


def test_warm_start_on_the_same_rows_equals_a_single_fit():
    X, y = make_store_table(range(400), 1500)
    X["email"] = [f"user{row}@example.com" for row in range(len(X))]
    X["region"] = np.random.default_rng(1).choice(["north", "south"], len(X))
    expected = RandomForestRegressor(12, random_state=0).fit(X, y)
    forest = RandomForestRegressor(1, warm_start=True, random_state=0).fit(X, y)
    forest = pickle.loads(pickle.dumps(forest)).set_params(n_estimators=12).fit(X, y)
    assert_array_equal(forest.predict(X), expected.predict(X))
    assert_array_equal(forest.oob_prediction_, expected.oob_prediction_)
    assert permutation_importance(forest, X, y, n_repeats=1).oob


def test_warm_start_from_a_version_1_file():
    # The file's first tree was fitted with `late` missing, and its second tree with these rows.
    rows = np.arange(120)
    emails = [f"user{row}@example.com" for row in rows]
    X = pd.DataFrame({"email": emails, "plan": np.where(rows % 2, "plus", "basic"), "late": rows // 60 * 1.0})
    y = rows % 2 + 2 * X["late"]
    forest = RandomForestRegressor.load(FIXTURE_DIRECTORY / "warm_start.v1")
    assert_array_equal(predict_each_tree(forest, X), [rows % 2, y])
    with pytest.raises(ValueError, match=r"'late' .*'soon'"):
        forest.set_params(n_estimators=3).fit(X.assign(late="soon"), y)
    forest.fit(X, y)
    assert_array_equal(predict_each_tree(forest, X), [rows % 2, y, y])
    assert b"example.com" not in pickle.dumps(forest)
    assert permutation_importance(forest, X, y, n_repeats=1).oob
