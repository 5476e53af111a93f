"""Sends a guard's spans to the collector.

`emit` appends the span to this process's open segment in the spool. A thread posts segments, oldest first, and deletes
each one that the collector has taken. A forked child starts its own segment and thread, and an exit waits briefly for
one last attempt.
"""

import importlib
import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from tailstop import process
from tailstop.core.attributes import LABEL
from tailstop.errors import log
from tailstop.export import spool
from tailstop.export.span import Span, read_resource_again
from tailstop.home import Address, address_file, local_address, remote_url, with_own_token

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.export import SpanExporter

    from tailstop.export.copies import ApplicationCopier, BackendCopier
    from tailstop.export.otlp import Sender

PAUSE_SECONDS = 0.5  # between posts; the first span after a silence leaves at once
RETRY_SECONDS = 2.0
EXIT_SECONDS = 1.2
SEGMENTS_IN_MEMORY = 16
DRILL = LABEL + "tailstop.drill"  # a drill leaves the figures alone


class Exporter:
    """Sends to the collector that the environment names when it is made."""

    _segment: spool.Segment | None

    def __init__(self, copy_to: "str | SpanExporter | None" = None) -> None:
        read_resource_again()
        self._url = remote_url()
        self._address_file = address_file()
        self._folder = spool.folder_for(self._url and with_own_token(self._url))
        self._limit_bytes = spool.limit_bytes()
        self._copier: BackendCopier | None = None
        self.application: ApplicationCopier | None = None
        if (copy_to := copy_to or os.environ.get("TAILSTOP_COPY_TO")) and copy_to != "none":
            self._copier = importlib.import_module("tailstop.export.copies").BackendCopier(copy_to)
        self._closed = False
        self._reset()
        self._start()
        process.after_fork(self._start_afresh)
        process.at_exit(process.ExitStage.FLUSH_SPANS, self.flush)

    def emit(self, span: Span) -> None:
        """Returns once the span would survive this process. It never waits for the network."""
        if DRILL in span.attributes:
            return
        with self._lock:
            if self._segment is None:
                self._segment = spool.Segment(self._folder)
                self._start()
                self._work.set()
            self._segment.append(span)
            if self._segment.size > spool.SEGMENT_BYTES:
                self._seal()
        try:
            if self._copier:
                self._copier.copy(span)
            if self.application:
                self.application.copy(span)
        except Exception:  # the application's span processors run in this thread
            log.exception("Tailstop could not copy a span")

    def flush(self, seconds: float = EXIT_SECONDS) -> None:
        """Waits, at most this long, for one attempt to deliver this process's spans and those that others left."""
        if self._thread:
            done = threading.Event()
            self._flushes.append(done)
            self._hurry.set()
            self._work.set()
            done.wait(seconds)

    def close(self) -> None:
        self.flush()
        self._closed = True
        self._work.set()
        with self._lock:
            self._seal()
        if self._copier:
            self._copier.close()
        process.forget(self)

    def _start_afresh(self) -> None:
        if self._segment:
            self._segment.file.close()  # the parent's, and so is its lock
        self._reset()

    def _reset(self) -> None:
        self._lock = threading.RLock()  # a signal handler or a finaliser may emit in the middle of an emit
        self._work, self._hurry = threading.Event(), threading.Event()
        self._flushes: deque[threading.Event] = deque()
        self._segment = None
        self._in_memory: deque[bytes] = deque(maxlen=SEGMENTS_IN_MEMORY)
        self._spool_grew = False
        self._thread: threading.Thread | None = None
        self._sender: Sender | None = None
        self._reachable = True

    def _start(self) -> None:
        if self._thread is None:
            thread = threading.Thread(target=self._keep_delivering, name="tailstop-export", daemon=True)
            with suppress(RuntimeError):  # the interpreter is exiting, and the spool keeps the spans
                thread.start()
                self._thread = thread

    def _seal(self) -> None:
        """Leaves the open segment for a later delivery."""
        segment, self._segment = self._segment, None
        if segment:
            self._keep(segment)

    def _keep(self, segment: spool.Segment) -> None:
        if not segment.on_disk:
            self._in_memory.append(segment.read())
        segment.close()
        self._spool_grew = True

    def _keep_delivering(self) -> None:
        while not self._closed:
            self._work.wait(RETRY_SECONDS)
            self._work.clear()
            self._hurry.clear()
            flushes = [self._flushes.popleft() for _ in range(len(self._flushes))]
            try:
                self._reachable = self._deliver()
                self._trim(always=bool(flushes))
                if flushes and self._copier:
                    self._copier.flush()
            except Exception:
                log.exception("Tailstop failed while sending spans")
            for done in flushes:
                done.set()
            if not self._flushes:
                self._hurry.wait(PAUSE_SECONDS)

    def _trim(self, always: bool) -> None:
        if not self._reachable and (self._spool_grew or always):
            self._spool_grew = False
            spool.trim(self._folder, self._limit_bytes)

    def _deliver(self) -> bool:
        """The open segment goes last, so that it grows while the collector is away instead of being cut up."""
        url = self._collector_url()
        if url is None:
            return False
        send = partial(self._send, url)
        while self._in_memory:
            if not send(self._in_memory[0]):
                return False
            self._in_memory.popleft()
        if not spool.drain(self._folder, send):
            return False
        with self._lock:
            segment, self._segment = self._segment, None
        if segment is None:
            return True
        delivered = False
        try:
            delivered = send(segment.read())
        finally:
            segment.discard() if delivered else self._keep(segment)
        return delivered

    def _collector_url(self) -> str | None:
        address = Address(self._url) if self._url else local_address(self._address_file)
        return address.url if address else None

    def _send(self, url: str, lines: bytes) -> bool:
        if self._sender is None:
            with process.importing():
                from opentelemetry import context

                from tailstop.export.otlp import Sender

            # Keeps the application's HTTP instrumentation from tracing these posts.
            context.attach(context.set_value(context._SUPPRESS_INSTRUMENTATION_KEY, True))
            self._sender = Sender()
        return self._sender.send(url, lines)


def deliver_spooled(accept: Callable[[bytes], object], url: str | None = None) -> None:
    """Hands a collector what agents left in its home, as OTLP protobuf requests.

    `url` is the collector's own address, which agents may have had in TAILSTOP_URL. Spans are deleted once `accept`
    returns, and kept when it raises.
    """
    from tailstop.export.otlp import encode

    def send(lines: bytes) -> bool:
        accept(encode(lines))
        return True

    for name in {None, url}:
        spool.drain(spool.folder_for(name), send)
