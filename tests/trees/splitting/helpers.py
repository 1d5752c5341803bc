"""Random problems for the split search, and a comparison with an exhaustive search."""

import numpy as np
import pytest
from hypothesis import strategies as st

from tests.trees import references
from trees import DecisionTreeClassifier, DecisionTreeRegressor

CLASS_CRITERIA = ["gini", "entropy"]
FAST_CRITERIA = [*CLASS_CRITERIA, "squared_error"]
CRITERIA = [*FAST_CRITERIA, "poisson", "absolute_error"]

small_shapes = st.sampled_from([(2, 1), (5, 3), (30, 20), (64, 2), (65, 2), (110, 2)])
large_shapes = st.sampled_from([(700, 2), (3000, 18), (20_000, 2)])
signals = st.sampled_from([0, 1, 30])


def make_tree(criterion, **params):
    model = DecisionTreeClassifier if criterion in CLASS_CRITERIA else DecisionTreeRegressor
    return model(criterion=criterion, random_state=0, **params)


def make_target(rng, X, criterion, signal, n_classes=2):
    position = np.argsort(np.argsort(X[:, 0], kind="stable")) / len(X)
    values = signal * np.sin(9 * position) + rng.standard_t(3, len(X))
    if criterion == "poisson":
        return rng.poisson(np.exp(np.clip(values, -3, 3))) + (position == 0) * 1.0
    if criterion not in CLASS_CRITERIA:
        return values
    return np.digitize(values, np.quantile(values, np.sort(rng.random(n_classes - 1))))


def draw_weights(rng, n_rows):
    weights = [np.ones(n_rows), rng.poisson(1, n_rows), rng.lognormal(0, 2, n_rows)][rng.integers(3)] * 1.0
    weights[:1] += not weights.any()
    return weights


def assert_best_splits(model, X, y, weights, convert=np.asarray):
    """Fit `model`, and compare each node's statistics and gain with those of an exhaustive search."""
    tree = model.fit(convert(X), y, weights).tree_
    criterion = model.criterion
    X = X[weights > 0]
    y = y[weights > 0]
    weights = weights[weights > 0]
    limits = (model.min_samples_leaf, model.min_weight_fraction_leaf * weights.sum())
    leaf_nodes = model.apply(X)
    for node, depth, rows, sides in references.traverse_tree(tree, X):
        node_data = (y[rows], weights[rows], criterion)
        is_pure = (y[rows] == y[rows[0]]).all()
        assert tree.n_node_samples[node] == len(rows)
        assert tree.weighted_n_node_samples[node] == pytest.approx(weights[rows].sum())
        assert tree.impurity[node] == pytest.approx(
            references.compute_impurity(*node_data) / weights[rows].sum(), abs=1e-9
        )
        if sides is None:
            assert (leaf_nodes[rows] == node).all()
            assert (
                is_pure
                or depth == model.max_depth
                or references.compute_best_gain(X[rows], *node_data, *limits) == -1
            )
            continue
        assert not is_pure
        assert min(sides.sum(), (~sides).sum()) >= limits[0]
        assert min(weights[rows] @ sides, weights[rows] @ ~sides) >= limits[1] * (1 - 1e-12)
        best = references.compute_best_gain(X[rows], *node_data, *limits)
        assert references.compute_gain(sides, *node_data) == pytest.approx(
            best, rel=1e-8, abs=1e-12 * (1 + references.compute_impurity(*node_data))
        )
        if model.splitter == "random":
            continue
        values = X[rows, tree.feature[node]].astype(np.float64)
        below = np.fmax.reduce(values[~sides])
        above = np.fmin.reduce(values[sides])
        assert np.isnan(below + above) or tree.threshold[node] in (
            below / 2 + above / 2,
            np.nextafter(above, -np.inf),
        )
