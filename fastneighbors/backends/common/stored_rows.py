"""A searcher's copy of its input rows, in the narrowest dtype that holds them exactly."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fastneighbors.core.algorithms.stored_values import STORED_DTYPES, copy_values, find_narrowest_dtype
from fastneighbors.core.arrays import Array, allocate_aligned, realign_arrays
from fastneighbors.core.data.gathered_rows import GatheredRows
from fastneighbors.core.data.table import MAX_SQUARABLE, Table
from fastneighbors.core.parallel.pool import Job
from fastneighbors.core.serialization.reader import FieldReader
from fastneighbors.metrics.transforms import (
    RowDecoder,
    RowLayout,
    apply_transforms,
    detach_transforms,
    is_decodable,
    make_decoder,
)

_MIN_NARROWED_VALUES = 1 << 12  # A smaller table takes less time to copy than to test.
_N_SAMPLE_VALUES = 1 << 13
_MIN_PARALLEL_VALUES = 1 << 20  # Fewer values of a contiguous matrix are copied before a thread wakes up.

# Receives a chunk of rows as transformed float32 or float64, and may be called again for the same chunk.
type BlockConsumer = Callable[[Array, slice], None]


class RowBytes(NamedTuple):
    """`StoredRows` in a form whose type does not depend on the dtype or on the transforms."""

    data: Array  # uint8[n_rows, bytes per row]
    decoder: RowDecoder


@dataclass(frozen=True, eq=False)
class StoredRows:
    """A lazy matrix of transformed rows. Indexing it returns a C-contiguous array, which may be a view."""

    values: Array  # [n_rows, n_input_columns], of one of STORED_DTYPES: the input rows
    layout: RowLayout
    transformed: Array | None = None  # float64[n_rows, n_columns], unless kernels can apply the transforms

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({name: realign_arrays(value) for name, value in state.items()})

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, selection: int | slice | Array) -> Array:
        if not isinstance(selection, slice) and np.ndim(selection) == 0:
            return self[np.array([selection])][0]
        if self.transformed is not None:
            return _select_rows(self.transformed, selection)
        values = _select_rows(self.values, selection)
        if self.layout.transforms:
            return apply_transforms(self.layout.transforms, values)
        return values.astype(self.layout.input_dtype, copy=False)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.layout.n_columns

    @property
    def size(self) -> int:
        return len(self) * self.shape[1]

    @property
    def dtype(self) -> np.dtype:
        return self.layout.dtype

    @cached_property
    def row_bytes(self) -> RowBytes:
        if self.transformed is not None:
            return RowBytes(data=self.transformed.view(np.uint8), decoder=make_decoder(self.transformed, ()))
        return RowBytes(
            data=self.values.view(np.uint8), decoder=make_decoder(self.values, self.layout.transforms)
        )

    def read_input_rows(self, row_indices: Array) -> Array:
        return self.values.take(row_indices, axis=0).astype(self.layout.input_dtype, copy=False)

    def make_table(self, row_indices: Array) -> Table:
        """Return a lazy table of some rows, from which `store_rows` recovers the input rows."""
        rows = GatheredRows(
            starts=[0],
            read=lambda _, indices: self.read_input_rows(indices),
            positions=row_indices,
            n_columns=self.values.shape[1],
            dtype=self.layout.input_dtype,
        )
        return self.layout.wrap_rows(rows)


class _NarrowDtypeError(Exception):
    """The dtype that suits the first rows cannot hold a later chunk."""

    def __init__(self, wider_dtype: np.dtype) -> None:
        self.wider_dtype = wider_dtype


def store_rows(
    table: Table,
    job: Job,
    consume_block: BlockConsumer | None = None,
    chunks: list[slice] | None = None,
    is_validated_by_consumer: bool = False,
) -> StoredRows:
    """Copy the input rows of `table`, and pass each of `chunks` to `consume_block` while it is cached."""
    table.check_dense_size()
    input_table, transforms = detach_transforms(table)
    shape = len(table), input_table.n_columns
    transformed = None if is_decodable(transforms) else table.allocate_matrix()
    if chunks is None:
        chunks = table.make_row_chunks()
        if table.is_contiguous_matrix() and len(table) * table.n_columns < _MIN_PARALLEL_VALUES:
            job = Job(1)

    def copy_rows(dtype: np.dtype) -> Array:
        values = allocate_aligned(shape, dtype)

        def copy_chunk(chunk: slice) -> None:
            if is_validated_by_consumer and not transforms:
                block = input_table.read_rows_unchecked(chunk)
            else:
                block = input_table.read_rows(chunk)
            if not copy_values(block, values[chunk]):
                raise _NarrowDtypeError(
                    find_narrowest_dtype(block, STORED_DTYPES[STORED_DTYPES.index(dtype) + 1])
                )
            if transforms and (consume_block or transformed is not None):
                with np.errstate(over="ignore", invalid="ignore"):
                    block = apply_transforms(transforms, block)
                max_magnitude = table.constraints.max_magnitude
                if not (is_validated_by_consumer or max(-block.min(), block.max()) <= max_magnitude):
                    table.read_rows(chunk)  # This raises an error that names the value.
            if transformed is not None:
                transformed[chunk] = block
            if consume_block:
                consume_block(block, chunk)

        job.run(copy_chunk, chunks)
        return values

    dtype = estimate_narrowest_dtype(input_table)
    while True:
        try:
            return StoredRows(copy_rows(dtype), RowLayout.from_table(table), transformed)
        except _NarrowDtypeError as error:
            dtype = error.wider_dtype


def estimate_narrowest_dtype(table: Table) -> np.dtype:
    """Return the narrowest dtype that holds the first rows of `table`, unless the table is tiny."""
    if len(table) * table.n_columns < _MIN_NARROWED_VALUES:
        return table.dtype
    n_rows = min(_N_SAMPLE_VALUES // table.n_columns + 1, len(table))
    return find_narrowest_dtype(table.read_rows_unchecked(slice(0, n_rows)))


def read_stored_values(reader: FieldReader, shape: tuple[int | None, ...], max_dtype: np.dtype) -> Array:
    """Return a validated array of one of `STORED_DTYPES` that `max_dtype` can hold."""
    values = reader.read_array(shape, *STORED_DTYPES[: STORED_DTYPES.index(max_dtype) + 1])
    if values.dtype == np.float16:  # NumPy compares these slowly, so test the bits of each sign.
        max_bits = np.array(np.finfo(np.float16).max).view(np.uint16).item()
        reader.check_condition(
            values.view(np.int16).max(initial=0) <= max_bits
            and values.view(np.uint16).max(initial=0) <= max_bits | 0x8000,
            "hold finite values",
        )
    elif values.dtype.kind == "f":
        reader.check_range(values, -MAX_SQUARABLE, MAX_SQUARABLE)
    return values


def _select_rows(matrix: Array, selection: int | slice | Array) -> Array:
    return matrix[selection] if isinstance(selection, slice) else matrix.take(selection, axis=0)
