"""Radius results are sorted by (distance, id), for any count and with any ties."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fastneighbors.backends.base import RadiusResults
from fastneighbors.backends.common.sorting import sort_radius_results
from fastneighbors.core.parallel.pool import Job


def draw_with_one_tie(rng, count):
    distances = rng.random(count)
    distances[:1] = distances[-1:]
    return distances


@pytest.mark.parametrize(
    "draw_distances",
    [
        lambda rng, count: rng.standard_normal(count),
        lambda rng, count: 1 + rng.permutation(count) * 2.0**-52,
        lambda rng, count: rng.choice([-0.0, 0.0, 1.0, 1e300], count),
        draw_with_one_tie,
    ],
    ids=["signed", "adjacent", "few values", "one tie"],
)
def test_results_are_sorted_by_distance_and_then_by_id(draw_distances):
    rng = np.random.default_rng(0)
    counts = rng.permutation(140)
    results = RadiusResults.allocate_results(np.full(len(counts), np.inf), counts)
    results.counts[:] = counts
    unsorted_distances = results.distances[: counts.sum()]
    unsorted_ids = results.ids[: counts.sum()]
    unsorted_distances[:] = np.concatenate([draw_distances(rng, count) for count in counts])
    unsorted_ids[:] = rng.permutation(counts.sum())
    distances = np.full(counts.sum(), np.nan)
    ids = np.full(counts.sum(), -1)
    sort_radius_results(results, results.starts, distances, ids, Job(2))
    order = np.lexsort((unsorted_ids, unsorted_distances, np.repeat(np.arange(len(counts)), counts)))
    assert_array_equal(ids, unsorted_ids[order])
    assert_array_equal(distances, unsorted_distances[order])
