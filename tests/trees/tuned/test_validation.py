"""The accuracy of tuned forests, and the independence of their validation rows."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.metrics import log_loss

from fastneighbors.core.data.table import wrap_rows
from fastneighbors.core.parallel.pool import Job
from tests.trees.tuned.helpers import make_additive_rows
from trees import (
    RandomForestClassifier,
    RandomForestRegressor,
    TunedForestClassifier,
    TunedForestRegressor,
    permutation_importance,
)
from trees.data.targets import read_classification_targets
from trees.tuned import budget, stages
from trees.tuned.folds import make_folds, shuffle_groups
from trees.tuned.growth import ForestParams, TreeFactory
from trees.tuned.targets import ClassVectors

X, y = make_additive_rows(1000, 0)
X_TEST, Y_TEST = make_additive_rows(4000, 1)


@pytest.fixture(scope="module")
def regressor():
    return TunedForestRegressor(random_state=0).fit(X, y)


def test_later_stages_correct_the_bias_of_a_forest(regressor):
    forest = RandomForestRegressor(random_state=0).fit(X, y)
    assert regressor.n_stages_ > 1
    assert 1 - regressor.score(X_TEST, Y_TEST) < 0.6 * (1 - forest.score(X_TEST, Y_TEST))
    assert regressor.oob_score_ == pytest.approx(regressor.score(X_TEST, Y_TEST), abs=0.025)
    RandomForestRegressor(2, **regressor.best_params_).fit(X, y)


def test_oob_score_is_extrapolated_to_all_trees():
    test_rows, test_targets = make_additive_rows(4000, 100, noise_std=0.1)
    loss_ratios = []
    for seed in range(4):
        model = TunedForestRegressor(random_state=seed).fit(*make_additive_rows(1000, seed, noise_std=0.1))
        loss_ratios.append((1 - model.oob_score_) / (1 - model.score(test_rows, test_targets)))
    assert np.mean(loss_ratios) == pytest.approx(1, abs=0.25)  # It is about 1.5 without the correction.


def test_importances_separate_signal_from_noise(regressor):
    assert regressor.feature_importances_[:6].min() > 0.1
    assert regressor.feature_importances_[6] < 0.01
    result = permutation_importance(regressor, X, y, n_repeats=1, random_state=0)
    assert result.oob
    assert 0.8 < result.baseline_score < regressor.oob_score_  # One chain predicts each row.
    assert abs(result.importances_mean[6]) < 0.05 * result.importances_mean[:6].min()


def test_probabilities_are_calibrated():
    bins = [-1.5, 1.5]
    labels, test_labels = np.digitize(y, bins), np.digitize(Y_TEST, bins)
    model = TunedForestClassifier(random_state=0).fit(X, labels)
    forest = RandomForestClassifier(random_state=0).fit(X, labels)
    probabilities = model.predict_proba(X_TEST)
    assert log_loss(test_labels, probabilities) < 0.85 * log_loss(test_labels, forest.predict_proba(X_TEST))
    assert probabilities.max(axis=1).mean() == pytest.approx(model.score(X_TEST, test_labels), abs=0.04)
    assert model.oob_score_ == pytest.approx(model.score(X_TEST, test_labels), abs=0.04)


def test_random_targets_score_at_chance():
    rng = np.random.default_rng(0)
    classifier = TunedForestClassifier(random_state=0).fit(X, rng.integers(0, 2, len(X)))
    assert classifier.oob_score_ == pytest.approx(0.5, abs=0.05)
    assert np.abs(classifier.predict_proba(X_TEST) - 0.5).mean() < 0.04
    regressor = TunedForestRegressor(random_state=0).fit(X, rng.standard_normal(len(X)))
    assert regressor.oob_score_ == pytest.approx(0, abs=0.02)


@pytest.mark.parametrize("has_groups", [True, False], ids=["near copies", "exact duplicates"])
def test_copies_are_validated_together(has_groups):
    rng = np.random.default_rng(0)
    groups = rng.permutation(np.arange(300).repeat(3))
    rows = X[groups] + has_groups * 1e-3 * rng.standard_normal((len(groups), X.shape[1]))
    labels = rng.integers(0, 2, 300)[groups]
    model = TunedForestClassifier(random_state=0).fit(rows, labels, groups=groups if has_groups else None)
    assert model.oob_score_ == pytest.approx(0.5, abs=0.1)


@pytest.mark.usefixtures("few_trees")
def test_check_of_stages_does_not_depend_on_own_target(monkeypatch):
    monkeypatch.setattr(budget, "MAX_STAGE_COUNT", 3)
    # Only the steps and the acceptance of a stage read the validation rows.
    monkeypatch.setattr(stages, "_fit_step", lambda *_: 0.2)
    monkeypatch.setattr(stages, "_fit_pooled_fraction", lambda *_: 0.0)
    monkeypatch.setattr(stages, "_MIN_ACCEPTED_GAIN", -np.inf)
    monkeypatch.setattr(stages, "_MIN_PROMISING_GAIN", -np.inf)
    params = ForestParams(max_features=0.5, min_samples_leaf=1, max_samples=1.0)

    def predict_validation_rows(labels):
        rng = np.random.default_rng(0)
        targets = read_classification_targets(labels, None, None, len(X))
        factory = TreeFactory(wrap_rows(X), targets, None, Job(1))
        vectors = ClassVectors(targets)
        chains = stages.Chains(factory, vectors, shuffle_groups(None, None, len(X), rng), params, rng, Job(1))
        fit = stages.fit_stages(chains, vectors, params)
        assert len(fit.stages) == 3
        return chains.validation_rows, fit.predictions

    labels = y > 0
    rows, expected = predict_validation_rows(labels)
    labels[rows[0]] ^= True
    _, actual = predict_validation_rows(labels)
    assert_array_equal(actual[0], expected[0])
    assert not np.array_equal(actual, expected)


@pytest.mark.parametrize("group_count", [1, 2, 4, 7, 200])
@pytest.mark.parametrize("fold_count", [1, 5])
def test_folds_and_samples_hold_whole_groups_with_positive_weight(group_count, fold_count):
    rng = np.random.default_rng(0)
    codes = np.arange(1000) % group_count
    weights = 1.0 * (np.arange(1000) >= 100)
    groups = shuffle_groups(codes, weights, 1000, rng)
    folds = make_folds(groups, fold_count, 1000)
    rows = np.concatenate([fold.rows for fold in folds])
    assert len(set(rows)) == len(rows)
    assert weights[rows].all()
    assert (len(rows) == 900) == (fold_count == 5 and group_count > 1)
    for fold in folds:
        counts = groups.count_draws(range(group_count), fold.group_range, 1.0, seed=1)
        assert counts.any()
        assert not counts[:100].any()
        assert not counts[np.isin(codes, codes[fold.rows])].any()
        assert len(set(zip(codes[100:], counts[100:], strict=True))) == group_count


@pytest.mark.usefixtures("few_trees")
@pytest.mark.parametrize("scale", [1e-100, 1.0, 1e100])
def test_weights_set_the_influence_of_rows(scale):
    rows = np.vstack([X, X + 1e-6, X - 1e-6])
    targets = np.r_[X[:, 0] + 4, X[:, 0], np.full(len(X), 1e100)]
    model = TunedForestRegressor(random_state=0).fit(rows, targets, np.repeat([3 * scale, scale, 0], len(X)))
    assert np.mean(model.predict(X_TEST) - X_TEST[:, 0]) == pytest.approx(3, abs=0.25)
    assert model.predict_quantiles(X_TEST[:10], 1).max() < 10


def test_large_table_gets_one_chain_and_a_subsample(monkeypatch):
    monkeypatch.setattr(budget, "_MAX_SAMPLE_VALUES", 1000)
    monkeypatch.setattr(budget, "_MIN_SAMPLE_LIMIT", 1200)
    monkeypatch.setattr(budget, "_MAX_STAGE_DRAWS", 1000)
    monkeypatch.setattr(budget, "MAX_VALIDATION_ROWS", 500)
    monkeypatch.setattr("trees.tuned.pilots._MAX_PILOT_ROWS", 300)
    model = TunedForestRegressor(random_state=0).fit(X_TEST, Y_TEST)
    assert model.best_params_["max_samples"] < 0.4
    assert len(model._ensemble) == 20 + 12 * (model.n_stages_ - 1)
    assert model.score(X, y) > 0.87
    assert model.oob_score_ == pytest.approx(model.score(X, y), abs=0.03)


@pytest.mark.usefixtures("few_trees")
def test_many_classes_get_one_stage(monkeypatch):
    monkeypatch.setattr(budget, "MAX_MATRIX_VALUES", 36_000)
    labels = np.digitize(X[:, 0], np.quantile(X[:, 0], np.arange(1, 40) / 40))
    model = TunedForestClassifier(random_state=0).fit(X[:, :1], labels)
    assert model.n_stages_ == 1
    assert model.oob_score_ > 0.8
