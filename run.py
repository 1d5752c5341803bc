"""Runs one job in a virtual environment: python3 run.py {test,demo,bench,lint,wheel} [arguments]"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent

# Each job has the package extra of the same name. Further arguments go to its last command.
JOBS = {
    "test": [["pytest", "--numprocesses=auto", "--maxprocesses=4", "--dist=worksteal"]],
    "demo": [["python", "-m", "bench.demo"]],
    "bench": [["python", "-m", "bench.report"]],
    "lint": [["ruff", "check"], ["ruff", "format", "--check"], ["lint-imports"], ["mypy"]],
    "wheel": [["python", "tools/build_wheel.py"]],
}


def run_command(*arguments: str | Path) -> None:
    if exit_status := subprocess.call(arguments, cwd=ROOT):
        sys.exit(exit_status)


def find_benchmark_python() -> str:
    """Return Python 3.14 if it is installed, since the fastest rivals have no build for later versions."""
    path = shutil.which("python3.14")
    # A version manager's shim is on the path even where its interpreter is not selected.
    is_usable = path and subprocess.run([path, "--version"], capture_output=True).returncode == 0
    return path if is_usable else sys.executable


def run_job(job: str = "", *arguments: str) -> None:
    if job not in JOBS:
        sys.exit(__doc__)
    environment = ROOT / (".venv-bench" if job == "bench" else ".venv")
    script_directory = environment / ("Scripts" if os.name == "nt" else "bin")
    if not script_directory.exists():
        run_command(find_benchmark_python() if job == "bench" else sys.executable, "-m", "venv", environment)
    print(f"Installing what '{job}' needs into {environment.name}", flush=True)
    run_command(script_directory / "python", "-m", "pip", "install", "--quiet", "--editable", f".[{job}]")
    *earlier_commands, last_command = JOBS[job]
    for program, *options in [*earlier_commands, [*last_command, *arguments]]:
        run_command(script_directory / program, *options)


if __name__ == "__main__":
    run_job(*sys.argv[1:])
