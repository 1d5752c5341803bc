"""Trees for any hyperparameters, row weights and residuals, from a table that is preprocessed once.

Here all outputs form one vector of `width` values: the class indicators of each output, or the standardized
regression targets. Until the model is assembled, a tree has one `ClassLeaves` that holds such vectors.
"""

import threading
from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from fastneighbors.core.arrays import Array, downcast_integers
from fastneighbors.core.data.table import Table
from fastneighbors.core.parallel.pool import Job
from trees.criteria import Gini, SquaredError
from trees.data.parameters import TreeParams
from trees.data.targets import Targets
from trees.model.bootstrap import RowSampler
from trees.model.fitted_tree import FittedTree
from trees.model.leaves import ClassLeaves, Leaves, accumulate_trees
from trees.model.nodes import count_child_offset_bits
from trees.oob.importance import OobTargets, compute_oob_gains
from trees.training.preprocessing import TrainingSpec, prepare_training_data
from trees.training.tree_builder import TreeBuilder
from trees.training.tree_trainer import find_row_leaves


class ForestParams(NamedTuple):
    """The tuned hyperparameters, with the names and meanings of `RandomForestRegressor`'s."""

    max_features: float  # A fraction of the columns.
    min_samples_leaf: int  # A number of rows.
    max_samples: float  # A fraction of the rows.

    def count_features(self, n_columns: int) -> int:
        """Return the number of columns to sample at each node."""
        return max(int(self.max_features * n_columns), 1)


class TreeRequest(NamedTuple):
    """The inputs of one tree."""

    params: ForestParams  # `max_samples` has already been applied in `draw_counts`.
    seed: int  # Determines the sampled columns and the projection of the residuals.
    draw_counts: Array  # uint32[n_rows]: the bootstrap sample.
    residuals: Array | None  # float64[n_rows, width] to fit; None fits a classifier's labels.
    importance_rows: Array  # Sorted uint32 indices of undrawn rows, on which the gains are measured.


class _Workspace(NamedTuple):
    """A builder, and the arrays from which it reads the inputs of its next tree."""

    params: TreeParams
    builder: TreeBuilder
    targets: Array  # A classifier's labels, or float64[1, n_rows] to fill.
    weights: Array  # uint32 or float64[n_rows] to fill.


