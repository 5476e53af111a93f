"""The Codex CLI's log events. Its `tool_token_count` holds the total, and its spans repeat the logs' counts."""

from tailstop.core.values import count_of, name_of
from tailstop_collector.normalize.dialect import Dialect, Keys, Role
from tailstop_collector.otlp.spans import ReceivedSpan

_PREFIX = "codex."
_CALLS = ("codex.api_request", "codex.sse_event", "codex.websocket_request", "codex.websocket_event")


def _failed(span: ReceivedSpan) -> bool:
    status = count_of(span.attributes.get("http.response.status_code"))
    refused = name_of(span.attributes.get("success")) == "false"
    return refused or status >= 400 or bool(span.attributes.get("error.message"))


def _role(span: ReceivedSpan) -> Role | None:
    if span.name in _CALLS:
        # A stream that fails is logged more than once, and last as its completion.
        attempt = span.name.endswith("_request") or span.attributes.get("event.kind") == "response.completed"
        return "step" if "input_token_count" in span.attributes or (attempt and _failed(span)) else None
    if span.name == "codex.tool_result":
        return "tool"
    return "other" if span.name == "codex.user_prompt" or "event.name" not in span.attributes else None


DIALECT = Dialect(
    name="codex",
    speaks=lambda span: span.name.startswith(_PREFIX) or any(key.startswith("codex.") for key in span.attributes),
    name_prefix=_PREFIX,
    role=_role,
    restate=lambda span: {"error.type": "error"} if _failed(span) else {},
    by_session=True,
    keys=Keys(
        session=("conversation.id",),
        model=("model", "slug"),
        service_tier=("service_tier",),
        input=("input_token_count",),
        output=("output_token_count",),
        cache_read=("cached_token_count",),
        cache_write=("cache_write_token_count",),
        tool=("tool_name",),
        arguments=("arguments",),
        result=("output",),
    ),
)
