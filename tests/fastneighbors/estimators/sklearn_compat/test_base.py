"""The parameters and conventions that all replacements for scikit-learn's estimators share."""

import numpy as np
import pytest
from sklearn.utils import get_tags
from sklearn.utils.estimator_checks import parametrize_with_checks

import fastneighbors
from fastneighbors import NearestNeighbors
from tests.fastneighbors.estimators.sklearn_compat.pairs import X, make_estimator_pair

NAMES = ["NearestNeighbors", "KNeighborsTransformer", "KNeighborsClassifier", "KNeighborsRegressor"]


@parametrize_with_checks([getattr(fastneighbors, name)() for name in NAMES])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("name", NAMES)
def test_parameters_are_those_of_scikit_learn_plus_backend_and_recall(name):
    model, reference = make_estimator_pair(name)
    assert model.get_params() == reference.get_params() | {"backend": "auto", "recall": None}


@pytest.mark.parametrize("name", NAMES)
def test_tags_equal_those_of_scikit_learn(name):
    model, reference = make_estimator_pair(name)
    assert get_tags(model) == get_tags(reference)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"metric": "jaccard"}, "'euclidean', 'manhattan', .*'haversine'"),
        ({"metric": lambda a, b: 0}, "'euclidean', 'manhattan'"),
        ({"metric_params": {"w": [1, 2]}}, "metric_params has 'w'"),
        ({"p": 0}, "p must be"),
        ({"metric": "mahalanobis", "metric_params": {"V": np.eye(3)}}, r"shape \(3, 3\)"),
        ({"metric": "mahalanobis", "metric_params": {"V": [[1, 2], [2, 1]]}}, "positive semi-definite"),
    ],
)
def test_invalid_parameter_is_rejected(params, message):
    with pytest.raises(ValueError, match=message):
        NearestNeighbors(**params).fit(X)


def test_backend_is_selected_at_fit_and_unchanged_by_queries_and_save(tmp_path):
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((20_000, 2)) @ rng.standard_normal((2, 24))
    model = NearestNeighbors().fit(rows)
    assert model._index.backend_name == "kdtree"
    snapshot = model._index.snapshot
    model.kneighbors(rows[:2000])
    model.save(tmp_path / "model")
    assert model._index.snapshot is snapshot
