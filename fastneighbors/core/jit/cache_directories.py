"""The directories that hold compiled kernels.

A *root* holds the kernels of one package, as `<root>/<source digest>/<target>.<options digest>/*.kernel`. No
name depends on where the package is installed, so a root can be copied to another path or machine. A *build*
is a target's directory that `precompile` has completed, which it marks with a manifest.
"""

import contextlib
import importlib.machinery
import os
import platform
import shutil
import tempfile
from collections.abc import Iterator
from importlib.resources.abc import Traversable
from pathlib import Path

import numba
from numba.misc.appdirs import AppDirs

from fastneighbors.core.jit.sources import PackageSources, compute_digest

WHEEL_ROOT_NAME = "precompiled-kernels"  # The root inside each package of a platform wheel.
MANIFEST_NAME = "manifest.txt"

_MAX_SHARED_VERSIONS = 8  # Source versions kept in a root that several installations may share.
_CODEGEN_OPTIONS = ("BOUNDSCHECK", "DEBUGINFO_DEFAULT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "USING_SVML")


def _get_directory_name(target: str) -> str:
    flags = [bool(getattr(numba.config, option)) for option in _CODEGEN_OPTIONS]
    # The suffix of extension modules names the Python version, its ABI and the operating system.
    abi = importlib.machinery.EXTENSION_SUFFIXES[0], platform.machine()
    return f"{target}.{compute_digest(abi, flags, repr(numba.config.OPT))}"


def _list_cache_roots(sources: PackageSources) -> list[Path]:
    """Return the roots in which kernels may be saved, in order of preference."""
    roots = [Path(numba.config.CACHE_DIR, sources.package)] if numba.config.CACHE_DIR else []
    if isinstance(sources.directory, Path):  # The package is not in a zip archive.
        roots.append(sources.directory / "__pycache__" / "kernels")
    return [*roots, Path(AppDirs(appname="numba", appauthor=False).user_cache_dir, sources.package)]


def _is_writable(directory: Path) -> bool:
    """Return whether `directory` is writable or could be created. This creates nothing."""
    existing = next((path for path in (directory, *directory.parents) if os.path.exists(path)), directory)
    use_effective_ids = os.access in os.supports_effective_ids
    return os.path.isdir(existing) and os.access(existing, os.W_OK, effective_ids=use_effective_ids)


def is_build(directory: Traversable) -> bool:
    """Return whether `precompile` has completed `directory`."""
    try:
        return (directory / MANIFEST_NAME).is_file()
    except OSError:
        return False


def list_readable_directories(sources: PackageSources, target: str) -> list[Traversable]:
    """Return the directories in which to look for the kernels of `target`. They need not exist."""
    name = _get_directory_name(target)
    first, *others = (root / sources.digest / name for root in _list_cache_roots(sources))
    if numba.config.CACHE_DIR and _is_writable(first):
        # NUMBA_CACHE_DIR replaces the caches that this user could fill, but not the deployed ones.
        others = [directory for directory in others if is_build(directory) or not _is_writable(directory)]
    return [first, *others, sources.directory / WHEEL_ROOT_NAME / sources.digest / name]


def find_writable_directory(sources: PackageSources, target: str) -> Path | None:
    """Create and return the directory in which to save the kernels of `target`, or return None."""
    for root in _list_cache_roots(sources):
        version_directory = root / sources.digest
        directory = version_directory / _get_directory_name(target)
        with contextlib.suppress(OSError):
            is_new_version = not version_directory.exists()
            directory.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=directory).close()
            if is_new_version:
                is_shared = root.parent.name != "__pycache__"
                _delete_old_versions(version_directory, _MAX_SHARED_VERSIONS - 1 if is_shared else 0)
            return directory
    return None


def _delete_old_versions(current: Path, n_kept: int) -> None:
    """Delete the directories of other source versions, except for the `n_kept` latest."""
    with contextlib.suppress(OSError):  # Another process may be deleting them too.
        others = sorted(_find_other_versions(current), key=os.path.getmtime, reverse=True)
        for directory in others[n_kept:]:
            shutil.rmtree(directory, ignore_errors=True)


def _find_other_versions(current: Path) -> Iterator[Path]:
    # NUMBA_CACHE_DIR may hold the user's own files, so only names that are digests count.
    return (path for path in current.parent.glob("[0-9a-f]" * len(current.name)) if path != current)
