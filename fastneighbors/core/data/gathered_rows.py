"""A lazy view of rows that are stored in several sources, such as index segments or Dask partitions."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from fastneighbors.core.arrays import Array


@dataclass(frozen=True)
class GatheredRows:
    """Selected rows of the concatenation of the sources. Indexing reads the sources in increasing order."""

    starts: Sequence[int]  # The first position of each source, increasing from 0.
    read: Callable[[int, Array], Array]  # Returns rows from (source index, row indices in that source).
    positions: Array | range  # The position of each row of this view.
    n_columns: int  # The number of columns of every source.
    dtype: np.dtype  # The dtype of the rows that are returned.

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.positions), self.n_columns

    def __getitem__(self, selection: slice | Array) -> Array:
        """Return some rows as an array. If `positions` is a range, `selection` must be a slice."""
        selected = self.positions[selection]
        positions = (
            np.arange(selected.start, selected.stop, selected.step)
            if isinstance(selected, range)
            else np.asarray(selected)
        )
        if not len(positions):
            return np.empty((0, self.n_columns), self.dtype)
        first, last = (bisect.bisect(self.starts, end) - 1 for end in (positions.min(), positions.max()))
        if first == last:
            return self.read(first, positions - self.starts[first])
        out = np.empty((len(positions), self.n_columns), self.dtype)
        sources = np.searchsorted(self.starts, positions, "right") - 1
        for source in range(first, last + 1):
            if (is_in_source := sources == source).any():
                out[is_in_source] = self.read(source, positions[is_in_source] - self.starts[source])
        return out
