"""Each point's nearest candidates so far, collected from small sets of points that are close together.

A candidate is an int64 *key*: the bits of its float32 squared distance, followed by its 32-bit index. A pair
of points has the same distance in every set, so equal keys identify a repeated candidate, and the lists do
not depend on the order in which the sets are merged.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from fastneighbors.backends.partitioning.nearest import Partitions, find_nearest_members
from fastneighbors.backends.partitioning.points import Points
from fastneighbors.backends.partitioning.splitting import iterate_partitions
from fastneighbors.core import simd
from fastneighbors.core.arrays import Array, make_balanced_chunks, make_chunks
from fastneighbors.core.jit.decorators import as_int, inline, kernel
from fastneighbors.core.parallel.pool import Job, TaskGenerator

FANOUTS = (6, 2)

_MIN_PARTITION_SIZE = 256
_NEIGHBORHOOD_LANES = 32  # The product kernel takes up to this many points at a time.
_SETS_PER_JOIN = 16  # The mean number of neighborhoods that a point is in, at most.

_KEY_LANES = 8  # Every list of keys is a multiple of this long.
_EMPTY_KEY = 2**63 - 1
_INDEX_BITS = 32
_INDEX_MASK = 2**_INDEX_BITS - 1
_PREFETCH_MEMBERS = 8
_KEYS_PER_TASK = 1 << 22
_RESULTS_PER_BATCH = 1 << 20


class ListSizes(NamedTuple):
    n_keys: int  # the candidates that a point keeps
    n_nearest: int  # the candidates that it takes from one set
    partition_size: int
    neighborhood_size: int
    center_stride: int  # A join takes the neighborhood of one in this many points. It is a power of two.

    @classmethod
    def from_k(cls, k: int) -> ListSizes:
        n_keys = max(k + k // 4 + _KEY_LANES // 2, 3 * _KEY_LANES)
        n_keys += -n_keys % _KEY_LANES
        neighborhood_size = n_keys + n_keys // 4
        neighborhood_size += -neighborhood_size % _NEIGHBORHOOD_LANES
        return cls(
            n_keys=n_keys,
            n_nearest=n_keys // 2,
            partition_size=max(_MIN_PARTITION_SIZE, 2 * neighborhood_size),
            neighborhood_size=neighborhood_size,
            center_stride=1 << (neighborhood_size // _SETS_PER_JOIN - 1).bit_length(),
        )


def order_by_locality(points: Points, seed: int, job: Job) -> Array:
    """Return a permutation of the points in which near points tend to be close together."""
    batches = iterate_partitions(points, (), _MIN_PARTITION_SIZE, seed, job)
    return np.concatenate([partitions.members for partitions, _ in batches])


class CandidateLists:
    """The sorted keys of each point, as int64[point, n_keys] with _EMPTY_KEY for padding."""

    def __init__(self, points: Points, sizes: ListSizes, job: Job) -> None:
        self._points = points
        self._sizes = sizes
        self._job = job
        self._keys = np.full((len(points.pairs), sizes.n_keys), _EMPTY_KEY)
        self._n_joins = 0

    def get_nearest(self, point_indices: Array, count: int) -> Array:
        """Return int32[len(point_indices), count]: the nearest candidates, padded with -1."""
        return self._keys[point_indices, :count].astype(np.int32)  # The cast keeps the low 32 bits.

    def join_partitions(self, seed: int) -> None:
        """Compare the points within each of a new set of overlapping partitions."""
        batches = iterate_partitions(self._points, FANOUTS, self._sizes.partition_size, seed, self._job)
        for partitions, _ in batches:
            self._merge_sets(partitions)

    def join_neighborhoods(self) -> None:
        """Compare the points within the neighborhoods of some centers, which differ from call to call.

        This is the local join of NN-descent (Dong, Charikar and Li, 2011).
        """
        sizes = self._sizes
        neighborhoods = self._find_neighborhoods(self._n_joins % sizes.center_stride)
        self._n_joins += 1
        batch_size = _RESULTS_PER_BATCH // (sizes.neighborhood_size * sizes.n_nearest)
        for batch in make_chunks(len(neighborhoods), batch_size):
            members = neighborhoods[batch].astype(np.int32)
            is_member = members >= 0
            self._merge_sets(Partitions.from_sizes(members[is_member], is_member.sum(axis=1)))

    def _find_neighborhoods(self, first_center: int) -> Array:
        """Return the keys of each center, of its candidates, and of the nearest points that list it."""
        keys = self._keys
        stride = self._sizes.center_stride
        centers = np.arange(first_center, len(keys), stride)
        neighborhoods = np.full((len(centers), self._sizes.neighborhood_size), _EMPTY_KEY)
        neighborhoods[:, 0] = centers
        neighborhoods[:, 1 : keys.shape[1] + 1] = keys[first_center::stride]

        def insert_range(chunk: slice) -> TaskGenerator:
            for sources in make_chunks(len(keys), _KEYS_PER_TASK // keys.shape[1]):
                _insert_reverse_keys(
                    keys[sources], sources.start, centers[chunk.start], stride, neighborhoods[chunk]
                )
                yield 0

        self._job.run(insert_range, make_balanced_chunks(len(centers), len(centers), self._job.n_threads))
        return neighborhoods

    def _merge_sets(self, sets: Partitions) -> None:
        neighbors, distances = find_nearest_members(self._points, sets, self._sizes.n_nearest, self._job)
        # Each thread writes only the keys of its own range of points, so no lock is needed. A batch can
        # concentrate on few points, so the ranges are those of its own members.
        sample = np.sort(sets.members[:: max(len(sets.members) // 256, 1)])
        splits = sample[np.arange(1, self._job.n_threads) * len(sample) // self._job.n_threads].tolist()
        merge_range = partial(
            _merge_candidates, sets.members, neighbors, distances.view(np.int32), self._keys
        )
        self._job.run(merge_range, list(zip([0, *splits], [*splits, len(self._keys)], strict=True)))


@kernel
def _merge_candidates(
    members: Array, neighbors: Array, distance_bits: Array, keys: Array, bounds: tuple[int, int]
) -> None:
    """Merge the sorted `neighbors` of the `members` that are within `bounds` into `keys`.

    `members` is int32[m]. `neighbors`, padded with -1, and `distance_bits` are int32[m, n_nearest]. `keys`
    is int64[point, n_keys], padded with _EMPTY_KEY.
    """
    start, stop = bounds
    for index in range(len(members)):
        upcoming = members[min(index + _PREFETCH_MEMBERS, len(members) - 1)]
        if start <= upcoming < stop:
            simd.prefetch_row(keys, upcoming)
        if not start <= members[index] < stop:
            continue
        point_keys = keys[np.uint64(members[index])]
        for rank in range(neighbors.shape[1]):
            key = as_int(distance_bits[index, rank]) << _INDEX_BITS | as_int(neighbors[index, rank])
            if key < 0 or key >= point_keys[len(point_keys) - 1]:
                break
            _insert_key(point_keys, key)


@kernel
def _insert_reverse_keys(
    source_keys: Array, first_source: int, first_center: int, stride: int, neighborhoods: Array
) -> None:
    """Insert each source into the neighborhoods of those of its candidates that are centers.

    Row `i` of `source_keys` belongs to point `first_source + i`, and that of `neighborhoods` to point
    `first_center + i * stride`. Both are int64, with sorted rows that are padded with _EMPTY_KEY.
    """
    shift = simd.count_trailing_zeros(stride)
    for source in range(len(source_keys)):
        for key in source_keys[source]:
            target = key & _INDEX_MASK
            offset = target - first_center
            if (offset & (stride - 1) == 0) & (offset >> shift >= 0) & (offset >> shift < len(neighborhoods)):
                neighborhood = neighborhoods[np.uint64(offset >> shift)]
                reverse_key = key - target + first_source + source
                if reverse_key < neighborhood[len(neighborhood) - 1]:
                    _insert_key(neighborhood, reverse_key)


@inline
def _insert_key(sorted_keys: Array, key: int) -> None:
    """Insert `key` unless it is present, and drop the largest key."""
    is_present = False
    for offset in range(0, len(sorted_keys), _KEY_LANES):
        is_present |= simd.to_bitmask(simd.load(sorted_keys, offset, _KEY_LANES) == key) != 0
    if is_present:
        return
    previous_key = 0
    for offset in range(0, len(sorted_keys), _KEY_LANES):
        block = simd.load(sorted_keys, offset, _KEY_LANES)
        shifted = simd.shift_in(previous_key, block)
        previous_key = sorted_keys[np.uint64(offset + _KEY_LANES - 1)]
        simd.store(sorted_keys, offset, simd.maximum(shifted, simd.minimum(block, key)))
