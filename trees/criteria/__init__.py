"""Split criteria: the gain of a split, which is the decrease in weight times impurity.

A criterion is a NamedTuple of scratch arrays. The split search calls the functions that `base` declares, and
Numba selects their implementations by the type of that tuple, at compile time. There are two families:

- An additive criterion (Gini, entropy, squared error, Poisson) depends only on sums over the rows of each
  child. It keeps each sum in one channel of a `histogram`, and can bound the gain inside a bin.
- A sweep criterion (absolute error, squared error with many outputs) visits the rows in sorted order, and
  writes the gain itself to a channel. It has no bounds, so the search gives it one bin per distinct key.

"Adding a criterion" in docs/architecture.md lists the files to change for a new one.
"""

from typing import NamedTuple

from fastneighbors.core.arrays import Array
from trees.criteria.absolute_error import AbsoluteError, allocate_absolute_error
from trees.criteria.base import Criterion
from trees.criteria.classification import Entropy, Gini, allocate_class_counts
from trees.criteria.multi_output import allocate_multi_output
from trees.criteria.multi_output_sweep import allocate_squared_error_sweep
from trees.criteria.regression import Poisson, SquaredError, allocate_residuals

CLASSIFICATION_CRITERIA: dict[str, type] = {"gini": Gini, "entropy": Entropy, "log_loss": Entropy}
REGRESSION_CRITERIA: dict[str, type] = {
    "squared_error": SquaredError,
    "absolute_error": AbsoluteError,
    "poisson": Poisson,
}

# The output counts from which squared error sweeps. On large tables the sweep is not faster: with 20 outputs
# and 1,000,000 x 6 values, one tree took 9.8 s against 8.2 s with histograms. The two round differently, so
# changing these limits changes the last bits of the gains.
_MIN_SWEEP_OUTPUTS = 4
_MIN_SWEEP_OUTPUTS_SINGLE_THRESHOLD = 16
_REGRESSION_CHANNELS = 3  # per output


class AllocatedCriterion(NamedTuple):
    """One thread's criterion, with the sizes that the split search needs."""

    criterion: Criterion  # The scratch arrays.
    max_channels: int  # The largest number of histogram channels that a node can use.
    key_cost: int  # The time to search one key, relative to Gini with two classes.
    sums_in_registers: bool = (
        False  # Whether it fills a PER_THRESHOLD histogram without a store for each row.
    )


def requires_sweep(criterion_type: type, n_outputs: int, is_single_threshold: bool) -> bool:
    """Return whether the criterion sweeps over sorted rows, and so needs one bin per distinct key."""
    min_outputs = _MIN_SWEEP_OUTPUTS_SINGLE_THRESHOLD if is_single_threshold else _MIN_SWEEP_OUTPUTS
    return criterion_type is AbsoluteError or (criterion_type is SquaredError and n_outputs >= min_outputs)


def allocate_criterion(
    criterion_type: type, targets: Array, max_classes: int, use_sweep: bool
) -> AllocatedCriterion:
    """Allocate a criterion for `targets` of shape [n_outputs, n_rows].

    `max_classes` is 0 for regression, and `use_sweep` is the result of `requires_sweep`.
    """
    n_outputs, n_rows = targets.shape
    if criterion_type is SquaredError and use_sweep:
        sweep = allocate_squared_error_sweep(targets)
        return AllocatedCriterion(criterion=sweep, max_channels=1, key_cost=4 + n_outputs // 8)

    max_channels = n_outputs * (max_classes or _REGRESSION_CHANNELS)
    key_cost = 1 + max_channels // 8
    criterion: Criterion
    if criterion_type is AbsoluteError:
        criterion = allocate_absolute_error(n_rows, n_outputs)
        key_cost = 100 * n_outputs
    elif max_classes:
        criterion = criterion_type(allocate_class_counts(n_rows, max_classes, n_outputs))
    else:
        criterion = criterion_type(allocate_residuals(n_rows, n_outputs))
    if n_outputs > 1:
        criterion = allocate_multi_output(criterion, targets)
    return AllocatedCriterion(
        criterion=criterion,
        max_channels=max_channels,
        key_cost=key_cost,
        sums_in_registers=max_classes <= 2 and not use_sweep,
    )
