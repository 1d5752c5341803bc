"""Columns match by label, whatever the type of the labels."""

import datetime as dt
import enum
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from fastneighbors import KNeighborsClassifier, KNNClassifier, NearestNeighbors, NeighborIndex
from trees import DecisionTreeClassifier, RandomForestClassifier, permutation_importance

X = np.random.default_rng(0).normal(size=(60, 3)) * [1, 2, 3]
y = (X[:, 0] > 0).astype(int)
ORDER = [2, 0, 1]


class Color(enum.Enum):
    RED = 1
    GREEN = 2
    BLUE = 3


LABELS = {
    "tuples": pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)]),
    "floats": [0.5, 1.5, np.nan],
    "timestamps": pd.date_range("2024-01-01", periods=3),
    "zoned timestamps": pd.date_range("2024-01-01", periods=3, tz="Europe/Paris"),
    "dates": [dt.date(2024, 1, day) for day in (1, 2, 3)],
    "periods": pd.period_range("2024-01", periods=3, freq="M"),
    "intervals": pd.interval_range(0, 3),
    "integers": [101, 102, 103],
    "mixed": ["a", frozenset([1]), 2.5],
    "enum members": list(Color),
}
each_label_type = pytest.mark.parametrize("labels", LABELS.values(), ids=LABELS)


def query_ids(training_labels, labels, order):
    index = NeighborIndex(pd.DataFrame(X, columns=training_labels))
    return index.query(pd.DataFrame(X[:, order], columns=labels), 1)[1][:, 0]


@each_label_type
@pytest.mark.parametrize(
    "model",
    [DecisionTreeClassifier(), RandomForestClassifier(5), KNNClassifier(3), KNeighborsClassifier(3)],
    ids=lambda model: type(model).__name__,
)
def test_reordered_columns_match_after_save_and_pickle(model, labels, tmp_path):
    frame = pd.DataFrame(X, columns=labels)
    model = clone(model).fit(frame, y)
    model.save(tmp_path / "model")
    for each in (model, type(model).load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert_array_equal(each.predict_proba(frame.iloc[:, ORDER]), model.predict_proba(X))
        with pytest.raises(ValueError, match="lacks columns"):
            each.predict(frame.iloc[:, [2, 0]])


@pytest.mark.parametrize(
    ("training_labels", "labels"),
    [
        ([101, 102, 103], ["103", "101", "102"]),
        (["101", "102", "103"], [103, 101, 102]),
        ([0, 1, 2], ["2", "0", "1"]),
        ([0.1, 0.2, 3.0], ["3.0", "0.1", "0.2"]),
        ([0.1, 0.2, 3.0], ["3", "0.1", "0.2"]),
        ([0.1, 0.2, 0.3], np.float32([0.3, 0.1, 0.2])),
        (LABELS["timestamps"], ["2024-01-03", "2024-01-01", "2024-01-02 00:00:00"]),
        (LABELS["dates"], LABELS["timestamps"][ORDER]),
        (["age", "Net Income", "caf\xe9"], ["cafe\u0301", "\ufeffAge", " net\xa0income "]),
        (["a", "A", "b"], ["B", "a", "A"]),
    ],
)
def test_labels_match_after_normalization(training_labels, labels):
    assert_array_equal(query_ids(training_labels, labels, ORDER), np.arange(60))


@pytest.mark.parametrize(
    ("training_labels", "labels"),
    [(["a", "b", "c"], None), (None, ["a", "b", "c"]), ([1, 2, 3], None), (None, [1, 2, 3])],
)
def test_default_labels_match_by_position(training_labels, labels):
    assert_array_equal(query_ids(training_labels, labels, [0, 1, 2]), np.arange(60))


@pytest.mark.parametrize(
    ("training_labels", "labels", "message"),
    [
        (["age", "income", "zip"], ["zip", "age", "incme"], "nearest to 'income' is 'incme'"),
        (["age", "b", "c"], ["Age", "AGE", "b"], "nearest to 'age' is 'Age' or 'AGE'"),
        ([101, 102, 103], [103, 101, 104], r"\[102\]"),
        (None, [2, 0, 5], r"\[1\]"),
    ],
)
def test_unmatched_label_is_rejected(training_labels, labels, message):
    with pytest.raises(ValueError, match=message):
        query_ids(training_labels, labels, ORDER)


@each_label_type
def test_categorical_features_takes_any_label(labels):
    frame = pd.DataFrame(X.round(), columns=labels)
    tree = DecisionTreeClassifier(categorical_features=frame.columns[1:]).fit(frame, y)
    assert tree.is_categorical_.tolist() == [False, True, True]


@pytest.mark.parametrize(("listed", "expected"), [([1], [1]), ([1, 3], [0, 2]), (["1"], [0])])
def test_integers_are_positions_unless_one_is_out_of_range(listed, expected):
    tree = DecisionTreeClassifier(categorical_features=listed)
    tree.fit(pd.DataFrame(X.round(), columns=[1, 2, 3]), y)
    assert np.flatnonzero(tree.is_categorical_).tolist() == expected


@each_label_type
def test_permutation_importance_follows_labels(labels):
    frame = pd.DataFrame(X, columns=labels)
    tree = DecisionTreeClassifier().fit(frame, y)
    reordered = frame.iloc[:, ORDER]
    result = permutation_importance(tree, reordered, y, random_state=0)
    assert (result.importances_mean > 0).tolist() == [False, True, False]
    groups = [[labels[0]], labels[1]]
    grouped = permutation_importance(tree, reordered, y, groups=groups, random_state=0)
    assert_array_equal(grouped.importances, result.importances[1:])


@pytest.mark.parametrize("library", ["pandas", "pandas with reordered rows", "polars", "pyarrow"])
def test_labeled_covariance_is_matched_by_label(library):
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    covariance = frame[["c", "a", "b"]].cov()
    covariance = {
        "pandas": covariance,
        "pandas with reordered rows": covariance[::-1],
        "polars": pl.from_pandas(covariance),
        "pyarrow": pa.table(covariance.to_dict("list")),
    }[library]
    for labels in (["a", "b", "c"], ["b", "c"]):
        index = NeighborIndex(frame[labels], "mahalanobis", covariance=covariance)
        expected = NeighborIndex(frame[labels], "mahalanobis", covariance=frame[labels].cov().to_numpy())
        assert_allclose(index.query(k=3), expected.query(k=3))
    with pytest.raises(ValueError, match=r"covariance lacks columns .*'d'"):
        NeighborIndex(frame.rename(columns={"c": "d"}), "mahalanobis", covariance=covariance)


@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame])
def test_labeled_inverse_covariance_survives_save_and_refit(make_frame, tmp_path):
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    inverse = make_frame(dict(zip("cab", np.linalg.inv(np.cov(X[:, ORDER].T)), strict=True)))
    model = NearestNeighbors(metric="mahalanobis", metric_params={"VI": inverse}).fit(frame)
    model.save(tmp_path / "model")
    expected = NeighborIndex(X, "mahalanobis").query(k=5)
    assert_allclose(NearestNeighbors.load(tmp_path / "model").fit(frame).kneighbors(), expected)
    with pytest.raises(ValueError, match="has shape"):
        model.fit(frame[["a", "b"]])
