"""Small programs that together call every kernel of ordinary neighbor search.

A kernel is compiled for each metric family, and some for each dtype or writability of their arrays.
tests/precompile/test_manual.py fails if the programs miss a kernel or an example of the manual.
"""

import functools
import itertools
import pickle
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import scipy.sparse

from fastneighbors.backends.kdtree.build import MIN_FLOAT32_BUILD_VALUES
from fastneighbors.backends.registry import IVF, BackendChoice, Graph
from fastneighbors.contrast import neighbor_contrast
from fastneighbors.core.arrays import Array
from fastneighbors.core.serialization.checksum import MIN_KERNEL_BYTES, compute_crc32
from fastneighbors.core.serialization.read_only_copy import copy_as_read_only
from fastneighbors.estimators.knn.estimators import KNNClassifier, KNNRegressor
from fastneighbors.estimators.sklearn_compat.supervised import KNeighborsClassifier, KNeighborsRegressor
from fastneighbors.estimators.sklearn_compat.unsupervised import KNeighborsTransformer, NearestNeighbors
from fastneighbors.index.neighbor_index import NeighborIndex

# Chebyshev distance has the kernels of Manhattan distance.
_METRICS = ("euclidean", "inner_product", "manhattan", "minkowski", "cosine", "mahalanobis", "haversine")
_N_QUERIES = 40
_LARGE_SHAPE = (12_000, 256)  # Enough rows and columns for the prefilter and for 4-bit codes.
_ALL_POINTS_SHAPE = (24_000, 96)
_N_BATCH_QUERIES = 2048  # Enough for a KD-tree to reorder them.


def _make_rows(n_rows: int, n_columns: int, dtype: type, rank: int = 8) -> Array:
    """Return rows in a subspace of dimension `rank`. A low one makes approximate search worthwhile."""
    rng = np.random.default_rng(0)
    points = rng.uniform(-1, 1, (n_rows, rank))
    rows = points @ rng.uniform(-1, 1, (rank, n_columns)) / rank
    return (127 * (rows + 1) if dtype is np.uint8 else rows).astype(dtype)


def _query_index(index: NeighborIndex, queries: Array) -> None:
    distances, _ = index.query(queries)
    index.query(queries[:1])
    index.query(queries, allowed=index.ids[::2], exclude=[index.ids[:1]] * len(queries))
    index.query_radius(queries, distances[:, -1])
    index.count_radius(queries, distances[0, -1])


def _update_index(index: NeighborIndex, X: Array) -> None:
    index.add(X[:3])
    index.remove(index.ids[:2])
    _query_index(index, X[:_N_QUERIES])
    pickle.dumps(index)  # It deletes the removed rows from a copy.
    index.compact()
    index.remove(index.ids[::4])
    index.add(X)
    _query_index(index, X[:_N_QUERIES])


def _use_copies(index: NeighborIndex, use_index: Callable[[NeighborIndex], object]) -> None:
    """Call `use_index` on the index and on its loaded copies, whose arrays may be read-only."""
    # Windows cannot delete a file that is still mapped.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        path = Path(directory, "index")
        index.save(path)
        copies = [pickle.loads(pickle.dumps(index)), NeighborIndex.load(path), NeighborIndex.load(path, True)]
        for copy in (index, *copies):
            use_index(copy)


def _use_small_index(metric: str, backend: BackendChoice, dtype: type) -> None:
    X = _make_rows(1500, 2 if metric == "haversine" else 12, dtype)

    def query_and_update(index: NeighborIndex) -> None:
        index.query(k=3)
        _query_index(index, X[:_N_QUERIES])
        _update_index(index, X)

    _use_copies(NeighborIndex(X, metric, backend, p=3 if metric == "minkowski" else None), query_and_update)


def _use_exact_indexes(metric: str) -> None:
    dtypes = (np.float64, np.float32) if metric == "haversine" else (np.float64, np.float32, np.uint8)
    for backend, dtype in itertools.product(("brute", "kdtree"), dtypes):
        _use_small_index(metric, backend, dtype)


