"""Reads protobuf messages one by one: quick for a few spans, and ten times slower than columns for many."""

from collections.abc import Iterable
from typing import Any

from tailstop_collector.otlp import logs, schema
from tailstop_collector.otlp.spans import (
    EVENTS,
    MAX_DEPTH,
    STATUS_ERROR,
    STATUS_MESSAGE,
    Attributes,
    ReceivedSpan,
    Source,
    TooDeep,
    bytes_value,
    event,
)

_Array, _Map, _Event, _Span, _Log = map(schema.message, ("Array", "Map", "Event", "Span", "Log"))


def span(data: bytes, source: Source) -> ReceivedSpan:
    sent = _Span.FromString(data)
    found, status = attributes(sent.attributes), sent.status
    if sent.events:
        found[EVENTS] = events(sent.events)
    if status.message:
        found[STATUS_MESSAGE] = text(status.message)
    ids = sent.trace_id.hex(), sent.span_id.hex(), sent.parent_id.hex()
    return ReceivedSpan(*ids, text(sent.name), sent.start_ns, sent.end_ns, status.code == STATUS_ERROR, found, source)


def log(data: bytes, source: Source) -> ReceivedSpan | None:
    sent = _Log.FromString(data)
    time_ns = sent.time_ns or sent.observed_ns
    body, within = _value(sent.body, 0), (sent.trace_id.hex(), sent.span_id.hex())
    return logs.as_span(text(sent.event_name), body, time_ns, attributes(sent.attributes), source, within)


def events(items: Iterable[bytes]) -> list[Attributes]:
    return [event(text(sent.name), sent.time_ns, attributes(sent.attributes)) for sent in map(_Event.FromString, items)]


def attributes(pairs: Iterable[Any], depth: int = 0) -> Attributes:
    return {text(pair.key): _value(pair.value, depth) for pair in pairs}


def nested(kind: str, data: bytes, depth: int = 0) -> Any:
    """A value of the kind `array`, `map` or `data`."""
    if kind == "data":
        return bytes_value(data)
    if depth >= MAX_DEPTH:
        raise TooDeep
    if kind == "map":
        return attributes(_Map.FromString(data).attributes, depth + 1)
    return [_value(item, depth + 1) for item in _Array.FromString(data).values]


def text(data: bytes) -> str:
    return data.decode(errors="replace")


def _value(sent: Any, depth: int) -> Any:
    kind = sent.WhichOneof("kind")
    if kind == "text":
        return text(sent.text)
    if kind is None:
        return None
    value = getattr(sent, kind)
    return nested(kind, value, depth) if isinstance(value, bytes) else value
