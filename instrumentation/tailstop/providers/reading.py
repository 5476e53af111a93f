"""Reads a reply as its bytes go by."""

import zlib
from collections.abc import Mapping

from tailstop.errors import report_own_fault
from tailstop.providers.streams import Event, splitter_for
from tailstop.providers.types import Format, Reply

READABLE_ENCODINGS = ("", "identity", "gzip", "deflate")
LARGEST_BODY_BYTES = 256 << 20
_ANY_HEADER = 47  # zlib's window bits for "gzip or zlib, whichever it is"
_GZIP = 31


def inflate(body: bytes) -> bytes:
    try:
        return zlib.decompressobj(_ANY_HEADER).decompress(body, LARGEST_BODY_BYTES)
    except zlib.error as error:
        raise ValueError(str(error)) from None


class Reading:
    """What cannot be understood is passed on as it came, and leaves the reply without usage."""

    def __init__(self, wire: Format, headers: Mapping[str, str], decoded: bool, hide_usage: bool) -> None:
        self.wire, self.reply = wire, Reply()
        self.events = self.size = 0
        self.chunks: list[bytes] = []
        kind = headers.get("content-type", "").lower()
        encoding = "" if decoded else headers.get("content-encoding", "").strip().lower()
        self.splitter = splitter_for(kind)
        self.is_json = self.splitter is None and "json" in kind
        self.readable = encoding in READABLE_ENCODINGS and not kind.startswith(("audio/", "image/", "video/"))
        self.hides_usage = hide_usage and self.readable and self.splitter is not None
        self._was_mid_event = False
        self._inflater = zlib.decompressobj(_ANY_HEADER) if encoding in ("gzip", "deflate") else None
        compress = self._inflater and self.hides_usage
        self._deflater = zlib.compressobj(wbits=_GZIP if encoding == "gzip" else zlib.MAX_WBITS) if compress else None

    def feed(self, chunk: bytes) -> bytes:
        plain = self._inflated(chunk) if self.readable else b""
        self.size += len(plain)
        if not self.readable:
            return chunk
        if self.splitter is None:
            self.chunks.append(plain)
            self.readable = self.size <= LARGEST_BODY_BYTES
            return chunk
        self._was_mid_event = bool(self.splitter.unread)
        shown = self._read(self.splitter.split(plain))
        return self._deflated(shown, zlib.Z_SYNC_FLUSH) if self.hides_usage else chunk

    def end(self) -> bytes:
        """Reads what is left, and gives the bytes that the caller has yet to see. Once is enough; more is harmless."""
        if self.splitter is None:
            if self.chunks and not self.reply.ended:
                self.reply.body_start = self.chunks[0]
                try:
                    self.wire.read_reply(self.reply, self.body)
                except ValueError:
                    return b""
                except Exception:
                    report_own_fault("reading a reply")
            return b""
        shown = self._deflated(self._read(self.splitter.end()), zlib.Z_FINISH)
        self._deflater = None
        return shown if self.hides_usage else b""

    def last_words(self, event: bytes) -> bytes:
        """An event of ours, or nothing where the caller could not read it, with or without the last chunk."""
        if self.splitter is None or not self.readable or self._inflater:
            return b""
        return event if self.hides_usage or not (self.splitter.unread or self._was_mid_event) else b""

    @property
    def body(self) -> bytes:
        return b"".join(self.chunks)

    def _read(self, events: list[Event]) -> bytes:
        shown = []
        for event in events:
            only_usage = False
            if event.failed:
                self.reply.error = "provider_error"
            elif event.data:
                self.events += 1
                try:
                    only_usage = self.wire.read_event(self.reply, event.data)
                except ValueError:
                    pass
                except Exception:  # the events beside it in this chunk must still pass
                    report_own_fault("reading a reply")
            if not only_usage:
                shown.append(event.wire)
        return b"".join(shown)

    def _inflated(self, chunk: bytes) -> bytes:
        if self._inflater is None:
            return chunk
        try:
            plain = self._inflater.decompress(chunk, LARGEST_BODY_BYTES)
        except zlib.error:
            self.readable = False
            return b""
        self.readable = not self._inflater.unconsumed_tail
        return plain

    def _deflated(self, plain: bytes, mode: int) -> bytes:
        return self._deflater.compress(plain) + self._deflater.flush(mode) if self._deflater else plain
