"""Runs exported models as a user would: with the inputs that the model declares."""

import numpy as np
import onnx
import pandas as pd
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import is_classifier


def convert_column(column, element_type):
    """Return a pandas series as the manual describes for an input of `element_type`."""
    dtype = onnx.helper.tensor_dtype_to_np_dtype(element_type)
    if dtype.kind == "O":
        return np.array(["" if pd.isna(value) else str(value) for value in column.astype(object)], object)
    if isinstance(column.dtype, pd.CategoricalDtype) and column.cat.categories.dtype.kind in "Mm":
        column = column.astype(column.cat.categories.dtype)
    if column.dtype.kind == "M":
        column = column - pd.Timestamp(0, tz="UTC" if column.dt.tz else None).as_unit("s")
    if column.dtype.kind == "m":
        is_float = dtype.kind == "f"
        return (column / pd.Timedelta(seconds=1)).to_numpy() if is_float else column.to_numpy().view(dtype)
    missing = np.nan if dtype.kind == "f" else 0
    return np.array([missing if pd.isna(value) else value for value in column.astype(object)], dtype)


def make_feeds(exported, X):
    """Return the inputs of `exported` for an array, or for a frame with the columns in training order."""
    inputs = exported.graph.input
    if not isinstance(X, pd.DataFrame):
        return {"X": np.asarray(X, np.float64)}
    return {
        value.name: convert_column(column, value.type.tensor_type.elem_type)[:, None]
        for value, (_, column) in zip(inputs, X.items(), strict=True)
    }


def assert_same_predictions(run_model, model, X, feeds=None):
    """Export `model`, check that its outputs for `X` are those of the estimator, and return it."""
    exported = model.to_onnx()
    onnx.checker.check_model(exported, full_check=True)
    outputs = run_model(exported, feeds or make_feeds(exported, X))
    expected = model.predict(X)
    if not is_classifier(model):
        assert_allclose(outputs[0], expected, rtol=1e-13, atol=1e-13, strict=True)
        return exported
    probabilities = model.predict_proba(X)
    for output, expected_labels in enumerate(expected.reshape(len(expected), -1).T):
        assert outputs[2 * output].tolist() == expected_labels.tolist()
        expected_probabilities = probabilities[output] if model.n_outputs_ > 1 else probabilities
        assert_array_equal(outputs[2 * output + 1], expected_probabilities, strict=True)
    return exported
