"""Quantized points, their partitions and their nearest members, against naive references."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastneighbors.backends.partitioning.nearest import TILE_TARGETS, Partitions, find_nearest_members
from fastneighbors.backends.partitioning.points import quantize_points
from fastneighbors.backends.partitioning.reduction import reduce_points
from fastneighbors.backends.partitioning.splitting import iterate_partitions
from fastneighbors.core.parallel.pool import Job
from fastneighbors.metrics.distance import TO_EUCLIDEAN, InnerProduct, SquaredL2

EUCLIDEAN = SquaredL2(TO_EUCLIDEAN)


def make_points(rows, distance_kernel=EUCLIDEAN):
    return quantize_points(distance_kernel, rows, np.arange(len(rows)), Job(2))


def get_coordinates(points):
    return points.pairs.view(np.int16).astype(np.int64)


def list_partitions(points, fanouts, max_size, n_threads):
    batches = list(iterate_partitions(points, fanouts, max_size, 0, Job(n_threads)))
    assert sum(fraction for _, fraction in batches) == pytest.approx(1)
    return [part.tolist() for batch, _ in batches for part in np.split(batch.members, batch.offsets[1:-1])]


@pytest.mark.parametrize("magnitude", [1e-100, 1, 1e100])
def test_points_keep_differences_despite_an_offset_and_an_outlier(magnitude):
    rows = (np.random.default_rng(0).normal(size=(1000, 37)) + 1e6) * magnitude
    rows[-1] *= 1e30
    points = make_points(rows)
    coordinates = get_coordinates(points)
    assert_allclose(coordinates[:-1, :37] - coordinates[0, :37], (rows[:-1] - rows[0]) * points.scale, atol=2)
    assert not coordinates[:, 37:].any()
    assert_array_equal(points.squared_norms, np.square(coordinates).sum(axis=1))
    assert 4 * int(points.squared_norms.max()) < 2**30
    assert np.median(points.squared_norms) > 2**22


def test_points_are_inverted_for_inner_products():
    rows = np.random.default_rng(0).normal(size=(200, 32))
    coordinates = get_coordinates(make_points(np.vstack([rows, np.zeros(32)]), InnerProduct()))
    expected = rows / np.square(rows).sum(axis=1, keepdims=True)
    assert_allclose(coordinates[:-1], expected * coordinates.max() / expected.max(), atol=2)
    assert not coordinates[-1].any()


@pytest.mark.parametrize(("n_columns", "k", "tile_groups"), [(1, 3, [0]), (33, 15, [0]), (700, 2, [0, 1, 0])])
def test_nearest_members_match_the_reference(n_columns, k, tile_groups):
    rng = np.random.default_rng(0)
    points = make_points(rng.normal(size=(1024, n_columns)))
    parts = [rng.permutation(1024)[:size] for size in (0, 1, 2, 0, 33, 1024, 70, 0)]
    partitions = Partitions.from_sizes(np.concatenate(parts, dtype=np.int32), [len(part) for part in parts])

    nearest, distances = find_nearest_members(points, partitions, k, Job(2), np.array(tile_groups))

    coordinates = get_coordinates(points).astype(np.float64)
    squares = points.squared_norms[:, None] + points.squared_norms - 2 * coordinates @ coordinates.T
    truncated = (squares.astype(np.float32).view(np.int32) & -1024).view(np.float32)
    np.fill_diagonal(truncated, np.inf)
    for part, start in zip(parts, partitions.offsets, strict=False):
        groups = np.take(tile_groups, np.arange(len(part)) // TILE_TARGETS, mode="wrap")
        for group in set(tile_groups):
            targets = part[groups == group]
            block = np.pad(truncated[np.ix_(part, targets)], ((0, 0), (0, k)), constant_values=np.inf)
            order = block.argsort(axis=1, kind="stable")[:, :k]
            expected = np.take_along_axis(block, order, axis=1)
            results = np.s_[start : start + len(part), group * k : (group + 1) * k]
            assert_array_equal(distances[results], expected)
            assert_array_equal(
                nearest[results], np.where(expected < np.inf, np.pad(targets, (0, k))[order], -1)
            )


def test_partitions_hold_most_nearest_neighbors_at_any_thread_count():
    rows = np.random.default_rng(0).normal(size=(3000, 6))
    points = make_points(rows)
    parts = list_partitions(points, (3, 2), 64, n_threads=1)
    assert parts == list_partitions(points, (3, 2), 64, n_threads=3)
    assert set(np.bincount(np.concatenate(parts))) <= {3, 4, 5, 6}
    is_paired = np.zeros((3000, 3000), bool)
    for part in parts:
        assert len(part) <= 64
        assert part == sorted(set(part))
        is_paired[np.ix_(part, part)] = True
    nearest = (np.square(rows).sum(axis=1) - 2 * rows[:500] @ rows.T).argpartition(1, axis=1)[:, 1]
    assert is_paired[np.arange(500), nearest].mean() > 0.9


def test_points_are_permuted_in_place():
    rows = np.random.default_rng(0).normal(size=(50, 150))
    points = make_points(rows)
    order = np.random.default_rng(1).permutation(50)
    expected = points.select_points(order)
    points.permute_points(order, Job(2))
    assert_array_equal(points.pairs, expected.pairs)
    assert_array_equal(points.squared_norms, expected.squared_norms)


@pytest.mark.parametrize(
    ("rank", "n_clusters", "n_axes"), [(20, 1, 64), (120, 1, 128), (512, 1, 512), (512, 10, 512)]
)
def test_points_are_reduced_only_if_neighbors_are_kept(rank, n_clusters, n_axes):
    """A few axes hold most of the variance of the clusters, but not the differences within them."""
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((8192, rank), np.float32) @ np.linalg.qr(rng.normal(size=(512, rank)))[0].T
    rows += 20 * rng.normal(size=(n_clusters, 512))[rng.integers(n_clusters, size=len(rows))]
    points = make_points(rows)
    reduced = reduce_points(points, Job(3))
    assert 2 * reduced.n_pairs == n_axes
    assert_array_equal(reduce_points(points, Job(1)).pairs, reduced.pairs)
    coordinates = [get_coordinates(each)[:100] for each in (points, reduced)]
    assert_allclose(*(np.linalg.norm(each - each[0], axis=1) for each in coordinates), rtol=0.02)


def test_equal_points_are_split_too():
    parts = list_partitions(make_points(np.ones((1000, 3))), (2,), 64, n_threads=2)
    assert max(map(len, parts)) <= 64
    assert (np.bincount(np.concatenate(parts)) == 2).all()
