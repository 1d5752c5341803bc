"""Text, categories, times and missing values from each data frame library."""

import datetime as dt
import pickle
import re
from decimal import Decimal
from uuid import UUID

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.trees import references
from trees import (
    DecisionTreeClassifier,
    DecisionTreeRegressor,
    ExtraTreesRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)


def make_chunked_table(values):
    halves = [pa.array(part, pa.string()).dictionary_encode() for part in (values[:1], values[1:])]
    return pa.table({"x": pa.chunked_array(halves)})


TEXT_COLUMNS = {
    "pandas text": lambda values: pd.DataFrame({"x": values}),
    "pandas objects": lambda values: pd.DataFrame({"x": pd.Series(values, dtype=object)}),
    "pandas categories": lambda values: pd.DataFrame({"x": pd.Categorical(values, list("zycba"))}),
    "pandas dictionary": lambda values: make_chunked_table(values).to_pandas(types_mapper=pd.ArrowDtype),
    "polars text": lambda values: pl.DataFrame({"x": values}),
    "polars categories": lambda values: pl.DataFrame({"x": values}, {"x": pl.Categorical}),
    "pyarrow text": lambda values: pa.table({"x": values}),
    "pyarrow dictionary": make_chunked_table,
    "list": lambda values: [[value] for value in values],
}


@pytest.mark.parametrize("fit_input", TEXT_COLUMNS)
@pytest.mark.parametrize("predict_input", TEXT_COLUMNS)
def test_categories_match_by_value_and_unseen_ones_are_missing(fit_input, predict_input):
    model = DecisionTreeRegressor().fit(TEXT_COLUMNS[fit_input](["b", "a", None, "c"]), [2, 1, 9, 3])
    for values, expected in [(["c"], [3]), ([None], [9]), (["c", "z", "a", None, "y"], [3, 9, 1, 9, 9])]:
        assert model.predict(TEXT_COLUMNS[predict_input](values)).tolist() == expected


@pytest.mark.parametrize(
    "frame",
    [
        lambda values, order: pd.DataFrame({"x": pd.Categorical(values, order, ordered=True)}),
        lambda values, order: pl.DataFrame({"x": values}, {"x": pl.Enum(order)}),
        lambda values, order: pa.table({"x": pa.array(pd.Categorical(values, order, ordered=True))}),
    ],
)
def test_ordered_categories_keep_their_order(frame):
    order = ["tiny", "small", "medium", "large", "huge"]
    model = DecisionTreeRegressor().fit(frame(["small", "medium", "large"], order), [0, 1, 0])
    assert model.get_n_leaves() == 3
    model.fit(frame(["small", "large"], order), [0, 1])
    assert model.predict(pd.DataFrame({"x": ["tiny", "huge"]})).tolist() == [0, 1]


@pytest.mark.parametrize("categorical_features", [["code"], [0], [True, False]])
@pytest.mark.parametrize("n_categories", [6, 63, 300])
@pytest.mark.parametrize("model", [DecisionTreeClassifier, DecisionTreeRegressor])
def test_category_subset_needs_one_split(model, n_categories, categorical_features):
    codes = np.tile(np.arange(n_categories), 20 if n_categories == 300 else 60)
    table = pd.DataFrame({"code": codes, "noise": np.random.default_rng(0).random(len(codes))})
    fitted = model(categorical_features=categorical_features).fit(table, codes % 2)
    assert (fitted.get_n_leaves(), fitted.score(table, codes % 2)) == (2, 1)
    assert fitted.tree_.left_levels(0) in (list(range(0, n_categories, 2)), list(range(1, n_categories, 2)))


def test_is_categorical_marks_unordered_categorical_columns():
    table = pd.DataFrame({"number": [1, 2], "code": [1, 2], "town": ["x", "y"]})
    table["size"] = pd.Categorical(["S", "L"], ["S", "L"], ordered=True)
    forest = RandomForestRegressor(2, categorical_features=["code"]).fit(table, [0, 1])
    for model in (forest, *forest):
        assert model.is_categorical_.tolist() == [False, True, True, False]
    assert DecisionTreeRegressor().fit(table[["number"]], [0, 1]).is_categorical_ is None


@pytest.mark.parametrize(
    ("categorical_features", "message"),
    [
        ([False] * 3, "mask of 3 flags, but X has 2"),
        ([0.5], "lists 0.5"),
        ([5], "lists 5"),
        ([-3], "lists -3"),
    ],
)
def test_invalid_categorical_features_raise(categorical_features, message):
    with pytest.raises(ValueError, match=message):
        DecisionTreeRegressor(categorical_features=categorical_features).fit(np.eye(2), [0, 1])


