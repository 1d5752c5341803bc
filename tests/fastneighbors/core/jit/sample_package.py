"""A package with one small kernel, which tests call in new processes."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import fastneighbors
import trees

INHERITED_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "SYSTEMROOT")
INLINE_SOURCE = """
from fastneighbors.core.jit.decorators import inline

@inline
def add_offset(values, index):
    return values[index] + {}
"""
KERNEL_SOURCE = """
from fastneighbors.core.jit.decorators import kernel
from sample.offset import add_offset

@kernel
def entry(values, index):
    return add_offset(values, index)
"""
CALLER_SOURCE = """
import numpy as np
from sample.entry import entry
try:
    print(entry(np.zeros(9)[:2], 5), "loaded" if entry.stats.cache_hits else "compiled")
except IndexError:
    print("out of bounds")
except RuntimeError as error:
    print(error)
"""
# Root ignores permissions, so an audit hook refuses writes as a read-only mount does.
READ_ONLY_SOURCE = """
import errno, os, sys
def refuse_writes(event, arguments):
    if event == "os.mkdir" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        raise OSError(errno.EROFS, "Read-only file system")
sys.addaudithook(refuse_writes)
os.access = lambda path, mode, **options: not mode & os.W_OK
"""


def write_package(directory):
    package = directory / "sample"
    package.mkdir()
    (package / "__init__.py").touch()
    (package / "offset.py").write_text(INLINE_SOURCE.format(1))
    (package / "entry.py").write_text(KERNEL_SOURCE)
    return package


def copy_library(destination):
    """Copy both packages without their kernels. A program that runs in `destination` imports the copies."""
    for module in (fastneighbors, trees):
        source = Path(module.__file__).parent
        ignore = shutil.ignore_patterns("__pycache__", "precompiled-kernels")
        shutil.copytree(source, destination / source.name, ignore=ignore)


def start_python(directory, *arguments, **variables):
    """Start Python with Numba's default settings, and with a user cache inside `directory`."""
    environment = {name: os.environ[name] for name in INHERITED_VARIABLES if name in os.environ}
    environment |= {
        "PYTHONPATH": str(Path(fastneighbors.__file__).parents[1]),
        "PYTHONDONTWRITEBYTECODE": "1",
        **dict.fromkeys(["HOME", "XDG_CACHE_HOME"], str(directory / "home")),
    }
    command = [sys.executable, "-W", "error", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=directory, env=environment | variables, **pipes)


def start_program(directory, program=CALLER_SOURCE, **variables):
    return start_python(directory, "-c", program, **variables)


def read_output(process):
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    return output.strip()


def run_program(directory, program=CALLER_SOURCE, **variables):
    return read_output(start_program(directory, program, **variables))
