"""Registers a SIMD vector type with Numba, with Python's operators applied lane by lane.

A scalar operand is cast to the vector's dtype and broadcast. A comparison returns a mask, which is a vector
of booleans.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.datamodel import DataModelManager
from numba.core.typing import Signature
from numba.extending import lower_builtin, models, register_model, type_callable

from fastneighbors.core.simd.codegen import INT32, Builder, TargetContext, TypingContext, Values, emit_shuffle

# The annotation of a vector in a kernel. Vectors exist only in compiled code, so they have no Python class.
type Vector = Any

# Emits a binary operation from (builder, Numba dtype of the lanes, left operand, right operand).
type BinaryEmitter = Callable[[Builder, types.Type, ir.Value, ir.Value], ir.Value]

# For each operator, the IRBuilder method for floats and the one for integers. None means unsupported.
_INSTRUCTIONS = {
    "add": ("fadd", "add"),
    "sub": ("fsub", "sub"),
    "mul": ("fmul", "mul"),
    "truediv": ("fdiv", None),
    "and": (None, "and_"),
    "or": (None, "or_"),
    "xor": (None, "xor"),
    "lshift": (None, "shl"),
    "rshift": (None, "ashr"),
}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=="}


class VectorType(types.Type):
    """The Numba type of `n_lanes` values of one dtype. LLVM maps any width to the CPU's registers."""

    def __init__(self, dtype: types.Type, n_lanes: int) -> None:
        self.dtype = dtype
        self.n_lanes = n_lanes
        super().__init__(f"vector({dtype} x {n_lanes})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    """Represents a `VectorType` as an LLVM vector."""

    def __init__(self, manager: DataModelManager, vector_type: VectorType) -> None:
        element_type = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element_type, vector_type.n_lanes))


def find_common_vector_type(*numba_types: types.Type) -> VectorType | None:
    """Return the only vector type among `numba_types`, or None if there is none or more than one."""
    vector_types = {numba_type for numba_type in numba_types if isinstance(numba_type, VectorType)}
    return vector_types.pop() if len(vector_types) == 1 else None


def emit_broadcast(
    context: TargetContext,
    builder: Builder,
    values: Values,
    value_types: Sequence[types.Type],
    vector_type: VectorType,
) -> list[ir.Value]:
    """Return `values` as vectors. Each scalar is cast to the dtype of `vector_type` and broadcast."""
    vectors = []
    for value, value_type in zip(values, value_types, strict=True):
        if not isinstance(value_type, VectorType):
            zeros = ir.Constant(context.get_value_type(vector_type), None)
            scalar = context.cast(builder, value, value_type, vector_type.dtype)
            first_lane = builder.insert_element(zeros, scalar, INT32(0))
            value = emit_shuffle(builder, first_lane, zeros, [0] * vector_type.n_lanes)
        vectors.append(value)
    return vectors


def make_instruction_emitter(float_method: str | None, integer_method: str | None) -> BinaryEmitter:
    """Return an emitter that calls one of two IRBuilder methods, depending on the dtype."""

    def emit_ir(builder: Builder, dtype: types.Type, left: ir.Value, right: ir.Value) -> ir.Value:
        method = float_method if isinstance(dtype, types.Float) else integer_method
        if method is None:
            raise TypeError(f"This operator does not support vectors of {dtype}.")
        return getattr(builder, method)(left, right)

    return emit_ir


def make_comparison_emitter(symbol: str) -> BinaryEmitter:
    """Return an emitter for the comparison `symbol`, which is false in a lane that holds NaN."""

    def emit_ir(builder: Builder, dtype: types.Type, left: ir.Value, right: ir.Value) -> ir.Value:
        if isinstance(dtype, types.Float):
            return builder.fcmp_ordered(symbol, left, right)
        if dtype.signed:
            return builder.icmp_signed(symbol, left, right)
        return builder.icmp_unsigned(symbol, left, right)

    return emit_ir


def _register_operator(function: Callable[..., object], emit_ir: BinaryEmitter, returns_mask: bool) -> None:
    @type_callable(function)
    def make_typer(context: TypingContext) -> Callable[..., VectorType | None]:
        def infer_type(left: types.Type, right: types.Type) -> VectorType | None:
            vector_type = find_common_vector_type(left, right)
            if vector_type is not None and returns_mask:
                return VectorType(types.boolean, vector_type.n_lanes)
            return vector_type

        return infer_type

    @lower_builtin(function, VectorType, VectorType)
    @lower_builtin(function, VectorType, types.Number)
    @lower_builtin(function, types.Number, VectorType)
    def lower(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        vector_type = find_common_vector_type(*signature.args)
        assert vector_type is not None
        left, right = emit_broadcast(context, builder, args, signature.args, vector_type)
        return emit_ir(builder, vector_type.dtype, left, right)


def _register_operators() -> None:
    for name, methods in _INSTRUCTIONS.items():
        emit_ir = make_instruction_emitter(*methods)
        _register_operator(getattr(operator, f"__{name}__"), emit_ir, returns_mask=False)
        _register_operator(getattr(operator, f"__i{name}__"), emit_ir, returns_mask=False)
    for name, symbol in _COMPARISONS.items():
        _register_operator(getattr(operator, name), make_comparison_emitter(symbol), returns_mask=True)


_register_operators()
