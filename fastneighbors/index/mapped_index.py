"""An index whose arrays are views of a memory-mapped file, which it verifies on first use."""

import copy
import weakref
from dataclasses import replace
from typing import Any

from fastneighbors.backends.registry import BACKENDS
from fastneighbors.core.data.validation import MAX_ROWS
from fastneighbors.core.parallel.locks import run_exclusively
from fastneighbors.core.parallel.pool import Job
from fastneighbors.core.serialization.members import MappedFile, convert_parse_errors
from fastneighbors.core.serialization.reader import FieldReader
from fastneighbors.index.dense_index import DenseIndex
from fastneighbors.index.serialization import deserialize_metric, deserialize_snapshot
from fastneighbors.index.snapshot import Snapshot


def deserialize_index(reader: FieldReader, n_columns: int, n_jobs: int | None) -> DenseIndex:
    """Like `DenseIndex.deserialize_state`, but return a `MappedIndex` if the file is mapped."""
    if reader.members.mapped_file is None:
        return DenseIndex.deserialize_state(reader, n_columns, n_jobs)
    return MappedIndex(reader, reader.members.mapped_file, n_columns, n_jobs)


class MappedIndex(DenseIndex):
    """Reads its snapshot on first access, with all the checks of an ordinary load.

    Every access also checks that the file has not been overwritten in place.
    """

    def __init__(self, reader: FieldReader, file: MappedFile, n_columns: int, n_jobs: int | None) -> None:
        self.metric = deserialize_metric(reader["metric"], n_columns)
        self._n_columns = n_columns
        self._n_jobs = n_jobs
        self._saved_backend_name: str = reader["in_use"].read_choice(BACKENDS)
        self._saved_row_count = reader["n_rows"].read_int(0, MAX_ROWS) if reader.version > 1 else None
        self._state: Snapshot | FieldReader = reader
        self._file = weakref.ref(file)  # Once a rebuild has replaced every array, the file is unmapped.

    @property
    def snapshot(self) -> Snapshot:
        if (file := self._file()) is not None:
            file.check_unchanged()
        state = self._state
        return state if isinstance(state, Snapshot) else run_exclusively(self, self._read_snapshot)

    @snapshot.setter
    def snapshot(self, snapshot: Snapshot) -> None:
        self._state = snapshot

    @property
    def backend_name(self) -> str:
        state = self._state
        return state.backend_name if isinstance(state, Snapshot) else self._saved_backend_name

    def __len__(self) -> int:
        state = self._state
        if isinstance(state, Snapshot):
            return len(state)
        return len(self.snapshot) if self._saved_row_count is None else self._saved_row_count

    def __copy__(self) -> MappedIndex:
        snapshot = copy.copy(self.snapshot)
        duplicate = object.__new__(MappedIndex)
        vars(duplicate).update(vars(self), _state=snapshot)
        return duplicate

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle or a deep copy holds its own arrays."""
        snapshot = self.snapshot
        return DenseIndex, (self.metric, snapshot)

    def _read_snapshot(self) -> Snapshot:
        """Read the snapshot unless another thread has. After an error or Ctrl-C, a later call retries."""
        state = self._state
        if isinstance(state, Snapshot):
            return state
        assert state.members.mapped_file is not None
        reader = replace(state, members=state.members.copy_reader())
        with (
            convert_parse_errors(f"{state.members.mapped_file.path} is damaged"),
            Job(self._n_jobs, "Loading the index", 1) as job,
        ):
            self._state = snapshot = deserialize_snapshot(reader, self.metric, self._n_columns, job)
        return snapshot
