"""The splitter that tries one threshold per column.

The threshold is uniform over the column's range in the node (Geurts, Ernst and Wehenkel, "Extremely
randomized trees", 2006), or is the midpoint if no column has more than two distinct values.

One threshold needs no order among the rows, so this splitter reads values instead of ranks. Each column of a
batch has a lane, and sets that lane's bit in the mask of each row that goes right. One pass over the masks
then fills a PER_THRESHOLD histogram for the whole batch.
"""

from typing import NamedTuple

import numpy as np

from fastneighbors.core import simd
from fastneighbors.core.algorithms.random import draw_integer, draw_uniform
from fastneighbors.core.arrays import Array, allocate_aligned_zeros
from fastneighbors.core.jit.decorators import as_int, implements, inline
from trees.criteria.base import MAX_ORDERINGS, compute_edge_gains
from trees.criteria.histogram import (
    BINNED,
    HISTOGRAM_LANES,
    PER_THRESHOLD,
    Histogram,
    add_to_bin,
    clear_histogram,
    compute_prefix_sums,
    get_channel_stride,
    get_sum,
)
from trees.data.categorical import LOW_CARDINALITY, NUMERIC_WITH_MISSING
from trees.model.nodes import MISSING, interpolate_threshold, requires_float64
from trees.splitting import node_search
from trees.splitting.binning import pad_keys
from trees.splitting.context import (
    NodeLocation,
    SplitContext,
    apply_leaf_limits,
    build_histogram,
    get_padded_size,
    get_required_gain,
)
from trees.splitting.monotonic import apply_constraint, compute_middle_value, get_constraint
from trees.splitting.node_search import NodeSearch, is_known_constant, mark_constant
from trees.splitting.sort_keys import (
    NO_MISSING_KEY,
    SplitKeys,
    compute_category_keys,
    find_nonmissing_range,
    get_column_type,
)
from trees.splitting.threshold_search import WHOLE_NODE

SINGLE_THRESHOLD_BATCH_COLUMNS = HISTOGRAM_LANES

_ALL_LANES = (1 << HISTOGRAM_LANES) - 1
_MISSING_SHIFT = HISTOGRAM_LANES  # bits
_MAX_CACHED_ROWS = 256
_PREFETCH_ROWS = 64
_MIN_ROWS_PER_MASK = 4  # From this ratio on, it is faster to sum the rows with equal masks first.
_FLOAT32_EPSILON = 2.0**-23
_FLOAT32_MIN_SUBNORMAL = 2.0**-149
_FLOAT32_MAX_POWER_OF_TWO = 2.0**127

# The variants of a threshold.
_MISSING_RIGHT = 0
_MISSING_LEFT = 1
_ONLY_MISSING_RIGHT = 2
_N_VARIANTS = 3

_BEST_THRESHOLD = np.dtype(
    [
        ("threshold", np.float64),  # Infinite if only missing values go right.
        ("missing_key", np.int64),  # 0 for left, 1 for right, or NO_MISSING_KEY.
        ("has_close_value", bool),  # Whether a value is within float32 rounding of the threshold.
    ]
)


class SingleThresholdSplitter(NamedTuple):
    flat_matrix: Array  # float32 or float64[n_rows * n_columns]: the table in row-major order.
    n_columns: int  # The row stride of `flat_matrix`.
    category_codes: Array  # int32[n_columns, n_rows], defined only in categorical columns.
    is_random: bool  # Whether thresholds are random or midpoints.
    histogram_layout: int  # PER_THRESHOLD, or BINNED if a batch has one column, as a sweep criterion needs.
    values: Array  # [n_rows], padded: one numeric column's values in the node.
    category_keys: Array  # int32[n_rows], padded: one categorical column's keys in the node.
    batch_codes: Array  # int32: the node's category codes, one padded column per lane.
    side_masks: Array  # int32[n_rows], padded: a bit per lane for "above", then a bit per lane for "missing".
    thresholds: Array  # float64[HISTOGRAM_LANES]
    gains: Array  # float64[HISTOGRAM_LANES]
    best_threshold: Array  # _BEST_THRESHOLD[1], which supplements `SplitContext.best`.


class _BatchMasks(NamedTuple):
    """Bit masks with one bit per lane."""

    has_missing: int  # The column has both missing and other values in the node.
    has_close_value: int  # A float64 value is within float32 rounding of the threshold.


