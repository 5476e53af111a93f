"""What a request may unpack into."""

import pytest

from tailstop_collector.otlp import limits
from tailstop_collector.otlp.decoding import decode
from tailstop_collector.otlp.spans import TooLarge
from tests.collector.normalize.building import JSON, PROTOBUF, as_json, as_protobuf, chat, log, new_trace, pairs

ENCODINGS = pytest.mark.parametrize(("encode", "kind"), [(as_json, JSON), (as_protobuf, PROTOBUF)])
TRICKY = 'text with ",[{:}]," and \\" and a last \\'


def field(number, payload):
    size, length = len(payload), b""
    while size > 127:
        length, size = length + bytes([size & 127 | 128]), size >> 7
    return bytes([number << 3 | 2]) + length + bytes([size]) + payload


def in_span(fields):
    return field(1, field(2, field(2, field(1, b"t" * 16) + field(2, b"s" * 8) + fields)))


@pytest.fixture
def low_limit(monkeypatch):
    monkeypatch.setattr(limits, "_SMALL_BYTES", 0)
    monkeypatch.setattr(limits, "_CHUNK_BYTES", 7)
    monkeypatch.setattr(limits, "MAX_ENTRIES", 100)
    monkeypatch.setattr(limits, "MAX_FIELDS", 500)


@ENCODINGS
@pytest.mark.parametrize(
    "spans",
    [
        lambda n: [chat(new_trace(), 0, 1, more={f"key{i}": TRICKY for i in range(n)})],
        lambda n: [chat(new_trace(), 0, 1, more={"deep": {"list": [[1] * n]}})],
        lambda n: [chat(new_trace(), 0, 1, resource={f"key{i}": i for i in range(n)})],
        lambda n: [chat(new_trace(), 0, 1) | {"events": [{"name": "e"}] * n}],
        lambda n: [chat(new_trace(), 0, 1) | {"events": [{"attributes": pairs({f"k{i}": i for i in range(n)})}]}],
        lambda n: [log(0, {"event.name": "codex.tool_result", "list": [TRICKY] * n})],
    ],
)
def test_entries_are_counted_wherever_they_are_and_text_is_not(low_limit, encode, kind, spans):
    signal = "traces" if "spanId" in spans(1)[0] else "logs"
    assert len(decode(encode(spans(75)), kind, signal).spans) == 1
    with pytest.raises(TooLarge, match="100 spans, events"):
        decode(encode(spans(101)), kind, signal)


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        (b"\x0a\x00" * 101, PROTOBUF),
        (b"\x8a\x00\x00" * 101, PROTOBUF),  # the same tag, written longer than it need be
        (in_span(b"\x70\x00" * 501), PROTOBUF),  # unknown fields
        (in_span(b"\x4a\x7f") + in_span(b"\x5a\x00" * 101), PROTOBUF),  # after a span that is cut short
        (b'{"resourceSpans":[{"scopeSpans":[{"spans":[' + b"1 , " * 101 + b"1]}]}]}", JSON),
    ],
)
def test_empty_and_odd_entries_count_too(low_limit, body, kind):
    with pytest.raises(TooLarge):
        decode(body, kind)


@ENCODINGS
def test_events_resources_and_json_text_have_limits_of_their_own(monkeypatch, encode, kind):
    monkeypatch.setattr(limits, "MAX_EVENTS", 10)
    monkeypatch.setattr(limits, "MAX_RESOURCE_BYTES", 10_000)
    monkeypatch.setattr(limits, "MAX_ITEMS_IN_TEXT", 100)
    with pytest.raises(TooLarge, match="100 items of JSON"):
        decode(encode([chat(new_trace(), 0, 1, more={"messages": [str([{}] * 51)]})]), kind)
    with pytest.raises(TooLarge, match="10 events"):
        decode(encode([chat(new_trace(), 0, 1) | {"events": [{"name": "e"}] * 6}] * 2), kind)
    with pytest.raises(TooLarge, match="of resources"):
        decode(encode([chat(new_trace(), 0, 1, resource={"host.name": "x" * 1000})] * 11), kind)
