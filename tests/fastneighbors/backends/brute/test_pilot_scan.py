"""Results are exact whether the pilot scan's estimates of the k-th distance are too large or too small."""

from unittest.mock import Mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastneighbors import NeighborIndex
from fastneighbors.backends.brute import searcher
from fastneighbors.backends.brute.pilot_scan import PilotPlan
from tests import naive
from tests.samples import DISTRIBUTIONS


@pytest.mark.parametrize("kind", DISTRIBUTIONS)
@pytest.mark.parametrize("pilot_k", [1, 4, 100])
def test_results_are_exact_for_any_estimate(monkeypatch, kind, pilot_k):
    Q, X = np.split(DISTRIBUTIONS[kind](np.random.default_rng(0), (1030, 5)), [30])
    monkeypatch.setattr(searcher, "plan_pilot_scan", lambda *_: PilotPlan(n_panels=1, k=pilot_k))
    assert_array_equal(NeighborIndex(X, backend="brute").query(Q, 60), naive.find_neighbors(X, Q, 60))


@pytest.mark.parametrize("metric", ["cosine", "manhattan", "inner_product"])
def test_repeated_search_keeps_the_filter(monkeypatch, metric):
    rng = np.random.default_rng(0)
    Q, X = np.split(rng.standard_normal((1030, 5)), [30])
    allowed = rng.random(len(X)) < 0.95
    monkeypatch.setattr(searcher, "plan_pilot_scan", lambda *_: PilotPlan(n_panels=2, k=8))
    distances, ids = NeighborIndex(X, metric, "brute").query(Q, 60, allowed=allowed)
    expected_distances, expected_ids = naive.find_neighbors(X, Q, 60, metric, allowed)
    assert_array_equal(ids, expected_ids)
    assert_allclose(distances, expected_distances, atol=1e-12)


def test_repeated_search_excludes_the_query_row(monkeypatch):
    X = np.random.default_rng(0).standard_normal((600, 5))
    monkeypatch.setattr(searcher, "plan_pilot_scan", lambda *_: PilotPlan(n_panels=1, k=6))
    expected_ids = naive.find_neighbors(X, X, 61)[1][:, 1:]
    assert_array_equal(NeighborIndex(X, backend="brute").query(k=60)[1], expected_ids)


def test_few_queries_are_searched_again(monkeypatch):
    scan = Mock(wraps=searcher.QuantizedScan)
    monkeypatch.setattr(searcher, "QuantizedScan", scan)
    Q, X = np.split(np.random.default_rng(0).standard_normal((10_500, 8)), [500])
    NeighborIndex(X, backend="brute", n_jobs=1).query(Q, 300)
    query_counts = [(call.args[5].k, call.args[4].stop - call.args[4].start) for call in scan.call_args_list]
    assert sum(count for k, count in query_counts if k < 300) == 500
    assert 500 <= sum(count for k, count in query_counts if k == 300) < 515
