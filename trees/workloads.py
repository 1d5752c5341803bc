"""Small programs that together call every kernel of ordinary work with trees, for `precompile`.

The grower is compiled for each combination of criterion and splitter, and the other kernels for each dtype
and type of leaf. tests/precompile/test_manual.py fails if they miss a kernel or an example of the manual.
"""

import functools
import pickle
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
from sklearn.base import is_classifier

from fastneighbors.core.arrays import Array
from fastneighbors.core.serialization.read_only_copy import copy_as_read_only
from trees.estimators.forest import (
    ExtraTreesClassifier,
    ExtraTreesRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from trees.estimators.tree import DecisionTreeClassifier, DecisionTreeRegressor
from trees.permutation.importance import permutation_importance
from trees.tuned.estimators import TunedForestClassifier, TunedForestRegressor

_N_ROWS = 600
_N_COLUMNS = 6
_N_TUNED_ROWS = 100
_N_TREES = 3
_N_LARGE_ROWS = 40_000  # Large batches and deep trees are traversed by other kernels.
_MANY_CLASSES = 40  # With more classes than trees, out-of-bag results are computed from stored leaves.
_MANY_OUTPUTS = 5  # Squared error then sweeps over sorted rows.

_DENSE_KINDS = ("float64", "float32", "categories")
_TABLE_KINDS = (*_DENSE_KINDS, "sparse float64", "sparse float32")


def _make_table(kind: str, n_rows: int = _N_ROWS) -> tuple[Any, Array]:
    """Return a table of one of _TABLE_KINDS, and positive targets that depend on it."""
    rng = np.random.default_rng(0)
    X = rng.random((n_rows, _N_COLUMNS))
    y = X[:, 0] + X[:, 1] + rng.random(n_rows)
    if kind.startswith("sparse"):
        shape = (n_rows, 200)
        return scipy.sparse.random_array(shape, density=0.02, format="csr", dtype=kind.split()[1], rng=0), y
    if kind == "categories":
        columns = {
            "missing": np.where(X[:, 2] < 0.1, np.nan, X[:, 2]),
            "few": [f"category_{code}" for code in (3 * X[:, 0]).astype(int)],
            "many": [f"category_{code}" for code in (100 * X[:, 1]).astype(int)],
        }
        return columns, y
    X[:, -1] = np.round(5 * X[:, -1])  # A column of small integers is ranked without sorting.
    return X.astype(kind), y


def _make_targets(model: Any, values: Array, n_classes: int = 3) -> Array:
    return (values * n_classes / 3).astype(int) if is_classifier(model) else values


def _fit_and_predict(model: Any, kind: str, n_outputs: int = 1, n_rows: int = _N_ROWS) -> None:
    X, values = _make_table(kind, n_rows)
    y = _make_targets(model, values if n_outputs == 1 else np.column_stack([values] * n_outputs))
    model.fit(X, y).predict(X)
    model.fit(X, y, sample_weight=values).predict(X)


def _use_fitted_model(model: Any, X: Any, y: Array) -> None:
    model.score(X, y)
    model.apply(X)
    model.decision_path(X)
    model.shap_values(X)
    for attribute in ("feature_importances_", "mdi_importances_", "oob_curve_"):
        getattr(model, attribute, None)
    if is_classifier(model):
        model.predict_proba(X)
    if hasattr(model, "predict_interval") and model.bootstrap:
        model.predict_interval(X)
        model.predict_quantiles(X, [0.5])
    tree = getattr(model, "estimators_", [model])[0]
    for node in np.flatnonzero(tree.tree_.is_categorical):
        tree.tree_.left_levels(node)
    tree.rules()
    tree.explain(X)
    if not scipy.sparse.issparse(X):
        permutation_importance(model, X, y, n_repeats=1)
        permutation_importance(model, X, y, n_repeats=1, oob=False)


def _list_copies(model: Any) -> list[Any]:
    """Return `model` and its loaded copies, whose arrays may be read-only."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model")
        model.save(path)
        return [model, pickle.loads(pickle.dumps(model)), type(model).load(path)]


def _use_model(model: Any, kind: str, n_classes: int = 3) -> None:
    X, values = _make_table(kind)
    y = _make_targets(model, values, n_classes)
    for copy in _list_copies(model.fit(X, y)):
        _use_fitted_model(copy, X, y)
    copy_as_read_only(model).predict(X)


def _fit_with_groups(model: Any, kind: str) -> None:
    X, values = _make_table(kind)
    model.fit(X, _make_targets(model, values), groups=np.arange(_N_ROWS) // 3)


def _fit_monotonic(cls: type) -> None:
    model = cls(_N_TREES, monotonic_cst=[1] + [0] * (_N_COLUMNS - 1))
    X, values = _make_table("float64")
    model.fit(X, _make_targets(model, values, n_classes=2)).predict(X)


def _use_tuned_forest(model: Any) -> None:
    X, values = _make_table("categories", _N_TUNED_ROWS)
    y = _make_targets(model, values)
    model.fit(X, y, sample_weight=values)
    for copy in _list_copies(model.fit(X, y)):
        copy.explain(X)
        if is_classifier(copy):
            copy.predict_proba(X)
        else:
            copy.predict_interval(X)


def list_workloads() -> list[Callable[[], None]]:
    """Return the programs, as picklable functions."""
    workloads: list[Callable[[], None]] = []

    def add_workload(function: Callable[..., None], *arguments: object, **keywords: object) -> None:
        workloads.append(functools.partial(function, *arguments, **keywords))

    for forest, extra_trees, tree, other_criteria in (
        (RandomForestClassifier, ExtraTreesClassifier, DecisionTreeClassifier, ["entropy"]),
        (RandomForestRegressor, ExtraTreesRegressor, DecisionTreeRegressor, ["poisson", "absolute_error"]),
    ):
        for kind in _TABLE_KINDS:
            add_workload(_use_model, forest(_N_TREES, random_state=0), kind)
            add_workload(_use_model, extra_trees(_N_TREES, min_samples_leaf=5, random_state=0), kind)
            add_workload(_use_model, tree(ccp_alpha=1e-4, random_state=0), kind)
            add_workload(_fit_with_groups, forest(_N_TREES, random_state=0), kind)
            add_workload(_fit_and_predict, forest(_N_TREES, random_state=0), kind)
        for kind in _DENSE_KINDS:
            add_workload(_fit_and_predict, forest(_N_TREES, random_state=0), kind, n_rows=_N_LARGE_ROWS)
            for n_outputs in (2, _MANY_OUTPUTS):
                add_workload(_fit_and_predict, forest(_N_TREES, random_state=0), kind, n_outputs)
        for criterion in other_criteria:
            add_workload(_use_model, forest(_N_TREES, criterion=criterion, random_state=0), "float64")
        add_workload(_fit_monotonic, forest)
    add_workload(_use_model, RandomForestClassifier(_N_TREES, random_state=0), "float64", _MANY_CLASSES)
    for cls in (TunedForestClassifier, TunedForestRegressor):
        add_workload(_use_tuned_forest, cls(random_state=0))
    return workloads
