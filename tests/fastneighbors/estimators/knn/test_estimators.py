"""The parameters and methods of KNNClassifier and KNNRegressor."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import neighbors
from sklearn.utils import get_tags

from fastneighbors import KNNClassifier, KNNRegressor
from tests import naive


def test_kneighbors_without_queries_excludes_each_row_itself():
    X = np.random.default_rng(0).random((30, 2))
    model = KNNRegressor(4, scale=None).fit(X, X[:, 0])
    assert_array_equal(model.kneighbors(), naive.find_neighbors(X, None, 4))
    assert_array_equal(model.kneighbors(X, 2, return_distance=False), naive.find_neighbors(X, X, 2)[1])


def test_second_fit_discards_the_cached_validation_score():
    X = np.arange(20.0)[:, None]
    model = KNNClassifier(1, weights="uniform", scale=None)
    assert model.fit(X, X[:, 0] > 100).validation_score_ == 1
    assert model.fit(X, np.arange(20) % 2).validation_score_ == 0


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"n_neighbors": 11}, "n_neighbors must be between 1 and 10, got 11"),
        ({"n_neighbors": 0}, "n_neighbors must be between 1 and 10, got 0"),
        ({"n_neighbors": "best"}, "n_neighbors must be"),
        ({"weights": "rank"}, "weights must be"),
        ({"scale": True}, "scale must be"),
        ({"scale": "standard", "metric": "haversine"}, "scale must be 'auto' or None"),
    ],
)
def test_invalid_parameter_is_rejected(params, message):
    with pytest.raises(ValueError, match=message):
        KNNClassifier(**params).fit(np.eye(10), np.arange(10) % 2)


@pytest.mark.parametrize("metric", ["cosine", "haversine", "mahalanobis", "inner_product"])
def test_auto_does_not_scale_columns_for_scale_sensitive_metrics(metric):
    X = np.random.default_rng(0).uniform(-1, 1, (300, 2)) * [1, 3]
    model = KNNClassifier(metric=metric).fit(X, X[:, 0] > 0)
    assert model.scale_ is None
    assert metric != "inner_product" or model.weights_ == "uniform"
    assert_allclose(model.kneighbors(X[:9], 4)[0], naive.find_neighbors(X, X[:9], 4, metric)[0], atol=1e-9)


def test_explanation_reflects_sample_and_class_weights_and_omits_rows_of_weight_zero():
    model = KNNClassifier(2, "uniform", None, class_weight={"a": 1, "b": 1, "<b>": 2})
    model.fit([[0], [1], [2], [9]], ["a", "b", "<b>", "a"], sample_weight=[1, 0, 1.5, 1])
    explanation = model.explain([[0.9]])
    assert explanation.rows.tolist() == [[0, 2]]
    assert explanation.labels.tolist() == [["a", "<b>"]]
    assert explanation.shares.tolist() == [[0.25, 0.75]]
    assert_allclose(explanation.distances, [[0.9, 1.1]])
    assert explanation.predictions == model.predict([[0.9]]) == ["<b>"]
    assert "75.0%" in repr(explanation)
    assert "<b>" not in explanation._repr_html_()
    assert explanation.to_pandas()["row"].tolist() == [0, 2]


@pytest.mark.parametrize(
    ("model", "reference"),
    [(KNNClassifier(), neighbors.KNeighborsClassifier()), (KNNRegressor(), neighbors.KNeighborsRegressor())],
    ids=repr,
)
def test_knn_tags_differ_from_scikit_learn_only_in_allowing_nan(model, reference):
    expected = get_tags(reference)
    expected.input_tags.allow_nan = True
    assert get_tags(model) == expected