class TreeFactory:
    """Preprocesses a table, and then grows trees from it on any number of threads."""

    def __init__(self, table: Table, targets: Targets, groups: Array | None, job: Job) -> None:
        self.n_rows = len(table)
        self.n_columns = table.n_columns
        self.child_offset_bits = count_child_offset_bits(self.n_rows, self.n_columns)
        self.weights = targets.weights
        # A regression tree has one target, whatever the number of outputs.
        spec_targets = targets if targets.classes else targets._replace(values=targets.values[:1])
        spec = TrainingSpec(
            table=table,
            targets=spec_targets.values,
            n_classes=spec_targets.n_classes,
            params=self._make_tree_params(ForestParams(1.0, 1, 1.0), bool(targets.classes)),
            sampler=RowSampler(n_rows=self.n_rows, weights=targets.weights, groups=groups),
            layout_rows=self.n_rows,
        )
        self._data, self._category_encoders, self.has_missing = prepare_training_data(spec, job)
        self.source = self._data.source
        self._thread_state = threading.local()
        self._stored_sampler = RowSampler(n_rows=self.n_rows)

    def grow_tree(self, request: TreeRequest) -> Generator[float, None, FittedTree]:
        """Return a tree whose leaves hold vectors. The yields report progress, in fractions of a tree."""
        residuals = request.residuals
        _, builder, targets, weights = self._get_workspace(
            request.params, is_classification=residuals is None
        )
        if residuals is not None:
            targets[0] = _project_residuals(residuals, request.seed)
        weights[:] = request.draw_counts if self.weights is None else request.draw_counts * self.weights
        tree, _ = yield from builder.build_tree(request.seed)
        oob_gains = yield from self._compute_oob_gains(tree, targets, request.importance_rows)

        leaves: Leaves
        if residuals is not None and residuals.shape[1] > 1:
            leaves = ClassLeaves.from_values(_compute_leaf_means(builder, tree, residuals))
        elif residuals is None and len(tree.leaves) == 1:
            leaves = tree.leaves[0]  # Its pure leaves stay compact.
        else:
            leaves = ClassLeaves.from_values(np.hstack([output.get_values() for output in tree.leaves]))
        stats = tree.stats._replace(
            sampler=self._stored_sampler, column_oob_gains=oob_gains, leaf_impurities=None, leaf_samples=None
        )
        if self.weights is None:
            stats = stats._replace(leaf_weights=downcast_integers(stats.leaf_weights.astype(np.uint32)))
        return tree._replace(leaves=[leaves], stats=stats)

    def find_leaves(self, tree: FittedTree, rows: Array) -> Generator[float, None, Array]:
        """Return the leaf that each of `rows`, which are sorted uint32 indices, reaches."""
        has_missing = bool(self.has_missing.any())
        return find_row_leaves(tree, self.child_offset_bits, self.source, rows, has_missing)

    def get_weights(self, rows: Array) -> Array:
        """Return the sample weights of `rows`."""
        return np.ones(len(rows)) if self.weights is None else self.weights[rows]

    def _get_workspace(self, params: ForestParams, is_classification: bool) -> _Workspace:
        """Return the calling thread's workspace, which is reused for the trees of one forest."""
        tree_params = self._make_tree_params(params, is_classification)
        workspace = getattr(self._thread_state, "workspace", None)
        if workspace is None or workspace.params != tree_params:
            data = self._data
            if not is_classification:
                data = data._replace(targets=np.empty((1, self.n_rows)), n_classes=[0])
            weights = np.empty(self.n_rows, np.uint32 if self.weights is None else np.float64)
            sampler = RowSampler(n_rows=self.n_rows, weights=weights)
            builder = TreeBuilder(data, self._category_encoders, tree_params, sampler, self.child_offset_bits)
            workspace = _Workspace(params=tree_params, builder=builder, targets=data.targets, weights=weights)
            self._thread_state.workspace = workspace
        return workspace

    def _compute_oob_gains(
        self, tree: FittedTree, targets: Array, rows: Array
    ) -> Generator[float, None, Array | None]:
        if not len(rows):
            return None
        outputs = [
            OobTargets(y_true=y_true, weights=self.weights, origin=0.0, scale=1.0) for y_true in targets
        ]
        leaf_indices = yield from self.find_leaves(tree, rows)
        gains = yield from compute_oob_gains(
            tree, self.child_offset_bits, outputs, rows, leaf_indices, self.n_columns
        )
        return gains[tree.stats.used_columns]

    def _make_tree_params(self, params: ForestParams, is_classification: bool) -> TreeParams:
        return TreeParams(
            criterion=Gini if is_classification else SquaredError,
            is_random=False,
            max_features=params.count_features(self.n_columns),
            max_depth=self.n_rows,
            max_leaves=0,
            min_split_rows=2,
            min_leaf_rows=params.min_samples_leaf,
            min_weight_fraction=0.0,
            min_impurity_decrease=0.0,
            ccp_alpha=0.0,
            monotonic=None,
        )


def add_leaf_vectors(tree: FittedTree, leaf_indices: Array, rows: Array, sums: Array) -> None:
    """Add the vectors at `leaf_indices` to the uint32 `rows` of `sums`, which is float64[:, width]."""
    if len(rows):
        accumulate_trees(tree.leaves[0], rows, leaf_indices, 0, sums)


def sum_products(first: Array, second: Array) -> Array:
    """Return the inner product of each pair of rows. Unlike BLAS, `einsum` never depends on threads."""
    return np.einsum("ij,ij->i", first, second)


def _project_residuals(residuals: Array, seed: int) -> Array:
    """Return the target of one tree's splits: the residuals along a random direction.

    A tree then takes the same time for any number of classes or outputs (A. Joly, P. Geurts and L. Wehenkel,
    "Random Forests with Random Projections of the Output Space", 2014).
    """
    if residuals.shape[1] == 1:
        return residuals[:, 0]
    return np.einsum("ij,j->i", residuals, np.random.default_rng(seed).standard_normal(residuals.shape[1]))


def _compute_leaf_means(builder: TreeBuilder, tree: FittedTree, residuals: Array) -> Array:
    """Return float64[n_leaves, width]: the mean residuals in the leaves of the builder's last tree."""
    sample = builder.sample
    row_counts = tree.stats.leaf_row_counts.astype(np.intp)
    starts = row_counts.cumsum() - row_counts
    sums = np.add.reduceat(residuals.take(sample.rows, axis=0) * sample.weights[:, None], starts)
    return sums / np.add.reduceat(sample.weights, starts)[:, None]
