"""Validation of an estimator's hyperparameters, and their resolution for one training table."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from fastneighbors.core.arrays import Array
from fastneighbors.core.data.table import Schema
from fastneighbors.core.parameters import (
    check_count,
    check_number,
    check_option,
    is_float,
    is_integer,
    raise_invalid_parameter,
)

type MonotonicConstraints = ArrayLike | Mapping[Any, int] | None

_MAX_FEATURES_FUNCTIONS: dict[str, Callable[[int], int]] = {
    "sqrt": math.isqrt,
    "log2": lambda n_columns: n_columns.bit_length() - 1,
    "third": lambda n_columns: math.ceil(n_columns / 3),
}


class TreeHyperparameters(Protocol):
    """The constructor parameters that all trees and forests have, as the user gave them."""

    criterion: str
    max_features: float | str | None
    max_depth: int | None
    max_leaf_nodes: int | None
    min_samples_split: float
    min_samples_leaf: float
    min_weight_fraction_leaf: float
    min_impurity_decrease: float
    ccp_alpha: float
    monotonic_cst: MonotonicConstraints


class TreeParams(NamedTuple):
    """Validated hyperparameters, with fractions and names resolved to counts."""

    criterion: Any  # A criterion class from `trees.criteria`.
    is_random: bool  # Whether thresholds are drawn at random, as in extra trees.
    max_features: int  # The number of columns to sample at each node.
    max_depth: int  # The number of rows if there is no limit.
    max_leaves: int  # 0 if there is no limit.
    min_split_rows: int  # A node with fewer rows is not split.
    min_leaf_rows: int  # Each side of a split has at least this many rows.
    min_weight_fraction: float  # Each side of a split has at least this fraction of the total weight.
    min_impurity_decrease: float  # The minimum gain of a split, divided by the total weight.
    ccp_alpha: float  # The cost of each split in cost-complexity pruning; 0 disables pruning.
    monotonic: Array | None  # float64[n_columns] of -1, 0 or 1; None if no column is constrained.


def resolve_tree_params(
    model: TreeHyperparameters, splitter: str, criteria: Mapping[str, Any], n_rows: int, schema: Schema
) -> TreeParams:
    """Validate the hyperparameters of `model`. `criteria` has its permitted criterion classes, by name."""
    check_option("criterion", model.criterion, criteria)
    check_option("splitter", splitter, ("best", "random"))
    max_depth = model.max_depth
    max_leaves = model.max_leaf_nodes
    return TreeParams(
        criterion=criteria[model.criterion],
        is_random=splitter == "random",
        max_features=_resolve_max_features(model.max_features, schema.n_columns),
        max_depth=n_rows if max_depth is None else min(check_count("max_depth", max_depth), n_rows),
        max_leaves=0 if max_leaves is None else min(check_count("max_leaf_nodes", max_leaves, 2), n_rows),
        min_split_rows=_resolve_row_count("min_samples_split", model.min_samples_split, 2, n_rows),
        min_leaf_rows=_resolve_row_count("min_samples_leaf", model.min_samples_leaf, 1, n_rows),
        min_weight_fraction=check_number("min_weight_fraction_leaf", model.min_weight_fraction_leaf, 0.5),
        min_impurity_decrease=check_number("min_impurity_decrease", model.min_impurity_decrease),
        ccp_alpha=check_number("ccp_alpha", model.ccp_alpha),
        monotonic=read_monotonic_signs(model.monotonic_cst, schema),
    )


def read_monotonic_signs(monotonic_cst: MonotonicConstraints, schema: Schema) -> Array | None:
    """Return float64[n_columns] of -1, 0 or 1, or None if `monotonic_cst` constrains no column."""
    if monotonic_cst is None:
        return None
    if isinstance(monotonic_cst, Mapping):
        if unknown_labels := set(monotonic_cst) - set(schema.labels):
            raise ValueError(f"monotonic_cst names columns that X lacks: {sorted(unknown_labels, key=str)}.")
        monotonic_cst = [monotonic_cst.get(label, 0) for label in schema.labels or range(schema.n_columns)]
    signs = np.asarray(monotonic_cst)
    if signs.shape != (schema.n_columns,) or not np.isin(signs, (-1, 0, 1)).all():
        raise_invalid_parameter(
            "monotonic_cst",
            monotonic_cst,
            f"None, or one of -1, 0 and 1 for each of the {schema.n_columns} columns",
        )
    is_constrained_categorical = (signs != 0) & (schema.count_categories() > 0)
    if is_constrained_categorical.any():
        column_name = schema.format_column_name(is_constrained_categorical.argmax())
        raise ValueError(f"monotonic_cst constrains {column_name}, whose categories have no order.")
    return signs.astype(np.float64) if signs.any() else None


def _resolve_max_features(max_features: Any, n_columns: int) -> int:
    if max_features is None:
        return n_columns
    if isinstance(max_features, str) and max_features in _MAX_FEATURES_FUNCTIONS:
        return max(1, _MAX_FEATURES_FUNCTIONS[max_features](n_columns))
    if is_integer(max_features) and max_features >= 1:
        return min(int(max_features), n_columns)
    if is_float(max_features) and 0 < max_features <= 1:
        return max(1, int(max_features * n_columns))
    raise_invalid_parameter(
        "max_features",
        max_features,
        "an integer of at least 1, a fraction in (0, 1], 'sqrt', 'log2', 'third' or None",
    )


def _resolve_row_count(parameter_name: str, value: Any, min_count: int, n_rows: int) -> int:
    """Convert `value`, a number of rows or a fraction of `n_rows`, to a number of rows."""
    if is_integer(value) and value >= min_count:
        return min(int(value), n_rows + 1)
    if is_float(value) and (0 < value < 1 or (value == 1 and min_count > 1)):
        return max(math.ceil(value * n_rows), min_count)
    raise_invalid_parameter(
        parameter_name, value, f"an integer of at least {min_count}, or a fraction of the rows"
    )
