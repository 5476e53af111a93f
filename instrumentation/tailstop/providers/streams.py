"""Splits a reply's bytes into events, wherever its chunks happen to end."""

import re
import struct
import zlib
from base64 import b64decode

from msgspec import Struct

from tailstop.providers.json_body import read_object

LARGEST_EVENT_BYTES = 64 << 20
_BLANK_LINE = re.compile(rb"\n\r?\n|\r\r")
_PRELUDE = struct.Struct(">III")  # whole length, length of the headers, checksum of those two
_VALUE_BYTES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}  # by type; the others state their length
_STRING = 7


class Event(Struct, gc=False):
    wire: bytes
    data: bytes
    failed: bool = False


class ServerSentEvents:
    def __init__(self) -> None:
        self.unread = bytearray()

    def split(self, chunk: bytes) -> list[Event]:
        searched = max(len(self.unread) - 2, 0)
        self.unread += chunk
        events, start = [], 0
        for blank in _BLANK_LINE.finditer(self.unread, searched):
            events.append(_sent_event(bytes(self.unread[start : blank.end()])))
            start = blank.end()
        del self.unread[:start]
        if len(self.unread) > LARGEST_EVENT_BYTES:
            return [*events, *self.end()]
        return events

    def end(self) -> list[Event]:
        """Some servers leave out the last blank line."""
        rest, self.unread = bytes(self.unread), bytearray()
        return [_sent_event(rest)] if rest else []


def _sent_event(wire: bytes) -> Event:
    return Event(wire, b"\n".join([line[5:].strip() for line in wire.splitlines() if line.startswith(b"data:")]))


class JsonLines(ServerSentEvents):
    """One event a line."""

    def split(self, chunk: bytes) -> list[Event]:
        whole, newline, rest = chunk.rpartition(b"\n")
        lines = (bytes(self.unread) + whole + newline).splitlines(keepends=True) if newline else []
        if newline:
            self.unread.clear()
        self.unread += rest
        events = [Event(line, line.strip()) for line in lines]
        return [*events, *self.end()] if len(self.unread) > LARGEST_EVENT_BYTES else events

    def end(self) -> list[Event]:
        return [Event(event.wire, event.wire) for event in super().end()]


def splitter_for(content_type: str) -> "ServerSentEvents | AwsEvents | None":
    """None for a body that is not a stream of events."""
    if "event-stream" in content_type:
        return ServerSentEvents()
    if "eventstream" in content_type:
        return AwsEvents()
    return JsonLines() if "ndjson" in content_type or "stream+json" in content_type else None


class AwsEvents:
    """The binary frames of `application/vnd.amazon.eventstream`. Nothing after a corrupt frame can be read."""

    def __init__(self) -> None:
        self.unread = bytearray()
        self.corrupt = False

    def split(self, chunk: bytes) -> list[Event]:
        if self.corrupt:
            return [Event(chunk, b"")]
        self.unread += chunk
        events = []
        try:
            while event := self._next():
                events.append(event)
        except (ValueError, IndexError, TypeError):
            self.corrupt = True
            events += self.end()
        return events

    def end(self) -> list[Event]:
        rest, self.unread = bytes(self.unread), bytearray()
        return [Event(rest, b"")] if rest else []

    def _next(self) -> Event | None:
        if len(self.unread) < _PRELUDE.size:
            return None
        length, header_bytes, checksum = _PRELUDE.unpack_from(self.unread)
        if zlib.crc32(self.unread[:8]) != checksum or not header_bytes + 16 <= length <= LARGEST_EVENT_BYTES:
            raise ValueError("not a frame")
        if len(self.unread) < length:
            return None
        frame, payload_at = bytes(self.unread[:length]), _PRELUDE.size + header_bytes
        headers, data = _aws_headers(frame[_PRELUDE.size : payload_at]), frame[payload_at:-4]
        if headers.get(b":event-type") == b"chunk":  # InvokeModel wraps the model's own events
            data = b64decode(read_object(data).get("bytes", ""))
        del self.unread[:length]
        return Event(frame, data, failed=headers.get(b":message-type", b"event") != b"event")


def _aws_headers(data: bytes) -> dict[bytes, bytes]:
    headers, at = {}, 0
    while at < len(data):
        name, at = data[at + 1 : at + 1 + data[at]], at + 1 + data[at]
        size, at = _VALUE_BYTES.get(data[at]), at + 1
        if size is None:
            size, at = int.from_bytes(data[at : at + 2]), at + 2
        headers[name], at = data[at : at + size], at + size
    return headers


def aws_frame(headers: dict[str, str], payload: bytes) -> bytes:
    packed = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack(">BH", _STRING, len(value)) + value.encode()
        for name, value in headers.items()
    )
    lengths = struct.pack(">II", len(packed) + len(payload) + 16, len(packed))
    frame = lengths + zlib.crc32(lengths).to_bytes(4) + packed + payload
    return frame + zlib.crc32(frame).to_bytes(4)
