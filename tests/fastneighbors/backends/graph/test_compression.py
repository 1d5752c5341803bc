"""Graph traversal on 4-bit codes: the kernels against NumPy, and the recall of the whole search."""

import pickle
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_limits

from fastneighbors import HNSW, NeighborIndex
from fastneighbors.backends.base import Neighbors, SearchRequest
from fastneighbors.backends.graph.compression import estimate_distances
from fastneighbors.backends.graph.int4_quantizer import Int4Quantizer, count_axes
from fastneighbors.backends.partitioning.projection import (
    AXIS_NORM,
    fit_axes,
    pack_axes,
    project_points,
    unpack_axes,
)
from fastneighbors.core.arrays import as_read_only
from fastneighbors.core.parallel.pool import Job

N_ROWS = 5000
N_QUERIES = 400
N_COLUMNS = 200
K = 10
BACKEND = HNSW(M=12, ef_construction=40)
METRICS = {"uneven_norms": "inner_product"}


def make_rows(structure):
    rng = np.random.default_rng(0)
    shape = N_ROWS + N_QUERIES, N_COLUMNS
    rows = rng.normal(size=(shape[0], 12)) @ rng.normal(size=(12, N_COLUMNS)) + 0.3 * rng.normal(size=shape)
    if structure == "uneven_norms":
        rows = (rows + 1) * rng.lognormal(0, 0.3, (shape[0], 1))
    elif structure == "outliers":
        rows[::500] *= 1e6
    elif structure == "tight_clusters":
        rows += 50 * rng.normal(size=(20, N_COLUMNS))[rng.integers(20, size=shape[0])]
    elif structure == "noise":
        rows = rng.normal(size=shape)
    return np.split(rows.astype(np.float32), [N_ROWS])


@cache
def build_index(structure):
    rows, queries = make_rows(structure)
    return NeighborIndex(rows, METRICS.get(structure, "euclidean"), BACKEND, n_jobs=1), rows, queries


def get_searcher(index):
    return index._index.main_searcher


def probe_neighbors(searcher, queries, k, width, n_jobs=1):
    """Search the graph, even where an index this small would choose exact search."""
    neighbors = Neighbors.allocate_results(len(queries), k)
    request = SearchRequest(as_read_only(queries.astype(np.float64)))
    searcher.probe_neighbors(request, width, neighbors, Job(n_jobs))
    return neighbors


@pytest.mark.parametrize("n_points", [1, 4, 7])
def test_projection_equals_integer_matrix_product(n_points):
    rng = np.random.default_rng(0)
    axes = rng.integers(-2000, 2000, (112, 160), np.int16)
    points = rng.integers(-1000, 1000, (n_points, 160), np.int16)
    panels = pack_axes(axes)
    expected = (points.astype(np.int64) @ axes.T).astype(np.float32) / AXIS_NORM
    assert_array_equal(project_points(panels, points), np.pad(expected, ((0, 0), (0, 16))))
    assert_array_equal(unpack_axes(panels, len(axes)), axes)


@pytest.mark.parametrize("n_axes", [16, 112])
def test_axes_are_a_tight_frame_of_the_principal_subspace(n_axes):
    rng = np.random.default_rng(0)
    signal = 10 * rng.normal(size=(300, 5)) @ rng.normal(size=(5, 96))
    points = np.rint(signal).astype(np.int16)
    axes = fit_axes(points, n_axes, Job(1)) / AXIS_NORM
    projector = axes.T @ axes
    assert_allclose(projector @ projector, projector, atol=1e-3)
    principal_axes = np.linalg.svd(points, full_matrices=False)[2][:5]
    assert_allclose(principal_axes @ projector, principal_axes, atol=1e-3)


