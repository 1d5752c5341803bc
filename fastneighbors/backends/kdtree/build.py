"""Construction of the KD-tree: binary splits, grouped into nodes of up to eight children with tight boxes.

Points are stored by column and in tree order. Every subtree is therefore a range of points, a leaf is scanned
with vector loads, and one vector operation bounds the distances to all the children of a node.

The tree is built one depth at a time. Three rounds of binary splits divide a node's range among its children.
A split uses the column with the widest range in a small sample, and a threshold near the sample's median.
Bounding boxes are computed afterward, from the leaves up.
"""

import math
from typing import NamedTuple

import numpy as np

from fastneighbors.core import simd
from fastneighbors.core.algorithms.partition import MASK_LANES, apply_swaps, plan_partition_swaps
from fastneighbors.core.algorithms.random import draw_integer
from fastneighbors.core.algorithms.stored_values import find_narrowest_dtype
from fastneighbors.core.arrays import (
    CACHE_LINE,
    Array,
    allocate_aligned_zeros,
    make_balanced_chunks,
    make_chunks,
)
from fastneighbors.core.data.table import MAX_SQUARABLE, Table
from fastneighbors.core.jit.decorators import as_int, inline, kernel, simd_kernel
from fastneighbors.core.memory import check_memory_request
from fastneighbors.core.parallel.pool import Job, TaskGenerator
from fastneighbors.core.simd import Vector

FANOUT = 8  # The maximum number of children of a node.
START, SIZE, MIN_ID = range(3)  # The fields of a child in `Tree.children`.
_N_CHILD_FIELDS = 3
LOW, HIGH = range(2)  # The bounds of a box in `Tree.boxes`.
MAX_INT32 = 2**31 - 1
# A smaller tree, such as that of a sample, is built in float64, which saves compiling the kernels again.
MIN_FLOAT32_BUILD_VALUES = 1 << 20

_SAMPLE_SIZE = 16  # Points that determine a split.
_MIN_MAX_LANES = 8
# A median split leaves a long tail inside boxes that most queries intersect, so thresholds keep this fraction
# of the sample's range away from its ends. That splits off each column's outliers in turn and deepens the
# tree, hence the two limits.
_SPLIT_MARGIN = 0.25
_MAX_MARGIN_COLUMNS = 32
_MAX_MARGIN_DEPTH_RATIO = 3  # Relative to the depth of a balanced tree.
# Upper nodes do not split a range of at most this many leaves, so that the lowest nodes are well filled.
_LEAVES_PER_NODE = 5
_VALUES_PER_TASK = 1 << 19
_VALUES_PER_TRANSPOSE = 1 << 16
_SPLIT_SECONDS_PER_VALUE = 5e-9  # For one depth of the tree.


class KDTreeArrays(NamedTuple):
    """The arrays of a KD-tree. Node 0 is the root, and a point is an index in tree order.

    A child with SIZE > 0 is a leaf of the points from START on. A child with SIZE 0 is the node with index
    START, or is unused if START is 0 too. MIN_ID is the lowest row id under the child.
    """

    columns: Array  # [n_columns, >= n_points + MASK_LANES]: float32 or float64, until `narrow_columns`
    ids: Array  # int32[n_points + MASK_LANES]: the row id of each point
    boxes: Array  # [n_nodes, n_columns, LOW or HIGH, FANOUT], float32 or float64; LOW > HIGH if unused
    children: Array  # int32[n_nodes, START or SIZE or MIN_ID, FANOUT]


class _SplitScratch(NamedTuple):
    """One task's buffers for splitting ranges of points."""

    swap_indices: Array  # uint32[size of the largest range]
    sample_points: Array  # uint32[_SAMPLE_SIZE]
    sample_values: Array  # [_SAMPLE_SIZE], typed as `Tree.columns`


class _SplitTask(NamedTuple):
    """Divide the range in child `first_child` of each node among the `width` children from there on."""

    nodes: Array  # int32[n_nodes, _N_CHILD_FIELDS, FANOUT]
    first_child: int  # The child that holds the range.
    width: int  # A power of two.
    min_stride: int  # Splitting stops when the resulting children are this far apart.


