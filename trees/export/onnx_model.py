"""Assembly of an ONNX model from a fitted tree or forest."""

from typing import Any

import numpy as np

from fastneighbors.core.arrays import Array
from trees.export.category_keys import choose_category_keys, is_valid_text
from trees.export.ensembles import add_mean_prediction
from trees.export.graph import ROWS, GraphBuilder, Tensor
from trees.export.inputs import add_inputs
from trees.inspection.fitted_model import FittedModel
from trees.model.link import ProbabilityLink


def export_onnx(model: FittedModel) -> Any:
    """Return `model` as an `onnx.ModelProto`."""
    graph = GraphBuilder()
    features = add_inputs(graph, model.schema, model.ensemble.used_columns)
    means = add_mean_prediction(graph, model.ensemble, features)
    if model.classes:
        _add_class_outputs(graph, means, model.classes, model.links)
    elif model.n_outputs > 1:
        graph.add_output(
            "prediction", means, np.float64, (ROWS, model.n_outputs), "The value of each output."
        )
    else:
        values = graph.add_node("Squeeze", means, np.array([1]))
        graph.add_output("prediction", values, np.float64, (ROWS,), "The predicted value.")
    return graph.model


def _add_class_outputs(
    graph: GraphBuilder, means: Tensor, classes: list[Array], links: list[ProbabilityLink] | None
) -> None:
    start = 0
    for output, labels in enumerate(map(_convert_labels, classes)):
        probabilities = means
        suffix = ""
        if len(classes) > 1:
            probabilities = graph.add_node("Gather", means, start + np.arange(len(labels)), axis=1)
            suffix = f"_{output}"
        if links:
            probabilities = _add_link(graph, probabilities, links[output])
        predicted = graph.add_node(
            "Gather", labels, graph.add_node("ArgMax", probabilities, axis=1, keepdims=0)
        )
        graph.add_output(f"label{suffix}", predicted, labels.dtype, (ROWS,), "The most probable class.")
        description = f"The probability of each class, in the order {labels.tolist()}."
        graph.add_output(
            f"probabilities{suffix}", probabilities, np.float64, (ROWS, len(labels)), description
        )
        start += len(labels)


def _add_link(graph: GraphBuilder, means: Tensor, link: ProbabilityLink) -> Tensor:
    """Return `link.compute_probabilities(means)`. onnxruntime has no float64 `Asinh`, so this expands it."""
    ratios = graph.add_node("Div", means, link.scale)
    roots = graph.add_node("Sqrt", graph.add_node("Add", graph.add_node("Mul", ratios, ratios), 1.0))
    magnitudes = graph.add_node("Log", graph.add_node("Add", graph.add_node("Abs", ratios), roots))
    logits = graph.add_node("Mul", magnitudes, graph.add_node("Sign", ratios))
    logits = graph.add_node("Add", graph.add_node("Mul", logits, link.slope), link.intercepts)
    return graph.add_node("Softmax", logits, axis=1)


def _convert_labels(labels: Array) -> Array:
    """Return class labels as booleans or numbers if they are, and otherwise as strings."""
    if labels.dtype.kind in "biuf":
        return labels.astype(f"{labels.dtype.kind}{1 if labels.dtype.kind == 'b' else 8}")
    keys = choose_category_keys(list(labels))
    converted = (
        np.array(list(map(str, labels)), object) if keys.time_kind else np.array(keys.keys, keys.dtype)
    )
    is_valid = converted.dtype != object or all(map(is_valid_text, converted))
    if not is_valid or len(set(converted)) < len(labels):
        raise ValueError(
            f"The model cannot be exported: the classes {labels.tolist()} are not distinct, valid strings in "
            "an ONNX tensor. Encode y as integers, and fit again."
        )
    return converted
