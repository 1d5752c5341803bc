"""Validation of user parameters, with one form of error message."""

from collections.abc import Collection
from numbers import Integral, Real
from typing import Any, NoReturn

import numpy as np


def raise_invalid_parameter(name: str, value: object, expected: str) -> NoReturn:
    """Raise a ValueError. `expected` completes the sentence "<name> must be ...", as in "a list"."""
    raise ValueError(f"{name} must be {expected}, not {value!r}.")


def is_integer(value: object) -> bool:
    """Return whether `value` is an integer of any type other than bool."""
    return type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))


def is_float(value: object) -> bool:
    """Return whether `value` is a real number of a type that is not an integer type."""
    return isinstance(value, Real) and not isinstance(value, Integral)


def check_count(name: str, value: Any, min_value: int = 1) -> int:
    """Return `value` as an int. It must be an integer of at least `min_value`."""
    if not is_integer(value) or value < min_value:
        raise_invalid_parameter(name, value, f"an integer of at least {min_value}")
    return int(value)


def check_number(name: str, value: Any, max_value: float = np.inf) -> float:
    """Return `value` as a float. It must be a number in [0, max_value]."""
    if not ((is_float(value) or is_integer(value)) and 0 <= value <= max_value):
        raise_invalid_parameter(name, value, f"a number from 0 to {max_value}")
    return float(value)


def check_flag(name: str, value: object) -> bool:
    """Return `value` as a bool. It must be a Python or NumPy boolean."""
    if not isinstance(value, bool | np.bool_):
        raise_invalid_parameter(name, value, "True or False")
    return bool(value)


def check_option(name: str, value: Any, options: Collection[str | None]) -> None:
    """Raise a ValueError unless `value` is one of `options`."""
    if not isinstance(value, str | None) or value not in options:
        raise_invalid_parameter(name, value, "one of " + ", ".join(map(repr, options)))
