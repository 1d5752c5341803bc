"""KNeighborsClassifier and KNeighborsRegressor against scikit-learn."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

from fastneighbors import KNeighborsClassifier
from tests.fastneighbors.estimators.sklearn_compat.pairs import Q, X, make_estimator_pair


@pytest.mark.parametrize("weights", ["uniform", "distance", lambda distances: np.exp(-distances)])
@pytest.mark.parametrize("outputs", [0, [0], [0, 1]], ids=str)
@pytest.mark.parametrize("convert", [np.array, scipy.sparse.csr_matrix])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.DataConversionWarning")
def test_predictions_match_scikit_learn(weights, outputs, convert):
    values = np.random.default_rng(1).random((200, 2))[:, outputs]
    cases = [
        ("KNeighborsRegressor", values, ["predict"]),
        ("KNeighborsClassifier", (3 * values).astype(int), ["predict", "predict_proba"]),
    ]
    for name, y, methods in cases:
        model, reference = make_estimator_pair(name, n_neighbors=4, weights=weights)
        model.fit(convert(X), y)
        reference.fit(convert(X), y)
        for method in methods:
            for queries in (convert(Q), None):
                expected = getattr(reference, method)(queries)
                assert_allclose(getattr(model, method)(queries), expected, strict=True)


def test_distance_weights_are_rejected_for_inner_products_after_the_fit():
    model = KNeighborsClassifier(1, metric="inner_product").fit(np.eye(2), [0, 1])
    with pytest.raises(ValueError, match="not distances"):
        model.set_params(weights="distance").predict(np.eye(2))
