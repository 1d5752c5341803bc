"""Rows as int16 codes, and the bounds that the codes give on Euclidean distances and inner products.

A row x is centered and scaled to z. It is stored as a scale s and integer codes c = round(z / s), where s
limits the norm of c to about 32767. Each row has its own scale, so no dot product overflows an int32,
and an outlying row or query takes no precision from the others. The decoded row is s * c, and its `norm` is
its squared length.

Rounding moves z by at most e = E * s, where E is `max_rounding_error`. By the triangle inequality, the true
distance differs from the distance D between two decoded rows by at most the sum of their e. A row can thus be
within a query's (scaled) distance bound only if D <= T + e_row, where T = bound + e_query. Squaring and
rearranging gives the test, in which `dot` is the dot product of the codes:

    (|row|^2 - e_row^2) + s_row * (-2 s_query * dot - 2 T E) <= T^2 - |query|^2
    bias + scale * (score_factor * dot + score_offset)       <= threshold

The scan evaluates it in float32, with each squared term moved by _FLOAT32_MARGIN in favor of passing.

For inner products, rows are not centered. The product of two decoded rows is then off by at most each one's e
times the other's length, which is a constant times the two scales.
"""

import math

import numpy as np

from fastneighbors.backends.brute.quantization import (
    ENCODING_LANES,
    PANEL_ROWS,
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
    MIN_RELIABLE_DISTANCE,
    DistanceKernel,
    InnerProduct,
    SquaredL2,
    get_max_reduced_distance,
)

CODE_NORM = 32766.0  # The Euclidean length of a row's codes, before rounding.

# This is 16 float32 roundings. The test has 7, of terms that are no larger than the squared ones.
_FLOAT32_MARGIN = 2.0**-20
# These limits keep every product in the normal range of float32. A longer row is shrunk to _MAX_LENGTH, which
# can only shorten its distances to other rows. Lower bounds then still hold, but upper bounds do not.
_MIN_SCALE = 2.0**-60
_MAX_LENGTH = 2.0**50
_MIN_SHRUNK_SCALE = 0.99 * _MAX_LENGTH / CODE_NORM  # A row with at least this scale may have been shrunk.
_MAX_SCALED_BOUND = 4 * _MAX_LENGTH
_ENCODING_WORDS = ENCODING_LANES // 2
_ROUNDING_OFFSET = 1.5 * 2.0**52  # Adding it rounds a number to an integer, which the low bits then hold.


@inline
def compute_dot_products(
    words: Array, panel: int, vectors: tuple[Array, Array, Array, Array], out: Array
) -> None:
    """Write the dot products of four code vectors, int32[n_words], with a panel's rows to `out[:4]`.

    `words` is int32[n_panels, n_words, PANEL_ROWS], and `out` is int32[>= 4, PANEL_ROWS].
    """
    vector0, vector1, vector2, vector3 = vectors
    for lane in range(0, PANEL_ROWS, TILE_ROWS):
        sums0 = sums1 = sums2 = sums3 = simd.splat(np.int32(0), TILE_ROWS)
        for word in range(len(vector0)):
            row_words = simd.load(words, (panel, word, lane), TILE_ROWS)
            sums0 += simd.dot_int16_pairs(row_words, vector0[word])
            sums1 += simd.dot_int16_pairs(row_words, vector1[word])
            sums2 += simd.dot_int16_pairs(row_words, vector2[word])
            sums3 += simd.dot_int16_pairs(row_words, vector3[word])
        simd.store(out, (0, lane), sums0)
        simd.store(out, (1, lane), sums1)
        simd.store(out, (2, lane), sums2)
        simd.store(out, (3, lane), sums3)


@inline
def scale_distance_bounds[Bounds: (float, Array)](quantizer: QuantizerParams, bounds: Bounds) -> Bounds:
    """Convert Euclidean distance bounds to the units of z."""
    return np.minimum((bounds + MIN_RELIABLE_DISTANCE) * quantizer.scale, _MAX_SCALED_BOUND)


def _compute_row_scale(
    distance_kernel: DistanceKernel, quantizer: QuantizerParams, squared_norm: float
) -> tuple[float, float]:
    length = math.sqrt(squared_norm) + MIN_RELIABLE_DISTANCE
    z_scale = quantizer.scale if length * quantizer.scale <= _MAX_LENGTH else _MAX_LENGTH / length
    scale = np.float64(
        np.float32(max(length * (z_scale / CODE_NORM), _MIN_SCALE))
    )  # It is stored as float32.
    return scale, z_scale / scale


def _encode_row(
    distance_kernel: DistanceKernel,
    quantizer: QuantizerParams,
    centered: Array,
    scale: float,
    multiplier: float,
    codes: Array,
) -> float:
    squares = simd.splat(np.int32(0), _ENCODING_WORDS)
    for start in range(0, len(centered), ENCODING_LANES):
        rounded = simd.load(centered, start, ENCODING_LANES) * multiplier + _ROUNDING_OFFSET
        new_codes = simd.convert(simd.reinterpret(rounded, np.int64), np.int16)
        simd.store(codes, start, new_codes)
        words = simd.reinterpret(new_codes, np.int32)
        squares += simd.dot_int16_pairs(words, words)
    return simd.reduce_sum(squares) * scale * scale


def _compute_tile_sums(
    distance_kernel: DistanceKernel,
    packed_rows: PackedRows,
    panel: int,
    query_indices: Array,
    tile: QueryTile,
) -> None:
    compute_dot_products(packed_rows.words, panel, get_tile_words(tile, query_indices), tile.sums)


