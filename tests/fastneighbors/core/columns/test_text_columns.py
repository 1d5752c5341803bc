"""Numbers, times and booleans that a CSV reader leaves as text give the clean result, or a named error."""

import io
import pickle
import re

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone

from fastneighbors import KNeighborsRegressor, KNNRegressor, NeighborIndex
from fastneighbors.core.columns import number_text
from fastneighbors.core.columns.encodings import CategoryEncoding, merge_encodings
from fastneighbors.core.data.validation import ANY_COLUMNS, read_matching_table, read_training_table
from tests.serialization.models import FIXTURE_DIRECTORY
from trees import DecisionTreeRegressor, RandomForestRegressor

ROW_COUNT = 120
rng = np.random.default_rng(0)
PRICES = rng.integers(-500_000, 200_000_000, ROW_COUNT) // rng.choice([1, 1000], ROW_COUNT) / 100
COUNTS = np.r_[1230, rng.integers(1, 9000, ROW_COUNT - 1)]
DAYS = pd.Timestamp("2021-01-01") + pd.to_timedelta(rng.integers(0, 1500, ROW_COUNT), "D")
TIMESTAMPS = DAYS + pd.to_timedelta(rng.integers(0, 1440, ROW_COUNT), "min")
FLAGS = rng.random(ROW_COUNT) < 0.5
EUROPEAN = str.maketrans(",.", ".,")

NUMBER_FORMS = {
    "thousands": lambda value: f"{value:,.2f}",
    "decimal comma": lambda value: f"{value:.2f}".translate(EUROPEAN),
    "european": lambda value: f"{value:,.2f}".translate(EUROPEAN),
    "no-break spaces": lambda value: f"{value:,.2f}".replace(",", "\u202f").replace(".", ",") + "\xa0€",
    "apostrophes": lambda value: f"CHF {value:,.2f}".replace(",", "'"),
    "dollars": lambda value: f"${value:,.2f}",
    "accounting": lambda value: f"({-value:,.2f})" if value < 0 else f" {value:,.2f} ",
    "accounting dollars": lambda value: f"$ ({-value:,.2f})" if value < 0 else f"$ {value:,.2f}",
    "trailing minus": lambda value: f"{abs(value):.2f}" + "-" * int(value < 0),
    "unicode minus": lambda value: f"{value}".replace("-", "\N{MINUS SIGN}"),
    "unit": lambda value: f"{value:.2f} kg",
    "attached unit": lambda value: f"{value:.2f}KG" if value < 900 else f"{value:.2f}kg",
}
DATE_FORMS = ["%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%m/%d/%y", "%d-%b-%y", "%d%b%Y"]
DATE_FORMS += ["%b %d, %Y", "%A, %d %B %Y", " %Y-%m-%d "]
TIMESTAMP_FORMS = ["%Y-%m-%dT%H:%M:%S", "%Y-%m-%d %H:%M", "%m/%d/%Y %I:%M %p", "%a %b %d %H:%M:%S %Y"]
FORMS = {name: (PRICES, [*map(form, PRICES)]) for name, form in NUMBER_FORMS.items()}
FORMS |= {form: (DAYS, DAYS.strftime(form)) for form in DATE_FORMS}
FORMS |= {form: (TIMESTAMPS, TIMESTAMPS.strftime(form)) for form in TIMESTAMP_FORMS}
FORMS |= {
    f"marker {marker!r}": (np.where(FLAGS, COUNTS, np.nan), np.where(FLAGS, COUNTS.astype(str), marker))
    for marker in ["?", "-", " ", "n.a.", "Missing", "#DIV/0!", " NULL"]
}
FORMS |= {
    "integer thousands": (COUNTS, [f"{count:,}" for count in COUNTS]),
    "integer dollars": (COUNTS + 1000, [f"${count + 1000:,}" for count in COUNTS]),
    "accounting zero": (COUNTS * FLAGS, np.where(FLAGS, [f"$ {count:,}.00" for count in COUNTS], " $ - ")),
    "rate": (COUNTS, [f"USD{count}/month" for count in COUNTS]),
    "whole hour": (TIMESTAMPS.floor("h"), TIMESTAMPS.strftime("%b %d, %Y %I %p")),
    "percent": (COUNTS / 10, [f"{count / 10}%" for count in COUNTS]),
    "time zone": (TIMESTAMPS.tz_localize("UTC"), TIMESTAMPS.tz_localize("UTC").tz_convert("CET").astype(str)),
    "duration": (TIMESTAMPS - DAYS[0], (TIMESTAMPS - DAYS[0]).astype(str)),
    "time of day": (TIMESTAMPS.time, TIMESTAMPS.strftime("%I:%M %p")),
    "true and false": (FLAGS, np.where(FLAGS, " true", "FALSE ")),
    "yes and no": (FLAGS, np.where(FLAGS, rng.choice(["Yes", "y"], ROW_COUNT), "NO")),
}
# Without training text, a value of these forms has two readings.
NEEDS_TRAINING_TEXT = {"%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%m/%d/%y", "%m/%d/%Y %I:%M %p"}
NEEDS_TRAINING_TEXT |= {"integer thousands", "percent", "rate"}
MODELS = [KNNRegressor(3, "uniform", "standard"), RandomForestRegressor(3, random_state=0)]


