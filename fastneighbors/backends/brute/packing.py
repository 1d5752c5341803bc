"""Quantization of the indexed rows, and their transposition into the panels of `PackedRows`.

`pack_rows` encodes rows that are already copied and deduplicated. `copy_and_pack_rows` copies, validates and
encodes a table in one pass, without deduplication. For a million rows of 16 columns, that halves the
build time.
"""

import math
from typing import Any

import numpy as np

from fastneighbors.backends.brute.quantization import (
    PANEL_ROWS,
    EncodingScratch,
    PackedRows,
    allocate_encoding_scratch,
    center_row,
    compute_row_bias,
    compute_row_scale,
    encode_row,
    fit_quantizer,
    make_quantizer,
)
from fastneighbors.backends.common.stored_rows import StoredRows, store_rows
from fastneighbors.core import simd
from fastneighbors.core.arrays import Array, allocate_aligned, as_read_only, make_balanced_chunks
from fastneighbors.core.data.table import MAX_SQUARABLE, Table
from fastneighbors.core.jit.decorators import inline, kernel
from fastneighbors.core.parallel.pool import Job, TaskGenerator
from fastneighbors.core.serialization.reader import FieldReader
from fastneighbors.metrics.distance import DistanceKernel
from fastneighbors.metrics.traits import get_traits

_VALUES_PER_TASK = 1 << 18  # A task copies and then encodes this many, which stay in the cache.
_ENCODE_SECONDS_PER_VALUE = 2.5e-9
_MAX_QUANTIZER_SCALE = 1e151  # `fit_quantizer` ignores magnitudes below MIN_RELIABLE_DISTANCE.
_TRANSPOSE_SIZE = 4  # Rows and words of one in-register transpose.
_ROWS_PER_CACHE_LINE = 16  # This many rows are encoded before a store, so panels are written in whole lines.
_PIPELINED_ROWS = 4  # The square root and the division for one row overlap with the loads of the next ones.


def pack_rows(
    distance_kernel: DistanceKernel, rows: StoredRows, first_ids: Array, next_duplicate: Array, job: Job
) -> PackedRows:
    """Encode row `first_ids[slot]` into each slot. An id of -1 leaves the slot empty."""
    packed_rows = _allocate_packed_rows(distance_kernel, rows, first_ids, next_duplicate)
    panels = np.arange(len(packed_rows.words))

    def pack_chunk(chunk: slice) -> TaskGenerator:
        block = rows[np.maximum(first_ids[chunk], 0)]
        _encode_panels(distance_kernel, block, panels[_get_panel_range(chunk)], packed_rows)
        yield (chunk.stop - chunk.start) / len(packed_rows.first_ids)

    job.run(pack_chunk, _make_panel_aligned_chunks(len(first_ids), rows.shape[1], job))
    return packed_rows


