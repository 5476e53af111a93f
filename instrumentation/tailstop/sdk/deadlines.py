"""Cancels the current task when the ledger says that its time is up."""

import asyncio
import time
from collections.abc import Callable
from types import TracebackType
from typing import Self

from tailstop.guard import Refusal
from tailstop.sdk.errors import KillSignal
from tailstop.sdk.runtime import runtime
from tailstop.sdk.tasks import Cancellable


class Deadline:
    """`check` gives a refusal and the seconds left. It has the last word, since a clock can be stopped or extended."""

    def __init__(self, check: Callable[[], tuple[Refusal | None, float | None]], seconds_left: float | None) -> None:
        self._check = check
        self._seconds_left = seconds_left
        self._stretch = Cancellable()
        self._watchdog = runtime().watchdog
        self._refusal: Refusal | None = None
        self.check_at = 0.0

    def __enter__(self) -> Self:
        if self._seconds_left is not None and self._stretch.__enter__().possible:
            self.check_at = time.monotonic() + self._seconds_left
            self._watchdog.watch(self)
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if (refusal := self.end()) and isinstance(error, asyncio.CancelledError):
            raise KillSignal(refusal) from None

    def end(self) -> Refusal | None:
        """Why the task was cancelled, if this alone did it."""
        self._watchdog.forget(self)
        return self._refusal if self._stretch.end() else None

    def check(self) -> None:
        self._refusal, seconds_left = self._check()
        if self._refusal:
            self._stretch.interrupt()
        if self._refusal or seconds_left is None:
            self._watchdog.forget(self)
        else:
            self.check_at = time.monotonic() + seconds_left

    def abandon(self) -> None:
        self._watchdog.forget(self)
