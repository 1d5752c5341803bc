"""Dates, times of day and durations written as text."""

import calendar
import datetime as dt
import re
from contextlib import suppress
from typing import Any

import numpy as np

from fastneighbors.core.columns.reading import CategoryColumn, TimeColumn, as_time
from fastneighbors.core.columns.text import (
    MAX_UNPARSED_VALUES,
    MIN_VALUES_TO_REJECT,
    TextError,
    is_missing_marker,
    normalize_spaces,
)

DATE_ORDERS = ("dmy", "mdy", "ymd")

_MAX_UNPARSED_FRACTION = 0.2
_MAX_TEXT_LENGTH = 64
_YEARS = range(1600, 2300)  # of dates that are not ISO 8601; other numbers are more likely parts of codes
_AMBIGUOUS_YEARS = range(2040, 2069)  # what strptime makes of "40" to "68", which may be birth years
# Every supported form has one of these, and most other text does not.
_TIME_HINT = re.compile(
    r"[0-9][-/.:T年] ?[0-9]|[^\W\d]{3}[-/., ]{0,2}[0-9]{1,4}\b|[0-9][-/. ]{1,2}[^\W\d]{3}|[a-z]{3} [0-9]"
)
_ISO = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}(?:$|[T ][0-9]{2})|[0-9]{8}T[0-9]{4}")
_NANOSECONDS = re.compile(r":[0-9]{2}[.,][0-9]{6}([0-9]{1,3})")
_CLOCK = re.compile(
    r"(?:^|,? (?:at |- )?\+?|(?<=[0-9])t)([0-9]{1,2})(:[0-9]{2}(?::[0-9]{2}(?:[.,][0-9]+)?)?)"
    r"(?: ?([ap])\.?m\.?)? ?(z|utc|gmt)? ?([-+][0-9]{2}(?::?[0-9]{2})?)?(?= |$)"
)
_WHOLE_HOUR = re.compile(r"((?:^| )[0-9]{1,2})(?= ?[ap]m\b)")
_DAY_COUNT = re.compile(r"(-?[0-9]{1,6}) days?")
_WEEKDAY = re.compile(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? ")
_WORD_SEPARATOR = re.compile(
    r"(?:(?<=[0-9])(?:st|nd|rd|th))?[-/., ]+(?:of )?|(?<=[0-9])(?=[a-z]{3}[0-9])|(?<=[a-z]{3})(?=[0-9])"
)
_NUMERIC_DATE = re.compile(r"[0-9]{1,4}([-/.]) ?[0-9]{1,2}\1 ?[0-9]{1,4}\.?")
_NUMERIC_MONTH = re.compile(r"[0-9]{4}[-/][0-9]{2}|[0-9]{1,2}/[0-9]{4}|[0-9]{2}-[0-9]{4}")
_SEASON = re.compile(r"([0-9]{4})[-/]([0-9]{2})")
_FOREIGN_DATE = re.compile(
    r"[0-9]{1,2}\.? (?:de )?[^\W\d]{3,}\.? (?:de )?(?:19|20)[0-9]{2}|[0-9]{4}年[0-9]+月.*"
)
_MONTH_NUMBERS = {
    spelling: str(month.value)
    for month in calendar.Month
    for spelling in (month.name.lower(), month.name[:3].lower())
} | {"sept": "9"}
# By the index of the month's name and the number of words. Names become numbers, so the locale is not used.
_NAMED_MONTH_FORMATS = {
    (0, 2): ["%m %Y"],
    (1, 2): ["%Y %m"],
    (0, 3): ["%m %d %Y", "%m %d %y"],
    (1, 3): ["%d %m %Y", "%Y %m %d", "%d %m %y"],
}

type _Readings = dict[str, tuple[Any, ...]]  # from date order to the result of `as_time`
type _Dates = dict[str, dt.date]  # by date order


class TimeParser:
    """Finds every reading of a text. Timestamps share dates, so each date is parsed once."""

    def __init__(self) -> None:
        self._dates: dict[str, _Dates | None] = {}

    def find_readings(self, value: Any) -> _Readings | None:
        """Return None if `value` does not resemble a time, and no readings if it does but is invalid."""
        if not isinstance(value, str | bytes):
            return dict.fromkeys(DATE_ORDERS, parts) if (parts := as_time(value)) else None
        if len(text := normalize_spaces(value)) > _MAX_TEXT_LENGTH or not _TIME_HINT.search(text):
            return None
        times = self._parse_times(text)
        if not times:
            return None if times is None else {}
        # Python's times stop at microseconds.
        nanoseconds = int(match[1].ljust(3, "0")) if (match := _NANOSECONDS.search(text)) else 0
        distinct = {time: as_time(time) for time in set(times.values())}
        return {
            order: (*distinct[time][:2], distinct[time][2] + nanoseconds) for order, time in times.items()
        }

    def _parse_times(self, text: str) -> dict[str, Any] | None:
        if _ISO.match(text):
            with suppress(ValueError):
                return dict.fromkeys(DATE_ORDERS, dt.datetime.fromisoformat(text))
        text = _WHOLE_HOUR.sub(r"\1:00", text.casefold())
        clock = dt.time()
        if ":" in text and (match := _CLOCK.search(text)):
            text = (text[: match.start()] + " " + text[match.end() :]).strip()
            try:
                clock = _parse_clock(*match.groups(""))
            except ValueError:
                return {} if not text or self._find_dates(text) else None
            if not text:
                return dict.fromkeys(DATE_ORDERS, clock)
            if day_count := _DAY_COUNT.fullmatch(text):
                elapsed = dt.datetime.combine(dt.date.min, clock, None) - dt.datetime.min
                return dict.fromkeys(DATE_ORDERS, dt.timedelta(int(day_count[1])) + elapsed)
            # A time zone abbreviation such as "CST" has several meanings.
            date_text, _, zone = text.rpartition(" ")
            if zone.isalpha() and len(zone) <= 4 and self._find_dates(date_text.strip()):
                return {}
        if (dates := self._find_dates(text)) is None:
            return None
        return {order: dt.datetime.combine(date, clock) for order, date in dates.items()}

    def _find_dates(self, text: str) -> _Dates | None:
        if text not in self._dates:
            self._dates[text] = _parse_date(text)
        return self._dates[text]


def infer_times(column: CategoryColumn) -> tuple[TimeColumn, str | None] | None:
    """Return a text column as times, with its date order if it shows one, or None if it holds no times.

    Raises `TextError` if it holds times with no single reading.
    """
    parser = TimeParser()
    readings: dict[Any, _Readings] = {}
    unparsed = []
    max_unparsed = max(MAX_UNPARSED_VALUES, _MAX_UNPARSED_FRACTION * len(column.categories))
    for value in column.categories:
        if (value_readings := parser.find_readings(value)) is not None:
            readings[value] = value_readings
        elif not is_missing_marker(value):
            unparsed.append(value)
            if len(unparsed) > max_unparsed:
                return None
    unparsed += [value for value, value_readings in readings.items() if not value_readings]
    if unparsed and len(readings) >= MIN_VALUES_TO_REJECT and not all(map(_is_season, readings)):
        raise _make_parse_error(min(unparsed, key=str))
    if unparsed or not readings:
        return None
    orders = list(DATE_ORDERS)
    for value, value_readings in readings.items():
        if not (orders := [order for order in orders if order in value_readings]):
            raise TextError(
                value,
                "whose order of day and month differs from that of other rows. Write all as YYYY-MM-DD.",
            )
    selected = {value: _select_reading(value, readings[value], orders) for value in readings}
    return _assemble_times(column, selected), orders[0] if len(orders) == 1 else None


def parse_times(column: CategoryColumn, date_order: str | None) -> TimeColumn | None:
    """Return a text column as times, or None if it holds only missing markers.

    A reading depends only on its text and on `date_order`.
    """
    parser = TimeParser()
    selected = {
        value: parts for value in column.categories if (parts := parse_time(value, date_order, parser))
    }
    return _assemble_times(column, selected) if selected else None


def parse_time(value: Any, date_order: str | None, parser: TimeParser) -> tuple[Any, ...]:
    """Return one value as `as_time` does, or an empty tuple for a missing marker."""
    if readings := parser.find_readings(value):
        # Text that contradicts the training order shows that the other rows would be misread.
        if date_order and date_order not in readings:
            raise TextError(
                value, f"but in training its date order was {date_order!r}. Write all as YYYY-MM-DD."
            )
        return _select_reading(value, readings, [date_order] if date_order else list(readings))
    if isinstance(value, str) and (day_count := _DAY_COUNT.fullmatch(value)):
        return as_time(dt.timedelta(int(day_count[1])))
    if not is_missing_marker(value):
        raise _make_parse_error(value)
    return ()


def _is_season(value: Any) -> bool:
    """Return whether `value` names two consecutive years, as "2011-12" does. It may resemble a month."""
    match = _SEASON.fullmatch(str(value))
    return match is not None and (int(match[1]) + 1) % 100 == int(match[2])


def _select_reading(value: Any, readings: _Readings, orders: list[str]) -> tuple[Any, ...]:
    if len({readings[order] for order in orders}) > 1:
        raise TextError(
            value,
            "whose order of day, month and year is ambiguous. Convert the column with its format, as in "
            "pandas.to_datetime(column, format='%d/%m/%Y') or format='%m/%d/%Y'.",
        )
    return readings[orders[0]]


def _assemble_times(column: CategoryColumn, selected: dict[Any, tuple[Any, ...]]) -> TimeColumn:
    examples = {reading[0]: value for value, reading in selected.items()}
    kind, *other_kinds = examples
    if other_kinds:
        raise TextError(
            examples[kind],
            f"and also {examples[other_kinds[0]]!r}: it mixes {kind} and {other_kinds[0]}. Write all "
            "in one form.",
        )
    missing = (kind, np.nan, np.nan)
    parts = np.array([*(selected.get(value, missing)[1:] for value in column.categories), missing[1:]])
    return TimeColumn(kind, parts[column.codes, 0], parts[column.codes, 1] / 1e9)


def _parse_clock(hour: str, remainder: str, meridiem: str, utc: str, offset: str) -> dt.time:
    if meridiem and int(hour) <= 12:
        hour = str(int(hour) % 12 + 12 * (meridiem == "p"))
    if hour == "24":  # fromisoformat would wrap it to the start of the same day.
        raise ValueError("hour must be less than 24")
    return dt.time.fromisoformat(hour.zfill(2) + remainder + (offset or ("Z" if utc else "")))


def _parse_date(text: str) -> _Dates | None:
    text = _WEEKDAY.sub("", text)
    words = _WORD_SEPARATOR.split(text.rstrip("."))
    month_index = next((index for index, word in enumerate(words) if word in _MONTH_NUMBERS), None)
    formats: dict[str, tuple[str, ...]]
    if _NUMERIC_DATE.fullmatch(text):
        if len(words[0]) == 4:
            formats = dict.fromkeys(DATE_ORDERS, ("%Y %m %d",))
        else:
            formats = {"dmy": ("%d %m %Y", "%d %m %y"), "mdy": ("%m %d %Y", "%m %d %y"), "ymd": ("%y %m %d",)}
    elif _NUMERIC_MONTH.fullmatch(text):
        formats = dict.fromkeys(DATE_ORDERS, ("%Y %m" if len(words[0]) == 4 else "%m %Y",))
    elif month_index is not None and (month_index, len(words)) in _NAMED_MONTH_FORMATS:
        words[month_index] = _MONTH_NUMBERS[words[month_index]]
        if not all(word.isdigit() for word in words):
            return None
        formats = dict.fromkeys(DATE_ORDERS, tuple(_NAMED_MONTH_FORMATS[month_index, len(words)]))
    else:
        return {} if _FOREIGN_DATE.fullmatch(text) else None
    parsed = {options: _try_formats(" ".join(words), options) for options in set(formats.values())}
    dates = {order: date for order, options in formats.items() if (date := parsed[options])}
    if max(map(len, words)) < 4 and dates:
        may_be_version = month_index is None and "/" not in text and min(map(len, words)) < 2  # "3.1.12"
        if may_be_version or any(date.year in _AMBIGUOUS_YEARS for date in dates.values()):
            return {}
    return dates or (None if month_index is None else {})


def _try_formats(text: str, formats: tuple[str, ...]) -> dt.date | None:
    for date_format in formats:
        with suppress(ValueError):
            if (date := dt.date.strptime(text, date_format)).year in _YEARS:
                return date
    return None


def _make_parse_error(value: Any) -> TextError:
    return TextError(
        value,
        "which is not a complete, valid date or time. Write it in ISO 8601, with a four-digit year and any "
        "time zone as an offset, as in '2024-03-25 14:30+01:00', or replace it with None if it is missing. "
        "Convert a duration to a number of seconds.",
    )
