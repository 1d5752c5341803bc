"""An append-only buffer of the newest rows of an index, which is searched by a linear scan."""

from typing import NamedTuple

import numpy as np

from fastneighbors.backends.auto.fallback import FallbackSearcher
from fastneighbors.backends.base import Searcher
from fastneighbors.backends.kdtree.build import KDTreeArrays, allocate_single_leaf_tree, resize_single_leaf
from fastneighbors.backends.kdtree.searcher import KDTreeSearcher
from fastneighbors.core.arrays import Array
from fastneighbors.core.data.table import Table
from fastneighbors.metrics.distance import DistanceKernel
from fastneighbors.metrics.transforms import RowLayout


class WriteBuffer(NamedTuple):
    """An immutable view of the first `n_rows` rows of a shared storage.

    The storage is a KD-tree with a single unbounded leaf, so the tree's kernel performs the scan.
    """

    capacity: int  # in rows
    layout: RowLayout  # Its input dtype is float64.
    n_rows: int = 0
    storage: KDTreeArrays | None = None  # of the transformed rows; allocated by the first `append_rows`
    input_rows: Array | None = None  # float64[capacity, n_input_columns], if there are transforms

    def append_rows(self, table: Table) -> WriteBuffer:
        """Return a buffer that also holds `table`, which must fit and end in this buffer's transforms.

        The storage is shared, so a second call on this buffer overwrites the rows of the first call.
        """
        storage = self.storage or allocate_single_leaf_tree(self.capacity, self.layout.n_columns)
        new_rows = slice(self.n_rows, self.n_rows + len(table))
        storage.columns[:, new_rows] = table.read_rows(slice(0, len(table))).T
        input_rows = self.input_rows
        if self.layout.transforms:
            if input_rows is None:
                input_rows = np.zeros((self.capacity, self.layout.n_input_columns))
            input_rows[new_rows] = self.layout.get_input_table(table).read_rows_unchecked(
                slice(0, len(table))
            )
        return WriteBuffer(self.capacity, self.layout, new_rows.stop, storage, input_rows)

    def make_empty(self) -> WriteBuffer:
        """Return an empty buffer of the same capacity that does not share this one's storage."""
        return WriteBuffer(capacity=self.capacity, layout=self.layout)

    def copy_input_rows(self) -> Array:
        """Return the input rows as float64[n_rows, n_input_columns]."""
        if self.storage is None:
            return np.empty((0, self.layout.n_input_columns))
        return (self.storage.columns.T if self.input_rows is None else self.input_rows)[: self.n_rows].copy()

    def make_searcher(self, distance_kernel: DistanceKernel) -> Searcher:
        """Return a searcher of the rows, without copying them. The buffer must not be empty."""
        assert self.storage is not None
        leaf = KDTreeSearcher(
            distance_kernel=distance_kernel,
            n_rows=self.n_rows,
            tree=resize_single_leaf(self.storage, self.n_rows),
            depth=1,
            layout=self.layout,
            input_rows=self.input_rows,
        )
        # For a large batch of queries, quantizing the rows is faster than scanning them in float64.
        return FallbackSearcher.wrap_tree(leaf)
