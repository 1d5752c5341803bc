"""Conversion of Python values to and from JSON.

Only types that have a codec can be written or read, so loading a file never runs code from it. `CODECS`
covers the standard library, NumPy and data frames. A model with other parameter types passes its own codecs
to `save_model` and `load_model`.
"""

import datetime as dt
import importlib
import math
from collections.abc import Callable, Mapping
from decimal import Decimal
from fractions import Fraction
from types import ModuleType
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np

from fastneighbors.core.arrays import Array

# The dtype kinds that are stored as .npy members. Arrays of other kinds are stored as JSON.
ARRAY_KINDS = "biufSUMm"

# A JSON object with this key is an array index, or a value that a codec has split into "parts".
_TAG_KEY = "$"
_MT19937_STATE_WORDS = 624
_PHILOX_BUFFER_WORDS = 4


class Codec(NamedTuple):
    """Converts values of one type to and from a list of simpler values."""

    split: Callable[[Any], Any]  # Returns an iterable of simpler values.
    join: Callable[..., Any]  # Rebuilds the value from those parts.


type Codecs = Mapping[str, Codec]


def _import_pandas() -> ModuleType:
    return importlib.import_module("pandas")


def _make_text_codec(parse: Callable[[str], Any], format_value: Callable[[Any], str] = str) -> Codec:
    return Codec(lambda value: [format_value(value)], lambda text: parse(str.__str__(text)))


def _make_iso_codec(parse: Callable[[str], Any]) -> Codec:
    return _make_text_codec(parse, lambda value: value.isoformat())


def _restore_bit_generator(state: dict[str, Any]) -> Any:
    """Return a bit generator with `state`. The buffer positions are checked, since NumPy trusts them."""
    classes = np.random.MT19937, np.random.PCG64, np.random.PCG64DXSM, np.random.Philox, np.random.SFC64
    position = state["state"].get("pos", 0)
    buffer_position = state.get("buffer_pos", 0)
    if not (0 <= position <= _MT19937_STATE_WORDS and 0 <= buffer_position <= _PHILOX_BUFFER_WORDS):
        raise ValueError("a random generator's position is out of range.")
    bit_generator: Any = {cls.__name__: cls for cls in classes}[state["bit_generator"]]()
    bit_generator.state = state
    return bit_generator


def _restore_random_state(state: dict[str, Any]) -> np.random.RandomState:
    generator = np.random.RandomState(_restore_bit_generator(state))
    generator.set_state(state)
    return generator


# Keyed by package and class name, so that pandas values are recognized without importing pandas.
# `str.__str__` and `list.copy` raise TypeError if a damaged file has a part of another type.
CODECS: dict[str, Codec] = {
    "builtins.float": _make_text_codec(float),  # Only non-finite floats need a codec.
    "builtins.bytes": _make_text_codec(bytes.fromhex, bytes.hex),
    "builtins.tuple": Codec(list, lambda *items: items),
    "builtins.set": Codec(list, lambda *items: set(items)),
    "builtins.frozenset": Codec(list, lambda *items: frozenset(items)),
    "builtins.range": Codec(lambda value: [value.start, value.stop, value.step], range),
    "builtins.dict": Codec(lambda value: map(list, value.items()), lambda *pairs: dict(pairs)),
    "decimal.Decimal": _make_text_codec(Decimal),
    "fractions.Fraction": Codec(
        Fraction.as_integer_ratio, lambda numerator, denominator: Fraction(numerator, denominator)
    ),
    "uuid.UUID": _make_text_codec(UUID),
    "datetime.date": _make_iso_codec(dt.date.fromisoformat),
    "datetime.time": _make_iso_codec(dt.time.fromisoformat),
    "datetime.datetime": _make_iso_codec(dt.datetime.fromisoformat),
    "datetime.timedelta": Codec(
        lambda duration: [duration.days, duration.seconds, duration.microseconds], dt.timedelta
    ),
    "numpy.generic": Codec(lambda value: [np.asarray(value)], lambda array: array.reshape(())[()]),
    "numpy.ndarray": Codec(  # For object and variable-length string arrays.
        lambda array: [list(array.shape), array.ravel().tolist()],
        lambda shape, items: np.fromiter(list.copy(items), object).reshape(shape),
    ),
    "numpy.RandomState": Codec(lambda value: [value.get_state(legacy=False)], _restore_random_state),
    "numpy.Generator": Codec(
        lambda value: [value.bit_generator.state],
        lambda state: np.random.Generator(_restore_bit_generator(state)),
    ),
    "pandas.Timestamp": _make_iso_codec(lambda text: _import_pandas().Timestamp(text)),
    "pandas.Timedelta": _make_iso_codec(lambda text: _import_pandas().Timedelta(text)),
    "pandas.Period": Codec(
        lambda value: [value.ordinal, value.freqstr],
        lambda ordinal, frequency: _import_pandas().Period(ordinal=ordinal, freq=frequency),
    ),
    # A labeled parameter, such as a covariance, needs its labels when the loaded model is fitted again.
    "pandas.DataFrame": Codec(
        lambda frame: [frame.to_numpy(), frame.index.tolist(), frame.columns.tolist()],
        lambda values, index, columns: _import_pandas().DataFrame(
            values, list.copy(index), list.copy(columns)
        ),
    ),
    "polars.DataFrame": Codec(
        lambda frame: [frame.to_numpy(), frame.columns],
        lambda values, columns: importlib.import_module("polars").DataFrame(values, columns, orient="row"),
    ),
    "pandas.Interval": Codec(
        lambda value: [value.left, value.right, value.closed],
        lambda *parts: _import_pandas().Interval(*parts),
    ),
}


