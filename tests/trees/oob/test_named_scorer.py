"""`oob_score` takes scorer names, which `oob_score_`, `oob_curve_` and the plot follow."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics

from trees import RandomForestClassifier, RandomForestRegressor
from trees.oob import named_scorer

X = np.random.default_rng(0).standard_normal((300, 4))
VALUES = X[:, 0] + np.random.default_rng(1).standard_normal(300)
IS_POSITIVE = VALUES > 1
CLASSES = np.digitize(VALUES, [-1, 1])
LABEL_PAIRS = np.column_stack([IS_POSITIVE, X[:, 1] > 0])


@pytest.mark.parametrize(
    ("name", "y", "compute_expected"),
    [
        ("roc_auc", IS_POSITIVE, lambda y, p: metrics.roc_auc_score(y, p[:, 1])),
        ("neg_log_loss", CLASSES, lambda y, p: -metrics.log_loss(y, p)),
        ("f1", np.where(IS_POSITIVE, "yes", "no"), lambda y, p: metrics.f1_score(y == "yes", p.argmax(1))),
        ("recall", IS_POSITIVE + 1, lambda y, p: metrics.recall_score(y, p.argmax(1) + 1)),
        ("roc_auc", LABEL_PAIRS, lambda y, p: metrics.roc_auc_score(y, p[:, 1])),
        ("neg_mean_absolute_error", VALUES, lambda y, p: -np.abs(y - p).mean()),
    ],
)
@pytest.mark.filterwarnings("ignore:Some inputs do not have OOB scores")
def test_curve_has_the_score_of_each_smaller_forest(name, y, compute_expected):
    forest_class = RandomForestRegressor if y is VALUES else RandomForestClassifier
    forest = forest_class(9, oob_score=name, random_state=0).fit(X, y)
    assert forest.oob_score_ == forest.oob_curve_[-1]
    for tree_count in (1, 4, 9):
        smaller = forest_class(tree_count, random_state=0).fit(X, y)
        predictions = smaller.oob_prediction_ if y is VALUES else smaller.oob_decision_function_
        is_scored = ~np.isnan(predictions.reshape(len(y), -1)[:, 0])
        expected = compute_expected(y[is_scored], predictions[is_scored])
        assert forest.oob_curve_[tree_count - 1] == pytest.approx(expected)


def test_curve_of_a_large_table_is_interpolated_between_exact_points(monkeypatch):
    forest = RandomForestClassifier(30, oob_score="roc_auc", random_state=0)
    expected = forest.fit(X, IS_POSITIVE).oob_curve_
    monkeypatch.setattr(named_scorer, "_MAX_VALUES_FOR_FULL_CURVE", 0)
    exact_indices = np.array([1, 2, 3, 4, 6, 8, 12, 18, 26, 30]) - 1
    interpolated = np.interp(np.arange(30), exact_indices, expected[exact_indices])
    assert_allclose(forest.fit(X, IS_POSITIVE).oob_curve_, interpolated)


def test_plot_names_the_scorer_of_the_fit_after_loading(tmp_path):
    forest = RandomForestClassifier(25, oob_score="roc_auc", random_state=0).fit(X, IS_POSITIVE)
    forest.set_params(oob_score="f1").save(tmp_path / "forest")
    axes = RandomForestClassifier.load(tmp_path / "forest").plot_oob_curve(ax=Figure().subplots())
    assert axes.get_ylabel() == "Out-of-bag roc_auc"
    assert_array_equal(axes.lines[0].get_ydata(), forest.oob_curve_)


def test_warm_start_applies_a_new_scorer():
    forest = RandomForestClassifier(25, warm_start=True, random_state=0).fit(X, IS_POSITIVE)
    with pytest.warns(UserWarning, match="does not fit new trees"):
        forest.set_params(oob_score="roc_auc").fit(X, IS_POSITIVE)
    assert forest.oob_score_ == metrics.roc_auc_score(IS_POSITIVE, forest.oob_decision_function_[:, 1])


@pytest.mark.parametrize(
    ("forest_class", "name", "y", "remedy"),
    [
        (RandomForestClassifier, "roc_auc", CLASSES, "roc_auc_ovr"),
        (RandomForestClassifier, "r2", np.where(IS_POSITIVE, "yes", "no"), "roc_auc_ovr"),
        (RandomForestRegressor, "roc_auc", VALUES, "r2"),
        (RandomForestRegressor, "accuracy", VALUES, "r2"),
    ],
)
def test_unsuitable_scorer_is_rejected_with_a_working_remedy(forest_class, name, y, remedy):
    with pytest.raises(ValueError, match=f"oob_score='{name}' cannot score.*'{remedy}'"):
        forest_class(25, oob_score=name).fit(X, y)
    assert forest_class(25, oob_score=remedy, random_state=0).fit(X, y).oob_score_ > 0.1


def test_rejected_predictions_keep_the_fit():
    forest = RandomForestRegressor(25, oob_score="neg_mean_poisson_deviance", random_state=0)
    with pytest.warns(UserWarning, match="oob_score_ is NaN"):
        forest.fit(X, X[:, 0] > 1)
    assert np.isnan(forest.oob_score_)
    assert len(forest) == 25
