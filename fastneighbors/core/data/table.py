"""`Table`, a lazily validated numeric view of the user's data that kernels read in chunks of rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from fastneighbors.core.arrays import Array, allocate_aligned, as_read_only, make_chunks
from fastneighbors.core.columns.encodings import (
    ALL_MISSING,
    CategoryEncoding,
    Encoding,
    NumberEncoding,
    NumberTextEncoding,
    TimeEncoding,
)
from fastneighbors.core.data.column_labels import Labels, canonicalize_labels
from fastneighbors.core.parallel.pool import Job

# Squares of larger values, summed over many rows or columns, would overflow float64.
MAX_SQUARABLE = 1e140
MAX_FINITE = float(np.finfo(np.float64).max)

# The largest fractions of nonzeros at which the sparse form is faster. A dense table must be converted first.
_MAX_SPARSE_INPUT_DENSITY = 0.1
_MAX_DENSE_INPUT_DENSITY = 0.06
_FLOAT64 = np.dtype(np.float64)
_VALUES_PER_CHUNK = 1 << 17  # A chunk of this size is converted and validated within the CPU cache.
_READ_SECONDS_PER_BYTE = 7e-11  # The time to validate or copy a contiguous matrix.

MAX_DENSE_VALUES = 2**29  # The largest size of a sparse matrix that is converted to a dense one.

type ChunkCallback = Callable[[Array, slice], None]


class InputConstraints(NamedTuple):
    """The input that a model accepts."""

    max_magnitude: float  # The largest valid absolute value.
    allows_any_column_type: bool  # Whether categories, times and missing values are valid.
    allows_sparse: bool  # Whether a sparse matrix is valid.


SQUARABLE_NUMBERS = InputConstraints(MAX_SQUARABLE, allows_any_column_type=False, allows_sparse=False)


class Schema(NamedTuple):
    """The columns of a model's training table."""

    n_columns: int  # The number of columns, with vector columns expanded.
    names: tuple[str, ...] | None  # The column labels if all are strings.
    encodings: tuple[Encoding, ...] | None = None  # None if every column holds plain numbers.
    keys: Labels | None = None  # The column labels if some are not strings.

    @classmethod
    def from_labels(
        cls, n_columns: int, labels: Sequence[Any], encodings: tuple[Encoding, ...] | None = None
    ) -> Schema:
        """Return a schema with the column `labels` of a data frame, which may be empty."""
        labels = canonicalize_labels(labels)
        if labels and all(isinstance(label, str) for label in labels):
            return cls(n_columns=n_columns, names=labels, encodings=encodings)
        return cls(n_columns=n_columns, names=None, encodings=encodings, keys=labels or None)

    @property
    def labels(self) -> Labels:
        """The labels with which the columns of a later table are matched."""
        return self.names or self.keys or ()

    def format_column_name(self, column: Any) -> str:
        """Return the label of `column`, or else its index, as text for an error message."""
        return repr(self.labels[column]) if self.labels else str(column)

    def is_numeric(self) -> bool:
        """Return whether no column holds categories or times."""
        return not self.encodings or all(isinstance(encoding, NumberEncoding) for encoding in self.encodings)

    def accepts_plain_numbers(self) -> bool:
        """Return whether a numeric matrix needs no encoding."""
        return not self.encodings or all(
            isinstance(encoding, NumberEncoding) and not isinstance(encoding, NumberTextEncoding)
            for encoding in self.encodings
        )

    def count_all_missing_columns(self) -> int:
        """Return the number of columns that have held only missing values."""
        return (self.encodings or ()).count(ALL_MISSING)

    def get_time_mask(self) -> Array:
        """Return bool[n_columns], true for each column of dates, times or durations."""
        if not self.encodings:
            return np.zeros(self.n_columns, bool)
        return np.array([isinstance(encoding, TimeEncoding) for encoding in self.encodings])

    def count_categories(self) -> Array:
        """Return int64[n_columns], the category count of each unordered categorical column, or 0."""
        n_nonzeros = np.zeros(self.n_columns, np.int64)
        for column, encoding in enumerate(self.encodings or ()):
            if isinstance(encoding, CategoryEncoding) and not encoding.is_ordered:
                n_nonzeros[column] = len(encoding.categories)
        return n_nonzeros


