"""Types and helpers for writing Numba intrinsics.

An intrinsic is a function that receives the Numba types of its arguments. It returns the signature of the
call and a function `emit_ir` that generates the LLVM IR, or None if it does not accept those types.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numba.extending
from llvmlite import ir
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature

type TypingContext = Context
type TargetContext = BaseContext
type Builder = ir.IRBuilder
type Values = Sequence[ir.Value]
type Emitter = Callable[[TargetContext, Builder, Signature, Values], ir.Value | None]
type Overload = tuple[Signature, Emitter] | None

INT32 = ir.IntType(32)

# Literal types are preferred so that a lane count is available at compile time.
intrinsic: Callable[[Callable[..., Overload]], Any] = numba.extending.intrinsic(prefer_literal=True)


def emit_shuffle(builder: Builder, first: ir.Value, second: ir.Value, indices: Iterable[int]) -> ir.Value:
    """Select the lanes at the constant `indices` from the concatenation of two vectors."""
    indices = list(indices)
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(INT32, len(indices)), indices))


def emit_llvm_call(builder: Builder, name: str, arguments: Values) -> ir.Value:
    """Call the LLVM intrinsic `llvm.<name>`, whose arguments and result all have one vector type."""
    llvm_type = arguments[0].type
    function_type = ir.FunctionType(llvm_type, [argument.type for argument in arguments])
    mangled_name = f"llvm.{name}.v{llvm_type.count}{llvm_type.element.intrinsic_name}"
    function = cgutils.get_or_insert_function(builder.module, function_type, mangled_name)
    return builder.call(function, arguments)
