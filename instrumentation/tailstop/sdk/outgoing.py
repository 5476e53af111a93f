"""What an HTTP library's hook does with a request. A program that calls no model never loads the guard."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from tailstop.sdk import context, otel
from tailstop.sdk.errors import KillSignal
from tailstop.sdk.runtime import is_on, runtime, started

if TYPE_CHECKING:
    from tailstop.core.refusal import Refusal
    from tailstop.guard.model_call import ModelCall


def watches(method: str, url: str) -> bool:
    if not is_on():
        return False
    if parts := started():
        return parts.guard.watches(method, url)
    from tailstop.providers.routes import find_route

    return method == "POST" and find_route(method, url) is not None


def begin(method: str, url: str, headers: Mapping[str, str], body: bytes, api: str = "") -> "ModelCall | None":
    """Run the call with `drive` or `adrive`."""
    begin_call, frame = runtime().begin_call, context.current()

    def leave_the_block(refusal: "Refusal") -> None:
        if refusal.killed and frame.signals_kill():
            raise KillSignal(refusal)

    return begin_call(method, url, headers, body, otel.traced(frame.scope), api=api, on_refusal=leave_the_block)


def refuse_unmetered(url: str, api: str = "", reason: str = "") -> None:
    """Raises if this is a model's address and a ceiling applies, for a connection whose usage cannot be read."""
    from tailstop.providers.routes import socket_family

    if is_on() and socket_family(url, api):
        guard, frame = runtime().guard, context.current()
        if refusal := guard.driver.run(guard.admit_unmetered(otel.traced(frame.scope))):
            if reason and refusal.rule == "unmetered":
                refusal.reason = reason
            raise frame.error_for(refusal)
