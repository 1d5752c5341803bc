"""Fit time of full-depth forests on real tables, images and columns with few distinct values."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import pytest

from bench import embeddings, generated, real
from bench.rivals import OURS, make_forest

SCORE_TOLERANCE = 0.005
TEST_FRACTION = 0.2
TEST_SCORES = {}  # Maps (name, library) to the score of its forest.


class Case(NamedTuple):
    load: Callable  # Returns shuffled features and targets.
    task: str
    tree_count: int
    min_score: float  # Slightly below the expected score, so that a run without the rival still checks ours.


def load_encoded(load):
    table, y = load()
    return real.encode_ordinal(table), y


def make_integers(task):
    return generated.make_integer_table(1_250_000, task=task)


CASES = {
    "flights": Case(partial(load_encoded, real.load_flights), "binary", 50, 0.77),
    "diamonds": Case(partial(load_encoded, partial(real.load_r_table, "diamonds")), "regression", 100, 0.97),
    "Fashion-MNIST": Case(embeddings.load_fashion_mnist, "multiclass", 50, 0.85),
    "1M x 8 integers, binary": Case(partial(make_integers, "binary"), "binary", 20, 0.77),
    "1M x 8 integers, regression": Case(partial(make_integers, "regression"), "regression", 20, 0.62),
}


@cache
def load_split(name):
    """Return the training features and targets, and then those for the test."""
    X, y = CASES[name].load()
    X = np.ascontiguousarray(X, np.float32)
    y = y.astype(np.float64 if CASES[name].task == "regression" else np.int64)
    stop = round(len(X) * (1 - TEST_FRACTION))
    return X[:stop], y[:stop], X[stop:], y[stop:]


@pytest.mark.parametrize("library", [OURS, "intelex"])
@pytest.mark.parametrize("name", CASES)
def test_fit(run_timed, record_measurement, benchmark, name, library):
    _, task, tree_count, min_score = CASES[name]
    X, y, X_test, y_test = load_split(name)
    forest = make_forest(library, task, tree_count, X.shape[1]).fit(X[:5000], y[:5000])
    case = f"fit {tree_count} trees, {name}"
    run_timed(case, lambda: forest.fit(X, y), 2)
    TEST_SCORES[name, library] = benchmark.extra_info["score"] = forest.score(X_test, y_test)
    assert TEST_SCORES[name, library] > min_score
    if (name, OURS) in TEST_SCORES:
        assert TEST_SCORES[name, OURS] > TEST_SCORES[name, library] - SCORE_TOLERANCE
    record_measurement(case, library)
