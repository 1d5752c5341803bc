"""Compiles kernels ahead of their first use, for `python -m fastneighbors precompile`."""
