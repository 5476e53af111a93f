"""Spans as an OTLP request, and the post that carries it.

The SDK's exporter is not used on this path. It encodes a span in ten times the CPU, cannot tell a refused batch from
an absent collector, and would send us the headers that the application set for another backend.
"""

import gzip
from functools import lru_cache
from typing import Any

import urllib3
from msgspec import structs
from opentelemetry.proto.common.v1.common_pb2 import AnyValue
from opentelemetry.proto.trace.v1 import trace_pb2

from tailstop.errors import log
from tailstop.export import spool
from tailstop.export.span import Span
from tailstop.home import authorization
from tailstop.network import HttpClient, cause_of

TIMEOUT_SECONDS = 30.0
GZIP_ABOVE_BYTES = 512 << 10  # proxies often limit a body to 1 MiB
LONGEST_KEPT_VALUE = 4000  # characters, in a span that is too large to send
LONGEST_CACHED_TEXT = 200


def encode(lines: bytes) -> bytes:
    """A segment as the body of an ExportTraceServiceRequest."""
    return request_of(*spool.parse(lines))


def request_of(resource: dict[str, Any], spans: list[Span]) -> bytes:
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
        self._headers = {"Content-Type": "application/x-protobuf", **authorization()}
        self._clients: dict[str, HttpClient] = {}
        self._warned = False

    def send(self, url: str, lines: bytes) -> bool:
        """False when the spans are worth sending again."""
        if url not in self._clients:
            self._clients = {url: HttpClient(url, self._headers)}
        try:
            return self._post(self._clients[url], *spool.parse(lines))
        except (urllib3.exceptions.SSLError, urllib3.exceptions.ProxyError) as error:
            self._warn_once(cause_of(error))
        except urllib3.exceptions.HTTPError:
            pass
        return False

    def _post(self, http: HttpClient, resource: dict[str, Any], spans: list[Span]) -> bool:
        body, headers = request_of(resource, spans), {}
        if len(body) > GZIP_ABOVE_BYTES:
            body, headers = gzip.compress(body, 1), {"Content-Encoding": "gzip"}
        response, data = http.post("/v1/traces", body, TIMEOUT_SECONDS, headers)
        if response.status == 413 and (parts := _smaller(spans)):
            return all(self._post(http, resource, part) for part in parts)
        kind = response.headers.get("Content-Type", "")
        is_collector = "protobuf" in kind or not (data or "html" in kind)  # and not, say, a proxy's login page
        if response.status == 413 or (response.status == 400 and is_collector):
            log.warning("The collector refused spans with status %d: %r", response.status, data[:200])
            return True
        if response.status in (401, 403):
            self._warn_once("the collector does not accept TAILSTOP_TOKEN")
        return response.status == 200 and is_collector

    def _warn_once(self, cause: str) -> None:
        if not self._warned:
            self._warned = True
            log.warning("Spans are kept on disk, since %s", cause)


def _smaller(spans: list[Span]) -> list[list[Span]]:
    """The two halves, or a lone span without its long texts, so that its cost still arrives. Else nothing."""
    if len(spans) > 1:
        return [spans[: len(spans) // 2], spans[len(spans) // 2 :]]
    for span in spans:
        short = {key: value for key, value in span.attributes.items() if len(str(value)) <= LONGEST_KEPT_VALUE}
        if len(short) < len(span.attributes):
            log.warning("The span %r is too large for the way to the collector, and goes without its text", span.name)
            return [[structs.replace(span, attributes=short)]]
    return []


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
