"""Collects candidate links in bounded memory, and prunes them to a diverse set for each node.

A node takes its nearest candidate as a link, drops the candidates that this link occludes, and repeats
(Subramanya et al., "DiskANN", 2019). It does so whenever its list is full, and once at the end.
Each thread owns a range of nodes and reads all edges in order, so the result needs no lock and does not
depend on the number of threads.
"""

from typing import NamedTuple

import numpy as np

from fastneighbors.backends.partitioning.points import PAIR_LANES, Points
from fastneighbors.core import simd
from fastneighbors.core.arrays import Array, allocate_aligned, make_balanced_chunks, make_chunks
from fastneighbors.core.jit.decorators import as_int, inline, kernel, noinline
from fastneighbors.core.parallel.pool import Job, TaskGenerator
from fastneighbors.core.simd.permute import PERMUTE_LANES, compress_store

# A link occludes a candidate that is this many times nearer to it than to the node, in squared distance.
OCCLUSION_RATIO = 1.1

_LIST_LANES = 16
_MIN_CANDIDATES = 32  # that fit in a list besides the links
_PAIRS_PER_YIELD = 1 << 22  # edges x pairs of columns
_MAX_EDGES_PER_YIELD = 1 << 15
_PAIRS_PER_TASK = 1 << 17  # nodes x pairs of columns
_PREFETCH_EDGES = 12
# A key is the bits of a squared distance as a float32, with a slot of `_Scratch.others` in the lowest bits.
_SLOT_MASK = 2**9 - 1
_MAX_KEY = 2**31 - 1


class LinkLists(NamedTuple):
    """One layer under construction."""

    points: Points
    max_degree: int
    # int32[node, multiple of _LIST_LANES]: distinct links, then candidates, then the node itself as padding
    slots: Array
    has_candidates: Array  # bool[node]
    # bool[node]. These occlude nothing, so the graph has no hole when calibration hides one of them.
    is_held_out: Array

    @classmethod
    def allocate_lists(cls, points: Points, max_degree: int, is_held_out: Array) -> LinkLists:
        n_nodes = len(points.pairs)
        return cls(
            points=points,
            max_degree=max_degree,
            slots=allocate_empty_links(n_nodes, count_list_slots(max_degree)),
            has_candidates=np.zeros(n_nodes, bool),
            is_held_out=is_held_out,
        )

    @property
    def links(self) -> Array:
        """A view, int32[node, max_degree], that is valid after `prune_candidates`."""
        return self.slots[:, : self.max_degree]


class _Scratch(NamedTuple):
    """Each array holds the links and candidates of one node, and PERMUTE_LANES more entries."""

    others: Array  # int32[slot]: nodes
    keys: Array  # int32: of the slots that are neither chosen nor occluded
    distances: Array  # float32: squared, from one node to the node of each key


def count_list_slots(max_degree: int) -> int:
    return max_degree + -max_degree % _LIST_LANES + _MIN_CANDIDATES


def allocate_empty_links(n_nodes: int, max_degree: int) -> Array:
    links = allocate_aligned((n_nodes, max_degree), np.int32)
    links[:] = np.arange(n_nodes, dtype=np.int32)[:, None]
    return links


