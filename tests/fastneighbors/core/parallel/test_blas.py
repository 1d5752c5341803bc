"""The limit on BLAS's threads holds only while it is needed."""

import time
from concurrent.futures import ThreadPoolExecutor

from threadpoolctl import ThreadpoolController

from fastneighbors.core.parallel.blas import run_with_blas_limit


def test_concurrent_callers_restore_the_original_limit():
    controller = ThreadpoolController().select(user_api="blas")

    def get_limits():
        return [library["num_threads"] for library in controller.info()]

    def get_limits_during_call(n_columns, seconds=0.0):
        return run_with_blas_limit(n_columns, lambda: time.sleep(seconds) or get_limits())

    with ThreadPoolExecutor(2) as executor:
        before = get_limits()
        assert list(executor.map(get_limits_during_call, [8, 8], [0.02, 0.04])) == [[1] * len(before)] * 2
        assert get_limits() == get_limits_during_call(1000) == before
