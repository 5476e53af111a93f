"""Notes the span that is open when a server accepts a connection. It outlasts every request, so it is not a job.

The note is a context variable, so it reaches the code that serves the connection and no other work in that span.
"""

import socket
from typing import Any

import wrapt

from tailstop.integrations import around
from tailstop.sdk import otel


def hook(module: Any) -> None:
    around(module.socket, "accept")(_accept)
    wrapt.register_post_import_hook(_hook_uvloop, "uvloop")


def _hook_uvloop(uvloop: Any) -> None:
    """It accepts connections in C, and serves them in the context that its server was made in."""
    around(uvloop.Loop, "create_server")(_create_server)
    around(uvloop.Loop, "create_unix_server")(_create_server)


def _accept(original: Any, listener: socket.socket) -> Any:
    if listener.family != socket.AF_UNIX or not listener.getblocking():  # multiprocessing's pipes are no server
        otel.serving_span.set(_current_span_id())
    return original(listener)


async def _create_server(original: Any, *args: Any, **options: Any) -> Any:
    token = otel.serving_span.set(_current_span_id())
    try:
        return await original(*args, **options)
    finally:
        otel.serving_span.reset(token)


def _current_span_id() -> int:
    span = otel.current_span()
    return span.get_span_context().span_id if span else 0
