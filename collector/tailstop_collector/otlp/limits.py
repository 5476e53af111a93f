"""Limits on what a request unpacks into. Two bytes can stand for an object of hundreds, so its size says too little.

The entries of a body's lists are counted before it is parsed: resources, scopes, spans, events, attributes and the
items of arrays. A small body cannot have too many, and is not counted.
"""

from collections import Counter

import msgspec
import numpy as np

from tailstop_collector.otlp import schema
from tailstop_collector.otlp.spans import EVENTS, MAX_DEPTH, Batch, Signal, TooDeep, TooLarge

MAX_ENTRIES = 1_250_000  # the OpenTelemetry Collector's batch of 8,192 spans fits, each with the SDK's 128 attributes
MAX_FIELDS = 5 * MAX_ENTRIES  # in protobuf, known or not
MAX_EVENTS = 250_000
MAX_SOURCES = 20_000
MAX_RESOURCE_BYTES = 48 << 20
MAX_ITEMS_IN_TEXT = 3_000_000  # in one attribute that holds JSON, which may be parsed
STORED_RESOURCE_BYTES = 2000  # about so much of a resource is stored with each of its spans

_SMALL_BYTES = 2 * MAX_ENTRIES
_CHUNK_BYTES = 1 << 20
_QUOTE = ord('"')
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'{}[],:"'))

# For each field of a message, by its tag: whether it is a list's entry, and the same for the message that it holds.
Layout = dict[int, tuple[bool, "Layout"]]
_HELD = {("Value", "array"): "Array", ("Value", "map"): "Map", ("Span", "events"): "Event"}  # declared as bytes


def _layout(item: str) -> Layout:
    held = _HELD | {("ScopeItems", "items"): item}
    layouts: dict[str, Layout] = {name: {} for name in schema.MESSAGES}
    for name, fields in schema.MESSAGES.items():
        for field, number, declared in fields:
            kind = held.get((name, field)) or (declared if isinstance(declared, str) else declared[0])
            if kind in layouts:
                layouts[name][number << 3 | 2] = isinstance(declared, list), layouts[kind]
    return layouts["Request"]


_LAYOUTS = {"traces": _layout("Span"), "logs": _layout("Log")}


def _too_many() -> TooLarge:
    return TooLarge(f"{MAX_ENTRIES:,} spans, events, attributes and array items in all")


def check_json(body: bytes) -> None:
    if len(body) <= _SMALL_BYTES or body.count(b",") + body.count(b"[") <= MAX_ENTRIES:
        return
    marks = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_PUNCTUATION)
    outside, in_string = bytearray(), False
    for start in range(0, len(marks), _CHUNK_BYTES):
        chunk = np.frombuffer(marks[start : start + _CHUNK_BYTES], np.uint8)
        quotes = chunk == _QUOTE
        inside = np.logical_xor.accumulate(quotes) ^ in_string
        outside += chunk[~(inside | quotes)].tobytes()
        in_string = bool(inside[-1])
    # A comma that a colon follows is in an object. A list has one entry more than it has commas.
    if outside.count(b",") - outside.count(b",:") + outside.count(b"[") - outside.count(b"[]") > MAX_ENTRIES:
        raise _too_many()


def check_protobuf(body: bytes, signal: Signal) -> None:
    """A malformed message is left for the parser to refuse, and the count goes on after it."""
    if len(body) <= _SMALL_BYTES:
        return
    entries = fields = position = 0
    layout, end = _LAYOUTS[signal], len(body)
    around: list[tuple[Layout, int]] = []
    while True:
        if fields > MAX_FIELDS or entries > MAX_ENTRIES:
            raise _too_many()
        while position >= end - 1:  # a field takes two bytes at least
            if not around:
                return
            position = end
            layout, end = around.pop()
        fields += 1
        tag, size = body[position], body[position + 1]
        if (tag | size) < 0x80 and tag & 7 == 2:
            position += 2
        else:
            tag, size, position = _field_at(body, position, end)
        if (known := layout.get(tag)) and position + size <= end:
            entries += known[0]
            around.append((layout, end))
            layout, end = known[1], position + size
            if size > 2 and len(around) > 4 * MAX_DEPTH:
                raise TooDeep
        else:
            position += size


def _field_at(body: bytes, position: int, end: int) -> tuple[int, int, int]:
    """The tag, and the size and place of what is left of the field."""
    tag, position = _varint(body, position, end)
    if tag & 7 in (0, 2):
        number, position = _varint(body, position, end)
        return tag, number if tag & 7 else 0, position
    return tag, {1: 8, 5: 4}.get(tag & 7, 0), position


def _varint(body: bytes, position: int, end: int) -> tuple[int, int]:
    number = shift = 0
    while position < end and shift < 70:
        byte, position = body[position], position + 1
        number, shift = number | (byte & 0x7F) << shift, shift + 7
        if byte < 0x80:
            break
    return number, position


def check_batch(batch: Batch, body: bytes) -> None:
    """Events and resources cost more than other entries. A resource is read for each scope, and kept with each span."""
    events = (span.attributes[EVENTS] for span in batch.spans if EVENTS in span.attributes)
    if sum(len(each) for each in events if isinstance(each, list)) > MAX_EVENTS:
        raise TooLarge(f"{MAX_EVENTS:,} events")
    sources, total = Counter([span.source for span in batch.spans]), 0
    if len(sources) > MAX_SOURCES:
        raise TooLarge(f"{MAX_SOURCES:,} scopes")
    for source, spans in sources.items():
        size = len(msgspec.json.encode(source.resource))
        total += size + (spans - 1) * min(size, STORED_RESOURCE_BYTES)
        if total > MAX_RESOURCE_BYTES:
            raise TooLarge(f"{MAX_RESOURCE_BYTES >> 20} MiB of resources, counted once for each span")
    if len(body) > MAX_ITEMS_IN_TEXT and sum(map(body.count, b",[{")) > MAX_ITEMS_IN_TEXT:
        _check_texts([span.attributes for span in batch.spans])


def _check_texts(pending: list[object]) -> None:
    while pending:
        value = pending.pop()
        if isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value
        elif isinstance(value, str) and sum(map(value.count, ",[{")) > MAX_ITEMS_IN_TEXT:
            raise TooLarge(f"{MAX_ITEMS_IN_TEXT:,} items of JSON in one attribute")
