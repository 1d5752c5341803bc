"""The latency of the calls that a service makes, on a million rows with each type of id."""

import numpy as np
import pytest

from bench.rivals import N_THREADS
from bench.timing import measure_seconds
from fastneighbors import NeighborIndex

N_ROWS = 1_000_000
N_CALLS = 10_000  # This is enough to include the merges of the write buffer.
ID_FORMATS = {"strings": "sku-{:08}".format, "integers": lambda number: number * 0x9E3779B97F4A7C15 % 2**63}


def measure_microseconds(function, arguments):
    """Return the mean time of one call for each of `arguments`."""
    return 1e6 * measure_seconds(lambda: list(map(function, arguments)), 1) / len(arguments)


def measure_calls(X, ids, path):
    rng = np.random.default_rng(1)
    n_calls = min(N_CALLS, len(X) // 20)
    upserted, removed = np.split(rng.permutation(len(X))[: 2 * n_calls], 2)
    upserted_ids = [[ids[position]] for position in upserted]
    new_rows = iter(rng.random((n_calls, 1, X.shape[1]), np.float32))
    queries = X[:1000]
    index = NeighborIndex(X, ids=ids, n_jobs=N_THREADS)
    index.save(path)
    nearest_ids = index.query(queries, 60)[1]
    exclude = nearest_ids[:, :50].tolist()
    np.testing.assert_array_equal(index.query(queries, 10, exclude=exclude)[1], nearest_ids[:, 50:])
    row = {
        "load_ms": 1e3 * measure_seconds(lambda: NeighborIndex.load(path, mmap=True)),
        "query_us": measure_microseconds(lambda i: index.query(queries[i : i + 1], 10), range(1000)),
        "exclude_us": measure_microseconds(
            lambda i: index.query(queries[i : i + 1], 10, exclude=exclude[i : i + 1]), range(1000)
        ),
        "contains_us": measure_microseconds(lambda row_ids: row_ids[0] in index, upserted_ids),
        "get_rows_us": measure_microseconds(index.get_rows, upserted_ids),
        "upsert_us": measure_microseconds(
            lambda row_ids: index.upsert(next(new_rows), row_ids), upserted_ids
        ),
        "remove_us": measure_microseconds(index.remove, [ids[position] for position in removed]),
    }
    assert len(index) == len(X) - n_calls
    assert index.query(index.get_rows(upserted_ids[0]), 1)[1].tolist() == upserted_ids[:1]
    return row


@pytest.mark.parametrize("id_type", ID_FORMATS)
def test_call_latency(run_once, record_row, tmp_path, id_type):
    X = np.random.default_rng(0).random((N_ROWS, 4), np.float32)
    ids = list(map(ID_FORMATS[id_type], range(N_ROWS)))
    measure_calls(X[:20_000], ids[:20_000], tmp_path / "index")  # This compiles the kernels.
    record_row("serving", case=id_type, **run_once(lambda: measure_calls(X, ids, tmp_path / "index")))
