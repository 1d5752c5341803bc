"""Finds the conditions on other columns under which a high-cardinality column has a different effect.

A store may raise sales with a promotion and lower them without one. Its mean target then says nothing, but
its mean "contrast" does: the target, times a centered indicator of the promotion. The categories differ in a
response if their folds agree in its sign more often than by chance. That test needs no estimate of the noise,
so it also holds for heavy tails and for the dependent rows of a group.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from fastneighbors.core.arrays import Array, make_chunks
from trees.data.source import DenseSource

_SAMPLE_ROWS = 4096
# A large table, whose fit hides the cost, has a larger sample.
_ROWS_PER_SAMPLE_ROW = 16
_MAX_SAMPLE_ROWS = 32_768
# A table with many pairs of columns has a smaller one.
_MAX_SCREENED_VALUES = 1 << 24  # Sample rows times pairs of columns.
_MIN_SAMPLE_ROWS = 1024
_MAX_CHUNK_VALUES = 1 << 18  # Sample rows times conditions.
_MAX_TESTED_CATEGORIES = 8  # The most frequent ones of the other column.
_MIN_Z_SCORE = 5.0  # It is high because many conditions are tested.
_MIN_RELATIVE_VARIANCE = 0.5  # Of an interaction, relative to the main effect or the strongest interaction.
# An interaction that explains less of the target's variance must clearly outweigh the main effect. Otherwise
# it gains less than the trees lose without that effect.
_MIN_LARGE_VARIANCE_FRACTION = 0.03
_MIN_SMALL_RELATIVE_VARIANCE = 1.5
_MAX_INTERACTIONS = 8  # For each column.


class _Condition(NamedTuple):
    """A condition on one column: equality for a category, and otherwise an upper bound."""

    column: int
    value: float
    is_category: bool

    def evaluate_values(self, values: Array) -> Array:
        return values == self.value if self.is_category else values <= self.value


class Interactions(NamedTuple):
    """The conditions that interact with one column."""

    indicators: Array  # bool[n_conditions, n_rows]: whether each row meets each condition.
    probabilities: Array  # float64[n_conditions + 1]: that a tree encodes by each, and by the main effect.


class InteractionScreen:
    """The candidate conditions of one table, evaluated on the sample `rows`."""

    def __init__(
        self, source: DenseSource, n_categories: Array, weights: Array | None, test_count: int
    ) -> None:
        """`n_categories` has an entry for each column. `test_count` columns will be screened."""
        rows = np.arange(source.shape[0]) if weights is None else np.flatnonzero(weights)
        sample_size = min(
            max(len(rows) // _ROWS_PER_SAMPLE_ROW, _SAMPLE_ROWS),
            max(_MAX_SCREENED_VALUES // (test_count * len(n_categories)), _MIN_SAMPLE_ROWS),
            _MAX_SAMPLE_ROWS,
        )
        if len(rows) > sample_size:
            rows = np.sort(np.random.default_rng(0).choice(rows, sample_size, replace=False))
        self.rows = rows
        self._source = source
        self._conditions: list[_Condition] = []
        indicators = []
        for column, category_count in enumerate(n_categories):
            values = self._read_column(column)[rows]
            for condition in _list_conditions(column, values, category_count > 0):
                if 0 < np.count_nonzero(indicator := condition.evaluate_values(values)) < len(rows):
                    self._conditions.append(condition)
                    indicators.append(indicator)
        self._indicators = np.array(indicators, bool).reshape(-1, len(rows))

    def find_interactions(self, categories: Array, folds: Array, response: Array) -> Interactions | None:
        """Return the significant interactions of one column that rival its main effect, or None.

        The arguments have an entry for each of `rows`. `categories` is 0 for a missing value, and `response`
        is centered. A condition on the column itself is constant in each category, so it has no contrast.
        """
        if not (self._conditions and categories.any()):
            return None
        sums = _FoldSums(categories, folds)
        chunks = make_chunks(len(self._conditions), _MAX_CHUNK_VALUES // len(self.rows))
        variances = np.concatenate(
            [sums.estimate_contrast_variances(response, self._indicators[chunk]) for chunk in chunks]
        )
        main_variance = max(sums.estimate_variances(sums.sum_rows(response[:, None]))[0][0], 0.0)
        is_large = variances.max() >= _MIN_LARGE_VARIANCE_FRACTION * response.var()
        min_ratio = _MIN_RELATIVE_VARIANCE if is_large else _MIN_SMALL_RELATIVE_VARIANCE
        if variances.max() <= min_ratio * main_variance:
            return None
        selected = np.argsort(-variances, kind="stable")[:_MAX_INTERACTIONS]
        selected = selected[variances[selected] >= _MIN_RELATIVE_VARIANCE * variances.max()]
        strengths = (variances[selected] / variances.max()) ** 2
        strengths = np.append(strengths / strengths.sum(), (main_variance / variances.max()) ** 2)
        conditions = [self._conditions[index] for index in selected]
        indicators = [
            condition.evaluate_values(self._read_column(condition.column)) for condition in conditions
        ]
        return Interactions(indicators=np.array(indicators), probabilities=strengths / strengths.sum())

    def _read_column(self, column: int) -> Array:
        return self._source.read_columns(slice(column, column + 1))[0]


def _list_conditions(column: int, values: Array, is_categorical: bool) -> list[_Condition]:
    """Return conditions for the most frequent categories, or for the quartiles and for being present."""
    present = np.sort(values[~np.isnan(values)])
    if is_categorical:
        counts = np.bincount(present.astype(np.intp))
        bounds = np.argsort(-counts, kind="stable")[:_MAX_TESTED_CATEGORIES]
    elif len(present):
        bounds = present[np.arange(1, 5) * (len(present) - 1) // 4]
        if bounds[0] == bounds[-1]:  # The column is mostly its maximum, so the quartiles separate nothing.
            bounds = np.append(bounds, present[present < bounds[0]][-1:])
        bounds = np.unique(bounds)
    else:
        bounds = present
    return [_Condition(column, float(bound), is_categorical) for bound in bounds]


class _FoldSums:
    """Sums over the rows of each fold of each category, without the rows whose category is missing."""

    def __init__(self, categories: Array, folds: Array) -> None:
        rows = np.flatnonzero(categories)
        category_indices = np.unique(categories[rows], return_inverse=True)[1]
        fold_keys = category_indices * (int(folds.max()) + 1) + folds[rows]
        _, first_rows, fold_indices = np.unique(fold_keys, return_index=True, return_inverse=True)
        self._fold_categories = category_indices[first_rows]
        self._rows_by_fold = csr_array(
            (np.ones(len(rows)), (fold_indices, rows)), (len(first_rows), len(folds))
        )
        self._folds_by_category = csr_array(
            (np.ones(len(first_rows)), (self._fold_categories, np.arange(len(first_rows))))
        )
        self._fold_sizes = np.bincount(fold_indices)[:, None].astype(np.float64)
        self._category_sizes = self._folds_by_category @ self._fold_sizes
        self._pair_weight = self._sum_pair_products(self._fold_sizes, 1)[0]

    def sum_rows(self, values: Array) -> Array:
        """Return float64[n_folds, n_responses] from `values[row, response]`."""
        return self._rows_by_fold @ values

    def estimate_variances(self, fold_sums: Array) -> tuple[Array, Array]:
        """Return the variance between categories of each response, and whether it is significant."""
        covariances = self._sum_pair_products(fold_sums, 1)
        # Under the null hypothesis, the signs of the fold sums are independent.
        null_stds = np.sqrt(2 * self._sum_pair_products(fold_sums**2, 2).clip(0))
        return covariances / (self._pair_weight or 1.0), covariances > _MIN_Z_SCORE * null_stds

    def estimate_contrast_variances(self, response: Array, indicators: Array) -> Array:
        """Return the variance of `response` that each interaction explains, or 0 if it is not significant."""
        is_met = indicators.T.astype(np.float64, "C")
        fractions = is_met.mean(axis=0)
        weighted = is_met * response[:, None]
        met_means = weighted.mean(axis=0) / fractions
        unmet_means = -weighted.mean(axis=0) / (1 - fractions)  # The mean of `response` is 0.
        # A residual is the response minus its mean on the row's side of the condition.
        met_counts = self.sum_rows(is_met)
        met_sums = self.sum_rows(weighted)
        unmet_sums = self.sum_rows(response[:, None]) - met_sums
        met_residuals = met_sums - met_means * met_counts
        unmet_residuals = unmet_sums - unmet_means * (self._fold_sizes - met_counts)
        category_fractions = (self._folds_by_category @ met_counts / self._category_sizes)[
            self._fold_categories
        ]
        contrasts = met_residuals * (1 - category_fractions) - unmet_residuals * category_fractions
        variances, is_significant = self.estimate_variances(contrasts)
        return np.where(is_significant, variances / (fractions * (1 - fractions)), 0.0)

    def _sum_pair_products(self, fold_values: Array, exponent: int) -> Array:
        """Sum the products of all pairs of different folds in a category, over its size to the `exponent`."""
        products = (self._folds_by_category @ fold_values) ** 2 - self._folds_by_category @ fold_values**2
        return (products / self._category_sizes**exponent).sum(axis=0)
