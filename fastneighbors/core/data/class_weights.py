"""Conversion of scikit-learn's `class_weight` parameter to row weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fastneighbors.core.arrays import Array
from fastneighbors.core.data.targets import read_weights
from fastneighbors.core.parameters import raise_invalid_parameter


def apply_class_weight(
    class_weight: Any, classes: Sequence[Array], codes: Any, weights: Array | None
) -> Array | None:
    """Return `weights` times the class weights of each row. `codes` holds class indices as [output, row]."""
    if class_weight is None:
        return weights
    if isinstance(class_weight, str) and class_weight == "balanced":
        factors = compute_balanced_weights(codes, weights)
    else:
        weights_by_output = [class_weight] if isinstance(class_weight, Mapping) else class_weight
        are_dicts = isinstance(weights_by_output, list) and all(
            isinstance(item, Mapping) for item in weights_by_output
        )
        if not are_dicts or len(weights_by_output) != len(codes):
            raise_invalid_parameter(
                "class_weight",
                class_weight,
                f"None, 'balanced', or a dict for each of the {len(codes)} output(s)",
            )
        output_factors = [
            _get_class_weights(weight_by_class, output_classes)[output_codes]
            for weight_by_class, output_classes, output_codes in zip(
                weights_by_output, classes, codes, strict=True
            )
        ]
        factors = np.prod(output_factors, axis=0)
    return read_weights(factors if weights is None else factors * weights, len(factors), "class_weight")


def compute_balanced_weights(codes: Array, weights: Array | None) -> Array:
    """Return the row factors that give all classes equal weight. `codes` is indexed as [output, row]."""
    factors = np.ones(codes.shape[1])
    for output_codes in codes:
        totals = np.bincount(output_codes, weights)
        factors *= (totals.sum() / np.count_nonzero(totals) / np.where(totals > 0, totals, np.inf))[
            output_codes
        ]
    return factors


def _get_class_weights(weights: Mapping[Any, float], classes: Array) -> Array:
    """Return the weight of each class, which is 1 if `weights` omits it.

    A cross-validation fold may lack a class that has a weight, so an unknown key is an error only if some
    class has no weight.
    """
    labels = classes.tolist()
    if (unweighted := [label for label in labels if label not in weights]) and set(weights) - set(labels):
        raise ValueError(f"The classes {unweighted} are not in class_weight, which has {list(weights)}.")
    return np.array([weights.get(label, 1.0) for label in labels], np.float64)
