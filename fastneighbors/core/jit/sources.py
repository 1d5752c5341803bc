"""Digests of the source code on which compiled kernels depend, in a directory or in a zip archive."""

import functools
import hashlib
import importlib.resources
import sys
import zipfile
from collections.abc import Iterator
from importlib.resources.abc import Traversable

import llvmlite
import numba

_DIGEST_LENGTH = 16  # hexadecimal digits
_CORE_PACKAGE = "fastneighbors.core"


def compute_digest(*parts: object) -> str:
    """Return a short digest of the `repr` of `parts`."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:_DIGEST_LENGTH]


def _find_module_files(directory: Traversable, package: str) -> Iterator[tuple[str, Traversable]]:
    """Yield the name and file of each module. Bytecode counts only where it is installed as the module."""
    for path in directory.iterdir():
        stem, _, suffix = path.name.partition(".")
        if suffix in ("py", "pyc"):
            yield package if stem == "__init__" else f"{package}.{stem}", path
        elif path.name.isidentifier() and stem != "__pycache__" and path.is_dir():
            yield from _find_module_files(path, f"{package}.{stem}")


def _hash_file(path: Traversable) -> bytes | None:
    try:
        return hashlib.sha256(path.read_bytes()).digest()
    except OSError, zipfile.BadZipFile:
        return None


class PackageSources:
    """A snapshot of the code that a package's kernels can call: that of the package and of `core`."""

    def __init__(self, package: str) -> None:
        self.package = package
        self.directory = importlib.resources.files(package)
        files = list(_find_module_files(self.directory, package))
        if package != "fastneighbors":
            files += _find_module_files(importlib.resources.files(_CORE_PACKAGE), _CORE_PACKAGE)
        self._files = [(module, path, _hash_file(path)) for module, path in files]
        hashes = sorted((module, path.name, digest or b"") for module, path, digest in self._files)
        self.digest = compute_digest(numba.__version__, llvmlite.__version__, hashes)
        self.modules = {module for module, _, digest in self._files if digest}
        self._verified_specs: dict[Traversable, object] = {}
        self._matches_imports = True

    def matches_imported_code(self) -> bool:
        """Return False if a module may have been imported or reloaded from a file that has since changed.

        Modules are imported on demand, so a file can be edited between the snapshot and its import.
        """
        for module, path, digest in self._files:
            spec = getattr(sys.modules.get(module), "__spec__", None)
            if spec is not self._verified_specs.get(path):
                self._verified_specs[path] = spec
                self._matches_imports &= _hash_file(path) == digest
        return self._matches_imports


@functools.cache
def get_sources(package: str) -> PackageSources:
    """Return the snapshot of a top-level package. The first call takes it."""
    return PackageSources(package)
