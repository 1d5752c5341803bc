"""The rows of an index at one point in time. An update returns a new snapshot, and the old one stays valid.

Segments. As in a log-structured merge tree, the rows are in up to three segments, oldest first: the main
searcher, a smaller exact searcher of recent rows, and a write buffer that is only scanned. A row's
*position* counts through all three. A full write buffer is merged into the recent segment, and a full
recent segment into the main one.

Tombstones. A removed row stays in its segment until the next rebuild. Each removal decrements the
`visibility_threshold`, and writes the new value to the tombstones of its rows; other rows have 0. A
snapshot sees the rows whose tombstones are below its threshold. Snapshots can therefore share one array:
a later removal writes a value that is below the threshold of every earlier snapshot.

Atomicity. An update takes effect when its snapshot is assigned to the index. Until then it changes nothing
that the current snapshot sees, so a `KeyboardInterrupt` or a fork can abandon it at any instruction.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fastneighbors.backends.base import EMPTY_INDICES, Backend, Searcher
from fastneighbors.backends.write_buffer import WriteBuffer
from fastneighbors.core.arrays import Array
from fastneighbors.core.data.gathered_rows import GatheredRows
from fastneighbors.core.data.table import Table, wrap_rows
from fastneighbors.core.data.validation import MAX_ROWS
from fastneighbors.core.parallel.pool import Job
from fastneighbors.index.ids.sequential import SequentialIds
from fastneighbors.index.ids.table import IdTable
from fastneighbors.metrics.distance import DistanceKernel
from fastneighbors.metrics.transforms import RowLayout, attach_transforms

type RowIds = SequentialIds | IdTable

_INITIAL_VISIBILITY_THRESHOLD = 2**31 - 1
_MAX_REMOVED_FRACTION = 0.2  # of the positions; more removed rows trigger a rebuild
_MAX_RECENT_FRACTION = 0.25  # of the rows of the main segment
_BUFFER_COST_FRACTION = 0.25  # the cost of scanning a full write buffer, relative to the main searcher
_MIN_BUFFER_ROWS = 16
_MAX_BUFFER_ROWS = 4096


class Segment(NamedTuple):
    """A searcher of a range of positions."""

    searcher: Searcher
    first_position: int  # the position of the searcher's row 0
    tombstones: Array = EMPTY_INDICES  # in the searcher's layout; may be empty if every row is visible

    @property
    def positions(self) -> slice:
        return slice(self.first_position, self.first_position + self.searcher.n_rows)

    def apply_tombstones(self, all_tombstones: Array) -> Segment:
        """Return this segment with a copy of its range of `all_tombstones`, which is indexed by position."""
        tombstones = all_tombstones[self.positions]
        return Segment(
            searcher=self.searcher,
            first_position=self.first_position,
            tombstones=self.searcher.arrange_tombstones(tombstones) if tombstones.any() else EMPTY_INDICES,
        )


@dataclass
class Snapshot:
    backend: Backend  # builds the main searcher on each rebuild
    distance_kernel: DistanceKernel
    backend_name: str  # the name of the main searcher, or of the last one if the index is empty
    layout: RowLayout  # of all rows. Tables that are added must end in its transforms.
    indexed_segments: tuple[Segment, ...]  # the main segment and then the recent one, where they exist
    write_buffer: WriteBuffer
    n_positions: int  # including those of removed rows
    n_removed: int
    # int32, indexed by position. Its length is the capacity of all segments until the next rebuild.
    tombstones: Array
    visibility_threshold: int
    ids: RowIds  # the id at each position
    # The undo log: positions whose tombstones `remove_rows` has begun to write. If this snapshot is updated
    # again, that removal was abandoned, and they must be cleared before a lower threshold would apply them.
    uncommitted_positions: Array | None = None

    def __len__(self) -> int:
        return self.n_positions - self.n_removed

    def __getstate__(self) -> dict[str, Any]:
        """Return a state that shares no mutable array with this snapshot, as `copy.copy` requires.

        The state includes removed rows. To omit them, pickle the result of `compact`.
        """
        return {field.name: getattr(self, field.name) for field in fields(self)} | {
            "indexed_segments": tuple(
                segment._replace(tombstones=EMPTY_INDICES) for segment in self.indexed_segments
            ),
            "write_buffer": (self.write_buffer.make_empty(), self.write_buffer.copy_input_rows()),
            "tombstones": (len(self.tombstones), np.flatnonzero(~self.get_live_mask())),
            "ids": copy.copy(self.ids),
            "uncommitted_positions": None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        capacity, removed_positions = state["tombstones"]
        self.tombstones = np.zeros(capacity, np.int32)
        self.tombstones[removed_positions] = self.visibility_threshold
        self.indexed_segments = tuple(
            segment.apply_tombstones(self.tombstones) for segment in self.indexed_segments
        )
        empty_buffer, buffered_rows = state["write_buffer"]
        self.write_buffer = empty_buffer
        if len(buffered_rows):
            self.write_buffer = empty_buffer.append_rows(self.layout.wrap_rows(buffered_rows))

    @property
    def n_columns(self) -> int:
        return self.layout.n_columns

    @property
    def main_searcher(self) -> Searcher:
        """The searcher of the main segment. The snapshot must not be empty."""
        return self.indexed_segments[0].searcher

    @cached_property
    def segments(self) -> tuple[Segment, ...]:
        """All segments in order of position, including the write buffer."""
        if not self.write_buffer.n_rows:
            return self.indexed_segments
        segment = Segment(
            searcher=self.write_buffer.make_searcher(self.distance_kernel),
            first_position=self.n_positions - self.write_buffer.n_rows,
        )
        if self.n_removed:
            segment = segment.apply_tombstones(self.tombstones)
        return *self.indexed_segments, segment

    def replace_fields(self, **changes: Any) -> Snapshot:
        """Like `dataclasses.replace`, whose overhead would be a quarter of the time to add one row."""
        field_values = vars(self) | changes
        field_values.pop("segments", None)  # This cached property is not a field.
        return Snapshot(**field_values)

    def get_live_mask(self) -> Array:
        """Return a new bool[n_positions] that is true for the rows that have not been removed."""
        return self.tombstones[: self.n_positions] < self.visibility_threshold

    def get_live_positions(self) -> Array:
        return np.flatnonzero(self.get_live_mask())

    def find_positions(self, ids: Any) -> Array:
        """Return the position of each id in a result of `self.ids.read_ids`, or -1 if it has no live row."""
        positions = self.ids.find_positions(ids)
        if self.n_removed:
            positions[self.tombstones.take(positions, mode="clip") >= self.visibility_threshold] = -1
        return positions

    def gather_rows(self, positions: Array) -> Table:
        """Return a lazy table of the transformed rows at `positions`."""
        readers = [segment.searcher.get_rows for segment in self.segments]
        return wrap_rows(self._gather_segments(readers, positions, self.n_columns, self.layout.dtype))

    def gather_input_rows(self, positions: Array, new_rows: Table | None = None) -> Table:
        """Return a lazy table of the input rows at `positions`. `new_rows` start at `n_positions`."""
        readers: list[Callable[[Array], Array]] = [
            segment.searcher.get_input_rows for segment in self.segments
        ]
        layout = self.layout
        if new_rows is not None:
            input_table = layout.get_input_table(new_rows)
            readers.append(input_table.read_rows)
            layout = layout.promote_dtype(input_table.dtype)
        return wrap_rows(
            self._gather_segments(readers, positions, layout.n_input_columns, layout.input_dtype)
        )

    def add_rows(self, table: Table, ids: RowIds, job: Job) -> Snapshot:
        """Return a snapshot that also holds `table`, in the smallest segment that has the capacity.

        `ids` covers the existing positions and those of `table`.
        """
        self._roll_back_removal()
        n_new_rows = len(table)
        n_positions = self.n_positions + n_new_rows
        if n_positions > MAX_ROWS:
            raise ValueError(f"The index would hold {n_positions:,} rows; the limit is {MAX_ROWS:,}.")
        if not self.n_positions:  # The first rows determine the layout.
            return build_snapshot(table, self.backend, self.distance_kernel, ids, job)
        layout = self.layout.promote_dtype(self.layout.get_input_table(table).dtype)
        indexed_segments = self.indexed_segments
        write_buffer = self.write_buffer
        if write_buffer.n_rows + n_new_rows <= write_buffer.capacity:
            write_buffer = write_buffer.append_rows(table)
        else:
            table.check_values(job)  # It reads in order, so that an error names the first invalid row.
            if n_positions + write_buffer.capacity > len(self.tombstones):
                return self._merge_into_main(table, ids, job)
            main = indexed_segments[0]
            n_main_rows = main.searcher.n_rows
            recent_rows = self._gather_table(np.arange(n_main_rows, n_positions), table)
            searcher = main.searcher.get_exact_backend().build_searcher(
                recent_rows, self.distance_kernel, job
            )
            recent = Segment(searcher=searcher, first_position=n_main_rows)
            indexed_segments = (main, recent.apply_tombstones(self.tombstones))
            write_buffer = write_buffer.make_empty()
        return self.replace_fields(
            layout=layout,
            indexed_segments=indexed_segments,
            write_buffer=write_buffer,
            n_positions=n_positions,
            ids=ids,
        )

    def replace_rows(self, positions: Array, table: Table, ids: RowIds, job: Job) -> Snapshot:
        """Return the result of `remove_rows` followed by `add_rows`, with at most one rebuild."""
        if not self._requires_rebuild(len(positions)):
            return self.remove_rows(positions, job).add_rows(table, ids, job)
        table.check_values(job)  # It reads in order, so that an error names the first invalid row.
        is_kept = np.r_[self.get_live_mask(), np.ones(len(table), bool)]
        is_kept[positions] = False
        return self._rebuild_main(is_kept, table, ids, job)

    def remove_rows(self, positions: Array, job: Job) -> Snapshot:
        """Return a snapshot without the rows at `positions`, which are sorted, distinct and live."""
        self._roll_back_removal()
        if self._requires_rebuild(len(positions)):
            is_kept = self.get_live_mask()
            is_kept[positions] = False
            return self._rebuild_main(is_kept, None, self.ids, job)
        indexed_segments = []
        for segment in self.indexed_segments:
            if not len(segment.tombstones):
                tombstones = segment.searcher.arrange_tombstones(self.tombstones[segment.positions])
                segment = segment._replace(tombstones=tombstones)
            indexed_segments.append(segment)
        updated = self.replace_fields(
            indexed_segments=tuple(indexed_segments),
            n_removed=self.n_removed + len(positions),
            visibility_threshold=self.visibility_threshold - 1,
        )
        self.uncommitted_positions = positions
        updated._write_tombstones(positions, updated.visibility_threshold)
        return updated

    def merge_segments(self, job: Job) -> Snapshot:
        """Return a snapshot whose only segment holds the live rows, as that of a new index would."""
        if not self.n_removed and len(self.segments) <= 1:
            return self
        return self._rebuild_main(self.get_live_mask(), None, self.ids, job)

    def compact(self, job: Job) -> Snapshot:
        """Return a snapshot of the same live rows and ids that holds no removed row."""
        if not self.n_removed:
            return self
        positions = self.get_live_positions()
        main = self.main_searcher
        n_main_rows = int(positions.searchsorted(main.n_rows))
        if n_main_rows == 0:
            n_main_rows = len(positions)
            main = main.get_exact_backend().build_searcher(
                self._gather_table(positions), self.distance_kernel, job
            )
        elif n_main_rows < main.n_rows:
            main = main.select_rows(positions[:n_main_rows], self.backend, job)
        later_positions = positions[n_main_rows:]
        first_buffered_position = self.n_positions - self.write_buffer.n_rows
        return restore_snapshot(
            main,
            self.backend,
            layout=self.layout,
            later_rows=self.gather_input_rows(later_positions).copy_matrix(job),
            n_buffered=int(np.count_nonzero(later_positions >= first_buffered_position)),
            removed_positions=EMPTY_INDICES,
            ids=self.ids.select_positions(positions),
            job=job,
        )

    def _gather_segments(
        self, readers: list[Callable[[Array], Array]], positions: Array, n_columns: int, dtype: np.dtype
    ) -> GatheredRows:
        """`readers` has one function for each segment, and optionally one for the rows after them."""
        starts = [*(segment.first_position for segment in self.segments), self.n_positions]
        return GatheredRows(
            starts, lambda source, row_indices: readers[source](row_indices), positions, n_columns, dtype
        )

    def _gather_table(self, positions: Array, new_rows: Table | None = None) -> Table:
        """Return `gather_input_rows` with the transforms, from which a searcher can be built."""
        return attach_transforms(self.gather_input_rows(positions, new_rows), self.layout.transforms)

    def _requires_rebuild(self, n_more_removed: int) -> bool:
        return self.n_removed + n_more_removed > _MAX_REMOVED_FRACTION * self.n_positions

    def _roll_back_removal(self) -> None:
        """Clear the tombstones of an abandoned removal. This is idempotent, so it may be interrupted too."""
        if self.uncommitted_positions is not None:
            self._write_tombstones(self.uncommitted_positions, 0)
            self.uncommitted_positions = None

    def _write_tombstones(self, positions: Array, tombstone: int) -> None:
        """Write `tombstone` at the sorted `positions`, here and in each indexed segment's copy."""
        self.tombstones[positions] = tombstone
        start = 0
        for segment in self.indexed_segments:
            stop = int(positions.searchsorted(segment.first_position + segment.searcher.n_rows))
            if stop > start and len(segment.tombstones):
                row_indices = positions[start:stop] - segment.first_position
                segment.searcher.set_tombstones(segment.tombstones, row_indices, tombstone)
            start = stop

    def _merge_into_main(self, new_rows: Table, ids: RowIds, job: Job) -> Snapshot:
        """Return a snapshot whose only segment holds the existing rows and `new_rows`."""
        all_rows = self._gather_table(np.arange(self.n_positions + len(new_rows)), new_rows)
        searcher = self.main_searcher.try_extend(all_rows, job)
        del all_rows  # Free its positions before a rebuild allocates others.
        if searcher is None:
            return self._rebuild_main(
                np.r_[self.get_live_mask(), np.ones(len(new_rows), bool)], new_rows, ids, job
            )
        # An extended searcher still holds the removed rows, so their tombstones are carried over.
        extended = _wrap_searcher(
            searcher, self.backend, searcher.get_layout(), ids.select_positions(np.arange(ids.n_positions))
        )
        extended.tombstones[: self.n_positions] = self.tombstones[: self.n_positions]
        return extended.replace_fields(
            indexed_segments=(extended.indexed_segments[0].apply_tombstones(extended.tombstones),),
            n_removed=self.n_removed,
            visibility_threshold=self.visibility_threshold,
        )

    def _rebuild_main(self, is_kept: Array, new_rows: Table | None, ids: RowIds, job: Job) -> Snapshot:
        """Return a snapshot built from scratch. `is_kept` and `ids` cover all positions and `new_rows`."""
        positions = np.flatnonzero(is_kept)
        ids = ids.select_positions(positions)
        if not len(positions):
            return make_empty_snapshot(
                self.backend, self.distance_kernel, self.backend_name, self.layout, ids
            )
        table = self._gather_table(positions, new_rows)
        searcher = self.backend.build_searcher(table, self.distance_kernel, job)
        return _wrap_searcher(searcher, self.backend, searcher.get_layout(), ids)


