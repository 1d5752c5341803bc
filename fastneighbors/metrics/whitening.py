"""Whitening: the linear map after which Euclidean distance equals Mahalanobis distance.

The columns are standardized, and the correlation matrix is factorized by an eigendecomposition or, for wide
tables, by a pivoted Cholesky factorization. Directions without variance are dropped.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from fastneighbors.core import simd
from fastneighbors.core.arrays import Array, allocate_aligned_zeros, as_read_only, make_chunks
from fastneighbors.core.data.table import Table
from fastneighbors.core.jit.decorators import kernel
from fastneighbors.core.parallel.blas import MAX_SINGLE_THREAD_COLUMNS, run_with_blas_limit
from fastneighbors.core.parallel.pool import Job, TaskGenerator
from fastneighbors.core.parallel.workers import check_cancelled
from fastneighbors.metrics.cholesky import (
    compute_inverse_factor,
    compute_pivoted_cholesky,
    estimate_spectral_norm,
)
from fastneighbors.metrics.moments import fit_moments

MAX_WHITENING_COLUMNS = 4096  # The matrix takes quadratic memory and cubic time in the number of columns.

_PRODUCT_LANES = 32  # Output columns that are computed together.
_MAX_PARTIAL_SUMS = 16  # Of the covariance. It is fixed, so the result does not depend on the thread count.
_MIN_RELATIVE_VARIANCE = 1e-12  # A direction below this fraction of the largest variance is rounding error.
_NEGATIVE_TOLERANCE = 1e-4  # A negative eigenvalue within this fraction of the largest is rounding error.
_MAX_EIGH_COLUMNS = 1024  # Ctrl-C cannot interrupt `eigh`, which takes under a second up to this width.
_CENTER_SPACING = 128.0  # In standard deviations, at least. It costs about 8 of a distance's 53 bits.
_PANEL_COLUMNS = 1024  # Bounds the duration of one BLAS call for the covariance.
_TILE_ELEMENTS = 1 << 15  # This many elements of the matrix stay in the L2 cache.
_PRODUCTS_PER_CALL = 1 << 30  # Bounds the duration of one kernel call.


@dataclass(frozen=True)
class Whitening:
    """The transform `(rows - center) @ matrix[:, :n_columns]`."""

    center: Array  # float64[n_input_columns]
    matrix: Array  # float64[n_input_columns, n_columns], padded with zeros to a multiple of _PRODUCT_LANES
    n_columns: int  # The number of output columns, at least 1.

    def __call__(self, rows: Array) -> Array:
        out = np.empty((len(rows), self.matrix.shape[1]))
        center = as_read_only(self.center)
        matrix = as_read_only(self.matrix)
        if len(rows) * self.matrix.size <= _PRODUCTS_PER_CALL:
            _project_rows(as_read_only(rows), center, matrix, out)
        else:
            for chunk in make_chunks(len(rows), _PRODUCTS_PER_CALL // self.matrix.size):
                check_cancelled()
                _project_rows(as_read_only(rows[chunk]), center, matrix, out[chunk])
        return out[:, : self.n_columns]


def fit_whitening(table: Table, job: Job) -> Whitening:
    """Return the whitening for the sample covariance of `table`."""
    _check_width(table.n_columns)
    moments = fit_moments(table, job)
    center = moments.means
    factors = 1 / np.where(moments.stds >= 1e-300, moments.stds, 1)
    chunks = table.make_row_chunks(multiple=1024 if table.n_columns <= _MAX_EIGH_COLUMNS else 512)
    n_parts = min(_MAX_PARTIAL_SUMS, len(chunks)) if table.n_columns <= MAX_SINGLE_THREAD_COLUMNS else 1
    sums = np.zeros((n_parts, table.n_columns, table.n_columns))

    def accumulate_partial_sum(part: int) -> TaskGenerator:
        for chunk in chunks[part::n_parts]:
            check_cancelled()
            rows = np.empty((chunk.stop - chunk.start, table.n_columns))
            # `fit_moments` has validated the values.
            _standardize_rows(table.read_rows_unchecked(chunk), center, factors, rows)
            for columns in make_chunks(table.n_columns, _PANEL_COLUMNS):
                products = rows[:, columns].T @ rows[:, : columns.stop]
                sums[part, columns, : columns.stop] += products
                sums[part, : columns.start, columns] += products[:, : columns.start].T
                yield 0

    run_with_blas_limit(table.n_columns, lambda: job.run(accumulate_partial_sum, range(n_parts)))
    return _factorize_correlation(center, factors, sums.sum(axis=0) / max(len(table) - 1, 1), -0.5)


def make_covariance_whitening(covariance: ArrayLike, is_inverse: bool, sample_row: Array) -> Whitening:
    """Validate a user's covariance or its inverse, and return its whitening, centered near `sample_row`."""
    name = "inverse covariance" if is_inverse else "covariance"
    n_columns = len(sample_row)
    _check_width(n_columns)
    matrix = np.atleast_2d(np.asarray(covariance, np.float64))
    if matrix.shape != (n_columns, n_columns):
        raise ValueError(f"The {name} has shape {matrix.shape}, but X has {n_columns} columns.")
    if not np.isfinite(matrix).all():
        raise ValueError(f"The {name} has a missing or infinite value.")
    diagonal_roots = np.sqrt(np.abs(matrix.diagonal()))
    diagonal_roots[diagonal_roots == 0] = 1
    matrix = matrix / diagonal_roots / diagonal_roots[:, None]
    if not np.allclose(matrix, matrix.T, atol=1e-4):
        raise ValueError(f"The {name} is not symmetric.")
    matrix = (matrix + matrix.T) / 2
    if not run_with_blas_limit(n_columns, lambda: _is_positive_semidefinite(matrix)):
        raise ValueError(f"The {name} is not positive semi-definite.")
    power = 0.5 if is_inverse else -0.5
    factors = diagonal_roots ** (2 * power)
    return _factorize_correlation(_round_center(sample_row, factors), factors, matrix, power)


