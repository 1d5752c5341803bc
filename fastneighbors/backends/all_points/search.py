"""Decides whether to search all rows at once, and adds candidates until they reach the recall."""

import math
from typing import NamedTuple

import numpy as np

from fastneighbors.backends.all_points.audit import Audit, search_rows_exactly
from fastneighbors.backends.all_points.candidates import CandidateLists, ListSizes, order_by_locality
from fastneighbors.backends.all_points.cost_model import StepWork, estimate_query_work, estimate_step_work
from fastneighbors.backends.all_points.reranking import Reranker
from fastneighbors.backends.approximate.base import ApproximateSearcher
from fastneighbors.backends.auto.selection import AutoBackend
from fastneighbors.backends.base import Backend, Neighbors, Searcher
from fastneighbors.backends.brute.searcher import BruteSearcher, estimate_scan_work
from fastneighbors.backends.common.duplicates import find_first_duplicates
from fastneighbors.backends.partitioning.nearest import MAX_TARGETS
from fastneighbors.backends.partitioning.points import MAX_NORM, quantize_points
from fastneighbors.core.arrays import make_chunks
from fastneighbors.core.parallel.pool import Job
from fastneighbors.metrics.traits import get_traits

_MIN_DISTINCT_ROWS = 1000  # A query computes one distance for all duplicates, so fewer make it cheap.
_MAX_VERIFIABLE_RECALL = 0.998  # The audit cannot confirm a higher one.
_MIN_JOIN_GAIN = (
    0.3  # New partitions follow a join of neighborhoods that finds less of the missing neighbors.
)
_STEPS_PER_FORECAST = 3
_FORECAST_DISCOUNT = 0.5  # The last neighbors are found more slowly than the first.
_MAX_WORK_RATIO = 1.5  # over ordinary queries. It ends a search whose forecasts were all too low.
_CLIPPED_SQUARED_NORM = (0.99 * MAX_NORM) ** 2
_STEP_PROGRESS = 0.2  # of what remains
_ROWS_PER_PROGRESS_UPDATE = 1 << 15


class AllPointsPlan(NamedTuple):
    """What `find_all_neighbors` must achieve."""

    k: int
    excludes_self: bool  # If false, a row is a candidate for its own neighbors, like any other.
    recall: float
    seed: int
    sizes: ListSizes
    step_work: StepWork
    query_work: float  # of an ordinary query, which the work for one row must stay below


def plan_all_points(
    backend: Backend, searcher: Searcher, shape: tuple[int, int], k: int, excludes_self: bool, recall: float
) -> AllPointsPlan | None:
    """Return the plan for `find_all_neighbors`, or None if each row should be an ordinary query.

    `searcher` is the main one that `backend` has built, `shape` is that of all live rows, and `recall` is as
    in a `SearchRequest`. A KD-tree, a named exact backend and a fixed search width are left as they are.
    """
    if isinstance(searcher, ApproximateSearcher) and not searcher.fixed_width:
        recall = recall or searcher.recall
        seed = searcher.seed
    elif isinstance(searcher, BruteSearcher) and isinstance(backend, AutoBackend):
        recall = recall or backend.recall
        seed = backend.seed
    else:
        return None
    sizes = ListSizes.from_k(k)
    traits = get_traits(searcher.distance_kernel)
    is_supported = (
        traits.supports_approximate_search
        and traits.is_translation_invariant  # Partitions group rows by Euclidean distance.
        and sizes.partition_size <= MAX_TARGETS
        and recall <= _MAX_VERIFIABLE_RECALL
    )
    if not is_supported:
        return None
    query_work = estimate_query_work(searcher, shape, k, recall)
    step_work = estimate_step_work(sizes, shape[1])
    if step_work.setup + step_work.partitions >= query_work:
        return None
    return AllPointsPlan(
        k=k,
        excludes_self=excludes_self,
        recall=recall,
        seed=seed,
        sizes=sizes,
        step_work=step_work,
        query_work=query_work,
    )


