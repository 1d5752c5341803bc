"""Finds the leaves that a block of rows reach in one tree, unpermuted and with each column group permuted.

A permuted row takes the values of one group of columns from a source row. It follows the original row's path
down to the first split on that group which sends the source row the other way. From there on it is a
*divergent path*. So each original path is traversed once, with the source values of all repeats in one SIMD
vector, and only divergent paths need a traversal of their own.

Rows and divergent paths descend the tree depth-first, as lists that each node partitions. That costs about
half as much for each node as `trees.traversal.interleaved`, which finishes the lists that have become too
short for a loop to pay off.

The values of a column are stored as `PERMUTE_LANES` source values for each row, one lane for each repeat,
followed by the original value of each row. A divergent path is one int32:

    bits 19 to 30   its group
    bits 0 to 18    the index of its source value, row * PERMUTE_LANES + repeat
"""

from typing import Any, NamedTuple

import numpy as np

from fastneighbors.core import simd
from fastneighbors.core.arrays import Array
from fastneighbors.core.jit.decorators import as_int, implements, inline, kernel
from fastneighbors.core.simd import Vector
from fastneighbors.core.simd.permute import PERMUTE_LANES, compress_store, gather
from trees.model.fitted_tree import FittedTree
from trees.model.nodes import (
    LEFT,
    RIGHT,
    SPLIT_BY_CATEGORY_ENCODING,
    SPLIT_BY_CATEGORY_SET,
    evaluate_split,
    evaluate_split_lanes,
    get_child_offset,
    get_split_column,
)
from trees.traversal import interleaved
from trees.traversal.interleaved import SLOT_GROUP, SLOT_PERMUTED_OFFSET, SLOT_ROW_OFFSET, TraversalData

_REPEAT_BITS = PERMUTE_LANES.bit_length() - 1
_SOURCE_INDEX_BITS = 19
_SOURCE_INDEX_MASK = (1 << _SOURCE_INDEX_BITS) - 1
MAX_BLOCK_ROWS = 1 << (_SOURCE_INDEX_BITS - _REPEAT_BITS)
MAX_GROUPS = (1 << (31 - _SOURCE_INDEX_BITS)) - 1  # One more value denotes columns that are in no group.

# With fewer paths, a mispredicted loop exit at each node costs more than the interleaved traversal does.
_MIN_PARTITIONED_PATHS = 8

# The fields of a row of `_TraversalScratch.pending`. A `_ListRange` takes four elements.
_PENDING_PARENT = 0
_PENDING_ROW_RANGE = 1
_PENDING_PATH_RANGE = 5
_PENDING_FIELD_COUNT = 9


class BlockLayout(NamedTuple):
    """The dimensions of one block, and the groups that it permutes."""

    column_groups: Array  # int64[n_columns], each column's group, or `n_groups` if it is in none.
    n_groups: int  # At most `MAX_GROUPS`.
    n_repeats: int  # At most `PERMUTE_LANES`.
    n_rows: int  # At most `MAX_BLOCK_ROWS`.


class PathList(NamedTuple):
    """Rows or divergent paths, and how far each has descended."""

    items: Array  # int32[n_items], row indices or packed divergent paths.
    nodes: Array  # int32[n_items], the index of each one's leaf, or of a split while it is unfinished.


class _ListRange(NamedTuple):
    """The position of a node's list in a buffer of two stacks, and where its children's lists will start.

    Left children are stacked in the first half of the buffer, and right children in the second. The list that
    is being partitioned is the top of its stack, so one child overwrites it behind the read position.
    """

    start: int  # The index of the first item.
    stop: int  # The index after the last item.
    left_start: int  # The top of the left stack, without this list.
    right_start: int  # The top of the right stack, without this list.


