"""Damaged files are rejected, or are safe to use.

FUZZ_ROUNDS sets the number of corruptions of each model. Run many with NUMBA_BOUNDSCHECK=1.
"""

import contextlib
import copy
import io
import json
import os
import pickle
import struct
import tracemalloc
import warnings
import zipfile

import numpy as np
import pytest

from fastneighbors import NeighborIndex
from tests.serialization.models import FIXTURE_DIRECTORY, assert_same_outputs, collect_outputs
from trees import DecisionTreeRegressor, RandomForestClassifier, RandomForestRegressor

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 40))
CORRUPT_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    2,
    63,
    2**31,
    2**70,
    0.0,
    -1.5,
    1e308,
    "",
    "ivf",
    [],
    [0],
    {},
    {"$": 0},
]


def read_archive(path):
    with np.load(path) as file:
        return json.loads(file["model.json"]), {name: file[name] for name in file if name != "model.json"}


def write_archive(path, header, arrays, compression=zipfile.ZIP_STORED):
    """Write a model file with valid checksums, whatever its contents."""
    with zipfile.ZipFile(path, "w", compression) as archive:
        archive.writestr("model.json", json.dumps(header))
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w") as member:
                member.write(array) if isinstance(array, bytes) else np.save(member, array)


def iter_json_entries(tree):
    for key in tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ():
        yield tree, key
        yield from iter_json_entries(tree[key])


def corrupt_array(array, rng):
    mutation = rng.integers(8)
    if mutation == 0 and array.ndim:
        return array[: rng.integers(len(array) + 1)]
    if mutation == 1:
        return [array.T, array.ravel(), array[None], np.zeros_like(array)][rng.integers(4)]
    if array.dtype.kind not in "iuf" or not array.size:
        return np.zeros(array.shape)
    if mutation == 2:
        return array.astype(["i1", "i8", "u8", "f4", "?"][rng.integers(5)])
    array = array.copy()
    max_value = array.max()
    extreme_values = (
        [np.nan, np.inf, -1e300, 1e139]
        if array.dtype.kind == "f"
        else [array.size, max_value + 1, 2**31 - 1, 2**40]
    )
    choices = [*extreme_values, 0, -1, -2, max_value, array.flat[rng.integers(array.size)]]
    array.flat[rng.integers(array.size)] = np.array(choices[rng.integers(len(choices))]).astype(array.dtype)
    return array