def write_csv(values):
    return io.StringIO(pd.DataFrame({"x": values, "other": 0.0}).to_csv(index=False))


def read_csv(values, **options):
    return pd.read_csv(write_csv(values), **options)


def make_frame(values):
    return pd.DataFrame({"x": values, "other": 0.0})


def encode_column(training, later=None):
    table = read_training_table(training, ANY_COLUMNS)
    if later is not None:
        table = read_matching_table(later, ANY_COLUMNS, table.schema, "the model")
    return table.read_rows(slice(None))[:, 0]


def get_encoding(data, categorical_features=None):
    return read_training_table(data, ANY_COLUMNS, categorical_features).schema.encodings[0]


@pytest.mark.parametrize("form", FORMS)
def test_csv_form_gives_clean_values_at_fit_and_predict(form):
    clean = make_frame(FORMS[form][0])
    text = read_csv(FORMS[form][1])
    expected = encode_column(clean)
    for frame in (text, pl.from_pandas(text), pa.Table.from_pandas(text)):
        assert_array_equal(encode_column(frame), expected)
    for row in range(12):
        assert_array_equal(encode_column(text, read_csv(FORMS[form][1][row : row + 1])), expected[row])
    if form == "percent":
        with pytest.raises(ValueError, match=r"column 'x' .* scale is unknown"):
            encode_column(text, clean)
    else:
        assert_array_equal(encode_column(text, clean), expected)
    if form in NEEDS_TRAINING_TEXT:
        with pytest.raises(
            ValueError, match=r"column 'x' holds the text .*(ambiguous|decimal comma|without)"
        ):
            encode_column(clean, text)
    else:
        assert_array_equal(encode_column(clean, text), expected)


@pytest.mark.parametrize("model", MODELS, ids=repr)
@pytest.mark.parametrize("form", ["european", "unit", "integer thousands", "%d/%m/%Y", "true and false"])
def test_model_keeps_text_format_when_saved(model, form, tmp_path):
    clean = make_frame(FORMS[form][0])
    text = read_csv(FORMS[form][1])
    expected = clone(model).fit(clean, COUNTS).predict(clean)
    fitted = clone(model).fit(text, COUNTS)
    fitted.save(tmp_path / "model")
    for copy in (fitted, type(model).load(tmp_path / "model"), pickle.loads(pickle.dumps(fitted))):
        assert_array_equal(copy.predict(text), expected)
        assert copy._schema.encodings == fitted._schema.encodings


def test_numpy_string_array_from_mixed_rows():
    rows = [
        [int(count), float(price), bool(flag), "ab"[int(flag)]]
        for count, price, flag in zip(COUNTS, PRICES, FLAGS, strict=True)
    ]
    expected, actual = (read_training_table(data, ANY_COLUMNS) for data in (rows, np.array(rows)))
    assert actual.schema == expected.schema
    assert_array_equal(actual.read_rows(slice(None)), expected.read_rows(slice(None)))


