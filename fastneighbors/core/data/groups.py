"""The `groups` argument of `fit`, which marks the rows that must not validate each other.

"Group codes" are uint32[n_rows], and number the groups from 0 in the order of their first rows. They depend
only on which rows share a group, so a model stores none of the user's labels.
"""

from typing import Any

import numpy as np

from fastneighbors.core.arrays import Array
from fastneighbors.core.columns.reading import is_missing
from fastneighbors.core.data.conversion import as_array


def read_groups(groups: Any, n_rows: int) -> Array:
    """Validate the `groups` of a whole training set, and return its group codes."""
    labels = read_group_labels(groups, n_rows)
    check_several_groups(labels)
    return encode_groups(labels)


def check_several_groups(labels: Array) -> None:
    """Raise if several rows all have the same label."""
    if len(labels) > 1 and (labels == labels[:1]).all():
        raise ValueError(
            "groups has the same value in every row, so no row can be validated on another group. Pass at "
            "least 2 groups, or groups=None."
        )


def read_group_labels(groups: Any, n_rows: int) -> Array:
    """Return `groups` as a vector of `n_rows` hashable labels, none of which is missing."""
    if isinstance(groups, str):
        raise ValueError(f"groups must have one label for each row, such as X[{groups!r}], not {groups!r}.")
    labels = as_array(groups, "groups")
    if labels.shape not in ((n_rows,), (n_rows, 1)):
        raise ValueError(
            f"groups must have one label for each of the {n_rows} rows, but has shape {labels.shape}."
        )
    labels = labels.reshape(n_rows)
    if labels.dtype.kind == "O":
        try:
            has_missing = any(map(is_missing, set(labels.tolist())))
        except TypeError as error:
            raise ValueError(f"groups must hold labels such as integers or strings: {error}.") from None
        is_null = np.fromiter(map(is_missing, labels) if has_missing else (), bool)
    else:
        is_null = labels != labels
    if is_null.any():
        raise ValueError(
            f"groups has a missing value at row {is_null.argmax()}. Give each such row a label: one that no "
            "other row has if the row is independent."
        )
    return labels


def encode_groups(labels: Array) -> Array:
    """Return the group codes of a vector of labels."""
    if labels.dtype.kind == "O":
        code_by_label: dict[Any, int] = {}
        codes = (code_by_label.setdefault(label, len(code_by_label)) for label in labels.tolist())
        return np.fromiter(codes, np.uint32, len(labels))
    _, first_rows, sorted_codes = np.unique(labels, return_index=True, return_inverse=True)
    return first_rows.argsort().argsort().astype(np.uint32)[sorted_codes]
