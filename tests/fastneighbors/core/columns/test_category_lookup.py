"""A value finds its training category whatever its spelling, its container and the rest of its batch."""

import io
import unicodedata
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone

from fastneighbors import KNNRegressor
from fastneighbors.core.columns.reading import CategoryColumn
from fastneighbors.core.data.validation import (
    ANY_COLUMNS,
    read_additional_training_table,
    read_matching_table,
    read_training_table,
)
from trees import DecisionTreeRegressor, ExtraTreesRegressor, RandomForestRegressor

MODELS = [
    KNNRegressor(3, "uniform", "standard"),
    DecisionTreeRegressor(random_state=0),
    RandomForestRegressor(3, random_state=0),
    ExtraTreesRegressor(3, random_state=0),
]
IDS = [2**62 + index for index in range(4)]
NAN = np.nan


def encode_column(training, later, categorical_features=(0,)):
    schema = read_training_table(training, ANY_COLUMNS, categorical_features).schema
    return read_matching_table(later, ANY_COLUMNS, schema, "the model").read_rows(slice(None))[:, 0]


def make_frame(values, dtype=None):
    return pd.DataFrame({"x": pd.Series(values, dtype=dtype)})


ID_CONTAINERS = {
    "pandas": lambda ids: make_frame(ids, "Int64"),
    "pandas unsigned": lambda ids: make_frame(ids, "UInt64"),
    "pandas arrow": lambda ids: make_frame(ids, "int64[pyarrow]"),
    "pandas object": lambda ids: make_frame(ids, object),
    "pandas category": lambda ids: make_frame(ids, "Int64").astype("category"),
    "decimal": lambda ids: make_frame([each and Decimal(each) for each in ids]),
    "text": lambda ids: make_frame([each and str(each) for each in ids]),
    "polars": lambda ids: pl.DataFrame({"x": ids}),
    "polars Int128": lambda ids: pl.DataFrame({"x": ids}, {"x": pl.Int128}),
    "pyarrow": lambda ids: pa.table({"x": ids}),
    "list with None": lambda ids: [[each] for each in ids],
    "list with NaN": lambda ids: [[each or NAN] for each in ids],
}


@pytest.mark.parametrize("container", ID_CONTAINERS)
def test_large_ids_stay_exact_beside_a_null(container):
    with_null = ID_CONTAINERS[container]([*IDS, None])
    assert_array_equal(encode_column(with_null, make_frame(IDS)), [0, 1, 2, 3])
    assert_array_equal(encode_column(make_frame(IDS), with_null), [0, 1, 2, 3, NAN])


def test_rounded_ids_are_rejected_and_the_remedy_works():
    text = f"x,other\n{IDS[1]},0\n,0\n"
    rounded = pd.read_csv(io.StringIO(text))[["x"]]
    for training in (rounded, make_frame(IDS)):
        with pytest.raises(ValueError, match=r"column 'x' .* as a float.*'Int64'"):
            encode_column(training, rounded)
    assert_array_equal(
        encode_column(make_frame(IDS), pd.read_csv(io.StringIO(text), dtype={"x": "Int64"})), [1, NAN]
    )


@pytest.mark.parametrize(
    ("training", "later", "expected"),
    [
        (["blue", "red"], ["RED", " blue\xa0", "pink"], [1, 0, NAN]),
        (["café", "new york"], [unicodedata.normalize("NFD", "Café"), "New  York"], [0, 1]),
        (["Ab", "ab"], ["ab", "Ab", "AB"], [1, 0, NAN]),
        ([False, True], ["true", "FALSE ", "?"], [1, 0, NAN]),
        (["false", "true", "unsure"], [True, False], [1, 0]),
        (["no", "yes"], [True, False], [1, 0]),
        (["no", "yes"], ["Y", "false"], [1, 0]),
        (["F", "M", "T"], ["Y", "N", "t"], [NAN, NAN, 2]),
        (["10", "20"], ["20.0", "10 ", "30", "none"], [1, 0, NAN, NAN]),
        (["02134", "10001"], [2134, 10_001, 7], [0, 1, NAN]),
        ([10, 20], ["20", "10.0", "-"], [1, 0, NAN]),
        ([0.1, 1 / 3], np.float32([1 / 3, 0.1, 0.2]), [1, 0, NAN]),
        (np.float32([0.1, 1 / 3]), [1 / 3, 0.1, 0.2], [1, 0, NAN]),
        ([0.1, 0.2], [0.1 + 1e-12], [NAN]),
        ([2**24, 5], [2**24 + 1.0], [NAN]),
        (pd.to_datetime(["2024-01-01", "2024-01-02"]), ["2024-01-02"], [1]),
    ],
)
def test_other_spellings_match_one_category(training, later, expected):
    assert_array_equal(encode_column(make_frame(training), make_frame(later)), expected)


