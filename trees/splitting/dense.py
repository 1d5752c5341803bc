"""The default splitter, which finds the best of all thresholds on each column of a matrix of ranks.

It evaluates every candidate of a batch before it refines any. The bounds are then compared with the best edge
of the whole batch, which prunes most candidates entirely.
"""

from typing import NamedTuple

import numpy as np

from fastneighbors.core import simd
from fastneighbors.core.arrays import Array, allocate_aligned_zeros
from fastneighbors.core.jit.decorators import as_int, implements, inline
from trees.criteria.base import MAX_ORDERINGS
from trees.data.packed_ranks import PackedRanks, get_rank_field
from trees.splitting import node_search
from trees.splitting.binning import KEY_LANES, pad_keys
from trees.splitting.context import NodeLocation, SplitContext, get_padded_size, get_required_gain
from trees.splitting.monotonic import get_constraint
from trees.splitting.node_search import (
    NodeSearch,
    is_known_constant,
    mark_constant,
)
from trees.splitting.sort_keys import SplitKeys, compute_keys
from trees.splitting.threshold_search import WHOLE_NODE, Candidate, evaluate_bins, refine_bins
from trees.splitting.word_cache import NOT_CACHED, cache_node, get_cache_offset

DENSE_BATCH_COLUMNS = 16

_ROOT_BATCH_COLUMNS = 2  # Bounds the memory. Only nodes near the root need smaller batches because of it.
_PREFETCH_ROWS = 48
_MAX_CACHED_ROWS = 2048  # The rows of a smaller node are still in the cache from its parent's search.


class DenseSplitter(NamedTuple):
    ranks: PackedRanks  # Ranks, or codes in categorical columns.
    batch_ranks: Array  # int32: the node's ranks in the batch's columns, one padded column after another.
    max_gain_bounds: Array  # float64[max_batch_columns, slots per column]: the largest bound of each slot.


def allocate_dense_splitter(
    ranks: PackedRanks, max_batch_columns: int, slots_per_column: int
) -> DenseSplitter:
    n_rows = len(ranks.words)
    capacity = max(
        min(max_batch_columns, _ROOT_BATCH_COLUMNS) * get_padded_size(n_rows),
        max_batch_columns * get_padded_size(min(n_rows, _MAX_CACHED_ROWS)),
    )
    return DenseSplitter(
        ranks=ranks,
        batch_ranks=allocate_aligned_zeros((capacity,), np.int32),
        max_gain_bounds=np.empty((max_batch_columns, slots_per_column)),
    )


@implements(node_search.search_batch, DenseSplitter)
def _search_batch(
    splitter: DenseSplitter, search: NodeSearch, context: SplitContext, location: NodeLocation
) -> None:
    progress = search.progress[0]
    start = progress.batch_start
    max_bounds = splitter.max_gain_bounds
    slots_per_column = max_bounds.shape[1]
    rows = search.scratch.all_row_indices[: len(location.rows)]
    cache_node(search.word_cache, splitter.ranks.words, location)
    _load_batch(splitter, search, location, search.column_order[start : progress.n_sampled])

    for draw in range(start, progress.n_sampled):
        column = search.column_order[np.uint64(draw)]
        max_bounds[draw - start, 0] = -1.0
        max_bounds[draw - start, slots_per_column - 1] = -1.0
        variant = 0
        n_variants = as_int(not is_known_constant(search, location, column))
        while variant < n_variants:
            number = draw * MAX_ORDERINGS + variant
            candidate, n_variants = _make_candidate(splitter, search, context, location, number)
            # Variants after the second may reuse a slot: they order a few categories, and are never refined.
            column_slot = variant & (slots_per_column - 1)
            slot = (draw - start) * slots_per_column + column_slot
            last_bin, max_bound = evaluate_bins(context, search.scratch, slot, candidate, rows, WHOLE_NODE)
            max_bounds[draw - start, column_slot] = max_bound
            progress.has_varying_column |= last_bin > 0
            if not last_bin:
                mark_constant(search, location, column)
            variant += 1

    for draw in range(start, progress.n_sampled):
        for column_slot in range(slots_per_column):
            number = draw * MAX_ORDERINGS + column_slot
            if max_bounds[draw - start, column_slot] > get_required_gain(context, number):
                candidate, _ = _make_candidate(splitter, search, context, location, number)
                slot = (draw - start) * slots_per_column + column_slot
                refine_bins(context, search.scratch, slot, candidate)


