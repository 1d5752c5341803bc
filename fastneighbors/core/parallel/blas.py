"""Limits BLAS to one thread for narrow matrices, since its idle threads spin and compete with the pool's.

Fitting a whitening transform to 1,000,000 x 64 rows on two threads took 0.15 s with the limit and 0.20 s
without it, and 0.27 against 0.49 CPU seconds (best of five on a shared 2-core machine). At 16 columns there
was no difference.
"""

import functools
import threading
from collections.abc import Callable

from threadpoolctl import ThreadpoolController

from fastneighbors.core.parallel.workers import run_off_main_thread

MAX_SINGLE_THREAD_COLUMNS = 64  # Up to this width, BLAS gains almost nothing from threads.

# The limit is process-wide, so two concurrent callers could restore each other's value and leave it at 1.
# `jit.compile_guard` makes each fork wait for this lock.
BLAS_LIMIT_LOCK = threading.RLock()


@functools.cache
def _get_blas_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def run_with_blas_limit[Result](
    n_columns: int, function: Callable[[], Result], max_columns: int = MAX_SINGLE_THREAD_COLUMNS
) -> Result:
    """Call `function`, with BLAS on one thread if `n_columns` is at most `max_columns`.

    Such calls are serialized, so `function` must not wait for another one. They run off the main thread,
    since threadpoolctl's state does not survive Ctrl-C, so a long `function` must call `check_cancelled`.
    """
    if n_columns > max_columns:
        return function()

    def run_limited() -> Result:
        with BLAS_LIMIT_LOCK, _get_blas_controller().limit(limits=1):
            return function()

    return run_off_main_thread(run_limited)
