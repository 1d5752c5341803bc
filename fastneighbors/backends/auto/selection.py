"""Selection of the backend with the lowest estimated cost on a table.

The cost of brute force follows from the table's shape. The cost of a KD-tree depends on the intrinsic
dimension of the rows, so it is counted on sample queries:

1. Trees are built on geometrically growing samples of the rows, and their cost is extrapolated to the full
   table until the comparison is clear. A tree that is not ruled out is built in full and counted again.
2. A small sample misses small clusters of near duplicates, on which a tree is fast. If step 1 ruled the
   tree out, that result is therefore checked against the true neighbors of a few queries.

A selected tree can still be slow on unusual queries, which `fallback` handles. All costs are per query, in
the unit of `cost_model`.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fastneighbors.backends.auto.cost_model import (
    estimate_brute_cost,
    estimate_tree_read_cost,
    is_low_dimensional,
)
from fastneighbors.backends.auto.fallback import FallbackSearcher, KDTreeWithFallback
from fastneighbors.backends.base import Neighbors, Searcher, SearchRequest
from fastneighbors.backends.brute.prefilter import estimate_prefilter_speedup
from fastneighbors.backends.brute.quantization import TILE_QUERIES
from fastneighbors.backends.brute.searcher import Brute
from fastneighbors.backends.ivf.searcher import IVF, estimate_build_work, estimate_min_query_work
from fastneighbors.backends.kdtree.searcher import KDTree, KDTreeSearcher
from fastneighbors.core.arrays import Array, as_read_only, sample_evenly
from fastneighbors.core.data.table import Table
from fastneighbors.core.parallel.pool import Job
from fastneighbors.metrics.distance import DistanceKernel
from fastneighbors.metrics.traits import get_traits

_REFERENCE_K = 10  # the number of neighbors for which costs are compared
_MAX_UNSAMPLED_COLUMNS = 10  # With so few columns, a sample rarely rules the tree out.
_N_SAMPLE_QUERIES = 32
_N_INITIAL_QUERIES = 6
_EARLY_STOP_COST_RATIO = 2.5  # A tree that is this many times too slow on the initial queries gets no more.
_SAMPLE_GROWTH_FACTOR = 8
_MAX_BASE_SAMPLE_ROWS = 512  # The first sample has between 1 and _SAMPLE_GROWTH_FACTOR times the base size.
_MIN_BASE_SAMPLE_ROWS = 32
_BASE_SAMPLE_VALUES = 1 << 16  # Wide tables start from fewer rows.
# The cost grows as a power of the row count, and the exponent decreases as the rows become denser.
# It is assumed to keep at least this fraction of its measured value.
_MIN_EXPONENT_FRACTION = 0.5
# The distance of the true k-th neighbor over that of the nearest sampled row. A lower ratio indicates
# clusters: evenly distributed rows give a higher one.
_CLUSTERED_DISTANCE_RATIO = 0.4


@dataclass(frozen=True)
class AutoBackend:
    """The `Backend` that calls `select_backend` on each build."""

    seed: int
    recall: float = 1.0

    def build_searcher(self, table: Table, distance_kernel: DistanceKernel, job: Job) -> Searcher:
        return select_backend(table, distance_kernel, self.recall, self.seed, job)


def select_backend(
    table: Table, distance_kernel: DistanceKernel, recall: float, seed: int, job: Job
) -> Searcher:
    """Return the searcher of `table` with the lowest estimated cost. Selecting it involves building it.

    With `recall` below 1, IVF is considered too, by the cost of its build plus one query for each row.
    A graph is never selected, because linking a row takes about as long as the graph saves on one query,
    or longer, and the all-points search does not use it.
    """
    n_rows = len(table)
    n_columns = table.n_columns
    if is_low_dimensional(n_columns, distance_kernel):
        return KDTreeWithFallback().build_searcher(table, distance_kernel, job)

    evaluator = _TreeEvaluator(table, distance_kernel, seed, job)
    rejected_sample = evaluator.reject_by_samples(np.inf) if n_columns > _MAX_UNSAMPLED_COLUMNS else None
    tree, exact_cost = evaluator.try_full_tree() if rejected_sample is None else (None, evaluator.brute_cost)

    if recall < 1 and get_traits(distance_kernel).supports_approximate_search:
        exact_work = exact_cost * get_traits(distance_kernel).scan_speedup  # IVF counts scanned values.
        if estimate_build_work(n_rows, n_columns) + estimate_min_query_work(n_rows, n_columns) < exact_work:
            ivf = IVF().build_searcher(table, distance_kernel, job, recall, seed)
            if ivf.is_approximate(_REFERENCE_K) and ivf.estimate_query_work() < exact_work:
                return ivf
            del ivf  # Free its memory before the next build.
    if tree is not None:
        return tree

    brute = Brute().build_searcher(table, distance_kernel, job)
    if rejected_sample is None or not evaluator.has_unsampled_clusters(brute, rejected_sample):
        return brute
    del brute  # Free its memory before the next build.
    tree, _ = evaluator.try_full_tree()
    return tree or Brute().build_searcher(table, distance_kernel, job)


class _TreeEvaluator:
    """Compares the counted cost of KD-trees with the estimated cost of brute force, on one table."""

    def __init__(self, table: Table, distance_kernel: DistanceKernel, seed: int, job: Job) -> None:
        self._table = table
        self._distance_kernel = distance_kernel
        self._seed = seed
        self._job = job
        self._read_cost = estimate_tree_read_cost(len(table), table.n_columns, table.dtype)
        self.brute_cost = estimate_brute_cost(len(table), table.n_columns, distance_kernel, _REFERENCE_K)
        prefilter_speedup = estimate_prefilter_speedup(distance_kernel, len(table), table.n_columns)
        self._max_tree_cost = self.brute_cost / prefilter_speedup

    @cached_property
    def _sample_queries(self) -> Array:
        row_indices = np.random.default_rng(self._seed).integers(len(self._table), size=_N_SAMPLE_QUERIES)
        return as_read_only(self._table.read_rows(row_indices).astype(np.float64))

    def try_full_tree(self) -> tuple[FallbackSearcher | None, float]:
        """Return a tree of all rows and its cost, or None and the cost of brute force if that is faster."""
        tree = KDTree().build_searcher(self._table, self._distance_kernel, self._job)
        cost = self._count_tree_cost(tree, _REFERENCE_K, np.inf)
        if cost > self._max_tree_cost:
            return None, self.brute_cost
        return FallbackSearcher.wrap_tree(tree), cost

    def reject_by_samples(self, distance_bounds: Array | float) -> KDTreeSearcher | None:
        """Return the tree of the smallest sample if the samples rule the tree out, and otherwise None."""
        n_rows = len(self._table)
        base_size = _BASE_SAMPLE_VALUES // self._table.n_columns
        base_size = min(_MAX_BASE_SAMPLE_ROWS, max(_MIN_BASE_SAMPLE_ROWS, base_size))
        n_samples = int(math.log(max(n_rows / base_size, 1), _SAMPLE_GROWTH_FACTOR))
        smallest_tree = None
        previous_cost = 0.0
        for n_remaining in range(n_samples, 0, -1):
            row_indices = np.sort(sample_evenly(n_rows, n_rows // _SAMPLE_GROWTH_FACTOR**n_remaining))
            tree = KDTree().build_searcher(
                self._table.copy_rows(row_indices), self._distance_kernel, self._job.without_progress()
            )
            smallest_tree = smallest_tree or tree
            # The nearest row of a sample is about as distant as the k-th nearest of the full table.
            cost = self._count_tree_cost(tree, 1, distance_bounds)
            cost_growth = 1.0  # from this sample to the full table
            if previous_cost:
                cost_growth = min(max(cost / previous_cost, 1), _SAMPLE_GROWTH_FACTOR) ** n_remaining
            if cost * cost_growth**_MIN_EXPONENT_FRACTION > self._max_tree_cost:
                return smallest_tree
            if previous_cost and cost * cost_growth < self._max_tree_cost:
                break
            previous_cost = cost
        return None

    def has_unsampled_clusters(self, brute: Searcher, sample_tree: KDTreeSearcher) -> bool:
        """Return whether clusters that are too small to appear in a sample may make the full tree fast."""
        if not get_traits(self._distance_kernel).has_tight_box_bounds:
            return False
        queries = self._sample_queries[:TILE_QUERIES]
        true_distances = self._find_kth_distances(brute, queries, _REFERENCE_K)
        sample_distances = self._find_kth_distances(sample_tree, queries, 1)
        if np.median(true_distances) >= _CLUSTERED_DISTANCE_RATIO * np.median(sample_distances):
            return False
        distance_bounds = self._find_kth_distances(brute, self._sample_queries, _REFERENCE_K)
        return self.reject_by_samples(distance_bounds) is None

    def _find_kth_distances(self, searcher: Searcher, queries: Array, k: int) -> Array:
        """Return the distance of each query's k-th neighbor, with shape (n_queries, 1)."""
        neighbors = _allocate_neighbors(searcher, len(queries), k)
        searcher.search(SearchRequest(queries), neighbors, self._job.without_progress())
        return neighbors.distances[:, -1:]

    def _count_tree_cost(self, tree: KDTreeSearcher, k: int, distance_bounds: Array | float) -> float:
        """Return the mean cost of the sample queries, each of which ignores the rows beyond its bound."""
        # With first_position=1, the tree takes the bounds for the results of an earlier searcher.
        neighbors = _allocate_neighbors(tree, _N_SAMPLE_QUERIES, k)
        neighbors.distances[:] = distance_bounds
        total_cost = 0.0
        for batch in (slice(0, _N_INITIAL_QUERIES), slice(_N_INITIAL_QUERIES, _N_SAMPLE_QUERIES)):
            request = SearchRequest(self._sample_queries[batch], first_position=1)
            total_cost += self._read_cost * tree.search_and_count_work(
                request, neighbors.select_queries(batch), self._job.without_progress()
            )
            if total_cost > _EARLY_STOP_COST_RATIO * self._max_tree_cost * batch.stop:
                break
        return total_cost / batch.stop


def _allocate_neighbors(searcher: Searcher, n_queries: int, k: int) -> Neighbors:
    """Allocate k + 1 neighbors per query, because a sample query is a row and may find itself."""
    return Neighbors.allocate_results(n_queries, min(k + 1, searcher.n_rows))
