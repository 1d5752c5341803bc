"""Compresses wide byte codes to 4 bits on each of their leading principal axes, for graph traversal.

Let x and q be the byte codes of a row and a query, less the mean code, and y and p their projections. The
squared distance is |q|^2 + 2 (|x|^2 / 2 - q.x), so rows are ranked by `bias - p.y`. The bias is 0 for inner
products. The rounded y has its own scale, for which its error is orthogonal to y, as in Gao and Long,
"RaBitQ" (2024). The error of p.y is then proportional to |p - y|, and so is smallest for near rows.

A row's code is a whole number of cache lines. Byte i holds axis i in its low half and axis n_axes / 2 + i in
its high half, and the last 8 bytes are the scale and the bias, as float32. A query's code has one int8 for
each low half, then one for each high half, and then its scale and the offset of its dot products.
"""

from typing import Any, NamedTuple

import numpy as np

from fastneighbors.backends.graph.scalar_quantizer import MAX_ROW_CODE
from fastneighbors.backends.partitioning.projection import pack_axes, project_points, unpack_axes
from fastneighbors.core import simd
from fastneighbors.core.arrays import CACHE_LINE, Array, allocate_aligned_zeros, make_chunks
from fastneighbors.core.jit.decorators import as_int, inline, kernel
from fastneighbors.core.parallel.pool import Job
from fastneighbors.core.serialization.reader import FieldReader

CODE_LENGTHS = tuple(n_lines * CACHE_LINE for n_lines in (1, 2, 3, 4, 6, 8))

_FLOAT_BYTES = 4
_FLOAT_WORDS = 2  # A query's code is stored as int16 words.
_TRAILER_BYTES = 2 * _FLOAT_BYTES
_TRAILER_WORDS = 2 * _FLOAT_WORDS
_LINE_WORDS = CACHE_LINE // 2
_PAIR_LANES = CACHE_LINE // 4
_FLOAT_LANES = 8
_LOW_HALVES = 0x0F0F
_PAIR_OF_ONES = 0x10001

_MAX_LEVEL = 15
_MIDDLE_LEVEL = _MAX_LEVEL / 2
_LEVEL_STEP = 0.335  # in standard deviations. It minimizes the squared error of a normal variable.
_MAX_QUERY_CODE = 127
_MIN_DIVISOR = 1e-6
_MAX_SCORE = 2**29  # bounds the magnitude of `bias - p.y`
# The fraction of a row's squared norm outside the axes that counts toward its bias. It is below 1 because
# the omitted parts of a query and of its neighbors are correlated.
_RESIDUAL_WEIGHT = 0.5
_VALUES_PER_CHUNK = 1 << 17


def count_axes(code_length: int) -> int:
    """Return the number of axes that a row's code of `code_length` bytes holds."""
    return 2 * (code_length - _TRAILER_BYTES)


