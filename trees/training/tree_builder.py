"""Builds a tree from a seed: samples rows, encodes categories, grows, prunes and computes the leaves."""

import math
from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from fastneighbors.core.arrays import Array, downcast_integers
from trees.criteria import AbsoluteError
from trees.criteria.impurity import compute_class_impurity, compute_loss
from trees.data.categorical import N_ENCODING_FOLDS, TargetEncoder
from trees.data.parameters import TreeParams
from trees.model.bootstrap import RowSampler
from trees.model.fitted_tree import FittedTree, TreeStats
from trees.model.leaves import Leaves, ValueLeaves
from trees.model.topology import compute_leaf_ranges
from trees.splitting.monotonic import compute_leaf_bounds
from trees.splitting.split_records import LinkedTree, link_tree
from trees.training.grower import Sample, TreeGrower
from trees.training.leaf_values import (
    compute_class_leaves,
    compute_mean_leaves,
    compute_weighted_medians,
    sample_leaf_rows,
    sum_leaf_weights,
)
from trees.training.preprocessing import TrainingData
from trees.training.pruning import prune_splits

# Smaller weights are raised to this fraction of the largest, or products of weights would underflow.
_MIN_RELATIVE_WEIGHT = 1e-60


class _LeafSummary(NamedTuple):
    """The leaves, and the fields of `TreeStats` that are None if they can be derived from the leaves."""

    leaves: list[Leaves]  # For each output.
    leaf_impurities: Array | None  # float64[n_leaves]
    leaf_samples: Array | None  # float64[n_outputs, n_leaves]
    gains: Array | None  # float64[n_splits]
    split_values: Array | None  # float64[n_splits, n_outputs]


