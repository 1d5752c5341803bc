"""Text for column names, values and thresholds, in the types of the user's table and not their encodings."""

import datetime as dt
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from fastneighbors.core.columns.encodings import (
    NUMBERS,
    BooleanEncoding,
    CategoryEncoding,
    Encoding,
    TimeEncoding,
)
from fastneighbors.core.columns.reading import CLOCK_TIMES, DURATIONS, ZONED_DATES, as_time
from fastneighbors.core.data.column_labels import format_label
from fastneighbors.core.data.table import Schema
from fastneighbors.core.parameters import is_integer

_NANOSECONDS_PER_SECOND = 10**9
_NANOSECONDS_PER_MICROSECOND = 1000
_SECONDS_PER_DAY = 86400


def get_column_names(schema: Schema) -> list[str]:
    """Return the display name of every column."""
    return [get_column_name(schema, column) for column in range(schema.n_columns)]


def get_column_name(schema: Schema, column: int) -> str:
    """Return a column's display name. An unlabeled column or an integer label gives a name such as "x0"."""
    label = schema.labels[column] if schema.labels else column
    return f"x{label}" if is_integer(label) else format_label(label)


def get_encoding(schema: Schema, column: int) -> Encoding:
    """Return a column's encoding. A schema without encodings has only numeric columns."""
    return schema.encodings[column] if schema.encodings else NUMBERS


def format_category(category: Any) -> str:
    """Format a category. Strings are quoted."""
    if isinstance(category, str):
        return repr(str(category))
    if isinstance(category, dt.datetime | dt.timedelta):
        time_type, seconds, nanoseconds = as_time(category)
        return _format_time(time_type, seconds * _NANOSECONDS_PER_SECOND + nanoseconds)
    return _format_exact_number(category) if isinstance(category, float) else str(category)


def format_estimate(value: float) -> str:
    """Format a computed value with six significant digits, or as an integer from 1e5 to 1e15."""
    return f"{value:,.0f}" if 1e5 <= abs(value) < 1e15 else f"{value:.6g}"


def format_percentage(fraction: float) -> str:
    """Format a probability with up to three significant digits. Only 0 and 1 give "0%" and "100%"."""
    percent = 100 * fraction if fraction >= 1 else min(100 * fraction, 99.9)
    return np.format_float_positional(percent, precision=3, fractional=False, trim="-") + "%"


def make_number_formatter(values: list[float]) -> Callable[..., str]:
    """Return `format_number(value, sign="")`, with the decimals for three digits of the largest.

    With `sign="+"`, it also shows the sign of positive numbers.
    """
    n_decimals = 2 - math.floor(math.log10(max(map(abs, values)) or 1))
    format_spec = f",.{max(n_decimals, 0)}f" if abs(n_decimals) < 10 else ".6g"
    return lambda value, sign="": f"{value:{sign}z{format_spec}}"


def format_value(encoding: Encoding, value: float) -> str:
    """Format one element of a table, given its encoded `value`."""
    if isinstance(encoding, CategoryEncoding) and not encoding.categories:
        return "unused"  # The model stores none of the column's categories.
    if math.isnan(value):
        return "missing or unseen" if isinstance(encoding, CategoryEncoding) else "missing"
    if isinstance(encoding, CategoryEncoding | TimeEncoding):
        return format_threshold(encoding, float(value))
    if isinstance(encoding, BooleanEncoding) and value in (0, 1):
        return str(bool(value))
    return format_estimate(float(value))


def format_threshold(encoding: Encoding, threshold: float) -> str:
    """Format the bound that divides a column's original values as `threshold` divides the encoded ones."""
    if isinstance(encoding, CategoryEncoding):
        return format_category(encoding.categories[math.floor(threshold)])
    if isinstance(encoding, TimeEncoding):
        return _format_time(encoding.kind, _decode_time_threshold(encoding, threshold))
    return _format_exact_number(threshold)


def _format_exact_number(value: float) -> str:
    return repr(float(value)).removesuffix(".0")


def _decode_time_threshold(encoding: TimeEncoding, threshold: float) -> int:
    """Return the latest time, in nanoseconds, whose encoding is at most `threshold`.

    The result is rounded down to microseconds if the encoding has no origin and cannot tell the difference.
    """

    def encode_time(total_nanoseconds: int) -> float:
        seconds, nanoseconds = divmod(total_nanoseconds, _NANOSECONDS_PER_SECOND)
        return seconds - encoding.origin + nanoseconds / _NANOSECONDS_PER_SECOND

    # The encoding rounds, so search the times that are within its error of the exact inverse.
    estimate = math.floor((Fraction(threshold) + Fraction(encoding.origin)) * _NANOSECONDS_PER_SECOND)
    max_error = int(2 * math.ulp(threshold) * _NANOSECONDS_PER_SECOND + 2)
    low = estimate - max_error
    high = estimate + max_error
    while high - low > 1:
        middle = (low + high) // 2
        if encode_time(middle) <= threshold:
            low = middle
        else:
            high = middle
    rounded = low - low % _NANOSECONDS_PER_MICROSECOND
    return rounded if not encoding.origin and encode_time(rounded) == encode_time(low) else low


def _format_time(time_type: str, total_nanoseconds: int) -> str:
    """Format a date, a duration or a time of day. `time_type` is the `kind` of a `TimeEncoding`."""
    sign = "-" if time_type == DURATIONS and total_nanoseconds < 0 else ""
    seconds, nanoseconds = divmod(-total_nanoseconds if sign else total_nanoseconds, _NANOSECONDS_PER_SECOND)
    days, seconds = divmod(seconds, _SECONDS_PER_DAY)
    time_of_day = f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
    time_of_day += f".{nanoseconds:09}".rstrip("0").rstrip(".")
    if time_type == CLOCK_TIMES:
        return time_of_day
    if time_type == DURATIONS:
        return f"{sign}{days} days {time_of_day}" if days else sign + time_of_day
    date = str(np.datetime64(days, "D"))
    if time_type == ZONED_DATES:
        return f"{date} {time_of_day} UTC"
    return f"{date} {time_of_day}" if seconds or nanoseconds else date
