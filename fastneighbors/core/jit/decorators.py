"""Decorators that compile functions with Numba, all under the same options.

Compiled code releases the GIL, keeps IEEE arithmetic (no fastmath) and allocates nothing. Callers pass in
scratch arrays, so Numba's reference counting is disabled and slicing an array costs nothing.

A *kernel* is a compiled function that Python calls. It calls functions that are decorated with `inline`,
`noinline` or `implements`.
"""

import functools
from collections.abc import Callable
from types import NoneType
from typing import Any, cast

import numba
import numba.extending
import numpy as np
from numba.core.dispatcher import Dispatcher

from fastneighbors.core.jit.cache import lock_entry, open_cache
from fastneighbors.core.jit.compile_guard import run_compiler
from fastneighbors.core.jit.compile_notice import COMPILE_NOTICE
from fastneighbors.core.jit.cpu_target import MISSING_FEATURES
from fastneighbors.core.jit.libraries import SimdKernelLibrary
from fastneighbors.core.jit.pipeline import KernelCompiler, SubroutineCompiler

_COMMON_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_SUBROUTINE_OPTIONS = {**_COMMON_OPTIONS, "pipeline_class": SubroutineCompiler, "no_cpython_wrapper": True}
_INLINE_OPTIONS = {**_SUBROUTINE_OPTIONS, "forceinline": True}
# A function inherits `forceinline` from its caller unless the option is set explicitly.
_NOINLINE_OPTIONS = {**_SUBROUTINE_OPTIONS, "forceinline": False}

# Converts to int64 in a kernel, where the built-in `int` keeps the type of a narrow or unsigned integer.
as_int = cast(Callable[[Any], int], np.int64)

KERNELS: list[Dispatcher] = []  # Every kernel that has been imported.


class SimdKernelCompiler(KernelCompiler):
    """The compiler of kernels whose loops are already vectorized with `simd`."""

    _library_class = SimdKernelLibrary


def _find_configuration_error() -> str | None:
    if numba.config.DISABLE_JIT:
        return (
            "fastneighbors cannot run with NUMBA_DISABLE_JIT=1, because its kernels use vector instructions "
            "that exist only in compiled code. Unset NUMBA_DISABLE_JIT, and start Python again."
        )
    if MISSING_FEATURES:
        return (
            "NUMBA_CPU_NAME or NUMBA_CPU_FEATURES selects instructions that this CPU lacks: "
            f"{', '.join(MISSING_FEATURES)}. Unset both, and start Python again."
        )
    return None


def check_configuration() -> None:
    """Raise RuntimeError if Numba's settings prevent kernels from running."""
    if message := _find_configuration_error():
        raise RuntimeError(message)


def kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile `function` on its first call with each signature, and cache the machine code on disk."""
    return _make_kernel(function, KernelCompiler)


def simd_kernel[F: Callable[..., Any]](function: F) -> F:
    """Like `kernel`, for a large one whose loops use `simd` or cannot be vectorized.

    LLVM does not vectorize or unroll loops and runs fewer passes, which takes under half of the time.
    """
    return _make_kernel(function, SimdKernelCompiler)


def _make_kernel[F: Callable[..., Any]](function: F, compiler: type[KernelCompiler]) -> F:
    if message := _find_configuration_error():
        # Importing still works, for programs that change the setting to debug their own Numba code.
        @functools.wraps(function)
        def raise_error(*arguments: object, **keywords: object) -> None:
            raise RuntimeError(message)

        return cast(F, raise_error)

    dispatcher = numba.njit(**_COMMON_OPTIONS, pipeline_class=compiler)(function)
    dispatcher._cache = cache = open_cache(function)
    load_or_compile = dispatcher.compile

    def compile_once(signature: object) -> object:
        with lock_entry(cache, signature):
            return load_or_compile(signature)

    dispatcher.compile = lambda signature: run_compiler(lambda: compile_once(signature))
    COMPILE_NOTICE.register_kernel(dispatcher)
    KERNELS.append(dispatcher)
    return cast(F, dispatcher)


def inline[F: Callable[..., Any]](function: F) -> F:
    """Make `function` callable from compiled code, and inline it into every caller."""
    return cast(F, numba.extending.register_jitable(**_INLINE_OPTIONS)(function))


def noinline[F: Callable[..., Any]](function: F) -> F:
    """Make `function` callable from compiled code, without inlining. Use it for long or cold functions."""
    return cast(F, numba.extending.register_jitable(**_NOINLINE_OPTIONS)(function))


def implements[F: Callable[..., Any]](stub: Callable[..., Any], *classes: type) -> Callable[[F], F]:
    """Register an inline implementation of `stub`, for calls whose first argument is of one of `classes`.

    This is single dispatch at compile time, so it has no run-time cost. Each class is a NamedTuple class or
    `NoneType`. Calls to `stub` must pass their arguments by position.
    """

    def register(function: F) -> F:
        @numba.extending.overload(stub, jit_options=_INLINE_OPTIONS)
        @functools.wraps(function)
        def select_implementation(first_type: numba.types.Type, *other_types: numba.types.Type) -> F | None:
            cls = NoneType if first_type == numba.types.none else getattr(first_type, "instance_class", None)
            return function if cls in classes else None

        return function

    return register
