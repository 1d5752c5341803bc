"""Stress tests for Ctrl-C and fork. `test_interrupts.py` runs each in a process of its own."""

import atexit
import contextlib
import faulthandler
import io
import os
import random
import signal
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numba.extending import overload
from threadpoolctl import ThreadpoolController
from tqdm import tqdm

from fastneighbors.core.jit.decorators import kernel
from fastneighbors.core.parallel.blas import run_with_blas_limit
from fastneighbors.core.parallel.locks import run_exclusively
from fastneighbors.core.parallel.ordered_executor import OrderedExecutor
from fastneighbors.core.parallel.pool import Job


def run_on_thread(function):
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(function).result()


def run_in_child(function):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        pid = os.fork()
    if not pid:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            function()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0


def interrupt_repeatedly(function, check_state, n_interrupts=2000):
    """Raise `KeyboardInterrupt` from a signal handler at random times, while `function` runs in a loop."""

    def raise_interrupt(signal_number, frame):
        # Python discards an exception in a finalizer, so the loop below also has a flag.
        delivered.append(signal_number)
        raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, raise_interrupt)
    rng = random.Random(0)
    function()
    for _ in range(n_interrupts):
        delivered = []
        try:
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, 5e-4))
            while not delivered:
                function()
        except KeyboardInterrupt:
            pass
        check_state()


def check_pool_has_three_threads():
    barrier = threading.Barrier(3, timeout=30)
    Job(3).run(lambda _: iter([barrier.wait()]), range(3))


def interrupt_pool():
    running_threads = set()

    def run_item(item):
        if threading.get_ident() != threading.main_thread().ident:
            running_threads.add(threading.get_ident())
            time.sleep(1e-5)
            running_threads.remove(threading.get_ident())

    def check_state():
        assert not running_threads
        check_pool_has_three_threads()

    interrupt_repeatedly(lambda: Job(3).run(run_item, range(8)), check_state)


def interrupt_locks():
    owner = OrderedExecutor()

    def run_ordered_job():
        run_exclusively(owner, lambda: run_exclusively(owner, int))
        ordered = OrderedExecutor()
        Job(2).run(lambda index: ordered.submit(index, int), range(6))

    interrupt_repeatedly(run_ordered_job, lambda: run_on_thread(lambda: run_exclusively(owner, int)))


def interrupt_progress():
    def run_verbose_job():
        with Job(2, "Testing", 4, is_verbose=True) as job:
            job.run(lambda _: iter([1]), range(4))

    def check_state():
        run_on_thread(run_verbose_job)
        run_on_thread(lambda: tqdm.write("", sys.stderr))

    with contextlib.redirect_stderr(io.StringIO()) as output:
        interrupt_repeatedly(run_verbose_job, check_state, 1000)
    assert "Testing" in output.getvalue()


def get_blas_limits(controller):
    return [library["num_threads"] for library in controller.info()]


def interrupt_blas_limit():
    controller = ThreadpoolController().select(user_api="blas")
    expected = get_blas_limits(controller)

    def check_state():
        assert get_blas_limits(controller) == expected
        assert set(run_with_blas_limit(8, lambda: get_blas_limits(controller))) <= {1}

    interrupt_repeatedly(lambda: run_with_blas_limit(8, int), check_state, 1000)


def make_slow_kernel(on_compile):
    def identity(value): ...

    @overload(identity)
    def compile_identity(value):
        on_compile()
        return lambda value: value

    return kernel(lambda value: identity(value) + 1)


def interrupt_compilation():
    was_interrupted = threading.Event()

    def interrupt_once():
        if not was_interrupted.is_set():
            os.kill(os.getpid(), signal.SIGINT)
            was_interrupted.wait()  # Ctrl-C must not wait for the compiler.

    signal.signal(signal.SIGINT, signal.default_int_handler)
    increment = make_slow_kernel(interrupt_once)
    try:
        increment(1)
    except KeyboardInterrupt:
        was_interrupted.set()
    assert was_interrupted.is_set()
    assert run_on_thread(lambda: increment(1)) == 2


def fork_during_compilation():
    has_started = threading.Event()
    increment = make_slow_kernel(lambda: has_started.set() or time.sleep(0.3))
    threading.Thread(target=increment, args=[1]).start()
    has_started.wait()
    run_in_child(lambda: np.testing.assert_equal(increment(1.5), 2.5))


def fork_while_locks_are_held():
    controller = ThreadpoolController().select(user_api="blas")
    expected = get_blas_limits(controller)
    owner = OrderedExecutor()
    has_started = threading.Event()
    has_forked = threading.Event()

    def hold_locks():
        with tqdm.get_lock():
            run_with_blas_limit(8, lambda: has_started.set() or time.sleep(0.3))
            has_forked.wait()

    def check_state():
        assert get_blas_limits(controller) == expected
        run_exclusively(owner, lambda: run_with_blas_limit(8, int))
        with Job(1, "Testing", 1, is_verbose=True) as job:
            job.advance_progress(1)
        check_pool_has_three_threads()

    check_pool_has_three_threads()
    threading.Thread(target=run_exclusively, args=[owner, hold_locks], daemon=True).start()
    has_started.wait()
    run_in_child(check_state)
    has_forked.set()


def run_job_at_shutdown():
    class Finalizer:
        def __del__(self, job=Job(3), write=os.write):  # noqa: B008
            job.run(lambda _: write(1, b"f") and None, range(3))

    check_pool_has_three_threads()
    sys.finalizer = Finalizer()
    atexit.register(Job(5).run, lambda _: os.write(1, b"a") and None, range(5))
    atexit.register(kernel(lambda value: value), 1)


def run_scenario(name):
    faulthandler.dump_traceback_later(100, exit=True, file=sys.__stderr__)
    globals()[name]()
