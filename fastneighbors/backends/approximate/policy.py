"""Derives from recall curves the search width that each level of difficulty needs.

Every query is first probed at a base width. Sample queries are grouped into bins by difficulty, and a bin
whose recall would fall short gets a wider second probe. The base width is the cheapest at which the mean
recall over all bins reaches the target with a margin. The sample says little about its most difficult
hundredth, so from there the width grows geometrically, and ends in exact search.
"""

import math
from typing import NamedTuple

import numpy as np

from fastneighbors.backends.approximate.profile import RecallCurves, locate_in_grid
from fastneighbors.core.arrays import Array

EXACT = np.iinfo(np.int64).max  # the width that stands for exact search

_TAIL_FRACTIONS = np.array([0.5, 0.3, 0.18, 0.11, 0.06, 0.03])  # of the sample above each bin edge
_MIN_BIN_QUERIES = 24
_BIN_RECALL_TOLERANCE = 0.01  # A bin may fall this far short, since the easier bins exceed the target.
_WIDTH_RESOLUTION = 1.04  # the ratio between consecutive candidate widths
_MAX_USEFUL_WORK = 0.9  # as a fraction of exact search
_EXTRAPOLATED_BIN_COUNT = 4
_EXTRAPOLATED_BIN_SIZE = 0.33  # as a fraction of the range of difficulty from the 90th to the 99th percentile
_EXTRAPOLATED_WIDTH_FACTOR = 3  # Each bin holds about a third of the ordinary queries of the one before.
_MAX_EXTRAPOLATED_WORK = 0.4  # as a fraction of exact search
_BATCH_TAIL_BINS = 5  # How many extrapolated bins a large batch may treat like its last measured one.
_MAX_RETRY_WORK = 0.05  # as a fraction of exact search
_RETRY_WIDTH_FACTOR = 4

_COMPARED_QUANTILES = np.array([0.03, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97, 0.99])
_SHIFT_STANDARD_ERRORS = 3.6
_SHIFT_TOLERANCE = 0.04  # A probe overestimates the distances, which the sample has exactly.


class WidthPolicy(NamedTuple):
    """The search width as a step function of difficulty."""

    edges: Array  # float64[bin]: the largest difficulty in each bin
    widths: Array  # int64[bin + 1], nondecreasing. The last, for queries beyond every bin, is EXACT.
    works: Array  # float64[bin + 1]: the work of all probes of a query in each bin
    base_width: int  # of the first probe; EXACT if approximate search does not pay
    max_base_difficulty: float  # up to which the first probe suffices
    retry_width: int  # tried before any wider search, as a poor first probe also looks difficult; or 0
    mean_work: float  # over the sample
    sample_difficulties: Array  # float64[query], sorted

    def get_widths(self, difficulties: Array) -> Array:
        return self.widths[self.edges.searchsorted(difficulties)]

    def estimate_mean_work(self, difficulties: Array) -> float:
        return float(self.works[self.edges.searchsorted(difficulties)].mean())

    def detects_shift(self, difficulties: Array) -> bool:
        """Return whether `difficulties` come from another distribution than those of the sample.

        Easier queries count too: near the mean of the rows, distances are small and recall is poor.
        """
        difficulties = difficulties[difficulties != 0]  # A query that equals its neighbors has found them.
        if not len(difficulties):
            return False
        sample = self.sample_difficulties
        thresholds = sample[(_COMPARED_QUANTILES * len(sample)).astype(np.int64)]
        expected_fractions = sample.searchsorted(thresholds, "right") / len(sample)
        actual_fractions = np.sort(difficulties).searchsorted(thresholds, "right") / len(difficulties)
        relative_error = math.sqrt(1 / len(sample) + 1 / len(difficulties))
        stds = np.sqrt(_COMPARED_QUANTILES * (1 - _COMPARED_QUANTILES))
        max_deviations = stds * (_SHIFT_STANDARD_ERRORS * relative_error + _SHIFT_TOLERANCE)
        return bool((np.abs(actual_fractions - expected_fractions) > max_deviations).any())


def make_uniform_policy(width: int, work: float) -> WidthPolicy:
    """Return the policy that gives `width`, which may be EXACT, to every query that finds k rows with it."""
    max_difficulty = float(np.finfo(np.float64).max)
    return WidthPolicy(
        edges=np.array([max_difficulty]),
        widths=np.array([width, EXACT]),
        works=np.array([work, work]),
        base_width=width,
        max_base_difficulty=max_difficulty,
        retry_width=0,
        mean_work=work,
        sample_difficulties=np.empty(0),
    )


