"""Conversion of a KD-tree's arrays to and from file state."""

from typing import Any

import numpy as np

from fastneighbors.backends.common.stored_rows import read_stored_values
from fastneighbors.backends.kdtree.build import FANOUT, HIGH, LOW, MIN_ID, SIZE, START, KDTreeArrays
from fastneighbors.core.algorithms.partition import MASK_LANES
from fastneighbors.core.arrays import Array, make_chunks
from fastneighbors.core.data.table import MAX_SQUARABLE
from fastneighbors.core.serialization.reader import FieldReader

_VALUES_PER_CHUNK = 1 << 16


def serialize_tree(tree: KDTreeArrays) -> dict[str, Any]:
    return {"columns": tree.columns, "ids": tree.ids, "boxes": tree.boxes, "children": tree.children}


def deserialize_tree(
    reader: FieldReader, n_rows: int, n_columns: int, n_stored_columns: int, max_dtype: np.dtype
) -> tuple[KDTreeArrays, int]:
    """Return a tree on which every search ends and stays within the arrays, and its depth."""
    ids = reader["ids"].read_array((n_rows + MASK_LANES,), np.int32)
    is_listed = np.zeros(n_rows, bool)
    is_listed[reader["ids"].check_range(ids[:n_rows], 0, n_rows - 1)] = True
    reader["ids"].check_condition(is_listed.all(), "list each row once")
    columns = read_stored_values(reader["columns"], (n_stored_columns, None), max_dtype)
    reader["columns"].check_condition(columns.shape[1] >= len(ids), "have a value for each id")
    children = reader["children"].read_array((None, MIN_ID + 1, FANOUT), np.int32)
    depth = _check_children(reader["children"], children, n_rows)
    boxes = reader["boxes"].read_array((len(children), n_columns, 2, FANOUT), np.float32, np.float64)
    _check_boxes(reader["boxes"], boxes, is_unused=(children[:, START] == 0) & (children[:, SIZE] == 0))
    return KDTreeArrays(columns=columns, ids=ids, boxes=boxes, children=children), depth


def _check_children(reader: FieldReader, children: Array, n_rows: int) -> int:
    """Return the depth of the tree, which must be in breadth-first order with leaves that tile the points."""
    reader.check_range(children, 0, np.inf)
    starts = children[:, START].astype(np.int64)
    sizes = children[:, SIZE]
    is_leaf = sizes > 0
    leaf_starts = starts[is_leaf]
    leaf_stops = leaf_starts + sizes[is_leaf]
    reader.check_condition(
        np.array_equal(np.sort(np.append(leaf_starts, n_rows)), np.sort(np.append(leaf_stops, 0)))
        and leaf_stops.max(initial=0) == n_rows,
        "have leaves that hold each point once",
    )
    is_internal = ~is_leaf & (starts > 0)
    parents = np.nonzero(is_internal)[0]  # of nodes 1, 2 and so on
    nodes = np.arange(1, len(children))
    reader.check_condition(
        np.array_equal(starts[is_internal], nodes) and (parents < nodes).all(), "be in breadth-first order"
    )
    depth = 1
    node = len(children) - 1
    while node:
        node = parents[node - 1]
        depth += 1
    return depth


def _check_boxes(reader: FieldReader, boxes: Array, is_unused: Array) -> None:
    """A NaN distance to a box would make a search loop forever. `is_unused` is bool[n_nodes, FANOUT]."""
    max_value = min(MAX_SQUARABLE, float(np.finfo(boxes.dtype).max))
    empty_box = np.empty((2, 1), boxes.dtype)
    empty_box[[LOW, HIGH], 0] = np.inf, -np.inf
    for chunk in make_chunks(len(boxes), _VALUES_PER_CHUNK // boxes[0].size):
        is_valid = np.where(
            is_unused[chunk, None, None], boxes[chunk] == empty_box, np.abs(boxes[chunk]) <= max_value
        )
        reader.check_condition(is_valid.all(), "be finite, or empty for an unused child")
