"""The base class of the approximate searchers."""

import functools
import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fastneighbors.backends.approximate.adaptive import MIN_LARGE_BATCH_QUERIES, AuditedSearch, apply_policy
from fastneighbors.backends.approximate.calibration import calibrate_profiles
from fastneighbors.backends.approximate.deepening import search_by_deepening
from fastneighbors.backends.approximate.policy import EXACT, WidthPolicy, derive_policy, make_uniform_policy
from fastneighbors.backends.approximate.profile import NEAR_DEPTH, RecallProfile
from fastneighbors.backends.base import (
    EMPTY_INDICES,
    Neighbors,
    RadiusResults,
    Searcher,
    SearchRequest,
    SearchResults,
)
from fastneighbors.backends.brute.packing import pack_rows
from fastneighbors.backends.brute.quantization import PackedRows
from fastneighbors.backends.brute.searcher import Brute, BruteSearcher, estimate_scan_work
from fastneighbors.backends.common.duplicates import (
    read_duplicate_links,
    serialize_duplicate_links,
)
from fastneighbors.backends.common.stored_rows import StoredRows
from fastneighbors.core.arrays import Array
from fastneighbors.core.data.validation import MAX_ROWS
from fastneighbors.core.parallel.pool import Job
from fastneighbors.core.serialization.reader import FieldReader
from fastneighbors.metrics.distance import DistanceKernel
from fastneighbors.metrics.traits import get_traits
from fastneighbors.metrics.transforms import RowLayout

_TYPICAL_K = 10  # for cost estimates that precede any query

_STANDARD_ERRORS = 2.0  # the margin above the target recall
# The mean recall of a batch varies less as it grows, so the margin is set for one of two sizes.
_SMALL_BATCH_SIZE = 1000
_LARGE_BATCH_SIZE = 8000
_MAX_CACHED_POLICIES = 256
_RADIUS_MISS_FACTOR = 0.7  # A radius search has no audit, so it aims for fewer misses.
_MAX_RADIUS_PROBE_WORK = 0.3  # as a fraction of exact search, since a radius search probes at several depths
_MIN_MERGED_FRACTION = 1 / 64  # A merge passes over all rows, so this amortizes its time.
_EXACT_ROW_COST = 16  # A float64 distance takes as long as scanning this many rows.


def check_distance_kernel(distance_kernel: DistanceKernel, backend_name: str) -> None:
    if not get_traits(distance_kernel).supports_approximate_search:
        raise ValueError(
            f"The {backend_name!r} backend takes the metrics euclidean, cosine, mahalanobis, haversine and "
            "inner_product. For other metrics, use backend='auto', 'brute' or 'kdtree'."
        )


