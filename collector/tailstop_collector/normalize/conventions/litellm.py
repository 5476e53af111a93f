"""LiteLLM's callback, which writes objects as Python reprs."""

import ast
from typing import Any

from tailstop_collector.normalize.dialect import Dialect
from tailstop_collector.otlp.spans import Attributes, ReceivedSpan

_RAW = "raw_gen_ai_request"
_USAGE = "metadata.usage_object"
_MAX_REPR_CHARS = 20_000
_MAX_READ_CHARS = 200_000
# The last word of a raw span's `llm.<provider>.<field>`, and what the GenAI conventions call it.
_RAW_FIELDS = {
    "model": "gen_ai.response.model",
    "id": "gen_ai.response.id",
    "service_tier": "gen_ai.response.service_tier",
    "usage": "gen_ai.usage.raw",
    "usageMetadata": "gen_ai.usage.raw",
    "choices": "gen_ai.output.messages",
    "content": "gen_ai.output.messages",
    "candidates": "gen_ai.output.messages",
}


def _restate(span: ReceivedSpan) -> Attributes:
    if span.name != _RAW:
        return {"gen_ai.usage.raw": _literal(span.attributes.get(_USAGE))}
    found = {"gen_ai.operation.name": "chat"}
    for key, value in span.attributes.items():
        if key.startswith("llm.") and (standard := _RAW_FIELDS.get(key.rpartition(".")[2])):
            found[standard] = _literal(value)
    return found


def _literal(value: Any, most_chars: int = _MAX_REPR_CHARS) -> Any:
    if not isinstance(value, str) or not value.startswith(("{", "[")):
        return value
    try:
        return ast.literal_eval(value) if len(value) <= most_chars else None
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return value


def raw_request(attributes: Attributes) -> Attributes:
    """A raw span's prompt and reply, for reading. A prompt is too long to be parsed as each span arrives."""
    fields = {key.rpartition(".")[2]: value for key, value in attributes.items() if key.startswith("llm.")}
    if not (isinstance(prompt := fields.get("messages"), str) and prompt.startswith("[{'")):
        return {}
    reply = next((fields[name] for name in ("choices", "content", "candidates") if name in fields), None)
    found = {"gen_ai.input.messages": prompt, "gen_ai.output.messages": reply}
    return {"gen_ai.operation.name": "chat"} | {
        key: _literal(value, _MAX_READ_CHARS) or value for key, value in found.items() if value
    }


DIALECT = Dialect(
    name="litellm",
    speaks=lambda span: span.name.startswith(_RAW) or _USAGE in span.attributes,
    name_prefix=_RAW,
    restate=_restate,
)
