"""Runs callbacks in a fixed order, so that a floating-point sum does not depend on thread timing."""

from collections.abc import Callable

from fastneighbors.core.parallel.locks import run_exclusively


class OrderedExecutor:
    """Runs callbacks from any thread one at a time, in the order of their indices 0, 1, 2 and so on."""

    def __init__(self) -> None:
        self._pending: dict[int, Callable[[], object]] = {}
        self._next_index = 0

    def submit(self, index: int, callback: Callable[[], object]) -> None:
        """Queue `callback`, and run every queued callback whose predecessors have all run."""

        def run_ready_callbacks() -> None:
            self._pending[index] = callback
            while self._next_index in self._pending:
                self._pending.pop(self._next_index)()
                self._next_index += 1

        run_exclusively(self, run_ready_callbacks)
