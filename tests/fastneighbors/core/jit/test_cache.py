"""The disk cache, tested with a small package in new processes."""

import importlib
import os
import shutil
import sys
import zipapp

import numba
import pytest

from fastneighbors.core.jit import cache, cache_directories
from fastneighbors.core.jit.decorators import kernel
from fastneighbors.core.jit.sources import get_sources
from tests.fastneighbors.core.jit.sample_package import (
    CALLER_SOURCE,
    INLINE_SOURCE,
    KERNEL_SOURCE,
    READ_ONLY_SOURCE,
    copy_library,
    read_output,
    run_program,
    start_program,
)

needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions, HOME or locks")


@pytest.fixture
def call_entry(package, monkeypatch):
    """Import the sample package anew and call its kernel, which is quicker than starting a process."""
    monkeypatch.syspath_prepend(package.parent)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setenv("HOME", str(package.parent / "home"))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)

    def forget_package():
        for name in [name for name in sys.modules if name.partition(".")[0] == "sample"]:
            del sys.modules[name]

    def call(after_import=lambda: None):
        forget_package()
        importlib.invalidate_caches()
        with monkeypatch.context() as patch:
            patch.setattr(cache, "get_sources", get_sources.__wrapped__)
            entry = importlib.import_module("sample.entry").entry
        after_import()
        return f"{entry((0.0, 0.0), 1)} {'loaded' if entry.stats.cache_hits else 'compiled'}"

    yield call
    forget_package()


def test_cache_is_reused_until_source_or_options_change(package):
    assert run_program(package.parent) == "1.0 compiled"
    assert run_program(package.parent) == "1.0 loaded"
    assert run_program(package.parent, NUMBA_BOUNDSCHECK="1") == "out of bounds"
    (package / "offset.py").write_text(INLINE_SOURCE.format(2))
    assert run_program(package.parent) == "2.0 compiled"
    assert len([path for path in (package / "__pycache__").rglob("*") if path.is_file()]) == 1


def test_optimization_level_has_its_own_entries(call_entry, monkeypatch):
    assert call_entry() == "1.0 compiled"
    monkeypatch.setattr(numba.config, "OPT", type(numba.config.OPT)(2))
    assert [call_entry(), call_entry()] == ["1.0 compiled", "1.0 loaded"]


@pytest.mark.parametrize(
    "damage", [lambda data: data[:100], lambda data: data[:999] + b"\xff" * 9 + data[1008:]]
)
def test_damaged_entry_is_replaced(package, call_entry, damage):
    call_entry()
    (entry,) = package.rglob("*.kernel")
    entry.write_bytes(damage(entry.read_bytes()))
    assert [call_entry(), call_entry()] == ["1.0 compiled", "1.0 loaded"]


def test_edit_to_nested_core_module_invalidates_kernels_of_other_packages(package):
    copy_library(package.parent)
    (package / "entry.py").write_text(KERNEL_SOURCE.replace("sample", "fastneighbors.core.algorithms"))
    core_module = package.parent / "fastneighbors/core/algorithms/offset.py"
    for offset in (1, 2):
        core_module.write_text(INLINE_SOURCE.format(offset))
        assert run_program(package.parent) == f"{offset}.0 compiled"


def test_kernel_in_init_module_depends_on_its_whole_package(package, call_entry):
    (package / "entry").mkdir()
    (package / "entry.py").rename(package / "entry/__init__.py")
    assert [call_entry(), call_entry()] == ["1.0 compiled", "1.0 loaded"]
    (package / "offset.py").write_text(INLINE_SOURCE.format(2))
    assert call_entry() == "2.0 compiled"


def test_module_that_is_edited_before_its_lazy_import_does_not_use_the_cache(package, call_entry):
    assert call_entry() == "1.0 compiled"
    (entry,) = package.rglob("*.kernel")
    content = entry.read_bytes()
    program = f"""
import pathlib, sample
from fastneighbors.core.jit.sources import get_sources
get_sources("sample")
pathlib.Path("sample/offset.py").write_text({INLINE_SOURCE.format(2)!r})
from sample.entry import entry
print(entry((0.0, 0.0), 1))
"""
    settings = {name: value for name, value in os.environ.items() if name.startswith("NUMBA_")}
    assert run_program(package.parent, program, **settings | {"NUMBA_CACHE_DIR": ""}) == "2.0"
    assert [path.read_bytes() for path in package.rglob("*.kernel")] == [content]


