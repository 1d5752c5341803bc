"""Times of the public calls that have no equivalent in a rival library."""

import copy
import itertools
from functools import cache

import numpy as np
import pandas as pd
import pytest

from bench import generated, real
from bench.rivals import N_THREADS
from fastneighbors import KNNRegressor, NeighborIndex, compare_backends, neighbor_contrast
from trees import RandomForestClassifier, RandomForestRegressor

X, y = generated.make_table(50_000, task="regression")
X_test, y_test = generated.make_table(10_000, seed=1, task="regression")


@cache
def get_forest():
    return RandomForestRegressor(50, n_jobs=N_THREADS, random_state=0).fit(X, y)


@cache
def get_knn():
    return KNNRegressor(n_jobs=N_THREADS).fit(X, y)


@cache
def get_index():
    return NeighborIndex(X, n_jobs=N_THREADS)


def save_and_load(model, directory):
    model.save(directory / "model")
    return type(model).load(directory / "model")


# Maps a case to a call, which takes a temporary directory, and to a check of the call's result.
CALLS = {
    "predict_interval, 10,000 rows": (
        lambda _: get_forest().predict_interval(X_test),
        lambda bounds: 0.87 < np.mean((bounds[0] <= y_test) & (bounds[1] >= y_test)) < 0.93,
    ),
    "predict_quantiles, 10,000 rows and 9 quantiles": (
        lambda _: get_forest().predict_quantiles(X_test, np.arange(1, 10) / 10),
        lambda quantiles: 0.47 < np.mean(quantiles[:, 4] > y_test) < 0.53,
    ),
    "forest explain, one row, printed": (
        lambda _: str(get_forest().explain(X_test[:1])),
        lambda text: "x1" in text,
    ),
    "tree rules": (
        lambda _: get_forest()[0].rules(),
        lambda rules: len(rules) == get_forest()[0].get_n_leaves(),
    ),
    "forest save and load": (
        lambda directory: save_and_load(get_forest(), directory),
        lambda model: (model.predict(X_test) == get_forest().predict(X_test)).all(),
    ),
    "KNNRegressor fit, 50,000 rows": (
        lambda _: KNNRegressor(n_jobs=N_THREADS).fit(X, y),
        lambda model: model.score(X_test, y_test) == pytest.approx(model.validation_score_, abs=0.05),
    ),
    "KNNRegressor partial_fit, 1,000 more rows": (
        lambda _: copy.copy(get_knn()).partial_fit(X_test[:1000], y_test[:1000]),
        lambda model: model.kneighbors(X_test[:1], 1)[1] == len(X),
    ),
    "KNNRegressor explain, 100 rows": (
        lambda _: get_knn().explain(X_test[:100]),
        lambda explanation: np.allclose(explanation.shares.sum(axis=1), 1),
    ),
    "index save and load, 50,000 rows": (
        lambda directory: save_and_load(get_index(), directory),
        lambda index: (index.query(X_test)[1] == get_index().query(X_test)[1]).all(),
    ),
    "neighbor_contrast, 50,000 rows": (
        lambda _: neighbor_contrast(X),
        lambda contrast: 0 < contrast.ratio < 0.5,
    ),
    "compare_backends, 5,000 rows": (
        lambda _: compare_backends(X[:5000]),
        lambda report: "kdtree" in str(report),
    ),
}


@pytest.mark.parametrize("case", CALLS)
def test_call(benchmark, run_timed, record_row, tmp_path, case):
    call, is_correct = CALLS[case]
    assert is_correct(run_timed(case, lambda: call(tmp_path), 3))
    record_row("calls", case=case, milliseconds=1000 * benchmark.stats["min"])


def make_id_table():
    """Return a table with a categorical dtype of 100,000 ids, on which the target depends."""
    rng = np.random.default_rng(0)
    codes = rng.integers(100_000, size=400_000)
    ids = pd.Categorical.from_codes(codes, [f"user{code}" for code in range(100_000)])
    table = pd.DataFrame({"id": ids, "amount": rng.random(len(codes))})
    return table, (codes % 2 == 0) ^ (table["amount"].to_numpy() > 0.9)


ROW_TABLES = {"flights": real.load_flights, "100,000 categories": make_id_table}
ROW_CONTAINERS = {"a dict": lambda frame: frame.to_dict("records")[0], "a pandas row": lambda frame: frame}


@cache
def fit_row_classifier(table_name):
    """Return a forest of 100 trees, each on 100,000 draws, and 500 rows that it was not trained on."""
    table, labels = ROW_TABLES[table_name]()
    forest = RandomForestClassifier(max_samples=100_000, n_jobs=N_THREADS, random_state=0)
    return forest.fit(table[500:], labels[500:]), table[:500]


@pytest.mark.parametrize("container", ROW_CONTAINERS)
@pytest.mark.parametrize("table_name", ROW_TABLES)
def test_one_prediction(benchmark, run_timed, record_row, table_name, container):
    forest, table = fit_row_classifier(table_name)
    rows = [ROW_CONTAINERS[container](table[index : index + 1]) for index in range(len(table))]
    assert np.array_equal(np.vstack(list(map(forest.predict_proba, rows))), forest.predict_proba(table))
    # Each round has another row, so that its nodes are not already in the CPU cache.
    next_rows = itertools.cycle(rows)
    case = f"predict_proba from {container}, 100 trees, {table_name} (median)"
    run_timed(case, lambda: forest.predict_proba(next(next_rows)), len(rows))
    record_row("calls", case=case, milliseconds=1000 * benchmark.stats["median"])
