"""The radix sort, and the column ranks of trees."""

import numba
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from fastneighbors.core.algorithms.sorting import allocate_radix_scratch, argsort_by_radix
from fastneighbors.core.data.validation import ANY_COLUMNS, read_training_table
from fastneighbors.core.parallel.pool import Job
from tests.samples import DISTRIBUTIONS, distribution_names, dtypes, generators
from trees.data.ranks import rank_columns
from trees.data.source import DenseSource


@given(
    rng=generators,
    count=st.sampled_from([1, 2, 70, 5000]),
    key_range=st.sampled_from([1, 2, 3000, 2**31 - 1]),
)
def test_radix_sort_matches_stable_argsort(rng, count, key_range):
    keys = rng.integers(0, key_range, count, np.int32)
    scratch = allocate_radix_scratch(count)
    _sort_keys(scratch, keys, count)
    assert_array_equal(scratch.order, keys.argsort(kind="stable"))


@numba.njit
def _sort_keys(scratch, keys, count):
    argsort_by_radix(scratch, keys, count)


@given(
    rng=generators,
    kind=distribution_names,
    dtype=dtypes,
    shape=st.sampled_from([(1, 1), (50, 14), (70_000, 5)]),
)
def test_ranks_are_dense_and_ordered(rng, kind, dtype, shape):
    X = DISTRIBUTIONS[kind](rng, shape).astype(dtype)
    X[:, ::2] = np.rint(X[:, ::2])
    X[rng.random(shape) < rng.choice([0, 0.1], shape[1])] = rng.choice([np.nan, -np.nan])
    expected = [(np.unique(column, return_inverse=True)[1] + 1) * ~np.isnan(column) for column in X.T]
    source = DenseSource(read_training_table(X, ANY_COLUMNS), Job(2))
    ranks, max_ranks, has_missing = rank_columns(source, Job(2))
    assert_array_equal(ranks.T[: shape[1]], expected)
    assert_array_equal(max_ranks, np.max(expected, axis=1))
    assert_array_equal(has_missing, np.isnan(X).any(axis=0))
