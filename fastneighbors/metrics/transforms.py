"""The transforms from an index's *input rows* to the rows between which a distance kernel measures.

An index stores its input rows. Kernels apply a `ColumnScaling` and a `Normalization` to the few rows that
they read, with the same operations in the same order as here, so the results have the same bits. For any
other transform, the index also stores the transformed rows.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fastneighbors.core import simd
from fastneighbors.core.algorithms.stored_values import FLOAT64_TYPE, get_value_type
from fastneighbors.core.arrays import Array
from fastneighbors.core.data.table import Table, wrap_rows
from fastneighbors.core.jit.decorators import inline, kernel
from fastneighbors.metrics.distance import POINT_LANES

CENTER, FACTOR = range(2)  # The columns of `ColumnScaling.coefficients`.

_FLOAT32 = np.dtype(np.float32)
_FLOAT64 = np.dtype(np.float64)
_NO_SCALING = np.empty((0, 2))
_MAXIMUM_LANES = 8
_FLOAT32_BITS = 24  # of the significand


@dataclass(frozen=True, eq=False)
class RowTransform(ABC):
    """A transform that an index applies itself, so that it can store the rows from before it."""

    n_input_columns: int

    @property
    def n_output_columns(self) -> int:
        return self.n_input_columns

    @abstractmethod
    def __call__(self, rows: Array) -> Array:
        """Return the transformed `rows`, of any stored dtype, as new C-contiguous float64."""


@dataclass(frozen=True, eq=False)
class ColumnScaling(RowTransform):
    """Subtracts a center from each column, and multiplies it by a factor."""

    coefficients: Array  # float64[n_columns, CENTER or FACTOR]

    def __call__(self, rows: Array) -> Array:
        centers, factors = self.coefficients.T.copy()
        out = np.subtract(rows, centers, order="C")
        out *= factors
        return out


@dataclass(frozen=True, eq=False)
class Normalization(RowTransform):
    """Maps rows to unit vectors with one more column, whose own unit vector represents a zero row.

    `SparseIndex` has its own normalization. It divides by a norm that NumPy sums, whereas this multiplies by
    the reciprocal of a sequential sum, so sharing either one would change the last bits of distances.
    """

    @property
    def n_output_columns(self) -> int:
        return self.n_input_columns + 1

    def __call__(self, rows: Array) -> Array:
        out = np.empty((len(rows), self.n_output_columns))
        out[:, :-1] = rows
        _normalize_rows(out)
        return out


@dataclass(frozen=True, eq=False)
class RowMapping(RowTransform):
    """Any other transform. `function` maps float64 rows to `width` columns."""

    function: Callable[[Array], Array]
    width: int

    @property
    def n_output_columns(self) -> int:
        return self.width

    def __call__(self, rows: Array) -> Array:
        return np.ascontiguousarray(self.function(np.ascontiguousarray(rows, np.float64)))


type RowTransforms = tuple[RowTransform, ...]  # In the order in which they apply.


class RowLayout(NamedTuple):
    """The form of an index's input rows, and the transforms that follow."""

    n_input_columns: int
    input_dtype: np.dtype  # float32 or float64. It holds every value, which may be stored in a narrower one.
    transforms: RowTransforms

    @classmethod
    def from_table(cls, table: Table) -> RowLayout:
        input_table, transforms = detach_transforms(table)
        return cls(
            n_input_columns=input_table.n_columns, input_dtype=input_table.dtype, transforms=transforms
        )

    @property
    def n_columns(self) -> int:
        """The number of columns of the transformed rows."""
        return self.transforms[-1].n_output_columns if self.transforms else self.n_input_columns

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the transformed rows."""
        return _FLOAT64 if self.transforms else self.input_dtype

    def get_input_table(self, table: Table) -> Table:
        """Return the input rows of `table`, which must end in these transforms."""
        input_table, transforms = detach_transforms(table, len(self.transforms))
        assert len(transforms) == len(self.transforms)
        return input_table

    def promote_dtype(self, dtype: np.dtype) -> RowLayout:
        """Return a layout that also holds input rows of `dtype`."""
        return self if dtype.itemsize <= self.input_dtype.itemsize else self._replace(input_dtype=dtype)

    def wrap_rows(self, input_rows: Any) -> Table:
        """Return a table that transforms `input_rows`, a matrix of any stored dtype or a `GatheredRows`."""
        return attach_transforms(replace(wrap_rows(input_rows), dtype=self.input_dtype), self.transforms)


class RowDecoder(NamedTuple):
    """How a kernel converts stored values to transformed rows."""

    value_type: int  # See `core.algorithms.stored_values`.
    normalizes: bool  # Whether a `Normalization` comes last.
    scaling: Array  # The coefficients of a `ColumnScaling`, or float64[0, 2].


def is_decodable(transforms: RowTransforms) -> bool:
    """Return whether a `RowDecoder` can apply `transforms`."""
    return not any(isinstance(transform, RowMapping) for transform in transforms)


def make_decoder(values: Array, transforms: RowTransforms) -> RowDecoder:
    """Return the decoder of `values`. `transforms` must be decodable."""
    scaling = get_scaling(transforms)
    return RowDecoder(
        value_type=get_value_type(values),
        normalizes=bool(transforms) and isinstance(transforms[-1], Normalization),
        scaling=_NO_SCALING if scaling is None else scaling,
    )


def get_scaling(transforms: RowTransforms) -> Array | None:
    """Return the coefficients of the `ColumnScaling`, which can only come first."""
    return transforms[0].coefficients if transforms and isinstance(transforms[0], ColumnScaling) else None


def apply_transforms(transforms: RowTransforms, rows: Array) -> Array:
    for transform in transforms:
        rows = transform(rows)
    return rows


def attach_transforms(table: Table, transforms: RowTransforms) -> Table:
    """Return a view of `table` that transforms rows as they are read. `detach_transforms` inverts this."""
    for transform in transforms:
        table = table.with_transform(transform, transform.n_output_columns)
    return table


def detach_transforms(table: Table, max_count: int | None = None) -> tuple[Table, RowTransforms]:
    """Return the input rows of `table`, and up to `max_count` final `RowTransform`s that follow them."""
    remaining = table.transforms
    detached: RowTransforms = ()
    while remaining and isinstance(remaining[-1], RowTransform) and len(detached) != max_count:
        detached = (remaining[-1], *detached)
        remaining = remaining[:-1]
    if not detached:
        return table, ()
    is_narrow = not remaining and all(np.can_cast(part.dtype, _FLOAT32) for part in table.parts)
    dtype = _FLOAT32 if is_narrow else _FLOAT64
    width = detached[0].n_input_columns if remaining else None
    return replace(table, dtype=dtype, transforms=remaining, transformed_width=width), detached


@inline
def scale_values(scaling: Array, column: int, values: simd.Vector) -> simd.Vector:
    """Apply the coefficients of a `ColumnScaling` to float64 `values` of one column."""
    return (values - scaling[np.uint64(column), CENTER]) * scaling[np.uint64(column), FACTOR]


@inline
def normalize_columns(decoder: RowDecoder, columns: Array) -> None:
    """Apply `Normalization` to POINT_LANES transposed rows: float64[n_input_columns + 1, POINT_LANES]."""
    n_columns = len(columns) - 1
    zeros = simd.splat(0.0, POINT_LANES)
    max_magnitudes = zeros
    for column in range(n_columns):
        magnitudes = simd.absolute(simd.load(columns, (column, 0), POINT_LANES))
        max_magnitudes = simd.maximum(magnitudes, max_magnitudes)
    extra_values = simd.where(max_magnitudes == 0.0, 1.0, zeros)
    simd.store(columns, (n_columns, 0), extra_values)
    max_magnitudes += extra_values
    squared_norms = extra_values
    is_narrow = decoder.value_type != FLOAT64_TYPE and not len(decoder.scaling)
    high_inverses, low_inverses = _split_inverses(max_magnitudes)
    for column in range(n_columns):
        values = simd.load(columns, (column, 0), POINT_LANES)
        if is_narrow:
            values = simd.multiply_add(values, high_inverses, values * low_inverses)
        else:
            values /= max_magnitudes
        simd.store(columns, (column, 0), values)
        squared_norms += values * values
    inverse_norms = 1.0 / simd.sqrt(squared_norms)
    for column in range(n_columns):
        simd.store(columns, (column, 0), simd.load(columns, (column, 0), POINT_LANES) * inverse_norms)


@inline
def _split_inverses(divisors: simd.Vector) -> tuple[simd.Vector, simd.Vector]:
    """Return the parts of `1 / divisors` for which `x * high + x * low` has the bits of `x / divisors`.

    That requires `x` and `divisors` to be float32 values. `high` has 29 bits, so its products are exact,
    and the sum has a relative error below 2^-79. A quotient of 24-bit numbers is at least 2^-78 away from a
    rounding boundary of float64.
    """
    inverses = 1.0 / divisors
    high = simd.reinterpret(simd.reinterpret(inverses, np.int64) & -(1 << _FLOAT32_BITS), np.float64)
    return high, (1.0 - high * divisors) * inverses


@kernel
def _normalize_rows(rows: Array) -> None:
    """Apply `Normalization` in place to float64[n_rows, n_input_columns + 1], without padding."""
    n_columns = rows.shape[1] - 1
    n_vectorized = n_columns & -_MAXIMUM_LANES
    for index in range(len(rows)):
        row = rows[index]
        max_magnitudes = simd.splat(0.0, _MAXIMUM_LANES)
        for start in range(0, n_vectorized, _MAXIMUM_LANES):
            magnitudes = simd.absolute(simd.load(row, start, _MAXIMUM_LANES))
            max_magnitudes = simd.maximum(magnitudes, max_magnitudes)
        max_magnitude = simd.reduce_max(max_magnitudes)
        for column in range(n_vectorized, n_columns):
            max_magnitude = max(max_magnitude, abs(row[np.uint64(column)]))
        row[n_columns] = max_magnitude == 0
        if not max_magnitude:
            continue
        for column in range(n_columns):
            row[column] /= max_magnitude  # This keeps the squares from underflowing.
        squared_norm = 0.0
        for column in range(n_columns):
            squared_norm += row[column] * row[column]
        inverse_norm = 1 / math.sqrt(squared_norm)
        for column in range(n_columns):
            row[column] *= inverse_norm
