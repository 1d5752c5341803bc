"""The target recall holds for queries that are unlike the indexed rows, in batches and one at a time."""

import copy
import functools
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fastneighbors import HNSW, IVF, Graph, NeighborIndex
from fastneighbors.backends.approximate import adaptive, calibration
from fastneighbors.backends.approximate.base import ApproximateSearcher

N_ROWS = 30_000
N_QUERIES = 1000
N_CLUSTERS = 200
N_COLUMNS = 48
BACKENDS = {"ivf": IVF(), "graph": Graph(), "hnsw": HNSW(ef_construction=60)}

each_backend = pytest.mark.parametrize("backend", BACKENDS)


def make_cluster_rows(labels, seed):
    """Return a row for each label. Clusters are well separated, and each lies near a 10-dimensional plane."""
    cluster_rng = np.random.default_rng(7)
    centers = 1.5 * cluster_rng.standard_normal((N_CLUSTERS, N_COLUMNS))
    axes = 0.35 * cluster_rng.standard_normal((N_CLUSTERS, 10, N_COLUMNS))
    rng = np.random.default_rng(seed)
    offsets = np.einsum("ni,nid->nd", rng.standard_normal((len(labels), 10)), axes[labels])
    return centers[labels] + offsets + 0.1 * rng.standard_normal(offsets.shape)


def make_outliers(n_rows, seed):
    return 1.9 * np.random.default_rng(seed).standard_normal((n_rows, N_COLUMNS))


LABELS = np.random.default_rng(0).integers(N_CLUSTERS, size=N_ROWS)
ROWS = make_cluster_rows(LABELS, 1)
QUERY_LABELS = np.random.default_rng(2).integers(N_CLUSTERS, size=N_QUERIES)
QUERIES = make_cluster_rows(QUERY_LABELS, 3)
OUTLIERS = make_outliers(N_QUERIES, 4)


@functools.cache
def build_index(backend, metric="euclidean"):
    norms = np.random.default_rng(5).lognormal(0, 0.5, (N_ROWS, 1)) if metric == "inner_product" else 1
    return NeighborIndex(ROWS * norms, metric, BACKENDS.get(backend, backend), n_jobs=1)


