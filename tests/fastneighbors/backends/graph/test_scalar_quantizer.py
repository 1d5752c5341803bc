"""The byte codes of rows, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fastneighbors.backends.graph.scalar_quantizer import fit_scalar_quantizer
from fastneighbors.core.parallel.pool import Job
from fastneighbors.metrics.distance import EUCLIDEAN


@pytest.mark.parametrize("constant_columns", [[], [0, 17]])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_row_codes_are_rounded_and_clipped(dtype, constant_columns):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(500, 45)).astype(dtype)
    rows[3] *= 1e30
    rows[:, constant_columns] = 7
    ids = rng.permutation(len(rows))
    quantizer = fit_scalar_quantizer(EUCLIDEAN, rows, ids)
    expected = np.rint(quantizer.scale_rows(rows[ids]).clip(-127, 127))
    padded = np.pad(expected, ((0, 0), (0, 64 - 45 + len(constant_columns))))
    assert_array_equal(quantizer.encode_rows(rows, ids, Job(2)), padded)
