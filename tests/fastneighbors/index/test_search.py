"""Every backend returns exactly the results of a naive float64 search."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from fastneighbors import KDTree, NeighborIndex
from tests import naive
from tests.checks import assert_arrays_equal
from tests.samples import DISTRIBUTIONS, distribution_names, dtypes, generators

pytestmark = pytest.mark.parametrize("backend", ["brute", "kdtree", KDTree(1), KDTree(100), "auto"], ids=str)


def assert_exact(index, X, Q, k):
    assert_arrays_equal(index.query(Q, k), naive.find_neighbors(X, Q, k))


@given(
    rng=generators,
    distribution=distribution_names,
    dtype=dtypes,
    n_rows=st.sampled_from([2, 9, 33, 65, 300, 3000]),
    n_columns=st.sampled_from([1, 2, 3, 7, 16, 33]),
    k=st.sampled_from([1, 2, 10, 11, 16, 17, 50, 191, 192, 700]),
)
def test_matches_naive_search(backend, rng, distribution, dtype, n_rows, n_columns, k):
    rows = DISTRIBUTIONS[distribution](rng, (n_rows + 21, n_columns))
    X = rows[:n_rows].astype(dtype)
    index = NeighborIndex(X, backend=backend)
    assert_exact(index, X, np.vstack([rows[n_rows:], X[:4]]), min(k, n_rows))
    if n_rows <= 300:
        assert_exact(index, X, None, min(k, n_rows - 1))


@pytest.mark.parametrize("n_other_queries", [0, 1999])
def test_large_offset_loses_no_precision(backend, n_other_queries):
    X = 1.7e9 + np.array([[0.0], [1], [3]])
    index = NeighborIndex(X, backend=backend)
    distances, ids = index.query(1.7e9 + np.r_[0.75, np.arange(n_other_queries)][:, None], k=3)
    assert ids[0].tolist() == [1, 0, 2]
    assert distances[0].tolist() == [0.25, 0.75, 2.25]
    assert index.query(X, k=1)[0].tolist() == [[0], [0], [0]]


@pytest.mark.parametrize("n_jobs", [1, 3])
def test_ties_are_broken_by_lower_id(backend, n_jobs):
    grid = [(row, column) for row in range(5) for column in range(5)]
    _, ids = NeighborIndex(grid, backend=backend, n_jobs=n_jobs).query([[2, 2]], k=3)
    assert ids.tolist() == [[12, 7, 11]]


def test_duplicate_rows_exclude_only_themselves(backend):
    distances, ids = NeighborIndex(np.ones((5, 3)), backend=backend).query(k=2)
    assert not distances.any()
    assert ids.tolist() == [[1, 2], [0, 2], [0, 1], [0, 1], [0, 1]]


@pytest.mark.parametrize("distribution", ["two values", "constant columns", "sorted"])
def test_large_degenerate_data(backend, distribution):
    rng = np.random.default_rng(0)
    X = {
        "two values": np.repeat([[0.0, 0, 0], [1, 1, 1]], 100_000, axis=0),
        "constant columns": rng.random((200_000, 3)) * [0, 1, 0],
        "sorted": np.sort(rng.random((200_000, 3)), axis=0),
    }[distribution]
    assert_exact(
        NeighborIndex(X, backend=backend), X, np.vstack([X[::50_000], [[0.5] * 3], rng.random((5, 3))]), 10
    )


@pytest.mark.parametrize("outlier_scale", [1e3, 1e9, 1e20, 1e130])
def test_outlier_queries_and_outlier_rows(backend, outlier_scale):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((2000, 12))
    Q = rng.standard_normal((20, 12))
    Q[::2] *= outlier_scale
    assert_exact(NeighborIndex(X, backend=backend), X, Q, 5)
    X[[7, 500]] *= outlier_scale
    assert_exact(NeighborIndex(X, backend=backend), X, Q, 5)


@pytest.mark.parametrize("scale", [1e-300, 1e-160, 1e-40, 1e130])
def test_neighbors_are_invariant_to_scale(backend, scale):
    X = np.random.default_rng(0).standard_normal((300, 6))
    index = NeighborIndex(X * scale, backend=backend)
    for Q in (None, X[:9] + 0.1):
        distances, ids = index.query(None if Q is None else Q * scale, k=4)
        assert_array_equal(ids, naive.find_neighbors(X, Q, 4)[1])
        assert_allclose(distances / scale, naive.find_neighbors(X, Q, 4)[0], rtol=1e-12)


def test_results_do_not_depend_on_threads_or_batches(backend):
    rng = np.random.default_rng(0)
    X = rng.integers(0, 30, (150_000, 5))
    Q = rng.integers(0, 30, (5000, 5))
    serial_index = NeighborIndex(X, backend=backend, n_jobs=1)
    parallel_index = NeighborIndex(X, backend=backend, n_jobs=4)
    expected = parallel_index.query(Q)
    assert_array_equal(serial_index.query(Q), expected)
    assert_array_equal(parallel_index.query(Q[77:78]), [array[77:78] for array in expected])
    assert_array_equal([array[:20] for array in expected], naive.find_neighbors(X, Q[:20], 10))


def test_queries_that_span_many_batches(backend, monkeypatch):
    monkeypatch.setattr("fastneighbors.index.search._BATCH_BYTES", 2000)
    X = np.random.default_rng(0).standard_normal((400, 5))
    index = NeighborIndex(X, backend=backend)
    assert_exact(index, X, X + 0.1, 3)
    assert_exact(index, X, None, 3)


def test_wide_rows_that_need_several_kernel_calls(backend):
    X = np.random.default_rng(0).standard_normal((5000, 2001), dtype=np.float32)
    neighbors = NeighborIndex(X, backend=backend, n_jobs=1).query(X[:256] + 1, k=3)
    assert_array_equal([array[-3:] for array in neighbors], naive.find_neighbors(X, X[253:256] + 1, 3))


def test_index_keeps_its_own_copy(backend):
    X = np.random.default_rng(0).standard_normal((200, 6))
    original = X.copy()
    index = NeighborIndex(X, backend=backend)
    X[:] = 0
    assert_exact(index, original, original[:10], 3)
    assert_exact(pickle.loads(pickle.dumps(index)), original, None, 3)


@pytest.mark.parametrize("k", [1, 5, 10, 15, 16, 31, 60])
def test_many_ties_with_the_kth_neighbor(backend, k):
    rng = np.random.default_rng(k)
    X = rng.integers(0, 40, (12_000, 2)) ** 2 // 40 * 1.0
    assert_exact(NeighborIndex(X, backend=backend), X, rng.integers(0, 80, (100, 2)) / 2, k)
