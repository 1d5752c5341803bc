"""Classifies columns by cardinality, and computes target encodings for high-cardinality columns.

The categories of a low-cardinality column are sorted in each node (`trees.splitting.sort_keys`). With many
categories, that would let a row's own target decide its side. A high-cardinality column therefore gets one
encoding per category for a whole tree: the mean target of the tree's rows, shrunk toward the overall mean.
During growth, a row's encoding excludes the row's fold, so only what a category predicts about other rows can
produce a gain. If the column's effect depends on another column (`trees.data.interactions`), some or all
trees encode the categories by that dependence instead.

A "category code" is the category's index plus 1, or MISSING. A "fold code" is
`category code * N_ENCODING_FOLDS + fold`.
"""

from functools import reduce
from typing import NamedTuple

import numpy as np

from fastneighbors.core.arrays import Array
from fastneighbors.core.jit.decorators import kernel
from fastneighbors.core.parallel.pool import Job
from trees.data.interactions import Interactions, InteractionScreen
from trees.data.source import DenseSource
from trees.model.bootstrap import RowSampler
from trees.model.nodes import MISSING

# Column types. The categorical ones come last.
NUMERIC = 0
NUMERIC_WITH_MISSING = 1
LOW_CARDINALITY = 2
HIGH_CARDINALITY = 3

MAX_LOW_CARDINALITY = 63  # With MISSING, this many categories fit in a node's 64-bit payload.
_ALWAYS_LOW_CARDINALITY = 8  # categories
_MIN_ROWS_PER_CATEGORY = 50  # Between those two counts, low cardinality needs this many rows on average.

N_ENCODING_FOLDS = 5
MAX_CATEGORY_ENCODING = 1 << 30
_MIN_Z_SCORE = 1.5  # standard errors
_MAX_PRIOR_ROWS = 20
_N_POWER_ITERATIONS = 3
_MIN_RECURRENCE_RATE = 0.1
_MIN_ROWS_WITHOUT_FOLDS = 12  # A tree's rows per category, with which one row barely changes an encoding.

# The sums that are kept for each fold code.
_WEIGHT = 0
_RESPONSE = 1
_SQUARED_WEIGHT = 2
_SQUARED_RESPONSE = 3
_N_SUMS = 4


class ColumnLayout(NamedTuple):
    """The type of each column, and the layout of a tree's table of category encodings."""

    column_types: Array  # uint8[n_columns]
    n_categories: Array  # int64[n_columns]: 0 for a numeric column.
    table_starts: Array  # int64[n_columns]: the offset of a high-cardinality column in the table.
    table_size: int  # The number of entries in the table.
    n_fold_codes: int  # N_ENCODING_FOLDS per entry.


class TargetEncoder(NamedTuple):
    """What all the trees of a fit share to encode one high-cardinality column."""

    fold_codes: Array  # int32[n_rows]
    n_categories: int
    has_groups: bool  # Whether some rows depend on each other.
    interactions: Interactions | None = None  # None if every tree encodes the main effect.

    def compute_encodings(self, rows: Array, targets: Array, weights: Array, seed: int) -> Array:
        """Return the encodings of one tree, as int32[n_categories + 1, N_ENCODING_FOLDS + 1].

        `targets` and `weights` are those of the tree's `rows`. Column i of the result is for the rows of fold
        i, and the last column uses all folds. An encoding with no rows is MISSING. All of them are MISSING if
        the categories differ no more than by chance.
        """
        indicator = None
        if self.interactions:
            indicators, probabilities = self.interactions
            index = np.random.default_rng([seed, 1]).choice(len(probabilities), p=probabilities)
            indicator = indicators[index].take(rows) if index < len(indicators) else None
        fold_codes = self.fold_codes.take(rows)
        response = _compute_response(fold_codes, targets, weights, seed, indicator)
        encodings = _encode_response(fold_codes, self.n_categories, response, weights, self.has_groups)
        if indicator is not None and len(rows) >= _MIN_ROWS_WITHOUT_FOLDS * self.n_categories:
            # One encoding for all folds lets deeper splits separate categories that the contrast does not.
            encodings[:] = encodings[:, -1:]
        return encodings


