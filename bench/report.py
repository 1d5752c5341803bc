"""Run the benchmarks and write docs/benchmarks.md. That page documents the command-line arguments."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench.measurements import read_results
from bench.page import write_page

ROOT = Path(__file__).parents[1]
QUICK_ARGUMENTS = (
    "bench/suites/test_queries.py",
    "bench/suites/test_resources.py",
    "-k",
    "(chebyshev and 20k) or (kdtree_build and 10000 and not 100000)",
)


def run_suites(results_directory, *pytest_arguments):
    """Run pytest on the suites, save its results in `results_directory`, and return its exit code."""
    results_directory.mkdir(exist_ok=True)
    results_path = results_directory / f"{time.time_ns()}.json"
    options = ["-o", "testpaths=bench", "--benchmark-quiet", f"--benchmark-json={results_path}"]
    return subprocess.call([sys.executable, "-m", "pytest", *options, *pytest_arguments], cwd=ROOT)


def main(*arguments):
    results_directory = ROOT / "bench" / "results"
    output_directory = ROOT / "docs"
    if "--quick" in arguments:
        arguments = QUICK_ARGUMENTS
        results_directory = output_directory = Path(tempfile.mkdtemp())
    exit_code = 0 if "--page-only" in arguments else run_suites(results_directory, *arguments)
    if exit_code in (0, 1):  # Any other code means that pytest did not run the tests to the end.
        print("Wrote", write_page(read_results(results_directory), output_directory))
    sys.exit(exit_code)


if __name__ == "__main__":
    main(*sys.argv[1:])
