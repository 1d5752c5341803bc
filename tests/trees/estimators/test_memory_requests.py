"""A request that cannot fit in memory raises at once, with its size and the parameter to lower."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fastneighbors.core import memory
from trees import (
    DecisionTreeRegressor,
    ExtraTreesRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
    permutation_importance,
)

X = np.random.default_rng(0).random((2000, 3))
y = X[:, 0]
LABELS = np.arange(2000) % 100
HUGE_INTEGERS = [2**40, np.int64(2**63 - 1), 2**63, 10**400]
parametrize_huge_integer = pytest.mark.parametrize(
    "value", HUGE_INTEGERS, ids=["2**40", "int64", "2**63", "10**400"]
)


@pytest.fixture
def limit_memory(monkeypatch):
    return lambda byte_count: monkeypatch.setattr(memory, "get_physical_memory", lambda: byte_count)


@parametrize_huge_integer
@pytest.mark.parametrize("forest_class", [RandomForestClassifier, ExtraTreesRegressor])
@pytest.mark.parametrize("name", ["n_estimators", "max_samples"])
def test_huge_count_names_the_parameter(forest_class, name, value):
    forest = forest_class(bootstrap=True, **{name: value})
    with pytest.raises(ValueError, match=f"{value:,} .*Lower {name}"):
        forest.fit(X, LABELS)
    assert not hasattr(forest, "n_features_in_")


@pytest.mark.parametrize("value", [1e30, 1e308, np.float32(1e38), np.inf])
def test_huge_fraction_names_max_samples(value):
    with pytest.raises(ValueError, match="Lower max_samples"):
        RandomForestRegressor(max_samples=value).fit(X, y, np.full(len(X), 2.0))


@parametrize_huge_integer
@pytest.mark.parametrize("name", ["max_depth", "max_leaf_nodes", "max_features"])
def test_huge_upper_limit_has_no_effect(name, value):
    assert_array_equal(DecisionTreeRegressor(**{name: value}).fit(X[:50], y[:50]).predict(X[:50]), y[:50])


@parametrize_huge_integer
@pytest.mark.parametrize("name", ["min_samples_leaf", "min_samples_split"])
def test_huge_lower_limit_gives_one_leaf(name, value):
    assert RandomForestRegressor(1, **{name: value}).fit(X, y)[0].get_n_leaves() == 1


def test_forest_size_is_estimated_from_the_first_tree(limit_memory):
    limit_memory(10**6)
    RandomForestClassifier(100, max_depth=1, oob_score=False).fit(X, LABELS)
    with pytest.raises(MemoryError, match=r"100 trees .* GB .*Lower n_estimators"):
        RandomForestClassifier(100, oob_score=False).fit(X, LABELS)


@parametrize_huge_integer
def test_huge_n_repeats_names_the_parameter(value):
    with pytest.raises(MemoryError, match="Lower n_repeats"):
        permutation_importance(RandomForestRegressor(1).fit(X, y), X, y, n_repeats=value)


def test_large_results_name_their_size(limit_memory):
    classifier = RandomForestClassifier(10, random_state=0).fit(X, LABELS)
    regressor = RandomForestRegressor(10, random_state=0).fit(X, y)
    limit_memory(50_000)
    for request in (
        lambda: classifier.oob_decision_function_,
        lambda: classifier.estimators_samples_,
        lambda: classifier.predict_proba(X),
        lambda: classifier.shap_values(X),
        lambda: classifier.apply(X),
        lambda: classifier.decision_path(X[:500]),
        lambda: permutation_importance(classifier, X, LABELS, n_repeats=1),
        lambda: regressor.predict_quantiles(X, np.linspace(0, 1, 10)),
    ):
        with pytest.raises(MemoryError, match=r"would need .* GB .*Lower"):
            request()