def _use_approximate_indexes(metric: str) -> None:
    """A graph of hnswlib is searched by the same kernels as one that is built in bulk."""
    # A fixed search width keeps a small index from falling back to exact search.
    for backend in (IVF(n_probes=4), Graph(ef=32)):
        _use_small_index(metric, backend, np.float64)
    X = _make_rows(*_LARGE_SHAPE, np.float32)
    _use_copies(NeighborIndex(X, metric, "graph"), lambda index: index.query(X[:_N_BATCH_QUERIES]))


def _use_large_kdtree(dtype: type) -> None:
    X = _make_rows(MIN_FLOAT32_BUILD_VALUES // 2, 2, dtype)
    _use_copies(NeighborIndex(X, backend="kdtree"), lambda index: index.query(X[:_N_BATCH_QUERIES]))


def _search_all_points() -> None:
    # With this rank, "auto" selects brute force, and searching all rows at once is cheaper than that.
    index = NeighborIndex(_make_rows(*_ALL_POINTS_SHAPE, np.float32, rank=24))
    _use_copies(index, lambda index: index.query(k=10, recall=0.95))


def _use_read_only_indexes() -> None:
    X = _make_rows(1500, 12, np.float64)
    for backend in ("brute", "kdtree"):
        copy_as_read_only(NeighborIndex(X, backend=backend)).query(X[:_N_QUERIES])


def _use_ids() -> None:
    X = _make_rows(200, 3, np.float64)

    def update_by_id(index: NeighborIndex) -> None:
        _query_index(index, X[:_N_QUERIES])
        index.get_rows(index.ids[:2])
        index.upsert(X[:2], index.ids[:2])
        index.remove(index.ids[:2])
        _query_index(index, X[:_N_QUERIES])

    for ids in (np.arange(len(X)) * 7, [f"row-{row}" for row in range(len(X))]):
        _use_copies(NeighborIndex(X, ids=ids), update_by_id)


def _use_estimators(dtype: type) -> None:
    X = _make_rows(600, 20, dtype)
    labels, values = X[:, 0] > 0, X[:, 1]
    table = {"number": np.where(labels, np.nan, values), "category": np.where(X[:, 2] > 0, "a", "b")}
    for cls, y in ((KNNClassifier, labels), (KNNRegressor, values)):
        cls().fit(table, y).predict(table)
        for scale in (None, "standard", "whiten", "relevance"):
            model = cls(scale=scale).fit(X, y, sample_weight=1 + labels)
            model.partial_fit(X[:_N_QUERIES], y[:_N_QUERIES]).explain(X[:1])
        cls().fit(X, y).score(X, y)
    KNNClassifier().fit(X, labels).predict_proba(X)
    neighbor_contrast(X)
    sparse_rows = scipy.sparse.random_array((600, 300), density=0.01, format="csr", dtype=dtype, rng=0)
    wide_indices = (sparse_rows.indices.astype(np.int64), sparse_rows.indptr.astype(np.int64))
    for rows in (
        X,
        sparse_rows,
        scipy.sparse.csr_array((sparse_rows.data, *wide_indices), sparse_rows.shape),
    ):
        KNNClassifier().fit(rows, labels)
        KNeighborsClassifier().fit(rows, labels).predict_proba(rows)
        KNeighborsRegressor().fit(rows, values).predict(rows)
        KNeighborsTransformer(metric="cosine").fit_transform(rows)
        NearestNeighbors().fit(rows).radius_neighbors(rows[:_N_QUERIES])


def _verify_large_array() -> None:
    compute_crc32(np.zeros(MIN_KERNEL_BYTES, np.uint8))


def list_workloads() -> list[Callable[[], None]]:
    """Return the programs, as picklable functions."""
    workloads: list[Callable[[], None]] = [
        _use_ids,
        _use_read_only_indexes,
        _search_all_points,
        _verify_large_array,
    ]
    for metric in _METRICS:
        workloads.append(functools.partial(_use_exact_indexes, metric))
    for metric in ("euclidean", "inner_product"):
        workloads.append(functools.partial(_use_approximate_indexes, metric))
    for dtype in (np.float64, np.float32):
        workloads += [functools.partial(function, dtype) for function in (_use_estimators, _use_large_kdtree)]
    return workloads
