"""The KD-tree backend: its public settings and its searcher."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from fastneighbors.backends.base import Backend, Searcher, SearchRequest, SearchResults
from fastneighbors.backends.common.stored_rows import read_stored_values, store_rows
from fastneighbors.backends.kdtree.build import (
    FANOUT,
    KDTreeArrays,
    allocate_single_leaf_tree,
    arrange_columns,
    build_tree,
    narrow_columns,
    resize_single_leaf,
)
from fastneighbors.backends.kdtree.points import TreeBytes, view_tree_bytes
from fastneighbors.backends.kdtree.query import (
    TreeSearchScratch,
    allocate_search_scratch,
    find_nearest_subtrees,
    search_tree,
)
from fastneighbors.backends.kdtree.serialization import deserialize_tree, serialize_tree
from fastneighbors.backends.kdtree.tombstones import build_tree_tombstones, find_parents, set_point_tombstones
from fastneighbors.core.algorithms.counting_sort import argsort_by_counting
from fastneighbors.core.arrays import Array, make_balanced_chunks
from fastneighbors.core.data.table import Table
from fastneighbors.core.parallel.pool import Job, TaskGenerator
from fastneighbors.core.parameters import check_count
from fastneighbors.core.serialization.reader import FieldReader
from fastneighbors.metrics.distance import DistanceKernel
from fastneighbors.metrics.transforms import RowLayout, apply_transforms, detach_transforms, is_decodable

_MAX_QUERIES_PER_TASK = 8192
_TASKS_PER_THREAD = 4  # Queries differ in cost, so several tasks per thread balance the load.
_SECONDS_PER_QUERY_VALUE = 4e-7  # For each column of a query, and again for every 16 neighbors.
_MIN_QUERIES_TO_REORDER = 2048  # Fewer queries visit too few common nodes for their order to matter.
_MIN_VALUES_TO_REORDER = 1 << 14  # A smaller tree stays in the cache in any order.
_TYPICAL_ROWS_PER_QUERY = 1024
_BUILD_COST_PER_ROW = 40  # Relative to setting one row's tombstone.
_MAX_K_WITH_CACHED_SCRATCH = 100
_SINGLE_QUERY_INDICES = np.zeros(1, np.uint32)


@dataclass(frozen=True)
class KDTree:
    """Backend for exact search with a KD-tree.

    A query skips every subtree whose bounding box is too far away. That is fastest when the data has a low
    intrinsic dimension, whatever its number of columns. All metrics are supported.

    Parameters
    ----------
    leaf_size : int, default=40
        Maximum number of rows in a leaf. It affects speed and memory, but not results.

    Attributes
    ----------
    leaf_size : int
        The value of the parameter.

    References
    ----------
    J. H. Friedman, J. L. Bentley and R. A. Finkel, "An Algorithm for Finding Best Matches in Logarithmic
    Expected Time", ACM Transactions on Mathematical Software 3(3), 1977.

    Examples
    --------
    >>> from fastneighbors import KDTree, NeighborIndex
    >>> index = NeighborIndex([[0.0], [1.0], [3.0]], backend=KDTree(leaf_size=16))
    >>> distances, ids = index.query([[2.5]], k=2)
    >>> ids.tolist()
    [[2, 1]]
    """

    leaf_size: int = 40

    def __post_init__(self) -> None:
        check_count("leaf_size", self.leaf_size)

    def build_searcher(self, table: Table, distance_kernel: DistanceKernel, job: Job) -> KDTreeSearcher:
        """Build the tree. `NeighborIndex` calls this method.

        Parameters
        ----------
        table : Table
            The rows, after the metric's transform.
        distance_kernel : DistanceKernel
            The distance between transformed rows.
        job : Job
            The threads and the progress bar.

        Returns
        -------
        KDTreeSearcher
            A searcher with its own copy of the rows.
        """
        n_rows = len(table)
        if n_rows <= self.leaf_size:
            tree = resize_single_leaf(allocate_single_leaf_tree(n_rows, table.n_columns), n_rows)
            table.copy_into(tree.columns[:, :n_rows].T, job)
            depth = 1
        else:
            tree, depth = build_tree(table, int(self.leaf_size), job)
        input_table, transforms = detach_transforms(table)
        input_rows = None
        if not transforms:
            tree = narrow_columns(tree, n_rows)
        elif is_decodable(transforms):
            tree = tree._replace(columns=np.empty(0))  # This lowers the peak memory.
            tree = tree._replace(columns=arrange_columns(store_rows(input_table, job).values, tree.ids, job))
        else:
            input_rows = store_rows(input_table, job).values
        return KDTreeSearcher(
            distance_kernel=distance_kernel,
            n_rows=n_rows,
            tree=tree,
            depth=depth,
            layout=RowLayout.from_table(table),
            input_rows=input_rows,
        )


@dataclass(frozen=True)
class KDTreeSearcher(Searcher):
    """A built KD-tree. `Searcher` documents the inherited methods."""

    name: ClassVar[str] = "kdtree"
    distance_kernel: DistanceKernel
    n_rows: int
    tree: KDTreeArrays
    depth: int  # The maximum number of nodes on a path from the root.
    layout: RowLayout
    # [>= n_rows, n_input_columns] if the tree's columns are transformed. Otherwise they hold the input.
    input_rows: Array | None

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the transformed rows."""
        return self.layout.dtype

    def search(self, request: SearchRequest, out: SearchResults, job: Job) -> None:
        n_queries = len(request.queries)
        if n_queries > 1 or out.k > _MAX_K_WITH_CACHED_SCRATCH:
            self.search_and_count_work(request, out, job)
            return
        # The scratch leaves the cache while in use, so a concurrent or interrupted call cannot share it.
        scratch = self._scratch_by_k.pop(out.k, None) or allocate_search_scratch(
            self._tree_bytes, self.depth, out.k
        )
        search_tree(
            self._tree_bytes, self.distance_kernel, request, _SINGLE_QUERY_INDICES[:n_queries], scratch, out
        )
        self._scratch_by_k[out.k] = scratch
        job.advance_progress(n_queries)

    def search_and_count_work(self, request: SearchRequest, out: SearchResults, job: Job) -> int:
        """Search, and return the work done, in values read."""
        query_order = self._order_queries(request.queries, job)
        work_per_call: list[int] = []

        def search_queries(pending: Array) -> TaskGenerator:
            scratch = allocate_search_scratch(self._tree_bytes, self.depth, out.k)
            while len(pending):
                n_done, work = search_tree(
                    self._tree_bytes, self.distance_kernel, request, pending, scratch, out
                )
                pending = pending[n_done:]
                work_per_call.append(work)
                yield n_done

        n_threads = job.count_useful_threads(
            request.queries.size * (1 + out.k // 16) * _SECONDS_PER_QUERY_VALUE
        )
        min_tasks = _TASKS_PER_THREAD * n_threads if n_threads > 1 else 1
        chunks = make_balanced_chunks(len(query_order), _MAX_QUERIES_PER_TASK, min_tasks)
        job.run(search_queries, [query_order[chunk] for chunk in chunks])
        return sum(work_per_call)

    def get_rows(self, row_indices: Array) -> Array:
        if self.input_rows is not None:
            return self._gather_values(row_indices)
        return apply_transforms(self.layout.transforms, self.get_input_rows(row_indices))

    def get_input_rows(self, row_indices: Array) -> Array:
        if self.input_rows is None:
            return self._gather_values(row_indices).astype(self.layout.input_dtype, copy=False)
        return self.input_rows.take(row_indices, axis=0).astype(self.layout.input_dtype, copy=False)

    def get_layout(self) -> RowLayout:
        return self.layout

    def serialize_structure(self) -> dict[str, Any]:
        return serialize_tree(self.tree) | {"input_rows": self.input_rows}

    @classmethod
    def deserialize_structure(
        cls, reader: FieldReader, distance_kernel: DistanceKernel, n_rows: int, layout: RowLayout
    ) -> KDTreeSearcher:
        input_rows = None
        n_stored_columns, stored_dtype = layout.n_input_columns, layout.input_dtype
        if not is_decodable(layout.transforms):
            input_rows = read_stored_values(reader["input_rows"], (n_rows, n_stored_columns), stored_dtype)
            n_stored_columns, stored_dtype = layout.n_columns, layout.dtype
        tree, depth = deserialize_tree(reader, n_rows, layout.n_columns, n_stored_columns, stored_dtype)
        return cls(
            distance_kernel=distance_kernel,
            n_rows=n_rows,
            tree=tree,
            depth=depth,
            layout=layout,
            input_rows=input_rows,
        )

    def get_exact_backend(self) -> KDTree:
        return KDTree()

    def select_rows(self, row_indices: Array, backend: Backend, job: Job) -> KDTreeSearcher:
        settings = backend if isinstance(backend, KDTree) else KDTree()
        return settings.build_searcher(self.copy_table(row_indices), self.distance_kernel, job)

    def estimate_query_rows(self) -> float:
        return min(_TYPICAL_ROWS_PER_QUERY, self.n_rows)

    def prefers_subset(self, n_allowed: int, n_queries: int) -> bool:
        # Boxes that were fitted to all the rows prune poorly when only a few rows are allowed.
        is_amortized = n_allowed < min(self.n_rows // 4, 4 * n_queries)
        return is_amortized or n_allowed * _BUILD_COST_PER_ROW < self.n_rows

    def get_search_order(self) -> Array:
        return self.tree.ids[: self.n_rows]

    def arrange_tombstones(self, tombstones: Array) -> Array:
        return build_tree_tombstones(self._tree_bytes, tombstones)

    def get_row_tombstones(self, tombstones: Array, rows: slice) -> Array:
        """Return the tombstones of `rows` in row order. This inverts `arrange_tombstones`."""
        return tombstones.take(self._point_by_row[rows])

    def set_tombstones(self, tombstones: Array, row_indices: Array, tombstone: int) -> None:
        set_point_tombstones(
            self._tree_bytes, self._parents, self._point_by_row[row_indices], tombstone, tombstones
        )

    def _gather_values(self, row_indices: Array) -> Array:
        return self.tree.columns.take(self._point_by_row[row_indices], axis=1).T

    @cached_property
    def _tree_bytes(self) -> TreeBytes:
        return view_tree_bytes(
            self.tree, self.layout.transforms if self.input_rows is None else (), self.distance_kernel
        )

    @cached_property
    def _point_by_row(self) -> Array:
        points = np.empty(self.n_rows, np.int32)
        points[self.get_search_order()] = np.arange(self.n_rows, dtype=np.int32)
        return points

    @cached_property
    def _parents(self) -> Array:
        return find_parents(self._tree_bytes, self.n_rows)

    @cached_property
    def _scratch_by_k(self) -> dict[int, TreeSearchScratch]:
        """Idle scratch for single queries, which take about 30% longer on the general path."""
        return {}

    def _order_queries(self, queries: Array, job: Job) -> Array:
        """Return query indices in an order in which consecutive queries find the same nodes in the cache."""
        n_queries = len(queries)
        if (
            n_queries < _MIN_QUERIES_TO_REORDER
            or self.tree.columns.size < _MIN_VALUES_TO_REORDER
            or self.depth == 1
        ):
            return np.arange(n_queries, dtype=np.uint32)
        max_depth = min(self.depth, int(math.log(n_queries, FANOUT)) - 1)
        subtrees = np.empty(n_queries, np.int64)
        chunks = make_balanced_chunks(n_queries, _MAX_QUERIES_PER_TASK, job.n_threads)
        job.run(
            lambda chunk: find_nearest_subtrees(self._tree_bytes, max_depth, queries[chunk], subtrees[chunk]),
            chunks,
        )
        return argsort_by_counting(subtrees)
