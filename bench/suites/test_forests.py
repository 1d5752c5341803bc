"""Fit time, prediction time and size of full-depth forests on a million synthetic rows."""

import itertools
import pickle
from functools import cache

import pytest
from sklearn.metrics import accuracy_score, r2_score

from bench import generated
from bench.rivals import FOREST_MODULES, OURS, make_forest

N_TREES = 20
SCORE_TOLERANCE = 0.005
# These are slightly below the rivals' scores, so that a run without rivals still checks ours.
MIN_SCORES = {"binary": 0.70, "multiclass": 0.26, "regression": 0.36}
TEST_SCORES = {}  # Maps (task, library) to the score of its forest, once that is fitted on all rows.

pytestmark = pytest.mark.parametrize(
    ("task", "library"),
    [
        (task, library)
        for task in MIN_SCORES
        for library in FOREST_MODULES
        if task == "binary" or library != "scikit-learn"
    ],
    scope="module",
)


@cache
def get_training_set(task):
    return generated.make_table(1_000_000, task=task)


@cache
def get_test_set(task):
    return generated.make_table(200_000, seed=1, task=task)


@pytest.fixture(scope="module")
def forest(task, library):
    """A forest that is warmed up on a few rows. The first test to run fits it on all rows."""
    X, y = get_training_set(task)
    return make_forest(library, task, N_TREES, X.shape[1]).fit(X[:5000], y[:5000])


def check_score(task, library):
    assert TEST_SCORES[task, library] > MIN_SCORES[task]
    if (task, OURS) in TEST_SCORES:
        assert TEST_SCORES[task, OURS] > TEST_SCORES[task, library] - SCORE_TOLERANCE


def test_fit(run_timed, record_measurement, benchmark, forest, task, library):
    case = f"fit {N_TREES} trees, {task}"
    run_timed(case, lambda: forest.fit(*get_training_set(task)), 2)
    TEST_SCORES[task, library] = benchmark.extra_info["score"] = forest.score(*get_test_set(task))
    check_score(task, library)
    record_measurement(case, library)
    record_measurement(f"pickled size, {task}", library, len(pickle.dumps(forest)) / 1e6, "MB")


@pytest.mark.parametrize(
    ("method", "n_rows", "n_rounds"),
    [("predict", 200_000, 7), ("predict_proba", 200_000, 7), ("predict", 1, 200)],
)
def test_predict(run_timed, record_measurement, forest, task, library, method, n_rows, n_rounds):
    if not hasattr(forest, method):
        pytest.skip(f"a regressor has no {method}")
    X, y = get_test_set(task)
    if (task, library) not in TEST_SCORES:
        TEST_SCORES[task, library] = forest.fit(*get_training_set(task)).score(X, y)
    check_score(task, library)
    round_counter = itertools.count()

    def predict_rows():
        # Use a different single row in each round, so that its nodes are not already in the CPU cache.
        start = next(round_counter) if n_rows == 1 else 0
        return getattr(forest, method)(X[start : start + n_rows])

    case = f"{method} {n_rows:,} row{'s' * (n_rows > 1)}, {task}"
    output = run_timed(case, predict_rows, n_rounds)
    y_pred = output.argmax(axis=1) if method == "predict_proba" else output
    if n_rows == 1:
        assert y_pred[0] == pytest.approx(forest.predict(X[:n_rounds])[-1], rel=1e-4)
    else:
        score = (r2_score if task == "regression" else accuracy_score)(y, y_pred)
        assert score == pytest.approx(TEST_SCORES[task, library], abs=SCORE_TOLERANCE)
    record_measurement(case, library)
