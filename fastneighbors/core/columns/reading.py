"""Reads one column of any data frame library as numbers, times or categories, without parsing text."""

import datetime as dt
from decimal import Decimal
from numbers import Integral, Real
from typing import Any, NamedTuple
from uuid import UUID

import narwhals as nw
import numpy as np

from fastneighbors.core.arrays import Array

# The kinds of time. Error messages use these strings.
DATES = "dates"
ZONED_DATES = "dates with a time zone"
DURATIONS = "durations"
CLOCK_TIMES = "times of day"

MAX_EXACT_INTEGER = 2**53  # float64 rounds larger integers

_MAX_FLOAT_BITS = 1024  # An integer of this many bits may overflow float64.
_NUMPY_SCALAR_TYPES = frozenset(np.dtype(code).type for code in "?bhilqBHILQefdU")
_LIBRARY_SCALAR_NAMES = frozenset(["NAType", "Interval", "Period"])  # pandas is not imported.
_TIME_TYPES = (dt.date, dt.time, dt.timedelta, np.datetime64, np.timedelta64)


class NumberColumn(NamedTuple):
    """Values in a dtype that holds them exactly, since they may be 64-bit ids."""

    values: Array  # Floats with NaN for missing values, integers, booleans, or Python numbers.
    are_booleans: bool = False  # Whether the values were booleans, even if they are stored as floats.
    is_null: Array | None = None  # The mask of missing values, if `values` are not floats.

    def to_array(self) -> Array:
        """Return the values in a numeric dtype, with NaN for missing values."""
        if self.is_null is None:
            return self.values
        return np.where(self.is_null, np.nan, self.values.astype(np.float64))


class TimeColumn(NamedTuple):
    """Times, split into two floats so that nanoseconds are not lost."""

    kind: str  # DATES, ZONED_DATES, DURATIONS or CLOCK_TIMES.
    seconds: Array  # float64[n_rows] of whole seconds, or NaN if missing. Dates count from 1970 in UTC.
    fractions: Array  # float64[n_rows], the fraction of a second.


class CategoryColumn(NamedTuple):
    """Dictionary-encoded values, such as text."""

    categories: list[Any]  # The distinct values, none of which is missing.
    codes: Array  # The index of each row's category, or -1 if it is missing.
    is_declared: bool = False  # Whether the dtype is categorical.
    is_ordered: bool = False  # Whether the order of `categories` is meaningful.
    is_untyped: bool = False  # Whether it is from a NumPy string array, in which numbers are text too.


type Column = NumberColumn | TimeColumn | CategoryColumn


def is_missing(value: Any) -> bool:
    """Whether `value` is None, a NaN, or pandas' NA or NaT."""
    equals_itself = value == value
    return value is None or not (equals_itself is True or equals_itself is np.True_)


def is_number(value: Any) -> bool:
    return isinstance(value, Real | Decimal | np.bool_) and not isinstance(value, np.timedelta64)


def read_cell(cell: Any) -> Any:
    """Return None for a missing value, and otherwise a built-in number or string, a time or an interval.

    Raises TypeError for any other type, which only `read_cells` supports.
    """
    cls = type(cell)
    if cls is str or cls is bool or cell is None or (cls is int and cell.bit_length() < _MAX_FLOAT_BITS):
        return cell
    if cls is float or cls is Decimal:
        return cell if cell == cell else None
    if cls in _NUMPY_SCALAR_TYPES:
        return read_cell(cell.item())
    if cls.__name__ in _LIBRARY_SCALAR_NAMES or isinstance(cell, _TIME_TYPES):
        return None if is_missing(cell) else cell
    raise TypeError(f"A cell of type {cls.__name__} must be read as a column.")


