"""Haversine distance rejects degrees, and accepts radians in either convention for longitudes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastneighbors import KNNRegressor, NearestNeighbors, NeighborIndex
from tests import naive

RADIANS = np.random.default_rng(0).uniform(-1, 1, (20, 2))


@pytest.mark.parametrize("point", [(1.3, 103.8), (-0.2, -78.5), (0.34, 6.73)])
def test_degrees_near_equator_are_rejected(point):
    index = NeighborIndex(RADIANS, "haversine")
    degrees = np.tile(point, (20, 1))
    for call in (
        lambda rows: NeighborIndex(rows, "haversine"),
        lambda rows: NearestNeighbors(metric="haversine").fit(rows),
        lambda rows: KNNRegressor(3, metric="haversine").fit(rows, RADIANS[:, 0]),
        index.query,
        lambda rows: index.query_radius(rows, 0.1),
        index.add,
    ):
        with pytest.raises(ValueError, match=rf"longitude is {point[1]}.*numpy.radians"):
            call(degrees)
        assert len(index) == 20
        call(np.radians(degrees))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_radians_up_to_full_turn_are_accepted(dtype):
    queries = np.array([[np.pi / 2, 2 * np.pi], [0.3, -2 * np.pi], [-0.5, 5.0]], dtype)
    distances, _ = NeighborIndex(RADIANS, "haversine").query(queries, 20)
    expected = naive.compute_distances(RADIANS, queries.astype(float), "haversine")
    assert_allclose(distances, np.sort(expected), rtol=1e-5)
