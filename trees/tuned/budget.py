"""Limits on the work and the memory of a fit. They depend on the table's size, never on a clock."""

import math

from trees.tuned.growth import ForestParams

MAX_STAGE_COUNT = 6
MAX_STEP = 1.5  # A forest shrinks toward the mean, so its best multiple can exceed 1.
MAX_VALIDATION_ROWS = 25_000  # With this many, the standard error of an accuracy is at most 0.003.
# A chain never trains on its fold, which therefore has at most this many rows or this fraction of the table.
_FOLD_ROWS = 5000
_FOLD_FRACTION = 0.05
MAX_MATRIX_VALUES = 1 << 24  # The limit on rows times classes in the predictions of one stage.
MAX_ROW_VALUES = 32  # A larger table may have a value for each of its columns, up to this many in a row.

MAX_CHAIN_COUNT = 5
FIRST_STAGE_CHAIN_TREES = 20
LATER_STAGE_CHAIN_TREES = 12  # With fewer, a chain's out-of-bag residuals are mostly noise.

_MAX_STAGE_DRAWS = 4_500_000  # Beyond this, a later stage has fewer chains.
_DRAWS_PER_PREDICTION = 0.1  # The time to predict a row out of bag, relative to that of training on one.
# A tree's sample is limited to this many rows times sampled columns, unless that leaves fewer rows than
# _MIN_SAMPLE_LIMIT, or than _MIN_SAMPLE_FRACTION of the table.
_MAX_SAMPLE_VALUES = 1_500_000
_MIN_SAMPLE_LIMIT = 100_000
_MIN_SAMPLE_FRACTION = 0.1
# Above this many rows, leaves grow in proportion to the table, up to _MAX_LEAF_FACTOR.
_LARGE_TABLE_ROWS = 80_000
_MAX_LEAF_FACTOR = 16

_MAX_LATER_STAGE_BYTES = 12e6
_BYTES_PER_LEAF = 24  # Without its values.
_MEAN_LEAF_FILL = 1.4  # The mean number of rows in a leaf, relative to `min_samples_leaf`.


def scale_params(params: ForestParams, row_count: int, n_columns: int) -> ForestParams:
    """Convert a pilot's hyperparameters to those for the whole table.

    A large table has fewer trees in a stage, and no later stage can remove their variance, whereas it can
    remove the bias of larger leaves. Leaves of one row indicate a target without noise, and stay as they are.
    """
    max_draws = max(_MAX_SAMPLE_VALUES / params.count_features(n_columns), _MIN_SAMPLE_LIMIT)
    leaf_factor = min(max(row_count / _LARGE_TABLE_ROWS, 1), _MAX_LEAF_FACTOR)
    return params._replace(
        min_samples_leaf=1 + round((params.min_samples_leaf - 1) * leaf_factor),
        max_samples=min(params.max_samples, max(round(max_draws / row_count, 3), _MIN_SAMPLE_FRACTION)),
    )


def count_chains(params: ForestParams, row_count: int) -> int:
    """Return the number of chains, which is lower if each tree draws many rows."""
    chain_draws = LATER_STAGE_CHAIN_TREES * (params.max_samples + _DRAWS_PER_PREDICTION) * row_count
    return min(max(int(_MAX_STAGE_DRAWS / chain_draws), 1), MAX_CHAIN_COUNT)


def count_validation_rows(row_count: int, chain_count: int, width: int) -> int:
    """Return the maximum number of rows in all folds, for predictions with `width` values."""
    fold_rows = max(_FOLD_ROWS, int(_FOLD_FRACTION * row_count))
    # Calibration holds several matrices of the validation rows at once.
    return min(chain_count * fold_rows, MAX_VALIDATION_ROWS, MAX_MATRIX_VALUES // (5 * width))


def count_max_trees(params: ForestParams, row_count: int) -> int:
    """Return the number of trees in a model with MAX_STAGE_COUNT stages."""
    chain_tree_count = FIRST_STAGE_CHAIN_TREES + (MAX_STAGE_COUNT - 1) * LATER_STAGE_CHAIN_TREES
    return count_chains(params, row_count) * chain_tree_count


def compute_min_leaf_size(params: ForestParams, row_count: int, tree_count: int, width: int) -> int:
    """Return the `min_samples_leaf` that limits the size of a later stage with `width` values a leaf."""
    distinct_row_count = row_count * -math.expm1(-params.max_samples)
    max_leaf_count = _MAX_LATER_STAGE_BYTES / (_BYTES_PER_LEAF + 8 * width)
    return math.ceil(tree_count * distinct_row_count / (_MEAN_LEAF_FILL * max_leaf_count))