def plan_column_layout(n_categories: Array, has_missing: Array, n_rows: int) -> ColumnLayout:
    """Return the layout of columns with these category counts, in a table of `n_rows` rows."""
    limit = np.clip(n_rows // _MIN_ROWS_PER_CATEGORY, _ALWAYS_LOW_CARDINALITY, MAX_LOW_CARDINALITY)
    column_types = np.select(
        [n_categories > limit, n_categories > 0, has_missing],
        [HIGH_CARDINALITY, LOW_CARDINALITY, NUMERIC_WITH_MISSING],
        NUMERIC,
    )
    sizes = np.where(column_types == HIGH_CARDINALITY, n_categories + 1, 0)
    table_size = 1 + int(sizes.sum())  # Splits of other types read entry 0 and ignore it.
    return ColumnLayout(
        column_types=column_types.astype(np.uint8),
        n_categories=n_categories,
        table_starts=1 + np.cumsum(sizes) - sizes,
        table_size=table_size,
        n_fold_codes=N_ENCODING_FOLDS * table_size,
    )


def write_category_codes(
    layout: ColumnLayout, source: DenseSource, out: Array, targets: Array, sampler: RowSampler, job: Job
) -> dict[int, TargetEncoder]:
    """Fill the categorical columns of `out`, and return the encoder of each high-cardinality column.

    `out` is int32[n_rows, n_columns]. A low-cardinality column gets category codes. A high-cardinality column
    gets fold codes plus the column's offset among all `layout.n_fold_codes`.
    """
    encoders = {}

    def write_column(column: int) -> None:
        indices = source.read_columns(slice(column, column + 1))[0]
        codes = np.fmax(indices + 1, MISSING).astype(np.int32)  # A missing index is NaN.
        if layout.column_types[column] == HIGH_CARDINALITY:
            codes = _compute_fold_codes(codes, layout.n_categories[column], sampler.groups)
            encoders[column] = TargetEncoder(
                fold_codes=codes,
                n_categories=int(layout.n_categories[column]),
                has_groups=sampler.groups is not None,
            )
            codes = codes + N_ENCODING_FOLDS * layout.table_starts[column]
        out[:, column] = codes

    job.run(write_column, np.flatnonzero(layout.n_categories).tolist())
    if encoders:
        screen = InteractionScreen(source, layout.n_categories, sampler.weights, len(encoders))

        def add_interactions(column: int) -> None:
            fold_codes = encoders[column].fold_codes[screen.rows]
            response = _compute_response(fold_codes, targets[:, screen.rows], np.ones(len(fold_codes)), 0)
            interactions = screen.find_interactions(*np.divmod(fold_codes, N_ENCODING_FOLDS), response)
            encoders[column] = encoders[column]._replace(interactions=interactions)

        job.run(add_interactions, list(encoders))
    return encoders


def _compute_fold_codes(codes: Array, n_categories: int, groups: Array | None) -> Array:
    """Return the int32 fold code of each row. The rows of one category and one group share a fold."""
    if groups is not None:
        pairs, pair_indices = np.unique(groups.astype(np.int64) << 32 | codes, return_inverse=True)
        return _compute_fold_codes(pairs.astype(np.int32), n_categories, None)[pair_indices]
    _mask_identifiers(codes)
    _assign_folds(codes, np.zeros(n_categories + 1, np.int32))
    return codes


def _mask_identifiers(codes: Array) -> None:
    """Set the categories that occur once to MISSING, if they are the majority and are unlikely to recur.

    Otherwise a few repeated values in a column of ids could produce a split, and the model would store every
    id. The Good-Turing estimate of how often such a category occurs in as many new rows is 2 * n_twice /
    n_once.
    """
    counts = np.bincount(codes)
    counts[MISSING] = 0
    n_once = np.count_nonzero(counts == 1)
    n_twice = np.count_nonzero(counts == 2)
    if 2 * n_once > np.count_nonzero(counts) and 2 * n_twice < _MIN_RECURRENCE_RATE * n_once:
        codes[counts[codes] == 1] = MISSING


@kernel
def _assign_folds(codes: Array, counts: Array) -> None:
    """Replace category codes by fold codes, assigning each category's rows to folds in round-robin order.

    `codes` is int32[n_rows]. `counts` is int32[n_categories + 1] and must be zero.
    """
    for row in range(len(codes)):
        category = codes[row]
        codes[row] = category * N_ENCODING_FOLDS + counts[category] % N_ENCODING_FOLDS
        counts[category] += 1


def _encode_response(
    fold_codes: Array, n_categories: int, response: Array, weights: Array, has_groups: bool
) -> Array:
    """Return `TargetEncoder.compute_encodings` for the centered `response` of a tree's rows."""
    sums = np.zeros((n_categories + 1, N_ENCODING_FOLDS, _N_SUMS))
    _sum_folds(fold_codes, weights, response, sums.reshape(-1, _N_SUMS))
    mean_weight, variance = sums[..., _SQUARED_WEIGHT:].sum(axis=(0, 1)) / sums[..., _WEIGHT].sum()
    sums[MISSING] = 0
    weight = _sum_other_folds(sums[..., _WEIGHT])
    total = _sum_other_folds(sums[..., _RESPONSE])
    squared_weight = _sum_other_folds(sums[..., _SQUARED_WEIGHT])

    # A fold's covariance with the other folds of its category estimates the variance between categories,
    # without a contribution from noise.
    inverse_weight = 1 / np.where(weight > 0, weight, np.inf)
    covariances = sums[..., _RESPONSE] * (total * inverse_weight)[:, :-1]
    between = covariances.sum()
    null_terms = sums[..., _SQUARED_WEIGHT] * (squared_weight * inverse_weight**2)[:, :-1]
    null_std = np.sqrt(2 * null_terms.sum()) * variance
    if (
        has_groups
    ):  # That estimate is too low for dependent rows, and this one assumes independent folds only.
        null_std = max(null_std, np.sqrt(2 * np.sum(covariances**2)))
    if between <= _MIN_Z_SCORE * null_std:
        return np.full(weight.shape, MISSING, np.int32)
    within = max(sums[..., _SQUARED_RESPONSE][weight[:, :-1] > 0].sum() - between, 0.0)
    prior_weight = min(within / between, _MAX_PRIOR_ROWS) * mean_weight
    means = total / np.where(weight > 0, weight + prior_weight, 1)
    encodings = 1 + np.rint((means - means.min()) / (np.ptp(means) or 1.0) * (MAX_CATEGORY_ENCODING - 1))
    return np.where(weight > 0, encodings, MISSING).astype(np.int32)


@kernel
def _sum_folds(fold_codes: Array, weights: Array, response: Array, sums: Array) -> None:
    """Add each row to `sums`, float64[n_fold_codes, _N_SUMS]. The inputs are int32, float64 and float64."""
    for row in range(len(fold_codes)):
        fold_sums = sums[np.uint32(fold_codes[row])]
        weight = weights[row]
        value = response[row]
        fold_sums[_WEIGHT] += weight
        fold_sums[_RESPONSE] += weight * value
        fold_sums[_SQUARED_WEIGHT] += weight**2
        fold_sums[_SQUARED_RESPONSE] += weight * value**2


def _sum_other_folds(sums: Array) -> Array:
    """Return each category's total without each fold, followed by its total over all folds."""
    totals = sums.sum(axis=1, keepdims=True)
    return np.hstack([totals - sums, totals])


def _compute_response(
    fold_codes: Array, targets: Array, weights: Array, seed: int, indicator: Array | None = None
) -> Array:
    """Project the classes or outputs onto the direction in which categories differ most, and center them.

    With `indicator`, bool[n_rows], return the contrast of that condition (`trees.data.interactions`).
    """
    contrast_factors = None
    if indicator is not None:
        contrast_factors = indicator - _compute_key_means(fold_codes // N_ENCODING_FOLDS, indicator, weights)
    is_classification = targets.dtype.kind == "u"
    if not is_classification:
        targets = targets - targets[:, :1]
        targets /= np.abs(targets).max() or 1.0

    def project_targets(directions: list[Array]) -> Array:
        terms = (
            direction.take(values) if is_classification else direction * values
            for direction, values in zip(directions, targets, strict=True)
        )
        projection = reduce(np.add, terms)
        if indicator is not None:
            projection = (projection - _compute_key_means(indicator, projection, weights)) * contrast_factors
        projection -= np.average(projection, weights=weights)
        projection /= max(projection.max(), -projection.min()) or 1.0
        return projection

    dimensions = [int(values.max()) + 1 if is_classification else 1 for values in targets]
    if len(targets) == 1 and dimensions[0] <= 2:
        return project_targets([np.arange(2.0) if is_classification else np.ones(1)])

    # Power iteration from a random direction. Stopping early keeps the trees' encodings diverse.
    categories = fold_codes // N_ENCODING_FOLDS
    category_weights = np.bincount(categories, weights)
    rng = np.random.default_rng(seed)
    response = project_targets([rng.standard_normal(dimension) for dimension in dimensions])
    for _ in range(_N_POWER_ITERATIONS):
        category_sums = np.bincount(categories, weights * response)
        weighted_means = weights * category_sums[categories] / category_weights[categories]
        if contrast_factors is not None:
            weighted_means *= contrast_factors
        response = project_targets(
            [
                np.bincount(values, weighted_means) if is_classification else (values * weighted_means).sum()
                for values in targets
            ]
        )
    return response


def _compute_key_means(keys: Array, values: Array, weights: Array) -> Array:
    """Return, for each row, the weighted mean of `values` over the rows with the same integer key."""
    indices = keys.astype(np.intp)
    return np.bincount(indices, weights * values)[indices] / np.bincount(indices, weights)[indices]
