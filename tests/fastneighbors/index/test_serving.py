"""What a service relies on: atomic upserts, reusable filters, empty starts and bounded memory."""

import copy
import itertools
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastneighbors import KDTree, NeighborIndex
from fastneighbors.index.ids import hashing, table
from tests import naive
from tests.fastneighbors.index import test_interrupted_updates as interrupts

X = np.random.default_rng(0).standard_normal((200, 3))
IDS = [f"sku-{number:03}" for number in range(200)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda index: index.add(X[:2], ["new", "sku-005"]), "duplicate id 'sku-005', which is already"),
        (lambda index: index.add(X[:2], ["new", "new"]), "duplicate id 'new'"),
        (lambda index: index.add(X[:1]), "new rows need ids"),
        (lambda index: index.add(X[:2], ["new"]), "each of the 2 rows"),
        (lambda index: index.upsert(X[:3], ["new", "sku-005", "sku-005"]), "duplicate id 'sku-005'"),
        (lambda index: index.upsert(X[:1], [5]), "the integer 5, but the ids of the index are strings"),
        (lambda index: index.upsert(X[:1], None), "ids must be"),
        (lambda index: index.upsert([[0, 0, 0], [0, np.nan, 0]], ["sku-005", "new"]), "row 1, column 1"),
        (lambda index: index.upsert(np.r_[X[1:], [[0, 0, np.inf]]], IDS), "row 199, column 2"),
        (lambda index: index.remove(["sku-005", "new"]), "Id 'new' is not in the index"),
        (lambda index: index.remove("sku-007"), "Id 'sku-007' is not in the index"),
        (lambda index: index.get_rows(["sku-007"]), "Id 'sku-007' is not in the index"),
        (lambda index: index.query(X, 1, allowed=["sku-005", "new"]), "Id 'new' .*frozenset"),
        (lambda index: index.query(X, 1, allowed=frozenset([5])), "the integer 5"),
        (lambda index: index.query(X, 1, allowed=X[1:, 0] > 0), "boolean mask"),
    ],
)
def test_rejected_calls_leave_the_index_unchanged(call, message):
    index = NeighborIndex(X, ids=IDS)
    index.remove("sku-007")
    expected = index.query()
    with pytest.raises(ValueError, match=message):
        call(index)
    assert ("new" in index, "sku-005" in index) == (False, True)
    index.remove(index.add(X[:2], ["other", "new"]))
    np.testing.assert_equal(index.query(), expected)


def test_index_without_ids_supports_everything_but_upsert():
    index = NeighborIndex(X)
    index.remove([3, 4])
    assert [row_id in index for row_id in (2, 3, 200, -1, 2**70, "2", None)] == [True] + [False] * 6
    index.add(X[:1])
    index.compact()
    assert index._index.snapshot.n_positions == len(index) == 199
    assert_array_equal(index.get_rows([200, 5, 5]), X[[0, 5, 5]])
    assert (3 in index, 5 in index, index.add(X[:1])) == (False, True, [201])
    with pytest.raises(ValueError, match="built without ids="):
        index.upsert(X[:1], [5])


@pytest.mark.parametrize(("n_rows", "stride"), [(2, 1), (60, 7)])
def test_upsert_is_atomic_under_interrupts(n_rows, stride, monkeypatch):
    """It is interrupted at every `stride`-th instruction. The larger upsert rebuilds the index."""
    monkeypatch.setattr(
        interrupts, "TRACED_FILES", {*interrupts.TRACED_FILES, table.__file__, hashing.__file__}
    )
    original = NeighborIndex(X, backend=KDTree(), ids=IDS, n_jobs=1)
    original.upsert(X[:1], IDS[:1])
    ids = ["new", *IDS[: n_rows - 1]]
    outcomes = set()
    for n_instructions in itertools.count(step=stride):
        index = copy.copy(original)
        index.upsert(X[-1:], IDS[-1:])  # This allocates the spare capacity that the next upsert writes to.
        if not interrupts.run_with_interrupt(
            lambda each: each.upsert(X[:n_rows] + 9, ids), index, n_instructions
        ):
            break
        outcomes.add(is_updated := "new" in index)
        index.upsert(X[100:101], IDS[100:101])
        assert ("new" in index, len(index)) == (is_updated, 200 + is_updated)
        distances, nearest_ids = index.query(X[1:2] + 9 if is_updated else X[:1], 1)
        assert (distances.item(), nearest_ids.item(), IDS[0] in index) == (0, IDS[0], True)
    assert outcomes == {False, True}


def test_concurrent_readers_see_each_upsert_completely_or_not_at_all():
    index = NeighborIndex(X, ids=IDS)
    ids = IDS[:5]
    index.upsert(np.full((5, 3), 100), ids)
    allowed = frozenset(ids)
    is_done = threading.Event()

    def read_until_done():
        while not is_done.is_set():
            assert np.ptp(index.get_rows(ids)) == 0
            distances, nearest_ids = index.query(X[:1], 5, allowed=allowed)
            assert (np.ptp(distances), nearest_ids.tolist()) == (0, [ids])

    with ThreadPoolExecutor(2) as pool:
        readers = [pool.submit(read_until_done) for _ in range(2)]
        try:
            for value in range(101, 400):
                index.upsert(np.full((5, 3), value), ids)
        finally:
            is_done.set()
    for reader in readers:
        reader.result()


@pytest.mark.parametrize("backend", ["kdtree", "ivf"])
def test_memory_stays_bounded_under_continuous_updates(backend):
    rng = np.random.default_rng(0)
    index = NeighborIndex(X, backend=backend, ids=IDS)
    sizes = []
    for step in range(600):
        index.upsert(rng.random((3, 3)), [IDS[0], IDS[1 + step % 199], f"new-{step}"])
        index.remove(f"new-{step}")
        sizes.append(index.nbytes)
    assert max(sizes[300:]) < 1.2 * max(sizes[:100])


