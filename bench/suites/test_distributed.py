"""Forests and sharded indexes on a local Dask cluster of single-threaded worker processes."""

import resource
import time
from contextlib import contextmanager

import dask
import dask.array as da
import numpy as np
from scipy.spatial.distance import cdist

from bench import generated
from fastneighbors.distributed import ShardedIndex
from tests.distributed.local_cluster import open_local_client
from trees import RandomForestClassifier
from trees.distributed import fit_forest

MEMORY_LIMIT_BYTES = 10**9
N_PARTITIONS = 100
PARTITION_ROWS = 100_000
N_COLUMNS = 28


@contextmanager
def start_cluster(n_workers, memory_limit):
    with open_local_client(n_workers, memory_limit=memory_limit) as client:
        workers = set(client.nthreads())
        yield client
        assert set(client.nthreads()) == workers, "A worker ran out of memory."


def get_memory_columns(client, X):
    peak_kibibytes = max(client.run(lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss).values())
    return {
        "data_mb": X.nbytes / 1e6,
        "limit_mb": MEMORY_LIMIT_BYTES / 1e6,
        "peak_mb": peak_kibibytes * 1024 / 1e6,
    }


def write_large_table(directory):
    """Write one file per partition, sorted by class, and return `X` and `y` as Dask arrays."""
    for index in range(N_PARTITIONS // 2):
        X, y = generated.make_table(int(2.2 * PARTITION_ROWS), N_COLUMNS, seed=1 + index)
        for label in (0, 1):
            np.save(directory / f"{index + label * N_PARTITIONS // 2}.npy", X[y == label][:PARTITION_ROWS])
    partitions = [dask.delayed(np.load)(directory / f"{index}.npy") for index in range(N_PARTITIONS)]
    X = da.concatenate(
        [da.from_delayed(partition, (PARTITION_ROWS, N_COLUMNS), np.float32) for partition in partitions]
    )
    assert X.nbytes > MEMORY_LIMIT_BYTES
    return X, da.arange(len(X), chunks=PARTITION_ROWS) // (len(X) // 2)


def test_two_workers_against_one(run_timed, record_row):
    X, y = generated.make_table(300_000)

    def measure_fit(n_workers):
        with start_cluster(n_workers, None) as client:
            fit_forest(RandomForestClassifier(8), X[:20_000], y[:20_000], client=client)  # Load the kernels.
            start_time = time.perf_counter()
            forest = fit_forest(RandomForestClassifier(420, random_state=0), X, y, client=client)
            return time.perf_counter() - start_time, forest.oob_curve_

    one_worker_seconds, expected_curve = measure_fit(1)
    two_workers_seconds, curve = run_timed("forest on two workers", lambda: measure_fit(2), 1)
    np.testing.assert_array_equal(curve, expected_curve)
    record_row(
        "cluster speed",
        one_worker_seconds=one_worker_seconds,
        two_workers_seconds=two_workers_seconds,
        speedup=one_worker_seconds / two_workers_seconds,
    )


def test_fit_on_data_larger_than_a_worker(run_timed, record_row, tmp_path):
    X, y = write_large_table(tmp_path)
    X_test, y_test = generated.make_table(50_000)
    forest = RandomForestClassifier(24, random_state=0)
    with start_cluster(2, MEMORY_LIMIT_BYTES) as client:
        run_timed("cluster fit", lambda: fit_forest(forest, X, y, client=client), 1)
        memory_columns = get_memory_columns(client, X)
    accuracy = forest.score(X_test, y_test)
    sample_forest = RandomForestClassifier(24, random_state=0).fit(*generated.make_table(100_000, seed=99))
    sample_accuracy = sample_forest.score(X_test, y_test)
    assert accuracy > sample_accuracy - 0.005
    record_row("cluster fit", accuracy=accuracy, sample_accuracy=sample_accuracy, **memory_columns)


def test_search_on_data_larger_than_a_worker(benchmark, run_timed, record_row, tmp_path):
    X = write_large_table(tmp_path)[0]
    queries = generated.make_table(1000)[0]
    with start_cluster(2, MEMORY_LIMIT_BYTES) as client:
        start_time = time.perf_counter()
        index = ShardedIndex(X, client=client)
        build_seconds = time.perf_counter() - start_time
        distances, ids = run_timed("cluster search", lambda: index.query(queries, 10), 1)
        memory_columns = get_memory_columns(client, X)
    for query_index in (0, 999):
        partitions = (np.load(tmp_path / f"{i}.npy") for i in range(N_PARTITIONS))
        all_distances = np.hstack([cdist(queries[[query_index]], partition)[0] for partition in partitions])
        np.testing.assert_array_equal(ids[query_index], all_distances.argsort()[:10])
        np.testing.assert_allclose(distances[query_index], all_distances[ids[query_index]])
    record_row(
        "cluster search", build_seconds=build_seconds, query_seconds=benchmark.stats["min"], **memory_columns
    )