def read_cells(cells: Array, column_name: str) -> Column:
    """Return a 1-D array as a column. `column_name` is its name in error messages."""
    if cells.dtype.kind in "biuf":
        return NumberColumn(cells, cells.dtype.kind == "b")
    if cells.dtype.kind in "Mm":
        return _read_ticks(cells, DATES if cells.dtype.kind == "M" else DURATIONS)
    if cells.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: {column_name} has dtype {cells.dtype}.")
    code_by_value: dict[Any, int] = {}
    try:
        codes = np.array(
            [code_by_value.setdefault(cell, len(code_by_value)) for cell in cells.tolist()], np.int64
        )
    except TypeError as error:
        raise TypeError(
            f"{column_name} holds a nested value ({error}); each argument must be a string or a number."
        ) from None
    column = _read_objects(list(code_by_value), codes, column_name)
    is_untyped = cells.dtype.kind in "SUT" and isinstance(column, CategoryColumn)
    return column._replace(is_untyped=True) if is_untyped else column  # type: ignore[call-arg]


def read_series(series: nw.Series[Any], column_name: str) -> Column:
    """Return a narwhals series as a column. `column_name` is its name in error messages."""
    dtype = series.dtype
    if dtype in (nw.Categorical, nw.Enum, nw.String):
        return _read_categories(series, column_name)
    if isinstance(dtype, nw.Datetime | nw.Duration):
        kind = (
            DURATIONS if isinstance(dtype, nw.Duration) else DATES if dtype.time_zone is None else ZONED_DATES
        )
        naive_series = (
            series.dt.convert_time_zone("UTC").dt.replace_time_zone(None) if kind == ZONED_DATES else series
        )
        if (ticks := naive_series.to_numpy()).dtype.kind in "Mm":
            return _read_ticks(ticks, kind)
    elif dtype in (nw.Int128, nw.UInt128):  # NumPy has no such type.
        return read_cells(np.fromiter(series.to_list(), object), column_name)
    elif dtype.is_integer() and series.null_count():
        return NumberColumn(series.fill_null(0).to_numpy(), is_null=series.is_null().to_numpy())
    elif dtype == nw.Unknown and not series.implementation.is_pandas():
        return read_cells(np.fromiter(_list_arrow_values(series.to_arrow()), object), column_name)
    elif (dtype.is_numeric() and not dtype.is_decimal()) or dtype in (nw.Boolean, nw.Date, nw.Object):
        return read_cells(series.to_numpy(), column_name)
    return read_cells(np.fromiter(series.to_list(), object), column_name)


def _read_ticks(ticks: Array, kind: str) -> TimeColumn:
    """Convert datetime64 or timedelta64 values. Every unit gives the same seconds and fractions."""
    seconds = ticks.astype(f"{ticks.dtype.kind}8[s]")
    fractions = (ticks - seconds) / np.timedelta64(1, "s")
    return TimeColumn(kind, np.where(np.isnat(ticks), np.nan, seconds.view(np.int64)), fractions)


def _list_arrow_values(array: Any) -> list[Any]:
    """pandas stores intervals and periods as extension types, whose own scalars are dicts and integers."""
    if not getattr(array.type, "extension_name", "").startswith("pandas."):
        return array.to_pylist()
    values = iter(array.drop_null().to_pandas())  # An interval of integers cannot be null.
    return [next(values) if is_valid else None for is_valid in array.is_valid().to_pylist()]


def _read_dictionary(chunks: Any, is_declared: bool) -> CategoryColumn:
    """Read an Arrow chunked array of dictionary type, whose dictionaries may hold nulls and duplicates."""
    code_by_value: dict[Any, int] = {}
    parts = [np.empty(0, np.int64)]
    dictionary = None
    for chunk in chunks.chunks:
        if dictionary is None or not chunk.dictionary.equals(dictionary):
            dictionary = chunk.dictionary
            values = _list_arrow_values(dictionary)
            codes = np.array([*(code_by_value.setdefault(value, len(code_by_value)) for value in values), -1])
        parts.append(codes[chunk.indices.cast("int64").fill_null(-1).to_numpy()])
    return _drop_missing_categories(
        CategoryColumn(list(code_by_value), np.concatenate(parts), is_declared, chunks.type.ordered)
    )


