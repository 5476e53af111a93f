"""OTLP files of any size, cut into requests of a size that ingest likes."""

import gzip
import io
import json
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

from google.protobuf.message import DecodeError
from msgspec import Struct

from tailstop_collector.otlp import schema
from tailstop_collector.otlp.decoding import JSON, PROTOBUF
from tailstop_collector.otlp.spans import Signal

PIECE_ITEMS = 4000
PIECE_BYTES = 8 << 20

_GZIP = b"\x1f\x8b"
_ZSTD = b"\x28\xb5\x2f\xfd"
_FIRST_FIELD = b"\x0a"  # how every OTLP request starts; a length prefix would stand for over 160 MB
_JSON_FIELDS: dict[Signal, tuple[str, str, str]] = {
    "traces": ("resourceSpans", "scopeSpans", "spans"),
    "logs": ("resourceLogs", "scopeLogs", "logRecords"),
}
_Request, _Span = schema.message("Request"), schema.message("Span")
_json = json.JSONDecoder(parse_constant=str)


class Piece(Struct):
    body: bytes
    content_type: str
    signal: Signal
    items: int  # spans or log records
    done: float = 0.0  # the share of the file that has been read


class Fault(Struct):
    """A part of the file that cannot be read. What follows it still may."""

    cause: str


class _Item(Struct, gc=False):
    signal: Signal
    resource: Any  # the same object for the items that share it, as is the scope
    scope: Any
    data: bytes


def pieces(path: Path) -> Iterator[Piece | Fault]:
    with path.open("rb") as raw:
        size = path.stat().st_size
        file: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP) else raw
        try:
            start = file.peek(4096)[:4096]
            if start.startswith(_ZSTD) or start[4:8] == _ZSTD:
                yield Fault("it is compressed with zstd; unpack it, or have the exporter write it uncompressed")
                return
            is_json = _is_text(start)
            items = (
                _json_items(io.TextIOWrapper(file, json.detect_encoding(start), "replace")) if is_json else _items(file)
            )
            for batch in _batches(items):
                if isinstance(batch, Fault):
                    yield batch
                else:
                    body, kind = (_json_body(batch), JSON) if is_json else (_body(batch), PROTOBUF)
                    done = raw.tell() / size if size and not raw.closed else 1.0
                    yield Piece(body, kind, batch[0].signal, len(batch), done)
        except (OSError, EOFError, zlib.error) as error:
            yield Fault(f"it cannot be read: {error}")


def _is_text(start: bytes) -> bool:
    """Protobuf starts with a line feed, but always has control characters soon after."""
    text = start[:512].decode(json.detect_encoding(start), "replace")
    return all(character >= " " or character in "\t\r\n" for character in text) and start[:1] != b"\0"


def _batches(items: Iterable[_Item | Fault]) -> Iterator[list[_Item] | Fault]:
    batches: dict[Signal, list[_Item]] = {"traces": [], "logs": []}
    sizes = dict.fromkeys(batches, 0)
    for item in items:
        if isinstance(item, Fault):
            yield item
            continue
        batches[item.signal].append(item)
        sizes[item.signal] += len(item.data)
        if len(batches[item.signal]) >= PIECE_ITEMS or sizes[item.signal] >= PIECE_BYTES:
            yield batches[item.signal]
            batches[item.signal], sizes[item.signal] = [], 0
    yield from filter(None, batches.values())


def _groups(batch: list[_Item]) -> Iterator[list[_Item]]:
    group: list[_Item] = []
    for item in batch:
        if group and (item.resource is not group[0].resource or item.scope is not group[0].scope):
            yield group
            group = []
        group.append(item)
    yield group


def _messages(file: BinaryIO) -> Iterator[bytes]:
    """One request, or several that each follow their length, as the file exporter writes them."""
    head = file.read(4)
    if head.startswith(_FIRST_FIELD):
        yield head + file.read()
        return
    while head:
        length = int.from_bytes(head)
        if len(head) < 4 or head[:1] > _FIRST_FIELD or len(message := file.read(length)) < length:
            raise DecodeError
        yield message
        head = file.read(4)


