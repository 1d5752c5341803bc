"""Neighbor search over the partitions of a Dask collection.

Each partition is indexed on its worker. Every batch of queries goes to all shards, and the client merges
their results.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache, partial, reduce
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn, Self

import dask
import numpy as np
from distributed import Client, get_client
from numpy.typing import ArrayLike

from fastneighbors.backends.base import RESULT_BYTES, Neighbors
from fastneighbors.backends.registry import BackendChoice, resolve_backend
from fastneighbors.core.algorithms.random import RandomState, resolve_fixed_seed
from fastneighbors.core.arrays import Array, make_chunks
from fastneighbors.core.dask_utils import Partitions, is_dask_collection, map_delayed
from fastneighbors.core.data.gathered_rows import GatheredRows
from fastneighbors.core.data.table import SQUARABLE_NUMBERS, Schema, wrap_rows
from fastneighbors.core.data.validation import read_matching_table
from fastneighbors.core.parallel.pool import Job
from fastneighbors.core.serialization.archive import FilePath
from fastneighbors.index import shards
from fastneighbors.index.ids.reading import read_row_ids
from fastneighbors.index.ids.sequential import SequentialIds
from fastneighbors.index.ids.table import IdTable
from fastneighbors.index.radius_search import check_estimated_matches, check_match_memory
from fastneighbors.index.shard_manifest import ShardManifest
from fastneighbors.index.validation import (
    Ids,
    IdsOrMask,
    check_k,
    check_radii,
    contains_id,
    resolve_allowed_mask,
)
from fastneighbors.metrics.metric import Metric, check_metric, fit_metric

__all__ = ["ShardedIndex"]

# The size of a batch of queries plus one shard's results. Dask warns about much larger messages.
_BATCH_BYTES = 1 << 23


type _PackedMasks = list[Array | None]  # the `packed_mask` of each shard, as `index.shards` defines it


class ShardedIndex:
    """Neighbor index with one shard per partition of a Dask collection, held on the cluster's workers.

    With exact backends, the results equal those of one `NeighborIndex` of all rows. A shard that is lost
    with its worker is rebuilt from `X`, or is read again from the directory that was loaded.

    Parameters
    ----------
    X : Dask array or Dask data frame of shape (n_rows, n_features)
        Numeric rows to index.
    metric : str, default="euclidean"
        One of "euclidean", "manhattan", "chebyshev", "minkowski", "cosine", "mahalanobis", "haversine"
        (latitude and longitude in radians) and "inner_product" (the distance is the negated product).
    backend : {"auto", "brute", "kdtree", "graph", "hnsw", "ivf"} or backend settings, default="auto"
        Search algorithm of the shards. With "auto", each shard selects its own.
    recall : float in (0, 1] or None, default=None
        Target for the mean fraction of the true neighbors that each shard returns. None means exact search,
        or 0.95 for an approximate backend.
    random_state : int, RandomState, Generator or None, default=None
        Seeds the samples with which backends are selected, built and calibrated. None is a fixed seed.
    client : distributed.Client or None, default=None
        Client of the cluster. None uses the current client.
    p : float or None, default=None
        Exponent of the "minkowski" metric. None means 2.
    covariance : array-like or data frame of shape (n_features, n_features), default=None
        Covariance matrix of the "mahalanobis" metric. If None, it is estimated from all rows of `X`, which
        the client fetches one partition at a time.
    ids : array-like or Dask collection of shape (n_rows,), default=None
        Unique id of each row: all 64-bit integers, or all strings. They are matched with the rows of `X` by
        position, and are held by the client. If None, the id of a row is its position in `X`.

    Attributes
    ----------
    metric : str
        Name of the metric.
    ids : ndarray of shape (n_rows,)
        Id of each row.
    backends : list of str
        Name of the backend of each shard. Empty partitions have no shard.

    Examples
    --------
    >>> import dask.array as da
    >>> from distributed import Client
    >>> from fastneighbors.distributed import ShardedIndex
    >>> X = da.arange(10.0, chunks=5).reshape(-1, 1)
    >>> options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    >>> with Client(n_workers=1, processes=False, **options) as client:
    ...     distances, ids = ShardedIndex(X, client=client).query([[4.25]], k=2)
    >>> ids
    array([[4, 5]])
    """

    def __init__(
        self,
        X: Any,
        metric: str = "euclidean",
        backend: BackendChoice = "auto",
        recall: float | None = None,
        random_state: RandomState = None,
        *,
        client: Client | None = None,
        p: float | None = None,
        covariance: ArrayLike | None = None,
        ids: Ids | None = None,
    ) -> None:
        if not is_dask_collection(X):
            raise TypeError(
                f"X must be a Dask array or data frame, not a {type(X).__name__}. For rows that are in "
                "memory, use NeighborIndex, or dask.array.from_array."
            )
        # Invalid parameters are rejected before any task is submitted.
        check_metric(metric, p)
        seed = resolve_fixed_seed(random_state)
        resolve_backend(backend, recall, seed)

        self._client = client or get_client()
        partitions = Partitions.from_collection(X, self._client).check_not_empty()
        n_rows = partitions.n_rows
        row_ids = (
            SequentialIds.from_row_count(n_rows)
            if ids is None
            else IdTable.from_ids(read_row_ids(self._compute_if_lazy(ids), n_rows))
        )
        summaries = self._client.compute(
            map_delayed(shards.summarize_partition, partitions.delayed_partitions), sync=True
        )
        self._manifest = ShardManifest(summaries[0].schema, metric, partitions.row_offsets, row_ids)
        build_tasks = map_delayed(
            shards.build_shard,
            partitions.delayed_partitions,
            schema=self._schema,
            metric=self._fit_metric(partitions, summaries, p, covariance),
            backend=backend,
            recall=recall,
            seed=seed,
        )
        self._compute_shards(build_tasks)

    def __len__(self) -> int:
        return len(self._manifest)

    def __contains__(self, row_id: object) -> bool:
        """Return whether a row has the id `row_id`."""
        return contains_id(row_id, self._manifest)

    def __repr__(self) -> str:
        shape = f"{len(self):,} x {self._schema.n_columns:,}"
        return f"ShardedIndex({shape}, metric={self.metric!r}, shards={len(self._shards)})"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A ShardedIndex cannot be pickled, because its shards are held by the cluster's workers. "
            "Use save and ShardedIndex.load."
        )

    @property
    def metric(self) -> str:
        """Name of the metric."""
        return self._manifest.metric_name

    @property
    def ids(self) -> Array:
        """Id of each row."""
        return self._convert_positions(np.arange(len(self)))

    def query(self, Q: Any = None, k: int = 10, *, allowed: IdsOrMask | None = None) -> tuple[Array, Array]:
        """Find the `k` nearest rows to each query. The results are returned in the client's memory.

        Parameters
        ----------
        Q : array-like, data frame or Dask collection of shape (n_queries, n_features), default=None
            Queries. If None, each indexed row is a query, and is excluded from its own results.
        k : int, default=10
            Number of neighbors per query.
        allowed : collection of ids or array-like of bool, default=None
            Rows that may be returned, as in `NeighborIndex.query`. None allows all rows.

        Returns
        -------
        distances : ndarray of shape (n_queries, k), dtype float64
            Distances to the neighbors, nearest first.
        ids : ndarray of shape (n_queries, k)
            Ids of the neighbors. Rows at equal distances are in their order in `X`.
        """
        masks, n_allowed = self._resolve_allowed(allowed)
        row_kind = "rows" if allowed is None else "allowed rows"
        if Q is None:
            k = check_k(k, max(n_allowed - 1, 0), f"other {row_kind}")
            neighbors = self._find_self_neighbors(k, masks)
        else:
            neighbors = self._find_neighbors(self._read_matrix(Q), check_k(k, n_allowed, row_kind), masks)
        return neighbors.distances, self._convert_positions(neighbors.ids)

    def query_radius(
        self, Q: Any, radius: ArrayLike, *, allowed: IdsOrMask | None = None
    ) -> tuple[Array, Array, Array]:
        """Find the rows within `radius` of each query. The results are returned in the client's memory.

        Parameters
        ----------
        Q : array-like, data frame or Dask collection of shape (n_queries, n_features)
            Queries.
        radius : float or array-like of shape (n_queries,)
            Maximum distance, inclusive.
        allowed : collection of ids or array-like of bool, default=None
            Rows that may be returned, as in `NeighborIndex.query`. None allows all rows.

        Returns
        -------
        distances : ndarray of shape (n_matches,), dtype float64
            Distances to the matching rows, query after query, and nearest first within a query.
        ids : ndarray of shape (n_matches,)
            Ids of the matching rows.
        offsets : ndarray of shape (n_queries + 1,), dtype int64
            The results of query `i` are at `offsets[i]:offsets[i + 1]`.
        """
        queries, radii = self._read_radius_queries(Q, radius)
        masks, _ = self._resolve_allowed(allowed)
        check_estimated_matches(
            len(radii),
            self._get_batch_size(1),
            len(self),
            lambda indices: self._count_matches(queries[indices], radii[indices], masks),
        )
        distance_parts = [np.empty(0)]
        position_parts = [np.empty(0, np.int64)]
        query_index_parts = [np.empty(0, np.int64)]
        n_matches = 0
        for batch in make_chunks(len(queries), self._get_batch_size(1)):
            shard_results = self._map_shards(
                partial(shards.find_shard_matches, queries[batch], radii[batch]), masks
            )
            for (distances, positions, offsets), start in zip(shard_results, self._starts, strict=True):
                n_matches += len(positions)
                check_match_memory(n_matches, batch.stop)
                distance_parts.append(distances)
                position_parts.append(positions + start)
                query_index_parts.append(np.repeat(np.arange(batch.start, batch.stop), np.diff(offsets)))
        distances = np.concatenate(distance_parts)
        query_indices = np.concatenate(query_index_parts)
        order = np.lexsort((distances, query_indices))  # It is stable, so ties stay in order.
        offsets = np.r_[0, np.bincount(query_indices, minlength=len(radii)).cumsum()]
        return distances[order], self._convert_positions(np.concatenate(position_parts)[order]), offsets

    def count_radius(self, Q: Any, radius: ArrayLike, *, allowed: IdsOrMask | None = None) -> Array:
        """Count the rows within `radius` of each query, without transferring them.

        Parameters
        ----------
        Q : array-like, data frame or Dask collection of shape (n_queries, n_features)
            Queries.
        radius : float or array-like of shape (n_queries,)
            Maximum distance, inclusive.
        allowed : collection of ids or array-like of bool, default=None
            Rows that may be counted, as in `NeighborIndex.query`. None allows all rows.

        Returns
        -------
        counts : ndarray of shape (n_queries,), dtype int64
            Number of rows that `query_radius` returns for each query.
        """
        queries, radii = self._read_radius_queries(Q, radius)
        return self._count_matches(queries, radii, self._resolve_allowed(allowed)[0])

    def save(self, path: FilePath) -> None:
        """Write the index to a directory of plain data. Each worker writes its own shards.

        Parameters
        ----------
        path : str or path-like
            Path of the directory, which the client and all workers must share. It is created if its parent
            exists. An index that it holds is replaced atomically, and other files are left as they are.
        """

        def save_shards(shard_paths: list[Path]) -> None:
            futures = self._client.map(shards.save_shard, self._shards, shard_paths, pure=False)
            for future in futures:  # Wait for all, so that none writes after the cleanup of a failed save.
                future.exception()
            self._client.gather(futures)

        self._manifest.save_directory(path, save_shards)

    @classmethod
    def load(cls, path: FilePath, *, client: Client | None = None) -> Self:
        """Read an index that `save` wrote, on any number of workers. No code from the files is run.

        Parameters
        ----------
        path : str or path-like
            Path of the directory, which the client and all workers must share.
        client : distributed.Client or None, default=None
            Client of the cluster. None uses the current client.

        Returns
        -------
        index : ShardedIndex
            An index with the saved rows, ids and settings.

        Raises
        ------
        ValueError
            If a file is damaged or does not belong to a `ShardedIndex`.
        """
        index = cls.__new__(cls)
        index._manifest, shard_paths = ShardManifest.load_directory(path)
        index._client = client or get_client()
        load_tasks = map_delayed(
            shards.load_shard,
            shard_paths,
            np.diff(index._manifest.row_offsets).tolist(),
            n_columns=index._schema.n_columns,
            metric_name=index.metric,
        )
        index._compute_shards(load_tasks)
        return index

    @property
    def _schema(self) -> Schema:
        return self._manifest.schema

    @property
    def _starts(self) -> list[int]:
        """The position of the first row of each shard."""
        return self._manifest.row_offsets[:-1]

    def _compute_shards(self, tasks: list[Any]) -> None:
        self._shards = self._client.compute(tasks)
        self.backends: list[str] = list(self._map_shards(shards.get_backend_name))

    def _fit_metric(
        self,
        partitions: Partitions,
        summaries: list[shards.PartitionSummary],
        p: float | None,
        covariance: ArrayLike | None,
    ) -> Metric:
        """Fit one metric for all shards, identical to the one that a single index would fit."""
        n_columns = self._schema.n_columns
        if self.metric == "mahalanobis" and covariance is None:
            # This holds one partition at a time, and sums in the same order as over a single array.
            @lru_cache(maxsize=1)
            def fetch_partition(partition_index: int) -> Array:
                return self._read_matrix(
                    self._client.compute(partitions.delayed_partitions[partition_index], sync=True)
                )

            all_rows = GatheredRows(
                partitions.row_offsets,
                lambda partition_index, row_indices: fetch_partition(partition_index)[row_indices],
                range(len(self)),
                n_columns,
                np.dtype(np.float64),
            )
            table = wrap_rows(all_rows)
        else:  # Any other fit depends only on the first row and the largest magnitude.
            max_abs_value = max(summary.max_abs_value for summary in summaries)
            table = wrap_rows(np.vstack([summaries[0].first_row, np.full(n_columns, max_abs_value)]))
        return fit_metric(self.metric, replace(table, schema=self._schema), Job(1), p, covariance)

    def _compute_if_lazy(self, data: Any) -> Any:
        return dask.compute(data, scheduler=self._client)[0] if is_dask_collection(data) else data

    def _read_matrix(self, data: Any) -> Array:
        data = self._compute_if_lazy(data)
        table = read_matching_table(data, SQUARABLE_NUMBERS, self._schema, "ShardedIndex", "Q")
        return table.copy_matrix(Job(1))

    def _read_radius_queries(self, Q: Any, radius: ArrayLike) -> tuple[Array, Array]:
        queries = self._read_matrix(Q)
        return queries, check_radii(radius, len(queries), allows_negative=self.metric == "inner_product")

    def _resolve_allowed(self, allowed: IdsOrMask | None) -> tuple[_PackedMasks, int]:
        """Return the mask of each shard, and the number of allowed rows."""
        if allowed is None:
            return [None] * len(self._shards), len(self)
        is_allowed = resolve_allowed_mask(self._compute_if_lazy(allowed), self._manifest)
        ranges = pairwise(self._manifest.row_offsets)
        masks: _PackedMasks = [np.packbits(is_allowed[start:stop]) for start, stop in ranges]
        return masks, int(np.count_nonzero(is_allowed))

    def _convert_positions(self, positions: Array) -> Array:
        return self._manifest.ids.convert_positions(positions, Job(1))

    def _get_batch_size(self, k: int) -> int:
        return _BATCH_BYTES // (8 * self._schema.n_columns + RESULT_BYTES * k)

    def _map_shards[Result](self, function: Callable[..., Result], *arguments: list[Any]) -> Iterator[Result]:
        """Yield `function` of each shard and its item of `arguments`, computed on the shard's worker."""
        pending = self._client.map(function, self._shards, *arguments, pure=False)[::-1]
        while pending:  # Dropping each future lets its worker free the result.
            yield pending.pop().result()

    def _count_matches(self, queries: Array, radii: Array, masks: _PackedMasks) -> Array:
        counts = np.empty(len(radii), np.int64)
        for batch in make_chunks(len(queries), self._get_batch_size(1)):
            count_matches = partial(shards.count_shard_matches, queries[batch], radii[batch])
            counts[batch] = sum(self._map_shards(count_matches, masks))
        return counts

    def _find_neighbors(self, queries: Array, k: int, masks: _PackedMasks) -> Neighbors:
        """Return the neighbors as positions."""
        neighbors = Neighbors.allocate_results(len(queries), k)
        for batch in make_chunks(len(queries), self._get_batch_size(k)):
            shard_results = self._map_shards(partial(shards.find_shard_neighbors, queries[batch], k), masks)
            global_results = (
                result._replace(ids=result.ids + start)
                for result, start in zip(shard_results, self._starts, strict=True)
            )
            merged = reduce(partial(_merge_neighbors, k), global_results)
            neighbors.distances[batch] = merged.distances
            neighbors.ids[batch] = merged.ids
        return neighbors

    def _find_self_neighbors(self, k: int, masks: _PackedMasks) -> Neighbors:
        """Search for k + 1 neighbors of each indexed row, and drop the row itself."""
        neighbors = Neighbors.allocate_results(len(self), k)
        for shard, start in zip(self._shards, self._starts, strict=True):
            queries = self._client.submit(shards.get_shard_rows, shard, pure=False).result()
            candidates = self._find_neighbors(queries, k + 1, masks)
            rows = slice(start, start + len(queries))
            is_dropped = candidates.ids == np.arange(rows.start, rows.stop)[:, None]
            # If earlier duplicates or the filter have displaced the row itself, drop the last candidate.
            is_dropped[:, -1] |= ~is_dropped.any(axis=1)
            neighbors.distances[rows] = candidates.distances[~is_dropped].reshape(-1, k)
            neighbors.ids[rows] = candidates.ids[~is_dropped].reshape(-1, k)
        return neighbors


def _merge_neighbors(k: int, earlier: Neighbors, later: Neighbors) -> Neighbors:
    """Return the `k` nearest of both. The sort is stable, so equal distances stay in order."""
    distances = np.hstack([earlier.distances, later.distances])
    ids = np.hstack([earlier.ids, later.ids])
    order = distances.argsort(kind="stable")[:, :k]
    return Neighbors(distances=np.take_along_axis(distances, order, 1), ids=np.take_along_axis(ids, order, 1))
