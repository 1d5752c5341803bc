"""The rows that each query of a call must not return."""

from typing import Any, NamedTuple

import numpy as np

from fastneighbors.backends.base import Neighbors
from fastneighbors.core.arrays import Array
from fastneighbors.core.jit.decorators import kernel
from fastneighbors.index.ids.reading import has_only_binary_values, read_excluded_ids
from fastneighbors.index.snapshot import Snapshot


class Exclusions(NamedTuple):
    """For each query, the positions that it excludes among those that it could otherwise return."""

    positions: Array  # int64, query after query, and strictly increasing within a query
    offsets: Array  # int64[n_queries + 1], the range of each query in `positions`
    counts: Array  # int64[n_queries], the length of that range
    n_remaining: Array  # int64[n_queries], the number of rows that each query may still return

    def check_remaining_rows(self, n_required: int, k: int) -> None:
        """Raise unless each query has `n_required` rows left. `k` is for the error message."""
        if len(self.counts) and self.n_remaining[index := self.n_remaining.argmin()] < n_required:
            raise ValueError(
                f"k is {k}, but exclude[{index}] leaves only {self.n_remaining[index]} rows that query "
                f"{index} may return."
            )

    def copy_remaining(self, candidates: Neighbors, query_indices: Array, out: Neighbors) -> Array:
        """Copy the first k `candidates` that are not excluded to `out`. Return where there were that many.

        `candidates` are those of the queries at `query_indices`.
        """
        is_complete = np.empty(len(query_indices), bool)
        _copy_remaining(*candidates, query_indices, self.positions, self.offsets, *out, is_complete)
        return is_complete


def resolve_exclusions(
    exclude: Any, snapshot: Snapshot, is_allowed: Array | None, n_queries: int, is_self_query: bool
) -> Exclusions:
    """Validate the user's `exclude`. With `is_self_query`, the queries are the live rows."""
    ids, query_indices = read_excluded_ids(exclude, n_queries)
    id_values = snapshot.ids.read_ids(ids, "exclude")
    if len(snapshot) > 2 and len(ids) >= n_queries * len(snapshot) and has_only_binary_values(id_values):
        raise ValueError(
            "exclude looks like a mask of 0s and 1s for each query, not ids. Pass the ids that each mask "
            "selects, such as [ids[mask == 1] for mask in masks]."
        )
    positions = snapshot.find_positions(id_values)
    if len(positions) != len(ids):
        raise ValueError("exclude must have a flat collection of ids for each query, but has nested ones.")
    is_eligible = positions >= 0
    n_eligible: Any = len(snapshot)
    if is_allowed is not None:
        is_eligible &= is_allowed[positions]
        n_eligible = np.count_nonzero(is_allowed)
    if is_self_query:
        self_positions = snapshot.get_live_positions()
        is_eligible &= positions != self_positions[query_indices]
        n_eligible = n_eligible - (1 if is_allowed is None else is_allowed[self_positions])
    stride = snapshot.n_positions
    keys = (query_indices * stride + positions)[is_eligible]
    keys.sort()
    is_distinct = np.ones(len(keys), bool)
    is_distinct[1:] = keys[1:] != keys[:-1]
    keys = keys[is_distinct]
    offsets = keys.searchsorted(np.arange(0, (n_queries + 1) * stride, stride))
    counts = offsets[1:] - offsets[:-1]
    return Exclusions(keys % stride, offsets, counts, n_remaining=n_eligible - counts)


@kernel
def _copy_remaining(
    distances: Array,
    positions: Array,
    query_indices: Array,
    excluded_positions: Array,
    offsets: Array,
    out_distances: Array,
    out_positions: Array,
    is_complete: Array,
) -> None:
    """See `Exclusions.copy_remaining`. The arrays are those of `Neighbors` and `Exclusions`, unpadded."""
    k = out_positions.shape[1]
    for index, query in enumerate(query_indices):
        n_copied = 0
        for rank in range(positions.shape[1]):
            position = positions[index, rank]
            # Binary search for the first excluded position that is not below `position`.
            low = offsets[query]
            high = offsets[query + 1]
            while low < high:
                middle = (low + high) >> 1
                if excluded_positions[middle] < position:
                    low = middle + 1
                else:
                    high = middle
            if low == offsets[query + 1] or excluded_positions[low] != position:
                out_distances[query, n_copied] = distances[index, rank]
                out_positions[query, n_copied] = position
                n_copied += 1
                if n_copied == k:
                    break
        is_complete[index] = n_copied == k
