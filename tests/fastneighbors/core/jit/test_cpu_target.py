"""Portable builds are used wherever the CPU has their instructions, and nowhere else."""

import shutil

import pytest
from llvmlite import binding

from fastneighbors.core.jit.cpu_levels import CPU_LEVELS
from tests.fastneighbors.core.jit.sample_package import (
    CALLER_SOURCE,
    READ_ONLY_SOURCE,
    copy_library,
    run_program,
    write_package,
)

LEVEL_VARIABLES = {"NUMBA_CPU_NAME": "x86-64-v3", "NUMBA_CPU_FEATURES": ""}
MARK_BUILD_SOURCE = """
from fastneighbors.core.jit.cache_directories import MANIFEST_NAME, find_writable_directory
from fastneighbors.core.jit.cpu_target import COMPILE_TARGET
from fastneighbors.core.jit.sources import get_sources
for name in ("fastneighbors", "sample"):
    (find_writable_directory(get_sources(name), COMPILE_TARGET) / MANIFEST_NAME).touch()
"""
REPORT_SOURCE = """
from fastneighbors.core import simd
from fastneighbors.core.jit.cpu_target import PORTABLE_LEVEL
print(PORTABLE_LEVEL, simd.HAS_AVX512)
"""


def simulate_cpu(**features):
    """Return code that makes LLVM report this CPU with some features changed."""
    return f"""
from llvmlite import binding
features = binding.get_host_cpu_features()
features.update({features})
binding.get_host_cpu_features = lambda: features
"""


@pytest.fixture(scope="module")
def portable_build(tmp_path_factory):
    if "x86-64-v3" not in CPU_LEVELS or not binding.get_host_cpu_features()["avx2"]:
        pytest.skip("needs a CPU with AVX2")
    directory = tmp_path_factory.mktemp("build")
    copy_library(directory)
    write_package(directory)
    assert run_program(directory, CALLER_SOURCE + MARK_BUILD_SOURCE, **LEVEL_VARIABLES) == "1.0 compiled"
    return directory


@pytest.fixture
def image(portable_build, tmp_path):
    return shutil.copytree(portable_build, tmp_path / "image")


def test_build_is_used_with_its_tile_sizes_on_a_higher_cpu(image):
    # The simulated feature is never executed, since the kernel is loaded.
    program = simulate_cpu(avx512bw=True) + CALLER_SOURCE + REPORT_SOURCE
    assert run_program(image, program, NUMBA_CACHE_DIR="empty") == "1.0 loaded\nx86-64-v3 False"


def test_build_is_read_from_a_wheel(image):
    for package in ("fastneighbors", "sample"):
        (image / package / "__pycache__/kernels").rename(image / package / "precompiled-kernels")
    assert run_program(image, READ_ONLY_SOURCE + CALLER_SOURCE) == "1.0 loaded"


def test_build_is_not_loaded_on_a_cpu_that_lacks_one_of_its_features(image):
    output = run_program(image, simulate_cpu(bmi2=False) + CALLER_SOURCE + REPORT_SOURCE)
    assert output.startswith("1.0 compiled\nNone")


def test_variables_that_select_missing_instructions_raise_an_error(image):
    output = run_program(image, simulate_cpu(bmi2=False) + CALLER_SOURCE, **LEVEL_VARIABLES)
    assert "instructions that this CPU lacks: bmi2." in output


def test_native_build_is_preferred_but_not_loaded_on_another_cpu(image):
    assert run_program(image, CALLER_SOURCE + MARK_BUILD_SOURCE, FASTNEIGHBORS_PORTABLE="0") == "1.0 compiled"
    assert run_program(image, CALLER_SOURCE + REPORT_SOURCE).startswith("1.0 loaded\nNone")
    assert run_program(image, simulate_cpu(fma=False) + CALLER_SOURCE) == "1.0 compiled"
