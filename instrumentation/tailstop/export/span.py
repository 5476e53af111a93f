"""A finished span, and the process that it comes from."""

import os
import random
import socket
import sys
from functools import cache
from pathlib import Path
from typing import Any

from msgspec import Struct

from tailstop import process

# Applications seed the shared generator, and every process of theirs would then make the same ids.
_random = random.Random()
process.after_fork(_random.seed)


class Span(Struct, array_like=True, gc=False):
    name: str
    trace_id: str  # 32 hex digits
    span_id: str  # 16 hex digits
    parent_id: str  # empty for a root
    start_ns: int
    end_ns: int
    attributes: dict[str, Any]  # text, numbers, booleans and lists of them; None is left out
    error: str | None = None  # the message of an ERROR status
    client: bool = False  # the kind is CLIENT, not INTERNAL


def new_trace_id() -> str:
    return _random.randbytes(16).hex()


def new_span_id() -> str:
    return _random.randbytes(8).hex()


def resource() -> dict[str, Any]:
    """This process's OpenTelemetry resource. Without a service name, the program's name stands in."""
    return {**_program_resource(), "process.pid": os.getpid()}


def read_resource_again() -> None:
    _program_resource.cache_clear()


@cache
def _program_resource() -> dict[str, Any]:
    from opentelemetry.sdk.resources import Resource

    attributes: dict[str, Any] = {"host.name": socket.gethostname(), **Resource.create().attributes}
    if attributes["service.name"].startswith("unknown_service"):
        program = Path(sys.argv[0])
        name = program.parent.name if program.stem == "__main__" else program.stem
        attributes["service.name"] = "python" if not name or name.startswith("-") else name
    return attributes
