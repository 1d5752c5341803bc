"""After `remove`, no file and no pickle depends on the values of a removed row."""

import copy
import pickle
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fastneighbors import HNSW, IVF, Graph, KDTree, NeighborIndex
from tests import naive
from tests.serialization.models import FIXTURE_DIRECTORY, make_numeric_rows

BACKENDS = ["auto", "brute", "kdtree", KDTree(1), "ivf", IVF(10**6, 10**6), Graph(8), HNSW(4, 20)]
each_backend = pytest.mark.parametrize("backend", BACKENDS, ids=str)
ROWS = np.random.default_rng(0).standard_normal((400, 3))


@pytest.fixture(params=["save", "pickle"])
def serialize_index(request, path):
    """A function from an index to its serialized bytes and the index that they load as."""

    def serialize_index(index):
        if request.param == "pickle":
            content = pickle.dumps(index)
            return content, pickle.loads(content)
        index.save(path)
        return path.read_bytes(), NeighborIndex.load(path)

    return serialize_index


def count_values_in(content, values):
    return sum(value.tobytes() in content for value in np.ravel(values))


def get_main_searcher(index):
    return index._index.main_searcher


def compute_recall(index, exact_index, queries):
    return (index.query(queries)[0] <= exact_index.query(queries)[0][:, -1:]).mean()


@each_backend
@pytest.mark.parametrize("metric", ["euclidean", "inner_product"])
def test_no_value_of_a_removed_row_is_stored(backend, metric, serialize_index):
    rows = ROWS.copy()
    rows[7] = [50.123, 60.456, 70.789]  # a corner of the bounding box, a cell of its own and the largest norm
    rows[8] = np.median(rows[:300], axis=0) + 1e-9
    index = NeighborIndex(rows[:300], metric, backend, n_jobs=1)
    for start in range(300, 333, 3):
        index.add(rows[start : start + 3])
    removed = np.r_[0:300:9, 7, 8, 301, 331]
    index.remove(removed)
    snapshot = index._index.snapshot
    expected = index.query(ROWS, 5)

    content, loaded = serialize_index(index)

    assert count_values_in(content, rows[removed]) == 0
    assert count_values_in(content, rows[index.ids]) == 3 * len(index)
    if metric == "inner_product":
        radius = np.sqrt(np.square(rows[7]).sum())
        assert count_values_in(content, rows[7] / radius) == 0
        assert repr(float(radius)).encode() not in content
    assert snapshot.write_buffer.n_rows
    assert index._index.snapshot is snapshot
    assert_array_equal(index.query(ROWS, 5), expected)
    assert (loaded.backend, loaded._index.snapshot.n_positions) == (index.backend, len(index))
    assert_array_equal(loaded.ids, index.ids)
    assert_array_equal(loaded.query(ROWS, 5), expected)  # So few rows are searched exactly.
    assert loaded.add(rows[7:8]) == [333]
    with pytest.raises(ValueError, match="has been removed"):
        loaded.remove(7)


@pytest.mark.parametrize("backend", ["brute", "kdtree"])
def test_an_exact_index_has_the_same_bytes_whatever_was_removed(backend, serialize_index):
    contents = []
    for removed_value in (0.25, 1000.0):
        rows = ROWS.copy()
        rows[::50] = removed_value
        index = NeighborIndex(rows[:-2], backend=backend)
        index.add(rows[-2:])
        index.remove(np.arange(0, 400, 50))
        contents.append(serialize_index(index)[0])
    assert contents[0] == contents[1]


@each_backend
def test_no_uninitialized_memory_is_stored(backend, serialize_index, monkeypatch):
    allocate = np.empty

    def allocate_with_marker(*arguments, **options):
        array = allocate(*arguments, **options)
        if not array.dtype.hasobject:
            array.reshape(-1, order="A").view(np.uint8)[:] = 0xA5
        return array

    monkeypatch.setattr(np, "empty", allocate_with_marker)
    index = NeighborIndex(ROWS[:301], backend=backend, n_jobs=1)
    index.add(ROWS[301:304])
    assert b"\xa5" * 4 not in serialize_index(index)[0]
    index.remove([5, 302])
    assert b"\xa5" * 4 not in serialize_index(index)[0]


def test_the_quantizer_of_a_graph_is_fitted_without_removed_rows(serialize_index):
    rows = np.sort(ROWS[:101], axis=0)  # Row 50 is the median of every column.
    index = NeighborIndex(rows, backend="hnsw", n_jobs=1)
    assert_array_equal(get_main_searcher(index).quantizer.center, rows[50])
    index.remove(50)
    content, loaded = serialize_index(index)
    assert count_values_in(content, rows[50]) == 0
    assert len(get_main_searcher(loaded).codes) == 100