@pytest.mark.parametrize("n_categories", [7, 200])
@pytest.mark.parametrize("n_outputs", [1, 2])
def test_categories_predict_multiclass_targets(n_categories, n_outputs):
    codes = np.arange(n_categories).repeat(10)
    y = np.column_stack([codes % 5, codes % 3])[:, :n_outputs].squeeze()
    X = np.char.add("level ", codes.astype(str))[:, None]
    assert_array_equal(DecisionTreeClassifier(random_state=0).fit(X, y).predict(X), y)


def make_table(n_rows, n_categories, effect):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.standard_normal((n_rows, 4)), columns=list("abcd"))
    codes = rng.permutation(n_rows) % n_categories
    y = (
        table.a
        + table.b * table.c
        + effect * rng.standard_normal(n_categories)[codes]
        + rng.standard_normal(n_rows) / 2
    )
    return table.assign(name=[f"n{code}" for code in codes]), y


@pytest.mark.parametrize("n_categories", [8000, 2000, 200])
@pytest.mark.parametrize("forest", [RandomForestClassifier, RandomForestRegressor])
def test_uninformative_categories_neither_lower_accuracy_nor_leak_targets(forest, n_categories):
    table, y = make_table(8000, n_categories, effect=0)
    y = y > 0 if forest is RandomForestClassifier else y
    with_names, without = (
        forest(60, max_features=2, random_state=0).fit(X[:4000], y[:4000]).score(X[4000:], y[4000:])
        for X in (table, table.drop(columns="name"))
    )
    assert with_names > without - 0.01
    chance = 0.5 if forest is RandomForestClassifier else 0
    assert (
        forest(30, random_state=0).fit(table, np.random.default_rng(1).permutation(y)).oob_score_
        < chance + 0.02
    )


@pytest.mark.parametrize("forest", [RandomForestRegressor, ExtraTreesRegressor])
def test_high_cardinality_signal_is_learned_and_oob_score_is_unbiased(forest):
    table, y = make_table(20_000, 1000, effect=2)
    model = forest(40, bootstrap=True, random_state=0).fit(table[:10_000], y[:10_000])
    assert model.score(table[10_000:], y[10_000:]) > 0.78
    assert model.oob_score_ == pytest.approx(model.score(table[10_000:], y[10_000:]), abs=0.03)


def test_traversal_matches_the_category_sets_of_the_tree_view():
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.integers(0, 150, 900), rng.integers(0, 5, 900), rng.integers(0, 90, 900)]) * 1.0
    y = np.sin(X).sum(axis=1)
    X[rng.random(X.shape) < 0.1] = np.nan
    model = RandomForestRegressor(4, max_depth=6, categorical_features=[0, 1, 2], random_state=0).fit(
        X[:400], y[:400]
    )
    known = np.column_stack([np.where(np.isin(x, x[:400]), x, np.nan) for x in X.T])
    for tree, leaf_nodes in zip(model, model.apply(X).T, strict=True):
        for node, _, rows, sides in references.traverse_tree(tree.tree_, known):
            assert sides is not None or (leaf_nodes[rows] == node).all()
    assert_allclose(model.predict(X), np.mean([tree.predict(X) for tree in model], axis=0))


@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
@pytest.mark.parametrize("start", [np.datetime64("2024-05-01T12:00"), np.timedelta64(400, "D")])
def test_times_one_tick_apart_are_separated(unit, start):
    X = (start + np.arange(20) * np.timedelta64(1, unit))[:, None]
    y = np.arange(20) // 10
    model = DecisionTreeClassifier().fit(pd.DataFrame(X), y)
    assert (model.get_n_leaves(), model.score(X, y)) == (2, 1)


@pytest.mark.parametrize(
    ("fit_input", "predict_input"),
    [
        (
            pd.DataFrame({"x": pd.period_range("2024-01", periods=2, freq="M")}),
            [dt.date(2024, 1, 16), dt.date(2024, 1, 17)],
        ),
        (pd.DataFrame({"x": [UUID(int=1), UUID(int=2)]}), [str(UUID(int=1)), str(UUID(int=2))]),
        (pl.DataFrame({"x": [1, 2**100]}, {"x": pl.Int128}), [2.0**98, 2.0**100]),
    ],
)
def test_periods_uuids_and_wide_integers(fit_input, predict_input):
    assert DecisionTreeRegressor().fit(fit_input, [1, 2]).predict(
        pd.DataFrame({"x": predict_input})
    ).tolist() == [
        1,
        2,
    ]


