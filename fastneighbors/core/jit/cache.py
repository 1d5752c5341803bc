"""A disk cache for compiled kernels that cannot become stale.

Numba's default cache checks only the file that defines a function, ignores compiler options and read-only
directories, and numbers its entries through an index file on which two processes can race. This cache keeps
Numba's serialization, but the path of each entry is a digest of everything that the entry depends on.
"""

import contextlib
import hashlib
import os
import pickle
import sys
import time
import uuid
import zipfile
from collections.abc import Callable, Iterator
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import IO, override

from numba.core.base import BaseContext
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.serialize import dumps

from fastneighbors.core.jit.cache_directories import find_writable_directory, list_readable_directories
from fastneighbors.core.jit.cpu_target import COMPILE_TARGET, LOAD_TARGETS
from fastneighbors.core.jit.sources import PackageSources, compute_digest, get_sources

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_SYMBOLS_OF_REFRESH = (b"NRT_", b"_numba_hashsecret")  # Prefixes of the symbols that `refresh` defines.
_LOCK_TIMEOUT_SECONDS = 60.0  # The process that holds a lock may be suspended.
_LOCK_POLL_SECONDS = 0.05


class KernelCache(NullCache):
    """Stores one file for each signature of a kernel: a checksum, followed by Numba's pickle."""

    def __init__(self, function: Callable[..., object], sources: PackageSources) -> None:
        self._function = function
        self._sources = sources

    @override
    def load_overload(self, signature: object, target_context: BaseContext) -> CompileResult | None:
        for path in self._list_paths(signature):
            if payload := read_entry(path):
                # Numba's own cache always refreshes the context, which imports most of the compiler.
                if any(symbol in payload for symbol in _SYMBOLS_OF_REFRESH):
                    target_context.refresh()
                return CompileResult._rebuild(target_context, *pickle.loads(payload))
        return None

    @override
    def save_overload(self, signature: object, compiled: CompileResult) -> None:
        # A dynamic global is an address in this process.
        if not compiled.library.has_dynamic_globals and (directory := self.find_directory()):
            payload = dumps(compiled._replace(type_annotation="")._reduce())
            # A failure, such as a full disk, only makes the next process compile again.
            with contextlib.suppress(OSError):
                write_entry(directory / self.get_file_name(signature), payload)

    def find_directory(self) -> Path | None:
        """Return the directory in which new entries are saved, or None if they cannot be."""
        if not self._sources.matches_imported_code():
            return None
        return find_writable_directory(self._sources, COMPILE_TARGET)

    def get_file_name(self, signature: object) -> str:
        return get_entry_name(self._function, signature)

    def has_entry(self, signature: object) -> bool:
        with contextlib.suppress(OSError):
            return any(path.is_file() for path in self._list_paths(signature))
        return False

    def _list_paths(self, signature: object) -> Iterator[Traversable]:
        if self._sources.matches_imported_code():
            file_name = self.get_file_name(signature)
            for target in LOAD_TARGETS:
                for directory in list_readable_directories(self._sources, target):
                    yield directory / file_name


def get_entry_name(function: Callable[..., object], signature: object) -> str:
    """Return the name of the file that holds the kernel `function` for `signature`."""
    closure = function.__closure__ and dumps([cell.cell_contents for cell in function.__closure__])
    digest = compute_digest(function.__module__, function.__code__.co_firstlineno, closure, signature)
    return f"{function.__name__.strip('<>')}.{digest}.kernel"


def open_cache(function: Callable[..., object]) -> NullCache:
    """Return the cache of one kernel, or a `NullCache` if the kernel's source cannot be read."""
    package = function.__module__.partition(".")[0]
    if hasattr(sys.modules.get(package), "__path__"):
        # The sources are hashed at import, so that a later edit is not attributed to the running code.
        sources = get_sources(package)
        if function.__module__ in sources.modules:
            return KernelCache(function, sources)
    return NullCache()


def can_save_entries(cache: NullCache) -> bool:
    """Return whether the kernel that owns `cache` will be kept on disk."""
    return isinstance(cache, KernelCache) and cache.find_directory() is not None


def read_entry(path: Traversable) -> bytes | None:
    """Return the payload of an entry, or None if its file is absent or damaged."""
    try:
        content = path.read_bytes()
    except OSError, zipfile.BadZipFile:
        return None
    payload = content[_CHECKSUM_BYTES:]
    return payload if hashlib.sha256(payload).digest() == content[:_CHECKSUM_BYTES] else None


def write_entry(path: Path, payload: bytes) -> None:
    """Write an entry atomically."""
    temporary_path = path.with_name(f"{uuid.uuid4().hex}.tmp")
    try:
        temporary_path.write_bytes(hashlib.sha256(payload).digest() + payload)
        os.replace(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextlib.contextmanager
def lock_entry(cache: NullCache, signature: object) -> Iterator[None]:
    """Wait for any other process that is compiling this entry, and make later ones wait for this process.

    The lock only saves work. Where it is unavailable, each process compiles the kernel.
    """
    with contextlib.ExitStack() as stack:
        is_missing = isinstance(cache, KernelCache) and not cache.has_entry(signature)
        if is_missing and (directory := cache.find_directory()):
            path = directory / f"{cache.get_file_name(signature)}.lock"
            with contextlib.suppress(OSError, ImportError):
                lock_file = stack.enter_context(path.open("wb"))
                stack.callback(_delete_file, path)
                _wait_for_lock(lock_file)
        yield


def _delete_file(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def _wait_for_lock(lock_file: IO[bytes]) -> None:
    import fcntl  # Windows lacks it.

    deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            return fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(_LOCK_POLL_SECONDS)
