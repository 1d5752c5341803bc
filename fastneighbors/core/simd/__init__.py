"""Portable SIMD intrinsics for kernels.

The intrinsics emit generic LLVM vector code, which LLVM maps to the instruction set of the CPU. They can be
called only from compiled code. Lane counts must be compile-time constants. Loads and stores access whole
vectors and obey Numba's bounds-check flag, so the arrays that they access must be padded to whole vectors.

Python's arithmetic, bitwise and comparison operators apply to vectors lane by lane (see `vector_type`).
"""

from fastneighbors.core.simd.arithmetic import (
    absolute,
    convert,
    maximum,
    minimum,
    multiply_add,
    prefix_sum,
    reduce_max,
    reduce_min,
    reduce_sum,
    reinterpret,
    sqrt,
    where,
)
from fastneighbors.core.simd.bits import count_set_bits, count_trailing_zeros, select_scalar, to_bitmask
from fastneighbors.core.simd.cpu_features import HAS_AVX512, HAS_BYTE_DOT
from fastneighbors.core.simd.dot_products import dot_byte_pairs, dot_int16_pairs
from fastneighbors.core.simd.lanes import (
    broadcast_last,
    lane_indices,
    shift_in,
    splat,
    swap_halves,
    transpose,
)
from fastneighbors.core.simd.memory import load, prefetch, prefetch_row, store
from fastneighbors.core.simd.vector_type import Vector

__all__ = [
    "HAS_AVX512",
    "HAS_BYTE_DOT",
    "Vector",
    "absolute",
    "broadcast_last",
    "convert",
    "count_set_bits",
    "count_trailing_zeros",
    "dot_byte_pairs",
    "dot_int16_pairs",
    "lane_indices",
    "load",
    "maximum",
    "minimum",
    "multiply_add",
    "prefetch",
    "prefetch_row",
    "prefix_sum",
    "reduce_max",
    "reduce_min",
    "reduce_sum",
    "reinterpret",
    "select_scalar",
    "shift_in",
    "splat",
    "sqrt",
    "store",
    "swap_halves",
    "to_bitmask",
    "transpose",
    "where",
]
