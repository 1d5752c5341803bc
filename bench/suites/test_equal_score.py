"""Compare forests with different algorithms by the time that each needs to reach the same test score."""

import time
from functools import cache

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, r2_score

from bench import generated
from bench.rivals import FOREST_TRAINERS, OURS, make_forest
from bench.timing import measure_seconds

N_ROWS = 200_000
N_REFERENCE_TREES = 20  # Our default forest of this size sets the target score.
TREE_COUNTS = (4, 6, 8, 10, 12, 16, 20, 26, 32, 40, 50, 64)
# None means the library's defaults. The size that is usually fastest comes first, to prune the search.
LEAF_SIZES = (25, 5, None)


@cache
def load_task(task):
    """Return the training `X` and `y`, the test rows, a scoring function, and the target score."""
    X, y = generated.make_table(N_ROWS, task=task)
    X_test, y_test = generated.make_table(N_ROWS, seed=1, task=task)

    def compute_score(y_pred):
        return float((r2_score if task == "regression" else accuracy_score)(y_test, y_pred))

    reference_forest = make_forest(OURS, task, N_REFERENCE_TREES, X.shape[1]).fit(X, y)
    return X, y, X_test, compute_score, compute_score(reference_forest.predict(X_test))


def find_fastest_settings(train, task):
    """Return the `(n_trees, leaf_size)` that reaches the target score in the shortest time."""
    X, y, X_test, compute_score, target_score = load_task(task)
    best_seconds = np.inf
    best_settings = None
    for leaf_size in LEAF_SIZES:
        seconds_per_tree = 0
        for n_trees in TREE_COUNTS:
            if 0.8 * seconds_per_tree * n_trees >= best_seconds:  # The factor allows for fixed overhead.
                break
            start_time = time.perf_counter()
            predict = train(task, n_trees, leaf_size, X, y)
            seconds = time.perf_counter() - start_time
            seconds_per_tree = seconds / n_trees
            if compute_score(predict(X_test)) >= target_score:
                if seconds < best_seconds:
                    best_seconds = seconds
                    best_settings = n_trees, leaf_size
                break
    assert best_settings, f"No setting reaches the target score of {target_score:.4f}."
    return best_settings


@pytest.mark.parametrize("library", FOREST_TRAINERS)
@pytest.mark.parametrize("task", ["binary", "regression"])
def test_time_to_target_score(run_timed, record_measurement, record_row, task, library):
    train = FOREST_TRAINERS[library]
    X, y, X_test, compute_score, target_score = load_task(task)
    train(task, 2, None, X[:5000], y[:5000])(X_test)  # Warm up the library.
    n_trees, leaf_size = find_fastest_settings(train, task)
    case = f"fit to an equal score, {task}"
    predict = run_timed(case, lambda: train(task, n_trees, leaf_size, X, y), 2)
    score = compute_score(predict(X_test))
    assert score >= target_score
    record_measurement(case, library)
    predict_seconds = measure_seconds(lambda: predict(X_test))
    record_measurement(f"predict {len(X_test):,} rows with that forest, {task}", library, predict_seconds)
    settings = f"{n_trees} trees, " + (f"leaves of {leaf_size}" if leaf_size else "defaults")
    record_row(
        "equal score", case=f"{task}, {library}", settings=settings, score=score, target_score=target_score
    )
