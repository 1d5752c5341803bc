"""Collection of trained trees into an ensemble and its out-of-bag results."""

from typing import NamedTuple

import numpy as np

from fastneighbors.core.arrays import Array, count_bytes
from fastneighbors.core.memory import check_memory_request
from fastneighbors.core.parallel.ordered_executor import OrderedExecutor
from fastneighbors.core.parallel.pool import Job
from trees.data.parameters import TreeParams
from trees.data.targets import Targets
from trees.model.ensemble import Ensemble, EnsembleBuilder
from trees.oob.leaf_recorder import OobLeafRecorder
from trees.oob.named_scorer import NamedScorer
from trees.oob.score import OobAccumulator, OobPredictions
from trees.prediction.quantiles import Calibrator, OobScores, count_calibration_rows
from trees.training.tree_trainer import TrainedTree

_TREE_OVERHEAD_BYTES = 1000  # A lower bound on the size of the Python objects of one tree.
_LEAF_INDEX_BYTES = 4
_SCORER_BYTES_PER_PROBABILITY = 16  # The sum of the votes, and their mean.
# With more classes than this, and more classes than trees, out-of-bag results are stored as leaf indices.
_MAX_DENSE_CLASSES = 32


def check_forest_size(tree_count: int, array_bytes_per_tree: int = 0) -> None:
    """Raise if `tree_count` trees cannot fit in memory."""
    forest_bytes = tree_count * (_TREE_OVERHEAD_BYTES + array_bytes_per_tree)
    check_memory_request(forest_bytes, f"A forest of {tree_count:,} trees", "n_estimators")


class TrainingResult(NamedTuple):
    """The result of a fit."""

    ensemble: Ensemble  # The earlier trees of a warm start, and then the new ones.
    oob_predictions: OobPredictions | None  # None unless an out-of-bag score was requested.
    oob_scores: OobScores | None  # They calibrate quantiles; None except in regression with out-of-bag rows.


class TreeCollector:
    """Appends trees to an ensemble in `tree_index` order, and accumulates their out-of-bag results."""

    def __init__(
        self,
        n_trees: int,
        child_offset_bits: int,
        targets: Targets,
        has_oob_rows: bool,
        computes_oob_score: bool,
        scorer_name: str | None,
    ) -> None:
        """The `oob_rows` of each tree are indices into `targets`."""
        self._n_trees = n_trees
        self._targets = targets.values
        self._builder = EnsembleBuilder(n_trees, child_offset_bits)
        self._executor = OrderedExecutor()
        self._has_missing = np.zeros(1, bool)  # The first tree broadcasts this to all the columns.
        self._calibrator: Calibrator | None = None
        self._oob_scorer: OobAccumulator | OobLeafRecorder | None = None
        n_rows = targets.values.shape[1]
        if has_oob_rows and not targets.classes:
            check_forest_size(n_trees, _LEAF_INDEX_BYTES * count_calibration_rows(n_rows))
            self._calibrator = Calibrator(n_trees, n_rows, targets.weights)
        if computes_oob_score and scorer_name:
            check_memory_request(
                _SCORER_BYTES_PER_PROBABILITY * n_rows * sum(targets.n_classes),
                f"oob_score={scorer_name!r} for {n_rows:,} rows and {sum(targets.n_classes):,} classes",
                "the number of classes in y, or use oob_score='accuracy'",
            )
            scorer = NamedScorer(scorer_name, targets)
            self._oob_scorer = OobAccumulator(targets.values, targets.n_classes, scorer)
        elif computes_oob_score and max(targets.n_classes) > max(n_trees, _MAX_DENSE_CLASSES):
            check_forest_size(n_trees, _LEAF_INDEX_BYTES * n_rows)
            self._oob_scorer = OobLeafRecorder(targets.values, n_trees)
        elif computes_oob_score:
            self._oob_scorer = OobAccumulator(targets.values, targets.n_classes)

    def add_tree(self, tree_index: int, trained: TrainedTree, has_missing: Array) -> None:
        """Add a tree, in any order and from any thread. `has_missing` is bool[n_columns], for its table."""
        if tree_index == 0:  # The size of the first tree estimates that of the others.
            sampler_bytes = count_bytes(trained.tree.stats.sampler)  # All the trees share the sampler.
            check_forest_size(self._n_trees, count_bytes(trained.tree) - sampler_bytes)
        if len(trained.oob_rows) and self._calibrator:
            self._calibrator.add_tree(tree_index, trained.oob_rows, trained.oob_leaf_indices)
        self._executor.submit(tree_index, lambda: self._append_tree(trained, has_missing))

    def build_result(self, params: TreeParams, job: Job) -> TrainingResult:
        """Return the result, after all the trees have been added."""
        ensemble = self._builder.build_ensemble(self._has_missing)
        oob_scores = None
        if self._calibrator:
            is_monotonic = params.monotonic is not None
            oob_scores = self._calibrator.compute_scores(ensemble, self._targets, is_monotonic, job)
        oob_predictions = self._oob_scorer.build_predictions(ensemble, job) if self._oob_scorer else None
        return TrainingResult(ensemble=ensemble, oob_predictions=oob_predictions, oob_scores=oob_scores)

    def _append_tree(self, trained: TrainedTree, has_missing: Array) -> None:
        self._builder.append_tree(trained.tree)
        self._has_missing = self._has_missing | has_missing
        if self._oob_scorer:
            self._oob_scorer.add_tree(trained.tree.leaves, trained.oob_rows, trained.oob_leaf_indices)