def prepare_case(backend, case):
    """Return an index, queries and the options of the search."""
    index = copy.copy(build_index(backend, "inner_product" if case == "user vectors" else "euclidean"))
    match case:
        case "ordinary":
            return index, QUERIES, {}
        case "outliers" | "user vectors":
            return index, OUTLIERS, {}
        case "some outliers":
            return index, np.vstack([QUERIES[50:], OUTLIERS[:50]]), {}
        case "like added rows":
            index.add(make_outliers(1800, 6))
            return index, OUTLIERS, {}
        case "some clusters removed" | "half removed":
            index.remove(np.flatnonzero((100 if case == "half removed" else 30) > LABELS))
            return index, QUERIES, {}
        case "filtered out":
            return index, make_cluster_rows(QUERY_LABELS // 4, 7), {"allowed": LABELS >= 50}


def compute_recall(distances, true_distances):
    return (distances <= true_distances[:, -1:]).mean()


CASES = [
    "ordinary",
    "outliers",
    "some outliers",
    "user vectors",
    "like added rows",
    "some clusters removed",
    "half removed",
    "filtered out",
]


@each_backend
@pytest.mark.parametrize("case", CASES)
def test_batches_and_single_queries_reach_the_target(backend, case):
    index, queries, options = prepare_case(backend, case)
    exact_index = prepare_case("brute", case)[0]
    for k in (1, 10, 100):
        true_distances = exact_index.query(queries, k, **options)[0]
        for recall in (0.9, 0.95, 0.99):
            search = functools.partial(index.query, k=k, recall=recall, **options)
            assert compute_recall(search(queries)[0], true_distances) >= recall - 0.005
            # Batches this small get no pilot and no audit, so each query is searched as if it were alone.
            distances = np.vstack([search(batch)[0] for batch in np.split(queries, 20)])
            assert compute_recall(distances, true_distances) >= recall - 0.04
            assert_array_equal(search(queries[-1:])[0], distances[-1:])


@each_backend
@pytest.mark.parametrize("case", CASES)
def test_radius_search_reaches_the_target(backend, case):
    index, queries, options = prepare_case(backend, case)
    exact_index = prepare_case("brute", case)[0]
    radii = exact_index.query(queries, 10, **options)[0][:, -1]
    counts = index.count_radius(queries, radii, recall=0.95, **options)
    assert counts.sum() / exact_index.count_radius(queries, radii, **options).sum() >= 0.945
    assert_array_equal(np.diff(index.query_radius(queries, radii, recall=0.95, **options)[2]), counts)


@pytest.fixture
def exact_query_counts(monkeypatch):
    """The number of queries in each exact search that an approximate searcher makes."""
    counts = []
    search_exactly = ApproximateSearcher.search_exactly

    def record_search(searcher, request, out, job):
        counts.append(len(request.queries))
        search_exactly(searcher, request, out, job)

    monkeypatch.setattr(ApproximateSearcher, "search_exactly", record_search)
    return counts


@each_backend
@pytest.mark.parametrize("queries", [QUERIES, ROWS[:N_QUERIES]], ids=["new", "indexed"])
def test_ordinary_queries_are_seldom_searched_exactly(backend, queries, exact_query_counts):
    build_index(backend).query(queries)
    assert sum(exact_query_counts) < 0.1 * N_QUERIES


def make_embedded_rows(n_rows, seed, n_dimensions=12):
    """Return Gaussian rows of `n_dimensions` in 96 columns."""
    basis = np.random.default_rng(0).standard_normal((n_dimensions, 96))
    return np.random.default_rng(seed).standard_normal((n_rows, n_dimensions)) @ basis


@pytest.mark.parametrize(
    ("n_dimensions", "scale", "k"), [(12, 0.4, 10), (4, 1, 1200)], ids=["near the mean", "uncalibrated k"]
)
def test_audit_calibrates_on_the_batch(n_dimensions, scale, k, exact_query_counts):
    rows = make_embedded_rows(60_000, 1, n_dimensions)
    queries = scale * make_embedded_rows(2000, 2, n_dimensions)
    distances = NeighborIndex(rows, backend="ivf", recall=0.8).query(queries, k)[0]
    assert 0.795 <= compute_recall(distances, NeighborIndex(rows, backend="brute").query(queries, k)[0]) < 1
    assert 0 < sum(exact_query_counts) < len(queries) / 4


def test_spot_check_catches_a_calibration_that_overstates_recall(monkeypatch):
    rows = make_embedded_rows(30_000, 1)
    queries = make_embedded_rows(40_000, 2)
    true_distances = NeighborIndex(rows, backend="brute").query(queries)[0]
    measure_profile = calibration.measure_profile

    def measure_perfect_profile(*arguments):
        profile = measure_profile(*arguments)
        return profile._replace(
            hit_counts=np.broadcast_to(profile.ks[:, None, None], profile.hit_counts.shape)
        )

    monkeypatch.setattr(calibration, "measure_profile", measure_perfect_profile)
    index = NeighborIndex(rows, backend="ivf")
    n_unaudited = adaptive.MIN_AUDITED_QUERIES - 1
    assert compute_recall(index.query(queries[:n_unaudited])[0], true_distances[:n_unaudited]) < 0.6
    assert compute_recall(index.query(queries)[0], true_distances) >= 0.945


@each_backend
def test_queries_neither_calibrate_nor_change_the_index(backend, monkeypatch):
    index = build_index(backend)
    state = pickle.dumps(index)
    expected = index.query(QUERIES)
    monkeypatch.setattr(type(index._index.main_searcher), "find_reachable", None)
    for k in (50, 51, 1000):
        index.query(QUERIES[:1], k, recall=0.8)
    index.query(OUTLIERS)
    assert_array_equal(index.query(QUERIES), expected)
    assert pickle.dumps(index) == state


@each_backend
def test_recall_argument_equals_building_with_that_recall(backend):
    rows = make_embedded_rows(20_000, 1)
    queries = make_embedded_rows(300, 2)
    index = NeighborIndex(rows, backend=BACKENDS[backend], recall=0.7, n_jobs=1)
    other_index = NeighborIndex(rows, backend=BACKENDS[backend], recall=0.9, n_jobs=1)
    assert_array_equal(index.query(queries, recall=0.9), other_index.query(queries))
    assert_array_equal(index.query(recall=0.9), other_index.query())
    assert not np.array_equal(index.query(queries), other_index.query(queries))
    assert_array_equal(index.query(queries, recall=1), NeighborIndex(rows).query(queries))


def test_recall_argument_is_validated():
    exact_index = NeighborIndex(ROWS[:100])
    assert_array_equal(exact_index.query(QUERIES, recall=0.5), exact_index.query(QUERIES))
    with pytest.raises(ValueError, match=r"recall must be .* not 95"):
        exact_index.query(QUERIES, recall=95)
    with pytest.raises(ValueError, match=r"n_probes=2.* fixes the search width"):
        NeighborIndex(ROWS[:100], backend=IVF(n_probes=2)).query(QUERIES, recall=0.9)
