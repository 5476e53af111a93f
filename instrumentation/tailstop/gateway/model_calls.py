"""The gateway's side of a model call: the transport to the upstream, and the reply's way back to the caller."""

from collections.abc import Callable, Mapping
from typing import Any

import aiohttp
from aiohttp import web

from tailstop.gateway.upstream import NEVER_CONNECTED, Exchange, break_off, refused, streamed_reply, whole_reply
from tailstop.guard.driver import Driver
from tailstop.guard.model_call import ModelCall
from tailstop.guard.transport import Edits, ReplyStream
from tailstop.providers.errors import ErrorReply
from tailstop.providers.streams import splitter_for


async def answer(driver: Driver, call: ModelCall, exchange: Exchange, body: bytes) -> web.StreamResponse:
    transport = UpstreamTransport(exchange, body)
    response: web.StreamResponse = await driver.arun(call.run(transport))
    if (stream := transport.stream) is None:
        return response
    try:
        await response.prepare(exchange.request)
        async for chunk in stream:
            await response.write(chunk)
    except (aiohttp.ClientError, OSError):
        break_off(exchange.request)
    finally:
        await stream.aclose()  # many clients hang up on the last event, which loses nothing
    return response


class UpstreamTransport:
    def __init__(self, exchange: Exchange, body: bytes) -> None:
        self._exchange, self._body = exchange, body
        self.stream: ReplyStream | None = None

    def send(self, edits: Edits, seconds: float | None) -> Any:
        return self._exchange.send(edits.body or self._body, edits.headers, url=edits.url(self._exchange.url))

    def never_sent(self, error: BaseException) -> bool:
        return isinstance(error, NEVER_CONNECTED)

    def head(self, response: aiohttp.ClientResponse) -> tuple[int, Mapping[str, str], bool]:
        return response.status, response.headers, False

    def chunks(self, response: aiohttp.ClientResponse) -> Any:
        return response.content.iter_any()

    def closer(self, response: aiohttp.ClientResponse) -> Callable[[], Any]:
        async def close() -> None:
            response.release()  # this drops the connection unless the reply was read to its end

        return close

    def hang_up(self, response: aiohttp.ClientResponse) -> None:
        return None

    def with_body(self, response: aiohttp.ClientResponse, body: bytes | ReplyStream, altered: bool) -> Any:
        if isinstance(body, bytes):
            return whole_reply(response, body)
        self.stream = body
        may_gain_an_error_event = splitter_for(response.content_type) is not None
        return streamed_reply(response, same_length=not (altered or may_gain_an_error_event))

    def refuse(self, error: ErrorReply) -> web.Response:
        request = self._exchange.request
        if error.status == 429 and "ai-sdk/" in request.headers.get("user-agent", ""):
            error.status = 402  # the Vercel AI SDK retries every 429, whatever `x-should-retry` says
        return refused(error, request)

    def broken(self, reason: str) -> Exception:
        return aiohttp.ClientPayloadError(reason)