class _Split(NamedTuple):
    """The node that is being partitioned."""

    payload: int  # Its threshold or categories, as in `trees.model.nodes`.
    header: int  # Its children, column and flags.
    category_encodings: Array | None  # int32, the tree's table of target encodings.
    values: Array  # The block's values, starting with those of the split's column.
    original_offset: int  # The index in `values` of the first row's original value.
    group: int  # The group of the split's column.


class _TraversalScratch(NamedTuple):
    """Buffers for one tree. Every list is padded by `PERMUTE_LANES` elements, for whole-vector stores."""

    row_stacks: Array  # int32[2 * (n_rows + PERMUTE_LANES)]. See `_ListRange`.
    path_stacks: Array  # int32[2 * path_capacity]. See `_ListRange`.
    pending: Array  # int64[max_depth + 1, _PENDING_FIELD_COUNT], the right children that are not yet visited.
    undiverged_repeats: Array  # uint8[n_groups + 1, n_rows], a bit for each repeat still on the row's path.
    lane_values: Array  # [PERMUTE_LANES] in the dtype of the values, to read a vector lane by lane.
    finished_rows: PathList  # The rows and their leaves.
    finished_paths: PathList  # The divergent paths that have reached a leaf.
    deferred_paths: PathList  # The divergent paths that are left to the interleaved traversal.


class _DeferredPaths(NamedTuple):
    """The input type that selects this module's implementations in the interleaved traversal."""

    paths: PathList  # The paths, and the splits at which they continue.
    layout: BlockLayout  # The layout of their block.


class PermutedBlock:
    """The rows `chunk` of `matrix`, with the rows that supply their permuted values.

    `source_rows` is uint32[n_repeats, n_rows], with indices into the whole `matrix`.
    """

    def __init__(
        self, matrix: Array, chunk: slice, source_rows: Array, layout: BlockLayout, max_depth: int
    ) -> None:
        self.layout = layout
        n_rows = layout.n_rows
        original_offset = PERMUTE_LANES * n_rows
        self._values = np.zeros((matrix.shape[1], original_offset + n_rows), matrix.dtype)
        for repeat, repeat_rows in enumerate(source_rows):
            self._values[:, repeat:original_offset:PERMUTE_LANES] = matrix[repeat_rows].T
        self._values[:, original_offset:] = matrix[chunk].T
        self._has_missing = bool(np.isnan(self._values.min()))

        # Each (row, repeat) diverges at most once for each group, and at most once at each depth.
        path_capacity = source_rows.size * min(layout.n_groups, max_depth) + PERMUTE_LANES
        row_capacity = n_rows + PERMUTE_LANES
        self._scratch = _TraversalScratch(
            row_stacks=np.empty(2 * row_capacity, np.int32),
            path_stacks=np.empty(2 * path_capacity, np.int32),
            pending=np.empty((max_depth + 1, _PENDING_FIELD_COUNT), np.int64),
            undiverged_repeats=np.zeros((layout.n_groups + 1, n_rows), np.uint8),
            lane_values=np.empty(PERMUTE_LANES, matrix.dtype),
            finished_rows=_allocate_path_list(row_capacity),
            finished_paths=_allocate_path_list(path_capacity),
            deferred_paths=_allocate_path_list(path_capacity),
        )

    def traverse_tree(
        self, tree: FittedTree, child_offset_bits: int, rows: Array
    ) -> tuple[PathList, list[PathList]]:
        """Return the leaves of `rows`, in any order, and lists with the leaves of their divergent paths.

        The results are views of scratch buffers, which the next call overwrites.
        """
        scratch = self._scratch
        data = interleaved.make_traversal_data(tree.nodes, child_offset_bits, self._values, self._has_missing)
        scratch.row_stacks[: len(rows)] = rows
        # The last row is for columns in no group. It stays 0, so their splits start no divergent path.
        scratch.undiverged_repeats[:-1] = (1 << self.layout.n_repeats) - 1
        n_finished, n_deferred = _traverse_lists(
            data, tree.category_encodings, tree.root, self.layout, len(rows), scratch
        )
        deferred_paths = _truncate_path_list(scratch.deferred_paths, n_deferred)
        deferred_paths.nodes[:] = interleaved.run_traversals(
            _DeferredPaths(paths=deferred_paths, layout=self.layout),
            1,
            n_deferred,
            data,
            tree.category_encodings,
        )
        finished_paths = _truncate_path_list(scratch.finished_paths, n_finished)
        return _truncate_path_list(scratch.finished_rows, len(rows)), [finished_paths, deferred_paths]