class Int4Quantizer(NamedTuple):
    """Encodes the codes of a `ScalarQuantizer`."""

    mean: Array  # int16[byte code length]
    panels: Array  # the result of `pack_axes`
    is_euclidean: bool

    @property
    def code_length(self) -> int:
        return self.panels.shape[0] * self.panels.shape[2] // 2

    def encode_rows(self, byte_codes: Array, job: Job) -> Array:
        """Return int8[row, code_length] for the int8[row, byte code length] `byte_codes`."""
        codes = allocate_aligned_zeros((len(byte_codes), self.code_length), np.int8)
        bias_weights = (0.5, 0.5 * _RESIDUAL_WEIGHT) if self.is_euclidean else (0.0, 0.0)

        def encode_chunk(chunk: slice) -> None:
            points = byte_codes[chunk] - self.mean
            _round_rows(points, project_points(self.panels, points), *bias_weights, codes[chunk])

        job.run(encode_chunk, make_chunks(len(codes), _VALUES_PER_CHUNK // len(self.mean)))
        return codes

    def allocate_query_codes(self, n_queries: int) -> Array:
        return np.zeros((n_queries, self.code_length + _TRAILER_WORDS), np.int16)

    def encode_queries(self, byte_codes: Array, codes: Array) -> None:
        """Encode int16[query, byte code length] into `codes`, which is from `allocate_query_codes`."""
        points = byte_codes - self.mean if self.is_euclidean else byte_codes
        _round_queries(project_points(self.panels, points), codes)

    def serialize_state(self) -> dict[str, Any]:
        return {"mean": self.mean, "axes": unpack_axes(self.panels, count_axes(self.code_length))}

    @classmethod
    def deserialize_state(cls, reader: FieldReader, byte_length: int, is_euclidean: bool) -> Int4Quantizer:
        axes = reader["axes"].read_array((None, byte_length), np.int16)
        axis_counts = [count_axes(length) for length in CODE_LENGTHS]
        reader["axes"].check_condition(len(axes) in axis_counts, f"have one of the lengths {axis_counts}")
        return cls(
            mean=reader["mean"].read_ints((byte_length,), -MAX_ROW_CODE, MAX_ROW_CODE, np.int16),
            panels=pack_axes(axes),
            is_euclidean=is_euclidean,
        )


@kernel
def _round_rows(
    points: Array, coordinates: Array, projection_weight: float, residual_weight: float, codes: Array
) -> None:
    """Fill int8[row, code_length] from the centered int16 `points` and their float32 `coordinates`.

    The bias is the weighted sum of the squared norms of the projection and of the residual.
    """
    n_bytes = codes.shape[1] - _TRAILER_BYTES
    for row in range(len(codes)):
        squares = simd.splat(np.float32(0), _FLOAT_LANES)
        for axis in range(0, 2 * n_bytes, _FLOAT_LANES):
            values = simd.load(coordinates, (row, axis), _FLOAT_LANES)
            squares += values * values
        squared_norm = simd.reduce_sum(squares)
        multiplier = 1 / max(_LEVEL_STEP * np.sqrt(squared_norm / (2 * n_bytes)), _MIN_DIVISOR)

        products = simd.splat(np.float32(0), _FLOAT_LANES)
        for offset in range(0, n_bytes, _FLOAT_LANES):
            low, low_products = _round_to_levels(coordinates[row], offset, multiplier)
            high, high_products = _round_to_levels(coordinates[row], n_bytes + offset, multiplier)
            products += low_products + high_products
            simd.store(codes, (row, offset), simd.convert(low | high << 4, np.int8))

        full_squared_norm = 0
        for column in range(points.shape[1]):
            full_squared_norm += points[row, column] * points[row, column]
        scale = squared_norm / max(simd.reduce_sum(products), _MIN_DIVISOR)
        bias = projection_weight * squared_norm + residual_weight * (full_squared_norm - squared_norm)
        simd.store(codes, (row, n_bytes), simd.reinterpret(_make_trailer(scale, bias), np.int8))


@inline
def _round_to_levels(coordinates: Array, axis: int, multiplier: float) -> tuple[simd.Vector, simd.Vector]:
    """Return the levels of a vector of coordinates, and the products of those with the centered levels."""
    values = simd.load(coordinates, axis, _FLOAT_LANES)
    clipped = simd.minimum(simd.maximum(values * multiplier + (_MIDDLE_LEVEL + 0.5), 0), _MAX_LEVEL)
    levels = simd.convert(clipped, np.int32)
    return levels, values * (simd.convert(levels, np.float32) - _MIDDLE_LEVEL)


@inline
def _make_trailer(first: float, second: float) -> simd.Vector:
    return simd.shift_in(np.float32(first), simd.splat(np.float32(second), 2))


@kernel
def _round_queries(coordinates: Array, codes: Array) -> None:
    """Fill int16[query, code_length + _TRAILER_WORDS], which starts as zeros, from float32 `coordinates`."""
    code_length = codes.shape[1] - _TRAILER_WORDS
    n_bytes = code_length - _TRAILER_BYTES
    for query in range(len(codes)):
        magnitudes = simd.splat(np.float32(_MIN_DIVISOR), _FLOAT_LANES)
        for axis in range(0, 2 * n_bytes, _FLOAT_LANES):
            values = simd.load(coordinates, (query, axis), _FLOAT_LANES)
            magnitudes = simd.maximum(magnitudes, simd.absolute(values))
        scale = simd.reduce_max(magnitudes) / _MAX_QUERY_CODE

        sums = simd.splat(np.int32(0), _FLOAT_LANES)
        for axis in range(0, 2 * n_bytes, _FLOAT_LANES):
            values = simd.load(coordinates, (query, axis), _FLOAT_LANES) * (1 / scale)
            # Truncation rounds down only if the value is positive.
            rounded = simd.convert(values + (_MAX_QUERY_CODE + 0.5), np.int32) - _MAX_QUERY_CODE
            sums += rounded
            word = (axis + _TRAILER_BYTES * (axis >= n_bytes)) // 2
            simd.store(codes, (query, word), simd.reinterpret(simd.convert(rounded, np.int8), np.int16))
        trailer = _make_trailer(scale, _MIDDLE_LEVEL * simd.reduce_sum(sums))
        simd.store(codes, (query, code_length), simd.reinterpret(trailer, np.int16))


@inline
def estimate_int4_distance(codes: Array, node: int, query_code: Array) -> int:
    """Return an integer from 0 to 2^30 that increases with the estimated distance to `codes[node]`."""
    code_length = codes.shape[1]
    sums = simd.splat(np.int32(0), _PAIR_LANES)
    for offset in range(0, code_length, CACHE_LINE):
        levels = simd.reinterpret(simd.load(codes, (node, offset), CACHE_LINE), np.int16)
        low = simd.load(query_code, offset >> 1, _LINE_WORDS)
        high = simd.load(query_code, code_length + offset >> 1, _LINE_WORDS)
        products = simd.dot_byte_pairs(levels & _LOW_HALVES, low)
        products += simd.dot_byte_pairs(levels >> 4 & _LOW_HALVES, high)
        sums += simd.dot_int16_pairs(simd.reinterpret(products, np.int32), _PAIR_OF_ONES)
    row_scale = _reinterpret_as_float(simd.load(codes, (node, code_length - _TRAILER_BYTES), _FLOAT_BYTES))
    bias = _reinterpret_as_float(simd.load(codes, (node, code_length - _FLOAT_BYTES), _FLOAT_BYTES))
    query_scale = _reinterpret_as_float(simd.load(query_code, code_length, _FLOAT_WORDS))
    query_offset = _reinterpret_as_float(simd.load(query_code, code_length + _FLOAT_WORDS, _FLOAT_WORDS))
    score = bias - row_scale * query_scale * (np.float32(simd.reduce_sum(sums)) - query_offset)
    return _MAX_SCORE + max(-_MAX_SCORE, min(as_int(score), _MAX_SCORE))


@inline
def _reinterpret_as_float(bits: simd.Vector) -> float:
    """Return a vector of 32 bits as a float32."""
    return simd.reduce_sum(simd.reinterpret(bits, np.float32))
