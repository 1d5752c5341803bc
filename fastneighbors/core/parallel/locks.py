"""Mutual exclusion that a `KeyboardInterrupt` or a fork cannot leave locked."""

import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

# By `id(owner)`. Locks are stored outside their owners, so that pickles and copies need no special case.
_locks: dict[int, tuple[Any, weakref.ref[Any]]] = {}


def register_fork_hooks(**hooks: Callable[[], object]) -> None:
    """Call `os.register_at_fork`, on the platforms that can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def hold_during_fork(lock: Any) -> None:
    """Make each fork wait for the RLock `lock`. Locks are acquired in reverse order of registration."""
    register_fork_hooks(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


register_fork_hooks(after_in_child=_locks.clear)


def run_exclusively[Result](owner: object, function: Callable[[], Result]) -> Result:
    """Call `function` while no other thread is inside `run_exclusively` for `owner`.

    `owner` is compared by identity and must support weak references. Calls may nest on one thread.
    """
    lock = _get_lock(owner)
    if lock._is_owned():
        return function()
    # In a `with` statement, a signal handler may run after `__enter__` and before the protected block.
    try:
        lock.acquire()
        return function()
    finally:
        # Python runs no signal handler between here and the call. An RLock refuses to be released
        # by a thread that was interrupted before it acquired the lock.
        try:  # noqa: SIM105
            lock.release()
        except RuntimeError:
            pass


def _get_lock(owner: object) -> Any:
    key = id(owner)
    if (entry := _locks.get(key)) is None:
        # The callback is C code: a Python one could receive a KeyboardInterrupt, which would be discarded.
        reference = weakref.ref(owner, functools.partial(_locks.pop, key))
        entry = _locks.setdefault(key, (threading.RLock(), reference))
    return entry[0]
