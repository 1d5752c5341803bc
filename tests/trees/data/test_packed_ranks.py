"""Packing in place preserves every rank, and releases the memory that it saves."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from trees.data.packed_ranks import pack_ranks


@pytest.mark.parametrize(
    ("bit_counts", "expected_word_count"),
    [([0], 1), ([31], 1), ([31] * 5, 3), ([31, 31, 2], 1), ([31, 31, 3], 2), ([1] * 65, 2), ([9] * 784, 112)],
)
def test_packed_ranks_equal_the_original_ranks(bit_counts, expected_word_count, monkeypatch):
    monkeypatch.setattr("trees.data.packed_ranks._VALUES_PER_CALL", 100)
    column_count = len(bit_counts)
    max_ranks = 2 ** np.array(bit_counts) - 1
    expected = np.random.default_rng(0).integers(0, max_ranks, (301, column_count), endpoint=True)
    expected[7] = max_ranks
    ranks = np.pad(expected, ((0, 0), (0, column_count % 2))).astype(np.int32)
    words, fields = pack_ranks(ranks, max_ranks)
    assert_array_equal((words[:, fields["word"]] >> fields["shift"]) & fields["mask"], expected)
    assert words.shape == (301, expected_word_count)
    assert words.base.nbytes == words.nbytes
