"""Each provider's own way to say no, chosen so that its SDKs and coding CLIs do not try again."""

from msgspec import Struct

from tailstop.providers.gemini_interactions import GeminiInteractions
from tailstop.providers.json_body import encode
from tailstop.providers.routes import ANTHROPIC, BEDROCK, COHERE, GEMINI, OLLAMA, RESPONSES, VERTEX
from tailstop.providers.streams import aws_frame
from tailstop.providers.types import Format

_HEADERS = {"content-type": "application/json", "x-should-retry": "false"}


class ErrorReply(Struct):
    status: int
    headers: dict[str, str]
    body: bytes
    event: bytes  # the same, for a stream that has already begun


def provider_error(family: str, message: str, wire: Format | None = None) -> ErrorReply:
    if family == BEDROCK:
        body, kind = encode({"message": message}), "ServiceQuotaExceededException"
        event = aws_frame({":message-type": "exception", ":exception-type": "validationException"}, body)
        return ErrorReply(400, _HEADERS | {"x-amzn-errortype": kind}, body, event)
    if family in (GEMINI, VERTEX):
        body = encode({"error": {"code": 402, "message": message, "status": "RESOURCE_EXHAUSTED"}})
        if isinstance(wire, GeminiInteractions):
            event = encode({"event_type": "error", "error": {"code": "quota_exceeded", "message": message}})
            return ErrorReply(402, dict(_HEADERS), body, b"event: error\ndata: %s\n\n" % event)
        return ErrorReply(402, dict(_HEADERS), body, b"data: %s\n\n" % body)
    if family == OLLAMA:
        body = encode({"error": message})
        return ErrorReply(402, dict(_HEADERS), body, body + b"\n")
    if family == COHERE:
        end = encode({"type": "message-end", "delta": {"finish_reason": "ERROR", "error": message}})
        event = b"event: message-end\ndata: %s\n\n" % end if wire and wire.transcript_field else b""
        return ErrorReply(402, dict(_HEADERS), encode({"message": message}), event)
    if family == ANTHROPIC:
        body = encode({"type": "error", "error": {"type": "billing_error", "message": message}})
        return ErrorReply(429, dict(_HEADERS), body, b"event: error\ndata: %s\n\n" % body)
    error = {"message": message, "type": "insufficient_quota", "param": None, "code": "insufficient_quota"}
    body = encode({"error": error})
    if wire is RESPONSES:
        failed = {"type": "response.failed", "response": {"status": "failed", "error": error}, "error": error}
        return ErrorReply(429, dict(_HEADERS), body, b"event: response.failed\ndata: %s\n\n" % encode(failed))
    return ErrorReply(429, dict(_HEADERS), body, b"data: %s\n\n" % body)
