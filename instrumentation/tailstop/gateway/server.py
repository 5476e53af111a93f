"""The gateway: decides who may ask, which upstream they mean and what guards the request, and drains at its end."""

import asyncio
import logging
import resource
import signal
import socket
from collections.abc import Mapping, Sequence
from typing import Any

import aiohttp
import uvloop
from aiohttp import web
from aiohttp.http import HttpProcessingError

from tailstop.access import Access, Denied
from tailstop.config.file import ConfigFile
from tailstop.core.config import Config
from tailstop.core.tokens import Forbidden
from tailstop.core.upstreams import Upstream
from tailstop.errors import log
from tailstop.gateway import addresses, model_calls, websockets
from tailstop.gateway.mcp_calls import McpFront
from tailstop.gateway.naming import confined, traced_scope_of
from tailstop.gateway.upstream import KEY_HEADERS, Exchange, UpstreamRoute, break_off, failed, new_session, pass_through
from tailstop.guard.guard import Guard, open_proxy
from tailstop.guard.model_call import begin_call
from tailstop.guard.scope import Scope
from tailstop.ledger import FindToken

MAX_REQUEST_BYTES = 128 << 20
UNLIMITED_DESCRIPTORS = 10_240  # what macOS grants under a hard limit of "unlimited"
BACKLOG = 2048
MAX_HEADER_BYTES = 64 << 10
LAPSE_SECONDS = 0.25  # between looks at the token of an open socket
SETTLE_SECONDS = 5  # for the calls that a shutdown cuts
SILENT = logging.Logger("http", logging.CRITICAL)  # aiohttp's lines quote requests, which hold keys


