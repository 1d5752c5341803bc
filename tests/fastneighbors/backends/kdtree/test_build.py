"""KD-tree splits determine how many rows a query reads, and must never leave one side empty."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fastneighbors import KDTree, NeighborIndex
from fastneighbors.backends.base import Neighbors, SearchRequest
from fastneighbors.core.arrays import as_read_only
from fastneighbors.core.data.table import wrap_rows
from fastneighbors.core.parallel.pool import Job
from fastneighbors.metrics.distance import EUCLIDEAN


def build_searcher(X):
    return KDTree().build_searcher(wrap_rows(X), EUCLIDEAN, Job(2))


def test_lognormal_data_needs_much_less_work_than_normal_data():
    def measure_work(X):
        return build_searcher(X).search_and_count_work(
            SearchRequest(as_read_only(X[:500])), Neighbors.allocate_results(500, 10), Job(2)
        )

    normal_rows = np.random.default_rng(0).standard_normal((50_000, 8))
    assert measure_work(np.exp(2 * normal_rows)) < measure_work(normal_rows) / 2


@pytest.mark.parametrize("direction", [1, -1])
def test_sorted_rows_are_not_reordered(direction):
    X = direction * np.arange(5000.0)[:, None]
    assert_array_equal(build_searcher(X).get_search_order(), np.arange(5000))


@pytest.mark.parametrize(("n_columns", "max_depth"), [(1, 20), (20, 20), (64, 7)])
def test_values_of_every_magnitude_leave_the_tree_shallow(n_columns, max_depth):
    X = 2.0 ** np.random.default_rng(0).uniform(-450, 450, (50_000, n_columns))
    assert build_searcher(X).depth <= max_depth


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("low", [0.0, 1.0, -1e30])
@pytest.mark.parametrize("high_fraction", [0.02, 0.5, 0.98])
def test_adjacent_values_are_split(dtype, low, high_fraction):
    is_high = np.random.default_rng(0).random(3000) < high_fraction
    X = np.where(is_high, np.nextafter(dtype(low), dtype(np.inf)), dtype(low))[:, None]
    ids = NeighborIndex(X, "manhattan", "kdtree").query([[X.max()], [X.min()]])[1]
    assert_array_equal(ids, [np.flatnonzero(is_high)[:10], np.flatnonzero(~is_high)[:10]])
