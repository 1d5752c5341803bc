"""The command line: python -m fastneighbors precompile [--cpu LEVEL] [--jobs N]"""

import argparse
import os
import sys

from fastneighbors.core.jit.cpu_levels import CPU_LEVELS

_MAX_DEFAULT_PROCESSES = 8  # Each takes about 1 GB, and more would mostly wait for the kernels they share.
_INTERRUPTED_STATUS = 130


def _parse_process_count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m fastneighbors")
    description = "Compile the kernels of fastneighbors and trees now, so that no later process has to."
    command = parser.add_subparsers(required=True).add_parser(
        "precompile", help=description, description=description
    )
    command.add_argument(
        "--cpu",
        choices=["native", *CPU_LEVELS],
        default="native",
        help="compile for this machine (the default), or for every CPU of a level",
    )
    command.add_argument(
        "--jobs",
        type=_parse_process_count,
        help=f"the number of processes (default: one for each core, at most {_MAX_DEFAULT_PROCESSES})",
    )
    return parser.parse_args()


def main() -> None:
    arguments = _parse_arguments()
    # Numba reads its variables at import, so the imports follow. The worker processes inherit them.
    os.environ["FASTNEIGHBORS_PORTABLE"] = "0"
    if arguments.cpu != "native":
        os.environ |= {"NUMBA_CPU_NAME": arguments.cpu, "NUMBA_CPU_FEATURES": ""}
    from fastneighbors.core.jit.cpu_target import MISSING_FEATURES
    from fastneighbors.core.parallel.pool import count_threads
    from fastneighbors.precompile.build import build_kernels

    if arguments.cpu != "native" and MISSING_FEATURES:
        sys.exit(f"--cpu {arguments.cpu} needs a CPU with {', '.join(MISSING_FEATURES)}. Pass a lower level.")
    try:
        entry_counts = build_kernels(arguments.jobs or min(count_threads(-1), _MAX_DEFAULT_PROCESSES))
    except (RuntimeError, OSError) as error:
        sys.exit(f"precompile failed: {error}")
    except KeyboardInterrupt:
        print("precompile was interrupted. Run it again to compile the remaining kernels.", file=sys.stderr)
        sys.exit(_INTERRUPTED_STATUS)
    for directory, entry_count in entry_counts.items():
        print(f"{entry_count} kernels are in {directory}")


if __name__ == "__main__":
    main()
