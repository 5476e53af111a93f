"""Spans as an OTLP request, and the post that carries it.

The SDK's exporter is not used on this path. It encodes a span in ten times the CPU, cannot tell a refused batch from
an absent collector, and would send us the headers that the application set for another backend.
"""

from functools import lru_cache
from typing import Any

import urllib3
from opentelemetry.proto.common.v1.common_pb2 import AnyValue
from opentelemetry.proto.trace.v1 import trace_pb2

from tailstop.errors import log
from tailstop.export import spool
from tailstop.export.span import Span
from tailstop.home import authorization

REFUSED_FOR_GOOD = (400, 413)
LONGEST_CACHED_TEXT = 200


def encode(lines: bytes) -> bytes:
    """A segment as the body of an ExportTraceServiceRequest."""
    resource, spans = spool.parse(lines)
    request = trace_pb2.TracesData()
    group = request.resource_spans.add()
    for key, value in resource.items():
        _assign(group.resource.attributes.add(key=key).value, value)
    scoped = group.scope_spans.add()
    scoped.scope.name = "tailstop"
    for span in spans:
        try:
            _fill(scoped.spans.add(), span)
        except ValueError as error:
            del scoped.spans[-1]
            log.warning("Dropped the span %r: %s", span.name, error)
    return request.SerializeToString()


class Sender:
    def __init__(self) -> None:
        self._http = urllib3.PoolManager(retries=False, timeout=urllib3.Timeout(connect=2, read=30))
        self._headers = {"Content-Type": "application/x-protobuf", **authorization()}
        self._warned = False

    def send(self, url: str, lines: bytes) -> bool:
        """False when the spans are worth sending again."""
        try:
            response = self._http.request("POST", f"{url}/v1/traces", body=encode(lines), headers=self._headers)
        except urllib3.exceptions.HTTPError:
            return False
        if response.status in REFUSED_FOR_GOOD:
            log.warning("The collector refused spans with status %d: %r", response.status, response.data[:200])
        elif response.status in (401, 403) and not self._warned:
            self._warned = True
            log.warning("The collector does not accept TAILSTOP_TOKEN, so spans are kept on disk")
        is_page = response.headers.get("Content-Type", "").startswith("text/html")  # such as a proxy's login page
        return not is_page and (response.status == 200 or response.status in REFUSED_FOR_GOOD)


def _fill(message: trace_pb2.Span, span: Span) -> None:
    parts = []
    for key, value in span.attributes.items():
        kind = type(value)
        if kind is int or kind is bool or (kind is str and len(value) <= LONGEST_CACHED_TEXT):
            parts.append(_cached_attribute(key, value))
        elif value is not None:
            _assign(message.attributes.add(key=key).value, value)
    message.MergeFromString(b"".join(parts))
    message.name = span.name
    message.trace_id = bytes.fromhex(span.trace_id)
    message.span_id = bytes.fromhex(span.span_id)
    message.parent_span_id = bytes.fromhex(span.parent_id)
    message.start_time_unix_nano = span.start_ns
    message.end_time_unix_nano = span.end_ns
    message.kind = trace_pb2.Span.SPAN_KIND_CLIENT if span.client else trace_pb2.Span.SPAN_KIND_INTERNAL
    if span.error is not None:
        message.status.code = trace_pb2.Status.STATUS_CODE_ERROR
        message.status.message = span.error


@lru_cache(maxsize=2048, typed=True)
def _cached_attribute(key: str, value: str | int) -> bytes:
    """A span that holds only this attribute. Most repeat from call to call, and protobuf merges by concatenation."""
    span = trace_pb2.Span()
    _assign(span.attributes.add(key=key).value, value)
    return span.SerializeToString()


def _assign(target: AnyValue, value: Any) -> None:
    if isinstance(value, bool):
        target.bool_value = value
    elif isinstance(value, int) and -(1 << 63) <= value < 1 << 63:
        target.int_value = value
    elif isinstance(value, float):
        target.double_value = value
    elif isinstance(value, list):
        target.array_value.SetInParent()
        for item in value:
            _assign(target.array_value.values.add(), item)
    else:
        target.string_value = str(value)
