"""Criteria over several outputs."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from tests.samples import DISTRIBUTIONS, distribution_names, generators, make_mixed_rows
from tests.trees.splitting.helpers import (
    CRITERIA,
    assert_best_splits,
    draw_weights,
    make_target,
    make_tree,
    signals,
)


@pytest.mark.parametrize("criterion", CRITERIA)
@settings(max_examples=20)
@given(
    rng=generators,
    kind=distribution_names,
    signal=signals,
    n_outputs=st.sampled_from([2, 3, 4, 9]),
    min_leaf=st.sampled_from([1, 4]),
)
def test_multi_output_splits_have_the_maximum_gain(criterion, rng, kind, signal, n_outputs, min_leaf):
    X = DISTRIBUTIONS[kind](rng, (70 if criterion == "absolute_error" else rng.choice([30, 2000]), 2))
    y = np.column_stack([make_target(rng, X, criterion, signal, 2 + i) * (1 + i) for i in range(n_outputs)])
    assert_best_splits(
        make_tree(criterion, max_depth=4, min_samples_leaf=min_leaf), X, y, draw_weights(rng, len(X)) + 0.5
    )


def test_duplicated_outputs_give_the_single_output_tree():
    X, y, params = make_mixed_rows(np.random.default_rng(0), 3000, True)
    single, copies = (
        make_tree("squared_error", min_samples_leaf=20, **params).fit(X, targets).tree_
        for targets in (y, np.column_stack([np.zeros(3000), y, y, y, y]))
    )
    assert_array_equal(single.n_node_samples, copies.n_node_samples)
    assert_allclose(single.gain * 0.8, copies.gain)
