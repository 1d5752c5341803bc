"""Benchmarks against rival libraries, their datasets, the report generator and the demo."""
