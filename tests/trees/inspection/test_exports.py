"""`to_pandas` and `to_shap` of explanations and rules."""

import io
import pickle

import matplotlib
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from matplotlib import pyplot
from numpy.testing import assert_allclose, assert_array_equal

from trees import DecisionTreeClassifier, DecisionTreeRegressor, RandomForestClassifier, RandomForestRegressor


@pytest.fixture(scope="module")
def fitted():
    """Return a table with each kind of column, and a binary classifier."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "size": rng.random(200),
            "city": rng.choice(np.array(["Oslo", "Rome", None]), 200),
            "day": pd.date_range("2024-01-01", periods=200),
            "is_new": rng.random(200) < 0.5,
            "price": [f"${index},000.50" for index in range(1, 201)],
        }
    )
    y = (X["size"] > 0.5) & (X["city"] == "Oslo")
    return X, RandomForestClassifier(5, random_state=0).fit(X, y)


@pytest.mark.parametrize(
    "convert", [pd.DataFrame.copy, pl.from_pandas, pa.table, lambda X: X.to_dict("records")]
)
def test_shap_explanation_has_the_columns_and_values_of_the_table(fitted, convert):
    X, forest = fitted
    rows = X[:3].assign(city=["Oslo", "unseen", None], note=["a", "b", "c"]).iloc[:, ::-1]
    explanation = pickle.loads(pickle.dumps(forest.explain(convert(rows))))
    result = explanation.to_shap()
    assert result.feature_names == list(rows.columns)
    assert_array_equal(result.values, forest.shap_values(rows)[:, :, 1])
    assert_allclose(
        result.base_values + result.values.sum(axis=1), forest.predict_proba(rows)[:, 1], atol=1e-12
    )
    expected = ["b", 2000.5, X["is_new"][1], X["day"][1], "unseen", X["size"][1]]
    assert list(map(str, result.display_data[1])) == list(map(str, expected))
    assert isinstance(result.data[1, 2], bool)
    assert result.data[:, 4].tolist() == ["Oslo", "unseen", "missing"]
    assert result.data[1, 3] == pytest.approx(2024 + 1 / 366, abs=0.003)
    assert explanation[::-2].to_shap().data[:, 0].tolist() == ["c", "a"]


def test_later_changes_to_the_table_do_not_affect_the_values(fitted):
    X, forest = fitted
    frame = X[:1].assign(city="Oslo")
    cells = frame.to_numpy()
    explanations = forest.explain(frame), forest.explain(cells)
    frame.loc[0, "city"] = cells[0, 1] = "Rome"
    assert [explanation.to_shap().data[0, 1] for explanation in explanations] == ["Oslo", "Oslo"]


def test_shap_draws_its_plots(fitted):
    import shap

    X, forest = fitted
    result = forest.explain(X[:30]).to_shap()
    matplotlib.use("Agg")
    try:
        shap.plots.waterfall(result[int(np.argmax(X["city"] == "Oslo"))], show=False)
        assert any("Oslo" in label.get_text() for label in pyplot.gcf().axes[0].get_yticklabels())
        pyplot.figure()
        shap.plots.bar(result[0], show=False)
        pyplot.figure()
        shap.plots.beeswarm(result, show=False)
        pyplot.gcf().savefig(io.BytesIO(), format="svg")
        for name in ("city", "day"):
            shap.plots.scatter(result[:, name], color=result, show=False)
    finally:
        pyplot.close("all")


def test_three_classes_keep_a_class_axis_unless_a_label_is_given():
    X = np.random.default_rng(0).random((100, 2))
    forest = RandomForestClassifier(5, random_state=0).fit(
        X, np.array(list("abc"))[(3 * X[:, 0]).astype(int)]
    )
    result = forest.explain(X).to_shap()
    assert_allclose(result.base_values + result.values.sum(axis=1), forest.predict_proba(X), atol=1e-12)
    assert_array_equal(result.data, X, strict=True)
    assert_array_equal(forest.explain(X, label="c").to_shap().values, result[:, :, "c"].values)
    frame = forest.explain(X).to_pandas()
    assert_array_equal(frame["label"].groupby("row").first(), forest.predict(X))
    assert_array_equal(frame["contribution"][7], result.values[7, :, forest.predict_proba(X)[7].argmax()])


def test_output_selects_among_several_regression_outputs():
    X = np.random.default_rng(0).integers(3, size=(50, 2))
    forest = RandomForestRegressor(3, categorical_features=[0], random_state=0).fit(X, X * 10.0)
    explanation = forest.explain(scipy.sparse.coo_array(X))
    result = explanation.to_shap(output=1)
    assert_allclose(result.base_values + result.values.sum(axis=1), forest.predict(X)[:, 1], atol=1e-12)
    assert_array_equal(result.data, X)
    assert_array_equal(explanation.to_pandas(output=1)["contribution"].unstack(), result.values)
    with pytest.raises(ValueError, match="output must be an integer from 0 to 1"):
        explanation.to_pandas(output=2)


def test_explanation_frame_has_a_row_for_each_cell(fitted):
    X, forest = fitted
    frame = forest.explain(X)[5:7].to_pandas()
    assert frame.index.tolist() == [(row, name) for row in (5, 6) for name in X]
    contribution = forest.shap_values(X[6:7])[0, 2, 1]
    assert frame.loc[6, "day"].to_dict() == {
        "value": X["day"][6],
        "contribution": contribution,
        "label": True,
    }
    assert forest.explain(X[:0]).to_pandas().empty


def test_rule_frame_has_a_row_for_each_rule():
    X = [[0]] * 4 + [[1]]
    frame = DecisionTreeClassifier().fit(X, list("nnnyy")).rules().to_pandas()
    assert frame.iloc[0].to_dict() == {
        "conditions": "x0 <= 0.5",
        "prediction": "n",
        "label": "y",
        "probability": 0.25,
        "n_rows": 4,
        "node": 1,
    }
    frame = DecisionTreeRegressor().fit(X, [1, 1, 1, 1, 5]).rules().to_pandas()
    assert frame.to_numpy().tolist() == [["x0 <= 0.5", 1, 4, 1], ["x0 > 0.5", 5, 1, 2]]


def test_rule_frame_has_complete_sets_of_categories():
    stores = np.arange(2000) % 40
    X = pd.DataFrame({"store": [f"s{store}" for store in stores]})
    rules = DecisionTreeClassifier().fit(X, stores % 2).rules()
    for rule, text in zip(rules, rules.to_pandas()["conditions"], strict=True):
        assert text == f"store in {{{', '.join(map(repr, rule.conditions[0].levels))}}}"
        assert "and 8 more" in repr(rule)
