"""Switches Tailstop on in a program that `opentelemetry-instrument` starts, which has set up its provider by then."""

import os
from typing import Any

from opentelemetry import trace

from tailstop.sdk import runtime

TEXT_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


class Instrumentor:
    def instrument(self, **_: Any) -> None:
        runtime.switch_on()
        if os.environ.get("TAILSTOP_COPY_TO") != "none":
            # The application did not ask for these copies, so it takes OpenTelemetry's own switch to put text in them.
            with_text = os.environ.get(TEXT_VARIABLE, "").lower() in ("true", "span_only", "span_and_event")
            runtime.copy_to_application(trace.get_tracer_provider(), with_text)

    def uninstrument(self, **_: Any) -> None:
        runtime.shutdown()
