"""Responses that go on at the provider after their request has ended. Each keeps its hold until its usage is seen."""

import atexit
import os
import time
from collections.abc import Callable

from msgspec import Struct

from tailstop.providers.reading import Reading

PATIENCE_SECONDS = 3600


class Work(Struct):
    run_id: str
    settle: Callable[[Reading | None], object]  # with the reply that ended it, or None for an estimate
    since: float
    pid: int


class Background(dict[str, Work]):
    """By the response's id."""

    def add(self, response_id: str, run_id: str, settle: Callable[[Reading | None], object]) -> None:
        if not self:
            atexit.unregister(self.give_up)
            atexit.register(self.give_up)
        self[response_id] = Work(run_id, settle, time.monotonic(), os.getpid())

    def settle(self, response_id: str, reading: Reading | None) -> None:
        if (work := self.pop(response_id, None)) and work.pid == os.getpid():
            work.settle(reading)

    def give_up(self, run_id: str | None = None, older_than: float = 0) -> None:
        for response_id, work in list(self.items()):
            if run_id in (None, work.run_id) and time.monotonic() - work.since >= older_than:
                self.settle(response_id, None)
