"""A span's attributes as they are stored: without credentials, cut to size and, if so configured, without text."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import msgspec
import re2
from msgspec import structs

from tailstop.core.redact import SUSPECT, scrub
from tailstop_collector.normalize.conventions import DIALECTS
from tailstop_collector.otlp.spans import EVENTS, Attributes

MAX_VALUE_CHARS = 1 << 20
CUT = "… [cut short]"

_CONTENT_FIELDS = ("prompt", "reply", "arguments", "result", "usage")
_PLAIN_KEYS = {
    *(
        key
        for dialect in DIALECTS
        for field, keys in structs.asdict(dialect.keys).items()
        if field not in _CONTENT_FIELDS
        for key in keys
    ),
    *("gen_ai.operation.name", "gen_ai.response.finish_reasons", "gen_ai.tool.call.id", "gen_ai.tool.type"),
    *("error.type", "exception.type", "event.name", "server.address", "service.name", "rpc.method"),
    *("http.method", "http.request.method", "http.route", "db.system", "db.system.name", "db.operation.name"),
}
_PLAIN_SUFFIXES = ("span.kind", ".spanType", "observation.type", ".operationId")

_encode = msgspec.json.Encoder().encode
_suspect = re2.compile(SUSPECT.encode())


def stored(spans: list[Attributes], names: list[str], drop_content: bool) -> tuple[list[bytes], set[int]]:
    """Each span's JSON, and the places of the spans whose attributes or name may have held a credential."""
    if drop_content:
        spans = list(map(_without_text, spans))
    details = list(map(_encode, spans))
    if max(map(len, details), default=0) > MAX_VALUE_CHARS:
        spans = [_cut(span) if len(text) > MAX_VALUE_CHARS else span for span, text in zip(spans, details, strict=True)]
        details = list(map(_encode, spans))
    suspects = set(_suspects(details))
    for place in suspects:
        details[place] = _encode(_scrubbed(spans[place]))
    if _suspect.search("\n".join(set(names)).encode()):
        suspects.update(_suspects([name.encode() for name in names]))
    return details, suspects


def _suspects(texts: list[bytes]) -> Iterator[int]:
    """One pass of RE2 over them all costs a hundredth of what scrubbing each would."""
    joined, start = b"\n".join(texts), 0
    ends: list[int] = []
    while start < len(joined) and (found := _suspect.search(joined, start)):
        ends = ends or list(accumulate(len(text) + 1 for text in texts))
        place = bisect_right(ends, found.start())
        yield place
        start = ends[place]


def _scrubbed(attributes: Attributes) -> Attributes:
    pairs = [{key: value} for key, value in attributes.items()]
    clean = dict(attributes)
    for place in _suspects(list(map(_encode, pairs))):
        clean |= scrub(pairs[place])
    return clean


def _cut(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _cut(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_cut, value))
    return value[:MAX_VALUE_CHARS] + CUT if isinstance(value, str) and len(value) > MAX_VALUE_CHARS else value


def _without_text(attributes: Attributes) -> Attributes:
    """Numbers stay, and so does text under the keys that are known to hold only names and ids."""
    kept = {key: value for key, value in attributes.items() if _is_plain(key, value)}
    if isinstance(events := attributes.get(EVENTS), list):
        kept[EVENTS] = [
            {"name": event.get("name"), "time_ns": event.get("time_ns"), "attributes": _without_text(inner)}
            for event in events
            if isinstance(event, dict) and isinstance(inner := event.get("attributes"), dict)
        ]
    return kept


def _is_plain(key: str, value: Any) -> bool:
    named = key in _PLAIN_KEYS or key.startswith("tailstop.") or key.endswith(_PLAIN_SUFFIXES)
    return named or isinstance(value, int | float)
