"""Finds the best threshold of one candidate, by branch and bound over histograms.

A candidate is one column with one ordering of its values, which gives each row an integer key (`sort_keys`).

`evaluate_bins` bins some rows, computes the gain at every edge between bins, and bounds the gain inside each
bin. `refine_bins` pushes the ranges of bins whose bound exceeds the required gain onto a stack, and evaluates
each range again with finer bins, until every bin is pruned or holds one distinct key. The result is the split
that a full sort would find.

A range needs only its own rows: the rows with smaller keys are represented by their channel sums, from which
the range's prefix sums start. `rows` arguments are uint32 and index the node's rows.
"""

from typing import NamedTuple

import numpy as np

from fastneighbors.core import simd
from fastneighbors.core.algorithms.partition import MASK_LANES, append_set_bits, make_lane_mask
from fastneighbors.core.algorithms.sorting import RadixSortScratch, allocate_radix_scratch
from fastneighbors.core.arrays import Array, allocate_aligned_zeros
from fastneighbors.core.jit.decorators import as_int, inline
from fastneighbors.core.simd import Vector
from trees.criteria import AllocatedCriterion
from trees.criteria.base import compute_edge_gains, compute_gain_bounds
from trees.criteria.histogram import (
    BINNED,
    HISTOGRAM_LANES,
    PER_THRESHOLD,
    REPLICATED,
    Histogram,
    add_to_entries,
    broadcast_sum,
    compute_prefix_sums,
    convert_bins_to_masks,
    get_channel_stride,
    get_sum,
    merge_first_bin_replicas,
    merge_replicas,
    replicate_bins,
    replicate_first_bin,
)
from trees.splitting.binning import MAX_BINS, MAX_PAIRWISE_KEYS, assign_bins, find_max_key, pad_keys
from trees.splitting.context import (
    GAIN_TOLERANCE,
    MAX_LIMIT_CHANNELS,
    NO_GAIN,
    PADDING,
    ROUNDING_GAIN_PER_WEIGHT,
    SplitContext,
    apply_leaf_limits,
    build_histogram,
    count_channels,
    get_required_gain,
    get_tie_margin,
)
from trees.splitting.monotonic import MonotonicConstraint, apply_constraint, compute_middle_value

WHOLE_NODE = 0  # The index of the range that has all the node's rows. Stacked ranges count from 1.

# A range covers at most 3/4 of its parent's keys, which have 31 bits, and leaves at most one sibling stacked.
_MAX_RANGES = 80
# Up to these row counts, binning costs more than it saves. See `ThresholdScratch.sums_in_registers`.
_MAX_UNBINNED_ROWS = 8
_MAX_UNBINNED_ROWS_IN_REGISTERS = 16
_MIN_ROWS_PER_REPLICATED_BIN = 16
_FIRST_BIN_SAMPLE_ROWS = 32
_MAX_HISTOGRAM_SIZE = 1 << 17  # float64 values. With many channels, this reduces the number of bins.
_MAX_TOTAL_HISTOGRAM_SIZE = 1 << 21  # float64 values, over all slots


class ThresholdScratch(NamedTuple):
    """A slot keeps a candidate's histogram and bounds until it is refined. The last slot is for ranges."""

    histograms: Array  # float64[n_slots, histogram size]
    gain_bounds: Array  # float64[n_slots, max_bins]: an upper bound on the gain inside each bin.
    bins: Array  # int32[n_rows], padded: each row's bin in the latest evaluation.
    all_row_indices: Array  # uint32[n_rows]: 0, 1, 2, ...
    stacked_rows: Array  # uint32[n_rows]: the rows of the stacked ranges, one range after another.
    range_ends: Array  # int64[_MAX_RANGES]: the end of each range in `stacked_rows`. Entry 0 is 0.
    initial_sums: Array  # float64[_MAX_RANGES, n_channels]: the sums below each range. Row 0 is all 0.
    range_rows: Array  # uint32[n_rows]: the rows of the range that is being evaluated.
    range_keys: Array  # int32[n_rows], padded: their keys.
    max_bins: int  # The bin limit for an additive criterion.
    sums_in_registers: bool  # See `AllocatedCriterion`.
    sorter: RadixSortScratch | None  # Only for a sweep criterion, which needs one bin per distinct key.