def build_snapshot(
    table: Table, backend: Backend, distance_kernel: DistanceKernel, ids: RowIds, job: Job
) -> Snapshot:
    """Return the first snapshot of an index. `table` may be empty, and `ids` covers its rows."""
    if not len(table):
        # Building a searcher of one row rejects a metric that the backend does not support.
        row = wrap_rows(np.ones((1, table.n_columns), table.dtype))
        name = backend.build_searcher(row, distance_kernel, job).name
        return make_empty_snapshot(backend, distance_kernel, name, RowLayout.from_table(table), ids)
    try:
        searcher = backend.build_searcher(table, distance_kernel, job)
    except ValueError:
        # A backend may read samples first, but the error should name the first invalid row.
        table.check_values(job)
        raise
    return _wrap_searcher(searcher, backend, searcher.get_layout(), ids)


def make_empty_snapshot(
    backend: Backend, distance_kernel: DistanceKernel, backend_name: str, layout: RowLayout, ids: RowIds
) -> Snapshot:
    """Return a snapshot with no rows and no capacity, so that the next addition builds a main segment."""
    return Snapshot(
        backend=backend,
        distance_kernel=distance_kernel,
        backend_name=backend_name,
        layout=layout,
        indexed_segments=(),
        write_buffer=WriteBuffer(capacity=0, layout=layout),
        n_positions=0,
        n_removed=0,
        tombstones=np.zeros(0, np.int32),
        visibility_threshold=_INITIAL_VISIBILITY_THRESHOLD,
        ids=ids,
    )


