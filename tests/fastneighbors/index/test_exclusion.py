"""`exclude=` returns the nearest of the remaining rows."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from fastneighbors import NeighborIndex
from tests import naive

X = np.random.default_rng(0).integers(0, 8, (900, 3)).astype(float)  # Many distances are equal.


@pytest.mark.parametrize("backend", ["brute", "kdtree"])
@pytest.mark.parametrize("allowed_fraction", [None, 0.9, 0.1])
@pytest.mark.parametrize("is_self_query", [False, True])
def test_results_match_naive_reference(backend, allowed_fraction, is_self_query, monkeypatch):
    monkeypatch.setattr("fastneighbors.index.search._BATCH_BYTES", 300_000)
    rng = np.random.default_rng(1)
    index = NeighborIndex(X, backend=backend)
    index.remove([0, 7])
    is_live = np.isin(np.arange(len(X)), index.ids)
    allowed = allowed_fraction and rng.random(len(X)) < allowed_fraction
    is_eligible = is_live if allowed is None else is_live & allowed
    Q = None if is_self_query else X[:40] + 0.5
    distances = naive.compute_eligible_distances(X, Q, is_allowed=is_eligible)
    distances = distances[is_live] if is_self_query else distances
    order = distances.argsort(kind="stable")
    # Each query excludes its nearest rows, up to all but k, one of them twice, and a removed row.
    counts = rng.choice([0, 1, 20, is_eligible.sum() - 6], len(order), p=[0.3, 0.3, 0.3, 0.1])
    exclude = [np.r_[ids[:count], ids[:count][:1], 7] for ids, count in zip(order, counts, strict=True)]
    expected_ids = np.take_along_axis(order, counts[:, None] + np.arange(5), 1)
    expected = np.take_along_axis(distances, expected_ids, 1), expected_ids
    assert_array_equal(index.query(Q, 5, allowed=allowed, exclude=exclude), expected)


def test_approximate_search_keeps_its_recall_on_the_remaining_rows():
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((20_300, 12), np.float32)
    Q, rows = rows[:300], rows[300:]
    distances, ids = NeighborIndex(rows, backend="brute").query(Q, 65)
    index = NeighborIndex(rows, backend="ivf", recall=0.8)
    assert index.query(Q, 65)[1].tolist() != ids.tolist()
    actual_distances, actual_ids = index.query(Q, 5, exclude=ids[:, :60])
    assert not (actual_ids[:, :, None] == ids[:, None, :60]).any()
    assert np.mean(actual_distances <= distances[:, -1:]) >= 0.8


@pytest.mark.parametrize("convert", [list, tuple, iter, pd.Series, pl.Series, pa.array])
def test_columns_of_lists_are_accepted(convert):
    index = NeighborIndex(np.arange(3.0)[:, None], ids=["aa", "bb", "cc"])
    exclude = convert([["aa", "unknown"], [], None, ["bb", "aa"]])
    assert index.query(np.zeros((4, 1)), 1, exclude=exclude)[1].tolist() == [["bb"], ["aa"], ["aa"], ["cc"]]


def test_user_without_a_history_excludes_nothing():
    exclude = pd.Series(["known", "new"]).map({"known": [0]})
    assert NeighborIndex([[0], [1]]).query([[0], [0]], 1, exclude=exclude)[1].tolist() == [[1], [0]]


def test_included_self_precedes_the_remaining_rows():
    index = NeighborIndex(np.arange(3.0)[:, None], ids=list("abc"))
    ids = index.query(k=2, include_self=True, exclude=[{"a", "b"}, {"a"}, set()])[1]
    assert ids.tolist() == [["a", "c"], ["b", "c"], ["c", "b"]]


def test_no_queries_give_empty_results():
    assert NeighborIndex(X).query(X[:0], 2, exclude=[])[1].shape == (0, 2)


@pytest.mark.parametrize(
    ("exclude", "message"),
    [
        (["a", "b"], r"exclude\[0\] is 'a'"),
        ("ab", r"exclude\[0\] is 'ab'"),
        ([["a"]], "each of the 2 queries, but has 1"),
        ([["a"], [1]], "only integers or only strings"),
        ([[0], [1]], "has the integer 0, but the ids of the index are strings"),
        ([[["a", "b"]], []], "nested"),
        ([["a"], ["a", "c"]], r"k is 2, but exclude\[1\] leaves only 1 rows"),
    ],
)
def test_invalid_exclusions_are_rejected(exclude, message):
    with pytest.raises(ValueError, match=message):
        NeighborIndex(X[:3], ids=list("abc")).query(X[:2], 2, exclude=exclude)


@pytest.mark.parametrize("ids", [None, range(6)])
def test_integer_masks_are_not_read_as_ids(ids):
    index = NeighborIndex(np.arange(6.0)[:, None], ids=ids)
    masks = np.array([[0, 0, 1, 1, 0, 0]])
    with pytest.raises(ValueError, match="exclude looks like a mask of 0s and 1s"):
        index.query([[0.0]], 1, exclude=masks)
    with pytest.raises(ValueError, match="allowed looks like a mask of 0s and 1s"):
        index.query([[0.0]], 1, allowed=masks[0])
    assert index.query([[0.0]], 1, exclude=[[0, 1, 1]])[1] == 2
    assert index.query([[5.0]], 1, allowed=[0, 1, 1])[1] == 1