@dataclass(frozen=True, kw_only=True)
class ApproximateSearcher(Searcher):
    """Chooses the search width of a backend, which implements the abstract methods of `Prober`."""

    distance_kernel: DistanceKernel
    n_rows: int
    rows: StoredRows
    next_duplicate: Array  # int32[row]: the next row with the same values, or -1
    n_fitted: int  # the number of rows at the last full build
    seed: int
    recall: float  # the default target
    fixed_width: int  # the width that the user has set, or 0
    calibration_rows: Array  # int32, sorted: distinct rows that the build has held out
    profiles: tuple[RecallProfile, ...] = ()  # for increasing ranges of k; none with a fixed width

    @abstractmethod
    def get_width_range(self, k: int) -> tuple[int, int]:
        """See `Prober`."""

    @abstractmethod
    def probe_neighbors(self, request: SearchRequest, width: int, out: Neighbors, job: Job) -> None:
        """See `Prober`."""

    @abstractmethod
    def find_reachable(
        self, request: SearchRequest, width: int, true_ids: Array, hidden_ids: Array, job: Job
    ) -> tuple[Array, float]:
        """See `Prober`."""

    @abstractmethod
    def pack_distinct_rows(self, job: Job) -> PackedRows:
        """Return the distinct rows in the form that the brute-force scan reads."""

    @property
    def exact_work(self) -> float:
        return estimate_scan_work(self.n_rows, self.rows.shape[1])

    def with_profiles(self, job: Job) -> Self:
        """Return this searcher with profiles for its present rows."""
        if self.fixed_width:
            return self
        job = job.without_progress()
        packed_rows = self.pack_distinct_rows(job)
        distinct_rows = packed_rows._replace(next_duplicate=np.full_like(self.next_duplicate, -1))
        searcher = BruteSearcher(self.distance_kernel, self.n_rows, self.rows, distinct_rows)
        n_distinct = int(np.count_nonzero(self.next_duplicate < 0))
        return replace(
            self, profiles=calibrate_profiles(self, searcher, n_distinct, self.calibration_rows, job)
        )

    def search(self, request: SearchRequest, out: SearchResults, job: Job) -> None:
        exact_queries = self._search_approximately(request, out, job.without_progress())
        job.advance_progress(len(request.queries) - len(exact_queries))
        if not len(exact_queries):
            return
        if len(exact_queries) == len(request.queries):
            self.search_exactly(request, out, job)
            return
        exact_out = out.select_queries(exact_queries)
        self.search_exactly(request.select_queries(exact_queries), exact_out, job)
        if isinstance(out, RadiusResults) and isinstance(exact_out, RadiusResults):
            out.counts[exact_queries] = exact_out.counts
        elif isinstance(out, Neighbors) and isinstance(exact_out, Neighbors):
            out.update_queries(exact_queries, exact_out)

    def search_exactly(self, request: SearchRequest, out: SearchResults, job: Job) -> None:
        searcher = self._get_exact_searcher(job)
        n_eligible = int(request.eligible_fraction * self.n_rows)
        if len(request.tombstones) and searcher.prefers_subset(n_eligible, len(request.queries)):
            ids = searcher.packed_rows.first_ids
            ids = ids[ids >= 0]
            # A row that has duplicates stands for them too, and the scan finds the eligible ones.
            ids = ids[
                (request.tombstones[ids] < request.visibility_threshold) | (self.next_duplicate[ids] >= 0)
            ]
            if len(ids):
                packed_rows = pack_rows(
                    self.distance_kernel, self.rows, ids, self.next_duplicate, job.without_progress()
                )
                searcher = replace(searcher, packed_rows=packed_rows)
        searcher.search(request, out, job)

    def is_approximate(self, k: int, recall: float = 0.0) -> bool:
        return self._get_typical_policy(k, recall or self.recall).base_width != EXACT

    def estimate_query_work(self) -> float:
        """Return the work of a typical query."""
        return self._get_typical_policy(_TYPICAL_K, self.recall).mean_work

    def estimate_query_rows(self) -> float:
        return self._estimate_scanned_rows() / _EXACT_ROW_COST

    def get_max_recent_rows(self) -> float:
        return max(self._estimate_scanned_rows(), _MIN_MERGED_FRACTION * self.n_rows)

    def prefers_subset(self, n_allowed: int, n_queries: int) -> bool:
        """Compare a scan of the allowed rows with a probe widened by the inverse of their fraction."""
        return (
            n_allowed < self._estimate_scanned_rows() * self.n_rows / n_allowed
            and 2 * n_allowed < self.n_rows
        )

    def get_rows(self, row_indices: Array) -> Array:
        return self.rows[row_indices]

    def get_input_rows(self, row_indices: Array) -> Array:
        return self.rows.read_input_rows(row_indices)

    def get_layout(self) -> RowLayout:
        return self.rows.layout

    def get_exact_backend(self) -> Brute:
        return Brute()

    def serialize_state(self) -> dict[str, Any]:
        """Return the entries that all backends share. A backend adds `distinct` and its own."""
        return {
            "next_copy": serialize_duplicate_links(self.next_duplicate),
            "n_fitted": self.n_fitted,
            "seed": self.seed,
            "recall": self.recall,
            "effort": self.fixed_width,
            "trials": self.calibration_rows,
            "profiles": [profile.serialize_state() for profile in self.profiles],
        }

    @classmethod
    def deserialize_shared_fields(
        cls, reader: FieldReader, distance_kernel: DistanceKernel, rows: StoredRows
    ) -> tuple[dict[str, Any], Array]:
        """Return the arguments of this class but `profiles`, and the ids of the distinct rows."""
        check_distance_kernel(distance_kernel, cls.name)
        distinct_ids = reader["distinct"].read_ints((None,), 0, len(rows) - 1, np.int32)
        next_duplicate = read_duplicate_links(
            reader["next_copy"], reader["distinct"], distinct_ids, len(rows)
        )
        calibration_rows = reader["trials"].read_increasing_ints(0, len(rows) - 1, np.int32)
        reader["trials"].check_condition(
            not np.isin(calibration_rows, next_duplicate[next_duplicate >= 0]).any(),
            "be among the distinct rows",
        )
        fields = {
            "distance_kernel": distance_kernel,
            "n_rows": len(rows),
            "rows": rows,
            "next_duplicate": next_duplicate,
            "n_fitted": reader["n_fitted"].read_int(1, MAX_ROWS),
            "seed": reader["seed"].read_int(0, 2**32 - 1),
            "recall": reader["recall"].read_float(0, 1),
            "fixed_width": min(reader["effort"].read_int(), MAX_ROWS),
            "calibration_rows": calibration_rows,
        }
        return fields, distinct_ids

    def deserialize_profiles(self, reader: FieldReader, job: Job) -> Self:
        """Return this searcher with the profiles of a file. Version 1 files have none."""
        if reader.version == 1:
            return self.with_profiles(job)
        profiles = reader["profiles"].read_list()
        return replace(
            self, profiles=tuple(RecallProfile.deserialize_state(each, MAX_ROWS) for each in profiles)
        )

    def _search_approximately(self, request: SearchRequest, out: SearchResults, job: Job) -> Array:
        """Fill `out`, and return the indices of the queries that need exact search."""
        if self.fixed_width:
            if isinstance(out, Neighbors) and not len(request.tombstones):
                return apply_policy(self, self._get_typical_policy(out.k, 1), request, out, job)
            return search_by_deepening(functools.partial(self._probe_unfiltered, job), request, out)
        if isinstance(out, RadiusResults):
            return search_by_deepening(functools.partial(self._probe_for_radius, job), request, out)
        recall = request.recall or self.recall
        is_large_batch = len(request.queries) >= MIN_LARGE_BATCH_QUERIES
        policy = self._get_policy(*_compute_unfiltered_depths(request, out.k), recall, is_large_batch)
        return AuditedSearch(self, request, recall, self.seed, out, job).run(policy)

    def _probe_unfiltered(self, job: Job, request: SearchRequest, out: Neighbors) -> Array:
        if out.k >= self.n_rows:
            return np.arange(len(request.queries))
        self.probe_neighbors(request._replace(tombstones=EMPTY_INDICES), self.fixed_width, out, job)
        return EMPTY_INDICES

    def _probe_for_radius(self, job: Job, request: SearchRequest, out: Neighbors) -> Array:
        """Results must not depend on the batch, since a query is repeated if its buffer was too small."""
        recall = 1 - (1 - (request.recall or self.recall)) * _RADIUS_MISS_FACTOR
        policy = self._get_policy(*_compute_unfiltered_depths(request, out.k), recall, False)
        if policy is None or policy.mean_work > _MAX_RADIUS_PROBE_WORK * self.exact_work:
            return np.arange(len(request.queries))
        return apply_policy(self, policy, request, out, job)

    def _get_typical_policy(self, k: int, recall: float) -> WidthPolicy:
        return self._get_policy(k, min(k, NEAR_DEPTH), recall, True) or make_uniform_policy(
            EXACT, self.exact_work
        )

    def _estimate_scanned_rows(self) -> float:
        """Return how many rows an exact scan reads with the work of a typical query."""
        return self.estimate_query_work() / estimate_scan_work(1, self.rows.shape[1])

    def _get_exact_searcher(self, job: Job) -> BruteSearcher:
        """It is built on first use, since most queries of a graph never need its packed rows."""
        cache = vars(self)
        if "_exact_searcher" not in cache:
            packed_rows = self.pack_distinct_rows(job.without_progress())
            cache["_exact_searcher"] = BruteSearcher(
                self.distance_kernel, self.n_rows, self.rows, packed_rows
            )
        return cache["_exact_searcher"]

    @functools.cached_property
    def _get_policy(self) -> Callable[[int, int, float, bool], WidthPolicy | None]:
        """A memoized `_choose_policy`. It holds no reference to the searcher, which is thus freed at once."""
        choose_policy = functools.partial(
            _choose_policy, self.profiles, self.fixed_width, self.n_rows, self.exact_work
        )
        return functools.lru_cache(_MAX_CACHED_POLICIES)(choose_policy)


