"""OTLP requests in JSON. Ids in base64 and enums by name, as plain proto3 JSON has them, are taken too."""

import re
from base64 import b64decode
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Raw, Struct, field

from tailstop_collector.otlp import logs
from tailstop_collector.otlp.spans import (
    EVENTS,
    MAX_DEPTH,
    STATUS_ERROR,
    STATUS_MESSAGE,
    Attributes,
    BadRequest,
    Batch,
    ReceivedSpan,
    Signal,
    Source,
    TooDeep,
    bytes_value,
    event,
)

# Every escape is matched, so that an escaped backslash is not taken for the start of another.
_ESCAPE = re.compile(rb"\\(?:ud[89ab]\w\w\\ud[c-f]\w\w|(ud[89a-f]\w\w)|.)", re.IGNORECASE)


class _Shape(Struct, rename="camel", gc=False):
    """Any field may be null, which means its default."""


class _Value(_Shape):
    string_value: str | None = None
    int_value: int | None = None
    bool_value: bool | None = None
    double_value: float | None = None
    array_value: "_Array | None" = None
    kvlist_value: "_Map | None" = None
    bytes_value: bytes | None = None


class _Pair(_Shape):
    key: str | None = None
    value: _Value | None = None


class _Array(_Shape):
    values: list[_Value] | None = None


class _Map(_Shape):
    values: list[_Pair] | None = None


class _Described(_Shape):
    """A resource, a scope or an event."""

    name: str | None = None
    time_unix_nano: int | None = None
    attributes: list[_Pair] | None = None


class _Status(_Shape):
    code: int | str | None = None
    message: str | None = None


class _Span(_Shape):
    trace_id: str = ""
    span_id: str = ""
    parent_span_id: str | None = None
    name: str | None = None
    start_time_unix_nano: int | None = None
    end_time_unix_nano: int | None = None
    attributes: list[_Pair] | None = None
    events: list[_Described] | None = None
    status: _Status | None = None


class _Log(_Described):
    observed_time_unix_nano: int | None = None
    event_name: str | None = None
    trace_id: str | None = None
    span_id: str | None = None
    body: _Value | None = None


class _ScopeItems(_Shape):
    scope: _Described | None = None
    spans: list[Raw] | None = None
    log_records: list[Raw] | None = None


class _ResourceItems(_Shape):
    resource: _Described | None = None
    scope_spans: list[_ScopeItems] | None = None
    scope_logs: list[_ScopeItems] | None = None


class _Request(_Shape):
    traces: list[_ResourceItems] | None = field(default=None, name="resourceSpans")
    logs: list[_ResourceItems] | None = field(default=None, name="resourceLogs")


# Not strict, since a 64-bit integer may come as a string.
_request = msgspec.json.Decoder(_Request, strict=False).decode
_span = msgspec.json.Decoder(_Span, strict=False).decode
_log = msgspec.json.Decoder(_Log, strict=False).decode


def decode(body: bytes, signal: Signal) -> Batch:
    try:
        try:
            return _decode(body, signal)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return _decode(_with_valid_text(body), signal)
    except msgspec.DecodeError as error:
        raise BadRequest(f"the body is not OTLP JSON: {error}") from error
    except RecursionError as error:
        raise TooDeep from error


def _with_valid_text(body: bytes) -> bytes:
    """JavaScript cuts strings between the halves of a surrogate pair, and writes out the half that is left."""
    whole = _ESCAPE.sub(lambda escape: rb"\ufffd" if escape[1] else escape[0], body) if b"\\u" in body else body
    return whole.decode("utf-8-sig", errors="replace").encode()


def _decode(body: bytes, signal: Signal) -> Batch:
    batch = Batch([], logs=signal == "logs")
    request = _request(body)
    for sent in (request.logs if batch.logs else request.traces) or ():
        resource = _attributes(sent.resource.attributes) if sent.resource else {}
        for scope in (sent.scope_logs if batch.logs else sent.scope_spans) or ():
            source = Source(resource, (scope.scope.name or "") if scope.scope else "")
            _add((scope.log_records if batch.logs else scope.spans) or (), source, batch)
    return batch


def _add(items: Sequence[Raw], source: Source, batch: Batch) -> None:
    batch.make_room(len(items))
    read = _read_log if batch.logs else _read_span
    for item in items:
        try:
            if span := read(item, source):
                batch.add([span])
        except msgspec.ValidationError as error:
            batch.reject(f"an item is not valid: {error}")


def _read_span(item: Raw, source: Source) -> ReceivedSpan:
    sent = _span(item)
    attributes, failed = _attributes(sent.attributes), False
    if sent.events:
        attributes[EVENTS] = [
            event(each.name or "", each.time_unix_nano or 0, _attributes(each.attributes)) for each in sent.events
        ]
    if sent.status:
        failed = sent.status.code in (STATUS_ERROR, str(STATUS_ERROR), "STATUS_CODE_ERROR")
        if sent.status.message:
            attributes[STATUS_MESSAGE] = sent.status.message
    ids = _id(sent.trace_id), _id(sent.span_id), _id(sent.parent_span_id or "")
    times = sent.start_time_unix_nano or 0, sent.end_time_unix_nano or 0
    return ReceivedSpan(*ids, sent.name or "", *times, failed, attributes, source)


def _read_log(item: Raw, source: Source) -> ReceivedSpan | None:
    sent = _log(item)
    time_ns = sent.time_unix_nano or sent.observed_time_unix_nano or 0
    body, within = _value(sent.body, 0), (_id(sent.trace_id or ""), _id(sent.span_id or ""))
    return logs.as_span(sent.event_name or "", body, time_ns, _attributes(sent.attributes), source, within)


def _id(text: str) -> str:
    try:
        return (b64decode(text) if text.endswith("=") else bytes.fromhex(text)).hex()
    except ValueError:
        return ""


def _attributes(pairs: list[_Pair] | None, depth: int = 0) -> Attributes:
    return {
        pair.key or "": (pair.value and pair.value.string_value) or _value(pair.value, depth) for pair in pairs or ()
    }


def _value(sent: _Value | None, depth: int) -> Any:
    if sent is None:
        return None
    if sent.string_value is not None:
        return sent.string_value
    if sent.int_value is not None:
        return sent.int_value
    if sent.array_value or sent.kvlist_value:
        if depth >= MAX_DEPTH:
            raise TooDeep
        if sent.kvlist_value:
            return _attributes(sent.kvlist_value.values, depth + 1)
        return [_value(item, depth + 1) for item in (sent.array_value and sent.array_value.values) or ()]
    if sent.bytes_value is not None:
        return bytes_value(sent.bytes_value)
    return sent.double_value if sent.bool_value is None else sent.bool_value
