"""Building a search graph. Our time includes calibration, and every graph must reach a recall of 0.94."""

from functools import cache

import numpy as np
import pytest

from bench import embeddings, real
from bench.rivals import N_THREADS, OURS, import_or_skip
from fastneighbors import NeighborIndex

K = 10
N_QUERIES = 1000
RIVAL_EF = 400  # Only the check of each graph uses it.
MIN_SYMPHONY_COLUMNS = 64
DATASETS = {
    "GloVe 399k x 50": real.load_glove,
    "word vectors 100k x 300": lambda: embeddings.load_word_vectors()[: 100_000 + N_QUERIES],
    "definitions 104k x 384": lambda: embeddings.load_dictionary_embeddings()[0],
    "Fashion-MNIST 69k x 784": lambda: embeddings.load_fashion_mnist()[0],
}


@cache
def load_dataset(dataset):
    """Return the rows, the queries, and the distance of each query's k-th neighbor."""
    queries, X = np.split(DATASETS[dataset]().astype(np.float32), [N_QUERIES])
    return X, queries, NeighborIndex(X).query(queries, K)[0][:, -1:]


def build_our_graph(X):
    index = NeighborIndex(X, backend="graph", n_jobs=N_THREADS)
    return lambda queries: index.query(queries, K)[1]


def build_hnswlib_graph(X):
    index = import_or_skip("hnswlib").Index("l2", X.shape[1])
    index.init_index(len(X), M=16, ef_construction=200)
    index.add_items(X, num_threads=N_THREADS)
    index.set_ef(RIVAL_EF)
    return lambda queries: index.knn_query(queries, K)[0]


def build_symphony_graph(X):
    if X.shape[1] < MIN_SYMPHONY_COLUMNS:
        pytest.skip(f"SymphonyQG needs at least {MIN_SYMPHONY_COLUMNS} columns")
    index = import_or_skip("rabitqlib").SymqgIndex(X.shape[1], max_degree=32, seed=0)
    index.add(X, num_threads=N_THREADS)
    return lambda queries: index.search(queries, K, RIVAL_EF)[0]


def build_faiss_graph(X):
    faiss = import_or_skip("faiss")
    index = faiss.IndexPiPNNFlat(X.shape[1], 32)
    index.add(X)
    index.pipnn.search_L = RIVAL_EF
    return lambda queries: index.search(queries, K)[1]


BUILDERS = {
    OURS: build_our_graph,
    "hnswlib": build_hnswlib_graph,
    "SymphonyQG": build_symphony_graph,
    "faiss PiPNN": build_faiss_graph,
}


@pytest.mark.parametrize("library", BUILDERS)
@pytest.mark.parametrize("dataset", DATASETS)
def test_graph_build(run_timed, record_measurement, dataset, library):
    X, queries, max_distances = load_dataset(dataset)
    case = f"graph build, {dataset}"
    if library == OURS:
        build_our_graph(X)  # Compile the kernels.
    search = run_timed(case, lambda: BUILDERS[library](X), 2 if library == OURS else 1)
    distances = np.linalg.norm(X[search(queries)] - queries[:, None], axis=2)
    assert (distances <= max_distances * (1 + 1e-5)).mean() >= 0.94
    record_measurement(case, library)
