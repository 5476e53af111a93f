"""Listens, serves, and drains when told to end."""

import asyncio
import logging
import signal
import socket
import sys
from collections.abc import Sequence
from typing import Any

from aiohttp import web

from tailstop.access import Access
from tailstop.config.file import ConfigFile
from tailstop.core.upstreams import Upstream
from tailstop.errors import log
from tailstop.gateway.requests import Gateway
from tailstop.guard.guard import open_proxy

if sys.platform == "win32":
    from asyncio import run
else:
    import resource

    from uvloop import run

UNLIMITED_DESCRIPTORS = 10_240  # what macOS grants under a hard limit of "unlimited"
BACKLOG = 2048
MAX_HEADER_BYTES = 64 << 10
SETTLE_SECONDS = 5  # for the calls that a shutdown cuts
SILENT = logging.Logger("http", logging.CRITICAL)  # aiohttp's lines quote requests, which hold keys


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
    run(main())


def _allow_many_connections() -> None:
    """A call takes two descriptors, and the usual soft limit is 1,024."""
    if sys.platform != "win32":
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
