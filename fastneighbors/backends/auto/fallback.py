"""A KD-tree that falls back to brute force for the batches of queries on which it would be slow.

The tree is selected for queries that resemble its rows, and for a small k. Queries from another
distribution, or a k that exceeds the size of a cluster, can make it read every row, which it does tens of
times more slowly than the quantized scan. Both algorithms are exact, so the choice affects only speed.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from fastneighbors.backends.auto.cost_model import (
    estimate_brute_cost,
    estimate_tree_read_cost,
    is_low_dimensional,
)
from fastneighbors.backends.base import Searcher, SearchRequest, SearchResults
from fastneighbors.backends.brute.searcher import Brute
from fastneighbors.backends.kdtree.searcher import KDTree, KDTreeSearcher
from fastneighbors.core.arrays import Array, make_balanced_chunks, sample_evenly
from fastneighbors.core.data.gathered_rows import GatheredRows
from fastneighbors.core.data.table import Table, wrap_rows
from fastneighbors.core.parallel.pool import Job
from fastneighbors.metrics.distance import DistanceKernel
from fastneighbors.metrics.transforms import RowLayout

_CHUNK_BYTES = 1 << 25  # Brute force holds a copy of one chunk of the rows at a time.
_SETUP_COST_PER_VALUE = 30  # of copying a value out of the tree and quantizing it
_SETUP_COST_PER_CALL = 2_000_000
_MIN_FALLBACK_QUERIES = 30  # For fewer queries, even reading the whole tree costs less than the setup.
_QUERIES_PER_SAMPLE_QUERY = 128
_MIN_SAMPLE_QUERIES = 4
_MAX_SAMPLE_QUERIES = 32


class KDTreeWithFallback:
    """The backend that builds a `FallbackSearcher`."""

    def build_searcher(self, table: Table, distance_kernel: DistanceKernel, job: Job) -> FallbackSearcher:
        return FallbackSearcher.wrap_tree(KDTree().build_searcher(table, distance_kernel, job))


@dataclass(frozen=True)
class FallbackSearcher(Searcher):
    """Searches each batch with `tree` or with temporary brute-force searchers, whichever costs less."""

    name: ClassVar[str] = "kdtree"
    distance_kernel: DistanceKernel
    n_rows: int
    tree: KDTreeSearcher

    @classmethod
    def wrap_tree(cls, tree: KDTreeSearcher) -> FallbackSearcher:
        return cls(distance_kernel=tree.distance_kernel, n_rows=tree.n_rows, tree=tree)

    def search(self, request: SearchRequest, out: SearchResults, job: Job) -> None:
        if len(request.queries) >= _MIN_FALLBACK_QUERIES and self._is_brute_force_faster(request, out, job):
            self._search_by_brute_force(request, out, job)
        else:
            self.tree.search(request, out, job)

    def get_rows(self, row_indices: Array) -> Array:
        return self.tree.get_rows(row_indices)

    def get_input_rows(self, row_indices: Array) -> Array:
        return self.tree.get_input_rows(row_indices)

    def get_layout(self) -> RowLayout:
        return self.tree.get_layout()

    def serialize_structure(self) -> dict[str, Any]:
        return self.tree.serialize_structure()

    def get_exact_backend(self) -> KDTreeWithFallback:
        return KDTreeWithFallback()

    def estimate_query_rows(self) -> float:
        return self.tree.estimate_query_rows()

    def prefers_subset(self, n_allowed: int, n_queries: int) -> bool:
        return self.tree.prefers_subset(n_allowed, n_queries)

    def get_search_order(self) -> Array:
        return self.tree.get_search_order()

    def arrange_tombstones(self, tombstones: Array) -> Array:
        return self.tree.arrange_tombstones(tombstones)

    def set_tombstones(self, arranged: Array, row_indices: Array, tombstone: int) -> None:
        self.tree.set_tombstones(arranged, row_indices, tombstone)

    def _is_brute_force_faster(self, request: SearchRequest, out: SearchResults, job: Job) -> bool:
        """Compare the estimated cost of brute force with the tree's counted cost on sample queries."""
        n_queries, n_columns = request.queries.shape
        if is_low_dimensional(n_columns, self.distance_kernel):
            return False
        n_values = self.n_rows * n_columns
        read_cost = estimate_tree_read_cost(self.n_rows, n_columns, self.tree.dtype)
        brute_cost = estimate_brute_cost(self.n_rows, n_columns, self.distance_kernel, out.k)
        brute_cost += (_SETUP_COST_PER_VALUE * n_values + _SETUP_COST_PER_CALL) / n_queries
        if n_values * read_cost <= brute_cost:
            return False
        sample_size = min(_MIN_SAMPLE_QUERIES + n_queries // _QUERIES_PER_SAMPLE_QUERY, _MAX_SAMPLE_QUERIES)
        sample = sample_evenly(n_queries, sample_size)
        # The tree must be slower on both halves of the sample, so that one outlier cannot decide.
        for indices in (sample[::2], sample[1::2]):
            n_values_read = self.tree.search_and_count_work(
                request.select_queries(indices), out.select_queries(indices), job.without_progress()
            )
            if n_values_read * read_cost <= brute_cost * len(indices):
                return False
        return True

    def _search_by_brute_force(self, request: SearchRequest, out: SearchResults, job: Job) -> None:
        tree = self.tree
        n_queries, n_columns = request.queries.shape
        silent_job = job.without_progress()
        chunks = make_balanced_chunks(self.n_rows, _CHUNK_BYTES // (n_columns * tree.dtype.itemsize), 1)
        for chunk in chunks:
            row_indices = np.arange(chunk.start, chunk.stop)
            rows = GatheredRows(
                [0], lambda _, indices: tree.get_rows(indices), row_indices, n_columns, tree.dtype
            )
            tombstones = request.tombstones
            if len(tombstones):
                tombstones = tree.get_row_tombstones(tombstones, chunk)
            chunk_request = request._replace(
                first_position=request.first_position + chunk.start, tombstones=tombstones
            )
            searcher = Brute().build_searcher(wrap_rows(rows), self.distance_kernel, silent_job)
            searcher.search(chunk_request, out, silent_job)
            del searcher  # Free this chunk before the next one is copied.
            job.advance_progress(n_queries / len(chunks))
