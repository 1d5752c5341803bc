"""Held-out scores, losses and interval coverage. Our estimators read the real tables unprocessed."""

import math
import pickle
import time
from functools import cache

import numpy as np
import pytest
import sklearn.ensemble
import sklearn.neighbors
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import ShuffleSplit, cross_val_score, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import fastneighbors
import trees
from bench import generated, real
from bench.rivals import N_THREADS, import_or_skip

TEN_TABLES = [*real.R_TABLES, "flights"]
BOOSTING_RIVALS = ("lightgbm", "hist_gradient_boosting")


def load_table(dataset):
    return real.load_flights() if dataset == "flights" else real.load_r_table(dataset)


def make_splits(row_count):
    n_splits = 2 if row_count > 50_000 else 3 if row_count > 10_000 else 10
    return ShuffleSplit(n_splits, test_size=0.25, random_state=0)


def compute_mean_score(model, X, y):
    return cross_val_score(model, X, y, cv=make_splits(len(y)), error_score="raise").mean()


def get_estimator_class(module, prefix, y):
    return getattr(module, prefix + ("Regressor" if y.dtype.kind in "if" else "Classifier"))


def make_default_model(library, is_regression):
    task = "Regressor" if is_regression else "Classifier"
    if library == "lightgbm":
        return getattr(import_or_skip("lightgbm"), "LGBM" + task)(
            n_jobs=N_THREADS, random_state=0, verbose=-1
        )
    if library == "hist_gradient_boosting":
        return getattr(sklearn.ensemble, "HistGradientBoosting" + task)(random_state=0)
    return getattr(trees, {"tuned": "TunedForest", "forest": "RandomForest"}[library] + task)(random_state=0)


def encode_for_boosting(table, library):
    """Return `table` with text as categories, and times as ranks.

    HistGradientBoosting rejects more than 255 categories, so it gets such a column as ranks too.
    """
    max_categories = math.inf if library == "lightgbm" else 255
    columns = {
        name: column.astype("category")
        if column.dtype.kind != "M" and column.nunique() <= max_categories
        else column.rank(method="dense")
        for name, column in table.select_dtypes(exclude=["number", "bool"]).items()
    }
    return table.assign(**columns)


@cache
def evaluate_default_model(library, dataset):
    """Return the mean score, the mean squared or log loss, and the median seconds of a fit."""
    table, y = load_table(dataset)
    if library in BOOSTING_RIVALS:
        table = encode_for_boosting(table, library)
    is_regression = y.dtype.kind in "if"
    scoring = ("r2", "neg_mean_squared_error") if is_regression else ("accuracy", "neg_log_loss")
    model = make_default_model(library, is_regression)
    model.fit(table[:1000], y[:1000])  # This compiles the kernels.
    results = cross_validate(model, table, y, cv=make_splits(len(y)), scoring=scoring, error_score="raise")
    score, negative_loss = (results[f"test_{name}"].mean() for name in scoring)
    return {"score": score, "loss": -negative_loss, "seconds": np.median(results["fit_time"])}


def compute_ratio(dataset, measure, library, reference):
    return (
        evaluate_default_model(library, dataset)[measure]
        / evaluate_default_model(reference, dataset)[measure]
    )


@pytest.mark.parametrize("dataset", TEN_TABLES)
def test_tuned_forest_score(run_once, record_row, dataset):
    libraries = ("tuned", "forest", *BOOSTING_RIVALS)
    scores = run_once(lambda: {name: evaluate_default_model(name, dataset)["score"] for name in libraries})
    record_row("tuned accuracy", case=dataset, **scores)
    losses = {
        name: compute_ratio(dataset, "loss", name, "lightgbm") for name in libraries if name != "lightgbm"
    }
    record_row(
        "tuned loss", case=dataset, **losses, cost=compute_ratio(dataset, "seconds", "tuned", "forest")
    )
    assert scores["tuned"] > scores["forest"] - 0.01


