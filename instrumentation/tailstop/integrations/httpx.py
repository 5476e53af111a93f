"""httpx and httpx2, above the transport, so that aiohttp's and the application's own are covered too."""

import os
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from datetime import timedelta
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any

from tailstop.integrations import around
from tailstop.sdk import outgoing
from tailstop.sdk.runtime import adrive, drive

TIMEOUTS = ("connect", "read", "write", "pool")


def hook(httpx: Any) -> None:
    stream = type("Stream", (Stream, httpx.SyncByteStream, httpx.AsyncByteStream), {})

    @around(httpx.Client, "_send_single_request")
    def send(original: Any, client: Any, request: Any) -> Any:
        if _opens_socket(request):
            outgoing.refuse_unmetered(str(request.url))
        url = _watched_url(request)
        call = url and outgoing.begin(request.method, url, _headers(request), request.read())
        if not call:
            return original(client, request)
        return drive(call.run(HttpxTransport(httpx, stream, request, partial(original, client))))

    @around(httpx.AsyncClient, "_send_single_request")
    async def asend(original: Any, client: Any, request: Any) -> Any:
        if _opens_socket(request):
            await outgoing.arefuse_unmetered(str(request.url))
        url = _watched_url(request)
        call = url and outgoing.begin(request.method, url, _headers(request), await request.aread())
        if not call:
            return await original(client, request)
        return await adrive(call.run(AsyncHttpxTransport(httpx, stream, request, partial(original, client))))


class Headers(dict[Any, Any]):
    """What the guard reads. httpx's own look-ups decode every header each time, which costs more than all else here."""

    def get(self, name: Any, default: Any = None) -> Any:
        key = name.encode()
        return self[key].decode("latin-1") if key in self else default


_lower_name_and_value = itemgetter(1, 2)
_url_text = lru_cache(256)(str)  # httpx joins a URL's parts anew each time


def _headers(message: Any) -> Headers:
    return Headers(map(_lower_name_and_value, message.headers._list))


def _with_headers(headers: Any, changes: dict[str, str]) -> Any:
    """A changed copy. httpx's own `copy` decodes every header."""
    copy = type(headers)(headers, headers._encoding)
    for name, value in changes.items():
        key = name.encode()
        copy._list = [header for header in copy._list if header[1] != key] + [(key, key, value.encode())]
    return copy


class Stream:
    """Stands in for a response's stream: bytes that are already read, or a body that the guard is reading."""

    def __init__(self, source: Any, original: Any) -> None:
        self._source, self._original = source, original

    @property
    def elapsed(self) -> Any:
        return self._original.elapsed

    def __iter__(self) -> Iterator[bytes]:
        return iter([self._source] if isinstance(self._source, bytes) else self._source)

    def __aiter__(self) -> AsyncIterator[bytes]:
        return _once(self._source) if isinstance(self._source, bytes) else aiter(self._source)

    def close(self) -> None:
        if not isinstance(self._source, bytes):
            self._source.close()

    async def aclose(self) -> None:
        if not isinstance(self._source, bytes):
            await self._source.aclose()


class HttpxTransport:
    def __init__(self, httpx: Any, stream: type[Stream], request: Any, send: Callable[[Any], Any]) -> None:
        self._httpx, self._stream, self._request, self._send = httpx, stream, request, send

    def send(self, edits: Any, seconds: float | None) -> Any:
        """The application's own request stays as it was, for its retries and redirects."""
        request = self._request
        if edits.body is None and not edits.headers and not edits.model and seconds is None:
            return self._send(request)
        edited = object.__new__(type(request))
        edited.__dict__.update(request.__dict__, headers=_with_headers(request.headers, edits.headers))
        if edits.model:
            edited.url = self._httpx.URL(edits.url(str(request.url)))
        if edits.body is not None:
            edited.stream, edited._content = self._httpx.ByteStream(edits.body), edits.body
            edited.headers.pop("transfer-encoding", None)
            edited.headers["content-length"] = str(len(edits.body))
        if seconds is not None:
            own = request.extensions.get("timeout", {})
            limits = {name: min(own.get(name) or seconds, seconds) + 0.01 for name in TIMEOUTS}
            edited.extensions = {**request.extensions, "timeout": limits}
        return self._send(edited)

    def never_sent(self, error: BaseException) -> bool:
        httpx = self._httpx
        return isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.PoolTimeout | httpx.ProxyError)

    def head(self, response: Any) -> tuple[int, Headers, bool]:
        return response.status_code, _headers(response), _is_read(response)

    def chunks(self, response: Any) -> Any:
        return [response.content] if _is_read(response) else response.stream

    def closer(self, response: Any) -> Any:
        return response.stream.close

    def hang_up(self, response: Any) -> Callable[[], None] | None:
        network = response.extensions.get("network_stream")
        if network is None or response.extensions.get("http_version") == b"HTTP/2":  # others share that connection
            return None
        return partial(_shut_down, network)

    def with_body(self, response: Any, body: Any, altered: bool) -> Any:
        response.request = self._request
        response.stream = self._stream(body, response.stream)
        if _is_read(response):  # by a mock or a cache; it is read again, through the guard
            del response._content
            response.is_closed = response.is_stream_consumed = False
            response.headers.pop("content-encoding", None)
        if altered:
            response.headers.pop("content-length", None)
        return response

    def refuse(self, error: Any) -> Any:
        response = self._httpx.Response(
            error.status, headers=error.headers, stream=self._httpx.ByteStream(error.body), request=self._request
        )
        response.elapsed = timedelta()
        return response

    def broken(self, reason: str) -> Any:
        return self._httpx.ReadError(reason, request=self._request)


class AsyncHttpxTransport(HttpxTransport):
    def chunks(self, response: Any) -> Any:
        return _once(response.content) if _is_read(response) else response.stream

    def closer(self, response: Any) -> Any:
        return response.stream.aclose


def _opens_socket(request: Any) -> bool:
    return request.method == "GET" and "sec-websocket-key" in request.headers


def _watched_url(request: Any) -> str | None:
    url = _url_text(request.url._uri_reference)
    return url if outgoing.watches(request.method, url) else None


def _is_read(response: Any) -> bool:
    return hasattr(response, "_content")


def _shut_down(network: Any) -> None:
    if connection := network.get_extra_info("socket"):
        # By way of a copy, since TLS's own shutdown would disturb the reader, and event loops only lend a wrapper.
        with suppress(OSError), socket.socket(fileno=os.dup(connection.fileno())) as copy:
            copy.shutdown(socket.SHUT_RDWR)


async def _once(chunk: bytes) -> AsyncIterator[bytes]:
    yield chunk