def test_recognition_stops_early_on_categories(monkeypatch):
    texts = []
    parse_token = number_text._parse_token
    monkeypatch.setattr(number_text, "_parse_token", lambda text: texts.append(text) or parse_token(text))
    assert (
        len(get_encoding(make_frame([f"user{index}@example.org" for index in range(1000)])).categories)
        == 1000
    )
    assert 0 < len(texts) <= 201


def test_iso_text_keeps_nanoseconds():
    timestamps = TIMESTAMPS.as_unit("ns")[0] + pd.to_timedelta(COUNTS, "ns")
    assert_array_equal(encode_column(read_csv(timestamps)), encode_column(make_frame(timestamps)))


@pytest.mark.parametrize(
    "values",
    [
        [str(10_000 + 37 * index) for index in range(40)],
        [f"{37 * index:05}" for index in range(40)] + ["?"],
        [f"A{index}" for index in range(40)],
        [f"{index}B" for index in range(40)],
        [f"{index}{letter}" for index in range(40) for letter in "ABCEGKLM"],
        [
            f"{index} {street} St"
            for index in range(9)
            for street in ["Oak", "Elm", "Ash", "Fir", "Bay", "Yew"]
        ],
        [f"3.{index}.1" for index in range(40)],
        [f"10.0.{index}.1" for index in range(40)],
        [f"{index}-{index + 4}" for index in range(0, 100, 5)],
        [f"555-{1000 + index}" for index in range(40)],
        [f"{1900 + index}-AB-{index}" for index in range(40)],
        [str(92_100 + index) for index in range(36)] + ["92100-1234"],
        [str(85_000 + index) for index in range(40)] + ["85123A", "POST"],
        [f"192.168.100.{95 + index}" for index in range(20)],
        [f"{year}-{(year + 1) % 100:02}" for year in range(2000, 2016)],
        ["S", "M", "L", "S/M/L"],
        ["1st", "2nd", "3rd"],
        ["50-", "55-", "60-"],
        ["3.1.12", "3.2.10"],
        [f"{index:02}{suffix}" for index in range(20) for suffix in ("", ".1")] + ["A"],
        ["1", "2", "3+"],
        ["6 months", "1 year", "2 years"],
        ["May", "June", "NA"],
        ["yes", "no", "unknown"],
    ],
    ids=lambda values: values[-1],
)
def test_codes_stay_categories(values):
    assert get_encoding(make_frame(values)).categories == sorted(values)


@pytest.mark.parametrize("values", [FORMS["dollars"][1], ["03/04/2024", "05/06/2024"], ["1,234", "5,678"]])
def test_declared_categories_take_precedence(values):
    frame = make_frame(values)
    assert get_encoding(frame, ["x"]).categories == sorted(set(values))
    assert get_encoding(frame.astype({"x": "category"})).categories == sorted(set(values))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["1,234", "5,678"], "'1,234', which is 1234 with a decimal point and 1.234 with a decimal comma"),
        (["1.234 €", "5.678 €"], "'1.234 €', which is 1.234 with"),
        (["1,234.5", "12,5"], "'12,5', whose decimal mark differs"),
        ([f"{index} {'kg' if index % 2 else 'g'}" for index in range(20)], "whose unit differs"),
        ([f"${index}.5{'K' if index % 2 else 'M'}" for index in range(20)], "whose unit differs"),
        ([f"{index}%" for index in range(20)] + ["0.5"], "'0.5', which lacks the unit"),
        ([f"{index}.5" for index in range(20)] + ["see note"], "'see note', which is not a number"),
        ([str(10_000 + index) for index in range(20)] + ["?"], "numbers or codes"),
        (["03/04/2024", "05/06/2024"], "'03/04/2024', whose order of day, month and year is ambiguous"),
        (["13/04/2024", "04/13/2024"], "differs from that of other rows"),
        (["2024-03-04 10:00Z", "2024-03-04 10:00"], "mixes dates"),
        ([*DAYS.strftime("%Y-%m-%d"), "2024-02-30"], "'2024-02-30', which is not a complete, valid date"),
        (TIMESTAMPS.strftime("%Y-%m-%d %H:%M CST"), "CST', which is not a complete"),
        ([f"{day} März 2024" for day in range(1, 20)], "März 2024', which is not a complete"),
        ([f"{day}.3.24" for day in range(1, 20)], "'1.3.24', which is not a complete"),
        ([f"03/25/{year}" for year in range(50, 70)], "'03/25/50', which is not a complete"),
    ],
)
def test_text_without_one_reading_is_rejected_unless_marked(values, message):
    with pytest.raises(ValueError, match=f"column 'x' holds the text.*{message}.*categorical_features"):
        encode_column(make_frame(values))
    assert isinstance(get_encoding(make_frame(values), ["x"]), CategoryEncoding)


