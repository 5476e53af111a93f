"""Where in a run the running code stands."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar, Token
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import msgspec

from tailstop.faults import TailstopError
from tailstop.sdk.stops import Stop, as_exception

if TYPE_CHECKING:
    from tailstop.guard import Refusal, Scope

SCOPE_VARIABLE = "TAILSTOP_SCOPE"


class Frame(msgspec.Struct, eq=False):
    """Threads and tasks share their starter's frame, so a change to its scope reaches them."""

    scope: "Scope"
    stops: bool = False  # a block above will turn Stop into RunKilled
    outer: "Frame | None" = None
    tool: Any = None  # the ToolUse that is being executed
    stale: bool = False  # its block ended in another context, which could not put back the frame before it

    def within(self, **changes: Any) -> "Frame":
        return Frame(msgspec.structs.replace(self.scope, **changes), self.stops, self)

    def error_for(self, refusal: "Refusal") -> BaseException:
        return Stop(refusal) if refusal.killed and self.stops else as_exception(refusal)


_frame: ContextVar[Frame | None] = ContextVar("tailstop", default=None)


def entered() -> Frame | None:
    """None outside every block."""
    frame = _frame.get()
    while frame is not None and frame.stale:
        frame = frame.outer
    return frame


def current() -> Frame:
    return entered() or _root(os.environ.get(SCOPE_VARIABLE, ""))


def inherited_scope() -> "Scope":
    """The run that started this process. Its id is empty when none did."""
    return _root(os.environ.get(SCOPE_VARIABLE, "")).scope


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


@lru_cache(maxsize=1)
def _root(inherited: str) -> Frame:
    from tailstop.guard import Scope
    from tailstop.ledger import RunInfo

    try:
        return Frame(msgspec.json.decode(inherited, type=Scope) if inherited else Scope(RunInfo("", "")))
    except ValueError as error:
        raise TailstopError(f"{SCOPE_VARIABLE} does not describe a run: {error}") from error
