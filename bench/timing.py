"""Timing for tests that need several times, since pytest-benchmark measures only one per test."""

import timeit


def measure_seconds(function, n_rounds=3):
    """Return the shortest wall-clock time of `n_rounds` calls of `function`."""
    return min(timeit.repeat(function, repeat=n_rounds, number=1))
