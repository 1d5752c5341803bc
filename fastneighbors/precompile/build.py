"""Runs each package's workloads in parallel processes, and completes the build that they leave in the cache.

A workload calls the public interface on small data, so the signatures that it compiles follow the code.
"""

import importlib
import itertools
import multiprocessing
import os
import signal
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

from fastneighbors.core.jit.cache import get_entry_name, read_entry, write_entry
from fastneighbors.core.jit.cache_directories import (
    MANIFEST_NAME,
    find_writable_directory,
    list_readable_directories,
)
from fastneighbors.core.jit.cpu_target import COMPILE_TARGET
from fastneighbors.core.jit.decorators import KERNELS, check_configuration
from fastneighbors.core.jit.sources import get_sources
from fastneighbors.core.parallel.progress import Progress

type Workload = Callable[[], object]
type Entry = tuple[str, str]  # A package, and the name of one kernel's file in its cache.

# These are imported by name, since `fastneighbors` does not depend on `trees`. The manifest of the last
# package is the one that makes processes select a build.
WORKLOAD_MODULES = {"trees": "trees.workloads", "fastneighbors": "fastneighbors.precompile.workloads"}


def find_used_entries() -> dict[Entry, object]:
    """Return the signature of each kernel that this process has compiled or loaded."""
    return {
        (kernel.__module__.partition(".")[0], get_entry_name(kernel.py_func, signature)): signature
        for kernel in KERNELS
        for signature in kernel.stats.cache_hits | kernel.stats.cache_misses
    }


def build_kernels(n_processes: int) -> dict[Path, int]:
    """Compile every workload's kernels for COMPILE_TARGET, and return the number in each directory."""
    check_configuration()
    directories = {package: _get_build_directory(package) for package in WORKLOAD_MODULES}
    entries = _run_workloads(_list_workloads(), n_processes)
    entry_counts = {}
    for package, directory in directories.items():
        names = sorted(name for entry_package, name in entries if entry_package == package)
        for name in names:
            _collect_entry(package, directory / name)
        (directory / MANIFEST_NAME).write_text("".join(f"{name}\n" for name in names))
        entry_counts[directory] = len(names)
    return entry_counts


def _get_build_directory(package: str) -> Path:
    if directory := find_writable_directory(get_sources(package), COMPILE_TARGET):
        return directory
    raise RuntimeError(f"no cache directory of {package} is writable. Set NUMBA_CACHE_DIR to one that is.")


def _list_workloads() -> list[Workload]:
    """Alternate between the packages, whose workloads share few kernels and so rarely wait for each other."""
    lists = [importlib.import_module(module).list_workloads() for module in WORKLOAD_MODULES.values()]
    return [workload for group in itertools.zip_longest(*lists) for workload in group if workload]


def _run_workloads(workloads: list[Workload], n_processes: int) -> set[Entry]:
    entries: set[Entry] = set()
    is_displayed = os.environ.get("FASTNEIGHBORS_PROGRESS") != "0"
    progress = Progress("Compiling kernels", len(workloads), is_verbose=is_displayed)
    context = multiprocessing.get_context("spawn")
    executor = ProcessPoolExecutor(min(n_processes, len(workloads)), context, _initialize_worker)
    try:
        progress.advance_progress(0)
        for future in as_completed([executor.submit(_run_workload, workload) for workload in workloads]):
            entries |= future.result()
            progress.advance_progress(1)
        executor.shutdown()
    except BaseException:
        executor.kill_workers()  # Entries are written atomically, so the finished ones remain valid.
        raise
    finally:
        progress.close()
    return entries


def _initialize_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent process handles Ctrl-C.
    os.environ["FASTNEIGHBORS_PROGRESS"] = "0"
    warnings.simplefilter("ignore")  # The workloads' data is meaningless, and some estimators say so.


def _run_workload(workload: Workload) -> set[Entry]:
    workload()
    return set(find_used_entries())


def _collect_entry(package: str, path: Path) -> None:
    """Make sure that `path` is valid. A worker may have loaded the entry from another directory instead."""
    if read_entry(path):
        return
    for directory in list_readable_directories(get_sources(package), COMPILE_TARGET):
        if payload := read_entry(directory / path.name):
            return write_entry(path, payload)
    raise RuntimeError(f"{path} could not be saved. Check that its disk is not full.")
