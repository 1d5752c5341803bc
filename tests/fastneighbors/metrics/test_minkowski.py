"""The approximate powers that prune Minkowski searches."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastneighbors.core import simd
from fastneighbors.core.jit.decorators import kernel
from fastneighbors.metrics.minkowski import approximate_power, bound_power_sum


@kernel
def write_approximate_powers(magnitudes, p, out):
    for start in range(0, len(magnitudes), 8):
        simd.store(out, start, approximate_power(simd.load(magnitudes, start, 8), p))


@pytest.mark.parametrize("p", [0.1, 1.5, 3, 40])
def test_approximate_powers_are_accurate_and_below_their_bound(p):
    magnitudes = np.geomspace(1e-5, 1e5, 80_000)
    powers = np.empty_like(magnitudes)
    write_approximate_powers(magnitudes, float(p), powers)
    assert (powers <= bound_power_sum(magnitudes, p)).all()
    assert_allclose(powers, magnitudes**p, rtol=1e-3 * (1 + p))
