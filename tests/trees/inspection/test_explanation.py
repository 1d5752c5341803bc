"""Explanations of predictions, and their text, HTML and plots."""

import io
import re

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError

from tests.samples import make_mixed_rows
from trees import (
    DecisionTreeClassifier,
    RandomForestClassifier,
    RandomForestRegressor,
    permutation_importance,
)


@pytest.fixture(scope="module")
def models_with_special_characters():
    """Return a table, labels, a tree and a forest. The text has HTML, mathtext and control characters."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"$\\oops$ <b>": rng.choice(["<i>$\\a$", "two\nlines"], 200), "n": rng.random(200)})
    y = np.where((table.iloc[:, 0] == "<i>$\\a$") ^ (table.n > 0.9), "<u>$\\b$", "\x1b[0m")
    return (
        table,
        y,
        DecisionTreeClassifier().fit(table, y),
        RandomForestClassifier(5, random_state=0).fit(table, y),
    )


@pytest.mark.parametrize("forest", [RandomForestClassifier, RandomForestRegressor])
@pytest.mark.parametrize("n_outputs", [1, 2])
def test_forest_contributions_sum_to_the_prediction(forest, n_outputs):
    X, y, _ = make_mixed_rows(np.random.default_rng(0), 200, False)
    X = np.nan_to_num(X)
    y = np.column_stack([np.digitize(y, [-1, 1]) + 5, y > 0])[:, :n_outputs].squeeze()
    model = forest(5, random_state=0).fit(X, y)
    explanation = model.explain(X)
    expected = model.predict(X)
    votes = getattr(model, "predict_proba", model.predict)(X)
    assert len(model.explain(X[:0])) == 0
    assert str(model.explain(X[:1], paths=True)).count(" x") > 5 > str(model.explain(X[:1])).count(" x")
    model.fit(X[::-1], y)
    X[:] = 0  # Neither a refit nor a later change to X affects an explanation.
    assert_array_equal(explanation.prediction, expected)
    parts = explanation.baseline, explanation.contributions, explanation.votes, votes
    for baseline, contributions, explained_votes, expected_votes in (
        zip(*parts, strict=True) if isinstance(votes, list) else [parts]
    ):
        assert_array_equal(explained_votes, expected_votes)
        assert_allclose(baseline + contributions.sum(axis=1), expected_votes, atol=1e-12)
    assert len(explanation.paths(3)) == 5
    assert str(explanation[150]).startswith("Row 150")
    assert "190 more rows" in str(explanation)


def test_user_text_is_escaped_in_html_and_terminal_output(models_with_special_characters):
    table, y, tree, forest = models_with_special_characters
    results = (
        tree.rules(),
        tree.explain(table),
        forest.explain(table, paths=True),
        permutation_importance(forest, table, y),
    )
    for result in results:
        assert "$\\oops$ &lt;b&gt;" in result._repr_html_()
        assert not re.search("<[biu]>", result._repr_html_())
        assert "$\\oops$ <b>" in str(result)
        assert not re.search("\x1b|two\n", str(result) + repr(result))


def test_plots_draw_the_values_on_the_given_axes(models_with_special_characters):
    figure = Figure()
    table, y, tree, forest = models_with_special_characters
    axes = figure.subplots(5)
    importances = permutation_importance(forest, table, y)
    explanation = forest.explain(table)
    plots = tree.plot, forest.plot_importances, importances.plot, explanation.plot, forest.plot_oob_curve
    assert [plot(ax=ax) for plot, ax in zip(plots, axes, strict=True)] == list(axes)
    figure.savefig(io.BytesIO(), format="svg")  # This fails on a name that is read as a formula.
    assert len(axes[0].texts) == tree.tree_.node_count
    contributions = explanation.contributions[0, :, 1]
    for ax, widths in zip(
        axes[1:], [forest.feature_importances_, importances.importances_mean, contributions], strict=False
    ):
        displayed = {
            label.get_text().split(" = ")[0]: bar.get_width()
            for label, bar in zip(ax.get_yticklabels(), ax.patches, strict=True)
        }
        assert_allclose([displayed[name] for name in table], widths)
    assert_array_equal(axes[4].lines[0].get_ydata(), forest.oob_curve_)
    with pytest.raises(ValueError, match="label must be"):
        explanation.plot(label="other", ax=axes[3])


def test_inspection_before_fit_raises_not_fitted_error():
    tree = DecisionTreeClassifier()
    forest = RandomForestRegressor()
    X = [[0]]
    for method in (
        tree.rules,
        tree.plot,
        tree.to_sklearn,
        forest.to_sklearn,
        forest.plot_importances,
        forest.plot_oob_curve,
    ):
        with pytest.raises(NotFittedError):
            method()
    for method in (tree.explain, forest.explain, forest.shap_values, forest.predict_interval):
        with pytest.raises(NotFittedError):
            method(X)
