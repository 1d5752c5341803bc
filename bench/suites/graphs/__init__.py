"""Benchmarks of building search graphs and neighbor graphs."""
