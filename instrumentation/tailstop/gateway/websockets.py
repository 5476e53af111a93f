"""Relays a WebSocket. OpenAI's Responses and Realtime are metered. A run with a ceiling gets no other kind."""

import asyncio
from contextlib import suppress

import aiohttp
from aiohttp import WSCloseCode, WSMessage, WSMsgType, web
from yarl import URL

from tailstop.access import Denied
from tailstop.core.refusal import Refusal
from tailstop.gateway.upstream import Exchange, refusal_status, refused
from tailstop.guard.guard import Guard
from tailstop.guard.handover import error_reply
from tailstop.guard.realtime import model_socket
from tailstop.guard.scope import Scope
from tailstop.guard.sockets import GATEWAY_HEADER, POLICY_VIOLATION, Message, ModelSocket, Output, close_reason
from tailstop.guard.watchdog import CHECK_SECONDS, Stopped, Watch
from tailstop.providers.routes import socket_family

MAX_MESSAGE_BYTES = 64 << 20
_DATA = (WSMsgType.TEXT, WSMsgType.BINARY)

Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


async def relay(guard: Guard, exchange: Exchange, scope: Scope) -> web.StreamResponse:
    api = exchange.upstream.api
    if api == "mcp":
        raise Denied(400, "an MCP upstream is guarded over Streamable HTTP, not over a WebSocket")
    metered = model_socket(guard, exchange.url, scope, api)
    if not metered:
        scope = await guard.driver.arun(guard.place(scope))
    if refusal := await guard.driver.arun(metered.open() if metered else guard.admit_unmetered(scope)):
        return refused(error_reply(refusal, socket_family(exchange.url, api) or ""), exchange.request)

    async with await _connect(exchange) as server:
        caller = web.WebSocketResponse(protocols=[server.protocol or ""], max_msg_size=MAX_MESSAGE_BYTES)
        if metered:
            caller.headers[GATEWAY_HEADER], metered.refusal_status = "1", refusal_status(exchange.request)
        await caller.prepare(exchange.request)
        if metered:
            await MeteredRelay(metered, scope, caller, server).run()
        else:
            await _relay_unmetered(guard, scope, caller, server)
        return caller


class MeteredRelay:
    def __init__(self, socket: ModelSocket, scope: Scope, caller: Socket, server: Socket) -> None:
        self._socket, self._scope, self._caller, self._server = socket, scope, caller, server
        self._arun = socket.guard.driver.arun

    async def run(self) -> None:
        """The server is read to its end even when the caller has gone, since that settles what is open."""
        from_server = asyncio.create_task(self._read_server())
        try:
            while (message := await self._caller.receive()).type in _DATA:
                await self._deliver(await self._arun(self._socket.from_caller(message.data, self._scope)))
            await _pass_close(message, self._server)
        finally:
            await self._server.close(code=WSCloseCode.GOING_AWAY)
            await from_server

    async def _read_server(self) -> None:
        try:
            while True:
                try:
                    message = await self._server.receive(CHECK_SECONDS)
                except TimeoutError:
                    await self._deliver(await self._arun(self._socket.tick()))
                    continue
                if message.type not in _DATA:
                    break
                await self._deliver(await self._arun(self._socket.from_server(message.data)))
        finally:
            await self._arun(self._socket.close())
        await _pass_close(message, self._caller)

    async def _deliver(self, out: Output) -> None:
        for sink, messages in (self._server, out.to_server), (self._caller, out.to_caller):
            with suppress(ConnectionError):  # that side's reader will find it closed
                for message in messages:
                    await _send(sink, message)
        if out.close:
            reason = close_reason(out.close).encode()
            await asyncio.gather(
                *(end.close(code=POLICY_VIOLATION, message=reason) for end in (self._caller, self._server))
            )


async def _relay_unmetered(guard: Guard, scope: Scope, caller: Socket, server: Socket) -> None:
    def check() -> tuple[Refusal | None, float]:
        return guard.driver.run(guard.admit_unmetered(scope)), CHECK_SECONDS

    try:
        with Watch(guard.watchdog, check, CHECK_SECONDS):
            await asyncio.gather(_pump(caller, server), _pump(server, caller), return_exceptions=True)
    except Stopped as stopped:
        await caller.close(code=POLICY_VIOLATION, message=close_reason(stopped.refusal).encode())


async def _connect(exchange: Exchange) -> aiohttp.ClientWebSocketResponse:
    headers = [(name, value) for name, value in exchange.headers.items() if "sec-websocket-" not in name.lower()]
    protocols = exchange.headers.get("sec-websocket-protocol", "").replace(",", " ").split()
    try:
        return await exchange.route.session.ws_connect(
            URL(exchange.url, encoded=True),
            headers=headers,
            protocols=protocols,
            proxy=exchange.route.proxy,
            max_msg_size=MAX_MESSAGE_BYTES,
        )
    except aiohttp.WSServerHandshakeError as error:
        status = error.status if error.status >= 400 else 502
        raise Denied(status, f'upstream "{exchange.upstream.name}" declined the WebSocket') from None


async def _pump(source: Socket, sink: Socket) -> None:
    try:
        while (message := await source.receive()).type in _DATA:
            await _send(sink, message.data)
    except ConnectionError:
        await source.close(code=WSCloseCode.GOING_AWAY)
        await sink.close(code=WSCloseCode.GOING_AWAY)
    else:
        await _pass_close(message, sink)


async def _send(sink: Socket, message: Message) -> None:
    await (sink.send_str(message) if isinstance(message, str) else sink.send_bytes(message))


async def _pass_close(last: WSMessage, sink: Socket) -> None:
    if last.type is WSMsgType.CLOSE:
        await sink.close(code=last.data or WSCloseCode.OK, message=(last.extra or "").encode())
    else:
        await sink.close(code=WSCloseCode.GOING_AWAY)
