"""Coding CLIs' session logs as OTLP requests: a span for each model call and each tool call.

A span's id comes from the call alone, so the collector knows one that it has, from whichever file. Text becomes
fingerprints here, and is sent only if the user asks.
"""

import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import pyarrow as pa
from msgspec import Struct
from xxhash import xxh3_64_hexdigest, xxh3_128_hexdigest

from tailstop.coding_clis import CLIS
from tailstop.coding_clis.session_log import FAULTS, Call, Line, Reply, ToolUse, text_of
from tailstop.coding_clis.types import SUBAGENT, CodingCli
from tailstop.core import attributes as own
from tailstop.core import fingerprints
from tailstop.core.config import Config
from tailstop_collector.normalize.conventions.coding_clis import SCOPE
from tailstop_collector.normalize.details import MAX_VALUE_CHARS
from tailstop_collector.otlp.decoding import JSON
from tailstop_collector.otlp.files import PIECE_BYTES, PIECE_ITEMS, Fault, Piece
from tailstop_collector.otlp.spans import STATUS_ERROR, Attributes

_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5": "zstd"}
_TELLING_LINES = 50  # one of a log's first lines shows which CLI wrote it
_DOCUMENT_START = re.compile(rb'\s*\{\s*"(sessionId|projectHash|startTime|lastUpdated|messages|kind|summary)"')
_TIME = re.compile(rb'"(?:timestamp|startTime)": ?"([^"]{10,40})"')
_encode = msgspec.json.Encoder().encode


class SessionLog(Struct):
    path: Path
    cli: CodingCli
    began: bytes  # an ISO time, by which a session comes before its forks


def recognize(path: Path) -> SessionLog | None:
    """None for a file that is no session log, or that cannot be read."""
    cli, began = None, b""
    try:
        with _opened(path) as (lines, _):
            for text in islice(lines, _TELLING_LINES):
                if b'"resourceSpans"' in text[:100] or b'"resourceLogs"' in text[:100]:
                    return None
                if cli is None and (line := _parsed(text)):
                    cli = next((one for one in CLIS if one.wrote(line)), None)
                if not began and (found := _TIME.search(text)):
                    began = found[1]
                if cli and began:
                    break
    except OSError:
        pass
    return SessionLog(path, cli, began) if cli else None


def calls_in(log: SessionLog, progress: Callable[[int], None]) -> Iterator[Call | Fault]:
    """`progress` is told how many of the file's bytes have been read."""
    reader = log.cli.reader(log.path)
    try:
        with _opened(log.path) as (lines, raw):
            for number, text in enumerate(lines, 1):
                if (line := _parsed(text)) is not None:
                    try:
                        reader.take(line)
                    except FAULTS as error:
                        cause = f"it lacks {error}" if isinstance(error, KeyError) else "a field has the wrong form"
                        yield Fault(f"line {number} is not as {log.cli.title} writes it: {cause}")
                elif text.strip() and text.endswith(b"\n"):  # else the CLI is still writing it, or was stopped
                    yield Fault(f"line {number} is not a JSON object")
                yield from reader.calls
                reader.calls.clear()
                if not number % 1000:
                    progress(raw.tell())
    except OSError as error:
        yield Fault(f"it cannot be read: {error.strerror or error}")
    reader.finish()
    yield from reader.calls


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Iterator[bytes], BinaryIO]]:
    """The lines in UTF-8, and the file itself. A JSON document that is spread over lines is one line."""
    with path.open("rb", buffering=1 << 16) as raw:
        compression = _COMPRESSIONS.get(raw.read(2))
        raw.seek(0)
        file: Any = io.BufferedReader(pa.CompressedInputStream(raw, compression), 1 << 16) if compression else raw
        start, lines = file.peek(4096)[:4096], iter(file)
        if (encoding := json.detect_encoding(start)) != "utf-8":
            start = start.decode(encoding, "replace").encode()
            lines = map(str.encode, io.TextIOWrapper(file, encoding, "replace"))
        if _DOCUMENT_START.match(start) and start.lstrip().partition(b"\n")[0].strip() == b"{":
            lines = iter([b"".join(lines) + b"\n"])
        yield lines, raw


def is_json(text: bytes) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _parsed(text: bytes) -> Line | None:
    try:
        line = msgspec.json.decode(text)
    except (ValueError, RecursionError):
        try:  # JavaScript writes half a surrogate pair where it cut a text short
            lenient = json.loads(text.decode(errors="replace"), parse_constant=str)
            line = msgspec.json.decode(json.dumps(lenient, ensure_ascii=False).encode(errors="replace"))
        except (ValueError, RecursionError):
            return None
    return line if isinstance(line, dict) else None


