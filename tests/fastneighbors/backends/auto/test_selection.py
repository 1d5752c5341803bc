"""The backend that `backend="auto"` selects for data of different intrinsic dimensions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastneighbors import KNeighborsRegressor, NearestNeighbors, NeighborIndex
from tests import naive


def make_clusters(cluster_std):
    """Return 9,000 rows of 40 columns around 300 standard normal centers."""
    rng = np.random.default_rng(0)
    centers = rng.standard_normal((300, 40))
    return centers[rng.integers(300, size=9000)] + cluster_std * rng.standard_normal((9000, 40))


def test_selection_follows_intrinsic_dimension_not_column_count():
    rng = np.random.default_rng(0)
    noise = rng.standard_normal((100_000, 24))
    assert NeighborIndex(noise).backend == "brute"
    assert NeighborIndex(noise[:, :2] @ rng.standard_normal((2, 24))).backend == "kdtree"
    assert NeighborIndex(noise[:, :3]).backend == "kdtree"


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
@pytest.mark.parametrize("order_labels", [np.asarray, np.sort])
def test_tree_is_selected_for_small_clusters_in_many_columns(metric, order_labels):
    rng = np.random.default_rng(0)
    X = rng.random((300, 24))[order_labels(rng.integers(300, size=6000))] + 0.01 * rng.standard_normal(
        (6000, 24)
    )
    assert NeighborIndex(X, metric).backend == "kdtree"


@pytest.mark.parametrize(("cluster_std", "backend"), [(0.0, "kdtree"), (0.01, "kdtree"), (0.5, "brute")])
def test_selection_detects_clusters_that_the_samples_miss(cluster_std, backend):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((25_000, 20))[rng.integers(25_000, size=500_000)]
    X += cluster_std * rng.standard_normal(X.shape)
    index = NeighborIndex(X)
    assert index.backend == backend
    assert_array_equal(index.query(X[:1])[1][0], np.square(X - X[0]).sum(axis=1).argsort(kind="stable")[:10])


def test_tree_is_selected_when_the_largest_sample_has_few_rows_per_cluster():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((8000, 64))[rng.integers(8000, size=200_000)]
    assert NeighborIndex(X + 0.02 * rng.standard_normal(X.shape)).backend == "kdtree"


@pytest.mark.parametrize(("cluster_std", "backend"), [(0.01, "kdtree"), (10.0, "brute")])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_estimator_selects_the_same_backend_as_the_index(cluster_std, backend, metric):
    X = make_clusters(cluster_std)
    model = NearestNeighbors(metric=metric).fit(X)
    assert model._index.backend_name == NeighborIndex(X, metric).backend == backend
    assert_allclose(model.kneighbors(X[:20])[0], naive.find_neighbors(X, X[:20], 5, metric)[0], atol=1e-12)


def test_estimator_selects_again_on_refit_and_saves_the_selection(tmp_path):
    diffuse_rows = make_clusters(10.0)
    X = make_clusters(0.01)
    y = diffuse_rows[:, 0]
    model = KNeighborsRegressor().fit(diffuse_rows, y).fit(X, y)
    model.save(tmp_path / "model")
    loaded = KNeighborsRegressor.load(tmp_path / "model")
    assert loaded._index.backend_name == "kdtree"
    assert_array_equal(loaded.predict(X[:9]), model.predict(X[:9]))


def test_estimator_keeps_an_explicit_backend():
    model = NearestNeighbors(backend="brute").fit(make_clusters(0.01))
    model.kneighbors()
    assert model._index.backend_name == "brute"
