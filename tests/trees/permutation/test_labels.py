"""`permutation_importance` matches columns and classes as `predict` and `score` do."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from trees import RandomForestClassifier, permutation_importance

X = np.random.default_rng(0).random((200, 3))
y = np.where(X[:, 0] > 0.5, "late", "early")


@pytest.mark.parametrize("labels", [[("a", 1), ("a", 2), ("b", 1)], [0.5, 1.5, 2.5], [101, 102, 103]])
def test_results_follow_reordered_columns(labels):
    frame = pd.DataFrame(X, columns=pd.Index(labels))
    forest = RandomForestClassifier(10, random_state=0).fit(frame, y)
    result = permutation_importance(forest, frame.iloc[:, ::-1], y, random_state=0)
    assert_array_equal(result.importances_mean > 0.3, [False, False, True])
    grouped = permutation_importance(forest, frame.iloc[:, ::-1], y, groups=labels[:1], random_state=0)
    assert_array_equal(grouped.importances[0], result.importances[2])


def test_other_spelling_of_a_class_raises():
    forest = RandomForestClassifier(2).fit(X, y)
    with pytest.raises(ValueError, match="' late '"):
        permutation_importance(forest, X, np.where(y == "late", " late ", y))
