"""What an HTTP library's hook does with a request. A program that calls no model never loads the guard."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from tailstop.sdk import context, otel
from tailstop.sdk.errors import KillSignal
from tailstop.sdk.runtime import adrive, drive, is_on, runtime, started

if TYPE_CHECKING:
    from tailstop.core.refusal import Refusal
    from tailstop.guard.driver import Flow
    from tailstop.guard.model_call import ModelCall
    from tailstop.guard.scope import Scope
    from tailstop.guard.sockets import ModelSocket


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


def is_model_socket(url: str, api: str = "") -> bool:
    from tailstop.providers.routes import socket_family

    return is_on() and socket_family(url, api) is not None


def open_socket(url: str, api: str = "", *, can_meter: bool = True, reason: str = "") -> "Flow[ModelSocket | None]":
    """Before the handshake of a socket to a model. Raises in a killed run, and if it would escape a ceiling."""
    from tailstop.guard.realtime import model_socket

    guard, frame = runtime().guard, context.current()
    scope = otel.traced(frame.scope)
    socket = model_socket(guard, url, scope, api) if can_meter else None
    if refusal := (yield from socket.open() if socket else guard.admit_unmetered(scope)):
        if reason and refusal.rule == "unmetered":
            refusal.reason = reason
        raise frame.error_for(refusal)
    return socket


def refuse_unmetered(url: str, api: str = "", reason: str = "") -> None:
    """Raises if this is a model's address and a ceiling applies, for a connection whose usage cannot be read."""
    if is_model_socket(url, api):
        drive(open_socket(url, api, can_meter=False, reason=reason))


async def arefuse_unmetered(url: str, api: str = "", reason: str = "") -> None:
    if is_model_socket(url, api):
        await adrive(open_socket(url, api, can_meter=False, reason=reason))


def current_scope() -> "Scope":
    return otel.traced(context.current().scope)


def error_for(refusal: "Refusal") -> BaseException:
    return context.current().error_for(refusal)
