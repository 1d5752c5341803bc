"""Rows as int16 points in a ball, in which every squared distance fits an int32."""

from typing import NamedTuple

import numpy as np

from fastneighbors.backends.common.stored_rows import StoredRows
from fastneighbors.core import simd
from fastneighbors.core.arrays import Array, allocate_aligned, make_chunks, sample_evenly
from fastneighbors.core.jit.decorators import as_int, inline, kernel
from fastneighbors.core.parallel.pool import Job
from fastneighbors.metrics.distance import DistanceKernel
from fastneighbors.metrics.traits import get_traits

PAIR_LANES = 16  # A point is padded with zeros to a multiple of this many pairs of columns.

_COLUMN_LANES = 2 * PAIR_LANES
MAX_NORM = 16_000.0  # A squared distance is then below 2**30.
_TYPICAL_NORM = MAX_NORM / 4  # of a row at `estimate_inlier_bound`
_INLIER_QUANTILE = 0.99
# A magnitude of more than _FAR_OUTLIER_RATIO times that at _BULK_QUANTILE is a far outlier.
_BULK_QUANTILE = 0.9
_FAR_OUTLIER_RATIO = 64
_MAX_SCALED_VALUE = 1e15  # so that a float32 sum of squares stays finite
_SAMPLE_ROWS = 512
_PERMUTED_PAIRS = 2 * PAIR_LANES
_VALUES_PER_TASK = 1 << 16


class Points(NamedTuple):
    """Points whose Euclidean neighbors are those of the rows that they stand for."""

    pairs: Array  # int32[point, multiple of PAIR_LANES]: two int16 columns each
    squared_norms: Array  # int32[point]
    n_pairs: int  # without the padding
    scale: float  # point units per row unit

    def select_points(self, selection: Array | slice) -> Points:
        """Return a view for a slice, and a copy for an index array."""
        return self._replace(pairs=self.pairs[selection], squared_norms=self.squared_norms[selection])

    def permute_points(self, order: Array, job: Job) -> None:
        """Move point `order[i]` to index `i`, in place."""

        def permute_columns(columns: slice) -> None:
            self.pairs[:, columns] = self.pairs[order, columns]

        self.squared_norms[:] = self.squared_norms[order]
        job.run(permute_columns, make_chunks(self.pairs.shape[1], _PERMUTED_PAIRS))


def estimate_inlier_bound(magnitudes: Array) -> float:
    """Return a high quantile of `magnitudes`, without far outliers, of which there may be up to a tenth."""
    limit = _FAR_OUTLIER_RATIO * np.quantile(magnitudes, _BULK_QUANTILE, method="lower") or np.inf
    return float(np.quantile(magnitudes[magnitudes <= limit], _INLIER_QUANTILE))


def quantize_points(distance_kernel: DistanceKernel, rows: StoredRows, ids: Array, job: Job) -> Points:
    """Return a point for each of `rows[ids]`. A far outlier moves toward the center, to the ball's surface.

    For inner products, a row `x` becomes `x / |x|**2`. The rows that can have the largest product with a
    query are then Euclidean neighbors of each other (Zhou et al., "Möbius transformation for fast inner
    product search on graph", 2019).
    """
    is_inverted = not get_traits(distance_kernel).is_translation_invariant
    sample = rows[ids[sample_evenly(len(ids), _SAMPLE_ROWS)]].astype(np.float64)
    center = np.zeros(rows.shape[1]) if is_inverted else np.median(sample, axis=0)
    norms = np.linalg.norm(sample - center, axis=1)
    scale = _TYPICAL_NORM / max(estimate_inlier_bound(norms) or float(norms.max()) or 1, 1e-300)
    n_pairs = (rows.shape[1] + 1) // 2
    pairs = allocate_aligned((len(ids), n_pairs + -n_pairs % PAIR_LANES), np.int32)
    points = Points(pairs=pairs, squared_norms=np.empty(len(ids), np.int32), n_pairs=n_pairs, scale=scale)

    def quantize_chunk(chunk: slice) -> None:
        scaled_row = np.zeros(2 * pairs.shape[1], np.float32)
        block = np.asarray(rows[ids[chunk]], np.float64)
        _quantize_rows(block, center, is_inverted, scaled_row, points.select_points(chunk))

    job.run(quantize_chunk, make_chunks(len(ids), _VALUES_PER_TASK // rows.shape[1]))
    return points


@kernel
def _quantize_rows(rows: Array, center: Array, is_inverted: bool, scaled_row: Array, out: Points) -> None:
    """Fill `out` from the float64 `rows`. `scaled_row` is zeroed float32 scratch for one padded point."""
    for point in range(len(rows)):
        row = rows[point]
        for column in range(len(row)):
            value = (row[column] - center[column]) * out.scale
            scaled_row[column] = max(-_MAX_SCALED_VALUE, min(value, _MAX_SCALED_VALUE))
        squares = simd.splat(np.float32(0), _COLUMN_LANES)
        for column in range(0, len(scaled_row), _COLUMN_LANES):
            values = simd.load(scaled_row, column, _COLUMN_LANES)
            squares += values * values
        norm = max(np.sqrt(np.float64(simd.reduce_sum(squares))), 1 / _MAX_SCALED_VALUE)
        factor = min((_TYPICAL_NORM / norm) ** 2 if is_inverted else 1.0, MAX_NORM / norm)
        for column in range(0, len(scaled_row), _COLUMN_LANES):
            # The conversion rounds toward zero, so the point stays in the ball.
            codes = simd.convert(simd.load(scaled_row, column, _COLUMN_LANES) * factor, np.int16)
            simd.store(out.pairs, (point, column // 2), simd.reinterpret(codes, np.int32))
        out.squared_norms[point] = _compute_squared_norm(out.pairs[point])


@inline
def _compute_squared_norm(pairs: Array) -> int:
    sums = simd.splat(np.int32(0), PAIR_LANES)
    for offset in range(0, len(pairs), PAIR_LANES):
        values = simd.load(pairs, offset, PAIR_LANES)
        sums += simd.dot_int16_pairs(values, values)
    return as_int(simd.reduce_sum(sums))
