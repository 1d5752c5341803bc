"""Matrices in the narrowest dtype that holds their values, which kernels read with one specialization.

A kernel receives such a matrix as bytes, together with its *value type*: the index of its dtype in
`STORED_DTYPES`. `load_as_float64` branches on that at run time. Where the value type is a constant, LLVM
removes the branch.
"""

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.core.typing import Signature

from fastneighbors.core.arrays import Array, make_chunks
from fastneighbors.core.simd.codegen import Builder, Overload, TargetContext, TypingContext, Values, intrinsic
from fastneighbors.core.simd.vector_type import VectorType

# From narrow to wide.
STORED_DTYPES = tuple(
    map(np.dtype, (np.uint8, np.int8, np.int16, np.uint16, np.float16, np.float32, np.float64))
)
FLOAT32_TYPE = STORED_DTYPES.index(np.dtype(np.float32))
FLOAT64_TYPE = STORED_DTYPES.index(np.dtype(np.float64))

_VALUES_PER_CHUNK = 1 << 17
_N_SAMPLED_VALUES = 256  # These rule out most dtypes without a pass over all values.
# Sign-extending a float16 to 32 bits and shifting it aligns its fraction with that of a float32. The mask
# clears the copies of the sign in the exponent, and the factor corrects the exponent's bias.
_FLOAT16_SHIFT = 13
_FLOAT16_MASK = -0x70000001
_FLOAT16_FACTOR = 2.0**112


def get_value_type(values: Array) -> int:
    return STORED_DTYPES.index(values.dtype)


def find_narrowest_dtype(values: Array, min_dtype: np.dtype = STORED_DTYPES[0]) -> np.dtype:
    """Return the first of `STORED_DTYPES`, from `min_dtype` on, that holds the matrix `values` exactly."""
    sample = values.flat[:: values.size // _N_SAMPLED_VALUES | 1]
    parts = [
        sample,
        *(values[chunk] for chunk in make_chunks(len(values), _VALUES_PER_CHUNK // values.shape[1])),
    ]
    for dtype in STORED_DTYPES[STORED_DTYPES.index(min_dtype) : -1]:
        if dtype == values.dtype or all(copy_values(part, np.empty(part.shape, dtype)) for part in parts):
            return dtype
    return STORED_DTYPES[-1]


def narrow_values(values: Array) -> Array:
    """Return `values` in the narrowest dtype that holds them, without a copy if they already have it."""
    return values.astype(find_narrowest_dtype(values), copy=False)


def copy_values(values: Array, out: Array) -> bool:
    """Cast `values` into `out`, and return whether that has preserved all of them."""
    if np.can_cast(values.dtype, out.dtype):
        out[...] = values
        return True
    with np.errstate(invalid="ignore", over="ignore", under="ignore"):
        out[...] = values
    return bool((out == values).all())


@intrinsic
def load_as_float64(
    typing_context: TypingContext,
    data: types.Array,
    value_type: types.Integer,
    row: types.Integer,
    column: types.Integer,
    n_lanes: types.Type,
) -> Overload:
    """Load `n_lanes` finite values from `[row, column]` on. `data` is a C-ordered matrix as uint8."""
    if data.layout != "C" or not isinstance(n_lanes, types.IntegerLiteral):
        return None
    result_type = VectorType(types.float64, n_lanes.literal_value)

    def emit_ir(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        array = context.make_array(data)(context, builder, args[0])
        selector, row_index, column_index = (
            context.cast(builder, value, numba_type, types.intp)
            for value, numba_type in zip(args[1:4], signature.args[1:4], strict=True)
        )

        def emit_pointer(byte_offset: ir.Value) -> ir.Value:
            return cgutils.get_item_pointer(
                context,
                builder,
                data,
                array,
                [row_index, byte_offset],
                boundscheck=context.enable_boundscheck,
            )

        blocks = [builder.append_basic_block(dtype.name) for dtype in STORED_DTYPES]
        end_block = builder.append_basic_block("loaded")
        switch = builder.switch(selector, blocks[FLOAT64_TYPE])
        with builder.goto_block(end_block):
            result = builder.phi(context.get_value_type(result_type))
        for index, (dtype, block) in enumerate(zip(STORED_DTYPES, blocks, strict=True)):
            switch.add_case(index, block)
            builder.position_at_end(block)
            offset = builder.mul(column_index, column_index.type(dtype.itemsize))
            if context.enable_boundscheck:
                emit_pointer(builder.add(offset, offset.type(result_type.n_lanes * dtype.itemsize - 1)))
            values = _emit_load(context, builder, emit_pointer(offset), dtype, result_type.n_lanes)
            result.add_incoming(values, builder.block)
            builder.branch(end_block)
        builder.position_at_end(end_block)
        return result

    return result_type(data, value_type, row, column, n_lanes), emit_ir


def _emit_load(
    context: TargetContext, builder: Builder, pointer: ir.Value, dtype: np.dtype, n_lanes: int
) -> ir.Value:
    """Load `n_lanes` values of `dtype`, and convert them to float64."""

    def get_vector_type(lane_type: types.Type) -> ir.VectorType:
        return context.get_value_type(VectorType(lane_type, n_lanes))

    # Not every CPU converts float16, and Numba lacks the library function that would replace it.
    loaded_type = get_vector_type(types.int16 if dtype == np.float16 else from_dtype(dtype))
    values = builder.load(builder.bitcast(pointer, loaded_type.as_pointer()), align=1)
    int32_type = get_vector_type(types.int32)
    float64_type = get_vector_type(types.float64)
    if dtype == np.float16:
        bits = builder.shl(builder.sext(values, int32_type), int32_type([_FLOAT16_SHIFT] * n_lanes))
        bits = builder.and_(bits, int32_type([_FLOAT16_MASK] * n_lanes))
        unscaled = builder.fpext(builder.bitcast(bits, get_vector_type(types.float32)), float64_type)
        return builder.fmul(unscaled, float64_type([_FLOAT16_FACTOR] * n_lanes))
    if dtype.kind == "f":
        return builder.fpext(values, float64_type)  # llvmlite omits a cast to the same type.
    extend = builder.zext if dtype.kind == "u" else builder.sext
    return builder.sitofp(extend(values, int32_type), float64_type)
