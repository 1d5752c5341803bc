"""The sparse splitter finds the best splits, and agrees with the other splitters."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from tests.samples import generators
from tests.trees.splitting.helpers import (
    FAST_CRITERIA,
    assert_best_splits,
    draw_weights,
    make_target,
    make_tree,
    signals,
)
from trees import ExtraTreesClassifier, RandomForestClassifier


@pytest.mark.parametrize("criterion", [*FAST_CRITERIA, "poisson"])
@settings(max_examples=30)
@given(
    rng=generators, signal=signals, min_leaf=st.sampled_from([1, 1, 5]), n_rows=st.sampled_from([3, 60, 2500])
)
def test_sparse_columns_are_searched_by_their_entries(criterion, rng, signal, min_leaf, n_rows):
    X = rng.integers(1, rng.choice([2, 4, 10**6], 30), (n_rows, 30)) / 8
    X *= np.where(rng.random(X.shape) < rng.choice([0, 0.4, 1]), -1, 1)
    X[rng.random(X.shape) > np.r_[0.5, 1, 0, [0.02] * 27]] = 0
    y = make_target(rng, X, criterion, signal, 3)
    weights = np.minimum(draw_weights(rng, n_rows), 100) + 0.5
    model = make_tree(criterion, min_samples_leaf=min_leaf, max_depth=None if n_rows < 100 else 3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fastneighbors.core.data.table._MAX_SPARSE_INPUT_DENSITY", 1)
        patch.delattr("trees.training.preprocessing.rank_columns")
        assert_best_splits(model, X, y, weights, scipy.sparse.csr_array)


@pytest.mark.parametrize("forest", [RandomForestClassifier, ExtraTreesClassifier])
@pytest.mark.parametrize("special_value", [0, -1, np.nan])
def test_sparse_and_dense_inputs_give_the_same_forest(forest, special_value):
    rng = np.random.default_rng(0)
    values = rng.integers(0, 3, 900) * 1.0
    indices = rng.integers(0, [[400], [50]], (2, 900))
    values[0] = special_value
    order = indices[0].argsort()  # Repeated and unsorted entries, and stored zeros, are all kept.
    X = scipy.sparse.csr_array(
        (values[order], indices[1, order], indices[0, order].searchsorted(np.arange(401)))
    )
    y = rng.integers(0, 3, 400)
    sparse_forest, dense = (forest(3, random_state=0).fit(table, y) for table in (X, X.toarray()))
    assert_array_equal(sparse_forest._ensemble.nodes, dense._ensemble.nodes)


@pytest.mark.parametrize("forest", [RandomForestClassifier, ExtraTreesClassifier])
@pytest.mark.parametrize("params", [{}, {"max_leaf_nodes": 60}])
def test_all_splitters_give_the_same_forest_on_one_hot_columns(forest, params, monkeypatch):
    rng = np.random.default_rng(0)
    X = np.eye(120)[rng.integers(0, 120, (600, 3))].sum(axis=1) > 0
    y = rng.integers(0, 3, 600)
    with monkeypatch.context() as patch:
        patch.delattr("trees.training.preprocessing.rank_columns")
        sparse_forest = forest(3, random_state=0, **params).fit(X, y)
    monkeypatch.setattr("fastneighbors.core.data.table._MAX_DENSE_INPUT_DENSITY", 0)
    for min_values in (0, np.inf):  # SingleThresholdSplitter, then DenseSplitter
        monkeypatch.setattr("trees.training.preprocessing._MIN_SPECIALIZED_VALUES", min_values)
        other = forest(3, random_state=0, **params).fit(X, y)
        assert_array_equal(other._ensemble.nodes, sparse_forest._ensemble.nodes)
