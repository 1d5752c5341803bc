"""Duplicates from joins and oversampling are detected, and natural repeats are not."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

from fastneighbors.core.data.duplicates import find_duplicate_groups
from fastneighbors.core.data.groups import encode_groups
from fastneighbors.core.data.validation import ANY_COLUMNS, read_training_table
from fastneighbors.core.parallel.pool import Job

RECORD_COUNT = 400


def find_groups(X, y):
    return find_duplicate_groups(read_training_table(X, ANY_COLUMNS, "from_dtype"), y[None], Job(1))


def make_records(kind):
    rng = np.random.default_rng(0)
    normal = rng.standard_normal((RECORD_COUNT, 6))
    labels = rng.integers(2, size=RECORD_COUNT)
    return {
        "continuous": (normal, labels),
        "one column": (normal[:, :1], labels),
        "missing values": (np.where(normal > 1, np.nan, normal), labels),
        "extreme values": (np.clip(normal, -3, 3) * 5e307, labels),
        "many combinations": (rng.integers(20, size=normal.shape), labels),
        "few combinations": (rng.integers(4, size=(RECORD_COUNT, 3)), normal[:, 0]),
        "a few conflicts": (np.concatenate([normal[:-8], normal[:8]]), np.arange(RECORD_COUNT) // 8 % 2),
        "sparse": (scipy.sparse.random_array((RECORD_COUNT, 9999), density=0.002, rng=rng).tocsr(), labels),
    }[kind]


@pytest.mark.parametrize(
    "kind",
    [
        "continuous",
        "one column",
        "missing values",
        "extreme values",
        "many combinations",
        "few combinations",
        "a few conflicts",
        "sparse",
    ],
)
def test_copies_of_a_row_form_one_group(kind):
    X, y = make_records(kind)
    assert find_groups(X, y) is None
    rng = np.random.default_rng(1)
    for copy_counts in (2, rng.integers(1, 6, RECORD_COUNT)):
        rows = rng.permutation(np.repeat(np.arange(RECORD_COUNT), copy_counts))
        assert_array_equal(find_groups(X[rows], y[rows]), encode_groups(rows))


def test_oversampled_rows_are_grouped_but_a_default_value_is_not():
    X, y = make_records("continuous")
    rows = np.concatenate([np.arange(RECORD_COUNT), np.repeat(np.arange(8), 300)])
    assert_array_equal(find_groups(X[rows], y[rows]), rows)
    assert find_groups(X[rows[:700]], y[rows[:700]]) is None


def test_repeated_discrete_table_is_grouped_by_copy():
    rng = np.random.default_rng(0)
    table = np.tile(rng.integers(4, size=(RECORD_COUNT, 4)), (3, 1))
    groups = find_groups(table[:, :3], table[:, 3] % 2)
    assert_array_equal(np.bincount(groups), np.full(RECORD_COUNT, 3))
    assert (np.ptp((table % [4, 4, 4, 2])[groups.argsort()].reshape(-1, 3, 4), axis=1) == 0).all()


@pytest.mark.parametrize("target_type", ["deterministic", "noisy labels", "rounded"])
@pytest.mark.parametrize("row_count", [300, 5000])
@pytest.mark.parametrize("shape", [(500, 1), (25, 2), (4, 5), (2, 10)])
def test_natural_repeats_are_independent(shape, row_count, target_type):
    value_count, column_count = shape
    rng = np.random.default_rng(0)
    X = rng.integers(value_count, size=(row_count, column_count))
    y = X @ rng.standard_normal(column_count)
    noise = rng.standard_normal(row_count)
    y = {"deterministic": y, "noisy labels": y + noise > y.mean(), "rounded": np.rint(y + noise)}[target_type]
    assert find_groups(X / 10, y) is None


def test_noisy_observations_of_a_few_continuous_rows_are_independent():
    X, y = make_records("continuous")
    rng = np.random.default_rng(0)
    rows = rng.integers(RECORD_COUNT, size=4000)
    assert find_groups(X[rows], y[rows] ^ (rng.random(4000) < 0.05)) is None
    assert find_groups(X[rows % 50], y[rows % 50]) is None


def test_large_table_is_decided_by_a_sample_of_its_cells():
    rng = np.random.default_rng(0)
    X = rng.integers(10, size=(80_000, 5))
    assert find_groups(X, X.sum(axis=1)) is None
    X = rng.standard_normal((80_000, 2))
    for rows in (np.arange(80_000) // 2, np.r_[:70_000, np.arange(10_000) % 10]):
        assert_array_equal(find_groups(X[rows], X[rows, 0] > 0), rows)
