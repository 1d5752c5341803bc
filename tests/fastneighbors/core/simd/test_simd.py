"""SIMD intrinsics in isolation. Most are also tested through the kernels that use them."""

import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from fastneighbors.core import simd
from fastneighbors.core.algorithms.partition import MASK_LANES, apply_swaps, plan_partition_swaps
from tests.samples import generators
from trees.criteria.base import log2


@numba.njit
def apply_log2(values):
    for offset in range(0, len(values), 8):
        simd.store(values, offset, log2(simd.load(values, offset, 8)))
    return values


@numba.njit
def partition_payload(keys, count, threshold, is_reversed, payload):
    swap_indices = np.empty(count, np.uint32)
    n_left, n_swaps = plan_partition_swaps(keys, count, threshold, is_reversed, swap_indices)
    apply_swaps(payload, swap_indices, n_swaps)
    return n_left


@numba.njit(boundscheck=True)
def sum_vector(values, offset):
    return simd.reduce_sum(simd.load(values, offset, 8))


def test_log2_matches_numpy():
    rng = np.random.default_rng(0)
    values = np.r_[10 ** rng.uniform(-300, 300, 4000), 1 + rng.normal(0, 1e-6, 400), 2.0 ** np.arange(-4, 4)]
    assert_allclose(apply_log2(values.copy()), np.log2(values), rtol=1e-15)


@given(rng=generators, count=st.integers(0, 200), threshold=st.integers(-1, 10), is_reversed=st.booleans())
def test_partition_moves_selected_keys_left(rng, count, threshold, is_reversed):
    keys, order = rng.integers(0, 10, count + MASK_LANES), np.arange(count)
    n_left = partition_payload(keys, count, threshold, is_reversed, order)
    assert sorted(order[:n_left]) == np.flatnonzero((keys[:count] <= threshold) != is_reversed).tolist()
    assert sorted(order) == list(range(count))


@pytest.mark.parametrize("offset", [-1, 3])
def test_bounds_checks_cover_every_lane(offset):
    assert sum_vector(np.ones(10), 2) == 8
    with pytest.raises(IndexError):
        sum_vector(np.ones(10), offset)
