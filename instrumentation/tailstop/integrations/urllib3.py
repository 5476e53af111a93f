"""What requests and botocore share: a response whose `raw` is urllib3's."""

import io
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import urllib3

CHUNK_BYTES = 1 << 16


class Raw(io.RawIOBase):
    """Stands in for `raw`: bytes that are already read, or a body that the guard is reading."""

    def __init__(self, source: Any, original: Any) -> None:
        self._source, self._original = source, original
        self._chunks = iter([source] if isinstance(source, bytes) else source)
        self._unread = b""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def readable(self) -> bool:
        return True

    def stream(self, amt: int | None = CHUNK_BYTES, decode_content: bool | None = None) -> Iterator[bytes]:
        return iter(partial(self.read1, amt), b"")

    def read1(self, amt: int | None = None, decode_content: bool | None = None) -> bytes:
        waiting = self._unread or next(self._chunks, b"")
        size = len(waiting) if amt is None or amt < 0 else amt
        self._unread = waiting[size:]
        return waiting[:size]

    def read(self, amt: int | None = None, decode_content: bool | None = None) -> bytes:
        if amt is None or amt < 0:
            return b"".join(self.stream(None))
        parts = bytearray()
        while len(parts) < amt and (part := self.read1(amt - len(parts))):
            parts += part
        return bytes(parts)

    def readinto(self, buffer: Any) -> int:
        part = self.read1(len(buffer))
        buffer[: len(part)] = part
        return len(part)

    def close(self) -> None:
        if not isinstance(self._source, bytes):
            self._source.close()
        super().close()

    def __del__(self) -> None:
        """The body settles itself when it is dropped."""


class Urllib3Transport:
    decodes: bool

    def head(self, response: Any) -> tuple[int, Any, bool]:
        return response.status_code, response.headers, self.decodes

    def chunks(self, response: Any) -> Any:
        if response._content not in (None, False):
            return [response._content]
        raw = response.raw
        if not isinstance(raw, urllib3.BaseHTTPResponse):
            return iter(partial(raw.read, CHUNK_BYTES), b"")
        return iter(partial(raw.read1, CHUNK_BYTES, decode_content=self.decodes), b"")

    def closer(self, response: Any) -> Callable[[], None]:
        return partial(_close, response.raw)

    def hang_up(self, response: Any) -> Callable[[], None]:
        return partial(_shut_down, response.raw)

    def with_body(self, response: Any, body: Any, altered: bool) -> Any:
        response.raw = Raw(body, response.raw)
        if altered:
            response.headers.pop("content-length", None)
        return response


def error_as_raw(error: Any) -> urllib3.HTTPResponse:
    return urllib3.HTTPResponse(io.BytesIO(error.body), error.headers, error.status, preload_content=False)


def _close(raw: Any) -> None:
    raw.close()
    if isinstance(raw, urllib3.BaseHTTPResponse):
        raw.release_conn()


def _shut_down(raw: Any) -> None:
    with suppress(RuntimeError, ValueError, OSError):  # the connection is closed or back in its pool
        raw.shutdown()
