"""`compare_backends` excludes compilation from its times, on a simulated clock."""

from types import SimpleNamespace

import numpy as np

from fastneighbors import compare_backends, comparison
from fastneighbors.core.jit import compile_guard
from fastneighbors.index.dense_index import DenseIndex


def test_build_time_excludes_kernels_that_only_large_inputs_compile(monkeypatch):
    clock = SimpleNamespace(now=0.0)

    def advance_clock(seconds):
        clock.now += seconds

    def read_clock():
        advance_clock(1e-6)
        return clock.now

    compile_durations = [50]

    def build_index(rows, backend="auto", **options):
        if backend == "brute" and len(rows) > comparison._WARM_UP_ROWS:
            advance_clock(2)
            if compile_durations:
                compile_guard.run_compiler(lambda: advance_clock(compile_durations.pop()))
        return DenseIndex.from_table(rows, backend=backend, **options)

    for module in (comparison, compile_guard):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=read_clock))
    monkeypatch.setattr(comparison, "DenseIndex", SimpleNamespace(from_table=build_index))
    rows = np.random.default_rng(0).standard_normal((1000, 8))
    (result,) = compare_backends(rows, backends="brute").results
    assert not compile_durations
    assert round(result.build_seconds) == 2
