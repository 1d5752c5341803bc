"""Saving writes the given path atomically."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from fastneighbors import NeighborIndex
from tests.serialization.models import assert_same_outputs, make_numeric_rows

requires_posix = pytest.mark.skipif(
    os.name != "posix", reason="needs file modes, links and limits on file size"
)

# The operating system kills this program during a write, when the file reaches the size limit.
KILLED_SAVE = """
import resource, signal, sys
import numpy as np
from fastneighbors.core.serialization.archive import save_model
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
save_model(sys.argv[1], "NeighborIndex", {"rows": np.ones(10_000)})
"""


@pytest.fixture
def index(path):
    (index := NeighborIndex(make_numeric_rows(50))).save(path)
    return index


@pytest.mark.parametrize("name", ["plain", "index.v2.bin", "x" * 250])
def test_exactly_the_given_path_is_written(index, path, name):
    index.save(str(path.with_name(name)))
    assert sorted(os.listdir(path.parent)) == sorted([name, path.name])


def test_numpy_reads_the_file(path):
    NeighborIndex(make_numeric_rows(50), backend="brute").save(path)
    with np.load(path, allow_pickle=False) as file:
        reference = json.loads(file["model.json"])["model"]["rows"]
        np.testing.assert_array_equal(file[str(reference["$"])], make_numeric_rows(50))


def test_error_names_invalid_path(index, path):
    with pytest.raises(FileNotFoundError, match=r"directory .*absent does not exist"):
        index.save(path.parent / "absent" / "model")
    with pytest.raises(ValueError, match="not a regular file"):
        index.save(path.parent)
    with pytest.raises(FileNotFoundError, match="absent"):
        NeighborIndex.load(path.parent / "absent")


@requires_posix
def test_links_and_modes_are_kept(index, path):
    (link := path.with_name("latest")).symlink_to(path)
    path.chmod(0o600)
    NeighborIndex(make_numeric_rows(20)).save(link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o600
    assert len(NeighborIndex.load(path)) == 20


@requires_posix
def test_killed_save_keeps_previous_file(index, path):
    assert subprocess.run([sys.executable, "-c", KILLED_SAVE, path]).returncode == -signal.SIGXFSZ
    assert [temporary_path.stat().st_size for temporary_path in path.parent.glob(".*.saving")] == [20_000]
    assert_same_outputs(NeighborIndex.load(path), index)


@requires_posix
def test_failed_write_keeps_previous_file_and_removes_temporary_file(index, path):
    import resource

    larger = NeighborIndex(make_numeric_rows(5000))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            larger.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(path.parent) == [path.name]
    assert_same_outputs(NeighborIndex.load(path), index)
