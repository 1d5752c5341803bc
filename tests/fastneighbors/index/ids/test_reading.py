"""The containers and values that `ids=` accepts, and the errors for the others."""

from collections import deque

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from fastneighbors import NeighborIndex

X = np.arange(6.0).reshape(3, 2)
CONTAINERS = {
    "list": list,
    "tuple": tuple,
    "deque": deque,
    "iterator": iter,
    "dict_keys": lambda ids: dict.fromkeys(ids).keys(),
    "array": np.array,
    "strided_array": lambda ids: np.array(ids[::-1])[::-1],
    "swapped_array": lambda ids: np.array(ids).astype(np.array(ids).dtype.newbyteorder()),
    "object_array": lambda ids: np.array(ids, object),
    "numpy_scalars": lambda ids: list(np.array(ids)),
    "pandas_series": lambda ids: pd.Series(ids, index=[2, 0, 1]),
    "pandas_nullable": lambda ids: pd.Series(ids).convert_dtypes(),
    "pandas_categorical": pd.Categorical,
    "pandas_index": pd.Index,
    "pandas_frame": lambda ids: pd.DataFrame({"id": ids}),
    "polars_series": pl.Series,
    "arrow_array": pa.array,
    "arrow_dictionary": lambda ids: pa.chunked_array([pa.array(ids).dictionary_encode()]),
}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("ids", [[2**62 + 1, -5, 2**62], ["b", "", "日本"]], ids=["integers", "strings"])
def test_every_container_gives_the_same_ids(container, ids):
    convert = CONTAINERS[container]
    index = NeighborIndex(X, ids=convert(ids))
    assert index.query(X[:1], 3, allowed=convert(ids))[1].tolist() == [ids]
    assert index.ids.dtype == (object if isinstance(ids[0], str) else np.int64)
    assert_array_equal(index.get_rows(convert(ids[::-1])), X[::-1])
    index.upsert(X[::-1], convert(ids))
    assert index.query(X[:1], 3)[1].tolist() == [ids[::-1]]
    index.remove(convert(ids))
    assert not len(index)


@pytest.mark.parametrize(
    "ids",
    [
        [-(2**63), 2**63 - 1, -1],
        [2**64 - 1, 2**63, 0],
        range(2**64 - 3, 2**64),
        np.array([3, 2, 1], np.uint8),
        ["a", "a\0", "a\0\0"],
        ["\udc80", "\ud83d\ude00", "\U0001f600"],
        ["é", "e\u0301", "x" * 100_000],
        np.array(["1", "01", "1 "], np.dtypes.StringDType()),
    ],
)
def test_unusual_ids_stay_exact(ids, tmp_path):
    index = NeighborIndex(X[:1], ids=ids[:1])
    index.add(X[1:], ids[1:])
    index.save(tmp_path / "index")
    for each in (index, NeighborIndex.load(tmp_path / "index")):
        assert each.query(X, 1)[1].ravel().tolist() == list(ids)
        assert_array_equal(np.vstack([each.get_rows(row_id) for row_id in ids]), X)


def test_integers_with_the_same_bits_are_different_ids():
    assert 2**64 - 1 not in NeighborIndex(X, ids=[-1, 0, 1])
    index = NeighborIndex(X, ids=[0, 1, 2])
    index.add(X[:1], [2**64 - 1])
    assert (index.ids.dtype, index.ids.tolist(), -1 in index) == (np.uint64, [0, 1, 2, 2**64 - 1], False)
    with pytest.raises(ValueError, match=f"ids {2**64 - 1} and -1 cannot be in one index"):
        index.upsert(X[:1], [-1])


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (["a", "b", "a"], "duplicate id 'a' at indices 0 and 2"),
        (np.array([4, 7, 7]), "duplicate id 7 at indices 1 and 2"),
        (["a", 1, "b"], "'a' at index 0 and 1 at index 1"),
        (["a", None, "b"], r"missing id \(None\) at index 1"),
        (pd.Series([1, 2, None]), "missing id .* at index 2"),
        (pd.Series([1, 2, None], dtype="Int64"), "missing id .* at index 2"),
        (pd.Series(["a", "b", None], dtype="string"), "missing id .* at index 2"),
        (pl.Series([1, None, 3]), "missing id .* at index 1"),
        (pa.array(["a", None, "b"]).dictionary_encode(), "missing id .* at index 1"),
        (np.ma.array([1, 2, 3], mask=[0, 1, 0]), "missing id .* at index 1"),
        ([1, 2.0, 3], "the float 2.0 at index 1"),
        ([2, 3, True], "the bool True at index 2"),
        ([b"a", b"b", b"c"], "the bytes b'a' at index 0"),
        (np.arange(3).astype("M8[ns]"), "the datetime64"),
        ([("a", "b"), ("c",), ()], "the tuple"),
        ([1, 2, 2**64], f"{2**64}, which does not fit in 64 bits"),
        ([-1, 2, 2**63], "neither int64 nor uint64"),
        ({1, 2, 3}, "has no order"),
        ({"a": 2, "b": 1, "c": 0}, "either its keys or its values"),
        (deque(["a", "b", 1]), "'a' at index 0 and 1 at index 2"),
        ("abc", "each of the 3 rows of X, but has 1"),
    ],
)
def test_invalid_ids_are_rejected(ids, message):
    with pytest.raises(ValueError, match=message):
        NeighborIndex(X, ids=ids)


def test_index_keeps_its_own_copy_of_the_ids():
    ids = np.array([5, 6, 7])
    index = NeighborIndex(X, ids=ids)
    ids[:] = 0
    index.ids[:] = 0
    assert index.ids.tolist() == [5, 6, 7]


@pytest.mark.parametrize("ids", [None, range(3)])
def test_mapping_to_booleans_is_rejected(ids):
    index = NeighborIndex(X, ids=ids)
    is_selected = {0: False, 1: True}
    with pytest.raises(ValueError, match="allowed has a mapping to booleans"):
        index.query(X, 1, allowed=is_selected)
    with pytest.raises(ValueError, match="ids has a mapping to booleans"):
        index.remove(is_selected)
    assert len(index) == 3


def test_exclude_takes_ordered_containers_of_any_collections():
    index = NeighborIndex(X, ids=list("abc"))
    ratings = {"a": 0, "b": 5}
    assert index.query(X[:2], 1, exclude=deque([ratings, deque("b")]))[1].tolist() == [["c"], ["a"]]
    with pytest.raises(ValueError, match="in the order of the queries, but is a dict"):
        index.query(X[:1], 1, exclude={0: ["a"]})
