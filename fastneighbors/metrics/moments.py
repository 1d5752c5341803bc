"""The mean and standard deviation of each column, at any magnitude and ignoring missing values.

Each chunk of rows is summarized in two passes, and the summaries are merged by the law of total variance.
Variances are relative to the squared range of the column, so they cannot underflow.
"""

from typing import NamedTuple

import numpy as np

from fastneighbors.core.arrays import Array
from fastneighbors.core.data.table import Table
from fastneighbors.core.jit.decorators import kernel
from fastneighbors.core.parallel.pool import Job

# The rows of a chunk's summary.
_COUNT, _MINIMUM, _MAXIMUM, _MEAN, _VARIANCE = range(5)
_N_STATISTICS = 5


class Moments(NamedTuple):
    """Statistics of a table, with one entry per column."""

    means: Array  # float64. It is 0 if all values are missing.
    stds: Array  # float64 population standard deviations. It is 0 for a constant column.
    has_missing: Array  # bool


def fit_moments(table: Table, job: Job) -> Moments:
    """Return the moments of the columns of `table`. They do not depend on the number of threads."""
    chunks = table.make_row_chunks(multiple=64)
    summaries = np.zeros((len(chunks), _N_STATISTICS, table.n_columns))
    job.run(
        lambda index: _summarize_chunk(table.read_rows(chunks[index]), summaries[index]), range(len(chunks))
    )
    counts, minima, maxima, means, variances = summaries.transpose(1, 0, 2)

    total_count = counts.sum(axis=0)
    minimum = minima.min(axis=0)
    maximum = maxima.max(axis=0)
    weights = counts / np.maximum(total_count, 1)
    mean = np.where(maximum == minimum, minimum, (weights * means).sum(axis=0))

    column_range = np.where(maximum > minimum, maximum - minimum, 1)
    relative_ranges = np.maximum(maxima - minima, 0) / column_range
    relative_offsets = np.where(counts, means - mean, 0) / column_range
    relative_variance = (weights * (variances * relative_ranges**2 + relative_offsets**2)).sum(axis=0)
    stds = np.where(maximum > minimum, column_range * np.sqrt(relative_variance), 0)
    return Moments(means=mean, stds=stds, has_missing=total_count < len(table))


@kernel
def _summarize_chunk(rows: Array, summary: Array) -> None:
    """Fill `summary`, float64[_N_STATISTICS, n_columns], which must be zero.

    `rows` is float32 or float64[n_rows, n_columns], with NaN for missing values.
    """
    counts = summary[_COUNT]
    minima = summary[_MINIMUM]
    maxima = summary[_MAXIMUM]
    means = summary[_MEAN]
    variances = summary[_VARIANCE]
    minima[:] = np.inf
    maxima[:] = -np.inf
    for row in range(len(rows)):
        for column in range(len(means)):
            value = np.float64(rows[row, column])
            is_present = value == value
            minima[column] = min(minima[column], value if is_present else np.inf)
            maxima[column] = max(maxima[column], value if is_present else -np.inf)
            counts[column] += is_present
            means[column] += value if is_present else 0.0
    for column in range(len(means)):
        means[column] /= max(counts[column], 1)
    for row in range(len(rows)):
        for column in range(len(means)):
            offset = (rows[row, column] - means[column]) / (maxima[column] - minima[column])
            # The test fails for a missing value and for a constant column.
            variances[column] += offset * offset if abs(offset) <= 1 else 0.0
    for column in range(len(means)):
        variances[column] /= max(counts[column], 1)
