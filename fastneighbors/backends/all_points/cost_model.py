"""Estimates of the work for one row, in the unit of `estimate_scan_work`. No clock is read.

They omit the exact distances of the results, which every way of searching computes.
"""

import math
from typing import NamedTuple

from fastneighbors.backends.all_points.audit import N_AUDITED_ROWS
from fastneighbors.backends.all_points.candidates import FANOUTS, ListSizes
from fastneighbors.backends.approximate.base import ApproximateSearcher
from fastneighbors.backends.base import Searcher
from fastneighbors.backends.brute.prefilter import estimate_prefilter_speedup
from fastneighbors.backends.brute.searcher import estimate_scan_work

_SETUP_WORK_PER_COLUMN = 1000  # quantizing and ordering
_PACKING_WORK_PER_COLUMN = 55  # for each set that the row is in
_MERGE_WORK_PER_KEY = 55  # for each candidate that it takes from a set
_SELECTION_COLUMNS_PER_CANDIDATE = 6  # Selecting one more candidate costs as much as this many more columns.
_PRODUCT_WORK = 1.25  # for one column of a pair
_MEAN_PARTITION_FILL = 0.6
_QUERY_WORK_PER_COLUMN = 3000  # encoding an ordinary query, and reading its neighbors in no particular order
_TYPICAL_K = 10  # that of `ApproximateSearcher.estimate_query_work`


class StepWork(NamedTuple):
    setup: float  # with the exact search of the audit
    partitions: float  # one `join_partitions`
    neighborhoods: float  # one `join_neighborhoods`


def estimate_step_work(sizes: ListSizes, n_columns: int) -> StepWork:
    def estimate_set_work(set_size: float) -> float:
        pair_work = _PRODUCT_WORK * (n_columns + _SELECTION_COLUMNS_PER_CANDIDATE * sizes.n_nearest)
        merge_work = _MERGE_WORK_PER_KEY * sizes.n_keys * sizes.n_nearest
        return set_size * pair_work + _PACKING_WORK_PER_COLUMN * n_columns + merge_work

    return StepWork(
        setup=_SETUP_WORK_PER_COLUMN * n_columns + estimate_scan_work(N_AUDITED_ROWS, n_columns),
        partitions=math.prod(FANOUTS) * estimate_set_work(_MEAN_PARTITION_FILL * sizes.partition_size),
        neighborhoods=sizes.neighborhood_size
        / sizes.center_stride
        * estimate_set_work(sizes.neighborhood_size),
    )


def estimate_query_work(searcher: Searcher, shape: tuple[int, int], k: int, recall: float) -> float:
    """Return the work of an ordinary query, for a `recall` below 1. `shape` is that of the rows."""
    exact_work = estimate_scan_work(*shape) / estimate_prefilter_speedup(searcher.distance_kernel, *shape)
    if not isinstance(searcher, ApproximateSearcher) or searcher.recall == 1:
        return exact_work
    # The work grows roughly as the square root of k, and of the inverse of the fraction of misses.
    growth = math.sqrt(k / _TYPICAL_K * (1 - searcher.recall) / (1 - recall))
    return min(growth * searcher.estimate_query_work() + _QUERY_WORK_PER_COLUMN * shape[1], exact_work)
