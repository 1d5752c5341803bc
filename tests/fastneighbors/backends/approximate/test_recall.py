"""Approximate backends reach their target recall, and never return a wrong row or distance."""

import pickle
import sys

import hnswlib
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from fastneighbors import HNSW, IVF, Graph, NeighborIndex
from fastneighbors.backends.graph.hnswlib_adapter import insert_rows
from fastneighbors.core.parallel.pool import Job
from tests import naive
from tests.samples import DISTRIBUTIONS, distribution_names, generators

each_backend = pytest.mark.parametrize(
    "backend", ["ivf", "graph", HNSW(ef_construction=40)], ids=["ivf", "graph", "hnsw"]
)
each_fixed_width = pytest.mark.parametrize(
    "backend", [IVF(n_probes=2), Graph(ef=30), HNSW(ef=30)], ids=["ivf", "graph", "hnsw"]
)


def make_blobs(n_rows, seed=0):
    """Return overlapping clusters, on which approximate search is faster and also misses neighbors."""
    cluster_rng, rng = np.random.default_rng(99), np.random.default_rng(seed)
    points = cluster_rng.standard_normal((30, 10))[rng.integers(0, 30, n_rows)] + rng.standard_normal(
        (n_rows, 10)
    )
    return points @ cluster_rng.standard_normal((10, 96))


X, Q = make_blobs(30_000), make_blobs(2000, 1)


def compute_recall(index, exact, queries=Q, k=10, **options):
    return (index.query(queries, k, **options)[0] <= exact.query(queries, k, **options)[0][:, -1:]).mean()


def assert_valid_results(results, true_distances):
    """Distinct eligible rows, at their true distances, nearest first and then by id."""
    distances, ids = results
    assert (ids >= 0).all()
    assert_array_equal(distances, np.take_along_axis(true_distances, ids, axis=1))
    assert not np.isnan(distances).any()
    assert ((np.diff(distances) > 0) | ((np.diff(distances) == 0) & (np.diff(ids) > 0))).all()


@each_backend
@pytest.mark.parametrize(("metric", "target"), [("euclidean", 0.9), ("cosine", 0.99), ("inner_product", 0.9)])
def test_new_queries_reach_the_target_approximately(backend, metric, target):
    index, exact = NeighborIndex(X, metric, backend, target), NeighborIndex(X, metric)
    assert target - 0.005 <= compute_recall(index, exact) < 1
    for k in (1, 100):
        assert compute_recall(index, exact, k=k) >= target - 0.005


@each_backend
def test_recall_holds_for_every_kind_of_query_and_after_updates(backend):
    index, exact = NeighborIndex(X, backend=backend, recall=0.9), NeighborIndex(X)
    radius = np.median(exact.query(Q, 20)[0][:, -1])
    counts, (distances, ids, offsets) = index.count_radius(Q, radius), index.query_radius(Q, radius)
    assert 0.9 <= counts.sum() / exact.count_radius(Q, radius).sum() < 1
    assert_array_equal(counts, np.diff(offsets))
    np.testing.assert_allclose(distances, np.linalg.norm(X[ids] - np.repeat(Q, counts, axis=0), axis=1))
    for allowed in (np.arange(len(X)) % 9 > 0, X[:, 0] > -4):
        assert 0.895 <= compute_recall(index, exact, allowed=allowed) < 1
    assert (index.query()[0][:2000] <= exact.query(X[:2000], 11)[0][:, -1:]).mean() >= 0.895
    shifted_rows = make_blobs(9000, 2) * 0.5 + 3
    for update, rows in [
        ("remove", np.flatnonzero(X[:, 1] > 4)),
        ("add", shifted_rows[:500]),
        ("add", shifted_rows[1000:]),
    ]:
        for each_index in (index, exact):
            getattr(each_index, update)(rows)
        assert compute_recall(index, exact, np.vstack([Q, shifted_rows[500:1000]])) >= 0.895
    assert len(index._index.snapshot.segments) == 1


@each_backend
def test_near_duplicates_do_not_inflate_the_calibration(backend):
    rows = np.repeat(X[:4000], 6, axis=0) + 0.01 * np.random.default_rng(0).standard_normal((24_000, 96))
    assert compute_recall(NeighborIndex(rows, backend=backend), NeighborIndex(rows), k=4) >= 0.945


