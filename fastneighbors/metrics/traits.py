"""The properties of each distance kernel that Python code needs, in one table.

Compiled code dispatches on the class of the kernel (see `distance`). Python code never tests that class.
It calls `get_traits`, so a new kernel needs one entry here and no new branch in a backend.
"""

from dataclasses import dataclass

import numpy as np

from fastneighbors.core import simd
from fastneighbors.metrics.distance import DistanceKernel, InnerProduct, L1OrLinf, Minkowski, SquaredL2

_WORD_BYTES = 4
_WIDE_VECTOR_SPEEDUP = 1.75 if simd.HAS_AVX512 else 1  # Measured for the scan, relative to AVX2.


@dataclass(frozen=True, kw_only=True)
class KernelTraits:
    """What the backends need to know about one class of distance kernel."""

    # The dtype of a quantized value in the brute-force scan.
    code_dtype: type[np.int16 | np.float32]
    # Whether shifting all rows and queries preserves distances. If so, rows are centered before quantization.
    is_translation_invariant: bool
    # Whether the reduced distance is only an approximation. If so, the scan yields no upper bounds, and
    # `write_distances` reads the row again.
    has_approximate_reduced_distance: bool
    # The number of values that the scan tests in the time that a KD-tree takes to read one.
    scan_speedup: float
    # The approximate cost of scanning one value, in int16 multiplications. It sizes interruptible chunks.
    scan_value_cost: int
    # Whether the int8 prefilter's Euclidean lower bounds apply.
    supports_prefilter: bool
    # Whether the IVF and HNSW backends accept the kernel.
    supports_approximate_search: bool
    # Whether KD-tree boxes prune well on any data with few columns. The KD-tree is exact either way.
    has_tight_box_bounds: bool

    def count_words(self, n_columns: int) -> int:
        """Return the number of 32-bit words in a quantized row of `n_columns` values."""
        return -(-n_columns * np.dtype(self.code_dtype).itemsize // _WORD_BYTES)


_TRAITS_BY_CLASS: dict[type, KernelTraits] = {
    SquaredL2: KernelTraits(
        code_dtype=np.int16,
        is_translation_invariant=True,
        has_approximate_reduced_distance=False,
        scan_speedup=12 * _WIDE_VECTOR_SPEEDUP,
        scan_value_cost=1,
        supports_prefilter=True,
        supports_approximate_search=True,
        has_tight_box_bounds=True,
    ),
    InnerProduct: KernelTraits(
        code_dtype=np.int16,
        is_translation_invariant=False,
        has_approximate_reduced_distance=False,
        scan_speedup=12 * _WIDE_VECTOR_SPEEDUP,
        scan_value_cost=1,
        supports_prefilter=False,
        supports_approximate_search=True,
        has_tight_box_bounds=False,
    ),
    L1OrLinf: KernelTraits(
        code_dtype=np.float32,
        is_translation_invariant=True,
        has_approximate_reduced_distance=False,
        scan_speedup=4 * _WIDE_VECTOR_SPEEDUP,
        scan_value_cost=1,
        supports_prefilter=False,
        supports_approximate_search=False,
        has_tight_box_bounds=True,
    ),
    Minkowski: KernelTraits(
        code_dtype=np.float32,
        is_translation_invariant=True,
        has_approximate_reduced_distance=True,
        scan_speedup=1,
        scan_value_cost=20,
        supports_prefilter=False,
        supports_approximate_search=False,
        has_tight_box_bounds=True,
    ),
}


def get_traits(distance_kernel: DistanceKernel) -> KernelTraits:
    """Return the table entry for the class of `distance_kernel`."""
    return _TRAITS_BY_CLASS[type(distance_kernel)]
