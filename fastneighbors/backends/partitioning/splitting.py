"""Divides points into small overlapping partitions: each joins its nearest random leaders, recursively."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from fastneighbors.backends.partitioning.nearest import MAX_TARGETS, Partitions, find_nearest_leaders
from fastneighbors.backends.partitioning.points import Points
from fastneighbors.core.algorithms.counting_sort import group_by_key
from fastneighbors.core.arrays import Array, make_chunks
from fastneighbors.core.parallel.pool import Job

_MIN_LEADERS_PER_FANOUT = 4
_LEADERS_PER_MAX_SIZE = 3
_MAX_DEPTH = 10
_MEMBERS_PER_BATCH = 1 << 16


def iterate_partitions(
    points: Points, fanouts: Sequence[int], max_size: int, seed: int, job: Job
) -> Iterator[tuple[Partitions, float]]:
    """Yield batches of partitions of at most `max_size` points, each with its fraction of the whole.

    At depth `i`, a point of a larger partition joins `fanouts[i]` leaders, and past the end of `fanouts`,
    one. `max_size` is from `4 * max(fanouts)` to MAX_TARGETS. A partition's members are in increasing order.
    """
    rng = np.random.default_rng(seed)
    n_points = len(points.pairs)
    root = Partitions(np.arange(n_points, dtype=np.int32), np.array([0, n_points]))

    def split_batch(batch: Partitions, depth: int) -> Partitions:
        if depth >= _MAX_DEPTH:
            return _split_evenly(batch, max_size)
        fanout = fanouts[depth] if depth < len(fanouts) else 1
        points_per_leader = max_size // _LEADERS_PER_MAX_SIZE if depth else max_size
        return _assign_to_leaders(
            points, batch, _draw_leaders(batch, points_per_leader, fanout, rng), fanout, job
        )

    return _split_recursively(root, split_batch, max_size, 0, 1.0)


def _split_recursively(
    partitions: Partitions,
    split_batch: Callable[[Partitions, int], Partitions],
    max_size: int,
    depth: int,
    fraction: float,
) -> Iterator[tuple[Partitions, float]]:
    """As a recursive closure, this would be a reference cycle that keeps the points in memory."""
    fraction_per_member = fraction / len(partitions.members)
    is_large = partitions.sizes > max_size
    for batch in _iterate_batches(partitions, ~is_large & (partitions.sizes > 0)):
        yield batch, fraction_per_member * len(batch.members)
    for batch in _iterate_batches(partitions, is_large):
        yield from _split_recursively(
            split_batch(batch, depth),
            split_batch,
            max_size,
            depth + 1,
            fraction_per_member * len(batch.members),
        )


def _iterate_batches(partitions: Partitions, is_selected: Array) -> Iterator[Partitions]:
    """Yield the selected partitions, in runs of about _MEMBERS_PER_BATCH members."""
    offsets = partitions.offsets
    selected_offsets = np.concatenate([[0], partitions.sizes * is_selected]).cumsum()
    starts = selected_offsets.searchsorted(np.arange(0, selected_offsets[-1], _MEMBERS_PER_BATCH))
    stop_of_last = selected_offsets.searchsorted(selected_offsets[-1])
    for start, stop in itertools.pairwise(np.unique(np.append(starts, stop_of_last))):
        members = partitions.members[offsets[start] : offsets[stop]]
        run = Partitions(members=members, offsets=offsets[start : stop + 1] - offsets[start])
        yield run.select_partitions(is_selected[start:stop])


def _draw_leaders(
    partitions: Partitions, points_per_leader: int, fanout: int, rng: np.random.Generator
) -> Partitions:
    """Draw one leader from each of equal ranges of a partition's members, so that none repeats."""
    counts = (partitions.sizes // points_per_leader).clip(_MIN_LEADERS_PER_FANOUT * fanout, MAX_TARGETS)
    offsets = _divide_ranges(partitions, counts)
    return Partitions.from_sizes(partitions.members[rng.integers(offsets[:-1], offsets[1:])], counts)


def _assign_to_leaders(
    points: Points, partitions: Partitions, leaders: Partitions, fanout: int, job: Job
) -> Partitions:
    nearest_leaders = find_nearest_leaders(points, partitions, leaders, fanout, job)
    order, offsets = group_by_key(nearest_leaders.ravel(), len(leaders.members))
    del nearest_leaders
    members = order.view(np.int32)
    for chunk in make_chunks(len(order), _MEMBERS_PER_BATCH):
        members[chunk] = partitions.members.take(order[chunk] // fanout)
    return Partitions(members=members, offsets=offsets.astype(np.int64))


def _split_evenly(partitions: Partitions, max_size: int) -> Partitions:
    """Split partitions that leaders do not separate, such as those of equal points."""
    return partitions._replace(offsets=_divide_ranges(partitions, -(-partitions.sizes // max_size)))


def _divide_ranges(partitions: Partitions, counts: Array) -> Array:
    """Return the offsets that divide partition `i` into `counts[i]` ranges of almost equal size."""
    owners = np.arange(len(counts)).repeat(counts)
    ranks = np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
    starts = partitions.offsets[owners] + ranks * partitions.sizes[owners] // counts[owners]
    return np.append(starts, partitions.offsets[-1])
