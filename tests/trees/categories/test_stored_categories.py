"""Files and pickles of tree models hold only the categories that some split needs."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

import trees
from trees import (
    DecisionTreeClassifier,
    RandomForestClassifier,
    RandomForestRegressor,
    permutation_importance,
)

MODELS = [
    f"{family}{task}"
    for family in ("DecisionTree", "RandomForest", "ExtraTrees")
    for task in ("Classifier", "Regressor")
]


def make_customer_table(row_count=1200):
    rng = np.random.default_rng(0)
    stores = rng.integers(0, 300, row_count)
    X = pd.DataFrame(
        {
            "email": [f"user{row}@example.com" for row in range(row_count)],
            "store": [f"store {store}" for store in stores],
            "plan": rng.choice(["basic", "plus", "premium"], row_count),
            "age": rng.random(row_count),
        }
    )
    return X, ((stores % 2 + X["age"] + (X["plan"] == "plus")) > 1.4).to_numpy(int)


def serialize_model(model, directory):
    model.save(directory / "model")
    return (directory / "model").read_bytes() + pickle.dumps(model)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
def test_unused_column_is_not_stored(name, convert, tmp_path):
    X, y = make_customer_table()
    X = convert(X)
    model = getattr(trees, name)(random_state=0).fit(X, y)
    contents = serialize_model(model, tmp_path)
    assert b"example.com" not in contents
    assert b"premium" in contents
    loaded = type(model).load(tmp_path / "model")
    assert_array_equal(loaded.predict(X), model.predict(X))
    assert loaded.is_categorical_.tolist() == [True, True, True, False]


@pytest.mark.parametrize("name", ["RandomForestRegressor", "ExtraTreesRegressor"])
def test_dropping_categories_changes_no_result(name, monkeypatch):
    X, y = make_customer_table()
    settings = {"n_estimators": 3, "bootstrap": True, "max_samples": 0.6, "random_state": 0}
    forest = getattr(trees, name)(**settings).fit(X, y)
    monkeypatch.setattr(
        "trees.estimators.base.drop_unused_categories", lambda schema, ensemble: (schema, ensemble)
    )
    expected = getattr(trees, name)(**settings).fit(X, y)
    assert 0 < forest._schema.count_categories()[1] < expected._schema.count_categories()[1]
    assert_array_equal(forest.predict(X), expected.predict(X))
    assert_array_equal(forest.shap_values(X[:50]), expected.shap_values(X[:50]))
    assert_array_equal(
        permutation_importance(forest, X, y, oob=True, random_state=0).importances,
        permutation_importance(expected, X, y, oob=True, random_state=0).importances,
    )


def test_repeated_ids_do_not_cause_the_unique_ones_to_be_stored(tmp_path):
    X, y = make_customer_table()
    X.loc[:19, "email"] = [f"repeat{row // 2}@example.org" for row in range(20)]
    y[:20] = np.arange(20) // 2 % 2
    forest = RandomForestClassifier(random_state=0).fit(X, y)
    assert forest.mdi_importances_[0] > 0
    contents = serialize_model(forest, tmp_path)
    assert b"example.org" in contents
    assert b"example.com" not in contents
    assert_array_equal(forest.predict_proba(X[20:]), forest.predict_proba(X[20:].assign(email=None)))


def test_loaded_forest_recognizes_its_training_rows(tmp_path):
    X, y = make_customer_table()
    RandomForestRegressor(10, random_state=0).fit(X[:900], y[:900]).save(tmp_path / "model")
    forest = RandomForestRegressor.load(tmp_path / "model")
    rows = np.random.default_rng(0).permutation(900)[:400]
    assert permutation_importance(forest, X.iloc[rows], y[rows], n_repeats=1).oob
    assert not permutation_importance(forest, X[900:], y[900:], n_repeats=1).oob


@pytest.mark.parametrize("is_ordered", [False, True])
def test_unused_column_with_few_categories_is_not_stored(is_ordered, tmp_path):
    X, _ = make_customer_table()
    X["plan"] = pd.Categorical(X["plan"], ordered=is_ordered)
    y = X["age"] > 0.5
    tree = DecisionTreeClassifier().fit(X, y)
    assert b"premium" not in serialize_model(tree, tmp_path)
    assert DecisionTreeClassifier.load(tmp_path / "model").score(X, y) == 1
    forest = RandomForestClassifier(3, max_features=None).fit(X, y)
    assert "unused" in str(forest.explain(X[:1]))


def test_dropped_category_does_not_match_another_spelling():
    stores = np.repeat(np.arange(100), 20)
    X = pd.DataFrame({"store": [f"store {store}" for store in stores] + ["STORE 0", "STORE 1"]})
    weights = np.r_[np.ones(len(stores)), 0, 0]
    tree = DecisionTreeClassifier().fit(X, np.r_[stores % 2, 0, 0], weights)
    predictions = tree.predict(pd.DataFrame({"store": ["store 0", "store 1", "STORE 0", "STORE 1", None]}))
    assert predictions[:2].tolist() == [0, 1]
    assert predictions[2] == predictions[3] == predictions[4]
