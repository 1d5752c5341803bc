"""`estimators_` rejects every modification."""

import copy
import operator
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

from trees import RandomForestRegressor

X = np.random.default_rng(0).random((30, 2)).astype(np.float32)
EDITS = {
    "append": lambda forest: forest.estimators_.append(forest[0]),
    "extend": lambda forest: forest.estimators_.extend(forest),
    "insert": lambda forest: forest.estimators_.insert(0, forest[0]),
    "remove": lambda forest: forest.estimators_.remove(forest[0]),
    "pop": lambda forest: forest.estimators_.pop(),
    "clear": lambda forest: forest.estimators_.clear(),
    "sort": lambda forest: forest.estimators_.sort(key=id),
    "reverse": lambda forest: forest.estimators_.reverse(),
    "set item": lambda forest: operator.setitem(forest.estimators_, 0, forest[1]),
    "delete slice": lambda forest: operator.delitem(forest.estimators_, slice(2)),
    "+=": lambda forest: operator.iadd(forest.estimators_, [forest[0]]),
    "*=": lambda forest: operator.imul(forest.estimators_, 2),
    "set attribute": lambda forest: setattr(forest, "estimators_", forest[:2]),
    "delete attribute": lambda forest: delattr(forest, "estimators_"),
}


@pytest.fixture
def forest():
    return RandomForestRegressor(3, random_state=0).fit(X, X[:, 0])


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_edit_raises(forest, edit):
    with pytest.raises(TypeError, match="estimators_ is read-only"):
        edit(forest)
    assert len(forest.estimators_) == 3


def test_copies_are_plain_lists(forest):
    trees = forest.estimators_
    for copied in (trees[:], trees.copy(), copy.deepcopy(trees), pickle.loads(pickle.dumps(trees))):
        assert type(copied) is list
        assert len(copied) == 3


def test_remedies_in_the_message_work(forest):
    exported = forest.to_sklearn()
    del exported.estimators_[0]
    assert_allclose(exported.predict(X), np.mean([tree.predict(X) for tree in forest[1:]], axis=0))
    assert len(forest.set_params(warm_start=True, n_estimators=5).fit(X, X[:, 0]).estimators_) == 5
