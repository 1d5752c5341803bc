"""Projects integer points onto their leading principal axes, in integer arithmetic.

Integer sums do not depend on their order, so a point has the same coordinates in any batch and on any CPU.
The fit avoids LAPACK, whose rounding errors depend on its thread count.
"""

import numpy as np

from fastneighbors.core import simd
from fastneighbors.core.arrays import Array, allocate_aligned, make_chunks
from fastneighbors.core.jit.decorators import inline, kernel
from fastneighbors.core.parallel.pool import Job

AXIS_NORM = 2**14  # The norm of a centered code is below 2**16, so its product with an axis fits int32.

_PANEL_AXES = 32
_TILE_AXES = _PANEL_AXES if simd.HAS_AVX512 else _PANEL_AXES // 2
_TILE_POINTS = 4
_SUM_LANES = 16
_N_ITERATIONS = 3
_MIN_RESIDUAL_RATIO = 1e-6  # A vector with a smaller fraction of its norm left depends on the earlier ones.
_VALUES_PER_TASK = 1 << 17


def fit_axes(points: Array, n_axes: int, job: Job) -> Array:
    """Return int16[n_axes, column]: a random basis of the principal subspace of `points`, times AXIS_NORM.

    `points` is int16[point, column] and centered. It has an even number of points, at least `n_axes`, and a
    multiple of _SUM_LANES columns. `n_axes` is such a multiple too. The basis is orthonormal, or a tight
    frame if `n_axes` exceeds the rank. Coordinates in it have similar variances, and are close to normal.
    """
    axes = find_principal_axes(points, n_axes, _N_ITERATIONS, job)
    rotation = np.random.default_rng(0).normal(size=(n_axes, n_axes))
    _orthonormalize_rows(rotation)
    # The product of these integers is exact, whatever the order in which BLAS sums.
    rotated_axes = np.rint(rotation * AXIS_NORM**1.5) @ np.rint(axes * AXIS_NORM**1.5)
    return np.rint(rotated_axes / AXIS_NORM**2).astype(np.int16)


def find_principal_axes(points: Array, n_axes: int, n_iterations: int, job: Job) -> Array:
    """Return float64[n_axes, column], orthonormal or zero, roughly in order of decreasing variance.

    The method is subspace iteration. `points` is as for `fit_axes`, and the norms of its rows and of its
    columns are below 2**17.
    """
    transposed_points = np.ascontiguousarray(points.T)
    axes = points[:n_axes].astype(np.float64)
    for _ in range(n_iterations):
        axes = _compute_products(_compute_products(axes, points, job), transposed_points, job)
        _orthonormalize_rows(axes)
    return axes


def _compute_products(vectors: Array, points: Array, job: Job) -> Array:
    """Return float64[vector, point]: the products of the normalized `vectors` with the int16 `points`."""
    norms = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None]
    panels = pack_axes(np.rint(vectors * (AXIS_NORM / np.where(norms, norms, 1))).astype(np.int16))
    products = np.empty((len(vectors), len(points)))

    def multiply_chunk(chunk: slice) -> None:
        products[:, chunk] = project_points(panels, points[chunk])[:, : len(vectors)].T

    job.run(multiply_chunk, make_chunks(len(points), _VALUES_PER_TASK // points.shape[1]))
    return products


@kernel
def _orthonormalize_rows(vectors: Array) -> None:
    """Apply modified Gram-Schmidt to float64[vector, multiple of _SUM_LANES]. Dependent rows become zero."""
    for row in range(len(vectors)):
        vector = vectors[row]
        min_norm = _MIN_RESIDUAL_RATIO * np.sqrt(_compute_dot_product(vector, vector))
        for earlier_row in range(row):
            product = _compute_dot_product(vector, vectors[earlier_row])
            for column in range(0, len(vector), _SUM_LANES):
                component = simd.load(vectors, (earlier_row, column), _SUM_LANES) * product
                simd.store(vector, column, simd.load(vector, column, _SUM_LANES) - component)
        norm = np.sqrt(_compute_dot_product(vector, vector))
        for column in range(len(vector)):
            vector[column] = vector[column] / norm if norm > min_norm else 0.0


@inline
def _compute_dot_product(first: Array, second: Array) -> float:
    sums = simd.splat(0.0, _SUM_LANES)
    for column in range(0, len(first), _SUM_LANES):
        sums += simd.load(first, column, _SUM_LANES) * simd.load(second, column, _SUM_LANES)
    return simd.reduce_sum(sums)


def pack_axes(axes: Array) -> Array:
    """Return int16[axis, column] as int32[panel, column pair, _PANEL_AXES], padded with axes of zeros."""
    pairs = np.ascontiguousarray(np.pad(axes, ((0, -len(axes) % _PANEL_AXES), (0, 0)))).view(np.int32)
    panels = allocate_aligned((len(pairs) // _PANEL_AXES, pairs.shape[1], _PANEL_AXES), np.int32)
    panels[...] = pairs.reshape(len(panels), _PANEL_AXES, -1).transpose(0, 2, 1)
    return panels


def unpack_axes(panels: Array, n_axes: int) -> Array:
    """Return the argument of `pack_axes`."""
    return panels.transpose(0, 2, 1).reshape(-1, panels.shape[1])[:n_axes].copy().view(np.int16)


def project_points(panels: Array, points: Array) -> Array:
    """Return the coordinates, float32[point, padded axis], of the C-contiguous int16[point, column]."""
    coordinates = np.empty((len(points), len(panels) * _PANEL_AXES), np.float32)
    _multiply_panels(panels, points.view(np.int32), coordinates)
    return coordinates


@kernel
def _multiply_panels(panels: Array, pairs: Array, coordinates: Array) -> None:
    """`pairs` is int32[point, column pair]. The last point pads a short tile."""
    last = len(pairs) - 1
    for axis in range(0, coordinates.shape[1], _TILE_AXES):
        panel = panels[axis // _PANEL_AXES]
        for start in range(0, len(pairs), _TILE_POINTS):
            tile = start, min(start + 1, last), min(start + 2, last), min(start + 3, last)
            sums = _multiply_tile(
                panel, axis % _PANEL_AXES, pairs[tile[0]], pairs[tile[1]], pairs[tile[2]], pairs[tile[3]]
            )
            for index in range(_TILE_POINTS):
                values = simd.convert(sums[index], np.float32) * (1 / AXIS_NORM)
                simd.store(coordinates, (tile[index], axis), values)


@inline
def _multiply_tile(
    panel: Array, lane: int, point_0: Array, point_1: Array, point_2: Array, point_3: Array
) -> tuple[simd.Vector, ...]:
    sums_0 = sums_1 = sums_2 = sums_3 = simd.splat(np.int32(0), _TILE_AXES)
    for pair in range(len(panel)):
        axes = simd.load(panel, (pair, lane), _TILE_AXES)
        sums_0 += simd.dot_int16_pairs(axes, point_0[pair])
        sums_1 += simd.dot_int16_pairs(axes, point_1[pair])
        sums_2 += simd.dot_int16_pairs(axes, point_2[pair])
        sums_3 += simd.dot_int16_pairs(axes, point_3[pair])
    return sums_0, sums_1, sums_2, sums_3
