"""The splitter for tables that are mostly zero, which reads only the nonzero entries.

A column's negative entries form one range of `threshold_search`, and its positive entries form another. The
sums below the positive range are the node's sums minus the range's own. There are three cases:

- If the column has at most one zero in the node, all the rows are one range.
- If all the entries of one sign have the same key, the only split is between them and zero, and needs no
  range.
- Otherwise one zero row joins the range, so that the split next to zero is one of its edges.

Here a "position" is an index into the node's rows, and a "row" is an index into the training rows.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from fastneighbors.core import simd
from fastneighbors.core.algorithms.random import draw_uniform
from fastneighbors.core.algorithms.sorting import find_last_at_most
from fastneighbors.core.arrays import Array
from fastneighbors.core.jit.decorators import as_int, implements, inline
from trees.criteria.base import MAX_ORDERINGS
from trees.criteria.histogram import HISTOGRAM_LANES, REPLICATED, Histogram, get_channel_stride, sum_replicas
from trees.data.ranks import fill_ranks
from trees.model.nodes import interpolate_threshold, requires_float64
from trees.splitting import node_search
from trees.splitting.binning import pad_keys
from trees.splitting.context import MAX_LIMIT_CHANNELS, NodeLocation, SplitContext, build_histogram
from trees.splitting.monotonic import get_constraint
from trees.splitting.node_search import NodeSearch, is_known_constant, mark_constant
from trees.splitting.sort_keys import NO_MISSING_KEY, SplitKeys
from trees.splitting.threshold_search import Candidate, ThresholdScratch, evaluate_single_split, search_ranges

SPARSE_BATCH_COLUMNS = 48  # Most columns have no entry in a node, and are skipped together.

_MAX_WEIGHT_RATIO = 1e6  # Above it, zero rows of small weight could vanish in the rounding of a difference.
_MAX_SMALL_NODE_ROWS = 16
_ENTRIES_PER_BINARY_SEARCH = 16  # One binary search costs as much as scanning this many entries.
_VALUES_PER_CACHE_LINE = 8
_FIRST_RANGE = 1  # The bottom of the stack of ranges.

# The elements of `SparseSplitter.tag_range`.
_START = 0
_STOP = 1


class SparseEntries(NamedTuple):
    """The nonzero entries in CSC order, with the structure of the CSR form."""

    column_starts: Array  # int64[n_columns + 1]
    rows: Array  # uint32[n_entries], ascending within each column.
    ranks: Array  # int32[n_entries + 1], over all columns together. The extra entry is zero.
    values: Array  # float64[n_entries + 1]. The extra entry is zero.
    zero_rank: int  # The rank of zero, which is 1 if no entry is negative.
    row_starts: Array  # int64[n_rows + 1]: the start of each row in `columns`.
    columns: Array  # uint32[n_entries], in CSR order.


class SparseSplitter(NamedTuple):
    """Each node tags its rows with the next unused integers, so no array is cleared between nodes.

    A row is in the current node if its tag is at least the node's first tag, and the difference is its
    position.
    """

    entries: SparseEntries  # Shared by all threads.
    random_values: Array | None  # `entries.values` for random thresholds, or None for the best thresholds.
    row_tags: Array  # int64[n_rows]
    tag_range: Array  # int64[2]: the _START and _STOP of the current node's tags.
    column_tags: Array  # int64[n_columns]: the first tag of the last small node with an entry in the column.
    singleton_tags: (
        Array  # int64[n_rows]: by position, the first tag of the last node that split it off alone.
    )
    positions: Array  # uint32[n_rows]: the positions of a column's entries, and then of one zero.
    entry_indices: Array  # int64[n_rows + 1]: the entry of each of `positions`.
    keys: Array  # int32[n_rows]: by position, a column's keys. All `zero_rank` between columns.
    single_bin: (
        Array  # int32[n_rows], padded: the bins that put every row in bin 0 of a REPLICATED histogram.
    )
    node_sums: Array  # float64[n_channels]: the sums over the whole node.


def supports_sparse_search(matrix: csr_array, weights: Array | None) -> bool:
    """Return whether this splitter is exact for `matrix` with these sample weights."""
    if weights is not None and weights.max() > _MAX_WEIGHT_RATIO * weights[weights > 0].min():
        return False
    return not np.isnan(matrix.data).any()


def rank_entries(matrix: csr_array) -> SparseEntries:
    """Rank the entries of all columns together, which preserves the order within each column."""
    by_column = matrix.tocsc()
    values = np.pad(by_column.data, (0, 1))
    ranks = np.empty(len(values), np.int32)
    fill_ranks(values[None], ranks[None])
    return SparseEntries(
        column_starts=by_column.indptr.astype(np.int64),
        rows=by_column.indices.astype(np.uint32),
        ranks=ranks,
        values=values.astype(np.float64),
        zero_rank=int(ranks[-1]),
        row_starts=matrix.indptr.astype(np.int64),
        columns=matrix.indices.astype(np.uint32),
    )


def allocate_sparse_splitter(entries: SparseEntries, is_random: bool, n_channels: int) -> SparseSplitter:
    n_rows = len(entries.row_starts) - 1
    return SparseSplitter(
        entries=entries,
        random_values=entries.values if is_random else None,
        row_tags=np.full(n_rows, -1),
        tag_range=np.zeros(2, np.int64),
        column_tags=np.full(len(entries.column_starts) - 1, -1),
        singleton_tags=np.full(n_rows, -1),
        positions=np.empty(n_rows, np.uint32),
        entry_indices=np.empty(n_rows + 1, np.int64),
        keys=np.full(n_rows, entries.zero_rank, np.int32),
        single_bin=np.arange(n_rows + HISTOGRAM_LANES, dtype=np.int32) % HISTOGRAM_LANES,
        node_sums=np.empty(n_channels + MAX_LIMIT_CHANNELS),
    )


@implements(node_search.search_batch, SparseSplitter)
def _search_batch(
    splitter: SparseSplitter, search: NodeSearch, context: SplitContext, location: NodeLocation
) -> None:
    progress = search.progress[0]
    scratch = search.scratch
    keys = splitter.keys
    zero_rank = splitter.entries.zero_rank
    n_rows = len(location.rows)
    n_columns = len(search.column_order)
    # The rows of a small node have fewer entries than the columns that it samples.
    is_small = n_rows <= _MAX_SMALL_NODE_ROWS or n_rows * n_columns <= progress.n_requested * len(keys)
    if not progress.batch_start:
        _tag_node(splitter, location.rows, is_small)
        _sum_channels(splitter, context, scratch, scratch.all_row_indices[:n_rows], splitter.node_sums)

    columns = search.column_order[progress.batch_start : progress.n_sampled]
    pending_mask = _find_nonempty_columns(splitter, search, location, columns, is_small)
    _prefetch_columns(splitter.entries, splitter.random_values, columns, pending_mask)
    while pending_mask:
        draw = progress.batch_start + simd.count_trailing_zeros(pending_mask)
        pending_mask &= pending_mask - 1
        column = as_int(search.column_order[np.uint64(draw)])
        n_positions = _list_positions(splitter, location.rows, column, keys)
        if not n_positions:
            mark_constant(search, location, column)
            continue
        positions = splitter.positions[:n_positions]
        if n_positions == 2 and n_rows > 2 and search.monotonic is None:
            # All columns whose only entry is in this row give the same split, and the first one wins the tie.
            if splitter.singleton_tags[positions[0]] == splitter.tag_range[_START]:
                keys[positions[0]] = zero_rank
                continue
            splitter.singleton_tags[positions[0]] = splitter.tag_range[_START]
        if not progress.has_varying_column:
            for position in positions:
                progress.has_varying_column |= keys[position] != keys[positions[0]]
        _apply_random_threshold(
            splitter.random_values, splitter, location, n_columns + column, positions, keys
        )
        constraint = get_constraint(search.monotonic, location.branch, column)
        candidate = Candidate(number=draw * MAX_ORDERINGS, keys=keys, constraint=constraint)
        _search_column(splitter, context, scratch, candidate, positions)
        for position in positions:
            keys[position] = zero_rank


@implements(node_search.compute_best_keys, SparseSplitter)
def _compute_best_keys(
    splitter: SparseSplitter, search: NodeSearch, context: SplitContext, location: NodeLocation, column: int
) -> tuple[Array, SplitKeys]:
    keys = search.keys
    keys[: len(location.rows)] = splitter.entries.zero_rank
    positions = splitter.positions[: _list_positions(splitter, location.rows, column, keys)]
    threshold, needs_float64 = _apply_random_threshold(
        splitter.random_values, splitter, location, len(search.column_order) + column, positions, keys
    )
    pad_keys(keys, len(location.rows))
    return keys, SplitKeys(
        keys=keys, missing_key=NO_MISSING_KEY, threshold=threshold, requires_float64=needs_float64
    )


@inline
def _search_column(
    splitter: SparseSplitter,
    context: SplitContext,
    scratch: ThresholdScratch,
    candidate: Candidate,
    positions: Array,
) -> None:
    """Search one column, given the result of `_list_positions`."""
    zero_rank = splitter.entries.zero_rank
    lists_all_rows = len(positions) == len(context.weights)
    first_sign = -1 if zero_rank > 1 and not lists_all_rows else 1
    # The cases share one call of `search_ranges`, because each call inlines the whole threshold search.
    for sign in range(first_sign, 2, 2):
        if lists_all_rows:
            _stack_whole_node(scratch, len(positions))
        else:
            n_entries, min_distance, max_distance = _select_entries(splitter, scratch, positions, sign)
            if not n_entries:
                continue
            if min_distance == max_distance:
                split_key = zero_rank if sign > 0 else zero_rank - min_distance
                _evaluate_equal_entries(splitter, context, scratch, candidate, n_entries, sign, split_key)
                continue
            _stack_entries(splitter, context, scratch, n_entries, positions[len(positions) - 1], sign)
        search_ranges(context, scratch, candidate, _FIRST_RANGE)


@inline
def _stack_whole_node(scratch: ThresholdScratch, n_rows: int) -> None:
    """Make all the node's rows the first range."""
    for position in range(n_rows):
        scratch.stacked_rows[position] = position
    scratch.range_ends[_FIRST_RANGE] = n_rows
    scratch.initial_sums[_FIRST_RANGE][:] = 0.0


