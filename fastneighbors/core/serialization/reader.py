"""Validating access to the contents of a model file.

Kernels do not check array bounds, so every value that reaches one from a file must be read through here.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fastneighbors.core.arrays import Array, make_chunks
from fastneighbors.core.data.table import MAX_FINITE
from fastneighbors.core.serialization.json_codec import Codecs, decode_value
from fastneighbors.core.serialization.members import MemberReader

type Shape = tuple[int | None, ...]  # None matches any size.

_MAX_INT = 2**62
_VALUES_PER_CHUNK = 1 << 17  # A chunk stays in the cache between its minimum and its maximum.


@dataclass(frozen=True)
class FieldReader:
    """One field of a model file. Each method raises a ValueError that names the field if it is invalid."""

    raw: Any  # The parsed JSON of the field.
    members: MemberReader  # The arrays of the file.
    codecs: Codecs  # The types that the field may hold.
    name: str = ""  # The path of the field from the header, such as "model.trees[0]".
    version: int = 1  # The format version of the file.

    def __getitem__(self, key: str) -> FieldReader:
        self.check_condition(isinstance(self.raw, dict) and key in self.raw, f"have the entry {key!r}")
        return self._make_child(self.raw[key], f"{self.name}.{key}".lstrip("."))

    def check_condition(self, condition: object, requirement: str) -> None:
        """Raise unless `condition` is true. `requirement` completes the sentence "<field> should ..."."""
        if not condition:
            raise ValueError(f"{self.name or 'its header'} should {requirement}.")

    def read_list(self, length: int | None = None, min_length: int = 0) -> list[FieldReader]:
        """Return a reader for each item of a list, which must have `length` items unless that is None."""
        self.check_condition(isinstance(self.raw, list), "be a list")
        self.check_condition(length in (None, len(self.raw)), f"have {length} items")
        self.check_condition(len(self.raw) >= min_length, f"have at least {min_length} item(s)")
        return [self._make_child(item, f"{self.name}[{index}]") for index, item in enumerate(self.raw)]

    def read_optional[Value](self, read: Callable[..., Value], *args: Any, **kwargs: Any) -> Value | None:
        """Return None if the field is null, and otherwise `read(self, *args, **kwargs)`."""
        return None if self.raw is None else read(self, *args, **kwargs)

    def read_value(self, cls: Any = object) -> Any:
        """Return the decoded value, which must be an instance of `cls`."""
        value = decode_value(self.raw, self.members.read_array, self.codecs)
        self.check_condition(isinstance(value, cls), f"be of type {getattr(cls, '__name__', cls)}")
        return value

    def read_string(self) -> str:
        return self.read_value(str)

    def read_bool(self) -> bool:
        return self.read_value(bool)

    def read_choice(self, options: Collection[str | None]) -> Any:
        """Return the value, which must be one of `options`."""
        is_valid = isinstance(self.raw, str | None) and self.raw in options
        self.check_condition(is_valid, f"be one of {list(options)}")
        return self.raw

    def read_int(self, min_value: int = 0, max_value: int = _MAX_INT) -> int:
        """Return an integer in [min_value, max_value]."""
        is_valid = type(self.raw) is int and min_value <= self.raw <= max_value
        self.check_condition(is_valid, f"be an integer from {min_value} to {max_value}")
        return self.raw

    def read_float(self, min_value: float = -MAX_FINITE, max_value: float = MAX_FINITE) -> float:
        """Return a float in [min_value, max_value]."""
        value = self.read_value(float)
        self.check_condition(min_value <= value <= max_value, f"be from {min_value:g} to {max_value:g}")
        return float(value)

    def read_array(self, shape: Shape, *dtypes: DTypeLike) -> Array:
        """Return an array of `shape`, with one of `dtypes` if any are given. Its values are not checked."""
        array = self.read_value(np.ndarray)
        has_shape = array.ndim == len(shape) and all(
            expected in (None, size) for expected, size in zip(shape, array.shape, strict=True)
        )
        self.check_condition(has_shape, f"have the shape {shape}, not {array.shape}")
        self.check_condition(not dtypes or array.dtype in dtypes, f"not have the dtype {array.dtype}")
        return array

    def read_floats(
        self, shape: Shape, min_value: float = -MAX_FINITE, max_value: float = MAX_FINITE
    ) -> Array:
        """Return a float64 array with values in [min_value, max_value]."""
        return self.check_range(self.read_array(shape, np.float64), min_value, max_value)

    def read_ints(self, shape: Shape, min_value: int, max_value: int, dtype: DTypeLike = np.int64) -> Array:
        """Return integers in [min_value, max_value] as `dtype`. The file may store any integer dtype."""
        array = self.read_array(shape)
        self.check_condition(array.dtype.kind in "iu", "hold integers")
        return self.check_range(array, min_value, max_value).astype(dtype, copy=False)

    def read_increasing_ints(self, min_value: int, max_value: int, dtype: DTypeLike = np.int64) -> Array:
        """Return a strictly increasing 1-D array of integers in [min_value, max_value]."""
        array = self.read_ints((None,), min_value, max_value, dtype)
        self.check_condition((array[1:] > array[:-1]).all(), "be strictly increasing")
        return array

    def check_range(self, array: Array, min_value: float, max_value: float) -> Array:
        """Return `array`, whose values must be in [min_value, max_value] and must not be NaN."""
        values = array.reshape(-1)
        is_valid = all(
            min_value <= values[chunk].min().item() and values[chunk].max().item() <= max_value
            for chunk in make_chunks(len(values), _VALUES_PER_CHUNK)
        )
        self.check_condition(is_valid, f"hold values from {min_value:g} to {max_value:g}")
        return array

    def _make_child(self, raw: Any, name: str) -> FieldReader:
        return replace(self, raw=raw, name=name)
