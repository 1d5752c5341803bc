"""The single-pass build of large tables, which skips deduplication and validates while it encodes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from fastneighbors import NeighborIndex
from tests import naive
from tests.samples import DISTRIBUTIONS, distribution_names, dtypes, generators


@given(
    rng=generators,
    kind=distribution_names,
    dtype=dtypes,
    n_rows=st.sampled_from([3, 64, 65, 1000]),
    n_columns=st.sampled_from([1, 7, 33]),
    metric=st.sampled_from(["euclidean", "manhattan"]),
)
def test_duplicates_that_the_sample_missed_are_all_returned(rng, kind, dtype, n_rows, n_columns, metric):
    X = DISTRIBUTIONS[kind](rng, (n_rows, n_columns)).astype(dtype)[rng.integers(n_rows, size=n_rows)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fastneighbors.backends.brute.packing._VALUES_PER_TASK", 1000)
        patch.setattr("fastneighbors.backends.brute.packing._ENCODE_SECONDS_PER_VALUE", 1)
        patch.setattr("fastneighbors.backends.brute.searcher._CACHE_BYTES", 0)
        patch.setattr("fastneighbors.backends.brute.searcher.draw_duplicate_free_sample", lambda *_: X[:3])
        index = NeighborIndex(X, metric, "brute", n_jobs=3)
    k = min(10, n_rows - 1)
    for Q in (X[:20] + 0.5, None):
        distances, ids = index.query(Q, k)
        expected = naive.find_neighbors(X, Q, k, metric)
        assert_array_equal(ids, expected[1])
        assert_allclose(distances, expected[0])


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("column", [0, 10])
def test_encoding_rejects_invalid_values_and_accepts_the_largest_valid_one(metric, order, column):
    X = np.random.default_rng(0).standard_normal((30_001, 11)).copy(order)
    for invalid_value in (np.nan, -np.inf, 1.01e140):
        X[-1, column] = invalid_value
        with pytest.raises(ValueError, match=f"row 30000, column {column}"):
            NeighborIndex(X, metric, "brute")
    X[-1, column] = 1e140
    assert NeighborIndex(X, metric, "brute").query(X[-1:], 1) == (0, 30_000)
