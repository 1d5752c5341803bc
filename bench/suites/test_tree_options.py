"""Trees and forests against scikit-learn's, with equal settings, for each option and type of table."""

from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sklearn.ensemble
import sklearn.tree
from sklearn.metrics import accuracy_score, r2_score

import trees
from bench import generated, real
from bench.rivals import N_THREADS, OURS

LIBRARIES = [OURS, "scikit-learn"]
SCORE_TOLERANCE = 0.02


def make_binary(n_rows=100_000, n_columns=28):
    return generated.make_table(n_rows, n_columns)


def make_regression(n_rows=50_000, n_columns=28):
    return generated.make_table(n_rows, n_columns, task="regression")


def make_many_classes():
    X, y = make_regression()
    return X, np.digitize(y, np.quantile(y, np.arange(1, 100) / 100))


def make_missing_values():
    X, y = make_binary()
    return np.where(np.random.default_rng(0).random(X.shape) < 0.2, np.nan, X), y


def make_two_outputs():
    X, y = make_regression()
    return X, np.column_stack([y, y + X[:, 20]])


def make_counts():
    X, y = make_regression()
    return X, np.random.default_rng(0).poisson(np.exp(y / 4))


def make_many_outputs():
    X, y = make_regression(6000, 20)
    return X, y[:, None] + X


def make_transformed(transform):
    X, y = make_binary(25_000, 20)
    return transform(X), y


def make_sorted_rows():
    X, y = make_regression()
    order = np.r_[y[:40_000].argsort(), 40_000 : len(y)]  # Sort only the training rows.
    return X[order], y[order]


def make_sparse_words(has_negative_values=False):
    X = generated.make_word_counts(10_000, 10_000)
    rng = np.random.default_rng(1)
    if has_negative_values:
        X.data *= rng.choice([-1, 1], X.nnz)
    return X, X @ rng.standard_normal(X.shape[1]) > 0


def make_mostly_zeros():
    X, y = make_regression()
    return np.maximum(X - 0.8, 0), y


def to_pandas(X):
    return pd.DataFrame(X, dtype=np.float64).add_prefix("x")


FOREST_CLASSIFIER = "RandomForestClassifier"
FOREST_REGRESSOR = "RandomForestRegressor"
TEN_TREES = {"n_estimators": 10}
REGRESSION_PARAMS = TEN_TREES | {"max_features": 10}
CASES = {  # Maps a case to its class name, its parameters, and a function that returns `X` and `y`.
    "all the flights, from a data frame": (FOREST_CLASSIFIER, {"n_estimators": 20}, real.load_flights),
    "entropy": (FOREST_CLASSIFIER, TEN_TREES | {"criterion": "entropy"}, make_binary),
    "100 classes": (FOREST_CLASSIFIER, TEN_TREES, make_many_classes),
    "20% missing values": (FOREST_CLASSIFIER, TEN_TREES, make_missing_values),
    "400 x 8,000": (FOREST_CLASSIFIER, {}, lambda: make_binary(500, 8000)),
    "single tree": ("DecisionTreeClassifier", {}, make_binary),
    "150-row forest": (FOREST_CLASSIFIER, {}, lambda: make_binary(188)),
    "extra trees": ("ExtraTreesClassifier", {"n_estimators": 20}, make_binary),
    "extra trees, regression": ("ExtraTreesRegressor", REGRESSION_PARAMS, make_regression),
    "extra trees, all the flights": ("ExtraTreesClassifier", TEN_TREES, real.load_flights),
    "class weights": (FOREST_CLASSIFIER, TEN_TREES | {"class_weight": "balanced_subsample"}, make_binary),
    "sample weights": (FOREST_CLASSIFIER, TEN_TREES, make_binary),
    "sample weights, regression tree": ("DecisionTreeRegressor", {}, make_regression),
    "500 leaves, best first": (FOREST_CLASSIFIER, TEN_TREES | {"max_leaf_nodes": 500}, make_binary),
    "two outputs": (FOREST_REGRESSOR, REGRESSION_PARAMS, make_two_outputs),
    "poisson": (FOREST_REGRESSOR, REGRESSION_PARAMS | {"criterion": "poisson"}, make_counts),
    "monotonic": (
        FOREST_REGRESSOR,
        REGRESSION_PARAMS | {"monotonic_cst": [0] * 4 + [1] * 6 + [0] * 18},
        make_regression,
    ),
    "pruned tree": ("DecisionTreeClassifier", {"ccp_alpha": 1e-4}, make_binary),
    "one tree in a forest": (FOREST_CLASSIFIER, {"n_estimators": 1}, make_binary),
    "depth 3": (FOREST_CLASSIFIER, TEN_TREES | {"max_depth": 3}, make_binary),
    "extra trees, depth 3": ("ExtraTreesClassifier", {"max_depth": 3}, make_binary),
    "max_samples=0.05": (FOREST_CLASSIFIER, TEN_TREES | {"max_samples": 0.05}, make_binary),
    "mostly zeros, leaves of 50": ("DecisionTreeRegressor", {"min_samples_leaf": 50}, make_mostly_zeros),
    "2 columns": (FOREST_CLASSIFIER, TEN_TREES, lambda: make_binary(25_000, 2)),
    "Fortran float64": (
        FOREST_CLASSIFIER,
        TEN_TREES,
        lambda: make_transformed(lambda X: X.astype(np.float64, "F")),
    ),
    "polars": (
        FOREST_CLASSIFIER,
        TEN_TREES,
        lambda: make_transformed(lambda X: pl.from_pandas(to_pandas(X))),
    ),
    "pyarrow": (FOREST_CLASSIFIER, TEN_TREES, lambda: make_transformed(lambda X: pa.table(to_pandas(X)))),
    "booleans": (FOREST_CLASSIFIER, TEN_TREES, lambda: make_transformed(lambda X: X > 0.7)),
    "200 distinct rows": (
        FOREST_CLASSIFIER,
        TEN_TREES,
        lambda: make_transformed(lambda X: X[np.arange(len(X)) % 200]),
    ),
    "sorted rows": (FOREST_REGRESSOR, REGRESSION_PARAMS, make_sorted_rows),
    "20 outputs": (FOREST_REGRESSOR, TEN_TREES | {"max_features": 7}, make_many_outputs),
    "absolute error": (
        FOREST_REGRESSOR,
        REGRESSION_PARAMS | {"criterion": "absolute_error"},
        lambda: make_regression(4000),
    ),
    "sparse words": (FOREST_CLASSIFIER, {"n_estimators": 20}, make_sparse_words),
    "sparse words with signs": (
        FOREST_CLASSIFIER,
        {"n_estimators": 20},
        lambda: make_sparse_words(has_negative_values=True),
    ),
    "extra trees, sparse words": ("ExtraTreesClassifier", {"n_estimators": 20}, make_sparse_words),
}


