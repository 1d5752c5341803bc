"""Progress bars."""

import io
import sys

import numpy as np
import pytest

from fastneighbors import NeighborIndex
from fastneighbors.core.parallel import progress
from trees import RandomForestRegressor


@pytest.mark.parametrize(
    ("is_terminal", "is_notebook", "setting", "delay_seconds", "is_shown"),
    [
        (True, False, "", 0, True),
        (False, True, "", 0, True),
        (False, False, "1", 0, True),
        (False, False, "", 0, False),
        (True, False, "0", 0, False),
        (True, False, "", 3600, False),
    ],
)
def test_progress_bar_appears_after_delay_in_terminals_and_notebooks(
    monkeypatch, is_terminal, is_notebook, setting, delay_seconds, is_shown
):
    stderr = io.StringIO()
    stderr.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stderr)
    monkeypatch.setattr(progress, "PROGRESS_DELAY_SECONDS", delay_seconds)
    monkeypatch.setenv("FASTNEIGHBORS_PROGRESS", setting)
    if is_notebook:
        monkeypatch.setitem(sys.modules, "ipykernel", sys)
    NeighborIndex(np.eye(5)).query(k=1)
    RandomForestRegressor(4).fit(np.eye(5), np.arange(5))
    assert [label in stderr.getvalue() for label in ("Searching", "Growing trees")] == [is_shown] * 2


def test_progress_is_disabled_if_stderr_has_no_isatty(monkeypatch):
    monkeypatch.setattr(sys, "stderr", object())
    monkeypatch.delenv("FASTNEIGHBORS_PROGRESS", raising=False)
    assert not progress.is_progress_enabled()
