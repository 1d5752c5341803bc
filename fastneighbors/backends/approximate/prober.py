"""The operations of an approximate backend that calibration and adaptive search are built from."""

from typing import Protocol

from fastneighbors.backends.base import Neighbors, SearchRequest, SearchResults
from fastneighbors.core.arrays import Array
from fastneighbors.core.parallel.pool import Job
from fastneighbors.metrics.distance import DistanceKernel


class Prober(Protocol):
    """A search whose recall grows with its width.

    Work is an estimate of time, in values that the brute-force scan reads. No clock is consulted, so that
    results are reproducible.
    """

    @property
    def distance_kernel(self) -> DistanceKernel:
        """The distance between rows."""

    @property
    def n_rows(self) -> int:
        """The number of indexed rows."""

    @property
    def exact_work(self) -> float:
        """The work of one exact query."""

    def get_width_range(self, k: int) -> tuple[int, int]:
        """Return the smallest and the largest width that are useful for `k` neighbors."""

    def probe_neighbors(self, request: SearchRequest, width: int, out: Neighbors, job: Job) -> None:
        """Overwrite `out` with the nearest eligible rows that a search of `width` reaches.

        Their distances are exact. A query that reaches too few rows ends in (inf, -1).
        """

    def find_reachable(
        self, request: SearchRequest, width: int, true_ids: Array, hidden_ids: Array, job: Job
    ) -> tuple[Array, float]:
        """Return which of `true_ids` a probe of `width` finds, and the mean work of that probe.

        `true_ids` is int64[query, rank], and the mask has the same shape. `hidden_ids` is
        int64[query, n_hidden]: rows that must not guide the search, as if the index lacked them. If there
        are any, duplicates of rows are left out as well.
        """

    def search_exactly(self, request: SearchRequest, out: SearchResults, job: Job) -> None:
        """Overwrite `out` with the exact results."""
