"""Traversal of the top levels of trees by many dense rows. All the splits must have numeric thresholds.

The top levels are first copied into heap order, in which the children of index i are 2i and 2i + 1.
Descending a level then decodes no child offset, and takes less than half the time that it does in
`trees.traversal.interleaved`, which traverses the remaining levels.
"""

from typing import NamedTuple

import numpy as np

from fastneighbors.core.arrays import Array
from fastneighbors.core.jit.decorators import inline, kernel
from trees.model.nodes import MISSING_GOES_RIGHT, get_child_offset, get_split_column
from trees.traversal.interleaved import TraversalData

MIN_TOP_LEVEL_ROWS = 256  # Smaller batches go directly to the interleaved kernel.

_MAX_LEVELS = 12  # This keeps the heap close to the size of the L1 cache.
_MIN_ROWS_PER_HEAP_ENTRY = 4  # This amortizes the copy.
_BATCH_ROWS = 32  # This many rows descend together, so that their loads overlap.


class _TopLevels(NamedTuple):
    """The top n levels of one tree, by heap index from 1. Entries below a leaf repeat its parent's split."""

    thresholds: Array  # float64[2 ** n]
    columns: Array  # uint32[2 ** n]
    missing_goes_right: Array  # bool[2 ** n]
    node_indices: Array  # int64[2 ** (n + 1)], which includes the level below the last.
    row_offsets: Array  # uint64[_BATCH_ROWS] of scratch: the start of each row of a batch in the values.


def traverse_top_levels(data: TraversalData, roots: Array, max_depth: int, rows: Array) -> tuple[Array, bool]:
    """Return the node that each of `rows` reaches in each tree, and whether these are leaf indices instead.

    The result is uint64[len(roots) * len(rows)], in tree-major order.
    """
    max_amortized_levels = (len(rows) // _MIN_ROWS_PER_HEAP_ENTRY).bit_length() - 1
    n_levels = max(1, min(max_depth, _MAX_LEVELS, max_amortized_levels))
    covers_tree = n_levels >= max_depth
    heap_size = 1 << n_levels
    top_levels = _TopLevels(
        thresholds=np.empty(heap_size),
        columns=np.empty(heap_size, np.uint32),
        missing_goes_right=np.empty(heap_size, bool),
        node_indices=np.empty(2 * heap_size, np.int64),
        row_offsets=np.empty(_BATCH_ROWS, np.uint64),
    )
    result = np.empty(len(roots) * len(rows), np.uint64)
    _traverse_heaps(data, roots, rows, n_levels, covers_tree, top_levels, result)
    return result, covers_tree


@kernel
def _traverse_heaps(
    data: TraversalData,
    roots: Array,
    rows: Array,
    n_levels: int,
    covers_tree: bool,
    top_levels: _TopLevels,
    result: Array,
) -> None:
    """Fill `result`, uint64[n_trees * n_rows]. `roots` is int64[n_trees], and `rows` is uint32[n_rows]."""
    row_stride = np.uint64(data.row_stride)
    for tree in range(len(roots)):
        _copy_top_levels(data, roots[tree], covers_tree, top_levels)
        for start in range(0, len(rows), _BATCH_ROWS):
            batch = rows[start : start + _BATCH_ROWS]
            # This part of `result` holds heap indices until the last loop replaces them.
            indices = result[tree * len(rows) + start :][: len(batch)]
            for i in range(len(batch)):
                indices[i] = 1
                top_levels.row_offsets[i] = batch[i] * row_stride
            for _ in range(n_levels):
                for i in range(len(batch)):
                    heap_index = indices[i]
                    value = data.values[top_levels.row_offsets[i] + top_levels.columns[heap_index]]
                    goes_right = value > top_levels.thresholds[heap_index]
                    if data.has_missing:
                        goes_right |= (value != value) & top_levels.missing_goes_right[heap_index]
                    indices[i] = heap_index + heap_index + np.uint64(goes_right)  # `2 *` would be signed.
            for i in range(len(batch)):
                indices[i] = top_levels.node_indices[indices[i]]


@inline
def _copy_top_levels(data: TraversalData, root: int, covers_tree: bool, top_levels: _TopLevels) -> None:
    """Fill `top_levels` from one tree. With `covers_tree`, the level below the last gets leaf indices."""
    heap_size = len(top_levels.columns)
    top_levels.node_indices[1] = root
    for heap_index in range(1, heap_size):
        node = top_levels.node_indices[heap_index]
        payload = data.flat_nodes[np.uint64(2 * node)]
        header = data.flat_nodes[np.uint64(2 * node + 1)]
        top_levels.thresholds[heap_index] = np.int64(payload).view(np.float64)
        top_levels.columns[heap_index] = get_split_column(header, data.child_offset_bits)
        top_levels.missing_goes_right[heap_index] = header & MISSING_GOES_RIGHT
        has_leaf_children = covers_tree & (2 * heap_index >= heap_size)
        for child in range(2):  # `-child` is LEFT and then RIGHT.
            offset = child if has_leaf_children else get_child_offset(-child, header, data.child_offset_bits)
            top_levels.node_indices[2 * heap_index + child] = node + offset
