"""The traversal kernel, which interleaves many root-to-leaf traversals to hide memory latency.

One traversal, of one row in one tree, is a chain of dependent loads. The kernel therefore keeps a pool of
traversals. Each round advances all of them by one level, without branches, and prefetches their next nodes. A
new traversal takes the slot of each one that finishes. One row in many trees fills the pool as well as many
rows in one tree do.

The caller describes its traversals with a NamedTuple that implements the two dispatch functions below.
"""

from typing import Any, NamedTuple

import numpy as np

from fastneighbors.core import simd
from fastneighbors.core.arrays import Array
from fastneighbors.core.jit.decorators import inline, kernel
from trees.model.nodes import evaluate_split, get_child_offset, get_split_column

_POOL_SIZE = 64  # In slots. A prefetched node arrives within one round, and a set of slots fits in an int64.
_COMPARISON_LANES = 8
_ROUNDS_PER_CHECK = 3  # Between checks for finished traversals, which stay at their last split until then.
_MAX_NODE_VISITS = 2**27  # In one kernel call, which Ctrl-C cannot interrupt.

# The pool is int64[_N_SLOT_FIELDS * _POOL_SIZE]. Field F of a slot is `pool[F + slot]`.
_N_SLOT_FIELDS = 7
_SLOT_NODE = 0 * _POOL_SIZE  # The index of the current node's payload: twice its node index.
_SLOT_PREVIOUS_NODE = 1 * _POOL_SIZE  # _SLOT_NODE before the last round.
_SLOT_RESULT_INDEX = 2 * _POOL_SIZE  # The index of the traversal in the result.
SLOT_ENCODING_OFFSET = 3 * _POOL_SIZE  # The start of the tree's table in `category_encodings`.
# The kernel does not read the other fields. They are state for the dispatch functions.
SLOT_GROUP = 4 * _POOL_SIZE  # For permutation importance, the group of columns that is permuted.
SLOT_ROW_OFFSET = 5 * _POOL_SIZE  # The location of the row's values.
SLOT_PERMUTED_OFFSET = (
    6 * _POOL_SIZE
)  # For permutation importance, the location of the row's permuted values.

type Traversals = tuple[Any, ...]  # A NamedTuple that implements the two dispatch functions.


class TraversalData(NamedTuple):
    """The nodes and the feature values, as flat arrays."""

    flat_nodes: Array  # int64[2 * n_nodes]: the payload and then the header of each node.
    child_offset_bits: int  # The width of a child offset in a node header.
    values: Array  # float32 or float64: a flattened C-order matrix, or the entries of a sparse one.
    row_stride: int  # The length of the last axis of that matrix.
    has_missing: bool  # May be False only if `values` has no NaN.


def start_traversal(
    traversals: Traversals, data: TraversalData, tree: int, index: int, pool: Array, slot: int
) -> int:
    """Initialize `slot` for traversal `index` of `tree`, and return the index of its first node."""
    raise NotImplementedError


def get_value_index(traversals: Traversals, data: TraversalData, pool: Array, slot: int, column: int) -> int:
    """Return the index in `data.values` of the value that the traversal in `slot` has in `column`."""
    raise NotImplementedError


def count_max_traversals(depth: int) -> int:
    """Return the number of traversals of trees with this `depth` that keeps one kernel call short."""
    return _MAX_NODE_VISITS // (depth + 1)


def make_traversal_data(
    nodes: Array, child_offset_bits: int, matrix: Array, has_missing: bool = True
) -> TraversalData:
    """Flatten `nodes` and `matrix` for the kernel."""
    return TraversalData(
        flat_nodes=nodes.reshape(-1),
        child_offset_bits=child_offset_bits,
        values=matrix.reshape(-1),
        row_stride=matrix.shape[-1],
        has_missing=has_missing,
    )


def run_traversals(
    traversals: Traversals,
    n_trees: int,
    n_per_tree: int,
    data: TraversalData,
    category_encodings: Array | None,
) -> Array:
    """Return the leaf index of each traversal, as uint64[n_trees * n_per_tree] in tree-major order."""
    leaf_indices = np.empty(n_trees * n_per_tree, np.uint64)
    pool = np.zeros(_N_SLOT_FIELDS * _POOL_SIZE, np.int64)
    _traverse_interleaved(traversals, n_per_tree, data, category_encodings, pool, leaf_indices)
    return leaf_indices


