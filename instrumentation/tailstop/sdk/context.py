"""Where in a run the running code stands."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar, Token
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import msgspec

from tailstop.errors import TailstopError
from tailstop.sdk import otel
from tailstop.sdk.errors import KillSignal, as_exception
from tailstop.sdk.runtime import Runtime, started

if TYPE_CHECKING:
    from tailstop.guard import Refusal, Scope
    from tailstop.ledger import Checkpoint

SCOPE_VARIABLE = "TAILSTOP_SCOPE"


class Frame(msgspec.Struct, eq=False):
    """Threads and tasks share their starter's frame, so a change to its scope reaches them."""

    scope: "Scope"
    stops: bool = False  # a block above will turn KillSignal into RunKilled
    outer: "Frame | None" = None
    tool: Any = None  # the ToolUse that is being executed
    stale: bool = False  # its block ended in another context, which could not put back the frame before it
    found: "Checkpoint | msgspec.UnsetType | None" = msgspec.UNSET  # when the run started

    def outwards(self) -> Iterator["Frame"]:
        frame: Frame | None = self
        while frame:
            yield frame
            frame = frame.outer

    def within(self, **changes: Any) -> "Frame":
        return Frame(msgspec.structs.replace(self.scope, **changes), self.stops, self)

    def error_for(self, refusal: "Refusal") -> BaseException:
        return KillSignal(refusal) if refusal.killed and self.stops else as_exception(refusal)


_frame: ContextVar[Frame | None] = ContextVar("tailstop", default=None)


def entered() -> Frame | None:
    """None outside every block."""
    frame = _frame.get()
    while frame is not None and frame.stale:
        frame = frame.outer
    return frame


def current() -> Frame:
    return entered() or _root(os.environ.get(SCOPE_VARIABLE, ""), started())


def inherited_scope() -> "Scope":
    """The run that started this process. Its id is empty when none did."""
    return _root(os.environ.get(SCOPE_VARIABLE, ""), started()).scope


def enter(frame: Frame) -> Token[Frame | None]:
    return _frame.set(frame)


def leave(frame: Frame, token: Token[Frame | None]) -> None:
    """A generator can be closed by another task than the one that it ran in, or out of turn."""
    if entered() is frame:
        with suppress(ValueError):
            _frame.reset(token)
            return
    frame.stale = True


@contextmanager
def inside(frame: Frame | None) -> Iterator[None]:
    token = _frame.set(frame)
    try:
        yield
    finally:
        with suppress(ValueError):  # the garbage collector closes a coroutine from any context
            _frame.reset(token)


def encode(scope: "Scope") -> str:
    """For another process. A function, such as a policy's summariser, goes by its name."""
    return msgspec.json.encode(scope, enc_hook=lambda named: f"{named.__module__}:{named.__qualname__}").decode()


def decode(text: str) -> "Scope":
    from tailstop.guard import Scope

    try:
        return msgspec.json.decode(text, type=Scope)
    except ValueError as error:
        raise TailstopError(f"{SCOPE_VARIABLE} does not describe a run: {error}") from error


@lru_cache(maxsize=1)
def _root(inherited: str, parts: Runtime | None) -> Frame:
    """The run that started this process, or else no run, with the task and labels that the resource gives."""
    if inherited:
        return Frame(decode(inherited))
    return Frame(otel.process_scope(parts.config_file.current() if parts else None))
