"""Explanations, rules and plots describe the class that `label` selects."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

from trees import DecisionTreeClassifier, DecisionTreeRegressor, RandomForestClassifier


def fit_rates(*positive_counts, row_count=1000):
    """Return a tree with a leaf for each count, which is the number of its rows that have the class True."""
    x = np.arange(len(positive_counts)).repeat(row_count)
    y = np.concatenate([np.arange(row_count) < count for count in positive_counts])
    return DecisionTreeClassifier().fit(pd.DataFrame({"x": x}), y)


def make_three_classes():
    X = np.random.default_rng(0).random((200, 3))
    return X, np.array(["a", "b", "c"])[np.digitize(X[:, 0] + X[:, 1], [0.7, 1.5])]


def test_rules_report_the_positive_class_by_default():
    tree = fit_rates(5, 300)
    assert str(tree.rules()).splitlines() == [
        "x <= 0.5: False, 995 of 1,000 rows; 0.5% True",
        "x > 0.5: False, 700 of 1,000 rows; 30% True",
    ]
    assert [(rule.label, rule.probability) for rule in tree.rules(label=False)] == [
        (False, 0.995),
        (False, 0.7),
    ]
    assert str(tree.explain([[1]])).endswith("; 30% True")
    assert str(tree.explain([[1]], label=False).paths()).endswith("; 70% False")


def test_extreme_rates_are_not_rounded_to_certainty():
    tree = fit_rates(1, 0, row_count=20_000)
    assert str(tree.rules(simplify=False)[0]).endswith("; 0.005% True")
    assert [str(rule).split("; ")[1] for rule in tree.rules(label=False)] == ["99.9% False", "100% False"]


@pytest.mark.parametrize(
    ("positive_counts", "expected"),
    [
        ((5, 30), [0.005, 0.03]),
        ((995, 970), [0.995, 0.97]),
        ((400, 470), [0.4, 0.47]),
        ((20, 24), [0.022]),
        ((490, 510), [0.49, 0.51]),
        ((0, 2, 300, 310), [0.001, 0.305]),
        ((300, 330, 345, 375), [0.315, 0.36]),
    ],
)
def test_simplified_rules_merge_only_similar_rates(positive_counts, expected):
    assert_allclose([rule.probability for rule in fit_rates(*positive_counts).rules()], expected)


def test_rules_of_three_classes_separate_the_rates_of_the_label():
    X = np.arange(2).repeat(100)[:, None]
    tree = DecisionTreeClassifier().fit(X, np.repeat(list("abcabc"), [80, 10, 10, 60, 10, 30]))
    assert [(rule.label, rule.probability) for rule in tree.rules()] == [("a", 0.8), ("a", 0.6)]
    assert str(tree.rules(label="b")) == "always: a, 140 of 200 rows; 10% b"
    assert len(tree.rules(label="c")) == 2


def test_tree_plot_marks_the_class_as_a_prediction_and_colors_by_rate():
    texts = fit_rates(5, 30).plot(ax=Figure().subplots()).texts
    assert texts[2].get_text().splitlines() == ["x > 0.5", "predicts False", "970 of 1,000 rows", "3% True"]
    root, low, high = (sum(text.get_bbox_patch().get_facecolor()) for text in texts)
    assert low > root > high


def test_forest_explains_the_positive_class_even_if_it_is_not_predicted():
    X, y = make_three_classes()
    forest = RandomForestClassifier(5, random_state=0).fit(X, y == "c")
    explanation = forest.explain([[0.1, 0.1, 0.1]])
    assert str(explanation).startswith("Row 0: False")
    assert "vote for True" in str(explanation)
    assert explanation.plot(ax=Figure().subplots()).get_xlabel() == "Vote for True"


@pytest.mark.parametrize(("label", "class_index"), [(None, 0), ("b", 1), ("c", 2)])
def test_label_selects_the_class_of_a_forest_explanation(label, class_index):
    X, y = make_three_classes()
    forest = RandomForestClassifier(5, max_features=None, random_state=0).fit(X, y)
    explanation = forest.explain(np.full((2, 3), 0.1), label=label)[1]
    assert f"vote for {'abc'[class_index]}" in str(explanation)
    widths = [bar.get_width() for bar in explanation.plot(ax=Figure().subplots()).patches]
    assert_allclose(sorted(widths), sorted(explanation.contributions[0, :, class_index]))


def test_several_outputs_take_a_label_for_each():
    X, y = make_three_classes()
    tree = DecisionTreeClassifier(max_depth=2).fit(X, np.column_stack([y, np.where(y == "a", "a", "z")]))
    assert tree.rules(label=["c", None])[0].label == ("c", "z")
    assert tree.rules(label="a")[0].label == ("a", "a")
    with pytest.raises(ValueError, match="one for each of 2 outputs"):
        tree.rules(label=["a"])


@pytest.mark.parametrize("label", ["True", 2, [True], np.array([False, True])])
def test_unknown_label_is_rejected_with_the_classes(label):
    with pytest.raises(ValueError, match=r"label must be None or one of the classes \[False, True\]"):
        fit_rates(1, 2).explain([[0]], label=label)


def test_regressor_rejects_a_label():
    with pytest.raises(ValueError, match="None for a regressor"):
        DecisionTreeRegressor().fit([[0], [1]], [0, 1]).rules(label=1)