@cache
def load_dataset(case):
    _, _, make_dataset = CASES[case]
    return make_dataset()


@cache
def make_fit_and_predict(case, library):
    """Return a function that fits on 80% of the rows and predicts the rest.

    scikit-learn's ordinal encoding happens here, so it is not timed.
    """
    class_name, params, _ = CASES[case]
    X, y = load_dataset(case)
    n_train = len(y) * 4 // 5
    is_tree = class_name.startswith("Decision")
    cls = getattr(trees if library == OURS else sklearn.tree if is_tree else sklearn.ensemble, class_name)
    if isinstance(X, pd.DataFrame) and library != OURS:
        X = real.encode_ordinal(X)
    weights = (
        np.random.default_rng(0).exponential(size=n_train) if case.startswith("sample weights") else None
    )
    params = params | {"random_state": 0} | ({} if is_tree else {"n_jobs": N_THREADS})
    return lambda: cls(**params).fit(X[:n_train], y[:n_train], weights).predict(X[n_train:])


def compute_score(case, y_pred):
    class_name, _, _ = CASES[case]
    y_true = load_dataset(case)[1][-len(y_pred) :]
    return (r2_score if class_name.endswith("Regressor") else accuracy_score)(y_true, y_pred)


@cache
def compute_sklearn_score(case):
    return compute_score(case, make_fit_and_predict(case, "scikit-learn")())


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("case", CASES)
def test_fit_and_predict(run_timed, record_measurement, case, library):
    label = f"fit and predict, {case}"
    n_rounds = 2 if len(load_dataset(case)[1]) > 25_000 else 5
    y_pred = run_timed(label, make_fit_and_predict(case, library), n_rounds)
    tolerance = max(SCORE_TOLERANCE, 2 / np.sqrt(len(y_pred)))
    assert compute_score(case, y_pred) > compute_sklearn_score(case) - tolerance
    record_measurement(label, library)


@pytest.mark.parametrize("library", LIBRARIES)
def test_decision_path(run_timed, record_measurement, library):
    """Both libraries traverse the same trees."""
    X, y = make_binary(10_000)
    forest = trees.RandomForestClassifier(30, n_jobs=N_THREADS, random_state=0).fit(X, y)
    forests = {OURS: forest, "scikit-learn": forest.to_sklearn()}
    timed_forest = forests.pop(library)
    [reference_forest] = forests.values()
    case = "decision_path, 10,000 rows in 30 trees"
    paths, _ = run_timed(case, lambda: timed_forest.decision_path(X), 5)
    assert abs(paths - reference_forest.decision_path(X)[0]).max() == 0
    record_measurement(case, library)


@pytest.mark.parametrize("library", LIBRARIES)
def test_warm_start(run_timed, record_measurement, library):
    X, y = make_binary(20_000)
    cls = (trees if library == OURS else sklearn.ensemble).RandomForestClassifier

    def fit_twice():
        return cls(10, warm_start=True, n_jobs=N_THREADS).fit(X, y).set_params(n_estimators=20).fit(X, y)

    case = "warm start, 10 trees and then 10 more"
    forest = run_timed(case, fit_twice, 3)
    assert len(forest.estimators_) == 20
    assert forest.score(X, y) > 0.98
    record_measurement(case, library)


@pytest.mark.parametrize("library", LIBRARIES)
def test_pruning_path(run_timed, record_measurement, library):
    X, y = make_binary(20_000)
    tree = (trees if library == OURS else sklearn.tree).DecisionTreeClassifier(random_state=0)
    case = "cost_complexity_pruning_path, 20,000 rows"
    path = run_timed(case, lambda: tree.cost_complexity_pruning_path(X, y), 3)
    assert path.impurities[[0, -1]] == pytest.approx([0, 2 * y.var()])
    record_measurement(case, library)
