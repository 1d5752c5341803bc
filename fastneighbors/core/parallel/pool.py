"""The parallel execution of tasks, which Ctrl-C can interrupt between items and at each yield."""

import functools
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from numbers import Integral
from typing import Self

import joblib

from fastneighbors.core.parallel.locks import register_fork_hooks
from fastneighbors.core.parallel.progress import Progress
from fastneighbors.core.parallel.workers import WorkGroup

# A long task is a generator. At intervals of well under a second, it yields the amount of work done since
# its last yield. It is not resumed if the job has failed or been interrupted.
type TaskGenerator = Iterator[float]

# The minimum work for which threads are used. Waking a thread and passing it the GIL takes a quarter of it.
MIN_PARALLEL_SECONDS = 3e-4


@functools.cache
def _count_cores() -> int:
    n_cores: int = joblib.cpu_count()  # This respects CPU affinity and container quotas.
    return n_cores


@functools.cache
def _count_default_threads() -> int:
    limit = os.environ.get("OMP_NUM_THREADS", "")  # joblib and Dask set this to limit each worker.
    return min(_count_cores(), int(limit)) if limit.isdecimal() and int(limit) else _count_cores()


register_fork_hooks(after_in_child=_count_cores.cache_clear)
register_fork_hooks(after_in_child=_count_default_threads.cache_clear)


def count_threads(n_jobs: int | None) -> int:
    """Return the number of threads for the parameter `n_jobs`.

    None means all cores, limited by `OMP_NUM_THREADS`. As in joblib, -1 means all cores and -2 all but one.
    """
    if n_jobs is None:
        return _count_default_threads()
    if not isinstance(n_jobs, Integral) or n_jobs == 0:
        raise ValueError(f"n_jobs must be None or an integer other than 0, not {n_jobs!r}.")
    return int(n_jobs) if n_jobs > 0 else max(1, _count_cores() + 1 + int(n_jobs))


class Job:
    """The thread count and the progress bar of one public call.

    The amounts that tasks yield or pass to `advance_progress` add up to `total`. With `total=0`, there is no
    progress bar. `is_verbose` shows the bar at once, instead of after a delay.
    """

    def __init__(
        self, n_jobs: int | None, label: str = "", total: float = 0, is_verbose: bool = False
    ) -> None:
        self.n_threads = count_threads(n_jobs)
        self._progress = Progress(label, total, is_verbose)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._progress.close()

    def without_progress(self) -> Job:
        """Return a job with the same thread count, for work that does not count toward `total`."""
        return _get_silent_job(self.n_threads)

    def count_useful_threads(self, estimated_seconds: float) -> int:
        """Return `n_threads`, or 1 if `estimated_seconds` of serial work is too short to parallelize."""
        return self.n_threads if estimated_seconds >= MIN_PARALLEL_SECONDS else 1

    def advance_progress(self, amount: float) -> None:
        """Add `amount` to the completed work. Any thread may call this."""
        self._progress.advance_progress(amount)

    def run[Item](self, task: Callable[[Item], TaskGenerator | None], items: Sequence[Item]) -> None:
        """Call `task` on every item, starting them in order. No task is still running when this returns.

        If several tasks fail, the error of the one with the lowest item index is raised.
        """
        if len(items) <= 1 or self.n_threads == 1:
            for item in items:
                for amount in task(item) or ():
                    self._progress.advance_progress(amount)
            return

        pending = deque(enumerate(items))
        errors: dict[int, Exception] = {}
        group = WorkGroup()

        def run_pending_items() -> None:
            while not group.is_cancelled:
                try:
                    item_index, item = pending.popleft()
                except IndexError:
                    return
                try:
                    for amount in task(item) or ():
                        if group.is_cancelled:
                            return
                        self._progress.advance_progress(amount)
                except Exception as error:
                    errors[item_index] = error
                    group.is_cancelled = True

        group.run(run_pending_items, min(self.n_threads, len(items)) - 1)
        if errors:
            raise errors[min(errors)]


@functools.cache
def _get_silent_job(n_threads: int) -> Job:
    return Job(n_threads)
