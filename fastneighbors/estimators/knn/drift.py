"""Detect columns that vary more in new rows than in the rows that the settings were chosen on.

Scaling and relevance ignore or distort a column that was constant, missing or nearly so. A column has
drifted once its variance, or the fraction of rows that differ from its majority value, has doubled. So the
settings always reflect at least half of its variation, and a stationary stream rarely causes a refit.
"""

from dataclasses import dataclass, replace

import numpy as np

from fastneighbors.core.arrays import Array, sample_evenly
from fastneighbors.core.data.table import Table
from fastneighbors.core.parallel.pool import Job
from fastneighbors.metrics.moments import fit_moments

_DRIFT_RATIO = 2
_N_SAMPLE_ROWS = 255
_NEARLY_CONSTANT_FRACTION = 0.95  # Of the rows, that have the same value.
_TINY_STD_RATIO = 0.01  # Relative to the median standard deviation of the columns.


@dataclass(frozen=True)
class DriftMonitor:
    """Running statistics of all training rows. Each array has one element per column."""

    means: Array  # Of the baseline rows, on which the settings were chosen. So are the next three.
    stds: Array  # Infinite for a column of several categories, whose codes have no scale.
    majority_values: Array  # The value of over half of the rows, or the median if there is none.
    baseline_minority_fractions: Array  # Fraction of the rows that differ from the majority value.
    n_rows: int  # Rows counted so far, including the baseline.
    minority_counts: Array  # Rows that differ from the majority value.
    excess_squares: Array  # Sum of (squared z-score - _DRIFT_RATIO) over the values that are not missing.

    def add_rows(self, table: Table) -> DriftMonitor:
        """Return a monitor that also counts the rows of `table`."""
        minority_counts = self.minority_counts.copy()
        excess_squares = self.excess_squares.copy()
        for chunk in table.make_row_chunks():
            rows = table.read_rows(chunk)
            minority_counts += _count_differing_rows(rows, self.majority_values)
            # Where the baseline is constant, its value gives NaN and any other value gives infinity.
            with np.errstate(all="ignore"):
                excess_squares += np.nansum(((rows - self.means) / self.stds) ** 2 - _DRIFT_RATIO, axis=0)
        return replace(
            self,
            n_rows=self.n_rows + len(table),
            minority_counts=minority_counts,
            excess_squares=excess_squares,
        )

    def has_drift(self) -> bool:
        """Return whether any column varies over `_DRIFT_RATIO` times as much as in the baseline."""
        max_minority_counts = _DRIFT_RATIO * self.baseline_minority_fractions * self.n_rows
        return bool((self.minority_counts > max_minority_counts).any() or (self.excess_squares > 0).any())


def create_drift_monitor(baseline: Table, job: Job) -> DriftMonitor:
    """Return a monitor of `baseline`, the rows that the settings were chosen on."""
    moments = fit_moments(baseline, job)
    has_several_categories = (baseline.schema.count_categories() > 0) & (moments.stds > 0)
    zeros = np.zeros(baseline.n_columns)
    monitor = DriftMonitor(
        means=moments.means,
        stds=np.where(has_several_categories, np.inf, moments.stds),
        majority_values=_find_majority_values(_sample_rows(baseline).read_matrix(job)),
        baseline_minority_fractions=zeros,
        n_rows=0,
        minority_counts=zeros,
        excess_squares=zeros,
    ).add_rows(baseline)
    return replace(monitor, baseline_minority_fractions=monitor.minority_counts / len(baseline))


def has_low_variance_column(table: Table, job: Job) -> bool:
    """Return whether a column is nearly constant, nearly all missing, or tiny in scale beside the others."""
    sample = _sample_rows(table)
    rows = sample.read_matrix(job)
    minority_counts = _count_differing_rows(rows, _find_majority_values(rows))
    stds = fit_moments(sample, job).stds
    return bool(
        minority_counts.min() <= (1 - _NEARLY_CONSTANT_FRACTION) * len(rows)
        or stds.min() <= _TINY_STD_RATIO * np.median(stds)
    )


def _sample_rows(table: Table) -> Table:
    if len(table) <= _N_SAMPLE_ROWS:
        return table
    return table.select_rows(sample_evenly(len(table), _N_SAMPLE_ROWS))


def _find_majority_values(rows: Array) -> Array:
    """Return each column's median in sorted order, NaN included, which is its majority value if any."""
    return np.sort(rows, axis=0)[len(rows) // 2]


def _count_differing_rows(rows: Array, values: Array) -> Array:
    """Count the rows that differ from `values` in each column. Two missing values are equal."""
    return np.count_nonzero((rows != values) & ~(np.isnan(rows) & np.isnan(values)), axis=0)