@pytest.mark.parametrize(
    ("training", "later", "message", "corrected", "expected"),
    [
        (["5 kg", "6 kg"], ["500 g"], "its unit was 'kg'", ["0.5 kg"], [0.5]),
        (["5%", "6%"], [0.05], "Write it as text with '%'", ["5%"], [5]),
        ([0.05, 0.06], ["5%"], "scale of the training column", [0.05], [0.05]),
        ([1.5, 2.5], ["7", "3B"], "'3B', which is not a number", ["7", None], [7, np.nan]),
        ([1.5, 2.5], ["1.234", "12,5"], "'1.234', which is 1.234 with", [1234, 12.5], [1234, 12.5]),
        ([True, False], ["True", "maybe"], "'maybe', .* True or False", ["True", False], [1, 0]),
        (["13/01/1970"], ["01/13/1970"], "date order was 'dmy'", ["1970-01-13"], [12 * 86_400]),
        (["1970-01-13"], ["soon"], "ISO 8601", ["1970-01-02 00:01", None], [86_460, np.nan]),
        (["a", "b"], [1], "categories such as 'a'. Convert", ["b"], [1]),
    ],
)
def test_error_at_predict_has_working_remedy(training, later, message, corrected, expected):
    with pytest.raises(ValueError, match=f"column 'x' holds .*{message}"):
        encode_column(make_frame(training), make_frame(later))
    assert_array_equal(encode_column(make_frame(training), make_frame(corrected)), expected)


def test_remedies_for_ambiguous_text_give_each_reading():
    numbers = ["1,234", "5,678"]
    assert_array_equal(encode_column(read_csv(numbers, thousands=",")), [1234, 5678])
    assert_array_equal(encode_column(read_csv(numbers, decimal=",", thousands=".")), [1.234, 5.678])
    dates = pd.Series(["02/01/1970"])
    assert encode_column(make_frame(pd.to_datetime(dates, format="%d/%m/%Y"))) == [86_400]
    assert encode_column(make_frame(pd.to_datetime(dates, format="%m/%d/%Y"))) == [31 * 86_400]
    digits = pd.Series(["10001", "?"])
    assert_array_equal(encode_column(make_frame(pd.to_numeric(digits, errors="coerce"))), [10_001, np.nan])


def test_thousands_misread_by_read_csv_are_rejected():
    training = read_csv(["1.234", "12,5", "987"])
    assert encode_column(training, read_csv(["987"])) == [987]
    for text in ("1.234", "2.000"):
        with pytest.raises(ValueError, match=f"may be the text '{text}' misread.*dtype=str"):
            encode_column(training, read_csv([text]))
    assert_array_equal(encode_column(training, read_csv(["1.234", "2.000"], dtype=str)), [1234, 2000])


def test_numeric_models_read_numeric_text_and_reject_categories():
    clean = make_frame(PRICES)
    text = read_csv(FORMS["unit"][1])
    index = NeighborIndex(text)
    assert_array_equal(index.query(text, 3), NeighborIndex(clean).query(clean, 3))
    with pytest.raises(ValueError, match="its unit was 'kg'"):
        index.query(make_frame(["5 g"]), 1)
    predictions = [KNeighborsRegressor().fit(frame, COUNTS).predict(frame) for frame in (text, clean)]
    assert_array_equal(*predictions)
    for values in (["a", "b"], ["10001", "10002"], ["2024-01-01", "2024-01-02"]):
        with pytest.raises(ValueError, match=r"column 'x' holds the text .* not numbers"):
            NeighborIndex(make_frame(values))


