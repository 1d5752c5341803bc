"""Measures the recall of the candidates on a random sample of the rows, against exact search."""

import math

import numpy as np

from fastneighbors.backends.all_points.candidates import CandidateLists
from fastneighbors.backends.all_points.reranking import Reranker
from fastneighbors.backends.base import Neighbors, Searcher
from fastneighbors.core.arrays import Array, make_chunks
from fastneighbors.core.parallel.pool import Job

N_AUDITED_ROWS = 1000

_STANDARD_ERRORS = 2.75  # The first of several audits to pass is accepted, so two would be too few.
_UNSEEN_ROW_RECALL = 0.5  # One such row joins the sample, so that a sample without misses has a variance.
_ROWS_PER_BATCH = 1024


def search_rows_exactly(
    searcher: Searcher, reranker: Reranker, row_ids: Array, k: int, job: Job
) -> Neighbors:
    """Return the true neighbors of the int32 `row_ids`."""
    neighbors = Neighbors.allocate_results(len(row_ids), k)
    for batch in make_chunks(len(row_ids), _ROWS_PER_BATCH):
        request = reranker.make_request(row_ids[batch])._replace(recall=1.0)
        searcher.search(request, neighbors.select_queries(batch), job)
    return neighbors


def bound_mean_recall(row_recalls: Array) -> float:
    """Return a lower confidence bound on the mean recall of the rows from which `row_recalls` was sampled."""
    recalls = np.append(row_recalls, _UNSEEN_ROW_RECALL)
    return float(recalls.mean() - _STANDARD_ERRORS * recalls.std(ddof=1) / math.sqrt(len(recalls)))


class Audit:
    """A seeded sample of the rows, with the distance of each one's true k-th neighbor."""

    def __init__(self, searcher: Searcher, reranker: Reranker, k: int, seed: int, job: Job) -> None:
        rng = np.random.default_rng(seed)
        self._row_ids = rng.integers(len(reranker.rows), size=N_AUDITED_ROWS, dtype=np.int32)
        self._max_distances = search_rows_exactly(searcher, reranker, self._row_ids, k, job).distances[:, -1:]
        self._reranker = reranker
        self._k = k
        self._job = job

    def measure_candidates(self, candidates: CandidateLists) -> tuple[float, float]:
        """Return a lower bound on the recall, and the fraction of the rows that need exact search.

        The sampled rows are reranked exactly as all rows would be. A tie with the k-th neighbor is a hit.
        """
        neighbors = Neighbors.allocate_results(N_AUDITED_ROWS, self._k)
        self._reranker.rerank_rows(candidates, self._row_ids, neighbors, np.arange(N_AUDITED_ROWS), self._job)
        needs_exact_search = neighbors.ids[:, -1] < 0
        neighbors.distances[needs_exact_search] = 0.0
        row_recalls = (neighbors.distances <= self._max_distances).mean(axis=1)
        return bound_mean_recall(row_recalls), float(needs_exact_search.mean())
