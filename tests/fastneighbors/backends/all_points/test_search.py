"""The approximate neighbors of all rows, through the public interface."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastneighbors import IVF, KNeighborsTransformer, NeighborIndex
from fastneighbors.backends.all_points import search
from fastneighbors.backends.all_points.audit import bound_mean_recall
from fastneighbors.index import search as index_search
from tests import naive

K = 10
X = np.random.default_rng(0).standard_normal((3000, 24), np.float32)


@pytest.fixture
def results(monkeypatch):
    """The results of `find_all_neighbors`, which is None where it gave up."""
    recorded = []

    def record_result(*arguments):
        recorded.append(search.find_all_neighbors(*arguments))
        return recorded[-1]

    monkeypatch.setattr(index_search, "find_all_neighbors", record_result)
    return recorded


@pytest.fixture
def large_results(results, monkeypatch):
    """Like `results`, with a query estimated to cost what it does on a large table."""
    monkeypatch.setattr(search, "estimate_query_work", lambda *arguments: 1e8)
    return results


def assert_valid_graph(neighbors, all_distances, recall):
    """Check the distances, their order and the recall. `all_distances` is NaN for excluded rows."""
    distances, ids = neighbors
    assert ids.min() >= 0
    assert_array_equal(distances, np.take_along_axis(all_distances, ids, axis=1))
    assert not np.isnan(distances).any()
    assert ((np.diff(distances) > 0) | (np.diff(distances) == 0) & (np.diff(ids) > 0)).all()
    max_distances = np.sort(all_distances, axis=1)[:, ids.shape[1] - 1, None]
    assert (distances <= max_distances).mean() >= recall


@pytest.fixture(scope="module")
def all_distances():
    return naive.compute_eligible_distances(X, None)


@pytest.mark.parametrize(("k", "recall"), [(1, 0.9), (K, 0.8), (K, 0.99), (100, 0.95)])
def test_graph_reaches_the_recall_of_the_call(large_results, all_distances, k, recall):
    assert_valid_graph(NeighborIndex(X).query(k=k, recall=recall), all_distances, recall)
    assert large_results[0] is not None


@pytest.mark.parametrize("backend", ["auto", "ivf"])
def test_graph_is_the_same_at_any_thread_count(large_results, all_distances, backend):
    serial, parallel = (NeighborIndex(X, backend=backend, recall=0.95, n_jobs=n).query(k=K) for n in (1, 3))
    assert_valid_graph(serial, all_distances, 0.95)
    assert_array_equal(serial, parallel)
    assert len(list(filter(None, large_results))) == 2


@pytest.mark.parametrize("metric", ["cosine", "mahalanobis", "haversine", "inner_product"])
def test_distances_are_those_of_exact_search_for_each_metric(large_results, metric):
    rows = X[:1500, :2] / 5 if metric == "haversine" else X[:1500]
    distances, ids = NeighborIndex(rows, metric, "ivf").query(k=K)
    exact_distances, exact_ids = NeighborIndex(rows, metric, "brute").query(k=K)
    is_same = ids == exact_ids
    assert_array_equal(distances[is_same], exact_distances[is_same])
    assert (distances <= exact_distances[:, -1:]).mean() >= 0.95
    assert any(large_results) == (metric != "inner_product")


def test_duplicates_outliers_and_small_clusters(large_results):
    rows = X[:2000].copy()
    rows[100:400] = rows[7]
    rows[400:800] = rows[800:1200]
    rows[1990:1994] *= 1e6
    rows[1994:] += 300
    index = NeighborIndex(rows, backend="ivf")
    distances, ids = index.query(k=K + 1, include_self=True)
    assert large_results[0] is not None
    assert_array_equal(ids[:, 0], np.arange(len(rows)))
    assert_valid_graph((distances[:, 1:], ids[:, 1:]), naive.compute_eligible_distances(rows, None), 0.95)
    assert ids[399].tolist() == [399, 7, *range(100, 109)]
    assert_array_equal(ids[1990:, 1:], NeighborIndex(rows).query(k=K)[1][1990:])


def test_tiny_values_are_returned_in_their_own_units(large_results):
    rows = X[:1500].astype(np.float64)
    distances, ids = NeighborIndex(np.ldexp(rows, -600), backend="ivf").query(k=K)
    assert large_results[0] is not None
    assert_allclose(np.ldexp(distances, 600), np.linalg.norm(rows[ids] - rows[:, None], axis=2), rtol=1e-14)


def test_removed_and_added_rows(large_results, all_distances):
    index = NeighborIndex(X[:2900], backend="ivf")
    index.remove(np.arange(0, 2900, 3))  # This many rebuild the index, so positions differ from ids.
    index.add(X[2900:2990])
    index.add(X[2990:])
    index.remove([1, 500, 2901, 2995])
    live_distances = np.where(np.isin(np.arange(len(X)), index.ids), all_distances[index.ids], np.nan)
    assert_valid_graph(index.query(k=K), live_distances, 0.95)
    assert large_results[0] is not None


def test_filter_falls_back_to_ordinary_queries(large_results, all_distances):
    is_allowed = np.arange(len(X)) % 2 == 0
    neighbors = NeighborIndex(X, backend="ivf").query(k=K, allowed=is_allowed)
    assert_valid_graph(neighbors, np.where(is_allowed, all_distances, np.nan), 0.95)
    assert not large_results


@pytest.mark.parametrize(
    ("backend", "recall"), [("auto", None), ("brute", 0.9), ("ivf", 1), (IVF(n_cells=4, n_probes=4), None)]
)
def test_exact_settings_and_fixed_widths_are_kept(large_results, all_distances, backend, recall):
    assert_valid_graph(NeighborIndex(X, backend=backend).query(k=K, recall=recall), all_distances, 1)
    assert not large_results


def test_small_table_is_searched_exactly(results, all_distances):
    assert_valid_graph(NeighborIndex(X).query(k=K, recall=0.5), all_distances, 1)
    assert not results


def test_clusters_finer_than_the_codes_fall_back_to_ordinary_queries(results, monkeypatch):
    monkeypatch.setattr(search, "estimate_query_work", lambda *arguments: 2e6)
    rows = X[:1500] + 1e6 * (np.arange(1500) % 2)[:, None]
    neighbors = NeighborIndex(rows, backend="ivf").query(k=K)
    assert_valid_graph(neighbors, naive.compute_eligible_distances(rows, None), 0.95)
    assert results == [None]


def test_transformer_counts_each_row_as_its_own_neighbor(large_results, all_distances):
    graph = KNeighborsTransformer(n_neighbors=K, recall=0.95).fit_transform(X)
    assert large_results[0] is not None
    neighbors = graph.data.reshape(-1, K + 1), graph.indices.reshape(-1, K + 1)
    assert_valid_graph(neighbors, np.nan_to_num(all_distances), 0.95)
    assert_array_equal(neighbors[1][:, 0], np.arange(len(X)))


def test_recall_bound_is_seldom_above_the_true_mean():
    samples = np.random.default_rng(0).binomial(K, 0.95, (500, 1000)) / K
    assert np.mean([bound_mean_recall(sample) > 0.95 for sample in samples]) < 0.01
    assert search._MAX_VERIFIABLE_RECALL <= bound_mean_recall(np.ones(1000)) < 1