def test_truncated_or_bit_flipped_file_is_rejected_or_equivalent(model, path):
    model.save(path)
    expected = type(model).load(path)
    content = path.read_bytes()
    rng = np.random.default_rng(0)
    n_rejected = 0
    for offset in rng.integers(len(content), size=ROUNDS // 2):
        path.write_bytes(content[:offset])
        with pytest.raises(ValueError, match="cut short or damaged"):
            type(model).load(path)
        path.write_bytes(
            content[:offset] + bytes([content[offset] ^ 1 << rng.integers(8)]) + content[offset + 1 :]
        )
        try:
            loaded = type(model).load(path)
        except ValueError:
            n_rejected += 1
        else:  # ZIP has fields that nothing reads, such as dates.
            assert_same_outputs(loaded, expected)
    assert n_rejected > ROUNDS // 5


def test_corrupt_file_with_valid_checksums_is_rejected_or_safe(model, path):
    model.save(path)
    original = read_archive(path)
    rng = np.random.default_rng(0)
    n_rejected = 0
    for _ in range(ROUNDS):
        header, arrays = copy.deepcopy(original)
        with warnings.catch_warnings(action="ignore"):  # Extreme values may overflow.
            if rng.integers(2):
                parent, key = (entries := list(iter_json_entries(header)))[rng.integers(len(entries))]
                parent[key] = CORRUPT_VALUES[rng.integers(len(CORRUPT_VALUES))]
            else:
                name = rng.choice(list(arrays))
                arrays[name] = corrupt_array(arrays[name], rng)
            write_archive(path, header, arrays)
            try:
                loaded = type(model).load(path)
            except ValueError:
                n_rejected += 1
                continue
            with contextlib.suppress(ValueError):  # as for a column that has been renamed
                collect_outputs(loaded)
    assert n_rejected > ROUNDS // 5


@pytest.mark.parametrize(
    ("name", "key_path", "value", "message"),
    [
        ("index_hnsw", ["approximate", "layers", 0], 10**6, "layers.0. should hold values"),
        ("index_hnsw", ["approximate", "layers", 1], 130, "layers.1. should hold values"),
        ("index_hnsw", ["approximate", "next_copy"], 0, "refer to later rows"),
        ("index_hnsw", ["approximate", "grid", "columns"], -1, "columns should hold values"),
        ("index_ivf", ["approximate", "cells"], 12, "cells should hold values"),
        ("index_ivf", ["approximate", "distinct"], 135, "distinct should"),
        ("index_ivf", ["rows"], np.nan, "rows should hold values"),
        ("forest_classifier", ["trees", 1, "columns"], 5, "columns should hold values"),
        ("forest_classifier", ["trees", 1, "depths"], 0, "be those of a tree"),
        ("forest_classifier", ["trees", 1, "leaves", 0, "labels"], 3, "labels should hold values"),
    ],
)
def test_stored_indices_are_range_checked(name, key_path, value, message, path):
    header, arrays = read_archive(FIXTURE_DIRECTORY / f"{name}.v1")
    part = header["model"]
    for key in key_path:
        part = part[key]
    arrays[str(part["$"])].flat[0] = value
    write_archive(path, header, arrays)
    with pytest.raises(ValueError, match=message):
        (NeighborIndex if "index" in name else RandomForestClassifier).load(path)


def test_splits_cannot_index_past_category_encodings(path):
    header, arrays = read_archive(FIXTURE_DIRECTORY / "forest_classifier.v1")
    for tree in header["model"]["trees"]:
        arrays[str(tree["scores"]["$"])] = arrays[str(tree["scores"]["$"])][:-1]
    write_archive(path, header, arrays)
    with pytest.raises(ValueError, match="point into the scores"):
        RandomForestClassifier.load(path)


@pytest.mark.parametrize("threshold", [-0.0, np.nan])
def test_nan_and_negative_zero_thresholds_are_rejected(threshold, path):
    DecisionTreeRegressor().fit([[-1], [1]], [0, 1]).save(path)
    header, arrays = read_archive(path)
    arrays[str(header["model"]["trees"][0]["words"]["$"])].view(np.float64)[0] = threshold
    write_archive(path, header, arrays)
    with pytest.raises(ValueError, match="have numbers as thresholds"):
        DecisionTreeRegressor.load(path)


def test_error_names_newer_version_or_other_class(path):
    with pytest.raises(ValueError, match="holds a RandomForestClassifier, not a RandomForestRegressor"):
        RandomForestRegressor.load(FIXTURE_DIRECTORY / "forest_classifier.v1")
    header, arrays = read_archive(FIXTURE_DIRECTORY / "index_brute.v1")
    write_archive(path, header | {"version": 3}, arrays)
    with pytest.raises(ValueError, match=r"newer release.*version 3"):
        NeighborIndex.load(path)


def test_foreign_files_are_rejected(path):
    np.savez(arrays := io.BytesIO(), rows=np.ones(3))
    for content in (b"", b"a,b\n1,2\n", pickle.dumps([1]), arrays.getvalue()):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="not a saved model"):
            NeighborIndex.load(path)


def test_no_code_in_a_file_is_run(path):
    class PicklePayload:
        def __reduce__(self):
            return os.mkdir, (str(path.with_name("ran")),)

    header, arrays = read_archive(FIXTURE_DIRECTORY / "index_brute.v1")
    write_archive(path, header, {name: np.array([PicklePayload()]) for name in arrays})
    with pytest.raises(ValueError, match="plain values"):
        NeighborIndex.load(path)
    header["model"]["n_jobs"] = {"$": "os.mkdir", "parts": [str(path.with_name("ran"))]}
    write_archive(path, header, arrays)
    with pytest.raises(ValueError, match="unknown type"):
        NeighborIndex.load(path)
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("corruption", ["shape", "size", "compression"])
def test_oversized_arrays_are_rejected_before_allocation(corruption, path):
    header, arrays = read_archive(FIXTURE_DIRECTORY / "index_brute.v1")
    array_header = {"descr": "<f8", "fortran_order": False, "shape": (10**8, 3)}
    np.lib.format.write_array_header_1_0(start := io.BytesIO(), array_header)
    write_archive(
        path,
        header,
        dict.fromkeys(arrays, start.getvalue()),
        zipfile.ZIP_DEFLATED * (corruption == "compression"),
    )
    if corruption == "size":
        sizes = (struct.pack("<II", size, size) for size in (start.tell(), start.tell() + 24 * 10**8))
        path.write_bytes(path.read_bytes().replace(*sizes))
    tracemalloc.start()
    try:
        message = {"shape": "claims the shape", "size": "it lists", "compression": "compressed"}[corruption]
        with pytest.raises(ValueError, match=message):
            NeighborIndex.load(path)
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()
