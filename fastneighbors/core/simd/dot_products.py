"""Lane-wise dot products of pairs of narrow integers.

x86 has one instruction for each, which LLVM finds in one particular pattern. Elsewhere that pattern costs
many shuffles, so other CPUs get an equivalent one. Both are generic LLVM code, and run on any CPU.
"""

from llvmlite import ir
from numba import types
from numba.core.typing import Signature

from fastneighbors.core.simd import cpu_features
from fastneighbors.core.simd.codegen import (
    INT32,
    Builder,
    Overload,
    TargetContext,
    TypingContext,
    Values,
    emit_llvm_call,
    emit_shuffle,
    intrinsic,
)
from fastneighbors.core.simd.vector_type import VectorType, emit_broadcast

_MIN_INT16 = -(2**15)
_MAX_INT16 = 2**15 - 1


def _emit_deinterleave(builder: Builder, vector: ir.Value) -> list[ir.Value]:
    """Return the even lanes and the odd lanes of `vector`."""
    return [emit_shuffle(builder, vector, vector, range(parity, vector.type.count, 2)) for parity in (0, 1)]


def _emit_half_lanes(builder: Builder, vector: ir.Value) -> ir.Value:
    """Return the bits of an integer vector as twice as many lanes of half the width."""
    half_type = ir.IntType(vector.type.element.width // 2)
    return builder.bitcast(vector, ir.VectorType(half_type, 2 * vector.type.count))


@intrinsic
def dot_int16_pairs(typing_context: TypingContext, vector: VectorType, pair: types.Type) -> Overload:
    """Treat each int32 lane as two int16 values, and return its dot product with those of `pair`.

    `pair` is an int32 scalar or vector. On x86, LLVM compiles the pattern to one `pmaddwd` instruction. On
    Arm, adding the result for a scalar `pair` to an accumulator takes two `smlal` instructions per register.
    """

    def emit_ir(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        if not cpu_features.IS_X86 and not isinstance(pair, VectorType):
            scalar = context.cast(builder, args[1], pair, types.int32)
            return _emit_products_by_lane(builder, args[0], scalar)
        wide_type = ir.VectorType(INT32, 2 * vector.n_lanes)
        operands = emit_broadcast(context, builder, args, signature.args, vector)
        left, right = (builder.sext(_emit_half_lanes(builder, value), wide_type) for value in operands)
        return builder.add(*_emit_deinterleave(builder, builder.mul(left, right)))

    return vector(vector, pair), emit_ir


def _emit_products_by_lane(builder: Builder, vector: ir.Value, pair: ir.Value) -> ir.Value:
    """Deinterleave the operand instead of the products, so that all uses of `vector` share the shuffles."""
    factors = builder.bitcast(pair, ir.VectorType(ir.IntType(16), 2))
    products = [
        builder.mul(
            builder.sext(values, vector.type),
            builder.sext(emit_shuffle(builder, factors, factors, [lane] * vector.type.count), vector.type),
        )
        for lane, values in enumerate(_emit_deinterleave(builder, _emit_half_lanes(builder, vector)))
    ]
    return builder.add(*products)


@intrinsic
def dot_byte_pairs(typing_context: TypingContext, unsigned: VectorType, signed: VectorType) -> Overload:
    """Treat each int16 lane as two bytes, and return the lane-wise dot products, saturated to int16.

    The bytes of `unsigned` are uint8 and those of `signed` are int8. With SSSE3, LLVM compiles the pattern to
    one `pmaddubsw` instruction.
    """

    def emit_ir(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        if not cpu_features.HAS_BYTE_DOT:
            return _emit_byte_products_in_int16(builder, *args)
        wide_type = ir.VectorType(INT32, signed.n_lanes)
        left, right = (_emit_deinterleave(builder, _emit_half_lanes(builder, value)) for value in args)
        products = [
            builder.mul(builder.zext(left[parity], wide_type), builder.sext(right[parity], wide_type))
            for parity in (0, 1)
        ]
        sums = builder.add(*products)
        for name, limit in (("smax", _MIN_INT16), ("smin", _MAX_INT16)):
            sums = emit_llvm_call(builder, name, [sums, ir.Constant(wide_type, [limit] * signed.n_lanes)])
        return builder.trunc(sums, args[0].type)

    return signed(unsigned, signed), emit_ir


def _emit_byte_products_in_int16(builder: Builder, unsigned: ir.Value, signed: ir.Value) -> ir.Value:
    """Extract the bytes by shifts. No lane is widened, since a uint8 times an int8 fits an int16."""
    byte_bits = ir.Constant(signed.type, [8] * signed.type.count)
    products = [
        builder.mul(builder.lshr(left, byte_bits), builder.ashr(right, byte_bits))
        for left, right in (
            (builder.shl(unsigned, byte_bits), builder.shl(signed, byte_bits)),
            (unsigned, signed),
        )
    ]
    return emit_llvm_call(builder, "sadd.sat", products)
