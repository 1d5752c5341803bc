"""Every row's 15 neighbors at recall 0.95, with the build included and compilation excluded."""

from functools import cache

import numpy as np
import pytest

from bench import embeddings, real
from bench.rivals import N_THREADS, OURS, import_or_skip
from fastneighbors import KNeighborsTransformer, NeighborIndex

K = 15
RECALL = 0.95
N_CHECKED_ROWS = 5000
N_WARM_UP_ROWS = 30_000
DATASETS = {
    "dictionary 105k x 384": lambda: embeddings.load_dictionary_embeddings()[0],
    "Fashion-MNIST 70k x 784": lambda: embeddings.load_fashion_mnist()[0].astype(np.float32),
    "word vectors 343k x 300": embeddings.load_word_vectors,
    "GloVe 400k x 50": real.load_glove,
}
# pynndescent has no target recall. Its recall grows with the number of neighbors that it keeps.
PYNNDESCENT_NEIGHBOR_COUNTS = (16, 18, 20, 23, 26, 30, 35, 40, 46, 53, 60, 70, 80, 100, 120)


@cache
def load_dataset(dataset):
    """Return the rows, and a function that computes the recall of ids whose first column is the row."""
    X = DATASETS[dataset]()
    queries = X[:N_CHECKED_ROWS]
    max_distances = NeighborIndex(X).query(queries, K + 1)[0][:, -1:] * (1 + 1e-6)

    def compute_recall(ids):
        neighbors = X[ids[:N_CHECKED_ROWS, 1 : K + 1]]
        return (np.linalg.norm(neighbors - queries[:, None], axis=2) <= max_distances).mean()

    return X, compute_recall


def query_index(X):
    return NeighborIndex(X, recall=RECALL, n_jobs=N_THREADS).query(k=K + 1, include_self=True)[1]


def query_exact_index(X):
    return NeighborIndex(X, n_jobs=N_THREADS).query(k=K + 1, recall=RECALL, include_self=True)[1]


def transform_rows(X):
    graph = KNeighborsTransformer(n_neighbors=K, recall=RECALL, n_jobs=N_THREADS).fit_transform(X)
    return graph.indices.reshape(len(X), K + 1)


def run_pynndescent(X, n_neighbors):
    cls = import_or_skip("pynndescent").NNDescent
    return cls(X, n_neighbors=n_neighbors, n_jobs=N_THREADS, random_state=0).neighbor_graph[0]


CALLS = {"query": query_index, "query of an exact index": query_exact_index, "fit_transform": transform_rows}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("dataset", DATASETS)
def test_our_graph(run_timed, record_measurement, dataset, call):
    X, compute_recall = load_dataset(dataset)
    case = f"{call}, {dataset}"
    CALLS[call](X[:N_WARM_UP_ROWS])
    assert compute_recall(run_timed(case, lambda: CALLS[call](X), 2)) >= RECALL
    record_measurement(case, OURS)


@pytest.mark.parametrize("library", ["pynndescent"])
@pytest.mark.parametrize("dataset", DATASETS)
def test_rival_graph(run_timed, record_measurement, dataset, library):
    """Time the smallest `n_neighbors` that reaches the recall. The search for it compiles the kernels."""
    X, compute_recall = load_dataset(dataset)
    n_neighbors = next(
        count for count in PYNNDESCENT_NEIGHBOR_COUNTS if compute_recall(run_pynndescent(X, count)) >= RECALL
    )
    run_timed(f"query, {dataset}", lambda: run_pynndescent(X, n_neighbors), 2)
    for call in CALLS:
        record_measurement(f"{call}, {dataset}", library)
