"""The compile notice, with a fake clock that advances by a fixed amount on each call."""

import itertools
import sys
from types import SimpleNamespace

import numba
import pytest
from numba.core.caching import NullCache

from fastneighbors.core.jit import compile_notice, decorators
from fastneighbors.core.jit.decorators import inline, kernel


def double_value(value):
    return 2 * value


@pytest.fixture
def reset_notice(monkeypatch, tmp_path):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("FASTNEIGHBORS_PROGRESS", "1")

    def reset(seconds_per_call=compile_notice.NOTICE_DELAY_SECONDS):
        monkeypatch.setattr(compile_notice.COMPILE_NOTICE, "__dict__", vars(compile_notice.CompileNotice()))
        monkeypatch.setattr(
            compile_notice, "time", SimpleNamespace(monotonic=itertools.count(0, seconds_per_call).__next__)
        )

    return reset


def test_notice_is_printed_once_and_not_for_cached_kernel(reset_notice, capsys):
    reset_notice()
    kernel(double_value)(1)
    kernel(double_value)(1.0)
    out, err = capsys.readouterr()
    assert (out, err.count("\n"), "kept on disk" in err) == ("", 1, True)
    assert "python -m fastneighbors precompile" in err
    reset_notice()
    kernel(double_value)(1)
    assert not capsys.readouterr().err


def test_compile_time_of_other_numba_code_is_not_counted(reset_notice, capsys):
    reset_notice(0.6 * compile_notice.NOTICE_DELAY_SECONDS)
    numba.njit(double_value)(1)
    kernel(double_value)(1)
    numba.njit(double_value)(1.0)
    assert not capsys.readouterr().err
    kernel(double_value)(1.0)
    assert "compiling" in capsys.readouterr().err


def test_notice_is_printed_before_slow_compilation_ends(reset_notice, capsys):
    messages = []

    def stub(value):
        raise NotImplementedError

    @numba.extending.overload(stub)
    def record_stderr(value):
        messages.append(capsys.readouterr().err)
        return lambda value: value

    reset_notice()
    first = inline(lambda value: value)
    kernel(lambda value: stub(first(value)))(1)
    assert "compiling" in messages[0]


@pytest.mark.parametrize(
    ("setting", "is_terminal", "is_printed"), [("", True, True), ("", False, False), ("0", True, False)]
)
def test_notice_follows_progress_setting(reset_notice, monkeypatch, capsys, setting, is_terminal, is_printed):
    reset_notice()
    monkeypatch.setenv("FASTNEIGHBORS_PROGRESS", setting)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    kernel(double_value)(1)
    assert bool(capsys.readouterr().err) == is_printed


def test_notice_names_cache_variable_if_there_is_no_cache(reset_notice, monkeypatch, capsys):
    reset_notice()
    monkeypatch.setattr(decorators, "open_cache", lambda function: NullCache())
    kernel(double_value)(1)
    assert "NUMBA_CACHE_DIR" in capsys.readouterr().err
