"""Decides who may ask, which upstream they mean and what guards the request."""

from collections.abc import Sequence

import aiohttp
from aiohttp import web
from aiohttp.http import HttpProcessingError

from tailstop.access import Access, Denied
from tailstop.core.config import Config
from tailstop.core.upstreams import Upstream
from tailstop.gateway import addresses, model_calls, websockets
from tailstop.gateway.mcp_calls import McpFront
from tailstop.gateway.naming import traced_scope_of
from tailstop.gateway.upstream import KEY_HEADERS, Exchange, UpstreamRoute, failed, new_session, pass_through
from tailstop.guard.guard import Guard
from tailstop.guard.model_call import begin_call

MAX_REQUEST_BYTES = 128 << 20


class Gateway:
    def __init__(self, guard: Guard, access: Access, upstreams: Sequence[Upstream]) -> None:
        self._guard, self._access, self._session = guard, access, new_session()
        self._upstreams = upstreams
        self._mcp_guard = Guard(guard.ledger, guard.config_file, guard.emit, "mcp", proxy=True)
        self._mcp = McpFront(self._mcp_guard)
        self._config: Config | None = None
        self._routes: dict[str, UpstreamRoute] = {}

    async def answer(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.raw_path == "/healthz":
            return web.Response(text="ok\n")
        try:
            exchange = self._exchange(request)
            try:
                return await self._forward(exchange)
            except (aiohttp.ClientError, OSError) as error:
                raise exchange.trouble(error) from None
        except Denied as denied:
            return failed(denied.status, str(denied))

    async def close(self) -> None:
        await self._mcp.close()
        await self._session.close()
        self._mcp_guard.close()

    def _exchange(self, request: web.BaseRequest) -> Exchange:
        headers = request.headers
        self._access.check_page(headers.get("host"), headers.get("origin"))
        if headers.get("sec-fetch-site", "none") != "none":  # a page's <img> or <form> sends no Origin with a GET
            raise Denied(403, "requests from web pages are refused")
        address = addresses.parse(request.raw_path)
        routes = self._current_routes()
        route = routes.get(address.upstream)
        if self._access.needs_token:
            self._check_token(request, holds_key=bool(route and route.upstream.api_key_env))
        if not route:
            raise Denied(404, f"no upstream is named {address.upstream[:60]!r}; there are {', '.join(routes)}")
        return Exchange(request, address, route)

    def _check_token(self, request: web.BaseRequest, *, holds_key: bool) -> None:
        """A token can stand where the key would only if the gateway replaces it, else the provider would see it."""
        token = request.headers.get("x-tailstop-token")
        if not token and holds_key:
            token = next(filter(None, map(request.headers.get, KEY_HEADERS)), None)
        if not token:
            raise Denied(401, "a token is needed, in the header X-Tailstop-Token")
        self._access.role(token)

    def _current_routes(self) -> dict[str, UpstreamRoute]:
        if (config := self._guard.config_file.current()) is not self._config:
            upstreams = [*config.with_built_ins().upstreams, *self._upstreams]
            self._routes = {upstream.name: UpstreamRoute(upstream, self._session) for upstream in upstreams}
            self._config = config
        return self._routes

    async def _forward(self, exchange: Exchange) -> web.StreamResponse:
        request, api = exchange.request, exchange.upstream.api
        if request.headers.get("upgrade", "").lower() == "websocket":
            return await websockets.relay(self._guard, exchange, traced_scope_of(exchange.said, request.headers))
        body = await _body_of(request)
        if api == "mcp":
            return await self._mcp.answer(exchange, body)
        scope = traced_scope_of(exchange.said, request.headers)
        headers = request.headers.copy()
        headers.popall("content-encoding", None)  # undone as the body was read
        if call := begin_call(self._guard, request.method, exchange.url, headers, body, scope, api=api):
            return await model_calls.answer(self._guard.driver, call, exchange, body)
        return await pass_through(exchange, body)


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
