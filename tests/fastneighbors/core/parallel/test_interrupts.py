"""Shared state survives Ctrl-C and fork."""

import gc
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from fastneighbors.core.parallel import locks
from fastneighbors.core.parallel.pool import Job
from fastneighbors.core.parallel.workers import check_cancelled


def run_scenario(name, cache_directory):
    result = subprocess.run(
        [
            sys.executable,
            "-c",
            f"from tests.fastneighbors.core.parallel.stress import run_scenario; run_scenario({name!r})",
        ],
        cwd=Path(__file__).parents[4],
        env=os.environ | {"NUMBA_CACHE_DIR": str(cache_directory)},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.skipif(os.name != "posix", reason="needs interval timers and fork")
@pytest.mark.parametrize(
    "name",
    [
        "interrupt_pool",
        "interrupt_locks",
        "interrupt_progress",
        "interrupt_blas_limit",
        "interrupt_compilation",
        "fork_during_compilation",
        "fork_while_locks_are_held",
    ],
)
def test_later_calls_do_not_hang(name, tmp_path):
    run_scenario(name, tmp_path)


def test_jobs_run_at_interpreter_shutdown(tmp_path):
    result = run_scenario("run_job_at_shutdown", tmp_path)
    assert (result.stdout, result.stderr) == ("aaaaafff", "")


def test_nested_jobs_get_their_own_threads():
    barrier = threading.Barrier(6, timeout=60)
    Job(2).run(lambda _: Job(3).run(lambda _: iter([barrier.wait()]), range(3)), range(2))


def test_pool_keeps_no_reference_to_a_finished_task():
    for _ in range(200):
        array = np.zeros(4)
        reference = weakref.ref(array)
        Job(3).run(array.fill, range(3))
        del array
        assert reference() is None


def test_check_cancelled_stops_a_worker_that_cannot_yield():
    barrier = threading.Barrier(2, timeout=60)
    caller = threading.get_ident()

    def run_item(item):
        barrier.wait()
        while threading.get_ident() != caller:
            check_cancelled()
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        Job(2).run(run_item, range(2))


class UnhashableList(list):
    pass


def test_run_exclusively_serializes_by_identity_and_frees_the_lock():
    owner = UnhashableList([0])

    def increment(counts=owner):
        count = counts[0]
        threading.Event().wait(1e-4)
        counts[0] = count + 1

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(locks.run_exclusively, [owner] * 100, [increment] * 100))
    assert owner == [100]
    key = id(owner)
    assert key in locks._locks
    del owner, increment
    gc.collect()
    assert key not in locks._locks
