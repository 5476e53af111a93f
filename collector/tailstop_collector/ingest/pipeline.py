"""Takes requests, reads them into records, and queues those for the writer. Any thread may call it."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager

from tailstop.config.file import ConfigFile
from tailstop.core.tokens import Token
from tailstop_collector.ingest.owners import confine
from tailstop_collector.ingest.reader import DecodeProcess, ReadRequest, RequestReader
from tailstop_collector.ingest.write_queue import QueuedRequest, SmallRequest, WriteQueue, promise
from tailstop_collector.otlp.decoding import decode
from tailstop_collector.otlp.spans import Batch, Signal
from tailstop_collector.store import Overloaded
from tailstop_collector.store.tables import span_rows


class Ingest:
    def __init__(self, queue: WriteQueue, config_file: ConfigFile) -> None:
        self._queue, self._config_file = queue, config_file
        self._reader, self._process = RequestReader(config_file.current()), DecodeProcess()
        self.refused_requests = 0
        threading.Thread(target=self._reader.prices.warm, daemon=True).start()  # or the first span would wait for it

    def close(self) -> None:
        self._process.close()

    def submit(self, batch: Batch, live: bool = True) -> Future[None]:
        """Done when the spans are on disk and queries show them. Spans that are not `live` kill and charge nothing."""
        with self._counting_refusal():
            self._queue.check_room(len(batch.spans))
            return self._enqueue(self._current_reader().read(batch), live)

    def receive(
        self, body: bytes, content_type: str, signal: Signal, live: bool = True, sender: Token | None = None
    ) -> tuple[Future[None], ReadRequest]:
        """`submit` for a request that is not decoded yet, which can be done on another core."""
        with self._counting_refusal():
            self._queue.check_room(1)
            reader = self._current_reader()
            request = self._process.read(reader.config, body, content_type, signal)
            request = request or reader.read(decode(body, content_type, signal))
            if sender and sender.owner:
                confine(request.records, sender)
                request.packed = request.packed and (span_rows(request.records, 0), request.packed[1])
            return self._enqueue(request, live), request

    def _current_reader(self) -> RequestReader:
        if self._reader.config is not (config := self._config_file.current()):
            self._reader = RequestReader(config)
        return self._reader

    def _enqueue(self, request: ReadRequest, live: bool) -> Future[None]:
        done: Future[None] = promise()
        if request.records:
            done.add_done_callback(self._count_refusal)
            if request.packed:
                self._queue.put(QueuedRequest(request.records, *request.packed, live, done))
            else:
                self._queue.put(SmallRequest(request.records, request.details, live, done))
        else:
            done.set_result(None)
        return done

    @contextmanager
    def _counting_refusal(self) -> Iterator[None]:
        try:
            yield
        except Overloaded:
            self.refused_requests += 1
            raise

    def _count_refusal(self, done: Future[None]) -> None:
        self.refused_requests += done.exception() is not None
