"""The layout of quantized rows and queries, and the interface to the distance bounds that they give.

The functions that raise `NotImplementedError` are dispatched at compile time on the class of the distance
kernel. `int16_bounds` and `float32_bounds` implement them, and define the meaning of a row's scale, norm and
bias for their distance kernels.

Distance bounds are in *scan units*, which increase with the distance. They are the Euclidean distance between
transformed rows for `SquaredL2`, and the distance itself for the other kernels.
"""

import math
from typing import NamedTuple

import numpy as np

from fastneighbors.backends.common.stored_rows import StoredRows
from fastneighbors.core import simd
from fastneighbors.core.algorithms.stored_values import FLOAT32_TYPE, FLOAT64_TYPE, load_as_float64
from fastneighbors.core.arrays import Array
from fastneighbors.core.jit.decorators import inline
from fastneighbors.core.simd import Vector
from fastneighbors.metrics.distance import MIN_RELIABLE_DISTANCE, DistanceKernel
from fastneighbors.metrics.traits import get_traits

PANEL_ROWS = 64
# The accumulators of TILE_QUERIES x TILE_ROWS fill half the vector registers: 16 of 32, or 8 of 16 with AVX2.
TILE_QUERIES = 4
TILE_ROWS = 64 if simd.HAS_AVX512 else 16
ENCODING_LANES = 8

_QUANTIZER_SAMPLE_VALUES = 1 << 13
_MIN_QUANTIZER_SAMPLE_ROWS = 15

# The state of one query during a scan.
QUERY_STATE = np.dtype(
    [
        ("scale", np.float64),  # From `compute_row_scale`.
        ("norm", np.float64),  # From `encode_row`.
        ("distance_bound", np.float64),  # In scan units. No result is farther.
        ("float64_threshold", np.float64),  # For `compute_tile_sums`, if float32 has too little range.
        ("score_factor", np.float32),  # For `compute_scores`.
        ("score_offset", np.float32),  # For `compute_scores`.
        ("threshold", np.float32),  # A row passes if its score is at most this.
        ("n_candidates", np.int32),  # The length of the candidate list.
    ],
    align=True,
)


class QuantizerParams(NamedTuple):
    """The transform z = (x - center) * scale, which maps typical values near 1. It affects only speed."""

    center: Array  # float64[n_columns]
    scale: float  # A power of two.
    max_rounding_error: float  # The Euclidean length by which rounding to integer codes can move a row.


class PackedRows(NamedTuple):
    """Quantized rows in panels. Slot `panel * PANEL_ROWS + lane` holds at most one distinct row."""

    quantizer: QuantizerParams
    words: Array  # int32[n_panels, n_words, PANEL_ROWS]. A word is two int16 codes, or the bits of a float32.
    biases: Array  # float32[n_slots]: from `compute_row_bias`, or inf for an empty slot
    scales: Array  # float32[n_slots]: from `compute_row_scale`, or 0 for an empty slot
    first_ids: Array  # int32[n_slots]: the lowest row id in each slot, or -1 for an empty slot
    next_duplicate: Array  # int32[n_rows]: the next row id in the same slot, or -1


class EncodingScratch(NamedTuple):
    """Buffers for encoding a few rows, padded with zeros to a width that ENCODING_LANES divides."""

    centered: Array  # float64[n_centered_rows, width]
    codes: Array  # int16 or float32[n_encoded_rows, width]
    words: Array  # An int32 view of `codes`.


class QueryTile(NamedTuple):
    """The quantized queries of a block, and the results of the latest tile of them for one panel.

    The last query is padding that completes tiles. No row passes its threshold.
    """

    words: Array  # int32[n_queries + 1, n_words]
    states: Array  # QUERY_STATE[n_queries + 1]
    sums: Array  # int32[TILE_QUERIES, PANEL_ROWS]: dot products of codes, or the bits of float32 sums
    pass_masks: Array  # int64[TILE_QUERIES]: a bit for each row of the panel that passed


