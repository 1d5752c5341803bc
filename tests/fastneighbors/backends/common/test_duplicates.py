"""Identical rows form one group, even if their values have few distinct bits to hash."""

import numpy as np
import pytest

from fastneighbors.backends.common.duplicates import draw_duplicate_free_sample, read_deduplicated_rows
from fastneighbors.core.data.table import wrap_rows
from fastneighbors.core.parallel.pool import Job


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n_columns", [3, 8, 24, 43])
@pytest.mark.parametrize(
    "values", [[0, 1], [-1, 1], [-0.0, 0, 0, 0, 0, 0, 2], range(9), [5e6, 5e6 + 1], [0.3, 0.1 + 0.2]], ids=str
)
def test_duplicates_are_linked_in_id_order(dtype, n_columns, values):
    rng = np.random.default_rng(0)
    rows = rng.choice(values, (3000, n_columns)).astype(dtype)[rng.integers(3000, size=9000)]
    copied_rows, first_ids, next_duplicate = read_deduplicated_rows(wrap_rows(rows), Job(2))
    assert np.array_equal(copied_rows[:], rows)
    expected = np.full(len(rows), -1)
    first_rows = {}
    for row in reversed(range(len(rows))):
        key = tuple(rows[row].tolist())
        expected[row] = first_rows.get(key, -1)
        first_rows[key] = row
    assert sorted(first_ids) == sorted(first_rows.values())
    assert next_duplicate.tolist() == expected.tolist()


def test_hash_collisions_lose_no_row(monkeypatch):
    def write_max_hashes(rows, first_id, tagged_hashes):  # Probing wraps around the hash table.
        tagged_hashes[:] = (2**32 - 1 - rows[:, 0].astype(np.uint64) % 5) << 32 | np.arange(
            len(rows), dtype=np.uint64
        )

    monkeypatch.setattr("fastneighbors.backends.common.duplicates._hash_rows", write_max_hashes)
    rows = np.random.default_rng(0).integers(10, size=(300, 1)).astype(np.float64)
    _, first_ids, next_duplicate = read_deduplicated_rows(wrap_rows(rows), Job(1))
    linked_rows = np.flatnonzero(next_duplicate >= 0)
    assert sorted([*first_ids, *next_duplicate[linked_rows]]) == list(range(300))
    assert (next_duplicate[linked_rows] > linked_rows).all()
    assert (rows[next_duplicate[linked_rows]] == rows[linked_rows]).all()
    assert len(linked_rows) > 100


@pytest.mark.parametrize(
    ("ids", "has_duplicates"),
    [
        (np.arange(100_000), False),
        (np.arange(100_000) // 2, True),
        (np.arange(100_000) % 50_000, True),
        (np.arange(100_000).clip(1000), True),
    ],
)
def test_sample_detects_frequent_duplicates(ids, has_duplicates):
    assert (draw_duplicate_free_sample(wrap_rows(ids[:, None] * 1.0)) is None) == has_duplicates
