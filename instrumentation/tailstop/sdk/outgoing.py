"""What a hook asks about a request. It imports no guard, since the guard's own imports can set a hook off."""

from collections.abc import Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING

from tailstop.sdk import context, otel
from tailstop.sdk.runtime import is_on, runtime, started

if TYPE_CHECKING:
    from tailstop.sdk.exchange import Exchange

# One library can be another's transport, and the request is then guarded by the outer one only.
sending: ContextVar[bool] = ContextVar("tailstop-sending", default=False)


def watches(method: str, url: str) -> bool:
    if not is_on() or sending.get():
        return False
    if parts := started():
        return parts.guard.watches(method, url)
    from tailstop.providers.routes import find_route  # a program that calls no model never opens a ledger

    return method == "POST" and find_route(method, url) is not None


def begin(method: str, url: str, headers: Mapping[str, str], body: bytes) -> "Exchange | None":
    parts, frame = runtime(), context.current()
    call = parts.guard.begin(method, url, headers, body, otel.traced(frame.scope))
    return None if call is None else parts.new_exchange(frame, call)


def refuse_unmetered(url: str, api: str = "", reason: str = "") -> None:
    """Raises if this is a model's address and a ceiling applies, for a connection whose usage cannot be read."""
    if is_on():
        frame = context.current()
        if refusal := runtime().guard.unmetered(url, frame.scope, api):
            if reason and refusal.rule == "unmetered":
                refusal.reason = reason
            raise frame.error_for(refusal)
