"""Exact path-dependent SHAP values (TreeSHAP), in time linear in the number of nodes.

The values are those of S. Lundberg et al., "From local explanations to global understanding with explainable
AI for trees", Nature Machine Intelligence 2, 2020. They are computed by numerical integration.

On the path to a leaf of value v, let z_j (the zero fraction) be the fraction of the training weight that
satisfies the conditions on column j. Let o_j (the one fraction) be 1 if the explained row satisfies them, and
otherwise 0. Shapley weights are Beta integrals, so with f_j(t) = z_j (1 - t) + o_j t, the leaf contributes

    v * integral from 0 to 1 of (o_i - z_i) / f_i(t) * product over j of f_j(t)

to column i. The degree of the integrand is less than the number of columns on the path, so Gauss-Legendre
quadrature with half as many points is exact. Each branch changes one f_j. A depth-first traversal therefore
passes the products down the tree and their sums over leaves up. Each branch adds to its column the change
that it makes to (o - z) / f, times the sum below it.
"""

import functools
import itertools
from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from fastneighbors.core import simd
from fastneighbors.core.arrays import Array, allocate_aligned_zeros, make_chunks
from fastneighbors.core.data.table import Table
from fastneighbors.core.jit.decorators import inline, kernel
from fastneighbors.core.parallel.ordered_executor import OrderedExecutor
from fastneighbors.core.parallel.pool import Job, TaskGenerator
from trees.model.ensemble import Ensemble
from trees.model.fitted_tree import FittedTree
from trees.model.leaves import ClassLeaves
from trees.model.nodes import evaluate_split, get_split_column
from trees.model.topology import Topology, build_topology, sum_over_subtrees
from trees.prediction.predict import check_output_size

_QUADRATURE_LANES = 4  # Quadrature points in one float64 vector.
_MAX_BATCH_ROWS = 32  # Rows that traverse a tree together. Each has a bit in the row masks.
_MAX_STACK_ELEMENTS = 1 << 21  # Limits the batch in deep trees.
_MAX_TASK_ROWS = 512
_MAX_TASK_ELEMENTS = 1 << 21  # SHAP values that one task computes.
_ELEMENTS_PER_YIELD = 1 << 27  # Nodes times batch rows times quadrature points.

# The effect of a branch on a row's o_j, numbered by the sum of o_j before and after the branch.
_STAYS_ZERO = 0
_BECOMES_ZERO = 1
_STAYS_ONE = 2
_N_TRANSITIONS = 3

# The branch that leads to the path's node at one depth. A mask has one bit for each row of the batch.
_BRANCH_DTYPE = np.dtype(
    [
        ("parent_zero_fraction", np.float64),  # The column's z before the branch.
        ("column", np.int64),  # The column of the parent's split.
        ("parent_one_mask", np.int64),  # The column's o before the branch.
        ("one_mask", np.int64),  # The column's o after the branch.
        ("right_mask", np.int64),  # The rows that this node's split sends right.
    ]
)


class _ShapTree(NamedTuple):
    """One tree, with the leaf values of one class or one regression output."""

    nodes: Array  # int64[n_leaves, 2], in the format of `trees.model.nodes`.
    child_offset_bits: int  # The width of a child offset in a node header.
    topology: Topology  # The nodes in preorder.
    node_weights: Array  # float64[n_nodes], the training weight of each node.
    leaf_values: Array  # float64[n_leaves].
    n_nonzero_before: Array  # int64[n_leaves + 1], the prefix counts of nonzero `leaf_values`.


class _PathStack(NamedTuple):
    """The state of the traversal for one batch. `n_points` is a multiple of `_QUADRATURE_LANES`."""

    branches: Array  # _BRANCH_DTYPE[max_depth + 1].
    products: Array  # float64[max_depth + 1, batch_size * n_points], quadrature weight times product of f_j.
    sums: Array  # The same shape: the sum of v times `products` over the visited leaves below each node.
    ratio_changes: Array  # float64[max_depth + 2, _N_TRANSITIONS * n_points], the change of (o - z) / f.
    factors: Array  # float64[_N_TRANSITIONS * n_points], by which the latest branch multiplies f.
    points: Array  # float64[n_points], the quadrature points in (0, 1).
    zero_fractions: Array  # float64[n_columns], each column's z at the current node.
    one_masks: Array  # int64[n_columns], each column's o at the current node, with a bit for each row.


