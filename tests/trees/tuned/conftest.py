import pytest

from tests.trees.tuned.helpers import reduce_tree_counts


@pytest.fixture
def few_trees(monkeypatch):
    reduce_tree_counts(monkeypatch)
