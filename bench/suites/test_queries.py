"""Build and query time for each metric and query type, against scikit-learn and SciPy.

Each `search_*` function returns the distance to the k-th neighbor, or the number of rows within the radius.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import pytest
import scipy.spatial
import sklearn.neighbors

import fastneighbors
from bench import generated, real
from bench.rivals import N_THREADS, OURS

CLOUD = "cloud 100k x 3"
NOISE = "noise 20k x 32"
DATASETS = {  # Maps a name to a function that returns the rows, and to the number of them used as queries.
    CLOUD: (lambda: generated.make_point_cloud(110_000), 10_000),
    NOISE: (lambda: generated.make_noise(20_200, 32), 200),
    "cities": (lambda: np.radians(real.load_cities()[0]), 5000),
}
MINKOWSKI_POWERS = {"euclidean": 2, "manhattan": 1, "chebyshev": np.inf, "minkowski": 3}
CASES = [
    *((CLOUD, metric, "k=10") for metric in [*MINKOWSKI_POWERS, "cosine", "mahalanobis"]),
    *((NOISE, metric, "k=10") for metric in ["manhattan", "chebyshev", "minkowski"]),
    *(
        (CLOUD, "euclidean", query_type)
        for query_type in ["k=100", "k=2000", "all rows", "radius", "wide radius", "count"]
    ),
    (NOISE, "euclidean", "k=2000"),
    (NOISE, "euclidean", "all rows"),
    ("cities", "haversine", "k=10"),
    ("cities", "haversine", "radius"),
]


class SearchInputs(NamedTuple):
    X: np.ndarray  # The rows to index.
    queries: np.ndarray | None  # None queries every row of `X`, and excludes that row from its result.
    k: int  # The number of neighbors, if `radius` is None.
    radius: float | None  # None selects a k-nearest search.


@cache
def make_inputs(dataset, metric, query_type):
    make_rows, n_queries = DATASETS[dataset]
    queries, X = np.split(make_rows(), [n_queries])
    k = int(query_type.removeprefix("k=")) if query_type.startswith("k=") else 10
    if query_type == "all rows":
        return SearchInputs(X=X[:5000] if dataset == NOISE else X, queries=None, k=k, radius=None)
    if k > 1000 or metric == "cosine":
        queries = queries[:200]
    radius = None
    if query_type in ("radius", "wide radius", "count"):
        n_matches = 10 if query_type == "radius" else 300
        distances, _ = fastneighbors.NeighborIndex(X, metric).query(queries[:200], n_matches)
        radius = float(np.quantile(distances[:, -1], 0.25))
    return SearchInputs(X=X, queries=queries, k=k, radius=radius)


def search_fastneighbors(metric, query_type, X, queries, k, radius):
    index = fastneighbors.NeighborIndex(X, metric, n_jobs=N_THREADS, p=3 if metric == "minkowski" else None)
    if radius is None:
        return index.query(queries, k)[0][:, -1]
    if query_type == "count":
        return index.count_radius(queries, radius)
    return np.diff(index.query_radius(queries, radius)[2])


def search_sklearn(metric, query_type, X, queries, k, radius):
    if metric == "mahalanobis":  # Whitening first is much faster than scikit-learn's Mahalanobis metric.
        whitening = np.linalg.cholesky(np.linalg.inv(np.cov(X.T)))
        return search_sklearn("euclidean", query_type, X @ whitening, queries @ whitening, k, radius)
    if query_type == "count":
        return sklearn.neighbors.KDTree(X).query_radius(queries, radius, count_only=True)
    model = sklearn.neighbors.NearestNeighbors(
        metric=metric, p=MINKOWSKI_POWERS.get(metric, 2), n_jobs=N_THREADS
    )
    model.fit(X)
    if radius is None:
        return model.kneighbors(queries, k)[0][:, -1]
    _, ids = model.radius_neighbors(queries, radius, sort_results=True)  # Our results are sorted too.
    return np.fromiter(map(len, ids), int)


def search_scipy(metric, query_type, X, queries, k, radius):
    tree = scipy.spatial.KDTree(X, balanced_tree=False)
    if queries is None:  # Each row finds itself first.
        queries = X
        k += 1
    if radius is None:
        return tree.query(queries, k, p=MINKOWSKI_POWERS[metric], workers=N_THREADS)[0][:, -1]
    matches = tree.query_ball_point(queries, radius, workers=N_THREADS, return_length=query_type == "count")
    return matches if query_type == "count" else np.fromiter(map(len, matches), int)


SEARCH_FUNCTIONS = {OURS: search_fastneighbors, "scikit-learn": search_sklearn, "SciPy": search_scipy}


@cache
def compute_expected(dataset, metric, query_type):
    return search_sklearn(metric, query_type, *make_inputs(dataset, metric, query_type))


@pytest.mark.parametrize(
    ("dataset", "metric", "query_type", "library"),
    [
        (dataset, metric, query_type, library)
        for dataset, metric, query_type in CASES
        for library in SEARCH_FUNCTIONS
        if library != "SciPy" or metric in MINKOWSKI_POWERS
    ],
)
def test_build_and_query(run_timed, record_measurement, dataset, metric, query_type, library):
    inputs = make_inputs(dataset, metric, query_type)
    is_subset = inputs.queries is None and dataset == NOISE
    case = f"{metric}, {query_type}, " + (f"{len(inputs.X):,} of {dataset}" if is_subset else dataset)
    if inputs.queries is not None:
        case += f", {len(inputs.queries):,} queries"
    is_slow = metric == "minkowski" or inputs.k > 1000 or is_subset
    n_rounds = 2 if is_slow else 15 if dataset == NOISE else 7
    output = run_timed(case, lambda: SEARCH_FUNCTIONS[library](metric, query_type, *inputs), n_rounds)
    expected = compute_expected(dataset, metric, query_type)
    assert np.isclose(output, expected, rtol=1e-3, atol=1e-6).mean() > 0.98  # Rivals round to float32.
    record_measurement(case, library)


@pytest.mark.parametrize("library", SEARCH_FUNCTIONS)
@pytest.mark.parametrize("dataset", [CLOUD, NOISE])
def test_single_query_latency(run_timed, record_measurement, dataset, library):
    inputs = make_inputs(dataset, "euclidean", "k=10")
    if library == "scikit-learn":
        search = sklearn.neighbors.NearestNeighbors().fit(inputs.X).kneighbors
    else:
        search = (fastneighbors.NeighborIndex if library == OURS else scipy.spatial.KDTree)(inputs.X).query
    queries = inputs.queries
    search(queries[:1], 10)
    case = f"100 queries one at a time, {dataset}"
    distances = run_timed(case, lambda: [search(queries[i : i + 1], 10)[0][0, -1] for i in range(100)], 3)
    np.testing.assert_allclose(distances, compute_expected(dataset, "euclidean", "k=10")[:100], rtol=1e-3)
    record_measurement(case, library)
