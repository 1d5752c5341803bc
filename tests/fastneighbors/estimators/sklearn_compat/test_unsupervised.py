"""NearestNeighbors and KNeighborsTransformer against scikit-learn."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context
from sklearn.cluster import DBSCAN
from sklearn.manifold import TSNE, Isomap
from sklearn.pipeline import make_pipeline

from fastneighbors import KNeighborsTransformer, NearestNeighbors
from tests import naive
from tests.checks import assert_nearest
from tests.fastneighbors.estimators.sklearn_compat.pairs import Q, X, make_estimator_pair


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"p": 1},
        {"p": 3, "algorithm": "ball_tree"},
        *({"metric": name} for name in ("cityblock", "chebyshev", "cosine", "haversine", "l2")),
        {"metric": "mahalanobis", "metric_params": {"VI": [[2.0, 1.0], [1.0, 3.0]]}, "algorithm": "brute"},
        {"metric": "mahalanobis", "metric_params": {"V": np.cov(X.T)}, "algorithm": "ball_tree"},
    ],
    ids=str,
)
@pytest.mark.parametrize("queries", [Q, None], ids=["new rows", "training rows"])
def test_neighbors_and_graphs_match_scikit_learn(params, queries):
    model, reference = make_estimator_pair("NearestNeighbors", radius=0.2, **params)
    model.fit(X)
    reference.fit(X)
    for actual, expected in zip(model.kneighbors(queries), reference.kneighbors(queries), strict=True):
        assert_allclose(actual, expected, atol=1e-12)
    expected_results = reference.radius_neighbors(queries, sort_results=True)
    for actual, expected in zip(model.radius_neighbors(queries), expected_results, strict=True):
        assert actual.dtype == expected.dtype
        assert actual.shape == expected.shape
        assert_allclose(np.concatenate(actual), np.concatenate(expected), atol=1e-12)
    for method in ("kneighbors_graph", "radius_neighbors_graph"):
        for mode in ("connectivity", "distance"):
            actual = getattr(model, method)(queries, mode=mode)
            expected = getattr(reference, method)(queries, mode=mode)
            assert type(actual) is type(expected)
            assert_allclose(actual.toarray(), expected.toarray(), atol=1e-12)


def test_graph_type_follows_the_sparse_interface_setting():
    with config_context(sparse_interface="sparray"):
        assert isinstance(KNeighborsTransformer().fit_transform(X), scipy.sparse.csr_array)


@pytest.mark.parametrize(
    "consumer",
    [
        DBSCAN(0.07, metric="precomputed"),
        Isomap(n_neighbors=10, metric="precomputed", eigen_solver="dense"),
        TSNE(perplexity=5, metric="precomputed", init="random", max_iter=250, random_state=0),
    ],
    ids=lambda consumer: type(consumer).__name__,
)
def test_graph_works_as_precomputed_input_in_a_pipeline(consumer):
    transformer, reference = make_estimator_pair("KNeighborsTransformer", n_neighbors=20)
    method = "fit_predict" if isinstance(consumer, DBSCAN) else "fit_transform"
    actual = getattr(make_pipeline(transformer, consumer), method)(X)
    expected = getattr(make_pipeline(reference, consumer), method)(X)
    assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("metric", ["cosine", "euclidean", "manhattan"])
def test_sparse_rows_match_the_naive_reference(metric, monkeypatch):
    monkeypatch.setattr("fastneighbors.index.sparse_index._SECONDS_PER_PAIR", 1.0)  # Use all threads.
    values, uniform = np.random.default_rng(0).random((2, 150, 60))
    rows = values * (uniform < 0.04)
    # Add two duplicates, a near duplicate and an empty row.
    rows[:3] = [rows[9], rows[9] + 1e-9 * rows[10], rows[9]]
    rows[3] = 0
    model = NearestNeighbors(n_neighbors=12, metric=metric).fit(scipy.sparse.csc_matrix(rows))
    for queries, dense_queries in [
        (None, None),
        (rows[:40], rows[:40]),
        (scipy.sparse.coo_array(rows), rows),
    ]:
        all_distances = naive.compute_eligible_distances(rows, dense_queries, metric)
        distances, ids = model.kneighbors(queries)
        assert_nearest((distances, ids), all_distances, 12, 1e-10, 1e-15 * (metric == "cosine"))
        assert (np.diff(ids)[np.diff(distances) == 0] > 0).all()
        assert_array_equal(model.radius_neighbors_graph(queries, 0.8).toarray(), all_distances <= 0.8)
    rows[77, 5] = np.nan
    with pytest.raises(ValueError, match="row 77, column 5"):
        model.fit(scipy.sparse.csr_array(rows))


def test_wide_sparse_rows_are_never_made_dense():
    rows = scipy.sparse.eye_array(2000, 5_000_000, format="csr")
    assert NearestNeighbors(metric="cosine").fit(rows).kneighbors(rows[7:8])[1].tolist() == [[7, 0, 1, 2, 3]]
    with pytest.raises(ValueError, match="limited to"):
        NearestNeighbors(metric="manhattan").fit(rows)
