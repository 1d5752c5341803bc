"""Bit masks and branch-free operations on 64-bit integers."""

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing import Signature

from fastneighbors.core.simd.codegen import Builder, Overload, TargetContext, TypingContext, Values, intrinsic
from fastneighbors.core.simd.vector_type import VectorType


@intrinsic
def to_bitmask(typing_context: TypingContext, mask: VectorType) -> Overload:
    """Return a mask of at most 64 lanes as an int64, with lane 0 in the lowest bit."""

    def emit_ir(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        return builder.zext(builder.bitcast(args[0], ir.IntType(mask.n_lanes)), ir.IntType(64))

    return types.int64(mask), emit_ir


@intrinsic
def count_trailing_zeros(typing_context: TypingContext, bits: types.Integer) -> Overload:
    """Return the index of the lowest set bit of an int64, or 64 if it is zero."""

    def emit_ir(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        return builder.cttz(args[0], cgutils.false_bit)

    return types.int64(types.int64), emit_ir


@intrinsic
def count_set_bits(typing_context: TypingContext, bits: types.Integer) -> Overload:
    """Return the population count of an int64."""

    def emit_ir(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        return builder.ctpop(args[0])

    return types.int64(types.int64), emit_ir


@intrinsic
def select_scalar(
    typing_context: TypingContext, condition: types.Boolean, if_true: types.Integer, if_false: types.Integer
) -> Overload:
    """Select one of two int64 values with a conditional move, which LLVM will not turn into a branch."""

    def emit_ir(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        selected = builder.select(*args)
        selected.set_metadata("unpredictable", builder.module.add_metadata([]))
        return selected

    return types.int64(types.boolean, types.int64, types.int64), emit_ir