def allocate_single_threshold_splitter(
    matrix: Array, category_codes: Array, is_random: bool, max_batch_columns: int
) -> SingleThresholdSplitter:
    padded_size = get_padded_size(len(matrix))
    return SingleThresholdSplitter(
        flat_matrix=matrix.reshape(-1),
        n_columns=matrix.shape[1],
        category_codes=category_codes,
        is_random=is_random,
        histogram_layout=PER_THRESHOLD if max_batch_columns > 1 else BINNED,
        values=allocate_aligned_zeros((padded_size,), matrix.dtype),
        category_keys=allocate_aligned_zeros((padded_size,), np.int32),
        batch_codes=allocate_aligned_zeros((max_batch_columns * padded_size,), np.int32),
        side_masks=allocate_aligned_zeros((padded_size,), np.int32),
        thresholds=np.zeros(HISTOGRAM_LANES),
        gains=np.zeros(HISTOGRAM_LANES),
        best_threshold=np.zeros(1, _BEST_THRESHOLD),
    )


@implements(node_search.search_batch, SingleThresholdSplitter)
def _search_batch(
    splitter: SingleThresholdSplitter, search: NodeSearch, context: SplitContext, location: NodeLocation
) -> None:
    progress = search.progress[0]
    n_rows = len(location.rows)
    varying_lanes = missing_lanes = close_lanes = 0
    for lane in range(progress.n_sampled - progress.batch_start):
        column = as_int(search.column_order[np.uint64(progress.batch_start + lane)])
        if is_known_constant(search, location, column):
            continue
        column_type = get_column_type(search.columns, column)
        is_categorical = column_type > NUMERIC_WITH_MISSING
        if is_categorical:
            _gather_category_keys(splitter, search, context, location, column, lane)
            min_key, max_key, has_missing = find_nonmissing_range(splitter.category_keys, n_rows)
            low, high = float(min_key), float(max_key)
        else:
            can_be_missing = column_type == NUMERIC_WITH_MISSING
            low, high, has_missing = _gather_values(splitter, location.rows, column, can_be_missing)
        if low > high or (low == high and not has_missing):
            mark_constant(search, location, column)
            continue

        # The node's random stream has n_columns counters each for columns, thresholds and orderings.
        fraction = draw_uniform(location.seed, splitter.n_columns + column) if splitter.is_random else 0.5
        splitter.thresholds[lane] = interpolate_threshold(low, high, fraction)
        used_lanes = varying_lanes | missing_lanes
        if is_categorical:
            keys = splitter.category_keys
            _set_side_bits(splitter, keys, n_rows, lane, used_lanes, has_missing, float(MISSING))
        else:
            is_close = _set_side_bits(
                splitter, splitter.values, n_rows, lane, used_lanes, has_missing, -np.inf
            )
            close_lanes |= is_close << lane
        varying_lanes |= (low < high) << lane
        missing_lanes |= has_missing << lane

    progress.has_varying_column |= (varying_lanes | missing_lanes) != 0
    masks = _BatchMasks(has_missing=missing_lanes, has_close_value=close_lanes)
    for variant in range(_N_VARIANTS if missing_lanes else 1):
        if variant == _MISSING_RIGHT:
            lanes = varying_lanes
        elif variant == _MISSING_LEFT:
            lanes = varying_lanes & missing_lanes
        else:
            lanes = missing_lanes
        if lanes:
            _evaluate_variant(splitter, search, context, location, variant, lanes, masks)


@implements(node_search.compute_best_keys, SingleThresholdSplitter)
def _compute_best_keys(
    splitter: SingleThresholdSplitter,
    search: NodeSearch,
    context: SplitContext,
    location: NodeLocation,
    column: int,
) -> tuple[Array, SplitKeys]:
    best = splitter.best_threshold[0]
    codes = splitter.batch_codes
    needs_float64 = False
    if get_column_type(search.columns, column) == LOW_CARDINALITY:
        lane = context.best.candidate // MAX_ORDERINGS - search.progress[0].batch_start
        if lane < 0:  # A later batch has overwritten the column's codes.
            _gather_codes(splitter.category_codes, location.rows, column, codes)
        codes = codes[max(lane, 0) * get_padded_size(len(location.rows)) :]
    elif best.has_close_value:
        for row in location.rows:
            needs_float64 |= requires_float64(
                splitter.flat_matrix[row * splitter.n_columns + column], best.threshold
            )
    return codes, SplitKeys(
        keys=search.keys,
        missing_key=best.missing_key,
        threshold=best.threshold,
        requires_float64=needs_float64,
    )


