"""Find the training category that a value denotes, however a file or a library has spelled it."""

import datetime as dt
import re
from functools import cached_property
from typing import Any

import numpy as np

from fastneighbors.core.columns.reading import MAX_EXACT_INTEGER, as_time, is_number
from fastneighbors.core.columns.text import BOOLEAN_WORDS, is_missing_marker, normalize_text, parse_true_false
from fastneighbors.core.columns.time_text import TimeParser

_INTEGER = re.compile(r"([-+]?[0-9]{1,40})(?:\.0*)?")
_FRACTION = re.compile(r"[-+]?[0-9]*\.[0-9]+(?:e[-+]?[0-9]+)?|[-+]?[0-9]+e[-+][0-9]+")
_ISO_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
_MAX_FLOAT32 = float(np.finfo(np.float32).max)
_MAX_ID = 2**64
_AMBIGUOUS = -1  # the code of a key that several categories share


class CategoryLookup:
    """Maps a value to an equal category, or else to the only one that is equal after normalization."""

    def __init__(
        self, categories: list[Any], normalizes: bool, is_boolean: bool, exact_categories: tuple[Any, ...]
    ) -> None:
        self._categories = categories
        self._normalizes = normalizes
        self._is_boolean = is_boolean
        self._exact_categories = frozenset(exact_categories)
        codes = {category: code for code, category in enumerate(categories)}
        days = {
            day: code
            for category, code in codes.items()
            if isinstance(category, dt.date)
            for day in _list_equal_days(category)
        }
        self._codes = days | codes if days else codes

    @cached_property
    def has_large_integers(self) -> bool:
        """Whether a category is an integer that float64 may round, as a number or as text."""
        candidates = (
            category for category in self._categories if not isinstance(category, str) or category.isdecimal()
        )
        return any(
            isinstance(key, int) and abs(key) >= MAX_EXACT_INTEGER for key in map(self._make_key, candidates)
        )

    def find_code(self, value: Any) -> float:
        """Return the index of the category that `value` denotes, or NaN if there is none."""
        code = self._codes.get(value)
        if code is None and self._normalizes:
            code = self._find_normalized_code(self._make_key(value))
        return np.nan if code is None or code == _AMBIGUOUS else code

    def is_unseen(self, value: Any) -> bool:
        """Return whether `value` matches no category and does not denote a missing value."""
        return bool(np.isnan(self.find_code(value))) and not self._is_missing_marker(value)

    def requires_exact_match(self, category: Any) -> bool:
        """Whether another category is equal to `category` after normalization."""
        return self._normalizes and any(
            self._normalized_codes.get(key) == _AMBIGUOUS for key in _list_keys(self._make_key(category))
        )

    def has_foreign_type(self, value: Any) -> bool:
        """Whether no category has the type of `value`, as it is or after normalization."""
        if _get_type_name(value) in self._type_names or self._is_missing_marker(value):
            return False
        return _get_type_name(self._make_key(value)) not in self._key_type_names | self._type_names

    @cached_property
    def _type_names(self) -> set[str]:
        return set(map(_get_type_name, self._categories))

    @cached_property
    def _key_type_names(self) -> set[str]:
        return set(map(_get_type_name, self._normalized_codes)) if self._normalizes else set()

    @cached_property
    def _normalized_codes(self) -> dict[Any, int]:
        codes: dict[Any, int] = {}
        for code, category in enumerate(self._categories):
            for key in _list_keys(self._make_key(category)):
                codes[key] = _AMBIGUOUS if key in codes or category in self._exact_categories else code
        return codes

    def _is_missing_marker(self, value: Any) -> bool:
        return bool(self._type_names) and "text" not in self._type_names and is_missing_marker(value)

    def _find_normalized_code(self, key: Any) -> int | None:
        codes = self._normalized_codes
        if key in codes or not isinstance(key, float):
            return codes.get(key)
        # Either the value or the category may be the float32 rounding of the other.
        rounded = _round_to_float32(key)
        if rounded == key:
            return codes.get(("float32", key))
        return None if rounded.is_integer() else codes.get(rounded)

    def _make_key(self, value: Any) -> Any:
        """Return a number, normalized text or the parts of a time, which is equal for every spelling."""
        if isinstance(value, str | bytes):
            text = normalize_text(value)
        elif is_number(value):
            return int(value) if isinstance(value, int | np.integer) else float(value)
        else:
            return as_time(value) or normalize_text(str(value))
        if (flag := BOOLEAN_WORDS.get(text) if self._is_boolean else parse_true_false(text)) is not None:
            return flag
        if match := _INTEGER.fullmatch(text):
            return int(match[1])
        if _FRACTION.fullmatch(text):
            return float(text)
        if _ISO_DATE.match(text) and (readings := TimeParser().find_readings(text)):
            return readings["ymd"]
        return text


def are_boolean_words(categories: list[Any]) -> bool:
    """Whether the categories are one true and one false value, such as "yes" and "no"."""
    if len(categories) != 2:
        return False
    return {BOOLEAN_WORDS.get(normalize_text(str(category))) for category in categories} == {False, True}


def check_exact_ids(values: list[Any], column_name: str) -> None:
    """Reject floats that may be rounded 64-bit ids, as pandas makes of integers with a missing value."""
    for value in values:
        if isinstance(value, float) and MAX_EXACT_INTEGER <= abs(value) <= _MAX_ID:
            raise ValueError(
                f"{column_name} holds the category {value!r} as a float, which cannot tell such large ids "
                "apart. Load the ids as integers or text, as with pandas.read_csv(..., "
                "dtype={name: 'Int64'})."
            )


def _list_keys(key: Any) -> list[Any]:
    return [key, ("float32", _round_to_float32(key))] if isinstance(key, float) else [key]


def _round_to_float32(value: float) -> float:
    return float(np.float32(value)) if abs(value) <= _MAX_FLOAT32 else value


def _list_equal_days(category: dt.date) -> list[dt.date]:
    """Libraries differ on whether a day is a date or its midnight, and Python takes those as unequal."""
    midnight = dt.datetime(category.year, category.month, category.day)
    return [midnight, midnight.date()] if category in (midnight, midnight.date()) else []


def _get_type_name(value: Any) -> str:
    """Return "text", a kind of time, or "other", for a category or a key."""
    if isinstance(value, str):
        return "text"
    parts = value if isinstance(value, tuple) else as_time(value)
    return parts[0] if parts else "other"
