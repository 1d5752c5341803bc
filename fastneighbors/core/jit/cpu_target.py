"""Selects the CPU targets whose kernels this process loads.

The selection is made once, at import. Kernels share buffers whose sizes depend on `has_cpu_feature`, so all
the kernels of a process must be compiled with the same answers. A process that uses a portable build
therefore keeps that level's answers for any kernel that it has to compile itself.
"""

import os

import numba
from llvmlite import binding
from numba.core.registry import cpu_target

from fastneighbors.core.jit.cache_directories import is_build, list_readable_directories
from fastneighbors.core.jit.cpu_levels import CPU_LEVELS
from fastneighbors.core.jit.sources import compute_digest, get_sources


def _get_host_features() -> dict[str, bool]:
    try:
        return dict(binding.get_host_cpu_features())
    except RuntimeError:  # LLVM cannot list them on every platform.
        return {}


def _parse_features(sign: str) -> frozenset[str]:
    return frozenset(item[1:] for item in _FEATURE_LIST.split(",") if item.startswith(sign))


def _find_enabled_features() -> frozenset[str]:
    """Return the features that Numba's settings allow, which by default are those of the host."""
    features = CPU_LEVELS.get(_CPU_NAME, frozenset())
    if _CPU_NAME not in CPU_LEVELS or numba.config.CPU_FEATURES is not None:
        features |= _parse_features("+")
    return features - _parse_features("-")


def _name_compile_target(portable_level: str | None) -> str:
    """Return the name of the target of Numba's code generator, in a process that uses `portable_level`."""
    if _IS_COMPILING_PORTABLY:
        return _CPU_NAME
    # A CPU name implies features that cannot be listed, so only the same kind of host may load this code.
    return f"cpu-{compute_digest(_CPU_NAME, _FEATURE_LIST, sorted(_HOST_FEATURES.items()), portable_level)}"


def _has_build(target: str) -> bool:
    return any(map(is_build, list_readable_directories(get_sources("fastneighbors"), target)))


def _select_portable_level() -> str | None:
    """Return the highest usable level that has a build, or None if there is none or this CPU has its own."""
    if _IS_COMPILING_PORTABLY:
        return _CPU_NAME
    if os.environ.get("FASTNEIGHBORS_PORTABLE") == "0" or _has_build(_name_compile_target(None)):
        return None
    return next((level for level in reversed(SUPPORTED_LEVELS) if _has_build(level)), None)


_, _CPU_NAME, _FEATURE_LIST = cpu_target.target_context.codegen().magic_tuple()
_IS_COMPILING_PORTABLY = _CPU_NAME in CPU_LEVELS and not _FEATURE_LIST
_HOST_FEATURES = _get_host_features()
_ENABLED_FEATURES = _find_enabled_features()

# The features that Numba's settings require and that this CPU lacks.
MISSING_FEATURES = sorted(feature for feature in _ENABLED_FEATURES if _HOST_FEATURES.get(feature) is False)
SUPPORTED_LEVELS = [
    level
    for level, features in CPU_LEVELS.items()
    if all(feature in _ENABLED_FEATURES and _HOST_FEATURES.get(feature) for feature in features)
]
PORTABLE_LEVEL = _select_portable_level()
COMPILE_TARGET = _name_compile_target(PORTABLE_LEVEL)
LOAD_TARGETS = list(dict.fromkeys([PORTABLE_LEVEL or COMPILE_TARGET, COMPILE_TARGET]))


def has_cpu_feature(feature: str) -> bool:
    """Return whether kernels are tuned for the instructions that LLVM names `feature`."""
    return feature in (CPU_LEVELS[PORTABLE_LEVEL] if PORTABLE_LEVEL else _ENABLED_FEATURES)
