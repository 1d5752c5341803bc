"""Kernels that find the leaf that each row reaches."""
