"""Distances to the points of a leaf, from values in any stored dtype and under any decodable transform."""

from typing import NamedTuple

import numpy as np

from fastneighbors.backends.kdtree.build import KDTreeArrays
from fastneighbors.core import simd
from fastneighbors.core.algorithms.stored_values import FLOAT32_TYPE, FLOAT64_TYPE, load_as_float64
from fastneighbors.core.arrays import Array
from fastneighbors.core.jit.decorators import inline, noinline
from fastneighbors.core.simd import Vector
from fastneighbors.metrics.distance import (
    POINT_LANES,
    DistanceKernel,
    accumulate_column,
    compute_reduced_distances,
)
from fastneighbors.metrics.traits import get_traits
from fastneighbors.metrics.transforms import (
    RowDecoder,
    RowTransforms,
    make_decoder,
    normalize_columns,
    scale_values,
)

# Within these limits, neither underflow nor overflow affects a squared norm.
_MIN_SQUARED_NORM = 1e-280
_MAX_SQUARED_NORM = 1e300
# Twice the rounding error that one column adds to a cosine, in its estimate and in the exact distance.
_COSINE_ERROR_PER_COLUMN = 2.0**-48


class TreeBytes(NamedTuple):
    """`KDTreeArrays` in a form whose type does not depend on the dtypes or on the transforms."""

    columns: Array  # uint8[n_stored_columns, bytes per column]
    ids: Array
    boxes: Array  # uint8[n_nodes, bytes per node]
    children: Array
    decoder: RowDecoder  # of `columns`
    has_float32_boxes: bool
    buffers_points: bool  # Whether points are decoded into a buffer before their distances are computed.


def view_tree_bytes(
    tree: KDTreeArrays, transforms: RowTransforms, distance_kernel: DistanceKernel
) -> TreeBytes:
    """`transforms` are those that remain to be applied to `tree.columns`."""
    decoder = make_decoder(tree.columns, transforms)
    return TreeBytes(
        columns=tree.columns.view(np.uint8),
        ids=tree.ids,
        boxes=tree.boxes.reshape(len(tree.boxes), -1).view(np.uint8),
        children=tree.children,
        decoder=decoder,
        has_float32_boxes=tree.boxes.itemsize == 4,
        buffers_points=decoder.normalizes or get_traits(distance_kernel).has_approximate_reduced_distance,
    )


@inline
def compute_point_distances(
    distance_kernel: DistanceKernel,
    tree: TreeBytes,
    start: int,
    query: Array,
    max_reduced: float,
    buffer: Array,
) -> Vector:
    """Return the reduced distances of POINT_LANES points. All may be inf if none is within `max_reduced`.

    If `tree.buffers_points`, then `buffer`, float64[len(query), POINT_LANES], receives the points.
    """
    decoder = tree.decoder
    if tree.buffers_points:
        if not _decode_points(tree.columns, decoder, start, query, max_reduced, buffer):
            return simd.splat(np.inf, POINT_LANES)
        return compute_reduced_distances(distance_kernel, buffer, 0, query)
    is_scaled = len(decoder.scaling) > 0
    # With constant arguments, the two common cases compile to loops without branches.
    if decoder.value_type == FLOAT64_TYPE and not is_scaled:
        return _accumulate_points(distance_kernel, tree, FLOAT64_TYPE, False, start, query)
    if decoder.value_type == FLOAT32_TYPE and not is_scaled:
        return _accumulate_points(distance_kernel, tree, FLOAT32_TYPE, False, start, query)
    return _accumulate_points(distance_kernel, tree, decoder.value_type, is_scaled, start, query)


@inline
def _accumulate_points(
    distance_kernel: DistanceKernel,
    tree: TreeBytes,
    value_type: int,
    is_scaled: bool,
    start: int,
    query: Array,
) -> Vector:
    reduced = simd.splat(0.0, POINT_LANES)
    for column in range(len(query)):
        values = load_as_float64(tree.columns, value_type, column, start, POINT_LANES)
        if is_scaled:
            values = scale_values(tree.decoder.scaling, column, values)
        reduced = accumulate_column(distance_kernel, reduced, values, query[column])
    return reduced


@noinline
def _decode_points(
    columns: Array, decoder: RowDecoder, start: int, query: Array, max_reduced: float, out: Array
) -> bool:
    """Write POINT_LANES transformed points to `out`, unless none is within `max_reduced`. Return whether so.

    Normalization divides every value, so it is skipped where the cosines rule all the points out.
    """
    products = squared_norms = simd.splat(0.0, POINT_LANES)
    for column in range(len(columns)):
        values = load_as_float64(columns, decoder.value_type, column, start, POINT_LANES)
        if len(decoder.scaling):
            values = scale_values(decoder.scaling, column, values)
        simd.store(out, (column, 0), values)
        products = simd.multiply_add(values, query[column], products)
        squared_norms = simd.multiply_add(values, values, squared_norms)
    if not decoder.normalizes:
        return True
    min_cosine = 1 - max_reduced / 2 - _COSINE_ERROR_PER_COLUMN * (len(columns) + 8)
    # This is `products / sqrt(squared_norms) < min_cosine`, with both sides squared and their signs kept.
    is_too_far = products * simd.absolute(products) < squared_norms * (min_cosine * abs(min_cosine))
    is_reliable = (squared_norms > _MIN_SQUARED_NORM) & (squared_norms < _MAX_SQUARED_NORM)
    if simd.to_bitmask(is_too_far & is_reliable) == (1 << POINT_LANES) - 1:
        return False
    normalize_columns(decoder, out)
    return True
