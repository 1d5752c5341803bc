"""Sorting of candidates by (distance, id): a bucket sort on the distance, finished by a Shell sort."""

import numpy as np

from fastneighbors.backends.base import RadiusResults
from fastneighbors.core.arrays import Array, make_balanced_chunks
from fastneighbors.core.jit.decorators import as_int, inline, kernel
from fastneighbors.core.parallel.pool import Job

_MAX_INSERTION_SORT_SIZE = 24  # If no bucket is larger, one pass of insertion sort is fast enough.
_SHELL_STRIDE_RATIO = 2.25
# In high dimensions, most candidates are near the largest distance, so one bucket per candidate is too few.
_BUCKETS_PER_CANDIDATE = 3
_MAX_EXTRA_BUCKETS = 4096  # Beyond one per candidate. More would not stay in the cache.
_RESULTS_PER_TASK = 1 << 17
_SORT_SECONDS_PER_RESULT = 1e-8


@inline
def is_ordered_before(distance: float, row_id: int, other_distance: float, other_id: int) -> bool:
    """Return `(distance, row_id) < (other_distance, other_id)`, without a branch."""
    return (distance < other_distance) | ((distance == other_distance) & (row_id < other_id))


@inline
def fill_histogram(distances: Array, counts: Array) -> tuple[float, float]:
    """Count `distances`, float64[n >= 1], in `counts`, int32[n_buckets], with buckets of equal width.

    Return the `min_distance` and `scale` arguments of `get_bucket`.
    """
    min_distance = max_distance = distances[0]
    for distance in distances:
        min_distance = distance if distance < min_distance else min_distance
        max_distance = distance if distance > max_distance else max_distance
    scale = min((len(counts) - 1) / (max_distance - min_distance), 1e300)
    counts[:] = 0
    for distance in distances:
        counts[get_bucket(distance, min_distance, scale)] += 1
    return min_distance, scale


@inline
def get_bucket(distance: float, min_distance: float, scale: float) -> np.uint64:
    """Return the index of the bucket that `fill_histogram` counted `distance` in."""
    position = (distance - min_distance) * scale  # It can be NaN if a distance is infinite.
    return np.uint64(as_int(position if position > 0 else 0.0))


@inline
def sort_candidates(
    distances: Array, ids: Array, out_distances: Array, out_ids: Array, buckets: Array
) -> None:
    """Write the candidates to `out_distances` and `out_ids` in sorted order.

    `distances` is float64[n]. The other arrays have at least n entries, and `buckets` is int32 scratch.
    """
    count = len(distances)
    if not count:
        return
    buckets = buckets[: min(_BUCKETS_PER_CANDIDATE * count, count + _MAX_EXTRA_BUCKETS)]
    min_distance, scale = fill_histogram(distances, buckets)
    offset = 0
    max_bucket_size = 0
    for bucket in range(len(buckets)):  # Turn the counts into offsets.
        size = as_int(buckets[bucket])
        buckets[bucket] = offset
        offset += size
        max_bucket_size = max(max_bucket_size, size)
    for index in range(count):
        target_bucket = get_bucket(distances[index], min_distance, scale)
        out_index = np.uint64(buckets[target_bucket])
        out_distances[out_index] = distances[index]
        out_ids[out_index] = ids[index]
        buckets[target_bucket] += 1
    # Only the order within buckets remains. A Shell sort keeps large buckets from taking quadratic time.
    stride = int(max_bucket_size / _SHELL_STRIDE_RATIO) if max_bucket_size > _MAX_INSERTION_SORT_SIZE else 1
    while stride:
        sort_by_insertion(out_distances, out_ids, count, stride)
        stride = max(int(stride / _SHELL_STRIDE_RATIO), 1) if stride > 1 else 0


@inline
def sort_by_insertion(distances: Array, ids: Array, count: int, stride: int) -> None:
    """Sort the subsequences with this `stride` among the first `count` candidates, in place."""
    offset = np.uint64(stride)
    for source_index in range(stride, count):
        index = np.uint64(source_index)
        distance = distances[index]
        row_id = ids[index]
        while index >= offset and is_ordered_before(
            distance, row_id, distances[index - offset], ids[index - offset]
        ):
            distances[index] = distances[index - offset]
            ids[index] = ids[index - offset]
            index -= offset
        distances[index] = distance
        ids[index] = row_id


def sort_radius_results(
    results: RadiusResults, out_starts: Array, out_distances: Array, out_ids: Array, job: Job
) -> None:
    """Write each query's sorted results to `out_distances` and `out_ids`, from its entry in `out_starts` on.

    A query is skipped if `results` did not have the capacity for all its results.
    """

    def sort_chunk(chunk: slice) -> None:
        buckets = np.empty(results.counts[chunk].max() + _MAX_EXTRA_BUCKETS, np.int32)
        _sort_query_results(results, chunk.start, chunk.stop, out_starts, buckets, out_distances, out_ids)

    n_queries = len(out_starts)
    n_results = int(results.counts.sum())
    n_threads = job.count_useful_threads(n_results * _SORT_SECONDS_PER_RESULT)
    job.run(
        sort_chunk,
        make_balanced_chunks(n_queries, n_queries * _RESULTS_PER_TASK // (n_results + 1), n_threads),
    )


@kernel
def _sort_query_results(
    results: RadiusResults,
    first_query: int,
    stop_query: int,
    out_starts: Array,
    buckets: Array,
    out_distances: Array,
    out_ids: Array,
) -> None:
    """Sort the results of a range of queries.

    `out_starts` is int64[n_queries], `buckets` is int32[>= the largest count], and `out_distances` and
    `out_ids` are float64 and int64[n_results].
    """
    for query_index in range(first_query, stop_query):
        start = results.starts[query_index]
        stop = start + results.counts[query_index]
        out_start = out_starts[query_index]
        if stop <= results.stops[query_index]:
            sort_candidates(
                results.distances[start:stop],
                results.ids[start:stop],
                out_distances[out_start:],
                out_ids[out_start:],
                buckets,
            )
