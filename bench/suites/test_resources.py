"""Peak memory, the size of a stored index, loading times, and scaling with the number of rows."""

import tracemalloc
from typing import NamedTuple

import numpy as np
import pytest

from bench import embeddings, generated
from bench.rivals import N_THREADS
from bench.timing import measure_seconds
from fastneighbors import KNNClassifier, NeighborIndex
from trees import RandomForestClassifier, RandomForestRegressor

ROW_COUNTS = [10**exponent for exponent in range(3, 8)]


class MemoryTrace(NamedTuple):
    result: object  # What the traced function returned.
    peak_bytes: int  # The most memory that was allocated at once.
    temporary_bytes: int  # `peak_bytes`, less what was still allocated on return.


def trace_memory(function):
    """Call `function` under tracemalloc, which sees every array because kernels do not allocate."""
    tracemalloc.start()
    result = function()
    retained_bytes, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return MemoryTrace(result=result, peak_bytes=peak_bytes, temporary_bytes=peak_bytes - retained_bytes)


@pytest.mark.parametrize("task", ["binary", "regression"])
def test_forest_memory(run_once, record_row, task):
    X, y = generated.make_table(1_000_000, task=task)
    forest = (RandomForestClassifier if task == "binary" else RandomForestRegressor)(4, n_jobs=N_THREADS)
    forest.fit(X[:5000], y[:5000]).predict(X[:5000])  # Compile the kernels.
    fit_trace = run_once(lambda: trace_memory(lambda: forest.fit(X, y)))
    predict_trace = trace_memory(lambda: forest.predict(X))
    record_row(
        "memory",
        case=f"forest, {task}, 1M x 28",
        build_ratio=fit_trace.temporary_bytes / X.nbytes,
        query_mb=predict_trace.temporary_bytes / 1e6,
    )


@pytest.mark.parametrize(
    ("make_rows", "n_columns", "metric", "n_queries"),
    [
        (generated.make_point_cloud, 3, "euclidean", 1_000_000),
        (generated.make_noise, 64, "euclidean", 1000),
        (generated.make_noise, 64, "cosine", 1000),
    ],
)
def test_index_memory(run_once, record_row, make_rows, n_columns, metric, n_queries):
    """The build peak includes the index itself."""
    X = make_rows(1_000_000, n_columns)
    NeighborIndex(X[:50_000], metric).query(X[:5000])  # Compile the kernels.
    build_trace = run_once(lambda: trace_memory(lambda: NeighborIndex(X, metric, n_jobs=N_THREADS)))
    index = build_trace.result
    query_trace = trace_memory(lambda: index.query(X[:n_queries]))
    assert index.nbytes < build_trace.peak_bytes
    record_row(
        "memory",
        case=f"{index.backend}, {metric}, 1M x {n_columns}",
        build_ratio=build_trace.peak_bytes / X.nbytes,
        query_mb=query_trace.temporary_bytes / 1e6,
    )


def record_storage(record_row, path, case, X, index):
    """Save `index`, and record its sizes and loading times. The file is then in the page cache."""
    query = X[-1:] + 0.01
    index.save(path)
    np.testing.assert_array_equal(NeighborIndex.load(path, mmap=True).query(query), index.query(query))
    record_row(
        "storage",
        case=case,
        rows_mb=X.nbytes / 1e6,
        file_ratio=path.stat().st_size / X.nbytes,
        memory_ratio=NeighborIndex.load(path).nbytes / X.nbytes,
        load_ms=1e3 * measure_seconds(lambda: NeighborIndex.load(path)),
        mapped_load_ms=1e3 * measure_seconds(lambda: NeighborIndex.load(path, mmap=True)),
        first_query_ms=1e3 * measure_seconds(lambda: NeighborIndex.load(path, mmap=True).query(query)),
    )


@pytest.mark.parametrize("backend", ["brute", "kdtree", "ivf", "graph"])
def test_word_vector_storage(run_once, record_row, tmp_path, backend):
    X = embeddings.load_word_vectors()[:66_667]
    index = run_once(lambda: NeighborIndex(X, "cosine", backend, n_jobs=N_THREADS))
    record_storage(record_row, tmp_path / "index", f"{backend}, word vectors, 67k x 300", X, index)


def test_large_index_storage(run_once, record_row, tmp_path):
    X = generated.make_noise(1_000_000, 128)
    index = run_once(lambda: NeighborIndex(X, "cosine", "brute", n_jobs=N_THREADS))
    record_storage(record_row, tmp_path / "index", "brute, noise, 1M x 128", X, index)


@pytest.mark.parametrize("scale", [None, "standard"])
def test_knn_file_size(run_once, record_row, tmp_path, scale):
    X, y = (array[:60_000] for array in embeddings.load_fashion_mnist())
    model = KNNClassifier(5, weights="uniform", scale=scale, n_jobs=N_THREADS)
    run_once(lambda: model.fit(X, y).save(tmp_path / "model"))
    loaded = KNNClassifier.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.kneighbors(X[:10]), model.kneighbors(X[:10]))
    record_row(
        "KNN files",
        case=f"Fashion-MNIST as uint8, scale={scale!r}",
        rows_mb=X.nbytes / 1e6,
        file_mb=(tmp_path / "model").stat().st_size / 1e6,
    )


@pytest.mark.parametrize("n_rows", ROW_COUNTS)
def test_kdtree_build_scaling(benchmark, run_timed, record_row, n_rows):
    X = generated.make_point_cloud(n_rows)
    case = "KD-tree build, 3 columns"
    NeighborIndex(X[:5000], n_jobs=N_THREADS)  # Compile the kernels.
    index = run_timed(case, lambda: NeighborIndex(X, n_jobs=N_THREADS), 2)
    assert index.query(X[-1:], 1)[1] == n_rows - 1
    record_row("growth", case=case, n_rows=n_rows, seconds=benchmark.stats["min"])


@pytest.mark.parametrize("n_rows", ROW_COUNTS)
def test_forest_fit_scaling(benchmark, run_timed, record_row, n_rows):
    X, y = generated.make_table(n_rows)
    case = "forest fit, 2 trees, 28 columns"
    RandomForestClassifier(2, n_jobs=N_THREADS).fit(X[:5000], y[:5000])  # Compile the kernels.
    forest = run_timed(case, lambda: RandomForestClassifier(2, n_jobs=N_THREADS).fit(X, y), 2)
    assert forest.score(X[-1000:], y[-1000:]) > 0.7
    record_row("growth", case=case, n_rows=n_rows, seconds=benchmark.stats["min"])
