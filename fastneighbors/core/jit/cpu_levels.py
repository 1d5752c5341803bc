"""The CPU levels for which a portable build can be compiled. Importing this module does not import Numba."""

import platform

_X86_V2 = frozenset({"cx16", "popcnt", "sahf", "sse3", "sse4.1", "sse4.2", "ssse3"})
_X86_V3 = _X86_V2 | {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "xsave"}
_X86_V4 = _X86_V3 | {"avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"}

# LLVM's name of each level and the optional features that it requires, from the lowest level to the highest.
CPU_LEVELS: dict[str, frozenset[str]] = (
    {"x86-64": frozenset(), "x86-64-v2": _X86_V2, "x86-64-v3": _X86_V3, "x86-64-v4": _X86_V4}
    if platform.machine().lower() in ("x86_64", "amd64")
    else {"generic": frozenset()}
)
