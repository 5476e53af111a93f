"""Reads a request into records: the half of ingest's work that needs nothing from the store.

One interpreter can use only one core, so while spans pour in a second process does the reading. It keeps no state, and
whatever it cannot do is done in the collector's own process.
"""

import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import lru_cache
from multiprocessing.connection import Connection, Pipe

import pyarrow as pa
from msgspec import Struct, msgpack

from tailstop.core.config import Config
from tailstop.core.prices import Prices
from tailstop_collector.normalize.reading import read
from tailstop_collector.normalize.record import Record
from tailstop_collector.otlp.decoding import decode
from tailstop_collector.otlp.spans import BadRequest, Batch, Signal
from tailstop_collector.store.tables import SPANS, DetailFrame, frames_of, records_in, span_rows

SIZES = range(32 << 10, 2 << 20)  # of bodies. Sending a smaller one costs more than reading it; a larger is mostly text
START_AT_BYTES = 2 << 20  # within a second
IDLE_SECONDS = 60  # it then exits, and gives its memory back
ANSWER_SECONDS = 10
FEW_SPANS, FEW_BYTES = 16, 32 << 10  # up to which a request is left for the writer to pack with others

Request = tuple[bytes, bytes, str, Signal]  # the configuration, the body and its type
Answer = tuple[bytes, list[DetailFrame], int, str, tuple[int, int] | None]


class ReadRequest(Struct):
    records: list[Record]
    packed: tuple[pa.RecordBatch, list[DetailFrame]] | None  # the records' rows and attributes, unless they are few
    details: list[bytes]  # the attributes, if they are not packed
    rejected: int
    fault: str  # why the first of them was rejected
    last_times: tuple[int, int] | None  # the start and end that the last span claims


class RequestReader:
    def __init__(self, config: Config) -> None:
        self.config, self.prices = config, Prices(config.prices)
        pa.set_memory_pool(pa.system_memory_pool())  # Arrow's own clears huge pages anew for each batch

    def read(self, batch: Batch) -> ReadRequest:
        records, details = read(batch, self.config, self.prices)
        last_times = (batch.spans[-1].start_ns, batch.spans[-1].end_ns) if batch.spans else None
        if len(records) <= FEW_SPANS and sum(map(len, details)) <= FEW_BYTES:
            return ReadRequest(records, None, details, batch.rejected, batch.fault, last_times)
        packed = span_rows(records, 0), frames_of(details)
        return ReadRequest(records, packed, [], batch.rejected, batch.fault, last_times)


class DecodeProcess:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._ready = False
        self._second = self._bytes = self._next_start = 0

    def read(self, config: Config, body: bytes, content_type: str, signal: Signal) -> ReadRequest | None:
        if len(body) not in SIZES:
            return None
        with self._lock:
            try:
                answer = self._ask(msgpack.encode((msgpack.encode(config), body, content_type, signal)))
            except (OSError, EOFError):
                self._stop()
                return None
        return _unpacked(answer) if answer else None

    def close(self) -> None:
        with self._lock:
            self._stop()

    def _ask(self, request: bytes) -> bytes:
        if self._running is None:
            self._note(len(request))
            return b""
        pipe = self._running[1]
        if not self._ready:
            self._ready = pipe.poll() and bool(pipe.recv_bytes())
            return b""
        pipe.send_bytes(request)
        if not pipe.poll(ANSWER_SECONDS):
            raise TimeoutError
        return pipe.recv_bytes()

    def _note(self, size: int) -> None:
        second = int(time.monotonic())
        self._second, self._bytes = second, size + (self._bytes if second == self._second else 0)
        if self._bytes >= START_AT_BYTES and second >= self._next_start:
            self._next_start = second + IDLE_SECONDS  # in case it keeps failing
            ours, theirs = Pipe()
            with theirs:
                command = [sys.executable, "-P", "-c", f"from {__name__} import main; main()"]
                self._running = subprocess.Popen(command, stdin=theirs.fileno(), process_group=0), ours

    def _stop(self) -> None:
        if self._running:
            process, pipe = self._running
            pipe.close()
            process.kill()
            process.wait()
        self._running, self._ready, self._bytes = None, False, 0


def _packed(request: ReadRequest) -> bytes:
    """The rows hold the records already."""
    rows, frames = request.packed or (span_rows(request.records, 0), frames_of(request.details))
    return msgpack.encode((memoryview(rows.serialize()), frames, request.rejected, request.fault, request.last_times))


def _unpacked(answer: bytes) -> ReadRequest:
    serialized, frames, rejected, fault, last_times = msgpack.decode(answer, type=Answer)
    rows = pa.ipc.read_record_batch(serialized, SPANS)
    return ReadRequest(records_in(rows), (rows, frames), [], rejected, fault, last_times)


@lru_cache(1)
def _reader(config: bytes) -> RequestReader:
    return RequestReader(msgpack.decode(config, type=Config))


def _serve(pipe: Connection) -> None:
    """Ends when the collector does, even by `kill -9`, because the pipe closes."""
    RequestReader(Config()).prices.warm()
    pipe.send_bytes(b"ready")
    while pipe.poll(IDLE_SECONDS):
        config, body, content_type, signal = msgpack.decode(pipe.recv_bytes(), type=Request)
        try:
            pipe.send_bytes(_packed(_reader(config).read(decode(body, content_type, signal))))
        except BadRequest:
            pipe.send_bytes(b"")


def main() -> None:
    with suppress(EOFError, ConnectionError):
        _serve(Connection(sys.stdin.fileno()))
