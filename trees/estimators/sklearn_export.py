"""Conversion of a fitted tree or forest to the corresponding scikit-learn estimator."""

from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, clone, is_classifier

from fastneighbors.core.columns.encodings import (
    ALL_MISSING,
    NUMBERS,
    BooleanEncoding,
    CategoryEncoding,
    TimeEncoding,
    requires_text_parsing,
)
from fastneighbors.core.data.table import Schema
from trees.data.parameters import read_monotonic_signs
from trees.estimators.base import BaseTreeModel
from trees.inspection.fitted_model import FittedModel
from trees.inspection.tree_view import TreeView

_COPIED_ATTRIBUTES = (
    "n_features_in_",
    "feature_names_in_",
    "n_outputs_",
    "classes_",
    "n_classes_",
    "max_features_",
)
# The fields of scikit-learn's node records that have another name in `TreeView`.
_RENAMED_NODE_FIELDS = {"left_child": "children_left", "right_child": "children_right"}
_CATEGORICAL_NODE_FIELDS = ("left_cat_bitset", "split_kind")
# The values of scikit-learn's `split_kind` field.
_SPLIT_KIND_LEAF = -1
_SPLIT_KIND_THRESHOLD = 0


def export_tree(estimator: BaseTreeModel, class_prefix: str = "DecisionTree") -> BaseEstimator:
    """Return a fitted tree as the class in `sklearn.tree` whose name starts with `class_prefix`."""
    import sklearn.tree  # It is slow to import, and only needed here.

    model = estimator._get_fitted_model()
    _check_exportable(model)
    exported = _create_sklearn_estimator(estimator, model.schema, sklearn.tree, class_prefix)
    exported.tree_ = _build_sklearn_tree(TreeView(model))  # `estimator.tree_` would stay cached in memory.
    return exported


def export_forest(
    estimator: BaseTreeModel, trees: Sequence[BaseTreeModel], is_extra_trees: bool
) -> BaseEstimator:
    """Return a fitted forest, whose `estimators_` are `trees`, as a class in `sklearn.ensemble`."""
    import sklearn.ensemble

    model = estimator._get_fitted_model()
    _check_exportable(model)
    forest_prefix = "ExtraTrees" if is_extra_trees else "RandomForest"
    tree_prefix = "ExtraTree" if is_extra_trees else "DecisionTree"
    exported = _create_sklearn_estimator(estimator, model.schema, sklearn.ensemble, forest_prefix)
    exported.estimators_ = [export_tree(tree, tree_prefix) for tree in trees]
    for tree in exported.estimators_:  # A scikit-learn forest passes arrays without names to its trees.
        vars(tree).pop("feature_names_in_", None)
    exported.estimator_ = clone(exported.estimators_[0]).set_params(random_state=None)
    return exported


def _check_exportable(model: FittedModel) -> None:
    """Raise unless scikit-learn would send every training row to the same leaves."""
    _check_columns(model.schema)
    for stats in model.ensemble.tree_stats:
        if stats.float64_column >= 0:
            raise ValueError(
                f"A split on column {model.schema.format_column_name(stats.float64_column)} divides values "
                "that float32 cannot tell apart, and scikit-learn casts X to float32. Fit on float32 values, "
                "or on smaller numbers such as offsets from the first."
            )


def _check_columns(schema: Schema) -> None:
    """Raise if a column needs an encoding, since scikit-learn would misread or reject the training table."""
    for column, encoding in enumerate(schema.encodings or ()):
        if encoding in (NUMBERS, ALL_MISSING, BooleanEncoding()) and not requires_text_parsing(encoding):
            continue
        if isinstance(encoding, CategoryEncoding):
            contents = "ordered categories" if encoding.is_ordered else "a set of categories"
        elif isinstance(encoding, TimeEncoding):
            contents = encoding.kind
        else:
            contents = f"{'booleans' if isinstance(encoding, BooleanEncoding) else 'numbers'} written as text"
        raise ValueError(
            f"The model cannot be exported: X column {schema.format_column_name(column)} holds {contents}, "
            "which scikit-learn would read differently. Encode the column as numbers or drop it, and fit "
            "again, or use to_onnx."
        )
    if len({isinstance(label, str) for label in schema.labels}) > 1:
        raise ValueError(
            "scikit-learn rejects a table in which only some column labels are strings. Convert the labels, "
            "as with X.columns = X.columns.astype(str), and fit again."
        )


def _create_sklearn_estimator(
    estimator: BaseTreeModel, schema: Schema, module: ModuleType, class_prefix: str
) -> BaseEstimator:
    """Return an estimator without trees that has the parameters and input attributes of `estimator`."""
    exported = getattr(module, class_prefix + ("Classifier" if is_classifier(estimator) else "Regressor"))()
    supported_names = exported.get_params()
    parameters = {name: value for name, value in estimator.get_params().items() if name in supported_names}

    # Replace the parameter values that scikit-learn does not accept.
    if parameters["max_features"] == "third":
        parameters["max_features"] = estimator.max_features_
    if isinstance(parameters.get("oob_score"), str):
        parameters["oob_score"] = False
    if isinstance(parameters["random_state"], np.random.Generator):
        parameters["random_state"] = None
    if isinstance(parameters["monotonic_cst"], Mapping):
        parameters["monotonic_cst"] = read_monotonic_signs(parameters["monotonic_cst"], schema)

    attributes = {name: vars(estimator)[name] for name in _COPIED_ATTRIBUTES if name in vars(estimator)}
    # Every exported split is numeric.
    attributes |= dict.fromkeys(["categorical_features", "is_categorical_", "_preprocessor"])
    vars(exported).update(parameters | attributes)
    return exported


def _build_sklearn_tree(view: TreeView) -> Any:
    """Return a `sklearn.tree._tree.Tree`. It has no public constructor, so this sets its pickle state."""
    from sklearn.tree._tree import NODE_DTYPE, Tree

    nodes = np.zeros(view.node_count, NODE_DTYPE)
    for field in NODE_DTYPE.names:
        if field not in _CATEGORICAL_NODE_FIELDS:
            nodes[field] = getattr(view, _RENAMED_NODE_FIELDS.get(field, field))
    nodes["split_kind"] = np.where(nodes["left_child"] < 0, _SPLIT_KIND_LEAF, _SPLIT_KIND_THRESHOLD)
    n_categories = np.full(view.n_features, -1, np.intp)  # -1 denotes a numeric column.
    tree = Tree(view.n_features, view.n_classes.astype(np.intp), view.n_outputs, n_categories)
    tree.__setstate__(
        {"max_depth": view.max_depth, "node_count": len(nodes), "nodes": nodes, "values": view.value.copy()}
    )
    return tree
