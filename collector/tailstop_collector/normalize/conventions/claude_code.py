"""Claude Code's log events, and the spans of its enhanced telemetry."""

from tailstop.core.values import name_of
from tailstop_collector.normalize.dialect import Dialect, Keys, Role
from tailstop_collector.otlp.spans import Attributes, ReceivedSpan

_PREFIX = "claude_code."
_ROLES: dict[str, Role] = {
    "api_request": "step",
    "api_error": "step",
    "llm_request": "step",
    "tool_result": "tool",
    "tool": "tool",
    "user_prompt": "other",
}


def _restate(span: ReceivedSpan) -> Attributes:
    failed = span.name.endswith(".api_error") or name_of(span.attributes.get("success")) == "false"
    return {"error.type": name_of(span.attributes.get("status_code")) or "error"} if failed else {}


DIALECT = Dialect(
    name="claude-code",
    speaks=lambda span: span.name.startswith(_PREFIX),
    name_prefix=_PREFIX,
    role=lambda span: _ROLES.get(span.name.removeprefix(_PREFIX)),
    restate=_restate,
    by_session=True,
    keys=Keys(
        session=("session.id",),
        agent=("agent.name",),
        worker=("agent_id",),
        turn=("prompt.id",),
        model=("model",),
        speed=("speed",),
        response_id=("request_id",),
        fresh_input=("input_tokens",),
        output=("output_tokens",),
        cache_read=("cache_read_tokens",),
        cache_write=("cache_creation_tokens",),
        cost_usd=("cost_usd",),
        tool=("tool_name",),
        arguments=("tool_input", "tool_parameters"),
        result=("error",),
    ),
)