@dataclass
class Table:
    """A view of the user's data, which is never modified and is copied only on request.

    Values are validated against `constraints` as they are read. An invalid value raises a ValueError that
    gives its row and column.
    """

    parts: list[Any]  # 2-D numeric arrays to join horizontally, or one CSR matrix, or one `GatheredRows`.
    schema: Schema  # The columns before any transform.
    input_name: str  # The name of this input in error messages, such as "X".
    constraints: InputConstraints  # The values that reading accepts.
    dtype: np.dtype  # float32 if that holds every value exactly, and otherwise float64.
    transforms: tuple[Callable[[Array], Array], ...] = ()  # Applied in order to each chunk as it is read.
    transformed_width: int | None = None  # The number of columns after the transforms, if they change it.

    def __len__(self) -> int:
        return self.parts[0].shape[0]

    @property
    def n_columns(self) -> int:
        return self.transformed_width or self.schema.n_columns

    @property
    def is_sparse(self) -> bool:
        return type(self.parts[0]) is not np.ndarray and scipy.sparse.issparse(self.parts[0])

    def is_mostly_zero(self) -> bool:
        """Return whether the table has so many zeros that it is faster to process with `read_csr`."""
        n_elements = len(self) * self.n_columns
        if self.is_sparse:
            return self.parts[0].nnz <= _MAX_SPARSE_INPUT_DENSITY * n_elements
        n_nonzeros = accumulate(
            np.count_nonzero(self.read_rows(chunk) != 0) for chunk in self.make_row_chunks()
        )
        return all(n_nonzero <= _MAX_DENSE_INPUT_DENSITY * n_elements for n_nonzero in n_nonzeros)

    def with_transform(self, transform: Callable[[Array], Array], width: int | None = None) -> Table:
        """Return a float64 view that applies `transform`, which returns `width` columns, to each chunk."""
        transforms = (*self.transforms, transform)
        return Table(
            parts=self.parts,
            schema=self.schema,
            input_name=self.input_name,
            constraints=self.constraints,
            dtype=_FLOAT64,
            transforms=transforms,
            transformed_width=width or self.transformed_width,
        )

    def copy_rows(self, rows: Array) -> Table:
        """Return a table without labels or encodings that holds a validated copy of `rows`."""
        return wrap_rows(self.read_rows(rows))

    def select_rows(self, rows: Array) -> Table:
        """Return a validated copy of `rows` with the same schema. Errors give row indices in this table."""
        values = self.read_rows(rows) if len(rows) else np.empty((0, self.n_columns))
        return Table(
            parts=[values],
            schema=self.schema,
            input_name=self.input_name,
            constraints=self.constraints,
            dtype=self.dtype,
        )

    def read_rows(self, selection: slice | Array) -> Array:
        """Return validated, C-contiguous, read-only rows of `dtype`. They may share the user's memory."""
        block = self.read_rows_unchecked(selection)
        self._check_block(block, selection, len(self.transforms))
        return block

    def read_rows_unchecked(self, selection: slice | Array) -> Array:
        """Return the rows without validating the final values.

        The caller must have validated them before, or must detect invalid values and then call `read_rows` to
        raise the error.
        """
        if len(self.parts) == 1:
            block = self.parts[0][selection]
            block = block if isinstance(block, np.ndarray) else block.toarray()
        else:
            block = np.concatenate([part[selection].T for part in self.parts], dtype=self.dtype).T
        block = np.asarray(block, self.dtype, order="C")
        for n_transforms, transform in enumerate(self.transforms):
            self._check_block(block, selection, n_transforms)
            with np.errstate(over="ignore"):
                block = np.ascontiguousarray(transform(block))
        return as_read_only(block if block.flags.aligned else block.copy())

    def read_csr(self, selection: slice) -> scipy.sparse.csr_array:
        """Return a validated CSR copy of some rows, with sorted, unique indices and no stored zeros."""
        if not self.is_sparse:
            blocks = [_convert_to_csr(self.read_rows(chunk)) for chunk in self.make_row_chunks()]
            rows = scipy.sparse.vstack(blocks or [_convert_to_csr(np.empty((0, self.n_columns)))], "csr")
            return rows if selection == slice(None) else rows[selection]
        rows = scipy.sparse.csr_array(self.parts[0][selection], copy=True)
        rows.sum_duplicates()
        rows.eliminate_zeros()
        rows = rows.astype(self.dtype, copy=False)
        if (is_invalid := self._find_invalid_values(rows.data)).any():
            row = rows.tocoo().row[is_invalid.argmax()]
            self.read_rows(
                np.arange(len(self))[selection][[row]]
            )  # Raises an error with the row and the column.
        return rows

    def make_row_chunks(self, multiple: int = 1) -> list[slice]:
        """Return cache-sized row slices. The size of all but the last is divisible by `multiple`."""
        size = _VALUES_PER_CHUNK // max(self.n_columns, self.schema.n_columns)
        return make_chunks(len(self), max(size // multiple, 1) * multiple)

    def check_values(self, job: Job) -> float:
        """Validate every row, and return the largest absolute value."""
        magnitudes = [0.0]

        def check_chunk(chunk: slice) -> None:
            magnitudes.append(self._check_block(self.read_rows_unchecked(chunk), chunk, len(self.transforms)))

        self._run_on_chunks(check_chunk, job)
        return max(magnitudes)

    def copy_into(self, out: Array, job: Job, on_chunk: ChunkCallback | None = None) -> None:
        """Copy all rows to `out`. `on_chunk(out, chunk)` is called while each chunk is still in the cache."""

        def copy_chunk(chunk: slice) -> None:
            out[chunk] = self.read_rows(chunk)
            if on_chunk:
                on_chunk(out, chunk)

        self._run_on_chunks(copy_chunk, job)

    def allocate_matrix(self) -> Array:
        """Return an uninitialized, aligned matrix of the table's shape and dtype."""
        self.check_dense_size()
        return allocate_aligned((len(self), self.n_columns), self.dtype)

    def copy_matrix(self, job: Job, on_chunk: ChunkCallback | None = None) -> Array:
        """Return a writable, aligned copy of all rows. See `copy_into` for `on_chunk`."""
        out = self.allocate_matrix()
        self.copy_into(out, job, on_chunk)
        return out

    def read_matrix(self, job: Job) -> Array:
        """Return all rows as `read_rows` does, but on the threads of `job`."""
        if not self.is_contiguous_matrix():
            return as_read_only(self.copy_matrix(job))
        self.check_values(job)
        return as_read_only(self.parts[0])

    def check_dense_size(self) -> None:
        """Raise a ValueError if the table is sparse and is too large to convert to a dense matrix."""
        if self.is_sparse and len(self) * self.n_columns > MAX_DENSE_VALUES:
            raise ValueError(
                f"{self.input_name} is a sparse matrix of {len(self):,} x {self.n_columns:,}. This call "
                f"makes it dense, which is limited to {MAX_DENSE_VALUES:,} values. Use fewer rows or columns."
            )

    def _run_on_chunks(self, function: Callable[[slice], None], job: Job) -> None:
        if self.is_contiguous_matrix():
            job = Job(job.count_useful_threads(self.parts[0].nbytes * _READ_SECONDS_PER_BYTE))
        job.run(function, self.make_row_chunks())

    def is_contiguous_matrix(self) -> bool:
        """Return whether kernels can read the user's array directly, without a conversion."""
        first = self.parts[0]
        if len(self.parts) > 1 or self.transforms or not isinstance(first, np.ndarray):
            return False
        return first.dtype == self.dtype and first.flags.c_contiguous and first.flags.aligned

    def _find_invalid_values(self, values: Array) -> Array:
        magnitudes = np.abs(values, dtype=np.float64)
        limit = self.constraints.max_magnitude
        # NaN fails both comparisons, so only the second form rejects it.
        return magnitudes > limit if self.constraints.allows_any_column_type else ~(magnitudes <= limit)

    def _check_block(self, block: Array, selection: slice | Array, n_transforms: int) -> float:
        """Validate the rows `selection` after `n_transforms`, and return a bound on their magnitude."""
        limit = self.constraints.max_magnitude
        if (magnitude := _compute_max_magnitude(block)) <= limit:
            return magnitude
        if not (is_invalid := self._find_invalid_values(block)).any():
            return limit
        block_row, column = np.argwhere(is_invalid)[0]
        value = block[block_row, column]
        row = np.arange(len(self))[selection][block_row]
        name = self.schema.format_column_name(column) if block.shape[1] == self.schema.n_columns else column
        location = f"at row {row}, column {name}{' once scaled' if n_transforms else ''}"
        if np.isnan(value):
            raise ValueError(
                f"{self.input_name} has a missing value (NaN) {location}. Fill it in or drop the row."
            )
        if np.isinf(value):
            raise ValueError(f"{self.input_name} has an infinite value ({value}) {location}.")
        raise ValueError(
            f"{self.input_name} has {value:g} {location}, past the limit of {limit:g} in magnitude."
        )


def wrap_rows(rows: Any) -> Table:
    """Return a table of float32 or float64 rows that the library itself has produced."""
    return Table(
        parts=[rows],
        schema=Schema(n_columns=rows.shape[1], names=None),
        input_name="X",
        constraints=SQUARABLE_NUMBERS,
        dtype=rows.dtype,
    )


def _convert_to_csr(block: Array) -> scipy.sparse.csr_array:
    """Return a dense block as CSR. This is several times faster than SciPy's constructor."""
    flat_indices = np.flatnonzero(block != 0)
    width = block.shape[1]
    row_offsets = flat_indices.searchsorted(np.arange(len(block) + 1) * width)
    return scipy.sparse.csr_array(
        (block.take(flat_indices), (flat_indices % width).astype(np.int32), row_offsets.astype(np.int32)),
        block.shape,
    )


def _compute_max_magnitude(block: Array) -> float:
    """Return the largest absolute value, or NaN if `block` contains NaN."""
    return max(-float(block.min()), float(block.max()))
