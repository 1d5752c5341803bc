"""One resumed search, against a separate search at each width."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastneighbors import Graph, NeighborIndex
from fastneighbors.backends.base import SearchRequest
from fastneighbors.core.arrays import as_read_only
from fastneighbors.core.parallel.pool import Job

N_QUERIES = 200
K = 20
KS = np.array([3, K])
WIDTHS = np.array([20, 40, 100, 200, 400, 1600])


def make_arguments(rows):
    """Return a searcher of a sparse graph, and the request, true ids and hidden ids of its first rows."""
    searcher = NeighborIndex(rows, backend=Graph(degree=8, ef=10))._index.main_searcher
    query_ids = np.arange(N_QUERIES, dtype=np.int32)
    squares = np.square(rows).sum(axis=1) - 2 * rows[:N_QUERIES] @ rows.T
    squares[query_ids, query_ids] = np.inf
    request = SearchRequest(as_read_only(rows[:N_QUERIES]), query_ids)
    return searcher, request, squares.argsort(axis=1)[:, :K], query_ids[:, None]


@pytest.mark.parametrize("structure", ["byte codes", "4-bit codes", "clipped codes"])
def test_trace_matches_separate_searches(structure):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(5000, 16)) @ rng.normal(size=(16, 200 if structure == "4-bit codes" else 30))
    if structure == "clipped codes":
        rows[:40, 0] += 120
    searcher, request, true_ids, hidden_ids = make_arguments(rows)
    assert (searcher.int4_quantizer is not None) == (structure == "4-bit codes")
    arguments = request, WIDTHS, KS, true_ids, hidden_ids, 1e9
    hit_counts, works = searcher.trace_widths(*arguments, Job(3))
    assert_array_equal(searcher.trace_widths(*arguments, Job(1))[0], hit_counts)
    for k, counts in zip(KS, hit_counts, strict=True):
        probes = [
            searcher.find_reachable(request, width, true_ids[:, :k], hidden_ids, Job(1)) for width in WIDTHS
        ]
        recalls = [is_found.mean() for is_found, _ in probes]
        assert recalls[0] < recalls[-1] - 0.1
        assert_allclose(counts.mean(axis=1) / k, recalls, atol=0.015)
        assert works[0] == pytest.approx(probes[0][1])


def test_trace_ends_after_the_stage_that_exceeds_max_work():
    searcher, request, true_ids, hidden_ids = make_arguments(np.random.default_rng(0).normal(size=(5000, 60)))
    max_work = searcher.find_reachable(request, 70, true_ids, hidden_ids, Job(1))[1]
    hit_counts, works = searcher.trace_widths(request, WIDTHS, KS, true_ids, hidden_ids, max_work, Job(1))
    assert works[1] < max_work < works[2]
    assert hit_counts[:, 1].sum() < hit_counts[:, 2].sum() == hit_counts[:, -1].sum()