def encode_value(value: Any, arrays: list[Array], field_name: str = "", codecs: Codecs = CODECS) -> Any:
    """Return the JSON form of `value`. Each array is appended to `arrays`, and is replaced by its index."""
    cls = type(value)
    if value is None or cls in (bool, int, str) or (cls is float and math.isfinite(value)):
        return value
    if cls is list:
        return [encode_value(item, arrays, field_name, codecs) for item in value]
    if cls is dict and all(type(key) is str and key != _TAG_KEY for key in value):
        return {
            key: encode_value(item, arrays, f"{field_name}.{key}".lstrip("."), codecs)
            for key, item in value.items()
        }
    if isinstance(value, np.ndarray) and value.dtype.kind in ARRAY_KINDS:
        arrays.append(value)
        return {_TAG_KEY: len(arrays) - 1}
    package = cls.__module__.partition(".")[0]
    tag = "numpy.generic" if isinstance(value, np.generic) else f"{package}.{cls.__name__}"
    if tag in codecs:
        return {
            _TAG_KEY: tag,
            "parts": encode_value(list(codecs[tag].split(value)), arrays, field_name, codecs),
        }
    # A parameter may be any dict subclass or array-like, and only its items matter.
    if isinstance(value, dict):
        return encode_value(dict(value), arrays, field_name, codecs)
    if hasattr(value, "__array__") and not callable(value):
        return encode_value(np.asarray(value), arrays, field_name, codecs)
    description = "a function" if callable(value) else f"a value of type {cls.__name__}"
    raise ValueError(
        f"Cannot save {field_name}: it holds {description} ({value!r}), and a model file holds only plain "
        "data. Use pickle or joblib for this model."
    )


def is_serializable(value: object) -> bool:
    """Return whether a model file can hold `value`."""
    try:
        encode_value(value, [])
    except ValueError:
        return False
    return True


def decode_value(json_value: Any, load_array: Callable[[int], Array], codecs: Codecs) -> Any:
    """Return the Python value of `json_value`. `load_array` returns the array with a given index."""
    if isinstance(json_value, list):
        return [decode_value(item, load_array, codecs) for item in json_value]
    if not isinstance(json_value, dict):
        return json_value
    if _TAG_KEY not in json_value:
        return {key: decode_value(item, load_array, codecs) for key, item in json_value.items()}
    tag = json_value[_TAG_KEY]
    if type(tag) is int:
        return load_array(tag)
    if tag not in codecs:
        raise ValueError(f"it has a value of the unknown type {tag!r}.")
    return codecs[tag].join(*decode_value(list.copy(json_value["parts"]), load_array, codecs))
