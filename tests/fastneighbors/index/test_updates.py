"""Adding and removing rows, checked against a naive search of the live rows."""

import copy
import pickle
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from numpy.testing import assert_array_equal

from fastneighbors import IVF, KDTree, NeighborIndex
from fastneighbors.backends.kdtree.searcher import KDTreeSearcher
from tests import naive
from tests.samples import DISTRIBUTIONS, distribution_names, generators

each_backend = pytest.mark.parametrize("backend", ["brute", "kdtree"])
X = np.random.default_rng(0).standard_normal((1000, 3))


class UpdateStateMachine(RuleBasedStateMachine):
    @initialize(
        rng=generators,
        distribution=distribution_names,
        backend=st.sampled_from(["brute", "kdtree", KDTree(2), "auto", IVF(n_cells=5, n_probes=5)]),
        metric=st.sampled_from(["euclidean", "inner_product"]),
        n_rows=st.sampled_from([1, 40, 600]),
    )
    def build_index(self, rng, distribution, backend, metric, n_rows):
        self.rng = rng
        self.metric = metric
        self.generate_rows = lambda count: DISTRIBUTIONS[distribution](rng, (count, 5))
        self.rows = self.generate_rows(n_rows)
        self.ids = np.arange(n_rows)
        self.index = NeighborIndex(self.rows, metric, backend)

    @rule(count=st.sampled_from([0, 1, 1, 7, 20, 100]), n_calls=st.sampled_from([1, 5]))
    def add_rows(self, count, n_calls):
        for _ in range(n_calls):
            rows = self.generate_rows(count)
            ids = self.index.add(rows)
            assert_array_equal(ids, len(self.rows) + np.arange(count))
            self.rows = np.vstack([self.rows, rows])
            self.ids = np.r_[self.ids, ids]

    @rule(
        fraction=st.sampled_from([0.001, 0.02, 0.1, 0.1, 1]),
        order=st.sampled_from(["any", "oldest", "newest", "region"]),
    )
    def remove_rows(self, fraction, order):
        keys = {"any": self.rng.random(len(self.ids)), "oldest": self.ids, "newest": -self.ids}
        sorted_ids = self.ids[np.argsort(keys.get(order, self.rows[self.ids, 0]))]
        removed_ids = sorted_ids[: int(np.ceil(fraction * len(sorted_ids)))]
        self.index.remove(removed_ids)
        self.ids = np.setdiff1d(self.ids, removed_ids)

    @rule()
    def pickle_and_unpickle(self):
        self.index = pickle.loads(pickle.dumps(self.index))

    @precondition(lambda self: len(self.ids) > 1)
    @rule(k=st.sampled_from([1, 5, 60]), fraction=st.sampled_from([0.02, 0.9]), is_self_query=st.booleans())
    def query_allowed_rows(self, k, fraction, is_self_query):
        allowed = self.rng.random(len(self.rows)) < fraction
        allowed[self.ids[:2]] = True
        Q = None if is_self_query else self.generate_rows(4)
        k = min(k, allowed[self.ids].sum() - 1)
        distances, indices = naive.find_neighbors(self.rows[self.ids], Q, k, self.metric, allowed[self.ids])
        assert_array_equal(self.index.query(Q, k, allowed=allowed), (distances, self.ids[indices]))

    @invariant()
    def check_results(self):
        assert len(self.index) == len(self.ids)
        assert_array_equal(self.index.ids, self.ids)
        Q = np.vstack([self.generate_rows(3), self.rows[-2:]])
        if not len(self.ids):
            assert not self.index.count_radius(Q, np.inf).any()
            return
        k = min(len(self.ids), self.rng.choice([3, 20, 70]))
        distances, indices = naive.find_neighbors(self.rows[self.ids], Q, k, self.metric)
        assert_array_equal(self.index.query(Q, k), (distances, self.ids[indices]))
        expected = naive.find_within_radius(self.rows[self.ids], Q, distances[:, -1], self.metric)
        assert_array_equal(self.index.query_radius(Q, distances[:, -1])[1], self.ids[expected[1]])


TestUpdateSequences = UpdateStateMachine.TestCase
TestUpdateSequences.settings = settings(max_examples=80, stateful_step_count=25)


