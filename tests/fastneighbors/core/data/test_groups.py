"""The `groups` argument is read from any container, and invalid labels are explained."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from fastneighbors.core.data.groups import read_groups

NAMES = ["b", "a", "b", "c"]


@pytest.mark.parametrize(
    "groups",
    [
        NAMES,
        np.array(NAMES),
        pd.Series(NAMES, dtype="category"),
        pd.DataFrame({"id": NAMES}),
        pl.Series(NAMES),
        pa.array(NAMES).dictionary_encode(),
        [2**62 + 1, 2**62, 2**62 + 1, 0.5],
        pd.Series([7, "7", 7, (1, 2)]),
        pd.to_datetime(["2024-02-01", "2024-01-01", "2024-02-01", "2024-03-01"]),
    ],
    ids=type,
)
def test_groups_are_numbered_by_first_row(groups):
    assert_array_equal(read_groups(groups, 4), np.array([0, 1, 0, 2], np.uint32), strict=True)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([1, 2, 3], "each of the 4 rows"),
        (np.eye(4), r"shape \(4, 4\)"),
        ("customer", r"such as X\['customer'\]"),
        ([1, 2, np.nan, 3], "missing value at row 2"),
        (["a", None, "b", "c"], "missing value at row 1"),
        (pd.Series([1, 2, 3, None], dtype="Int64"), "missing value at row 3"),
        (pd.Series([[1], [2], [3], [4]]), "integers or strings"),
        ([5, 5, 5, 5], "at least 2 groups"),
    ],
)
def test_invalid_groups_are_rejected(groups, message):
    with pytest.raises(ValueError, match=message):
        read_groups(groups, 4)
