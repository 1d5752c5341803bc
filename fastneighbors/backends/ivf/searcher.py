"""Inverted file (IVF) search: the brute-force scan reads only the k-means cells nearest to each query."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from fastneighbors.backends.approximate.base import ApproximateSearcher, check_distance_kernel
from fastneighbors.backends.approximate.calibration import draw_calibration_rows, select_calibration_rows
from fastneighbors.backends.base import Backend, Neighbors, SearchRequest
from fastneighbors.backends.brute.packing import pack_rows, serialize_packed_rows
from fastneighbors.backends.brute.quantization import PANEL_ROWS, PackedRows
from fastneighbors.backends.brute.scan import QuantizedScan, estimate_bytes_per_query
from fastneighbors.backends.brute.searcher import estimate_scan_work
from fastneighbors.backends.common.duplicates import find_first_duplicates, read_deduplicated_rows
from fastneighbors.backends.common.stored_rows import StoredRows
from fastneighbors.backends.ivf.cell_lists import CellLists, build_cell_lists
from fastneighbors.backends.ivf.coarse_quantizer import (
    N_KMEANS_ITERATIONS,
    SAMPLE_ROWS_PER_CELL,
    CoarseQuantizer,
    compute_cell_means,
    fit_coarse_quantizer,
    make_coarse_quantizer,
)
from fastneighbors.backends.ivf.mips_transform import MipsTransform, fit_mips_transform
from fastneighbors.core.arrays import Array, downcast_integers, make_balanced_chunks
from fastneighbors.core.data.table import MAX_SQUARABLE, Table
from fastneighbors.core.data.validation import MAX_ROWS
from fastneighbors.core.memory import check_memory_request
from fastneighbors.core.parallel.pool import Job, TaskGenerator
from fastneighbors.core.parameters import check_count
from fastneighbors.core.serialization.reader import FieldReader
from fastneighbors.metrics.distance import DistanceKernel
from fastneighbors.metrics.traits import get_traits

_WORKING_BYTES = 1 << 26  # for all threads
_PLAN_BYTES_PER_PROBE = 64
_SECONDS_PER_QUERY = 3e-5  # in a small batch, whose queries seldom share a cell
_MAX_GROWTH = 1.5  # Past this many times the rows that the centers were fitted to, they are fitted again.
_MAX_PADDED_SIZE = 1.1  # of the cells, relative to their rows, up to which exact search scans them too

# Work, in values that the brute-force scan reads.
_WORK_PER_QUERY = 100_000
_WORK_PER_PROBE = 10_000
_SCATTERED_SCAN_PENALTY = 1.25
_MIN_TYPICAL_PROBES = 3


@dataclass(frozen=True)
class IVF:
    """Settings of the inverted file backend, which searches the k-means cells nearest to each query.

    Parameters
    ----------
    n_cells : int or None, default=None
        Number of cells. None means the square root of twice the number of distinct rows.
    n_probes : int or None, default=None
        Number of cells that every query searches. None lets the index choose it for each query, so as to
        reach the target recall.

    Attributes
    ----------
    n_cells : int or None
        The parameter.
    n_probes : int or None
        The parameter.

    References
    ----------
    .. [1] H. Jégou, M. Douze and C. Schmid, "Product quantization for nearest neighbor search", 2011.

    Examples
    --------
    >>> import numpy as np
    >>> from fastneighbors import IVF, NeighborIndex
    >>> X = np.random.default_rng(0).random((1000, 8))
    >>> NeighborIndex(X, backend=IVF(n_cells=20, n_probes=4)).query(X[:2], k=1)[1].tolist()
    [[0], [1]]
    """

    n_cells: int | None = None
    n_probes: int | None = None

    def __post_init__(self) -> None:
        if self.n_cells is not None:
            check_count("n_cells", self.n_cells)
        if self.n_probes is not None:
            check_count("n_probes", self.n_probes)

    @property
    def search_width(self) -> int:
        """The fixed `n_probes`, or 0 if the index chooses it."""
        return min(int(self.n_probes or 0), MAX_ROWS)

    def build_searcher(
        self, table: Table, distance_kernel: DistanceKernel, job: Job, recall: float, seed: int
    ) -> IvfSearcher:
        """Build a searcher of `table`. This is for `NeighborIndex`, and is not public."""
        check_distance_kernel(distance_kernel, IvfSearcher.name)
        rows, distinct_ids, next_duplicate = read_deduplicated_rows(table, job)
        calibration_rows = draw_calibration_rows(distinct_ids, seed)
        # Centers that were drawn toward the calibration rows would overstate the recall.
        training_ids = distinct_ids[~np.isin(distinct_ids, calibration_rows)]
        training_ids = np.random.default_rng(seed).permutation(training_ids)
        n_cells = min(int(self.n_cells or _choose_cell_count(len(distinct_ids))), len(training_ids))
        # Each cell is padded to whole panels, whose slots hold codes and three 32-bit values.
        check_memory_request(
            n_cells * PANEL_ROWS * 4 * (get_traits(distance_kernel).count_words(table.n_columns) + 3),
            f"An IVF index of {table.n_columns:,} columns with {n_cells:,} cells",
            "n_cells",
        )
        sample = rows[training_ids[: SAMPLE_ROWS_PER_CELL * n_cells]]
        transform = fit_mips_transform(distance_kernel, rows)
        quantizer = fit_coarse_quantizer(transform, sample, n_cells, job.without_progress())
        cells = quantizer.assign_rows(rows, distinct_ids, job)
        return IvfSearcher(
            distance_kernel=distance_kernel,
            n_rows=len(rows),
            rows=rows,
            next_duplicate=next_duplicate,
            n_fitted=len(rows),
            seed=seed,
            recall=recall,
            fixed_width=self.search_width,
            calibration_rows=calibration_rows,
            quantizer=quantizer,
            cell_lists=build_cell_lists(
                distance_kernel, rows, distinct_ids, next_duplicate, cells, n_cells, job
            ),
        ).with_profiles(job)

    @staticmethod
    def deserialize_searcher(
        reader: FieldReader,
        structure_reader: FieldReader | None,
        distance_kernel: DistanceKernel,
        rows: StoredRows,
        job: Job,
    ) -> IvfSearcher:
        """Read a searcher from a file. This is for `NeighborIndex.load`, and is not public."""
        fields, distinct_ids = IvfSearcher.deserialize_shared_fields(reader, distance_kernel, rows)
        transform = MipsTransform(reader["lift"].read_float(0))
        center_shape = None, rows.shape[1] + bool(transform.radius)
        centers = reader["centres"].read_floats(center_shape, -MAX_SQUARABLE, MAX_SQUARABLE)
        cells = reader["cells"].read_ints(distinct_ids.shape, 0, len(centers) - 1)
        cell_lists = build_cell_lists(
            distance_kernel,
            rows,
            distinct_ids,
            fields["next_duplicate"],
            cells,
            len(centers),
            job,
            structure_reader,
        )
        quantizer = make_coarse_quantizer(transform, centers, job)
        return IvfSearcher(**fields, quantizer=quantizer, cell_lists=cell_lists).deserialize_profiles(
            reader, job
        )


def estimate_build_work(n_rows: int, n_columns: int) -> float:
    """Return the work of a default build, for one row."""
    n_cells = _choose_cell_count(n_rows)
    n_assignments = 1 + N_KMEANS_ITERATIONS * min(1, SAMPLE_ROWS_PER_CELL * n_cells / n_rows)
    return n_assignments * _estimate_routing_work(n_cells, n_columns, 1)


def estimate_min_query_work(n_rows: int, n_columns: int) -> float:
    """Return the work of a query on data that suits the backend well."""
    n_cells = _choose_cell_count(n_rows)
    scan_work = estimate_scan_work(_MIN_TYPICAL_PROBES * n_rows // n_cells, n_columns)
    return _estimate_routing_work(n_cells, n_columns, _MIN_TYPICAL_PROBES) + scan_work


@dataclass(frozen=True, kw_only=True)
class IvfSearcher(ApproximateSearcher):
    """Its search width is the number of cells that a query probes."""

    name: ClassVar[str] = "ivf"
    quantizer: CoarseQuantizer
    cell_lists: CellLists

    def get_width_range(self, k: int) -> tuple[int, int]:
        return 1, self.quantizer.n_cells

    def probe_neighbors(self, request: SearchRequest, width: int, out: Neighbors, job: Job) -> None:
        n_queries, n_columns = request.queries.shape
        n_probes = min(width, self.quantizer.n_cells)

        def search_chunk(chunk: slice) -> TaskGenerator:
            cells = self.quantizer.find_query_cells(request.queries[chunk], n_probes, Job(1))
            scan = QuantizedScan(
                self.distance_kernel, self.rows, self.cell_lists.packed_rows, request, chunk, out
            )
            # The nearest cell goes first, so that its distance bound rejects most rows of the others.
            for probed_cells in (cells[:, :1], cells[:, 1:])[:n_probes]:
                yield from scan.execute_plan(
                    self.cell_lists.plan_scan(probed_cells), probed_cells.size / n_probes
                )
            yield from scan.finish_queries()

        n_threads = job.count_useful_threads(n_queries * _SECONDS_PER_QUERY)
        bytes_per_query = estimate_bytes_per_query(n_columns, out.k) + _PLAN_BYTES_PER_PROBE * n_probes
        job.run(
            search_chunk,
            make_balanced_chunks(n_queries, _WORKING_BYTES // n_threads // bytes_per_query, n_threads),
        )

    def find_reachable(
        self, request: SearchRequest, width: int, true_ids: Array, hidden_ids: Array, job: Job
    ) -> tuple[Array, float]:
        """A probe finds exactly the true neighbors in its cells, so no rows have to be scanned."""
        n_queries, n_columns = request.queries.shape
        n_cells = self.quantizer.n_cells
        cells = self.quantizer.find_query_cells(request.queries, width, job)
        is_probed = np.zeros((n_queries, n_cells), bool)
        np.put_along_axis(is_probed, cells, True, axis=1)
        n_scanned_rows = PANEL_ROWS * np.diff(self.cell_lists.panel_offsets)[cells].sum() / n_queries
        scan_work = _SCATTERED_SCAN_PENALTY * estimate_scan_work(n_scanned_rows, n_columns)
        is_found = np.take_along_axis(is_probed, self._row_cells[true_ids], axis=1)
        return is_found, scan_work + _estimate_routing_work(n_cells, n_columns, width)

    def pack_distinct_rows(self, job: Job) -> PackedRows:
        packed_rows = self.cell_lists.packed_rows
        ids = packed_rows.first_ids[packed_rows.first_ids >= 0]
        if len(packed_rows.first_ids) <= _MAX_PADDED_SIZE * len(ids):
            return packed_rows
        # Small cells have much padding. Random order also tightens a query's distance bound sooner.
        ids = np.random.default_rng(self.seed).permutation(ids)
        return pack_rows(self.distance_kernel, self.rows, ids, self.next_duplicate, job)

    def try_extend(self, table: Table, job: Job) -> IvfSearcher | None:
        if len(table) > _MAX_GROWTH * self.n_fitted:
            return None
        rows, distinct_ids, next_duplicate = read_deduplicated_rows(table, job)
        if not self.quantizer.transform.covers_rows(rows[self.n_rows :]):
            return None
        is_new = distinct_ids >= self.n_rows
        cells = np.empty(len(distinct_ids), np.int64)
        cells[~is_new] = self._row_cells[distinct_ids[~is_new]]
        cells[is_new] = self.quantizer.assign_rows(rows, distinct_ids[is_new], job)
        calibration_rows = draw_calibration_rows(distinct_ids, self.seed)
        return self._replace_rows(
            rows, distinct_ids, next_duplicate, self.quantizer, cells, calibration_rows, job
        )

    def select_rows(self, row_indices: Array, backend: Backend, job: Job) -> IvfSearcher:
        """Rows stay in their cells. A center can equal a row, so a cell that loses a row gets a new one."""
        rows, distinct_ids, next_duplicate = read_deduplicated_rows(self.rows.make_table(row_indices), job)
        calibration_rows = select_calibration_rows(
            self.calibration_rows, row_indices, distinct_ids, self.seed
        )
        used_cells, cells = np.unique(self._row_cells[row_indices[distinct_ids]], return_inverse=True)

        transform = fit_mips_transform(self.distance_kernel, rows)  # Its radius is the norm of one row.
        is_stale = np.isin(used_cells, np.delete(self._row_cells, row_indices))
        is_stale |= transform != self.quantizer.transform
        # As in a new index, calibration rows contribute to a center only if the cell has no other row.
        is_held_out = np.isin(distinct_ids, calibration_rows)
        has_no_other_row = np.bincount(cells[~is_held_out], minlength=len(used_cells)) == 0
        is_member = is_stale[cells] & (~is_held_out | has_no_other_row[cells])
        means = compute_cell_means(
            transform, rows, distinct_ids[is_member], cells[is_member], len(used_cells)
        )
        centers = np.where(is_stale[:, None], means, self.quantizer.centers[used_cells])
        quantizer = make_coarse_quantizer(transform, centers, job)
        return self._replace_rows(rows, distinct_ids, next_duplicate, quantizer, cells, calibration_rows, job)

    def serialize_state(self) -> dict[str, Any]:
        distinct_ids, cells = self.cell_lists.list_members()
        return super().serialize_state() | {
            "distinct": distinct_ids,
            "cells": downcast_integers(cells),
            "centres": self.quantizer.centers,
            "lift": self.quantizer.transform.radius,
        }

    def serialize_structure(self) -> dict[str, Any]:
        return serialize_packed_rows(self.cell_lists.packed_rows)

    @cached_property
    def _row_cells(self) -> Array:
        """int32[row]: the cell of each row, duplicates included."""
        row_cells = np.empty(self.n_rows, np.int32)
        distinct_ids, cells = self.cell_lists.list_members()
        row_cells[distinct_ids] = cells
        return row_cells[find_first_duplicates(self.next_duplicate)]

    def _replace_rows(
        self,
        rows: StoredRows,
        distinct_ids: Array,
        next_duplicate: Array,
        quantizer: CoarseQuantizer,
        cells: Array,
        calibration_rows: Array,
        job: Job,
    ) -> IvfSearcher:
        cell_lists = build_cell_lists(
            self.distance_kernel, rows, distinct_ids, next_duplicate, cells, quantizer.n_cells, job
        )
        return replace(
            self,
            n_rows=len(rows),
            rows=rows,
            next_duplicate=next_duplicate,
            calibration_rows=calibration_rows,
            quantizer=quantizer,
            cell_lists=cell_lists,
        ).with_profiles(job)


def _choose_cell_count(n_rows: int) -> int:
    return math.isqrt(2 * n_rows)


def _estimate_routing_work(n_cells: int, n_columns: int, n_probes: int) -> float:
    """Return the work of a query apart from scanning its cells."""
    return estimate_scan_work(n_cells, n_columns) + _WORK_PER_QUERY + n_probes * _WORK_PER_PROBE