def test_dropped_category_does_not_match_a_kept_one():
    encoding = read_training_table(make_frame(["A", "a", "b"]), ANY_COLUMNS).schema.encodings[0]
    encoded = encoding.select_categories(["a", "b"]).encode_column(
        CategoryColumn(["A", "a", "B"], np.arange(3)), "x"
    )
    assert_array_equal(encoded, [NAN, 0, 1])
    assert np.isnan(
        encoding.select_categories([]).encode_column(CategoryColumn([1, "a"], np.arange(2)), "x")
    ).all()


def test_more_training_rows_add_only_new_categories():
    schema = read_training_table(make_frame(["10", "20"]), ANY_COLUMNS).schema
    table = read_additional_training_table(make_frame([20, 30]), ANY_COLUMNS, schema, "the model")
    assert table.schema.encodings[0].categories == ["10", "20", 30]


@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_batch_of_unseen_categories_warns(model):
    frame = make_frame(["red", "blue"] * 50)
    fitted = clone(model).fit(frame, [0, 1] * 50)
    assert_array_equal(fitted.predict(make_frame(["RED ", "Blue"] * 50)), [0, 1] * 50)
    for quiet in (["rouge"] * 10, ["rouge", "red"] * 100, [None] * 100):
        fitted.predict(make_frame(quiet))
    with pytest.warns(UserWarning, match="column 'x' .* 100 of 100 rows, such as 'rouge'") as caught:
        fitted.predict(make_frame(["rouge", "bleu"] * 50))
    assert [warning.filename for warning in caught] == [__file__]


def test_intervals_are_read_through_arrow():
    frame = make_frame(pd.cut([9, 1, NAN, 12], [0, 5, 10, 15]))
    table = pa.Table.from_pandas(frame)
    for other in (
        table,
        pl.from_pandas(frame),
        frame.astype(object),
        pa.concat_tables([table[:1], table[1:]]),
    ):
        assert_array_equal(encode_column(frame, other, None), [1, 0, NAN, 2])
        assert_array_equal(encode_column(other, frame, None), [1, 0, NAN, 2])
    assert_array_equal(encode_column(frame, make_frame(["(5, 10]"]), None), [1])


@pytest.mark.parametrize(
    "array",
    [
        pa.array(["b", None, "a", None], pa.string_view()),
        pa.array(["b", None, "a", None], pa.string_view()).dictionary_encode(),
        pa.DictionaryArray.from_arrays([0, 1, 2, None], ["b", None, "a"]),
        pa.chunked_array([pa.DictionaryArray.from_arrays([0, 1], [text, None]) for text in "ba"]),
    ],
)
def test_arrow_text_layouts(array):
    tables = [pa.table({"x": array})]
    if "string_view" not in str(array.type):  # pandas does not support it.
        tables.append(tables[0].to_pandas(types_mapper=pd.ArrowDtype))
    for table in tables:
        assert_array_equal(encode_column(table, table, None), [1, NAN, 0, NAN])


def test_int128_column_holds_numbers():
    table = pl.DataFrame({"x": [2**100, None, 3]}, {"x": pl.Int128})
    assert_array_equal(encode_column(table, table, None), [2.0**100, NAN, 3])


def make_columns(rng, row_count, is_training):
    choices = {
        "id": IDS + [2**62 + 9] * (not is_training),
        "color": ["red", "Red", "blue"] + ["RED", " blue", "pink"] * (not is_training),
        "price": ["1,234", "987", "12.5", "1,000,000", "?"],
        "day": ["03/04/2024", "04/03/2024", "25/03/2024", "2024-03-10"],
        "flag": [True, False],
        "postal_code": ["02134", "10001"] + ["2134", "none"] * (not is_training),
        "count": [1, 2, 2**40],
        "weight": [0.1, 0.5, 7.0],
    }
    return {
        name: [[*values, None][index] for index in rng.integers(0, len(values) + 1, row_count)]
        for name, values in choices.items()
    }


CONTAINERS = {
    "pandas": lambda columns: pd.DataFrame(columns | {"id": pd.array(columns["id"], "Int64")}),
    "polars": pl.DataFrame,
    "pyarrow": pa.table,
    "list": lambda columns: [list(row) for row in zip(*columns.values(), strict=True)],
}


@pytest.mark.parametrize("model", MODELS, ids=repr)
@pytest.mark.parametrize("container", CONTAINERS)
def test_prediction_is_independent_of_other_rows_in_batch(model, container):
    rng = np.random.default_rng(0)
    build = CONTAINERS[container]
    fitted = clone(model).set_params(categorical_features=[0])
    fitted.fit(build(make_columns(rng, 300, is_training=True)), rng.random(300))
    columns = make_columns(rng, 30, is_training=False)
    expected = fitted.predict(build(columns))
    assert len(set(expected)) > 15
    batches = [[row] for row in range(30)] + [rng.choice(30, size) for size in rng.integers(2, 6, 15)]
    for rows in batches:
        batch = {name: [values[row] for row in rows] for name, values in columns.items()}
        assert_array_equal(fitted.predict(build(batch)), expected[rows])