@inline
def _gather_codes(category_codes: Array, rows: Array, column: int, out: Array) -> None:
    """Write `category_codes[column, rows]` to `out`, int32, and pad it."""
    codes = category_codes[column]
    for i in range(len(rows)):
        simd.prefetch(codes, rows[np.uint64(min(i + _PREFETCH_ROWS, len(rows) - 1))])
        out[i] = codes[rows[i]]
    pad_keys(out, len(rows))


@inline
def _gather_category_keys(
    splitter: SingleThresholdSplitter,
    search: NodeSearch,
    context: SplitContext,
    location: NodeLocation,
    column: int,
    lane: int,
) -> None:
    """Fill `splitter.category_keys` with the keys of one of the node's orderings, chosen at random."""
    codes = splitter.batch_codes[lane * get_padded_size(len(location.rows)) :]
    _gather_codes(splitter.category_codes, location.rows, column, codes)
    ordering = draw_integer(location.seed, 2 * splitter.n_columns + column, context.node.n_orderings)
    compute_category_keys(search.columns, context, column, codes, ordering, splitter.category_keys)


@inline
def _gather_values(
    splitter: SingleThresholdSplitter, rows: Array, column: int, can_be_missing: bool
) -> tuple[float, float, bool]:
    """Fill `splitter.values`. Return their minimum and maximum, ignoring NaN, and whether NaN occurs."""
    values = splitter.values
    source = splitter.flat_matrix[column:]
    stride = np.uint64(splitter.n_columns)
    n_prefetched = len(rows) - _PREFETCH_ROWS if len(rows) > _MAX_CACHED_ROWS else 0
    for i in range(n_prefetched):
        simd.prefetch(source, rows[np.uint64(i + _PREFETCH_ROWS)] * stride)
        values[i] = source[rows[i] * stride]
    for i in range(n_prefetched, len(rows)):
        values[np.uint64(i)] = source[rows[np.uint64(i)] * stride]
    simd.store(values, len(rows), simd.splat(values[0], HISTOGRAM_LANES))

    minima = simd.splat(np.inf, HISTOGRAM_LANES)
    maxima = simd.splat(-np.inf, HISTOGRAM_LANES)
    missing_mask = 0
    for offset in range(0, len(rows), HISTOGRAM_LANES):
        vector = simd.convert(simd.load(values, offset, HISTOGRAM_LANES), np.float64)
        minima = simd.minimum(vector, minima)
        maxima = simd.maximum(vector, maxima)
        if can_be_missing:
            missing_mask |= ~simd.to_bitmask(vector == vector) & _ALL_LANES
    return simd.reduce_min(minima), simd.reduce_max(maxima), missing_mask != 0


@inline
def _set_side_bits(
    splitter: SingleThresholdSplitter,
    values: Array,
    n_rows: int,
    lane: int,
    used_lanes: int,
    has_missing: bool,
    missing_limit: float,
) -> bool:
    """Set the bits of `lane` in `side_masks`. Return whether a float64 value is close to the threshold.

    `values` is `splitter.values` or `splitter.category_keys`. One that does not exceed `missing_limit` is
    missing. If `used_lanes` is 0, the masks of the previous batch are cleared.
    """
    threshold = splitter.thresholds[np.uint64(lane)]
    tolerance = np.inf
    if abs(threshold) < _FLOAT32_MAX_POWER_OF_TWO:
        tolerance = abs(threshold) * _FLOAT32_EPSILON + _FLOAT32_MIN_SUBNORMAL
    above_bit = simd.splat(np.int32(1 << lane), HISTOGRAM_LANES)
    missing_bit = simd.splat(np.int32(1 << (_MISSING_SHIFT + lane)), HISTOGRAM_LANES)
    close_mask = 0
    for offset in range(0, n_rows, HISTOGRAM_LANES):
        vector = simd.convert(simd.load(values, offset, HISTOGRAM_LANES), np.float64)
        masks = simd.load(splitter.side_masks, offset, HISTOGRAM_LANES) & -(used_lanes != 0)
        masks |= simd.where(vector > threshold, above_bit, 0)
        if has_missing:
            masks |= simd.where(vector > missing_limit, 0, missing_bit)
        simd.store(splitter.side_masks, offset, masks)
        if values.itemsize > 4:
            close_mask |= simd.to_bitmask(simd.absolute(vector - threshold) <= tolerance)
    return close_mask != 0


