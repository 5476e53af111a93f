"""Switches Tailstop on in a program that `opentelemetry-instrument` starts."""

from typing import Any

from tailstop.sdk import runtime


class Instrumentor:
    def instrument(self, **_: Any) -> None:
        runtime.switch_on()

    def uninstrument(self, **_: Any) -> None:
        runtime.shutdown()
