"""Histograms of a node's rows, with one channel for each sum that a criterion needs (one per class, say).

Channel c occupies `sums[c * stride : (c + 1) * stride]`. Its first `_BIN_OFFSET` entries precede bin 0. The
`layout` says what the other entries mean:

BINNED
    Entry b is the sum over the rows of bin b. After `compute_prefix_sums`, it is the sum over the left child
    of a split after bin b, and entry -1 is the sum over the node's rows that precede all the binned rows.
REPLICATED
    Each bin has HISTOGRAM_LANES consecutive accumulators, so that consecutive additions to one bin do not
    form a store-to-load dependency chain. `merge_replicas` converts it to BINNED.
PER_THRESHOLD
    Entry t is the sum over the left child of threshold t, for HISTOGRAM_LANES unrelated thresholds. A row's
    "bin" is a bit mask of the thresholds that send it right. No prefix sums are needed.

In this module, `bins` is int32, padded to whole vectors, and `rows` is uint32 and indexes the node's rows.
"""

from typing import NamedTuple

import numpy as np

from fastneighbors.core import simd
from fastneighbors.core.arrays import Array
from fastneighbors.core.jit.decorators import as_int, inline
from fastneighbors.core.simd import Vector

HISTOGRAM_LANES = 8  # float64 values per vector

BINNED = 0
REPLICATED = 1
PER_THRESHOLD = 2

_BIN_OFFSET = HISTOGRAM_LANES  # entries
_CHUNK_ROWS = 512


class Histogram(NamedTuple):
    """A view of scratch memory as a histogram."""

    sums: Array  # float64[at least n_channels * stride]
    stride: int  # Entries per channel, a multiple of HISTOGRAM_LANES.
    layout: int  # BINNED, REPLICATED or PER_THRESHOLD.


class RowChannels(NamedTuple):
    """The channel to which each row of the node contributes."""

    channels: Array  # uint32[n_outputs * (n_rows + HISTOGRAM_LANES)], one output after another.
    offsets: Array  # int32[_CHUNK_ROWS]: scratch for the histogram offsets of a chunk of rows.


def allocate_row_channels(n_rows: int, n_outputs: int) -> RowChannels:
    return RowChannels(
        channels=np.empty(n_outputs * (n_rows + HISTOGRAM_LANES), np.uint32),
        offsets=np.empty(_CHUNK_ROWS, np.int32),
    )


@inline
def get_channel_stride(last_bin: int) -> int:
    """Return the stride of a BINNED histogram whose bins are 0 to `last_bin`."""
    return _BIN_OFFSET + ((last_bin + HISTOGRAM_LANES) & -HISTOGRAM_LANES)


@inline
def clear_histogram(histogram: Histogram, n_channels: int) -> None:
    for offset in range(0, n_channels * histogram.stride, HISTOGRAM_LANES):
        simd.store(histogram.sums, offset, simd.splat(0.0, HISTOGRAM_LANES))


@inline
def select_left_lanes(right_mask: int, value: float) -> Vector:
    """Return `value` in the lanes of the thresholds that send a row left, and 0 in the others."""
    is_left = (right_mask & (1 << simd.lane_indices(np.int64, HISTOGRAM_LANES))) == 0
    return simd.where(is_left, simd.splat(value, HISTOGRAM_LANES), 0.0)


@inline
def add_to_entry(histogram: Histogram, channel: int, index: int, value: float) -> None:
    histogram.sums[np.uint64(channel * histogram.stride + _BIN_OFFSET + index)] += value


@inline
def add_to_entries(histogram: Histogram, channel: int, values: Vector) -> None:
    """Add `values` to the first HISTOGRAM_LANES entries of `channel`."""
    start = channel * histogram.stride + _BIN_OFFSET
    simd.store(histogram.sums, start, simd.load(histogram.sums, start, HISTOGRAM_LANES) + values)


@inline
def add_to_bin(histogram: Histogram, channel: int, bin_index: int, value: float) -> None:
    if histogram.layout == PER_THRESHOLD:
        add_to_entries(histogram, channel, select_left_lanes(bin_index, value))
    else:
        add_to_entry(histogram, channel, bin_index, value)


@inline
def add_rows_by_channel(
    histogram: Histogram, row_channels: RowChannels, bins: Array, rows: Array, values: Array
) -> None:
    """Add `values[rows[i]]`, float64[n_node_rows], to `bins[i]` in the channel of that row.

    If `rows` has all the rows of the node, it must be 0, 1, 2, ...
    """
    if histogram.layout == PER_THRESHOLD or len(rows) < len(values):
        for i in range(len(rows)):
            add_to_bin(histogram, as_int(row_channels.channels[rows[i]]), as_int(bins[i]), values[rows[i]])
        return
    # Computing a chunk's offsets with vector instructions first halves the time.
    for start in range(0, len(rows), _CHUNK_ROWS):
        chunk = values[start : start + _CHUNK_ROWS]
        for i in range(0, len(chunk), HISTOGRAM_LANES):
            channels = simd.convert(simd.load(row_channels.channels, start + i, HISTOGRAM_LANES), np.int32)
            offsets = channels * histogram.stride + simd.load(bins, start + i, HISTOGRAM_LANES)
            simd.store(row_channels.offsets, i, offsets)
        for i in range(len(chunk)):
            add_to_entry(histogram, 0, as_int(row_channels.offsets[i]), chunk[i])