def test_tuned_forest_on_average(run_once):
    def get_scores(library):
        return [evaluate_default_model(library, dataset)["score"] for dataset in TEN_TABLES]

    assert run_once(lambda: np.mean(get_scores("tuned"))) > np.mean(get_scores("forest"))
    assert math.prod(compute_ratio(dataset, "loss", "tuned", "lightgbm") for dataset in TEN_TABLES) <= 1
    medium_tables = [dataset for dataset in TEN_TABLES if 2000 <= len(load_table(dataset)[1]) <= 20_000]
    assert np.median([compute_ratio(dataset, "seconds", "tuned", "forest") for dataset in medium_tables]) < 5


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
def test_tuned_forest_on_a_million_rows(run_once, record_row, task):
    X, y = generated.make_table(1_000_000, task=task)
    test_set = generated.make_table(200_000, seed=1, task=task)

    def evaluate_model(library):
        model = make_default_model(library, task == "regression").fit(X[:5000], y[:5000])
        start = time.perf_counter()
        model.fit(X, y)
        seconds = time.perf_counter() - start
        row = {"score": model.score(*test_set), "seconds": seconds, "mb": len(pickle.dumps(model)) / 1e6}
        record_row("tuned million", case=f"{task}, {type(model).__name__}", **row)
        return row

    tuned, lightgbm, _ = run_once(lambda: list(map(evaluate_model, ["tuned", *BOOSTING_RIVALS])))
    assert tuned["score"] > lightgbm["score"] + 0.01
    assert tuned["seconds"] < 3 * lightgbm["seconds"]
    assert tuned["mb"] < 100


@pytest.mark.parametrize("dataset", TEN_TABLES)
def test_forest_score(run_once, record_row, dataset):
    table, y = load_table(dataset)
    codes = real.encode_ordinal(table)
    forest = get_estimator_class(trees, "RandomForest", y)(random_state=0)
    rival = get_estimator_class(sklearn.ensemble, "RandomForest", y)(n_jobs=-1, random_state=0)
    score = run_once(lambda: compute_mean_score(forest, table, y))
    default_score = equal_settings_score = compute_mean_score(rival, codes, y)
    if forest.max_features == "third":
        rival.set_params(max_features=math.ceil(table.shape[1] / 3))
        equal_settings_score = compute_mean_score(rival, codes, y)
    record_row(
        "forest accuracy",
        case=dataset,
        ours=score,
        default=default_score,
        equal_settings=equal_settings_score,
    )
    assert score > equal_settings_score - 0.01


@pytest.mark.parametrize("dataset", real.R_TABLES)
def test_knn_score(run_once, record_row, dataset):
    table, y = real.load_r_table(dataset)
    preprocessor = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), make_column_selector(dtype_include="number")),
        (
            OneHotEncoder(handle_unknown="ignore", sparse_output=False),
            make_column_selector(dtype_exclude="number"),
        ),
    )
    rival = make_pipeline(preprocessor, get_estimator_class(sklearn.neighbors, "KNeighbors", y)())
    score = run_once(lambda: compute_mean_score(get_estimator_class(fastneighbors, "KNN", y)(), table, y))
    default_score = compute_mean_score(rival, table, y)
    record_row("knn accuracy", case=dataset, ours=score, default=default_score)
    assert score > default_score - 0.01


@pytest.mark.parametrize("dataset", ["diamonds", "ames"])
@pytest.mark.parametrize("class_name", ["RandomForestRegressor", "TunedForestRegressor"])
def test_interval_coverage(run_once, record_row, dataset, class_name):
    X, y = real.load_r_table(dataset)

    def compute_coverage(fold):
        is_test = np.arange(len(y)) % 4 == fold
        model = getattr(trees, class_name)(random_state=fold).fit(X[~is_test], y[~is_test])
        lower, upper = model.predict_interval(X[is_test], coverage=0.9)
        return np.mean((lower <= y[is_test]) & (y[is_test] <= upper))

    coverage = run_once(lambda: float(np.mean([compute_coverage(fold) for fold in range(4)])))
    record_row("coverage", case=f"{dataset}, {class_name}", coverage=coverage)
    assert 0.87 <= coverage <= 0.93
