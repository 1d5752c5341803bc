"""Parameters have the same meaning as in scikit-learn. Leaves are large here, so that no splits tie."""

import pickle

import numpy as np
import pytest
import scipy.sparse
import sklearn.tree
from numpy.testing import assert_allclose, assert_array_equal

from tests.checks import predict_outputs
from trees import (
    DecisionTreeClassifier,
    DecisionTreeRegressor,
    ExtraTreesClassifier,
    ExtraTreesRegressor,
    RandomForestClassifier,
    permutation_importance,
)

rng = np.random.default_rng(0)
X = rng.standard_normal((2000, 4), dtype=np.float32)
VALUES = np.exp((np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] + X[:, 3] + rng.standard_normal(2000)) / 3)
WEIGHTS = rng.uniform(0.5, 2, 2000)

parametrize_criterion = pytest.mark.parametrize(
    "criterion", ["gini", "entropy", "squared_error", "poisson", "absolute_error"]
)


def make_model_pair(criterion, **parameters):
    is_classifier = criterion in ("gini", "entropy")
    tree_class = DecisionTreeClassifier if is_classifier else DecisionTreeRegressor
    parameters = {"criterion": criterion, "min_samples_leaf": 20, "min_impurity_decrease": 1e-9} | parameters
    return (
        tree_class(**parameters),
        getattr(sklearn.tree, tree_class.__name__)(**parameters),
        VALUES > 1 if is_classifier else VALUES,
    )


@parametrize_criterion
@pytest.mark.parametrize(
    "parameters",
    [
        {"max_depth": 3},
        {"min_samples_leaf": 0.1},
        {"min_samples_split": 300},
        {"min_weight_fraction_leaf": 0.07},
        {"min_impurity_decrease": 0.002},
        {"ccp_alpha": 0.003},
    ],
    ids=str,
)
def test_tree_structure_matches_scikit_learn(criterion, parameters):
    model, reference, y = make_model_pair(criterion, **parameters)
    model = model.fit(X, y, WEIGHTS)
    reference = reference.fit(X, y, WEIGHTS)
    for name in (
        "children_left",
        "children_right",
        "feature",
        "n_node_samples",
        "missing_go_to_left",
        "n_classes",
    ):
        assert_array_equal(getattr(model.tree_, name), getattr(reference.tree_, name), name)
    for name in ("threshold", "value", "impurity", "weighted_n_node_samples"):
        assert_allclose(getattr(model.tree_, name), getattr(reference.tree_, name), atol=1e-7, err_msg=name)
    assert (model.get_n_leaves(), model.get_depth()) == (reference.get_n_leaves(), reference.get_depth())
    assert_allclose(model.feature_importances_, reference.feature_importances_, atol=1e-9)
    assert_allclose(model.tree_.compute_feature_importances(), model.feature_importances_)
    assert_array_equal(model.apply(X), reference.apply(X))
    assert_array_equal(model.decision_path(X).toarray(), reference.decision_path(X).toarray())


@parametrize_criterion
@pytest.mark.parametrize(
    "parameters",
    [
        {"max_leaf_nodes": 2},
        {"max_leaf_nodes": 17},
        {"max_leaf_nodes": 12, "max_depth": 4, "ccp_alpha": 0.003},
        {"monotonic_cst": [0, 0, -1, 1], "max_depth": 4},
    ],
    ids=str,
)
def test_predictions_match_scikit_learn(criterion, parameters):
    model, reference, y = make_model_pair(criterion, **parameters)
    assert_allclose(*(predict_outputs(tree.fit(X, y, WEIGHTS), X) for tree in (model, reference)), atol=1e-12)


@parametrize_criterion
def test_pruning_path_matches_scikit_learn(criterion):
    *models, y = make_model_pair(criterion)
    model, reference = (tree.cost_complexity_pruning_path(X, y, WEIGHTS) for tree in models)
    assert_allclose(model.ccp_alphas, reference.ccp_alphas, atol=1e-10)
    assert_allclose(model.impurities, reference.impurities)
    sizes = [
        models[0].set_params(ccp_alpha=alpha).fit(X, y, WEIGHTS).get_n_leaves() for alpha in model.ccp_alphas
    ]
    assert (np.diff(sizes) < 0).all()
    assert sizes[-1] == 1


@pytest.mark.parametrize(
    "model",
    [
        RandomForestClassifier(5),
        ExtraTreesRegressor(5),
        DecisionTreeRegressor(max_leaf_nodes=99, ccp_alpha=1e-4),
    ],
)
def test_constrained_predictions_are_monotonic(model):
    rows = np.where(np.random.default_rng(1).random(X.shape) < 0.1, np.nan, X)
    model.set_params(monotonic_cst=[1, -1, 0, 0]).fit(rows, VALUES > 1)
    for shift in ([0.3, 0, 0, 0], [0, -0.3, 0, 0]):
        changes = (predict_outputs(model, rows + shift) - predict_outputs(model, rows))[:, -1]
        assert changes.min() >= -1e-15
        assert changes.max() > 0


def test_tree_view_is_read_only_and_follows_refits():
    model = DecisionTreeRegressor(max_depth=2).fit(X, VALUES)
    size = len(pickle.dumps(model))
    old_view = model.tree_
    with pytest.raises(ValueError, match="read-only"):
        old_view.threshold[0] = 1
    assert len(pickle.dumps(model)) == size
    assert model.set_params(max_depth=1).fit(X, VALUES).tree_.node_count == 3
    assert old_view.apply(X).max() == 6


def test_sparse_input_is_densified_up_to_a_limit():
    dense = X * (X > 1)
    model = DecisionTreeRegressor(random_state=0, max_depth=5)
    expected = model.fit(dense, VALUES).predict(dense)
    assert_array_equal(
        model.fit(scipy.sparse.coo_array(dense), VALUES).predict(scipy.sparse.csc_matrix(dense)), expected
    )
    with pytest.raises(ValueError, match="limited to 536,870,912 values"):
        model.fit(np.nan * scipy.sparse.eye_array(30_000), np.arange(30_000))


@pytest.mark.parametrize("forest_class", [RandomForestClassifier, ExtraTreesClassifier])
def test_sparse_counts_are_not_densified_at_any_width(forest_class):
    rng = np.random.default_rng(0)
    narrow = rng.integers(1, 9, (300, 12)) * (rng.random((300, 12)) < 0.08)
    y = narrow[:, :4].any(axis=1) ^ (rng.random(300) < 0.1)
    sparse = scipy.sparse.csr_array(narrow)
    model, dense = (forest_class(5, bootstrap=True, random_state=0).fit(rows, y) for rows in (sparse, narrow))
    assert_array_equal(model.oob_decision_function_, dense.oob_decision_function_)
    assert_array_equal(model.feature_importances_, dense.feature_importances_)
    assert permutation_importance(model, narrow, y, n_repeats=1).oob
    sparse.resize(300, 2_000_000)
    assert forest_class(2, max_depth=1, max_features=None).fit(sparse, y).mdi_importances_[
        :4
    ].sum() == pytest.approx(1)
    with pytest.raises(ValueError, match="infinite value"):
        forest_class(2).fit(scipy.sparse.csr_array(np.where(narrow == 8, np.inf, narrow)), y)