def find_all_neighbors(searcher: Searcher, plan: AllPointsPlan, job: Job) -> Neighbors | None:
    """Return the neighbors of each row of `searcher`, or None if ordinary queries prove to be cheaper.

    With a result, `job` has advanced by one for each row.
    """
    assert isinstance(searcher, ApproximateSearcher | BruteSearcher)
    rows = searcher.rows
    next_duplicate = (
        searcher.packed_rows if isinstance(searcher, BruteSearcher) else searcher
    ).next_duplicate
    first_duplicates = find_first_duplicates(next_duplicate)
    distinct_ids = np.flatnonzero(first_duplicates == np.arange(len(rows))).astype(np.int32)
    if len(distinct_ids) < max(_MIN_DISTINCT_ROWS, plan.k + 1):
        return None
    neighbors = Neighbors.allocate_results(len(rows), plan.k)

    silent_job = job.without_progress()
    rng = np.random.default_rng(plan.seed)
    shuffled_ids = rng.permutation(distinct_ids)
    # Quantizing twice takes half the memory of a permuted copy of the points.
    order = order_by_locality(
        quantize_points(searcher.distance_kernel, rows, shuffled_ids, silent_job), _draw_seed(rng), silent_job
    )
    point_rows = shuffled_ids[order]
    points = quantize_points(searcher.distance_kernel, rows, point_rows, silent_job)
    row_points = np.empty(len(rows), np.int64)
    row_points[point_rows] = np.arange(len(point_rows))
    reranker = Reranker(
        distance_kernel=searcher.distance_kernel,
        rows=rows,
        next_duplicate=next_duplicate,
        row_points=row_points[first_duplicates],
        point_rows=point_rows,
        is_clipped=points.squared_norms > _CLIPPED_SQUARED_NORM,
        excludes_self=plan.excludes_self,
    )
    candidates = CandidateLists(points, plan.sizes, silent_job)
    audit = Audit(searcher, reranker, plan.k, _draw_seed(rng), silent_job)
    has_passed, progress = _add_candidates(candidates, audit, plan, rows.shape, rng, job)
    if not has_passed:
        job.advance_progress(-progress)
        return None

    row_order = reranker.row_points.argsort(kind="stable").astype(np.int32)
    for batch in make_chunks(len(rows), _ROWS_PER_PROGRESS_UPDATE):
        reranker.rerank_rows(candidates, row_order[batch], neighbors, row_order[batch], silent_job)
        job.advance_progress((batch.stop - batch.start) * (1 - progress / len(rows)))
    incomplete_ids = np.flatnonzero(neighbors.ids[:, -1] < 0).astype(np.int32)
    exact_neighbors = search_rows_exactly(searcher, reranker, incomplete_ids, plan.k, silent_job)
    neighbors.update_queries(incomplete_ids, exact_neighbors)
    return neighbors


def _draw_seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**32))


def _add_candidates(
    candidates: CandidateLists,
    audit: Audit,
    plan: AllPointsPlan,
    shape: tuple[int, int],
    rng: np.random.Generator,
    job: Job,
) -> tuple[bool, float]:
    """Join sets of points until the audit passes, or until ordinary queries would finish sooner.

    Return whether it has passed, and the amount by which `job` has advanced. The fraction of missing
    neighbors falls about exponentially with the work, which gives the forecast.
    """
    miss_rates = [1.0]
    total_works = [0.0]
    progress = 0.0
    needs_partitions = True
    while True:
        if needs_partitions:
            candidates.join_partitions(_draw_seed(rng))
        else:
            candidates.join_neighborhoods()
        step_progress = _STEP_PROGRESS * (shape[0] - progress)
        job.advance_progress(step_progress)
        progress += step_progress

        min_recall, exact_fraction = audit.measure_candidates(candidates)
        exact_work = exact_fraction * estimate_scan_work(*shape)
        if min_recall >= plan.recall and exact_work < plan.query_work:
            return True, progress
        miss_rates.append(1 - min_recall + exact_fraction)
        step_work = plan.step_work.partitions if needs_partitions else plan.step_work.neighborhoods
        total_works.append(total_works[-1] + step_work)
        needs_partitions = not needs_partitions and miss_rates[-1] > (1 - _MIN_JOIN_GAIN) * miss_rates[-2]

        first = max(len(miss_rates) - 1 - _STEPS_PER_FORECAST, 0)
        decay_rate = math.log(miss_rates[first] / miss_rates[-1]) / (total_works[-1] - total_works[first])
        required_decay = math.log(miss_rates[-1] / (1 - plan.recall))
        if (
            total_works[-1] > _MAX_WORK_RATIO * plan.query_work
            or required_decay > _FORECAST_DISCOUNT * decay_rate * plan.query_work
        ):
            return False, progress
