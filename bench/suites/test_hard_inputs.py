"""Compare hard inputs with easy inputs of the same size. The easy input is recorded as the rival."""

import pickle

import numpy as np
import pandas as pd
import pytest

import trees
from bench import generated
from bench.rivals import N_THREADS, OURS
from bench.suites.test_exact_search import K, check_neighbors
from fastneighbors import NeighborIndex

TRANSFORMS = {
    "two values": lambda X: np.repeat([0.0, 1.0], X.size // 2).reshape(X.shape),
    "constant columns": lambda X: X * (np.arange(X.shape[1]) % 2),
    "sorted columns": lambda X: np.sort(X, axis=0),
    "one row 1e9 times as far": lambda X: np.vstack([X[:1] * 1e9, X[1:]]),
}


@pytest.mark.parametrize("is_hard", [False, True])
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize(("backend", "n_columns"), [("brute", 32), ("kdtree", 3)])
def test_degenerate_rows(run_timed, record_measurement, backend, n_columns, transform, is_hard):
    rng = np.random.default_rng(0)
    X = rng.random((200_000, n_columns))
    if is_hard:
        X = TRANSFORMS[transform](X)
    queries = X[rng.integers(1, len(X), 4000)] + 1e-3 * rng.standard_normal((4000, n_columns))
    case = f"build and query, {backend}, {transform}"
    ids = run_timed(case, lambda: NeighborIndex(X, backend=backend, n_jobs=N_THREADS).query(queries, K)[1], 5)
    check_neighbors(X, queries, ids)
    record_measurement(case, OURS if is_hard else "random rows")


@pytest.mark.parametrize("library", [OURS, "a numeric column"])
def test_high_cardinality_column(run_timed, record_measurement, library):
    """The easy input replaces each category with its numeric effect on the target."""
    X, y = generated.make_table(1_000_000, 12, task="regression")
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 100_000, len(y))
    effects = rng.standard_normal(100_000)
    column = np.char.add("name ", codes.astype(str)) if library == OURS else effects[codes]
    table = pd.DataFrame(X[:, :5]).add_prefix("x").assign(name=column)
    case = "one tree, 100,000 categories in 1M rows"
    tree = run_timed(
        case, lambda: trees.DecisionTreeClassifier(random_state=0).fit(table, y + effects[codes] > 0), 3
    )
    assert tree.feature_importances_[-1] > 0.1
    record_measurement(case, library)
    record_measurement(f"pickled size, {case}", library, len(pickle.dumps(tree)) / 1e6, "MB")
