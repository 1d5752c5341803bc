"""A progress bar that appears only after `PROGRESS_DELAY_SECONDS`."""

import os
import sys
import time

from tqdm import tqdm

from fastneighbors.core.parallel.locks import run_exclusively

PROGRESS_DELAY_SECONDS = 3.0
_BAR_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {remaining} left"


def is_progress_enabled() -> bool:
    """Return the setting of FASTNEIGHBORS_PROGRESS, or else whether this is a terminal or a notebook."""
    if setting := os.environ.get("FASTNEIGHBORS_PROGRESS"):
        return setting != "0"
    in_notebook = "ipykernel" in sys.modules
    return in_notebook or getattr(sys.stderr, "isatty", bool)()


class _NullLock:
    """A lock that does nothing, to replace tqdm's global lock."""

    def acquire(self, *arguments: object) -> bool:
        return True

    def release(self, *arguments: object) -> None:
        pass

    __enter__ = acquire
    __exit__ = release


class _ProgressBar(tqdm):
    """A tqdm bar that is used only inside `run_exclusively(_ProgressBar, ...)`.

    Ctrl-C or a fork can leave tqdm's global lock held, and its monitor thread takes that lock too.
    """

    monitor_interval = 0

    def __del__(self) -> None:
        """`Progress` closes the bar. tqdm's finalizer fails if Ctrl-C interrupted the constructor."""


_ProgressBar.set_lock(_NullLock())


def write_message(message: str) -> None:
    """Write a line to standard error, above any progress bars."""
    run_exclusively(_ProgressBar, lambda: _ProgressBar.write(message, sys.stderr))


class Progress:
    """Counts the work that any thread has completed, and displays it."""

    def __init__(self, label: str, total: float, is_verbose: bool) -> None:
        self._label = label
        self._total = total
        self._completed = 0.0
        self._show_time = time.monotonic() + PROGRESS_DELAY_SECONDS
        self._is_verbose = is_verbose
        self._bar: _ProgressBar | None = None

    def advance_progress(self, amount: float) -> None:
        if not self._total:
            return
        self._completed += amount  # The count is only displayed, so it needs no lock.
        if (
            self._bar is not None
            or self._is_verbose
            or (time.monotonic() >= self._show_time and is_progress_enabled())
        ):
            run_exclusively(_ProgressBar, self._update_bar)

    def close(self) -> None:
        if self._bar is not None:
            run_exclusively(_ProgressBar, self._bar.close)

    def _update_bar(self) -> None:
        completed = min(self._completed, self._total)
        if self._bar is None:
            self._bar = _ProgressBar(
                desc=self._label,
                total=self._total,
                initial=completed,
                leave=False,
                miniters=0,
                bar_format=_BAR_FORMAT,
            )
        else:
            self._bar.update(completed - self._bar.n)
