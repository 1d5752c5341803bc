"""Vector loads and stores, and prefetching."""

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing import Signature

from fastneighbors.core.arrays import CACHE_LINE
from fastneighbors.core.simd.codegen import (
    INT32,
    Builder,
    Overload,
    TargetContext,
    TypingContext,
    Values,
    intrinsic,
)
from fastneighbors.core.simd.vector_type import VectorType

# The arguments of `llvm.prefetch` after the address.
_PREFETCH_FOR_READ = 0
_PREFETCH_MAX_LOCALITY = 3
_PREFETCH_DATA_CACHE = 1


@intrinsic
def load(
    typing_context: TypingContext, array: types.Array, index: types.Type, n_lanes: types.Type
) -> Overload:
    """Load `n_lanes` elements along the last axis of a C-contiguous array, starting at `array[index]`."""
    if array.layout != "C" or not isinstance(n_lanes, types.IntegerLiteral):
        return None
    vector_type = VectorType(array.dtype, n_lanes.literal_value)

    def emit_ir(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        return builder.load(_emit_vector_pointer(context, builder, signature, args, vector_type), align=1)

    return vector_type(array, index, n_lanes), emit_ir


@intrinsic
def store(
    typing_context: TypingContext, array: types.Array, index: types.Type, vector: VectorType
) -> Overload:
    """Store `vector` along the last axis of a C-contiguous array of its dtype, starting at `array[index]`."""
    if array.layout != "C" or not array.mutable or array.dtype != vector.dtype:
        return None

    def emit_ir(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> None:
        builder.store(args[2], _emit_vector_pointer(context, builder, signature, args, vector), align=1)

    return types.none(array, index, vector), emit_ir


@intrinsic
def prefetch(typing_context: TypingContext, array: types.Array, index: types.Type) -> Overload:
    """Start to load `array[index]` into the CPU cache. `index` may be out of bounds."""

    def emit_ir(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> None:
        array_struct, indices = _unpack_subscript(context, builder, signature, args)
        pointer = cgutils.get_item_pointer(context, builder, array, array_struct, indices, boundscheck=False)
        _emit_prefetch(builder, builder.bitcast(pointer, cgutils.voidptr_t))

    return types.none(array, index), emit_ir


@intrinsic
def prefetch_row(typing_context: TypingContext, array: types.Array, row: types.Integer) -> Overload:
    """Start to load a row of a C-contiguous 2-D array into the CPU cache. `row` may be out of bounds."""

    def emit_ir(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> None:
        array_struct = context.make_array(array)(context, builder, args[0])
        row_bytes = builder.extract_value(array_struct.strides, 0)
        row_offset = builder.mul(row_bytes, context.cast(builder, args[1], row, types.intp))
        row_start = builder.gep(builder.bitcast(array_struct.data, cgutils.voidptr_t), [row_offset])
        _emit_prefetch(builder, row_start)
        line_bytes = row_bytes.type(CACHE_LINE)
        with cgutils.for_range_slice(builder, line_bytes, row_bytes, line_bytes) as (offset, _):
            _emit_prefetch(builder, builder.gep(row_start, [offset]))

    return types.none(array, row), emit_ir


def _unpack_subscript(
    context: TargetContext, builder: Builder, signature: Signature, args: Values
) -> tuple[cgutils.Structure, list[ir.Value]]:
    """Return the array struct and one intp index for each axis, from the arguments (array, index, ...)."""
    array_type, index_type = signature.args[:2]
    array_struct = context.make_array(array_type)(context, builder, args[0])
    if isinstance(index_type, types.BaseTuple):
        typed_indices = list(zip(cgutils.unpack_tuple(builder, args[1]), index_type, strict=True))
    else:
        typed_indices = [(args[1], index_type)]
    indices = [context.cast(builder, index, numba_type, types.intp) for index, numba_type in typed_indices]
    return array_struct, indices


def _emit_vector_pointer(
    context: TargetContext, builder: Builder, signature: Signature, args: Values, vector_type: VectorType
) -> ir.Value:
    """Return a pointer to the vector at `array[index]`. Bounds checks cover its first and last lanes."""
    array_type = signature.args[0]
    array_struct, indices = _unpack_subscript(context, builder, signature, args)
    check_bounds = bool(context.enable_boundscheck)
    pointer = cgutils.get_item_pointer(
        context, builder, array_type, array_struct, indices, boundscheck=check_bounds
    )
    if check_bounds:
        last_lane = builder.add(indices[-1], indices[-1].type(vector_type.n_lanes - 1))
        last_indices = [*indices[:-1], last_lane]
        cgutils.get_item_pointer(context, builder, array_type, array_struct, last_indices, boundscheck=True)
    return builder.bitcast(pointer, context.get_value_type(vector_type).as_pointer())


def _emit_prefetch(builder: Builder, address: ir.Value) -> None:
    function_type = ir.FunctionType(ir.VoidType(), [address.type, INT32, INT32, INT32])
    function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
    options = [INT32(_PREFETCH_FOR_READ), INT32(_PREFETCH_MAX_LOCALITY), INT32(_PREFETCH_DATA_CACHE)]
    builder.call(function, [address, *options])
