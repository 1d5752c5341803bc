"""Column means and standard deviations of tables with missing values."""

import numpy as np
from hypothesis import given
from numpy.testing import assert_allclose, assert_array_equal

from fastneighbors.core.data.table import MAX_SQUARABLE, InputConstraints, Schema, Table
from fastneighbors.core.parallel.pool import Job
from fastneighbors.metrics.moments import fit_moments
from tests.samples import DISTRIBUTIONS, distribution_names, generators


@given(rng=generators, distribution=distribution_names)
def test_moments_match_numpy(rng, distribution):
    rows = DISTRIBUTIONS[distribution](rng, (300, 900))
    rows[1:][rng.random((299, 900)) < 0.3 * (np.arange(900) % 2)] = np.nan
    table = Table([rows], Schema(900, None), "X", InputConstraints(MAX_SQUARABLE, True, False), rows.dtype)
    means, stds, has_missing = fit_moments(table, Job(1))
    assert (np.abs(means - np.nanmean(rows, axis=0)) <= 1e-13 * np.nanmax(np.abs(rows), axis=0)).all()
    assert_allclose(stds, np.nanstd(rows - rows[0], axis=0), rtol=1e-5)
    assert_array_equal(has_missing, np.isnan(rows).any(axis=0))