class Gateway:
    def __init__(self, guard: Guard, access: Access, upstreams: Sequence[Upstream]) -> None:
        self._guard, self._access, self._session = guard, access, new_session()
        self._upstreams = upstreams
        access.find = lambda digest: guard.ledger.backend.apply(FindToken(digest))
        self._mcp_guard = Guard(guard.ledger, guard.config_file, guard.emit, "mcp", proxy=True)
        self._mcp = McpFront(self._mcp_guard)
        self._config: Config | None = None
        self._routes: dict[str, UpstreamRoute] = {}

    async def answer(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.raw_path == "/healthz":
            return web.Response(text="ok\n")
        try:
            exchange = await self._exchange(request)
            try:
                return await self._forward(exchange)
            except (aiohttp.ClientError, OSError) as error:
                raise exchange.trouble(error) from None
        except Denied as denied:
            return failed(denied.status, str(denied))
        except Forbidden as error:
            return failed(403, str(error))

    async def close(self) -> None:
        await self._mcp.close()
        await self._session.close()
        self._mcp_guard.close()

    async def _exchange(self, request: web.BaseRequest) -> Exchange:
        headers = request.headers
        self._access.check_page(headers.get("host"), headers.get("origin"))
        if headers.get("sec-fetch-site", "none") != "none":  # a page's <img> or <form> sends no Origin with a GET
            raise Denied(403, "requests from web pages are refused")
        address = addresses.parse(request.raw_path)
        routes = self._current_routes()
        route = routes.get(address.upstream)
        caller = await self._access.acaller(self._secret_in(request, route))
        if caller.role == "reader":
            raise Denied(403, f'the token "{caller.name}" has the role reader, which may make no calls')
        if not route:
            raise Denied(404, f"no upstream is named {address.upstream[:60]!r}; there are {', '.join(routes)}")
        return Exchange(request, address, route, caller)

    def _secret_in(self, request: web.BaseRequest, route: UpstreamRoute | None) -> str | None:
        """A token can stand where the key would only if the gateway replaces it, else the provider would see it."""
        token = request.headers.get("x-tailstop-token")
        if not token and route and route.upstream.api_key_env:
            token = next(filter(None, map(request.headers.get, KEY_HEADERS)), None)
        if not token and self._access.needs_token:
            raise Denied(401, "a token is needed, in the header X-Tailstop-Token")
        return token

    def _current_routes(self) -> dict[str, UpstreamRoute]:
        if (config := self._guard.config_file.current()) is not self._config:
            upstreams = [*config.with_built_ins().upstreams, *self._upstreams]
            self._routes = {upstream.name: UpstreamRoute(upstream, self._session) for upstream in upstreams}
            self._config = config
        return self._routes

    async def _forward(self, exchange: Exchange) -> web.StreamResponse:
        request, api = exchange.request, exchange.upstream.api
        if request.headers.get("upgrade", "").lower() == "websocket":
            return await self._relay_socket(exchange)
        body = await _body_of(request)
        if api == "mcp":
            return await self._mcp.answer(exchange, body)
        scope = await self._scope_of(exchange)
        headers: Mapping[str, str] = request.headers
        if "content-encoding" in headers:  # undone as the body was read
            headers = request.headers.copy()
            del headers["content-encoding"]
        if call := begin_call(self._guard, request.method, exchange.url, headers, body, scope, api=api):
            return await model_calls.answer(self._guard.driver, call, exchange, body)
        return await pass_through(exchange, body)

    async def _scope_of(self, exchange: Exchange) -> Scope:
        scope, guard = traced_scope_of(exchange.said, exchange.request.headers), self._guard
        return await guard.driver.arun(confined(guard, scope, exchange.caller)) if exchange.caller.owner else scope

    async def _relay_socket(self, exchange: Exchange) -> web.StreamResponse:
        """A socket shows its token once and then makes many calls, so it is cut when the token lapses."""
        watching = asyncio.create_task(self._cut_at_lapse(exchange))
        try:
            return await websockets.relay(self._guard, exchange, await self._scope_of(exchange))
        finally:
            watching.cancel()

    async def _cut_at_lapse(self, exchange: Exchange) -> None:
        try:
            while (await self._access.acaller(self._secret_in(exchange.request, exchange.route))).is_personal:
                await asyncio.sleep(LAPSE_SECONDS)
        except Denied:
            break_off(exchange.request)


async def _body_of(request: web.BaseRequest) -> bytes:
    chunks, size = [], 0
    try:
        _check_size(request.content_length or 0)
        if request.headers.get("expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        while chunk := await request.content.readany():
            chunks.append(chunk)
            _check_size(size := size + len(chunk))
    except (web.RequestPayloadError, HttpProcessingError):
        raise Denied(400, "the request's body does not match its Content-Encoding or its framing") from None
    return b"".join(chunks)


def _check_size(size: int) -> None:
    if size > MAX_REQUEST_BYTES:
        raise Denied(413, f"the request is larger than the limit of {MAX_REQUEST_BYTES >> 20} MiB")


def serve_until_signalled(
    listener: socket.socket, access: Access, config_file: ConfigFile, drain_seconds: float
) -> None:
    """The first SIGTERM or SIGINT starts the drain, and a second cuts it short."""

    async def main() -> None:
        serving = asyncio.create_task(serve(listener, access, config_file, drain_seconds=drain_seconds))
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: serving.get_loop().call_soon_threadsafe(serving.cancel))
        await asyncio.wait([serving])
        if not serving.cancelled():
            serving.result()

    _allow_many_connections()
    uvloop.run(main())


def _allow_many_connections() -> None:
    """A call takes two descriptors, and the usual soft limit is 1,024."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    wanted = UNLIMITED_DESCRIPTORS if most == resource.RLIM_INFINITY else most
    resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, most))


async def serve(
    listener: socket.socket,
    access: Access | None,
    config_file: ConfigFile,
    upstreams: Sequence[Upstream] = (),
    *,
    drain_seconds: float = 0,
) -> None:
    """Serves until cancelled. With no `access` it is for this machine. `upstreams` replace the file's by name."""
    with open_proxy(config_file, "gateway") as guard:
        guard.prices.warm()  # else the first call holds up every other
        gateway = Gateway(guard, access or Access("127.0.0.1", use_tokens=False), upstreams)
        try:
            await Connections(gateway).serve(listener, drain_seconds)
        finally:
            await gateway.close()


class Connections:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._handlers: dict[asyncio.Task[Any], str] = {}  # and their requests' methods
        self._http = web.Server(
            self._handle,
            handler_cancellation=True,
            access_log=None,
            logger=SILENT,
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
        )

    async def serve(self, listener: socket.socket, drain_seconds: float) -> None:
        accepting = await asyncio.get_running_loop().create_server(self._http, sock=listener, backlog=BACKLOG)
        try:
            await asyncio.Future()
        finally:
            accepting.close()
            await self._drain(drain_seconds)

    async def _drain(self, seconds: float) -> None:
        """Waits for calls, but not for the streams and sockets that only listen."""
        self._http.pre_shutdown()
        try:
            if calls := [handler for handler, method in self._handlers.items() if method == "POST"]:
                await asyncio.wait(calls, timeout=seconds)
        finally:
            for handler in self._handlers:
                handler.cancel()
            await self._http.shutdown(SETTLE_SECONDS)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        handler = asyncio.current_task()
        assert handler
        self._handlers[handler] = request.method
        try:
            return await self._gateway.answer(request)
        except Exception:
            log.exception("The gateway failed on a request")
            raise
        finally:
            del self._handlers[handler]
