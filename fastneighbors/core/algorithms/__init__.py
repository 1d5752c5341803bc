"""Sorting, partitioning, hashing and random numbers for kernels."""
