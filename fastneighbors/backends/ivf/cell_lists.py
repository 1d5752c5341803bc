"""The rows of an IVF index, packed cell by cell for the brute-force scan."""

from typing import NamedTuple

import numpy as np

from fastneighbors.backends.brute.packing import deserialize_packed_rows, pack_rows
from fastneighbors.backends.brute.quantization import PANEL_ROWS, TILE_QUERIES, PackedRows
from fastneighbors.backends.brute.scan import ScanPlan
from fastneighbors.backends.common.stored_rows import StoredRows
from fastneighbors.core.algorithms.counting_sort import argsort_by_counting
from fastneighbors.core.arrays import Array
from fastneighbors.core.parallel.pool import Job
from fastneighbors.core.serialization.reader import FieldReader
from fastneighbors.metrics.distance import DistanceKernel


class CellLists(NamedTuple):
    packed_rows: PackedRows  # the distinct rows. Each cell is padded to whole panels.
    panel_offsets: Array  # int64[cell + 1]: the first panel of each cell, and the number of panels

    def list_members(self) -> tuple[Array, Array]:
        """Return the ids of the distinct rows, and the cell of each."""
        panel_counts = np.diff(self.panel_offsets)
        slot_cells = np.repeat(np.arange(len(panel_counts)), panel_counts * PANEL_ROWS)
        slot_ids = self.packed_rows.first_ids
        return slot_ids[slot_ids >= 0], slot_cells[slot_ids >= 0]

    def plan_scan(self, query_cells: Array) -> ScanPlan:
        """Invert int64[query, probe], so that the scan reads a cell once for all of its queries."""
        n_queries, n_probes = query_cells.shape
        queries = np.repeat(np.arange(n_queries, dtype=np.int32), n_probes)
        n_cells = len(self.panel_offsets) - 1
        queries, offsets = _group_by_cell(queries, query_cells.ravel(), n_cells, TILE_QUERIES, n_queries)
        groups = np.column_stack([self.panel_offsets[:-1], self.panel_offsets[1:], offsets[:-1], offsets[1:]])
        return ScanPlan(groups[offsets[1:] > offsets[:-1]], queries)


def build_cell_lists(
    distance_kernel: DistanceKernel,
    rows: StoredRows,
    distinct_ids: Array,
    next_duplicate: Array,
    cells: Array,
    n_cells: int,
    job: Job,
    codes_reader: FieldReader | None = None,
) -> CellLists:
    """`cells` has the cell of each of `distinct_ids`. Given `codes_reader`, the codes come from a file."""
    slot_ids, offsets = _group_by_cell(distinct_ids, cells, n_cells, PANEL_ROWS, -1)
    if codes_reader is None:
        packed_rows = pack_rows(distance_kernel, rows, slot_ids, next_duplicate, job.without_progress())
    else:
        packed_rows = deserialize_packed_rows(
            codes_reader, distance_kernel, rows.shape[1], slot_ids, next_duplicate
        )
    return CellLists(packed_rows, offsets // PANEL_ROWS)


def _group_by_cell(
    items: Array, cells: Array, n_cells: int, multiple: int, filler: int
) -> tuple[Array, Array]:
    """Return the int32 `items` cell by cell, each cell padded to a `multiple`, and the cells' offsets."""
    sizes = np.bincount(cells, minlength=n_cells)
    padding = -sizes % multiple
    offsets = np.concatenate([[0], np.cumsum(sizes + padding)])
    grouped = np.full(offsets[-1], filler, np.int32)
    destinations = np.arange(len(items)) + np.repeat(np.cumsum(padding) - padding, sizes)
    grouped[destinations] = items[argsort_by_counting(cells)]
    return grouped, offsets
