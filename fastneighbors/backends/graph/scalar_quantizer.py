"""Scalar quantization to one byte a column. Graph search is bound by memory, so smaller codes are faster."""

import math
from typing import NamedTuple

import numpy as np

from fastneighbors.backends.common.stored_rows import StoredRows
from fastneighbors.backends.partitioning.points import estimate_inlier_bound
from fastneighbors.core import simd
from fastneighbors.core.arrays import Array, allocate_aligned_zeros, make_chunks
from fastneighbors.core.jit.decorators import as_int, implements, inline, kernel
from fastneighbors.core.parallel.pool import Job
from fastneighbors.metrics.distance import DistanceKernel, InnerProduct, SquaredL2, get_min_distance
from fastneighbors.metrics.traits import get_traits

MAX_GRAPH_COLUMNS = 16_000  # The squared distance between two codes must fit 30 bits.
MAX_ROW_CODE = 127

_CODE_LANES = 32  # Codes are padded with zeros to a multiple of this.
_PAIR_LANES = _CODE_LANES // 2
_MAX_QUERY_CODE = 8 * MAX_ROW_CODE
_CLIPPED_FRACTION = 1e-4  # Clipping a few values leaves a finer scale for all the others.
_OUTLIER_RATIO = 4.0  # A row this many times farther out than 99% of the rows does not affect the scale.
_PRODUCT_OUTLIER_RATIO = 64.0  # the same for inner products
_SHIFTED_ROW_RATIO = 1.5  # An added row is shifted if a value exceeds the range of the codes by this factor.
_MAX_SHIFTED_FRACTION = 0.05  # of the added rows
_QUERY_CODE_NORM = 8192  # for inner products, whose order does not depend on the norm of the query
_PRODUCT_OFFSET = 2**29  # makes a negated inner product of codes positive
_MAX_SCALED_VALUE = 1e15  # so that hnswlib's float32 squares stay finite
_SAMPLE_VALUES = 1 << 20
_MIN_SAMPLE_ROWS = 256
_CENTER_SAMPLE_ROWS = 1024
_VALUES_PER_CHUNK = 1 << 16


