"""Validation of targets and sample weights, and their conversion to the form that training reads."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastneighbors.core.arrays import Array
from fastneighbors.core.data.class_weights import apply_class_weight
from fastneighbors.core.data.targets import (
    check_known_labels,
    check_output_count,
    encode_labels,
    read_label_outputs,
    read_regression_outputs,
    read_weights,
    split_outputs,
)
from trees.criteria import Poisson
from trees.data.parameters import TreeParams

_UNKNOWN_CLASS = -1


class Targets(NamedTuple):
    """The targets and the row weights of one fit."""

    values: Array  # [n_outputs, n_rows]: float64 values, or uint32 indices into `classes`.
    classes: list[Array] | None  # The sorted labels of each output; None in regression.
    weights: Array | None  # float64[n_rows]: sample weights times class weights; None if unweighted.

    @property
    def n_classes(self) -> list[int]:
        """The number of classes of each output, which is 0 in regression."""
        return count_classes(self.classes, len(self.values))

    def check_criterion(self, params: TreeParams) -> None:
        """Raise if the criterion or the monotonic constraints in `params` do not support these targets."""
        # scikit-learn's tests match the text of these messages.
        if params.monotonic is not None and (len(self.values) > 1 or self.n_classes[0] > 2):
            task = "multiple outputs" if len(self.values) > 1 else "multiclass classification"
            raise ValueError(f"Monotonicity constraints are not supported with {task}.")
        if params.criterion is Poisson and self.values.min() < 0:
            raise ValueError("Some value(s) of y are negative which is not allowed for Poisson regression.")
        if params.criterion is Poisson and not self.values.any():
            raise ValueError("Sum of y is not strictly positive which is necessary for Poisson regression.")


def count_classes(classes: list[Array] | None, n_outputs: int) -> list[int]:
    """Return the number of classes of each output, which is 0 in regression."""
    return [len(labels) for labels in classes] if classes else [0] * n_outputs


def read_regression_targets(y: ArrayLike, sample_weight: ArrayLike | None, n_rows: int) -> Targets:
    """Validate the `y` and `sample_weight` of a regressor's `fit`."""
    values = read_regression_outputs(split_outputs(y), n_rows)
    return Targets(values=values, classes=None, weights=read_weights(sample_weight, n_rows))


def read_classification_targets(
    y: ArrayLike, sample_weight: ArrayLike | None, class_weight: Any, n_rows: int
) -> Targets:
    """Validate the `y` and `sample_weight` of a classifier's `fit`, and apply `class_weight`."""
    class_indices, classes = read_label_outputs(split_outputs(y), n_rows)
    weights = apply_class_weight(class_weight, classes, class_indices, read_weights(sample_weight, n_rows))
    return Targets(values=class_indices, classes=classes, weights=weights)


def read_known_targets(y: ArrayLike, classes: list[Array] | None, n_outputs: int, n_rows: int) -> Array:
    """Return `y` as [output, row] for a fitted model. A label that is not in `classes` gets the index -1."""
    outputs = split_outputs(y)
    check_output_count(len(outputs), n_outputs)
    if not classes:
        return read_regression_outputs(outputs, n_rows)
    encoded_outputs = []
    for output, known_labels in zip(outputs, classes, strict=True):
        labels, codes = encode_labels(output, n_rows)
        check_known_labels(labels, known_labels)
        index_by_label = {label: index for index, label in enumerate(known_labels.tolist())}
        class_indices = np.array([index_by_label.get(label, _UNKNOWN_CLASS) for label in labels.tolist()])
        if class_indices.max() == _UNKNOWN_CLASS:
            raise ValueError(
                f"y has labels such as {labels.tolist()[0]!r}, but the model's classes are such as "
                f"{known_labels.tolist()[0]!r}."
            )
        encoded_outputs.append(class_indices[codes])
    return np.array(encoded_outputs)
