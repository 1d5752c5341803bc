"""Vector constructors, and shuffles whose lane order is known at compile time."""

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing import Signature

from fastneighbors.core.simd.codegen import (
    Builder,
    Overload,
    TargetContext,
    TypingContext,
    Values,
    emit_shuffle,
    intrinsic,
)
from fastneighbors.core.simd.vector_type import VectorType, emit_broadcast


@intrinsic
def splat(typing_context: TypingContext, value: types.Type, n_lanes: types.Type) -> Overload:
    """Return a vector with the scalar `value` in each of `n_lanes` lanes."""
    if not isinstance(n_lanes, types.IntegerLiteral):
        return None
    vector_type = VectorType(types.unliteral(value), n_lanes.literal_value)

    def emit_ir(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        return emit_broadcast(context, builder, args[:1], [value], vector_type)[0]

    return vector_type(value, n_lanes), emit_ir


@intrinsic
def lane_indices(typing_context: TypingContext, dtype: types.NumberClass, n_lanes: types.Type) -> Overload:
    """Return the vector (0, 1, ..., n_lanes - 1) of `dtype`."""
    if not isinstance(n_lanes, types.IntegerLiteral):
        return None
    vector_type = VectorType(dtype.dtype, n_lanes.literal_value)

    def emit_ir(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        return ir.Constant(context.get_value_type(vector_type), list(range(vector_type.n_lanes)))

    return vector_type(dtype, n_lanes), emit_ir


@intrinsic
def broadcast_last(typing_context: TypingContext, vector: VectorType) -> Overload:
    """Return a vector with the last lane of `vector` in every lane."""

    def emit_ir(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        return emit_shuffle(builder, args[0], args[0], [vector.n_lanes - 1] * vector.n_lanes)

    return vector(vector), emit_ir


@intrinsic
def swap_halves(typing_context: TypingContext, vector: VectorType) -> Overload:
    """Return `vector` with its lower and upper halves exchanged."""

    def emit_ir(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        half = vector.n_lanes // 2
        return emit_shuffle(builder, args[0], args[0], range(half, half + vector.n_lanes))

    return vector(vector), emit_ir


@intrinsic
def shift_in(typing_context: TypingContext, first: types.Type, vector: VectorType) -> Overload:
    """Return `vector` shifted up by one lane, with the scalar `first` in lane 0."""

    def emit_ir(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        lower, upper = emit_broadcast(context, builder, args, signature.args, vector)
        return emit_shuffle(builder, lower, upper, range(vector.n_lanes - 1, 2 * vector.n_lanes - 1))

    return vector(first, vector), emit_ir


@intrinsic
def transpose(typing_context: TypingContext, vectors: types.UniTuple) -> Overload:
    """Return the transpose of a 4 x 4 matrix that is given as a tuple of four vectors."""

    def emit_ir(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        rows = cgutils.unpack_tuple(builder, args[0])
        # Interleave the even lanes and the odd lanes of each pair of rows, then combine the halves.
        interleaved = [
            [
                emit_shuffle(builder, left, right, [lane, lane + 4, lane + 2, lane + 6])
                for left, right in (rows[:2], rows[2:])
            ]
            for lane in (0, 1)
        ]
        columns = [
            emit_shuffle(builder, left, right, [lane, lane + 1, lane + 4, lane + 5])
            for lane in (0, 2)
            for left, right in interleaved
        ]
        return context.make_tuple(builder, vectors, columns)

    return vectors(vectors), emit_ir
