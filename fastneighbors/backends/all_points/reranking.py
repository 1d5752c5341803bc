"""Exact distances from rows to their nearest candidates."""

from dataclasses import dataclass

import numpy as np

from fastneighbors.backends.all_points.candidates import CandidateLists
from fastneighbors.backends.base import EMPTY_INDICES, Neighbors, SearchRequest
from fastneighbors.backends.common.rerank import (
    RerankScratch,
    allocate_rerank_scratch,
    find_eligible_duplicate,
    rerank_candidates,
)
from fastneighbors.backends.common.result_handlers import begin_query, finish_query, get_excluded_row
from fastneighbors.backends.common.stored_rows import StoredRows
from fastneighbors.backends.common.top_k import TopKBuffer, allocate_top_k
from fastneighbors.core.arrays import Array, as_read_only, make_balanced_chunks
from fastneighbors.core.jit.decorators import as_int, kernel
from fastneighbors.core.parallel.pool import Job
from fastneighbors.metrics.distance import DistanceKernel

_VALUES_PER_TASK = 1 << 17
_MAX_ROWS_PER_TASK = 1024


@dataclass(frozen=True, kw_only=True)
class Reranker:
    """The rows, and their relation to the points. A *point* stands for a group of identical rows."""

    distance_kernel: DistanceKernel
    rows: StoredRows
    next_duplicate: Array  # int32[row]: the next row with the same values, or -1
    row_points: Array  # int64[row]
    point_rows: Array  # int32[point]: the first row of each group
    is_clipped: Array  # bool[point]: whether it is a far outlier, whose point does not represent it
    excludes_self: bool

    def make_request(self, row_ids: Array) -> SearchRequest:
        """Return a request whose queries are the rows with the int32 `row_ids`."""
        return SearchRequest(
            queries=as_read_only(self.rows[row_ids].astype(np.float64, copy=False)),
            excluded_positions=row_ids if self.excludes_self else EMPTY_INDICES,
        )

    def rerank_rows(
        self, candidates: CandidateLists, row_ids: Array, out: Neighbors, output_indices: Array, job: Job
    ) -> None:
        """Write the neighbors of `row_ids` to `output_indices` of `out`.

        The last id is -1 for a row that needs exact search, because it is clipped or has too few candidates.
        """

        def rerank_chunk(chunk: slice) -> None:
            points = self.row_points[row_ids[chunk]]
            nearest = np.column_stack([points, candidates.get_nearest(points, out.k)])
            candidate_rows = np.where(nearest < 0, np.int32(-1), self.point_rows[nearest])
            candidate_rows[self.is_clipped[points]] = -1
            neighbors = Neighbors.allocate_results(len(points), out.k)
            _rerank_queries(
                self.distance_kernel,
                allocate_rerank_scratch(self.distance_kernel, self.rows, self.next_duplicate),
                self.make_request(row_ids[chunk]),
                candidate_rows,
                allocate_top_k(out.k),
                neighbors,
            )
            out.update_queries(output_indices[chunk], neighbors)

        max_rows = min(_MAX_ROWS_PER_TASK, _VALUES_PER_TASK // max(self.rows.shape[1], out.k))
        job.run(rerank_chunk, make_balanced_chunks(len(row_ids), max_rows, job.n_threads))


@kernel
def _rerank_queries(
    distance_kernel: DistanceKernel,
    scratch: RerankScratch,
    request: SearchRequest,
    candidate_rows: Array,
    top_k: TopKBuffer,
    out: Neighbors,
) -> None:
    """Fill `out` from `candidate_rows`, int32[query, k + 1], which is padded with -1 and is overwritten."""
    for query in range(len(candidate_rows)):
        ids = candidate_rows[query]
        excluded_row = get_excluded_row(request, query)
        n_eligible = 0
        for rank in range(len(ids)):
            row = find_eligible_duplicate(request, scratch.next_duplicate, as_int(ids[rank]), excluded_row)
            ids[n_eligible] = row
            n_eligible += row >= 0
        begin_query(out, request, query, top_k)
        rerank_candidates(distance_kernel, scratch, request, query, ids[: min(n_eligible, top_k.k)], top_k)
        finish_query(out, request, query, top_k)
