"""Stands before an MCP server that speaks Streamable HTTP."""

import asyncio
import contextlib
import re
import secrets
from functools import partial

import aiohttp
import xxhash
from aiohttp import web
from msgspec import structs

from tailstop.gateway.naming import confined, scope_of
from tailstop.gateway.upstream import Exchange, break_off, pass_through, relay, streamed_reply, whole_reply
from tailstop.guard.guard import Guard
from tailstop.guard.scope import Scope
from tailstop.mcp import jsonrpc
from tailstop.mcp.jsonrpc import BadMessage, Cancellation, Message, RequestId, ToolRequest
from tailstop.mcp.naming import DEFAULT_TASK, TraceHistory
from tailstop.mcp.tool_calls import ToolCalls
from tailstop.providers.streams import ServerSentEvents
from tailstop.trace_context import with_task, within_trace

FIRST_SESSIONLESS_REVISION = "2026-07-28"
DETACHED_SECONDS = 600  # how long a call may go on after its client's connection has dropped
NOTIFY_SECONDS = 2
RESUME_MILLISECONDS = 1000  # unless the server's `retry` says otherwise
EVENT_FIELD = re.compile(rb"^(id|retry): ?([^\r\n]*)", re.MULTILINE)


class McpFront:
    def __init__(self, guard: Guard) -> None:
        self._guard, self._calls = guard, ToolCalls(guard)
        self._tasks: set[asyncio.Task[web.StreamResponse]] = set()
        self._cancellable: dict[tuple[str, RequestId], asyncio.Task[web.StreamResponse]] = {}
        self._traces = TraceHistory()
        self._salt = secrets.token_hex(8)

    async def answer(self, exchange: Exchange, body: bytes) -> web.StreamResponse:
        try:
            message = jsonrpc.from_client(body) if body else None
        except BadMessage as bad:
            return web.Response(status=400, content_type="application/json", body=bad.answer)
        if isinstance(message, ToolRequest):
            return await self._call(exchange, message, body)
        if isinstance(message, Cancellation) and (task := self._cancellable.get((self._client(exchange), message.id))):
            task.cancel()
            return web.Response(status=202)
        if b"tools/list" in body:
            return await self._list_tools(exchange, body)
        return await pass_through(exchange, body)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._calls.close()

    async def _list_tools(self, exchange: Exchange, body: bytes) -> web.StreamResponse:
        """The schemas are learnt before the client has the list, so before it can call a tool."""
        splitter, learn = ServerSentEvents(), partial(self._calls.learn_schemas, exchange.upstream.name)
        async with await exchange.send(body, {"accept-encoding": "identity"}) as reply:
            if reply.content_type != "text/event-stream":
                learn(data := await reply.content.read())
                return whole_reply(reply, data)
            return await relay(exchange, reply, lambda chunk: [learn(event.data) for event in splitter.split(chunk)])

    async def _call(self, exchange: Exchange, request: ToolRequest, body: bytes) -> web.StreamResponse:
        client, call = self._client(exchange), HttpToolCall(exchange, request, body)
        scope = self._scope(exchange, request, client)
        answering = call.answer(
            self._calls, await self._guard.driver.arun(confined(self._guard, scope, exchange.caller))
        )
        if call.closing_cancels:
            return await answering
        self._tasks.add(task := asyncio.create_task(answering))
        if "mcp-session-id" in exchange.headers:  # else an id could be any client's
            self._cancellable[client, request.id] = task
        task.add_done_callback(lambda _: self._forget(task, (client, request.id)))
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:  # the client may come back for the result with Last-Event-ID
            asyncio.get_running_loop().call_later(DETACHED_SECONDS, task.cancel)
            raise
        return call.unanswered() if task.cancelled() else task.result()

    def _forget(self, task: asyncio.Task[web.StreamResponse], key: tuple[str, RequestId]) -> None:
        self._tasks.discard(task)
        self._cancellable.pop(key, None)
        if not task.cancelled():
            task.exception()  # the client has seen it, or has gone

    def _scope(self, exchange: Exchange, request: ToolRequest, client: str) -> Scope:
        carrier = request.meta if {"traceparent", "baggage"} & request.meta.keys() else exchange.headers
        scope = within_trace(scope_of(exchange.said, exchange.request.headers), carrier)
        if not (scope.run.id or scope.run.session or self._traces.is_job(client, scope.caller_trace)):
            scope = structs.replace(scope, connection=client)
        return with_task(scope, DEFAULT_TASK)

    def _client(self, exchange: Exchange) -> str:
        """A session's id lets its holder act in it, so only a hash is kept. Without one, the address must do."""
        known_by = exchange.headers.get("mcp-session-id") or f"{self._salt} {exchange.request.remote} {exchange.said}"
        known_by += exchange.caller.owner
        return f"mcp-{exchange.upstream.name}-{xxhash.xxh3_64_hexdigest(known_by.encode(errors='replace'))}"


