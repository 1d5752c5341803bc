"""Measures the recall profiles of a new index, with sampled rows as the queries.

A new query would not be in the index, so each calibration row is hidden from its own search. Its exact and
near duplicates are hidden too, since finding them says nothing about the other neighbors.
"""

import numpy as np

from fastneighbors.backends.approximate.prober import Prober
from fastneighbors.backends.approximate.profile import GRID, RecallProfile, measure_profile
from fastneighbors.backends.base import Neighbors, Searcher, SearchRequest
from fastneighbors.core.arrays import Array, as_read_only, make_chunks
from fastneighbors.core.parallel.pool import Job
from fastneighbors.metrics.traits import get_traits

MAX_CALIBRATION_ROWS = 1000

# For each profile: its smallest k, its largest k, and the stride through the calibration rows. The recall of
# one query varies less at a large k, so fewer queries suffice.
_PROFILE_RANGES = ((1, 100, 1), (100, 1131, 8))
_MIN_ROWS_PER_NEIGHBOR = 16  # For a larger fraction of the rows, exact search is as fast.
_MIN_PROFILE_QUERIES = 32
_SUFFICIENT_RECALL = 0.9998  # The sample cannot confirm a higher one.

# These bound the memory of the exact search. A larger batch would also build a prefilter for a single use.
_MAX_BATCH_QUERIES = 128
_MAX_BATCH_NEIGHBORS = 40_000

_MAX_NEAR_DUPLICATES = 46
_NEAR_DUPLICATE_RATIO = 3.0  # of consecutive neighbors' distances
_NEAR_DUPLICATE_QUANTILE = 0.98  # A few rows with many near duplicates do not slow the others' searches.


def draw_calibration_rows(distinct_ids: Array, seed: int) -> Array:
    """Return a sorted sample of `distinct_ids`."""
    n_rows = _count_calibration_rows(distinct_ids)
    return np.sort(np.random.default_rng(seed).choice(distinct_ids, n_rows, replace=False))


def select_calibration_rows(earlier_rows: Array, row_indices: Array, distinct_ids: Array, seed: int) -> Array:
    """Return calibration rows for the subset `row_indices`, numbered within it as `distinct_ids` is.

    The `earlier_rows` that remain are preferred, since the build held them out.
    """
    is_kept = np.isin(row_indices[distinct_ids], earlier_rows)
    n_missing = max(_count_calibration_rows(distinct_ids) - int(is_kept.sum()), 0)
    replacements = np.random.default_rng(seed).choice(distinct_ids[~is_kept], n_missing, replace=False)
    return np.sort(np.concatenate([distinct_ids[is_kept], replacements]))


def calibrate_profiles(
    prober: Prober, distinct_searcher: Searcher, n_distinct: int, calibration_rows: Array, job: Job
) -> tuple[RecallProfile, ...]:
    """Return profiles for increasing ranges of k, or none if there are too few rows.

    `distinct_searcher` is an exact search that finds only the first of each set of equal rows.
    """
    profiles: list[RecallProfile] = []
    for min_k, max_k, stride in _PROFILE_RANGES:
        ks = GRID[(min_k <= GRID) & (min(max_k, n_distinct // _MIN_ROWS_PER_NEIGHBOR) >= GRID)]
        if profiles and profiles[-1].works[-1] > prober.exact_work:
            # Larger values of k start at a width that costs more than exact search.
            ks = ks[[prober.get_width_range(k)[0] <= profiles[-1].widths[-1] for k in ks.tolist()]]
        query_ids = calibration_rows[::stride].copy()  # A strided array would compile the kernels again.
        if len(ks) < 2 or len(query_ids) < _MIN_PROFILE_QUERIES:
            break
        request = SearchRequest(
            as_read_only(distinct_searcher.get_rows(query_ids).astype(np.float64)), query_ids
        )
        ground_truth, hidden_ids = _find_ground_truth(distinct_searcher, request, int(ks[-1]), job)
        profiles.append(
            measure_profile(
                prober, request, ground_truth, hidden_ids, ks, prober.exact_work, _SUFFICIENT_RECALL, job
            )
        )
    return tuple(profiles)


def _count_calibration_rows(distinct_ids: Array) -> int:
    return min(MAX_CALIBRATION_ROWS, len(distinct_ids) // 4)


def _find_ground_truth(
    searcher: Searcher, request: SearchRequest, k: int, job: Job
) -> tuple[Neighbors, Array]:
    """Return the `k` true neighbors that follow each query's near duplicates, and the rows to hide."""
    neighbors = Neighbors.allocate_results(len(request.queries), k + _MAX_NEAR_DUPLICATES)
    for batch in make_chunks(len(request.queries), min(_MAX_BATCH_QUERIES, _MAX_BATCH_NEIGHBORS // k)):
        searcher.search(request.select_queries(batch), neighbors.select_queries(batch), job)
    n_skipped = np.zeros((len(request.queries), 1), np.int64)
    if get_traits(searcher.distance_kernel).is_translation_invariant:
        n_skipped[:, 0] = _count_near_duplicates(neighbors.distances[:, : _MAX_NEAR_DUPLICATES + 1])
    ranks = n_skipped + np.arange(k)
    ground_truth = Neighbors(
        distances=np.take_along_axis(neighbors.distances, ranks, axis=1),
        ids=np.take_along_axis(neighbors.ids, ranks, axis=1),
    )
    query_ids = request.excluded_positions[:, None]
    max_skipped = n_skipped.max()
    near_duplicates = np.where(np.arange(max_skipped) < n_skipped, neighbors.ids[:, :max_skipped], query_ids)
    return ground_truth, np.hstack([query_ids, near_duplicates])


def _count_near_duplicates(distances: Array) -> Array:
    """Return for each query the number of neighbors before the last large jump in its sorted `distances`."""
    is_jump = distances[:, 1:] > _NEAR_DUPLICATE_RATIO * distances[:, :-1]
    counts = (is_jump * np.arange(1, distances.shape[1])).max(axis=1)
    return np.minimum(counts, np.sort(counts)[int(len(counts) * _NEAR_DUPLICATE_QUANTILE)])
