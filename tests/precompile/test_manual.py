"""After `precompile`, nothing that the manual shows is compiled.

These tests use the checkout's own cache, so they share each compilation with the other tests.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from fastneighbors.core.jit.cache_directories import MANIFEST_NAME
from fastneighbors.core.jit.cpu_target import PORTABLE_LEVEL

ROOT = Path(__file__).parents[2]

EXAMPLES_SOURCE = """
import importlib, json, pathlib, sys, pytest
from fastneighbors.core.jit.decorators import KERNELS
from fastneighbors.core.jit.sources import get_sources
from fastneighbors.precompile.build import WORKLOAD_MODULES, find_used_entries

exit_code = pytest.main(["-q", "-p", "no:cacheprovider", "tests/test_docs.py", "-k", "documented_output"])
for package in WORKLOAD_MODULES:
    for module in get_sources(package).modules:
        importlib.import_module(module)
report = {
    "used": {name: str(signature) for (_, name), signature in find_used_entries().items()},
    "compiled": [kernel.__name__ for kernel in KERNELS if kernel.stats.cache_misses],
    "defined": [kernel.__name__ for kernel in KERNELS],
}
pathlib.Path(sys.argv[1]).write_text(json.dumps(report))
sys.exit(exit_code)
"""


def run_python(*arguments):
    environment = os.environ | {"FASTNEIGHBORS_PROGRESS": ""}
    command = [sys.executable, *arguments]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def test_precompile_covers_the_manual_and_every_kernel(tmp_path):
    result = run_python("-m", "fastneighbors", "precompile", "--cpu", PORTABLE_LEVEL or "native")
    assert "Compiling kernels" in result.stderr
    # The manifests are compared too, since the cache may also hold kernels that other tests have compiled.
    directories = [Path(line.partition(" kernels are in ")[2]) for line in result.stdout.splitlines()]
    entries = {name for path in directories for name in (path / MANIFEST_NAME).read_text().split()}

    run_python("-c", EXAMPLES_SOURCE, tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["used"]
    assert {name: signature for name, signature in report["used"].items() if name not in entries} == {}
    assert report["compiled"] == []
    assert set(report["defined"]) == {name.partition(".")[0] for name in entries}
