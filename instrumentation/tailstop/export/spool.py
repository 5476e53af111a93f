"""Spans on disk until a collector has them.

A segment is a file of JSON lines: a resource, then spans. Whoever writes or sends one holds its lock, which
the system frees when that process dies, so any process can deliver what another has left.
"""

import fcntl
import io
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import xxhash

from tailstop.errors import TailstopError, log
from tailstop.export.span import Span, resource
from tailstop.home import create_locked, home

SEGMENT_BYTES = 1 << 20
LIMIT_MB = 256
LIMIT_SEGMENTS = 10_000

Send = Callable[[bytes], bool]  # takes a segment's lines; true when they need not be kept

_encode = msgspec.json.Encoder(enc_hook=str).encode
_decode_span = msgspec.json.Decoder(Span).decode


def folder_for(url: str | None) -> Path:
    """Spans that were meant for one collector never go to another. None is the home's own."""
    return home() / "spool" / (xxhash.xxh64_hexdigest(url.encode()) if url else "local")


class Segment:
    """The segment that this process is writing. It lives in memory when the disk refuses it."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / f"{time.time_ns()}-{os.getpid()}.jsonl"
        self.size = 0
        self.file: BinaryIO
        try:
            self.file = create_locked(self.path)
        except OSError:
            self.file = io.BytesIO()
        self.append(resource())

    @property
    def on_disk(self) -> bool:
        return not isinstance(self.file, io.BytesIO)

    def append(self, entry: Span | dict[str, Any]) -> None:
        line = _line(entry)
        try:
            written = self.file.write(line)
        except OSError:
            written = 0
        if written < len(line):
            self._move_to_memory()
            self.file.write(line)
        self.size += len(line)

    def read(self) -> bytes:
        self.file.seek(0)
        return self.file.read(self.size)

    def close(self) -> None:
        if self.on_disk:
            fcntl.flock(self.file, fcntl.LOCK_UN)  # closing is not enough while a forked child has the descriptor
        self.file.close()

    def discard(self) -> None:
        if self.on_disk:
            self.path.unlink(missing_ok=True)
        self.close()

    def _move_to_memory(self) -> None:
        memory = io.BytesIO()
        memory.write(self.read())
        self.discard()
        self.file = memory


def parse(lines: bytes) -> tuple[dict[str, Any], list[Span]]:
    """Skips a line that a crash or a disk has damaged."""
    header, *rest = lines.split(b"\n")
    attributes, spans = {}, []
    with suppress(ValueError):
        attributes = msgspec.json.decode(header, type=dict[str, Any])
    for line in rest:
        try:
            spans.append(_decode_span(line))
        except ValueError:
            continue
    return attributes, spans


def drain(folder: Path, send: Send) -> bool:
    """Sends the segments that nobody holds, oldest first. False when `send` refused one."""
    for path in _segments(folder):
        with suppress(FileNotFoundError, BlockingIOError), path.open("rb") as file:
            if not os.fstat(file.fileno()).st_size:
                continue  # its writer has yet to lock it
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            try:
                if path.exists() and not send(file.read()):
                    return False
                path.unlink()
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)
    return True


def limit_bytes() -> int:
    text = os.environ.get("TAILSTOP_SPOOL_MB", "").strip() or str(LIMIT_MB)
    if not text.isdecimal() or int(text) < 2:
        raise TailstopError(f"TAILSTOP_SPOOL_MB must be a whole number of megabytes, 2 or more, not {text!r}")
    return int(text) << 20


def trim(folder: Path, room: int) -> None:
    """Drops the oldest segments that do not fit in so many bytes."""
    dropped = False
    for position, path in enumerate(_segments(folder, newest_first=True)):
        with suppress(FileNotFoundError):
            room -= path.stat().st_size
            if room < 0 or position >= LIMIT_SEGMENTS:
                path.unlink()
                dropped = True
    if dropped:
        log.warning("No collector has taken the spans in %s, which is full: dropped the oldest", folder)


def _segments(folder: Path, newest_first: bool = False) -> Iterator[Path]:
    try:
        names = sorted(os.listdir(folder), reverse=newest_first)  # noqa: PTH208
    except OSError:
        names = []
    return (folder / name for name in names if name.endswith(".jsonl"))


def _line(entry: Span | dict[str, Any]) -> bytes:
    try:
        return _encode(entry) + b"\n"
    except UnicodeEncodeError:  # half a surrogate pair
        import json

        return json.dumps(msgspec.to_builtins(entry, enc_hook=str), ensure_ascii=False).encode(errors="replace") + b"\n"
