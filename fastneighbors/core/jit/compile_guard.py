"""Keeps Ctrl-C and fork out of Numba's compiler.

Numba and llvmlite take process-wide locks in Python code, and LLVM's callbacks discard exceptions. A
`KeyboardInterrupt` inside them can be lost or leave a lock held, and so can a fork from another thread.
"""

import gc
import time
from collections.abc import Callable

from llvmlite.binding import ffi
from numba.core.compiler_lock import global_compiler_lock

from fastneighbors.core.parallel.blas import BLAS_LIMIT_LOCK
from fastneighbors.core.parallel.locks import hold_during_fork
from fastneighbors.core.parallel.workers import run_off_main_thread

_compile_seconds = 0.0

# A fork acquires these from last to first. That is the order in which other threads acquire them, since a
# kernel may compile while the BLAS limit is held. Any other order could deadlock.
hold_during_fork(ffi.lib._lock._lock)
hold_during_fork(global_compiler_lock._lock)
hold_during_fork(BLAS_LIMIT_LOCK)


def get_compile_seconds() -> float:
    """Return the time that this process has spent compiling kernels or loading them from the cache."""
    return _compile_seconds


def run_compiler[Result](function: Callable[[], Result]) -> Result:
    """Call `function` with the compiler lock held, on a thread that runs no signal handlers.

    After Ctrl-C, the call completes in the background, and the interpreter waits for it at exit.
    """
    if global_compiler_lock.is_locked():  # This thread is compiling a caller of the kernel.
        return function()
    return run_off_main_thread(lambda: _run_locked(function), wait_on_interrupt=False)


def _run_locked[Result](function: Callable[[], Result]) -> Result:
    global _compile_seconds
    with global_compiler_lock:
        start = time.perf_counter()
        # The compiler allocates millions of objects that mostly stay alive, so collections only slow it down.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            result = function()
        finally:
            if was_collecting:
                gc.enable()
        _compile_seconds += time.perf_counter() - start
    return result
