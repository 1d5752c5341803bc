"""The interface between the index and the search algorithms.

A `Backend` holds settings and builds a `Searcher`. An index may consist of several searchers, whose rows
are numbered consecutively by *position*. It passes one result object to each of them in order of position:
the first initializes it, and the others merge their rows into it.

Removed and filtered rows are hidden by *tombstones*: one int32 per row, compared with the request's
`visibility_threshold`. See `fastneighbors.index.snapshot` for how their values are assigned.
"""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from fastneighbors.core.arrays import Array, as_read_only, realign_arrays
from fastneighbors.core.data.table import Table
from fastneighbors.core.memory import check_memory_request
from fastneighbors.core.parallel.pool import Job
from fastneighbors.metrics.distance import DistanceKernel
from fastneighbors.metrics.transforms import RowLayout

EMPTY_INDICES = np.empty(0, np.int32)
RESULT_BYTES = 16  # a float64 distance and an int64 id
_MAX_UNCHECKED_RESULTS = 1 << 16  # Formatting the memory check's message would slow single queries.


class SearchRequest(NamedTuple):
    """A batch of queries for one searcher, with the rows that they may return."""

    # Read-only float64[n_queries, n_columns], validated and transformed by the metric.
    queries: Array
    # int32[n_queries]: a position that each query must not return, or -1. Empty if there is none.
    excluded_positions: Array = EMPTY_INDICES
    # The position of the searcher's row 0. If it is 0, the results are still uninitialized.
    first_position: int = 0
    # The int32 result of `Searcher.arrange_tombstones`. Empty if every row is visible.
    tombstones: Array = EMPTY_INDICES
    # A row is visible if its tombstone is less than this.
    visibility_threshold: int = 1
    # The fraction of all positions that is visible.
    eligible_fraction: float = 1.0
    # The target recall of this call, or 0 for the searcher's default. Exact searchers ignore it.
    recall: float = 0.0

    def select_queries(self, selection: Array | slice) -> SearchRequest:
        excluded = self.excluded_positions[selection] if len(self.excluded_positions) else EMPTY_INDICES
        return self._replace(queries=as_read_only(self.queries[selection]), excluded_positions=excluded)


class Neighbors(NamedTuple):
    """The k nearest rows to each query, ordered by distance and then by id.

    While fewer than k rows have been found, the remaining entries have distance inf and id -1.
    """

    distances: Array  # float64[n_queries, k]
    ids: Array  # int64[n_queries, k]; searchers write positions, which the index converts to ids

    @classmethod
    def allocate_results(cls, n_queries: int, k: int) -> Neighbors:
        """Return uninitialized results, or raise `MemoryError` if they cannot fit in memory."""
        n_results = int(n_queries) * int(k)
        if n_results > _MAX_UNCHECKED_RESULTS:
            check_memory_request(
                RESULT_BYTES * n_results,
                f"The {k:,} nearest neighbors of {n_queries:,} queries",
                "k (n_neighbors in an estimator), or pass fewer queries per call",
            )
        return cls(distances=np.empty((n_queries, k)), ids=np.empty((n_queries, k), np.int64))

    @property
    def k(self) -> int:
        return self.ids.shape[1]

    def select_queries(self, selection: Array | slice) -> Neighbors:
        """Return a view for a slice, and a copy for an index array."""
        return Neighbors(distances=self.distances[selection], ids=self.ids[selection])

    def update_queries(self, indices: Array, source: Neighbors) -> None:
        """Overwrite the results of the queries at `indices`."""
        self.distances[indices] = source.distances
        self.ids[indices] = source.ids


class RadiusResults(NamedTuple):
    """The rows within each query's radius, unsorted. All are counted, and those that fit are stored."""

    radii: Array  # float64[n_queries]
    counts: Array  # int64[n_queries]; a count may exceed the query's capacity, `stop - start`
    starts: Array  # int64[n_queries], the start of each query's range in `distances` and `ids`
    stops: Array  # int64[n_queries], the end of that range
    distances: Array  # float64[total capacity]
    ids: Array  # int32[total capacity], positions

    @classmethod
    def allocate_results(cls, radii: Array, capacities: Array) -> RadiusResults:
        """Return empty results that can store `capacities[i]` rows for query `i`."""
        stops = capacities.cumsum()
        total_capacity = capacities.sum()
        return cls(
            radii=radii,
            counts=np.zeros(len(radii), np.int64),
            starts=stops - capacities,
            stops=stops,
            distances=np.empty(total_capacity),
            ids=np.empty(total_capacity, np.int32),
        )

    @property
    def k(self) -> int:
        """Always 0, which distinguishes a radius search from a k-nearest-neighbor search."""
        return 0

    def select_queries(self, indices: Array) -> RadiusResults:
        """Return results that share `distances` and `ids` with these, but have a copy of `counts`."""
        return self._replace(
            radii=self.radii[indices],
            counts=self.counts[indices],
            starts=self.starts[indices],
            stops=self.stops[indices],
        )


