"""The tasks that the workers of a `ShardedIndex` run. Dask gives each task one thread.

A shard is a `DenseIndex` whose ids are its positions. `packed_mask` is `numpy.packbits` of the mask of its
allowed rows, or None to allow all of them. `queries` is a matrix that the client has validated.
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastneighbors.backends.base import Neighbors
from fastneighbors.backends.registry import BackendChoice
from fastneighbors.core.arrays import Array
from fastneighbors.core.data.table import SQUARABLE_NUMBERS, Schema, wrap_rows
from fastneighbors.core.data.validation import read_matching_table, read_training_table
from fastneighbors.core.parallel.pool import Job
from fastneighbors.core.serialization.archive import load_model, save_model
from fastneighbors.core.serialization.reader import FieldReader
from fastneighbors.index.dense_index import DenseIndex
from fastneighbors.index.serialization import BACKEND_CODECS
from fastneighbors.metrics.metric import Metric

_FILE_KIND = "IndexShard"


class PartitionSummary(NamedTuple):
    schema: Schema  # of this partition alone
    first_row: Array  # float64[1, n_columns]
    max_abs_value: float  # over all rows and columns


def summarize_partition(partition: Any) -> PartitionSummary:
    table = read_training_table(partition, SQUARABLE_NUMBERS)
    return PartitionSummary(
        schema=table.schema,
        first_row=table.read_rows(slice(0, 1)).astype(np.float64),
        max_abs_value=table.check_values(Job(1)),
    )


def build_shard(
    partition: Any, schema: Schema, metric: Metric, backend: BackendChoice, recall: float | None, seed: int
) -> DenseIndex:
    table = read_matching_table(partition, SQUARABLE_NUMBERS, schema, "ShardedIndex")
    return DenseIndex.from_table(table, metric, backend, recall, n_jobs=1, seed=seed)


def save_shard(shard: DenseIndex, path: Path) -> None:
    save_model(path, _FILE_KIND, shard.serialize_state(1), BACKEND_CODECS)


def load_shard(path: Path, n_rows: int, n_columns: int, metric_name: str) -> DenseIndex:
    """Read a shard, which must have the shape and the metric that the manifest states."""

    def deserialize_shard(reader: FieldReader) -> DenseIndex:
        shard = DenseIndex.deserialize_state(reader, n_columns, 1)
        reader.check_condition(
            len(shard) == shard.next_id == n_rows and shard.metric_name == metric_name,
            f"have {n_rows:,} rows and the metric {metric_name!r}",
        )
        return shard

    return load_model(path, _FILE_KIND, deserialize_shard, BACKEND_CODECS)


def get_backend_name(shard: DenseIndex) -> str:
    return shard.backend_name


def get_shard_rows(shard: DenseIndex) -> Array:
    return shard.get_rows(shard.ids, n_jobs=1)


def find_shard_neighbors(queries: Array, k: int, shard: DenseIndex, packed_mask: Array | None) -> Neighbors:
    """Return `k` neighbors of each query, or fewer if the shard has fewer allowed rows."""
    allowed = _unpack_mask(packed_mask, shard)
    k = min(k, len(shard) if allowed is None else int(np.count_nonzero(allowed)))
    if not k:
        return Neighbors.allocate_results(len(queries), 0)
    return shard.find_neighbors(wrap_rows(queries), k, n_jobs=1, allowed=allowed)


def find_shard_matches(
    queries: Array, radii: Array, shard: DenseIndex, packed_mask: Array | None
) -> tuple[Array, Array, Array]:
    return shard.find_within_radius(wrap_rows(queries), radii, 1, allowed=_unpack_mask(packed_mask, shard))


def count_shard_matches(queries: Array, radii: Array, shard: DenseIndex, packed_mask: Array | None) -> Array:
    return shard.count_within_radius(wrap_rows(queries), radii, 1, allowed=_unpack_mask(packed_mask, shard))


def _unpack_mask(packed_mask: Array | None, shard: DenseIndex) -> Array | None:
    return None if packed_mask is None else np.unpackbits(packed_mask, count=len(shard)).view(bool)