@inline
def convert_bins_to_masks(bins: Array, n_rows: int) -> None:
    """Rewrite `bins`, with its padding, for a PER_THRESHOLD layout whose threshold t is the edge after bin t.

    Every bin must be less than HISTOGRAM_LANES.
    """
    for offset in range(0, n_rows + HISTOGRAM_LANES, HISTOGRAM_LANES):
        row_bins = simd.load(bins, offset, HISTOGRAM_LANES) & (HISTOGRAM_LANES - 1)  # Padding may be stale.
        simd.store(bins, offset, (1 << row_bins) - 1)


@inline
def replicate_bins(bins: Array, n_rows: int, last_bin: int) -> int:
    """Rewrite `bins`, with its padding, for the REPLICATED layout, and return that layout's stride.

    `last_bin` must be less than HISTOGRAM_LANES.
    """
    for offset in range(0, n_rows + HISTOGRAM_LANES, HISTOGRAM_LANES):
        first_replicas = simd.load(bins, offset, HISTOGRAM_LANES) * HISTOGRAM_LANES
        simd.store(bins, offset, first_replicas + simd.lane_indices(np.int32, HISTOGRAM_LANES))
    return _BIN_OFFSET + HISTOGRAM_LANES * (last_bin + 1)


@inline
def sum_replicas(replicated: Histogram, channel: int, bin_index: int) -> float:
    return simd.reduce_sum(load_sums(replicated, channel, HISTOGRAM_LANES * bin_index))


@inline
def merge_replicas(replicated: Histogram, n_channels: int) -> None:
    """Convert a REPLICATED histogram in place to a BINNED one with stride `get_channel_stride(0)`."""
    for channel in range(n_channels):
        sums = simd.splat(0.0, HISTOGRAM_LANES)
        for bin_index in range((replicated.stride - _BIN_OFFSET) // HISTOGRAM_LANES):
            total = sum_replicas(replicated, channel, bin_index)
            sums = simd.where(simd.lane_indices(np.int64, HISTOGRAM_LANES) == bin_index, total, sums)
        simd.store(replicated.sums, channel * get_channel_stride(0) + _BIN_OFFSET, sums)


@inline
def replicate_first_bin(bins: Array, n_rows: int) -> None:
    """Spread the rows of bin 0 over bins 0, -1, -2, ..., which are unused until `compute_prefix_sums`."""
    for offset in range(0, n_rows, HISTOGRAM_LANES):
        row_bins = simd.load(bins, offset, HISTOGRAM_LANES)
        replicas = 0 - simd.lane_indices(np.int32, HISTOGRAM_LANES)
        simd.store(bins, offset, simd.where(row_bins == 0, replicas, row_bins))


@inline
def merge_first_bin_replicas(histogram: Histogram, n_channels: int) -> None:
    for channel in range(n_channels):
        total = simd.reduce_sum(load_sums(histogram, channel, 1 - HISTOGRAM_LANES))
        histogram.sums[np.uint64(channel * histogram.stride + _BIN_OFFSET)] = total


@inline
def compute_prefix_sums(histogram: Histogram, n_channels: int, initial_sums: Array) -> None:
    """Replace the bins by their prefix sums, which start from `initial_sums`, float64[n_channels]."""
    for channel in range(n_channels):
        start = channel * histogram.stride
        carry = simd.splat(initial_sums[channel], HISTOGRAM_LANES)
        simd.store(histogram.sums, start, carry)
        for offset in range(start + _BIN_OFFSET, start + histogram.stride, HISTOGRAM_LANES):
            sums = simd.prefix_sum(simd.load(histogram.sums, offset, HISTOGRAM_LANES))
            simd.store(histogram.sums, offset, sums + carry)
            carry += simd.broadcast_last(sums)


@inline
def load_sums(histogram: Histogram, channel: int, first_bin: int) -> Vector:
    """Return the entries of HISTOGRAM_LANES bins. As prefix sums, they include the bins themselves."""
    return simd.load(histogram.sums, channel * histogram.stride + _BIN_OFFSET + first_bin, HISTOGRAM_LANES)


@inline
def broadcast_sum(histogram: Histogram, channel: int, total: float) -> None:
    """Set the first HISTOGRAM_LANES entries of `channel` to `total`."""
    simd.store(histogram.sums, channel * histogram.stride + _BIN_OFFSET, simd.splat(total, HISTOGRAM_LANES))


@inline
def get_sum(histogram: Histogram, channel: int, bin_index: int) -> float:
    """Return the entry of one bin. `bin_index` may be -1."""
    return histogram.sums[channel * histogram.stride + _BIN_OFFSET + bin_index]
