"""Approximate search at equal recall@10. Each library uses the smallest search width that reaches it."""

import copy
import dataclasses
import time
from collections import Counter
from functools import cache, partial
from unittest import mock

import numpy as np
import pytest

from bench import embeddings, generated, real
from bench.rivals import N_THREADS, OURS, import_or_skip
from bench.timing import measure_seconds
from fastneighbors import NeighborIndex
from fastneighbors.backends.graph.hnswlib_adapter import fill_state
from fastneighbors.index.snapshot import Segment

K = 10
N_QUERIES = 10_000
MAX_SYMPHONY_EF = 1024
GLOVE = "GloVe 390k x 50"
EMBEDDINGS = "embeddings 1M x 128"
WIDE_DATASETS = {
    "word vectors 333k x 300": embeddings.load_word_vectors,
    "dictionary 95k x 384": lambda: embeddings.load_dictionary_embeddings()[0],
    "Fashion-MNIST 60k x 784": lambda: embeddings.load_fashion_mnist()[0].astype(np.float32),
}
DATASETS = {
    GLOVE: real.load_glove,
    EMBEDDINGS: lambda: generated.make_embeddings(1_000_000 + N_QUERIES),
    "noise 100k x 64": lambda: generated.make_noise(100_000 + N_QUERIES),
    **WIDE_DATASETS,
}
HNSWLIB_BUILD_SECONDS = Counter()  # By dataset. `build_index` fills it.


@cache
def load_dataset(dataset):
    """Return the rows, the queries, and a function that computes the recall of neighbor ids."""
    queries, X = np.split(DATASETS[dataset](), [N_QUERIES])
    max_distances = NeighborIndex(X).query(queries, K)[0][:, -1:] * (1 + 1e-6)

    def compute_recall(ids):
        return (np.linalg.norm(X[ids[:N_QUERIES]] - queries[:, None], axis=2) <= max_distances).mean()

    return X, queries, compute_recall


def find_min_search_width(search, compute_recall, target, low):
    """Return, to within 2%, the smallest width of at least `low` at which `search` reaches `target`."""
    high = low
    while compute_recall(search(high)) < target:
        low = high
        high *= 2
    while high > max(low + 1, 1.02 * low):
        middle = (low + high) // 2
        if compute_recall(search(middle)) < target:
            low = middle
        else:
            high = middle
    return high


@cache
def build_index(dataset, backend):
    """Build our index, and record hnswlib's CPU time per thread, which bounds its build time from below."""
    if backend != "hnsw":
        return NeighborIndex(load_dataset(dataset)[0], backend=backend, n_jobs=N_THREADS)
    hnswlib = import_or_skip("hnswlib")

    class TimedIndex(hnswlib.Index):
        def add_items(self, *arguments):
            start_time = time.process_time()
            super().add_items(*arguments)
            HNSWLIB_BUILD_SECONDS[dataset] += (time.process_time() - start_time) / N_THREADS

    with mock.patch.object(hnswlib, "Index", TimedIndex):
        return NeighborIndex(load_dataset(dataset)[0], backend=backend, n_jobs=N_THREADS)


def build_our_graph(dataset):
    index = build_index(dataset, "hnsw")

    @cache
    def fix_search_width(ef):
        """Return an index that shares the graph, as if it had been built with `HNSW(ef=ef)`."""
        other = copy.copy(index)
        snapshot = other._index.snapshot
        searcher = dataclasses.replace(snapshot.main_searcher, fixed_width=ef)
        other._index.snapshot = snapshot.replace_fields(indexed_segments=(Segment(searcher, 0),))
        return other

    return lambda queries, ef: fix_search_width(ef).query(queries, K)[1]


