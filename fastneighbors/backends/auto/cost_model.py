"""Cost estimates for the exact backends.

The unit of cost is the time that the KD-tree takes to read one cached value of a wide row. The constants
were measured once. No clock is read, so the same data always gets the same backend on one type of CPU.
"""

import math

import numpy as np

from fastneighbors.backends.brute.searcher import estimate_scan_work
from fastneighbors.metrics.distance import DistanceKernel
from fastneighbors.metrics.traits import get_traits

_MAX_LOW_DIMENSIONAL_COLUMNS = 6
_TREE_ROW_OVERHEAD = 10  # the fixed cost of each row that the tree reads, in columns
_CACHE_MISS_PENALTY = 0.7  # the relative extra cost of a read, once the rows fill the cache
_CACHE_BYTES = 1 << 24
_CANDIDATE_COST = 3160  # of the candidates that tighten brute force's distance bound, per sqrt(k) and log(n)
_CANDIDATE_ROW_SCALE = 64  # the row count above which the number of those candidates grows logarithmically
_RERANK_VALUE_COST = 4  # of one column of a neighbor's exact distance


def is_low_dimensional(n_columns: int, distance_kernel: DistanceKernel) -> bool:
    """Return whether the tree is faster than brute force, or nearly as fast, on any data of this width."""
    return n_columns <= _MAX_LOW_DIMENSIONAL_COLUMNS and get_traits(distance_kernel).has_tight_box_bounds


def estimate_brute_cost(n_rows: int, n_columns: int, distance_kernel: DistanceKernel, k: int) -> float:
    """Return the cost of one brute-force query."""
    scan_cost = estimate_scan_work(n_rows, n_columns) / get_traits(distance_kernel).scan_speedup
    candidate_cost = math.sqrt(k) * math.log(1 + n_rows / _CANDIDATE_ROW_SCALE) * _CANDIDATE_COST
    return scan_cost + candidate_cost + _RERANK_VALUE_COST * k * n_columns


def estimate_tree_read_cost(n_rows: int, n_columns: int, dtype: np.dtype) -> float:
    """Return the cost of each value that a tree of this shape reads."""
    cache_fill = min(1, n_rows * n_columns * dtype.itemsize / _CACHE_BYTES)
    return (1 + _TREE_ROW_OVERHEAD / n_columns) * (1 + _CACHE_MISS_PENALTY * cache_fill)
