"""Where in a run the running code stands.

A `Frame` is a position in a run. A context variable holds the current one, so tasks inherit it.

That is not enough for a block inside a generator. A generator borrows the context of whoever resumes it: the variable
would leak to the reader, and be missing when another thread asks for the next item. So such a block is also tied to
the generator's Python frame, and while any is open `entered` looks for one on the call stack.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar, Token
from functools import lru_cache
from inspect import CO_ASYNC_GENERATOR, CO_GENERATOR
from types import FrameType
from typing import TYPE_CHECKING, Any

import msgspec

from tailstop.errors import TailstopError
from tailstop.sdk import otel
from tailstop.sdk.errors import KillSignal, as_exception
from tailstop.sdk.runtime import Runtime, started

if TYPE_CHECKING:
    from tailstop.core.refusal import Refusal
    from tailstop.guard.scope import Scope
    from tailstop.ledger import Checkpoint

SCOPE_VARIABLE = "TAILSTOP_SCOPE"
_ENTERING_FUNCTIONS = ("__enter__", "__aenter__", "enter_context", "enter_async_context")
_FIXTURE_RUNNERS = ("_pytest.", "pytest_asyncio.", "anyio.pytest_plugin", "pluggy.")


class Frame(msgspec.Struct, eq=False):
    """Threads and tasks share their starter's frame, so a change to its scope reaches them."""

    scope: "Scope"
    stops: bool = False  # a block above will turn KillSignal into RunKilled
    outer: "Frame | None" = None
    tool: Any = None  # the ToolUse that is being executed
    block: Any = None  # the Block that opened this frame, if one did
    catchable: bool = False  # the next kill comes as an ordinary error, so that a generator can tell its reader
    ended_at: float | None = None  # when its block ended, on the monotonic clock
    found: "Checkpoint | msgspec.UnsetType | None" = msgspec.UNSET  # when the run started

    def outwards(self) -> Iterator["Frame"]:
        frame: Frame | None = self
        while frame:
            yield frame
            frame = frame.outer

    def top_of_run(self) -> "Frame":
        """The outermost frame of the same run."""
        return [frame for frame in self.outwards() if frame.scope.run.id == self.scope.run.id][-1]

    def within(self, **changes: Any) -> "Frame":
        return Frame(msgspec.structs.replace(self.scope, **changes), self.stops, self)

    def signals_kill(self) -> bool:
        """Whether to raise a kill here as KillSignal. Ask once for each kill, since this uses up `catchable`."""
        nearest = next((frame for frame in self.outwards() if frame.block), self)
        catchable, nearest.catchable = nearest.catchable, False
        return self.stops and not catchable

    def error_for(self, refusal: "Refusal") -> BaseException:
        return KillSignal(refusal) if refusal.killed and self.signals_kill() else as_exception(refusal)


class Binding:
    """Puts the running code in a frame, until `leave` or until the block of the frame `until` ends.

    With `tied_to` it is for the code that this Python frame calls, in whichever context that runs.
    """

    __slots__ = ("_before", "_hidden", "_left", "_reader", "_token", "_under", "frame", "tied_to", "until")

    def __init__(self, frame: Frame | None, tied_to: FrameType | None = None, until: Frame | None = None) -> None:
        self.frame, self.tied_to, self.until, self._left = frame, tied_to, until, False
        self._before: Binding | None = _binding.get()
        while self._before and self._before._left:
            self._before = self._before._before
        self._under = _nearest_on_stack() if _tied else None
        self._reader = _task_or_thread() if tied_to else None
        self._token: Token[Binding | None] = _binding.set(self)
        if tied_to:
            self._hidden = _tied.get(tied_to)
            _tied[tied_to] = self

    def leave(self) -> bool:
        """False if this is not the context that it was made in, or it is left out of turn."""
        if self.tied_to:
            self._left = True
            if self._hidden:
                _tied[self.tied_to] = self._hidden
            else:
                _tied.pop(self.tied_to, None)
            self.tied_to = None
        binding = _binding.get()
        while binding and binding is not self and (binding._left or binding.tied_to):
            binding = binding._before
        if binding is self:
            try:
                _binding.reset(self._token)
                return True
            except ValueError:
                pass
        self._left = True
        return False

    def applies(self) -> bool:
        """Whether it holds for code that has it in its context, but not on its call stack."""
        if self._left or (self.until and self.until.ended_at is not None):
            return False
        return self.tied_to is None or self._reader != _task_or_thread()


_binding: ContextVar[Binding | None] = ContextVar("tailstop", default=None)
_tied: dict[FrameType, Binding] = {}


def entered() -> Frame | None:
    """None outside every block."""
    binding = _binding.get() or _of_parent_greenlet()
    while binding and not binding.applies():
        binding = binding._before
    if _tied and (nearest := _nearest_on_stack()) and not (binding and binding._under is nearest):
        return nearest.frame
    return binding.frame if binding else None


def current() -> Frame:
    return entered() or _root(os.environ.get(SCOPE_VARIABLE, ""), started())


def inherited_scope() -> "Scope":
    """The run that started this process. Its id is empty when none did."""
    return _root(os.environ.get(SCOPE_VARIABLE, ""), started()).scope


@contextmanager
def inside(frame: Frame | None, tied_to: FrameType | None = None) -> Iterator[None]:
    binding = Binding(frame, tied_to)
    try:
        yield
    finally:
        binding.leave()


def any_tied() -> bool:
    """Whether a copy of the context may miss the current frame. Code that makes one then goes `inside(entered())`."""
    return bool(_tied)


def enclosing_generator(caller: FrameType | None) -> FrameType | None:
    """The generator whose `with` statement this is, directly or through other context managers.

    A generator that is itself a context manager or a test fixture yields in order to share its block, so it is not one.
    """
    while caller:
        is_generator = caller.f_code.co_flags & (CO_GENERATOR | CO_ASYNC_GENERATOR)
        resumer = caller.f_back
        is_manager = is_generator and resumer and resumer.f_code.co_name in _ENTERING_FUNCTIONS
        if not is_manager and caller.f_code.co_name not in _ENTERING_FUNCTIONS:
            is_fixture = resumer and resumer.f_globals.get("__name__", "").startswith(_FIXTURE_RUNNERS)
            return caller if is_generator and not is_fixture else None
        caller = resumer
    return None


def _nearest_on_stack() -> Binding | None:
    caller: FrameType | None = sys._getframe(1)
    while caller:
        if binding := _tied.get(caller):
            return binding
        caller = caller.f_back
    return None


def _task_or_thread() -> int:
    asyncio = sys.modules.get("asyncio")
    task = asyncio.current_task() if asyncio and asyncio._get_running_loop() else None
    return id(task) if task else threading.get_ident()


def _of_parent_greenlet() -> Binding | None:
    """A bare greenlet starts with an empty context, and its class cannot be hooked. Its parent is its maker."""
    library = sys.modules.get("greenlet")
    greenlet = library.getcurrent() if library and hasattr(library, "getcurrent") else None
    while library and greenlet is not None and type(greenlet) is library.greenlet and greenlet.parent is not None:
        greenlet = greenlet.parent
        if binding := (greenlet.gr_context or {}).get(_binding):
            return binding  # type: ignore[no-any-return]
    return None


def encode(scope: "Scope") -> str:
    """For another process. A function, such as a policy's summariser, goes by its name."""
    return msgspec.json.encode(scope, enc_hook=lambda named: f"{named.__module__}:{named.__qualname__}").decode()


def decode(text: str) -> "Scope":
    from tailstop.guard.scope import Scope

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
