"""SHAP values against the shap package, and permutation importance against scikit-learn."""

from functools import cache, partial

import numpy as np
import pytest
import sklearn.inspection

import trees
from bench import generated
from bench.rivals import N_THREADS, OURS, import_or_skip, make_forest


@cache
def get_forest(task, n_columns, n_trees):
    X, y = generated.make_table(20_000, n_columns, task=task)
    return make_forest(OURS, task, n_trees, n_columns).fit(X, y)


@pytest.mark.parametrize("library", [OURS, "shap"])
@pytest.mark.parametrize(
    ("task", "n_columns", "n_rows"),
    [
        ("binary", 28, 50),
        ("multiclass", 28, 20),
        ("regression", 28, 10),
        ("regression", 28, 1),
        ("regression", 6, 50),
    ],
)
def test_shap_values(run_timed, record_measurement, task, n_columns, n_rows, library):
    """Both libraries explain the same trees. shap's time excludes converting the model."""
    shap = import_or_skip("shap")
    forest = get_forest(task, n_columns, 10)
    X = generated.make_table(n_rows, n_columns, seed=1, task=task)[0]
    functions = {
        OURS: forest.shap_values,
        "shap": partial(shap.TreeExplainer(forest.to_sklearn()).shap_values, check_additivity=False),
    }
    case = f"SHAP, {task}, {n_rows} x {n_columns}"
    values = run_timed(case, partial(functions.pop(library), X), 2)
    [compute_expected] = functions.values()
    np.testing.assert_allclose(values, compute_expected(X), atol=1e-8)
    record_measurement(case, library)


@pytest.mark.parametrize("library", [OURS, "scikit-learn"])
@pytest.mark.parametrize(
    ("task", "n_columns", "n_rows", "scoring"),
    [
        ("binary", 28, 10_000, None),
        ("binary", 28, 10_000, "roc_auc"),
        ("regression", 28, 10_000, None),
        ("regression", 6, 20_000, None),
        ("multiclass", 12, 500, None),
    ],
)
def test_permutation_importance(run_timed, record_measurement, task, n_columns, n_rows, scoring, library):
    """Both libraries permute each column of held-out rows five times, and use the same trees."""
    forest = get_forest(task, n_columns, 50)
    # scikit-learn runs one process per group of columns, so its forest must not start threads as well.
    sklearn_forest = forest.to_sklearn().set_params(n_jobs=1)
    X, y = generated.make_table(n_rows, n_columns, seed=1, task=task)
    params = {"scoring": scoring, "n_repeats": 5, "n_jobs": N_THREADS, "random_state": 0}
    functions = {
        OURS: partial(trees.permutation_importance, forest, X, y, **params),
        "scikit-learn": partial(sklearn.inspection.permutation_importance, sklearn_forest, X, y, **params),
    }
    case = f"permutation, {task}, {n_rows:,} x {n_columns}, {scoring or 'score'}"
    importances = run_timed(case, functions.pop(library), 2).importances_mean
    [compute_expected] = functions.values()
    np.testing.assert_allclose(importances, compute_expected().importances_mean, atol=1 / np.sqrt(n_rows))
    record_measurement(case, library)
