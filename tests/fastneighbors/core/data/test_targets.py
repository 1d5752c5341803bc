"""Targets and weights are validated alike by `fit` and `score`, in every container."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone
from sklearn.metrics import accuracy_score, r2_score

from fastneighbors import KNeighborsClassifier, KNeighborsRegressor, KNNClassifier, KNNRegressor
from fastneighbors.core.data.targets import read_labels
from trees import DecisionTreeClassifier, DecisionTreeRegressor, RandomForestClassifier, RandomForestRegressor

X = np.repeat([0.0, 1.0], 15)[:, None]
y = np.repeat([0, 1], 15)
CLASSIFIERS = [DecisionTreeClassifier(), RandomForestClassifier(5), KNNClassifier(3), KNeighborsClassifier(3)]
REGRESSORS = [DecisionTreeRegressor(), RandomForestRegressor(5), KNNRegressor(3), KNeighborsRegressor(3)]


def make_dictionary_column(values):
    return pa.chunked_array([pa.array(values).dictionary_encode()])


NULLABLE_COLUMNS = {
    "Arrow array": lambda values: pa.array(values).dictionary_encode(),
    "Arrow column": make_dictionary_column,
    "Arrow table": lambda values: pa.table({"y": make_dictionary_column(values)}),
    "Arrow null in dictionary": lambda values: pa.chunked_array(
        [pa.array(values).dictionary_encode("encode")]
    ),
    "pandas Arrow": lambda values: pd.Series(pd.arrays.ArrowExtensionArray(make_dictionary_column(values))),
    "pandas category": pd.Categorical,
    "polars": pl.Series,
    "list": list,
}
each_nullable_column = pytest.mark.parametrize("convert", NULLABLE_COLUMNS.values(), ids=NULLABLE_COLUMNS)


@pytest.fixture(params=CLASSIFIERS, ids=lambda model: type(model).__name__)
def classifier(request):
    return clone(request.param)


@pytest.fixture(params=REGRESSORS, ids=lambda model: type(model).__name__)
def regressor(request):
    return clone(request.param)


def assert_missing_target_is_rejected(model, values, convert):
    model.fit(X, values)
    for method in (model.fit, model.score):
        with pytest.raises(ValueError, match=r"y has a missing value .* row 2"):
            method(X, convert([*values[:2], None, *values[3:]]))


@pytest.mark.filterwarnings("ignore:A column-vector y")
@each_nullable_column
def test_missing_label_is_rejected(classifier, convert):
    assert_missing_target_is_rejected(classifier, ["a"] * 15 + ["b"] * 15, convert)


@each_nullable_column
def test_missing_value_is_rejected(regressor, convert):
    assert_missing_target_is_rejected(regressor, y.tolist(), convert)


@pytest.mark.parametrize("name", [name for name in NULLABLE_COLUMNS if name != "Arrow table"])
def test_missing_weight_is_rejected(name):
    weights = NULLABLE_COLUMNS[name]([1.0, None] + [2.0] * 28)
    for method in (KNNRegressor(3).fit, DecisionTreeClassifier().fit(X, y).score):
        with pytest.raises(ValueError, match=r"sample_weight has a missing value .* row 1"):
            method(X, y, sample_weight=weights)


def test_remedies_for_missing_targets_and_weights_work():
    target = pd.Series(y).mask(np.arange(30) == 2)
    tree = DecisionTreeClassifier()
    with pytest.raises(ValueError, match="Drop the rows where y is missing from X, y"):
        tree.fit(X, target)
    assert_array_equal(tree.fit(X[target.notna()], target.dropna()).predict(X), y)
    weights = pd.Series(1.0, range(30)).mask(y == 1)
    with pytest.raises(ValueError, match="with 0 to exclude the row"):
        tree.fit(X, y, weights)
    assert not tree.fit(X, y, weights.fillna(0)).predict(X).any()


def test_remedies_for_target_of_wrong_type_work():
    labels = np.array(["1.5", "high"])[y]
    with pytest.raises(ValueError, match=r"y holds the text 'high', not numbers\. Use a classifier"):
        DecisionTreeRegressor().fit(X, labels)
    assert DecisionTreeClassifier().fit(X, labels).score(X, labels) == 1
    with pytest.raises(ValueError, match="convert y to text"):
        DecisionTreeClassifier().fit(X, y + 0.5)
    assert DecisionTreeClassifier().fit(X, (y + 0.5).astype(str)).classes_.tolist() == ["0.5", "1.5"]


@pytest.mark.parametrize("variant", [" late ", "late\xa0", "\ufefflate", "Late"])
def test_two_spellings_of_one_label_are_rejected(classifier, variant):
    labels = ["early"] * 15 + ["late"] * 15
    classifier.fit(X, labels)
    for method in (classifier.fit, classifier.score):
        with pytest.raises(ValueError, match="only by whitespace") as error:
            method(X, [*labels[:-1], variant])
        assert repr(variant) in str(error.value)
        assert "'late'" in str(error.value)


def test_partial_fit_rejects_new_spelling_of_known_label():
    model = KNNClassifier(3).fit(X, ["early"] * 15 + ["late"] * 15)
    with pytest.raises(ValueError, match="' late' and 'late'"):
        model.partial_fit(X[-1:], [" late"])


@pytest.mark.parametrize("labels", [["A", "a"], ["AA", "Aa", "aa"], ["\n", " "], [" early", " late"]])
def test_distinct_labels_are_kept_unchanged(labels):
    assert read_labels(labels, len(labels))[0].tolist() == labels


@pytest.mark.parametrize(
    ("classes", "convert"),
    [
        ([2**62, 2**62 + 1], list),
        ([2**62, 2**62 + 1], lambda values: pd.Series(values, dtype="Int64")),
        ([1.0, 2**62 + 1], list),
        ([-1, 2**63 + 1], list),
        ([5, 2**63 + 1], list),
        ([2**62, 2**62 + 1], lambda values: pl.Series(values, dtype=pl.Int128)),
        ([2**100, 2**100 + 1], lambda values: pl.Series(values, dtype=pl.Int128)),
    ],
)
def test_large_integer_labels_stay_exact(classifier, classes, convert):
    labels = [classes[code] for code in y]
    assert classifier.fit(X, convert(labels)).predict(X).tolist() == labels
    assert classifier.score(X, convert(labels)) == 1
    assert classifier.score(X, convert(labels[::-1])) == 0


def test_regressor_reads_int128_target(regressor):
    target = pl.Series(y, dtype=pl.Int128)
    assert regressor.fit(X, target).score(X, target) == 1


def test_ids_as_labels_give_scikit_learn_warning(classifier):
    with pytest.warns(UserWarning, match="number of unique classes is greater than 50%"):
        classifier.fit(X, np.arange(30))
    classifier.fit(X, np.arange(30) // 2)


@pytest.mark.parametrize("shape", [(30,), (30, 2)])
def test_score_equals_scikit_learn_metric(shape):
    rng = np.random.default_rng(0)
    target = rng.integers(2, size=shape)
    weights = rng.random(30)
    for models, metric in ((CLASSIFIERS, accuracy_score), (REGRESSORS, r2_score)):
        for model in map(clone, models):
            expected = metric(target, model.fit(X, target).predict(X), sample_weight=weights)
            assert model.score(X, target, weights) == pytest.approx(expected)


def test_score_rejects_labels_of_another_type(classifier):
    with pytest.raises(ValueError, match="labels such as '0', but the model's classes are such as 0"):
        classifier.fit(X, y).score(X, y.astype(str))