def compute_expected_values(ensemble: Ensemble) -> list[Array]:
    """Return each output's mean prediction over a tree's training rows, averaged over the trees."""
    trees = map(ensemble.get_tree, range(len(ensemble)))
    tree_means = [[leaves.compute_mean(tree.stats.leaf_weights) for leaves in tree.leaves] for tree in trees]
    return [np.mean(output, axis=0) for output in zip(*tree_means, strict=True)]


def compute_shap_values(ensemble: Ensemble, table: Table, n_jobs: int | None) -> list[Array]:
    """Return float64[n_rows, n_columns, n_classes] for each output. `n_classes` is 1 for regression."""
    values_per_row = table.n_columns * sum(leaves.width for leaves in ensemble.leaves)
    check_output_size(len(table), values_per_row)
    outputs = [np.zeros((len(table), table.n_columns, leaves.width)) for leaves in ensemble.leaves]
    chunks = make_chunks(len(table), min(_MAX_TASK_ROWS, _MAX_TASK_ELEMENTS // values_per_row))
    tasks = list(itertools.product(chunks, range(len(ensemble))))
    executor = OrderedExecutor()  # A fixed order of additions makes the result independent of the threads.

    def run_task(task_index: int) -> TaskGenerator:
        chunk, tree_index = tasks[task_index]
        columns = table.read_rows(chunk).T.astype(np.float64, "C")
        tree = ensemble.get_tree(tree_index)
        tree_outputs = yield from _explain_tree(tree, ensemble.child_offset_bits, columns)
        executor.submit(task_index, lambda: add_tree_outputs(chunk, tree_outputs))
        yield columns.shape[1]

    def add_tree_outputs(chunk: slice, tree_outputs: list[Array]) -> None:
        for output, tree_output in zip(outputs, tree_outputs, strict=True):
            output[chunk] += tree_output.T

    with Job(n_jobs, "Explaining", len(table) * len(ensemble)) as job:
        job.run(run_task, range(len(tasks)))
    for output in outputs:
        output /= len(ensemble)
    return outputs


def _explain_tree(
    tree: FittedTree, child_offset_bits: int, columns: Array
) -> Generator[float, None, list[Array]]:
    """Return float64[n_classes, n_columns, n_rows] for each output, given float64[n_columns, n_rows]."""
    n_columns, n_rows = columns.shape
    topology = build_topology(tree.nodes, tree.root, child_offset_bits)
    node_weights = sum_over_subtrees(topology, tree.stats.leaf_weights)
    max_path_columns = min(tree.stats.depth, len(tree.stats.used_columns))
    stack = _allocate_stack(tree.stats.depth, max_path_columns, n_columns, n_rows)
    elements_per_batch = len(node_weights) * stack.products.shape[1]
    rows_per_yield = max(_ELEMENTS_PER_YIELD // elements_per_batch, 1) * _MAX_BATCH_ROWS

    outputs = []
    for leaves in tree.leaves:
        output = np.zeros((leaves.width, n_columns, n_rows))
        is_classifier = isinstance(leaves, ClassLeaves)
        for class_index in range(1 if is_classifier else 0, leaves.width):
            leaf_values = leaves.get_column_values(class_index)
            if not is_classifier:  # A common term has no SHAP value, and would only add rounding errors.
                leaf_values = leaf_values - leaf_values[0]
            shap_tree = _ShapTree(
                nodes=tree.nodes,
                child_offset_bits=child_offset_bits,
                topology=topology,
                node_weights=node_weights,
                leaf_values=leaf_values,
                n_nonzero_before=np.r_[0, np.cumsum(leaf_values != 0)],
            )
            class_output = output[class_index]
            for chunk in make_chunks(n_rows, rows_per_yield):
                _explain_rows(
                    shap_tree, tree.category_encodings, columns, chunk.start, chunk.stop, stack, class_output
                )
                yield 0
        if is_classifier:  # Probabilities sum to 1, so the SHAP values of all classes sum to 0.
            output[0] -= output.sum(axis=0)
        outputs.append(output)
    return outputs


@functools.cache
def _compute_quadrature(n_points: int) -> tuple[Array, Array]:
    """Return the Gauss-Legendre points and weights for the interval from 0 to 1."""
    points, weights = np.polynomial.legendre.leggauss(n_points)
    return (points + 1) / 2, weights / 2


def _allocate_stack(max_depth: int, max_path_columns: int, n_columns: int, n_rows: int) -> _PathStack:
    n_vectors = max(-(-max_path_columns // (2 * _QUADRATURE_LANES)), 1)
    n_points = n_vectors * _QUADRATURE_LANES
    points, weights = _compute_quadrature(n_points)
    batch_size = max(min(n_rows, _MAX_BATCH_ROWS, _MAX_STACK_ELEMENTS // ((max_depth + 1) * n_points)), 1)
    products, sums = allocate_aligned_zeros((2, max_depth + 1, batch_size * n_points), np.float64)
    products[0] = np.tile(weights, batch_size)
    ratio_changes = allocate_aligned_zeros((max_depth + 2, _N_TRANSITIONS * n_points), np.float64)
    return _PathStack(
        branches=np.zeros(max_depth + 1, _BRANCH_DTYPE),
        products=products,
        sums=sums,
        ratio_changes=ratio_changes,
        factors=ratio_changes[-1],  # No depth uses this last row.
        points=points,
        zero_fractions=np.ones(n_columns),
        one_masks=np.full(n_columns, -1),
    )


@kernel
def _explain_rows(
    tree: _ShapTree,
    category_encodings: Array | None,
    columns: Array,
    start: int,
    stop: int,
    stack: _PathStack,
    shap_values: Array,
) -> None:
    """Add the SHAP values of the rows from `start` to `stop` to `shap_values`.

    `columns` and `shap_values` are float64[n_columns, n_rows], without padding. `category_encodings` is the
    tree's int32 table of target encodings.
    """
    topology = tree.topology
    n_nodes = len(topology.depths)
    batch_size = stack.products.shape[1] // len(stack.points)
    for first_row in range(start, stop, batch_size):
        n_rows = min(batch_size, stop - first_row)
        node = 0
        stack_depth = 0
        while node < n_nodes or stack_depth:
            # After the last node, a depth of 1 pops every remaining branch.
            depth = topology.depths[node] if node < n_nodes else 1
            if stack_depth and stack_depth >= depth:
                column = stack.branches[stack_depth].column
                _pop_branch(stack, stack_depth, n_rows, shap_values[column, first_row:])
                stack_depth -= 1
                continue
            first_leaf = topology.first_leaf[node]
            last_leaf = topology.last_leaf[node]
            if tree.n_nonzero_before[first_leaf] == tree.n_nonzero_before[last_leaf + 1]:
                node += 2 * (last_leaf - first_leaf) + 1  # Skip a subtree whose leaves are all 0.
                continue
            if node:
                leaf_value = tree.leaf_values[first_leaf] * (first_leaf == last_leaf)
                _push_branch(tree, node, leaf_value, stack, depth, n_rows)
            if first_leaf != last_leaf:
                right_mask = _compute_right_mask(tree, category_encodings, node, columns, first_row, n_rows)
                stack.branches[depth].right_mask = right_mask
            node += 1
            stack_depth = depth


@inline
def _compute_right_mask(
    tree: _ShapTree, category_encodings: Array | None, node: int, columns: Array, first_row: int, n_rows: int
) -> int:
    """Return a bit for each row of the batch that the split at `node` sends right."""
    storage_index = tree.topology.storage_indices[node]
    split_payload = tree.nodes[storage_index, 0]
    node_header = tree.nodes[storage_index, 1]
    values = columns[get_split_column(node_header, tree.child_offset_bits), first_row:]
    right_mask = 0
    for row in range(n_rows):
        side = evaluate_split(split_payload, node_header, values[row], category_encodings, 0, True)
        right_mask |= side & (1 << row)
    return right_mask


@inline
def _push_branch(
    tree: _ShapTree, node: int, leaf_value: float, stack: _PathStack, depth: int, n_rows: int
) -> None:
    """Extend the path by the branch that ends at `node`. `leaf_value` is 0 unless that is a leaf."""
    parent = tree.topology.parents[node]
    column = get_split_column(tree.nodes[tree.topology.storage_indices[parent], 1], tree.child_offset_bits)
    weight_fraction = tree.node_weights[node] / tree.node_weights[parent]
    right_mask = stack.branches[depth - 1].right_mask
    parent_zero_fraction = stack.zero_fractions[column]
    parent_one_mask = stack.one_masks[column]
    one_mask = parent_one_mask & (~right_mask if node == parent + 1 else right_mask)

    branch = stack.branches[depth]
    branch.column = column
    branch.parent_zero_fraction = parent_zero_fraction
    branch.parent_one_mask = parent_one_mask
    branch.one_mask = one_mask
    stack.zero_fractions[column] *= weight_fraction
    stack.one_masks[column] = one_mask
    _compute_branch_terms(stack, depth, parent_zero_fraction, weight_fraction)

    n_points = len(stack.points)
    parent_products = stack.products[depth - 1]
    products = stack.products[depth]
    sums = stack.sums[depth]
    for point in range(0, n_points, _QUADRATURE_LANES):
        for row in range(n_rows):
            offset = row * n_points + point
            transition = (parent_one_mask >> row & 1) + (one_mask >> row & 1)
            factor = simd.load(stack.factors, transition * n_points + point, _QUADRATURE_LANES)
            product = simd.load(parent_products, offset, _QUADRATURE_LANES) * factor
            simd.store(products, offset, product)
            simd.store(sums, offset, product * leaf_value)


@inline
def _compute_branch_terms(stack: _PathStack, depth: int, parent_z: float, weight_fraction: float) -> None:
    """Fill `factors` and `ratio_changes[depth]` for a branch that multiplies z by `weight_fraction`."""
    n_points = len(stack.points)
    ratio_changes = stack.ratio_changes[depth]
    z = parent_z * weight_fraction
    for point in range(0, n_points, _QUADRATURE_LANES):
        t = simd.load(stack.points, point, _QUADRATURE_LANES)
        # The parent's f and (o - z) / f for rows with o = 1, and the new f for rows with o = 0.
        inverse_parent_f = 1.0 / (parent_z * (1.0 - t) + t)
        parent_ratio = (1.0 - parent_z) * inverse_parent_f
        zero_f = z * (1.0 - t)
        simd.store(
            stack.factors, _STAYS_ZERO * n_points + point, simd.splat(weight_fraction, _QUADRATURE_LANES)
        )
        simd.store(stack.factors, _BECOMES_ZERO * n_points + point, zero_f * inverse_parent_f)
        simd.store(stack.factors, _STAYS_ONE * n_points + point, (zero_f + t) * inverse_parent_f)
        simd.store(ratio_changes, _BECOMES_ZERO * n_points + point, 1.0 / (t - 1.0) - parent_ratio)
        simd.store(ratio_changes, _STAYS_ONE * n_points + point, (1.0 - z) / (zero_f + t) - parent_ratio)


@inline
def _pop_branch(stack: _PathStack, depth: int, n_rows: int, column_shap_values: Array) -> None:
    """Remove the branch at `depth`, and add its contribution to `column_shap_values`, float64[>= n_rows]."""
    n_points = len(stack.points)
    branch = stack.branches[depth]
    parent_one_mask = branch.parent_one_mask
    one_mask = branch.one_mask
    sums = stack.sums[depth]
    parent_sums = stack.sums[depth - 1]
    ratio_changes = stack.ratio_changes[depth]
    for offset in range(0, n_rows * n_points, _QUADRATURE_LANES):
        total = simd.load(parent_sums, offset, _QUADRATURE_LANES) + simd.load(sums, offset, _QUADRATURE_LANES)
        simd.store(parent_sums, offset, total)

    # With o = 0, (o - z) / f does not depend on z, so the branch contributes nothing for such rows.
    pending_rows = parent_one_mask & ((1 << n_rows) - 1)
    while pending_rows:
        row = simd.count_trailing_zeros(pending_rows)
        pending_rows &= pending_rows - 1
        transition = _BECOMES_ZERO + (one_mask >> row & 1)
        contribution = simd.splat(0.0, _QUADRATURE_LANES)
        for point in range(0, n_points, _QUADRATURE_LANES):
            ratio_change = simd.load(ratio_changes, transition * n_points + point, _QUADRATURE_LANES)
            contribution += simd.load(sums, row * n_points + point, _QUADRATURE_LANES) * ratio_change
        column_shap_values[np.uint64(row)] += simd.reduce_sum(contribution)
    stack.zero_fractions[branch.column] = branch.parent_zero_fraction
    stack.one_masks[branch.column] = parent_one_mask
