"""Trains a forest on data that no single worker can hold, with each tree trained on one random shard.

Training proceeds in rounds. In each round the partitions are read again, and every worker holds one shard.

The rows of all other shards are out of bag for a tree, but predicting them would take as long as the fit.
So the client keeps a small holdout sample that is in no shard, and uses it as the out-of-bag rows. A
holdout row is not out of bag for the trees whose shard has one of its duplicates.
"""

import math
from functools import partial

import numpy as np
from distributed import Client, Future
from sklearn.base import clone

from fastneighbors.core.algorithms.random import draw_seeds
from fastneighbors.core.arrays import Array, make_chunks
from fastneighbors.core.dask_utils import map_delayed
from fastneighbors.core.data.duplicates import find_duplicate_groups
from fastneighbors.core.data.table import Table
from fastneighbors.core.data.targets import read_weights, stack_outputs
from fastneighbors.core.parallel.pool import Job, TaskGenerator
from trees.data.parameters import TreeParams, resolve_tree_params
from trees.data.source import DenseSource
from trees.data.targets import Targets
from trees.distributed.scheduler import ShardAssignment, Worker, WorkerDataset, list_workers, train_shards
from trees.distributed.sharding import HOLDOUT_SHARD, PartitionedDataset, RowSharder, ShardPiece
from trees.estimators.base_forest import BaseForest
from trees.model.bootstrap import RowSampler, is_balanced_subsample, resolve_max_samples
from trees.model.nodes import count_child_offset_bits
from trees.training.preprocessing import TrainingSpec
from trees.training.tree_collector import TreeCollector
from trees.training.tree_trainer import TrainedTree, find_row_leaves

_MAX_HOLDOUT_FRACTION = 0.05
_MAX_HOLDOUT_ROWS = 20_000


