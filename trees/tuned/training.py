"""The steps of a tuned forest's fit, and the assembly of its stages into one ensemble."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastneighbors.core.algorithms.random import draw_seeds
from fastneighbors.core.arrays import Array
from fastneighbors.core.data.table import Schema, Table
from fastneighbors.core.parallel.pool import Job
from trees.categories.recoding import rehash_rows
from trees.categories.stored_categories import drop_unused_categories
from trees.data.targets import Targets
from trees.model.ensemble import Ensemble, EnsembleBuilder
from trees.model.fitted_tree import FittedTree
from trees.model.link import ProbabilityLink
from trees.tuned import budget, pilots
from trees.tuned.folds import make_fold_sampler, shuffle_groups
from trees.tuned.growth import ForestParams, TreeFactory
from trees.tuned.intervals import QuantileModel, fit_spread_trees
from trees.tuned.stages import Chains, Stage, estimate_excess_variances, fit_stages
from trees.tuned.targets import ClassVectors, TargetVectors, ValueVectors

_SECONDS_PER_VALUE = 5e-8  # The time of one tree, for each value in the table.


class TunedModel(NamedTuple):
    """The fitted state of a tuned forest."""

    schema: Schema  # With only the categories that the trees need.
    ensemble: Ensemble  # The trees of all stages, scaled so that their mean is the model.
    params: ForestParams  # Those of the first stage.
    stage_count: int  # The number of stages in `ensemble`.
    score: float  # The accuracy or R² of the validation rows; NaN if there are none.
    links: list[ProbabilityLink] | None  # For each output of a classifier.
    quantile_model: QuantileModel | None  # For a regressor with validation rows.


def fit_tuned_forest(
    table: Table, targets: Targets, groups: Array | None, seed: int, n_jobs: int | None
) -> TunedModel:
    """Run all the steps. `groups` has a code for each row. The result does not depend on `n_jobs`."""
    rng = np.random.default_rng(seed)
    if targets.weights is not None:  # Sums of weighted squares then stay representable.
        targets = targets._replace(weights=targets.weights / targets.weights.max())
    factory = TreeFactory(table, targets, groups, Job(n_jobs))
    vectors: TargetVectors = ClassVectors(targets) if targets.classes else ValueVectors(targets)
    shuffled_groups = shuffle_groups(groups, targets.weights, len(table), rng)
    # Small trees are mostly Python calls, which contend for the GIL.
    n_threads = Job(n_jobs).count_useful_threads(len(table) * table.n_columns * _SECONDS_PER_VALUE)

    with Job(n_threads, "Selecting parameters", pilots.TYPICAL_PILOT_COUNT * pilots.PILOT_TREE_COUNT) as job:
        pilot_seeds = draw_seeds(rng, pilots.PILOT_TREE_COUNT)
        params = pilots.select_params(factory, vectors, shuffled_groups, pilot_seeds, job)
    with Job(n_threads, "Growing trees", budget.count_max_trees(params, shuffled_groups.row_count)) as job:
        chains = Chains(factory, vectors, shuffled_groups, params, rng, job)
        fit = fit_stages(chains, vectors, params)
        spread_trees: list[FittedTree] = []
        if isinstance(vectors, ValueVectors):
            excess_variances = estimate_excess_variances(chains, fit)
            if len(chains.validation_rows):
                spread_trees, ratios = fit_spread_trees(chains, vectors, params, fit)

    tree_count = sum(len(stage.trees) for stage in fit.stages)
    sum_multiple = tree_count
    links = None
    validation = fit.predictions, chains.validation_rows, chains.validation_weights
    if isinstance(vectors, ClassVectors):
        links = vectors.fit_links(*validation)
        score = vectors.compute_score(*validation, links)
        # The first stage is left unscaled, since a pure leaf cannot store a multiple of its probabilities.
        # The ensemble's mean is then a fraction of the model, which the links reverse.
        sum_multiple = len(fit.stages[0].trees)
        links = [link._replace(scale=link.scale * sum_multiple / tree_count) for link in links]
    else:
        score = vectors.compute_score(*validation, excess_variances)

    sampler = make_fold_sampler(chains.folds, factory.source.hash_rows(targets.values, Job(n_jobs)))
    leaf_count = sum(len(tree.nodes) for stage in fit.stages for tree in stage.trees)
    # One ensemble holds the spread trees too while the categories are dropped, since they share the schema.
    builder = EnsembleBuilder(
        tree_count + len(spread_trees),
        factory.child_offset_bits,
        leaf_count + sum(len(tree.nodes) for tree in spread_trees),
    )
    for tree_index, tree in enumerate(_scale_trees(fit.stages, vectors, sum_multiple)):
        stats = tree.stats._replace(sampler=sampler, seed=tree_index % len(chains))
        builder.append_tree(tree._replace(stats=stats))
    for tree in spread_trees:
        builder.append_tree(tree)
    schema, ensemble = drop_unused_categories(table.schema, builder.build_ensemble(factory.has_missing))
    if schema is not table.schema:
        ensemble = rehash_rows(ensemble, table, targets.values, table.schema, schema, n_jobs)
    quantile_model = None
    if isinstance(vectors, ValueVectors) and spread_trees:
        spread_ensemble = ensemble.select_trees(tree_count, len(ensemble))
        quantile_model = QuantileModel(spread_trees=spread_ensemble, ratios=ratios, bounds=vectors.bounds)
        ensemble = ensemble.select_trees(0, tree_count)
    return TunedModel(
        schema=schema,
        ensemble=ensemble,
        params=params,
        stage_count=len(fit.stages),
        score=score,
        links=links,
        quantile_model=quantile_model,
    )


def _scale_trees(stages: list[Stage], vectors: TargetVectors, sum_multiple: int) -> Iterator[FittedTree]:
    """Yield the trees with the leaves of each output, so that their sum is `sum_multiple` times the model."""
    # On class indicators, squared error is the Gini impurity, so a classifier has only that criterion.
    criterion = stages[0].trees[0].stats.criterion
    for stage in stages:
        factor = stage.step * sum_multiple / len(stage.trees)
        for tree in stage.trees:
            gains = tree.stats.column_oob_gains
            stats = tree.stats._replace(
                criterion=criterion, column_oob_gains=None if gains is None else gains * factor
            )
            yield tree._replace(leaves=vectors.decode_leaves(tree.leaves[0], factor), stats=stats)
