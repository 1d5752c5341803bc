"""Measures how many true neighbors of some sample queries each search width finds."""

import math
from collections.abc import Generator
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from fastneighbors.backends.approximate.prober import Prober
from fastneighbors.backends.base import Neighbors, SearchRequest
from fastneighbors.core.arrays import Array, downcast_integers
from fastneighbors.core.data.table import MAX_FINITE
from fastneighbors.core.data.validation import MAX_ROWS
from fastneighbors.core.parallel.pool import Job
from fastneighbors.core.serialization.reader import FieldReader
from fastneighbors.metrics.distance import DistanceKernel
from fastneighbors.metrics.traits import get_traits

# The widths and the values of k that are measured. Others are interpolated.
GRID = np.array(
    [1, 2, 3, 4, 5, 7, 10, 14, 20, 28, 40, 56, 75, 100, *100 * 2 ** (np.arange(1, 15) / 2)], np.int64
)

NEAR_DEPTH = 10

_MIN_DIVISOR = 1e-150


@runtime_checkable
class WidthTracer(Protocol):
    """A `Prober` that can measure all widths in one search, if rows are hidden and there is no filter."""

    def trace_widths(
        self,
        request: SearchRequest,
        widths: Array,
        ks: Array,
        true_ids: Array,
        hidden_ids: Array,
        max_work: float,
        job: Job,
    ) -> tuple[Array, Array]:
        """Return the `hit_counts` of a `RecallProfile`, and the works, which may omit the last widths.

        Widths far beyond `max_work` find no more rows. The other arguments are as for `find_reachable`.
        """


class RecallCurves(NamedTuple):
    """The recall of each sample query as a function of the search width, for one k."""

    k: int
    widths: Array  # int64[width], increasing
    works: Array  # float64[width]: the mean work of one probe
    recalls: Array  # float64[width, query]
    difficulties: Array  # float64[query]


class RecallProfile(NamedTuple):
    """`RecallCurves` for a range of k. It serves any target recall."""

    ks: Array  # int64[k], increasing
    widths: Array  # int64[width], increasing
    works: Array  # float64[width]
    hit_counts: Array  # unsigned[k, width, query]: how many of the k true neighbors are found
    mean_distances: Array  # float64[depth, query]: to the nearest rows, for each of `_list_depths(ks)`

    def interpolate_curves(self, k: int, near_depth: int) -> RecallCurves:
        """Return the curves for any `k` in the range of `ks`.

        The two depths that a difficulty averages over are `near_depth` and `k`.
        """
        lower, upper, weight = locate_in_grid(np.array([near_depth, k]), _list_depths(self.ks))
        weight = weight[:, None]
        mean_distances = (1 - weight) * self.mean_distances[lower] + weight * self.mean_distances[upper]
        lower, upper, weight = locate_in_grid(np.array(k), self.ks)
        lower_recalls = self.hit_counts[lower] / self.ks[lower]
        upper_recalls = self.hit_counts[upper] / self.ks[upper]
        return RecallCurves(
            k=k,
            widths=self.widths,
            works=self.works,
            recalls=(1 - weight) * lower_recalls + weight * upper_recalls,
            difficulties=mean_distances.mean(axis=0),
        )

    def serialize_state(self) -> dict[str, Any]:
        return {
            "ks": self.ks,
            "widths": self.widths,
            "works": self.works,
            "hit_counts": self.hit_counts,
            "mean_distances": self.mean_distances,
        }

    @classmethod
    def deserialize_state(cls, reader: FieldReader, max_width: int) -> RecallProfile:
        ks = reader["ks"].read_increasing_ints(1, MAX_ROWS)
        widths = reader["widths"].read_increasing_ints(1, max_width)
        reader.check_condition(len(ks) and len(widths), "have a k and a width")
        mean_distances = reader["mean_distances"].read_floats((len(_list_depths(ks)), None))
        reader.check_condition(mean_distances.size, "have a query")
        shape = len(ks), len(widths), mean_distances.shape[1]
        return cls(
            ks=ks,
            widths=widths,
            works=reader["works"].read_floats(widths.shape, 1, math.sqrt(MAX_FINITE)),
            hit_counts=downcast_integers(reader["hit_counts"].read_ints(shape, 0, int(ks[-1]))),
            mean_distances=mean_distances,
        )


