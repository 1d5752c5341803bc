"""`NeighborIndex.query(include_self=True)`."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fastneighbors import NeighborIndex
from tests import naive

X = np.random.default_rng(0).integers(3, size=(60, 3)).astype(float)  # Most rows have duplicates.


@pytest.mark.parametrize("k", [1, 2, 7, len(X)])
@pytest.mark.parametrize("metric", ["euclidean", "inner_product"])
def test_each_row_precedes_its_other_neighbors(metric, k):
    distances, ids = NeighborIndex(X, metric, "brute").query(k=k, include_self=True)
    expected_distances, expected_ids = naive.find_neighbors(X, None, k - 1, metric)
    assert_array_equal(ids, np.c_[np.arange(len(X)), expected_ids])
    assert_array_equal(distances, np.c_[np.zeros(len(X)), expected_distances])


def test_first_column_holds_the_ids_after_updates_and_with_a_filter():
    index = NeighborIndex(X[:50], backend="brute")
    index.remove(np.arange(0, 40, 2))
    index.add(X[50:])
    allowed = index.ids[::3]
    ids = index.query(k=4, allowed=allowed, include_self=True)[1]
    assert_array_equal(ids, np.c_[index.ids, index.query(k=3, allowed=allowed)[1]])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"Q": X, "include_self": True}, "include_self=True requires Q=None"),
        ({"include_self": "no"}, "include_self.*True or False"),
        ({"k": len(X) + 1, "include_self": True}, "k must be between 1 and 60, got 61"),
        ({"k": 0, "include_self": True}, "k must be between 1 and 60, got 0"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises(ValueError, match=message):
        NeighborIndex(X, backend="brute").query(**arguments)
