"""Naive reference implementations of split gains, traversal, Shapley values and importances."""

import itertools
import math

import numpy as np
from scipy.special import xlogy

from tests.checks import predict_outputs


def compute_impurity(y, weights, criterion):
    """Return weight times impurity from the definitions, averaged over the outputs of a 2-D `y`."""
    if y.ndim == 2:
        return np.mean([compute_impurity(output, weights, criterion) for output in y.T])
    if criterion == "gini":  # Sum over pairs, because 1 - p loses digits in a nearly pure node.
        totals = np.bincount(y, weights)
        return 2 * np.triu(np.outer(totals, totals), 1).sum() / weights.sum()
    if criterion == "entropy":
        totals = np.bincount(y, weights)
        probabilities = totals[totals > 0] / weights.sum()
        return weights.sum() * probabilities @ -np.log2(probabilities)
    if criterion == "absolute_error":
        return (np.abs(y - y[:, None]) @ weights).min()
    mean = np.average(y, weights=weights)
    return weights @ (xlogy(y, y / (mean or 1)) if criterion == "poisson" else (y - mean) ** 2)


def compute_gain(goes_right, y, weights, criterion):
    sides = (compute_impurity(y[side], weights[side], criterion) for side in (goes_right, ~goes_right))
    return compute_impurity(y, weights, criterion) - sum(sides)


def _compute_child_terms(sums, weight, criterion):
    """Return weight times impurity, up to a term that no split changes."""
    if criterion in ("entropy", "poisson"):
        sums = np.maximum(sums, 0)
        return -xlogy(sums, sums / weight[..., None]).sum(axis=-1) / (
            np.log(2) if criterion == "entropy" else 1
        )
    return -(sums**2).sum(axis=-1) / weight


def _compute_split_gains(split_rows, y, weights, criterion):
    """Return the gain of a split after each of `split_rows`, from prefix sums."""
    if y.ndim == 2:
        return np.mean(
            [_compute_split_gains(split_rows, output, weights, criterion) for output in y.T], axis=0
        )
    if criterion == "absolute_error":
        return np.array([compute_gain(np.arange(len(y)) > row, y, weights, criterion) for row in split_rows])
    columns = y[:, None] == np.unique(y) if criterion in ("gini", "entropy") else y[:, None]
    if criterion in ("gini", "squared_error"):  # Centered, so that large terms do not cancel.
        columns = columns - np.average(columns, axis=0, weights=weights)
    sums = np.cumsum(columns * weights[:, None], axis=0)
    left = np.cumsum(weights)
    right_sums = np.cumsum((columns * weights[:, None])[::-1], axis=0)[::-1]
    right = np.cumsum(weights[::-1])[::-1]
    children = _compute_child_terms(sums[split_rows], left[split_rows], criterion) + _compute_child_terms(
        right_sums[split_rows + 1], right[split_rows + 1], criterion
    )
    gains = _compute_child_terms(sums[-1], left[-1], criterion) - children
    is_forbidden = (
        criterion == "poisson"
        and y.any()
        and (sums[split_rows, 0] == 0) | (right_sums[split_rows + 1, 0] == 0)
    )
    return np.where(is_forbidden, -np.inf, gains)


def compute_best_gain(X, y, weights, criterion, min_leaf=1, min_weight=0):
    """Return the maximum gain over all thresholds, with missing values on either side, or -1."""
    best = -1
    for column in X.T.astype(np.float64):
        for fill_value in (np.inf, -np.inf) if np.isnan(column).any() else (np.inf,):
            x = np.where(np.isnan(column), fill_value, column)
            order = np.argsort(x, kind="stable")
            sizes = np.arange(1, len(x))
            left = np.cumsum(weights[order])[:-1]
            allowed = (x[order][:-1] < x[order][1:]) & (sizes >= min_leaf) & (len(x) - sizes >= min_leaf)
            allowed &= (left >= min_weight) & (weights.sum() - left >= min_weight)
            best = _compute_split_gains(np.flatnonzero(allowed), y[order], weights[order], criterion).max(
                initial=best
            )
    return best


def get_right_mask(tree, node, values):
    if tree.is_categorical[node]:
        is_known = np.isin(values, tree._get_categories(node))  # Other values are read as missing.
        return np.where(is_known, ~np.isin(values, tree.left_levels(node)), not tree.missing_go_to_left[node])
    return np.where(
        np.isnan(values), not tree.missing_go_to_left[node], values.astype(np.float64) > tree.threshold[node]
    )


def traverse_tree(tree, X):
    """Yield each node of a `tree_`, its depth, the rows of X that reach it, and for a split their sides."""
    pending = [(0, 0, np.arange(len(X)))]
    while pending:
        node, depth, rows = pending.pop()
        sides = (
            None
            if tree.children_left[node] < 0
            else get_right_mask(tree, node, X[rows, tree.feature[node]]) > 0
        )
        yield node, depth, rows, sides
        if sides is not None:
            pending.append((tree.children_right[node], depth + 1, rows[sides]))
            pending.append((tree.children_left[node], depth + 1, rows[~sides]))


def compute_expectation(tree, X, known):
    """[row, output, class]: the prediction from the `known` columns. Others follow training weights."""
    total = 0
    pending = [(0, np.ones(len(X)))]
    while pending:
        node, probabilities = pending.pop()
        left = tree.children_left[node]
        right = tree.children_right[node]
        column = tree.feature[node]
        if left < 0:
            total = total + probabilities[:, None, None] * tree.value[node]
            continue
        right_fraction = tree.weighted_n_node_samples[right] / tree.weighted_n_node_samples[node]
        right_fraction = get_right_mask(tree, node, X[:, column]) * 1.0 if column in known else right_fraction
        pending += [(left, probabilities * (1 - right_fraction)), (right, probabilities * right_fraction)]
    return total


def compute_shapley_values(tree, X):
    """[row, column, output, class], as the sum over all sets of columns."""
    n_columns = X.shape[1]
    sets = [
        frozenset(subset)
        for size in range(n_columns + 1)
        for subset in itertools.combinations(range(n_columns), size)
    ]
    expectations = {known: compute_expectation(tree, X, known) for known in sets}
    return np.stack(
        [
            sum(
                (expectations[known | {column}] - expectations[known])
                / (n_columns * math.comb(n_columns - 1, len(known)))
                for known in sets
                if column not in known
            )
            for column in range(n_columns)
        ],
        axis=1,
    )


def compute_oob_gains(tree, X, targets, weights):
    """For each column, sum over its splits the covariance of `targets` with the children's values."""
    totals = np.zeros(X.shape[1])
    for node, _, rows, sides in traverse_tree(tree, X):
        if sides is not None and weights[rows].any():
            values = tree.value[np.where(sides, tree.children_right[node], tree.children_left[node])]
            offsets = targets[rows] - np.average(targets[rows], axis=0, weights=weights[rows])
            totals[tree.feature[node]] += weights[rows] @ (offsets * values.reshape(offsets.shape)).sum(
                axis=1
            )
    return totals / len(X)


def get_oob_mask(forest, n_rows):
    return np.array([~np.isin(np.arange(n_rows), drawn) for drawn in forest.estimators_samples_])


def average_tree_predictions(forest, X, tree_mask):
    """Average the trees in `tree_mask`, as [row, class or 0]. A row with no tree gets NaN."""
    predictions = [predict_outputs(tree, X) for tree in forest]
    with np.errstate(invalid="ignore"):
        return (predictions * tree_mask[..., None]).sum(axis=0) / tree_mask.sum(axis=0)[:, None]
