"""Waiting for a store with a deadline. The work runs on a thread of its own, which a hung store may keep."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from tailstop.errors import log

Result = TypeVar("Result")

LONGEST_SECONDS = 1800  # for one query or change, on a store that shows no sign of trouble


def in_thread(work: Callable[[], Result]) -> Future[Result]:
    """Unlike an executor's, the thread does not hold up the process's exit."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="tailstop-store", daemon=True).start()
    return future


def within(seconds: float, ask: Callable[[], Result], otherwise: Result) -> Result:
    """What `ask` returns, unless it fails or takes too long."""
    try:
        return in_thread(ask).result(seconds)
    except Exception as error:
        log.warning("going on without the store: %s", str(error) or f"it gave no answer in {seconds:g} s")
        return otherwise
