"""Weight each column by how much of the variance of y it explains.

An additive model with one piecewise constant function per column is fitted to y by backfitting. Each round
applies only a fraction of each update, so that redundant columns divide the importance among themselves.
A column enters the model only once an analysis-of-variance test on its bins is significant. Pairs of columns
whose product explains the residuals also gain importance, which detects pure interactions.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import chdtri

from fastneighbors.core.arrays import Array
from fastneighbors.core.jit.decorators import kernel
from fastneighbors.estimators.knn.outliers import clip_outliers
from fastneighbors.estimators.knn.preprocessing import MAX_ONE_HOT_WIDTH, make_category_vectors
from fastneighbors.estimators.targets import TrainingTargets

_MAX_QUANTILE_BINS = 10
_MIN_ROWS_PER_BIN = 30
_N_ROUNDS = 8
_LEARNING_RATE = 0.3
_EXPECTED_FALSE_COLUMNS = 0.1  # Noise columns that pass the test, per round.
_EXPECTED_FALSE_PAIRS = 0.01  # Pairs of noise columns that pass the interaction test.
_MAX_INTERACTION_PRODUCTS = 10**10  # Multiplications in the interaction test, which limit its rows.
_MIN_INTERACTION_ROWS = 500  # If that limit leaves fewer rows, the test is skipped.
_IMPORTANCE_EXPONENT = 0.35  # With 0.5, a weight would be proportional to the column's effect on y.
_MIN_RELATIVE_WEIGHT = 0.05  # A column with a smaller fraction of the largest weight is dropped.


class TargetMatrix(NamedTuple):
    """Class labels or regression targets as a centered numeric matrix."""

    values: Array  # float64[n_rows, n_components]. The variances of each output's components sum to 1.
    degrees_of_freedom: int  # Number of linearly independent components.


def make_target_matrix(targets: TrainingTargets) -> TargetMatrix:
    """Encode each class as a vector and each regression target as one component, and standardize them."""
    blocks = []
    n_one_hot_outputs = 0
    for output, values in enumerate(targets.values):
        if not targets.classes:
            # A few extreme targets would look like a signal in any column that puts them in one bin.
            clipped = clip_outliers(values, margin_ratio=0)
            block = ((clipped - clipped[0]) / (np.ptp(clipped) or 1))[:, None]
        elif (n_classes := len(targets.classes[output])) <= MAX_ONE_HOT_WIDTH:
            block = np.eye(n_classes)[values]
            n_one_hot_outputs += 1
        else:
            block = make_category_vectors(n_classes, has_missing=False, seed=0)[1:][values]
        block = block - block.mean(axis=0)
        blocks.append(block / (np.sqrt((block**2).sum() / len(block)) or 1))
    matrix = np.column_stack(blocks)
    # The centered components of a one-hot encoding sum to 0, which removes one degree of freedom.
    return TargetMatrix(values=matrix, degrees_of_freedom=matrix.shape[1] - n_one_hot_outputs)


def compute_relevance_weights(rows: Array, is_categorical: Array, targets: TargetMatrix) -> Array:
    """Return a weight in [0, 1] for each column of `rows`. All are 0 if no column is significant."""
    n_columns = rows.shape[1]
    degrees_of_freedom = targets.degrees_of_freedom
    if degrees_of_freedom < 1 or not targets.values.any():
        return np.zeros(n_columns)
    bins = np.array([_bin_column(rows[:, column], is_categorical[column]) for column in range(n_columns)])
    n_bins = bins.max(axis=1) + 1
    bin_offsets = np.r_[0, np.cumsum(n_bins)]
    bin_counts = np.bincount((bins + bin_offsets[:-1, None]).ravel()).astype(np.float64)
    critical_values = chdtri(
        np.maximum(n_bins - 1, 1) * degrees_of_freedom, _EXPECTED_FALSE_COLUMNS / n_columns
    )
    residuals = targets.values.copy()
    effects = np.zeros((bin_offsets[-1], residuals.shape[1]))
    bin_sums = np.zeros_like(effects)
    for _ in range(_N_ROUNDS):
        _run_backfitting_round(
            bins, bin_offsets, bin_counts, critical_values, degrees_of_freedom, residuals, bin_sums, effects
        )
    main_importances = np.add.reduceat(bin_counts * (effects**2).sum(axis=1), bin_offsets[:-1])
    importances = main_importances + _compute_interaction_importances(bins, residuals, degrees_of_freedom)
    weights = (importances / (importances.max() or 1)) ** _IMPORTANCE_EXPONENT
    return np.where(weights < _MIN_RELATIVE_WEIGHT, 0, weights)


def _bin_column(values: Array, is_categorical: bool) -> Array:
    """Return each value's bin as int32: its category or quantile, or a separate bin if it is missing.

    The bins are numbered consecutively, so none is empty.
    """
    if not is_categorical:
        is_present = values == values
        sorted_values = np.sort(values[is_present])
        n_present = len(sorted_values)
        n_bins = max(2, min(len(values) // _MIN_ROWS_PER_BIN, _MAX_QUANTILE_BINS))
        edges = sorted_values[n_present * np.arange(1, n_bins) // n_bins] if n_present else sorted_values
        # A value that fills a whole bin gets a separate bin, so that the two values of a rare flag differ.
        edge_counts = sorted_values.searchsorted(edges, "right") - sorted_values.searchsorted(edges)
        frequent_values = edges[edge_counts >= n_present / n_bins]
        quantile_bins = edges.searchsorted(values) + frequent_values.searchsorted(values, "right")
        values = np.where(is_present, quantile_bins, np.nan)
    codes = np.fmax(values + 1, 0).astype(np.intp)  # NaN becomes 0.
    return (np.cumsum(np.bincount(codes) > 0, dtype=np.int32) - 1)[codes]


@kernel
def _run_backfitting_round(
    bins: Array,
    bin_offsets: Array,
    bin_counts: Array,
    critical_values: Array,
    degrees_of_freedom: int,
    residuals: Array,
    bin_sums: Array,
    effects: Array,
) -> None:
    """For each significant column, move a fraction of each bin's mean residual into `effects`.

    `bins` is int32[n_columns, n_rows]. `bin_offsets` is int64[n_columns + 1], and locates a column's bins in
    `bin_counts`, float64[total_bins], and in `effects` and the scratch array `bin_sums`, both
    float64[total_bins, n_components]. `residuals` is float64[n_rows, n_components]. `critical_values` is
    float64[n_columns], and is set to 0 for a column that passes the test, so that it stays in the model.
    """
    n_rows, n_components = residuals.shape
    for column in range(len(bins)):
        start = bin_offsets[column]
        stop = bin_offsets[column + 1]
        total_squares = 0.0
        explained_squares = 0.0
        bin_sums[start:stop] = 0.0
        for row in range(n_rows):
            for component in range(n_components):
                bin_sums[start + bins[column, row], component] += residuals[row, component]
                total_squares += residuals[row, component] ** 2
        for bin_index in range(start, stop):
            for component in range(n_components):
                explained_squares += bin_sums[bin_index, component] ** 2 / bin_counts[bin_index]

        # For a noise column, the statistic is approximately chi-squared with mean `null_mean`.
        null_mean = (stop - start - 1) * degrees_of_freedom
        unexplained_squares = max(total_squares - explained_squares, 1e-9 * n_rows)
        statistic = explained_squares / unexplained_squares * (n_rows - (stop - start)) * degrees_of_freedom
        if statistic <= max(critical_values[column], null_mean):
            continue
        critical_values[column] = 0.0

        # Shrink the update by the fraction of the statistic that noise would explain.
        rate = _LEARNING_RATE * (1 - null_mean / statistic)
        for bin_index in range(start, stop):
            for component in range(n_components):
                bin_sums[bin_index, component] *= rate / bin_counts[bin_index]
                effects[bin_index, component] += bin_sums[bin_index, component]
        for row in range(n_rows):
            for component in range(n_components):
                residuals[row, component] -= bin_sums[start + bins[column, row], component]


def _compute_interaction_importances(bins: Array, residuals: Array, degrees_of_freedom: int) -> Array:
    """Return for each column the largest sum of squares that its product with another column explains."""
    n_columns, n_total_rows = bins.shape
    n_rows = min(n_total_rows, _MAX_INTERACTION_PRODUCTS // (n_columns**2 * residuals.shape[1]))
    if n_columns < 2 or n_rows < min(n_total_rows, _MIN_INTERACTION_ROWS):
        return np.zeros(n_columns)
    residuals = residuals[:n_rows]
    centered_bins = bins[:, :n_rows].astype(np.float64)
    centered_bins -= centered_bins.mean(axis=1, keepdims=True)
    squared_bins = centered_bins**2
    # The next three arrays have an element for each pair of columns.
    squared_covariances = sum(
        ((centered_bins * component) @ centered_bins.T) ** 2 for component in residuals.T
    )
    # This variance estimate allows for residuals that are larger where the product is large.
    null_variances = (squared_bins * (residuals**2).sum(axis=1)) @ squared_bins.T
    product_squares = squared_bins @ squared_bins.T
    critical_value = chdtri(degrees_of_freedom, 2 * _EXPECTED_FALSE_PAIRS / n_columns**2)
    is_significant = squared_covariances * degrees_of_freedom > null_variances * critical_value
    np.fill_diagonal(is_significant, False)
    explained_squares = np.divide(
        squared_covariances - null_variances,
        product_squares,
        out=np.zeros_like(product_squares),
        where=is_significant,
    )
    return explained_squares.max(axis=1) * n_total_rows / n_rows
