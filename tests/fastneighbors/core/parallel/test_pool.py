"""Thread counts, errors and interrupts in `Job`."""

import _thread
import multiprocessing
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fastneighbors import KNNRegressor
from fastneighbors.core.parallel import progress, workers
from fastneighbors.core.parallel.pool import Job, count_threads
from trees import RandomForestRegressor


@pytest.fixture(autouse=True)
def enable_keyboard_interrupt():
    """A shell starts a background job with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_every_item_runs_once_on_requested_thread_count():
    barrier = threading.Barrier(3, timeout=60)
    seen = []

    def run_task(item):
        barrier.wait()
        seen.append((item, threading.get_ident()))

    Job(3).run(run_task, range(30))
    assert sorted(item for item, _ in seen) == list(range(30))
    assert len({thread for _, thread in seen}) == 3


def test_worker_error_propagates_and_cancels_other_tasks():
    def run_task(_):
        while threading.current_thread() is threading.main_thread():
            yield 0
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        Job(2).run(run_task, range(2))


def test_interrupt_stops_all_tasks():
    started = threading.Barrier(3, timeout=60)
    ended = []

    def run_until_interrupted(item):
        try:
            started.wait()
            while threading.current_thread() is not threading.main_thread():
                yield 0
            signal.raise_signal(signal.SIGINT)
        finally:
            ended.append(item)

    with pytest.raises(KeyboardInterrupt):
        Job(3).run(run_until_interrupted, range(9))
    assert sorted(ended) == [0, 1, 2]


def test_interrupted_fit_keeps_previous_model(monkeypatch):
    X = np.random.default_rng(0).random((2000, 6))
    model = RandomForestRegressor(20).fit(X, X[:, 0])
    before = model.predict(X)
    with monkeypatch.context() as patch:
        patch.setattr(progress.Progress, "advance_progress", lambda *_: _thread.interrupt_main())
        with pytest.raises(KeyboardInterrupt):
            model.set_params(n_jobs=1).fit(X, X[:, 1])
    assert_array_equal(model.predict(X), before)


def test_count_threads_resolves_n_jobs():
    cores = joblib.cpu_count()
    assert 1 <= count_threads(None) <= cores
    assert [count_threads(n_jobs) for n_jobs in (5, -1, -2, -999)] == [5, cores, max(cores - 1, 1), 1]


def test_joblib_workers_respect_inner_thread_limit():
    with joblib.parallel_config("loky", inner_max_num_threads=1):
        assert joblib.Parallel(2)(joblib.delayed(count_threads)(None) for _ in range(2)) == [1, 1]


def test_negative_n_jobs_matches_joblib_under_omp_num_threads():
    with joblib.parallel_config("loky", inner_max_num_threads=1):
        counts = joblib.Parallel(2)(joblib.delayed(count_threads)(n_jobs) for n_jobs in (-1, -2))
    assert counts == [joblib.effective_n_jobs(-1), joblib.effective_n_jobs(-2)]


@pytest.fixture(scope="module")
def predict_with_all_models():
    X = np.random.default_rng(0).random((20_000, 6))
    models = [KNNRegressor(5, backend=backend, n_jobs=2) for backend in ("brute", "kdtree")]
    models = [model.fit(X, X[:, 0]) for model in [*models, RandomForestRegressor(8, n_jobs=2)]]
    return lambda _=None: [model.predict(X[:3000] + 0.01) for model in models]


def test_threads_can_share_a_model(predict_with_all_models):
    with ThreadPoolExecutor(4) as executor:
        for predictions in executor.map(predict_with_all_models, range(8)):
            assert_array_equal(predictions, predict_with_all_models())


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_forked_child_starts_new_worker_threads(predict_with_all_models):
    expected = predict_with_all_models()

    def check_child():
        barrier = threading.Barrier(2, timeout=30)
        Job(2).run(lambda _: iter([barrier.wait()]), range(2))
        assert_array_equal(predict_with_all_models(), expected)

    child = multiprocessing.get_context("fork").Process(target=check_child, daemon=True)
    child.start()
    child.join(120)
    assert child.exitcode == 0


def test_error_of_lowest_item_index_is_raised():
    second_has_failed = threading.Event()

    def run_task(item):
        if item:
            second_has_failed.set()
        second_has_failed.wait(60)
        raise ValueError(item)

    with pytest.raises(ValueError, match="0"):
        Job(2).run(run_task, range(2))


def test_job_completes_if_no_thread_can_start(monkeypatch):
    def fail_to_start(*arguments):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(workers, "_pool", workers._ThreadPool())
    monkeypatch.setattr(_thread, "start_new_thread", fail_to_start)
    seen = []
    Job(2).run(seen.append, range(3))
    assert seen == [0, 1, 2]
