"""LangSmith's OpenTelemetry export. Its `session_name` is a project, not a session."""

from tailstop.core.values import name_of
from tailstop_collector.normalize.dialect import SESSION_NAMES, Dialect, Keys, Role, has
from tailstop_collector.otlp.spans import ReceivedSpan

_KIND = "langsmith.span.kind"
_ROLES: dict[str, Role] = {"llm": "step", "tool": "tool"}


def _role(span: ReceivedSpan) -> Role:
    kind = name_of(span.attributes[_KIND]).lower()
    return "agent" if kind == "chain" and not span.parent_id else _ROLES.get(kind, "other")


DIALECT = Dialect(
    name="langsmith",
    speaks=has(_KIND),
    role=_role,
    keys=Keys(
        session=tuple(f"langsmith.metadata.{name}" for name in SESSION_NAMES),
        requested_model=("gen_ai.request.model", "langsmith.metadata.ls_model_name"),
        usage=("langsmith.metadata.usage_metadata",),
        arguments=("gen_ai.prompt",),
        result=("gen_ai.completion",),
    ),
)
