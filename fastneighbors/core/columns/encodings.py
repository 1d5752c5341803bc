"""The encodings that convert a column to numbers. Training chooses one, which later tables must match.

Each encoding's `encode_column(column, column_name)` returns one number for each row, with NaN if missing.
Its `encode_value(value)` returns the same number for one result of `read_cell` that is not missing. It may
instead return None or raise, in which case the caller must use `encode_column`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np

from fastneighbors.core.arrays import Array
from fastneighbors.core.columns.category_lookup import CategoryLookup, are_boolean_words, check_exact_ids
from fastneighbors.core.columns.number_text import (
    NumberFormat,
    check_plain_numbers,
    infer_number_format,
    parse_numbers,
)
from fastneighbors.core.columns.reading import (
    CategoryColumn,
    Column,
    NumberColumn,
    TimeColumn,
    as_category_column,
    as_number_column,
    as_time,
    drop_unused_categories,
    find_present_rows,
    is_number,
)
from fastneighbors.core.columns.text import (
    BOOLEAN_WORDS,
    TextError,
    is_boolean_text,
    is_missing_marker,
    normalize_text,
)
from fastneighbors.core.columns.time_text import TimeParser, infer_times, parse_time, parse_times
from fastneighbors.core.columns.unsupported_text import check_unsupported_formats

_CATEGORICAL_REMEDY = (
    "If the column holds categories, give it a categorical dtype or list it in categorical_features."
)
_CONVERSION_REMEDY = "Convert it to the same type."
_NUMBER_TYPES = (int, float, Decimal)  # Those that `read_cell` returns.


@dataclass(frozen=True)
class NumberEncoding:
    """For a column of numbers, which are passed through."""

    # Whether the training column had text that `float` rejects, such as "?" or "true". Only exports need it.
    requires_parsing: bool = field(default=False, compare=False, kw_only=True)

    def encode_column(self, column: Column, column_name: str) -> Array:
        if isinstance(column, TimeColumn):
            return _require_all_missing(column, column_name, "numbers")
        try:
            if isinstance(column, CategoryColumn):
                return self._encode_categories(drop_unused_categories(column), column_name)
            self._check_numbers(column.values)
        except TextError as error:
            raise ValueError(f"{column_name} {error}") from None
        return column.to_array()

    def encode_value(self, value: Any) -> float | None:
        if isinstance(value, _NUMBER_TYPES):
            return float(value)
        return self._parse_texts([value])[0] if isinstance(value, str) else None

    def _encode_categories(self, categorical: CategoryColumn, column_name: str) -> Array:
        texts = [value for value in categorical.categories if isinstance(value, str | bytes)]
        others = [value for value in categorical.categories if not isinstance(value, str | bytes)]
        if not all(map(is_number, others)):
            return _require_all_missing(categorical, column_name, "numbers")
        numbers = as_number_column(CategoryColumn(others, np.arange(len(others))), column_name)
        self._check_numbers(numbers.values)
        parsed = dict(
            zip(texts + others, self._parse_texts(texts) + numbers.to_array().tolist(), strict=True)
        )
        return np.array([*map(parsed.get, categorical.categories), np.nan])[categorical.codes]

    def _parse_texts(self, texts: list[Any]) -> list[float]:
        return parse_numbers(texts, NumberFormat())

    def _check_numbers(self, values: Array) -> None:
        """Raise `TextError` if a value that is already a number has two readings."""


@dataclass(frozen=True)
class NumberTextEncoding(NumberEncoding):
    """For a column that held numbers as text with separators or a unit."""

    number_format: NumberFormat  # The separators and the unit of the training text.

    def encode_value(self, value: Any) -> float | None:
        if isinstance(value, _NUMBER_TYPES):
            self._check_numbers(np.array([value if type(value) is int else float(value)]))
        return super().encode_value(value)

    def _parse_texts(self, texts: list[Any]) -> list[float]:
        return parse_numbers(texts, self.number_format)

    def _check_numbers(self, values: Array) -> None:
        check_plain_numbers(values, self.number_format)


@dataclass(frozen=True)
class BooleanEncoding(NumberEncoding):
    """For a column of booleans, which are encoded as 0 and 1 and are displayed as False and True."""

    def _parse_texts(self, texts: list[Any]) -> list[float]:
        flags = [BOOLEAN_WORDS.get(normalize_text(text)) for text in texts]
        try:
            return super()._parse_texts(
                [text if flag is None else str(flag) for text, flag in zip(texts, flags, strict=True)]
            )
        except TextError as error:
            raise TextError(
                error.value,
                "but in training it held booleans. Replace that value with True or False, or with "
                "None if it is missing.",
            ) from None


@dataclass(frozen=True)
class AllMissingEncoding(NumberEncoding):
    """For a column that held only missing values. It has no type, so no later value is an error."""

    def encode_column(self, column: Column, column_name: str) -> Array:
        if isinstance(column, NumberColumn):
            return column.to_array()
        if isinstance(column, TimeColumn):
            return np.full(len(column.seconds), np.nan, np.float32)
        numbers = [float(value) if is_number(value) else np.nan for value in column.categories]
        return np.array([*numbers, np.nan])[column.codes]

    def encode_value(self, value: Any) -> float | None:
        return float(value) if is_number(value) else np.nan


@dataclass(frozen=True)
class TimeEncoding:
    """For a column of times, as seconds from `origin`. The origin is 0 unless nanoseconds would be lost."""

    kind: str  # The `TimeColumn.kind` of the training column.
    origin: float  # The time that is encoded as 0, in seconds.
    date_order: str | None = None  # One of DATE_ORDERS, if the training text determined it.

    def encode_column(self, column: Column, column_name: str) -> Array:
        if isinstance(column, CategoryColumn):
            try:
                times = parse_times(drop_unused_categories(column), self.date_order)
            except TextError as error:
                raise ValueError(f"{column_name} {error} In training it held {self.kind}.") from None
            column = times or NumberColumn(np.full(len(column.codes), np.nan))
        if isinstance(column, TimeColumn) and column.kind == self.kind:
            return column.seconds - self.origin + column.fractions
        return _require_all_missing(column, column_name, self.kind)

    def encode_value(self, value: Any) -> float | None:
        if not (parts := parse_time(value, self.date_order, TimeParser())):
            return np.nan
        kind, seconds, nanoseconds = parts
        return seconds - self.origin + nanoseconds / 1e9 if kind == self.kind else None


@dataclass(frozen=True)
class CategoryEncoding:
    """For a categorical column, as the index of each value's category, or NaN for an unseen one."""

    categories: list[Any]  # The category of each code.
    is_ordered: bool  # Whether the order of the codes is meaningful.
    n_dropped: int = 0  # The number of training categories that the model does not use or store.
    normalizes: bool = False  # Whether other spellings match. It is false for version 1 files.
    is_boolean: bool = False  # Whether the training categories were words such as "yes" and "no".
    exact_categories: tuple[Any, ...] = ()  # These match only exactly, as they resemble dropped categories.

    @cached_property
    def _lookup(self) -> CategoryLookup:
        return CategoryLookup(self.categories, self.normalizes, self.is_boolean, self.exact_categories)

    def __getstate__(self) -> dict[str, Any]:
        return {member.name: getattr(self, member.name) for member in fields(self)}

    def find_code(self, value: Any) -> float:
        """Return the index of the category that `value` denotes, or NaN if there is none."""
        return self._lookup.find_code(value)

    def select_categories(self, kept: list[Any]) -> CategoryEncoding:
        """Return this encoding with only the categories in `kept`. The others read as missing."""
        return replace(
            self,
            categories=kept,
            n_dropped=self.n_dropped + len(self.categories) - len(kept),
            exact_categories=tuple(filter(self._lookup.requires_exact_match, kept)),
        )

    def with_new_categories(self, column: Column) -> CategoryEncoding:
        """Return this encoding with the unseen categories of `column` appended, unless it is ordered."""
        if self.is_ordered:
            return self
        values = drop_unused_categories(as_category_column(column)).categories
        new_categories = [value for value in values if self._lookup.is_unseen(value)]
        if not new_categories:
            return self
        is_boolean = self.is_boolean and are_boolean_words(self.categories + new_categories)
        return replace(
            self, categories=self.categories + sorted(new_categories, key=str), is_boolean=is_boolean
        )

    def encode_column(self, column: Column, column_name: str) -> Array:
        if not self.categories:
            return np.full(len(find_present_rows(column)), np.nan, np.float32)
        categorical = as_category_column(column)
        codes = np.array([*map(self._lookup.find_code, categorical.categories), np.nan])
        if self._lookup.has_large_integers:
            check_exact_ids(categorical.categories, column_name)
        encoded = codes.astype(np.float32 if len(self.categories) < 2**24 else np.float64)[categorical.codes]
        if np.isnan(codes[:-1]).any() and not self.n_dropped:
            self._check_types(categorical, np.isnan(encoded), column_name)
        return encoded

    def encode_value(self, value: Any) -> float | None:
        if not self.categories:
            return np.nan
        lookup = self._lookup
        code = lookup.find_code(value)
        is_unmatched = code != code
        if isinstance(value, str | int | float):
            if isinstance(value, float) and lookup.has_large_integers:
                return None
        elif not self.normalizes or ((parts := as_time(value)) and parts[2] % 1000):
            return None  # A column of them is converted to floats, or to `datetime` without nanoseconds.
        return None if is_unmatched and not self.n_dropped and lookup.has_foreign_type(value) else code

    def _check_types(self, categorical: CategoryColumn, is_unmatched: Array, column_name: str) -> None:
        """Raise a ValueError for an unmatched value of the wrong type, such as a code instead of a name."""
        if not (self.normalizes or is_unmatched.all()):
            return
        for code in np.unique(categorical.codes[is_unmatched & (categorical.codes >= 0)]).tolist():
            if self._lookup.has_foreign_type(value := categorical.categories[code]):
                raise ValueError(
                    f"{column_name} holds {_describe_value(value)}, but in training it held categories such "
                    f"as {self.categories[0]!r}. {_CONVERSION_REMEDY}"
                )