@inline
def _select_entries(
    splitter: SparseSplitter, scratch: ThresholdScratch, positions: Array, sign: int
) -> tuple[int, int, int]:
    """Write the positions whose values have `sign` to `scratch.stacked_rows`.

    Return their number, and the smallest and largest distances of their keys from `zero_rank`.
    """
    n_entries = 0
    min_distance = len(splitter.entries.ranks)
    max_distance = 0
    for position in positions:
        scratch.stacked_rows[np.uint64(n_entries)] = position
        distance = sign * (splitter.keys[position] - splitter.entries.zero_rank)
        n_entries += distance > 0
        min_distance = min(min_distance, simd.select_scalar(distance > 0, distance, min_distance))
        max_distance = max(max_distance, distance)
    return n_entries, min_distance, max_distance


@inline
def _evaluate_equal_entries(
    splitter: SparseSplitter,
    context: SplitContext,
    scratch: ThresholdScratch,
    candidate: Candidate,
    n_entries: int,
    sign: int,
    split_key: int,
) -> None:
    """Evaluate the split between the selected entries, which all have one key, and the other rows."""
    left_sums = scratch.initial_sums[_FIRST_RANGE]  # It is free, because no range is stacked.
    n_channels = _sum_channels(splitter, context, scratch, scratch.stacked_rows[:n_entries], left_sums)
    if sign > 0:
        _subtract_from_node(splitter, left_sums, n_channels)
    evaluate_single_split(context, scratch, candidate, left_sums, split_key)