@pytest.mark.parametrize("backend", ["brute", "kdtree", "ivf", "graph"])
@pytest.mark.parametrize("secrets", [["secret-1", "secret-2", "secret-3"], [7**21, 7**22, 5**27]], ids=str)
def test_removed_ids_and_replaced_rows_are_in_no_file_or_pickle(backend, secrets, tmp_path):
    has_strings = isinstance(secrets[0], str)
    ids = IDS[1:] if has_strings else list(range(199))
    index = NeighborIndex(X, backend=backend, ids=[secrets[0], *ids])
    index.add(X[:1] + 1, secrets[1:2])
    patterns = [secret.encode() if has_strings else np.int64(secret).tobytes() for secret in secrets]
    with pytest.raises(ValueError, match="NaN"):
        index.add(X[:1] * np.nan, secrets[2:])
    assert [pattern in pickle.dumps(index) for pattern in patterns] == [True, True, False]
    patterns += [value.tobytes() for value in X[1]]
    index.remove(secrets[:2])
    index.upsert(X[1:2] + 1, ids[:1])
    index.save(tmp_path / "index")
    for content in (pickle.dumps(index), (tmp_path / "index").read_bytes()):
        assert not any(pattern in content for pattern in patterns)


def test_mask_remains_valid_after_rows_are_added(tmp_path):
    index = NeighborIndex(X)
    mask = X[:, 0] > 0
    expected = index.query(X, allowed=mask)
    index.add(X[:5])
    index.save(tmp_path / "index")
    for each in (index, NeighborIndex.load(tmp_path / "index")):
        assert_array_equal(each.query(X, allowed=mask), expected)
    for invalid_mask in (mask[1:], np.ones(206, bool)):
        with pytest.raises(ValueError, match="needs 205 entries"):
            index.query(X, allowed=invalid_mask)
    with pytest.raises(ValueError, match="mask of 0s and 1s"):
        index.query(X, allowed=mask.astype(int))
    index.remove(np.flatnonzero(~mask)[:5])
    with pytest.raises(ValueError, match="ambiguous"):
        index.query(X, allowed=mask)
    assert_array_equal(index.query(X, allowed=np.flatnonzero(mask)), expected)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"recall": 0.9},
        {"backend": "graph", "recall": 0.99, "metric": "cosine"},
        {"backend": "ivf", "metric": "inner_product"},
        {"metric": "mahalanobis", "covariance": np.cov(X.T)},
    ],
    ids=lambda options: "-".join(options),
)
@pytest.mark.parametrize("initial_ids", [None, []])
def test_empty_index_grows_like_a_built_one(options, initial_ids, tmp_path):
    NeighborIndex(np.empty((0, 3)), ids=initial_ids, **options).save(tmp_path / "index")
    index = NeighborIndex.load(tmp_path / "index", mmap=True)
    assert (len(index), len(index.ids), "a" in index, index.count_radius(X[:1], 1)) == (0, 0, False, [0])
    with pytest.raises(ValueError, match="has 0 rows"):
        index.query(X, 1)
    for rows in (slice(0, 1), slice(1, 5), slice(5, 200)):
        index.upsert(X[rows], IDS[rows])
    distances, positions = naive.find_neighbors(X, X[:9] + 0.1, 3, options.get("metric", "euclidean"))
    actual_distances, ids = index.query(X[:9] + 0.1, 3, recall=1)
    assert_allclose(actual_distances, distances, atol=1e-12)
    assert_array_equal(ids, np.array(IDS)[positions])
    assert_array_equal(index.get_rows(IDS), X)


def test_first_rows_determine_the_scale_and_the_precision_of_an_empty_index():
    for rows in (X * 1e-200, X.astype(np.float32)):
        index = NeighborIndex(np.empty((0, 3)))
        assert_array_equal(index.add(rows), np.arange(200))
        assert_array_equal(index.query(), NeighborIndex(rows).query())
        assert_array_equal(index.get_rows(index.ids), rows, strict=True)


def test_empty_frames_define_the_columns():
    index = NeighborIndex(pd.DataFrame(columns=["a", "b"]), ids=pd.Series([]))
    index.add(pd.DataFrame({"b": [2.0], "a": [1.0]}), ["x"])
    assert index.get_rows("x").tolist() == [[1, 2]]
    index = NeighborIndex(pl.DataFrame(schema={"vector": pl.Array(pl.Float32, 2)}), ids=[])
    index.add(pl.DataFrame({"vector": [[1.0, 2.0]]}), [7])
    assert index.get_rows(7).tolist() == [[1, 2]]


def test_empty_index_rejects_a_metric_that_its_backend_lacks():
    with pytest.raises(ValueError, match="takes the metrics"):
        NeighborIndex(np.empty((0, 3)), "manhattan", "ivf")


@pytest.mark.parametrize("variance", [1.0, 0.0])
def test_empty_mahalanobis_index_is_accurate_far_from_the_origin(variance, tmp_path):
    rows = X + np.array([1e12, -1e9, 0])
    covariance = [[2, 0.5, 0], [0.5, 1, 0], [0, 0, variance]]
    NeighborIndex(rows[:0], "mahalanobis", covariance=covariance).save(tmp_path / "index")
    index = NeighborIndex.load(tmp_path / "index")
    index.add(rows)
    differences = rows - rows[0]
    expected = np.sqrt((differences @ np.linalg.pinv(covariance) * differences).sum(axis=1))
    assert_allclose(index.query(rows[:1], len(rows))[0][0], np.sort(expected), rtol=1e-11)
