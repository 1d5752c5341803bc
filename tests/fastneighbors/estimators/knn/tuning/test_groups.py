"""KNN never validates a row on its own group."""

import uuid

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_array_equal
from sklearn.model_selection import GroupKFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fastneighbors import KNNClassifier, KNNRegressor
from fastneighbors.estimators.knn.tuning import groups as groups_module
from fastneighbors.estimators.knn.tuning.groups import find_validation_neighbors, select_learning_rows

FIXED_SETTINGS = {"n_neighbors": 1, "weights": "uniform", "scale": None}


def make_near_copies(group_count=300, copy_count=3):
    """Return near copies of random rows, a random label for each group, and the groups."""
    rng = np.random.default_rng(0)
    groups = np.tile(np.arange(group_count), copy_count)
    X = rng.standard_normal((group_count, 4))[groups] + 1e-3 * rng.standard_normal((len(groups), 4))
    return X, rng.integers(2, size=group_count)[groups], groups


@pytest.mark.parametrize("settings", [{}, FIXED_SETTINGS, {"scale": "relevance"}], ids=str)
def test_random_group_labels_score_at_chance(settings):
    X, y, groups = make_near_copies()
    assert KNNClassifier(**settings).fit(X, y).validation_score_ > 0.95
    weights = np.arange(len(y)) % 7
    model = KNNClassifier(**settings).fit(X, y, weights, groups=groups)
    assert model.validation_score_ == pytest.approx(0.5, abs=0.1)
    assert KNNRegressor(**settings).fit(X, y, groups=groups.astype(str)).validation_score_ < 0.05


@pytest.mark.parametrize("k", [5, 10_000])
def test_neighbors_are_the_nearest_rows_of_other_groups(k):
    rng = np.random.default_rng(0)
    groups = rng.permutation(np.repeat(np.arange(6), [1, 2, 40, 256, 257, 400]))
    X = rng.standard_normal((len(groups), 3)) + groups[:, None]
    index = KNNRegressor(**FIXED_SETTINGS).fit(X, groups)._state.index
    rows = rng.permutation(len(X))[:500]
    distances = np.linalg.norm(X[rows, None] - X, axis=2)
    distances[groups[rows, None] == groups] = np.inf
    expected = distances.argsort(axis=1)[:, : min(k, len(X) - 400)]
    assert_array_equal(find_validation_neighbors(index, rows, k, groups, 1).ids, expected)


def test_many_large_groups_share_masks(monkeypatch):
    monkeypatch.setattr(groups_module, "_MAX_SMALL_GROUP_ROWS", 2)
    X, y, groups = make_near_copies()
    index = KNNRegressor(**FIXED_SETTINGS).fit(X, y)._state.index
    neighbors = find_validation_neighbors(index, np.arange(len(X)), 10_000, groups, 1)
    assert neighbors.k > 0.98 * len(X)
    assert (groups[neighbors.ids] != groups[:, None]).all()


def test_relevance_is_learned_from_a_few_large_groups():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((3000, 8))
    model = KNNClassifier().fit(X, X[:, 0] > 0, groups=np.arange(3000) % 3)
    assert model.scale_ == "relevance"
    assert model.validation_score_ > 0.97


def test_learning_rows_are_the_first_of_each_group():
    groups = np.array([5, 2] * 20 + [7, 7])
    rows = np.arange(42)[::-1]
    assert select_learning_rows(rows, groups, are_duplicates=True).tolist() == [41, 39, 38]
    assert select_learning_rows(rows, groups, are_duplicates=False).tolist() == [41, 39, 38, 37, 36]


@pytest.mark.parametrize("settings", [{}, FIXED_SETTINGS], ids=str)
def test_groups_span_batches_and_files(settings, tmp_path):
    X, y, groups = make_near_copies()
    labels = np.array([uuid.UUID(int=group) for group in groups.tolist()])
    model = KNNClassifier(**settings)
    for batch in np.split(np.arange(len(y)), 3):
        weights = np.arange(len(batch)) != batch[0] // 100
        model.partial_fit(X[batch], y[batch], sample_weight=weights, groups=labels[batch])
        model.save(tmp_path / "model")
        model = KNNClassifier.load(tmp_path / "model")
    assert model.validation_score_ == pytest.approx(0.5, abs=0.1)
    with pytest.raises(ValueError, match="earlier rows have groups"):
        model.partial_fit(X, y)
    with pytest.raises(ValueError, match="earlier rows have no groups"):
        KNNClassifier(**settings).fit(X, y).partial_fit(X, y, groups=groups)


def test_stream_may_start_with_one_group():
    X = np.random.default_rng(0).standard_normal((400, 2))
    y = X[:, 0] > 0
    model = KNNClassifier().partial_fit(X[:100], y[:100], groups=np.zeros(100))
    assert np.isnan(model.validation_score_)
    assert model.partial_fit(X[100:], y[100:], groups=np.ones(300, int)).validation_score_ > 0.9
    with pytest.raises(ValueError, match="at least 2 groups"):
        model.fit(X, y, groups=np.zeros(400))


def test_metadata_routing_passes_groups_through_a_pipeline():
    X, y, groups = make_near_copies()
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(StandardScaler(), KNNClassifier(**FIXED_SETTINGS))
        result = cross_validate(
            pipeline, X, y, cv=GroupKFold(2), params={"groups": groups}, return_estimator=True
        )
    assert max(model[-1].validation_score_ for model in result["estimator"]) < 0.65
