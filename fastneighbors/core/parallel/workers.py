"""The worker threads that all jobs share.

A `KeyboardInterrupt` can be raised between any two calls on the main thread. The executors, events and
threads of the standard library acquire locks in Python code, so it can leave those locks held. Here, every
update of shared state is one atomic C call, and the state is valid after each.
"""

import _thread
import contextlib
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

from fastneighbors.core.parallel.locks import register_fork_hooks

_MAX_THREADS = 1024
_POLL_SECONDS = 0.1  # A signal that is delivered to another thread does not end a blocking call.

_worker_state = threading.local()  # `group` is the `WorkGroup` that a worker thread is serving.


class _Cancelled(BaseException):
    """Unwinds a worker thread whose group has failed or been interrupted."""


def check_cancelled() -> None:
    """Stop this worker thread's call if its group is cancelled. For long loops that cannot yield."""
    group = getattr(_worker_state, "group", None)
    if group and group.is_cancelled:
        raise _Cancelled


class WorkGroup:
    """Concurrent calls of one function, on the calling thread and on worker threads."""

    def __init__(self) -> None:
        self.is_cancelled = False
        self.function: Callable[[], None] | None = None
        self.errors: list[BaseException] = []  # Those that the worker threads raised.
        self._running_threads: set[int] = set()
        self._completions: SimpleQueue[None] = SimpleQueue()

    def run(self, function: Callable[[], None], n_workers: int) -> None:
        """Call `function` here and on up to `n_workers` pool threads, and wait for the calls that started.

        `function` must return soon after `is_cancelled` is set. The calling thread can do all the work,
        so this also returns if no thread can start, as at interpreter shutdown.
        """
        pool = _pool
        try:
            self.function = function
            pool.submit(self, n_workers)
            function()
            self.wait_for_workers()
        finally:
            # No signal handler runs before the first call returns.
            self.is_cancelled = True
            self.function = None
            pool.requested_threads.pop(self, None)
            self.wait_for_workers()
        if self.errors:
            raise self.errors[0]

    def run_on_worker(self) -> None:
        # Registration precedes reading `function`, so the caller either waits for this call or prevents it.
        self._running_threads.add(_thread.get_ident())
        _worker_state.group = self
        try:
            if function := self.function:
                function()
        except _Cancelled:
            pass
        except BaseException as error:
            self.errors.append(error)
            self.is_cancelled = True
        finally:
            function = None  # Its arrays must be freed by the time that the caller returns.
            _worker_state.group = None
            self._running_threads.remove(_thread.get_ident())
            self._completions.put(None)

    def wait_for_workers(self) -> None:
        while self._running_threads:
            self.wait_for_completion()

    def wait_for_completion(self) -> None:
        """Block until a worker's call ends, or for a short timeout so that pending signal handlers run."""
        with contextlib.suppress(Empty):
            self._completions.get(timeout=_POLL_SECONDS)


def run_off_main_thread[Result](function: Callable[[], Result], wait_on_interrupt: bool = True) -> Result:
    """Call `function` on a thread that runs no signal handlers, for library code that Ctrl-C would corrupt.

    After Ctrl-C, `function` continues until it returns or calls `check_cancelled`. Unless
    `wait_on_interrupt` is true, it does so in the background, and the interpreter waits for it at exit.
    """
    if _thread.get_ident() != threading.main_thread().ident:
        return function()
    group = WorkGroup()
    results: list[Result] = []
    group.function = lambda: results.append(function())
    try:
        try:
            # Not a daemon, since native code must not be running when the process destroys static objects.
            _thread.start_joinable_thread(group.run_on_worker, daemon=False)
        except RuntimeError:  # The process is at its thread limit, or the interpreter is shutting down.
            return function()
        while not results and not group.errors:
            group.wait_for_completion()
    finally:
        group.is_cancelled = True
        group.function = None
        if wait_on_interrupt:
            group.wait_for_workers()
    if group.errors:
        raise group.errors[0]
    return results[0]


class _ThreadPool:
    """Grows to the number of threads that the running groups request, so that nested groups get theirs."""

    def __init__(self) -> None:
        self.requested_threads: dict[WorkGroup, int] = {}
        self._thread_ids: list[int] = []
        self._requests: SimpleQueue[WorkGroup] = SimpleQueue()

    def submit(self, group: WorkGroup, n_workers: int) -> None:
        self.requested_threads[group] = n_workers
        n_required = min(sum(self.requested_threads.copy().values()), _MAX_THREADS)
        try:
            while len(self._thread_ids) < n_required:
                self._thread_ids.append(_thread.start_new_thread(self._serve_requests, ()))
        except RuntimeError:  # The process is at its thread limit, or the interpreter is shutting down.
            n_workers = min(n_workers, len(self._thread_ids))
        for _ in range(n_workers):
            self._requests.put(group)

    def _serve_requests(self) -> None:
        while True:
            self._requests.get().run_on_worker()


def _reset_pool() -> None:
    global _pool
    _pool = _ThreadPool()


_pool = _ThreadPool()
register_fork_hooks(after_in_child=_reset_pool)
