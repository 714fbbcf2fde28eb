"""What makes a fork safe. A child gets its parent's locks as they were, without the threads that would release them."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .faults import contained

_RENEWED: dict[type, Callable[[], object]] = {type(make()): make for make in (threading.Lock, threading.RLock)}


def in_child(reset: Callable[[], object]) -> None:
    """Have a forked child call `reset`, to drop what it inherited."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=contained(reset))


def hold_across(take: Callable[[], Iterable[Any]]) -> None:
    """Before a fork, `take` acquires locks and yields each. Parent and child both release them afterwards."""
    forking = threading.local()

    def before() -> None:
        forking.locks = []
        forking.locks.extend(take())

    def after() -> None:
        for lock in vars(forking).pop("locks", ()):
            lock.release()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=before, after_in_parent=after, after_in_child=after)


def renew_locks(*holders: object) -> None:
    """In a child, for the objects of libraries that do not do so themselves."""
    for holder in holders:
        for name, value in list(vars(holder).items()):
            if type(value) in _RENEWED:
                setattr(holder, name, _RENEWED[type(value)]())


def leaf_lock() -> threading.RLock:
    """A lock that no fork happens under. It is for short work, which takes no other such lock."""
    lock = threading.RLock()

    def take() -> Iterator[object]:
        lock.acquire()
        yield lock

    hold_across(take)
    return lock


held_off = leaf_lock()
"""For short work under a lock that a child could not renew."""
