"""A request that cannot fit in memory gets an error with its size and the parameter to change."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

from fastneighbors import HNSW, IVF, KDTree, NearestNeighbors, NeighborIndex
from fastneighbors.core import memory
from fastneighbors.index import radius_search

ROWS = np.random.default_rng(0).random((3000, 3))


@pytest.fixture
def small_memory(monkeypatch):
    for module in (memory, radius_search):
        monkeypatch.setattr(module, "get_physical_memory", lambda: 2_000_000)


@pytest.mark.parametrize("error_type", [MemoryError, ValueError])
@pytest.mark.parametrize(("n_bytes", "size"), [(10**17, r"100,000,000\.0 GB"), (10**400, r"1\.00e\+391 GB")])
def test_error_has_both_types_and_states_the_size(error_type, n_bytes, size):
    memory.check_memory_request(memory.get_physical_memory(), "The array", "n_rows")
    with pytest.raises(error_type, match=rf"The array would need {size} .* Lower n_rows\."):
        memory.check_memory_request(n_bytes, "The array", "n_rows")


def test_requests_of_terabytes_are_rejected():
    index = NeighborIndex(np.random.default_rng(0).random((1_000_000, 1)))
    with pytest.raises(MemoryError, match=r"900,000 nearest neighbors .* 14,400\.0 GB .* Lower k"):
        index.query(k=900_000)
    with pytest.raises(MemoryError, match=r"16,000\.0 GB .* Lower radius"):
        index.query_radius(radius=2)


@pytest.mark.usefixtures("small_memory")
@pytest.mark.parametrize("backend", ["brute", "kdtree", "ivf", "sparse"])
@pytest.mark.parametrize("has_queries", [False, True])
def test_results_that_exceed_memory_are_rejected(backend, has_queries):
    if backend == "sparse":
        rows = scipy.sparse.csr_array(np.pad(ROWS, [(0, 0), (0, 500)]))
        model = NearestNeighbors().fit(rows)
        query = model.kneighbors
        query_radius = model.radius_neighbors
    else:
        rows = ROWS
        index = NeighborIndex(rows, backend=backend)
        query = index.query
        query_radius = index.query_radius
    queries = rows if has_queries else None
    with pytest.raises(MemoryError, match=r"0\.048 GB .* Lower k"):
        query(queries, 1000)
    with pytest.raises(MemoryError, match=r"0\.144 GB .* Lower radius"):
        query_radius(queries, 2.0)
    assert query(queries, 10)[1].shape == (3000, 10)
    query_radius(queries, 0.05)


@pytest.mark.usefixtures("small_memory")
def test_a_sample_of_large_radii_does_not_reject_results_that_fit():
    radii = np.zeros(3000)
    radii[np.random.default_rng(0).permutation(3000)[:16]] = 2  # the first sample
    offsets = NeighborIndex(ROWS).query_radius(ROWS, radii)[2]
    assert_array_equal(np.diff(offsets), np.where(radii, 3000, 1))


@pytest.mark.usefixtures("small_memory")
def test_large_radii_that_the_sample_misses_are_rejected():
    radii = np.zeros(3000)
    radii[np.random.default_rng(0).permutation(3000)[-100:]] = 2
    with pytest.raises(MemoryError, match=r"About 302,900 rows .* Lower radius"):
        NeighborIndex(ROWS).query_radius(ROWS, radii)


@pytest.mark.usefixtures("small_memory")
@pytest.mark.parametrize(
    ("backend", "smaller_backend", "message"),
    [
        (IVF(n_cells=2000), IVF(n_cells=50), "Lower n_cells"),
        (HNSW(M=1000), HNSW(M=4), "Lower M"),
        (KDTree(1), KDTree(40), "larger leaf_size"),
    ],
)
def test_backend_settings_that_exceed_memory_are_rejected(backend, smaller_backend, message):
    rows = np.tile(ROWS, 10)
    with pytest.raises(MemoryError, match=f"GB .* {message}"):
        NeighborIndex(rows, backend=backend)
    assert len(NeighborIndex(rows, backend=smaller_backend)) == 3000


@pytest.mark.parametrize("size", [2**31, 2**70])
def test_settings_beyond_the_row_count_need_no_more_memory(size, tmp_path):
    expected = NeighborIndex(ROWS[:200]).query(ROWS[:20])
    for backend in (KDTree(size), IVF(size, size), HNSW(16, size, size)):
        NeighborIndex(ROWS[:200], backend=backend).save(tmp_path / "index")
        assert_array_equal(NeighborIndex.load(tmp_path / "index").query(ROWS[:20]), expected)