@pytest.mark.parametrize("is_euclidean", [True, False])
@pytest.mark.parametrize("code_length", [64, 192])
def test_int4_distances_match_numpy(code_length, is_euclidean):
    rng = np.random.default_rng(0)
    rows = rng.integers(-127, 128, (30, 160), np.int8)
    queries = rng.integers(-500, 500, (3, 160), np.int16)
    mean = rows[0].astype(np.int16)  # The projection of this row is zero.
    axes = rng.integers(-1500, 1500, (count_axes(code_length), 160), np.int16)
    quantizer = Int4Quantizer(mean=mean, panels=pack_axes(axes), is_euclidean=is_euclidean)
    query_codes = quantizer.allocate_query_codes(len(queries))
    quantizer.encode_queries(queries, query_codes)
    distances = np.empty((len(queries), len(rows)), np.int64)
    estimate_distances(quantizer.encode_rows(np.tile(rows, (3, 1)), Job(1)), query_codes, distances)

    centered = rows - mean.astype(np.float64)
    projected = centered @ axes.T / AXIS_NORM
    steps = 0.335 * np.sqrt(np.square(projected).mean(axis=1, keepdims=True)) + 1e-30
    levels = np.floor(projected / steps).clip(-8, 7) + 0.5
    squared_norms = np.square(projected).sum(axis=1)
    decoded = levels * (squared_norms / ((levels * projected).sum(axis=1) + 1e-30))[:, None]
    projected_queries = (queries - is_euclidean * mean.astype(np.float64)) @ axes.T / AXIS_NORM
    query_steps = np.abs(projected_queries).max(axis=1, keepdims=True) / 127
    biases = is_euclidean * (squared_norms + np.square(centered).sum(axis=1)) / 4
    expected = biases - np.rint(projected_queries / query_steps) * query_steps @ decoded.T
    assert_allclose(distances - 2**29, expected, atol=2)


@pytest.mark.parametrize(
    ("structure", "is_compressed"),
    [
        ("low_rank", True),
        ("uneven_norms", True),
        ("outliers", True),
        ("tight_clusters", False),
        ("noise", True),
    ],
)
def test_codes_are_compressed_only_if_recall_is_preserved(structure, is_compressed):
    index, rows, queries = build_index(structure)
    searcher = get_searcher(index)
    assert (searcher.int4_quantizer is not None) == is_compressed
    max_distances = NeighborIndex(rows, METRICS.get(structure, "euclidean")).query(queries, K)[0][:, -1:]
    assert (index.query(queries, K, recall=0.95)[0] <= max_distances).mean() >= 0.95
    recall, byte_recall = (
        (probe_neighbors(each, queries, K, 40).distances <= max_distances).mean()
        for each in (searcher, searcher.with_int4_quantizer(None, Job(1)))
    )
    assert recall >= byte_recall - 0.01


def test_results_do_not_depend_on_batch_thread_count_or_k():
    index, _, queries = build_index("low_rank")
    searcher = get_searcher(index)
    expected = probe_neighbors(searcher, queries, K, 20)
    assert_array_equal(probe_neighbors(searcher, queries, K, 20, n_jobs=3), expected)
    assert_array_equal(probe_neighbors(searcher, queries, 20, 20).ids[:, :K], expected.ids)
    for batch in (slice(5, 6), slice(17, 24)):
        assert_array_equal(probe_neighbors(searcher, queries[batch], K, 20), expected.select_queries(batch))


def test_fitted_codes_do_not_depend_on_thread_count():
    searcher = get_searcher(build_index("low_rank")[0])
    for n_threads in (1, 3):
        with threadpool_limits(n_threads):
            assert_array_equal(searcher.with_compression(Job(n_threads)).int4_codes, searcher.int4_codes)


def test_loaded_index_has_the_same_codes(tmp_path):
    index = build_index("uneven_norms")[0]
    index.save(tmp_path / "index")
    for loaded in (NeighborIndex.load(tmp_path / "index"), pickle.loads(pickle.dumps(index))):
        assert_array_equal(get_searcher(loaded).int4_codes, get_searcher(index).int4_codes)


def test_quantizer_is_refitted_without_removed_rows(tmp_path):
    rows, _ = make_rows("low_rank")
    is_removed = np.arange(N_ROWS) < N_ROWS // 10
    rows[:, 0] = np.where(is_removed, 10, 0.01 * rows[:, 0])  # Only the removed rows vary along this axis.
    index = NeighborIndex(rows, backend=BACKEND, n_jobs=1)
    assert get_searcher(index).int4_quantizer.mean[0] > 5
    index.remove(np.flatnonzero(is_removed))
    index.save(tmp_path / "index")
    assert get_searcher(NeighborIndex.load(tmp_path / "index")).int4_quantizer.mean[0] == 0


@pytest.mark.parametrize(
    ("key", "value"), [("axes", np.zeros((100, 224), np.int16)), ("mean", np.full(224, 128, np.int16))]
)
def test_invalid_quantizer_is_rejected_at_load(key, value, tmp_path, monkeypatch):
    index = build_index("low_rank")[0]
    state = get_searcher(index).int4_quantizer.serialize_state()
    monkeypatch.setattr(Int4Quantizer, "serialize_state", lambda _: state | {key: value})
    index.save(tmp_path / "index")
    with pytest.raises(ValueError, match=f"int4.{key} should"):
        NeighborIndex.load(tmp_path / "index")
