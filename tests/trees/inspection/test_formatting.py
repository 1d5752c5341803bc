"""Thresholds, categories and column names are printed in the types of the user's table."""

import datetime as dt
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from numpy.testing import assert_array_equal

from tests.samples import DISTRIBUTIONS, distribution_names, generators
from tests.trees.inspection.helpers import format_rules
from trees import DecisionTreeRegressor, RandomForestRegressor


@settings(max_examples=20)
@given(rng=generators, kind=distribution_names)
def test_printed_thresholds_separate_adjacent_floats_as_the_tree_does(rng, kind):
    X = DISTRIBUTIONS[kind](rng, (30, 1))
    model = DecisionTreeRegressor().fit(X, rng.permutation(30))
    thresholds = model.tree_.threshold[model.tree_.feature == 0]
    values = np.r_[thresholds, np.nextafter(thresholds, np.inf), 0]
    rules = [(str(rule).split(":")[0].replace("always", "True"), rule.prediction) for rule in model.rules()]
    for value, predicted in zip(values.tolist(), model.predict(values[:, None]), strict=True):
        assert [prediction for text, prediction in rules if eval(text, {"x0": value})] == [predicted]


@pytest.mark.parametrize(
    ("column", "bound"),
    [
        (pd.to_datetime(["2024-03-01", "2024-03-03"]), "2024-03-02"),
        ([dt.date(1500, 1, 1), dt.date(1500, 1, 2)], "1500-01-01 12:00:00"),
        (
            pd.to_datetime(["2024-03-01 09:00:00+09:00", "2024-03-01 09:00:01+09:00"]),
            "2024-03-01 00:00:00.5 UTC",
        ),
        (
            pd.to_datetime([1_700_000_000_000_000_001, 1_700_000_000_000_000_002]),
            "2023-11-14 22:13:20.000000001",
        ),
        (pd.to_timedelta([-3, 0], "D"), "-1 days 12:00:00"),
        ([dt.time(9), dt.time(10)], "09:30:00"),
        (pd.Categorical(["small", "large"], ["tiny", "small", "medium", "large"], ordered=True), "'medium'"),
    ],
)
def test_thresholds_are_formatted_in_the_column_type(column, bound):
    assert format_rules(column, [1, 2]) == [f"x <= {bound}: 1, 1 row", f"x > {bound}: 2, 1 row"]


@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
def test_printed_time_thresholds_separate_consecutive_timestamps(unit):
    times = np.datetime64("2024-05-01T12:00") + np.arange(40) * np.timedelta64(1, unit)
    for row, line in enumerate(format_rules(times, np.arange(40))[:-1]):
        assert (times <= np.datetime64(re.search("<= (.*): ", line)[1])).sum() == row + 1


@pytest.mark.parametrize("dtype", [bool, "boolean", object])
def test_booleans_print_as_true_and_false(dtype):
    table = pd.DataFrame({"x": pd.Series([False, True] * 2, dtype=dtype), "age": 30.0})
    tree = DecisionTreeRegressor().fit(table, [0, 1, 0, 1])
    assert str(tree.rules()).splitlines() == ["x = False: 0, 2 rows", "x = True: 1, 2 rows"]
    assert "x = True: 1" in str(tree.explain(table[1:2]))
    assert "x > 0.5: 1" in str(tree.explain([[7, 30]]))
    forest = RandomForestRegressor(3, random_state=0).fit(table, [0, 1, 0, 1])
    assert re.search(r"^x +False ", str(forest.explain(table[:1])), re.MULTILINE)


@pytest.mark.parametrize("categorical_features", ["from_dtype", ["x"]])
def test_booleans_with_missing_values_print_as_true_and_false(categorical_features):
    column = pd.array([False, True, None], "boolean")
    assert set(format_rules(column, [0, 1, 1], categorical_features=categorical_features)) == {
        "x = False: 0, 1 row",
        "(x = True or missing): 1, 2 rows",
    }


@pytest.mark.parametrize(
    ("column", "displayed"),
    [
        (pd.to_datetime(["1969-12-31", "2024-02-29"]), ["1969-12-31", "2024-02-29"]),
        (
            pd.to_datetime(["2024-01-01 01:00:00.25", "2024-07-01 01:00:00.00"]).tz_localize("Etc/GMT-1"),
            ["2024-01-01 00:00:00.25 UTC", "2024-07-01 00:00:00 UTC"],
        ),
        (pd.to_timedelta([-90, 86400], "s"), ["-00:01:30", "1 days 00:00:00"]),
        ([dt.time(9), dt.time(17, 30)], ["09:00:00", "17:30:00"]),
    ],
)
def test_categorical_times_print_as_times(column, displayed):
    rules = format_rules(column, [0, 1], categorical_features=["x"])
    assert set(rules) == {f"x = {text}: {y}, 1 row" for y, text in enumerate(displayed)}


def test_categorical_dates_match_across_dtypes():
    days = pd.Series(pd.date_range("2024-01-01", periods=4))
    forms = [days, days.dt.date, days.astype("category"), days.dt.date.astype("category")]
    for form in forms:
        tree = DecisionTreeRegressor(categorical_features=["x"]).fit(pd.DataFrame({"x": form}), [3, 0, 2, 1])
        for other in forms:
            assert_array_equal(tree.predict(pd.DataFrame({"x": other})), [3, 0, 2, 1])
        for incompatible_dates in (days.dt.tz_localize("UTC"), range(4)):
            with pytest.raises(ValueError, match=r"column 'x' holds .* but in training it held categories"):
                tree.predict(pd.DataFrame({"x": incompatible_dates}))


@pytest.mark.parametrize(("labels", "name"), [([1, 0], "x1"), ([7, "age"], "x7"), (["age", 0], "age")])
def test_integer_column_labels_appear_in_rules(labels, name):
    tree = DecisionTreeRegressor().fit(pd.DataFrame([[1, 5], [2, 5]], columns=labels), [0, 1])
    assert str(tree.rules()[0]) == f"{name} <= 1.5: 0, 1 row"