def build_tree(table: Table, leaf_size: int, job: Job) -> tuple[KDTreeArrays, int]:
    """Return the tree and its depth, which is the maximum number of nodes on a path from the root."""
    n_rows = len(table)
    n_columns = table.n_columns
    dtype = table.dtype if n_rows * n_columns >= MIN_FLOAT32_BUILD_VALUES else np.dtype(np.float64)
    columns = _allocate_columns(n_rows, n_columns, dtype)
    table.copy_into(columns[:, :n_rows].T, job)
    ids = np.arange(n_rows + MASK_LANES, dtype=np.int32)

    max_margin_depth = 0.0
    if n_columns <= _MAX_MARGIN_COLUMNS:
        max_margin_depth = _MAX_MARGIN_DEPTH_RATIO * math.log(n_rows / leaf_size, FANOUT)
    nodes_by_depth: list[Array] = []
    n_nodes = 0
    starts = np.array([0])
    sizes = np.array([n_rows])
    while len(starts):
        nodes = np.zeros((len(starts), _N_CHILD_FIELDS, FANOUT), np.int32)
        nodes[:, START, 0] = starts
        nodes[:, SIZE, 0] = sizes
        margin = _SPLIT_MARGIN if len(nodes_by_depth) < max_margin_depth else 0.0
        _split_nodes(columns, ids, nodes, leaf_size, margin, job)
        nodes_by_depth.append(nodes)
        n_nodes += len(nodes)
        # Children that are too large for a leaf become the nodes of the next depth.
        is_internal = nodes[:, SIZE] > leaf_size
        starts = nodes[:, START][is_internal]
        sizes = nodes[:, SIZE][is_internal]
        nodes[:, START][is_internal] = np.arange(n_nodes, n_nodes + len(starts))
        nodes[:, SIZE][is_internal] = 0

    check_memory_request(
        columns.nbytes + n_nodes * n_columns * 2 * FANOUT * columns.itemsize,
        f"A KD-tree of {n_rows:,} x {n_columns:,} values with leaf_size={leaf_size:,}",
        "the number of nodes with a larger leaf_size, or use backend='brute'",
    )
    tree = KDTreeArrays(
        columns=columns,
        ids=ids,
        boxes=allocate_aligned_zeros((n_nodes, n_columns, 2, FANOUT), dtype),
        children=np.concatenate(nodes_by_depth),
    )
    nodes_per_task = _VALUES_PER_TASK // (n_columns * leaf_size * _LEAVES_PER_NODE)
    first_node = n_nodes
    for nodes in reversed(nodes_by_depth):
        first_node -= len(nodes)
        chunks = make_chunks(len(nodes), nodes_per_task)
        node_ranges = [(first_node + chunk.start, first_node + chunk.stop) for chunk in chunks]
        job.run(lambda node_range: _compute_boxes(tree, *node_range), node_ranges)
    return tree._replace(boxes=tree.boxes.astype(table.dtype, copy=False)), len(nodes_by_depth)


def narrow_columns(tree: KDTreeArrays, n_rows: int) -> KDTreeArrays:
    """Return `tree` with its columns in the narrowest dtype that holds them."""
    dtype = find_narrowest_dtype(tree.columns)
    if dtype == tree.columns.dtype:
        return tree
    columns = _allocate_columns(n_rows, len(tree.columns), dtype)
    columns[:, :n_rows] = tree.columns[:, :n_rows]
    return tree._replace(columns=columns)


