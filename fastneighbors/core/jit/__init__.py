"""Kernel compilation and caching. Only this package uses Numba's private compiler interfaces."""