def _read_categories(series: nw.Series[Any], column_name: str) -> Column:
    native = series.to_native()
    is_declared = series.dtype != nw.String
    if series.implementation.is_pyarrow():
        if is_declared:
            return _read_dictionary(native, is_declared=True)
        return _read_dictionary(native.cast("large_string").dictionary_encode(), is_declared=False)
    if series.implementation.is_pandas():
        if str(native.dtype) == "category":
            return CategoryColumn(
                native.cat.categories.tolist(),
                native.cat.codes.to_numpy(),
                is_declared=True,
                is_ordered=native.cat.ordered,
            )
        if is_declared:
            return _read_dictionary(native.array.__arrow_array__(), is_declared=True)
        codes, distinct = native.factorize()
        # narwhals infers a string dtype from the first few objects, even if those are all missing.
        if distinct.inferred_type != "string":
            return _read_objects(distinct.tolist(), codes, column_name)
        return CategoryColumn(distinct.tolist(), codes)
    text = series.cast(nw.String)
    dtype = series.dtype
    distinct = list(dtype.categories) if isinstance(dtype, nw.Enum) else text.drop_nulls().unique().to_list()
    codes = np.full(len(text), -1)
    if distinct:
        codes = (
            text.replace_strict(distinct, range(len(distinct)), default=-1, return_dtype=nw.Int64)
            .fill_null(-1)
            .to_numpy()
        )
    return CategoryColumn(distinct, codes, is_declared, series.dtype == nw.Enum)


def _drop_missing_categories(column: CategoryColumn) -> CategoryColumn:
    """Remove the categories that are missing values, and give their rows the code -1."""
    return _select_categories(column, np.array([not is_missing(value) for value in column.categories], bool))


def _select_categories(column: CategoryColumn, is_kept: Array) -> CategoryColumn:
    codes = np.r_[np.where(is_kept, np.cumsum(is_kept) - 1, -1), -1][column.codes]
    return column._replace(
        categories=[value for value, kept in zip(column.categories, is_kept, strict=True) if kept],
        codes=codes,
    )


def _read_objects(distinct: list[Any], codes: Array, column_name: str) -> Column:
    column = _drop_missing_categories(
        CategoryColumn([str(value) if isinstance(value, UUID) else value for value in distinct], codes)
    )
    if all(map(is_number, column.categories)):
        return as_number_column(column, column_name)
    if all(isinstance(value, str | bytes) or is_number(value) for value in column.categories):
        return column
    if all(type(value).__name__ == "Interval" for value in column.categories):  # from pandas.cut
        order = sorted(range(len(column.categories)), key=column.categories.__getitem__)
        ranks = np.r_[np.argsort(order), -1]
        return CategoryColumn(
            [column.categories[code] for code in order],
            ranks[column.codes],
            is_declared=True,
            is_ordered=True,
        )
    times = [as_time(value) for value in column.categories]
    for value, time_parts in zip(column.categories, times, strict=True):
        if not time_parts:
            raise TypeError(
                f"{column_name} holds {value!r}; each argument must be a string, a number or a time, and not "
                "a mix. Convert it, or give it a categorical dtype."
            )
    kinds, seconds, nanoseconds = zip(*times, strict=True)
    if len(set(kinds)) > 1:
        raise ValueError(f"{column_name} mixes {' and '.join(sorted(set(kinds)))}. Give it one type.")
    return TimeColumn(
        kinds[0], np.r_[seconds, np.nan][column.codes], np.r_[nanoseconds, np.nan][column.codes] / 1e9
    )


def as_number_column(column: CategoryColumn, column_name: str) -> NumberColumn:
    """Convert a column whose categories are all numbers. Integers that float64 would round stay exact."""
    are_booleans = bool(column.categories) and all(
        isinstance(value, bool | np.bool_) for value in column.categories
    )
    try:
        floats = np.array([*map(float, column.categories), np.nan])
    except OverflowError:
        raise ValueError(f"{column_name} holds a number that is too large for float64.") from None
    if (np.abs(floats) >= MAX_EXACT_INTEGER).any():
        exact = [int(value) if is_integral(value) else float(value) for value in column.categories]
        return NumberColumn(np.array([*exact, 0], object)[column.codes], is_null=column.codes < 0)
    if (
        not are_booleans
        and column.categories
        and all(isinstance(value, Integral) for value in column.categories)
    ):
        return NumberColumn(np.r_[floats[:-1], 0].astype(np.int64)[column.codes], is_null=column.codes < 0)
    return NumberColumn(floats[column.codes], are_booleans)


