"""Splits the rows of a Dask collection into random shards of equal size, however the rows are sorted."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from distributed import Client
from sklearn.base import clone

from fastneighbors.core.arrays import Array
from fastneighbors.core.columns.encodings import NUMBERS, merge_encodings
from fastneighbors.core.dask_utils import Partitions, map_delayed
from fastneighbors.core.data.table import Schema, Table
from fastneighbors.core.data.targets import read_labels
from fastneighbors.core.data.validation import ANY_COLUMNS, read_matching_table
from trees.data.targets import count_classes, read_known_targets
from trees.estimators.base_forest import BaseForest

HOLDOUT_SHARD = -1  # The shard index of the rows that no tree is trained on.

_MAX_FLOAT32_CATEGORIES = 2**24  # float32 represents every integer code below this.


class DatasetMetadata(NamedTuple):
    """The encoding of a partition, or the common encoding of all partitions that every tree must use."""

    schema: Schema  # The labels and encodings of the columns.
    classes: list[Array] | None  # The class labels of each output, or None for regression.
    n_outputs: int  # The number of target columns.
    dtype: np.dtype  # float32 or float64, for the encoded values.

    @property
    def n_classes(self) -> list[int]:
        """The number of classes of each output, or 0 for regression."""
        return count_classes(self.classes, self.n_outputs)


class PartitionedDataset(NamedTuple):
    """The arguments of `fit`, as aligned lazy partitions."""

    X_partitions: Sequence[Any]  # The partitions of X.
    y_partitions: Sequence[Any]  # The targets of each partition.
    weight_partitions: Sequence[Any]  # The sample weights of each partition.
    start_rows: list[int]  # The index of each partition's first row.
    n_rows: int  # The total over all partitions.
    metadata: DatasetMetadata  # Merged over all partitions.


class ShardPiece(NamedTuple):
    """The rows that one partition contributes to one shard."""

    values: Array  # [n_rows, n_columns], encoded, in the metadata's dtype.
    targets: Array  # [n_outputs, n_rows], class indices or values.
    weights: Array | None  # [n_rows], not yet validated.


def open_partitioned_dataset(
    forest: BaseForest, X: Any, y: Any, sample_weight: Any, client: Client
) -> PartitionedDataset:
    """Align `y` and `sample_weight` with the Dask collection `X`, and read every partition's metadata."""
    partitions = Partitions.from_collection(X, client).check_not_empty()
    y_partitions = partitions.partition_like(y, "y", client)
    weight_partitions = partitions.partition_like(sample_weight, "sample_weight", client)
    tasks = map_delayed(
        _read_partition_metadata, partitions.delayed_partitions, y_partitions, forest=clone(forest)
    )
    return PartitionedDataset(
        X_partitions=partitions.delayed_partitions,
        y_partitions=y_partitions,
        weight_partitions=weight_partitions,
        start_rows=partitions.row_offsets[:-1],
        n_rows=partitions.n_rows,
        metadata=_merge_metadata(client.compute(tasks, sync=True)),
    )


def _read_partition_metadata(X: Any, y: Any, forest: BaseForest) -> DatasetMetadata:
    table = forest._read_training_table(X)
    targets = forest._read_targets(y, None, None, len(table))
    return DatasetMetadata(
        schema=table.schema, classes=targets.classes, n_outputs=len(targets.values), dtype=table.dtype
    )


def _merge_metadata(partitions: Sequence[DatasetMetadata]) -> DatasetMetadata:
    """Return metadata with the union of the partitions' categories and classes."""
    schema = partitions[0].schema
    if any(partition.schema.encodings for partition in partitions):
        partition_encodings = [
            partition.schema.encodings or [NUMBERS] * schema.n_columns for partition in partitions
        ]
        encodings = tuple(
            merge_encodings(column_encodings, f"X column {schema.format_column_name(column)}")
            for column, column_encodings in enumerate(zip(*partition_encodings, strict=True))
        )
        schema = schema._replace(encodings=encodings)

    classes = partitions[0].classes
    if classes:
        partition_classes = [partition.classes or () for partition in partitions]
        output_labels = map(np.concatenate, zip(*partition_classes, strict=True))
        classes = [read_labels(labels, len(labels))[0] for labels in output_labels]

    is_float32 = (
        all(partition.dtype == np.float32 for partition in partitions)
        and schema.count_categories().max() < _MAX_FLOAT32_CATEGORIES
    )
    return DatasetMetadata(
        schema=schema,
        classes=classes,
        n_outputs=partitions[0].n_outputs,
        dtype=np.dtype(np.float32 if is_float32 else np.float64),
    )


@dataclass(frozen=True)
class RowSharder:
    """Assigns an equal, random fraction of each partition's rows to each shard."""

    metadata: DatasetMetadata  # How the rows are encoded.
    n_shards: int  # Not counting the holdout.
    holdout_fraction: float  # The fraction of the rows that go to `HOLDOUT_SHARD`.
    seed: int  # With a partition's first row, it determines the assignment.

    def split_partition(
        self, X: Any, y: Any, weights: Any, start_row: int, shards: list[int]
    ) -> list[ShardPiece]:
        """Return the piece of each of `shards` in the partition that starts at `start_row`."""
        metadata = self.metadata
        table = read_matching_table(X, ANY_COLUMNS, metadata.schema, "the forest")
        targets = read_known_targets(y, metadata.classes, metadata.n_outputs, len(table))
        row_shards = self._assign_shards(start_row, len(table))
        values = table.read_rows(slice(0, len(table))).astype(metadata.dtype, copy=False)
        masks = (row_shards == shard for shard in shards)
        return [
            ShardPiece(
                values=values[mask],
                targets=targets[:, mask],
                weights=None if weights is None else weights[mask],
            )
            for mask in masks
        ]

    def concatenate_pieces(self, pieces: Sequence[ShardPiece]) -> tuple[Table, Array, Array | None]:
        """Return a shard's table, its targets as uint32 or float64 [n_outputs, n_rows], and its weights."""
        metadata = self.metadata
        values = np.concatenate([piece.values for piece in pieces])
        table = Table([values], metadata.schema, "X", ANY_COLUMNS, metadata.dtype)
        target_dtype = np.uint32 if metadata.classes else np.float64
        targets = np.ascontiguousarray(np.hstack([piece.targets for piece in pieces]), target_dtype)
        weights = [piece.weights for piece in pieces if piece.weights is not None]
        return table, targets, np.concatenate(weights) if weights else None

    def _assign_shards(self, start_row: int, n_rows: int) -> Array:
        """Return the shard index of each row of a partition, by round robin in a random order."""
        ranks = np.random.default_rng([self.seed, start_row]).permutation(n_rows)
        n_holdout_before = int(self.holdout_fraction * start_row)
        n_holdout = int(self.holdout_fraction * (start_row + n_rows)) - n_holdout_before
        # Continuing the count of the earlier partitions keeps the shards even, however small partitions are.
        training_ranks = ranks - n_holdout + start_row - n_holdout_before
        return np.where(ranks < n_holdout, HOLDOUT_SHARD, training_ranks % self.n_shards)
