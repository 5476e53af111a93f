"""Notices a kill or a deadline while a call hangs, and settles the calls that the application has dropped."""

import atexit
import gc
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

from tailstop.errors import log

TICK_SECONDS = 0.1
CHECK_SECONDS = 0.5


class Watched(Protocol):
    check_at: float  # on the monotonic clock

    def check(self) -> None: ...

    def abandon(self) -> None: ...


def next_check(seconds_left: float | None) -> float:
    return time.monotonic() + (CHECK_SECONDS if seconds_left is None else min(CHECK_SECONDS, seconds_left))


class Watchdog:
    def __init__(self) -> None:
        self._closed = False
        self._reset()
        self._start()
        _watchdogs.add(self)
        atexit.register(self.abandon_all)  # after the exporter's and the ledger's, so it runs before them

    def watch(self, watched: Watched) -> None:
        self._watched.add(watched)
        if not self._running:
            self._start()

    def forget(self, watched: Watched) -> None:
        self._watched.discard(watched)

    def soon(self, job: Callable[[], object]) -> None:
        """For a place that must not touch the ledger or take a lock."""
        self._jobs.append(job)

    def abandon_all(self) -> None:
        for watched in list(self._watched):
            watched.abandon()
        self._do_jobs()

    def close(self) -> None:
        self.abandon_all()
        self._closed = True
        atexit.unregister(self.abandon_all)

    def _reset(self) -> None:
        self._watched: set[Watched] = set()
        self._jobs: deque[Callable[[], object]] = deque()
        self._lock = threading.Lock()
        self._running = False

    def _start(self) -> None:
        with self._lock:
            if not self._running:
                try:
                    threading.Thread(target=self._keep_watch, name="tailstop-watchdog", daemon=True).start()
                except RuntimeError:  # the interpreter is exiting
                    return
                self._running = True

    def _keep_watch(self) -> None:
        while not self._closed:
            time.sleep(TICK_SECONDS)
            now = time.monotonic()
            self._jobs.extend([watched.check for watched in list(self._watched) if watched.check_at <= now])
            self._do_jobs()

    def _do_jobs(self) -> None:
        while True:
            try:
                job = self._jobs.popleft()
            except IndexError:
                return
            try:
                job()
            except Exception:
                log.exception("Tailstop failed while watching a call")


_watchdogs: weakref.WeakSet[Watchdog] = weakref.WeakSet()
_collecting_thread = 0


def in_garbage_collector() -> bool:
    """A finaliser can run in the middle of anything, a ledger transaction included."""
    return _collecting_thread == threading.get_ident()


def _note_collection(phase: str, _: dict[str, Any]) -> None:
    global _collecting_thread
    _collecting_thread = threading.get_ident() if phase == "start" else 0


def _forget_the_parents_calls() -> None:
    for watchdog in _watchdogs:
        watchdog._reset()


gc.callbacks.append(_note_collection)
os.register_at_fork(after_in_child=_forget_the_parents_calls)
