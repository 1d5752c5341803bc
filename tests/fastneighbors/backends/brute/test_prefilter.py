"""The prefilter never excludes a row within a query's distance bound, so results stay exact."""

from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from fastneighbors import NeighborIndex
from fastneighbors.backends.brute import prefilter, searcher
from fastneighbors.backends.brute.prefilter_encoding import MAX_COORDINATE
from fastneighbors.backends.brute.prefilter_kernels import PASSED_ROWS
from fastneighbors.backends.brute.quantization import PANEL_ROWS
from tests import naive
from tests.samples import DISTRIBUTIONS, distribution_names, generators


def force_prefilter(patch, uses_pca, rng):
    """Test a random subset of the stages from the second panel on, whatever the cost."""

    def select_random_stages(stage_stops, *_):
        return np.unique(rng.integers(0, len(stage_stops), 3))

    patch.setattr(prefilter, "is_prefilter_worthwhile", lambda *_: True)
    patch.setattr(prefilter, "is_pca_worthwhile", lambda *_: uses_pca)
    patch.setattr(prefilter, "_FIRST_PHASE_PANELS", 1)
    patch.setattr(prefilter, "_select_stages", select_random_stages)


def make_correlated_rows(rng, n_rows, n_columns):
    """Return rows with a decaying spectrum and a random rotation."""
    rotation = np.linalg.qr(rng.standard_normal((n_columns, n_columns))).Q
    return rng.standard_normal((n_rows, n_columns)) / np.arange(1, n_columns + 1) ** 0.7 @ rotation


@given(
    rng=generators,
    kind=distribution_names,
    n_columns=st.sampled_from([1, 3, 12, 33, 70]),
    n_queries=st.sampled_from([1, 7, 64, 131]),
    k=st.sampled_from([1, 10, 200]),
    uses_pca=st.booleans(),
)
def test_every_projection_is_exact(rng, kind, n_columns, n_queries, k, uses_pca):
    rows = DISTRIBUTIONS[kind](rng, (1500 + n_queries, n_columns))
    if uses_pca:  # A flat spectrum would get no principal axes.
        rows = rows * 0.5 ** (np.arange(n_columns) % 4)
    X, Q = rows[n_queries:], rows[:n_queries]
    index = NeighborIndex(X, backend="brute")
    expected = naive.find_neighbors(X, Q, k)
    with pytest.MonkeyPatch.context() as patch:
        force_prefilter(patch, uses_pca, rng)
        assert_array_equal(index.query(Q, k), expected)
        radii = expected[0][:, -1]  # One row is exactly at each radius.
        assert_array_equal(index.query_radius(Q, radii)[1], naive.find_within_radius(X, Q, radii)[1])


@pytest.mark.parametrize(("n_columns", "uses_pca"), [(385, False), (385, True), (1024, False), (1030, False)])
def test_wide_rows_are_exact(monkeypatch, n_columns, uses_pca):
    rng = np.random.default_rng(0)
    Q, X = np.split(make_correlated_rows(rng, 1010, n_columns), [10])
    force_prefilter(monkeypatch, uses_pca, rng)
    assert_array_equal(NeighborIndex(X, backend="brute").query(Q, 5), naive.find_neighbors(X, Q, 5))


@pytest.mark.parametrize("uses_pca", [False, True])
@pytest.mark.parametrize("offset", [1e3, 1e12, 1e100])
def test_outlying_rows_are_neighbors_of_each_other(monkeypatch, uses_pca, offset):
    """Their int16 codes are coarser than the projection, and their coordinates are clipped."""
    rng = np.random.default_rng(0)
    X = make_correlated_rows(rng, 3000, 20)
    X[:20, 0] += offset
    force_prefilter(monkeypatch, uses_pca, rng)
    assert_array_equal(NeighborIndex(X, backend="brute").query(X[:40], 3), naive.find_neighbors(X, X[:40], 3))


@pytest.mark.parametrize("uses_pca", [False, True])
def test_every_stage_bounds_the_distance_from_below(monkeypatch, uses_pca):
    rng = np.random.default_rng(0)
    X = make_correlated_rows(rng, 256, 100)
    force_prefilter(monkeypatch, uses_pca, rng)
    scan = Mock(wraps=searcher.scan_with_prefilter)
    monkeypatch.setattr(searcher, "scan_with_prefilter", scan)
    NeighborIndex(X, backend="brute").query(X[:1], 1)
    packed_rows, rows = scan.call_args.args[0].packed_rows, scan.call_args.args[1]
    assert bool(len(rows.projection.axes)) == uses_pca

    slot_rows = X[packed_rows.first_ids] * packed_rows.quantizer.scale * rows.projection.scale
    coordinates = rows.byte_pairs.mT.copy().view(np.uint8).reshape(len(X), -1).astype(int) - MAX_COORDINATE
    for stage, stop in enumerate(2 * rows.projection.stage_stops):
        errors = rows.max_errors[:, stage].repeat(PANEL_ROWS)
        lower_bounds = cdist(coordinates[:, :stop], coordinates[:, :stop]) - errors - errors[:, None]
        assert np.all(lower_bounds <= cdist(slot_rows, slot_rows))
        half_squared_norms = ((coordinates[:, :stop] ** 2).sum(axis=1) + 1) // 2
        assert_array_equal(rows.half_squared_norms[:, stage].ravel(), half_squared_norms.astype(np.int16))


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_long_scan_skips_most_rows(monkeypatch, metric):
    rng = np.random.default_rng(0)
    Q, X = np.split(make_correlated_rows(rng, 41_000, 80), [1000])
    allowed = rng.random(len(X)) < 0.9
    selections = []
    select_stages = prefilter._select_stages

    def record_selection(stage_stops, pass_rates, n_columns):
        stages = select_stages(stage_stops, pass_rates, n_columns)
        selections.append((stages, pass_rates))
        return stages

    monkeypatch.setattr(prefilter, "_select_stages", record_selection)
    monkeypatch.setattr(prefilter, "_BYTE_PRODUCT_COST", 0.5)  # As on a CPU with byte dot products.
    distances, ids = NeighborIndex(X, metric, "brute", n_jobs=1).query(Q, 5, allowed=allowed)
    expected = naive.find_neighbors(X, Q[::50], 5, metric, allowed)
    assert_array_equal(ids[::50], expected[1])
    assert_allclose(distances[::50], expected[0], atol=1e-12)
    stages, pass_rates = selections[-1]
    assert pass_rates[stages[-1], PASSED_ROWS] < 0.01 * PANEL_ROWS


def test_no_stage_is_selected_if_every_row_passes():
    assert not len(prefilter._select_stages(np.array([8, 16]), np.array([[1, PANEL_ROWS]] * 2), 64))


def test_principal_axes_replace_the_columns_after_enough_queries(monkeypatch):
    rng = np.random.default_rng(0)
    Q, X = np.split(make_correlated_rows(rng, 2010, 40), [10])
    force_prefilter(monkeypatch, False, rng)
    monkeypatch.setattr(prefilter, "is_pca_worthwhile", lambda n_rows, n_columns, n_queries: n_queries >= 20)
    scan = Mock(wraps=searcher.scan_with_prefilter)
    monkeypatch.setattr(searcher, "scan_with_prefilter", scan)
    index = NeighborIndex(X, backend="brute", n_jobs=1)
    for _ in range(3):
        assert_array_equal(index.query(Q, 5), naive.find_neighbors(X, Q, 5))
    first_rows, second_rows, third_rows = (call.args[1] for call in scan.call_args_list)
    assert not len(first_rows.projection.axes)
    assert len(second_rows.projection.axes)
    assert third_rows is second_rows
