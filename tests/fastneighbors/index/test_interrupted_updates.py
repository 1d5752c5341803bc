"""Updates are atomic: one that is abandoned at any instruction takes effect fully or not at all."""

import copy
import itertools
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fastneighbors import KDTree, NeighborIndex
from fastneighbors.backends import base, write_buffer
from fastneighbors.backends.kdtree import searcher as kdtree
from fastneighbors.index import dense_index, snapshot
from tests import naive

ROWS = np.random.default_rng(0).standard_normal((400, 3))
# The modules that write to the state that snapshots share.
TRACED_FILES = {module.__file__ for module in (dense_index, snapshot, write_buffer, kdtree, base)}
UPDATES = {
    "remove": lambda index: index.remove([3, 150, 205, 221]),
    "add_to_write_buffer": lambda index: index.add(ROWS[300:302]),
    "add_to_recent_segment": lambda index: index.add(ROWS[300:315]),
    "remove_and_rebuild": lambda index: index.remove(np.arange(1, 100)),
}


def run_with_interrupt(update, index, n_instructions):
    """Raise `KeyboardInterrupt` after `n_instructions` bytecodes. Return whether it was raised."""
    counter = itertools.count()

    def trace_frame(frame, event, argument):
        if frame.f_code.co_filename not in TRACED_FILES:
            return None
        frame.f_trace_opcodes = True
        if event == "opcode" and next(counter) == n_instructions:
            raise KeyboardInterrupt
        return trace_frame

    previous_trace = sys.gettrace()
    sys.settrace(trace_frame)
    try:
        update(index)
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous_trace)
    return False


@pytest.fixture(autouse=True)
def small_write_buffer(monkeypatch):
    monkeypatch.setattr(snapshot, "_MAX_BUFFER_ROWS", 16)


def build_index(backend):
    """Return an index with rows and tombstones in the main segment, the recent one and the write buffer."""
    index = NeighborIndex(ROWS[:200], backend=backend, n_jobs=1)
    index.add(ROWS[200:220])
    index.add(ROWS[220:223])
    index.remove([0, 200, 220])
    assert len(index._index.snapshot.segments) == 3
    return index


def assert_later_updates_are_correct(index, rows):
    """Update and query `index`, where `rows` holds the row of each id that has been assigned."""
    expected_ids = np.r_[np.setdiff1d(index.ids, [110]), len(rows)]
    index.remove(110)
    assert index.add(ROWS[-1:]) == [len(rows)]
    assert len(index) == len(expected_ids)
    assert_array_equal(index.ids, expected_ids)
    rows = np.vstack([rows, ROWS[-1:]])
    queries = rows[[3, 150, 205, 221, -2, -1]]
    distances, indices = naive.find_neighbors(rows[expected_ids], queries, 3, "euclidean")
    assert_array_equal(index.query(queries, 3), (distances, expected_ids[indices]))


@pytest.mark.parametrize(
    ("backend", "update_name"),
    [("brute", "remove"), ("ivf", "remove"), *((KDTree(4), name) for name in UPDATES)],
    ids=str,
)
def test_update_is_atomic_under_interrupt_at_any_instruction(backend, update_name):
    update = UPDATES[update_name]
    original = build_index(backend)
    updated = copy.copy(original)
    update(updated)
    outcomes = set()
    for n_instructions in itertools.count():
        index = copy.copy(original)
        if not run_with_interrupt(update, index, n_instructions):
            break
        is_updated = len(index) != len(original)
        outcomes.add(is_updated)
        assert_array_equal(index.ids, (updated if is_updated else original).ids)
        assert_later_updates_are_correct(index, np.vstack([ROWS[:223], ROWS[300:]])[: index._index.next_id])
    assert outcomes == {False, True}


@pytest.mark.parametrize("update_name", ["remove", "add_to_recent_segment"])
def test_rollback_survives_a_second_interrupt(update_name):
    original = build_index(KDTree(4))
    for n_instructions in range(300):
        index = copy.copy(original)
        index._index.snapshot.remove_rows(np.array([3, 150, 205, 221]), None)  # Its result is never assigned.
        assert run_with_interrupt(UPDATES[update_name], index, n_instructions)
        assert_array_equal(index.ids, original.ids)
        assert_later_updates_are_correct(index, ROWS[:223])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_child_rolls_back_removal_of_another_thread():
    script = """
        import os, signal, threading
        from fastneighbors.index.snapshot import Snapshot
        from tests.fastneighbors.index.test_interrupted_updates import *

        index = build_index("brute")
        assert_later_updates_are_correct(copy.copy(index), ROWS[:223])
        expected_ids = index.ids
        has_written = threading.Event()
        has_forked = threading.Event()
        write_tombstones = Snapshot._write_tombstones

        def write_and_wait(*arguments):
            write_tombstones(*arguments)
            Snapshot._write_tombstones = write_tombstones
            has_written.set()
            has_forked.wait()

        Snapshot._write_tombstones = write_and_wait
        thread = threading.Thread(target=UPDATES["remove"], args=[index])
        thread.start()
        has_written.wait()
        if child := os.fork():
            has_forked.set()
            thread.join()
            assert os.waitpid(child, 0)[1] == 0
            assert len(index) == len(expected_ids) - 4
        else:
            signal.alarm(120)
            assert_array_equal(index.ids, expected_ids)
        assert_later_updates_are_correct(index, ROWS[:223])
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    subprocess.run(command, cwd=Path(__file__).parents[3], check=True, timeout=300)
