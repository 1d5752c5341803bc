"""`to_onnx` for each kind of column."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from tests.trees.export.helpers import assert_same_predictions
from trees import DecisionTreeRegressor

CODES = np.arange(6)
START = pd.Timestamp("2024-03-01")
NANOSECONDS = pd.to_timedelta(CODES - 2, "ns")
# Six values of each kind, of which the last is not in the training rows.
COLUMNS = {
    "adjacent floats": 1 + CODES * np.finfo(float).eps,
    "extreme floats": [-1e308, -5e-324, 0.0, 5e-324, 1e308, -0.0],
    "float32": np.float32(CODES / 10),
    "nullable integers": pd.array(CODES, "Int64"),
    "booleans": pd.array(CODES % 2 == 0, "boolean"),
    "dates": START + pd.to_timedelta(CODES, "D"),
    "microseconds": START + pd.to_timedelta(CODES, "us"),
    "nanoseconds": START + NANOSECONDS,
    "nanoseconds before 1970": pd.Timestamp("1950-01-01") + NANOSECONDS,
    "zoned dates": (START + pd.to_timedelta(CODES, "h")).tz_localize("Asia/Tokyo"),
    "durations": pd.to_timedelta(CODES - 2, "min"),
    "text": ["a", "A", "é", "日本", "a b", "other"],
    "digits": ["01", "1", "002", "3", "4", "5"],
    "ordered": pd.Categorical(list("ebdacf"), list("fedcba"), ordered=True),
    "intervals": pd.cut(CODES, 6),
    "integer categories": pd.Categorical([-1, 0, 7, 2**40, 2**40 + 1, 3]),
    "float categories": pd.Categorical([0.1, 0.2, 1e300, 0.0, 2.5, -0.3]),
    "decimal categories": pd.Categorical([Decimal(f"1.{code}") for code in range(6)]),
    "boolean categories": pd.Categorical(CODES % 2 == 0),
    "int64 ids": pd.Categorical(2**62 + CODES),
    "uint64 ids": pd.Categorical(np.uint64(2**64 - 10) + CODES.astype(np.uint64)),
    "128-bit ids": pd.Categorical([2**100 + code for code in range(6)]),
    "date categories": pd.Categorical(START + pd.to_timedelta(CODES * 100_001, "us")),
    "mixed categories": pd.Categorical([1, "a", 2.5, "b", "c", 9]),
    "all missing": np.full(6, np.nan),
}


def fit_tree(values, **parameters):
    """Return a tree in which each of `values` has its own prediction."""
    indices = np.arange(40 * len(values)) % len(values)
    X = pd.DataFrame({"column": values}).iloc[indices]
    return DecisionTreeRegressor(**parameters).fit(X, indices**2)


@pytest.mark.parametrize("has_missing", [False, True])
@pytest.mark.parametrize("kind", COLUMNS)
def test_column_gives_the_same_predictions(run_model, kind, has_missing):
    column = pd.Series(COLUMNS[kind]).reindex(range(7))
    model = fit_tree(column.drop([5] if has_missing else [5, 6]))
    assert kind == "all missing" or model.get_n_leaves() >= column[:5].nunique()
    assert_same_predictions(run_model, model, pd.DataFrame({"column": column}))


@pytest.mark.parametrize(
    ("texts", "numbers"),
    [
        (["$1,200.50", "$3.00", "$40.00", "?"], [1200.5, 3, 40, np.nan]),
        (["1.5", "2.5", "?"], [1.5, 2.5, np.nan]),
        (["true", "false"], [1, 0]),
        (["1970-01-02", "1970-01-03 00:00:01"], [86400, 172801]),
        (["01:00", "13:30"], [3600, 48600]),
    ],
)
def test_parsed_text_is_passed_as_numbers(run_model, texts, numbers):
    feeds = {"column": np.array(numbers, float)[:, None]}
    assert_same_predictions(run_model, fit_tree(texts), pd.DataFrame({"column": texts}), feeds)


@pytest.mark.parametrize(
    ("categories", "values"),
    [
        (["New York", " oslo", "café", "ab", "AB"], ["new york", "OSLO", "cafe\u0301", "Ab", "AB"]),
        (["yes", "no"], ["Yes", "N", "True", "false"]),
        (pd.Categorical([0.1, 0.2, 0.0]), [float(np.float32(0.1)), float(np.float32(0.2)), -0.0]),
        (pd.Categorical(np.float32([0.1, 0.2, 0.3])), [0.1, 0.2, 0.3]),
        ([b"ab", b"cd", b"ef"], ["ab", "cd", "ef"]),
    ],
)
def test_common_spellings_match_as_in_predict(run_model, categories, values):
    assert_same_predictions(run_model, fit_tree(categories), pd.DataFrame({"column": values}))


def test_description_names_a_missing_value_that_is_not_a_category(run_model):
    model = fit_tree(["", "?", "none", None])
    feeds = {"column": np.array([["??"], [""], [None]], object)}
    exported = assert_same_predictions(run_model, model, pd.DataFrame({"column": [None, "", None]}), feeds)
    assert "such as '??', is missing" in exported.graph.input[0].doc_string


def test_unlabeled_numbers_with_categories_are_one_input(run_model):
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(300), rng.integers(5, size=300), rng.normal(size=300)])
    model = DecisionTreeRegressor(categorical_features=[1]).fit(X, X[:, 1] % 2 + X[:, 2])
    assert_same_predictions(run_model, model, X + np.array([0, 1, 0]))


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([0, 1], ["x0", "x1"]),
        (["prediction", "constant_2"], ["prediction", "constant_2"]),
        (["", "größe / m²"], ["x0", "größe / m²"]),
        ([("a", 1), 2.0], ["('a', 1)", "2"]),
    ],
)
def test_input_names(run_model, labels, expected):
    X = pd.DataFrame([["a", 1.0], ["b", 1.0], ["a", 2.0]] * 5, columns=labels)
    exported = assert_same_predictions(run_model, DecisionTreeRegressor().fit(X, [0, 1, 2] * 5), X)
    assert [value.name for value in exported.graph.input] == expected


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["12%", "15%"], "held text with '%'"),
        (pd.Categorical([1, "1", "a"]), "categories 1 and '1', which are equal"),
        ([b"\xff", b"a"], "requires UTF-8"),
        (pd.Categorical(["a\0b", "c"]), "without NUL"),
        (["1500-01-01 00:00:00.000000001", "1501-01-01"], "outside the range of int64"),
    ],
)
def test_column_that_onnx_cannot_represent_is_rejected(values, message):
    with pytest.raises(ValueError, match=f"cannot be exported: X column 'column' .*{message}"):
        fit_tree(values).to_onnx()


def test_labels_with_the_same_text_are_rejected():
    X = pd.DataFrame([[0, 1], [1, 0]], columns=[5, "5"])
    with pytest.raises(ValueError, match="Rename the column"):
        DecisionTreeRegressor().fit(X, [0, 1]).to_onnx()
