"""Build a wheel for this platform and Python version in dist/, with precompiled kernels inside."""

import argparse
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).resolve().parents[1]
# AVX-512 makes searches much faster than AVX2 does, and few machines in use have neither.
DEFAULT_LEVELS = ("x86-64-v3", "x86-64-v4")

# The kernels are for Numba's default settings. They stay in build/, so a second run compiles nothing.
for variable in [name for name in os.environ if name.startswith("NUMBA_")]:
    del os.environ[variable]
os.environ["NUMBA_CACHE_DIR"] = str(ROOT / "build" / "kernels")
sys.path.insert(0, str(ROOT))

from fastneighbors.core.jit import cache_directories, cpu_target, sources  # noqa: E402
from fastneighbors.precompile.build import WORKLOAD_MODULES  # noqa: E402


def map_kernel_files(level):
    """Yield the path of each file in the build for `level`, and its path in the wheel."""
    for package in WORKLOAD_MODULES:
        directory = cache_directories.find_writable_directory(sources.get_sources(package), level)
        destination = Path(package, cache_directories.WHEEL_ROOT_NAME, *directory.parts[-2:])
        manifest = directory / cache_directories.MANIFEST_NAME
        for name in [manifest.name, *manifest.read_text().split()]:
            yield str(directory / name), str(destination / name)


def build_wheel(levels):
    files = {}
    for level in levels:
        print(f"Compiling for {level}", flush=True)
        command = [sys.executable, "-m", "fastneighbors", "precompile", "--cpu", level]
        if exit_status := subprocess.call(command, cwd=ROOT):
            sys.exit(exit_status)
        files.update(map_kernel_files(level))

    class PlatformWheelBuilder(WheelBuilder):
        def get_default_build_data(self):
            return super().get_default_build_data() | {
                "infer_tag": True,
                "pure_python": False,
                "force_include": files,
                # Kernels load only with the versions that compiled them.
                "dependencies": [f"{name}=={version(name)}" for name in ("numba", "llvmlite")],
            }

    (path,) = PlatformWheelBuilder(str(ROOT)).build(directory=str(ROOT / "dist"), versions=["standard"])
    print(f"Wrote {path}")


def main():
    supported_levels = cpu_target.SUPPORTED_LEVELS
    default_levels = [level for level in DEFAULT_LEVELS if level in supported_levels] or supported_levels[-1:]
    parser = argparse.ArgumentParser(prog="python3 run.py wheel", description=__doc__)
    parser.add_argument(
        "--cpu",
        action="append",
        choices=supported_levels,
        help=f"a CPU level to include; may be repeated (default: {' and '.join(default_levels)})",
    )
    build_wheel(parser.parse_args().cpu or default_levels)


if __name__ == "__main__":
    main()
