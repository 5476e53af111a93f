"""Delivers the outbox on threads of its own, one for each lane that has mail, so that no endpoint holds up another."""

import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from tailstop import process
from tailstop.errors import log
from tailstop.ledger import outbox
from tailstop.ledger.errors import LedgerUnreachable
from tailstop.ledger.outbox import Letter
from tailstop.ledger.transaction import Lane, Transaction

EXIT_WAIT_SECONDS = 2.0


class Courier:
    def __init__(self, transact: Callable[[Callable[[Transaction], Any], bool], Any], collector: bool) -> None:
        self._transact, self._collector = transact, collector
        self._closed = False
        self._reset()
        process.after_fork(self._reset)

    def start(self, lanes: Iterable[Lane]) -> None:
        with self._lock:
            for lane in lanes:
                self._woken.add(lane)
                if lane not in self._threads and not self._closed:
                    self._spawn(lane)

    def retry(self) -> None:
        self.start(self._transact(outbox.due_lanes, False))

    def wait(self, seconds: float) -> None:
        give_up = time.monotonic() + seconds
        for thread in list(self._threads.values()):
            thread.join(max(0.0, give_up - time.monotonic()))

    def close(self) -> None:
        self.wait(EXIT_WAIT_SECONDS)
        self._closed = True

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._threads: dict[Lane, threading.Thread] = {}
        self._woken: set[Lane] = set()

    def _spawn(self, lane: Lane) -> None:
        thread = threading.Thread(target=self._work, args=(lane,), name="tailstop-webhook", daemon=True)
        try:
            thread.start()
            self._threads[lane] = thread
            # Python waits for this second thread at exit, in a multiprocessing child too, but only so long.
            threading.Thread(target=thread.join, args=(EXIT_WAIT_SECONDS,), daemon=False).start()
        except RuntimeError:
            log.warning('the process is exiting, so the webhook "%s" waits for the next one', lane[0])

    def _work(self, lane: Lane) -> None:
        while True:
            with self._lock:
                if lane not in self._woken or self._closed:
                    del self._threads[lane]
                    return
                self._woken.discard(lane)
            try:
                self._drain(lane)
            except LedgerUnreachable as error:
                log.warning("webhooks wait: %s", error)
            except Exception:
                log.exception("Tailstop failed while delivering a webhook")

    def _drain(self, lane: Lane) -> None:
        with process.importing():
            from tailstop.webhooks.sending import post

        while not self._closed and (letter := self._transact(partial(self._claim, lane=lane), True)):
            delivery = letter.delivery
            status, error = post(letter.endpoint, delivery.id, letter.notice)
            if error:
                log.warning('the webhook "%s" was not delivered: %s', delivery.webhook, error)
            self._transact(partial(outbox.record_attempt, delivery_id=delivery.id, status=status, error=error), True)

    def _claim(self, tx: Transaction, lane: Lane) -> Letter | None:
        """An agent's process may lack the collector's secrets, and then leaves the letter to it."""
        from tailstop.webhooks.sending import unset_variable

        letter = outbox.next_in(tx, lane)
        if letter is None or (unset_variable(letter.endpoint) and not self._collector):
            return None
        outbox.claim(tx, letter)
        return letter