@implements(node_search.compute_best_keys, DenseSplitter)
def _compute_best_keys(
    splitter: DenseSplitter, search: NodeSearch, context: SplitContext, location: NodeLocation, column: int
) -> tuple[Array, SplitKeys]:
    progress = search.progress[0]
    draw = context.best.candidate // MAX_ORDERINGS
    if draw < progress.batch_start:  # A later batch has overwritten the column's ranks.
        progress.batch_start = draw
        _load_batch(splitter, search, location, search.column_order[draw : draw + 1])
    ranks = splitter.batch_ranks[_get_batch_offset(search, location, draw) :]
    variant = context.best.candidate % MAX_ORDERINGS
    keys, missing_key, _ = compute_keys(search.columns, context, column, ranks, variant, search.keys)
    return ranks, SplitKeys(keys=keys, missing_key=missing_key, threshold=np.nan, requires_float64=False)


@inline
def _get_batch_offset(search: NodeSearch, location: NodeLocation, draw: int) -> int:
    """Return the start of the column of `draw` in `batch_ranks`."""
    return (draw - search.progress[0].batch_start) * get_padded_size(len(location.rows))


@inline
def _make_candidate(
    splitter: DenseSplitter, search: NodeSearch, context: SplitContext, location: NodeLocation, number: int
) -> tuple[Candidate, int]:
    """Return a candidate of the current batch, and the number of variants that its column has."""
    draw = number // MAX_ORDERINGS
    variant = number % MAX_ORDERINGS
    column = as_int(search.column_order[np.uint64(draw)])
    ranks = splitter.batch_ranks[_get_batch_offset(search, location, draw) :]
    keys, _, n_variants = compute_keys(search.columns, context, column, ranks, variant, search.keys)
    constraint = get_constraint(search.monotonic, location.branch, column)
    return Candidate(number=number, keys=keys, constraint=constraint), n_variants


@inline
def _load_batch(splitter: DenseSplitter, search: NodeSearch, location: NodeLocation, columns: Array) -> None:
    """Fill `batch_ranks` from `columns`, uint32, except for those that are known to be constant."""
    n_rows = len(location.rows)
    stride = get_padded_size(n_rows)
    cache_offset = get_cache_offset(search.word_cache, location)
    # Each chunk of rows is gathered for all the columns, while the next chunk is prefetched.
    chunk_size = n_rows if cache_offset != NOT_CACHED or n_rows <= _MAX_CACHED_ROWS else _PREFETCH_ROWS
    start = 0
    while start < n_rows:
        for index in range(len(columns)):
            if is_known_constant(search, location, as_int(columns[index])):
                continue
            word, shift, mask = get_rank_field(splitter.ranks, columns[index])
            out = splitter.batch_ranks[index * stride :]
            if cache_offset != NOT_CACHED:
                _unpack_ranks(search.word_cache.words[word], cache_offset, n_rows, shift, mask, out)
                continue
            rows = location.rows[start : start + chunk_size]
            next_rows = location.rows[start + chunk_size : start + 2 * chunk_size]
            _gather_ranks(splitter.ranks.words, rows, next_rows, word, shift, mask, out[start:])
            if not len(next_rows):
                pad_keys(out, n_rows)
        start += chunk_size


@inline
def _gather_ranks(
    words: Array, rows: Array, next_rows: Array, word: int, shift: int, mask: int, out: Array
) -> None:
    """Write one field of `words[rows, word]` to `out`, int32, and prefetch it for `next_rows`."""
    for i in range(len(next_rows)):
        simd.prefetch(words, (next_rows[i], word))
        out[i] = (words[rows[i], word] >> shift) & mask
    for i in range(len(next_rows), len(rows)):
        out[np.uint64(i)] = (words[rows[np.uint64(i)], word] >> shift) & mask


@inline
def _unpack_ranks(words: Array, start: int, n_rows: int, shift: int, mask: int, out: Array) -> None:
    """Write one field of `words[start : start + n_rows]`, int64 and padded, to `out`, int32, and pad it."""
    first_rank = np.int32((words[np.uint64(start)] >> shift) & mask)
    for offset in range(0, n_rows, KEY_LANES):
        ranks = simd.convert(simd.load(words, start + offset, KEY_LANES) >> shift, np.int32) & mask
        is_row = simd.lane_indices(np.int32, KEY_LANES) < n_rows - offset
        simd.store(out, offset, simd.where(is_row, ranks, first_rank))
