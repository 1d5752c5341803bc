"""Fits a forest on a Dask cluster."""

from trees.distributed.fit import fit_forest

__all__ = ["fit_forest"]
