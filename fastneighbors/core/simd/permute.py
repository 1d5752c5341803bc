"""Gather and compress-store, whose lane indices are known only at run time."""

from collections.abc import Callable

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing import Signature

from fastneighbors.core.arrays import Array
from fastneighbors.core.jit.decorators import inline
from fastneighbors.core.simd.bits import count_set_bits
from fastneighbors.core.simd.codegen import (
    INT32,
    Builder,
    Overload,
    TargetContext,
    TypingContext,
    Values,
    intrinsic,
)
from fastneighbors.core.simd.lanes import lane_indices, splat
from fastneighbors.core.simd.memory import store
from fastneighbors.core.simd.vector_type import Vector, VectorType

PERMUTE_LANES = 8
_LANE_INDEX_BITS = 3
_LANE_INDEX_MASK = (1 << _LANE_INDEX_BITS) - 1


def _pack_set_lanes(bitmask: int) -> int:
    """Pack the indices of the set bits of `bitmask` into one integer, with the first in the lowest bits."""
    set_lanes = [lane for lane in range(PERMUTE_LANES) if bitmask >> lane & 1]
    return sum(lane << _LANE_INDEX_BITS * position for position, lane in enumerate(set_lanes))


_PACKED_SET_LANES = np.array([_pack_set_lanes(bitmask) for bitmask in range(1 << PERMUTE_LANES)], np.int32)


def _emit_lookup(
    context: TargetContext,
    builder: Builder,
    vector_type: VectorType,
    indices: ir.Value,
    emit_element: Callable[[ir.Value], ir.Value],
) -> ir.Value:
    """Build the vector whose lane i is `emit_element(indices[i])`."""
    result = ir.Constant(context.get_value_type(vector_type), ir.Undefined)
    for lane in map(INT32, range(vector_type.n_lanes)):
        result = builder.insert_element(result, emit_element(builder.extract_element(indices, lane)), lane)
    return result


@intrinsic
def gather(typing_context: TypingContext, array: types.Array, indices: VectorType) -> Overload:
    """Return `array[indices]` for a 1-D array and a vector of non-negative integers."""
    vector_type = VectorType(array.dtype, indices.n_lanes)

    def emit_ir(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        array_struct = context.make_array(array)(context, builder, args[0])

        def emit_load(index: ir.Value) -> ir.Value:
            index = builder.zext(index, context.get_value_type(types.intp))
            pointer = cgutils.get_item_pointer(
                context, builder, array, array_struct, [index], boundscheck=context.enable_boundscheck
            )
            return builder.load(pointer)

        return _emit_lookup(context, builder, vector_type, args[1], emit_load)

    return vector_type(array, indices), emit_ir


@intrinsic
def _permute_lanes(typing_context: TypingContext, vector: VectorType, indices: VectorType) -> Overload:
    """Return `vector[indices]`. LLVM compiles the pattern to one instruction."""

    def emit_ir(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        return _emit_lookup(
            context, builder, vector, args[1], lambda lane: builder.extract_element(args[0], lane)
        )

    return vector(vector, indices), emit_ir


@inline
def compress_store(items: Array, count: int, vector: Vector, bitmask: int) -> int:
    """Append the lanes of `vector` that `bitmask` selects to `items[:count]`, and return the new count.

    `vector` has PERMUTE_LANES lanes. `items` is a 1-D array of the same dtype. A whole vector is written,
    so it needs PERMUTE_LANES elements after `count`.
    """
    packed_lanes = splat(_PACKED_SET_LANES[np.uint64(bitmask)], PERMUTE_LANES)
    shifts = lane_indices(np.int32, PERMUTE_LANES) * _LANE_INDEX_BITS
    store(items, count, _permute_lanes(vector, (packed_lanes >> shifts) & _LANE_INDEX_MASK))
    return count + count_set_bits(bitmask)
