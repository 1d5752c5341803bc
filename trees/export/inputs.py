"""The inputs of an exported model, and their conversion to the numbers that splits compare."""

from typing import Any, NamedTuple

import numpy as np

from fastneighbors.core.arrays import Array
from fastneighbors.core.columns.encodings import (
    NUMBERS,
    BooleanEncoding,
    CategoryEncoding,
    Encoding,
    NumberTextEncoding,
    TimeEncoding,
)
from fastneighbors.core.columns.number_text import is_scaled_unit
from fastneighbors.core.columns.reading import CLOCK_TIMES, DATES, DURATIONS, ZONED_DATES
from fastneighbors.core.data.column_labels import format_label, has_default_labels
from fastneighbors.core.data.table import Schema
from trees.data.categorical import MAX_LOW_CARDINALITY
from trees.export.category_keys import (
    MICROSECONDS_PER_SECOND,
    CategoryKeys,
    choose_category_keys,
    is_valid_text,
    map_keys_to_codes,
)
from trees.export.graph import ROWS, GraphBuilder, Tensor
from trees.model.nodes import MISSING

# A set member is its bit index plus this, since onnx's reference runtime ends a set at the member 0.
FIRST_SET_MEMBER = 1

_NANOSECONDS_PER_SECOND = 10**9
_NOT_A_TIME = np.iinfo(np.int64).min
_TIME_REFERENCES = {
    DATES: " since 1970-01-01 00:00",
    ZONED_DATES: " since 1970-01-01 00:00 UTC",
    DURATIONS: "",
    CLOCK_TIMES: " since midnight",
}


class Features(NamedTuple):
    """The columns that some split reads."""

    matrix: Tensor  # float64[rows, n_features]. An unordered category is a member of the sets of splits.
    indices: Array  # int64[n_columns]: the index in `matrix` of each column that is used.
    feature_count: int  # The width of `matrix`.
    category_numbers: dict[int, Tensor]  # For each categorical column, int64[rows]: code + 1, or MISSING.
    category_counts: Array  # int64[n_columns]: the number of unordered categories.


class _InputType(NamedTuple):
    dtype: Any  # `object` denotes strings.
    description: str  # What to pass, for the input's doc string.
    category_keys: CategoryKeys | None = None


def add_inputs(graph: GraphBuilder, schema: Schema, is_used: Array) -> Features:
    """Declare an input for each column, or one matrix for numbers without labels. `is_used` is a mask."""
    encodings = schema.encodings or (NUMBERS,) * schema.n_columns
    input_types = list(map(_choose_input_type, encodings))
    is_matrix = has_default_labels(schema.labels) and all(each.dtype is np.float64 for each in input_types)
    if is_matrix:
        description = "The columns in training order. Times are in seconds. NaN is missing."
        inputs = [graph.add_input("X", np.float64, (ROWS, schema.n_columns), description)]
    else:
        inputs = [
            graph.add_input(name, input_type.dtype, (ROWS, 1), input_type.description)
            for name, input_type in zip(_list_input_names(schema), input_types, strict=True)
        ]

    def select_columns(columns: list[int]) -> Tensor:
        if is_matrix:
            return graph.add_node("Gather", inputs[0], np.array(columns), axis=1)
        return graph.add_concatenation([inputs[column] for column in columns])

    plain_columns = []
    encoded_parts = {}
    category_numbers = {}
    for column in np.flatnonzero(is_used).tolist():
        encoding = encodings[column]
        column_name = f"X column {schema.format_column_name(column)}"
        _check_exportable(encoding, column_name)
        if isinstance(encoding, CategoryEncoding):
            keys = input_types[column].category_keys
            assert keys is not None
            numbers = _add_category_numbers(graph, select_columns([column]), keys, encoding, column_name)
            category_numbers[column] = numbers
            encoded_parts[column] = graph.add_node("Gather", _list_category_features(encoding), numbers)
        elif isinstance(encoding, TimeEncoding) and encoding.origin:
            encoded_parts[column] = _add_time_offsets(graph, inputs[column], encoding.origin)
        else:
            plain_columns.append(column)
    parts = [*([select_columns(plain_columns)] if plain_columns else []), *encoded_parts.values()]
    columns = [*plain_columns, *encoded_parts]
    if not columns:  # No tree has a split, but the operator needs a matrix with the number of rows.
        row_count = graph.add_node("Shape", inputs[0], end=1)
        parts = [graph.add_node("Expand", 0.0, graph.add_node("Concat", row_count, np.array([1]), axis=0))]
    indices = np.zeros(schema.n_columns, np.int64)
    indices[columns] = np.arange(len(columns))
    return Features(
        matrix=graph.add_concatenation(parts),
        indices=indices,
        feature_count=max(len(columns), 1),
        category_numbers=category_numbers,
        category_counts=schema.count_categories(),
    )


