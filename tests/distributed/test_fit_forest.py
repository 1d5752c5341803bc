"""`fit_forest` with replicated and with sharded training rows."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone

from tests.serialization.models import (
    make_class_labels,
    make_mixed_table,
    make_numeric_rows,
    make_regression_targets,
)
from trees import (
    DecisionTreeClassifier,
    ExtraTreesClassifier,
    ExtraTreesRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from trees.distributed import fit_forest
from trees.training.tree_collector import TreeCollector


@pytest.fixture
def serialize_forest(tmp_path):
    """Return a function that gives a forest's file contents, which include the out-of-bag results."""

    def serialize_forest(forest):
        forest.save(tmp_path / "forest")
        return (tmp_path / "forest").read_bytes()

    return serialize_forest


@pytest.fixture
def run_before_first_tree(monkeypatch):
    def install_hook(action):
        add_tree = TreeCollector.add_tree

        def add_first_tree(*arguments):
            monkeypatch.undo()
            action()
            add_tree(*arguments)

        monkeypatch.setattr(TreeCollector, "add_tree", add_first_tree)

    return install_hook


def make_sorted_table(n_rows=3000):
    """Sorted by class, so that most partitions have one class, and only some of the categories."""
    rng = np.random.default_rng(n_rows)
    class_indices = np.sort(rng.integers(0, 3, n_rows))
    X = pd.DataFrame(
        {
            "x": class_indices + rng.normal(0, 0.4, n_rows),
            "town": np.array(list("fedcba"))[class_indices + rng.integers(0, 4, n_rows)],
            "late": pd.Series(np.where(class_indices == 2, "yes", None)).where(rng.random(n_rows) < 0.3),
            "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 99, n_rows), "D"),
        }
    )
    return X, pd.Series(np.array(["z", "y", "x"])[class_indices])


@pytest.mark.parametrize(
    ("forest", "y"),
    [
        (
            RandomForestClassifier(20, class_weight="balanced_subsample", random_state=0),
            make_class_labels(300),
        ),
        (RandomForestRegressor(20, random_state=0), make_regression_targets(300)),
        (ExtraTreesRegressor(5, random_state=0), make_regression_targets(300)),
    ],
)
def test_in_memory_data_gives_the_same_forest_as_a_local_fit(client, forest, y, serialize_forest):
    X = make_mixed_table(300)
    weights = np.arange(300) % 4
    local_forest = clone(forest).set_params(warm_start=True)
    cluster_forest = clone(local_forest)
    for n_trees in (forest.n_estimators, forest.n_estimators + 3):
        local_forest.set_params(n_estimators=n_trees).fit(X, y, weights)
        assert (
            fit_forest(cluster_forest.set_params(n_estimators=n_trees), X, y, weights, client=client)
            is cluster_forest
        )
        assert serialize_forest(cluster_forest) == serialize_forest(local_forest)
    assert set(vars(cluster_forest)) == set(vars(local_forest))


def test_small_collection_gives_the_same_forest_as_a_local_fit(client, serialize_forest):
    X, y = make_sorted_table()
    forest = RandomForestClassifier(6, random_state=0)
    cluster_forest = fit_forest(clone(forest), dd.from_pandas(X, 5), dd.from_pandas(y, 3), client=client)
    assert serialize_forest(cluster_forest) == serialize_forest(forest.fit(X, y))


def test_sorted_partitions_give_representative_shards_with_one_schema(client, tmp_path):
    X, y = make_sorted_table()
    new_X, new_y = make_sorted_table(2000)
    local_forest = RandomForestClassifier(30, min_samples_leaf=5, random_state=0).fit(X, y)
    lazy_X = dd.from_pandas(X, 7)
    forest = fit_forest(clone(local_forest), lazy_X, dd.from_pandas(y, 4), client=client, max_rows=600)
    assert forest._schema == local_forest._schema
    assert forest.classes_.tolist() == ["x", "y", "z"]
    for tree in forest:
        assert tree.tree_.weighted_n_node_samples[0] == 570  # Five shards, after 5% is held out.
        np.testing.assert_allclose(tree.tree_.value[0, 0], 1 / 3, atol=0.12)
    assert forest.score(new_X, new_y) > local_forest.score(new_X, new_y) - 0.02
    assert forest.oob_score_ == pytest.approx(forest.score(new_X, new_y), abs=0.07)
    assert forest.feature_importances_.argmax() == 0
    assert not hasattr(forest, "estimators_samples_")
    forest.save(tmp_path / "forest")
    lazy = RandomForestClassifier.load(tmp_path / "forest").predict_proba(lazy_X)
    np.testing.assert_array_equal(lazy.compute(scheduler=client), forest.predict_proba(X))


