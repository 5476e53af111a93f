"""Traceloop's OpenLLMetry. Its model calls follow the GenAI conventions."""

from tailstop.core.values import name_of
from tailstop_collector.normalize.dialect import SESSION_NAMES, Dialect, Keys, Role
from tailstop_collector.otlp.spans import ReceivedSpan

_KIND = "traceloop.span.kind"
_REQUEST = "llm.request.type"
_PROPERTY = "traceloop.association.properties."
_ROLES: dict[str, Role] = {"tool": "tool", "agent": "agent", "workflow": "other", "task": "other"}


def _role(span: ReceivedSpan) -> Role | None:
    if name_of(span.attributes.get(_REQUEST)) in ("chat", "completion", "embedding"):
        return "step"
    return _ROLES.get(name_of(span.attributes.get(_KIND)))


DIALECT = Dialect(
    name="traceloop",
    speaks=lambda span: any(key.startswith(("traceloop.", _REQUEST)) for key in span.attributes),
    role=_role,
    keys=Keys(
        session=tuple(_PROPERTY + name for name in SESSION_NAMES),
        reasoning=("llm.usage.reasoning_tokens",),
        total=("llm.usage.total_tokens",),
        tool=("gen_ai.tool.name", "traceloop.entity.name"),
        arguments=("traceloop.entity.input",),
        result=("traceloop.entity.output",),
    ),
)