def restore_snapshot(
    main: Searcher,
    backend: Backend,
    *,
    layout: RowLayout,
    later_rows: Array,
    n_buffered: int,
    removed_positions: Array,
    ids: RowIds,
    job: Job,
) -> Snapshot:
    """Return a snapshot of `main` followed by the input rows `later_rows`, without rebuilding `main`.

    The last `n_buffered` of `later_rows` go to the write buffer if they fit, and the rest are recent rows.
    """
    snapshot = _wrap_searcher(main, backend, layout, ids)
    buffer_capacity = snapshot.write_buffer.capacity
    if n_buffered > buffer_capacity:
        n_buffered = 0
    n_recent = len(later_rows) - n_buffered
    n_indexed = main.n_rows + n_recent
    tombstones = np.zeros(max(len(snapshot.tombstones), n_indexed + buffer_capacity), np.int32)
    tombstones[removed_positions] = snapshot.visibility_threshold
    segments = snapshot.indexed_segments
    if n_recent:
        searcher = main.get_exact_backend().build_searcher(
            layout.wrap_rows(later_rows[:n_recent]), main.distance_kernel, job
        )
        segments += (Segment(searcher=searcher, first_position=main.n_rows),)
    snapshot = snapshot.replace_fields(
        indexed_segments=tuple(segment.apply_tombstones(tombstones) for segment in segments),
        tombstones=tombstones,
        n_positions=n_indexed,
        n_removed=len(removed_positions),
    )
    return snapshot.add_rows(layout.wrap_rows(later_rows[n_recent:]), ids, job) if n_buffered else snapshot