class Candidate(NamedTuple):
    """One order of the node's rows."""

    number: int  # draw * MAX_ORDERINGS + variant. The lowest number wins a tie.
    keys: Array  # int32, padded: the key of each row.
    constraint: MonotonicConstraint | None  # None if the tree has no monotonic constraints.


def allocate_threshold_scratch(
    all_row_indices: Array, criterion: AllocatedCriterion, max_slots: int, use_sweep: bool
) -> ThresholdScratch:
    """Allocate slots for 2 to `max_slots` candidates, as the memory limit allows, and one for ranges."""
    n_rows = len(all_row_indices)
    n_channels = criterion.max_channels + MAX_LIMIT_CHANNELS
    max_bins = min(max((_MAX_HISTOGRAM_SIZE // n_channels) & -HISTOGRAM_LANES, MAX_PAIRWISE_KEYS), MAX_BINS)
    n_bins = n_rows if use_sweep else min(max_bins, max(n_rows, MAX_PAIRWISE_KEYS))
    histogram_size = n_channels * get_channel_stride(n_bins)
    n_slots = 1 + max(2, min(max_slots, _MAX_TOTAL_HISTOGRAM_SIZE // histogram_size))
    return ThresholdScratch(
        histograms=allocate_aligned_zeros((n_slots, histogram_size), np.float64),
        gain_bounds=allocate_aligned_zeros((n_slots, max_bins), np.float64),
        bins=allocate_aligned_zeros((n_rows + PADDING,), np.int32),
        all_row_indices=all_row_indices,
        stacked_rows=np.empty(n_rows, np.uint32),
        range_ends=np.zeros(_MAX_RANGES, np.int64),
        initial_sums=np.zeros((_MAX_RANGES, n_channels)),
        range_rows=np.empty(n_rows, np.uint32),
        range_keys=allocate_aligned_zeros((n_rows + PADDING,), np.int32),
        max_bins=max_bins,
        sums_in_registers=criterion.sums_in_registers,
        sorter=allocate_radix_scratch(n_rows) if use_sweep else None,
    )


@inline
def evaluate_bins(
    context: SplitContext,
    scratch: ThresholdScratch,
    slot: int,
    candidate: Candidate,
    rows: Array,
    range_index: int,
) -> tuple[int, float]:
    """Bin `rows`, whose keys are `candidate.keys`, and update the best split with the best edge.

    Return the last bin, which is 0 if the keys are constant, and the largest gain bound, which is -1 if there
    is nothing to refine.
    """
    n_rows = len(rows)
    bins = scratch.bins
    is_additive = scratch.sorter is None
    max_unbinned_rows = _MAX_UNBINNED_ROWS_IN_REGISTERS if scratch.sums_in_registers else _MAX_UNBINNED_ROWS
    if n_rows <= max_unbinned_rows and is_additive:
        return as_int(_evaluate_without_bins(context, scratch, slot, candidate, rows, range_index)), -1.0
    last_bin, is_coarse = assign_bins(candidate.keys, n_rows, scratch.max_bins, scratch.sorter, bins)
    if last_bin == 0:
        return 0, -1.0

    histogram = Histogram(sums=scratch.histograms[slot], stride=get_channel_stride(last_bin), layout=BINNED)
    # With few bins, or with one dominant bin, consecutive additions often hit one address and form a
    # store-to-load dependency chain. Such bins get HISTOGRAM_LANES independent accumulators.
    is_replicated = is_additive and last_bin < min(HISTOGRAM_LANES, n_rows // _MIN_ROWS_PER_REPLICATED_BIN)
    # With too few rows to repay the replicas, one vector accumulates the left child of every edge.
    is_per_threshold = scratch.sums_in_registers and last_bin < HISTOGRAM_LANES and not is_replicated
    is_first_replicated = is_additive and last_bin >= HISTOGRAM_LANES and _is_first_bin_dominant(bins, n_rows)
    # This is the same memory as `histogram`, into which the replicas are merged in place.
    accumulators = Histogram(
        sums=histogram.sums,
        stride=replicate_bins(bins, n_rows, last_bin) if is_replicated else histogram.stride,
        layout=REPLICATED if is_replicated else PER_THRESHOLD if is_per_threshold else BINNED,
    )
    if is_per_threshold:
        convert_bins_to_masks(bins, n_rows)
    if is_first_replicated:
        replicate_first_bin(bins, n_rows)
    n_channels = build_histogram(context, accumulators, bins, rows)
    if is_replicated:
        merge_replicas(accumulators, n_channels)
    if is_first_replicated:
        merge_first_bin_replicas(histogram, n_channels)
    if is_per_threshold:
        _add_initial_sums(scratch, histogram, n_channels, range_index)
    else:
        compute_prefix_sums(histogram, n_channels, scratch.initial_sums[range_index])

    gain, edge = _find_best_edge(context, candidate, histogram, last_bin)
    if edge >= 0:
        last_left_bin = edge
        if is_replicated:
            last_left_bin = HISTOGRAM_LANES * (edge + 1) - 1
        elif is_per_threshold:
            last_left_bin = (1 << edge) - 1
        split_key = find_max_key(candidate.keys, bins, n_rows, last_left_bin)
        _update_best_split(context, candidate, histogram, edge, gain, split_key)
    if not is_coarse:
        return last_bin, -1.0
    return last_bin, _fill_gain_bounds(context, histogram, last_bin, scratch.gain_bounds[slot])


@inline
def evaluate_single_split(
    context: SplitContext, scratch: ThresholdScratch, candidate: Candidate, left_sums: Array, split_key: int
) -> None:
    """Update the best split with the one whose left child has `left_sums`, float64[n_channels]."""
    slot = len(scratch.histograms) - 1
    histogram = Histogram(sums=scratch.histograms[slot], stride=get_channel_stride(0), layout=PER_THRESHOLD)
    for channel in range(count_channels(context)):
        broadcast_sum(histogram, channel, left_sums[channel])
    gain = simd.reduce_min(_compute_allowed_gains(context, candidate, histogram, 0))
    if gain > get_required_gain(context, candidate.number):
        _update_best_split(context, candidate, histogram, 0, gain, split_key)


@inline
def refine_bins(context: SplitContext, scratch: ThresholdScratch, slot: int, candidate: Candidate) -> None:
    """Search inside the bins of a candidate that has been evaluated on the whole node in `slot`."""
    rows = scratch.all_row_indices[: len(context.weights)]
    # Other candidates have overwritten `scratch.bins` since then.
    last_bin, _ = assign_bins(candidate.keys, len(rows), scratch.max_bins, scratch.sorter, scratch.bins)
    required_gain = get_required_gain(context, candidate.number)
    n_ranges = _push_ranges(context, scratch, slot, last_bin, rows, 0, required_gain)
    search_ranges(context, scratch, candidate, n_ranges)


@inline
def search_ranges(
    context: SplitContext, scratch: ThresholdScratch, candidate: Candidate, n_ranges: int
) -> None:
    """Evaluate the `n_ranges` stacked ranges and their subranges, depth first."""
    range_candidate = Candidate(
        number=candidate.number, keys=scratch.range_keys, constraint=candidate.constraint
    )
    slot = len(scratch.histograms) - 1
    while n_ranges:
        stacked_rows = scratch.stacked_rows[scratch.range_ends[n_ranges - 1] : scratch.range_ends[n_ranges]]
        rows = scratch.range_rows[: len(stacked_rows)]
        for i in range(len(rows)):
            row = stacked_rows[i]
            rows[i] = row
            scratch.range_keys[i] = candidate.keys[row]
        pad_keys(scratch.range_keys, len(rows))
        last_bin, max_bound = evaluate_bins(context, scratch, slot, range_candidate, rows, n_ranges)
        n_ranges -= 1
        required_gain = get_required_gain(context, candidate.number)
        if max_bound > required_gain:
            n_ranges = _push_ranges(context, scratch, slot, last_bin, rows, n_ranges, required_gain)


@inline
def _is_first_bin_dominant(bins: Array, n_rows: int) -> bool:
    """Estimate from the first rows whether bin 0 has half of them, as in a column that is mostly zero."""
    # Replicating bin 0 cut the time of a regression tree on 1,000,000 x 12 values, 85% of them zero, by 27%.
    if n_rows < _FIRST_BIN_SAMPLE_ROWS:
        return False
    n_in_first_bin = simd.count_set_bits(simd.to_bitmask(simd.load(bins, 0, _FIRST_BIN_SAMPLE_ROWS) == 0))
    return 2 * n_in_first_bin >= _FIRST_BIN_SAMPLE_ROWS


@inline
def _evaluate_without_bins(
    context: SplitContext,
    scratch: ThresholdScratch,
    slot: int,
    candidate: Candidate,
    rows: Array,
    range_index: int,
) -> bool:
    """Evaluate the split after each row's key, one per lane. Return whether the keys vary."""
    histogram = Histogram(sums=scratch.histograms[slot], stride=get_channel_stride(0), layout=PER_THRESHOLD)
    has_varying_keys = False
    for start in range(0, len(rows), HISTOGRAM_LANES):
        split_keys = simd.load(candidate.keys, start, HISTOGRAM_LANES)
        max_key = candidate.keys[0]
        for i in range(len(rows)):
            key = candidate.keys[i]
            scratch.bins[i] = simd.to_bitmask(split_keys < key)
            max_key = max(max_key, key)
        if not simd.to_bitmask(split_keys < max_key):
            continue
        has_varying_keys = True
        n_channels = build_histogram(context, histogram, scratch.bins, rows)
        _add_initial_sums(scratch, histogram, n_channels, range_index)
        gains = _compute_allowed_gains(context, candidate, histogram, 0)
        gains = simd.where(split_keys < max_key, gains, -1.0)
        is_sufficient = gains > get_required_gain(context, candidate.number)
        if simd.to_bitmask(is_sufficient):
            gain = simd.reduce_max(simd.where(is_sufficient, gains, -1.0))
            is_tied = is_sufficient & (gains >= gain - get_tie_margin(context, gain))
            split_key = simd.reduce_min(simd.where(is_tied, split_keys, max_key))
            lane = simd.count_trailing_zeros(simd.to_bitmask(split_keys == split_key))
            _update_best_split(context, candidate, histogram, lane, gain, as_int(split_key))
    return has_varying_keys


@inline
def _add_initial_sums(
    scratch: ThresholdScratch, histogram: Histogram, n_channels: int, range_index: int
) -> None:
    """Add the sums below a range to every entry of a PER_THRESHOLD histogram."""
    if range_index != WHOLE_NODE:
        for channel in range(n_channels):
            sums = simd.splat(scratch.initial_sums[range_index, channel], HISTOGRAM_LANES)
            add_to_entries(histogram, channel, sums)


@inline
def _update_best_split(
    context: SplitContext, candidate: Candidate, histogram: Histogram, edge: int, gain: float, split_key: int
) -> None:
    """Record a split that exceeds the required gain, unless it ties a lower key of its candidate."""
    best = context.best
    if (
        candidate.number != best.candidate
        or split_key < best.split_key
        or gain > get_required_gain(context, best.candidate + 1)
    ):
        best.gain = gain
        best.candidate = candidate.number
        best.split_key = split_key
        best.middle_value = compute_middle_value(candidate.constraint, context, histogram, edge)


@inline
def _compute_allowed_gains(
    context: SplitContext, candidate: Candidate, histogram: Histogram, first_bin: int
) -> Vector:
    gains = compute_edge_gains(context.criterion, context.node, histogram, first_bin)
    gains = apply_leaf_limits(context, histogram, first_bin, first_bin, gains)
    return apply_constraint(candidate.constraint, context, histogram, first_bin, gains)


@inline
def _find_best_edge(
    context: SplitContext, candidate: Candidate, histogram: Histogram, last_bin: int
) -> tuple[float, int]:
    """Return the best gain and the first edge that ties it. The edge is -1 if no gain is sufficient."""
    required_gains = best_gains = simd.splat(get_required_gain(context, candidate.number), HISTOGRAM_LANES)
    best_edges = simd.splat(np.inf, HISTOGRAM_LANES)
    rounding_gain = ROUNDING_GAIN_PER_WEIGHT * context.node.weight
    for first_bin in range(0, last_bin, HISTOGRAM_LANES):
        edges = simd.lane_indices(np.float64, HISTOGRAM_LANES) + first_bin
        gains = _compute_allowed_gains(context, candidate, histogram, first_bin)
        is_better = (gains > required_gains) & (edges < last_bin)
        required_gains = simd.where(is_better, gains * (1 + GAIN_TOLERANCE) + rounding_gain, required_gains)
        best_gains = simd.where(is_better, gains, best_gains)
        best_edges = simd.where(is_better, edges, best_edges)
    if not simd.to_bitmask(best_edges < np.inf):
        return NO_GAIN, -1
    gain = simd.reduce_max(best_gains)
    is_tied = best_gains >= gain - get_tie_margin(context, gain)
    return gain, int(simd.reduce_min(simd.where(is_tied, best_edges, np.inf)))


@inline
def _fill_gain_bounds(
    context: SplitContext, histogram: Histogram, last_bin: int, gain_bounds: Array
) -> float:
    """Write the bound of each bin to `gain_bounds`, float64[max_bins], and return the largest."""
    max_bounds = simd.splat(-1.0, HISTOGRAM_LANES)
    for first_bin in range(0, last_bin, HISTOGRAM_LANES):
        bins = simd.lane_indices(np.float64, HISTOGRAM_LANES) + first_bin
        bounds = compute_gain_bounds(context.criterion, context.node, histogram, first_bin)
        # The first and last bins each hold one distinct key, so they contain no split.
        bounds = simd.where((bins > 0.0) & (bins < last_bin), bounds, -1.0)
        bounds = apply_leaf_limits(context, histogram, first_bin - 1, first_bin, bounds)
        simd.store(gain_bounds, first_bin, bounds)
        max_bounds = simd.maximum(bounds, max_bounds)
    return simd.reduce_max(max_bounds)


@inline
def _trim_pruned_bins(gain_bounds: Array, start: int, stop: int, required_gain: float) -> tuple[int, int]:
    """Shrink [start, stop) until the bins at both of its ends have bounds above `required_gain`."""
    while start < stop and gain_bounds[np.uint64(start)] <= required_gain:
        start += 1
    while start < stop and gain_bounds[np.uint64(stop - 1)] <= required_gain:
        stop -= 1
    return start, stop


@inline
def _push_ranges(
    context: SplitContext,
    scratch: ThresholdScratch,
    slot: int,
    last_bin: int,
    rows: Array,
    n_ranges: int,
    required_gain: float,
) -> int:
    """Push the unpruned bins of `slot` onto the stack, and return the new number of ranges.

    They form one range, or two if they extend over more than a quarter of the bins. `scratch.bins` must hold
    the bins of `rows`.
    """
    histogram = Histogram(sums=scratch.histograms[slot], stride=get_channel_stride(last_bin), layout=BINNED)
    gain_bounds = scratch.gain_bounds[slot]
    start, stop = _trim_pruned_bins(gain_bounds, 0, last_bin, required_gain)
    width = stop - start if 4 * (stop - start) <= last_bin else (stop - start + 1) // 2
    while start < stop:
        first_bin, end_bin = _trim_pruned_bins(gain_bounds, start, min(start + width, stop), required_gain)
        start += width
        range_start = range_end = scratch.range_ends[n_ranges]
        for offset in range(0, len(rows), MASK_LANES):
            bins = simd.load(scratch.bins, offset, MASK_LANES)
            mask = simd.to_bitmask((bins >= first_bin) & (bins < end_bin)) & make_lane_mask(
                len(rows) - offset
            )
            range_end = append_set_bits(mask, offset, scratch.stacked_rows, range_end)
        if range_end - range_start > 1:
            stacked_rows = scratch.stacked_rows[range_start:range_end]
            for i in range(len(stacked_rows)):
                stacked_rows[i] = rows[stacked_rows[i]]
            n_ranges += 1
            scratch.range_ends[n_ranges] = range_end
            for channel in range(count_channels(context)):
                scratch.initial_sums[n_ranges, channel] = get_sum(histogram, channel, first_bin - 1)
    return n_ranges
