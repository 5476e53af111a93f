"""Spans as they come off the wire, whichever encoding carried them."""

from base64 import b64encode
from collections.abc import Iterable
from typing import Any, Literal

from msgspec import Struct

from tailstop.errors import TailstopError

MAX_REQUEST_BYTES = 64 << 20  # unpacked
MAX_REQUEST_SPANS = 50_000
MAX_DEPTH = 32  # arrays and maps inside one attribute

# Parts of a span that travel among its attributes, so that one JSON object stores them all.
EVENTS = "otel.events"  # [{"name", "time_ns", "attributes"}]
STATUS_MESSAGE = "otel.status_description"

Attributes = dict[str, Any]
Signal = Literal["traces", "logs"]

NO_SPAN = "0" * 16
NO_TRACE = "0" * 32
STATUS_ERROR = 2


class BadRequest(TailstopError):
    """Sending it again cannot help."""


class TooLarge(BadRequest):
    def __init__(self, limit: str = f"{MAX_REQUEST_BYTES >> 20} MiB unpacked") -> None:
        super().__init__(f"the request is past the limit of {limit}; send smaller batches")


class TooDeep(BadRequest):
    def __init__(self) -> None:
        super().__init__(f"an attribute is nested deeper than the limit of {MAX_DEPTH} levels")


class Unsupported(BadRequest):
    """A content type or compression that OTLP does not have."""


class Source(Struct, eq=False):
    """What the spans of one library in one process share."""

    resource: Attributes
    scope: str


class ReceivedSpan(Struct, gc=False):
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
    spans: list[ReceivedSpan]
    rejected: int = 0
    fault: str = ""  # why the first of them was rejected
    logs: bool = False

    def reject(self, fault: str) -> None:
        self.rejected += 1
        self.fault = self.fault or fault

    def add(self, spans: Iterable[ReceivedSpan]) -> None:
        """Rejects those that have no valid ids. A parent of zeros is no parent."""
        for span in spans:
            if len(span.trace_id) != 32 or span.trace_id == NO_TRACE:
                self.reject("a span's trace id is not 16 bytes, or is all zeros")
            elif len(span.span_id) != 16 or span.span_id == NO_SPAN:
                self.reject("a span's id is not 8 bytes, or is all zeros")
            else:
                if len(span.parent_id) != 16 or span.parent_id == NO_SPAN:
                    span.parent_id = ""
                self.spans.append(span)

    def make_room(self, spans: int) -> None:
        if len(self.spans) + self.rejected + spans > MAX_REQUEST_SPANS:
            raise TooLarge(f"{MAX_REQUEST_SPANS:,} spans")


def event(name: str, time_ns: int, attributes: Attributes) -> Attributes:
    return {"name": name, "time_ns": time_ns, "attributes": attributes}


def bytes_value(data: bytes) -> str:
    """Some libraries send JSON text as bytes."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return b64encode(data).decode()
