"""Exact search with k=10. Our index uses its defaults, so its build time includes selecting a backend."""

from functools import cache

import numpy as np
import pytest

from bench import embeddings, generated, real
from bench.rivals import BRUTE_FORCE_BUILDERS, KDTREE_BUILDERS

K = 10
CITIES = "cities 185k x 2"
# These map a name to a function that returns the rows, and to the number of them used as queries.
HIGH_DIMENSIONAL_DATASETS = {
    "noise 1M x 64": (lambda: generated.make_noise(1_002_000), 2000),
    "embeddings 1M x 128": (lambda: generated.make_embeddings(1_002_000), 2000),
    "GloVe 398k x 50": (real.load_glove, 2000),
    "word vectors 341k x 300": (embeddings.load_word_vectors, 2000),
    "definitions 100k x 384": (lambda: embeddings.load_dictionary_embeddings()[0], 5000),
    # Headwords are queries unlike the rows, so their neighbors are farther and the bounds exclude less.
    "headwords in definitions 105k x 384": (
        lambda: np.concatenate(embeddings.load_dictionary_embeddings()[::-1]),
        embeddings.N_HEADWORDS,
    ),
    "Fashion-MNIST 69k x 784": (lambda: embeddings.load_fashion_mnist()[0].astype(np.float32), 1000),
}
LOW_DIMENSIONAL_DATASETS = {
    "cloud 1M x 3": (lambda: generated.make_point_cloud(1_200_000, 3), 200_000),
    "cloud 1M x 8": (lambda: generated.make_point_cloud(1_050_000, 8), 50_000),
    "long tails 1M x 8": (
        lambda: np.exp(1.5 * generated.make_noise(1_020_000, 8).astype(np.float64)),
        20_000,
    ),
    CITIES: (lambda: real.load_cities()[0], 50_000),
}


@cache
def load_dataset(dataset):
    make_rows, n_queries = (HIGH_DIMENSIONAL_DATASETS | LOW_DIMENSIONAL_DATASETS)[dataset]
    queries, X = np.split(make_rows(), [n_queries])
    return X, queries


def check_neighbors(X, queries, ids):
    """Check the first five queries, with a tolerance for the rivals that compute in float32."""
    for query, neighbor_ids in zip(queries[:5].astype(np.float64), ids, strict=False):
        distances = np.linalg.norm(X - query, axis=1)
        np.testing.assert_allclose(distances[neighbor_ids], np.sort(distances)[:K], rtol=1e-4)


def make_cases(datasets, builders):
    return [
        pytest.param(dataset, library, build_index, id=f"{dataset}-{library}")
        for dataset in datasets
        for library, build_index in builders.items()
    ]


BRUTE_FORCE_CASES = make_cases(HIGH_DIMENSIONAL_DATASETS, BRUTE_FORCE_BUILDERS)
KDTREE_QUERY_CASES = make_cases(LOW_DIMENSIONAL_DATASETS, KDTREE_BUILDERS)
# A rival indexes the cities in under 50 ms.
KDTREE_BUILD_CASES = make_cases(
    [name for name in LOW_DIMENSIONAL_DATASETS if name != CITIES], KDTREE_BUILDERS
)


@pytest.mark.parametrize(("dataset", "library", "build_index"), BRUTE_FORCE_CASES + KDTREE_QUERY_CASES)
def test_query(run_timed, record_measurement, dataset, library, build_index):
    X, queries = load_dataset(dataset)
    search = build_index(X)
    search(queries[:100], K)
    case = f"query, {dataset}, {len(queries):,} queries"
    n_rounds = 15 if dataset == CITIES else 5 if dataset in LOW_DIMENSIONAL_DATASETS else 3
    check_neighbors(X, queries, run_timed(case, lambda: search(queries, K), n_rounds))
    record_measurement(case, library)


@pytest.mark.parametrize(("dataset", "library", "build_index"), BRUTE_FORCE_CASES)
def test_build_and_query(run_timed, record_measurement, dataset, library, build_index):
    X, queries = load_dataset(dataset)
    case = f"build and query, {dataset}"
    check_neighbors(X, queries, run_timed(case, lambda: build_index(X)(queries, K), 2))
    record_measurement(case, library)


@pytest.mark.parametrize(("dataset", "library", "build_index"), KDTREE_BUILD_CASES)
def test_kdtree_build(run_timed, record_measurement, dataset, library, build_index):
    X, queries = load_dataset(dataset)
    case = f"build, {dataset}"
    search = run_timed(case, lambda: build_index(X), 7)
    check_neighbors(X, queries, search(queries[:5], K))
    record_measurement(case, library)
