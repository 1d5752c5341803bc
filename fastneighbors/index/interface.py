"""The interface through which the estimators search their training rows."""

from collections.abc import Iterator
from typing import Any, Protocol

from numpy.typing import ArrayLike

from fastneighbors.backends.base import Neighbors
from fastneighbors.core.arrays import Array
from fastneighbors.core.data.table import Table
from fastneighbors.core.parallel.pool import Job


class SearchIndex(Protocol):
    """An index that is searched with tables that the caller has already read and validated.

    `DenseIndex` and `SparseIndex` implement it. Where `queries` is None, each indexed row is a query, and
    is excluded from its own results. `k_name` is the name of the user's parameter, for error messages.
    """

    @property
    def metric_name(self) -> str: ...

    @property
    def backend_name(self) -> str: ...

    def __len__(self) -> int: ...

    def find_neighbors(
        self, queries: Table | None, k: int, n_jobs: int | None, *, k_name: str = "k"
    ) -> Neighbors:
        """Return the `k` nearest rows to each query."""

    def iter_neighbor_batches(
        self, queries: Table, k: int, job: Job, *, k_name: str = "k"
    ) -> Iterator[tuple[slice, Neighbors]]:
        """Yield each batch of `queries` with its `k` nearest rows, so that memory use stays bounded."""

    def find_within_radius(
        self, queries: Table | None, radius: ArrayLike | None, n_jobs: int | None
    ) -> tuple[Array, Array, Array]:
        """Return the distances and ids of the rows within `radius`, and each query's offset into them."""

    def serialize_state(self, n_jobs: int | None) -> dict[str, Any]:
        """Return the state that the class's `deserialize_state` method reads."""