def test_a_given_covariance_does_not_store_the_first_row(serialize_index):
    rows = ROWS + 1e6
    index = NeighborIndex(rows, "mahalanobis", "brute", covariance=np.eye(3) + 0.5)
    index.remove(0)
    content, loaded = serialize_index(index)
    assert count_values_in(content, rows[0]) == 0
    assert_array_equal(loaded.query(rows, 3), index.query(rows, 3))


@pytest.mark.parametrize("backend", [IVF(4, 4), HNSW(8, 50, 300)], ids=str)
def test_duplicates_of_a_removed_row_are_still_found(backend, serialize_index):
    rows = np.tile(ROWS[:50], (4, 1))
    index = NeighborIndex(rows, backend=backend, n_jobs=1)
    index.remove([0, 1, 51, 52, 153, 4, 54, 104, 154])
    content, loaded = serialize_index(index)
    assert count_values_in(content, rows[4]) == 0
    for new_rows in (ROWS[:0], ROWS[:90]):  # The second grows the loaded cells or graph.
        loaded.add(new_rows)
        live_rows = np.vstack([rows, new_rows])[loaded.ids]
        distances, indices = naive.find_neighbors(live_rows, ROWS[:50], 6, "euclidean")
        assert_array_equal(loaded.query(ROWS[:50], 6), (distances, loaded.ids[indices]))


@each_backend
def test_only_added_rows_remain(backend, serialize_index):
    index = NeighborIndex(ROWS[:1], backend=backend)
    index.add(ROWS[1:9])
    index.remove(0)
    content, loaded = serialize_index(index)
    assert count_values_in(content, ROWS[0]) == 0
    assert_array_equal(loaded.query(ROWS, 8), index.query(ROWS, 8))


@pytest.mark.parametrize("name", ["index_ivf", "index_hnsw"])
def test_a_version_1_file_loses_its_removed_rows_when_saved_again(name, serialize_index, monkeypatch):
    monkeypatch.setitem(sys.modules, "hnswlib", None)
    removed_row = make_numeric_rows(1, 301)  # id 181
    index = NeighborIndex.load(FIXTURE_DIRECTORY / f"{name}.v1")
    assert index._index.snapshot.n_removed == 4
    assert removed_row.tobytes() in (FIXTURE_DIRECTORY / f"{name}.v1").read_bytes()
    content, loaded = serialize_index(index)
    assert removed_row.tobytes() not in content
    assert loaded._index.snapshot.n_positions == len(index)
    assert_array_equal(loaded.ids, index.ids)


@pytest.mark.parametrize("metric", ["euclidean", "inner_product"])
@pytest.mark.parametrize("backend", [IVF(60, 4), HNSW(6, 40, 20)], ids=str)
def test_repeated_compaction_keeps_recall_at_fixed_search_width(backend, metric, monkeypatch):
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((5500, 8)) @ rng.standard_normal((8, 32))
    queries = rows[5000:]
    index = NeighborIndex(rows[:5000], metric, backend, n_jobs=1)
    exact_index = NeighborIndex(rows[:5000], metric, "brute")
    monkeypatch.setitem(sys.modules, "hnswlib", None)
    for _ in range(3):
        removed = rng.choice(index.ids, len(index) // 6, replace=False)
        index.remove(removed)
        exact_index.remove(removed)
        expected_recall = compute_recall(index, exact_index, queries)
        index = pickle.loads(pickle.dumps(index))
        assert compute_recall(index, exact_index, queries) >= expected_recall - 0.02


@pytest.mark.parametrize("backend", ["ivf", HNSW(8, 40)], ids=str)
def test_the_target_recall_holds_for_queries_from_removed_clusters(backend, path):
    rng = np.random.default_rng(0)
    labels = rng.integers(100, size=41_000)
    rows = 2 * rng.standard_normal((100, 64))[labels] + rng.standard_normal((41_000, 64))
    queries = rows[40_000:]
    index = NeighborIndex(rows[:40_000], backend=backend, recall=0.9, n_jobs=1)
    exact_index = NeighborIndex(rows[:40_000], backend="brute")
    for each_index in (index, exact_index):
        each_index.remove(np.flatnonzero(labels[:40_000] < 18))
    index.save(path)
    loaded = NeighborIndex.load(path)
    assert get_main_searcher(loaded).is_approximate(10)
    assert compute_recall(loaded, exact_index, queries) >= 0.9
    assert_array_equal(loaded.query(queries, 3), pickle.loads(pickle.dumps(index)).query(queries, 3))


@pytest.mark.parametrize("copy_index", [copy.copy, copy.deepcopy])
def test_copies_are_not_compacted(copy_index):
    index = NeighborIndex(ROWS, backend=IVF(20, 1))
    index.remove(np.arange(60))
    other = copy_index(index)
    assert (get_main_searcher(other) is get_main_searcher(index)) == (copy_index is copy.copy)
    assert_array_equal(other.query(ROWS), index.query(ROWS))
