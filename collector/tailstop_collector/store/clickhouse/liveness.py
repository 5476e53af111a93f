"""Tells a ClickHouse server that hangs from one that works on a long query.

A caller that has waited a second has the server pinged. Once pings have gone unanswered for SILENCE_SECONDS, all who
wait give up, and new callers are refused at once. They go on sending pings, and the first answer ends that.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import wait
from typing import TypeVar

from tailstop_collector.store import waiting

Result = TypeVar("Result")

PING_EVERY_SECONDS = 1.0
SILENCE_SECONDS = 5.0
PROMPT_SECONDS = 2.0  # below the client's own timeout for a ping


class NoAnswer(Exception):
    pass


class Liveness:
    def __init__(self, ping: Callable[[], bool]) -> None:
        self._ping, self._lock = ping, threading.Lock()
        self._next_ping = 0.0
        self._unanswered_since: float | None = None

    def wait_for(self, exchange: Callable[[], Result], seconds: float) -> Result:
        """An exchange that is given up may still take effect. The store copes, as it does when a collector dies."""
        if self._unanswered_since is not None:
            self._check()
        answer, deadline = waiting.in_thread(exchange), time.monotonic() + seconds
        while not wait([answer], PING_EVERY_SECONDS).done:
            if time.monotonic() > deadline:
                raise NoAnswer(f"it did not finish in {seconds:g} s")
            self._check()
        return answer.result()

    def _check(self) -> None:
        now = time.monotonic()
        with self._lock:
            since = self._unanswered_since or now
            if now >= self._next_ping:
                self._next_ping, self._unanswered_since = now + PING_EVERY_SECONDS, since
                waiting.in_thread(self._send_ping)
        if now - since >= SILENCE_SECONDS:
            raise NoAnswer("it has stopped responding")

    def _send_ping(self) -> None:
        """A prompt failure is no hang. It may come from a proxy that passes only queries."""
        began = time.monotonic()
        if self._ping() or time.monotonic() - began < PROMPT_SECONDS:
            with self._lock:
                self._unanswered_since = None
