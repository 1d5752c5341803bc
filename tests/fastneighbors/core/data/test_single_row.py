"""A table of one row gives the same values and errors as a batch."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from fastneighbors.core.columns.category_lookup import CategoryLookup
from fastneighbors.core.data import validation
from fastneighbors.core.data.validation import ANY_COLUMNS, read_matching_table, read_training_table

DAYS = pd.date_range("2024-03-13", periods=3)
TRAINING_COLUMNS = {
    "numbers": [1.5, 2.5, 3.5],
    "booleans": [True, False, True],
    "all missing": [np.nan] * 3,
    "currency": ["$1,200.50", "$3.00", "$4.25"],
    "percentages": ["12%", "13%", "14%"],
    "decimal commas": ["1.234", "12,5", "7"],
    "dates": DAYS,
    "zoned dates": DAYS.tz_localize("UTC"),
    "nanoseconds": DAYS + pd.Timedelta(1, "ns"),
    "day first": ["13/03/2024", "14/03/2024", "15/03/2024"],
    "durations": DAYS - DAYS[0],
    "times of day": ["09:30", "10:30", "11:30"],
    "text": ["Oslo", "10", "true"],
    "yes and no": ["yes", "no", "no"],
    "number categories": pd.Categorical([0.1, 1, 10]),
    "ids": pd.Categorical([2**62, 2**62 + 1, 10]),
    "date categories": pd.Categorical(DAYS),
    "intervals": pd.cut([1, 2, 3], [0, 1, 2, 3]),
}
CELLS = [
    *(None, np.nan, pd.NA, pd.NaT, np.datetime64("NaT", "s")),
    *(True, np.False_, 0, 10, np.int8(10), 2**62 + 1, np.uint64(2**64 - 1), 10**400, Decimal("0.1")),
    *(0.1, np.float32(0.1), 1.234, float(2**62), np.inf, 1j),
    *("Oslo", " OSLO", np.str_("Oslo"), b"Oslo", "unseen", "", "?", "10.0", "Y", "$5", "€5", "12%", "1,234"),
    *("2024-03-14", "2024-03-14T05:00:00Z", "2024-03-13 00:00:00.000000002", "03/04/2024", "03/14/2024"),
    *("10:30", "2 days", dt.date(2024, 3, 14), dt.datetime(1969, 12, 31, 1, 2, 3, 4), dt.time(10, 30)),
    *(
        DAYS[1],
        DAYS[1] + pd.Timedelta(2, "ns"),
        DAYS[1].tz_localize("Asia/Tokyo"),
        np.datetime64("2024-03-14"),
    ),
    *(dt.timedelta(-1, 5, 7), pd.Timedelta(-3, "ns"), pd.Period("2024-03-14"), pd.Interval(1, 2), {"a": 1}),
]


def make_frame(cells, dtype=None):
    return pd.DataFrame({"other": 1, "x": pd.Series(cells, dtype=dtype)})


CONTAINERS = {
    "dicts": lambda cells: [{"x": cell, "extra": [1], "other": 1} for cell in cells],
    "dict of lists": lambda cells: {"other": [1] * len(cells), "x": cells},
    "lists": lambda cells: [[1, cell] for cell in cells],
    "pandas": make_frame,
    "pandas objects": lambda cells: make_frame(cells, object),
    "pandas categorical": lambda cells: make_frame(cells, "category"),
    "pandas nullable": lambda cells: make_frame(cells).convert_dtypes(),
    "pandas arrow": lambda cells: make_frame(cells).convert_dtypes(dtype_backend="pyarrow"),
    "pyarrow": lambda cells: pa.table(make_frame(cells)),
    "pyarrow dictionary": lambda cells: pa.table(make_frame(cells, "category")),
    "polars": lambda cells: pl.DataFrame({"x": cells, "other": 1}),
    "polars nanoseconds": lambda cells: pl.from_pandas(make_frame(cells)),
}


def infer_schema(column):
    return read_training_table(pd.DataFrame({"other": 1.0, "x": column}), ANY_COLUMNS).schema


def read_first_row(data, schema):
    """Return the exact text of the first encoded row, or of the error."""
    try:
        table = read_matching_table(data, ANY_COLUMNS, schema, "Model")
        return repr(table.read_rows(slice(0, 1)).astype(np.float64).tolist())
    except (ValueError, TypeError, OverflowError) as error:
        return repr(error)


@pytest.fixture
def forbid_columns(monkeypatch):
    """Fail if a table is read column by column."""
    monkeypatch.setattr(validation, "_encode_source", lambda *_: pytest.fail("The row was read as columns."))


@pytest.mark.parametrize("container", CONTAINERS)
def test_one_row_gives_the_result_of_a_batch(container):
    kinds = TRAINING_COLUMNS if container == "dicts" else ("numbers", "nanoseconds", "zoned dates", "ids")
    schemas = {kind: infer_schema(TRAINING_COLUMNS[kind]) for kind in kinds}
    compared_count = 0
    differences = []
    for cell in CELLS:
        try:
            row, batch = (CONTAINERS[container]([cell] * row_count) for row_count in (1, 2))
        except Exception:  # The library has no type for this cell.
            continue
        compared_count += 1
        for kind, schema in schemas.items():
            if (actual := read_first_row(row, schema)) != (expected := read_first_row(batch, schema)):
                differences.append((kind, cell, actual, expected))
    assert not differences
    assert compared_count > len(CELLS) * 0.7


@pytest.mark.parametrize("kind", TRAINING_COLUMNS)
def test_training_values_in_a_dict_or_a_frame_are_read_as_cells(kind, forbid_columns):
    X = pd.DataFrame({"other": 1.0, "x": TRAINING_COLUMNS[kind]})
    table = read_training_table(X, ANY_COLUMNS)
    expected = repr(table.read_rows(slice(1, 2)).tolist())
    rows = [X[1:2], X[1:2].iloc[:, ::-1], X.to_dict("records")[1], X[1:2].to_dict("list")]
    if kind not in ("intervals", "nanoseconds"):
        rows += [pa.table(X[1:2]), pl.from_pandas(X[1:2])]
    assert [read_first_row(row, table.schema) for row in rows] == [expected] * len(rows)


@pytest.mark.parametrize("convert", [pd.DataFrame.copy, pa.table, pl.from_pandas])
def test_one_row_looks_up_only_its_own_category(convert, monkeypatch):
    X = pd.DataFrame({"x": pd.Categorical([f"id{index:03}" for index in range(1000)])})
    schema = read_training_table(X, ANY_COLUMNS).schema
    values = []
    find_code = CategoryLookup.find_code
    monkeypatch.setattr(CategoryLookup, "find_code", lambda *args: values.append(args[1]) or find_code(*args))
    assert read_first_row(convert(X[7:8]), schema) == "[[7.0]]"
    assert values == ["id007"]


@pytest.mark.parametrize("row", [{"x": 1}, {"x": 1, "othr": 2}, [[1, 2, 3]], [1, 2]])
def test_wrong_columns_are_rejected(row):
    assert read_first_row(row, infer_schema(["a", "b"])).startswith("ValueError")
