"""An ensemble's predictions for each permuted group of columns, as changes to its unpermuted predictions.

Only the divergent paths that `trees.permutation.traversal` finds can change a prediction. Each of them
replaces one tree's original leaf by another.
"""

from collections.abc import Iterator

import numpy as np

from fastneighbors.core import simd
from fastneighbors.core.arrays import Array, make_balanced_chunks
from fastneighbors.core.jit.decorators import inline, kernel
from fastneighbors.core.parallel.pool import Job, TaskGenerator
from fastneighbors.core.simd.permute import PERMUTE_LANES
from trees.model.ensemble import Ensemble
from trees.model.leaves import Leaves, accumulate_leaf, replace_leaf
from trees.permutation.traversal import (
    MAX_BLOCK_ROWS,
    MAX_GROUPS,
    BlockLayout,
    PathList,
    PermutedBlock,
    unpack_path,
)
from trees.traversal.interleaved import count_max_traversals

UNPERMUTED = -1  # The group and repeat index of the baseline predictions.

_MAX_PASS_ELEMENTS = 1 << 24  # Prediction changes that one pass over the trees holds.
_MAX_BLOCK_ELEMENTS = 1 << 21  # Larger blocks have longer lists at each node, but exceed the cache.
_PREFETCH_DISTANCE_PATHS = 24


