"""Spans as they come off the wire, whichever encoding carried them."""

from typing import Any

from msgspec import Struct

from tailstop.faults import TailstopError

MAX_REQUEST_BYTES = 64 << 20  # unpacked
MAX_DEPTH = 16  # arrays and maps inside one attribute
MAX_VALUE_CHARS = 1 << 20  # longer text is stored cut short

# Parts of a span that travel among its attributes, so that one JSON object stores them all.
EVENTS = "otel.events"  # [{"name", "time_ns", "attributes"}]
STATUS_MESSAGE = "otel.status_description"

Attributes = dict[str, Any]


class BadRequest(TailstopError):
    """Sending it again cannot help."""


class TooLarge(BadRequest):
    def __init__(self) -> None:
        super().__init__(f"the request is larger than {MAX_REQUEST_BYTES >> 20} MiB unpacked; send smaller batches")


class Source(Struct, eq=False):
    """What the spans of one library in one process share."""

    resource: Attributes
    scope: str


class Span(Struct, gc=False):
    """A span, or a log record as a span of no length. Ids are lower-case hex, and a root's parent is empty."""

    trace_id: str
    span_id: str
    parent_id: str
    name: str
    start_ns: int
    end_ns: int
    failed: bool
    attributes: Attributes
    source: Source


class Batch(Struct):
    spans: list[Span]
    rejected: int = 0
    fault: str = ""  # why the first of them was rejected
    logs: bool = False
