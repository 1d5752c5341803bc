"""Clusters whose workers start on demand or join during a fit."""

import time

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone

from fastneighbors import NeighborIndex
from fastneighbors.distributed import ShardedIndex
from tests.distributed.local_cluster import open_local_client
from tests.serialization.models import make_numeric_rows, make_regression_targets
from trees import RandomForestRegressor
from trees.distributed import fit_forest, scheduler


@pytest.fixture
def empty_client():
    """Workers are threads of this process, so they start quickly and see monkeypatches."""
    with open_local_client(
        0, is_default=False, processes=False, protocol="tcp://", silence_logs=50
    ) as client:
        yield client


@pytest.fixture
def used_workers(monkeypatch):
    """Record the workers that grow trees, and slow the first one until there is a second."""
    from distributed import get_worker

    addresses = set()
    get_trainer = scheduler.WorkerDataset.get_trainer

    def record_worker(dataset):
        addresses.add(get_worker().address)
        if len(addresses) == 1:
            time.sleep(1)
        return get_trainer(dataset)

    monkeypatch.setattr(scheduler.WorkerDataset, "get_trainer", record_worker)
    return addresses


def test_adaptive_cluster_scales_from_zero_with_the_load(empty_client, used_workers):
    empty_client.cluster.adapt(minimum=0, maximum=2, interval="50ms", target_duration="1s")
    expected = RandomForestRegressor(16, random_state=0).fit(
        make_numeric_rows(300), make_regression_targets(300)
    )
    forest = fit_forest(
        clone(expected), make_numeric_rows(300), make_regression_targets(300), client=empty_client
    )
    assert_array_equal(forest.predict(make_numeric_rows(50)), expected.predict(make_numeric_rows(50)))
    assert len(used_workers) == 2


def test_sharded_fit_uses_a_worker_that_joins_during_a_round(empty_client, used_workers, monkeypatch):
    train_shards = scheduler.train_shards
    n_workers_used = []

    def add_worker_and_train_shards(*arguments):
        empty_client.cluster.scale(2)
        empty_client.wait_for_workers(2, 60)
        train_shards(*arguments)
        n_workers_used.append(len(used_workers))

    empty_client.cluster.scale(1)
    monkeypatch.setattr("trees.distributed.sharded_fit.train_shards", add_worker_and_train_shards)
    arguments = da.from_array(make_numeric_rows(300), 100), make_regression_targets(300)
    forest = RandomForestRegressor(24, random_state=0)
    first = fit_forest(clone(forest), *arguments, client=empty_client, max_rows=100)
    assert n_workers_used == [2, 2]  # Three shards take two rounds, not three.
    second = fit_forest(clone(forest), *arguments, client=empty_client, max_rows=100)
    assert_array_equal(first.predict(make_numeric_rows(50)), second.predict(make_numeric_rows(50)))


def test_collections_work_on_an_adaptive_cluster_without_workers(empty_client):
    empty_client.cluster.adapt(minimum=0, maximum=2, interval="50ms")
    rows = make_numeric_rows(300)
    collection = da.from_array(rows, 100)
    forest = fit_forest(
        RandomForestRegressor(6), collection, make_regression_targets(300), client=empty_client, max_rows=100
    )
    assert len(forest.estimators_) == 6
    deadline = time.monotonic() + 60
    while empty_client.nthreads():
        assert time.monotonic() < deadline, "The cluster did not scale back to zero."
        time.sleep(0.05)
    index = ShardedIndex(collection, client=empty_client)
    np.testing.assert_equal(index.query(rows[:9], 3), NeighborIndex(rows).query(rows[:9], 3))


def test_cluster_that_starts_no_workers_raises_with_a_remedy(empty_client, monkeypatch):
    monkeypatch.setattr(scheduler, "_WORKER_TIMEOUT_SECONDS", 0.2)
    with pytest.raises(TimeoutError, match=r"cluster\.scale"):
        fit_forest(
            RandomForestRegressor(2), make_numeric_rows(50), make_regression_targets(50), client=empty_client
        )
    empty_client.cluster.scale(1)
    assert (
        len(
            fit_forest(
                RandomForestRegressor(2),
                make_numeric_rows(50),
                make_regression_targets(50),
                client=empty_client,
            )
        )
        == 2
    )
