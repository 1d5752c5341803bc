"""The tensor type of a categorical input, and the value of that type for each category."""

import unicodedata
from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from fastneighbors.core.columns.encodings import CategoryEncoding
from fastneighbors.core.columns.reading import MAX_EXACT_INTEGER, as_time, is_integral, is_number
from fastneighbors.core.columns.text import BOOLEAN_WORDS, is_missing_marker, normalize_spaces

MICROSECONDS_PER_SECOND = 1e6


class CategoryKeys(NamedTuple):
    """How an input denotes the categories of a column."""

    dtype: Any  # `object` for strings, or float64, int64 or uint64.
    keys: list[Any]  # The value for each category. That of a time is in whole microseconds.
    time_kind: str | None = None  # The kind of time, if the input is in seconds.

    def find_missing_key(self) -> Any:
        """Return a value of `dtype` that is not a category, and therefore reads as missing."""
        if self.dtype is np.float64:
            return np.nan
        keys = set(self.keys)
        candidates = ("?" * length for length in count()) if self.dtype is object else count()
        return next(candidate for candidate in candidates if candidate not in keys)


def choose_category_keys(categories: list[Any]) -> CategoryKeys:
    """Return numbers if a numeric type holds all `categories` exactly, and otherwise their text."""
    if categories and all(map(is_number, categories)):
        integers = [int(category) for category in categories if is_integral(category)]
        if all(abs(integer) < MAX_EXACT_INTEGER for integer in integers):
            return CategoryKeys(np.float64, list(map(float, categories)))
        for dtype in (np.int64, np.uint64):
            limits = np.iinfo(dtype)
            if (
                len(integers) == len(categories)
                and limits.min <= min(integers) <= max(integers) <= limits.max
            ):
                return CategoryKeys(dtype, integers)
    elif categories and all(map(as_time, categories)):
        kinds, seconds, nanoseconds = zip(*map(as_time, categories), strict=True)
        if len(set(kinds)) == 1:
            ticks = np.rint((np.array(seconds) + np.array(nanoseconds) / 1e9) * MICROSECONDS_PER_SECOND)
            return CategoryKeys(np.float64, ticks.tolist(), kinds[0])
    texts = [
        category.decode(errors="surrogateescape") if isinstance(category, bytes) else str(category)
        for category in categories
    ]
    return CategoryKeys(object, texts)


def map_keys_to_codes(keys: CategoryKeys, encoding: CategoryEncoding, column_name: str) -> dict[Any, int]:
    """Return the code of each key, and of its common other spellings. Raise if the keys are not usable."""
    codes: dict[Any, int] = {}
    for code, (key, category) in enumerate(zip(keys.keys, encoding.categories, strict=True)):
        if codes.setdefault(key, code) != code:
            raise ValueError(
                f"The model cannot be exported: {column_name} has the categories "
                f"{encoding.categories[codes[key]]!r} and {category!r}, which are equal in an ONNX tensor. "
                "Give them distinct strings, and fit again."
            )
        if isinstance(key, str) and not is_valid_text(key):
            raise ValueError(
                f"The model cannot be exported: {column_name} has the category {category!r}, but ONNX "
                "requires UTF-8 text without NUL characters. Replace that value, and fit again."
            )
    for spelling in _list_spellings(keys, encoding.is_boolean):
        if spelling not in codes and not np.isnan(spelling_code := encoding.find_code(spelling)):
            codes[spelling] = int(spelling_code)
    return codes


def is_valid_text(text: str) -> bool:
    """Return whether `text` has neither a surrogate nor a NUL, at which a C API would truncate it."""
    return "\0" not in text and text.encode(errors="replace").decode() == text


def _list_spellings(keys: CategoryKeys, is_boolean: bool) -> Iterator[Any]:
    """Yield values that `predict` may match to a category. ONNX has no portable text normalization."""
    if keys.dtype is np.float64 and not keys.time_kind:
        with np.errstate(over="ignore"):
            rounded = np.array(keys.keys, np.float32)
        yield from rounded.tolist()
        yield from map(float, rounded.astype(str))  # The shortest decimal of a float32 category.
    elif keys.dtype is object:
        for key in [*keys.keys, *(BOOLEAN_WORDS if is_boolean else ())]:
            text = normalize_spaces(key)
            # onnxruntime converts None to "None", which must not match the category "none".
            if not is_missing_marker(text):
                yield from (text, text.lower(), text.upper(), text.title())
                yield from (unicodedata.normalize(form, text) for form in ("NFC", "NFD"))
