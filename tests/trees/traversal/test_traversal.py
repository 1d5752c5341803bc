"""For any input format and batch size, each row reaches the same leaf as in a naive traversal."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from tests.samples import DISTRIBUTIONS, distribution_names, dtypes, generators
from tests.trees import references
from trees import ExtraTreesRegressor, RandomForestClassifier, RandomForestRegressor


def assert_leaves_match_reference(forest, X, input_rows):
    expected = np.empty((len(X), len(forest)), np.int64)
    for tree_index, tree in enumerate(forest):
        for node, _, rows, sides in references.traverse_tree(tree.tree_, X):
            if sides is None:
                expected[rows, tree_index] = node
    assert_array_equal(forest.apply(input_rows), expected)


@settings(max_examples=40)
@given(
    rng=generators,
    distribution=distribution_names,
    dtype=dtypes,
    forest_class=st.sampled_from([RandomForestRegressor, ExtraTreesRegressor]),
    n_training_rows=st.sampled_from([1, 2, 40, 400]),
    depth=st.sampled_from([1, 6, 7, None]),
    n_rows=st.sampled_from([255, 256, 301, 5000]),
    missing_fraction=st.sampled_from([0, 0.2]),
)
def test_dense_rows_reach_the_reference_leaves(
    rng, distribution, dtype, forest_class, n_training_rows, depth, n_rows, missing_fraction
):
    X = DISTRIBUTIONS[distribution](rng, (n_training_rows + n_rows, 3)).astype(dtype)
    X[rng.random(X.shape) < missing_fraction] = np.nan
    forest = forest_class(3, max_depth=depth, n_jobs=1, random_state=0).fit(
        X[:n_training_rows], rng.random(n_training_rows)
    )
    assert_leaves_match_reference(forest, X[-n_rows:], X[-n_rows:])


@pytest.mark.parametrize("n_columns", [60, 3000])
@pytest.mark.parametrize("missing_fraction", [0, 0.1])
def test_sparse_rows_reach_the_reference_leaves(n_columns, missing_fraction, monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((500, n_columns)) * (
        rng.random((500, n_columns)) < 3 / (2 + np.arange(n_columns)) ** 1.5
    )
    X[:, 7::64] = X[:, 1::64][:, : X[:, 7::64].shape[1]] + (rng.random((500, 1)) < 0.02)
    X[(X != 0) & (rng.random(X.shape) < missing_fraction)] = np.nan
    X[-1] = 0
    forest = ExtraTreesRegressor(4, max_features=0.2, random_state=0).fit(X[:300], rng.random(300))
    monkeypatch.setattr("trees.prediction.predict._MAX_DENSIFIED_ELEMENTS", 0)
    monkeypatch.setattr("trees.prediction.predict._MAX_BLOCK_ROWS", 200)
    sparse = scipy.sparse.csr_array(X)
    with monkeypatch.context() as patch:
        patch.setattr(scipy.sparse.csr_array, "toarray", None)
        assert_leaves_match_reference(forest, X, sparse)
    X[432, 5] = np.inf
    with pytest.raises(ValueError, match=r"infinite value .* row 432, column 5"):
        forest.predict(scipy.sparse.csr_array(X))


@pytest.mark.parametrize("forest_class", [RandomForestClassifier, RandomForestRegressor])
@pytest.mark.parametrize("n_outputs", [1, 2])
def test_single_row_prediction_equals_batch_prediction(forest_class, n_outputs):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"size": rng.random(600), "category": rng.choice(list("abcdef"), 600)})
    X.loc[::7, "size"] = np.nan
    y = rng.integers(3, size=(600, n_outputs)).squeeze()
    forest = forest_class(12, min_samples_leaf=2, random_state=0).fit(X, y)
    rows = [X[row : row + 1] for row in range(40)]
    assert_array_equal(
        np.concatenate([forest.predict(row) for row in rows]), forest.predict(X)[:40], strict=True
    )
    if forest_class is RandomForestClassifier:
        probabilities = np.concatenate([forest.predict_proba(row) for row in rows], axis=-2)
        assert_array_equal(probabilities, forest.predict_proba(X[:40]))
    with pytest.raises(ValueError, match="n_jobs"):
        forest.set_params(n_jobs=0).predict(rows[0])