def fit_quantizer(distance_kernel: DistanceKernel, rows: StoredRows | Array) -> QuantizerParams:
    """Choose the center and the scale from medians of a sample of `rows`, so that outliers have no effect."""
    n_columns = rows.shape[1]
    n_sampled = max(_QUANTIZER_SAMPLE_VALUES // max(n_columns, 64), _MIN_QUANTIZER_SAMPLE_ROWS)
    sample = rows[:: math.ceil(len(rows) / n_sampled)].astype(np.float64)
    if get_traits(distance_kernel).is_translation_invariant:
        center = np.sort(sample, axis=0)[len(sample) // 2].copy()
    else:
        center = np.zeros(n_columns)
    magnitudes = np.sort(np.abs(sample - center).max(axis=1))
    magnitudes = magnitudes[magnitudes > MIN_RELIABLE_DISTANCE]
    scale = 2.0 ** -math.frexp(magnitudes[len(magnitudes) // 2])[1] if len(magnitudes) else 1.0
    return make_quantizer(center, scale)


def make_quantizer(center: Array, scale: float) -> QuantizerParams:
    # Each code is off by at most 0.5. The margin covers the float64 rounding of z and of the exact distance.
    return QuantizerParams(center=center, scale=scale, max_rounding_error=0.5 * math.sqrt(len(center)) + 0.01)


def allocate_encoding_scratch(
    distance_kernel: DistanceKernel, n_columns: int, n_centered_rows: int, n_encoded_rows: int
) -> EncodingScratch:
    """Return zeroed buffers for rows of `n_columns` values."""
    width = n_columns + -n_columns % ENCODING_LANES
    codes = np.zeros((n_encoded_rows, width), get_traits(distance_kernel).code_dtype)
    return EncodingScratch(
        centered=np.zeros((n_centered_rows, width)), codes=codes, words=codes.view(np.int32)
    )


@inline
def center_row(quantizer: QuantizerParams, data: Array, is_float32: bool, row: int, centered: Array) -> float:
    """Write a row minus the center to a row of `EncodingScratch.centered`, and return its squared norm.

    `data` is the read-only uint8 view of float32 or float64[n_rows, n_columns].
    """
    value_type = FLOAT32_TYPE if is_float32 else FLOAT64_TYPE
    n_columns = len(quantizer.center)
    n_vectorized = n_columns & -ENCODING_LANES
    squares = simd.splat(0.0, ENCODING_LANES)
    for start in range(0, n_vectorized, ENCODING_LANES):
        values = load_as_float64(data, value_type, row, start, ENCODING_LANES)
        offsets = values - simd.load(quantizer.center, start, ENCODING_LANES)
        simd.store(centered, start, offsets)
        squares += offsets * offsets
    squared_norm = simd.reduce_sum(squares)
    for column in range(n_vectorized, n_columns):
        simd.store(
            centered, column, load_as_float64(data, value_type, row, column, 1) - quantizer.center[column]
        )
        squared_norm += centered[column] * centered[column]
    return squared_norm


def compute_row_scale(
    distance_kernel: DistanceKernel, quantizer: QuantizerParams, squared_norm: float
) -> tuple[float, float]:
    """Return the scale of a centered row or query, and the multiplier that turns its values into codes."""
    raise NotImplementedError


def encode_row(
    distance_kernel: DistanceKernel,
    quantizer: QuantizerParams,
    centered: Array,
    scale: float,
    multiplier: float,
    codes: Array,
) -> float:
    """Fill `codes` from `centered`, both rows of an `EncodingScratch`, and return the row's norm."""
    raise NotImplementedError


def compute_row_bias(
    distance_kernel: DistanceKernel, quantizer: QuantizerParams, scale: float, norm: float
) -> float:
    """Return the part of an indexed row's score that does not depend on the query."""
    raise NotImplementedError


def convert_to_scan_units(distance_kernel: DistanceKernel, distance: float) -> float:
    """Return a bound in scan units that covers every row within `distance`."""
    raise NotImplementedError


def set_query_threshold(
    distance_kernel: DistanceKernel, quantizer: QuantizerParams, state: np.record
) -> None:
    """Update the score and threshold fields of `state`, so every row within its distance bound passes."""
    raise NotImplementedError


def compute_tile_sums(
    distance_kernel: DistanceKernel,
    packed_rows: PackedRows,
    panel: int,
    query_indices: Array,
    tile: QueryTile,
) -> None:
    """Fill `tile.sums` for `panel` and the first TILE_QUERIES `query_indices`. This is the inner loop."""
    raise NotImplementedError


def compute_scores(
    distance_kernel: DistanceKernel,
    packed_rows: PackedRows,
    panel: int,
    factor: float,
    offset: float,
    sums: Array,
) -> Vector:
    """Return the float32 scores of the panel's rows, from one query's row of `QueryTile.sums`.

    With an `offset` of zero, a nearer row has a lower score.
    """
    raise NotImplementedError


def compute_distance_bounds(
    distance_kernel: DistanceKernel, packed_rows: PackedRows, slot: int, state: np.record, tile_sum: int
) -> tuple[float, float]:
    """Return lower and upper bounds on a row's distance, in scan units, from its `QueryTile.sums` entry."""
    raise NotImplementedError


@inline
def compute_pass_mask(
    distance_kernel: DistanceKernel, packed_rows: PackedRows, panel: int, state: np.record, sums: Array
) -> int:
    """Return a bit for each row of the panel that passes the query's threshold."""
    scores = compute_scores(distance_kernel, packed_rows, panel, state.score_factor, state.score_offset, sums)
    return simd.to_bitmask(scores <= state.threshold)


@inline
def get_tile_words(tile: QueryTile, query_indices: Array) -> tuple[Array, Array, Array, Array]:
    """Return the codes of the first TILE_QUERIES `query_indices`."""
    return (
        tile.words[np.uint64(query_indices[0])],
        tile.words[np.uint64(query_indices[1])],
        tile.words[np.uint64(query_indices[2])],
        tile.words[np.uint64(query_indices[3])],
    )