@cache
def build_hnswlib_graph(dataset):
    """Load the graph of our index back into hnswlib, so that both libraries search the same graph."""
    X = load_dataset(dataset)[0]
    hnswlib = import_or_skip("hnswlib")
    graph = build_index(dataset, "hnsw")._index.main_searcher.graph
    empty_index = hnswlib.Index("l2", X.shape[1])
    empty_index.init_index(len(graph.row_ids), M=16, ef_construction=200)
    index = hnswlib.Index(params=fill_state(empty_index.__getstate__()[0], graph, X.__getitem__))

    def search(queries, ef):
        index.set_ef(ef)
        return index.knn_query(queries, K, N_THREADS)[0]

    return search


@cache
def build_svs_graph(dataset):
    svs = import_or_skip("svs")
    params = svs.VamanaBuildParameters(graph_max_degree=32, window_size=128)
    index = svs.Vamana.build(
        params, load_dataset(dataset)[0].astype(np.float16), svs.DistanceType.L2, N_THREADS
    )

    def search(queries, window_size):
        index.search_window_size = window_size
        return index.search(queries, K)[0]

    return search


@cache
def build_usearch_graph(dataset):
    """Use float16, which is usearch's fastest type that still reaches the recall."""
    X = load_dataset(dataset)[0]
    index = import_or_skip("usearch.index").Index(
        ndim=X.shape[1], metric="l2sq", dtype="f16", connectivity=16, expansion_add=200
    )
    index.add(np.arange(len(X)), X, threads=N_THREADS)

    def search(queries, ef):
        index.expansion_search = ef
        return index.search(queries, K, threads=N_THREADS).keys

    return search


GRAPH_BUILDERS = {
    OURS: build_our_graph,
    "hnswlib": build_hnswlib_graph,
    "SVS float16": build_svs_graph,
    "usearch float16": build_usearch_graph,
}
# usearch takes minutes to index a million rows, so it runs on GloVe only.
GRAPH_CASES = [
    (dataset, library)
    for dataset in (GLOVE, EMBEDDINGS)
    for library in GRAPH_BUILDERS
    if dataset == GLOVE or "usearch" not in library
]


@pytest.mark.parametrize("target", [0.95, 0.99])
@pytest.mark.parametrize(("dataset", "library"), GRAPH_CASES)
def test_graph_query(run_timed, record_measurement, dataset, library, target):
    _, queries, compute_recall = load_dataset(dataset)
    search = partial(GRAPH_BUILDERS[library](dataset), queries)
    search_width = find_min_search_width(search, compute_recall, target, K)
    case = f"graph query at {target}, {dataset}"
    assert compute_recall(run_timed(case, lambda: search(search_width), 3)) >= target
    record_measurement(case, library)


@cache
def build_symphony_graph(dataset, n_bits):
    X = load_dataset(dataset)[0]
    index = import_or_skip("rabitqlib").SymqgIndex(X.shape[1], nbits=n_bits, seed=0)
    index.add(X, num_threads=N_THREADS)
    return lambda queries, ef: index.search(queries, K, ef, num_threads=N_THREADS)[0]


def tune_symphony_graph(dataset, target):
    """Return the fastest search that reaches `target`, with rows stored as float32 or in 8 bits."""
    _, queries, compute_recall = load_dataset(dataset)
    searches = []
    for n_bits in (32, 8):
        search = partial(build_symphony_graph(dataset, n_bits), queries)
        # The recall of 8-bit rows has an upper bound, since they are not reranked.
        if n_bits == 32 or compute_recall(search(MAX_SYMPHONY_EF)) >= target:
            searches.append(partial(search, find_min_search_width(search, compute_recall, target, K)))
    return min(searches, key=lambda search: measure_seconds(search, 1))


@pytest.mark.parametrize("target", [0.95, 0.99])
@pytest.mark.parametrize("library", [OURS, "SymphonyQG"])
@pytest.mark.parametrize("dataset", WIDE_DATASETS)
def test_wide_graph_query(run_timed, record_measurement, dataset, library, target):
    """We get only the target recall, whereas SymphonyQG is tuned on the timed queries."""
    _, queries, compute_recall = load_dataset(dataset)
    case = f"graph query at {target}, {dataset}"
    if library == OURS:
        search = partial(build_index(dataset, "graph").query, queries, K, recall=target)
        search()
        ids = run_timed(case, search, 3)[1]
    else:
        ids = run_timed(case, tune_symphony_graph(dataset, target), 3)
    assert compute_recall(ids) >= target
    record_measurement(case, library)


