"""The one thread that writes, and the bounded queue in front of it."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import pyarrow as pa
from msgspec import Struct

from tailstop.errors import TailstopError, log
from tailstop_collector.normalize.record import Record
from tailstop_collector.store.details import Frame
from tailstop_collector.store.faults import Overloaded

Result = TypeVar("Result")

# One request may always wait, whatever its size.
MAX_QUEUED_SPANS = 50_000
MAX_QUEUED_BYTES = 128 << 20
GROUP_SPANS = 4096  # a larger group would save little, and make a kill wait


class Delivery(Struct):
    """The spans of one request."""

    records: list[Record]
    rows: pa.RecordBatch
    frames: list[Frame]
    live: bool
    done: Future[None]

    @property
    def size(self) -> int:
        return sum(len(frame.data) for frame in self.frames)


class Job(Struct):
    work: Callable[[], Any]
    done: Future[Any]


def promise() -> Future[Any]:
    """It cannot be cancelled by a caller that stops waiting."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


class Writer:
    """Requests that are waiting are stored together, since a commit costs as much as hundreds of spans."""

    def __init__(self, store: Callable[[list[Delivery]], None], recover: Callable[[], None]) -> None:
        self._store, self._recover = store, recover
        self._deliveries: deque[Delivery] = deque()
        self._jobs: deque[Job] = deque()
        self._changed = threading.Condition()
        self._closing = False
        self._last_fault = ""
        self.queued_spans = self._queued_bytes = 0
        self.healthy = True
        self._thread = threading.Thread(target=self._work, name="tailstop-writer", daemon=True)
        self._thread.start()

    def check_room(self, spans: int, size: int = 0) -> None:
        if self._closing:
            raise Overloaded("the collector is stopping")
        if self.queued_spans and (
            self.queued_spans + spans > MAX_QUEUED_SPANS or self._queued_bytes + size > MAX_QUEUED_BYTES
        ):
            raise Overloaded(f"{self.queued_spans:,} spans are waiting to be stored; send these again shortly")

    def deliver(self, delivery: Delivery) -> None:
        with self._changed:
            self.check_room(len(delivery.records), delivery.size)
            self.queued_spans += len(delivery.records)
            self._queued_bytes += delivery.size
            self._deliveries.append(delivery)
            self._changed.notify()

    def call(self, work: Callable[[], Result]) -> Result:
        """Runs `work` on the writer's thread. Jobs and groups of spans take turns."""
        done: Future[Result] = promise()
        with self._changed:
            if self._closing:
                raise Overloaded("the collector is stopping")
            self._jobs.append(Job(work, done))
            self._changed.notify()
        return done.result()

    def close(self) -> None:
        """Returns when all that was accepted has been written."""
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join()

    def mend(self) -> None:
        """Only on the writer's thread."""
        try:
            self._recover()
        except Exception as error:
            self.healthy = False
            self._report(error)
        else:
            self.healthy = True

    def _work(self) -> None:
        while self._wait():
            if self._jobs:
                self._run(self._jobs.popleft())
            if group := self._next_group():
                self._write(group)

    def _wait(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._deliveries or self._jobs or self._closing)
            return bool(self._deliveries or self._jobs)

    def _next_group(self) -> list[Delivery]:
        group, spans = [], 0
        while self._deliveries and spans < GROUP_SPANS:
            group.append(self._deliveries.popleft())
            spans += len(group[-1].records)
        return group

    def _run(self, job: Job) -> None:
        try:
            job.done.set_result(job.work())
        except Exception as error:
            self.mend()
            if not isinstance(error, TailstopError):
                self._report(error)
                error = Overloaded(f"the store could not be changed: {error}")
            job.done.set_exception(error)

    def _write(self, group: list[Delivery]) -> None:
        if not self.healthy:
            self.mend()
        if not self.healthy:
            self._answer(group, Overloaded(f"the store cannot be written: {self._last_fault}"))
            return
        try:
            self._store(group)
        except Exception as error:
            self._report(error)
            self.mend()
            if len(group) > 1 and self.healthy:  # one request's fault must not cost the others
                for delivery in group:
                    self._write([delivery])
            else:
                self._answer(group, Overloaded(f"the spans could not be stored: {error}"))
        else:
            self._last_fault = ""
            self._answer(group, None)

    def _answer(self, group: list[Delivery], refusal: Overloaded | None) -> None:
        with self._changed:
            self.queued_spans -= sum(len(delivery.records) for delivery in group)
            self._queued_bytes -= sum(delivery.size for delivery in group)
        for delivery in group:
            if refusal:
                delivery.done.set_exception(refusal)
            else:
                delivery.done.set_result(None)

    def _report(self, error: Exception) -> None:
        """An outage is logged once, not for each request."""
        if str(error) != self._last_fault:
            log.error("cannot write to the store: %s", error, exc_info=not isinstance(error, TailstopError))
        self._last_fault = str(error)