def add_edges(lists: LinkLists, sources: Array, targets: Array, job: Job) -> None:
    """Make `sources[i]` and each of `targets[i]` candidates of each other. A target of -1 is skipped."""
    max_edges = min(_PAIRS_PER_YIELD // lists.points.n_pairs, _MAX_EDGES_PER_YIELD)
    chunks = make_chunks(len(sources), max_edges // targets.shape[1])

    def add_owned_edges(nodes: slice) -> TaskGenerator:
        edges = np.zeros(2 * max(max_edges, targets.shape[1]) + _PREFETCH_EDGES, np.int64)
        scratch = _allocate_scratch(lists)
        for chunk in chunks:
            _add_edges(lists, sources[chunk], targets[chunk], nodes.start, nodes.stop, edges, scratch)
            yield 0

    job.run(add_owned_edges, make_balanced_chunks(len(lists.links), len(lists.links), job.n_threads))


def prune_candidates(lists: LinkLists, job: Job) -> None:
    """Merge all remaining candidates into the links."""
    job.run(
        lambda nodes: _prune_nodes(lists, nodes.start, nodes.stop, _allocate_scratch(lists)),
        make_chunks(len(lists.links), _PAIRS_PER_TASK // lists.points.pairs.shape[1]),
    )


def _allocate_scratch(lists: LinkLists) -> _Scratch:
    others, keys = np.zeros((2, lists.slots.shape[1] + PERMUTE_LANES), np.int32)
    return _Scratch(others=others, keys=keys, distances=np.zeros(len(keys), np.float32))


@kernel
def _add_edges(
    lists: LinkLists, sources: Array, targets: Array, start: int, stop: int, edges: Array, scratch: _Scratch
) -> None:
    """Update nodes `start` to `stop` from int32[i] `sources` and int32[i, j] `targets`.

    `edges` is int64[2 * targets.size + _PREFETCH_EDGES] scratch, for `node << 32 | candidate`.
    """
    n_edges = 0
    for i in range(len(sources)):
        source = as_int(sources[i])
        for target in targets[i]:
            is_valid = (target >= 0) & (target != source)
            edges[np.uint64(n_edges)] = source << 32 | target
            n_edges += is_valid & (start <= source) & (source < stop)
            edges[np.uint64(n_edges)] = as_int(target) << 32 | source
            n_edges += is_valid & (start <= target) & (target < stop)
    lanes = simd.lane_indices(np.int32, _LIST_LANES)
    for i in range(n_edges):
        simd.prefetch_row(lists.slots, edges[i + _PREFETCH_EDGES] >> 32)
        node = edges[i] >> 32
        candidate = np.int32(edges[i])
        n_earlier_slots = 0  # that hold other nodes
        for offset in range(0, lists.slots.shape[1], _LIST_LANES):
            others = simd.load(lists.slots, (node, offset), _LIST_LANES)
            matches = simd.to_bitmask((others == candidate) | (others == node)) | 1 << _LIST_LANES
            n_earlier_slots += simd.count_trailing_zeros(matches) * (n_earlier_slots == offset)
            # A store of all lanes has an address that is known early, so later loads need not wait for it.
            simd.store(
                lists.slots, (node, offset), simd.where(lanes == n_earlier_slots - offset, candidate, others)
            )
        lists.has_candidates[np.uint64(node)] = True
        if n_earlier_slots == lists.slots.shape[1] - 1:
            _prune_node(lists, node, scratch)


@kernel
def _prune_nodes(lists: LinkLists, start: int, stop: int, scratch: _Scratch) -> None:
    for node in range(start, stop):
        if lists.has_candidates[node]:
            _prune_node(lists, node, scratch)


@noinline
def _prune_node(lists: LinkLists, node: int, scratch: _Scratch) -> None:
    """Choose the links of `node` from its links and candidates, nearest first, and clear the candidates."""
    n_keys = 0
    for other in lists.slots[node]:
        if other == node:
            break
        simd.prefetch_row(lists.points.pairs, other)
        scratch.others[np.uint64(n_keys)] = other
        scratch.keys[np.uint64(n_keys)] = n_keys
        n_keys += 1
    lists.slots[node] = node
    lists.has_candidates[node] = False
    _compute_distances(lists.points, node, scratch, n_keys)
    min_key = _MAX_KEY
    for slot in range(n_keys):
        key = as_int(np.float32(scratch.distances[slot]).view(np.int32)) & ~_SLOT_MASK | slot
        scratch.keys[slot] = key
        min_key = min(min_key, key)
    for degree in range(lists.max_degree):
        if not n_keys:
            break
        link = scratch.others[min_key & _SLOT_MASK]
        lists.slots[node, degree] = link
        if lists.is_held_out[link]:
            for i in range(n_keys):
                scratch.distances[i] = 0 if _get_other(scratch, i) == link else np.inf
        else:
            _compute_distances(lists.points, link, scratch, n_keys)
        n_keys, min_key = _drop_occluded_keys(scratch, n_keys)


@inline
def _get_other(scratch: _Scratch, index: int) -> np.uint64:
    return np.uint64(scratch.others[np.uint64(scratch.keys[np.uint64(index)] & _SLOT_MASK)])


@inline
def _compute_distances(points: Points, node: int, scratch: _Scratch, n_keys: int) -> None:
    """Fill `scratch.distances` four at a time. A stale key past `n_keys` still refers to some node."""
    for start in range(0, n_keys, 4):
        other_0 = _get_other(scratch, start)
        other_1 = _get_other(scratch, start + 1)
        other_2 = _get_other(scratch, start + 2)
        other_3 = _get_other(scratch, start + 3)
        sums_0 = sums_1 = sums_2 = sums_3 = simd.splat(np.int32(0), PAIR_LANES)
        offset = 0
        while offset < points.pairs.shape[1]:
            pairs = simd.load(points.pairs, (node, offset), PAIR_LANES)
            sums_0 += _square_differences(pairs, points, other_0, offset)
            sums_1 += _square_differences(pairs, points, other_1, offset)
            sums_2 += _square_differences(pairs, points, other_2, offset)
            sums_3 += _square_differences(pairs, points, other_3, offset)
            offset += PAIR_LANES
        scratch.distances[np.uint64(start)] = simd.reduce_sum(sums_0)
        scratch.distances[np.uint64(start + 1)] = simd.reduce_sum(sums_1)
        scratch.distances[np.uint64(start + 2)] = simd.reduce_sum(sums_2)
        scratch.distances[np.uint64(start + 3)] = simd.reduce_sum(sums_3)


@inline
def _square_differences(pairs: simd.Vector, points: Points, other: np.uint64, offset: int) -> simd.Vector:
    other_values = simd.reinterpret(simd.load(points.pairs, (other, offset), PAIR_LANES), np.int16)
    differences = simd.reinterpret(simd.reinterpret(pairs, np.int16) - other_values, np.int32)
    return simd.dot_int16_pairs(differences, differences)


@inline
def _drop_occluded_keys(scratch: _Scratch, n_keys: int) -> tuple[int, int]:
    """Return the number of keys that remain, and their minimum. A link occludes itself."""
    n_kept = 0
    min_keys = simd.splat(np.int32(_MAX_KEY), PERMUTE_LANES)
    for offset in range(0, n_keys, PERMUTE_LANES):
        keys = simd.load(scratch.keys, offset, PERMUTE_LANES)
        limits = simd.load(scratch.distances, offset, PERMUTE_LANES) * OCCLUSION_RATIO
        is_used = simd.lane_indices(np.int32, PERMUTE_LANES) < n_keys - offset
        is_kept = is_used & (keys < simd.reinterpret(limits, np.int32))
        min_keys = simd.minimum(min_keys, simd.where(is_kept, keys, _MAX_KEY))
        n_kept = compress_store(scratch.keys, n_kept, keys, simd.to_bitmask(is_kept))
    return n_kept, as_int(simd.reduce_min(min_keys))
