"""The benchmark suites, which pytest-benchmark runs."""
