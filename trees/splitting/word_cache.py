"""A copy of the packed ranks of one subtree's rows, which is partitioned together with the sample.

Reading the shared matrix costs a random access for each row and column of each node. In this copy, each word
of a node's rows is contiguous, so a column is unpacked with vector loads. The price is that each split moves
every word, so rows with many words for each sampled column are not cached.
"""

from typing import NamedTuple

import numpy as np

from fastneighbors.core import simd
from fastneighbors.core.algorithms.partition import apply_swaps
from fastneighbors.core.arrays import Array
from fastneighbors.core.jit.decorators import inline
from trees.splitting.binning import KEY_LANES
from trees.splitting.context import NodeLocation

NOT_CACHED = -1

_MAX_CACHED_WORDS = 1 << 19  # 4 MB for each thread.
_MAX_WORDS_PER_SAMPLED_COLUMN = 3
_PREFETCH_ROWS = 16

# The elements of `WordCache.sample_range`.
_START = 0
_STOP = 1


class WordCache(NamedTuple):
    words: Array  # int64[n_words, capacity + KEY_LANES]: the words of the cached rows, transposed.
    sample_range: Array  # int64[2]: the _START and _STOP of those rows in the sample. Zero it for a new tree.


def allocate_word_cache(n_rows: int, n_words: int, max_features: int) -> WordCache:
    """Allocate a cache for a table of `n_rows` rows. Its capacity is 0 if it would not save time."""
    is_useful = 0 < n_words <= _MAX_WORDS_PER_SAMPLED_COLUMN * max_features
    capacity = min(n_rows, _MAX_CACHED_WORDS // n_words) if is_useful else 0
    return WordCache(
        words=np.empty((n_words * is_useful, capacity + KEY_LANES), np.int64),
        sample_range=np.zeros(2, np.int64),
    )


@inline
def get_cache_offset(cache: WordCache, location: NodeLocation) -> int:
    """Return the offset of the node's rows in `cache.words`, or NOT_CACHED."""
    offset = location.start - cache.sample_range[_START]
    is_cached = (offset >= 0) & (location.start + len(location.rows) <= cache.sample_range[_STOP])
    return offset if is_cached else NOT_CACHED


@inline
def cache_node(cache: WordCache, words: Array, location: NodeLocation) -> None:
    """Copy the node's rows of `words`, int64[n_rows, n_words], if they fit and are not cached yet."""
    rows = location.rows
    if get_cache_offset(cache, location) != NOT_CACHED or len(rows) + KEY_LANES > cache.words.shape[1]:
        return
    for i in range(len(rows)):
        simd.prefetch_row(words, rows[np.uint64(min(i + _PREFETCH_ROWS, len(rows) - 1))])
        for word in range(len(cache.words)):
            cache.words[word, i] = words[rows[i], word]
    cache.sample_range[_START] = location.start
    cache.sample_range[_STOP] = location.start + len(rows)


@inline
def swap_cached_rows(cache: WordCache, location: NodeLocation, swap_pairs: Array, n_swaps: int) -> None:
    """Apply the swaps that partition the node, if it is cached."""
    offset = get_cache_offset(cache, location)
    if offset != NOT_CACHED:
        for word in range(len(cache.words)):
            apply_swaps(cache.words[word][offset:], swap_pairs, n_swaps)
