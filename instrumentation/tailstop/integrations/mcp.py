"""Names the run in an MCP request's `_meta`, so that a Tailstop guard before the server joins it."""

from typing import Any

from opentelemetry import baggage

from tailstop.core import attributes
from tailstop.integrations import around
from tailstop.sdk.context import current


def hook(otel: Any) -> None:
    @around(otel, "inject")
    def inject(original: Any, carrier: Any, context: Any = None) -> None:
        scope = current().scope
        names = {attributes.RUN_ID: scope.run.id, attributes.TASK: scope.run.task, "gen_ai.agent.name": scope.agent}
        for name, value in {**names, attributes.REPEAT: scope.repeat}.items():
            if value:
                context = baggage.set_baggage(name, value, context)
        original(carrier, context)
