"""Fitting of the prefilter's int8 projection to a sample of the quantized rows.

The fit affects only speed: `prefilter_encoding` gives valid lower bounds for any axes and scale.
"""

from functools import partial

import numpy as np
import scipy.linalg

from fastneighbors.backends.brute.int16_bounds import CODE_NORM
from fastneighbors.backends.brute.prefilter_encoding import (
    MAX_AXES,
    MAX_COORDINATE,
    WRAPAROUND_DISTANCE,
    Int8Projection,
)
from fastneighbors.backends.brute.quantization import PANEL_ROWS, TILE_QUERIES, PackedRows
from fastneighbors.core.arrays import Array
from fastneighbors.core.parallel.blas import run_with_blas_limit
from fastneighbors.core.parallel.workers import run_off_main_thread

# The numbers of axes after which a lower bound can be tested.
_STAGE_STOPS = np.r_[8, 16, 32, 48, 64:256:32, 256:MAX_AXES:64]
_MAX_PCA_AXES = 512
_EXPLAINED_VARIANCE = 0.95  # Further axes add about as much rounding error as distance.
# If the leading half of the principal axes explains less than this, the columns are as good and cheaper.
_MIN_HALF_SPECTRUM_VARIANCE = 0.65
_MAX_NARROW_COLUMNS = 64
# At this size, BLAS threads gain little, and on a busy machine their barriers make the fit many times slower.
_MAX_SINGLE_THREAD_COLUMNS = 1600
_SCALE_SAMPLE_ROWS = 1024
_PCA_SAMPLE_ROWS = 4096
_QUANTILE_ROW_STRIDE = 16
_MAX_SCALE = 2.0**40  # It keeps the kernel's products within the range of float32.


def fit_identity_projection(packed_rows: PackedRows) -> Int8Projection | None:
    """Return the projection whose axes are the columns, or None if there are too many columns."""
    n_words = packed_rows.words.shape[1]
    if 2 * n_words > MAX_AXES:
        return None
    codes, row_scales = _sample_codes(packed_rows, _SCALE_SAMPLE_ROWS)
    coordinates = codes * row_scales
    scale = _fit_scale(coordinates, coordinates[::_QUANTILE_ROW_STRIDE])
    return Int8Projection(
        axes=np.empty((0, n_words), np.int32),
        multiplier=scale,
        scale=scale,
        stage_stops=_make_stage_stops(2 * n_words),
    )


def fit_pca_projection(packed_rows: PackedRows) -> Int8Projection | None:
    """Return the projection on the leading principal axes, or None if the spectrum is nearly flat."""
    n_columns = len(packed_rows.quantizer.center)
    fit_projection = partial(_compute_pca_projection, packed_rows)
    # For thousands of columns, this call takes many seconds, and Ctrl-C must not wait for it.
    return run_off_main_thread(
        partial(run_with_blas_limit, n_columns, fit_projection, _MAX_SINGLE_THREAD_COLUMNS),
        wait_on_interrupt=False,
    )


def _compute_pca_projection(packed_rows: PackedRows) -> Int8Projection | None:
    # The codes of all rows have the same norm, so an outlier has no more weight than another row.
    codes, _ = _sample_codes(packed_rows, _PCA_SAMPLE_ROWS)
    n_columns = codes.shape[1]
    n_rotated = 8 if n_columns <= _MAX_NARROW_COLUMNS else 16
    if n_columns < 2 * n_rotated:
        return None
    # Unlike NumPy, SciPy solves this in float32, which takes half the time.
    variances, eigenvectors = scipy.linalg.eigh(codes.T @ codes, driver="evd")
    cumulative_variances = variances[::-1].cumsum()
    if cumulative_variances[n_columns // 2 - 1] <= _MIN_HALF_SPECTRUM_VARIANCE * cumulative_variances[-1]:
        return None
    n_required = np.count_nonzero(cumulative_variances < _EXPLAINED_VARIANCE * cumulative_variances[-1]) + 1
    n_axes = _STAGE_STOPS[_STAGE_STOPS.searchsorted(np.clip(n_required, n_rotated, _MAX_PCA_AXES))]
    n_axes = min(n_axes, n_columns - n_columns % TILE_QUERIES)

    unit_axes = eigenvectors.T[::-1][:n_axes].astype(np.float64, order="C")
    # A Hadamard rotation equalizes the largest variances, so that the first axis does not limit the scale.
    unit_axes[:n_rotated] = scipy.linalg.hadamard(n_rotated) / np.sqrt(n_rotated) @ unit_axes[:n_rotated]
    axes = np.rint(unit_axes * (CODE_NORM - n_columns))
    # By Gershgorin's theorem, no eigenvalue of the exact integer matrix exceeds its largest absolute row sum.
    spectral_norm = np.sqrt(np.abs(axes @ axes.T).sum(axis=1).max()) * (1 + 1e-9)
    codes, row_scales = _sample_codes(packed_rows, _SCALE_SAMPLE_ROWS)
    coordinates = codes @ axes.T.astype(np.float32) * (row_scales / spectral_norm)
    scale = _fit_scale(coordinates, coordinates[:, :n_rotated])
    return Int8Projection(
        axes=axes.astype(np.int16).view(np.int32),
        multiplier=float(scale / spectral_norm),
        scale=scale,
        stage_stops=_make_stage_stops(n_axes),
    )


def _make_stage_stops(n_axes: int) -> Array:
    """Return `Int8Projection.stage_stops` for an even number of axes."""
    return np.append(_STAGE_STOPS[: _STAGE_STOPS.searchsorted(n_axes)], n_axes) // 2


def _sample_codes(packed_rows: PackedRows, n_samples: int) -> tuple[Array, Array]:
    """Return the codes, float32[n, 2 * n_words], and the scales, float64[n, 1], of about `n_samples` slots.

    The slots are evenly spaced over many panels, since the rows of one panel may be similar.
    """
    n_slots = len(packed_rows.scales)
    slots = np.arange(0, n_slots, n_slots // n_samples | 1)
    words = np.ascontiguousarray(packed_rows.words[slots // PANEL_ROWS, :, slots % PANEL_ROWS])
    return words.view(np.int16).astype(np.float32), packed_rows.scales[slots, None].astype(np.float64)


def _fit_scale(coordinates: Array, clipping_sample: Array) -> float:
    """Return the largest scale at which very few distances wrap around, and few coordinates are clipped."""
    distances = np.linalg.norm(coordinates - np.roll(coordinates, PANEL_ROWS + 1, axis=0), axis=1)
    large_distance = 1.15 * np.quantile(distances, 0.99)
    large_coordinate = np.quantile(np.abs(clipping_sample), 0.99)
    return float(
        1 / max(large_distance / WRAPAROUND_DISTANCE, large_coordinate / MAX_COORDINATE, 1 / _MAX_SCALE)
    )