class TreeBuilder:
    """Builds trees one at a time on one thread, and reuses its scratch memory."""

    def __init__(
        self,
        data: TrainingData,
        encoders: dict[int, TargetEncoder],
        params: TreeParams,
        sampler: RowSampler,
        child_offset_bits: int,
    ) -> None:
        self._data = data
        self._encoders = encoders
        self._params = params
        self._sampler = sampler
        self._child_offset_bits = child_offset_bits
        self._grower = TreeGrower(data, params)

    @property
    def sample(self) -> Sample:
        """The sample of the latest tree, in leaf order. It is valid until the next `build_tree`."""
        return self._sample

    def build_tree(self, seed: int) -> Generator[float, None, tuple[FittedTree, Array]]:
        """Yield progress in fractions of the tree. Return the tree and its out-of-bag rows."""
        weights, oob_rows = self._sampler.compute_tree_weights(seed, self._data.targets)
        self._sample = sample = self._grower.start_tree(seed, weights)
        del weights
        has_integer_weights = self._sampler.has_integer_weights
        weight_unit, min_weight = (1.0, 1.0) if has_integer_weights else _normalize_weights(sample.weights)
        total_weight = float(sample.weights.sum())
        category_encodings = yield from self._encode_categories(seed, sample)
        yield from self._grower.grow_tree(sample, total_weight, min_weight)

        splits = self._grower.splits
        if self._params.ccp_alpha:
            prune_splits(splits, self._params.ccp_alpha * total_weight)
        tree = link_tree(splits, len(sample.rows), self._data.source, self._child_offset_bits)
        leaf_weights = sum_leaf_weights(sample.weights, tree.leaf_starts)
        summary = yield from self._summarize_leaves(sample, tree, leaf_weights, weight_unit, seed)
        stats = TreeStats(
            seed=seed,
            sampler=self._sampler,
            criterion=self._params.criterion,
            depth=tree.depth,
            used_columns=tree.used_columns,
            column_gains=tree.column_gains,
            column_oob_gains=None,
            float64_column=tree.float64_column,
            leaf_row_counts=downcast_integers(tree.leaf_starts[1:] - tree.leaf_starts[:-1]),
            leaf_weights=downcast_integers(leaf_weights)
            if has_integer_weights
            else leaf_weights * weight_unit,
            leaf_impurities=summary.leaf_impurities,
            leaf_samples=summary.leaf_samples,
            gains=summary.gains,
            split_values=summary.split_values,
        )
        fitted_tree = FittedTree(
            nodes=tree.nodes,
            root=tree.root,
            category_encodings=category_encodings,
            leaves=summary.leaves,
            stats=stats,
        )
        return fitted_tree, oob_rows

    def _gather_targets(self, sample: Sample) -> Array:
        """Return the sample's targets with shape [n_outputs, n_sample_rows]."""
        targets = self._data.targets
        return sample.targets[None] if len(targets) == 1 else targets.take(sample.rows, axis=1)

    def _encode_categories(self, seed: int, sample: Sample) -> Generator[float, None, Array | None]:
        """Give the search this tree's out-of-fold encodings, and return the encodings for prediction."""
        columns = self._grower.search.columns
        if not columns.layout.n_categories.any():
            return None
        layout = columns.layout
        table = np.zeros(layout.table_size, np.int32)
        for column, encoder in self._encoders.items():
            encodings = encoder.compute_encodings(
                sample.rows, self._gather_targets(sample), sample.weights, seed
            )
            start = layout.table_starts[column]
            stop = start + len(encodings)
            table[start:stop] = encodings[:, -1]
            columns.fold_keys[N_ENCODING_FOLDS * start : N_ENCODING_FOLDS * stop] = encodings[:, :-1].ravel()
            columns.is_uninformative[column] = not encodings.any()
            yield 0
        return table

    def _summarize_leaves(
        self, sample: Sample, tree: LinkedTree, leaf_weights: Array, weight_unit: float, seed: int
    ) -> Generator[float, None, _LeafSummary]:
        targets = self._gather_targets(sample)
        starts = tree.leaf_starts
        monotonic = self._grower.search.monotonic
        is_classification = self._data.n_classes[0] > 0
        uses_medians = self._params.criterion is AbsoluteError
        # Gains and impurities cannot be derived from medians or from clipped predictions.
        needs_gains = uses_medians or monotonic is not None
        needs_impurities = needs_gains

        leaves: list[Leaves]
        split_values = None
        if is_classification:
            leaves = [
                compute_class_leaves(labels, sample.weights, starts, n_classes)
                for labels, n_classes in zip(targets, self._data.n_classes, strict=True)
            ]
        elif uses_medians:
            leaves, split_values = yield from self._compute_medians(targets, sample.weights, tree)
        else:
            means = [compute_mean_leaves(values, sample.weights, starts) for values in targets]
            leaves = [output_leaves for output_leaves, _ in means]
            needs_impurities |= not all(are_pure for _, are_pure in means)

        leaf_impurities = leaf_samples = gains = None
        if needs_impurities:
            leaf_impurities = self._compute_leaf_impurities(
                targets, sample.weights, starts, leaf_weights, leaves
            )
            if not is_classification:
                leaf_samples = targets[:, sample_leaf_rows(sample.weights, starts, seed)]
        if needs_gains:
            splits = self._grower.splits
            n_discarded = len(splits) - (len(starts) - 2)  # Their `middle` is 0, so they sort first.
            ordered_splits = np.argsort(splits["middle"])[n_discarded:]
            gains = splits["gain"][ordered_splits] * weight_unit
            if monotonic is not None:
                leaves = [leaves[0].with_bounds(*compute_leaf_bounds(monotonic, ordered_splits))]
        return _LeafSummary(
            leaves=leaves,
            leaf_impurities=leaf_impurities,
            leaf_samples=leaf_samples,
            gains=gains,
            split_values=split_values,
        )

    def _compute_medians(
        self, targets: Array, weights: Array, tree: LinkedTree
    ) -> Generator[float, None, tuple[list[Leaves], Array]]:
        """Return the leaves of each output, and the splits' medians with shape [n_splits, n_outputs]."""
        starts = tree.leaf_starts
        first_leaves, stop_leaves = compute_leaf_ranges(tree.nodes, tree.root, self._child_offset_bits)
        leaves: list[Leaves] = []
        split_values = []
        for values in targets:
            medians = yield from compute_weighted_medians(values, weights, starts[:-1], starts[1:])
            leaves.append(ValueLeaves(medians))
            medians = yield from compute_weighted_medians(
                values, weights, starts[first_leaves], starts[stop_leaves]
            )
            split_values.append(medians)
        return leaves, np.column_stack(split_values)

    def _compute_leaf_impurities(
        self, targets: Array, weights: Array, starts: Array, leaf_weights: Array, leaves: list[Leaves]
    ) -> Array:
        """Return each leaf's impurity, averaged over the outputs."""
        criterion = self._params.criterion
        total = np.zeros(len(starts) - 1)
        for values, output_leaves in zip(targets, leaves, strict=True):
            if isinstance(output_leaves, ValueLeaves):
                losses = compute_loss(
                    criterion, values, np.repeat(output_leaves.predictions, np.diff(starts))
                )
                total += sum_leaf_weights(weights * losses, starts) / leaf_weights
            else:
                total += compute_class_impurity(criterion, output_leaves.get_values())
        return total / len(leaves)


def _normalize_weights(weights: Array) -> tuple[float, float]:
    """Divide `weights` in place by a power of two, so that the largest is in [1, 2).

    Return that power of two, and a lower bound on the new weights.
    """
    exponent = math.frexp(weights.max())[1] - 1
    np.maximum(np.ldexp(weights, -exponent), _MIN_RELATIVE_WEIGHT, out=weights)
    return 2.0**exponent, float(weights.min()) / 2  # Halved, so that rounding cannot hide a row.
