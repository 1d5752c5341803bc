"""The packed node format of fitted trees: 16 bytes for each split, and no node for a leaf.

Splits are numbered from left to right, so split i lies between leaf i and leaf i + 1. A row whose last split
is i therefore reaches leaf i or leaf i + 1, and no pointer to a leaf is stored. One unused node follows the
splits of each tree, so that split and leaf indices stay aligned when trees are concatenated.

`nodes` is int64[n_leaves, 2]. `nodes[i, 1]` is the header. From the high bits to the low bits, it contains:

    left child offset    `child_offset_bits` bits, signed and relative to i; 0 if the child is a leaf
    right child offset   the same
    column index         the remaining bits
    flags                FLAG_BITS bits

`nodes[i, 0]` is the payload, which selects the rows that go right. Its meaning depends on the flags:

    neither flag below           the bits of a float64 threshold (never -0.0); greater values go right
    SPLIT_BY_CATEGORY_SET        a bit set; bit `code + 1` is that of a category, bit 0 that of missing values
    SPLIT_BY_CATEGORY_ENCODING   high 32 bits: the column's offset in the tree's `category_encodings`;
                                 low 32 bits: a threshold; categories with a greater encoding go right
"""

import numpy as np

from fastneighbors.core import simd
from fastneighbors.core.arrays import Array
from fastneighbors.core.jit.decorators import as_int, inline
from fastneighbors.core.simd import Vector

MISSING = 0  # The rank, category number or encoding of a missing value. All others start at 1.

# The flags in a header.
MISSING_GOES_RIGHT = 1
SPLIT_BY_CATEGORY_SET = 2
SPLIT_BY_CATEGORY_ENCODING = 4
FLAG_BITS = 3
FLAG_MASK = (1 << FLAG_BITS) - 1

# The fields in the payload of a SPLIT_BY_CATEGORY_ENCODING split.
ENCODING_OFFSET_SHIFT = 32
ENCODING_THRESHOLD_MASK = (1 << ENCODING_OFFSET_SHIFT) - 1

# The sides of a split, as bit masks. A row whose last split is i reaches leaf `i - side`.
LEFT = 0
RIGHT = -1

# Left shifts that move each flag to the sign bit.
_MISSING_FLAG_SHIFT = 63
_CATEGORY_SET_FLAG_SHIFT = 62
_CATEGORY_ENCODING_FLAG_SHIFT = 61

_MAGNITUDE_MASK = 2**63 - 1  # All bits of a float64 except its sign.
_INFINITY_BITS = int(np.float64(np.inf).view(np.int64))
_MAX_CATEGORY_CODE = 2.0**31  # Values are clamped to this, so that their conversion to int is defined.


def count_child_offset_bits(n_rows: int, n_columns: int) -> int:
    """Return the width of a header's child offsets. Raise if it is too small for a tree on `n_rows` rows."""
    child_offset_bits = (64 - FLAG_BITS - n_columns.bit_length()) // 2
    max_rows = 1 << (child_offset_bits - 1)
    if n_rows > max_rows:
        raise ValueError(f"X has {n_rows:,} rows; with {n_columns:,} columns the limit is {max_rows:,}.")
    return child_offset_bits


def allocate_nodes(n_leaves: int) -> Array:
    """Return int64[n_leaves, 2]: zeros for the splits, and then the unused last node."""
    nodes = np.zeros((n_leaves, 2), np.int64)
    nodes[-1, 0] = _INFINITY_BITS  # In a tree with one leaf, this node is the root and sends every row left.
    return nodes


@inline
def get_split_column[Header: (int, Array)](header: Header, child_offset_bits: int) -> Header:
    """Return the column index in a header, or in each of an array of headers."""
    return (header & ((1 << (64 - 2 * child_offset_bits)) - 1)) >> FLAG_BITS


@inline
def get_child_offset(side: int, header: int, child_offset_bits: int) -> int:
    """Return the offset from a split to its child on `side` (LEFT or RIGHT), or 0 if that child is a leaf."""
    return (header << (child_offset_bits & side)) >> (64 - child_offset_bits)


@inline
def link_child(nodes: Array, parent: int, child: int, child_offset_bits: int) -> None:
    """Store the offset of split `child` in the header of `parent`. A left child has the lower index."""
    offset_field = (child - parent) & ((1 << child_offset_bits) - 1)
    nodes[parent, 1] |= offset_field << (64 - child_offset_bits * (1 + (child > parent)))


@inline
def evaluate_split(
    payload: int,
    header: int,
    value: float,
    category_encodings: Array | None,
    tree_offset: int,
    has_missing: bool,
) -> int:
    """Return the side, LEFT or RIGHT, that a row with `value` in the split's column takes.

    `category_encodings` is a flat int32 array in which this tree's table starts at `tree_offset`. It is None
    without categorical columns, which removes that code at compile time. `has_missing` may be False only if
    `value` is not NaN.

    A comparison would compile to an unpredictable branch. So each type of split computes its result in a sign
    bit (negative means right), and `a ^= (a ^ b) & c` selects the sign of `b` if `c` is negative.
    """
    result = as_int(np.float64(np.int64(payload).view(np.float64) - value).view(np.int64))
    missing_result = header << _MISSING_FLAG_SHIFT
    if has_missing:
        # Without the sign, the bits of a NaN exceed those of infinity.
        result ^= (result ^ missing_result) & (_INFINITY_BITS - (result & _MAGNITUDE_MASK))
    if category_encodings is not None:
        is_set_split = header << _CATEGORY_SET_FLAG_SHIFT
        is_encoding_split = header << _CATEGORY_ENCODING_FLAG_SHIFT
        category = as_int(min(_MAX_CATEGORY_CODE, max(-1.0, value))) + 1  # NaN becomes MISSING.
        # The other types of split read entry 0, and ignore it.
        entry = (tree_offset + (payload >> ENCODING_OFFSET_SHIFT) + category) & (is_encoding_split >> 63)
        encoding = category_encodings[np.uint64(entry)]
        encoding_result = (payload & ENCODING_THRESHOLD_MASK) - encoding
        encoding_result ^= (encoding_result ^ missing_result) & (encoding - MISSING - 1)
        # A warm start can add categories beyond the 64 bits of the set. They use the bit of MISSING.
        bit_index = category & ((category - 64) >> 63)
        result ^= (result ^ (payload << (~bit_index & 63))) & is_set_split
        result ^= (result ^ encoding_result) & is_encoding_split
    return result >> 63


@inline
def evaluate_split_lanes(payload: int, header: int, values: Vector) -> int:
    """Return a mask with a bit for each lane of `values` that goes right. The split must have a threshold."""
    exceeds = simd.to_bitmask(simd.convert(values, np.float64) > np.int64(payload).view(np.float64))
    is_missing = ~simd.to_bitmask(values == values)
    return exceeds | (is_missing & -(header & MISSING_GOES_RIGHT))


@inline
def requires_float64(value: float, threshold: float) -> bool:
    """Return whether a cast to float32 would move `value` across `threshold`."""
    return bool((np.float32(value) > threshold) != (value > threshold))


@inline
def interpolate_threshold(low: float, high: float, fraction: float) -> float:
    """Return a threshold in [low, high), at `fraction` of the distance from `low` to `high`."""
    threshold = low * (1.0 - fraction) + high * fraction  # `high - low` could overflow.
    # If `low` and `high` are adjacent floats, only `low` separates them. Adding 0.0 turns -0.0 into 0.0.
    return (threshold if low <= threshold < high else low) + 0.0