@inline
def _stack_entries(
    splitter: SparseSplitter,
    context: SplitContext,
    scratch: ThresholdScratch,
    n_entries: int,
    zero_position: int,
    sign: int,
) -> None:
    """Make the selected entries and one zero row the first range."""
    scratch.stacked_rows[np.uint64(n_entries)] = zero_position
    scratch.range_ends[_FIRST_RANGE] = n_entries + 1
    initial_sums = scratch.initial_sums[_FIRST_RANGE]
    if sign > 0:
        positions = scratch.stacked_rows[: n_entries + 1]
        n_channels = _sum_channels(splitter, context, scratch, positions, initial_sums)
        _subtract_from_node(splitter, initial_sums, n_channels)
    else:
        initial_sums[:] = 0.0


@inline
def _subtract_from_node(splitter: SparseSplitter, sums: Array, n_channels: int) -> None:
    """Replace `sums` by the sums over the node's other rows."""
    for channel in range(n_channels):
        sums[channel] = max(splitter.node_sums[channel] - sums[channel], 0.0)


@inline
def _sum_channels(
    splitter: SparseSplitter, context: SplitContext, scratch: ThresholdScratch, positions: Array, out: Array
) -> int:
    """Write each channel's sum over `positions`, uint32, to `out`, and return the number of channels."""
    stride = get_channel_stride(HISTOGRAM_LANES - 1)
    histogram = Histogram(sums=scratch.histograms[0], stride=stride, layout=REPLICATED)
    n_channels = build_histogram(context, histogram, splitter.single_bin, positions)
    for channel in range(n_channels):
        out[channel] = sum_replicas(histogram, channel, 0)
    return n_channels


