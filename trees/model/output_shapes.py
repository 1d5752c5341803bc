"""Conversion of per-output results to the shapes that scikit-learn and shap return."""

from typing import Any

import numpy as np

from fastneighbors.core.arrays import Array
from fastneighbors.core.data.targets import stack_outputs


def unwrap_single_output(outputs: list[Any]) -> Any:
    """Return the only item of `outputs`, or the list if it has several."""
    return outputs[0] if len(outputs) == 1 else outputs


def reorder_columns(outputs: list[Array], column_indices: Array, n_columns: int) -> list[Array]:
    """Move axis 1 of each array to `column_indices` among `n_columns`. The other columns are 0."""
    if np.array_equal(column_indices, np.arange(n_columns)):
        return outputs
    reordered = [np.zeros((len(output), n_columns, *output.shape[2:])) for output in outputs]
    for destination, output in zip(reordered, outputs, strict=True):
        destination[:, column_indices] = output
    return reordered


def shape_contributions(outputs: list[Array], is_classification: bool) -> Any:
    """Combine one array for each output, whose last axis is the classes or, in regression, has length 1.

    A classifier gets an array or a list of arrays. A regressor gets one array, or a scalar if it has no axes.
    """
    if is_classification:
        return unwrap_single_output(outputs)
    return stack_outputs([output[..., 0] for output in outputs])[()]
