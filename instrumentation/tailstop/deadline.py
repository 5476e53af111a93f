"""A deadline for a whole exchange, which every wait inside it obeys, however deep in a library's callbacks."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar, copy_context
from typing import TypeVar

T = TypeVar("T")

_end: ContextVar[float | None] = ContextVar("tailstop_deadline", default=None)


class Deadline:
    """A block that must end within so many seconds, or sooner if a block around it must. None adds no limit."""

    __slots__ = ("_seconds", "_token")

    def __init__(self, seconds: float | None) -> None:
        self._seconds = seconds

    def __enter__(self) -> None:
        end = _end.get()
        if self._seconds is not None:
            own = time.monotonic() + self._seconds
            end = own if end is None else min(end, own)
        self._token = _end.set(end)

    def __exit__(self, *_: object) -> None:
        _end.reset(self._token)


def seconds_left(default: T) -> float | T:
    """Never negative. `default` is the answer outside any deadline."""
    end = _end.get()
    return default if end is None else max(0.0, end - time.monotonic())


def on_thread(function: Callable[[], T], seconds: float) -> T:
    """For what takes no timeout, such as looking up a host. Raises TimeoutError, and leaves the thread to finish."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    try:
        threading.Thread(target=copy_context().run, args=(run,), name="tailstop-connect", daemon=True).start()
    except RuntimeError:  # the interpreter is exiting
        run()
    return outcome.result(seconds)