@inline
def _tag_node(splitter: SparseSplitter, rows: Array, is_small: bool) -> None:
    """Tag the rows of a new node. In a small node, also tag the columns in which they have entries."""
    entries = splitter.entries
    first_tag = splitter.tag_range[_STOP]
    splitter.tag_range[_START] = first_tag
    splitter.tag_range[_STOP] = first_tag + len(rows)
    for position in range(len(rows)):
        splitter.row_tags[rows[position]] = first_tag + position
    if is_small:
        for row in rows:
            for column in entries.columns[entries.row_starts[row] : entries.row_starts[row + 1]]:
                splitter.column_tags[column] = first_tag


@inline
def _find_nonempty_columns(
    splitter: SparseSplitter, search: NodeSearch, location: NodeLocation, columns: Array, is_small: bool
) -> int:
    """Return a bit mask of the `columns` that may have an entry in the node."""
    mask = 0
    for i in range(len(columns)):
        if is_small:
            is_empty = splitter.column_tags[columns[i]] != splitter.tag_range[_START]
        else:
            is_empty = is_known_constant(search, location, columns[i])
        mask |= as_int(not is_empty) << i
    return mask


@inline
def _prefetch_columns(entries: SparseEntries, values: Array | None, columns: Array, mask: int) -> None:
    """Prefetch the first entries, which are usually all the entries, of the `columns` in `mask`."""
    while mask:
        start = entries.column_starts[columns[np.uint64(simd.count_trailing_zeros(mask))]]
        mask &= mask - 1
        simd.prefetch(entries.rows, start)
        simd.prefetch(entries.ranks, start)
        if values is not None:
            simd.prefetch(values, start)
            simd.prefetch(values, start + _VALUES_PER_CACHE_LINE)


@inline
def _list_positions(splitter: SparseSplitter, rows: Array, column: int, keys: Array) -> int:
    """List the column's entries in the node, then one zero if there are both. Return the list's length.

    This fills `positions` and `entry_indices`, and sets the entries' `keys`, which must all be `zero_rank`.
    """
    n_entries = _list_entries(splitter, rows, column, keys)
    if n_entries == 0 or n_entries == len(rows):
        return n_entries
    zero_position = 0
    while keys[zero_position] != splitter.entries.zero_rank:
        zero_position += 1
    splitter.positions[n_entries] = zero_position
    splitter.entry_indices[n_entries] = len(splitter.entries.rows)
    return n_entries + 1


@inline
def _list_entries(splitter: SparseSplitter, rows: Array, column: int, keys: Array) -> int:
    entries = splitter.entries
    start = entries.column_starts[column]
    stop = entries.column_starts[column + 1]
    first_tag = splitter.tag_range[_START]
    n_entries = 0
    if stop - start > _ENTRIES_PER_BINARY_SEARCH * len(rows):
        for row in rows:
            entry = find_last_at_most(entries.rows, start, stop, row)
            splitter.entry_indices[np.uint64(n_entries)] = entry
            n_entries += entries.rows[np.uint64(entry)] == row
    else:
        for entry in range(start, stop):
            splitter.entry_indices[np.uint64(n_entries)] = entry
            n_entries += splitter.row_tags[entries.rows[np.uint64(entry)]] >= first_tag
    for i in range(n_entries):
        entry_index = np.uint64(splitter.entry_indices[i])
        splitter.positions[i] = splitter.row_tags[entries.rows[entry_index]] - first_tag
        keys[splitter.positions[i]] = entries.ranks[entry_index]
    return n_entries


@inline
def _apply_random_threshold(
    values: Array | None,
    splitter: SparseSplitter,
    location: NodeLocation,
    random_counter: int,
    positions: Array,
    keys: Array,
) -> tuple[float, bool]:
    """Draw a threshold, and reduce `keys` to one key for each side. The side of zero keeps `zero_rank`.

    Return the threshold and whether it requires float64. If `values` is None, only return NaN and False.
    """
    if values is None:
        return np.nan, False
    low = np.inf
    high = -np.inf
    for entry in splitter.entry_indices[: len(positions)]:
        low = min(low, values[np.uint64(entry)])
        high = max(high, values[np.uint64(entry)])
    threshold = interpolate_threshold(low, high, draw_uniform(location.seed, random_counter))
    needs_float64 = False
    for i, position in enumerate(positions):
        value = values[np.uint64(splitter.entry_indices[i])]
        keys[position] = splitter.entries.zero_rank + (value > threshold) - (threshold < 0)
        needs_float64 |= requires_float64(value, threshold)
    return threshold, needs_float64
