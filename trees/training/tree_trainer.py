"""Training of one tree from its seed, followed by the traversal of its out-of-bag rows."""

import threading
from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from fastneighbors.core.arrays import Array
from fastneighbors.core.parallel.pool import Job
from trees.data.source import FeatureSource
from trees.model.bootstrap import RowSampler
from trees.model.fitted_tree import FittedTree, FlatTrees
from trees.model.nodes import count_child_offset_bits
from trees.oob.importance import compute_oob_gains, prepare_oob_targets
from trees.training.preprocessing import TrainingSpec, prepare_training_data
from trees.training.tree_builder import TreeBuilder
from trees.traversal.interleaved import count_max_traversals
from trees.traversal.leaf_lookup import find_leaves

_TRAVERSALS_PER_YIELD = 1 << 16


class TrainedTree(NamedTuple):
    """A fitted tree with its out-of-bag rows."""

    tree: FittedTree
    oob_rows: Array  # Sorted uint32 indices of the rows that the tree did not draw.
    oob_leaf_indices: Array  # uint32: the leaf that each of those rows reaches.

    def with_sampler(self, sampler: RowSampler) -> TrainedTree:
        """Return a copy whose tree stores `sampler`."""
        stats = self.tree.stats._replace(sampler=sampler)
        return self._replace(tree=self.tree._replace(stats=stats))


class TreeTrainer:
    """Preprocesses the data of one `TrainingSpec`, and then trains its trees on any number of threads."""

    def __init__(self, spec: TrainingSpec, job: Job) -> None:
        self._spec = spec
        self._thread_state = threading.local()
        self._child_offset_bits = count_child_offset_bits(len(spec.table), spec.table.n_columns)
        self._data, self._encoders, self.has_missing = prepare_training_data(spec, job)
        self.source = self._data.source
        if spec.sampler.n_bootstrap_samples:
            self._oob_targets = prepare_oob_targets(spec.targets, spec.sampler.compute_oob_weights())

    def train_tree(self, seed: int) -> Generator[float, None, TrainedTree]:
        """Return the tree for `seed`. The yields report progress, in fractions of a tree."""
        tree, oob_rows = yield from self._get_thread_builder().build_tree(seed)
        leaf_indices = yield from self._find_oob_leaves(tree, oob_rows)
        if len(oob_rows):
            n_columns = self._spec.table.n_columns
            gains = yield from compute_oob_gains(
                tree, self._child_offset_bits, self._oob_targets, oob_rows, leaf_indices, n_columns
            )
            tree = tree._replace(stats=tree.stats._replace(column_oob_gains=gains[tree.stats.used_columns]))
        return TrainedTree(tree=tree, oob_rows=oob_rows, oob_leaf_indices=leaf_indices)

    def recompute_oob_leaves(
        self, tree: FittedTree, sampler: RowSampler
    ) -> Generator[float, None, TrainedTree]:
        """Return an earlier tree of a warm start, with its out-of-bag rows in the current table.

        Those are known only if the tree was trained on the same rows and groups as `sampler`, which is that
        of the current fit.
        """
        tree_sampler = tree.stats.sampler
        oob_rows = np.empty(0, np.uint32)
        if tree_sampler.has_same_rows(sampler):
            if tree_sampler.has_same_groups(sampler):
                oob_rows = tree_sampler.find_oob_rows(tree.stats.seed)
            else:  # Its gains were measured on rows whose current groups it may have been trained on.
                tree = tree._replace(stats=tree.stats._replace(column_oob_gains=None))
        leaf_indices = yield from self._find_oob_leaves(tree, oob_rows)
        return TrainedTree(tree=tree, oob_rows=oob_rows, oob_leaf_indices=leaf_indices)

    def _get_thread_builder(self) -> TreeBuilder:
        """Return the calling thread's builder, which reuses its scratch memory for each tree."""
        if not hasattr(self._thread_state, "builder"):
            self._thread_state.builder = TreeBuilder(
                self._data, self._encoders, self._spec.params, self._spec.sampler, self._child_offset_bits
            )
        return self._thread_state.builder

    def _find_oob_leaves(self, tree: FittedTree, oob_rows: Array) -> Generator[float, None, Array]:
        has_missing = bool(self.has_missing.any())
        return find_row_leaves(tree, self._child_offset_bits, self.source, oob_rows, has_missing)


def find_row_leaves(
    tree: FittedTree, child_offset_bits: int, source: FeatureSource, rows: Array, has_missing: bool
) -> Generator[float, None, Array]:
    """Return the uint32 index of the leaf that each of `rows`, which are sorted, reaches in `tree`."""
    leaf_indices = np.empty(len(rows), np.uint32)
    max_rows = min(count_max_traversals(tree.stats.depth), _TRAVERSALS_PER_YIELD)
    flat_tree = FlatTrees(
        nodes=tree.nodes,
        child_offset_bits=child_offset_bits,
        roots=np.array([tree.root]),
        category_encodings=tree.category_encodings,
        max_depth=tree.stats.depth,
    )
    for chunk, chunk_rows, row_indices in source.iterate_row_chunks(rows, max_rows, has_missing):
        leaf_indices[chunk] = find_leaves(flat_tree, chunk_rows, row_indices)
        yield 0
    return leaf_indices