def arrange_columns(values: Array, ids: Array, job: Job) -> Array:
    """Return the matrix `values` as the `columns` of a tree whose points have these `ids`."""
    columns = _allocate_columns(len(values), values.shape[1], values.dtype)

    def arrange_chunk(chunk: slice) -> None:
        columns[:, chunk] = values.take(ids[chunk], axis=0).T

    job.run(arrange_chunk, make_chunks(len(values), _VALUES_PER_TRANSPOSE // values.shape[1]))
    return columns


def allocate_single_leaf_tree(capacity: int, n_columns: int) -> KDTreeArrays:
    """Return an empty float64 tree with one leaf, whose box contains every valid row."""
    boxes = np.empty((1, n_columns, 2, FANOUT))
    boxes[:, :, LOW] = np.inf
    boxes[:, :, HIGH] = -np.inf
    boxes[0, :, LOW, 0] = -MAX_SQUARABLE
    boxes[0, :, HIGH, 0] = MAX_SQUARABLE
    return KDTreeArrays(
        columns=_allocate_columns(capacity, n_columns, np.dtype(np.float64)),
        ids=np.arange(capacity + MASK_LANES, dtype=np.int32),
        boxes=boxes,
        children=np.zeros((1, _N_CHILD_FIELDS, FANOUT), np.int32),
    )


def resize_single_leaf(tree: KDTreeArrays, n_rows: int) -> KDTreeArrays:
    """Return a view of a single-leaf tree whose leaf holds the first `n_rows` points."""
    children = tree.children.copy()
    children[0, SIZE, 0] = n_rows
    return tree._replace(children=children)


def _allocate_columns(n_rows: int, n_columns: int, dtype: np.dtype) -> Array:
    """Pad each column to an odd number of cache lines, so a point's values map to different cache sets."""
    values_per_line = CACHE_LINE // dtype.itemsize
    n_lines = ((n_rows + MASK_LANES) // values_per_line + 1) | 1
    return allocate_aligned_zeros((n_columns, n_lines * values_per_line), dtype)


def _split_nodes(columns: Array, ids: Array, nodes: Array, leaf_size: int, margin: float, job: Job) -> None:
    """Divide the range in child 0 of each node among all its children."""
    n_points = int(nodes[:, SIZE].sum())
    points_per_task = _VALUES_PER_TASK // len(columns)
    progress_per_point = 1 / (len(ids) * max(1.0, np.log2(len(ids) / leaf_size)))

    def run_task(task: _SplitTask) -> TaskGenerator:
        sizes = task.nodes[:, SIZE, task.first_child].copy()
        scratch = _SplitScratch(
            swap_indices=np.empty(sizes.max(), np.uint32),
            sample_points=np.empty(_SAMPLE_SIZE, np.uint32),
            sample_values=np.empty(_SAMPLE_SIZE, columns.dtype),
        )
        _split_children(columns, ids, task, leaf_size, margin, scratch)
        yield progress_per_point * sizes.sum() * np.log2(task.width / task.min_stride)

    if n_points > points_per_task * len(nodes):  # The nodes are so large that each binary split is a task.
        for width in (8, 4, 2):
            tasks = [
                _SplitTask(
                    nodes=nodes[node : node + 1], first_child=child, width=width, min_stride=width // 2
                )
                for node in range(len(nodes))
                for child in range(0, FANOUT, width)
            ]
            job.run(run_task, tasks)
    else:
        n_threads = job.count_useful_threads(n_points * len(columns) * _SPLIT_SECONDS_PER_VALUE)
        chunks = make_balanced_chunks(len(nodes), points_per_task * len(nodes) // n_points, n_threads)
        tasks = [
            _SplitTask(nodes=nodes[chunk], first_child=0, width=FANOUT, min_stride=1) for chunk in chunks
        ]
        job.run(run_task, tasks)


@simd_kernel
def _split_children(
    columns: Array, ids: Array, task: _SplitTask, leaf_size: int, margin: float, scratch: _SplitScratch
) -> None:
    """Run `task`, reordering `columns` and `ids`, which are the arrays of a `KDTreeArrays`."""
    for node_index in range(len(task.nodes)):
        node = task.nodes[node_index]
        is_lowest_node = node[SIZE, task.first_child] <= task.width * leaf_size
        stride = task.width // 2
        while stride >= task.min_stride:
            for child in range(task.first_child, task.first_child + task.width, 2 * stride):
                start = as_int(node[START, child])
                size = as_int(node[SIZE, child])
                if size > (leaf_size if is_lowest_node else leaf_size * _LEAVES_PER_NODE):
                    # Small ranges get no margin, since balanced splits fill the leaves best.
                    uses_margin = size > FANOUT * leaf_size
                    left_size = _split_range(columns, ids, start, size, margin * uses_margin, scratch)
                    node[SIZE, child] = left_size
                    node[START, child + stride] = start + left_size
                    node[SIZE, child + stride] = size - left_size
            stride //= 2


@inline
def _split_range(
    columns: Array, ids: Array, start: int, size: int, margin: float, scratch: _SplitScratch
) -> int:
    """Partition a range of points by a threshold in its widest column. Return the size of the first part."""
    for index in range(_SAMPLE_SIZE):  # A stratified sample.
        scratch.sample_points[index] = (
            start + (size * index + draw_integer(np.uint64(start), index, size)) // _SAMPLE_SIZE
        )
    split_column = _find_widest_column(columns, scratch)
    if split_column < 0:
        split_column = _add_distinct_point(columns, start, size, scratch)
    if split_column < 0:
        # Identical points are split by id, so that a search can skip all but the lowest ids.
        low, high = find_min_max(ids, start, size)
        left_size, n_swaps = plan_partition_swaps(
            ids[start:], size, low + (high - low) // 2, False, scratch.swap_indices
        )
    else:
        sample = _load_sample(columns[split_column], scratch)
        threshold = _choose_threshold(sample, margin, scratch)
        # Either side may come first. Following the direction of the data leaves sorted rows where they are.
        lower_mask = simd.to_bitmask(sample <= threshold)
        is_descending = 2 * simd.count_set_bits(lower_mask >> _SAMPLE_SIZE // 2) > simd.count_set_bits(
            lower_mask
        )
        left_size, n_swaps = plan_partition_swaps(
            columns[split_column, start:], size, threshold, is_descending, scratch.swap_indices
        )
        for column in range(len(columns)):
            apply_swaps(columns[column, start:], scratch.swap_indices, n_swaps)
    apply_swaps(ids[start:], scratch.swap_indices, n_swaps)
    return left_size


@inline
def _load_sample(values: Array, scratch: _SplitScratch) -> Vector:
    """Return one column's values at the sample points, and leave them in `scratch.sample_values`."""
    for index in range(_SAMPLE_SIZE):
        scratch.sample_values[index] = values[scratch.sample_points[index]]
    return simd.load(scratch.sample_values, 0, _SAMPLE_SIZE)


@inline
def _find_widest_column(columns: Array, scratch: _SplitScratch) -> int:
    """Return the column with the widest range in the sample, or -1 if the sample points are identical."""
    widest_column = -1
    max_width = 0.0
    for column in range(len(columns)):
        sample = simd.convert(_load_sample(columns[column], scratch), np.float64)
        width = simd.reduce_max(sample) - simd.reduce_min(sample)
        widest_column = simd.select_scalar(width > max_width, column, widest_column)
        max_width = max(max_width, width)
    return widest_column


@inline
def _add_distinct_point(columns: Array, start: int, size: int, scratch: _SplitScratch) -> int:
    """Put a different point into a sample of identical points. Return a column in which it differs, or -1."""
    for column in range(len(columns)):
        values = columns[column]
        sample_value = values[scratch.sample_points[0]]
        for point in range(start, start + size):
            if values[point] != sample_value:
                scratch.sample_points[0] = point
                return column
    return -1


@inline
def _choose_threshold(sample: Vector, margin: float, scratch: _SplitScratch) -> float:
    """Return the sample's most balanced threshold, kept `margin` of its range away from both ends.

    At least one sample value lies on each side.
    """
    values = scratch.sample_values
    min_imbalance = 2 * _SAMPLE_SIZE
    median_index = 0
    for index in range(_SAMPLE_SIZE):
        n_lower = simd.count_set_bits(simd.to_bitmask(sample <= values[index]))
        imbalance = abs(2 * n_lower - _SAMPLE_SIZE)
        median_index = simd.select_scalar(imbalance < min_imbalance, index, median_index)
        min_imbalance = min(min_imbalance, imbalance)
    median = values[median_index]
    low = simd.reduce_min(sample)
    high = simd.reduce_max(sample)
    inset = margin * (np.float64(high) - np.float64(low))
    # The store rounds to the dtype of the columns, possibly up to `high`.
    values[0] = min(max(np.float64(median), low + inset), high - inset)
    return values[0] if values[0] < high else median


@inline
def find_min_max(values: Array, start: int, size: int) -> tuple[float, float]:
    """Return the extremes of `values[start : start + size]`. Reads whole vectors of _MIN_MAX_LANES values."""
    low = high = simd.splat(values[start], _MIN_MAX_LANES)
    for offset in range(0, size, _MIN_MAX_LANES):
        is_in_range = simd.lane_indices(np.int32, _MIN_MAX_LANES) < size - offset
        vector = simd.where(is_in_range, simd.load(values, start + offset, _MIN_MAX_LANES), values[start])
        low = simd.minimum(low, vector)
        high = simd.maximum(high, vector)
    return simd.reduce_min(low), simd.reduce_max(high)


@kernel
def _compute_boxes(tree: KDTreeArrays, first_node: int, stop_node: int) -> None:
    """Fill in the boxes and MIN_ID of a range of nodes. Those of their child nodes must be complete."""
    for node in range(first_node, stop_node):
        boxes = tree.boxes[node]
        children = tree.children[node]
        for child in range(FANOUT):
            start = as_int(children[START, child])
            size = as_int(children[SIZE, child])
            if size:  # A leaf.
                children[MIN_ID, child] = find_min_max(tree.ids, start, size)[0]
                for column in range(len(boxes)):
                    low, high = find_min_max(tree.columns[column], start, size)
                    boxes[column, LOW, child] = low
                    boxes[column, HIGH, child] = high
            elif start:  # A node.
                children[MIN_ID, child] = simd.reduce_min(
                    simd.load(tree.children, (start, MIN_ID, 0), FANOUT)
                )
                for column in range(len(boxes)):
                    lows = simd.load(tree.boxes, (start, column, LOW, 0), FANOUT)
                    highs = simd.load(tree.boxes, (start, column, HIGH, 0), FANOUT)
                    boxes[column, LOW, child] = simd.reduce_min(lows)
                    boxes[column, HIGH, child] = simd.reduce_max(highs)
            else:  # Unused.
                children[MIN_ID, child] = MAX_INT32
                for column in range(len(boxes)):
                    boxes[column, LOW, child] = np.inf
                    boxes[column, HIGH, child] = -np.inf
