"""Radix sort, heapsort and binary search for kernels, which cannot allocate and so cannot call NumPy's."""

from typing import NamedTuple

import numpy as np

from fastneighbors.core import simd
from fastneighbors.core.arrays import Array
from fastneighbors.core.jit.decorators import as_int, inline, noinline

_MAX_DIGIT_BITS = 11  # Keeps the digit counts in the L1 cache.
_FLOAT64_FRACTION_BITS = 52
_FLOAT64_EXPONENT_BIAS = 1023


class RadixSortScratch(NamedTuple):
    """The buffers of `argsort_by_radix`."""

    order: Array  # uint32[max_keys], which receives the result.
    previous_order: Array  # uint32[max_keys], the order before the current pass.
    digit_offsets: Array  # uint32[2**_MAX_DIGIT_BITS], the count and then the output offset of each digit.


def allocate_radix_scratch(max_keys: int) -> RadixSortScratch:
    """Return the buffers for sorting up to `max_keys` keys."""
    order, previous_order = np.empty((2, max_keys), np.uint32)
    digit_offsets = np.empty(1 << _MAX_DIGIT_BITS, np.uint32)
    return RadixSortScratch(order=order, previous_order=previous_order, digit_offsets=digit_offsets)


@noinline
def argsort_by_radix(scratch: RadixSortScratch, keys: Array, n_keys: int) -> None:
    """Write the stable argsort of `keys[:n_keys]` to `scratch.order`, by an LSD radix sort.

    `keys` is a 1-D integer array, and `n_keys` must be at least 1. Only the bits of the key range are sorted.
    """
    min_key = keys[0]
    max_key = keys[0]
    for index in range(n_keys):
        min_key = min(min_key, keys[index])
        max_key = max(max_key, keys[index])
        scratch.order[index] = index
    key_range = max_key - min_key
    digit_bits = min(_get_bit_length(n_keys), _MAX_DIGIT_BITS)
    digit_mask = (1 << digit_bits) - 1
    for shift in range(0, _get_bit_length(key_range), digit_bits):
        offsets = scratch.digit_offsets[: min(key_range >> shift, digit_mask) + 1]
        offsets[:] = 0
        for index in range(n_keys):
            offsets[np.uint64((keys[index] - min_key) >> shift & digit_mask)] += 1
            scratch.previous_order[index] = scratch.order[index]
        n_smaller = 0
        for bucket in range(len(offsets)):
            bucket_size = offsets[bucket]
            offsets[bucket] = n_smaller
            n_smaller += bucket_size
        for rank in range(n_keys):
            key_index = scratch.previous_order[rank]
            digit = np.uint64((keys[key_index] - min_key) >> shift & digit_mask)
            scratch.order[offsets[digit]] = key_index
            offsets[digit] += 1


@inline
def _get_bit_length(number: int) -> int:
    """Return the bit length of a non-negative integer, from the exponent of `2 * number + 1` as a float."""
    biased_exponent = as_int(np.float64(2 * number + 1).view(np.int64) >> _FLOAT64_FRACTION_BITS)
    return biased_exponent - _FLOAT64_EXPONENT_BIAS


@inline
def argsort_by_heap(values: Array, order: Array) -> None:
    """Write the argsort of `values[: len(order)]` to the integer array `order`, by an unstable heapsort."""
    size = len(order)
    for index in range(size):
        order[index] = index
    # One loop runs both phases. While `iteration >= size` it builds the heap, and then it extracts maxima.
    for iteration in range(size + size // 2 - 1, 0, -1):
        parent = max(iteration - size, 0)
        heap_size = min(iteration, size)
        if heap_size < size:
            order[0], order[heap_size] = order[heap_size], order[0]
        item = order[parent]
        while 2 * parent + 1 < heap_size:
            child = 2 * parent + 1
            child += child + 1 < heap_size and values[order[child + 1]] > values[order[child]]
            if values[order[child]] <= values[item]:
                break
            order[parent] = order[child]
            parent = child
        order[parent] = item


@inline
def find_last_at_most(items: Array, start: int, stop: int, value: int) -> int:
    """Return the last index in the sorted `items[start:stop]` whose item is `<= value`, or else `start`.

    The binary search uses conditional moves, since its branches would be unpredictable.
    """
    size = stop - start
    while size > 1:
        middle = start + (size >> 1)
        start = simd.select_scalar(items[np.uint64(middle)] <= value, middle, start)
        size -= size >> 1
    return start