class PermutedPredictor:
    """Predicts the rows of `matrix`, of shape (n_rows, n_columns), with groups of columns permuted.

    `oob_mask` is the result of `compute_oob_mask`, and selects the trees of each row. None means all trees.
    """

    def __init__(self, ensemble: Ensemble, matrix: Array, oob_mask: Array | None, job: Job) -> None:
        self._ensemble = ensemble
        self._matrix = matrix
        self._oob_mask = oob_mask
        self._job = job
        self._trees = [ensemble.get_tree(tree_index) for tree_index in range(len(ensemble))]
        self._leaf_widths = [leaves.width for leaves in ensemble.leaves]

    def iterate_predictions(
        self, groups: list[Array], permutations: Array
    ) -> Iterator[tuple[int, int, list[Array]]]:
        """Yield `(group, repeat, means)`, where `means` is as from `predict_means`.

        The first item is the baseline, whose `group` and `repeat` are `UNPERMUTED`. `groups` has the column
        indices of each group, and `permutations` is uint32[n_repeats, n_rows].
        """
        # The number of (group, repeat) pairs whose changes fit in one pass.
        pass_capacity = max(_MAX_PASS_ELEMENTS // (len(self._matrix) * sum(self._leaf_widths)), 1)
        for repeats in make_balanced_chunks(len(permutations), min(pass_capacity, PERMUTE_LANES), 1):
            pass_permutations = permutations[repeats]
            max_groups = min(max(pass_capacity // len(pass_permutations), 1), MAX_GROUPS)
            for group_indices in _batch_disjoint_groups(groups, max_groups):
                means, changes = self._run_pass([groups[index] for index in group_indices], pass_permutations)
                if repeats.start == group_indices[0] == 0:
                    yield UNPERMUTED, UNPERMUTED, means
                for group, repeat in np.ndindex(len(group_indices), len(pass_permutations)):
                    permuted_means = [
                        mean + change[group, :, repeat] for mean, change in zip(means, changes, strict=True)
                    ]
                    yield group_indices[group], repeats.start + repeat, permuted_means
                del changes  # Free them before the next pass allocates its arrays.

    def _run_pass(self, groups: list[Array], permutations: Array) -> tuple[list[Array], list[Array]]:
        """Return each output's means, and their changes as float64[n_groups, n_rows, n_repeats, width]."""
        n_rows, n_columns = self._matrix.shape
        n_groups = len(groups)
        n_repeats = len(permutations)
        max_depth = self._ensemble.max_depth
        column_groups = np.full(n_columns, n_groups)
        for group, columns in enumerate(groups):
            column_groups[columns] = group
        means = [np.zeros((n_rows, width)) for width in self._leaf_widths]
        changes = [np.zeros((n_groups, n_rows, n_repeats, width)) for width in self._leaf_widths]

        def process_block(chunk: slice) -> TaskGenerator:
            layout = BlockLayout(
                column_groups=column_groups,
                n_groups=n_groups,
                n_repeats=n_repeats,
                n_rows=chunk.stop - chunk.start,
            )
            block = PermutedBlock(self._matrix, chunk, permutations[:, chunk], layout, max_depth)
            return self._accumulate_trees(block, chunk, means, changes)

        elements_per_row = n_repeats * n_groups * sum(self._leaf_widths) + PERMUTE_LANES * n_columns
        max_rows = min(
            _MAX_BLOCK_ELEMENTS // elements_per_row,
            MAX_BLOCK_ROWS,
            count_max_traversals(max_depth) // n_repeats,
        )
        self._job.run(process_block, make_balanced_chunks(n_rows, max_rows, self._job.n_threads))
        return means, changes

    def _accumulate_trees(
        self, block: PermutedBlock, chunk: slice, means: list[Array], changes: list[Array]
    ) -> TaskGenerator:
        """Fill the rows `chunk` of `means` and `changes`."""
        layout = block.layout
        tree_counts = np.zeros(layout.n_rows, np.int64)
        original_leaves = np.zeros(layout.n_rows, np.int64)
        change_sums = [np.zeros(change[:, chunk].shape) for change in changes]
        for tree_index, tree in enumerate(self._trees):
            rows = self._select_rows(tree_index, chunk)
            row_paths, divergent_lists = block.traverse_tree(tree, self._ensemble.child_offset_bits, rows)
            original_leaves[row_paths.items] = row_paths.nodes
            for leaves, mean, sums in zip(tree.leaves, means, change_sums, strict=True):
                _add_original_leaves(leaves, row_paths, tree_counts, mean[chunk])
                for paths in divergent_lists:
                    _add_leaf_changes(leaves, paths, original_leaves, layout, sums.reshape(-1, leaves.width))
            tree_counts[row_paths.items] += 1
            yield layout.n_rows * layout.n_repeats * layout.n_groups

        divisors = np.maximum(tree_counts, 1)[:, None]
        for leaves, mean, sums, change in zip(
            self._ensemble.leaves, means, change_sums, changes, strict=True
        ):
            leaves.finalize_mean(mean[chunk], divisors)
            np.divide(sums, divisors[:, None], out=change[:, chunk])

    def _select_rows(self, tree_index: int, chunk: slice) -> Array:
        """Return the indices, relative to `chunk`, of the rows that a tree predicts."""
        n_rows = chunk.stop - chunk.start
        if self._oob_mask is None:
            return np.arange(n_rows)
        mask_bytes = self._oob_mask[tree_index, chunk.start // 8 : chunk.stop // 8 + 1]
        is_oob = np.unpackbits(mask_bytes, bitorder="little")[chunk.start % 8 :][:n_rows]
        return np.flatnonzero(is_oob)


def _batch_disjoint_groups(groups: list[Array], max_groups: int) -> Iterator[list[int]]:
    """Yield runs of at most `max_groups` consecutive group indices whose groups share no column."""
    batch: list[int] = []
    batch_columns: set[int] = set()
    for group_index, columns in enumerate(groups):
        if len(batch) == max_groups or not batch_columns.isdisjoint(columns.tolist()):
            yield batch
            batch = []
            batch_columns = set()
        batch.append(group_index)
        batch_columns.update(columns.tolist())
    yield batch


@kernel
def _add_original_leaves(leaves: Leaves, row_paths: PathList, tree_counts: Array, means: Array) -> None:
    """Add each row's leaf to `means`, float64[n_rows, width].

    `tree_counts` is int64[n_rows], the number of trees that were already added for each row.
    """
    for index in range(len(row_paths.items)):
        row = row_paths.items[index]
        accumulate_leaf(leaves, row_paths.nodes[index], means, row, tree_counts[row])


@kernel
def _add_leaf_changes(
    leaves: Leaves, paths: PathList, original_leaves: Array, layout: BlockLayout, change_sums: Array
) -> None:
    """Add the difference between each divergent path's leaf and its row's original leaf to `change_sums`.

    `original_leaves` is int64[n_rows], and `change_sums` is float64[n_groups * n_rows * n_repeats, width].
    """
    last_index = len(paths.items) - 1
    for index in range(last_index + 1):
        upcoming_path = paths.items[np.uint64(min(index + _PREFETCH_DISTANCE_PATHS, last_index))]
        simd.prefetch(change_sums, (_get_change_index(upcoming_path, layout), 0))
        path = paths.items[index]
        _, row, _ = unpack_path(path)
        original_leaf = np.uint64(original_leaves[np.uint64(row)])
        new_leaf = np.uint64(paths.nodes[index])
        replace_leaf(leaves, original_leaf, new_leaf, change_sums, _get_change_index(path, layout))


@inline
def _get_change_index(path: int, layout: BlockLayout) -> np.uint64:
    """Return the flat index of a divergent path in an array of shape (n_groups, n_rows, n_repeats)."""
    group, row, repeat = unpack_path(path)
    return np.uint64((group * layout.n_rows + row) * layout.n_repeats + repeat)
