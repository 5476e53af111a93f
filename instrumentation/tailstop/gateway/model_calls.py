"""Takes one model call through the guard: admit, forward, relay, settle."""

import asyncio

import aiohttp
from aiohttp import web

from tailstop.driving import Driver, Stopped
from tailstop.gateway.errors import refused
from tailstop.gateway.forwarding import NEVER_CONNECTED, Exchange, break_off, streamed_reply, whole_reply
from tailstop.guard import AGAIN, Call, Refusal

SMALL_REPLY_BYTES = 1 << 20  # a reply of a known length up to this is settled, then sent in one write


class ModelCall:
    def __init__(self, driver: Driver, call: Call, exchange: Exchange) -> None:
        self._driver, self._call, self._exchange = driver, call, exchange
        self._sent = False
        self._stream: web.StreamResponse | None = None

    async def answer(self, body: bytes) -> web.StreamResponse:
        try:
            while (response := await self._attempt(body)) is None:
                pass
        except Stopped as stopped:
            return await self._stop(stopped.refusal)
        except (asyncio.CancelledError, ConnectionResetError) as error:
            await self._settle_for_lost_caller(error)
            if self._stream is None:
                raise
            break_off(self._exchange.request)
            return self._stream
        except Exception as error:
            sent = self._sent and not isinstance(error, NEVER_CONNECTED)
            if refusal := await self._driver.ask(self._call.fail, type(error).__name__, sent):
                return await self._stop(refusal)
            if self._stream is None:
                raise
            break_off(self._exchange.request)
            return self._stream
        return response

    async def _attempt(self, body: bytes) -> web.StreamResponse | None:
        """None when the guard wants the call made again."""
        go = await self._driver.admit(self._call)
        self._sent = True
        sending = self._exchange.send(go.body or body, go.headers, url=go.url(self._exchange.url))
        async with self._driver.watch(self._call), await sending as reply:
            whole = self._call.respond(reply.status, reply.headers)
            small = not self._call.streaming and (reply.content_length or SMALL_REPLY_BYTES) < SMALL_REPLY_BYTES
            if whole or small:
                data = self._call.feed(await reply.content.read()) + self._call.drain()
                response: web.StreamResponse = whole_reply(reply, data)
            else:
                response = await self._relay(reply)
        ending = await self._driver.ask(self._call.finish)
        if ending is AGAIN:
            return None
        if isinstance(ending, Refusal) and (whole or self._stream is not None):
            raise Stopped(ending)
        return response

    async def _relay(self, reply: aiohttp.ClientResponse) -> web.StreamResponse:
        call = self._call
        stream = self._stream = streamed_reply(reply, same_length=not call.streaming and not call.alters_reply)
        await stream.prepare(self._exchange.request)
        while chunk := await reply.content.readany():
            passed = call.feed(chunk)
            if call.due and (refusal := await self._driver.ask(call.check)):
                raise Stopped(refusal)
            await stream.write(passed)
        await stream.write(call.drain())
        return stream

    async def _stop(self, refusal: Refusal) -> web.StreamResponse:
        if self._stream is None:
            return refused(refusal, self._exchange.request)
        if refusal.event and self._call.streaming:
            await self._stream.write(refusal.event)
        else:
            break_off(self._exchange.request)
        return self._stream

    async def _settle_for_lost_caller(self, error: BaseException) -> None:
        if self._stream is None:
            await self._driver.ask(self._call.fail, error, self._sent)
        else:  # many clients hang up on the last event, which loses nothing
            await self._driver.ask(self._call.finish)
