"""Input handling and scikit-learn compatibility of every estimator."""

from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone, is_classifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastneighbors import KNNClassifier, KNNRegressor
from tests.checks import predict_outputs
from tests.trees.tuned.helpers import reduce_tree_counts
from trees import (
    DecisionTreeClassifier,
    DecisionTreeRegressor,
    ExtraTreesClassifier,
    ExtraTreesRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
    TunedForestClassifier,
    TunedForestRegressor,
)

TUNED_FORESTS = [TunedForestClassifier(random_state=0), TunedForestRegressor(random_state=0)]
MODELS = [
    KNNClassifier(),
    KNNRegressor(),
    KNNClassifier(backend="brute"),
    DecisionTreeClassifier(random_state=0),
    DecisionTreeRegressor(random_state=0),
    RandomForestClassifier(10, random_state=0),
    RandomForestRegressor(10, random_state=0),
    ExtraTreesClassifier(10, random_state=0),
    ExtraTreesRegressor(10, random_state=0),
    *TUNED_FORESTS,
]
X = np.random.default_rng(0).integers(0, 100, (80, 3)).astype(np.float64)
y = (X[:, 0] + X[:, 1] > 100).astype(int)
COLUMNS = dict(zip("abc", X.T, strict=True))


@pytest.fixture(autouse=True)
def small_tuned_forests(monkeypatch):
    reduce_tree_counts(monkeypatch)


@pytest.fixture(params=MODELS, ids=repr)
def model(request):
    return clone(request.param)


@pytest.fixture(params=filter(is_classifier, MODELS), ids=repr)
def classifier(request):
    return clone(request.param)


def get_expected_failed_checks(model):
    if hasattr(model, "n_neighbors"):
        reason = (
            "A weight multiplies a row's vote, while a repeated row counts as several of the k neighbors."
        )
    elif getattr(model, "bootstrap", False):
        reason = "Drawing by weight equals drawing repeated rows only on average, as in scikit-learn."
    elif type(model).__name__.startswith("Tuned"):
        reason = "Folds and bootstrap samples are random, and differ if rows are repeated."
    else:
        return {}
    return {f"check_sample_weight_equivalence_on_{kind}_data": reason for kind in ("dense", "sparse")}


@parametrize_with_checks(MODELS, expected_failed_checks=get_expected_failed_checks)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def make_memory_map(directory):
    np.save(directory / "X.npy", X)
    return np.load(directory / "X.npy", mmap_mode="r")


INPUT_FORMS = {
    "memory-mapped": make_memory_map,
    "read-only": lambda _: np.frombuffer(X.tobytes()).reshape(X.shape),
    "unaligned": lambda _: np.frombuffer(b" " + X.tobytes(), offset=1).reshape(X.shape),
    "fortran": lambda _: np.asfortranarray(X),
    "strided": lambda _: np.repeat(X[::-1], 2, axis=1)[::-1, ::2],
    "big-endian": lambda _: X.astype(">f8"),
    "float16": lambda _: X.astype(np.float16),
    "uint8": lambda _: X.astype(np.uint8),
    "long double": lambda _: X.astype(np.longdouble),
    "objects": lambda _: X.astype(object),
    "masked": lambda _: np.ma.masked_invalid(X),
    "list": lambda _: X.tolist(),
    "pandas": lambda _: pd.DataFrame(COLUMNS, index=np.arange(80)[::-1]),
    "pandas, mixed": lambda _: pd.DataFrame(COLUMNS).astype(
        {"a": "Int64", "b": object, "c": "uint8[pyarrow]"}
    ),
    "pandas, unnamed": lambda _: pd.DataFrame(X),
    "decimals": lambda _: pl.DataFrame(
        {name: [Decimal(value) for value in values] for name, values in COLUMNS.items()}
    ),
    "polars": lambda _: pl.DataFrame(COLUMNS).cast({"a": pl.Int8}),
    "pyarrow": lambda _: pa.concat_tables([pa.table(COLUMNS)[:30], pa.table(COLUMNS)[30:]]),
}


@pytest.mark.parametrize("form", INPUT_FORMS)
def test_every_input_form_gives_the_same_predictions(model, form, tmp_path):
    data = INPUT_FORMS[form](tmp_path)
    clean = clone(model).fit(X, y)
    assert_array_equal(predict_outputs(model.fit(data, y), X + 0.5), predict_outputs(clean, X + 0.5))
    assert_array_equal(predict_outputs(model, data), predict_outputs(clean, X))
    assert_array_equal(np.asarray(data).astype(float), X)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_columns_are_matched_by_name(model, frame):
    model.fit(pd.DataFrame(COLUMNS), y)
    assert model.feature_names_in_.tolist() == ["a", "b", "c"]
    shuffled = frame({"c": X[:, 2], "note": ["text"] * 80, "a": X[:, 0], "b": X[:, 1]})
    assert_array_equal(predict_outputs(model, shuffled), predict_outputs(model, X))
    with pytest.raises(ValueError, match=r"lacks columns .*'b'"):
        model.predict(frame({"a": X[:, 0], "c": X[:, 2], "d": X[:, 1]}))
    assert not hasattr(model.fit(X, y), "feature_names_in_")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pd.DataFrame([[1, 2], [3, 4]], columns=["a", "a"]), "more than one column named 'a'"),
        ([[1, 2], [3, np.inf]], "infinite value .* row 1, column 1"),
        ([[1, 2], [3]], "same length"),
        ([1, 2], "must be 2-D"),
        (np.empty((0, 2)), "no rows"),
        (np.empty((2, 0)), "0 feature"),
        (np.eye(3), "3 rows but y has 2"),
        (pl.LazyFrame({"a": [1, 2]}), "lazy"),
    ],
)
def test_invalid_table_is_rejected_and_keeps_fitted_model(model, data, message):
    before = predict_outputs(model.fit(X, y), X)
    with pytest.raises((ValueError, TypeError), match=message):
        model.fit(data, [0, 1])
    assert_array_equal(predict_outputs(model, X), before)


