"""A request on its way to an upstream, and a reply on its way back."""

import os
import re
from collections.abc import Callable, Mapping
from urllib.parse import unquote

import aiohttp
import msgspec
from aiohttp import web
from multidict import CIMultiDict, MultiMapping
from yarl import URL

from tailstop.access import Denied
from tailstop.core.tokens import Token
from tailstop.core.upstreams import Upstream
from tailstop.gateway.addresses import GatewayAddress
from tailstop.gateway.naming import OWN_HEADERS
from tailstop.network import proxy_for
from tailstop.providers.errors import ErrorReply

CONNECT_SECONDS = 30
HOP_BY_HOP = {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "proxy-authorization"}
# A request's body is decompressed as it is read, and an overridden method would hide a paid call from the guard.
NOT_FORWARDED = HOP_BY_HOP | {"host", "expect", "content-length", "content-encoding", "x-http-method-override"}
KEY_HEADERS = ("authorization", "x-api-key", "x-goog-api-key", "api-key")
USUAL_KEY_HEADER = {"anthropic": "x-api-key", "gemini": "x-goog-api-key", "azure": "api-key"}
MINTS_A_KEY = re.compile(r"/(client_secrets|realtime/\w*sessions|auth_?tokens|\w*api_keys|service_accounts)/*$", re.I)
NEVER_CONNECTED = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.ClientHttpProxyError)


def new_session() -> aiohttp.ClientSession:
    """A client that adds nothing to a request and keeps nothing from a reply."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=["Accept", "Accept-Encoding", "Content-Type", "User-Agent"],
        auto_decompress=False,
        timeout=aiohttp.ClientTimeout(connect=CONNECT_SECONDS),
    )


class UpstreamRoute:
    """What is worked out once for an upstream."""

    def __init__(self, upstream: Upstream, session: aiohttp.ClientSession) -> None:
        self.upstream, self.session = upstream, session
        self.base = str(URL(upstream.url))
        silence = None if upstream.api == "mcp" else upstream.timeout_seconds
        self.timeout = aiohttp.ClientTimeout(connect=CONNECT_SECONDS, sock_read=silence)
        self.proxy = proxy_for(upstream.url)

    def key_header(self) -> tuple[str, str]:
        name, variable = self.upstream.name, self.upstream.api_key_env or ""
        key = os.environ.get(variable, "").strip()
        if not key or not key.isprintable():
            raise Denied(500, f'upstream "{name}" takes its key from {variable}, which the gateway was not given')
        header = self.upstream.api_key_header or USUAL_KEY_HEADER.get(self.upstream.api, "authorization")
        return header, f"Bearer {key}" if header.lower() == "authorization" else key


class Exchange:
    """One caller's request to one upstream."""

    def __init__(self, request: web.BaseRequest, address: GatewayAddress, route: UpstreamRoute, caller: Token) -> None:
        self.caller = caller
        self.request, self.route, self.upstream, self.said = request, route, route.upstream, address.said
        self.headers = CIMultiDict(
            [
                (name, value)
                for name, value in request.headers.items()
                if (lower := name.lower()) not in NOT_FORWARDED and not lower.startswith(OWN_HEADERS)
            ]
        )
        query = self._use_held_key(address.path, address.query) if self.upstream.api_key_env else address.query
        base = route.base.rstrip("/") if address.path else route.base
        if self.upstream.api == "anthropic" and address.path.startswith("/messages") and not base.endswith("/v1"):
            base += "/v1"  # Anthropic's SDKs add it to the base URL, and Vercel's provider expects it there
        self.url = base + address.path + (f"?{query}" if query else "")

    async def send(
        self, body: bytes, headers: Mapping[str, str] = {}, *, method: str = "", url: str = ""
    ) -> aiohttp.ClientResponse:
        """The request as it came, but for what is given."""
        merged = self.headers.copy()
        merged.update(headers)
        return await self.route.session.request(
            method or self.request.method,
            URL(url or self.url, encoded=True),
            headers=merged,
            data=body or None,
            allow_redirects=False,
            proxy=self.route.proxy,
            timeout=self.route.timeout,
        )

    def trouble(self, error: BaseException) -> Denied:
        """An error's own text can quote the URL, and with it a key in the query."""
        name = self.upstream.name
        if isinstance(error, aiohttp.ClientConnectorError):
            return Denied(502, f'upstream "{name}" cannot be reached: {error}')
        if isinstance(error, TimeoutError):
            return Denied(504, f'upstream "{name}" did not answer in time')
        return Denied(502, f'the connection to upstream "{name}" broke ({type(error).__name__})')

    def _use_held_key(self, path: str, query: str) -> str:
        if MINTS_A_KEY.search(unquote(path)):
            raise Denied(403, "this route hands out a key, which would be a way round the gateway")
        for name in KEY_HEADERS:
            self.headers.popall(name, None)
        self.headers.update([self.route.key_header()])
        return "&".join(pair for pair in query.split("&") if not pair.startswith("key="))


def reply_headers(headers: MultiMapping[str], *, same_length: bool = True) -> CIMultiDict[str]:
    kept = CIMultiDict([(name, value) for name, value in headers.items() if name.lower() not in HOP_BY_HOP])
    if not same_length:
        kept.popall("content-length", None)
    return kept


def whole_reply(reply: aiohttp.ClientResponse, body: bytes) -> web.Response:
    headers = reply_headers(reply.headers, same_length=False)
    return web.Response(status=reply.status, reason=reply.reason, headers=headers, body=body)


def streamed_reply(reply: aiohttp.ClientResponse, *, same_length: bool = True) -> web.StreamResponse:
    headers = reply_headers(reply.headers, same_length=same_length)
    return web.StreamResponse(status=reply.status, reason=reply.reason, headers=headers)


def break_off(request: web.BaseRequest) -> None:
    """Drops the caller's connection, so that half a reply cannot pass for a whole one."""
    if request.transport:
        request.transport.close()


async def pass_through(exchange: Exchange, body: bytes) -> web.StreamResponse:
    async with await exchange.send(body) as reply:
        return await relay(exchange, reply)


async def relay(
    exchange: Exchange, reply: aiohttp.ClientResponse, see: Callable[[bytes], object] | None = None
) -> web.StreamResponse:
    response = streamed_reply(reply)
    await response.prepare(exchange.request)
    try:
        while chunk := await reply.content.readany():
            if see:
                see(chunk)
            await response.write(chunk)
    except (aiohttp.ClientError, OSError):
        break_off(exchange.request)
    return response


def refused(error: ErrorReply, request: web.BaseRequest) -> web.Response:
    return web.Response(status=refusal_status(request) or error.status, headers=error.headers, body=error.body)


def refusal_status(request: web.BaseRequest) -> int | None:
    """Codex ends its turn on a 429 too, but then shows its own words in place of the budget's name."""
    return 400 if request.headers.get("originator", "").startswith("codex") else None


def failed(status: int, cause: str) -> web.Response:
    """One body that the SDKs of all three providers read. Only trouble with the upstream is worth a retry."""
    error = {"type": "tailstop_gateway_error", "code": status, "message": f"Tailstop gateway: {cause}"}
    return web.Response(
        status=status,
        headers={} if status in (502, 504) else {"x-should-retry": "false"},
        content_type="application/json",
        body=msgspec.json.encode({"type": "error", "error": error}),
    )
