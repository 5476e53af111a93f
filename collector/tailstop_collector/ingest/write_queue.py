"""The one thread that writes, and the bounded queue in front of it."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from itertools import chain, groupby, islice
from typing import Any, TypeVar

import pyarrow as pa
from msgspec import Struct

from tailstop.errors import TailstopError, log
from tailstop_collector.normalize.record import Record
from tailstop_collector.store import waiting
from tailstop_collector.store.errors import STORE_FAULTS, Overloaded
from tailstop_collector.store.tables import DetailFrame, frames_of, span_rows

Result = TypeVar("Result")

# One request may always wait, whatever its size.
MAX_QUEUED_SPANS = 50_000
MAX_QUEUED_BYTES = 128 << 20
GROUP_SPANS = 4096  # a larger group would save little, and make a kill wait
CROWD = 4  # requests in a group, from which on the next group is given a moment to fill
CROWD_SECONDS = 0.01
RUNS_AT_ONCE = 8192  # a run takes about 15 KB while it is committed
STALL_SECONDS = 25  # on one job or group, after which the writer takes no more until it has finished that
REQUEST_SECONDS = 60  # that a sender waits. Its spans may still be stored, and a resend counts once


class QueuedRequest(Struct):
    """The spans of one request."""

    records: list[Record]
    rows: pa.RecordBatch
    frames: list[DetailFrame]
    live: bool
    done: Future[None]

    @property
    def size(self) -> int:
        return sum(len(frame.data) for frame in self.frames)

    def slices(self, spans: int) -> Iterator["QueuedRequest"]:
        details = chain.from_iterable(frame.details() for frame in self.frames)
        for first in range(0, len(self.records), spans):
            records, rows = self.records[first : first + spans], self.rows.slice(first, spans)
            yield QueuedRequest(records, rows, frames_of(list(islice(details, spans))), self.live, self.done)


class SmallRequest(Struct):
    """Rows and frames cost about as much for one span as for fifty, so the writer makes them for many such at once."""

    records: list[Record]
    details: list[bytes]
    live: bool
    done: Future[None]

    @property
    def size(self) -> int:
        return sum(map(len, self.details))


Waiting = QueuedRequest | SmallRequest


def _packed(group: list[Waiting]) -> list[QueuedRequest]:
    """Makes one request of small ones that came in a row."""
    packed = []
    for (small, live), some in groupby(group, lambda request: (isinstance(request, SmallRequest), request.live)):
        records, details = list[Record](), list[bytes]()
        for request in some:
            if isinstance(request, SmallRequest):
                records += request.records
                details += request.details
            else:
                packed.append(request)
        if small:
            packed.append(QueuedRequest(records, span_rows(records, 0), frames_of(details), live, promise()))
    return packed


class _Job(Struct, eq=False):
    work: Callable[[], Any]
    done: Future[Any]


def promise() -> Future[Any]:
    """It cannot be cancelled by a caller that stops waiting."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


def wait_until_stored(done: Future[None]) -> None:
    if not wait([done], REQUEST_SECONDS).done:
        raise Overloaded(f"the spans were not stored within {REQUEST_SECONDS:g} s")
    done.result()


def _commits(group: list[QueuedRequest]) -> Iterator[list[QueuedRequest]]:
    """A request of very many runs takes several commits. If one fails, the resend adds what is missing."""
    large = (request.records for request in group if len(request.records) > RUNS_AT_ONCE)
    if any(len({record.run_id for record in records}) > RUNS_AT_ONCE for records in large):
        yield from ([part] for request in group for part in request.slices(RUNS_AT_ONCE))
    else:
        yield group


