"""Lane-wise arithmetic, type conversions and horizontal reductions."""

from llvmlite import ir
from numba import types
from numba.core.typing import Signature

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
from fastneighbors.core.simd.vector_type import (
    BinaryEmitter,
    VectorType,
    emit_broadcast,
    find_common_vector_type,
    make_comparison_emitter,
    make_instruction_emitter,
)


@intrinsic
def convert(typing_context: TypingContext, vector: VectorType, dtype: types.NumberClass) -> Overload:
    """Convert each lane to `dtype`.

    Floats can be widened, and signed integers widened or truncated. A float converts to an integer by
    rounding toward zero.
    """
    result_type = VectorType(dtype.dtype, vector.n_lanes)
    is_result_float = isinstance(result_type.dtype, types.Float)
    if isinstance(vector.dtype, types.Float):
        instruction = "fpext" if is_result_float else "fptosi"
    elif is_result_float:
        instruction = "sitofp"
    else:
        instruction = "sext" if result_type.dtype.bitwidth > vector.dtype.bitwidth else "trunc"

    def emit_ir(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        if result_type == vector:
            return args[0]
        return getattr(builder, instruction)(args[0], context.get_value_type(result_type))

    return result_type(vector, dtype), emit_ir


@intrinsic
def reinterpret(typing_context: TypingContext, vector: VectorType, dtype: types.NumberClass) -> Overload:
    """Return the bits of `vector` as a vector of `dtype`. The lane count changes with the lane width."""
    result_type = VectorType(dtype.dtype, vector.n_lanes * vector.dtype.bitwidth // dtype.dtype.bitwidth)

    def emit_ir(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        return builder.bitcast(args[0], context.get_value_type(result_type))

    return result_type(vector, dtype), emit_ir


@intrinsic
def where(
    typing_context: TypingContext, mask: VectorType, if_true: types.Type, if_false: types.Type
) -> Overload:
    """Select each lane from `if_true` or `if_false` by `mask`. One of the two may be a scalar."""
    vector_type = find_common_vector_type(if_true, if_false)
    if vector_type is None:
        return None

    def emit_ir(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        operands = emit_broadcast(context, builder, args[1:], signature.args[1:], vector_type)
        return builder.select(args[0], *operands)

    return vector_type(mask, if_true, if_false), emit_ir


def _emit_minimum(builder: Builder, dtype: types.Type, left: ir.Value, right: ir.Value) -> ir.Value:
    return builder.select(make_comparison_emitter("<")(builder, dtype, left, right), left, right)


def _emit_maximum(builder: Builder, dtype: types.Type, left: ir.Value, right: ir.Value) -> ir.Value:
    return builder.select(make_comparison_emitter(">")(builder, dtype, left, right), left, right)


def _make_binary_overload(emit_operation: BinaryEmitter, left: types.Type, right: types.Type) -> Overload:
    vector_type = find_common_vector_type(left, right)
    if vector_type is None:
        return None

    def emit_ir(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        operands = emit_broadcast(context, builder, args, signature.args, vector_type)
        return emit_operation(builder, vector_type.dtype, *operands)

    return vector_type(left, right), emit_ir


@intrinsic
def minimum(typing_context: TypingContext, left: types.Type, right: types.Type) -> Overload:
    """Return the lane-wise minimum. Where either operand is NaN, the result is `right`."""
    return _make_binary_overload(_emit_minimum, left, right)


@intrinsic
def maximum(typing_context: TypingContext, left: types.Type, right: types.Type) -> Overload:
    """Return the lane-wise maximum. Where either operand is NaN, the result is `right`."""
    return _make_binary_overload(_emit_maximum, left, right)


def _make_reduction_overload(emit_operation: BinaryEmitter, vector: VectorType) -> Overload:
    """Reduce by combining the lower and upper halves repeatedly, so the order is the same on every CPU."""

    def emit_ir(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        value = args[0]
        n_lanes = vector.n_lanes // 2
        while n_lanes:
            lower = emit_shuffle(builder, value, value, range(n_lanes))
            upper = emit_shuffle(builder, value, value, range(n_lanes, 2 * n_lanes))
            value = emit_operation(builder, vector.dtype, lower, upper)
            n_lanes //= 2
        return builder.extract_element(value, INT32(0))

    return vector.dtype(vector), emit_ir


@intrinsic
def reduce_min(typing_context: TypingContext, vector: VectorType) -> Overload:
    """Return the minimum of the lanes, whose count must be a power of two."""
    return _make_reduction_overload(_emit_minimum, vector)


@intrinsic
def reduce_max(typing_context: TypingContext, vector: VectorType) -> Overload:
    """Return the maximum of the lanes, whose count must be a power of two."""
    return _make_reduction_overload(_emit_maximum, vector)


@intrinsic
def reduce_sum(typing_context: TypingContext, vector: VectorType) -> Overload:
    """Return the sum of the lanes, whose count must be a power of two."""
    return _make_reduction_overload(make_instruction_emitter("fadd", "add"), vector)


@intrinsic
def prefix_sum(typing_context: TypingContext, vector: VectorType) -> Overload:
    """Return the inclusive prefix sums of a float vector, in log2(n_lanes) shifts and additions."""

    def emit_ir(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        sums = args[0]
        zeros = ir.Constant(sums.type, None)
        shift = 1
        while shift < vector.n_lanes:
            shifted = emit_shuffle(
                builder, zeros, sums, range(vector.n_lanes - shift, 2 * vector.n_lanes - shift)
            )
            sums = builder.fadd(sums, shifted)
            shift *= 2
        return sums

    return vector(vector), emit_ir


@intrinsic
def sqrt(typing_context: TypingContext, vector: VectorType) -> Overload:
    """Return the square root of each lane of a float vector."""

    def emit_ir(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        return emit_llvm_call(builder, "sqrt", args)

    return vector(vector), emit_ir


@intrinsic
def absolute(typing_context: TypingContext, vector: VectorType) -> Overload:
    """Return the absolute value of each lane of a float vector."""

    def emit_ir(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        return emit_llvm_call(builder, "fabs", args)

    return vector(vector), emit_ir


@intrinsic
def multiply_add(
    typing_context: TypingContext, left: types.Type, right: types.Type, addend: types.Type
) -> Overload:
    """Return `left * right + addend`, fused if the CPU supports that.

    The rounding depends on the CPU, so use it only for bounds and never for results.
    """
    vector_type = find_common_vector_type(left, right, addend)
    if vector_type is None:
        return None

    def emit_ir(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        operands = emit_broadcast(context, builder, args, signature.args, vector_type)
        return emit_llvm_call(builder, "fmuladd", operands)

    return vector_type(left, right, addend), emit_ir