@each_fixed_width
@pytest.mark.parametrize("metric", ["euclidean", "inner_product"])
@settings(max_examples=40)
@given(
    rng=generators,
    kind=distribution_names,
    n_rows=st.sampled_from([2, 9, 300]),
    n_columns=st.sampled_from([1, 5, 40]),
)
def test_results_are_valid_on_degenerate_rows(backend, metric, rng, kind, n_rows, n_columns):
    rows = DISTRIBUTIONS[kind](rng, (2 * n_rows, n_columns))
    index = NeighborIndex(rows[: 3 * n_rows // 2], metric, backend)
    index.add(rows[len(index) :])
    index.remove(np.arange(0, len(rows), 9))
    is_live = np.arange(len(rows)) % 9 > 0
    for k in (1, min(40, len(index) - 1)):
        queries = np.vstack([rows[:5], 1000 * rows[:2], 0 * rows[:1]])
        assert_valid_results(
            index.query(queries, k), naive.compute_eligible_distances(rows, queries, metric, is_live)
        )
        assert_valid_results(
            index.query(k=k), naive.compute_eligible_distances(rows, None, metric, is_live)[is_live]
        )


@pytest.mark.parametrize("backend", [IVF(7, 7), HNSW(ef=500)], ids=["ivf", "hnsw"])
def test_maximum_width_matches_naive_search(backend):
    assert_array_equal(
        NeighborIndex(X[:500], backend=backend).query(Q[:50]), naive.find_neighbors(X[:500], Q[:50], 10)
    )


@each_fixed_width
def test_duplicates_do_not_make_other_rows_unreachable(backend):
    rng = np.random.default_rng(0)
    rows = rng.permutation(np.vstack([np.zeros((1000, 16)), rng.standard_normal((1000, 16))]))
    nonzero_ids = np.flatnonzero(rows.any(axis=1))
    assert_array_equal(NeighborIndex(rows, backend=backend).query(rows[nonzero_ids], 1)[1][:, 0], nonzero_ids)


@each_fixed_width
def test_results_always_have_k_rows(backend):
    for rows, k, stride in [(np.tile(X[:10], (500, 1)), 100, 1), (X[:700], 700, 1), (X[:5000], 5, 1000)]:
        allowed = np.arange(len(rows)) % stride == 0
        results = NeighborIndex(rows, backend=backend).query(Q[:20], k, allowed=allowed)
        assert results[1].shape == (20, k)
        assert_valid_results(results, naive.compute_eligible_distances(rows, Q[:20], is_allowed=allowed))


@each_backend
def test_pickles_and_thread_counts_give_the_same_results(backend):
    index = NeighborIndex(X[:15_000], backend=backend, recall=0.8)
    index.add(Q[:20])
    index.remove([3, 4])
    index = pickle.loads(pickle.dumps(index))  # The first pickle drops the removed rows.
    other = pickle.loads(pickle.dumps(index))
    other.n_jobs = 1
    for k in (10, 3):
        expected = index.query(Q, k)
        assert_array_equal(other.query(Q, k), expected)
        # A batch that is too small to be audited gives each query the result that it gets alone.
        assert_array_equal(index.query(Q[77:78], k), [part[77:78] for part in index.query(Q[:90], k)])


@each_backend
def test_search_is_exact_where_that_is_cheaper(backend):
    rows = np.random.default_rng(0).standard_normal((2100, 64))
    index = NeighborIndex(rows[100:], backend=backend)
    assert_array_equal(index.query(rows[:100]), naive.find_neighbors(rows[100:], rows[:100], 10))


def test_auto_approximates_only_where_that_is_faster():
    assert NeighborIndex(X, recall=0.9).backend == "ivf"
    assert NeighborIndex(X[:, :3], recall=0.9).backend == "kdtree"
    assert NeighborIndex(X[:300], recall=0.9).backend in ("brute", "kdtree")
    assert NeighborIndex(X, "manhattan", recall=0.9).backend in ("brute", "kdtree")
    assert NeighborIndex(X, recall=1).backend in ("brute", "kdtree")


def test_graph_survives_the_round_trip_through_hnswlib():
    """This test fails if hnswlib changes the layout of its state."""
    points, job = X[:600].astype(np.float32), Job(1)
    graph = insert_rows(None, np.arange(600), points.__getitem__, "l2", 4, 50, 0, job)
    assert len(graph.upper_offsets) > 3
    reloaded_graph = insert_rows(graph, np.arange(0), points.__getitem__, "l2", 4, 50, 0, job)
    for before, after in zip(graph, reloaded_graph, strict=True):
        assert_array_equal(before, after)
    reference_index = hnswlib.Index("l2", 96)
    reference_index.init_index(600, 4, 50, 0)
    reference_index.add_items(points, num_threads=1)
    records = reference_index.__getstate__()[0]["data_level0"].view(np.int32).reshape(600, -1)
    for node, row in enumerate(graph.row_ids):
        assert set(graph.row_ids[graph.links[node]]) - {row} == set(records[row, 1 : 1 + records[row, 0]])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: NeighborIndex(Q, "manhattan", "hnsw"), "'hnsw' backend takes the metrics euclidean"),
        (lambda: NeighborIndex(Q, "minkowski", IVF(), p=3), "'ivf' backend takes the metrics euclidean"),
        (lambda: NeighborIndex(Q, recall=95), "recall must be"),
        (lambda: NeighborIndex(Q, backend=HNSW(ef=50), recall=0.9), "only one"),
        (lambda: HNSW(M=1), "M must be"),
        (lambda: IVF(n_probes=0), "n_probes must be"),
    ],
)
def test_invalid_arguments_are_rejected(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_missing_hnswlib_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "hnswlib", None)
    with pytest.raises(ImportError, match=r"\[hnsw\]"):
        NeighborIndex(Q, backend="hnsw")