def locate_in_grid(values: Array, grid: Array) -> tuple[Array, Array, Array]:
    """Return the indices of the grid points around `values`, and the weight of the upper on a log scale."""
    positions = np.interp(np.log(values), np.log(grid), np.arange(len(grid)))
    lower = np.floor(positions).astype(np.int64)
    return lower, np.minimum(lower + 1, len(grid) - 1), positions - lower


def compute_difficulties(distance_kernel: DistanceKernel, queries: Array, distances: Array) -> Array:
    """Return the difficulty of each query, from the sorted `distances`, float64[query, k], to its neighbors.

    It is the average of two mean distances, which far queries, filters and removals raise. The mean over all
    k shows that a query has run out of near rows. The mean over the first `NEAR_DEPTH` shows that it had
    none, even at a k for which ordinary queries run out too.
    """
    mean_distances = _compute_mean_distances(distance_kernel, queries, distances)
    if distances.shape[1] <= NEAR_DEPTH:
        return mean_distances
    return (mean_distances + _compute_mean_distances(distance_kernel, queries, distances[:, :NEAR_DEPTH])) / 2


def _list_depths(ks: Array) -> Array:
    return np.union1d(GRID[: GRID.searchsorted(ks[-1])], ks)


def _compute_mean_distances(distance_kernel: DistanceKernel, queries: Array, distances: Array) -> Array:
    """Distances of zero do not count, so that an indexed row is as difficult as a new one.

    An inner product is divided by the norm of the query, which does not affect its neighbors.
    """
    sums = np.einsum("ij->i", distances)
    if not get_traits(distance_kernel).is_translation_invariant:
        norms = np.sqrt(np.einsum("ij,ij->i", queries, queries))
        return sums / np.maximum(distances.shape[1] * norms, _MIN_DIVISOR)
    if distances[:, 0].all():
        return sums / distances.shape[1]
    return sums / np.maximum(np.count_nonzero(distances, axis=1), 1)


def measure_profile(
    prober: Prober,
    request: SearchRequest,
    ground_truth: Neighbors,
    hidden_ids: Array,
    ks: Array,
    max_work: float,
    sufficient_recall: float,
    job: Job,
) -> RecallProfile:
    """Probe at growing widths, until a probe exceeds `max_work` or every k has `sufficient_recall`.

    `ground_truth` has the `ks[-1]` true neighbors of each query. `hidden_ids` is as for `find_reachable`.
    """
    min_width, max_width = prober.get_width_range(int(ks[0]))
    widths = np.unique(GRID.clip(min_width, max_width))
    if hidden_ids.size and isinstance(prober, WidthTracer):
        all_hit_counts, all_works = prober.trace_widths(
            request, widths, ks, ground_truth.ids, hidden_ids, max_work, job
        )
        probes = ((all_hit_counts[:, index], work) for index, work in enumerate(all_works.tolist()))
    else:
        probes = _probe_widths(prober, request, widths, ks, ground_truth.ids, hidden_ids, job)
    hit_counts_by_width = []
    works = []
    for hit_counts, work in probes:
        hit_counts_by_width.append(downcast_integers(hit_counts))
        works.append(work)
        if work > max_work or (hit_counts.mean(axis=1) / ks).min() >= sufficient_recall:
            break
    mean_distances = [
        _compute_mean_distances(prober.distance_kernel, request.queries, ground_truth.distances[:, :depth])
        for depth in _list_depths(ks)
    ]
    return RecallProfile(
        ks=ks,
        widths=widths[: len(works)],
        works=np.maximum.accumulate(works),
        hit_counts=np.stack(hit_counts_by_width, axis=1),
        mean_distances=np.array(mean_distances),
    )


def _probe_widths(
    prober: Prober,
    request: SearchRequest,
    widths: Array,
    ks: Array,
    true_ids: Array,
    hidden_ids: Array,
    job: Job,
) -> Generator[tuple[Array, float]]:
    """Yield for each width the hit counts, int64[k, query], and the work."""
    is_found = np.zeros(true_ids.shape, bool)
    for width in widths.tolist():
        pending = np.flatnonzero(~is_found.all(axis=1))  # A wider probe adds nothing to a complete result.
        is_found[pending], work = prober.find_reachable(
            request.select_queries(pending), width, true_ids[pending], hidden_ids[pending], job
        )
        yield np.add.reduceat(is_found, np.r_[0, ks[:-1]], 1, np.int64).cumsum(axis=1).T, work
