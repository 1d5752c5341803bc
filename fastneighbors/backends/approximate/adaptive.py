"""Searches a batch for its k nearest neighbors at a target recall.

A small batch follows the calibrated policy. A large batch is audited first. If its difficulties differ from
the calibration's, or a sample that is searched exactly falls short of the target, the policy is derived
again from exact results for a sample of the batch itself, with its filter and its removed rows.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fastneighbors.backends.approximate.policy import EXACT, WidthPolicy, derive_policy
from fastneighbors.backends.approximate.prober import Prober
from fastneighbors.backends.approximate.profile import NEAR_DEPTH, compute_difficulties, measure_profile
from fastneighbors.backends.base import EMPTY_INDICES, Neighbors, SearchRequest
from fastneighbors.backends.brute.prefilter import estimate_prefilter_speedup
from fastneighbors.core.arrays import Array
from fastneighbors.core.parallel.pool import Job

MIN_AUDITED_QUERIES = 512
MIN_LARGE_BATCH_QUERIES = 2000  # From here on, a small fraction of unusual queries is detected too.

_MIN_AUDIT_SAMPLE = 128
_MAX_AUDIT_SAMPLE = 512
_AUDIT_STANDARD_ERRORS = 2.5
_MAX_AUDIT_PROBE_WORK = 0.25  # as a fraction of exact search
_MIN_RECALIBRATED_WORK = 4e9  # A batch with less exact work takes too few milliseconds to recover the cost.
_MAX_AUDIT_SAMPLE_WORK = 0.15  # as a fraction of an exact search of the batch

# A pilot probes a few queries first, where probing them all would add noticeably to an exact search.
_MIN_PILOT_SAMPLE = 8
_LARGE_BATCH_PILOT_SAMPLE = 64  # The comparison of the whole batch follows anyway.
_QUERIES_PER_PILOT_QUERY = 12
_MIN_PILOTED_WORK = 0.08  # of the first probe, as a fraction of exact search

# A spot check compares the results of a batch that resembles the calibration with exact ones.
_SPOT_CHECK_BUDGET = 0.025  # as a fraction of the work of the batch
_MIN_SPOT_CHECK_SAMPLE = 32


def apply_policy(
    prober: Prober, policy: WidthPolicy, request: SearchRequest, out: Neighbors, job: Job
) -> Array:
    """Search every query as `policy` says. Return the indices of those that need exact search."""
    if policy.base_width == EXACT:
        return np.arange(len(request.queries))
    return _widen_probes(
        prober,
        policy,
        request,
        _probe_for_difficulties(prober, request, policy.base_width, out, job),
        out,
        job,
    )


def _probe_for_difficulties(
    prober: Prober, request: SearchRequest, width: int, out: Neighbors, job: Job
) -> Array:
    """Probe, and return the difficulties."""
    prober.probe_neighbors(request, width, out, job)
    return compute_difficulties(prober.distance_kernel, request.queries, out.distances)


def _widen_probes(
    prober: Prober, policy: WidthPolicy, request: SearchRequest, difficulties: Array, out: Neighbors, job: Job
) -> Array:
    """After the first probe, repeat those that were too narrow. Return the queries that need exact search."""
    if difficulties[difficulties.argmax()] <= policy.max_base_difficulty:
        return EMPTY_INDICES
    required_widths = policy.get_widths(difficulties)

    def probe_again(queries: Array, width: int) -> None:
        neighbors = Neighbors.allocate_results(len(queries), out.k)
        new_difficulties = _probe_for_difficulties(
            prober, request.select_queries(queries), width, neighbors, job
        )
        required_widths[queries] = policy.get_widths(new_difficulties)
        probed_widths[queries] = width
        out.update_queries(queries, neighbors)

    probed_widths = np.full(len(difficulties), policy.base_width)
    if policy.retry_width and (is_retried := required_widths > policy.retry_width).any():
        probe_again(np.flatnonzero(is_retried), policy.retry_width)
    for width in np.unique(required_widths[required_widths > probed_widths]).tolist():
        if width != EXACT:
            probe_again(np.flatnonzero((required_widths == width) & (probed_widths < width)), width)
    return np.flatnonzero(required_widths == EXACT)


@dataclass
class AuditedSearch:
    """One audited search. Each method that returns an array returns the queries that need exact search."""

    prober: Prober
    request: SearchRequest
    recall: float
    seed: int
    out: Neighbors
    job: Job

    def run(self, policy: WidthPolicy | None) -> Array:
        """Fill `out`. `policy` is the calibrated one, or None if k is beyond the calibration."""
        n_queries = len(self.request.queries)
        if policy is None:
            return self._calibrate_on_batch(0)
        is_audited = n_queries >= MIN_AUDITED_QUERIES
        is_large = n_queries >= MIN_LARGE_BATCH_QUERIES
        if policy.base_width == EXACT or (is_audited and policy.mean_work > self._batch_exact_work):
            return np.arange(n_queries)
        n_pilot_queries = _LARGE_BATCH_PILOT_SAMPLE if is_large else n_queries // _QUERIES_PER_PILOT_QUERY
        if (
            n_pilot_queries >= _MIN_PILOT_SAMPLE
            and policy.works[0] >= _MIN_PILOTED_WORK * self._batch_exact_work
        ):
            request = self.request.select_queries(self._sample[:n_pilot_queries])
            neighbors = Neighbors.allocate_results(n_pilot_queries, self.out.k)
            difficulties = _probe_for_difficulties(
                self.prober, request, policy.base_width, neighbors, self.job
            )
            is_shifted = is_audited and policy.detects_shift(difficulties)
            if is_shifted or policy.estimate_mean_work(difficulties) > self.prober.exact_work:
                return self._calibrate_on_batch(policy.mean_work)
        difficulties = _probe_for_difficulties(
            self.prober, self.request, policy.base_width, self.out, self.job
        )
        if is_audited and policy.detects_shift(difficulties):
            return self._calibrate_on_batch(policy.mean_work)
        exact_queries = _widen_probes(self.prober, policy, self.request, difficulties, self.out, self.job)
        if is_audited and self._fails_spot_check(policy, exact_queries):
            return self._calibrate_on_batch(policy.mean_work)
        return exact_queries

    @cached_property
    def _sample(self) -> Array:
        """Query indices in random order, so that any prefix is a sample."""
        n_queries = len(self.request.queries)
        return np.random.default_rng(self.seed).choice(n_queries, min(n_queries, _MAX_AUDIT_SAMPLE), False)

    @property
    def _batch_exact_work(self) -> float:
        """The work of one query in an exact search of the whole batch. A sample is too small to prefilter."""
        prober = self.prober
        n_columns = self.request.queries.shape[1]
        return prober.exact_work / estimate_prefilter_speedup(
            prober.distance_kernel, prober.n_rows, n_columns
        )

    def _fails_spot_check(self, policy: WidthPolicy, exact_queries: Array) -> bool:
        """Return whether a sample is significantly below the target. A check must fit the budget."""
        budget = _SPOT_CHECK_BUDGET * len(self.request.queries) * policy.mean_work
        queries = np.setdiff1d(self._sample[: int(budget / self.prober.exact_work)], exact_queries)
        if len(queries) < _MIN_SPOT_CHECK_SAMPLE:
            return False
        true_distances = self._search_sample_exactly(queries).distances
        recalls = (self.out.distances[queries] <= true_distances[:, -1:]).mean(axis=1)
        error = recalls.std() / math.sqrt(len(queries))
        return bool(recalls.mean() + _AUDIT_STANDARD_ERRORS * error < self.recall)

    def _calibrate_on_batch(self, usual_work: float) -> Array:
        """Search with a policy that is derived from a sample of the batch."""
        n_queries = len(self.request.queries)
        exact_work = self._batch_exact_work
        max_sample_size = int(_MAX_AUDIT_SAMPLE_WORK * n_queries * exact_work / self.prober.exact_work)
        if max_sample_size < _MIN_AUDIT_SAMPLE or n_queries * exact_work < _MIN_RECALIBRATED_WORK:
            return np.arange(n_queries)
        # The sample may cost as much as an ordinary batch does. Its exact results are kept.
        n_sampled = max(
            min(int(n_queries * usual_work / exact_work), max_sample_size // 3), _MIN_AUDIT_SAMPLE
        )
        sample = self._sample[:n_sampled]
        ground_truth = self._search_sample_exactly(sample)
        profile = measure_profile(
            self.prober,
            self.request.select_queries(sample),
            ground_truth,
            hidden_ids=np.empty((len(sample), 0), np.int64),
            ks=np.array([self.out.k]),
            max_work=_MAX_AUDIT_PROBE_WORK * exact_work,
            sufficient_recall=1 - (1 - self.recall) / 8,
            job=self.job,
        )
        curves = profile.interpolate_curves(self.out.k, min(self.out.k, NEAR_DEPTH))
        policy = derive_policy(curves, self.recall, n_queries, _AUDIT_STANDARD_ERRORS, exact_work)
        needs_exact_search = np.zeros(n_queries, bool)
        needs_exact_search[apply_policy(self.prober, policy, self.request, self.out, self.job)] = True
        needs_exact_search[sample] = False
        self.out.update_queries(sample, ground_truth)
        return np.flatnonzero(needs_exact_search)

    def _search_sample_exactly(self, queries: Array) -> Neighbors:
        neighbors = Neighbors.allocate_results(len(queries), self.out.k)
        self.prober.search_exactly(self.request.select_queries(queries), neighbors, self.job)
        return neighbors