@needs_posix
def test_code_from_a_zip_never_runs_stale_kernels(package, tmp_path_factory):
    directory = tmp_path_factory.mktemp("application")
    copy_library(package.parent)
    outputs = []
    for offset in (1, 1, 2):
        (package / "offset.py").write_text(INLINE_SOURCE.format(offset))
        zipapp.create_archive(package.parent, directory / "code.zip", main="unused:main")
        outputs.append(run_program(directory, PYTHONPATH=str(directory / "code.zip")))
    assert outputs == ["1.0 compiled", "1.0 loaded", "2.0 compiled"]


def test_read_only_cache_is_read_at_another_path(package, tmp_path_factory):
    assert run_program(package.parent, READ_ONLY_SOURCE + CALLER_SOURCE) == "1.0 compiled"
    assert run_program(package.parent) == "1.0 compiled"
    image = tmp_path_factory.mktemp("image")
    shutil.move(package, image)
    assert run_program(image, READ_ONLY_SOURCE + CALLER_SOURCE) == "1.0 loaded"


def test_cache_variable_hides_only_caches_that_are_writable(package, call_entry, monkeypatch):
    assert call_entry() == "1.0 compiled"
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(package.parent / "first"))
    assert call_entry() == "1.0 compiled"
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(package.parent / "second"))
    monkeypatch.setattr(cache_directories, "_is_writable", lambda path: not path.is_relative_to(package))
    assert call_entry() == "1.0 loaded"


def replace_with_file(path):
    """Make a directory unwritable. Unlike permissions, this also stops root."""
    shutil.rmtree(path, ignore_errors=True)
    path.touch()


@needs_posix
def test_directory_that_stops_being_writable_costs_only_time(package, call_entry):
    assert call_entry(lambda: replace_with_file(package / "__pycache__")) == "1.0 compiled"
    assert call_entry() == "1.0 loaded"  # From the user's cache directory.
    assert call_entry(lambda: replace_with_file(package.parent / "home")) == "1.0 compiled"
    assert not list(package.parent.rglob("*.kernel"))


def test_full_disk_costs_only_time_and_leaves_no_file(package, call_entry, monkeypatch):
    def fail_replace(source, destination):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "replace", fail_replace)
    assert call_entry() == "1.0 compiled"
    assert not [path for path in (package / "__pycache__").rglob("*") if path.is_file()]


def test_shared_directory_keeps_recent_versions_and_other_files(package, call_entry, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(package.parent / "shared"))
    root = package.parent / "shared/sample"
    for age, name in enumerate([*(f"{version:016x}" for version in range(9)), "notes"]):
        (root / name).mkdir(parents=True)
        os.utime(root / name, (1000 - age, 1000 - age))
    call_entry()
    remaining = {path.name for path in root.iterdir() if not any(path.iterdir())}
    assert remaining == {*(f"{version:016x}" for version in range(7)), "notes"}


@needs_posix
def test_concurrent_processes_compile_a_kernel_once(package):
    # Each process waits for the other before it calls the kernel.
    barrier = """
import os, pathlib, time, sample.entry
pathlib.Path(f"{os.getpid()}.ready").touch()
while len(list(pathlib.Path().glob("*.ready"))) < 2:
    time.sleep(0.01)
"""
    processes = [start_program(package.parent, barrier + CALLER_SOURCE) for _ in range(2)]
    assert sorted(map(read_output, processes)) == ["1.0 compiled", "1.0 loaded"]


@needs_posix
def test_lock_of_a_suspended_process_times_out(monkeypatch, tmp_path):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "_LOCK_TIMEOUT_SECONDS", 0.1)
    double = kernel(lambda value: 2 * value)
    with cache.lock_entry(double._cache, (numba.int64,)):
        assert list(tmp_path.rglob("*.lock"))
        assert double(2) == 4
    assert not list(tmp_path.rglob("*.lock"))