class Requests:
    """Gathers the calls of any number of logs into requests of a size that ingest likes."""

    def __init__(self, config: Config, *, with_content: bool) -> None:
        self._config, self._with_content = config, with_content
        self._spans: dict[str, list[msgspec.Raw]] = {}  # by task
        self._count = self._bytes = 0

    def add(self, call: Call) -> bool:
        """Whether the request is now full."""
        span = _encode(_span(call, self._config, self._with_content))
        self._spans.setdefault(call.speaker.task, []).append(msgspec.Raw(span))
        self._count, self._bytes = self._count + 1, self._bytes + len(span)
        return self._count >= PIECE_ITEMS or self._bytes >= PIECE_BYTES

    def take(self) -> Piece | None:
        resources = [
            {
                "resource": {"attributes": _pairs({"service.name": task})},
                "scopeSpans": [{"scope": {"name": SCOPE}, "spans": spans}],
            }
            for task, spans in self._spans.items()
        ]
        piece = Piece(_encode({"resourceSpans": resources}), JSON, "traces", self._count) if resources else None
        self._spans, self._count, self._bytes = {}, 0, 0
        return piece


def _span(call: Call, config: Config, with_content: bool) -> dict[str, Any]:
    speaker = call.speaker
    attributes = {
        "gen_ai.conversation.id": speaker.session,
        "gen_ai.agent.name": speaker.agent,
        SUBAGENT: speaker.worker,
        own.DEPTH: speaker.depth,
        own.LABEL + "project": speaker.project,
    }
    if isinstance(call, Reply):
        operation, subject, failed = "chat", call.model, False
        attributes |= _of_reply(call, with_content)
    else:
        operation, subject, failed = "execute_tool", call.tool, call.failed
        attributes |= _of_tool_use(call, config, with_content)
    return {
        "traceId": xxh3_128_hexdigest(speaker.session.encode(errors="replace")),
        "spanId": xxh3_64_hexdigest(f"{operation} {call.key}".encode()),
        "name": f"{operation} {subject}",
        "startTimeUnixNano": call.start_ns,
        "endTimeUnixNano": call.end_ns,
        "attributes": _pairs(attributes | {"gen_ai.operation.name": operation}),
        "status": {"code": STATUS_ERROR if failed else 0},
    }


def _of_reply(reply: Reply, with_content: bool) -> Attributes:
    attributes = {
        "gen_ai.request.model": reply.model,
        "gen_ai.response.id": reply.response_id,
        "gen_ai.usage.raw": _as_text(reply.usage),
        own.USER_MESSAGE: fingerprints.of_request(reply.prompt or ""),
        own.NEW_TURN: reply.prompt is not None and not reply.speaker.worker,
        own.REPLY: fingerprints.of_text(reply.text),
        own.TOOLS_ASKED: reply.tools_asked,
        own.COMPACTION: reply.compaction,
    }
    if with_content:
        attributes |= {"gen_ai.input.messages": reply.prompt, "gen_ai.output.messages": reply.text}
    return attributes


def _of_tool_use(use: ToolUse, config: Config, with_content: bool) -> Attributes:
    exempt = config.loops.exempt_flag(use.speaker.task, use.tool, use.arguments)
    attributes = {
        "gen_ai.tool.name": use.tool,
        "gen_ai.tool.call.id": use.call_id,
        own.ARGUMENTS: fingerprints.of_arguments(use.arguments) | exempt,
        own.RESULT: fingerprints.of_result(use.result, use.failed, use.arguments),
        own.RESULT_CHARS: len(text_of(use.result)),
    }
    if with_content:
        attributes["gen_ai.tool.call.arguments"] = _as_text(use.arguments)
        attributes["gen_ai.tool.call.result"] = _as_text(use.result)
    return attributes


def _as_text(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else _encode(value).decode()


def _pairs(attributes: Attributes) -> list[dict[str, Any]]:
    """Leaves out what is empty. A text is cut just past the length that the store keeps."""
    return [
        {
            "key": key,
            "value": {"stringValue": value[: MAX_VALUE_CHARS + 1]} if type(value) is str else {"intValue": +value},
        }
        for key, value in attributes.items()
        if value
    ]
