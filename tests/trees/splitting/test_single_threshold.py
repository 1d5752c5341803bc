"""Random and midpoint thresholds."""

from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from tests.samples import DISTRIBUTIONS, distribution_names, generators
from tests.trees import references
from tests.trees.splitting.helpers import assert_best_splits, draw_weights, make_target, make_tree
from trees import DecisionTreeRegressor
from trees.splitting.single_threshold import allocate_single_threshold_splitter


@pytest.mark.parametrize(("criterion", "dtype"), [("gini", np.float32), ("squared_error", np.float64)])
@settings(max_examples=25)
@given(rng=generators, min_leaf=st.sampled_from([1, 4]), n_rows=st.sampled_from([3, 60, 900]))
def test_binary_table_uses_midpoint_thresholds(criterion, rng, dtype, min_leaf, n_rows):
    value_pairs = DISTRIBUTIONS[rng.choice(["normal", "offset", "grid"])](rng, (2, 11)).astype(dtype)
    X = np.where(rng.random((n_rows, 11)) < 0.3, *value_pairs)
    model = make_tree(criterion, min_samples_leaf=min_leaf, max_depth=6)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trees.training.preprocessing._MIN_SPECIALIZED_VALUES", 0)
        patch.setattr("fastneighbors.core.data.table._MAX_DENSE_INPUT_DENSITY", -1)
        patch.setattr("trees.data.source._MAX_COPY_BYTES", 0)
        allocate = Mock(wraps=allocate_single_threshold_splitter)
        patch.setattr("trees.splitting.plan.allocate_single_threshold_splitter", allocate)
        y = make_target(rng, X, criterion, 1, 3)
        weights = draw_weights(rng, n_rows) + 0.5
        assert_best_splits(model, X, y, weights, rng.choice([np.ascontiguousarray, np.asfortranarray]))
    allocate.assert_called_once()


@settings(max_examples=25)
@given(rng=generators, kind=distribution_names)
def test_random_splits_route_training_rows_to_their_leaves(rng, kind):
    X = DISTRIBUTIONS[kind](rng, (200, 3))
    X[:, 2] = rng.integers(0, 5, 200)
    y = rng.standard_normal(200)
    X[rng.random(X.shape) < 0.1] = np.nan
    model = make_tree("squared_error", splitter="random", categorical_features=[2]).fit(X, y)
    for node, _, rows, sides in references.traverse_tree(model.tree_, X):
        assert model.tree_.n_node_samples[node] == len(rows)
        if sides is None:
            assert_allclose(model.predict(X[rows]), y[rows].mean())
            assert len(np.unique(np.nan_to_num(X[rows], nan=0.123), axis=0)) == 1


@pytest.mark.parametrize(
    ("criterion", "shape"),
    [("gini", (200, 19)), ("gini", (40_000, 3)), ("squared_error", (200, 1)), ("absolute_error", (60, 3))],
)
@settings(max_examples=8)
@given(rng=generators, min_leaf=st.sampled_from([1, 7]))
def test_random_thresholds_are_optimal_on_binary_columns(criterion, shape, rng, min_leaf):
    X = rng.choice([0, 1, np.nan], shape, p=[0.5, 0.4, 0.1])
    y = make_target(rng, X, criterion, 1, 3)
    model = make_tree(criterion, splitter="random", max_depth=4, min_samples_leaf=min_leaf)
    assert_best_splits(model, X, y, draw_weights(rng, len(X)) + 0.5)


def test_random_thresholds_are_uniform_over_the_values():
    X = np.array([[0.0], [1], [2], [100]])
    y = np.arange(4)
    roots = [
        DecisionTreeRegressor(splitter="random", random_state=seed).fit(X, y).tree_.threshold[0]
        for seed in range(500)
    ]
    assert_allclose(np.quantile(roots, [0, 0.25, 0.5, 0.75, 1]), [0, 25, 50, 75, 100], atol=6)