class HttpToolCall:
    def __init__(self, exchange: Exchange, request: ToolRequest, body: bytes) -> None:
        self._exchange, self._request, self._body = exchange, request, body
        self.closing_cancels = exchange.headers.get("mcp-protocol-version", "") >= FIRST_SESSIONLESS_REVISION
        self._from_server: Message | None = None
        self._whole: web.Response | None = None
        self._stream: web.StreamResponse | None = None
        self._last_event = b""
        self._fields: dict[bytes, bytes] = {}
        exchange.headers["accept-encoding"] = "identity"

    async def answer(self, calls: ToolCalls, scope: Scope) -> web.StreamResponse:
        upstream = self._exchange.upstream
        try:
            response = await calls.answer(self._request, scope, self._ask, upstream.timeout_seconds, upstream.name)
        except (aiohttp.ClientError, OSError):
            if self._stream is None:
                raise
            break_off(self._exchange.request)
            return self._stream
        own = None if response is self._from_server else jsonrpc.encode(response)
        if self._stream is not None:
            await self._write(b"event: message\ndata: %s\n\n" % own if own else self._last_event)
            return self._stream
        if self._whole is None:
            return web.Response(content_type="application/json", body=own)
        self._whole.body = own or self._whole.body
        return self._whole

    def unanswered(self) -> web.StreamResponse:
        """A call that the client has cancelled gets no response."""
        return web.Response(content_type="text/event-stream") if self._stream is None else self._stream

    async def _ask(self, meta: Message) -> Message:
        try:
            async with await self._exchange.send(jsonrpc.with_meta(self._body, meta)) as reply:
                if reply.status == 200 and reply.content_type == "text/event-stream":
                    self._stream = streamed_reply(reply, same_length=False)
                    with contextlib.suppress(ConnectionResetError):
                        await self._stream.prepare(self._exchange.request)
                    self._from_server = await self._relay_events(reply)
                else:
                    data = await reply.content.read()
                    self._whole = whole_reply(reply, data)
                    self._from_server = jsonrpc.response_in(data) or {"error": {"message": f"HTTP {reply.status}"}}
            while self._from_server is None:
                self._from_server = await self._resume()
        except asyncio.CancelledError:
            await self._cancel_at_server()
            raise
        return self._from_server

    async def _relay_events(self, reply: aiohttp.ClientResponse) -> Message | None:
        """Passes on what comes before the response, which is held back until the call is settled."""
        splitter = ServerSentEvents()
        while True:
            chunk = await reply.content.readany()
            for event in splitter.split(chunk) if chunk else splitter.end():
                if (response := jsonrpc.response_in(event.data)) and response["id"] == self._request.id:
                    self._last_event = event.wire
                    return response
                self._fields.update(EVENT_FIELD.findall(event.wire))
                await self._write(event.wire)
            if not chunk:
                return None

    async def _resume(self) -> Message | None:
        """A server may close a long call's stream and expect to be polled. The client need never know."""
        if not self._fields.get(b"id"):
            raise aiohttp.ClientPayloadError("the stream ended without a response")
        retry = self._fields.get(b"retry", b"")
        await asyncio.sleep((int(retry[:7]) if retry.isdigit() else RESUME_MILLISECONDS) / 1000)
        last = {"last-event-id": self._fields[b"id"].decode(errors="replace")}
        async with await self._exchange.send(b"", last, method="GET") as reply:
            if reply.status != 200 or reply.content_type != "text/event-stream":
                raise aiohttp.ClientPayloadError("the stream cannot be resumed")
            return await self._relay_events(reply)

    async def _write(self, data: bytes) -> None:
        assert self._stream is not None
        with contextlib.suppress(ConnectionResetError):
            await self._stream.write(data)

    async def _cancel_at_server(self) -> None:
        if self.closing_cancels:
            return
        with contextlib.suppress(aiohttp.ClientError, OSError):
            async with asyncio.timeout(NOTIFY_SECONDS):
                (await self._exchange.send(jsonrpc.cancellation(self._request.id))).release()
