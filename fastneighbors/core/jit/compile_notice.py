"""Prints a notice, once per process, when a call is slow because kernels are compiling."""

import time

from numba.core import event
from numba.core.dispatcher import Dispatcher

from fastneighbors.core.jit.cache import can_save_entries
from fastneighbors.core.parallel.progress import is_progress_enabled, write_message

NOTICE_DELAY_SECONDS = 1.5

_CACHED_MESSAGE = (
    "fastneighbors is compiling kernels, which are kept on disk for later runs. "
    "To compile them all now: python -m fastneighbors precompile"
)
_UNCACHED_MESSAGE = (
    "fastneighbors is compiling kernels, and cannot keep them. Set NUMBA_CACHE_DIR to a writable directory, "
    "or run this at installation: python -m fastneighbors precompile"
)


class CompileNotice(event.Listener):
    """Accumulates the compile time of registered kernels, and prints the notice after a delay.

    Numba sends events for each kernel that is not in the cache and for each function that the kernel calls.
    It holds its global compiler lock meanwhile, so this class needs no lock.
    """

    def __init__(self) -> None:
        # Dispatchers that are not in this set belong to the user's own Numba code, and are ignored.
        self._kernels: set[Dispatcher] = set()
        self._compiling_kernels: list[Dispatcher] = []
        self._compile_seconds = 0.0
        self._last_event_time = 0.0
        self._has_printed = False

    def register_kernel(self, dispatcher: Dispatcher) -> None:
        """Count the compile time of `dispatcher`."""
        self._kernels.add(dispatcher)

    def on_start(self, compile_event: event.Event) -> None:
        self._update_compile_time()
        dispatcher = compile_event.data["dispatcher"]
        if dispatcher in self._kernels:
            self._compiling_kernels.append(dispatcher)

    def on_end(self, compile_event: event.Event) -> None:
        self._update_compile_time()
        dispatcher = compile_event.data["dispatcher"]
        if dispatcher in self._compiling_kernels:
            self._compiling_kernels.remove(dispatcher)

    def _update_compile_time(self) -> None:
        previous_event_time = self._last_event_time
        self._last_event_time = time.monotonic()
        if not self._compiling_kernels or self._has_printed:
            return
        self._compile_seconds += self._last_event_time - previous_event_time
        if self._compile_seconds >= NOTICE_DELAY_SECONDS and is_progress_enabled():
            self._has_printed = True
            is_cached = can_save_entries(self._compiling_kernels[0]._cache)  # type: ignore[attr-defined]
            write_message(_CACHED_MESSAGE if is_cached else _UNCACHED_MESSAGE)


COMPILE_NOTICE = CompileNotice()
event.register("numba:compile", COMPILE_NOTICE)
