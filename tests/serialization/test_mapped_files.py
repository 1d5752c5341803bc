"""`NeighborIndex.load(path, mmap=True)` shares the file's pages, and verifies them on first use."""

import copy
import functools
import gc
import os
import pickle
import re
import sys
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fastneighbors import IVF, Graph, KDTree, NeighborIndex
from fastneighbors.backends.brute import scan
from fastneighbors.backends.graph import beam_search
from fastneighbors.backends.kdtree import query
from tests.serialization.models import FIXTURE_DIRECTORY, assert_same_outputs
from tests.serialization.test_invalid_files import ROUNDS, corrupt_array, read_archive, write_archive

X = np.random.default_rng(0).standard_normal((3000, 64), np.float32)
X[-1] = X[0]
BACKENDS = {"brute": "brute", "kdtree": KDTree(), "ivf": IVF(10, 3), "graph": Graph(ef=20)}

requires_posix = pytest.mark.skipif(sys.platform == "win32", reason="Windows locks a mapped file.")


@functools.cache
def build_index(backend, metric="cosine"):
    return NeighborIndex(X, metric, BACKENDS[backend])


@pytest.fixture(params=BACKENDS)
def index(request, path):
    """An index that has been saved to `path`. Tests share it, and must not modify it."""
    build_index(request.param).save(path)
    return build_index(request.param)


def assert_same_neighbors(actual, expected):
    assert_array_equal(actual.query(X[:20], 5), expected.query(X[:20], 5))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("metric", ["cosine", "mahalanobis"])
def test_arrays_are_not_copied_and_kernels_are_not_compiled_again(backend, metric, path):
    index = build_index(backend, metric)
    index.save(path)
    assert_same_neighbors(NeighborIndex.load(path), index)
    kernels = scan._scan_panels, scan._rerank_candidate_lists, query.search_tree, beam_search.search_graph
    signatures = [kernel.signatures for kernel in kernels]
    tracemalloc.start()
    try:
        mapped = NeighborIndex.load(path, mmap=True)
        assert_same_neighbors(mapped, index)
        retained_bytes = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert retained_bytes < X.nbytes / 4
    assert [kernel.signatures for kernel in kernels] == signatures


def test_damage_in_any_array_is_reported_on_first_use(index, path):
    content = path.read_bytes()
    offsets = [match.start() for match in re.finditer(b"\x93NUMPY", content)]
    for offset in [*(start + 20 for start in offsets), *range(5000, len(content) - 5000, 100_000)]:
        path.unlink()
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 4]) + content[offset + 1 :])
        mapped = NeighborIndex.load(path, mmap=True)
        assert repr(mapped) == repr(index)
        for use_index in (mapped.query, mapped.add, lambda _, index=mapped: index.save(path)):
            with pytest.raises(ValueError, match=r"is damaged: \d+.npy does not match its CRC-32"):
                use_index(X[:1])


def test_truncated_file_is_rejected_on_loading(index, path):
    for size in (path.stat().st_size - 1, 100, 0):
        os.truncate(path, size)
        with pytest.raises(ValueError, match="cut short or damaged"):
            NeighborIndex.load(path, mmap=True)


@pytest.mark.parametrize("backend", BACKENDS)
def test_corrupt_structure_with_valid_checksums_is_rejected_or_safe(backend, path):
    NeighborIndex(X[:400, :5], backend=BACKENDS[backend], ids=list(map(str, range(400)))).save(path)
    header, arrays = read_archive(path)
    structure = header["model"]["structure"].values()
    names = [str(entry["$"]) for entry in structure if isinstance(entry, dict)]
    rng = np.random.default_rng(0)
    n_rejected = 0
    for name in rng.choice(names, ROUNDS):
        with warnings.catch_warnings(action="ignore"):  # Extreme values may overflow.
            path.unlink()
            write_archive(path, header, arrays | {name: corrupt_array(arrays[name], rng)})
            mapped = NeighborIndex.load(path, mmap=True)
            try:
                mapped.remove("7")
                ids = mapped.query(k=5)[1]
            except ValueError:
                n_rejected += 1
            else:
                assert set(ids.flat) <= set(mapped.ids)
    assert n_rejected > ROUNDS // 5


def test_codes_that_hide_neighbors_cause_an_error(path):
    NeighborIndex(X[:100], backend="brute").save(path)
    header, arrays = read_archive(path)
    arrays[str(header["model"]["structure"]["biases"]["$"])][:] = np.inf
    write_archive(path, header, arrays)
    with pytest.raises(ValueError, match="does not match its rows"):
        NeighborIndex.load(path).query(X[:3])


def test_updates_do_not_modify_the_file(index, path):
    content = path.read_bytes()
    mapped = NeighborIndex.load(path, mmap=True)
    expected = copy.copy(index)
    for each in (mapped, expected):
        each.remove([0, 5])
        each.add(X[:3] + 1)
        each.add(X[:100] + 2)
    assert len(mapped) == len(expected)
    assert_same_neighbors(mapped, expected)
    assert path.read_bytes() == content


@requires_posix
def test_saving_over_a_mapped_file_does_not_affect_its_readers(index, path):
    used, unused = (NeighborIndex.load(path, mmap=True) for _ in range(2))
    used.save(path)
    NeighborIndex(X[:5]).save(path)
    path.unlink()
    assert_same_neighbors(used, index)
    assert_same_neighbors(unused, index)


@requires_posix
@pytest.mark.parametrize("size_fraction", [0, 1])
def test_overwriting_in_place_is_an_error(index, path, size_fraction):
    used, unused = (NeighborIndex.load(path, mmap=True) for _ in range(2))
    os.utime(path, (1, 1))  # A new modification time alone is harmless.
    assert_same_neighbors(used, index)
    shallow_copy = copy.copy(used)
    independent_copies = copy.deepcopy(used), pickle.loads(pickle.dumps(used))
    path.write_bytes(bytes(size_fraction * path.stat().st_size))
    for mapped in (used, unused, shallow_copy):
        with pytest.raises(ValueError, match="was overwritten in place"):
            mapped.query(X[:1])
    for duplicate in independent_copies:
        assert_same_neighbors(duplicate, index)


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_file_is_released_with_its_last_array(path):
    def is_mapped():
        gc.collect()
        with open("/proc/self/maps") as maps:
            return str(path) in maps.read()

    build_index("brute").save(path)
    n_descriptors = len(os.listdir("/proc/self/fd"))
    mapped = NeighborIndex.load(path, mmap=True)
    mapped.remove([0])
    assert is_mapped()
    mapped.compact()
    assert not is_mapped()
    assert len(os.listdir("/proc/self/fd")) <= n_descriptors


def test_concurrent_first_uses_lose_no_update(index, path):
    mapped = NeighborIndex.load(path, mmap=True)
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda row: (mapped.query(X[:1]), mapped.add(X[[row]])), range(8)))
    assert len(mapped) == len(X) + 8


@pytest.mark.parametrize("name", ["index_brute", "index_kdtree", "index_ivf", "index_hnsw"])
def test_version_1_files_can_be_mapped(name):
    path = FIXTURE_DIRECTORY / f"{name}.v1"
    assert_same_outputs(NeighborIndex.load(path, mmap=True), NeighborIndex.load(path))


def test_mmap_must_be_boolean(path):
    with pytest.raises(ValueError, match="mmap"):
        NeighborIndex.load(path, mmap="r")