def _allocate_path_list(capacity: int) -> PathList:
    items, nodes = np.empty((2, capacity), np.int32)
    return PathList(items=items, nodes=nodes)


def _truncate_path_list(paths: PathList, length: int) -> PathList:
    return PathList(items=paths.items[:length], nodes=paths.nodes[:length])


@inline
def unpack_path(path: Any) -> tuple[Any, Any, Any]:
    """Return the group, the row and the repeat of a divergent path, or of a vector of them."""
    group = path >> _SOURCE_INDEX_BITS
    row = (path & _SOURCE_INDEX_MASK) >> _REPEAT_BITS
    repeat = path & (PERMUTE_LANES - 1)
    return group, row, repeat


@kernel
def _traverse_lists(
    data: TraversalData,
    category_encodings: Array | None,
    root: int,
    layout: BlockLayout,
    n_rows: int,
    scratch: _TraversalScratch,
) -> tuple[int, int]:
    """Traverse the tree with the first `n_rows` of `scratch.row_stacks`, and fill the three lists.

    Return the lengths of `scratch.finished_paths` and `scratch.deferred_paths`.
    """
    row_range = _ListRange(start=0, stop=n_rows, left_start=0, right_start=len(scratch.row_stacks) // 2)
    path_range = _ListRange(start=0, stop=0, left_start=0, right_start=len(scratch.path_stacks) // 2)
    node = root
    child_offset = 1  # The offset that led to `node`. 0 means that `side` of `node` is a leaf.
    side = LEFT
    n_pending = 0
    n_finished_rows = 0
    n_finished = 0
    n_deferred = 0
    while True:
        if not child_offset:
            leaf = node - side
            n_finished_rows = _append_range(
                scratch.row_stacks, row_range, leaf, scratch.finished_rows, n_finished_rows
            )
            n_finished = _append_range(
                scratch.path_stacks, path_range, leaf, scratch.finished_paths, n_finished
            )
        elif (
            row_range.start == row_range.stop and path_range.stop - path_range.start < _MIN_PARTITIONED_PATHS
        ):
            n_deferred = _append_range(
                scratch.path_stacks, path_range, node, scratch.deferred_paths, n_deferred
            )
        else:
            # Partition the lists, push the right child, and continue with the left child.
            row_stops, path_stops = _partition_node(
                data, category_encodings, node, layout, scratch, row_range, path_range
            )
            entry = scratch.pending[np.uint64(n_pending)]
            row_range = _split_range(row_range, row_stops, entry[_PENDING_ROW_RANGE:])
            path_range = _split_range(path_range, path_stops, entry[_PENDING_PATH_RANGE:])
            entry[_PENDING_PARENT] = node
            n_pending += 1
            side = LEFT
            child_offset = get_child_offset(
                side, data.flat_nodes[np.uint64(2 * node + 1)], data.child_offset_bits
            )
            node += child_offset
            continue

        if not n_pending:
            return n_finished, n_deferred
        n_pending -= 1
        entry = scratch.pending[np.uint64(n_pending)]
        row_range = _load_range(entry[_PENDING_ROW_RANGE:])
        path_range = _load_range(entry[_PENDING_PATH_RANGE:])
        parent = entry[_PENDING_PARENT]
        side = RIGHT
        child_offset = get_child_offset(
            side, data.flat_nodes[np.uint64(2 * parent + 1)], data.child_offset_bits
        )
        node = parent + child_offset


@inline
def _split_range(parent: _ListRange, child_stops: tuple[int, int], right_fields: Array) -> _ListRange:
    """Return the left child's range, and write the right child's to `right_fields`, int64[>= 4]."""
    left_stop, right_stop = child_stops
    right_fields[0] = parent.right_start
    right_fields[1] = right_stop
    right_fields[2] = parent.left_start
    right_fields[3] = parent.right_start
    return _ListRange(
        start=parent.left_start, stop=left_stop, left_start=parent.left_start, right_start=right_stop
    )


@inline
def _load_range(fields: Array) -> _ListRange:
    """Return the range that `_split_range` wrote to `fields`."""
    return _ListRange(start=fields[0], stop=fields[1], left_start=fields[2], right_start=fields[3])


@inline
def _append_range(stacks: Array, source: _ListRange, node: int, destination: PathList, length: int) -> int:
    """Append the items of `source`, which have reached `node`, to `destination`. Return its new length."""
    # Always copying at least one vector avoids a branch on empty lists.
    for offset in range(0, max(source.stop - source.start, 1), PERMUTE_LANES):
        simd.store(
            destination.items, length + offset, simd.load(stacks, source.start + offset, PERMUTE_LANES)
        )
        simd.store(destination.nodes, length + offset, simd.splat(np.int32(node), PERMUTE_LANES))
    return length + source.stop - source.start


@inline
def _partition_node(
    data: TraversalData,
    category_encodings: Array | None,
    node: int,
    layout: BlockLayout,
    scratch: _TraversalScratch,
    row_range: _ListRange,
    path_range: _ListRange,
) -> tuple[tuple[int, int], tuple[int, int]]:
    """Partition both lists of `node`. Return the children's (left, right) stops for rows, and for paths."""
    payload = data.flat_nodes[np.uint64(2 * node)]
    header = data.flat_nodes[np.uint64(2 * node + 1)]
    column = get_split_column(header, data.child_offset_bits)
    split = _Split(
        payload=payload,
        header=header,
        category_encodings=category_encodings,
        values=data.values[column * data.row_stride :],
        original_offset=PERMUTE_LANES * layout.n_rows,
        group=layout.column_groups[column],
    )
    path_stops = _partition_paths(split, scratch, path_range)
    return _partition_rows(split, data.has_missing, scratch, row_range, path_stops)


@inline
def _compute_right_mask(split: _Split, values: Vector, lane_values: Array) -> int:
    """Return a bit for each lane of `values` that goes right. `lane_values` is scratch for one vector."""
    if not split.header & (SPLIT_BY_CATEGORY_SET | SPLIT_BY_CATEGORY_ENCODING):
        return evaluate_split_lanes(split.payload, split.header, values)
    simd.store(lane_values, 0, values)
    right_mask = 0
    for lane in range(PERMUTE_LANES):
        side = evaluate_split(
            split.payload, split.header, lane_values[lane], split.category_encodings, 0, False
        )
        right_mask |= side & (1 << lane)
    return right_mask


@inline
def _partition_paths(split: _Split, scratch: _TraversalScratch, path_range: _ListRange) -> tuple[int, int]:
    """Partition the divergent paths that enter the node. Return the stops of the left and right lists."""
    left_stop = path_range.left_start
    right_stop = path_range.right_start
    for offset in range(path_range.start, path_range.stop, PERMUTE_LANES):
        is_valid = simd.lane_indices(np.int32, PERMUTE_LANES) < path_range.stop - offset
        paths = simd.where(is_valid, simd.load(scratch.path_stacks, offset, PERMUTE_LANES), 0)
        groups, rows, _ = unpack_path(paths)
        # A path reads the source row's value if the column is in its group, and otherwise the original one.
        indices = simd.where(groups == split.group, paths & _SOURCE_INDEX_MASK, rows + split.original_offset)
        right_mask = _compute_right_mask(split, gather(split.values, indices), scratch.lane_values)
        valid_mask = simd.to_bitmask(is_valid)
        left_stop = compress_store(scratch.path_stacks, left_stop, paths, valid_mask & ~right_mask)
        right_stop = compress_store(scratch.path_stacks, right_stop, paths, valid_mask & right_mask)
    return left_stop, right_stop


@inline
def _partition_rows(
    split: _Split,
    has_missing: bool,
    scratch: _TraversalScratch,
    row_range: _ListRange,
    path_stops: tuple[int, int],
) -> tuple[tuple[int, int], tuple[int, int]]:
    """Partition the rows, and append a divergent path for each repeat that first leaves its row's path here.

    Return the (left, right) stops of the row lists, and the updated `path_stops`.
    """
    left_stop = row_range.left_start
    right_stop = row_range.right_start
    left_path_stop, right_path_stop = path_stops
    undiverged_repeats = scratch.undiverged_repeats[np.uint64(split.group)]
    for offset in range(row_range.start, row_range.stop):
        row = scratch.row_stacks[np.uint64(offset)]
        value = split.values[np.uint64(split.original_offset + row)]
        side = evaluate_split(split.payload, split.header, value, split.category_encodings, 0, has_missing)
        # Write to both lists and extend only one, without a branch: LEFT is 0 and RIGHT is -1.
        scratch.row_stacks[np.uint64(left_stop)] = row
        scratch.row_stacks[np.uint64(right_stop)] = row
        left_stop += 1 + side
        right_stop -= side

        source_values = simd.load(split.values, PERMUTE_LANES * row, PERMUTE_LANES)
        right_mask = _compute_right_mask(split, source_values, scratch.lane_values)
        diverging_mask = (right_mask ^ side) & undiverged_repeats[np.uint64(row)]
        undiverged_repeats[np.uint64(row)] ^= diverging_mask
        first_path = (split.group << _SOURCE_INDEX_BITS) | (PERMUTE_LANES * row)
        paths = simd.lane_indices(np.int32, PERMUTE_LANES) + first_path
        opposite_stop = simd.select_scalar(side == LEFT, right_path_stop, left_path_stop)
        compress_store(scratch.path_stacks, opposite_stop, paths, diverging_mask)
        n_diverging = simd.count_set_bits(diverging_mask)
        left_path_stop += n_diverging & side
        right_path_stop += n_diverging & ~side
    return (left_stop, right_stop), (left_path_stop, right_path_stop)


@implements(interleaved.start_traversal, _DeferredPaths)
def _start_deferred_path(
    deferred: _DeferredPaths, data: TraversalData, tree_index: int, path_index: int, pool: Array, slot: int
) -> int:
    """Load a path into `slot` of the int64 `pool`, and return the split at which it continues."""
    group, row, repeat = unpack_path(deferred.paths.items[np.uint64(path_index)])
    pool[SLOT_GROUP + slot] = group
    pool[SLOT_PERMUTED_OFFSET + slot] = PERMUTE_LANES * row + repeat
    pool[SLOT_ROW_OFFSET + slot] = PERMUTE_LANES * deferred.layout.n_rows + row
    return as_int(deferred.paths.nodes[np.uint64(path_index)])


@implements(interleaved.get_value_index, _DeferredPaths)
def _get_deferred_value_index(
    deferred: _DeferredPaths, data: TraversalData, pool: Array, slot: int, column: int
) -> int:
    """Return the index in `data.values` of the value that the path in `slot` has in `column`."""
    is_permuted = deferred.layout.column_groups[np.uint64(column)] == pool[SLOT_GROUP + slot]
    return column * data.row_stride + simd.select_scalar(
        is_permuted, pool[SLOT_PERMUTED_OFFSET + slot], pool[SLOT_ROW_OFFSET + slot]
    )
