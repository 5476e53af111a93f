"""Log records that are named events become spans, so that one path counts both."""

import msgspec
from xxhash import xxh3_64_hexdigest, xxh3_128_hexdigest

from tailstop_collector.otlp.spans import NO_TRACE, Attributes, ReceivedSpan, Source

EVENT_NAME = "event.name"
BODY = "otel.body"
_DAY_MS = 86_400_000
_encode = msgspec.json.Encoder(order="sorted").encode


def as_span(
    event_name: str, body: object, time_ns: int, attributes: Attributes, source: Source, within: tuple[str, str]
) -> ReceivedSpan | None:
    """A record has no id, so its content makes one: a resend then has the same.

    `within` is the trace and the span in which it was logged. A GenAI event tells of that span, and becomes its child.
    """
    if not (name := _full_name(attributes.get(EVENT_NAME), event_name, body, source)):
        return None
    attributes[EVENT_NAME] = name
    trace_id, span_id = within
    if name.startswith("gen_ai.") and (len(trace_id), len(span_id)) == (32, 16) and trace_id != NO_TRACE:
        attributes[BODY] = body
        own_id = xxh3_64_hexdigest(_encode((span_id, time_ns, attributes)))
        return ReceivedSpan(trace_id, own_id, span_id, name, time_ns, time_ns, False, attributes, source)
    content = _encode((time_ns, attributes))
    start_ns = max(time_ns - _duration_ns(attributes), 0)
    ids = xxh3_128_hexdigest(content), xxh3_64_hexdigest(content), ""
    return ReceivedSpan(*ids, name, start_ns, time_ns, False, attributes, source)


def _full_name(attribute: object, field: str, body: object, source: Source) -> str:
    """Claude Code keeps the `claude_code.` of its events' names out of the attribute, and in the body."""
    for name in (attribute, field, body):
        if isinstance(name, str) and "." in name and " " not in name:
            return name
    if isinstance(short := attribute or field, str) and short:
        return f"{source.resource.get('service.name', '')}.{short}".replace("-", "_")
    return ""


def _duration_ns(attributes: Attributes) -> int:
    try:
        milliseconds = float(attributes.get("duration_ms", 0))
    except (TypeError, ValueError):
        return 0
    return int(milliseconds * 1e6) if 0 < milliseconds < _DAY_MS else 0