class ShardedTrainer:
    """One fit of `forest` on shards of `dataset` that have at most `max_rows` rows each."""

    # The first round sets these, once the holdout rows have arrived.
    _holdout_pieces: list[Future]
    _holdout_table: Table
    _holdout_targets: Targets
    _holdout_source: DenseSource
    _sampler: RowSampler
    _collector: TreeCollector

    def __init__(
        self, forest: BaseForest, client: Client, dataset: PartitionedDataset, max_rows: int
    ) -> None:
        settings = forest._validate_settings()
        if settings.is_warm_start:
            raise ValueError("warm_start cannot add to a forest from data that is too large for one worker.")
        self._forest = forest
        self._client = client
        self._dataset = dataset
        self._settings = settings
        self._oob_rows: dict[int, Array] = {}  # uint32 indices into the holdout, by tree index.

        holdout_fraction = 0.0
        if settings.bootstrap:
            holdout_fraction = min(_MAX_HOLDOUT_FRACTION, _MAX_HOLDOUT_ROWS / dataset.n_rows)
        n_training_rows = dataset.n_rows - int(holdout_fraction * dataset.n_rows)
        n_shards = math.ceil(n_training_rows / max_rows)
        self._has_holdout = n_training_rows < dataset.n_rows
        self._n_shard_rows = n_training_rows // n_shards  # Some shards have one row more.

        schema = dataset.metadata.schema
        self._params = resolve_tree_params(
            forest, forest._splitter, forest._criteria, self._n_shard_rows, schema
        )
        self._child_offset_bits = count_child_offset_bits(self._n_shard_rows + 1, schema.n_columns)
        self._n_bootstrap_samples = resolve_max_samples(
            forest.max_samples, self._n_shard_rows, None, settings.bootstrap
        )
        *self._tree_seeds, sharding_seed = draw_seeds(forest.random_state, settings.n_trees + 1)
        self._sharder = RowSharder(
            metadata=dataset.metadata,
            n_shards=n_shards,
            holdout_fraction=holdout_fraction,
            seed=sharding_seed,
        )
        self._shard_tree_indices = np.array_split(
            np.arange(settings.n_trees), min(n_shards, settings.n_trees)
        )

    def fit_forest(self) -> None:
        """Train all trees, and store them in the forest."""
        pending_shards = list(range(len(self._shard_tree_indices)))
        with Job(1, "Growing trees", self._settings.n_trees, bool(self._forest.verbose)) as job:
            while pending_shards:
                workers = list_workers(self._client)
                assignments = self._submit_shards(pending_shards[: len(workers)], workers, job)
                del pending_shards[: len(workers)]
                train_shards(
                    self._client, workers, assignments, self._n_shard_rows, partial(self._add_tree, job)
                )
                del assignments  # Release this round's shards before the next ones are read.
        result = self._collector.build_result(self._params, job)
        self._forest._store_training_result(
            result, self._params, self._holdout_table, self._holdout_targets, is_holdout=True
        )

    def _submit_shards(self, shards: list[int], workers: list[Worker], job: Job) -> list[ShardAssignment]:
        """Start to assemble each shard on its worker. In the first round, also fetch the holdout rows."""
        is_first_round = shards[0] == 0
        requested_shards = [*shards, HOLDOUT_SHARD] if is_first_round else shards
        dataset = self._dataset
        partition_pieces = map_delayed(
            self._sharder.split_partition,
            dataset.X_partitions,
            dataset.y_partitions,
            dataset.weight_partitions,
            dataset.start_rows,
            shards=requested_shards,
        )
        futures = self._client.compute(
            [pieces[index] for index in range(len(requested_shards)) for pieces in partition_pieces]
        )
        shard_pieces = [futures[chunk] for chunk in make_chunks(len(futures), len(partition_pieces))]
        if is_first_round:
            self._holdout_pieces = shard_pieces.pop()
            self._prepare_holdout(self._client.gather(self._holdout_pieces), job)
        # This ends before the shards are assembled, so that a worker never holds both copies.
        oob_futures = [
            self._client.submit(
                _find_oob_rows, self._sharder, self._holdout_pieces, pieces, **worker.submit_options
            )
            for pieces, worker in zip(shard_pieces, workers, strict=False)
        ]
        for shard, rows in zip(shards, self._client.gather(oob_futures), strict=True):
            self._oob_rows |= dict.fromkeys(self._shard_tree_indices[shard].tolist(), rows)

        build_dataset = partial(
            _build_worker_dataset, clone(self._forest), self._sharder, self._params, self._n_shard_rows
        )
        return [
            ShardAssignment(
                dataset=self._client.submit(build_dataset, pieces, **worker.submit_options),
                seeds={index: self._tree_seeds[index] for index in self._shard_tree_indices[shard].tolist()},
            )
            for shard, pieces, worker in zip(shards, shard_pieces, workers, strict=False)
        ]

    def _prepare_holdout(self, pieces: list[ShardPiece], job: Job) -> None:
        table, target_values, weights = self._sharder.concatenate_pieces(pieces)
        has_weights = weights is not None and weights.any()
        self._holdout_targets = Targets(
            values=target_values,
            classes=self._dataset.metadata.classes,
            weights=read_weights(weights, len(table)) if has_weights else None,
        )
        self._holdout_table = table
        self._holdout_source = DenseSource(table, job, needs_matrix=True)

        class_weight = getattr(self._forest, "class_weight", None)
        if self._n_bootstrap_samples:
            is_rebalanced = is_balanced_subsample(class_weight)
        else:  # The weights stay on the workers, so only this flag shows that leaves are weighted.
            is_rebalanced = weights is not None or class_weight is not None
        # The sampler has no row hashes, so `permutation_importance` never matches rows to training rows.
        self._sampler = RowSampler(
            n_rows=self._n_shard_rows,
            n_bootstrap_samples=self._n_bootstrap_samples,
            is_rebalanced=is_rebalanced,
        )
        self._collector = TreeCollector(
            self._settings.n_trees,
            self._child_offset_bits,
            self._holdout_targets,
            self._has_holdout,
            self._settings.compute_oob and self._has_holdout,
            self._settings.scorer_name,
        )

    def _add_tree(self, job: Job, tree_index: int, trained: TrainedTree, has_missing: Array) -> None:
        """Pass a tree to the collector, with the holdout rows in place of its out-of-bag rows."""

        def predict_holdout(rows: Array) -> TaskGenerator:
            leaf_indices = yield from find_row_leaves(
                trained.tree, self._child_offset_bits, self._holdout_source, rows, True
            )
            evaluated = TrainedTree(tree=trained.tree, oob_rows=rows, oob_leaf_indices=leaf_indices)
            self._collector.add_tree(tree_index, evaluated.with_sampler(self._sampler), has_missing)
            yield 1

        job.run(predict_holdout, [self._oob_rows.pop(tree_index)])


def _find_oob_rows(sharder: RowSharder, holdout_pieces: list[ShardPiece], pieces: list[ShardPiece]) -> Array:
    """Return the uint32 indices of the holdout rows that have no duplicate in the shard of `pieces`."""
    rows = np.arange(sum(len(piece.values) for piece in holdout_pieces), dtype=np.uint32)
    if not len(rows):
        return rows
    table, target_values, _ = sharder.concatenate_pieces([*holdout_pieces, *pieces])
    groups = find_duplicate_groups(table, target_values, Job(1))
    return rows if groups is None else rows[~np.isin(groups[: len(rows)], groups[len(rows) :])]


def _build_worker_dataset(
    forest: BaseForest, sharder: RowSharder, params: TreeParams, layout_rows: int, pieces: list[ShardPiece]
) -> WorkerDataset:
    """Assemble one shard on a worker, and derive its weights and row sampler as a local fit would."""
    table, target_values, weights = sharder.concatenate_pieces(pieces)
    classes = sharder.metadata.classes
    outputs = list(map(np.take, classes, target_values, strict=True)) if classes else list(target_values)
    shard_targets, sampler = forest._read_targets_and_sampler(
        table, stack_outputs(outputs), weights, bool(forest.bootstrap)
    )
    # A shard may lack some classes, so its trees use the classes and the codes of the whole dataset.
    shard_targets._replace(classes=classes).check_criterion(params)
    spec = TrainingSpec(
        table=table,
        targets=target_values,
        n_classes=sharder.metadata.n_classes,
        params=params,
        sampler=sampler,
        layout_rows=layout_rows,
    )
    return WorkerDataset(spec)
