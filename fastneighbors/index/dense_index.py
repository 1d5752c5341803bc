"""The internal index of dense rows: a fitted metric and the current snapshot of the rows."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from fastneighbors.backends.base import Neighbors, Searcher
from fastneighbors.backends.registry import BackendChoice, get_stored_rows, resolve_backend
from fastneighbors.core.algorithms.stored_values import narrow_values
from fastneighbors.core.arrays import Array, count_bytes
from fastneighbors.core.data.table import Table, wrap_rows
from fastneighbors.core.parallel.locks import run_exclusively
from fastneighbors.core.parallel.pool import Job
from fastneighbors.core.serialization.reader import FieldReader
from fastneighbors.index.exclusion import resolve_exclusions
from fastneighbors.index.ids.reading import check_ordered, read_row_ids
from fastneighbors.index.ids.sequential import SequentialIds
from fastneighbors.index.ids.table import IdTable
from fastneighbors.index.search import Queries, Search, make_self_queries
from fastneighbors.index.serialization import (
    deserialize_metric,
    deserialize_snapshot,
    serialize_metric,
    serialize_snapshot,
)
from fastneighbors.index.snapshot import Snapshot, build_snapshot
from fastneighbors.index.validation import (
    Ids,
    IdsOrMask,
    check_k,
    check_radii,
    contains_id,
    resolve_allowed_mask,
    resolve_new_ids,
    resolve_positions,
    resolve_removed_positions,
)
from fastneighbors.metrics.metric import Metric, fit_metric, refit_metric


class DenseIndex:
    """A `SearchIndex` that also supports updates and filters. `NeighborIndex` is its public wrapper.

    An update holds a lock and ends by assigning `snapshot`. A search takes no lock, and must therefore read
    `snapshot` only once, and before `metric`. `ids`, `allowed` and `exclude` are as in `NeighborIndex`.
    """

    def __init__(self, metric: Metric, snapshot: Snapshot) -> None:
        self.metric = metric
        self.snapshot = snapshot

    @classmethod
    def from_table(
        cls,
        table: Table,
        metric: str | Metric = "euclidean",
        backend: BackendChoice = "auto",
        recall: float | None = None,
        n_jobs: int | None = None,
        seed: int = 0,
        *,
        p: float | None = None,
        covariance: ArrayLike | None = None,
        ids: Ids | None = None,
    ) -> Self:
        """Index a copy of `table`. A `metric` that is given by name is fitted with `p` and `covariance`."""
        resolved_backend = resolve_backend(backend, recall, seed)
        n_rows = len(table)
        row_ids = (
            SequentialIds.from_row_count(n_rows)
            if ids is None
            else IdTable.from_ids(read_row_ids(ids, n_rows))
        )
        with Job(n_jobs, "Building the index", 1) as job:
            if not isinstance(metric, Metric):
                metric = fit_metric(
                    metric,
                    table if n_rows else _make_placeholder(table, metric, covariance),
                    job,
                    p,
                    covariance,
                )
            rows = metric.transform_table(table)
            return cls(metric, build_snapshot(rows, resolved_backend, metric.distance_kernel, row_ids, job))

    @classmethod
    def deserialize_state(
        cls, reader: FieldReader, n_columns: int, n_jobs: int | None, source: Table | None = None
    ) -> Self:
        """Read the state that `serialize_state` returned. `n_columns` is the width of the metric's input."""
        metric = deserialize_metric(reader["metric"], n_columns)
        with Job(n_jobs, "Loading the index", 1) as job:
            return cls(metric, deserialize_snapshot(reader, metric, n_columns, job, source))

    def serialize_state(
        self, n_jobs: int | None, is_mappable: bool = False, source: Table | None = None
    ) -> dict[str, Any]:
        """With `is_mappable`, include the search structure, which loading otherwise builds from the rows.

        `source` is a table of the indexed rows that the caller can pass to `deserialize_state` too. The
        state then omits its own copy of them.
        """
        snapshot = self.snapshot
        metric = self.metric
        return {
            "metric": serialize_metric(metric),
            **serialize_snapshot(snapshot, metric, is_mappable, Job(n_jobs), source),
        }

    def __len__(self) -> int:
        return len(self.snapshot)

    def __contains__(self, row_id: object) -> bool:
        return contains_id(row_id, self.snapshot)

    def __sizeof__(self) -> int:
        """Return `nbytes`, which Dask uses to decide what to transfer between workers and what to spill."""
        return self.nbytes

    def __copy__(self) -> DenseIndex:
        """Return an index that shares the searchers with this one, but is updated independently."""
        return DenseIndex(self.metric, copy.copy(self.snapshot))

    @property
    def metric_name(self) -> str:
        return self.metric.name

    @property
    def backend_name(self) -> str:
        return self.snapshot.backend_name

    @property
    def nbytes(self) -> int:
        return count_bytes(self.snapshot)

    @property
    def ids(self) -> Array:
        """The ids of the live rows, in order of insertion."""
        snapshot = self.snapshot
        return snapshot.ids.convert_positions(snapshot.get_live_positions(), Job(1))

    @property
    def next_id(self) -> int:
        """The id that the next row is assigned. It equals `len(self)` if no row was ever removed."""
        row_ids = self.snapshot.ids
        if not isinstance(row_ids, SequentialIds):
            raise ValueError("The index was built with ids=, so it does not assign ids.")
        return row_ids.next_id

    @property
    def main_searcher(self) -> Searcher:
        """The searcher of the main segment. The index must not be empty."""
        return self.snapshot.main_searcher

    def get_transformed_rows(self) -> Table:
        """Return a lazy table of the live rows, oldest first, as the metric has transformed them."""
        snapshot = self.snapshot
        return snapshot.gather_rows(snapshot.get_live_positions())

    def get_rows(self, ids: Ids, n_jobs: int | None) -> Array:
        """Return a copy of the rows with these `ids`, as the user passed them."""
        snapshot = self.snapshot
        positions = resolve_positions(snapshot.ids.read_ids(check_ordered(ids), "ids"), snapshot)
        if not self.metric.has_input_rows(snapshot.layout):
            raise ValueError(
                "The index comes from a version 1 file, which holds its rows only as transformed for "
                f"metric={self.metric_name!r}. Build the index again from the original rows."
            )
        return snapshot.gather_input_rows(positions).copy_matrix(Job(n_jobs))

    def share_rows(self, rows: Array) -> Array:
        """Return `rows` in their narrowest dtype, as the index's own matrix if that is equal."""
        rows = narrow_values(rows)
        main_rows = get_stored_rows(self.main_searcher)
        return main_rows.values if main_rows and np.array_equal(main_rows.values, rows) else rows

    def copy_compacted(self, n_jobs: int | None) -> DenseIndex:
        """Return an index for serialization that holds no removed row. It must not be updated."""
        return DenseIndex(self.metric, self.snapshot.compact(Job(n_jobs)))

    def add_rows(
        self, table: Table, n_jobs: int | None, ids: Ids | None = None, *, is_upsert: bool = False
    ) -> Array:
        """Add the rows of `table`, and return their ids. An upsert replaces rows, and returns no ids."""

        def update_snapshot() -> Array:
            snapshot = self.snapshot
            row_ids, replaced_positions = resolve_new_ids(ids, len(table), snapshot, is_upsert)
            with Job(n_jobs, "Adding to the index", 1) as job:
                new_ids = row_ids.get_last_ids(0 if is_upsert else len(table))
                if not len(table):
                    return new_ids
                metric = refit_metric(self.metric, table, job) if snapshot.ids.is_unused else self.metric
                rows = metric.transform_table(table)
                if len(replaced_positions):
                    snapshot = snapshot.replace_rows(replaced_positions, rows, row_ids, job)
                else:
                    snapshot = snapshot.add_rows(rows, row_ids, job)
                self.metric = metric  # It changes only if no earlier snapshot has rows to search.
                self.snapshot = snapshot
            return new_ids

        return run_exclusively(self, update_snapshot)

    def merge_segments(self, n_jobs: int | None) -> None:
        """Rebuild the index from its live rows, unless it has only those, in one segment."""

        def update_snapshot() -> None:
            with Job(n_jobs, "Rebuilding the index", 1) as job:
                self.snapshot = self.snapshot.merge_segments(job)

        run_exclusively(self, update_snapshot)

    def remove_rows(self, ids: Ids, n_jobs: int | None) -> None:
        """Remove the rows with these `ids`, or none of them if any id is not in the index."""

        def update_snapshot() -> None:
            with Job(n_jobs, "Rebuilding the index", 1) as job:
                positions = resolve_removed_positions(ids, self.snapshot)
                if len(positions):
                    self.snapshot = self.snapshot.remove_rows(positions, job)

        run_exclusively(self, update_snapshot)

    def find_neighbors(
        self,
        queries: Table | None,
        k: int,
        n_jobs: int | None,
        *,
        k_name: str = "k",
        allowed: IdsOrMask | None = None,
        exclude: Any = None,
        recall: float | None = None,
        include_self: bool = False,
    ) -> Neighbors:
        """With `include_self`, `queries` must be None, and each row is the first of its `k` neighbors."""
        snapshot = self.snapshot
        is_allowed = None if allowed is None else resolve_allowed_mask(allowed, snapshot)
        n_eligible = len(snapshot) if is_allowed is None else int(np.count_nonzero(is_allowed))
        row_kind = "rows" if is_allowed is None else "allowed rows"
        if queries is None and not include_self:
            k = check_k(k, max(n_eligible - 1, 0), f"other {row_kind}", k_name)
        else:
            k = check_k(k, n_eligible, row_kind, k_name)
        n_queries = len(snapshot if queries is None else queries)
        exclusions = None
        if exclude is not None:
            exclusions = resolve_exclusions(exclude, snapshot, is_allowed, n_queries, queries is None)
            exclusions.check_remaining_rows(k - include_self, k)
        with Job(n_jobs, "Searching", n_queries) as job:
            search = Search(snapshot, self.metric.scale_exponent, is_allowed, n_queries, job, recall)
            if queries is None:
                neighbors = search.find_self_neighbors(k, include_self, exclusions)
            else:
                neighbors = search.find_neighbors(
                    Queries(self.metric.transform_table(queries)), k, exclusions
                )
            return _convert_to_ids(neighbors, snapshot, job)

    def find_training_neighbors(
        self, table: Table, k: int, n_jobs: int | None, *, k_name: str = "k"
    ) -> Neighbors:
        """Return `find_neighbors(table, ...)` to the target recall, where `table` holds the indexed rows."""
        snapshot = self.snapshot
        k = check_k(k, len(snapshot), "rows", k_name)
        with Job(n_jobs, "Searching", len(table)) as job:
            search = Search(snapshot, self.metric.scale_exponent, None, len(table), job)
            neighbors = search.find_all_neighbors(k, excludes_self=False)
            neighbors = neighbors or search.find_neighbors(Queries(self.metric.transform_table(table)), k)
            return _convert_to_ids(neighbors, snapshot, job)

    def iter_neighbor_batches(
        self, queries: Table, k: int, job: Job, *, k_name: str = "k"
    ) -> Iterator[tuple[slice, Neighbors]]:
        snapshot = self.snapshot
        search = Search(snapshot, self.metric.scale_exponent, None, len(queries), job)
        transformed_queries = Queries(self.metric.transform_table(queries))
        batches = search.iter_neighbor_batches(transformed_queries, check_k(k, len(snapshot), "rows", k_name))
        return ((batch, _convert_to_ids(neighbors, snapshot, job)) for batch, neighbors in batches)

    def find_neighbors_by_id(
        self,
        ids: Array,
        k: int,
        n_jobs: int | None,
        *,
        k_name: str = "k",
        allowed: IdsOrMask | None = None,
    ) -> Neighbors:
        """Return the `k` nearest other rows to each of the live rows with these distinct `ids`."""
        snapshot = self.snapshot
        is_allowed = None if allowed is None else resolve_allowed_mask(allowed, snapshot)
        k = check_k(k, len(snapshot) - 1, "other rows", k_name)
        with Job(n_jobs, "Searching", len(ids)) as job:
            search = Search(snapshot, self.metric.scale_exponent, is_allowed, len(ids), job)
            neighbors = search.find_neighbors_by_position(snapshot.find_positions(ids), k)
            return _convert_to_ids(neighbors, snapshot, job)

    def find_within_radius(
        self,
        queries: Table | None,
        radius: ArrayLike | None,
        n_jobs: int | None,
        *,
        allowed: IdsOrMask | None = None,
        recall: float | None = None,
    ) -> tuple[Array, Array, Array]:
        snapshot = self.snapshot
        is_allowed = None if allowed is None else resolve_allowed_mask(allowed, snapshot)
        transformed_queries, radii = self._prepare_radius_queries(snapshot, queries, radius)
        with Job(n_jobs, "Searching", len(radii)) as job:
            search = Search(snapshot, self.metric.scale_exponent, is_allowed, len(radii), job, recall)
            distances, positions, offsets = search.find_within_radius(transformed_queries, radii)
            return distances, snapshot.ids.convert_positions(positions, job), offsets

    def count_within_radius(
        self,
        queries: Table | None,
        radius: ArrayLike | None,
        n_jobs: int | None,
        *,
        allowed: IdsOrMask | None = None,
        recall: float | None = None,
    ) -> Array:
        """Return the number of rows that `find_within_radius` would return for each query."""
        snapshot = self.snapshot
        is_allowed = None if allowed is None else resolve_allowed_mask(allowed, snapshot)
        transformed_queries, radii = self._prepare_radius_queries(snapshot, queries, radius)
        with Job(n_jobs, "Searching", len(radii)) as job:
            search = Search(snapshot, self.metric.scale_exponent, is_allowed, len(radii), job, recall)
            return search.count_within_radius(transformed_queries, radii)

    def _prepare_radius_queries(
        self, snapshot: Snapshot, queries: Table | None, radius: ArrayLike | None
    ) -> tuple[Queries, Array]:
        """Return the transformed queries and the validated radius of each."""
        if queries is None:
            transformed_queries = make_self_queries(snapshot, snapshot.get_live_positions())
        else:
            transformed_queries = Queries(self.metric.transform_table(queries))
        allows_negative = self.metric.name == "inner_product"
        return transformed_queries, check_radii(radius, len(transformed_queries.table), allows_negative)


def _convert_to_ids(neighbors: Neighbors, snapshot: Snapshot, job: Job) -> Neighbors:
    """Return `neighbors` with ids instead of positions. It may be overwritten."""
    last_positions = neighbors.ids[:, -1]
    # Only codes that contradict their rows can hide neighbors. `item` saves a single query a reduction.
    if (last_positions.item() if len(last_positions) == 1 else last_positions.min(initial=0)) < 0:
        raise ValueError(
            "The index was loaded from a damaged file: its search structure does not match its rows."
        )
    return Neighbors(neighbors.distances, snapshot.ids.convert_positions(neighbors.ids, job))


def _make_placeholder(table: Table, metric_name: str, covariance: ArrayLike | None) -> Table:
    """Return one row with the columns of the empty `table`, on which the metric can be fitted."""
    if metric_name == "mahalanobis" and covariance is None:
        raise ValueError(
            "X has no rows from which to estimate the covariance of metric='mahalanobis'. Pass covariance=."
        )
    return replace(wrap_rows(np.zeros((1, table.n_columns))), schema=table.schema)
