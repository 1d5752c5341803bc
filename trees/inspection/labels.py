"""The parameter `label`, which selects the class that an explanation, a rule or a plot describes."""

from typing import Any

import numpy as np

from fastneighbors.core.arrays import Array
from fastneighbors.core.parameters import raise_invalid_parameter

type ClassIndices = list[int | None]  # For each output, a class index, or None for the predicted class.

_MAX_LISTED_CLASSES = 10


def resolve_labels(label: Any, classes: list[Array] | None, n_outputs: int) -> ClassIndices:
    """Return the class that `label` selects in each output. Several outputs may have a list of labels."""
    if not classes:
        return [find_class_index(label, None)] * n_outputs
    if n_outputs == 1 or not isinstance(label, list | tuple | np.ndarray):
        return [find_class_index(label, labels) for labels in classes]
    if len(label) != n_outputs:
        raise_invalid_parameter(
            "label", label, f"one class, or a list of one for each of {n_outputs} outputs"
        )
    return list(map(find_class_index, label, classes, strict=True))


def find_class_index(label: Any, labels: Array | None) -> int | None:
    """Return the index of `label`. None selects the positive one of two classes, and otherwise stays None."""
    if label is None:
        return 1 if labels is not None and len(labels) == 2 else None
    if labels is None:
        raise_invalid_parameter("label", label, "None for a regressor")
    for index, candidate in enumerate(labels):
        if np.array_equal(candidate, label):
            return index
    listed = f"{labels[:_MAX_LISTED_CLASSES].tolist()}{' and others' * (len(labels) > _MAX_LISTED_CLASSES)}"
    raise_invalid_parameter("label", label, f"None or one of the classes {listed}")
