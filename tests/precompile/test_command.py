"""`precompile` and the wheel, on a copy of the project whose only workloads call two small kernels."""

import os
import re
import shutil
import signal
import subprocess
import sys
import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest

from fastneighbors.core.jit.cpu_levels import CPU_LEVELS
from fastneighbors.core.jit.cpu_target import SUPPORTED_LEVELS
from tests.fastneighbors.core.jit.sample_package import (
    READ_ONLY_SOURCE,
    copy_library,
    read_output,
    run_program,
    start_program,
    start_python,
)

ROOT = Path(__file__).parents[2]
LOWEST_LEVEL = next(iter(CPU_LEVELS))

WORKLOAD_SOURCE = """
import os, time
from fastneighbors.core.jit.decorators import kernel

@kernel
def double(value):
    return 2 * value

def call_kernel():
    double(1)
    if path := os.environ.get("BLOCK_AFTER_WRITING"):
        with open(path, "w") as file:
            file.write(str(os.getpid()))
        time.sleep(600)

def list_workloads():
    return [call_kernel]
"""
CALLER_SOURCE = """
import fastneighbors.precompile.workloads as first, trees.workloads as second
print([(module.double(2), len(module.double.stats.cache_misses)) for module in (first, second)])
"""
LOADED_OUTPUT = "[(4, 0), (4, 0)]"


@pytest.fixture
def project(tmp_path):
    directory = tmp_path / "project"
    copy_library(directory)
    (directory / "trees/__init__.py").write_text("")  # Its imports would take most of the tests' time.
    for path in ("trees/workloads.py", "fastneighbors/precompile/workloads.py"):
        (directory / path).write_text(WORKLOAD_SOURCE)
    return directory


def start_precompile(directory, *arguments, **variables):
    return start_python(directory, "-m", "fastneighbors", "precompile", *arguments, **variables)


def test_recipe_of_the_manual_works_in_a_read_only_deployment(project, tmp_path):
    recipe = re.search(
        r"```dockerfile\n(.*?)```", (ROOT / "docs/deployment.md").read_text("utf-8"), re.DOTALL
    )[1]
    assert recipe.index("HNSWLIB_NO_NATIVE=1") < recipe.index("pip install")
    arguments = re.search(r"^RUN python -m fastneighbors precompile(.*)", recipe, re.MULTILINE)[1].split()
    if arguments[-1] not in SUPPORTED_LEVELS:
        arguments[-1] = LOWEST_LEVEL
    read_output(start_precompile(project, *arguments))
    image = project.rename(tmp_path / "image")
    assert run_program(image, READ_ONLY_SOURCE + CALLER_SOURCE) == LOADED_OUTPUT


def test_wheel_has_the_kernels_and_pins_their_compiler(project, tmp_path):
    shutil.copytree(ROOT / "tools", project / "tools")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, project)
    # The wheel's build copies these kernels, instead of compiling them again.
    read_output(start_precompile(project, "--cpu", LOWEST_LEVEL, "--jobs", "1"))
    read_output(start_python(project, "tools/build_wheel.py", "--cpu", LOWEST_LEVEL))
    (wheel,) = (project / "dist").iterdir()
    assert f"-cp{sys.version_info.major}{sys.version_info.minor}-" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        assert not [name for name in archive.namelist() if "__pycache__" in name]
        archive.extractall(tmp_path / "site-packages")
    metadata = next(tmp_path.glob("site-packages/*.dist-info/METADATA")).read_text("utf-8")
    assert all(f"Requires-Dist: {name}=={version(name)}\n" in metadata for name in ("numba", "llvmlite"))
    assert run_program(tmp_path / "site-packages", READ_ONLY_SOURCE + CALLER_SOURCE) == LOADED_OUTPUT
    assert run_program(tmp_path, CALLER_SOURCE, PYTHONPATH=str(wheel)) == LOADED_OUTPUT


def test_missing_writable_directory_is_an_error(project):
    program = (
        "import runpy; sys.argv[1:] = ['precompile']; runpy.run_module('fastneighbors', run_name='__main__')"
    )
    process = start_program(project, READ_ONLY_SOURCE + program)
    assert "Set NUMBA_CACHE_DIR" in process.communicate()[1]
    assert process.returncode == 1


@pytest.mark.parametrize("arguments", [["--jobs", "0"], ["--cpu", "pentium"]])
def test_invalid_option_is_named(arguments):
    process = start_precompile(ROOT, *arguments)
    assert f"argument {arguments[0]}" in process.communicate()[1]


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_interrupt_stops_the_workers_and_completes_no_build(project):
    pid_path = project / "worker.pid"
    process = start_precompile(project, "--jobs", "1", BLOCK_AFTER_WRITING=str(pid_path))
    while not (pid_path.exists() and pid_path.read_text()):
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.05)
    process.send_signal(signal.SIGINT)
    # The pipes close only when the worker, which inherits them, has ended too.
    assert "interrupted" in process.communicate(timeout=120)[1]
    assert list(project.rglob("*.kernel"))
    assert not list(project.rglob("manifest.txt"))