def recenter_whitening(whitening: Whitening, sample_row: Array) -> Whitening:
    """Return `whitening` centered near `sample_row`, which changes only the rounding of distances."""
    factors = np.abs(whitening.matrix).max(axis=1)
    return replace(whitening, center=_round_center(sample_row, np.where(factors > 0, factors, 1)))


def _round_center(row: Array, factors: Array) -> Array:
    """Return a center near enough to `row` to prevent cancellation, but too coarse to reveal it."""
    grid_spacing = np.ldexp(_CENTER_SPACING, np.frexp(1 / factors)[1])
    return row - np.fmod(row, grid_spacing)


def _is_positive_semidefinite(matrix: Array) -> bool:
    shift = _NEGATIVE_TOLERANCE * estimate_spectral_norm(matrix) or 1.0
    _, pivots = compute_pivoted_cholesky(matrix + shift * np.eye(len(matrix)), 0)
    return len(pivots) == len(matrix)


def _check_width(n_columns: int) -> None:
    if n_columns > MAX_WHITENING_COLUMNS:
        raise ValueError(
            f"Whitening takes at most {MAX_WHITENING_COLUMNS:,} columns, but there are {n_columns:,}."
        )


def _factorize_correlation(center: Array, factors: Array, correlation: Array, power: float) -> Whitening:
    """Scale columns by `factors`, then apply `correlation ** power` (+-0.5), up to a rotation."""
    if len(center) > _MAX_EIGH_COLUMNS:
        tolerance = _MIN_RELATIVE_VARIANCE * estimate_spectral_norm(correlation)
        if power > 0:
            axes, _ = compute_pivoted_cholesky(correlation, tolerance)
        else:
            axes = compute_inverse_factor(correlation, tolerance)
        return make_padded_whitening(center, factors[:, None] * axes)
    variances, axes = run_with_blas_limit(len(center), lambda: np.linalg.eigh(correlation))
    is_kept = variances > _MIN_RELATIVE_VARIANCE * variances[-1]
    return make_padded_whitening(center, factors[:, None] * axes[:, is_kept] * variances[is_kept] ** power)


def make_padded_whitening(center: Array, axes: Array) -> Whitening:
    """Return the whitening that projects on `axes`, float64[n_input_columns, n_output_columns]."""
    n_kept = axes.shape[1]
    matrix = allocate_aligned_zeros(
        (len(center), n_kept + -n_kept % _PRODUCT_LANES or _PRODUCT_LANES), np.float64
    )
    matrix[:, :n_kept] = axes
    return Whitening(center=center, matrix=matrix, n_columns=max(n_kept, 1))


@kernel
def _standardize_rows(rows: Array, center: Array, factors: Array, out: Array) -> None:
    """Write `(rows - center) * factors` to `out`, float64[n_rows, n_columns]. `rows` may be float32."""
    for row in range(len(rows)):
        for column in range(len(center)):
            out[row, column] = (rows[row, column] - center[column]) * factors[column]


@kernel
def _project_rows(rows: Array, center: Array, matrix: Array, out: Array) -> None:
    """Write `(rows - center) @ matrix` to `out`. Unlike BLAS, this gives a row the same bits in any batch.

    `rows` is float32 or float64[n_rows, n_columns]. `matrix` is float64[n_columns, width] and `out` is
    float64[n_rows, width], where `width` is a multiple of _PRODUCT_LANES.
    """
    tile_height = max(_TILE_ELEMENTS // matrix.shape[1], 1)
    for tile_start in range(0, len(matrix), tile_height):
        tile_stop = min(tile_start + tile_height, len(matrix))
        for row in range(len(rows)):
            for start in range(0, matrix.shape[1], _PRODUCT_LANES):
                total = (
                    simd.load(out, (row, start), _PRODUCT_LANES)
                    if tile_start
                    else simd.splat(0.0, _PRODUCT_LANES)
                )
                for column in range(tile_start, tile_stop):
                    total += simd.load(matrix, (column, start), _PRODUCT_LANES) * (
                        rows[row, column] - center[column]
                    )
                simd.store(out, (row, start), total)
