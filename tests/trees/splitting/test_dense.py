"""At every node, the dense splitter finds the maximum gain, and `tree_` has the right statistics."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from tests.samples import DISTRIBUTIONS, distribution_names, dtypes, generators
from tests.trees.splitting.helpers import (
    CLASS_CRITERIA,
    CRITERIA,
    FAST_CRITERIA,
    assert_best_splits,
    draw_weights,
    large_shapes,
    make_target,
    make_tree,
    signals,
    small_shapes,
)


@pytest.mark.parametrize("criterion", CRITERIA)
@pytest.mark.parametrize("missing_fraction", [0, 0.2])
@settings(max_examples=60)
@given(
    rng=generators,
    kind=distribution_names,
    dtype=dtypes,
    data=st.data(),
    signal=signals,
    n_classes=st.sampled_from([2, 3, 11]),
    min_leaf=st.sampled_from([1, 1, 3, 25]),
    min_weight=st.sampled_from([0, 0, 0.0371]),
)
def test_every_split_has_the_maximum_gain(
    criterion, missing_fraction, rng, kind, dtype, data, signal, n_classes, min_leaf, min_weight
):
    shape = data.draw(small_shapes if criterion == "absolute_error" else small_shapes | large_shapes)
    X = DISTRIBUTIONS[kind](rng, shape).astype(dtype)
    y = make_target(rng, X, criterion, signal, n_classes)
    X[rng.random(shape) < missing_fraction] = np.nan
    depth = None if len(X) <= 110 and criterion != "absolute_error" else 3
    model = make_tree(
        criterion, min_samples_leaf=min_leaf, min_weight_fraction_leaf=min_weight, max_depth=depth
    )
    weights = draw_weights(rng, len(X))
    weights[y.argmax()] += 1
    assert_best_splits(model, X, y, weights)


@pytest.mark.parametrize("criterion", FAST_CRITERIA)
@settings(max_examples=20)
@given(
    rng=generators, n_rows=st.sampled_from([40, 300, 5000]), signal=signals, min_leaf=st.sampled_from([1, 7])
)
def test_columns_dominated_by_their_minimum(criterion, rng, n_rows, signal, min_leaf):
    X = rng.integers(1, [12, 200, 10**6], (n_rows, 3)) * (rng.random((n_rows, 3)) < 0.3) * 1.0
    model = make_tree(criterion, min_samples_leaf=min_leaf, max_depth=4)
    assert_best_splits(model, X, make_target(rng, X, criterion, signal, 3), draw_weights(rng, n_rows))


@pytest.mark.parametrize("criterion", FAST_CRITERIA)
def test_large_node_search_resumes_after_yielding(criterion, monkeypatch):
    monkeypatch.setattr("trees.training.grower._KEYS_PER_YIELD", 1000)
    rng = np.random.default_rng(0)
    X = rng.standard_normal((300_000, 6))
    assert_best_splits(
        make_tree(criterion, max_depth=2), X, make_target(rng, X, criterion, 0.3), np.ones(len(X))
    )


@pytest.mark.parametrize("criterion", FAST_CRITERIA)
def test_best_threshold_is_found_when_no_bin_can_be_pruned(criterion):
    X = np.repeat(np.arange(30000.0), 2)[:, None]
    y = np.arange(60000) % 2
    y[41_000] = 1
    assert make_tree(criterion, max_depth=1).fit(X, y).tree_.threshold[0] == 20_499.5


@pytest.mark.parametrize("criterion", ["gini", "squared_error"])
@pytest.mark.parametrize("max_leaf_nodes", [None, 200])
def test_tree_does_not_depend_on_the_word_cache_capacity(criterion, max_leaf_nodes, monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.integers(0, rng.choice([1, 2, 9, 300, 10**6], 21), (5000, 21)) * 1.0
    X[rng.random(len(X)) < 0.1, 3] = np.nan
    y = make_target(rng, X, criterion, 1, 3)
    weights = rng.poisson(2, len(X))
    nodes = []
    for max_words in (0, 700, 10**6):  # No node is cached, then small nodes, then all.
        monkeypatch.setattr("trees.splitting.word_cache._MAX_CACHED_WORDS", max_words)
        nodes.append(make_tree(criterion, max_leaf_nodes=max_leaf_nodes).fit(X, y, weights)._ensemble.nodes)
    assert_array_equal(nodes[1], nodes[0])
    assert_array_equal(nodes[2], nodes[0])


@pytest.mark.parametrize("criterion", CLASS_CRITERIA)
def test_thousands_of_classes(criterion):
    rng = np.random.default_rng(0)
    X = rng.random((4000, 2))
    with pytest.warns(UserWarning, match="number of unique classes"):
        assert_best_splits(make_tree(criterion, max_depth=1), X, rng.integers(0, 3000, 4000), np.ones(4000))


@pytest.mark.parametrize("criterion", FAST_CRITERIA)
@settings(max_examples=25)
@given(rng=generators, kind=distribution_names, splitter=st.sampled_from(["best", "random"]))
def test_weights_equal_repeated_rows_in_any_order(criterion, rng, kind, splitter):
    X = DISTRIBUTIONS[kind](rng, (150, 5))
    counts = rng.integers(0, 4, 150)
    y = make_target(rng, X, criterion, 1, 3).round()
    repeated = rng.permutation(np.repeat(np.arange(150), counts))
    weighted = make_tree(criterion, splitter=splitter, max_features=3).fit(X, y, counts).tree_
    unweighted = make_tree(criterion, splitter=splitter, max_features=3).fit(X[repeated], y[repeated]).tree_
    assert_array_equal(weighted.feature, unweighted.feature)
    assert_array_equal(weighted.threshold, unweighted.threshold)
