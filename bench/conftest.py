"""Fixtures that time and record benchmarks, the `--library` option, and the terminal summary."""

import os
import time
from collections import defaultdict
from importlib.metadata import distributions

import pytest

from bench.contents import REPORTED_PACKAGES
from bench.rivals import N_THREADS, OURS

os.environ["OMP_NUM_THREADS"] = str(N_THREADS)
os.environ["RAYON_NUM_THREADS"] = str(N_THREADS)

# OpenMP and BLAS threads busy-wait after the previous test, and would compete with the next one.
COOLDOWN_SECONDS = 0.25
MEASUREMENTS = defaultdict(dict)  # Maps (case, unit) to each library's value, for the terminal summary.


def pytest_addoption(parser):
    parser.addoption("--library", action="append", help="measure only this library; may be repeated")


def pytest_benchmark_update_machine_info(machine_info):
    versions = {package.name.replace("_", "-"): package.version for package in distributions()}
    machine_info["packages"] = {name: versions[name] for name in sorted(REPORTED_PACKAGES & set(versions))}


def get_library(item):
    return item.callspec.params.get("library", OURS) if hasattr(item, "callspec") else OURS


@pytest.hookimpl(tryfirst=True)  # Run before -k, which may deselect all the tests of a valid library.
def pytest_collection_modifyitems(config, items):
    if selected := config.getoption("library"):
        available = set(map(get_library, items))
        if unknown := set(selected) - available:
            raise pytest.UsageError(f"--library must be one of {sorted(available)}, got {sorted(unknown)}.")
        config.hook.pytest_deselected(items=[item for item in items if get_library(item) not in selected])
        items[:] = [item for item in items if get_library(item) in selected]
    for item in items:
        item.add_marker(pytest.mark.filterwarnings("default"))


@pytest.fixture
def record_measurement(benchmark):
    """Record one library's value for a case, by default its best time. Lower values are better.

    Call this only after checking the library's output, so that a wrong result is never reported.
    """

    def record(case, library, value=None, unit="s"):
        if value is None:
            value = benchmark.stats["min"]
        MEASUREMENTS[case, unit][library] = value
        benchmark.extra_info.setdefault("measurements", []).append([case, library, value, unit])

    return record


@pytest.fixture
def record_row(benchmark):
    """Record one row of a table in `bench.contents.TABLES`."""
    return lambda table_name, **row: benchmark.extra_info.setdefault("rows", []).append([table_name, row])


@pytest.fixture
def run_timed(benchmark):
    """Time `n_rounds` calls of `function`, and return its result."""

    def run(case, function, n_rounds):
        benchmark.group = case
        time.sleep(COOLDOWN_SECONDS)
        return benchmark.pedantic(function, rounds=n_rounds)

    return run


@pytest.fixture
def run_once(benchmark):
    """Run a measurement other than a time. pytest-benchmark saves `extra_info` only if it ran something."""
    return lambda function: benchmark.pedantic(function, rounds=1)


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("fastneighbors against the best rival")
    for (case, unit), values in MEASUREMENTS.items():
        rival_values = dict(values)
        our_value = rival_values.pop(OURS, None)
        if our_value and rival_values:
            best_rival = min(rival_values, key=rival_values.get)
            best_value = rival_values[best_rival]
            columns = f"{our_value:10.3g} {unit:3}{best_value:10.3g} {unit:3}{best_value / our_value:7.2f}x"
            terminalreporter.line(f"{case:58}{columns}  {best_rival}")
