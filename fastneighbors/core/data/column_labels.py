"""Match the column labels of a table, which may be any hashable values, with those seen in training."""

import datetime as dt
import difflib
import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from fastneighbors.core.parameters import is_integer

type Labels = tuple[Any, ...]

_MAX_REPORTED_LABELS = 10
_MAX_FLOAT32_FRACTION = 2**23  # Every float32 of a larger magnitude is an integer.
_BYTE_ORDER_MARKS = ("\ufeff", "\xef\xbb\xbf")  # The second is the UTF-8 mark decoded as Latin-1.


def canonicalize_labels(labels: Iterable[Any]) -> Labels:
    """Return labels that equal themselves after pickling, and do not depend on NumPy's scalar types."""
    labels = tuple(labels)
    return labels if set(map(type, labels)) <= {str, int} else tuple(map(_canonicalize_label, labels))


def format_label(label: Any) -> str:
    """Return the text that a CSV header would hold for `label`."""
    if isinstance(label, float) and label.is_integer():
        return str(int(label))
    if isinstance(label, dt.datetime):
        return str(label).removesuffix(" 00:00:00")
    return label.decode(errors="replace") if isinstance(label, bytes) else str(label)


def normalize_label(label: Any) -> str:
    """Return a key that ignores type, letter case, whitespace, Unicode composition and a byte order mark."""
    if isinstance(label, float) and abs(label) < _MAX_FLOAT32_FRACTION and float(np.float32(label)) == label:
        label = float(str(np.float32(label)))  # The shortest decimal, so that 0.1 matches in both precisions.
    text = format_label(label)
    for mark in _BYTE_ORDER_MARKS:
        text = text.removeprefix(mark)
    key = "".join(unicodedata.normalize("NFC", text.casefold()).split())
    return key.removesuffix("00:00:00").removesuffix(".0")


def find_labels(labels: Labels, expected: Labels) -> list[int]:
    """Return the index in `labels` of each of `expected`, or -1.

    An exact match wins. The remaining labels match after normalization, if that is unique on both sides.
    """
    index_by_label = {label: index for index, label in enumerate(labels)}
    indices = [index_by_label.pop(label, -1) for label in expected]
    if -1 not in indices:
        return indices
    candidates = defaultdict(list)
    for label, index in index_by_label.items():
        candidates[normalize_label(label)].append(index)
    unmatched = defaultdict(list)
    for column, label in enumerate(expected):
        if indices[column] < 0:
            unmatched[normalize_label(label)].append(column)
    for key, columns in unmatched.items():
        if len(columns) == len(candidates[key]) == 1:
            indices[columns[0]] = candidates[key][0]
    return indices


def match_labels(labels: Labels, expected: Labels, input_name: str) -> list[int] | None:
    """Return the index in `labels` of each of `expected`, or None if the columns match by position."""
    if not labels or not expected or labels == expected:
        return None
    indices = find_labels(labels, expected)
    if -1 not in indices:
        return indices
    if _is_positional(labels, expected) or _is_positional(expected, labels):
        return None
    missing = [label for label, index in zip(expected, indices, strict=True) if index < 0]
    reported = missing[:_MAX_REPORTED_LABELS]
    suffix = f" and {len(missing) - len(reported)} more" if len(missing) > len(reported) else ""
    unused = [labels[index] for index in sorted(set(range(len(labels))) - set(indices))]
    hints = "".join(suggest_label(label, unused) for label in reported[:3])
    raise ValueError(
        f"{input_name} lacks columns that were seen in training: {reported}{suffix}.{hints} "
        "Add or rename these columns."
    )


def suggest_label(label: Any, candidates: Sequence[Any]) -> str:
    """Return a sentence, with a leading space, that names the candidates nearest to `label`, or ""."""
    keys = list(map(normalize_label, candidates))
    nearest_keys = difflib.get_close_matches(normalize_label(label), keys, n=1, cutoff=0.4)
    nearest = [
        repr(candidate) for candidate, key in zip(candidates, keys, strict=True) if key in nearest_keys
    ]
    return f" The nearest to {label!r} is {' or '.join(nearest)}." if nearest else ""


def resolve_columns(items: Iterable[Any], labels: Labels, n_columns: int, parameter_name: str) -> list[int]:
    """Return the index of each column that a parameter lists by label or by position.

    Integers are positions, as in scikit-learn, unless one of them is out of range and all are labels.
    """
    items = canonicalize_labels(items)
    distinct: Labels = tuple(dict.fromkeys(item for item in items if isinstance(item, Hashable)))
    index_by_item = dict(zip(distinct, find_labels(labels, distinct), strict=True))
    integers = [item for item in distinct if is_integer(item)]
    positions = [item for item in integers if 0 <= item < n_columns]
    if len(positions) == len(integers) or any(index_by_item[item] < 0 for item in integers):
        index_by_item.update(zip(positions, positions, strict=True))
    for item in items:
        if not isinstance(item, Hashable) or index_by_item[item] < 0:
            raise ValueError(
                f"{parameter_name} lists {item!r}, which is none of the {n_columns} columns of X, by label "
                f"or by position.{suggest_label(item, labels)}"
            )
    return [index_by_item[item] for item in items]


def has_default_labels(labels: Labels) -> bool:
    """Return whether `labels` is empty or 0, 1, 2 and so on, which pandas assigns to unlabeled columns."""
    return all(type(label) is int and label == index for index, label in enumerate(labels))


def _is_positional(labels: Labels, other_labels: Labels) -> bool:
    """Return whether `labels` only number the columns, and `other_labels` do not contradict their order."""
    if not has_default_labels(labels):
        return False
    if all(type(label) is int for label in other_labels) and list(other_labels) == sorted(other_labels):
        return True
    # A label that names another position on the other side shows that the numbers are real labels.
    index_by_key = {str(label): label for label in labels}
    return all(
        index_by_key.get(normalize_label(label), index) == index for index, label in enumerate(other_labels)
    )


def _canonicalize_label(label: Any) -> Any:
    if isinstance(label, tuple):
        return tuple(map(_canonicalize_label, label))
    if isinstance(label, np.datetime64 | np.timedelta64):
        return label.astype(f"{label.dtype.kind}8[us]").item()
    if isinstance(label, np.generic):
        label = label.item()
    # NaN, NaT and pandas.NA do not equal themselves.
    return None if isinstance(label, Hashable) and (label == label) is not True else label
