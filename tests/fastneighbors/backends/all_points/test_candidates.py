"""The candidate lists, against sets of pairs."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fastneighbors.backends.all_points.candidates import FANOUTS, CandidateLists, ListSizes, order_by_locality
from fastneighbors.backends.partitioning.nearest import Partitions, find_nearest_members
from fastneighbors.backends.partitioning.points import quantize_points
from fastneighbors.backends.partitioning.splitting import iterate_partitions
from fastneighbors.core.parallel.pool import Job
from fastneighbors.metrics.distance import EUCLIDEAN


def make_points(n_points):
    rows = np.random.default_rng(0).standard_normal((n_points, 20), np.float32)
    return quantize_points(EUCLIDEAN, rows, np.arange(n_points), Job(1))


def merge_sets(points, sets, sizes, lists):
    """Add to `lists`, which has the sorted (distance, index) pairs of each point."""
    nearest = find_nearest_members(points, sets, sizes.n_nearest, Job(1))
    for member, neighbors, distances in zip(sets.members, *nearest, strict=True):
        pairs = zip(distances[neighbors >= 0].tolist(), neighbors[neighbors >= 0].tolist(), strict=True)
        lists[member] = sorted({*lists[member], *pairs})[: sizes.n_keys]


def find_neighborhoods(lists, first_center, sizes):
    linked = [{(0.0, point), *pairs} for point, pairs in enumerate(lists)]
    for source, pairs in enumerate(lists):
        for distance, target in pairs:
            linked[target].add((distance, source))
    sets = [sorted(pairs)[: sizes.neighborhood_size] for pairs in linked[first_center :: sizes.center_stride]]
    members = np.array([index for pairs in sets for _, index in pairs], np.int32)
    return Partitions.from_sizes(members, np.array([len(pairs) for pairs in sets]))


@pytest.mark.parametrize(("n_points", "k", "n_threads"), [(10, 5, 1), (10, 5, 3), (700, 15, 3), (400, 40, 2)])
def test_lists_hold_the_nearest_points_of_all_joined_sets(n_points, k, n_threads):
    points = make_points(n_points)
    sizes = ListSizes.from_k(k)
    candidates = CandidateLists(points, sizes, Job(n_threads))
    lists = [[] for _ in range(n_points)]

    def assert_same_lists():
        expected = [[index for _, index in pairs] + [-1] * (sizes.n_keys - len(pairs)) for pairs in lists]
        assert candidates.get_nearest(np.arange(n_points), sizes.n_keys).tolist() == expected

    candidates.join_partitions(0)
    for partitions, _ in iterate_partitions(points, FANOUTS, sizes.partition_size, 0, Job(1)):
        merge_sets(points, partitions, sizes, lists)
    assert_same_lists()
    for first_center in (0, 1):
        candidates.join_neighborhoods()
        merge_sets(points, find_neighborhoods(lists, first_center, sizes), sizes, lists)
        assert_same_lists()


def test_list_sizes_fit_each_other_and_the_vector_width():
    for k in range(1, 400):
        sizes = ListSizes.from_k(k)
        assert k < sizes.n_keys < sizes.neighborhood_size
        assert sizes.n_keys % 8 == sizes.neighborhood_size % 8 == 0
        assert sizes.center_stride.bit_count() == 1


def test_locality_order_is_a_permutation():
    assert_array_equal(np.sort(order_by_locality(make_points(3000), 0, Job(2))), np.arange(3000))