@pytest.mark.parametrize("dataset", [GLOVE, EMBEDDINGS])
def test_ivf_build(run_timed, record_measurement, dataset):
    X, queries, compute_recall = load_dataset(dataset)
    case = f"IVF build with tuning, {dataset}"
    NeighborIndex(X[:30_000], backend="ivf")  # Compile the kernels.
    index = run_timed(case, lambda: NeighborIndex(X, backend="ivf", n_jobs=N_THREADS), 2)
    assert compute_recall(index.query(queries, K)[1]) >= 0.945
    record_measurement(case, OURS)
    build_index(dataset, "hnsw")
    record_measurement(case, "hnswlib", HNSWLIB_BUILD_SECONDS[dataset])


def build_faiss_ivf(X):
    index = import_or_skip("faiss").index_factory(X.shape[1], "IVF2048,PQ64x4fs,RFlat")
    index.train(X[: 2048 * 40])  # This is the smallest sample that faiss accepts without a warning.
    index.add(X)
    return index


def search_faiss_ivf(index, queries, n_probes, k_factor):
    index.k_factor = k_factor
    import_or_skip("faiss").extract_index_ivf(index).nprobe = n_probes
    return index.search(queries, K)[1]


def tune_faiss_ivf(index, queries, compute_recall):
    """Return the fastest `(n_probes, k_factor)` that reaches a recall of 0.95."""
    seconds_by_params = {}
    for k_factor in (4, 8, 16):
        search = partial(search_faiss_ivf, index, queries, k_factor=k_factor)
        if compute_recall(search(128)) >= 0.95:
            n_probes = find_min_search_width(search, compute_recall, 0.95, 4)
            seconds_by_params[n_probes, k_factor] = measure_seconds(partial(search, n_probes), 1)
    return min(seconds_by_params, key=seconds_by_params.get)


@pytest.mark.parametrize("library", [OURS, "faiss"])
def test_build_and_query(run_timed, record_measurement, library):
    """Our time includes calibration, whereas faiss is tuned before it is timed."""
    X, queries, compute_recall = load_dataset(EMBEDDINGS)
    case = f"build and 100,000 queries at 0.95, {EMBEDDINGS}"
    all_queries = np.vstack([queries, generated.make_embeddings(100_000 - N_QUERIES, seed=1)])
    if library == OURS:
        NeighborIndex(X[:30_000], backend="ivf").query(queries, K)  # Compile the kernels.
        ids = run_timed(
            case, lambda: NeighborIndex(X, recall=0.95, n_jobs=N_THREADS).query(all_queries, K)[1], 2
        )
    else:
        params = tune_faiss_ivf(build_faiss_ivf(X), queries, compute_recall)
        ids = run_timed(case, lambda: search_faiss_ivf(build_faiss_ivf(X), all_queries, *params), 2)
    assert compute_recall(ids) >= 0.95
    record_measurement(case, library)


@pytest.mark.parametrize("target", [0.9, 0.95, 0.99])
@pytest.mark.parametrize("backend", ["ivf", "hnsw", "graph"])
@pytest.mark.parametrize("dataset", DATASETS)
def test_recall_on_held_out_queries(benchmark, run_timed, record_row, dataset, backend, target):
    _, queries, compute_recall = load_dataset(dataset)
    index = build_index(dataset, backend)
    search = partial(index.query, queries, K, recall=target)
    search()
    recall = compute_recall(run_timed(f"recall, {dataset}", search, 3)[1])
    record_row(
        "recall",
        case=dataset,
        backend=backend,
        target=target,
        recall=recall,
        queries_per_second=N_QUERIES / benchmark.stats["min"],
    )
    assert recall >= target - 0.005