@pytest.fixture(scope="module")
def mixed_table():
    rng = np.random.default_rng(0)
    numbers = np.where(rng.random((300, 7)) < 0.1, np.nan, rng.integers(0, 1000, (300, 7)))
    numbers[:, 1] %= 2

    def make_column(i, make):
        return [None if np.isnan(value) else make(int(value)) for value in numbers[:, i]]

    columns = {
        "count": make_column(0, int),
        "flag": make_column(1, bool),
        "price": make_column(2, lambda value: Decimal(value) / 4),
        "when": make_column(
            3, lambda value: dt.datetime(2024, 3, 1, tzinfo=dt.UTC) + dt.timedelta(hours=value)
        ),
        "day": make_column(4, lambda value: dt.date(1969, 1, 1) + dt.timedelta(value)),
        "wait": make_column(5, lambda value: dt.timedelta(milliseconds=125 * value - 9000)),
        "clock": make_column(6, lambda value: dt.time(value // 60, value % 60)),
    }
    y = rng.random(300)
    return columns, y, RandomForestRegressor(5, random_state=0).fit(numbers, y).predict(numbers)


def make_typed_pandas(columns):
    table = pd.DataFrame(columns).astype({"count": "Int16", "flag": "boolean", "day": "datetime64[s]"})
    return table.assign(when=table.when.dt.tz_convert("America/New_York").dt.as_unit("ns"))


def make_typed_polars(columns):
    return pl.DataFrame(columns).with_columns(
        pl.col("when").dt.convert_time_zone("Asia/Tokyo").dt.cast_time_unit("ms")
    )


FRAMES = [
    make_typed_pandas,
    make_typed_polars,
    pa.table,
    lambda columns: pd.DataFrame(columns, dtype=object),
    lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
]


@pytest.mark.parametrize("fit_input", FRAMES)
def test_every_library_matches_predictions_on_the_numeric_table(mixed_table, fit_input):
    columns, y, expected = mixed_table
    model = RandomForestRegressor(5, random_state=0).fit(fit_input(columns), y)
    for frame in FRAMES:
        assert_array_equal(model.predict(frame(columns)), expected)


@pytest.mark.parametrize(
    "convert", [pd.DataFrame.copy, pl.from_pandas, lambda table: table[list("abcd")].astype(">f4").to_numpy()]
)
def test_table_read_in_place_gives_the_same_forest(convert, monkeypatch):
    table, y = make_table(600, 40, effect=1)
    X = convert(table.assign(a=table.a.where(table.a < 1), b=(table.b * 9).astype(np.int16)))
    copied = RandomForestRegressor(3, random_state=0).fit(X, y)
    monkeypatch.setattr("trees.data.source._MAX_COPY_BYTES", 0)
    monkeypatch.setattr("trees.data.source._MAX_CHUNK_VALUES", 400)
    monkeypatch.setattr("fastneighbors.core.data.table._VALUES_PER_CHUNK", 100)
    assert pickle.dumps(RandomForestRegressor(3, random_state=0).fit(X, y)) == pickle.dumps(copied)


@pytest.mark.parametrize("invalid_text", ["see note", "4O"])
@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_numbers_with_invalid_text_raise_unless_marked_categorical(frame, invalid_text):
    invalid_table = frame({"age": [*map(str, range(40)), invalid_text]})
    y = np.arange(41)
    message = rf"column 'age' .*text '{re.escape(invalid_text)}', which is not a number"
    with pytest.raises(ValueError, match=f"{message}.*categorical_features"):
        DecisionTreeRegressor().fit(invalid_table, y)
    with pytest.raises(ValueError, match=message):
        DecisionTreeRegressor().fit(frame({"age": y}), y).predict(invalid_table)
    assert DecisionTreeRegressor(categorical_features=["age"]).fit(invalid_table, y).predict(
        invalid_table
    ).shape == (41,)


@pytest.mark.parametrize(
    ("fit_input", "predict_input", "message"),
    [
        (["a", "b"], [1, 2], "values such as 1, but in training it held categories such as 'a'"),
        (pd.Categorical([1, 2]), ["a", "b"], "the text 'a', but in training it held categories such as 1"),
        (pd.to_datetime([0, 1], utc=True), pd.to_datetime([0, 1]), "dates, but .* dates with a time zone"),
        (
            pd.to_datetime([0, 1]),
            ["2020-01-01", "2021"],
            "the text '2021', which is not a complete.* In training it held dates",
        ),
        ([1, 2], pd.to_timedelta([1, 2]), "durations, but in training it held numbers"),
    ],
)
def test_type_change_error_names_the_column(fit_input, predict_input, message):
    model = DecisionTreeRegressor().fit(pd.DataFrame({"x": fit_input}), [0, 1])
    with pytest.raises(ValueError, match=f"column 'x' holds {message}"):
        model.predict(pd.DataFrame({"x": predict_input}))
    assert model.predict(pd.DataFrame({"x": [np.nan]})).shape == (1,)


def test_unordered_categories_cannot_be_constrained():
    table = pd.DataFrame({"size": [1, 2], "town": ["a", "b"]})
    assert DecisionTreeRegressor(monotonic_cst={"size": -1}).fit(table[["size"]], [0, 1]).get_n_leaves() == 1
    with pytest.raises(ValueError, match="'town', whose categories have no order"):
        DecisionTreeRegressor(monotonic_cst={"town": 1}).fit(table, [0, 1])