type Encoding = NumberEncoding | TimeEncoding | CategoryEncoding

NUMBERS = NumberEncoding()
ALL_MISSING = AllMissingEncoding()


def choose_encoding(column: Column, is_listed: bool, column_name: str) -> Encoding:
    """Return the encoding of a training column. `is_listed` is true if `categorical_features` lists it."""
    if isinstance(column, NumberColumn) and not is_listed:
        if column.are_booleans:
            return BooleanEncoding()
        return ALL_MISSING if _is_all_missing(column.to_array()) else NUMBERS
    if isinstance(column, TimeColumn) and not is_listed:
        return _make_time_encoding(column, None)
    categorical = as_category_column(column)
    if not (categorical.codes >= 0).any():
        return ALL_MISSING
    if categorical.is_ordered and not is_listed:
        return _make_category_encoding(categorical.categories, is_ordered=True)
    if not (is_listed or categorical.is_declared) and (
        encoding := _recognize_text(categorical, column_name, _CATEGORICAL_REMEDY)
    ):
        return encoding
    present = drop_unused_categories(categorical).categories
    # Sorted, so that a model does not depend on the order of rows or of declared categories.
    numbers = sorted(value for value in present if not isinstance(value, str) and is_number(value))
    others = sorted((value for value in present if isinstance(value, str) or not is_number(value)), key=str)
    check_exact_ids(numbers, column_name)
    return _make_category_encoding(numbers + others, is_ordered=False)


