"""Training of an ensemble's trees in parallel. The result does not depend on the number of threads."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from fastneighbors.core.arrays import Array
from fastneighbors.core.data.table import Table
from fastneighbors.core.parallel.pool import Job, TaskGenerator
from trees.data.parameters import TreeParams
from trees.data.targets import Targets
from trees.model.bootstrap import RowSampler
from trees.model.ensemble import Ensemble
from trees.model.nodes import count_child_offset_bits
from trees.training.preprocessing import TrainingSpec, open_feature_source
from trees.training.tree_collector import TrainingResult, TreeCollector
from trees.training.tree_trainer import TrainedTree, TreeTrainer

_SECONDS_PER_VALUE = 7e-9  # For one row in one sampled column, at one level of a tree.
_OVERHEAD_LEVELS = 3  # The cost of sampling, leaf values and out-of-bag rows, in levels.

# Receives a tree's index, the tree, and bool[n_columns]: whether each column of its table has missing values.
type TreeCallback = Callable[[int, TrainedTree, Array], None]
# Trains a tree in another process for each seed, given by tree index, and passes each tree to the callback.
type RemoteExecutor = Callable[[TrainingSpec, dict[int, int], TreeCallback], None]


class TrainingPlan(NamedTuple):
    """The settings of one fit."""

    params: TreeParams  # The hyperparameters of each tree.
    sampler: RowSampler  # Selects and weights the rows of each tree.
    seeds: list[int]  # One for each new tree.
    earlier_trees: Ensemble | None = None  # The trees that a warm start keeps.
    computes_oob_score: bool = False  # Whether to compute out-of-bag predictions and their score.
    scorer_name: str | None = None  # The scikit-learn scorer of that score; None for accuracy or R².
    n_jobs: int | None = None  # The estimator's parameter of that name.
    is_verbose: bool = False  # Whether the estimator's `verbose` requests a progress bar.
    remote_executor: RemoteExecutor | None = None  # Trains the new trees; None trains them in this process.


def fit_ensemble(table: Table, targets: Targets, plan: TrainingPlan) -> TrainingResult:
    """Train a tree for each of `plan.seeds`, and return them after the earlier trees of `plan`."""
    earlier_trees = plan.earlier_trees
    remote_executor = plan.remote_executor
    n_earlier_trees = len(earlier_trees or ())
    seeds = dict(enumerate(plan.seeds, n_earlier_trees))
    n_trees = n_earlier_trees + len(seeds)
    child_offset_bits = count_child_offset_bits(len(table), table.n_columns)
    # All the trees of an ensemble must use the column layout of the first fit.
    layout_rows = earlier_trees.tree_stats[0].sampler.n_rows if earlier_trees else len(table)
    spec = TrainingSpec(table, targets.values, targets.n_classes, plan.params, plan.sampler, layout_rows)

    table_job = Job(plan.n_jobs)
    # The estimate is for one tree, because small trees are mostly Python calls, which contend for the GIL.
    n_tree_threads = table_job.count_useful_threads(_estimate_tree_seconds(len(table), plan.params))
    with Job(n_tree_threads, "Growing trees", len(seeds), plan.is_verbose) as tree_job:
        if n_tree_threads == table_job.n_threads:
            table_job = tree_job  # This shows the progress bar during a long preprocessing too.
        # The earlier trees of a warm start are always traversed in this process.
        local_indices = range(n_earlier_trees if remote_executor else n_trees)
        trainer = TreeTrainer(spec, table_job) if local_indices else None
        source = trainer.source if trainer else open_feature_source(spec, table_job)
        sampler = plan.sampler
        has_oob_rows = sampler.n_bootstrap_samples > 0
        if has_oob_rows:
            sampler = _attach_row_hashes(sampler, source.hash_rows(targets.values, table_job), earlier_trees)
        sampler = sampler.drop_unused_weights()
        collector = TreeCollector(
            n_trees, child_offset_bits, targets, has_oob_rows, plan.computes_oob_score, plan.scorer_name
        )

        def add_local_tree(tree_index: int) -> TaskGenerator:
            assert trainer
            if earlier_trees and tree_index < n_earlier_trees:
                trained = yield from trainer.recompute_oob_leaves(earlier_trees.get_tree(tree_index), sampler)
                collector.add_tree(tree_index, trained, earlier_trees.has_missing | trainer.has_missing)
            else:
                trained = yield from trainer.train_tree(seeds[tree_index])
                collector.add_tree(tree_index, trained.with_sampler(sampler), trainer.has_missing)

        def add_remote_tree(tree_index: int, trained: TrainedTree, has_missing: Array) -> None:
            collector.add_tree(tree_index, trained.with_sampler(sampler), has_missing)
            tree_job.advance_progress(1)

        tree_job.run(add_local_tree, local_indices)
        if remote_executor:
            remote_executor(spec, seeds, add_remote_tree)
        return collector.build_result(plan.params, tree_job)


def _estimate_tree_seconds(n_rows: int, params: TreeParams) -> float:
    """Estimate the kernel time of one tree, which is typically twice as deep as a balanced one."""
    depth = min(params.max_depth, 2 * n_rows.bit_length())
    return n_rows * params.max_features * (depth + _OVERHEAD_LEVELS) * _SECONDS_PER_VALUE


def _attach_row_hashes(sampler: RowSampler, row_hashes: Array, earlier_trees: Ensemble | None) -> RowSampler:
    """Return `sampler` with `row_hashes`. If an earlier fit had the same rows, its arrays are shared."""
    sampler = replace(sampler, row_hashes=row_hashes)
    if not earlier_trees:
        return sampler
    latest_sampler = earlier_trees.tree_stats[-1].sampler
    if sampler.has_same_rows(latest_sampler) and sampler.groups is None and latest_sampler.groups is not None:
        raise ValueError(
            "With warm_start, these rows need groups, because the fitted trees were trained on them with "
            "groups. Pass the same groups again, or set warm_start=False."
        )
    for stats in earlier_trees.tree_stats:
        if sampler.has_same_rows(stats.sampler):
            groups = stats.sampler.groups if sampler.has_same_groups(stats.sampler) else sampler.groups
            return replace(sampler, row_hashes=stats.sampler.row_hashes, groups=groups)
    return sampler
