"""Collection of the results of a radius search, whose size is not known in advance.

Each query of a batch gets a buffer of the same capacity. A query that overflows it is still counted in full,
and is then searched again with exactly the capacity that it needs. The counts of each batch determine the
size and the capacity of the next.
"""

import math
from collections.abc import Callable

import numpy as np

from fastneighbors.backends.base import RESULT_BYTES, RadiusResults
from fastneighbors.backends.common.sorting import sort_radius_results
from fastneighbors.core.arrays import Array
from fastneighbors.core.memory import check_memory_request, get_physical_memory
from fastneighbors.core.parallel.pool import Job

# Capacities are in matches per query. Unused capacity still takes time, because new memory is zeroed.
_MIN_CAPACITY = 64
_MAX_CAPACITY = 1 << 14
_INITIAL_CAPACITY = 1024
_ROWS_PER_INITIAL_MATCH = 16  # A larger index starts with one match of capacity per this many rows.
_INITIAL_BATCH_QUERIES = 4096
_MIN_BATCH_QUERIES = 1024  # A smaller batch has more capacity per query, but is searched less efficiently.
_BATCH_MATCHES = 1 << 20  # the target for the total capacity of a batch
_RETRY_MATCHES = 1 << 21  # the target for the total capacity of a group of queries that is searched again
_SPARE_MATCHES = 1 << 22  # the most that the output reserves for later batches
_RESERVE_FACTOR = 1.1  # the margin on the number of matches that the first batch predicts

_MIN_SAMPLED_QUERIES = 16
_QUERIES_PER_SAMPLED_QUERY = 256
_LOG_ODDS = 25  # A request that fits is rejected with a probability of about exp(-_LOG_ODDS).

MIN_BUFFER_BYTES_PER_QUERY = 12 * _MIN_CAPACITY  # A match is a float64 distance and an int32 position.

# Searches a selection of one batch's queries, given one capacity for all of them or one for each.
type BatchSearch = Callable[[Array | slice, Array | int, Job], RadiusResults]


def collect_matches(
    n_queries: int, max_batch_size: int, n_rows: int, prepare_batch: Callable[[slice], BatchSearch], job: Job
) -> tuple[Array, Array, Array]:
    """Return the distances and positions of all matches, sorted per query, and each query's offset."""
    distances = np.empty(0)
    positions = np.empty(0, np.int64)
    offsets = np.zeros(n_queries + 1, np.int64)
    batch = slice(0, 0)
    batch_size = _INITIAL_BATCH_QUERIES
    max_capacity = min(n_rows, max(_INITIAL_CAPACITY, n_rows // _ROWS_PER_INITIAL_MATCH), _MAX_CAPACITY)
    while batch.stop < n_queries:
        batch_size = min(batch_size, max(max_batch_size, 1), n_queries - batch.stop)
        batch = slice(batch.stop, batch.stop + batch_size)
        capacity = max(_MIN_CAPACITY, min(_BATCH_MATCHES // batch_size, max_capacity))
        search_batch = prepare_batch(batch)
        results = search_batch(slice(None), capacity, job)

        end_offsets = offsets[batch.start + 1 : batch.stop + 1]
        np.cumsum(results.counts, out=end_offsets)
        end_offsets += offsets[batch.start]
        n_matches = int(end_offsets[-1])
        check_match_memory(n_matches, batch.stop)
        if batch.start == 0:  # Growing an array is several times slower than allocating enough at once.
            n_predicted = int(_RESERVE_FACTOR * n_matches * (n_queries / batch.stop - 1))
            distances = np.empty(n_matches + min(n_predicted, _SPARE_MATCHES))
            positions = np.empty(len(distances), np.int64)
        if n_matches > len(positions) or batch.stop == n_queries:
            # Resizing in place is safe, because no view of these arrays outlives a batch.
            distances.resize(n_matches, refcheck=False)
            positions.resize(n_matches, refcheck=False)

        sort_radius_results(results, offsets[batch], distances, positions, job)
        for group in _group_overflowed_queries(results.counts, capacity):
            group_results = search_batch(group, results.counts[group], job.without_progress())
            sort_radius_results(group_results, offsets[batch][group], distances, positions, job)

        max_count = int(results.counts.max())
        max_capacity = max(max_capacity, min(2 * max_count, _MAX_CAPACITY))
        batch_size = max(_BATCH_MATCHES // max(max_count, _MIN_CAPACITY), _MIN_BATCH_QUERIES)
        del results  # The next batch can then reuse its memory.
    return distances, positions, offsets


def check_match_memory(n_matches: int, n_queries: int) -> None:
    """Raise `MemoryError` if `n_matches` results cannot fit in memory."""
    check_memory_request(
        RESULT_BYTES * n_matches,
        f"About {n_matches:,} rows within the radius of {n_queries:,} queries",
        "radius, or pass fewer queries per call",
    )


def check_estimated_matches(
    n_queries: int, max_batch_size: int, n_rows: int, count_matches: Callable[[Array], Array]
) -> None:
    """Reject a radius search whose results cannot fit in memory, from the counts of a random sample.

    `count_matches` takes increasing query indices. The sample doubles until the outcome is clear.
    """
    max_matches = get_physical_memory() // RESULT_BYTES
    if n_queries * n_rows <= max_matches:
        return
    order = np.random.default_rng(0).permutation(n_queries)
    n_sampled = 0
    n_matches = 0
    while n_sampled < n_queries:
        batch_size = max(min(max(n_sampled, _MIN_SAMPLED_QUERIES), max_batch_size), 1)
        batch = np.sort(order[n_sampled : n_sampled + batch_size])
        n_matches += int(count_matches(batch).sum())
        n_sampled += len(batch)
        estimate = n_matches * n_queries // n_sampled
        if estimate <= max_matches and n_sampled * _QUERIES_PER_SAMPLED_QUERY >= n_queries:
            return
        # A Chernoff bound, since each query's count is from 0 to n_rows.
        lower_bound = (n_matches - math.sqrt(2 * _LOG_ODDS * n_matches * n_rows)) * n_queries / n_sampled
        if max(lower_bound, n_matches) > max_matches:
            check_match_memory(estimate, n_queries)


def _group_overflowed_queries(counts: Array, capacity: int) -> list[Array]:
    """Return the queries with more than `capacity` matches, in groups of about `_RETRY_MATCHES` matches."""
    overflowed = np.flatnonzero(counts > capacity)
    if not len(overflowed):
        return []
    group_numbers = np.cumsum(counts[overflowed]) // _RETRY_MATCHES
    return np.split(overflowed, np.flatnonzero(np.diff(group_numbers)) + 1)