def _compute_scores(
    distance_kernel: DistanceKernel,
    packed_rows: PackedRows,
    panel: int,
    factor: float,
    offset: float,
    sums: Array,
) -> Vector:
    biases = simd.load(packed_rows.biases, panel * PANEL_ROWS, PANEL_ROWS)
    scales = simd.load(packed_rows.scales, panel * PANEL_ROWS, PANEL_ROWS)
    dot_products = simd.convert(simd.load(sums, 0, PANEL_ROWS), np.float32)
    return simd.multiply_add(scales, simd.multiply_add(dot_products, factor, offset), biases)


def _compute_l2_bias(
    distance_kernel: SquaredL2, quantizer: QuantizerParams, scale: float, norm: float
) -> float:
    return norm * (1 - _FLOAT32_MARGIN) - (quantizer.max_rounding_error * scale) ** 2 * (1 + _FLOAT32_MARGIN)


def _convert_to_euclidean(distance_kernel: SquaredL2, distance: float) -> float:
    return math.sqrt(get_max_reduced_distance(distance_kernel, distance))


def _set_l2_threshold(distance_kernel: SquaredL2, quantizer: QuantizerParams, state: np.record) -> None:
    # This is T in the module docstring.
    widened_bound = (
        scale_distance_bounds(quantizer, state.distance_bound) + quantizer.max_rounding_error * state.scale
    )
    state.score_factor = -2 * state.scale
    state.score_offset = -2 * widened_bound * quantizer.max_rounding_error * (1 + _FLOAT32_MARGIN)
    state.threshold = widened_bound * widened_bound * (1 + _FLOAT32_MARGIN) - state.norm * (
        1 - _FLOAT32_MARGIN
    )


def _compute_l2_bounds(
    distance_kernel: SquaredL2, packed_rows: PackedRows, slot: int, state: np.record, tile_sum: int
) -> tuple[float, float]:
    quantizer = packed_rows.quantizer
    row_scale = np.float64(packed_rows.scales[slot])
    quantization_error = quantizer.max_rounding_error * (row_scale + state.scale)
    norm_sum = packed_rows.biases[slot] + (quantizer.max_rounding_error * row_scale) ** 2 + state.norm
    squared_distance = norm_sum - 2.0 * row_scale * state.scale * tile_sum
    float32_error = 4 * _FLOAT32_MARGIN * (norm_sum + quantization_error * quantization_error)
    inverse_scale = 1.0 / quantizer.scale
    scaled_lower_bound = math.sqrt(max(squared_distance - float32_error, 0.0)) - quantization_error
    scaled_upper_bound = math.sqrt(squared_distance + float32_error) + quantization_error
    lower_bound = scaled_lower_bound * inverse_scale - MIN_RELIABLE_DISTANCE
    upper_bound = scaled_upper_bound * inverse_scale + MIN_RELIABLE_DISTANCE
    return lower_bound, upper_bound if max(row_scale, state.scale) < _MIN_SHRUNK_SCALE else np.inf


@inline
def _bound_dot_product_error(quantizer: QuantizerParams) -> float:
    """Return each row's rounding error times the other's length, plus the test's float32 error."""
    rounding_error = quantizer.max_rounding_error
    return rounding_error * (2 * CODE_NORM + 4 * rounding_error) + 2.0**31 * _FLOAT32_MARGIN


def _compute_product_bias(
    distance_kernel: InnerProduct, quantizer: QuantizerParams, scale: float, norm: float
) -> float:
    return 0.0 if scale < _MIN_SHRUNK_SCALE else -np.inf  # A shrunk row always passes.


def _get_unchanged_distance(distance_kernel: InnerProduct, distance: float) -> float:
    return distance


def _set_product_threshold(
    distance_kernel: InnerProduct, quantizer: QuantizerParams, state: np.record
) -> None:
    state.score_factor = -state.scale
    state.score_offset = -state.scale * _bound_dot_product_error(quantizer)
    threshold = (state.distance_bound + MIN_RELIABLE_DISTANCE**2) * quantizer.scale * quantizer.scale
    state.threshold = threshold if state.scale < _MIN_SHRUNK_SCALE else np.inf


def _compute_product_bounds(
    distance_kernel: InnerProduct, packed_rows: PackedRows, slot: int, state: np.record, tile_sum: int
) -> tuple[float, float]:
    quantizer = packed_rows.quantizer
    row_scale = np.float64(packed_rows.scales[slot])
    if max(row_scale, state.scale) >= _MIN_SHRUNK_SCALE:
        return -np.inf, np.inf
    product_scale = row_scale / quantizer.scale * state.scale / quantizer.scale
    error = product_scale * _bound_dot_product_error(quantizer) + MIN_RELIABLE_DISTANCE**2
    return -product_scale * tile_sum - error, -product_scale * tile_sum + error


def register_int16_bounds() -> None:
    """Register this module's implementations of the `quantization` interface. The package calls it once."""
    implements(compute_row_scale, SquaredL2, InnerProduct)(_compute_row_scale)
    implements(encode_row, SquaredL2, InnerProduct)(_encode_row)
    implements(compute_tile_sums, SquaredL2, InnerProduct)(_compute_tile_sums)
    implements(compute_scores, SquaredL2, InnerProduct)(_compute_scores)

    implements(compute_row_bias, SquaredL2)(_compute_l2_bias)
    implements(convert_to_scan_units, SquaredL2)(_convert_to_euclidean)
    implements(set_query_threshold, SquaredL2)(_set_l2_threshold)
    implements(compute_distance_bounds, SquaredL2)(_compute_l2_bounds)

    implements(compute_row_bias, InnerProduct)(_compute_product_bias)
    implements(convert_to_scan_units, InnerProduct)(_get_unchanged_distance)
    implements(set_query_threshold, InnerProduct)(_set_product_threshold)
    implements(compute_distance_bounds, InnerProduct)(_compute_product_bounds)
