"""Read the latest measurements from a directory of pytest-benchmark JSON files."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from bench.rivals import OURS


@dataclass
class Comparison:
    """Each library's measurement of one case. Lower values are better."""

    suite: str  # Name of the module in bench/suites.
    case: str  # Label of the row on the page.
    unit: str  # "s" or "MB".
    values: dict[str, float] = field(default_factory=dict)  # Time or size, by library.
    scores: dict[str, float] = field(default_factory=dict)  # Test score, by library, where one was recorded.

    @property
    def rival_values(self):
        return {library: value for library, value in self.values.items() if library != OURS}

    @property
    def best_rival(self):
        return min(self.rival_values, key=self.values.get, default=None)

    def compute_ratio(self, rival=None):
        """Return the value of `rival` (by default the best) divided by ours, or None if either is missing."""
        rival_value = self.rival_values.get(rival or self.best_rival)
        return rival_value / self.values[OURS] if rival_value is not None and OURS in self.values else None


class Results(NamedTuple):
    """Everything that the benchmark page reports."""

    machine: str  # Description of the CPU, operating system and Python version.
    packages: dict[str, str]  # Package versions in the latest run.
    comparisons: list[Comparison]  # What `record_measurement` recorded.
    table_rows: dict[str, list[dict]]  # What `record_row` recorded, by table name.


def read_results(directory):
    """Return the latest result of each test, among the runs on the same machine as the latest run."""
    runs = [json.loads(path.read_bytes()) for path in sorted(directory.glob("*.json")) if path.stat().st_size]
    if not runs:
        raise SystemExit(f"There are no results in {directory}.")
    runs.sort(key=lambda run: run["datetime"])
    machine = _describe_machine(runs[-1])
    tests = [test for run in runs if _describe_machine(run) == machine for test in run["benchmarks"]]
    latest_tests = {test["fullname"]: test for test in tests}

    # Iterate in chronological order, so that a renamed test overwrites the values from its old name.
    comparisons = {}
    for test in tests:
        suite = Path(test["fullname"].split("::")[0]).stem
        extra_info = test["extra_info"]
        for case, library, value, unit in extra_info.get("measurements", ()):
            comparison = comparisons.setdefault((suite, case, unit), Comparison(suite, case, unit))
            if test is latest_tests[test["fullname"]]:
                comparison.values[library] = value
                if "score" in extra_info and unit == "s":
                    comparison.scores[library] = extra_info["score"]

    table_rows = defaultdict(list)
    for test in latest_tests.values():
        for table_name, row in test["extra_info"].get("rows", ()):
            table_rows[table_name].append(row)
    return Results(
        machine=machine,
        packages=runs[-1]["machine_info"].get("packages", {}),
        comparisons=[comparison for comparison in comparisons.values() if comparison.values],
        table_rows=dict(table_rows),
    )


def _describe_machine(run):
    machine = run["machine_info"]
    cpu = machine["cpu"]
    simd = next((flag for flag in ("avx512bw", "avx2", "asimd") if flag in cpu.get("flags", ())), "unknown")
    return (
        f"{cpu.get('brand_raw', machine['machine'])}, {cpu['count']} logical cores, {simd} SIMD, "
        f"{machine['system']}, Python {machine['python_version']}"
    )