def choose_number_encoding(column: Column, column_name: str) -> Encoding:
    """Return the encoding of a training column for a model that accepts only numbers."""
    if isinstance(column, NumberColumn):
        return NUMBERS
    if isinstance(column, CategoryColumn) and not column.is_declared:
        encoding = _recognize_text(
            column, column_name, "If the column holds categories, encode it or drop it."
        )
        if isinstance(encoding, NumberEncoding):
            return encoding
    raise _make_non_numeric_error(column, column_name)


def choose_matrix_encodings(matrix: Any) -> tuple[Encoding, ...] | None:
    """Return the encoding of each column of a numeric matrix, or None if all are plain numbers."""
    if matrix.dtype.kind == "b":
        return (BooleanEncoding(),) * matrix.shape[1]
    candidates = np.flatnonzero(np.isnan(matrix[0])).tolist() if isinstance(matrix, np.ndarray) else []
    all_missing_columns = {column for column in candidates if _is_all_missing(matrix[:, column])}
    if not all_missing_columns:
        return None
    return tuple(
        ALL_MISSING if column in all_missing_columns else NUMBERS for column in range(matrix.shape[1])
    )


def extend_encoding(encoding: Encoding, column: Column, is_listed: bool, column_name: str) -> Encoding:
    """Return `encoding` updated for further training rows, which may add categories or determine a type."""
    if isinstance(encoding, CategoryEncoding):
        return encoding.with_new_categories(column)
    return choose_encoding(column, is_listed, column_name) if encoding == ALL_MISSING else encoding


