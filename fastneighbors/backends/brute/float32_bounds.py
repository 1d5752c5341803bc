"""Rows as float32, and the bounds that they give on Manhattan, Chebyshev and Minkowski distances.

Let z be the centered and scaled query. Rounding changes the difference in a column by at most three units of
float32 roundoff of the difference itself (a relative error) and of z (an absolute error). The query's `norm`
is the absolute error, summed over the columns. Its `scale` is a factor just above 1 that covers the relative
error and the rounding of the sum. The rows' own scales and biases are not used.

Large values are clipped, which can only shorten distances. Lower bounds then still hold, but upper bounds
do not.

Empty slots can pass the threshold. The scan drops them, because their row id is -1.
"""

import numpy as np

from fastneighbors.backends.brute.quantization import (
    PANEL_ROWS,
    TILE_QUERIES,
    TILE_ROWS,
    PackedRows,
    QuantizerParams,
    QueryTile,
    compute_distance_bounds,
    compute_row_bias,
    compute_row_scale,
    compute_scores,
    compute_tile_sums,
    convert_to_scan_units,
    encode_row,
    get_tile_words,
    set_query_threshold,
)
from fastneighbors.core import simd
from fastneighbors.core.arrays import Array
from fastneighbors.core.jit.decorators import implements, inline
from fastneighbors.core.simd import Vector
from fastneighbors.metrics.distance import (
    DistanceKernel,
    L1OrLinf,
    Minkowski,
    accumulate_column,
    get_max_reduced_distance,
)

_UNIT_ROUNDOFF = 2.0**-24
_MAX_UNDERFLOW_ERROR = 2.0**-120  # For one column.
_MAX_MAGNITUDE = 2.0**90  # Scaled values are clipped to this.
_FLOAT32_ONE_BITS = int(np.float32(1).view(np.int32))


@inline
def _load_column(packed_rows: PackedRows, panel: int, column: int, lane: int) -> Vector:
    return simd.reinterpret(simd.load(packed_rows.words, (panel, column, lane), TILE_ROWS), np.float32)


@inline
def _view_as_float32(word: int) -> float:
    return np.int32(word).view(np.float32)  # type: ignore[return-value]


def _compute_row_scale(
    distance_kernel: DistanceKernel, quantizer: QuantizerParams, squared_norm: float
) -> tuple[float, float]:
    return np.exp(2 * _UNIT_ROUNDOFF * (len(quantizer.center) + 8)), quantizer.scale


def _encode_row(
    distance_kernel: DistanceKernel,
    quantizer: QuantizerParams,
    centered: Array,
    scale: float,
    multiplier: float,
    codes: Array,
) -> float:
    n_columns = len(quantizer.center)
    l1_norm = 0.0
    for column in range(n_columns):
        codes[column] = max(-_MAX_MAGNITUDE, min(centered[column] * multiplier, _MAX_MAGNITUDE))
        l1_norm += abs(codes[column])
    return 4 * _UNIT_ROUNDOFF * l1_norm + n_columns * _MAX_UNDERFLOW_ERROR


def _get_zero_bias(
    distance_kernel: DistanceKernel, quantizer: QuantizerParams, scale: float, norm: float
) -> float:
    return 0.0


def _get_unchanged_distance(distance_kernel: DistanceKernel, distance: float) -> float:
    return distance


def _view_sums_as_scores(
    distance_kernel: DistanceKernel,
    packed_rows: PackedRows,
    panel: int,
    factor: float,
    offset: float,
    sums: Array,
) -> Vector:
    return simd.reinterpret(simd.load(sums, 0, PANEL_ROWS), np.float32)


def _set_absolute_threshold(distance_kernel: L1OrLinf, quantizer: QuantizerParams, state: np.record) -> None:
    state.threshold = (state.distance_bound * quantizer.scale + state.norm) * state.scale