def copy_and_pack_rows(
    distance_kernel: DistanceKernel, table: Table, sample: Array, job: Job
) -> tuple[StoredRows, PackedRows]:
    """Return a copy of the rows and their packed form, with one slot per row. `sample` fits the quantizer.

    A panel holds consecutive rows. The panels are shuffled, for the reason given in `read_deduplicated_rows`.
    """
    n_rows = len(table)
    table.check_dense_size()
    # The i-th run of PANEL_ROWS rows goes to panel `panels[i]`.
    panels = np.random.default_rng(0).permutation(-(-n_rows // PANEL_ROWS))
    first_ids = panels.argsort().astype(np.int32)[:, None] * PANEL_ROWS + np.arange(
        PANEL_ROWS, dtype=np.int32
    )
    first_ids[panels[-1], (n_rows - 1) % PANEL_ROWS + 1 :] = -1
    packed_rows = _allocate_packed_rows(
        distance_kernel, sample, first_ids.ravel(), np.full(n_rows, -1, np.int32)
    )
    center_magnitude = np.abs(packed_rows.quantizer.center).max()

    def pack_block(block: Array, chunk: slice) -> None:
        sum_of_squares = _encode_panels(distance_kernel, block, panels[_get_panel_range(chunk)], packed_rows)
        # The sum bounds every value, so it usually replaces validation. NaN fails this test too.
        if not 2 * (center_magnitude + math.sqrt(sum_of_squares)) <= table.constraints.max_magnitude:
            table.read_rows(chunk)  # This raises if a value is invalid.
        job.advance_progress(len(block) / n_rows)

    if table.is_contiguous_matrix():
        chunks = _make_panel_aligned_chunks(n_rows, table.n_columns, job)
    else:  # Smaller chunks stay in the cache between conversion and encoding.
        chunks = table.make_row_chunks(PANEL_ROWS)
    return store_rows(table, job, pack_block, chunks, is_validated_by_consumer=True), packed_rows


def serialize_packed_rows(packed_rows: PackedRows) -> dict[str, Any]:
    """Return the codes and their quantizer. The caller stores which rows the slots hold."""
    return {
        "center": packed_rows.quantizer.center,
        "scale": packed_rows.quantizer.scale,
        "words": packed_rows.words,
        "biases": packed_rows.biases,
        "scales": packed_rows.scales,
    }


def deserialize_packed_rows(
    reader: FieldReader,
    distance_kernel: DistanceKernel,
    n_columns: int,
    first_ids: Array,
    next_duplicate: Array,
) -> PackedRows:
    """`first_ids` and `next_duplicate` must be valid. No value of a code can make a kernel unsafe."""
    n_panels, n_excess_slots = divmod(len(first_ids), PANEL_ROWS)
    reader.check_condition(not n_excess_slots, f"have a multiple of {PANEL_ROWS} slots")
    words_shape = n_panels, get_traits(distance_kernel).count_words(n_columns), PANEL_ROWS
    biases = reader["biases"].read_array(first_ids.shape, np.float32)
    scales = reader["scales"].read_array(first_ids.shape, np.float32)
    return PackedRows(
        quantizer=make_quantizer(
            center=reader["center"].read_floats((n_columns,), -MAX_SQUARABLE, MAX_SQUARABLE),
            scale=reader["scale"].read_float(1 / _MAX_QUANTIZER_SCALE, _MAX_QUANTIZER_SCALE),
        ),
        words=reader["words"].read_array(words_shape, np.int32),
        biases=reader["biases"].check_range(biases, -np.inf, np.inf),
        scales=reader["scales"].check_range(scales, 0, float(np.finfo(np.float32).max)),
        first_ids=first_ids,
        next_duplicate=next_duplicate,
    )


def _make_panel_aligned_chunks(n_rows: int, n_columns: int, job: Job) -> list[slice]:
    n_threads = job.count_useful_threads(n_rows * n_columns * _ENCODE_SECONDS_PER_VALUE)
    n_panels = -(-n_rows // PANEL_ROWS)
    chunks = make_balanced_chunks(n_panels, _VALUES_PER_TASK // (PANEL_ROWS * n_columns), n_threads)
    return [slice(chunk.start * PANEL_ROWS, chunk.stop * PANEL_ROWS) for chunk in chunks]


def _get_panel_range(row_range: slice) -> slice:
    return slice(row_range.start // PANEL_ROWS, -(-row_range.stop // PANEL_ROWS))


def _allocate_packed_rows(
    distance_kernel: DistanceKernel, sample: StoredRows | Array, first_ids: Array, next_duplicate: Array
) -> PackedRows:
    n_empty_slots = -len(first_ids) % PANEL_ROWS
    n_slots = len(first_ids) + n_empty_slots
    n_words = get_traits(distance_kernel).count_words(sample.shape[1])
    biases, scales = allocate_aligned((2, n_slots), np.float32)
    return PackedRows(
        quantizer=fit_quantizer(distance_kernel, sample),
        words=allocate_aligned((n_slots // PANEL_ROWS, n_words, PANEL_ROWS), np.int32),
        biases=biases,
        scales=scales,
        first_ids=np.concatenate([first_ids, np.full(n_empty_slots, -1, np.int32)]),
        next_duplicate=next_duplicate,
    )


def _encode_panels(
    distance_kernel: DistanceKernel, block: Array, panels: Array, packed_rows: PackedRows
) -> float:
    scratch = allocate_encoding_scratch(
        distance_kernel, block.shape[1], _PIPELINED_ROWS, _ROWS_PER_CACHE_LINE
    )
    scales, multipliers = np.empty((2, _PIPELINED_ROWS))
    data = as_read_only(block).view(np.uint8)
    return _fill_panels(
        distance_kernel, data, block.dtype == np.float32, panels, scratch, scales, multipliers, packed_rows
    )


@kernel
def _fill_panels(
    distance_kernel: DistanceKernel,
    data: Array,
    is_float32: bool,
    panels: Array,
    scratch: EncodingScratch,
    scales: Array,
    multipliers: Array,
    packed_rows: PackedRows,
) -> float:
    """Encode the slots of `panels`, int64[n], and return the sum of the squared norms of the centered rows.

    `data` and `is_float32` are as for `center_row`, with a row for each slot up to the last occupied one.
    `scales` and `multipliers` are float64[_PIPELINED_ROWS] scratch.
    """
    quantizer = packed_rows.quantizer
    first_ids = packed_rows.first_ids
    sum_of_squares = 0.0
    for position in range(0, len(panels) * PANEL_ROWS, _PIPELINED_ROWS):
        first_slot = _get_slot(panels, position)
        _prefetch_slots(packed_rows, _get_slot(panels, position + PANEL_ROWS))
        for offset in range(_PIPELINED_ROWS):
            row = min(position + offset, len(data) - 1)
            squared_norm = center_row(quantizer, data, is_float32, row, scratch.centered[offset])
            scales[offset], multipliers[offset] = compute_row_scale(distance_kernel, quantizer, squared_norm)
            sum_of_squares += squared_norm
        for offset in range(_PIPELINED_ROWS):
            slot = np.uint64(first_slot + offset)
            scratch_row = slot % np.uint64(_ROWS_PER_CACHE_LINE)
            if first_ids[slot] < 0:
                packed_rows.biases[slot] = np.inf
                packed_rows.scales[slot] = 0
                scratch.words[scratch_row] = 0
                continue
            scale = scales[offset]
            norm = encode_row(
                distance_kernel,
                quantizer,
                scratch.centered[offset],
                scale,
                multipliers[offset],
                scratch.codes[scratch_row],
            )
            packed_rows.biases[slot] = compute_row_bias(distance_kernel, quantizer, scale, norm)
            packed_rows.scales[slot] = scale
        if (first_slot + _PIPELINED_ROWS) % _ROWS_PER_CACHE_LINE == 0:
            first_lane = (first_slot % PANEL_ROWS) & -_ROWS_PER_CACHE_LINE
            _store_transposed(scratch.words, packed_rows.words[first_slot // PANEL_ROWS], first_lane)
    return sum_of_squares


@inline
def _get_slot(panels: Array, position: int) -> int:
    """Return the slot at `position` in the sequence `panels`. Past the end, the last panel repeats."""
    return panels[min(position // PANEL_ROWS, len(panels) - 1)] * PANEL_ROWS + position % PANEL_ROWS


@inline
def _prefetch_slots(packed_rows: PackedRows, first_slot: int) -> None:
    """Prefetch the entries of _PIPELINED_ROWS slots, and a proportional part of their panel."""
    simd.prefetch(packed_rows.first_ids, first_slot)
    simd.prefetch(packed_rows.biases, first_slot)
    simd.prefetch(packed_rows.scales, first_slot)
    panel_words = packed_rows.words[first_slot // PANEL_ROWS]
    for word in range(
        first_slot % PANEL_ROWS // _PIPELINED_ROWS, len(panel_words), PANEL_ROWS // _PIPELINED_ROWS
    ):
        simd.prefetch_row(panel_words, word)


@inline
def _store_transposed(row_words: Array, panel_words: Array, first_lane: int) -> None:
    """Copy `row_words`, [_ROWS_PER_CACHE_LINE, >= n_words], to `panel_words`, [n_words, PANEL_ROWS]."""
    n_vectorized = len(panel_words) & -_TRANSPOSE_SIZE
    for word in range(0, n_vectorized, _TRANSPOSE_SIZE):
        for row in range(0, _ROWS_PER_CACHE_LINE, _TRANSPOSE_SIZE):
            block = (
                simd.load(row_words, (row, word), _TRANSPOSE_SIZE),
                simd.load(row_words, (row + 1, word), _TRANSPOSE_SIZE),
                simd.load(row_words, (row + 2, word), _TRANSPOSE_SIZE),
                simd.load(row_words, (row + 3, word), _TRANSPOSE_SIZE),
            )
            for offset, vector in enumerate(simd.transpose(block)):
                simd.store(panel_words, (word + offset, first_lane + row), vector)
    for word in range(n_vectorized, len(panel_words)):
        for row in range(_ROWS_PER_CACHE_LINE):
            panel_words[word, np.uint64(first_lane + row)] = row_words[row, word]
