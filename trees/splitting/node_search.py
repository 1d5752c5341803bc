"""Samples a node's columns and passes them in batches to a splitter, whose interface this module declares.

Columns are sampled without replacement, by a partial Fisher-Yates shuffle. A "draw" is an index into that
sequence of columns.
"""

from typing import Any, NamedTuple

import numpy as np

from fastneighbors.core.algorithms.random import draw_integer
from fastneighbors.core.arrays import Array
from fastneighbors.core.jit.decorators import as_int, inline
from trees.criteria.base import MAX_ORDERINGS
from trees.splitting.context import NO_GAIN, NodeLocation, SplitContext, get_padded_size
from trees.splitting.monotonic import MonotonicState
from trees.splitting.sort_keys import NO_MISSING_KEY, ColumnState, SplitKeys
from trees.splitting.threshold_search import ThresholdScratch
from trees.splitting.word_cache import WordCache

type Splitter = tuple[Any, ...]  # A DenseSplitter, SingleThresholdSplitter or SparseSplitter.

SEARCH_PROGRESS = np.dtype(
    [
        ("n_requested", np.int64),  # The number of columns to sample, if one of them varies.
        ("n_sampled", np.int64),  # The number sampled so far. It is 0 between nodes.
        ("batch_start", np.int64),  # The current batch is the draws from this one up to `n_sampled`.
        ("has_varying_column", np.int64),  # Whether a sampled column is not constant in the node.
    ]
)


class NodeSearch(NamedTuple):
    """One thread's state for the split search. A field that is None adds nothing to the compiled code."""

    splitter: Splitter  # Its type selects the implementations of `search_batch` and `compute_best_keys`.
    columns: ColumnState  # The type of each column, and the keys of categories.
    monotonic: MonotonicState | None  # None without monotonic constraints.
    column_order: Array  # uint32[n_columns]: the column of each draw. It is 0, 1, 2, ... between nodes.
    swap_indices: Array  # uint32[n_columns]: the swap of each draw, with which the shuffle is undone.
    constant_ranges: Array  # uint32[n_columns, 2]: the last range of the sample in which it was constant.
    word_cache: WordCache  # Only a DenseSplitter fills it.
    progress: Array  # SEARCH_PROGRESS[1], from which an interrupted search resumes.
    best: Array  # BEST_SPLIT[1]
    keys: Array  # int32[n_rows], padded: scratch for the keys of one candidate.
    max_batch_columns: int  # The size of a batch in a small node.
    max_batch_keys: int  # The limit on a batch's columns times the node's padded size.
    scratch: ThresholdScratch  # Histograms and bins.


def search_batch(
    splitter: Splitter, search: NodeSearch, context: SplitContext, location: NodeLocation
) -> None:
    """Update `context.best` with the splits of the current batch, and set `has_varying_column`."""
    raise NotImplementedError


def compute_best_keys(
    splitter: Splitter, search: NodeSearch, context: SplitContext, location: NodeLocation, column: int
) -> tuple[Array, SplitKeys]:
    """Return the category codes and the keys of the node's rows for `context.best`, which splits `column`.

    The codes are int32, and are meaningful only for a low-cardinality column.
    """
    raise NotImplementedError


@inline
def search_node(
    search: NodeSearch, context: SplitContext, location: NodeLocation, max_features: int, key_budget: int
) -> bool:
    """Search `max_features` columns, and more while all sampled columns are constant.

    Return False after about `key_budget` keys, in which case the next call resumes. After True, call
    `finish_search`.
    """
    progress = search.progress[0]
    n_columns = len(search.column_order)
    n_rows = len(location.rows)
    batch_size = search.max_batch_columns
    if batch_size * get_padded_size(n_rows) > search.max_batch_keys:
        batch_size = search.max_batch_keys // get_padded_size(n_rows)
    if not progress.n_sampled:
        progress.n_requested = (
            max_features if n_rows > 2 else _count_columns_for_two_rows(search.monotonic, max_features)
        )
        progress.has_varying_column = False
        context.best.gain = NO_GAIN
        context.best.candidate = -1
    while progress.n_sampled < n_columns and (
        progress.n_sampled < progress.n_requested or not progress.has_varying_column
    ):
        if key_budget < 0:
            return False
        start = progress.n_sampled
        progress.batch_start = start
        progress.n_sampled += min(batch_size, max(progress.n_requested - start, 1), n_columns - start)
        for draw in range(start, progress.n_sampled):
            other = draw + draw_integer(location.seed, draw, n_columns - draw)
            search.swap_indices[np.uint64(draw)] = other
            column = _swap_columns(search.column_order, draw, other)
            # An uninformative column, such as an identifier, does not count toward `max_features`.
            progress.n_requested += search.columns.is_uninformative[column]
        search_batch(search.splitter, search, context, location)
        key_budget -= n_rows * (progress.n_sampled - start)
    return True


@inline
def finish_search(
    search: NodeSearch, context: SplitContext, location: NodeLocation
) -> tuple[int, Array, SplitKeys]:
    """Return the best column and the result of `compute_best_keys`, and reset `search` for the next node.

    If there is no valid split, the column is -1 and the other two values must not be read.
    """
    order = search.column_order
    progress = search.progress[0]
    column = -1
    codes = search.keys
    keys = SplitKeys(keys=search.keys, missing_key=NO_MISSING_KEY, threshold=np.nan, requires_float64=False)
    if context.best.candidate >= 0:
        column = as_int(order[context.best.candidate // MAX_ORDERINGS])
        codes, keys = compute_best_keys(search.splitter, search, context, location, column)
    if 8 * progress.n_sampled > len(order):  # Rewriting the array is faster than undoing this many swaps.
        for draw in range(len(order)):
            order[draw] = draw
    else:
        for draw in range(progress.n_sampled - 1, -1, -1):
            _swap_columns(order, draw, search.swap_indices[np.uint64(draw)])
    progress.n_sampled = 0
    return column, codes, keys


@inline
def is_known_constant(search: NodeSearch, location: NodeLocation, column: int) -> bool:
    """Return whether `column` is marked constant in this node or an ancestor."""
    # Of the nodes searched so far, only the ancestors have a range that contains this node's start.
    known_range = search.constant_ranges[np.uint64(column)]
    return bool((known_range[0] <= location.start) & (location.start < known_range[1]))


@inline
def mark_constant(search: NodeSearch, location: NodeLocation, column: int) -> None:
    known_range = search.constant_ranges[np.uint64(column)]
    known_range[0] = location.start
    known_range[1] = location.start + len(location.rows)


@inline
def _swap_columns(order: Array, draw: int, other: int) -> int:
    """Swap two elements of `order`, and return the column that is then at `draw`."""
    column = order[np.uint64(other)]
    order[np.uint64(other)] = order[np.uint64(draw)]
    order[np.uint64(draw)] = column
    return column


@inline
def _count_columns_for_two_rows(monotonic: MonotonicState | None, max_features: int) -> int:
    """Any column that separates two rows is optimal, unless a constraint can forbid its split."""
    if monotonic is None:
        return 1
    return max_features