@inline
def _sum_left_children(
    splitter: SingleThresholdSplitter, search: NodeSearch, context: SplitContext, n_rows: int
) -> Histogram:
    """Return a histogram whose entry i is the left child of lane i, from the masks in `scratch.bins`."""
    scratch = search.scratch
    progress = search.progress[0]
    n_masks = 1 << (progress.n_sampled - progress.batch_start)
    layout = splitter.histogram_layout
    histogram = Histogram(sums=scratch.histograms[0], stride=get_channel_stride(1), layout=layout)
    by_mask = Histogram(sums=scratch.histograms[1], stride=get_channel_stride(n_masks - 1), layout=BINNED)
    group_by_mask = layout == PER_THRESHOLD and n_masks <= min(n_rows // _MIN_ROWS_PER_MASK, scratch.max_bins)
    rows = scratch.all_row_indices[:n_rows]
    n_channels = build_histogram(context, by_mask if group_by_mask else histogram, scratch.bins, rows)
    if group_by_mask:
        clear_histogram(histogram, n_channels)
        for mask in range(n_masks):
            for channel in range(n_channels):
                add_to_bin(histogram, channel, mask, get_sum(by_mask, channel, mask))
    elif layout == BINNED:  # The mask of a single lane is 0 or 1, which are two ordinary bins.
        compute_prefix_sums(histogram, n_channels, scratch.initial_sums[WHOLE_NODE])
    return histogram


@inline
def _evaluate_variant(
    splitter: SingleThresholdSplitter,
    search: NodeSearch,
    context: SplitContext,
    location: NodeLocation,
    variant: int,
    lanes: int,
    batch: _BatchMasks,
) -> None:
    """Evaluate `variant` in the bit mask `lanes`. A new best split writes 0/1 keys to `search.keys`."""
    right_masks = search.scratch.bins
    n_rows = len(location.rows)
    above_goes_right = _ALL_LANES * (variant != _ONLY_MISSING_RIGHT)
    missing_goes_right = batch.has_missing * (variant != _MISSING_LEFT)
    for offset in range(0, n_rows, HISTOGRAM_LANES):
        masks = simd.load(splitter.side_masks, offset, HISTOGRAM_LANES)
        masks = (masks & above_goes_right) | ((masks >> _MISSING_SHIFT) & missing_goes_right)
        simd.store(right_masks, offset, masks)
    histogram = _sum_left_children(splitter, search, context, n_rows)
    gains = compute_edge_gains(context.criterion, context.node, histogram, 0)
    gains = apply_leaf_limits(context, histogram, 0, 0, gains)

    best = context.best
    batch_start = search.progress[0].batch_start
    best_lane = -1
    while lanes:
        lane = simd.count_trailing_zeros(lanes)
        lanes &= lanes - 1
        draw = batch_start + lane
        constraint = get_constraint(search.monotonic, location.branch, search.column_order[draw])
        simd.store(splitter.gains, 0, apply_constraint(constraint, context, histogram, 0, gains))
        gain = splitter.gains[np.uint64(lane)]
        number = draw * MAX_ORDERINGS + variant
        if gain > get_required_gain(context, number):
            best.gain = gain
            best.candidate = number
            best.split_key = 0
            best.middle_value = compute_middle_value(constraint, context, histogram, lane)
            best_lane = lane
    if best_lane >= 0:
        has_missing = (batch.has_missing >> best_lane) & 1
        record = splitter.best_threshold[0]
        record.threshold = np.inf if variant == _ONLY_MISSING_RIGHT else splitter.thresholds[best_lane]
        record.missing_key = as_int(variant != _MISSING_LEFT) if has_missing else NO_MISSING_KEY
        record.has_close_value = (batch.has_close_value >> best_lane) & 1
        for offset in range(0, n_rows, HISTOGRAM_LANES):
            simd.store(
                search.keys, offset, (simd.load(right_masks, offset, HISTOGRAM_LANES) >> best_lane) & 1
            )
