"""Links each of the application's spans to its parent, so that a call can read all the spans around it."""

import sys
from typing import Any

from tailstop.errors import report_own_fault
from tailstop.integrations import around
from tailstop.sdk import otel


def hook(sdk: Any) -> None:
    current_span = sys.modules["opentelemetry.trace"].get_current_span

    @around(sdk.Span, "start")
    def start(original: Any, span: Any, start_time: Any = None, parent_context: Any = None) -> Any:
        try:
            otel.link(span, current_span(parent_context))
        except Exception:
            report_own_fault("following a span")
        return original(span, start_time, parent_context)