@pytest.mark.parametrize("missing_value", [np.nan, None, pd.NA])
@pytest.mark.parametrize("others", [[0, 1], ["a", "b"]])
def test_missing_label_is_rejected(classifier, others, missing_value):
    with pytest.raises(ValueError, match=r"y has a missing value .* row 2"):
        classifier.fit(np.eye(3), [*others, missing_value])


@pytest.mark.parametrize("value", [np.nan, None, np.inf])
def test_targets_must_be_finite(model, value):
    with pytest.raises(ValueError, match=r"missing value|inf"):
        model.fit(np.eye(3), [0, 1, value])


@pytest.mark.parametrize("names", [["yes", "no"], [True, False], [7.0, -2.0]])
@pytest.mark.parametrize("column", [list, np.array, pd.Series, pd.Categorical, pl.Series, pa.array])
def test_labels_of_any_type(classifier, names, column):
    expected = clone(classifier).fit(X, 1 - y).predict(X)
    classifier.fit(X, column([names[label] for label in y]))
    assert classifier.classes_.tolist() == sorted(names)
    assert classifier.predict(X).tolist() == [sorted(names)[label] for label in expected]


@pytest.mark.parametrize(
    ("labels", "message"), [([0.5, 1, 2], "continuous"), ([1, "a", "b"], "mixes int and str")]
)
def test_classifier_rejects_continuous_or_mixed_labels(classifier, labels, message):
    with pytest.raises(ValueError, match=message):
        classifier.fit(np.eye(3), labels)


@pytest.mark.parametrize("n_rows", [1, 2, 80])
def test_constant_target_is_predicted(model, n_rows):
    assert_array_equal(model.fit(X[:n_rows], [7] * n_rows).predict(X), 7)
    assert model.predict(X[:0]).shape == (0,)


@pytest.mark.parametrize("model", [model for model in MODELS if model not in TUNED_FORESTS], ids=repr)
def test_grid_search_in_worker_processes(model):
    name = "n_neighbors" if hasattr(model, "n_neighbors") else "max_depth"
    grid = {f"{type(model).__name__.lower()}__{name}": [1, 4]}
    searches = [GridSearchCV(make_pipeline(StandardScaler(), model), grid, cv=2, n_jobs=n) for n in (1, 2)]
    assert_array_equal(*(search.fit(X, y).cv_results_["mean_test_score"] for search in searches))


@pytest.mark.parametrize("names", [[0, 1, 2], [2020, "b", 7]])
def test_integer_column_labels_are_matched(model, names):
    frame = pd.DataFrame(X, columns=names)
    assert_array_equal(predict_outputs(model.fit(frame, y), frame[names[::-1]]), predict_outputs(model, X))


def test_record_batches_keep_their_names(model):
    model.fit(pa.record_batch(COLUMNS), y)
    assert_array_equal(
        predict_outputs(model, pa.record_batch(COLUMNS).select([2, 0, 1])), predict_outputs(model, X)
    )


@pytest.mark.parametrize("model", [KNNClassifier(), RandomForestClassifier(3, random_state=0)], ids=repr)
@pytest.mark.parametrize(
    "values",
    [[True, False], [Decimal("1.5"), Decimal(2)], [date(2020, 1, day) for day in range(1, 11)]],
    ids=str,
)
def test_object_column_type_is_inferred_after_leading_missing_values(model, values):
    frame = pd.DataFrame(
        {"x": range(240), "value": pd.Series([None] * 120 + values * (120 // len(values)), dtype=object)}
    )
    encodings = [clone(model).fit(rows, rows.x % 2)._schema.encodings for rows in (frame, frame[::-1])]
    assert encodings[0] == encodings[1]
    assert not model.fit(frame, frame.x % 2)._schema.count_categories().any()


def test_parameters_accept_string_labels_among_integer_labels():
    table = pd.DataFrame({"a": X[:, 0] % 3, 0: X[:, 1], "c": X[:, 2]})
    by_label, by_index = (
        DecisionTreeRegressor(
            categorical_features=categorical_features, monotonic_cst=signs, random_state=0
        ).fit(table, y)
        for categorical_features, signs in [(["a"], {"c": 1}), ([0], [0, 0, 1])]
    )
    assert_array_equal(by_label.tree_.threshold, by_index.tree_.threshold)