class ScalarQuantizer(NamedTuple):
    """The code of a row is `round((row[columns] - center) * scale)`, clipped to a byte."""

    columns: Array  # int64, increasing: the columns that are not constant
    center: Array  # float64[len(columns)]
    scale: float

    @property
    def code_length(self) -> int:
        return len(self.columns) + -len(self.columns) % _CODE_LANES

    @property
    def max_query_code(self) -> int:
        """The largest magnitude at which a squared distance to any row's code fits 30 bits."""
        max_difference = math.isqrt(2**30 // self.code_length)
        return max(MAX_ROW_CODE, min(max_difference - MAX_ROW_CODE, _MAX_QUERY_CODE))

    def scale_rows(self, rows: Array, is_centered: bool = True) -> Array:
        """Return the rows in units of a code, as float32 and not rounded."""
        with np.errstate(over="ignore"):
            points = (rows[:, self.columns] - self.center * is_centered) * self.scale
        return np.ascontiguousarray(points.clip(-_MAX_SCALED_VALUE, _MAX_SCALED_VALUE), np.float32)

    def encode_rows(self, rows: StoredRows, ids: Array, job: Job) -> Array:
        """Return int8[len(ids), code_length]."""
        codes = allocate_aligned_zeros((len(ids), self.code_length), np.int8)

        def encode_chunk(chunk: slice) -> None:
            _encode_rows(self, np.asarray(rows[ids[chunk]], np.float64), codes[chunk])

        job.run(encode_chunk, make_chunks(len(codes), _VALUES_PER_CHUNK // rows.shape[1]))
        return codes

    def covers_rows(self, rows: StoredRows) -> bool:
        """Return whether all `rows` are equal in every column that the codes omit."""
        is_omitted = np.ones(rows.shape[1], bool)
        is_omitted[self.columns] = False
        return not (is_omitted & _find_varying_columns(rows)).any()

    def needs_refit(self, distance_kernel: DistanceKernel, rows: StoredRows, new_ids: Array) -> bool:
        """Return whether the codes clip `rows[new_ids]` enough to lower the recall."""
        max_offsets = _find_max_offsets(rows, new_ids, self.columns, self.center)
        limit = (MAX_ROW_CODE + 0.5) / self.scale
        if not get_traits(distance_kernel).is_translation_invariant:
            # One clipped row can have the largest product with many queries.
            return bool((max_offsets > limit).any())
        n_shifted = np.count_nonzero(max_offsets > _SHIFTED_ROW_RATIO * limit)
        return bool(n_shifted > _MAX_SHIFTED_FRACTION * len(new_ids))


def fit_scalar_quantizer(
    distance_kernel: DistanceKernel, rows: StoredRows, shuffled_ids: Array
) -> ScalarQuantizer:
    is_varying = _find_varying_columns(rows)
    columns = np.flatnonzero(is_varying) if is_varying.any() else np.zeros(1, np.int64)
    sample_ids = shuffled_ids[: max(_MIN_SAMPLE_ROWS, _SAMPLE_VALUES // rows.shape[1])]
    sample = rows[sample_ids].take(columns, axis=1)
    center = np.median(sample[:_CENTER_SAMPLE_ROWS].astype(np.float64), axis=0)
    if get_traits(distance_kernel).is_translation_invariant:
        offsets = sample - center
        np.abs(offsets, out=offsets)
        max_offsets = offsets.max(axis=1)
        offsets = offsets[max_offsets <= _OUTLIER_RATIO * estimate_inlier_bound(max_offsets)]
        max_offset = np.quantile(offsets, 1 - _CLIPPED_FRACTION, overwrite_input=True) or offsets.max()
    else:
        # The largest inner products are those of the very rows that would be clipped, so no sample suffices.
        max_offsets = _find_max_offsets(rows, shuffled_ids, columns, center)
        limit = _PRODUCT_OUTLIER_RATIO * estimate_inlier_bound(max_offsets)
        max_offset = max_offsets[max_offsets <= limit].max()
    scale = MAX_ROW_CODE / max(float(max_offset) or 1.0, 1e-300)
    return ScalarQuantizer(columns=columns, center=center, scale=scale)


def _find_max_offsets(rows: StoredRows, ids: Array, columns: Array, center: Array) -> Array:
    """Return the largest absolute difference from `center` in each of `rows[ids]`."""
    max_offsets = np.empty(len(ids))
    for chunk in make_chunks(len(ids), _VALUES_PER_CHUNK // rows.shape[1]):
        max_offsets[chunk] = np.abs(rows[ids[chunk]].take(columns, axis=1) - center).max(axis=1)
    return max_offsets


def _find_varying_columns(rows: StoredRows) -> Array:
    is_varying = np.zeros(rows.shape[1], bool)
    first_row = rows[0]
    for chunk in make_chunks(len(rows), _VALUES_PER_CHUNK // rows.shape[1]):
        is_varying |= (rows[chunk] != first_row).any(axis=0)
        if is_varying.all():
            break
    return is_varying


@kernel
def _encode_rows(quantizer: ScalarQuantizer, rows: Array, codes: Array) -> None:
    """Encode the float64 `rows` into `codes`, which is int8[len(rows), code_length] and starts as zeros."""
    for index in range(len(rows)):
        row = rows[index]
        code = codes[index]
        for i in range(len(quantizer.columns)):
            value = max(-MAX_ROW_CODE, min(_scale_value(quantizer, row, i), MAX_ROW_CODE))
            code[i] = np.rint(np.float32(value))  # Saved indexes were calibrated with this double rounding.


@inline
def _scale_value(quantizer: ScalarQuantizer, row: Array, index: int) -> float:
    """Return entry `index` of the code of `row`, before it is rounded and clipped."""
    # LLVM compiles the caller's loop once for each case, and the first needs no gather instruction.
    value = row[index] if len(quantizer.columns) == len(row) else row[np.uint64(quantizer.columns[index])]
    return (value - quantizer.center[index]) * quantizer.scale


@kernel
def encode_queries(
    distance_kernel: DistanceKernel,
    quantizer: ScalarQuantizer,
    queries: Array,
    max_code: int,
    codes: Array,
    is_out_of_range: Array,
) -> None:
    """Encode float64[query, column] into `codes`, which is int16[query, code_length] and starts as zeros.

    `is_out_of_range` is bool[query], and is set for a query whose code does not represent it.
    """
    for query in range(len(queries)):
        is_out_of_range[query] = _encode_query(
            distance_kernel, quantizer, queries[query], max_code, codes[query]
        )


@kernel
def convert_from_code_units(distance_kernel: DistanceKernel, scale: float, code_distance: float) -> float:
    """Return the distance between rows whose codes are the Euclidean `code_distance` apart."""
    return get_min_distance(distance_kernel, (code_distance / scale) ** 2)


def _encode_query(
    distance_kernel: DistanceKernel, quantizer: ScalarQuantizer, query: Array, max_code: int, code: Array
) -> bool:
    """Fill `code`, and return whether the query is out of range."""
    raise NotImplementedError


def compute_code_distance(distance_kernel: DistanceKernel, codes: Array, node: int, query_code: Array) -> int:
    """Return an integer from 0 to 2^30 that increases with the distance from the query to `codes[node]`."""
    raise NotImplementedError


def convert_to_code_units(distance_kernel: DistanceKernel, code_distance: int) -> float:
    """Return `code_distance` on a scale on which the rounding of a row changes it by less than about 1."""
    raise NotImplementedError


@implements(_encode_query, SquaredL2)
def _encode_position(
    distance_kernel: SquaredL2, quantizer: ScalarQuantizer, query: Array, max_code: int, code: Array
) -> bool:
    is_out_of_range = False
    for i in range(len(quantizer.columns)):
        value = _scale_value(quantizer, query, i)
        is_out_of_range |= abs(value) > max_code
        code[i] = np.rint(max(-max_code, min(value, max_code)))
    return is_out_of_range


@implements(compute_code_distance, SquaredL2)
def _compute_squared_distance(distance_kernel: SquaredL2, codes: Array, node: int, query_code: Array) -> int:
    sums = simd.splat(np.int32(0), _PAIR_LANES)
    for offset in range(0, len(query_code), _CODE_LANES):
        values = simd.convert(simd.load(codes, (node, offset), _CODE_LANES), np.int16)
        differences = simd.reinterpret(values - simd.load(query_code, offset, _CODE_LANES), np.int32)
        sums += simd.dot_int16_pairs(differences, differences)
    return as_int(simd.reduce_sum(sums))


@implements(convert_to_code_units, SquaredL2)
def _take_square_root(distance_kernel: SquaredL2, code_distance: int) -> float:
    return math.sqrt(code_distance)


@implements(_encode_query, InnerProduct)
def _encode_direction(
    distance_kernel: InnerProduct, quantizer: ScalarQuantizer, query: Array, max_code: int, code: Array
) -> bool:
    squared_norm = 0.0
    for column in quantizer.columns:
        squared_norm += query[column] * query[column]
    if not squared_norm:
        return True
    for i in range(len(quantizer.columns)):
        code[i] = np.rint(query[quantizer.columns[i]] * (_QUERY_CODE_NORM / math.sqrt(squared_norm)))
    return False


@implements(compute_code_distance, InnerProduct)
def _compute_negated_product(
    distance_kernel: InnerProduct, codes: Array, node: int, query_code: Array
) -> int:
    sums = simd.splat(np.int32(0), _PAIR_LANES)
    for offset in range(0, len(query_code), _CODE_LANES):
        values = simd.convert(simd.load(codes, (node, offset), _CODE_LANES), np.int16)
        query_pairs = simd.reinterpret(simd.load(query_code, offset, _CODE_LANES), np.int32)
        sums += simd.dot_int16_pairs(simd.reinterpret(values, np.int32), query_pairs)
    return _PRODUCT_OFFSET - as_int(simd.reduce_sum(sums))


@implements(convert_to_code_units, InnerProduct)
def _divide_by_query_norm(distance_kernel: InnerProduct, code_distance: int) -> float:
    return code_distance / _QUERY_CODE_NORM
