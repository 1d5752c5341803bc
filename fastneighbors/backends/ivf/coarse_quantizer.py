"""Partitions space into cells by k-means (Lloyd's algorithm). Exact search finds the nearest centers."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse

from fastneighbors.backends.base import Neighbors, SearchRequest
from fastneighbors.backends.brute.searcher import Brute, BruteSearcher
from fastneighbors.backends.common.stored_rows import StoredRows
from fastneighbors.backends.ivf.mips_transform import MipsTransform
from fastneighbors.core.arrays import Array, as_read_only, make_chunks
from fastneighbors.core.data.table import MAX_SQUARABLE, wrap_rows
from fastneighbors.core.parallel.pool import Job, TaskGenerator
from fastneighbors.metrics.distance import EUCLIDEAN

SAMPLE_ROWS_PER_CELL = 32
N_KMEANS_ITERATIONS = 6

_VALUES_PER_CHUNK = 1 << 19
_MAX_WORK_PER_CHUNK = 10**10  # in products of values, so that Ctrl-C is not delayed
_ASSIGNMENT_PROGRESS = 0.9  # the fraction of a build's time


@dataclass(frozen=True)
class CoarseQuantizer:
    transform: MipsTransform
    center_searcher: BruteSearcher  # of the transformed centers, whose ids are the cell numbers

    @property
    def centers(self) -> Array:
        return self.center_searcher.rows[:]

    @property
    def n_cells(self) -> int:
        return self.center_searcher.n_rows

    def find_query_cells(self, queries: Array, n_probes: int, job: Job) -> Array:
        """Return int64[query, n_probes], nearest cell first."""
        return _find_nearest_centers(
            self.center_searcher, self.transform.transform_queries(queries), n_probes, job
        )

    def assign_rows(self, rows: StoredRows, ids: Array, job: Job) -> Array:
        """Return the cell of each of `rows[ids]`."""
        row_cells = np.empty(len(rows), np.int64)
        sorted_ids = np.sort(ids)

        def assign_chunk(chunk: slice) -> TaskGenerator:
            points = self.transform.transform_rows(rows[sorted_ids[chunk]])
            row_cells[sorted_ids[chunk]] = _find_nearest_centers(self.center_searcher, points, 1, Job(1))[
                :, 0
            ]
            yield _ASSIGNMENT_PROGRESS * len(points) / len(ids)

        chunk_size = min(
            _VALUES_PER_CHUNK // rows.shape[1], _MAX_WORK_PER_CHUNK // self.center_searcher.rows.size
        )
        job.run(assign_chunk, make_chunks(len(ids), chunk_size))
        return row_cells[ids]


def fit_coarse_quantizer(transform: MipsTransform, sample: Array, n_cells: int, job: Job) -> CoarseQuantizer:
    """`sample` holds rows in random order. Its first rows are the initial centers."""
    points = np.asarray(transform.transform_rows(sample), np.float64)
    centers = points[:n_cells].copy()
    for _ in range(N_KMEANS_ITERATIONS):
        cells = _find_nearest_centers(_index_centers(centers, job), points, 1, job)[:, 0]
        sizes = np.bincount(cells, minlength=len(centers))
        averaging_matrix = scipy.sparse.csc_array(
            (1 / sizes[cells], cells, np.arange(len(cells) + 1)), (len(sizes), len(cells))
        )
        centers[sizes > 0] = (averaging_matrix @ points)[sizes > 0]
    return make_coarse_quantizer(transform, centers, job)


def make_coarse_quantizer(transform: MipsTransform, centers: Array, job: Job) -> CoarseQuantizer:
    return CoarseQuantizer(transform, _index_centers(centers, job.without_progress()))


def compute_cell_means(
    transform: MipsTransform, rows: StoredRows, ids: Array, cells: Array, n_cells: int
) -> Array:
    """Return the mean of the transformed `rows[ids]` in each of their `cells`, and zeros for other cells."""
    sums = np.zeros((n_cells, rows.shape[1] + bool(transform.radius)))
    order = cells.argsort(kind="stable")
    for chunk in make_chunks(len(ids), _VALUES_PER_CHUNK // rows.shape[1]):
        chunk_cells, starts = np.unique(cells[order[chunk]], return_index=True)
        points = transform.transform_rows(rows[ids[order[chunk]]])
        sums[chunk_cells] += np.add.reduceat(points, starts, dtype=np.float64)
    return sums / np.maximum(np.bincount(cells, minlength=n_cells), 1)[:, None]


def _index_centers(centers: Array, job: Job) -> BruteSearcher:
    return Brute().build_searcher(wrap_rows(centers.clip(-MAX_SQUARABLE, MAX_SQUARABLE)), EUCLIDEAN, job)


def _find_nearest_centers(center_searcher: BruteSearcher, points: Array, count: int, job: Job) -> Array:
    neighbors = Neighbors.allocate_results(len(points), count)
    center_searcher.search(
        SearchRequest(as_read_only(np.ascontiguousarray(points, np.float64))), neighbors, job
    )
    return neighbors.ids