def is_integral(value: Any) -> bool:
    """Whether `value` is an integer, or a `Decimal` without a fraction."""
    return isinstance(value, Integral) or (isinstance(value, Decimal) and value == value.to_integral_value())


def as_category_column(column: Column) -> CategoryColumn:
    """Return any column as its distinct values and their codes."""
    if isinstance(column, CategoryColumn):
        return column
    if isinstance(column, TimeColumn):
        return _convert_times_to_categories(column)
    is_present = find_present_rows(column)
    codes = np.full(len(is_present), -1)
    distinct, codes[is_present] = np.unique(column.values[is_present], return_inverse=True)
    return CategoryColumn((distinct.astype(bool) if column.are_booleans else distinct).tolist(), codes)


def find_present_rows(column: Column) -> Array:
    """Return bool[n_rows], false for each missing value."""
    if isinstance(column, CategoryColumn):
        return column.codes >= 0
    if isinstance(column, TimeColumn):
        return ~np.isnan(column.seconds)
    return column.values == column.values if column.is_null is None else ~column.is_null


def drop_unused_categories(column: CategoryColumn) -> CategoryColumn:
    """Return `column` without the categories that its dtype declares but no row has."""
    if not column.is_declared:
        return column
    return _select_categories(column, np.isin(np.arange(len(column.categories)), column.codes))


def _convert_times_to_categories(times: TimeColumn) -> CategoryColumn:
    """Return the distinct times as `datetime` objects, truncated to microseconds, and their codes."""
    is_present = ~np.isnan(times.seconds)
    codes = np.full(len(times.seconds), -1)
    ticks = times.seconds[is_present].astype(np.int64) * 10**6
    ticks += np.rint(times.fractions[is_present] * 1e9).astype(np.int64) // 1000
    ticks, codes[is_present] = np.unique(ticks, return_inverse=True)
    durations = [dt.timedelta(microseconds=tick) for tick in ticks.tolist()]
    if times.kind == DURATIONS:
        return CategoryColumn(durations, codes)
    start = dt.datetime(1970, 1, 1, tzinfo=dt.UTC if times.kind == ZONED_DATES else None)
    return CategoryColumn(
        [
            (start + duration).time() if times.kind == CLOCK_TIMES else start + duration
            for duration in durations
        ],
        codes,
    )


def as_time(value: Any) -> tuple[Any, ...]:
    """Return (kind, whole seconds, nanoseconds), or an empty tuple if `value` is not a time."""
    if isinstance(value, np.datetime64 | np.timedelta64):
        times = _read_ticks(np.array([value]), DATES if isinstance(value, np.datetime64) else DURATIONS)
        return times.kind, times.seconds[0], round(times.fractions[0] * 1e9)
    if type(value).__name__ == "Period":  # pandas' months and quarters count from their start.
        value = value.start_time
    if isinstance(value, dt.datetime):
        is_zoned = value.utcoffset() is not None
        kind = ZONED_DATES if is_zoned else DATES
        duration = value - dt.datetime(1970, 1, 1, tzinfo=dt.UTC if is_zoned else None)
    elif isinstance(value, dt.date):
        kind = DATES
        duration = value - dt.date(1970, 1, 1)
    elif isinstance(value, dt.time):
        kind = CLOCK_TIMES
        duration = dt.timedelta(0, 3600 * value.hour + 60 * value.minute + value.second, value.microsecond)
    elif isinstance(value, dt.timedelta):
        kind = DURATIONS
        duration = value
    else:
        return ()
    return (
        kind,
        86400 * duration.days + duration.seconds,
        1000 * duration.microseconds + getattr(duration, "nanoseconds", 0),
    )
