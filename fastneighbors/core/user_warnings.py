"""Warnings that are attributed to the user's code, at any call depth."""

import os
import warnings
from pathlib import Path

_INSTALL_DIRECTORY = Path(__file__).parents[2]
# The trailing separator keeps a user's file such as `trees_demo.py` from matching.
_PACKAGE_PREFIXES = tuple(f"{_INSTALL_DIRECTORY / name}{os.sep}" for name in ("fastneighbors", "trees"))


def warn_user(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning that points at the innermost caller outside `fastneighbors` and `trees`."""
    warnings.warn(message, category, skip_file_prefixes=_PACKAGE_PREFIXES)
