"""The blocked factorization for wide tables gives the distances of an eigendecomposition."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastneighbors.core.data.table import wrap_rows
from fastneighbors.core.parallel.pool import Job
from fastneighbors.metrics import cholesky, whitening

N_COLUMNS = 70


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(whitening, "_MAX_EIGH_COLUMNS", 0)
    monkeypatch.setattr(whitening, "_PANEL_COLUMNS", 32)
    monkeypatch.setattr(cholesky, "_BLOCK_SIZE", 16)


def make_rows(rank):
    rng = np.random.default_rng(rank)
    return rng.standard_normal((500, rank)) @ rng.standard_normal((rank, N_COLUMNS))


def assert_same_quadratic_form(fitted, expected):
    assert_allclose(fitted.matrix @ fitted.matrix.T, expected, atol=1e-7 * np.abs(expected).max())


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("rank", [1, 16, 30, 50, 69, 70])
def test_whitening_matches_the_pseudoinverse(rank):
    rows = make_rows(rank)
    inverse_correlation = np.linalg.pinv(np.corrcoef(rows.T), 1e-12, hermitian=True)
    stds = rows.std(axis=0, ddof=1)
    expected = inverse_correlation / stds / stds[:, None]
    fitted = whitening.make_covariance_whitening(np.cov(rows.T), False, rows[0])
    assert fitted.n_columns == rank
    assert_same_quadratic_form(fitted, expected)
    assert_same_quadratic_form(whitening.make_covariance_whitening(expected, True, rows[0]), expected)
    assert_same_quadratic_form(whitening.fit_whitening(wrap_rows(rows), Job(2)), expected)


@pytest.mark.usefixtures("small_blocks")
def test_directions_without_variance_are_dropped():
    rows = make_rows(100)
    rows[:, 0] = 3
    rows[:, 1] = rows[:, 2:].sum(axis=1) + 1e-5 * np.random.default_rng(0).standard_normal(500)
    assert whitening.fit_whitening(wrap_rows(rows), Job(1)).n_columns == N_COLUMNS - 2
    assert not whitening.fit_whitening(wrap_rows(np.ones((5, N_COLUMNS))), Job(1)).matrix.any()


@pytest.mark.usefixtures("small_blocks")
def test_only_rounding_error_may_make_a_covariance_indefinite():
    rows = make_rows(20)
    fitted = whitening.make_covariance_whitening(np.cov(rows.T).astype(np.float32), False, rows[0])
    assert np.trace(np.cov(fitted(rows).T)) == pytest.approx(20, rel=1e-3)
    with pytest.raises(ValueError, match="not positive semi-definite"):
        whitening.make_covariance_whitening(np.cov(rows.T) - 0.1 * np.eye(N_COLUMNS), False, rows[0])


def test_tiled_product_sums_columns_in_order_in_any_batch(monkeypatch):
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((9, 300))
    axes = rng.standard_normal((300, 290))
    transform = whitening.make_padded_whitening(rows[0], axes)
    expected = np.zeros((9, 290))
    for column in range(300):
        expected += (rows - rows[0])[:, column, None] * axes[column]
    assert_array_equal(transform(rows), expected)
    monkeypatch.setattr(whitening, "_PRODUCTS_PER_CALL", 2 * transform.matrix.size)
    assert_array_equal(transform(rows), expected)
