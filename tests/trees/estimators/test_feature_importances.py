"""`feature_importances_`, `mdi_importances_` and the impurity that they measure."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.feature_selection import RFE, SelectFromModel

from tests.samples import generators
from tests.trees import references
from tests.trees.permutation.helpers import fit_on_mixed_table, make_signal_and_noise
from trees import (
    DecisionTreeClassifier,
    ExtraTreesClassifier,
    RandomForestClassifier,
    RandomForestRegressor,
    impurity,
    permutation_importance,
)

parametrize_forest_class = pytest.mark.parametrize(
    "forest_class", [RandomForestClassifier, RandomForestRegressor]
)


@parametrize_forest_class
def test_only_in_sample_importances_favor_a_noise_column(forest_class):
    importances = []
    for seed in range(8):
        X, y = make_signal_and_noise(seed)
        test_data = make_signal_and_noise(100 + seed)
        model = forest_class(40, random_state=seed).fit(X, y)
        training_result, test_result = (
            permutation_importance(model, *rows, random_state=0) for rows in ((X, y), test_data)
        )
        assert (training_result.oob, test_result.oob) == (True, False)
        in_sample_result = permutation_importance(model, X, y, oob=False, random_state=0)
        importances.append(
            [
                model.feature_importances_,
                model.mdi_importances_,
                *(item.importances_mean for item in (training_result, test_result, in_sample_result)),
            ]
        )
    oob_importance, mdi_importance, on_training_rows, on_test_rows, in_sample = np.mean(importances, axis=0)[
        :, 1
    ]
    assert oob_importance < 0.05
    assert mdi_importance > 0.2
    assert max(on_training_rows, on_test_rows) < 0.02
    assert in_sample > 0.05


@parametrize_forest_class
@settings(max_examples=15)
@given(
    rng=generators,
    has_categories=st.booleans(),
    is_weighted=st.booleans(),
    min_samples_leaf=st.sampled_from([1, 5]),
)
def test_oob_importance_is_the_covariance_on_oob_rows(
    forest_class, rng, has_categories, is_weighted, min_samples_leaf
):
    weights = rng.integers(0, 3, 120) * 1.0 if is_weighted else None
    model, X, y = fit_on_mixed_table(
        forest_class,
        rng,
        has_categories,
        weights,
        n_estimators=3,
        min_samples_leaf=min_samples_leaf,
        oob_score=False,
    )
    targets = y[:, None] == model.classes_ if forest_class is RandomForestClassifier else y[:, None]
    weights = np.ones(120) if weights is None else weights
    # Each weight is divided by the row's probability of being out of bag.
    expected_draws = weights / weights.mean()
    holdout_fraction = (expected_draws.max() > np.log(4)) / 6
    weights /= holdout_fraction + (1 - holdout_fraction) * np.exp(-expected_draws / (1 - holdout_fraction))
    totals = sum(
        references.compute_oob_gains(tree.tree_, X[is_oob], targets[is_oob], weights[is_oob])
        for tree, is_oob in zip(model, references.get_oob_mask(model, 120), strict=True)
    ).clip(0)
    assert_allclose(model.feature_importances_, totals / (totals.sum() or 1), atol=1e-9)


@pytest.mark.parametrize(("unit", "offset"), [(1e-250, 0), (1e130, 0), (1, 1e9)])
def test_oob_importance_does_not_depend_on_target_scale_or_chunk_size(unit, offset, monkeypatch):
    X, y = make_signal_and_noise(0, 200)
    y = y + (X[:, 1] > 100) / 2
    expected = RandomForestRegressor(5, random_state=0).fit(X, y).feature_importances_
    monkeypatch.setattr("trees.oob.importance._VALUES_PER_YIELD", 50)
    assert_allclose(
        RandomForestRegressor(5, random_state=0).fit(X, y * unit + offset).feature_importances_,
        expected,
        atol=1e-6,
    )


def test_feature_importances_equal_mdi_without_oob_rows():
    X, y = make_signal_and_noise(0)
    # A tree that has a split has drawn both rows.
    forest_without_oob_rows = RandomForestClassifier(20, random_state=0).fit(np.eye(2), [0, 1])
    for model in (
        DecisionTreeClassifier().fit(X, y),
        ExtraTreesClassifier(3).fit(X, y),
        forest_without_oob_rows,
    ):
        assert_array_equal(model.feature_importances_, model.mdi_importances_)
        assert model.feature_importances_.sum() == pytest.approx(1)


def test_feature_selectors_prefer_a_weak_column_to_high_cardinality_noise():
    X, y = make_signal_and_noise(0)
    y = y ^ (np.random.default_rng(1).random(1000) < 0.3)
    estimator = RandomForestClassifier(30, random_state=0)
    assert estimator.fit(X, y).mdi_importances_.argmax() == 1
    for selector in (SelectFromModel(estimator), RFE(estimator, n_features_to_select=1)):
        assert selector.fit(X, y).get_support().tolist() == [True, False]


def test_impurity_of_class_counts():
    assert impurity([6, 4]) == pytest.approx(0.48)
    assert impurity([6, 4], "entropy") == pytest.approx(0.971, abs=1e-4)
    assert impurity([[5, 0], [1e308, 1e308]], "log_loss").tolist() == [0, 1]
    for counts in ([0, 0], [], [1, -1], [1, np.nan], ["cat"], 3):
        with pytest.raises(ValueError, match="counts must be"):
            impurity(counts)