@kernel
def _traverse_interleaved(
    traversals: Traversals,
    n_per_tree: int,
    data: TraversalData,
    category_encodings: Array | None,
    pool: Array,
    leaf_indices: Array,
) -> None:
    """Fill `leaf_indices`, which is uint64[n_trees * n_per_tree].

    `category_encodings` is the flat int32 tables of the trees, or None. `pool` must be zero. The active slots
    are always the first `n_active`. `free_slots` and `finished_slots` are bit masks.
    """
    n_active = min(_POOL_SIZE, len(leaf_indices))
    n_started = tree = index = 0
    free_slots = _make_slot_mask(n_active)
    while n_active:
        while free_slots and n_started < len(leaf_indices):
            slot = simd.count_trailing_zeros(free_slots)
            free_slots &= free_slots - 1
            node = 2 * start_traversal(traversals, data, tree, index, pool, slot)
            pool[_SLOT_NODE + slot] = node
            simd.prefetch(data.flat_nodes, node)
            pool[_SLOT_RESULT_INDEX + slot] = n_started
            n_started += 1
            index += 1
            if index == n_per_tree:
                tree += 1
                index = 0
        if free_slots:
            n_active = _compact_pool(pool, n_active, free_slots)
        for round_index in range(_ROUNDS_PER_CHECK):
            if round_index == _ROUNDS_PER_CHECK - 1:
                simd.store(pool, _SLOT_PREVIOUS_NODE, simd.load(pool, _SLOT_NODE, _POOL_SIZE))
            # A constant argument compiles a loop without the code for missing values.
            if data.has_missing:
                _advance_slots(traversals, data, category_encodings, pool, n_active, True)
            else:
                _advance_slots(traversals, data, category_encodings, pool, n_active, False)
        free_slots = finished_slots = _find_stationary_slots(pool) & _make_slot_mask(n_active)
        while finished_slots:
            slot = simd.count_trailing_zeros(finished_slots)
            finished_slots &= finished_slots - 1
            _, side = _evaluate_slot(traversals, data, category_encodings, pool, slot, True)
            leaf_indices[np.uint64(pool[_SLOT_RESULT_INDEX + slot])] = (pool[_SLOT_NODE + slot] >> 1) - side


@inline
def _evaluate_slot(
    traversals: Traversals,
    data: TraversalData,
    category_encodings: Array | None,
    pool: Array,
    slot: int,
    has_missing: bool,
) -> tuple[int, int]:
    """Return the header of the current node of `slot`, and the side that its row takes."""
    node = pool[_SLOT_NODE + slot]
    payload = data.flat_nodes[np.uint64(node)]
    header = data.flat_nodes[np.uint64(node + 1)]
    column = get_split_column(header, data.child_offset_bits)
    value = data.values[np.uint64(get_value_index(traversals, data, pool, slot, column))]
    encoding_offset = pool[SLOT_ENCODING_OFFSET + slot]
    return header, evaluate_split(payload, header, value, category_encodings, encoding_offset, has_missing)


@inline
def _advance_slots(
    traversals: Traversals,
    data: TraversalData,
    category_encodings: Array | None,
    pool: Array,
    n_active: int,
    has_missing: bool,
) -> None:
    """Move each active slot to the child that its row selects, unless that child is a leaf."""
    for slot in range(min(n_active, _POOL_SIZE)):
        header, side = _evaluate_slot(traversals, data, category_encodings, pool, slot, has_missing)
        node = pool[_SLOT_NODE + slot] + 2 * get_child_offset(side, header, data.child_offset_bits)
        pool[_SLOT_NODE + slot] = node
        simd.prefetch(data.flat_nodes, node)


@inline
def _make_slot_mask(n_slots: int) -> int:
    """Return the bit mask of the first `n_slots` slots."""
    return (1 << n_slots) - 1 if n_slots < _POOL_SIZE else -1


@inline
def _find_stationary_slots(pool: Array) -> int:
    """Return the bit mask of the slots whose node did not change in the last round."""
    mask = 0
    for first_slot in range(0, _POOL_SIZE, _COMPARISON_LANES):
        nodes = simd.load(pool, _SLOT_NODE + first_slot, _COMPARISON_LANES)
        previous_nodes = simd.load(pool, _SLOT_PREVIOUS_NODE + first_slot, _COMPARISON_LANES)
        mask |= simd.to_bitmask(nodes == previous_nodes) << first_slot
    return mask


@inline
def _compact_pool(pool: Array, n_active: int, free_slots: int) -> int:
    """Move the last traversals into `free_slots`, and return the new number of active slots."""
    while free_slots:
        n_active -= 1
        if not (free_slots >> n_active) & 1:
            slot = simd.count_trailing_zeros(free_slots)
            free_slots &= free_slots - 1
            for field in range(0, len(pool), _POOL_SIZE):
                pool[field + slot] = pool[field + n_active]
        free_slots &= _make_slot_mask(n_active)
    return n_active