def _wrap_searcher(searcher: Searcher, backend: Backend, layout: RowLayout, ids: RowIds) -> Snapshot:
    """Return a snapshot whose only segment is `searcher`, and choose the capacities of the other two."""
    n_rows = searcher.n_rows
    buffer_capacity = int(_BUFFER_COST_FRACTION * searcher.estimate_query_rows())
    buffer_capacity = max(_MIN_BUFFER_ROWS, min(buffer_capacity, _MAX_BUFFER_ROWS))
    # Growing the recent segment to r rows indexes about r**2 / (2 * buffer_capacity) rows in total.
    # At this size, that equals the cost of indexing all rows once.
    break_even_rows = math.sqrt(2 * buffer_capacity * n_rows)
    recent_capacity = int(min(break_even_rows, _MAX_RECENT_FRACTION * n_rows, searcher.get_max_recent_rows()))
    return Snapshot(
        backend=backend,
        distance_kernel=searcher.distance_kernel,
        backend_name=searcher.name,
        layout=layout,
        indexed_segments=(Segment(searcher=searcher, first_position=0),),
        write_buffer=WriteBuffer(capacity=buffer_capacity, layout=layout.promote_dtype(np.dtype(np.float64))),
        n_positions=n_rows,
        n_removed=0,
        tombstones=np.zeros(n_rows + recent_capacity + buffer_capacity, np.int32),
        visibility_threshold=_INITIAL_VISIBILITY_THRESHOLD,
        ids=ids,
    )
