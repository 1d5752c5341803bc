"""Rows and queries as int8 coordinates, and the lower bounds on Euclidean distances that those give.

An `Int8Projection` projects decoded rows on some axes, scales them, clips them to a cube, and rounds them to
bytes. The axes are divided into *stages*. Let P be the map to the clipped coordinates of the first few
stages, b(x) the bytes of a row x in them, and e(x) >= |b(x) - P(x)| its error, which is computed and includes
that of the int16 codes. Dropping axes and clipping can only shorten a distance, so
|P(x) - P(q)| <= scale * |x - q|. By the triangle inequality, if x is within distance T of a query q,

    |b(x) - b(q)| <= scale * T + e(x) + e(q)

at the end of every stage. The prefilter tests half the square of that, with the largest e(x) in the panel:

    ceil(|b(x)|^2 / 2) + ceil(|b(q)|^2 / 2) - b(x).b(q) <= floor((scale * T + e(x) + e(q))^2 / 2) + 1

The 1 covers the two ceilings. The left side is summed modulo 2^16, which takes half the instructions that
int16 codes need. It is not negative, so wraparound can only lower it, and never excludes a row wrongly.
"""

import math
from typing import NamedTuple

import numpy as np

from fastneighbors.backends.brute.int16_bounds import compute_dot_products
from fastneighbors.backends.brute.quantization import (
    PANEL_ROWS,
    TILE_QUERIES,
    TILE_ROWS,
    PackedRows,
    QueryTile,
)
from fastneighbors.core import simd
from fastneighbors.core.arrays import CACHE_LINE, Array, allocate_aligned, make_balanced_chunks
from fastneighbors.core.jit.decorators import inline, kernel
from fastneighbors.core.parallel.pool import Job
from fastneighbors.core.simd import Vector

# Two products of an unsigned byte up to twice this and a signed byte up to this must fit in an int16.
MAX_COORDINATE = 90
# With more axes, rounding hides the differences in distance, and float32 could not sum the squares exactly.
MAX_AXES = 1024
WRAPAROUND_DISTANCE = math.sqrt(2**17)  # The distance at which half its square reaches 2^16.

_BYTE_BITS = 8
_INT16_BITS = 16
_INT16_MASK = 0xFFFF
_INT16_SIGN_OFFSET = 2**15  # Adding it makes the signed order of 16-bit sums equal to their unsigned order.
_REPEAT_INT16 = 0x10001  # Multiplying by it puts a 16-bit value in both halves of a word.
_WORDS_PER_CACHE_LINE = CACHE_LINE // 4
_COORDINATE_ERROR = 2.0**-10  # A loose bound on the float32 error of a coordinate, and of the sum of errors.
_THRESHOLD_MARGIN = 1 + 2.0**-16  # The same for the threshold, as a factor.
_PRODUCTS_PER_TASK = 1 << 29
_ROUNDING_PRODUCTS = 128  # The cost of rounding and storing one coordinate, in multiplications of codes.


class Int8Projection(NamedTuple):
    """A linear map from decoded rows to coordinates that fit in a byte."""

    axes: Array  # int32[n_axes, n_words] of int16 codes, with n_axes a multiple of 4. If empty, the columns.
    multiplier: float  # A coordinate is this times the row's scale times the dot product of the codes.
    scale: float  # The largest factor by which the map can lengthen a distance between decoded rows.
    stage_stops: Array  # int64[n_stages], increasing: the number of axis pairs up to the end of each stage


class ProjectedRows(NamedTuple):
    """The projection of panels. The entries for a stage cover all axes up to its end."""

    projection: Int8Projection
    byte_pairs: Array  # int16[n_panels, n_axis_pairs, PANEL_ROWS]: two coordinates plus MAX_COORDINATE
    half_squared_norms: Array  # int16[n_panels, n_stages, PANEL_ROWS]: rounded up, modulo 2^16
    max_errors: Array  # float32[n_panels, n_stages]: the largest e(x) of the module docstring in the panel


class ProjectedQueries(NamedTuple):
    """The projected queries of a block and its padding query, padded to whole panels."""

    byte_pairs: Array  # int32[n_slots, >= n_axis_pairs]: two negated coordinates, repeated in both halves
    offsets: Array  # int32[n_stages, n_slots]: the terms that depend only on the query, in both halves
    errors: Array  # float32[n_stages, n_slots]: e(q) of the module docstring


