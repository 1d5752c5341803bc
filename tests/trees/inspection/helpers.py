"""Helpers of the inspection tests."""

import pandas as pd

from trees import DecisionTreeRegressor


def format_rules(column, y, **parameters):
    """Fit a regression tree on one column named "x", and return the text of each rule."""
    return str(DecisionTreeRegressor(**parameters).fit(pd.DataFrame({"x": column}), y).rules()).splitlines()
