"""The aggregation of the neighbors' targets into predictions."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import r2_score

from fastneighbors import KNNClassifier, KNNRegressor
from tests.fastneighbors.estimators.references import predict_naively
from tests.samples import DISTRIBUTIONS, distribution_names, generators


@given(
    rng=generators,
    kind=distribution_names,
    k=st.integers(1, 20),
    weights=st.sampled_from(["uniform", "distance"]),
)
def test_predictions_match_the_naive_reference(rng, kind, k, weights):
    rows = DISTRIBUTIONS[kind](rng, (80, 3))
    X = rows[:60]
    Q = rows[50:]
    labels = rng.permutation(60) % 4
    values = rng.standard_normal(60)

    classifier = KNNClassifier(k, weights=weights, scale=None).fit(X, labels)
    probabilities = classifier.predict_proba(Q)
    assert_allclose(probabilities, predict_naively(X, Q, np.eye(4)[labels], k, weights), atol=1e-12)
    assert_array_equal(classifier.predict(Q), probabilities.argmax(axis=1))

    regressor = KNNRegressor(k, weights=weights, scale=None).fit(X, values)
    assert_allclose(regressor.predict(Q), predict_naively(X, Q, values, k, weights), atol=1e-12)
    expected_score = r2_score(values, predict_naively(X, None, values, k, weights))
    assert regressor.validation_score_ == pytest.approx(expected_score)


def test_neighbors_at_distance_zero_divide_the_whole_vote():
    assert KNNRegressor(3, weights="distance").fit([[0], [0], [1]], [2, 4, 100]).predict([[0]]) == [3]


@pytest.mark.parametrize("weights", ["uniform", "distance"])
def test_first_class_wins_a_tie(weights):
    model = KNNClassifier(2, weights=weights, scale=None).fit([[-1], [1], [50]], [2, 0, 1])
    assert model.predict_proba([[0]]).tolist() == [[0.5, 0, 0.5]]
    assert model.predict([[0]]) == [0]


def test_outputs_are_predicted_independently():
    X = np.random.default_rng(0).random((200, 2))
    y = pd.DataFrame({"side": np.where(X[:, 0] > 0.5, "right", "left"), "band": (3 * X[:, 1]).astype(int)})
    Q = X + 0.1
    multi_output_model = KNNClassifier(5, "distance", None).fit(X, y)
    for output, name in enumerate(y):
        single_output_model = KNNClassifier(5, "distance", None).fit(X, y[name])
        assert_array_equal(multi_output_model.predict(Q)[:, output], single_output_model.predict(Q))
        assert_array_equal(multi_output_model.predict_proba(Q)[output], single_output_model.predict_proba(Q))
    assert KNNRegressor().fit(X, X * [1, 1e6]).validation_score_ > 0.98


def test_callable_weights_match_the_named_weighting():
    X = np.arange(9.0)[:, None]
    y = np.arange(9.0) ** 2
    model = KNNRegressor(3, lambda distances: 1 / distances).fit(X, y)
    reference = KNNRegressor(3, "distance").fit(X, y)
    assert_allclose(model.predict([[2], [2.3]]), reference.predict([[2], [2.3]]))


def test_negative_weights_are_rejected():
    with pytest.raises(ValueError, match="weights returned -"):
        KNNRegressor(weights=np.negative).fit(np.arange(9.0)[:, None], np.arange(9.0) ** 2)


def test_nearest_neighbor_decides_if_all_weights_underflow():
    model = KNNRegressor(2, lambda distances: np.exp(-(distances**2)), None).fit([[0], [100]], [1, 2])
    assert model.predict([[60]]) == [2]
