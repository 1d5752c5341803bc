"""Serialization of column encodings."""

from typing import Any

from fastneighbors.core.columns.encodings import (
    ALL_MISSING,
    NUMBERS,
    BooleanEncoding,
    CategoryEncoding,
    Encoding,
    NumberEncoding,
    NumberTextEncoding,
    TimeEncoding,
)
from fastneighbors.core.columns.number_text import NumberFormat
from fastneighbors.core.columns.reading import CLOCK_TIMES, DATES, DURATIONS, ZONED_DATES
from fastneighbors.core.columns.time_text import DATE_ORDERS
from fastneighbors.core.serialization.reader import FieldReader

# Both are keyed by the "kind" entry of the file.
_TIME_KINDS = {"dates": DATES, "zoned_dates": ZONED_DATES, "durations": DURATIONS, "clock_times": CLOCK_TIMES}
_NUMBER_ENCODINGS = {
    "numbers": NUMBERS,
    "booleans": BooleanEncoding(),
    "blank": ALL_MISSING,
    "parsed_numbers": NumberEncoding(requires_parsing=True),
    "parsed_booleans": BooleanEncoding(requires_parsing=True),
}


def serialize_encoding(encoding: Encoding) -> dict[str, Any]:
    if isinstance(encoding, CategoryEncoding):
        return {
            "kind": "ordered_levels" if encoding.is_ordered else "levels",
            "levels": encoding.categories,
            "n_dropped": encoding.n_dropped,
            "normalizes": encoding.normalizes,
            "is_boolean": encoding.is_boolean,
            "exact_levels": list(encoding.exact_categories),
        }
    if isinstance(encoding, TimeEncoding):
        kind = next(name for name, time_kind in _TIME_KINDS.items() if time_kind == encoding.kind)
        return {"kind": kind, "origin": encoding.origin, "date_order": encoding.date_order}
    if isinstance(encoding, NumberTextEncoding):
        return {
            "kind": "number_text",
            "decimal_mark": encoding.number_format.decimal_mark,
            "unit": encoding.number_format.unit,
            "has_point_groups": encoding.number_format.has_point_groups,
        }
    kinds = {(known, known.requires_parsing): name for name, known in _NUMBER_ENCODINGS.items()}
    return {"kind": kinds[encoding, encoding.requires_parsing]}


def deserialize_encoding(reader: FieldReader) -> Encoding:
    kind = reader["kind"].read_choice(
        [*_NUMBER_ENCODINGS, "number_text", "levels", "ordered_levels", *_TIME_KINDS]
    )
    if kind in _NUMBER_ENCODINGS:
        return _NUMBER_ENCODINGS[kind]
    if kind == "number_text":
        number_format = NumberFormat(
            decimal_mark=reader["decimal_mark"].read_choice([".", ",", None]),
            unit=reader["unit"].read_string(),
            has_point_groups=reader["has_point_groups"].read_bool(),
        )
        return NumberTextEncoding(number_format)
    if kind in _TIME_KINDS:
        date_order = reader["date_order"].read_choice([*DATE_ORDERS, None]) if reader.version > 1 else None
        return TimeEncoding(_TIME_KINDS[kind], reader["origin"].read_float(), date_order)
    categories = reader["levels"].read_value(list)
    reader["levels"].check_condition(len(set(categories)) == len(categories), "list distinct categories")
    if reader.version == 1:
        return CategoryEncoding(categories, is_ordered=kind == "ordered_levels")
    exact_categories = tuple(reader["exact_levels"].read_value(list))
    reader["exact_levels"].check_condition(
        set(exact_categories) <= set(categories), "list only known categories"
    )
    return CategoryEncoding(
        categories,
        is_ordered=kind == "ordered_levels",
        n_dropped=reader["n_dropped"].read_int(0),
        normalizes=reader["normalizes"].read_bool(),
        is_boolean=reader["is_boolean"].read_bool(),
        exact_categories=exact_categories,
    )