def _compute_unfiltered_depths(request: SearchRequest, k: int) -> tuple[int, int]:
    """Return the ranks among all rows of the eligible rows at `k` and `NEAR_DEPTH`, if evenly spread."""
    fraction = request.eligible_fraction if len(request.tombstones) else 1
    return math.ceil(k / fraction), math.ceil(min(k, NEAR_DEPTH) / fraction)


def _choose_policy(
    profiles: tuple[RecallProfile, ...],
    fixed_width: int,
    n_rows: int,
    exact_work: float,
    k: int,
    near_depth: int,
    recall: float,
    is_large_batch: bool,
) -> WidthPolicy | None:
    """Return None if no profile covers `k`."""
    if k >= n_rows or (not fixed_width and (recall == 1 or not profiles)):
        return make_uniform_policy(EXACT, exact_work)
    if fixed_width:
        return make_uniform_policy(fixed_width, exact_work / math.sqrt(n_rows))
    batch_size = _LARGE_BATCH_SIZE if is_large_batch else _SMALL_BATCH_SIZE
    for profile in profiles:
        if k <= profile.ks[-1]:
            curves = profile.interpolate_curves(k, near_depth)
            return derive_policy(curves, recall, batch_size, _STANDARD_ERRORS, exact_work, is_large_batch)
    return None
