"""The counting sort."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from fastneighbors.core.algorithms.counting_sort import group_by_key
from tests.samples import generators


@given(rng=generators, count=st.integers(0, 300), n_buckets=st.integers(1, 40))
def test_group_by_key_matches_stable_argsort(rng, count, n_buckets):
    keys = rng.integers(n_buckets, size=count)
    order, offsets = group_by_key(keys, n_buckets)
    assert_array_equal(order, keys.argsort(kind="stable"))
    assert_array_equal(offsets, np.sort(keys).searchsorted(np.arange(n_buckets + 1)))
