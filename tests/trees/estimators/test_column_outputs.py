"""Results follow the columns of the table that was passed, and an export reads that table the same way."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sklearn.ensemble
import sklearn.tree
from numpy.testing import assert_array_equal
from sklearn.utils import get_tags

import trees

MODELS = [
    f"{model_type}{task}"
    for model_type in ("DecisionTree", "RandomForest", "ExtraTrees")
    for task in ("Classifier", "Regressor")
]


def make_table():
    X = pd.DataFrame(np.random.default_rng(0).random((80, 3), np.float32), columns=["a", "b", "c"])
    return X, (X["a"] + 0.3 * X["b"] > 0.6).to_numpy(int)


def make_sklearn_model(name):
    return getattr(sklearn.tree if name.startswith("Decision") else sklearn.ensemble, name)(random_state=0)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
def test_contributions_follow_reordered_and_extra_columns(name, convert):
    X, y = make_table()
    model = getattr(trees, name)(random_state=0).fit(X, y)
    in_training_order = model.shap_values(X[:5])
    expected = np.insert(in_training_order[:, [2, 0, 1]], 1, 0, axis=1)
    reordered = convert(X[:5].assign(extra="text")[["c", "extra", "a", "b"]])
    assert_array_equal(model.shap_values(reordered), expected)
    assert_array_equal(model.explain(reordered).contributions, expected)
    assert_array_equal(model.explain(reordered)[1:3].contributions, expected[1:3])
    assert str(model.explain(reordered)) == str(model.explain(X[:5]))


def test_contributions_of_several_outputs_follow_integer_labels():
    X, y = make_table()
    X.columns = [10, 20, 30]
    model = trees.DecisionTreeClassifier(random_state=0).fit(X, np.c_[y, X[30] > 0.5])
    for output, expected in zip(model.shap_values(X[[30, 10, 20]]), model.shap_values(X), strict=True):
        assert_array_equal(output, expected[:, [2, 0, 1]])


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    "values",
    [
        pd.Categorical([30, 10], [30, 20, 10], ordered=True),
        pd.Categorical(["low", "high"], ["low", "high"], ordered=True),
        pd.to_datetime(["2020-01-01", "2024-01-01"]),
        pd.to_timedelta([1, 2], "D"),
        ["2020-01-01", "2024-01-01"],
        ["$1,200.50", "$3,400.25"],
    ],
)
def test_export_rejects_columns_that_need_an_encoding(name, values):
    X, y = make_table()
    X["encoded"] = pd.Series(values).take(y).array
    model = getattr(trees, name)(random_state=0)
    with pytest.raises(ValueError, match=r"column 'encoded' holds .* Encode the column as numbers"):
        model.fit(X, y).to_sklearn()
    X["encoded"] = pd.factorize(X["encoded"])[0]
    assert model.fit(X, y).to_sklearn().predict(X) == pytest.approx(model.predict(X))


def test_export_never_reads_named_columns_by_position():
    X, y = make_table()
    X["flag"] = X["c"] > 0.5
    model = trees.RandomForestClassifier(5, random_state=0).fit(X, y)
    assert_array_equal(model.to_sklearn().predict(X), model.predict(X))
    with pytest.raises(ValueError, match="same order"):
        model.to_sklearn().predict(X[["b", "a", "c", "flag"]])
    X.columns = ["a", 1, "c", "flag"]
    with pytest.raises(ValueError, match=r"X.columns.astype\(str\)"):
        model.fit(X, y).to_sklearn()
    X.columns = X.columns.astype(str)
    assert_array_equal(model.fit(X, y).to_sklearn().predict(X), model.predict(X))


@pytest.mark.parametrize("name", MODELS)
def test_tags_and_metadata_routing_agree_with_scikit_learn(name):
    model = getattr(trees, name)()
    reference = make_sklearn_model(name)
    assert get_tags(model).classifier_tags == get_tags(reference).classifier_tags
    # Only the forests take `groups`, which scikit-learn's do not.
    routing = (
        str(model.get_metadata_routing()).replace("'groups': True, ", "").replace(", 'groups': True", "")
    )
    assert routing == str(reference.get_metadata_routing())


@pytest.mark.parametrize("dtype", ["category", pd.CategoricalDtype([30, 10, 20], ordered=True), str])
def test_categorical_features_none_reads_numeric_categories_as_numbers(dtype):
    X = pd.DataFrame({"code": [10, 20, 30] * 10})
    y = np.tile([0.0, 5.0, 1.0], 10)
    X = X.astype(dtype)
    model = trees.DecisionTreeRegressor(max_depth=1, categorical_features=None).fit(X, y)
    reference = make_sklearn_model("DecisionTreeRegressor").set_params(max_depth=1).fit(X, y)
    assert model.is_categorical_ is None
    assert_array_equal(model.tree_.threshold, reference.tree_.threshold)
    assert model.predict(X) == pytest.approx(reference.predict(X))


@pytest.mark.parametrize("name", MODELS)
def test_categorical_features_none_rejects_text(name):
    X, y = make_table()
    X["color"] = np.where(y, "red", "blue")
    model = getattr(trees, name)(categorical_features=None)
    with pytest.raises(ValueError, match=r"'color' .*'red'.* Pass categorical_features='from_dtype'"):
        model.fit(X, y)
    assert model.set_params(categorical_features="from_dtype").fit(X, y).is_categorical_[-1]