def merge_encodings(encodings: Sequence[Encoding], column_name: str) -> Encoding:
    """Return one encoding for a column from those of its partitions.

    Conflicts that are not detected here raise an error when the partitions are encoded.
    """
    if times := [encoding for encoding in encodings if isinstance(encoding, TimeEncoding)]:
        origin = min((encoding.origin for encoding in times if encoding.origin), default=0.0)
        return TimeEncoding(
            times[0].kind,
            origin,
            next((encoding.date_order for encoding in times if encoding.date_order), None),
        )
    if formats := [
        encoding.number_format for encoding in encodings if isinstance(encoding, NumberTextEncoding)
    ]:
        marks, units, has_point_groups = zip(*formats, strict=True)
        if {".", ","} <= set(marks):
            raise ValueError(
                f"{column_name} has decimal points and decimal commas. Write it with one decimal mark."
            )
        mark = next(filter(None, marks), None)
        return NumberTextEncoding(NumberFormat(mark, max(units), any(has_point_groups)))
    category_encodings = [encoding for encoding in encodings if isinstance(encoding, CategoryEncoding)]
    categories = list(
        dict.fromkeys(category for encoding in category_encodings for category in encoding.categories)
    )
    other_encodings = {encoding for encoding in encodings if not isinstance(encoding, CategoryEncoding)} - {
        ALL_MISSING
    }
    # A partition of only digits or missing markers looks like categories, unless another holds numbers.
    if other_encodings and all(_is_digits_or_marker(category) for category in categories):
        requires_parsing = not are_floats(categories) or any(map(requires_text_parsing, encodings))
        merged = other_encodings.pop() if len(other_encodings) == 1 else NUMBERS
        return replace(merged, requires_parsing=requires_parsing)  # type: ignore[arg-type]
    if not category_encodings:
        return ALL_MISSING
    if other_encodings:
        raise ValueError(
            f"{column_name} holds numbers in some partitions and categories in others. {_CATEGORICAL_REMEDY}"
        )
    if any(encoding.is_ordered for encoding in category_encodings):
        if any(encoding != category_encodings[0] for encoding in category_encodings):
            raise ValueError(
                f"{column_name} has ordered categories that differ between partitions. Give it one dtype."
            )
        return category_encodings[0]
    return choose_encoding(CategoryColumn(categories, np.arange(len(categories))), True, column_name)


def requires_text_parsing(encoding: Encoding) -> bool:
    """Whether the training column had numbers or booleans as text that `float` rejects."""
    return isinstance(encoding, NumberTextEncoding) or getattr(encoding, "requires_parsing", False)


def require_numbers(column: Column, column_name: str) -> Array:
    """Return the values of a target or weight column, or raise a ValueError if they are not numbers."""
    if isinstance(column, NumberColumn):
        return column.to_array()
    raise _make_non_numeric_error(column, column_name)


def _recognize_text(categorical: CategoryColumn, column_name: str, remedy: str) -> Encoding | None:
    """Return the encoding of text that spells booleans, times or numbers, or None for categories."""
    if is_boolean_text(categorical.categories):
        return BooleanEncoding(requires_parsing=True)
    try:
        if result := infer_times(categorical):
            return _make_time_encoding(*result)
        number_format = infer_number_format(
            categorical.categories, digits_are_codes=not categorical.is_untyped
        )
        if number_format is None:
            check_unsupported_formats(categorical.categories)
    except TextError as error:
        raise ValueError(f"{column_name} {error} {remedy}") from None
    if number_format is None:
        return None
    if number_format != NumberFormat():
        return NumberTextEncoding(number_format)
    return NumberEncoding(requires_parsing=not are_floats(categorical.categories))


def are_floats(values: list[Any]) -> bool:
    """Whether `float` accepts all `values`, as scikit-learn requires."""
    try:
        for value in values:
            float(value)
    except TypeError, ValueError:
        return False
    return True


def _make_time_encoding(times: TimeColumn, date_order: str | None) -> TimeEncoding:
    has_nanoseconds = np.nansum(np.rint(times.fractions * 1e9) % 1000) > 0
    return TimeEncoding(times.kind, float(np.nanmin(times.seconds)) if has_nanoseconds else 0.0, date_order)


def _make_category_encoding(categories: list[Any], is_ordered: bool) -> CategoryEncoding:
    return CategoryEncoding(categories, is_ordered, normalizes=True, is_boolean=are_boolean_words(categories))


def _is_all_missing(values: Array) -> bool:
    # The first 64 values settle most columns without a full pass.
    return bool(np.isnan(values[:64]).all() and np.isnan(values).all())


def _is_digits_or_marker(value: Any) -> bool:
    return isinstance(value, str) and (value.strip().isdigit() or is_missing_marker(value))


def _describe_value(value: Any) -> str:
    return f"{'the text' if isinstance(value, str) else 'values such as'} {value!r}"


def _describe_column(column: Column) -> str:
    if isinstance(column, TimeColumn):
        return column.kind
    values = as_category_column(column).categories
    examples = (value for value in values if not (is_number(value) or _is_digits_or_marker(value)))
    return _describe_value(next(examples, values[0] if values else None))


def _make_non_numeric_error(column: Column, column_name: str) -> ValueError:
    return ValueError(f"{column_name} holds {_describe_column(column)}, not numbers. Encode it or drop it.")


def _require_all_missing(column: Column, column_name: str, training_type: str) -> Array:
    """Return NaN for each row of a column of the wrong type, or raise a ValueError if it has any value."""
    if (is_present := find_present_rows(column)).any():
        raise ValueError(
            f"{column_name} holds {_describe_column(column)}, but in training it held {training_type}. "
            f"{_CONVERSION_REMEDY}"
        )
    return np.full(len(is_present), np.nan, np.float32)
