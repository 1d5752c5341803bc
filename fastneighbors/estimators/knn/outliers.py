"""Clip outliers, so that a few extreme values cannot dominate scaling or validation."""

import numpy as np

from fastneighbors.core.arrays import Array


def clip_outliers(values: Array, margin_ratio: float = 1.0) -> Array:
    """Clip each column to the range of its 1st to 99th percentile, widened by a margin on each side.

    The margin is `margin_ratio` times that range. A column whose two percentiles are equal is not clipped.
    NaN is ignored and preserved.
    """
    sorted_values = np.sort(values, axis=0)
    n_present = np.maximum((values == values).sum(axis=0, keepdims=True), 1)
    n_tail_values = n_present // 100
    lower = np.take_along_axis(sorted_values, n_tail_values, axis=0)
    upper = np.take_along_axis(sorted_values, n_present - 1 - n_tail_values, axis=0)
    margin = np.where(upper > lower, margin_ratio * (upper - lower), np.inf)
    return values.clip(lower - margin, upper + margin)
