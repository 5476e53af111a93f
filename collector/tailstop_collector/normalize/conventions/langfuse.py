"""Langfuse's SDK."""

from tailstop.core.values import name_of
from tailstop_collector.normalize.dialect import SESSION_NAMES, Dialect, Keys, Role
from tailstop_collector.otlp.spans import ReceivedSpan

_PREFIX = "langfuse.observation."
_ROLES: dict[str, Role] = {"generation": "step", "embedding": "step", "tool": "tool", "agent": "agent"}


def _role(span: ReceivedSpan) -> Role | None:
    kind = name_of(span.attributes.get(_PREFIX + "type")).lower()
    return None if kind in ("", "span") else _ROLES.get(kind, "other")


DIALECT = Dialect(
    name="langfuse",
    speaks=lambda span: any(key.startswith("langfuse.") for key in span.attributes),
    role=_role,
    keys=Keys(
        session=(
            "session.id",
            "langfuse.session.id",
            *(f"langfuse.{level}.metadata.{name}" for level in ("trace", "observation") for name in SESSION_NAMES),
        ),
        model=(_PREFIX + "model.name",),
        usage=(_PREFIX + "usage_details",),
        prompt=(_PREFIX + "input",),
        reply=(_PREFIX + "output",),
        arguments=(_PREFIX + "input",),
        result=(_PREFIX + "output",),
    ),
)
