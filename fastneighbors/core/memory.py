"""Early rejection of requests that cannot fit in physical memory."""

import functools
from decimal import Decimal

import psutil


class MemoryRequestError(MemoryError, ValueError):
    """A parameter value requires more memory than the machine has. Either base class catches it."""


@functools.cache
def get_physical_memory() -> int:
    """Return the size of the machine's physical memory in bytes."""
    return int(psutil.virtual_memory().total)


def check_memory_request(n_bytes: int, description: str, parameter_name: str) -> None:
    """Raise `MemoryRequestError` if `n_bytes` exceeds physical memory.

    `description` is the capitalized subject of the message, such as "A forest of 10,000 trees".
    Compute `n_bytes` from Python integers, since NumPy's overflow.
    """
    if n_bytes > get_physical_memory():
        raise MemoryRequestError(
            f"{description} would need {_format_size(n_bytes)} of memory, but this machine has "
            f"{_format_size(get_physical_memory())}. Lower {parameter_name}."
        )


def _format_size(n_bytes: int) -> str:
    gigabytes = Decimal(int(n_bytes)) / 10**9  # A float would overflow above 1e308.
    return f"{gigabytes:,.1f} GB" if 1 <= gigabytes < 10**9 else f"{gigabytes:.3g} GB"
