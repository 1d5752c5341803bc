"""backend="graph", through the public interface."""

import pickle
import sys
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse.csgraph
from numpy.testing import assert_array_equal

from fastneighbors import Graph, NeighborIndex
from fastneighbors.backends.graph import pruning
from fastneighbors.backends.graph.searcher import GraphSearcher
from fastneighbors.core.data.table import wrap_rows
from fastneighbors.core.parallel.pool import Job
from fastneighbors.core.parallel.progress import Progress

N_QUERIES = 500


def make_rows(kind, n_rows, n_columns=24):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(n_rows, 8)) @ rng.normal(size=(8, n_columns)) / 3
    match kind:
        case "duplicates":
            rows[N_QUERIES::2] = rows[-3]
        case "near duplicates":
            rows = rows[rng.integers(n_rows // 15, size=n_rows)] + 0.05 * rng.normal(size=rows.shape)
        case "outliers":
            rows[-20:] *= np.logspace(2, 30, 20)[:, None]
        case "many outliers":
            rows[N_QUERIES::20] *= 1e6
        case "very uneven norms":
            rows *= rng.lognormal(0, 1.5, (n_rows, 1))
        case "clusters":
            rows += 10 * rng.normal(size=(40, n_columns))[rng.integers(40, size=n_rows)]
        case "uneven norms":
            rows *= rng.lognormal(0, 0.7, (n_rows, 1))
    return rows


def get_graph(index):
    return index._index.main_searcher.graph


def assert_all_nodes_are_reachable(graph):
    n_nodes, max_degree = graph.links.shape
    matrix = scipy.sparse.csr_array(
        (np.ones(graph.links.size), graph.links.ravel(), np.arange(n_nodes + 1) * max_degree)
    )
    for entry in (0, int(graph.upper_offsets[:2].max()) // 2):
        assert len(scipy.sparse.csgraph.breadth_first_order(matrix, entry)[0]) == n_nodes


def measure_recall(index, rows, queries, metric="euclidean"):
    limits = NeighborIndex(rows, metric, "brute").query(queries, 10)[0][:, -1:]
    return (index.query(queries, 10)[0] <= limits).mean()


@pytest.mark.parametrize(
    ("kind", "metric"),
    [
        ("plain", "cosine"),
        ("duplicates", "euclidean"),
        ("near duplicates", "euclidean"),
        ("outliers", "euclidean"),
        ("many outliers", "euclidean"),
        ("clusters", "euclidean"),
        ("uneven norms", "inner_product"),
        ("very uneven norms", "inner_product"),
    ],
)
def test_narrow_search_has_high_recall_on_difficult_data(kind, metric):
    queries, rows = np.split(make_rows(kind, 8000), [N_QUERIES])
    index = NeighborIndex(rows, metric, Graph(ef=40))
    assert index.backend == "graph"
    assert_all_nodes_are_reachable(get_graph(index))
    assert measure_recall(index, rows, queries, metric) > 0.95


@pytest.mark.parametrize("n_rows", [1, 2, 31, 32, 513])
@pytest.mark.parametrize("degree", [4, 7, 256])
def test_full_width_search_is_exact(n_rows, degree):
    rows = make_rows("plain", n_rows)
    index = NeighborIndex(rows, backend=Graph(degree, fanout=32, ef=n_rows))
    assert_all_nodes_are_reachable(get_graph(index))
    assert_array_equal(index.query(rows, 1)[1][:, 0], np.arange(n_rows))


def test_graph_is_the_same_at_any_thread_count():
    queries, rows = np.split(make_rows("clusters", 7000), [N_QUERIES])
    indexes = [NeighborIndex(rows[:5500], backend="graph", n_jobs=n_jobs) for n_jobs in (1, 3)]
    for index in indexes:
        index.add(rows[5500:])
    for first, second in zip(*map(get_graph, indexes), strict=True):
        assert_array_equal(first, second)
    assert_array_equal(*(index.query(queries, 10) for index in indexes))


@pytest.mark.parametrize(("kind", "metric"), [("clusters", "euclidean"), ("uneven norms", "inner_product")])
@pytest.mark.parametrize("n_added", [1000, 4000])
def test_added_rows_are_linked(kind, metric, n_added):
    rows = make_rows(kind, 6000 + n_added + N_QUERIES)
    rows[-n_added // 2 - N_QUERIES :] = make_rows("plain", n_added // 2 + N_QUERIES) + 3  # a new cluster
    rows, queries = np.split(rows, [-N_QUERIES])
    index = NeighborIndex(rows[:6000], metric, Graph(ef=40))
    old_graph = get_graph(index)
    old_links = old_graph.links.copy()
    index.add(rows[6000:])
    assert_array_equal(old_graph.links, old_links)
    assert_array_equal(np.sort(get_graph(index).row_ids), np.arange(len(rows)))
    assert_all_nodes_are_reachable(get_graph(index))
    assert measure_recall(index, rows, queries, metric) > 0.95
    assert measure_recall(index, rows, rows[6000:6500], metric) > 0.95


def test_calibration_is_repeated_only_after_geometric_growth():
    rows = make_rows("plain", 7000)
    index = NeighborIndex(rows[:6000], backend="graph")
    first = index._index.main_searcher
    second = first.try_extend(wrap_rows(rows[:6500]), Job(2))
    third = second.try_extend(wrap_rows(rows), Job(2))
    assert len(second.graph.row_ids) == 6500
    assert second.profiles is first.profiles
    assert third.calibration_rows.max() >= 6500
    assert third.profiles is not first.profiles


def test_added_row_with_a_large_norm_is_not_clipped_under_inner_product():
    rows = make_rows("plain", 6100)
    rows[-1] *= 20
    searcher = NeighborIndex(rows[:6000], "inner_product", Graph(ef=10))._index.main_searcher
    extended = searcher.try_extend(wrap_rows(rows), Job(2))
    assert np.abs(extended.quantizer.scale_rows(rows)).max() == pytest.approx(127)


def test_merged_rows_are_at_least_a_fixed_fraction_of_the_index():
    searcher = NeighborIndex(make_rows("plain", 100), backend=Graph(ef=10))._index.main_searcher
    assert replace(searcher, n_rows=64_000_000).get_max_recent_rows() == 1_000_000


def test_saved_graph_needs_no_hnswlib_and_stays_reachable_after_removal(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "hnswlib", None)
    queries, rows = np.split(make_rows("clusters", 3000), [N_QUERIES])
    index = NeighborIndex(rows, backend=Graph(degree=9, ef=12))
    index.save(tmp_path / "index")
    loaded = NeighborIndex.load(tmp_path / "index")
    assert loaded.backend == "graph"
    assert_array_equal(loaded.query(queries, 10), index.query(queries, 10))
    loaded.remove(np.arange(0, len(rows), 5))
    assert_all_nodes_are_reachable(get_graph(pickle.loads(pickle.dumps(loaded))))


def test_interrupted_addition_leaves_the_index_unchanged(monkeypatch):
    queries, rows = np.split(make_rows("plain", 7500), [N_QUERIES])
    index = NeighborIndex(rows[:6000], backend=Graph(ef=10))
    expected = index.query(queries, 10)

    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(pruning, "_prune_nodes", interrupt)
    with pytest.raises(KeyboardInterrupt):
        index.add(rows[6000:])
    assert_array_equal(index.query(queries, 10), expected)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_small_batch_in_a_cluster_finer_than_the_codes_reaches_the_recall(monkeypatch, metric):
    monkeypatch.setattr(GraphSearcher, "exact_work", 1e8)  # as for a large table
    rows = make_rows("plain", 12_000)
    rows[:150] = 1 + 0.01 * rows[:150]
    queries, rows = rows[:40], rows[40:]
    index = NeighborIndex(rows, metric, "graph", recall=0.9)
    assert measure_recall(index, rows, queries, metric) >= 0.9


@pytest.mark.parametrize(("shift", "is_refitted"), [(0, False), (12, True)])
def test_added_rows_beyond_the_range_of_the_codes_cause_a_refit(shift, is_refitted):
    rows = make_rows("plain", 4400)
    rows[4000:, :12] += shift
    searcher = NeighborIndex(rows[:4000], backend=Graph(ef=20))._index.main_searcher
    extended = searcher.try_extend(wrap_rows(rows), Job(1))
    assert (extended.quantizer.scale < searcher.quantizer.scale / 2) == is_refitted


def test_progress_adds_up_to_one(monkeypatch):
    amounts = []
    monkeypatch.setattr(Progress, "advance_progress", lambda self, amount: amounts.append(amount))
    NeighborIndex(make_rows("plain", 6000), backend=Graph(ef=10))
    assert sum(amounts) == pytest.approx(1)
    assert np.count_nonzero(amounts) > 2


@pytest.mark.parametrize("n_added", [0, 2000])
def test_progress_is_incomplete_until_calibration_ends(monkeypatch, n_added):
    rows = make_rows("plain", 6000 + n_added)
    index = NeighborIndex(rows[:6000], backend="graph") if n_added else None
    amounts = []
    totals_before_calibration = []
    with_profiles = GraphSearcher.with_profiles

    def record_total(searcher, job):
        totals_before_calibration.append(sum(amounts))
        return with_profiles(searcher, job)

    def record_amount(progress, amount):
        amounts.append(amount if progress._total else 0)

    monkeypatch.setattr(Progress, "advance_progress", record_amount)
    monkeypatch.setattr(GraphSearcher, "with_profiles", record_total)
    if index is None:
        NeighborIndex(rows, backend="graph")
    else:
        index.add(rows[6000:])
    assert 0.5 < totals_before_calibration[0] < 0.9
    assert sum(amounts) == pytest.approx(1)


def test_peak_memory_is_under_three_times_the_data():
    rows = make_rows("plain", 50_000, 192).astype(np.float32)
    NeighborIndex(rows[:5000], backend="graph")  # Compile the kernels.
    tracemalloc.start()
    try:
        NeighborIndex(rows, backend="graph", n_jobs=2)
        assert tracemalloc.get_traced_memory()[1] < 3 * rows.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "settings", [{"degree": 3}, {"degree": 257}, {"degree": 8.0}, {"fanout": 0}, {"fanout": 33}, {"ef": 0}]
)
def test_invalid_settings_name_the_parameter(settings):
    with pytest.raises(ValueError, match=f"{next(iter(settings))} must be"):
        Graph(**settings)


def test_unsupported_metric_names_the_backend():
    with pytest.raises(ValueError, match="'graph' backend takes the metrics"):
        NeighborIndex(make_rows("plain", 10), "manhattan", "graph")
