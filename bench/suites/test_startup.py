"""The time that a new process spends compiling kernels, importing, and loading kernels."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from bench.rivals import N_THREADS

ROOT = Path(__file__).parents[2]

FIRST_USE_SCRIPT = """
import numpy, fastneighbors, trees
X = numpy.random.default_rng(0).random((2000, 20))
for model in fastneighbors.KNNClassifier(), trees.RandomForestClassifier():
    assert model.fit(X, X[:, 0] > 0.5).score(X, X[:, 0] > 0.5) > 0.9
"""
# It prints the seconds that Numba spent compiling, which exclude loading from the cache.
ORDINARY_USE_SCRIPT = """
import numpy, pandas, fastneighbors, trees
from numba.core.event import install_timer

rng = numpy.random.default_rng(0)
X = rng.random((5000, 20))
labels, values = X[:, 0] > 0.5, X[:, 0] + X[:, 1]
frame = pandas.DataFrame(X).add_prefix("x").assign(town=rng.choice(list("abc"), len(X)))
frame.loc[::10, "x2"] = numpy.nan
seconds = []
with install_timer("numba:compile", seconds.append):
    for table in X, X.astype(numpy.float32), frame:
        assert trees.RandomForestClassifier(10).fit(table, labels).score(table, labels) > 0.9
        assert trees.RandomForestRegressor(10).fit(table, values).score(table, values) > 0.9
        assert fastneighbors.KNNClassifier().fit(table, labels).score(table, labels) > 0.9
    for rows in X, X.astype(numpy.float32), pandas.DataFrame(X):
        assert (fastneighbors.NeighborIndex(rows).query(rows[:100])[1][:, 0] == range(100)).all()
print(sum(seconds))
"""


@pytest.fixture
def run_python(tmp_path):
    """Run Python on a new installation of the packages, which has no kernels."""
    for package in ("fastneighbors", "trees"):
        shutil.copytree(ROOT / package, tmp_path / package, ignore=shutil.ignore_patterns("__pycache__"))
    environment = os.environ | {
        "NUMBA_CACHE_DIR": str(tmp_path / "kernels"),
        "XDG_CACHE_HOME": str(tmp_path / "user cache"),
        "PYTHONDONTWRITEBYTECODE": "",
    }

    def run(*arguments):
        return subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, env=environment, text=True)

    run("-m", "compileall", "-q", ".")  # As pip does.
    return run


def test_first_process(benchmark, run_timed, record_row, run_python):
    run_timed("first use", lambda: run_python("-c", FIRST_USE_SCRIPT), 1)
    record_row(
        "first use", case="one KNN and one forest, with nothing compiled", seconds=benchmark.stats["min"]
    )


def test_next_process(benchmark, run_timed, record_row, run_python):
    run_python("-c", FIRST_USE_SCRIPT)
    run_timed("first use", lambda: run_python("-c", FIRST_USE_SCRIPT), 3)
    record_row("first use", case="the same in the next process, with imports", seconds=benchmark.stats["min"])


def test_compile_time_of_ordinary_use(run_once, record_row, run_python):
    seconds = float(run_once(lambda: run_python("-c", ORDINARY_USE_SCRIPT)))
    case = "compile time of both forests, KNN and an index, on float64, float32 and a data frame"
    record_row("first use", case=case, seconds=seconds)


def test_compile_time_after_precompile(benchmark, run_timed, record_row, run_python):
    run_timed("precompile", lambda: run_python("-m", "fastneighbors", "precompile", f"--jobs={N_THREADS}"), 1)
    seconds = float(run_python("-c", ORDINARY_USE_SCRIPT))
    record_row("first use", case="the same after `precompile`", seconds=seconds)
    record_row("first use", case="`precompile` itself", seconds=benchmark.stats["min"])
