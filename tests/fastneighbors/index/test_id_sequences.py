"""Random sequences of updates, filters, saves and loads of an index with ids, against a naive reference."""

import copy
import itertools
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from numpy.testing import assert_array_equal

from fastneighbors import HNSW, IVF, Graph, KDTree, NeighborIndex
from tests import naive
from tests.samples import generators

N_COLUMNS = 4
# The approximate backends search so widely that they find the true distances.
BACKENDS = {
    "auto": "auto",
    "brute": "brute",
    "kdtree": KDTree(2),
    "ivf": IVF(n_cells=5, n_probes=5),
    "graph": Graph(ef=5000),
    "hnsw": HNSW(ef=5000),
}
ID_FORMATS = {
    "string": lambda number: f"é{number}" + "\0" * (number % 50 == 0),
    "int64": lambda number: number * 0x9E3779B97F4A7C15 % 2**64 - 2**63,
    "uint64": lambda number: number if number % 20 else 2**64 - 1 - number,
}


class IdStateMachine(RuleBasedStateMachine):
    """`expected` maps each id to its row, in order of insertion."""

    def __init__(self, backend, format_id):
        super().__init__()
        self.backend = backend
        self.format_id = format_id
        self.directory = tempfile.TemporaryDirectory()
        self.n_created_ids = 0
        self.removed_ids = []

    def teardown(self):
        self.index = None
        self.directory.cleanup()

    def generate_rows(self, count):
        return self.rng.integers(0, 4, (count, N_COLUMNS)).astype(np.float32)  # Many distances are equal.

    def make_absent_ids(self, count):
        """Return ids that are not in the index, of which up to half have been removed from it."""
        ids = [self.removed_ids.pop() for _ in range(min(count // 2, len(self.removed_ids)))]
        first_number = self.n_created_ids + 1
        self.n_created_ids += count - len(ids)
        return ids + [self.format_id(number) for number in range(first_number, self.n_created_ids + 1)]

    def sample_ids(self, count):
        ids = list(self.expected)
        return [ids[index] for index in self.rng.permutation(len(ids))[:count]]

    def store_rows(self, ids, rows):
        for row_id, row in zip(ids, rows, strict=True):
            self.expected.pop(row_id, None)
            self.expected[row_id] = row

    def find_expected(self, query, k, eligible_ids):
        ids = [row_id for row_id in self.expected if row_id in eligible_ids]
        rows = np.array([self.expected[row_id] for row_id in ids])
        distances, indices = naive.find_neighbors(rows, query[None], k, "euclidean")
        return distances[0].tolist(), [ids[index] for index in indices[0]]

    def assert_neighbors(self, results, queries, k, eligible_ids):
        for distances, ids, query, eligible in zip(*results, queries, eligible_ids, strict=True):
            expected_distances, expected_ids = self.find_expected(query, k, eligible)
            assert distances.tolist() == expected_distances
            if isinstance(self.backend, Graph | HNSW):  # A graph may return any of the rows that tie.
                assert len(eligible.intersection(ids.tolist())) == k
                rows = [self.expected[row_id] for row_id in ids.tolist()]
                assert naive.compute_distances(rows, query[None])[0].tolist() == expected_distances
            else:
                assert ids.tolist() == expected_ids

    @initialize(rng=generators, n_rows=st.sampled_from([300, 0, 30]))
    def build_index(self, rng, n_rows):
        self.rng = rng
        self.expected = {}
        ids = self.make_absent_ids(n_rows)
        rows = self.generate_rows(n_rows)
        self.index = NeighborIndex(rows, backend=self.backend, ids=ids, n_jobs=1)
        self.store_rows(ids, rows)
        self.cached_filter = frozenset(map(self.format_id, range(0, 1000, 2)))

    @rule(count=st.sampled_from([1, 0, 7, 20, 100]))
    def add_rows(self, count):
        ids = self.make_absent_ids(count)
        rows = self.generate_rows(count)
        assert self.index.add(rows, ids).tolist() == ids
        self.store_rows(ids, rows)

    @rule(
        n_replaced=st.sampled_from([1, 0, 5, 100]), n_added=st.sampled_from([0, 3]), n_calls=st.integers(1, 4)
    )
    def upsert_rows(self, n_replaced, n_added, n_calls):
        ids = self.make_absent_ids(n_added) + self.sample_ids(n_replaced)
        for _ in range(n_calls):
            rows = self.generate_rows(len(ids))
            self.index.upsert(rows, ids)
            self.store_rows(ids, rows)

    @rule(count=st.sampled_from([1, 5, 5, 25, 1000]))
    def remove_rows(self, count):
        ids = self.sample_ids(count)
        self.index.remove(ids)
        self.removed_ids += ids
        for row_id in ids:
            del self.expected[row_id]

    @rule(has_invalid_row=st.booleans())
    def fail_upsert(self, has_invalid_row):
        ids = self.sample_ids(2) + self.make_absent_ids(2)
        self.removed_ids += ids[-2:]
        rows = self.generate_rows(len(ids))
        if has_invalid_row:
            rows[-1, 0] = np.nan
        else:
            ids[0] = ids[-1]
        with pytest.raises(ValueError, match="NaN" if has_invalid_row else "duplicate"):
            self.index.upsert(rows, ids)

    @rule()
    def compact_index(self):
        self.index.compact()

    @rule(method=st.sampled_from(["mmap", "load", "pickle", "copy"]))
    def restore_index(self, method):
        if method == "copy":
            self.index = copy.copy(self.index)
        elif method == "pickle":
            self.index = pickle.loads(pickle.dumps(self.index))
        else:
            path = Path(self.directory.name) / "index"
            self.index.save(path)
            self.index = NeighborIndex.load(path, mmap=method == "mmap")

    @precondition(lambda self: len(self.expected) > 3)
    @rule(n_allowed=st.sampled_from([None, 4, 200]), n_excluded=st.sampled_from([0, 2, 180]))
    def query_with_filters(self, n_allowed, n_excluded):
        allowed = n_allowed and self.sample_ids(n_allowed)
        eligible = set(allowed or self.expected)
        queries = self.generate_rows(3)
        nearest_ids = self.find_expected(queries[0], min(n_excluded, len(eligible) - 1) or 1, eligible)[1]
        exclude = [nearest_ids, self.sample_ids(2) + self.removed_ids, []]
        remaining = [eligible.difference(ids) for ids in exclude]
        k = min(5, *map(len, remaining))
        results = self.index.query(queries, k, allowed=allowed, exclude=exclude)
        self.assert_neighbors(results, queries, k, remaining)

    @invariant()
    def check_contents(self):
        assert len(self.index) == len(self.expected)
        assert self.index.ids.tolist() == list(self.expected)
        ids = self.sample_ids(5) + list(self.expected)[-2:]
        assert self.index.get_rows(ids).tolist() == [self.expected[row_id].tolist() for row_id in ids]
        assert all(row_id in self.index for row_id in ids)
        assert not any(row_id in self.index for row_id in self.removed_ids[-5:])

    @invariant()
    def check_results(self):
        queries = self.generate_rows(2)
        for allowed in (None, self.cached_filter):
            eligible = self.expected.keys() & (allowed or self.expected)
            assert_array_equal(self.index.count_radius(queries, np.inf, allowed=allowed), len(eligible))
            if k := min(len(eligible), 8):
                results = self.index.query(queries, k, allowed=allowed)
                self.assert_neighbors(results, queries, k, [eligible] * 2)
                radius = results[0][0, -1]
                distances, ids, _ = self.index.query_radius(queries[:1], radius, allowed=allowed)
                self.assert_neighbors(([distances], [ids]), queries[:1], max(k, len(ids)), [eligible])


@pytest.mark.parametrize(
    ("backend", "id_format"), [*itertools.product(BACKENDS, ["string", "int64"]), ("kdtree", "uint64")]
)
def test_update_sequences_match_naive_reference(backend, id_format):
    run_state_machine_as_test(
        lambda: IdStateMachine(BACKENDS[backend], ID_FORMATS[id_format]),
        settings=settings(max_examples=4, stateful_step_count=25, phases=[Phase.generate]),
    )