def project_rows(projection: Int8Projection, packed_rows: PackedRows, job: Job) -> ProjectedRows:
    """Project all panels of `packed_rows`."""
    n_panels, n_words, _ = packed_rows.words.shape
    scales = packed_rows.scales.reshape(n_panels, PANEL_ROWS)
    out = _allocate_projected_rows(projection, n_panels)

    def project_chunk(chunk: slice) -> None:
        errors = _project_panels(
            packed_rows.quantizer.max_rounding_error, packed_rows.words, scales, chunk, out
        )
        errors.max(axis=2, out=out.max_errors[chunk])

    products_per_axis = _ROUNDING_PRODUCTS + (2 * n_words if len(projection.axes) else 0)
    products_per_panel = 2 * int(projection.stage_stops[-1]) * PANEL_ROWS * products_per_axis
    job.run(
        project_chunk, make_balanced_chunks(n_panels, _PRODUCTS_PER_TASK // products_per_panel, job.n_threads)
    )
    return out


def project_queries(
    projection: Int8Projection, max_rounding_error: float, tile: QueryTile
) -> ProjectedQueries:
    """Project the quantized queries of `tile`."""
    n_panels = -(-len(tile.words) // PANEL_ROWS)
    n_slots = n_panels * PANEL_ROWS
    words = np.zeros((n_slots, tile.words.shape[1]), np.int32)
    words[: len(tile.words)] = tile.words
    scales = np.zeros(n_slots, np.float32)
    scales[: len(tile.words)] = tile.states["scale"]
    panels = _allocate_projected_rows(projection, n_panels)
    errors = _project_panels(
        max_rounding_error,
        words.reshape(n_panels, PANEL_ROWS, -1).mT.copy(),
        scales.reshape(n_panels, PANEL_ROWS),
        slice(0, n_panels),
        panels,
    )

    unsigned_bytes = panels.byte_pairs.mT.copy().view(np.uint8).reshape(n_slots, -1)
    negated_coordinates = (MAX_COORDINATE - unsigned_bytes).view(np.int8)
    n_axis_pairs = panels.byte_pairs.shape[1]
    # A stage reads a part of each row. With an odd number of cache lines per row, those use all cache sets.
    row_words = (-(-n_axis_pairs // _WORDS_PER_CACHE_LINE) | 1) * _WORDS_PER_CACHE_LINE
    byte_pairs = allocate_aligned((n_slots, row_words), np.int32)
    byte_pairs[:, :n_axis_pairs] = _repeat_int16(negated_coordinates.view(np.uint16))

    stage_starts = 2 * np.append(0, projection.stage_stops[:-1])
    negated_sums = np.add.reduceat(negated_coordinates, stage_starts, axis=1, dtype=np.int32).cumsum(axis=1)
    # The second term cancels the offset of the rows' bytes.
    offsets = (
        np.hstack(list(panels.half_squared_norms)) - MAX_COORDINATE * negated_sums.T + _INT16_SIGN_OFFSET
    )
    return ProjectedQueries(
        byte_pairs=byte_pairs,
        offsets=_repeat_int16(offsets.astype(np.uint16)),
        errors=np.hstack(list(errors)),
    )


@inline
def compute_thresholds(widened_bounds: Vector) -> Vector:
    """Return the right side of the test, in the form of `ProjectedQueries.offsets`.

    `widened_bounds` is float32, and holds scale * T + e(x) + e(q). If its half square does not fit in
    16 bits, every sum passes.
    """
    half_squares = simd.minimum(widened_bounds * widened_bounds * (_THRESHOLD_MARGIN / 2), _INT16_MASK - 1)
    thresholds = (simd.convert(half_squares, np.int32) + 1) ^ _INT16_SIGN_OFFSET
    return thresholds | thresholds << _INT16_BITS


def _repeat_int16(values: Array) -> Array:
    """Return C-contiguous int32 words that hold the uint16 `values` in both halves."""
    return np.multiply(values, _REPEAT_INT16, dtype=np.uint32, order="C").view(np.int32)


def _allocate_projected_rows(projection: Int8Projection, n_panels: int) -> ProjectedRows:
    n_stages = len(projection.stage_stops)
    return ProjectedRows(
        projection=projection,
        byte_pairs=allocate_aligned((n_panels, int(projection.stage_stops[-1]), PANEL_ROWS), np.int16),
        half_squared_norms=allocate_aligned((n_panels, n_stages, PANEL_ROWS), np.int16),
        max_errors=np.empty((n_panels, n_stages), np.float32),
    )


def _project_panels(
    max_rounding_error: float, words: Array, scales: Array, panels: slice, out: ProjectedRows
) -> Array:
    """Fill the bytes and the norms of a range of panels, and return the errors of their rows."""
    errors = np.empty(out.half_squared_norms[panels].shape, np.float32)
    dot_products = allocate_aligned((2 * out.byte_pairs.shape[1], PANEL_ROWS), np.int32)
    _fill_projected_panels(max_rounding_error, words, scales, panels.start, dot_products, out, errors)
    return errors


@kernel
def _fill_projected_panels(
    max_rounding_error: float,
    words: Array,
    scales: Array,
    first_panel: int,
    dot_products: Array,
    out: ProjectedRows,
    errors: Array,
) -> None:
    """Fill `out` from `first_panel` on, and `errors`, float32[n_filled_panels, n_stages, PANEL_ROWS].

    `words` is int32[n_panels, n_words, PANEL_ROWS], `scales` is float32[n_panels, PANEL_ROWS], and
    `dot_products` is int32[n_axes, PANEL_ROWS] scratch.
    """
    projection = out.projection
    for panel in range(first_panel, first_panel + len(errors)):
        _compute_axis_products(projection.axes, words, panel, dot_products)
        for lane in range(0, PANEL_ROWS, TILE_ROWS):
            row_scales = simd.load(scales, (panel, lane), TILE_ROWS)
            multipliers = row_scales * projection.multiplier
            int16_errors = row_scales * (max_rounding_error * projection.scale)
            squared_norms = squared_errors = simd.splat(np.float32(0), TILE_ROWS)
            stage_start = 0
            for stage, stage_stop in enumerate(projection.stage_stops):
                for pair in range(stage_start, stage_stop):
                    low, squared_norms, squared_errors = _round_coordinates(
                        dot_products, 2 * pair, lane, multipliers, squared_norms, squared_errors
                    )
                    high, squared_norms, squared_errors = _round_coordinates(
                        dot_products, 2 * pair + 1, lane, multipliers, squared_norms, squared_errors
                    )
                    byte_pairs = simd.convert(low | high << _BYTE_BITS, np.int16)
                    simd.store(out.byte_pairs, (panel, pair, lane), byte_pairs)
                half_squared_norms = simd.convert((simd.convert(squared_norms, np.int32) + 1) >> 1, np.int16)
                simd.store(out.half_squared_norms, (panel, stage, lane), half_squared_norms)
                float32_error = _COORDINATE_ERROR * math.sqrt(2 * stage_stop)
                row_errors = simd.sqrt(squared_errors) + int16_errors + float32_error
                simd.store(errors, (panel - first_panel, stage, lane), row_errors)
                stage_start = stage_stop


@inline
def _compute_axis_products(axes: Array, words: Array, panel: int, out: Array) -> None:
    """Write the dot products of the panel's codes with the axes to `out`, int32[n_axes, PANEL_ROWS]."""
    for axis in range(0, len(axes), TILE_QUERIES):
        compute_dot_products(
            words, panel, (axes[axis], axes[axis + 1], axes[axis + 2], axes[axis + 3]), out[axis:]
        )
    if not len(axes):  # The axes are the columns, so unpack the codes with sign extension.
        for pair in range(words.shape[1]):
            codes = simd.load(words, (panel, pair, 0), PANEL_ROWS)
            simd.store(out, (2 * pair, 0), codes << _INT16_BITS >> _INT16_BITS)
            simd.store(out, (2 * pair + 1, 0), codes >> _INT16_BITS)


@inline
def _round_coordinates(
    dot_products: Array,
    axis: int,
    lane: int,
    multipliers: Vector,
    squared_norms: Vector,
    squared_errors: Vector,
) -> tuple[Vector, Vector, Vector]:
    """Return the unsigned bytes of TILE_ROWS rows on one axis, and the updated sums of squares."""
    exact = simd.convert(simd.load(dot_products, (axis, lane), TILE_ROWS), np.float32) * multipliers
    clipped = simd.minimum(simd.maximum(exact, -MAX_COORDINATE), MAX_COORDINATE)
    unsigned_bytes = simd.convert(clipped + (MAX_COORDINATE + 0.5), np.int32)
    rounded = simd.convert(unsigned_bytes, np.float32) - MAX_COORDINATE
    errors = rounded - clipped
    return (
        unsigned_bytes,
        simd.multiply_add(rounded, rounded, squared_norms),
        simd.multiply_add(errors, errors, squared_errors),
    )
