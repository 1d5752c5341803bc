"""`ShardedIndex` returns the results of one `NeighborIndex` of all rows."""

import pickle

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from fastneighbors import IVF, NeighborIndex
from fastneighbors.distributed import ShardedIndex
from tests.samples import DISTRIBUTIONS

CHUNKS = (2, 0, 150, 1, 147)


def make_grid_rows(n_rows, seed=0):
    """Return rows with many tied distances and duplicates."""
    return DISTRIBUTIONS["grid"](np.random.default_rng(seed), (n_rows, 3))


@pytest.mark.parametrize(
    ("metric", "X", "options"),
    [
        ("euclidean", make_grid_rows(300), {}),
        ("euclidean", make_grid_rows(300) * np.geomspace(1e-200, 1e-190, 300)[:, None], {}),
        ("cosine", make_grid_rows(300), {"backend": "brute"}),
        ("mahalanobis", make_grid_rows(300) + np.arange(300)[:, None] // 100 / 3, {}),
        ("mahalanobis", make_grid_rows(300) + 0.1, {"covariance": np.eye(3) + 0.3}),
    ],
)
def test_results_equal_those_of_a_single_index(client, metric, X, options):
    single_index = NeighborIndex(X, metric, **options)
    Q = X[::7] * 1.5
    sharded = ShardedIndex(da.from_array(X, (CHUNKS, 2)), metric, client=client, **options)
    assert (len(sharded), len(sharded.backends)) == (300, 4)
    for queries, k in [(Q, 10), (Q, 300), (Q[:0], 1), (None, 2)]:
        np.testing.assert_equal(sharded.query(queries, k), single_index.query(queries, k))
    radii = single_index.query(Q, 20)[0][:, -1]
    np.testing.assert_equal(sharded.query_radius(Q, radii), single_index.query_radius(Q, radii))
    np.testing.assert_equal(sharded.count_radius(Q, radii), single_index.count_radius(Q, radii))


def test_batched_queries_are_matched_by_column_name(client, monkeypatch):
    monkeypatch.setattr("fastneighbors.distributed._BATCH_BYTES", 300)
    X = pd.DataFrame(make_grid_rows(300), columns=["a", "b", "chunks"])
    dask_frame = dd.from_pandas(X, 4)
    Q = X[["chunks", "a", "b"]][:20]
    single_index = NeighborIndex(X[X.a > 0])
    sharded = ShardedIndex(dask_frame[dask_frame.a > 0], client=client)
    np.testing.assert_equal(sharded.query(dd.from_pandas(Q, 2), 3), single_index.query(Q, 3))
    np.testing.assert_equal(sharded.query_radius(Q, 1), single_index.query_radius(Q, 1))


def test_shards_can_be_approximate(client):
    X = np.random.default_rng(0).standard_normal((2100, 3))
    sharded = ShardedIndex(da.from_array(X[100:], (1000, 3)), backend=IVF(30, 2), client=client)
    true_kth_distances = NeighborIndex(X[100:]).query(X[:100])[0][:, -1:]
    assert sharded.backends == ["ivf", "ivf"]
    assert 0.8 < np.mean(sharded.query(X[:100])[0] <= true_kth_distances) < 1


def test_invalid_input_is_rejected(client):
    X = da.from_array(make_grid_rows(30), (10, 3))
    with pytest.raises(TypeError, match="must be a Dask array"):
        ShardedIndex(make_grid_rows(30), client=client)
    with pytest.raises(ValueError, match="missing value"):
        ShardedIndex(da.where(X > 2, np.nan, X), client=client)
    sharded = ShardedIndex(X, client=client)
    with pytest.raises(ValueError, match=r"k must be between 1 and 30, got 31: the index has 30 rows"):
        sharded.query(make_grid_rows(1), 31)
    with pytest.raises(ValueError, match=r"2 features.*3 features"):
        sharded.query([[0, 0]], 1)
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(sharded)


def test_results_that_cannot_fit_in_memory_are_rejected(client, monkeypatch):
    X = make_grid_rows(300)
    sharded = ShardedIndex(da.from_array(X, (100, 3)), client=client)
    for module in ("fastneighbors.core.memory", "fastneighbors.index.radius_search"):
        monkeypatch.setattr(f"{module}.get_physical_memory", lambda: 1_000_000)
    with pytest.raises(MemoryError, match="Lower k"):
        sharded.query(X, 300)
    with pytest.raises(MemoryError, match=r"About 90,000 rows .* Lower radius"):
        sharded.query_radius(X, np.inf)
    np.testing.assert_equal(sharded.query_radius(X, 0), NeighborIndex(X).query_radius(X, 0))


def test_lost_shards_are_rebuilt(client, kill_workers):
    sharded = ShardedIndex(da.from_array(make_grid_rows(300), (50, 3)), client=client)
    expected = sharded.query(make_grid_rows(20, 1))
    kill_workers(2)
    np.testing.assert_equal(sharded.query(make_grid_rows(20, 1)), expected)


def test_haversine_rejects_longitude_as_first_column(client):
    coordinates = dd.from_pandas(pd.DataFrame({"lon": [0.1, 0.2], "lat": [0.3, 0.4]}), 1)
    with pytest.raises(ValueError, match="latitude first"):
        ShardedIndex(coordinates, "haversine", client=client)


ID_CASES = {
    "positions": None,
    "strings": [f"sku-{number}" for number in range(300, 0, -1)],
    "integers": np.arange(300, dtype=np.uint64)[::-1] + np.uint64(2**64 - 300),
}


def assert_same_results(sharded, single_index, Q):
    allowed = single_index.ids[10:150:7].tolist()  # Most shards have no allowed row.
    np.testing.assert_array_equal(sharded.ids, single_index.ids, strict=True)
    assert (allowed[0] in sharded, "absent" in sharded) == (True, False)
    for queries, options in [(Q, {}), (Q, {"allowed": allowed}), (None, {"allowed": allowed})]:
        np.testing.assert_equal(
            sharded.query(queries, 19, **options), single_index.query(queries, 19, **options)
        )
    for method in ("query_radius", "count_radius"):
        expected = getattr(single_index, method)(Q, 0.5, allowed=allowed)
        np.testing.assert_equal(getattr(sharded, method)(Q, 0.5, allowed=allowed), expected)


@pytest.mark.parametrize(
    ("id_case", "metric"), [("positions", "mahalanobis"), ("strings", "cosine"), ("integers", "euclidean")]
)
def test_ids_and_filters_match_a_single_index_before_and_after_loading(client, tmp_path, id_case, metric):
    X = make_grid_rows(300)
    ids = ID_CASES[id_case]
    lazy_ids = dd.from_pandas(pd.Series(ids), 3) if id_case == "strings" else ids
    single_index = NeighborIndex(X, metric, ids=ids)
    sharded = ShardedIndex(da.from_array(X, (CHUNKS, 2)), metric, client=client, ids=lazy_ids)
    assert_same_results(sharded, single_index, X[::9])
    sharded.save(tmp_path / "index")
    loaded = ShardedIndex.load(tmp_path / "index", client=client)
    assert (repr(loaded), loaded.backends) == (repr(sharded), sharded.backends)
    assert_same_results(loaded, single_index, X[::9])


def test_invalid_ids_are_rejected(client):
    X = da.from_array(make_grid_rows(4), (2, 3))
    with pytest.raises(ValueError, match="duplicate id 'a' at indices 0 and 3"):
        ShardedIndex(X, client=client, ids=list("abca"))
    sharded = ShardedIndex(X, client=client, ids=list("abcd"))
    with pytest.raises(ValueError, match="Id 'e' is not in the index"):
        sharded.query(X, 1, allowed=["a", "e"])
    with pytest.raises(ValueError, match="has 2 allowed rows"):
        sharded.query(X, 3, allowed=["a", "d"])


def test_saving_replaces_the_previous_index_or_leaves_it_intact(client, tmp_path, monkeypatch):
    (tmp_path / "notes.txt").touch()
    ShardedIndex(da.from_array(make_grid_rows(9), (3, 3)), client=client).save(tmp_path)
    old_files = set(tmp_path.iterdir())
    sharded = ShardedIndex(da.from_array(make_grid_rows(4), (2, 3)), client=client)

    def fail_to_save(*arguments):
        raise OSError("The disk is full.")

    with monkeypatch.context() as patch:
        patch.setattr("fastneighbors.index.shard_manifest.save_model", fail_to_save)
        with pytest.raises(OSError, match="disk is full"):
            sharded.save(tmp_path)
    assert set(tmp_path.iterdir()) == old_files
    assert len(ShardedIndex.load(tmp_path, client=client)) == 9

    sharded.save(tmp_path)
    assert {path.name for path in old_files.intersection(tmp_path.iterdir())} == {"notes.txt", "manifest"}
    assert len(ShardedIndex.load(tmp_path, client=client)) == 4


def test_shard_of_another_size_is_rejected(client, tmp_path):
    ShardedIndex(da.from_array(make_grid_rows(5), (3, 3)), client=client).save(tmp_path)
    first_path, second_path = sorted(tmp_path.glob("shard-*"))
    second_path.write_bytes(first_path.read_bytes())
    with pytest.raises(ValueError, match=r"is damaged.*have 2 rows"):
        ShardedIndex.load(tmp_path, client=client)


def test_saving_replaces_a_damaged_manifest_but_no_unrelated_one(client, tmp_path):
    sharded = ShardedIndex(da.from_array(make_grid_rows(4), (2, 3)), client=client)
    manifest_path = tmp_path / "manifest"
    manifest_path.write_text("unrelated")
    with pytest.raises(ValueError, match="does not belong to a ShardedIndex"):
        sharded.save(tmp_path)
    assert (manifest_path.read_text(), list(tmp_path.iterdir())) == ("unrelated", [manifest_path])

    manifest_path.unlink()
    sharded.save(tmp_path)
    manifest_path.write_text("damaged")
    sharded.save(tmp_path)
    assert len(ShardedIndex.load(tmp_path, client=client)) == 4
