"""An index keeps its input rows once, in their narrowest dtype, and its distances do not depend on that."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastneighbors import IVF, Graph, NeighborIndex
from fastneighbors.backends.common.stored_rows import store_rows
from fastneighbors.core.algorithms.stored_values import STORED_DTYPES
from fastneighbors.core.data.table import wrap_rows
from fastneighbors.core.parallel.pool import Job
from fastneighbors.index.dense_index import DenseIndex
from fastneighbors.metrics.metric import make_metric
from fastneighbors.metrics.transforms import ColumnScaling, attach_transforms
from tests import naive


def generate_rows(dtype, shape, seed=0):
    """Return rows that span the range of `dtype`, with a zero row and two parallel ones."""
    rng = np.random.default_rng(seed)
    if np.dtype(dtype).kind == "f":
        X = (rng.standard_normal(shape) * 10.0 ** rng.integers(-7, 4, shape)).astype(dtype)
    else:
        X = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    X[3] = 0
    X[5] = np.arange(shape[1]) % 7 + 1
    X[4] = 3 * X[5]
    return X


@pytest.mark.parametrize("dtype", STORED_DTYPES, ids=str)
def test_rows_are_stored_in_the_narrowest_dtype(dtype):
    X = generate_rows(dtype, (1000, 9))
    rows = store_rows(wrap_rows(X.astype(np.float64)), Job(2))
    assert rows.values.dtype == dtype
    assert rows[:].dtype == np.float64
    assert_array_equal(rows[:], X)


def test_later_chunks_widen_the_dtype():
    X = np.ones((400_000, 1))
    for row, value, dtype in [(140_000, -1, "i1"), (270_000, 300, "i2"), (-2, 0.5, "f2"), (-1, 0.1, "f8")]:
        X[row] = value
        rows = store_rows(wrap_rows(X), Job(2))
        assert rows.values.dtype == dtype
        assert_array_equal(rows[:], X)


@pytest.mark.parametrize("dtype", STORED_DTYPES, ids=str)
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("n_columns", [3, 134])
@pytest.mark.parametrize("is_scaled", [False, True])
def test_decoding_in_kernels_gives_the_bits_of_transformed_rows(dtype, metric, n_columns, is_scaled):
    X = generate_rows(dtype, (5000 // n_columns + 100, n_columns))
    coefficients = np.random.default_rng(0).standard_normal((n_columns, 2))
    scaling = (ColumnScaling(n_columns, coefficients),) if is_scaled else ()
    table = attach_transforms(wrap_rows(X.astype(np.float64)), scaling)
    points = make_metric(metric).transform_table(table).read_rows(slice(None))
    # `cumsum` adds the columns in order, as the kernels do.
    squared_distances = np.cumsum((points[:12, None] - points) ** 2, axis=2)[:, :, -1]
    distances = np.minimum(squared_distances / 2, 2) if metric == "cosine" else np.sqrt(squared_distances)
    for backend in ("brute", "kdtree"):
        index = DenseIndex.from_table(table, metric, backend)
        neighbors = index.find_neighbors(table.copy_rows(np.arange(12)), 20, 1)
        assert_array_equal(neighbors.ids, distances.argsort(axis=1, kind="stable")[:, :20])
        assert_array_equal(neighbors.distances, np.sort(distances, axis=1)[:, :20])


@pytest.mark.parametrize("backend", ["brute", "kdtree"])
def test_cosine_of_tiny_and_huge_rows(backend):
    rng = np.random.default_rng(0)
    directions = rng.standard_normal((600, 5))
    X = directions * 10.0 ** rng.choice([-300, -161, -145, 0, 139], (600, 1))
    distances, ids = NeighborIndex(X, "cosine", backend).query(directions[:50] + 0.1, 5)
    expected = naive.find_neighbors(directions, directions[:50] + 0.1, 5, "cosine")
    assert_array_equal(ids, expected[1])
    assert_allclose(distances, expected[0], atol=1e-14)


@pytest.mark.parametrize("backend", ["brute", "kdtree", "ivf", "graph"])
@pytest.mark.parametrize(
    ("metric", "scale"), [("cosine", 1), ("mahalanobis", 1), ("haversine", 1), ("euclidean", 1e-200)]
)
def test_input_rows_survive_updates_and_copies(backend, metric, scale, tmp_path):
    X = np.random.default_rng(0).random((1000, 2)) * scale
    index = NeighborIndex(X[:500], metric, backend)
    for start, stop in [(500, 800), (800, 820), (820, 822)]:  # Rebuild, index as recent, and buffer.
        index.add(X[start:stop])
    index.remove([1, 810, 821])
    index.save(tmp_path / "index")
    for duplicate in (index, pickle.loads(pickle.dumps(index)), NeighborIndex.load(tmp_path / "index", True)):
        assert_array_equal(duplicate.get_rows(index.ids), X[index.ids])
        duplicate.compact()
        assert_array_equal(duplicate.get_rows(index.ids), X[index.ids])
        assert_array_equal(duplicate.query(X[[0, 820]], 1), [[[0], [0]], [[0], [820]]])


@pytest.mark.parametrize("backend", ["brute", "kdtree"])
def test_wider_rows_can_be_added_to_narrow_ones(backend):
    X = generate_rows(np.uint8, (1000, 8))
    added = np.random.default_rng(0).random((600, 8))
    index = NeighborIndex(X, backend=backend)
    assert index.get_rows([0]).dtype == np.float32
    for rows in np.split(added, [1, 100]):
        index.add(rows)
        assert_array_equal(index.get_rows(index.ids), np.vstack([X, added])[: len(index)])


@pytest.mark.parametrize("backend", ["brute", "kdtree", "ivf", "graph"])
def test_cosine_index_of_float32_rows_is_small(backend, tmp_path):
    X = np.random.default_rng(0).standard_normal((20_000 if backend == "ivf" else 3000, 128), np.float32)
    settings = {"ivf": IVF(n_cells=50, n_probes=5), "graph": Graph(ef=32)}.get(backend, backend)
    index = NeighborIndex(X, "cosine", settings)
    index.save(tmp_path / "index")
    assert (tmp_path / "index").stat().st_size < 1.7 * X.nbytes
    assert X.nbytes < index.nbytes < 1.8 * X.nbytes
