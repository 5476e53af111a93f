"""Notices a kill or a deadline while a call waits, and interrupts the wait.

One thread for each guard asks the ledger about every call in flight, a few times a second. So neither a stream nor an
event loop has to.
"""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from types import TracebackType
from typing import Any, Protocol, Self

from tailstop.core.refusal import Refusal
from tailstop.errors import log

TICK_SECONDS = 0.05
CHECK_SECONDS = 0.25


class Watched(Protocol):
    check_at: float  # on the monotonic clock

    def check(self) -> None: ...

    def abandon(self) -> None:
        """The process is ending."""


def next_check_in(seconds_left: float | None) -> float:
    return CHECK_SECONDS if seconds_left is None else min(CHECK_SECONDS, seconds_left)


class Watchdog:
    def __init__(self) -> None:
        self._closed = False
        self.reset()
        self._start()

    def watch(self, watched: Watched) -> None:
        self._watched.add(watched)
        if not self._running:
            self._start()

    def forget(self, watched: Watched) -> None:
        self._watched.discard(watched)

    def soon(self, job: Callable[[], object]) -> None:
        """Runs the job on the watchdog's thread. A finaliser may call this, since it takes no lock."""
        self._jobs.append(job)

    def is_watching(self, watched: Watched) -> bool:
        return watched in self._watched

    def abandon_all(self) -> None:
        for watched in list(self._watched):
            watched.abandon()
        self._do_jobs()

    def close(self) -> None:
        self.abandon_all()
        self._closed = True

    def reset(self) -> None:
        """A forked child has no thread, and the calls in flight are its parent's."""
        self._watched: set[Watched] = set()
        self._jobs: deque[Callable[[], object]] = deque()
        self._lock = threading.Lock()
        self._running = False

    def _start(self) -> None:
        with self._lock, suppress(RuntimeError):  # the interpreter is exiting
            if not self._running:
                threading.Thread(target=self._keep_watch, name="tailstop-watchdog", daemon=True).start()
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


def on_asyncio() -> bool:
    """A coroutine that is not on asyncio is on Trio, which httpx supports through anyio."""
    return asyncio._get_running_loop() is not None


class Interrupted(Exception):
    pass


class Interrupter:
    """A block of an asyncio task that another thread can end with Interrupted. Outside asyncio it does nothing."""

    def __init__(self) -> None:
        self.loop: asyncio.AbstractEventLoop | None = None  # that of the latest block
        self._task: asyncio.Task[Any] | None = None
        self._cancelled = False

    def __enter__(self) -> Self:
        self.loop = asyncio._get_running_loop()
        self._task = asyncio.current_task(self.loop) if self.loop else None
        self._cancelled = False
        self._cancelling_before = self._task.cancelling() if self._task else 0
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if self.end() and isinstance(error, asyncio.CancelledError):
            raise Interrupted from None

    def end(self) -> bool:
        """Whether the task was cancelled by `interrupt` and by nobody else."""
        task, self._task = self._task, None
        return bool(task and self._cancelled and task.uncancel() <= self._cancelling_before)

    def interrupt(self) -> None:
        if self.loop:
            with suppress(RuntimeError):  # the loop has closed
                self.loop.call_soon_threadsafe(self._cancel)

    def _cancel(self) -> None:
        if self._task and not self._cancelled:
            self._cancelled = self._task.cancel()


class Stopped(Exception):
    def __init__(self, refusal: Refusal) -> None:
        self.refusal = refusal


class Watch:
    """A block of an asyncio task that ends with `error` as soon as `check` gives a refusal.

    `check` first runs after `seconds`. It also says when to run it again, and None is never.
    """

    def __init__(
        self,
        watchdog: Watchdog,
        check: Callable[[], tuple[Refusal | None, float | None]],
        seconds: float | None,
        error: Callable[[Refusal], BaseException] = Stopped,
    ) -> None:
        self._watchdog, self._check, self._seconds, self._error = watchdog, check, seconds, error
        self._interrupter = Interrupter()
        self._refusal: Refusal | None = None
        self.check_at = 0.0

    def __enter__(self) -> Self:
        if self._seconds is not None and self._interrupter.__enter__().loop:
            self.check_at = time.monotonic() + self._seconds
            self._watchdog.watch(self)
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if (refusal := self.end()) and isinstance(error, asyncio.CancelledError):
            raise self._error(refusal) from None

    def end(self) -> Refusal | None:
        """Why the task was cancelled, if this watch alone did it."""
        self._watchdog.forget(self)
        return self._refusal if self._interrupter.end() else None

    def check(self) -> None:
        self._refusal, seconds = self._check()
        if self._refusal:
            self._interrupter.interrupt()
        if self._refusal or seconds is None:
            self._watchdog.forget(self)
        else:
            self.check_at = time.monotonic() + seconds

    def abandon(self) -> None:
        self._watchdog.forget(self)