def test_every_row_is_in_exactly_one_shard(client):
    X = da.from_array(np.arange(200.0).reshape(100, 2), chunks=((3, 0, 60, 1, 36), 1))
    forest = RandomForestRegressor(3, bootstrap=False, random_state=0)
    fit_forest(forest, X, np.arange(100.0), client=client, max_rows=34)
    shard_targets = [tree.tree_.value[tree.tree_.children_left < 0].ravel() for tree in forest]
    assert sorted(map(len, shard_targets)) == [33, 33, 34]
    np.testing.assert_array_equal(np.sort(np.concatenate(shard_targets)), np.arange(100))


def test_sharded_fit_respects_weights_and_calibrates_intervals(client):
    rng = np.random.default_rng(0)
    X = rng.random((8000, 2))
    noise = rng.normal(0, 0.1, 8000)
    y = X[:, 0] + noise
    weights = np.arange(8000) % 2 * (np.arange(8000) > 2000)
    lazy = [da.from_array(data, 1500) for data in (X, np.where(weights, y, 1e6), weights)]
    forest = fit_forest(RandomForestRegressor(24, random_state=0), *lazy, client=client, max_rows=2000)
    low, high = forest.predict_interval(X[::2], 0.8)
    assert high.max() < 2
    assert np.mean((low <= y[::2]) & (y[::2] <= high)) == pytest.approx(0.8, abs=0.08)


def test_duplicates_in_a_shard_do_not_validate_the_holdout(client):
    rng = np.random.default_rng(0)
    X = da.from_array(np.tile(rng.random((2000, 3)), (3, 1)), 1500)
    y = np.tile(rng.standard_normal(2000), 3)
    forest = fit_forest(RandomForestRegressor(12, random_state=0), X, y, client=client, max_rows=3000)
    assert forest.oob_score_ < 0


def test_groups_work_unless_the_rows_are_sharded(client, serialize_forest):
    X = make_numeric_rows(90)
    y = make_regression_targets(90)
    groups = np.arange(90) // 3
    expected = RandomForestRegressor(20, oob_score="neg_mean_absolute_error", random_state=0)
    lazy_X = da.from_array(X, 30)
    forest = fit_forest(clone(expected), lazy_X, y, groups=da.from_array(groups, 40), client=client)
    assert serialize_forest(forest) == serialize_forest(expected.fit(X, y, groups=groups))
    with pytest.raises(ValueError, match="groups needs all 90 rows on each worker"):
        fit_forest(forest, lazy_X, y, groups=groups, client=client, max_rows=50)


def test_invalid_input_raises_and_leaves_the_forest_unchanged(client):
    X = da.from_array(make_numeric_rows(90), 30)
    y = make_regression_targets(90)
    forest = RandomForestRegressor(2)
    with pytest.raises(ValueError, match="forest must be a random forest"):
        fit_forest(DecisionTreeClassifier(), X, y, client=client)
    with pytest.raises(ValueError, match="90 rows but y has 80"):
        fit_forest(forest, X, y[:80], client=client)
    with pytest.raises(ValueError, match="no rows"):
        fit_forest(forest, X[:0], y[:0], client=client)
    with pytest.raises(ValueError, match="infinite value"):
        fit_forest(forest, da.where(X > 9, np.inf, X), y, client=client, max_rows=40)
    assert vars(forest) == vars(RandomForestRegressor(2))


def test_fit_recovers_from_the_loss_of_all_workers(
    client, kill_workers, run_before_first_tree, serialize_forest
):
    local_forest = RandomForestClassifier(40, random_state=0).fit(
        make_mixed_table(300), make_class_labels(300)
    )
    run_before_first_tree(lambda: kill_workers(2))
    assert serialize_forest(
        fit_forest(clone(local_forest), make_mixed_table(300), make_class_labels(300), client=client)
    ) == serialize_forest(local_forest)


def test_sharded_fit_recovers_from_the_loss_of_a_shard(
    client, kill_workers, run_before_first_tree, serialize_forest
):
    X, y = (dd.from_pandas(data, 4) for data in make_sorted_table())
    undisturbed_forest = fit_forest(
        RandomForestClassifier(24, random_state=0), X, y, client=client, max_rows=1000
    )
    run_before_first_tree(lambda: kill_workers(1))
    assert serialize_forest(
        fit_forest(clone(undisturbed_forest), X, y, client=client, max_rows=1000)
    ) == serialize_forest(undisturbed_forest)


def test_shards_keep_weights_booleans_and_all_missing_columns(client):
    rows = pd.DataFrame({"flag": np.arange(200) % 2 > 0, "blank": np.nan})
    forest = ExtraTreesClassifier(2, random_state=0)
    fit_forest(forest, dd.from_pandas(rows, 4), rows.flag, np.full(200, 10.0), client=client, max_rows=100)
    assert all("flag = " in str(rule) and "100% in" in str(rule) for rule in forest[0].rules())
    assert_array_equal(forest.predict(rows.assign(blank="text")), rows.flag)