def _list_input_names(schema: Schema) -> list[str]:
    labels = [""] * schema.n_columns if has_default_labels(schema.labels) else schema.labels
    column_by_name: dict[str, int] = {}
    for column, label in enumerate(labels):
        name = format_label(label) or f"x{column}"
        if column_by_name.setdefault(name, column) != column or not is_valid_text(name):
            raise ValueError(
                f"The model cannot be exported: the label of X column {label!r} does not give a unique, "
                "valid name for an ONNX input. Rename the column, and fit again."
            )
    return list(column_by_name)


def _choose_input_type(encoding: Encoding) -> _InputType:
    if isinstance(encoding, CategoryEncoding):
        keys = choose_category_keys(encoding.categories)
        if not keys.keys:
            return _InputType(keys.dtype, "Any string. No split reads this column.", keys)
        if keys.time_kind:
            return _InputType(keys.dtype, f"Seconds{_TIME_REFERENCES[keys.time_kind]}. NaN is missing.", keys)
        description = (
            f"A category as in training, such as {keys.keys[0]!r}. Any other value, such as "
            f"{keys.find_missing_key()!r}, is missing."
        )
        return _InputType(keys.dtype, description, keys)
    if isinstance(encoding, TimeEncoding):
        reference = _TIME_REFERENCES[encoding.kind]
        if encoding.origin:  # The training times had nanoseconds, which float64 seconds would round.
            return _InputType(np.int64, f"Nanoseconds{reference}. {_NOT_A_TIME} (NaT) is missing.")
        return _InputType(np.float64, f"Seconds{reference}. NaN is missing.")
    if isinstance(encoding, BooleanEncoding):
        return _InputType(np.float64, "1 for true and 0 for false. NaN is missing.")
    if isinstance(encoding, NumberTextEncoding) and encoding.number_format.unit:
        return _InputType(np.float64, f"A number in {encoding.number_format.unit!r}. NaN is missing.")
    return _InputType(np.float64, "A number. NaN is missing.")


def _check_exportable(encoding: Encoding, column_name: str) -> None:
    if isinstance(encoding, NumberTextEncoding) and is_scaled_unit(encoding.number_format.unit):
        raise ValueError(
            f"The model cannot be exported: {column_name} held text with {encoding.number_format.unit!r}. "
            "ONNX cannot parse it, and the scale of a plain number would be ambiguous. Convert the column to "
            "numbers, and fit again."
        )
    if isinstance(encoding, TimeEncoding) and abs(encoding.origin) * _NANOSECONDS_PER_SECOND > -_NOT_A_TIME:
        raise ValueError(
            f"The model cannot be exported: {column_name} held {encoding.kind} with nanoseconds, outside the "
            "range of int64 nanoseconds. Round them to microseconds, and fit again."
        )


def _add_category_numbers(
    graph: GraphBuilder, values: Tensor, keys: CategoryKeys, encoding: CategoryEncoding, column_name: str
) -> Tensor:
    """Return int64[rows]: the code plus 1 of each of `values`, which has shape (rows, 1), or MISSING."""
    codes = map_keys_to_codes(keys, encoding, column_name) or {keys.find_missing_key(): MISSING - 1}
    key_array = np.array(list(codes), keys.dtype)
    if keys.time_kind:
        values = graph.add_node("Round", graph.add_node("Mul", values, MICROSECONDS_PER_SECOND))
    if keys.dtype is np.uint64:  # `LabelEncoder` has no unsigned keys. Both conversions keep the bits.
        values = graph.add_cast(values, np.int64)
        key_array = key_array.view(np.int64)
    numbers = graph.add_node(
        "LabelEncoder",
        values,
        values_int64s=np.array(list(codes.values())) + 1,
        default_int64=MISSING,
        **{"keys_int64s" if key_array.dtype == np.int64 else "keys_tensor": key_array},
    )
    return graph.add_node("Squeeze", numbers, np.array([1]))


def _list_category_features(encoding: CategoryEncoding) -> Array:
    """Return float64[n_categories + 1, 1]: the value in `Features.matrix` for each category number."""
    numbers = np.arange(len(encoding.categories) + 1.0)[:, None]
    if encoding.is_ordered:
        return np.where(numbers == MISSING, np.nan, numbers - 1)
    # The categories beyond the bits of a set go where missing values go.
    return np.where(numbers > MAX_LOW_CARDINALITY, MISSING, numbers) + FIRST_SET_MEMBER


def _add_time_offsets(graph: GraphBuilder, ticks: Tensor, origin: float) -> Tensor:
    """Convert int64 nanoseconds to seconds from `origin`, with the rounding of `TimeEncoding`."""
    nanoseconds = graph.add_node("Mod", ticks, _NANOSECONDS_PER_SECOND)
    seconds = graph.add_node("Div", graph.add_node("Sub", ticks, nanoseconds), _NANOSECONDS_PER_SECOND)
    offsets = graph.add_node(
        "Add",
        graph.add_node("Sub", graph.add_cast(seconds, np.float64), origin),
        graph.add_node("Div", graph.add_cast(nanoseconds, np.float64), float(_NANOSECONDS_PER_SECOND)),
    )
    return graph.add_node("Where", graph.add_node("Equal", ticks, _NOT_A_TIME), np.nan, offsets)
