"""Splits on categorical columns."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.samples import generators
from tests.trees import references
from tests.trees.splitting.helpers import FAST_CRITERIA, draw_weights, make_target, make_tree, signals


@pytest.mark.parametrize("criterion", [*FAST_CRITERIA, "poisson"])
@settings(max_examples=25)
@given(rng=generators, n_categories=st.integers(2, 6), signal=signals)
def test_low_cardinality_split_is_the_best_category_subset(criterion, rng, n_categories, signal):
    X = rng.choice([*range(n_categories), np.nan], (rng.choice([12, 200]), 2))
    X[0] = 0
    y = make_target(rng, X, criterion, signal) + (criterion == "poisson")
    weights = draw_weights(rng, len(X)) + 1
    model = make_tree(criterion, categorical_features=[0, 1], max_depth=3).fit(X, y, weights)
    for node, _, rows, sides in references.traverse_tree(model.tree_, X):
        assert model.tree_.n_node_samples[node] == len(rows)
        if sides is None:
            assert (model.apply(X[rows]) == node).all()
            continue
        node_data = y[rows], weights[rows], criterion
        gains = [
            references.compute_gain(np.isin(categories, subset), *node_data)
            for categories in np.nan_to_num(X[rows], nan=-1).T
            for size in range(1, len(set(categories)))
            for subset in itertools.combinations(set(categories), size)
        ]
        assert references.compute_gain(sides, *node_data) == pytest.approx(max(gains), abs=1e-9)
