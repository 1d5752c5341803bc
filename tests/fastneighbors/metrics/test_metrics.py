"""Every metric and query type agrees with a naive float64 search, on both exact backends."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from fastneighbors import NeighborIndex
from tests import naive
from tests.checks import assert_arrays_equal, assert_nearest
from tests.samples import DISTRIBUTIONS, distribution_names, generators

each_backend = pytest.mark.parametrize("backend", ["brute", "kdtree"])
shapes = st.tuples(st.sampled_from([2, 33, 65, 300, 1500]), st.sampled_from([1, 2, 3, 7, 16, 33]))
neighbor_counts = st.sampled_from([1, 3, 17, 48, 49, 300])


def assert_query_matches(index, expected_distances, Q, k, atol=0.0):
    assert_nearest(index.query(Q, k), expected_distances, k, atol=atol)


@each_backend
@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "chebyshev", "inner_product"])
@given(
    rng=generators,
    kind=distribution_names,
    shape=shapes,
    k=neighbor_counts,
    allowed_fraction=st.sampled_from([None, 0.03, 0.5, 0.97]),
)
def test_untransformed_metrics_match_bit_for_bit(backend, metric, rng, kind, shape, k, allowed_fraction):
    rows = DISTRIBUTIONS[kind](rng, (shape[0] + 9, shape[1]))
    X = rows[9:]
    index = NeighborIndex(X, metric, backend)
    allowed = (
        None
        if allowed_fraction is None
        else (rng.random(len(X)) < allowed_fraction) | (np.arange(len(X)) < 2)
    )
    for Q in [rows[:13], None][: 1 + (len(X) <= 300)]:
        count = min(k, (len(X) if allowed_fraction is None else allowed.sum()) - (Q is None))
        expected = naive.find_neighbors(X, Q, count, metric, allowed)
        assert_arrays_equal(index.query(Q, count, allowed=allowed), expected)
        radii = expected[0][:, -1]
        expected = naive.find_within_radius(X, Q, radii, metric, allowed)
        assert_arrays_equal(index.query_radius(Q, radii, allowed=allowed), expected)
        assert_array_equal(index.count_radius(Q, radii, allowed=allowed), np.diff(expected[2]))


@pytest.mark.parametrize(
    ("metric", "p"), [("cosine", None), *(("minkowski", p) for p in (0.5, 1.5, 3, 15, 700))]
)
@settings(max_examples=40)
@given(rng=generators, kind=distribution_names, shape=shapes, k=neighbor_counts)
def test_other_metrics_match_and_backends_agree(metric, p, rng, kind, shape, k):
    rows = DISTRIBUTIONS[kind](rng, (shape[0] + 9, shape[1]))
    k = min(k, shape[0])
    X, Q = rows[9:], rows[:13]
    brute, tree = (NeighborIndex(X, metric, backend, p=p) for backend in ("brute", "kdtree"))
    assert_query_matches(
        brute, naive.compute_distances(X, Q, metric, p), Q, k, 1e-14 if metric == "cosine" else 0
    )
    distances, ids = brute.query(Q, len(X))
    is_inside = distances <= distances[:, k - 1 : k]
    for index in (brute, tree):
        assert_arrays_equal(index.query(Q, k), (distances[:, :k], ids[:, :k]))
        assert_arrays_equal(
            index.query_radius(Q, distances[:, k - 1])[:2], (distances[is_inside], ids[is_inside])
        )


@each_backend
@pytest.mark.parametrize("metric", ["manhattan", "chebyshev", "inner_product"])
@pytest.mark.parametrize("magnitude", [1e-200, 1e9, 1e40, 1e130])
def test_results_are_exact_with_outlying_rows_and_queries(backend, metric, magnitude):
    rng = np.random.default_rng(0)
    X, Q = rng.standard_normal((500, 6)), rng.standard_normal((10, 6))
    X[::50] *= magnitude
    Q[::2] *= magnitude
    for rows in (X, X[::50]):
        assert_arrays_equal(
            NeighborIndex(rows, metric, backend).query(Q, 7), naive.find_neighbors(rows, Q, 7, metric)
        )


@each_backend
def test_haversine_matches_naive_distances(backend):
    rng = np.random.default_rng(0)
    X = np.vstack(
        [rng.uniform(-1, 1, (900, 2)) * [np.pi / 2, np.pi], [[np.pi / 2, 0], [0, np.pi], [0, -np.pi]]]
    )
    index = NeighborIndex(X, "haversine", backend)
    expected_distances = naive.compute_distances(X, X[-40:], "haversine")
    for k in (5, len(X)):
        assert_query_matches(index, expected_distances, X[-40:], k, 1e-12)
    for radius in (0.2, 3, 4):
        assert_array_equal(index.count_radius(X[-40:], radius), (expected_distances <= radius).sum(axis=1))
    with pytest.raises(ValueError, match=r"radians, but a latitude is 51\.5"):
        index.query([[51.5, 0.1]])


@each_backend
def test_mahalanobis_matches_naive_distances(backend):
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((320, 4)) @ rng.standard_normal((4, 4)) + 1000
    X, Q = rows[20:], rows[:20]
    expected_distances = naive.compute_distances(X, Q, "mahalanobis")
    assert_query_matches(NeighborIndex(X, "mahalanobis", backend), expected_distances, Q, 5)
    assert_query_matches(
        NeighborIndex(X[:, ::-1], "mahalanobis", backend, covariance=np.cov(X.T)[::-1, ::-1]),
        expected_distances,
        Q[:, ::-1],
        5,
    )
    degenerate = np.c_[rows * [1e-9, 1, 1e9, 1], rows[:, 0] + rows[:, 1], np.full(320, 7)]
    index = NeighborIndex(degenerate[20:], "mahalanobis", backend)
    assert_query_matches(index, expected_distances, degenerate[:20], 5)
    assert_arrays_equal(index.query(degenerate[3:4]), [part[3:4] for part in index.query(degenerate[:20])])
    assert NeighborIndex([[1, 2]], "mahalanobis", backend).query([[3, 4]], 1)[0] == 0


@pytest.mark.parametrize("n_columns", [33, 70])
def test_covariance_is_summed_over_chunks(n_columns):
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((5003, n_columns)) @ rng.standard_normal((n_columns, n_columns)) + 1000
    X, Q = rows[3:], rows[:3]
    assert_nearest(
        NeighborIndex(X, "mahalanobis").query(Q, 5), naive.compute_distances(X, Q, "mahalanobis"), 5, 1e-6
    )


def test_covariance_is_independent_of_thread_count():
    X = np.random.default_rng(0).standard_normal((40_000, 64))
    assert_arrays_equal(*(NeighborIndex(X, "mahalanobis", n_jobs=n_jobs).query(X[:3]) for n_jobs in (1, 3)))


@each_backend
def test_cosine_of_zero_and_tiny_rows(backend):
    X = [[0, 0], [1, 0], [1e-25, 0], [-1e-300, 0]]
    distances, ids = NeighborIndex(X, "cosine", backend).query(k=3)
    assert distances.tolist() == [[1, 1, 1], [0, 1, 2], [0, 1, 2], [1, 2, 2]]
    assert ids.tolist() == [[1, 2, 3], [2, 0, 3], [1, 0, 3], [0, 1, 2]]


@each_backend
def test_points_exactly_on_a_minkowski_radius_are_inside(backend):
    X = np.random.default_rng(0).integers(0, 1001, (20_000, 2))
    powers = (np.abs(X - X[:30, None]).clip(0, 11) ** 15).sum(axis=2)
    counts = NeighborIndex(X, "minkowski", backend, p=15).count_radius(X[:30], 10)
    assert (powers == 10**15).any()
    assert_array_equal(counts, (powers <= 10**15 + 1).sum(axis=1))  # The root of 1 more rounds to 10.
    for p, point, radius in [(3, [3, 4, 5, 0], 6), (5, [27, 84, 110, 133], 144), (5, [0, 10, 0, 0], 10)]:
        assert NeighborIndex([point], "minkowski", backend, p=p).query([[0] * 4], 1)[0] == radius


@pytest.mark.parametrize(
    ("metric", "p"), [("euclidean", None), ("chebyshev", None), ("inner_product", None), ("minkowski", 3)]
)
@pytest.mark.parametrize("n_columns", [128, 129, 263])
def test_wide_rows_are_reranked_in_column_chunks(metric, p, n_columns):
    X, Q = np.split(np.random.default_rng(0).standard_normal((100, n_columns)), [90])
    neighbors = NeighborIndex(X, metric, "brute", p=p).query(Q, 21)
    assert_nearest(neighbors, naive.compute_distances(X, Q, metric, p), 21)
    assert_arrays_equal(neighbors, NeighborIndex(X, metric, "kdtree", p=p).query(Q, 21))


@each_backend
def test_radius_results_in_many_batches(backend, monkeypatch):
    monkeypatch.setattr("fastneighbors.index.search._BATCH_BYTES", 30_000)
    for name, value in {
        "_RETRY_MATCHES": 500,
        "_BATCH_MATCHES": 2000,
        "_INITIAL_BATCH_QUERIES": 20,
        "_MIN_BATCH_QUERIES": 9,
    }.items():
        monkeypatch.setattr(f"fastneighbors.index.radius_search.{name}", value)
    monkeypatch.setattr(
        "fastneighbors.index.radius_search._SPARE_MATCHES", 30_000
    )  # This is too few for an infinite radius.
    X = np.random.default_rng(0).standard_normal((400, 2))
    index = NeighborIndex(X * 2.0**-400, backend=backend)
    for radius in (0, 0.7, np.inf):
        distances, ids, offsets = index.query_radius(radius=radius * 2.0**-400)
        assert_arrays_equal((distances * 2.0**400, ids, offsets), naive.find_within_radius(X, None, radius))
    assert [len(part) for part in index.query_radius(X[:0], 1)] == [0, 0, 1]
    assert index.count_radius(X[:2], 1, allowed=[]).tolist() == [0, 0]
