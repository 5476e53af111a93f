"""The Gemini CLI's log events, and its spans, whose output count leaves out the thoughts."""

from tailstop.core.values import count_of, name_of
from tailstop_collector.normalize.dialect import Dialect, Keys, Role
from tailstop_collector.otlp.spans import Attributes, ReceivedSpan

_PREFIX = "gemini_cli."
_OPERATION = "gen_ai.operation.name"
_EVENTS: dict[str, Role] = {"api_response": "step", "api_error": "step", "tool_call": "tool", "user_prompt": "other"}
_OPERATIONS: dict[str, Role] = {
    "llm_call": "step",
    "tool_call": "tool",
    "agent_call": "agent",
    "user_prompt": "other",
    "system_prompt": "other",
    "schedule_tool_calls": "other",
}


def _restate(span: ReceivedSpan) -> Attributes:
    def total(*keys: str) -> int:
        return sum(count_of(span.attributes.get(key)) for key in keys)

    found: Attributes = {
        "gen_ai.usage.input_tokens": total("input_token_count", "tool_token_count"),
        "gen_ai.usage.output_tokens": total("output_token_count", "thoughts_token_count"),
    }
    if span.name.endswith(".api_error") or name_of(span.attributes.get("success")) == "false":
        found["error.type"] = name_of(span.attributes.get("error_type")) or "error"
    return found


LOGS = Dialect(
    name="gemini-cli-logs",
    speaks=lambda span: span.name.startswith(_PREFIX),
    name_prefix=_PREFIX,
    role=lambda span: _EVENTS.get(span.name.removeprefix(_PREFIX)),
    restate=_restate,
    by_session=True,
    keys=Keys(
        session=("session.id",),
        turn=("prompt_id",),
        model=("model", "model_name"),
        cache_read=("cached_content_token_count",),
        reasoning=("thoughts_token_count",),
        tool=("function_name",),
        arguments=("function_args",),
        result=("error",),
    ),
)

SPANS = Dialect(
    name="gemini-cli",
    speaks=lambda span: name_of(span.attributes.get(_OPERATION)) in _OPERATIONS,
    role=lambda span: _OPERATIONS.get(name_of(span.attributes[_OPERATION])),
    by_session=True,
    partial_usage=True,
    keys=Keys(arguments=("gen_ai.input.messages",), result=("gen_ai.output.messages",)),
)
