"""Grows one tree, depth first, or best first if the number of leaves is limited.

The tree's rows are partitioned in place, so each node is a range of them. Each split is recorded with the
offset at which it divides its range, and `trees.splitting.split_records` builds the fitted tree from the
records. The kernel returns to Python at short intervals, so that a fit can be interrupted.
"""

from typing import NamedTuple

import numpy as np

from fastneighbors.core import simd
from fastneighbors.core.algorithms.partition import plan_partition_swaps
from fastneighbors.core.algorithms.random import mix_bits
from fastneighbors.core.arrays import Array
from fastneighbors.core.jit.decorators import as_int, inline, simd_kernel
from fastneighbors.core.parallel.pool import TaskGenerator
from trees.criteria import allocate_criterion
from trees.criteria.base import Criterion, summarize_node
from trees.data.parameters import TreeParams
from trees.splitting.context import (
    GAIN_TOLERANCE,
    ROUNDING_GAIN_PER_WEIGHT,
    NodeLocation,
    Record,
    SplitContext,
)
from trees.splitting.monotonic import allocate_monotonic_state, set_child_bounds
from trees.splitting.node_search import NodeSearch, finish_search, search_node
from trees.splitting.plan import allocate_node_search
from trees.splitting.split_encoding import encode_split
from trees.splitting.split_records import SPLIT_RECORD
from trees.splitting.word_cache import swap_cached_rows
from trees.training.preprocessing import TrainingData

_KEYS_PER_YIELD = 10_000_000  # About 0.05 seconds.
_COLUMN_OVERHEAD_KEYS = 16  # The fixed cost of searching one column in one node.

_NODE = np.dtype(
    [
        ("start", np.int64),  # The start of its range of the sample.
        ("end", np.int64),  # The exclusive end of that range.
        ("depth", np.int64),  # 0 for the root.
        ("branch", np.int64),  # See `NodeLocation`.
        ("seed", np.uint64),  # See `NodeLocation`.
    ]
)
_COUNTS = np.dtype(
    [
        ("n_stacked", np.int64),  # The size of `node_stack`.
        ("n_queued", np.int64),  # The size of `split_heap`.
        ("n_splits", np.int64),  # The size of `splits`.
        ("n_leaves", np.int64),  # The leaf count if growth stopped now.
        ("n_finished_rows", np.int64),  # The number of rows in final leaves.
    ]
)


class Sample(NamedTuple):
    """The rows that a tree is grown on, as parallel arrays."""

    rows: Array  # uint32: indices of training rows.
    weights: Array  # float64, positive.
    targets: Array  # float64 values or uint32 class indices. With several outputs, a copy of `rows`.


class _Limits(NamedTuple):
    """The hyperparameters in the units of one tree's sample."""

    max_features: int  # Columns to sample per node.
    max_depth: int  # Nodes at this depth are leaves.
    max_leaves: int  # 0 for no limit, which selects depth-first growth.
    min_split_rows: int  # Smaller nodes are leaves.
    min_leaf_rows: int  # The minimum row count of a child.
    min_leaf_weight: float  # The minimum weight of a child.
    min_gain: float  # Splits with a smaller gain are rejected.
    min_weight: float  # A lower bound on the weight of any row.
    keys_per_yield: int  # The work of one kernel call.


class _GrowthState(NamedTuple):
    """The state that persists between kernel calls."""

    node_stack: Array  # _NODE: the nodes that have not been searched.
    splits: Array  # SPLIT_RECORD: every split that was found, parents first.
    split_nodes: Array  # _NODE: the node of each split. Empty in depth-first growth.
    split_heap: Array  # int64: a max-heap by gain of the splits not yet applied. Empty in depth-first growth.
    counts: Array  # _COUNTS[1]
    swap_pairs: Array  # uint32[n_rows]: scratch for partitioning a node.


