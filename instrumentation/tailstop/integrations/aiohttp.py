"""aiohttp, as the innermost client middleware. It is what google-genai uses for async calls."""

import asyncio
from collections.abc import Callable
from http import HTTPStatus
from typing import TYPE_CHECKING, Any

import aiohttp
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from tailstop.integrations import around
from tailstop.sdk import outgoing
from tailstop.sdk.runtime import adrive

if TYPE_CHECKING:
    from tailstop.guard.transport import ReplyStream

BUFFER_BYTES = 1 << 20


def hook(_: Any) -> None:
    if not hasattr(aiohttp.Payload, "as_bytes"):
        raise ImportError("calls through aiohttp are guarded from its version 3.12.1")

    @around(aiohttp.ClientSession, "_request")
    def request(original: Any, session: Any, *args: Any, **options: Any) -> Any:
        decodes = session.auto_decompress if options.get("auto_decompress") is None else options["auto_decompress"]

        async def guard(request: aiohttp.ClientRequest, send: Any) -> Any:
            url = str(request.url)
            if "Sec-WebSocket-Key" in request.headers:
                await outgoing.arefuse_unmetered(url)
            if outgoing.watches(request.method, url):
                body = await request.body.as_bytes() if request.body != b"" else b""
                if call := outgoing.begin(request.method, url, request.headers, body):
                    return await adrive(call.run(AiohttpTransport(request, body, send, decodes)))
            return await send(request)

        own = session._middlewares if options.get("middlewares") is None else options["middlewares"]
        return original(session, *args, **{**options, "middlewares": (*(own or ()), guard)})


class GuardedContent(aiohttp.StreamReader):
    """Fills itself from the guard whenever the application would wait for the socket."""

    def __init__(self, source: "bytes | ReplyStream") -> None:
        protocol: Any = _NoFlowControl()
        super().__init__(protocol, BUFFER_BYTES, loop=asyncio.get_running_loop())
        self._source = source
        if isinstance(source, bytes):
            self.feed_data(source)
            self.feed_eof()

    async def _wait(self, func_name: str) -> None:
        assert not isinstance(self._source, bytes)
        if chunk := await anext(self._source, b""):
            self.feed_data(chunk)
        else:
            self.feed_eof()

    def set_exception(self, *args: Any, **kwargs: Any) -> None:
        """This is how a response tells its content that it was closed or released."""
        if not isinstance(self._source, bytes):
            self._source.drop()
        super().set_exception(*args, **kwargs)


class _NoFlowControl:
    _reading_paused = False

    def pause_reading(self) -> None: ...

    def resume_reading(self, resume_parser: bool = True) -> None: ...


class AiohttpTransport:
    def __init__(self, request: aiohttp.ClientRequest, body: bytes, send: Any, decodes: bool) -> None:
        self._request, self._body, self._send, self._decodes = request, body, send, decodes

    async def send(self, edits: Any, seconds: float | None) -> Any:
        if body := edits.body or self._body:
            await self._request.update_body(body)
        if edits.model:
            self._request.url = URL(edits.url(str(self._request.url)), encoded=True)
        self._request.headers.update(edits.headers)
        return await self._send(self._request)

    def never_sent(self, error: BaseException) -> bool:
        return isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)

    def head(self, response: Any) -> tuple[int, Any, bool]:
        return response.status, response.headers, self._decodes

    def chunks(self, response: Any) -> Any:
        return response.content.iter_any()

    def closer(self, response: Any) -> Callable[[], Any]:
        async def close() -> None:
            if response.connection:  # else it was read to its end, and is back in the pool
                response.connection.close()

        return close

    def hang_up(self, response: Any) -> None:
        return None

    def with_body(self, response: Any, body: Any, altered: bool) -> Any:
        response.content = GuardedContent(body)
        return response

    def refuse(self, error: Any) -> Any:
        """The constructor wants a connection's writer, and its parameters change with each release."""
        request, response = self._request, object.__new__(self._request.response_class)
        response.method, response.version = request.method, request.version
        response.status, response.reason = error.status, HTTPStatus(error.status).phrase
        response.content = GuardedContent(error.body)
        response._url = response._real_url = request.url
        response._headers = CIMultiDictProxy(CIMultiDict(error.headers))
        response._raw_headers = tuple((name.encode(), value.encode()) for name, value in error.headers.items())
        response._request_info, response._loop = request.request_info, request.loop
        response._cache, response._traces = {}, []
        return response

    def broken(self, reason: str) -> Exception:
        return aiohttp.ClientPayloadError(reason)