def _items(file: BinaryIO) -> Iterator[_Item | Fault]:
    try:
        for message in _messages(file):
            for sent in _Request.FromString(message).resources:
                resource = sent.resource
                for scoped in sent.scopes:
                    scope, signal = scoped.scope, _signal_of(scoped.items[:20])
                    yield from (_Item(signal, resource, scope, data) for data in scoped.items)
    except DecodeError:
        yield Fault("it is not OTLP in protobuf or JSON, or it is cut short")


def _signal_of(items: list[bytes]) -> Signal:
    """The message does not say, but only a span has a span id as its second field."""
    for data in items:
        try:
            if len(_Span.FromString(data).span_id) == 8:
                return "traces"
        except DecodeError:
            continue
    return "logs"


def _body(batch: list[_Item]) -> bytes:
    request = _Request()
    for group in _groups(batch):
        scopes = request.resources.add(resource=group[0].resource).scopes
        scopes.add(scope=group[0].scope, items=[item.data for item in group])
    return bytes(request.SerializeToString())


def _documents(text: io.TextIOBase) -> Iterator[tuple[int, Any]]:
    """Each with its line's number: one on each line, or any number that are spread over lines."""
    lines = ((number, line) for number, line in enumerate(text, 1) if line.strip())
    first = next(lines, None)
    if first and _goes_on(first[1]):
        yield from _documents_in(first[1] + text.read(), first[0])
    elif first:
        for number, line in chain([first], lines):
            yield from _documents_in(line, number)


def _goes_on(line: str) -> bool:
    try:
        _json.decode(line)
    except json.JSONDecodeError as error:
        return error.pos >= len(line.rstrip())
    except (RecursionError, ValueError):
        pass
    return False


def _documents_in(text: str, line: int) -> Iterator[tuple[int, Any]]:
    position, end = 0, len(text.rstrip())
    while position < end:
        while text[position].isspace():
            position += 1
        try:
            document, position = _json.raw_decode(text, position)
        except json.JSONDecodeError as error:
            yield (
                line,
                Fault(f"line {line + text.count(chr(10), 0, min(error.pos, end))} is not valid JSON: {error.msg}"),
            )
            return
        except (RecursionError, ValueError):
            yield line, Fault(f"line {line} is nested too deeply, or has too long a number")
            return
        yield from ((line, each) for each in (document if isinstance(document, list) else [document]))


def _json_items(text: io.TextIOBase) -> Iterator[_Item | Fault]:
    for line, document in _documents(text):
        if isinstance(document, Fault):
            yield document
        elif not isinstance(document, dict) or (document and not any(key.startswith("resource") for key in document)):
            yield Fault(f"line {line} is not an OTLP request: it has no resourceSpans or resourceLogs")
        else:
            try:
                yield from _items_in(document)
            except (AttributeError, TypeError, RecursionError):
                yield Fault(f"line {line} does not have the shape of an OTLP request")


def _items_in(document: dict[str, Any]) -> Iterator[_Item]:
    for signal, (resources, scopes, items) in _JSON_FIELDS.items():
        for sent in document.get(resources) or ():
            for scoped in sent.get(scopes) or ():
                resource, scope = sent.get("resource"), scoped.get("scope")
                yield from (
                    _Item(signal, resource, scope, json.dumps(item).encode()) for item in scoped.get(items) or ()
                )


def _json_body(batch: list[_Item]) -> bytes:
    resources, scopes, items = _JSON_FIELDS[batch[0].signal]
    parts = []
    for group in _groups(batch):
        around = {"resource": group[0].resource, scopes: [{"scope": group[0].scope, items: []}]}
        opening, closing = json.dumps(around).encode().rsplit(b"[]", 1)
        parts.append(b"%s[%s]%s" % (opening, b",".join(item.data for item in group), closing))
    return f'{{"{resources}":['.encode() + b",".join(parts) + b"]}"
