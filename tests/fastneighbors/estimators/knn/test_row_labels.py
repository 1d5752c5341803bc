"""KNN explanations identify training rows by their pandas index labels."""

import enum
import html

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from sklearn.model_selection import train_test_split

from fastneighbors import KNNClassifier, KNNRegressor

N_ROWS = 40
INDEXES = {
    "integers": pd.Index(2**62 + np.arange(N_ROWS)),
    "range": pd.RangeIndex(500, 500 + N_ROWS),
    "nullable integers": pd.Index([None, *range(2**62, 2**62 + N_ROWS - 1)], dtype="Int64"),
    "floats": pd.Index(np.arange(N_ROWS) + 0.123456789),
    "markup": pd.Index([f"<b>{number}</b>" for number in range(N_ROWS)]),
    "dates": pd.date_range("2020-01-01", periods=N_ROWS, unit="ns"),
    "zoned dates": pd.date_range("2020-01-01", periods=N_ROWS, tz="Asia/Tokyo"),
    "periods": pd.period_range("2020-01", periods=N_ROWS, freq="M"),
    "intervals": pd.interval_range(0, N_ROWS),
    "categories": pd.CategoricalIndex(list("ab") * (N_ROWS // 2)),
    "tuples": pd.MultiIndex.from_product([["north", "south"], range(N_ROWS // 2)]),
}


def make_table(index):
    return pd.DataFrame({"x": np.arange(len(index), dtype=float)}, index)


@pytest.mark.parametrize("estimator_class", [KNNClassifier, KNNRegressor])
def test_labels_after_train_test_split_select_the_neighbors(estimator_class):
    X = pd.DataFrame(np.random.default_rng(0).random((200, 2)))
    y = (X[0] > 0.5).astype(int)
    X_train, X_test, y_train, _ = train_test_split(X, y, random_state=0)
    explanation = estimator_class(3).fit(X_train, y_train).explain(X_test)
    frame = explanation.to_pandas()
    assert_array_equal(explanation.row_labels, X_train.index.to_numpy()[explanation.rows])
    assert_array_equal(X.loc[frame["row"]], X_train.iloc[frame["position"]])
    title, _, *lines = repr(explanation[4]).splitlines()
    assert title.startswith(f"Query {X_test.index[4]}:")
    assert [int(line.split()[0]) for line in lines] == explanation.row_labels[4].tolist()


@pytest.mark.parametrize("index_name", INDEXES)
def test_labels_survive_zero_weights_partial_fit_and_a_reload(index_name, tmp_path):
    X = make_table(INDEXES[index_name])
    weights = np.arange(N_ROWS) % 3 != 1
    model = KNNRegressor(1, "uniform", "standard")
    for batch in (slice(0, 8), slice(8, 38), slice(38, 40)):
        model.partial_fit(X.iloc[batch], X["x"].iloc[batch], sample_weight=weights[batch])
        model.save(tmp_path / "model")
        model = KNNRegressor.load(tmp_path / "model")
    explanation = model.explain(X[weights])
    assert list(map(str, explanation.to_pandas()["row"])) == list(map(str, X.index[weights]))
    assert str(X.index[2]) in repr(explanation).split("\n\n")[1].splitlines()[2]
    assert f">{html.escape(str(X.index[2]))}</td>" in explanation._repr_html_()
    assert "<b>" not in explanation._repr_html_()


def test_batches_with_different_label_types_keep_each_label():
    model = KNNRegressor(1, "uniform", None).fit(pl.DataFrame({"x": [0.0, 1.0]}), [0, 1])
    expected = [0, 1, 2**62 + 1, 0.5, pd.Timestamp("2020-01-01").as_unit("ns"), "a"]
    for position in range(2, 6):
        model.partial_fit(pd.DataFrame({"x": [position]}, [expected[position]]), [position])
    model.partial_fit([[6.0]], [6])
    assert model.explain(np.arange(7)[:, None]).row_labels.ravel().tolist() == [*expected, 6]


def test_labels_follow_rows_that_fit_shuffled():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.integers(0, 2, (3000, 2)))
    y = (rng.random(3000) < np.where(X[0], 0.9, 0.2)).astype(int)
    order = np.argsort(y, kind="stable")
    model = KNNClassifier(scale=None).fit(X.iloc[order], y[order])
    explanation = model.explain(X[:20])
    assert model._state.positions is not None
    assert_array_equal(explanation.row_labels, order[explanation.rows])


def test_label_type_that_a_file_cannot_hold_is_saved_as_text(tmp_path):
    X = make_table(pd.Index(list(enum.Enum("Color", "RED BLUE"))))
    KNNRegressor(1).fit(X, [0, 1]).save(tmp_path / "model")
    row_labels = KNNRegressor.load(tmp_path / "model").explain(X).row_labels
    assert row_labels.ravel().tolist() == ["Color.RED", "Color.BLUE"]