def derive_policy(
    curves: RecallCurves,
    recall: float,
    n_queries: int,
    n_standard_errors: float,
    exact_work: float,
    is_for_mean_only: bool = False,
) -> WidthPolicy:
    """Return the cheapest policy that reaches `recall` on average over `n_queries` like the sample.

    The margin is `n_standard_errors` of the difference between the sample's mean recall and theirs.
    `is_for_mean_only` is for a large batch that is known to resemble the sample. Its difficult queries are
    balanced by its easy ones, so only those far beyond the sample need a second search.
    """
    order = curves.difficulties.argsort(kind="stable")
    difficulties = curves.difficulties[order]
    recalls = curves.recalls[:, order]
    n_samples = len(order)
    edges = _choose_edges(difficulties)
    bin_starts = np.r_[0, difficulties.searchsorted(edges[:-1], "right")]
    bin_sizes = np.diff(bin_starts, append=n_samples)
    bin_fractions = bin_sizes / n_samples

    # The candidates are finely spaced widths, followed by exact search.
    n_steps = math.ceil(math.log(curves.widths[-1] / curves.widths[0], _WIDTH_RESOLUTION))
    widths = np.unique(
        np.geomspace(curves.widths[0], curves.widths[-1], n_steps + 1).round().astype(np.int64)
    )
    lower, upper, weights = locate_in_grid(widths, curves.widths)

    def interpolate_candidates(values: Array, exact_value: float) -> Array:
        """From [measured width, column] to [candidate, column]."""
        interpolated = values[lower] + weights[:, None] * (values[upper] - values[lower])
        return np.vstack([interpolated, np.full(values.shape[1], exact_value)])

    means = interpolate_candidates(np.add.reduceat(recalls, bin_starts, axis=1) / bin_sizes, 1)
    mean_squares = interpolate_candidates(np.add.reduceat(recalls**2, bin_starts, axis=1) / bin_sizes, 1)
    works = interpolate_candidates(curves.works[:, None], exact_work)[:, 0]
    widths = np.r_[widths, EXACT]

    # One miss in a bin is forgiven, since some rows are out of reach at any width.
    is_bin_sufficient = means + 1 / (curves.k * bin_sizes) >= recall - _BIN_RECALL_TOLERANCE
    min_candidates = np.maximum.accumulate((is_bin_sufficient | is_for_mean_only).argmax(axis=0))

    # Row i describes the policy whose base is candidate i.
    bases = np.arange(len(widths))[:, None]
    candidates = np.maximum(bases, min_candidates)
    bin_works = works[bases] + works[candidates] * (candidates > bases)
    mean_works = (bin_works * bin_fractions).sum(axis=1)
    mean = (np.take_along_axis(means, candidates, 0) * bin_fractions).sum(axis=1)
    mean_square = (np.take_along_axis(mean_squares, candidates, 0) * bin_fractions).sum(axis=1)
    error = np.sqrt(np.maximum(mean_square - mean**2, 0) * (1 / n_samples + 1 / n_queries))
    # The last term stands for misses that are too rare for a sample of this size to show.
    is_sufficient = mean - n_standard_errors * error - 2 / (curves.k * n_samples) >= recall
    base = int(np.where(is_sufficient, mean_works, np.inf).argmin())
    if not is_sufficient[base] or mean_works[base] > _MAX_USEFUL_WORK * exact_work:
        return make_uniform_policy(EXACT, exact_work)

    bin_widths = widths[candidates[base]]
    # Beyond the measured widths, work is taken to grow in proportion, which overestimates it.
    factors = _EXTRAPOLATED_WIDTH_FACTOR ** np.arange(1, _EXTRAPOLATED_BIN_COUNT + 1)
    factors = factors[factors * works[candidates[base, -1]] <= _MAX_EXTRAPOLATED_WORK * exact_work]
    bin_size = _EXTRAPOLATED_BIN_SIZE * (edges[-1] - difficulties[int(0.9 * (n_samples - 1))])
    if is_for_mean_only:
        edges[-1] = max(edges[-1] + _BATCH_TAIL_BINS * bin_size, difficulties[-1])
    extrapolated_works = np.r_[factors * works[candidates[base, -1]], exact_work]
    retry_factor = _MAX_RETRY_WORK * exact_work / works[base]
    return WidthPolicy(
        edges=np.r_[edges, edges[-1] + bin_size * np.arange(1, len(factors) + 1)],
        widths=np.r_[bin_widths, factors * bin_widths[-1], EXACT],
        works=np.r_[bin_works[base], works[base] + extrapolated_works],
        base_width=int(widths[base]),
        max_base_difficulty=float(edges[bin_widths == widths[base]].max(initial=-np.inf)),
        retry_width=_RETRY_WIDTH_FACTOR * int(widths[base]) if retry_factor >= _RETRY_WIDTH_FACTOR else 0,
        mean_work=float(mean_works[base]),
        sample_difficulties=difficulties,
    )


def _choose_edges(difficulties: Array) -> Array:
    """Return the upper edges of nonempty bins of the sorted `difficulties`, up to the 99th percentile."""
    n_samples = len(difficulties)
    tail_sizes = (_TAIL_FRACTIONS * n_samples).astype(np.int64)
    inner_edges = np.unique(difficulties[-1 - tail_sizes[tail_sizes >= _MIN_BIN_QUERIES]])
    last_edge = difficulties[-1 - n_samples // 100]
    return np.r_[inner_edges[inner_edges < last_edge], last_edge]