def _compute_absolute_sums(
    distance_kernel: L1OrLinf, packed_rows: PackedRows, panel: int, query_indices: Array, tile: QueryTile
) -> None:
    query0, query1, query2, query3 = get_tile_words(tile, query_indices)
    for lane in range(0, PANEL_ROWS, TILE_ROWS):
        sums0 = sums1 = sums2 = sums3 = simd.splat(np.float32(0), TILE_ROWS)
        for column in range(len(query0)):
            values = _load_column(packed_rows, panel, column, lane)
            sums0 = accumulate_column(distance_kernel, sums0, values, _view_as_float32(query0[column]))
            sums1 = accumulate_column(distance_kernel, sums1, values, _view_as_float32(query1[column]))
            sums2 = accumulate_column(distance_kernel, sums2, values, _view_as_float32(query2[column]))
            sums3 = accumulate_column(distance_kernel, sums3, values, _view_as_float32(query3[column]))
        for tile_index, sums in enumerate((sums0, sums1, sums2, sums3)):
            simd.store(tile.sums, (tile_index, lane), simd.reinterpret(sums, np.int32))


def _compute_absolute_bounds(
    distance_kernel: L1OrLinf, packed_rows: PackedRows, slot: int, state: np.record, tile_sum: int
) -> tuple[float, float]:
    scaled_distance = np.float64(_view_as_float32(tile_sum))
    z_scale = packed_rows.quantizer.scale
    may_be_clipped = max(scaled_distance, state.norm / _UNIT_ROUNDOFF) > _MAX_MAGNITUDE / 4
    lower_bound = (scaled_distance / state.scale - state.norm) / z_scale - 1e-320
    upper_bound = (
        np.inf if may_be_clipped else (scaled_distance + state.norm) * state.scale / z_scale + 1e-320
    )
    return lower_bound, upper_bound


def _set_minkowski_threshold(
    distance_kernel: Minkowski, quantizer: QuantizerParams, state: np.record
) -> None:
    state.threshold = 0  # `_compute_minkowski_sums` gives a passing row the score 0.
    widened_bound = (state.distance_bound * quantizer.scale + state.norm) * state.scale
    # For p < 1, the triangle inequality holds for sums of powers but not their roots, hence this term.
    power_error = len(quantizer.center) * get_max_reduced_distance(distance_kernel, state.norm * state.scale)
    state.float64_threshold = get_max_reduced_distance(distance_kernel, widened_bound) + power_error


def _compute_minkowski_sums(
    distance_kernel: Minkowski, packed_rows: PackedRows, panel: int, query_indices: Array, tile: QueryTile
) -> None:
    """Test the sums of powers here, since they need float64. Store 0.0 if a row passes, or else 1.0."""
    for tile_index in range(TILE_QUERIES):
        query = tile.words[query_indices[tile_index]]
        threshold = tile.states[query_indices[tile_index]].float64_threshold
        tile.sums[tile_index] = _FLOAT32_ONE_BITS
        for lane in range(0, PANEL_ROWS if threshold >= 0 else 0, TILE_ROWS):  # It is NaN for padding.
            reduced = simd.splat(0.0, TILE_ROWS)
            for column in range(len(query)):
                values = simd.convert(_load_column(packed_rows, panel, column, lane), np.float64)
                reduced = accumulate_column(distance_kernel, reduced, values, _view_as_float32(query[column]))
            scores = simd.where(reduced <= threshold, simd.splat(np.int32(0), TILE_ROWS), _FLOAT32_ONE_BITS)
            simd.store(tile.sums, (tile_index, lane), scores)


def _get_trivial_bounds(
    distance_kernel: Minkowski, packed_rows: PackedRows, slot: int, state: np.record, tile_sum: int
) -> tuple[float, float]:
    return 0.0, np.inf


def register_float32_bounds() -> None:
    """Register this module's implementations of the `quantization` interface. The package calls it once."""
    implements(compute_row_scale, L1OrLinf, Minkowski)(_compute_row_scale)
    implements(encode_row, L1OrLinf, Minkowski)(_encode_row)
    implements(compute_row_bias, L1OrLinf, Minkowski)(_get_zero_bias)
    implements(convert_to_scan_units, L1OrLinf, Minkowski)(_get_unchanged_distance)
    implements(compute_scores, L1OrLinf, Minkowski)(_view_sums_as_scores)

    implements(set_query_threshold, L1OrLinf)(_set_absolute_threshold)
    implements(compute_tile_sums, L1OrLinf)(_compute_absolute_sums)
    implements(compute_distance_bounds, L1OrLinf)(_compute_absolute_bounds)

    implements(set_query_threshold, Minkowski)(_set_minkowski_threshold)
    implements(compute_tile_sums, Minkowski)(_compute_minkowski_sums)
    implements(compute_distance_bounds, Minkowski)(_get_trivial_bounds)
