import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone

from trees import RandomForestClassifier
from trees.distributed import fit_forest

X = np.random.default_rng(0).standard_normal((4000, 3))
y = X[:, 1] > 1.65


def test_balanced_forest_covers_every_row_as_a_local_fit_does(client):
    forest = RandomForestClassifier(12, class_weight="balanced", random_state=0)
    expected = clone(forest).fit(X, y)
    fit_forest(forest, X, y, client=client)
    assert not np.isnan(forest.oob_decision_function_).any()
    assert_array_equal(forest.oob_decision_function_, expected.oob_decision_function_)


@pytest.mark.parametrize("labels", [y, np.where(y, np.arange(4000) % 40, -1)], ids=["binary", "many classes"])
def test_sharded_balanced_forest_finds_the_informative_column(client, labels):
    forest = RandomForestClassifier(12, class_weight="balanced", random_state=0).fit(X[:500], labels[:500])
    fit_forest(forest, da.from_array(X, (1000, 3)), da.from_array(labels, 1000), client=client, max_rows=2000)
    assert forest.feature_importances_[1] > 0.6
    assert forest.oob_score_ > 0.9
    assert not hasattr(forest, "oob_decision_function_")
