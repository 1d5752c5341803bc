"""The rules of a tree, and the decision path of a row."""

import re

import numpy as np
import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from tests.samples import generators, make_mixed_rows
from tests.trees.inspection.helpers import format_rules
from trees import DecisionTreeClassifier, DecisionTreeRegressor


def evaluate_rule(rule, X):
    is_satisfied = np.ones(len(X), bool)
    for condition in rule.conditions:
        values = X[:, int(condition.column[1:])]
        inside = (
            (condition.low < values) & (values <= condition.high)
            if condition.levels is None
            else np.isin(values, condition.levels)
        )
        is_satisfied &= np.where(np.isnan(values), condition.allows_missing, inside)
    return is_satisfied


def test_path_text_lists_conditions_prediction_and_support():
    table = pd.DataFrame({"age": [20] * 74 + [40] * 90, "income": ([6e4] * 44 + [4e4] * 30) + [6e4] * 90})
    y = ["approve"] * 41 + ["refuse"] * 123
    model = DecisionTreeClassifier().fit(table, y)
    assert "age <= 30, income > 50000: approve, 41 of 44 rows" in str(model.explain(table[:1]))
    path = model.explain(table[:1].assign(age=np.nan)).paths()
    assert str(path) == "age is missing: refuse, 90 of 90 rows; 100% refuse"
    assert "approve, 93% in 44 rows" in str(model.fit(table, y, np.full(164, 0.3)).rules())


@settings(max_examples=20)
@given(rng=generators, has_categories=st.booleans(), simplify=st.booleans())
def test_each_row_satisfies_exactly_one_rule_and_its_path(rng, has_categories, simplify):
    X, y, category_options = make_mixed_rows(rng, 300, has_categories)
    model = DecisionTreeClassifier(min_samples_leaf=4, random_state=0, **category_options).fit(
        X[:200], y[:200] > 0
    )
    rules = model.rules(simplify=simplify)
    is_satisfied = np.array([evaluate_rule(rule, X) for rule in rules])
    assert_array_equal(is_satisfied.sum(axis=0), 1)
    assert_array_equal([rules[index].prediction for index in is_satisfied.argmax(axis=0)], model.predict(X))
    assert all(
        len({condition.column for condition in rule.conditions}) == len(rule.conditions) for rule in rules
    )
    assert sum(rule.n_rows for rule in rules) == 200
    if simplify:
        assert len({(model.tree_.parents[rule.node], rule.probability) for rule in rules}) == len(rules)
    else:
        assert len(rules) == model.get_n_leaves()
    path = model.explain(X)[-1].paths()[0]
    assert_array_equal(evaluate_rule(path, X), model.apply(X) == model.apply(X[-1:]))


def test_rules_describe_missing_values_and_categories():
    assert format_rules([1, 1, np.nan], [1, 1, 2]) == [
        "x is not missing: 1, 2 rows",
        "x is missing: 2, 1 row",
    ]
    assert format_rules([1, 2, 3, np.nan], [1, 2, 3, 2])[1] == "(1.5 < x <= 2.5 or missing): 2, 2 rows"
    assert format_rules(list("abcdef"), [1, 2, 2, 2, 2, 1]) == [
        "x in {'a', 'f'}: 1, 2 rows",
        "x not in {'a', 'f'}: 2, 4 rows",
    ]
    assert format_rules(["a", "b", None], [1, 2, 2]) == [
        "x = 'a': 1, 1 row",
        "(x = 'b' or missing): 2, 2 rows",
    ]
    assert format_rules([1, 2], [3, 3]) == ["always: 3, 2 rows"]
    table = pd.DataFrame({"x": [f"n{code}" for code in range(200)] * 10})
    model = DecisionTreeRegressor().fit(table, np.arange(2000) % 2)
    assert re.search(r"x in \{'n77', .* and 88 more\}: 1,", str(model.explain(table[77:78])))
    assert "x is missing or unseen" in str(model.explain(pd.DataFrame({"x": ["new"]})))
