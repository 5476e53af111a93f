"""Tailstop's own HTTP requests: to a collector, and to webhooks.

urllib3 reads no proxy variable, and its timeouts are for one read, so a peer that sends a byte now and then could hold
a request for ever. The connections here obey the `Deadline` around them. OpenSSL itself reads `SSL_CERT_FILE`.
"""

import http.client
import io
import socket
from typing import Any
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection

from tailstop.access import is_loopback
from tailstop.deadline import Deadline, on_thread, seconds_left

CONNECT_SECONDS = 5.0
LONGEST_REPLY_BYTES = 256 << 20


def proxy_for(url: str) -> str | None:
    """By `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY`. Loopback is always direct."""
    parts = urlsplit(url)
    if is_loopback(parts.hostname) or proxy_bypass(parts.netloc.rpartition("@")[2]):
        return None
    proxy = getproxies().get(parts.scheme)
    return proxy if not proxy or "://" in proxy else f"http://{proxy}"


def split_credentials(url: str) -> tuple[str, str]:
    """The address as it may be shown, and its `user:password`, which may hold a bare `@`."""
    scheme, _, rest = url.partition("://")
    host_ends = rest.find("/") if "/" in rest else len(rest)
    credentials, at, _ = rest[:host_ends].partition("?")[0].rpartition("@")
    return (f"{scheme}://{rest[len(credentials) + 1 :]}", unquote(credentials)) if at else (url, "")


class HttpClient:
    """Requests to one address, with no retry and no redirect. Failures are urllib3's, and hold no password."""

    def __init__(self, url: str, headers: dict[str, str], connections: int = 1) -> None:
        self.url, credentials = split_credentials(url)
        self._headers = urllib3.make_headers(basic_auth=credentials or None) | headers
        self._connections = connections
        self._manager: urllib3.PoolManager | None = None

    def open(self, method: str, path: str, body: bytes | None, headers: dict[str, str]) -> urllib3.BaseHTTPResponse:
        """The response, with its body unread."""
        if (seconds := seconds_left(None)) == 0:
            raise urllib3.exceptions.TimeoutError("no time is left")
        manager = self._manager = self._manager or self._new_manager()
        return manager.urlopen(
            method,
            self.url + path,
            body=body,
            headers=self._headers | headers,
            timeout=urllib3.Timeout(connect=seconds or CONNECT_SECONDS, read=seconds),
            retries=False,
            redirect=False,
            preload_content=False,
        )

    def post(
        self, path: str, body: bytes, seconds: float, headers: dict[str, str] | None = None
    ) -> tuple[urllib3.BaseHTTPResponse, bytes]:
        """The response and its body, all within so many seconds."""
        with Deadline(seconds):
            response = self.open("POST", path, body, headers or {})
            data = response.read(LONGEST_REPLY_BYTES) if response.length_remaining is None else response.read()
        if not response.closed:
            response.close()
        return response, data

    def close(self) -> None:
        if self._manager:
            self._manager.clear()

    def _new_manager(self) -> urllib3.PoolManager:
        manager = urllib3.PoolManager(maxsize=self._connections)
        if proxy := proxy_for(self.url):
            proxy, credentials = split_credentials(proxy)
            headers = urllib3.make_headers(proxy_basic_auth=credentials or None)
            manager = urllib3.ProxyManager(proxy, proxy_headers=headers, maxsize=self._connections)
        manager.pool_classes_by_scheme = {"http": _Pool, "https": _TlsPool}
        return manager


def cause_of(error: urllib3.exceptions.HTTPError) -> str:
    """In words that quote no address, since a webhook's may be a secret."""
    match error:
        case urllib3.exceptions.ProxyError():
            return "the proxy did not pass the request on"
        case urllib3.exceptions.NameResolutionError():
            return "the host's name does not resolve"
        case urllib3.exceptions.NewConnectionError():
            return "the endpoint takes no connection"
        case urllib3.exceptions.TimeoutError():
            return "the endpoint did not answer in time"
        case urllib3.exceptions.SSLError():
            return f"TLS failed: {error}; SSL_CERT_FILE names a private certificate authority"
        case urllib3.exceptions.LocationValueError():
            return "the address, or the proxy's, is malformed"
    return "the connection broke before an answer came"


class _Reader(io.RawIOBase):
    """Gives each read only the time that is left."""

    def __init__(self, sock: socket.socket, file: io.BufferedReader) -> None:
        self._socket, self._file = sock, file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int | None:
        if (seconds := seconds_left(None)) is not None:
            self._socket.settimeout(max(seconds, 1e-6))
            if not seconds:
                raise TimeoutError
        return self._file.raw.readinto(buffer)

    def close(self) -> None:
        self._file.close()
        super().close()


class _Response(http.client.HTTPResponse):
    def __init__(self, sock: socket.socket, *args: Any, **kwargs: Any) -> None:
        super().__init__(sock, *args, **kwargs)
        self.fp = io.BufferedReader(_Reader(sock, self.fp))


class _Connection(HTTPConnection):
    response_class = _Response

    def _new_conn(self) -> socket.socket:
        try:
            sock = on_thread(super()._new_conn, min(seconds_left(CONNECT_SECONDS), CONNECT_SECONDS))
        except TimeoutError:
            raise urllib3.exceptions.ConnectTimeoutError(self, "no connection in time") from None
        sock.settimeout(max(seconds_left(CONNECT_SECONDS), 1e-6))  # for the TLS handshake
        return sock


class _TlsConnection(_Connection, HTTPSConnection):
    pass


class _Pool(urllib3.HTTPConnectionPool):
    ConnectionCls = _Connection


class _TlsPool(urllib3.HTTPSConnectionPool):
    ConnectionCls = _TlsConnection