type SearchResults = Neighbors | RadiusResults


class Searcher(ABC):
    """A search structure over its own copy of some rows. Searching does not change later results.

    Subclasses are dataclasses. Any attribute that is not a field is a cache, and is not pickled.
    """

    name: ClassVar[str]  # as `NeighborIndex.backend` reports it
    distance_kernel: DistanceKernel
    n_rows: int

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}  # type: ignore[attr-defined]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({name: realign_arrays(value) for name, value in state.items()})

    @abstractmethod
    def search(self, request: SearchRequest, out: SearchResults, job: Job) -> None:
        """Merge this searcher's results into `out`, and advance `job` by one for each query."""

    @abstractmethod
    def get_rows(self, row_indices: Array, /) -> Array:
        """Return the transformed rows at `row_indices`, with shape (len(row_indices), n_columns)."""

    @abstractmethod
    def get_input_rows(self, row_indices: Array, /) -> Array:
        """Return the rows at `row_indices` as float32 or float64, from before the transforms."""

    @abstractmethod
    def get_layout(self) -> RowLayout:
        """Return the layout of the table from which this searcher was built."""

    def copy_table(self, row_indices: Array) -> Table:
        """Return a table of the rows at `row_indices`, from which another searcher can be built."""
        return self.get_layout().wrap_rows(self.get_input_rows(row_indices))

    @abstractmethod
    def get_exact_backend(self) -> Backend:
        """Return the exact backend for a smaller set of similar rows: recent rows, or a filtered subset."""

    @abstractmethod
    def estimate_query_rows(self) -> float:
        """Return the approximate cost of one query, as a number of exact distance computations."""

    @abstractmethod
    def prefers_subset(self, n_allowed: int, n_queries: int) -> bool:
        """Return whether indexing only the allowed rows is faster than hiding the others by tombstones."""

    def is_approximate(self, k: int, recall: float = 0.0) -> bool:
        """Return whether a search for `k` neighbors may miss true ones. `recall` is as in a request."""
        return False

    def serialize_state(self) -> dict[str, Any] | None:
        """Return the state to save besides the rows, or None if the searcher is rebuilt from its rows.

        The backend of a searcher that returns a state must have a static method `deserialize_searcher`.
        """
        return None

    @abstractmethod
    def serialize_structure(self) -> dict[str, Any]:
        """Return the arrays that loading would otherwise compute, so that a file can be mapped."""

    def get_max_recent_rows(self) -> float:
        """Return how many rows an additional exact searcher can hold without slowing queries much."""
        return self.n_rows

    def get_search_order(self) -> Array:
        """Return all row indices as int32, in an order that has good locality when the rows are queries."""
        return np.arange(self.n_rows, dtype=np.int32)

    def arrange_tombstones(self, tombstones: Array, /) -> Array:
        """Copy int32[n_rows] `tombstones` into the layout that this searcher needs in a `SearchRequest`."""
        return tombstones.copy()

    def set_tombstones(self, arranged: Array, row_indices: Array, tombstone: int, /) -> None:
        """Set the tombstone of the rows at `row_indices`, in a result of `arrange_tombstones`."""
        arranged[row_indices] = tombstone

    def select_rows(self, row_indices: Array, backend: Backend, job: Job) -> Searcher:
        """Return a searcher of the rows at `row_indices` that holds no copy or code of any other row.

        `row_indices` is increasing and not empty. `backend` is the index's configuration.
        """
        return self.get_exact_backend().build_searcher(
            self.copy_table(row_indices), self.distance_kernel, job
        )

    def try_extend(self, table: Table, job: Job) -> Searcher | None:
        """Return a searcher of `table`, which starts with these rows, or None if a rebuild is as fast."""
        return None


class Backend(Protocol):
    """The settings of a search algorithm."""

    def build_searcher(self, table: Table, distance_kernel: DistanceKernel, job: Job, /) -> Searcher:
        """Return a searcher of a copy of `table`, and advance `job` by about one in total."""
