"""The coding CLIs' telemetry, from each CLI's own file, and the spans that `import` makes of their session logs."""

from tailstop.coding_clis import CLIS
from tailstop.coding_clis.types import SUBAGENT, Telemetry
from tailstop_collector.normalize.dialect import Dialect, Keys, Role
from tailstop_collector.normalize.record import SESSION_LOG
from tailstop_collector.otlp.logs import EVENT_NAME
from tailstop_collector.otlp.spans import ReceivedSpan

SCOPE = "tailstop.import"


def _dialect(telemetry: Telemetry) -> Dialect:
    def role(span: ReceivedSpan) -> Role | None:
        """A log event that the CLI's file does not list is no call, whatever counts or model it mentions."""
        return telemetry.role(span.name, span.attributes) or ("dropped" if EVENT_NAME in span.attributes else None)

    return Dialect(
        name=telemetry.name,
        speaks=lambda span: telemetry.speaks(span.name, span.attributes),
        name_prefix=telemetry.name_prefix,
        role=role,
        restate=lambda span: telemetry.restate(span.name, span.attributes),
        keys=Keys(**telemetry.keys),
        by_session=True,
        partial_usage=telemetry.partial_usage,
    )


DIALECTS = (
    Dialect(
        name=SESSION_LOG,
        speaks=lambda span: span.source.scope == SCOPE,
        keys=Keys(subagent=(SUBAGENT,), call_id=("gen_ai.tool.call.id",)),
        by_session=True,
    ),
    *(_dialect(telemetry) for cli in CLIS for telemetry in cli.telemetry),
)
