"""Relays a WebSocket. What passes over one is not metered, so a run with a ceiling gets none."""

import asyncio

import aiohttp
from aiohttp import WSCloseCode, WSMsgType, web
from yarl import URL

from tailstop.access import Denied
from tailstop.core.refusal import Refusal
from tailstop.gateway.upstream import Exchange, refused
from tailstop.guard.guard import Guard
from tailstop.guard.handover import error_reply
from tailstop.guard.scope import Scope
from tailstop.guard.watchdog import CHECK_SECONDS, Stopped, Watch
from tailstop.providers.routes import socket_family

MAX_MESSAGE_BYTES = 64 << 20
MAX_CLOSE_REASON_BYTES = 120

Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


async def relay(guard: Guard, exchange: Exchange, scope: Scope) -> web.StreamResponse:
    if exchange.upstream.api == "mcp":
        raise Denied(400, "an MCP upstream is guarded over Streamable HTTP, not over a WebSocket")
    scope = await guard.driver.arun(guard.place(scope))
    if refusal := await guard.driver.arun(guard.admit_unmetered(scope)):
        family = socket_family(exchange.url, exchange.upstream.api) or ""
        return refused(error_reply(refusal, family), exchange.request)

    def check() -> tuple[Refusal | None, float]:
        return guard.driver.run(guard.admit_unmetered(scope)), CHECK_SECONDS

    async with await _connect(exchange) as server:
        caller = web.WebSocketResponse(protocols=[server.protocol or ""], max_msg_size=MAX_MESSAGE_BYTES)
        await caller.prepare(exchange.request)
        try:
            with Watch(guard.watchdog, check, CHECK_SECONDS):
                await asyncio.gather(_pump(caller, server), _pump(server, caller), return_exceptions=True)
        except Stopped as stopped:
            reason = stopped.refusal.reason.encode("ascii", "replace")[:MAX_CLOSE_REASON_BYTES]
            await caller.close(code=WSCloseCode.POLICY_VIOLATION, message=reason)
        return caller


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
    code, reason = WSCloseCode.GOING_AWAY, b""
    try:
        while (message := await source.receive()).type in (WSMsgType.TEXT, WSMsgType.BINARY):
            await (sink.send_str if message.type is WSMsgType.TEXT else sink.send_bytes)(message.data)
        if message.type is WSMsgType.CLOSE:
            code, reason = message.data or WSCloseCode.OK, (message.extra or "").encode()
    except ConnectionError:
        await source.close(code=code)
    await sink.close(code=code, message=reason)