@pytest.mark.parametrize(
    "partitions",
    [(["12", "15"], ["1,234.5"], ["?"]), (["01/01/2024"], ["13/01/2024"]), (["7"], ["1.5"]), (["7"], ["a"])],
)
def test_partitions_agree_on_the_encoding_of_the_whole_column(partitions):
    frames = [make_frame(values).assign(other="a") for values in partitions]
    assert merge_encodings([*map(get_encoding, frames)], "x") == get_encoding(pd.concat(frames))


def test_version_1_model_keeps_text_as_categories(tmp_path):
    model = DecisionTreeRegressor.load(FIXTURE_DIRECTORY / "text_categories.v1")
    model.save(tmp_path / "model")
    rows = pd.DataFrame(
        {
            "price": ["$1,000.50", "$3,999.00", "$4,000.50", "$4,000.50"],
            "day": ["2024-02-01", "2024-01-01", "2024-01-31", "2024-01-01"],
            "color": ["blue", "red", " RED", "BLUE"],
        }
    )
    for loaded in (model, DecisionTreeRegressor.load(tmp_path / "model")):
        assert loaded.predict(rows).tolist() == [111, 4, 114, 104]  # as release 0.1.0 predicts


def test_codes_that_differ_by_trailing_zeros_are_not_merged():
    for values in (["3.1", "3.10", "3.9", "unknown"], ["1,2", "1,20", "2,3", "2,30"]):
        assert get_encoding(make_frame(values)).categories == values
    with pytest.raises(ValueError, match=r"'3.1', and also '3.10'.*categorical_features"):
        get_encoding(make_frame([f"3.{minor}" for minor in range(15)]))


@pytest.mark.parametrize("template", ["{} €", "{}%", "€{}"])
def test_remedies_for_ambiguous_text_with_a_unit_give_each_reading(template):
    column = pd.Series([template.format("1,234"), template.format("5,678")])
    with pytest.raises(ValueError, match="decimal comma") as error:
        get_encoding(make_frame(column))
    expressions = re.findall(r"(pandas\.to_numeric.*?) for the", str(error.value))
    results = [eval(expression, {"pandas": pd, "column": column}).tolist() for expression in expressions]
    assert results == [[1234, 5678], [1.234, 5.678]]


@pytest.mark.parametrize("template", ["R{:,.2f}", "US ${:,.2f}", "{:.0f}mAh", "{:.0f} L/100km", "{:.2f}/10"])
def test_numbers_with_unknown_unit_are_rejected_with_working_remedy(template):
    column = pd.Series(map(template.format, COUNTS))
    with pytest.raises(ValueError, match=r"column 'x' .* unknown unit.*categorical_features") as error:
        get_encoding(make_frame(column))
    expression = re.search(r"pandas.*\)", str(error.value))[0]
    assert_array_equal(eval(expression, {"pandas": pd, "column": column}), COUNTS)


@pytest.mark.parametrize(
    "time_format", ["%Y%m%d %H:%M:%S", "%Y%m%d_%H%M%S", "%d/%b/%Y:%H:%M:%S +0000", "%Y-%m-%d-%H.%M.%S"]
)
def test_timestamps_in_unsupported_format_are_rejected(time_format):
    with pytest.raises(ValueError, match=r"column 'x' .* unsupported format.*categorical_features"):
        get_encoding(make_frame(TIMESTAMPS.strftime(time_format)))


@pytest.mark.parametrize(
    "template", ["user{}", "shop {}", "img{}.jpg", "{}@example.org", "10.0.{}.1", "{:04}B"]
)
def test_many_distinct_ids_stay_categories(template):
    assert isinstance(get_encoding(make_frame([*map(template.format, range(200))])), CategoryEncoding)