class TreeGrower:
    """One thread's scratch memory for growing trees on one data set, one tree at a time."""

    def __init__(self, data: TrainingData, params: TreeParams) -> None:
        self._params = params
        n_rows = len(data.all_row_indices)
        max_splits = self._get_max_splits(n_rows)
        allocated = allocate_criterion(
            params.criterion, data.targets, max(data.n_classes), data.plan.use_sweep
        )
        self._criterion = allocated.criterion
        self._keys_per_yield = _KEYS_PER_YIELD // allocated.key_cost
        monotonic = (
            None if params.monotonic is None else allocate_monotonic_state(params.monotonic, max_splits)
        )
        self.search = allocate_node_search(
            data.plan, data.all_row_indices, params.max_features, allocated, monotonic
        )
        self._targets = data.targets[0] if len(data.targets) == 1 else data.all_row_indices
        self._buffers = self._allocate_sample(0)
        self._state = _GrowthState(
            node_stack=np.empty(n_rows.bit_length() + 2, _NODE),
            splits=np.empty(0, SPLIT_RECORD),
            split_nodes=np.empty(max_splits if params.max_leaves else 0, _NODE),
            split_heap=np.empty(min(n_rows, params.max_leaves), np.int64),
            counts=np.zeros(1, _COUNTS),
            # Sharing this array saves 4 bytes per row and thread. It is safe because a node is partitioned
            # only after its search, when the stack of bin ranges is empty, and no keys are stored in the
            # array.
            swap_pairs=self.search.scratch.stacked_rows,
        )

    @property
    def splits(self) -> Array:
        """The SPLIT_RECORD array of the current tree."""
        return self._state.splits[: self._state.counts[0]["n_splits"]]

    def start_tree(self, seed: int, weights: Array) -> Sample:
        """Start a tree on the rows with positive `weights`. Return its sample, which `grow_tree` reorders."""
        n_rows = int(np.count_nonzero(weights))
        if n_rows >= len(self._buffers.rows):
            capacity = min(n_rows + n_rows // 50, len(weights)) + 1  # Later samples will be about as large.
            self._buffers = self._allocate_sample(capacity)
            self._state = self._state._replace(splits=np.empty(self._get_max_splits(capacity), SPLIT_RECORD))
        self.search.constant_ranges[:] = 0
        self.search.word_cache.sample_range[:] = 0
        n_rows = _initialize_tree(self._targets, weights, np.uint64(seed), self._buffers, self._state)
        return _slice_sample(self._buffers, 0, n_rows)

    def grow_tree(self, sample: Sample, total_weight: float, min_weight: float) -> TaskGenerator:
        """Grow the tree, and yield progress in fractions of it. No row may weigh less than `min_weight`."""
        params = self._params
        limits = _Limits(
            max_features=params.max_features,
            max_depth=params.max_depth,
            max_leaves=params.max_leaves,
            min_split_rows=max(params.min_split_rows, 2 * params.min_leaf_rows),
            min_leaf_rows=params.min_leaf_rows,
            min_leaf_weight=params.min_weight_fraction * total_weight,
            min_gain=params.min_impurity_decrease * total_weight * (1 - GAIN_TOLERANCE),
            min_weight=min_weight,
            keys_per_yield=self._keys_per_yield,
        )
        n_reported = 0
        while n_reported < len(sample.rows):
            n_finished = _grow_nodes(sample, self._criterion, self.search, limits, self._state)
            yield (n_finished - n_reported) / len(sample.rows)
            n_reported = n_finished

    def _get_max_splits(self, n_rows: int) -> int:
        return min(n_rows, 2 * self._params.max_leaves or n_rows)

    def _allocate_sample(self, capacity: int) -> Sample:
        return Sample(
            rows=np.empty(capacity, np.uint32),
            weights=np.empty(capacity),
            targets=np.empty(capacity, self._targets.dtype),
        )


@inline
def _slice_sample(sample: Sample, start: int, end: int) -> Sample:
    return Sample(
        rows=sample.rows[start:end], weights=sample.weights[start:end], targets=sample.targets[start:end]
    )


@simd_kernel
def _initialize_tree(
    targets: Array, weights: Array, seed: np.uint64, sample: Sample, state: _GrowthState
) -> int:
    """Copy the rows with positive weight to `sample`, push the root, and return the number of those rows.

    `targets` and `weights` cover all rows, with the dtypes of `Sample`. `sample` needs one spare row.
    """
    n_rows = 0
    for row in range(len(targets)):
        index = np.uint64(n_rows)
        weight = weights[row]
        sample.rows[index] = row
        sample.weights[index] = weight
        sample.targets[index] = targets[row]
        n_rows += weight > 0
    counts = state.counts[0]
    counts.n_stacked = 0
    counts.n_queued = 0
    counts.n_splits = 0
    counts.n_leaves = 1
    counts.n_finished_rows = 0
    _push_node(state, 0, n_rows, 0, 0, mix_bits(~seed))
    return n_rows


@simd_kernel
def _grow_nodes(
    sample: Sample, criterion: Criterion, search: NodeSearch, limits: _Limits, state: _GrowthState
) -> int:
    """Split nodes for about `limits.keys_per_yield` keys. Return the total number of rows in final leaves."""
    counts = state.counts[0]
    key_budget = limits.keys_per_yield
    while counts.n_stacked and key_budget > 0:
        node = state.node_stack[counts.n_stacked - 1]
        n_rows = node.end - node.start
        node_sample = _slice_sample(sample, node.start, node.end)
        is_split = False
        if (
            n_rows >= limits.min_split_rows
            and node.depth < limits.max_depth
            and counts.n_leaves != limits.max_leaves
        ):
            stats = summarize_node(criterion, node_sample.targets, node_sample.weights, limits.min_weight)
            if not stats.is_pure:
                location = NodeLocation(
                    rows=node_sample.rows, seed=node.seed, branch=node.branch, start=node.start
                )
                context = SplitContext(
                    criterion=criterion,
                    node=stats,
                    weights=node_sample.weights,
                    min_leaf_rows=limits.min_leaf_rows,
                    min_leaf_weight=limits.min_leaf_weight,
                    best=search.best[0],
                )
                if not search_node(search, context, location, limits.max_features, key_budget):
                    break  # The node stays on the stack, and the next call resumes its search.
                key_budget -= (n_rows + _COLUMN_OVERHEAD_KEYS) * search.progress[0].n_sampled
                is_split = _split_node(search, context, location, node_sample, limits.min_gain, state)
        counts.n_stacked -= 1
        if not is_split:
            counts.n_finished_rows += n_rows
        elif limits.max_leaves:
            state.split_nodes[counts.n_splits - 1] = node
            _push_split(state, counts.n_splits - 1)
        else:
            _push_children(state, node, counts.n_splits - 1)
        while counts.n_queued and not counts.n_stacked:
            _resolve_split(state, _pop_best_split(state), counts.n_leaves < limits.max_leaves)
    return counts.n_finished_rows


@inline
def _split_node(
    search: NodeSearch,
    context: SplitContext,
    location: NodeLocation,
    sample: Sample,
    min_gain: float,
    state: _GrowthState,
) -> bool:
    """Record the best split and partition the node's `sample`, or return False if no split qualifies.

    The partition is harmless if best-first growth later discards the split.
    """
    column, codes, keys = finish_search(search, context, location)
    best = context.best
    is_significant = best.gain > ROUNDING_GAIN_PER_WEIGHT * context.node.weight
    gain = best.gain * context.node.gain_scale if is_significant else 0.0
    if column < 0 or gain < min_gain:
        return False
    n_left, n_swaps = plan_partition_swaps(
        keys.keys, len(sample.rows), best.split_key, False, state.swap_pairs
    )
    counts = state.counts[0]
    record = state.splits[counts.n_splits]
    record.payload, record.flags = encode_split(
        search.columns, sample.rows, column, codes, keys, best.split_key, n_left
    )
    record.gain = gain
    record.column = column
    record.parent = (location.branch - 1) >> 1
    record.middle = location.start + n_left
    set_child_bounds(search.monotonic, location.branch, counts.n_splits, column, best.middle_value)
    counts.n_splits += 1
    _swap_rows(sample, state.swap_pairs, n_swaps)
    swap_cached_rows(search.word_cache, location, state.swap_pairs, n_swaps)
    return True


@inline
def _swap_rows(sample: Sample, swap_pairs: Array, n_swaps: int) -> None:
    """Do `apply_swaps` on the three arrays in one loop, whose exit is then mispredicted only once."""
    for swap in range(n_swaps):
        left = swap_pairs[swap]
        right = swap_pairs[np.uint64(n_swaps + swap)]
        sample.rows[left], sample.rows[right] = sample.rows[right], sample.rows[left]
        sample.weights[left], sample.weights[right] = sample.weights[right], sample.weights[left]
        sample.targets[left], sample.targets[right] = sample.targets[right], sample.targets[left]


@inline
def _push_node(state: _GrowthState, start: int, end: int, depth: int, branch: int, seed: np.uint64) -> None:
    node = state.node_stack[state.counts[0].n_stacked]
    node.start = start
    node.end = end
    node.depth = depth
    node.branch = branch
    node.seed = seed
    state.counts[0].n_stacked += 1


@inline
def _push_children(state: _GrowthState, node: Record, split_index: int) -> None:
    # `node` may be the stack entry that the first child overwrites, so its fields are read first.
    start, end = node.start, node.end
    depth = node.depth + 1
    seed = node.seed
    middle = as_int(state.splits[split_index].middle)
    # The smaller child goes on top, which limits the stack to log2(n_rows) entries. Best-first growth stacks
    # only these two, and uses a fixed order, so that its ties do not depend on how rows are repeated.
    is_best_first = len(state.split_heap) > 0
    first_side = as_int(is_best_first or end - middle >= middle - start)
    for side in (first_side, 1 - first_side):
        child_start = simd.select_scalar(side > 0, middle, start)
        child_end = simd.select_scalar(side > 0, end, middle)
        child_seed = mix_bits(seed + np.uint64(1 + side))
        _push_node(state, child_start, child_end, depth, 1 + 2 * split_index + side, child_seed)
    state.counts[0].n_leaves += 1


@inline
def _resolve_split(state: _GrowthState, split_index: int, can_add_leaf: bool) -> None:
    """Apply a queued split, or discard it if the tree has `max_leaves` leaves."""
    node = state.split_nodes[split_index]
    if can_add_leaf:
        _push_children(state, node, split_index)
    else:
        state.splits[split_index].middle = 0
        state.counts[0].n_finished_rows += node.end - node.start


@inline
def _push_split(state: _GrowthState, split_index: int) -> None:
    heap = state.split_heap
    index = state.counts[0].n_queued
    state.counts[0].n_queued += 1
    while index and state.splits[heap[(index - 1) // 2]].gain < state.splits[split_index].gain:
        heap[index] = heap[(index - 1) // 2]
        index = (index - 1) // 2
    heap[index] = split_index


@inline
def _pop_best_split(state: _GrowthState) -> int:
    state.counts[0].n_queued -= 1
    heap = state.split_heap
    splits = state.splits
    last = state.counts[0].n_queued
    best_split = heap[0]
    index = 0
    while 2 * index + 1 < last:
        left = 2 * index + 1
        child = left + (splits[heap[left + 1]].gain > splits[heap[left]].gain)
        if child == last or splits[heap[child]].gain <= splits[heap[last]].gain:
            break
        heap[index] = heap[child]
        index = child
    heap[index] = heap[last]
    return best_split