@each_backend
@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda index: index.add([[1, 2, 3], [1, np.nan, 3]]), "row 1, column 1"),
        (lambda index: index.add(np.vstack([X, [[0, 0, np.inf]]])), "row 1000, column 2"),
        (lambda index: index.add([[1, 2]]), "2 features.*3 features"),
        (lambda index: index.remove([5, 1000]), "Id 1000 is not in the index"),
        (lambda index: index.remove([5, -1]), "Id -1 is not in the index"),
        (lambda index: index.remove([5, 7]), "Id 7 .* removed"),
        (lambda index: index.remove([5.5]), "integer ids"),
        (lambda index: index.remove(np.ones(1000, bool)), "integer ids"),
        (lambda index: index.query(X, allowed=np.ones(999, bool)), "1000 entries"),
        (lambda index: index.query(X, allowed=np.arange(1000) % 2), "mask of 0s and 1s"),
        (lambda index: index.query(X, 3, allowed={5, 6, 7}), "got 3: the index has 2 allowed rows"),
        (lambda index: index.query_radius(X, -1), "at least 0"),
        (lambda index: index.query_radius(X, np.nan), "at least 0"),
        (lambda index: index.count_radius(X), "radius must be a number"),
    ],
)
def test_rejected_calls_leave_the_index_unchanged(backend, update, message):
    index = NeighborIndex(X, backend=backend)
    index.remove(7)
    expected = index.query()
    with pytest.raises(ValueError, match=message):
        update(index)
    assert_array_equal(index.query(), expected)
    assert index.add(X[:1]) == [1000]


def test_interrupted_removal_never_takes_effect(monkeypatch):
    index = NeighborIndex(X, backend="kdtree")
    set_tombstones = KDTreeSearcher.set_tombstones

    def write_and_interrupt(self, arranged, rows, tombstone):
        set_tombstones(self, arranged, rows, tombstone)
        if tombstone:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(KDTreeSearcher, "set_tombstones", write_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            index.remove(3)
    index.remove(4)
    assert (len(index), index.query(X[3:4], 1)[1]) == (999, 3)


@each_backend
def test_added_rows_keep_their_precision(backend):
    index = NeighborIndex(X.astype(np.float32), backend=backend)
    for rows in (X[:1], X[1:300], X[300:]):
        ids = index.add(rows)
        assert_array_equal(index.query(rows, 1), [np.zeros((len(ids), 1)), ids[:, None]])
    assert not index.query(X, 1)[0].any()


@each_backend
@pytest.mark.parametrize("copy_index", [copy.copy, copy.deepcopy])
def test_copies_are_updated_independently(backend, copy_index):
    index = NeighborIndex(X, backend=backend)
    index.remove(0)
    index.add(X[:1])
    other = copy_index(index)
    expected = index.query(X)
    other.remove(1)
    other.add([[9, 9, 9]])
    index.remove(index.add([[7, 7, 7]]))
    assert_array_equal(index.query(X), expected)
    assert other.query([[9, 9, 9]], 1)[0] == 0


@each_backend
def test_updates_are_atomic_for_concurrent_readers(backend):
    """Rows are added and removed ten at a time, so every count must be a multiple of ten."""
    index = NeighborIndex(X, backend=backend)
    is_done = threading.Event()

    def collect_counts():
        observed_counts = set()
        while not is_done.is_set():
            counts = index.count_radius(X[:50], np.inf)
            assert (counts == counts[0]).all()
            observed_counts.add(counts[0])
        return observed_counts

    def replace_rows(start):
        for first_id in range(start, 1000, 20):
            index.add(X[:10])
            index.remove(np.arange(first_id, first_id + 10))
            index.query(X[:200])

    index.count_radius(X[:1], 1)
    with ThreadPoolExecutor(3) as pool:
        reader = pool.submit(collect_counts)
        try:
            list(pool.map(replace_rows, (0, 10)))
        finally:
            is_done.set()
    assert reader.result() <= {1000, 1010, 1020}
    assert_array_equal(index.ids, np.arange(1000, 2000))


@each_backend
def test_memory_of_removed_rows_is_freed(backend):
    rows = np.random.default_rng(0).standard_normal((50_000, 8))
    NeighborIndex(X, backend=backend).remove(0)
    tracemalloc.start()
    index = NeighborIndex(rows, backend=backend)
    initial_bytes = tracemalloc.get_traced_memory()[0]
    for first_id in range(0, 45_000, 1000):
        index.remove(np.arange(first_id, first_id + 1000))
    final_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert final_bytes < initial_bytes / 5