class WriteQueue:
    """Requests that are waiting are stored together, since a commit costs as much as hundreds of spans."""

    def __init__(
        self,
        write: Callable[[list[QueuedRequest]], None],
        recover: Callable[[], None],
        gather_seconds: Callable[[], float],
    ) -> None:
        self._gather_seconds, self._last_write = gather_seconds, 0.0
        self._busy_since: float | None = None
        self._write_group, self._recover_store = write, recover
        self._requests: deque[Waiting] = deque()
        self._jobs: deque[_Job] = deque()
        self._changed = threading.Condition()
        self._closing = False
        self._senders = 0  # the requests that were waiting when the last group was answered, its own included
        self._wanted = 0  # requests, for which the writer is waiting
        self._last_fault = ""
        self.queued_spans = self._queued_bytes = 0
        self.healthy = True
        self._thread = threading.Thread(target=self._work, name="tailstop-writer", daemon=True)
        self._thread.start()

    def trouble(self) -> str | None:
        return self._stall() or (None if self.healthy else "the store has failed; see the collector's log")

    def check_room(self, spans: int, size: int = 0) -> None:
        self._check_running()
        if self.queued_spans and (
            self.queued_spans + spans > MAX_QUEUED_SPANS or self._queued_bytes + size > MAX_QUEUED_BYTES
        ):
            raise Overloaded(f"{self.queued_spans:,} spans are waiting to be stored; send these again shortly")

    def put(self, request: Waiting) -> None:
        with self._changed:
            self.check_room(len(request.records), request.size)
            self.queued_spans += len(request.records)
            self._queued_bytes += request.size
            self._requests.append(request)
            if len(self._requests) >= self._wanted:
                self._changed.notify()

    def call(self, work: Callable[[], Result]) -> Result:
        """Runs `work` on the writer's thread. Jobs and groups of spans take turns."""
        done: Future[Result] = promise()
        job, deadline = _Job(work, done), time.monotonic() + waiting.LONGEST_SECONDS
        with self._changed:
            self._check_running()
            self._jobs.append(job)
            self._changed.notify()
        while not wait([done], 1).done:
            with self._changed:
                if (stall := self._stall()) and job in self._jobs:
                    self._jobs.remove(job)
                    raise Overloaded(stall)
            if time.monotonic() > deadline:
                raise Overloaded(f"the store has not finished the change in {waiting.LONGEST_SECONDS} s")
        return done.result()

    def close(self) -> None:
        """Returns when all that was accepted has been written, unless the store hangs."""
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join(REQUEST_SECONDS)

    def recover(self) -> None:
        """Recovers the store, and sets `healthy`. Only for the writer's thread."""
        try:
            self._recover_store()
        except Exception as error:
            self.healthy = False
            self._report(error)
        else:
            self.healthy = True

    def _check_running(self) -> None:
        if cause := "the collector is stopping" if self._closing else self._stall():
            raise Overloaded(cause)

    def _stall(self) -> str | None:
        since = self._busy_since
        stalled = since is not None and time.monotonic() - since > STALL_SECONDS
        return f"a write to the store has taken more than {STALL_SECONDS:g} s" if stalled else None

    def _work(self) -> None:
        while self._wait():
            self._busy_since = time.monotonic()
            with self._changed:
                job = self._jobs.popleft() if self._jobs else None
            if job:
                self._run(job)
            if self._requests:
                self._busy_since = time.monotonic()
                self._gather()
                self._await_crowd()
                self._write(self._next_group())
                self._last_write = time.monotonic()
            self._busy_since = None

    def _gather(self) -> None:
        """Lets a group fill, when the store asks for fewer commits."""
        with suppress(*STORE_FAULTS):  # the write meets the same fault, and reports it
            if (seconds := self._last_write + self._gather_seconds() - time.monotonic()) > 0:
                with self._changed:
                    self._changed.wait_for(lambda: self.queued_spans >= GROUP_SPANS or self._closing, seconds)

    def _await_crowd(self) -> None:
        """Many senders of a few spans each come back as soon as they are answered, and can share a commit again."""
        if self._senders >= CROWD and isinstance(self._requests[0], SmallRequest):
            with self._changed:
                self._wanted = self._senders
                self._changed.wait_for(lambda: len(self._requests) >= self._wanted or self._closing, CROWD_SECONDS)
                self._wanted = 0

    def _wait(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._requests or self._jobs or self._closing)
            return bool(self._requests or self._jobs)

    def _next_group(self) -> list[Waiting]:
        group, spans = [], 0
        while self._requests and spans < GROUP_SPANS:
            group.append(self._requests.popleft())
            spans += len(group[-1].records)
        return group

    def _run(self, job: _Job) -> None:
        try:
            job.done.set_result(job.work())
        except STORE_FAULTS as error:
            self.recover()
            if not isinstance(error, Overloaded):
                self._report(error)
                error = Overloaded(f"the store could not be changed: {error}")
            job.done.set_exception(error)
        except Exception as error:
            job.done.set_exception(error)

    def _write(self, group: list[Waiting]) -> None:
        if not self.healthy:
            self.recover()
        if not self.healthy:
            self._answer(group, Overloaded(f"the store cannot be written: {self._last_fault}"))
            return
        try:
            for part in _commits(_packed(group)):
                self._write_group(part)
        except Exception as error:
            self._report(error)
            self.recover()
            if len(group) > 1 and self.healthy:  # one request's fault must not cost the others
                for request in group:
                    self._write([request])
            else:
                self._answer(group, Overloaded(f"the spans could not be stored: {error}"))
        else:
            self._last_fault = ""
            self._answer(group, None)

    def _answer(self, group: list[Waiting], refusal: Overloaded | None) -> None:
        with self._changed:
            self._senders = len(group) + len(self._requests)
            self.queued_spans -= sum(len(request.records) for request in group)
            self._queued_bytes -= sum(request.size for request in group)
        for request in group:
            if refusal:
                request.done.set_exception(refusal)
            else:
                request.done.set_result(None)

    def _report(self, error: Exception) -> None:
        """An outage is logged once, not for each request."""
        if str(error) != self._last_fault:
            log.error("cannot write to the store: %s", error, exc_info=not isinstance(error, TailstopError))
        self._last_fault = str(error)
