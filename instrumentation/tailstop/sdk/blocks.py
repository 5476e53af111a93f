"""The ways to put code inside a run or an agent: `with`, `async with`, and a decorator of any kind of function.

Work can outlast the code of its block: the body of a streamed response, a background task, a generator that a decorated
function returns. A `Continuation` stands for such work. It keeps the blocks around it open, and the last to finish
closes them.
"""

import asyncio
import copy
import functools
import inspect
import itertools
import math
import sys
import time
import weakref
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Generator, Iterable
from contextlib import suppress
from contextvars import ContextVar
from types import FrameType, TracebackType
from typing import Any, Generic, NamedTuple, TypeVar, cast

from tailstop.core.refusal import Refusal
from tailstop.errors import TailstopError, log
from tailstop.guard.driver import Abandoned, Flow, Sleep
from tailstop.guard.transport import sending
from tailstop.guard.watchdog import Watch
from tailstop.ledger import Ceilings
from tailstop.process import in_garbage_collector
from tailstop.sdk import context
from tailstop.sdk.context import Binding, Frame
from tailstop.sdk.errors import KillSignal, RunKilled, kill_in
from tailstop.sdk.runtime import adrive, drive, runtime, started

F = TypeVar("F", bound=Callable[..., Any])
H = TypeVar("H")  # what `as` binds
_END = object()
LEFT_ELSEWHERE = (
    "A block of run %s was entered in one thread or task and left in another, so the code in between may have run "
    "outside it, under no ceiling. Open it in the function that does the work, or in an async dependency of FastAPI"
)


class Exit(NamedTuple):
    """A `with` statement that has ended without an error."""

    frame: Frame
    caller: FrameType
    line: int

    def was_a_return(self) -> bool:
        """Ask once the function is over. One that returned from inside the block ends on the line of its `with`."""
        return self.caller.f_lineno == self.line


watched_exits: ContextVar[list[Exit] | None] = ContextVar("tailstop-exits", default=None)


class Block(Generic[H]):
    """A subclass says what opening and closing mean. Both are flows, since they ask the ledger."""

    frame: Frame
    seconds_left: float | None = None
    _binding: Binding | None = None
    _is_body = False  # it holds an application's generator, which may deal with a kill itself
    _deadline: Watch | None = None

    def open(self, outer: Frame) -> Flow[H]:
        """Sets `frame`, and `seconds_left` if there is a deadline."""
        raise NotImplementedError

    def close(self, error: BaseException | None) -> Flow[BaseException | None]:
        """The error that is to leave the block."""
        raise NotImplementedError

    def __enter__(self) -> H:
        handle = drive(self._begin(self._outer()))
        self._step_in()
        return handle

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        _replace(error, self._close(self._step_out(error)))
        if error is None and (exits := watched_exits.get()) is not None:
            exits.append(Exit(self.frame, caller := sys._getframe(1), caller.f_lineno))

    async def __aenter__(self) -> H:
        handle = await adrive(self._begin(self._outer()))
        self._step_in()
        return handle

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        _replace(error, await self._aclose(self._step_out(error)))

    def __call__(self, function: F) -> F:
        def call(*args: Any, **kwargs: Any) -> Any:
            with copy.copy(self):
                return _continued(function(*args, **kwargs))

        async def acall(*args: Any, **kwargs: Any) -> Any:
            async with copy.copy(self):
                return _continued(await function(*args, **kwargs))

        def generate(*args: Any, **kwargs: Any) -> Any:
            return (yield from copy.copy(self).generate(function(*args, **kwargs), catchable=True))

        async def agenerate(*args: Any, **kwargs: Any) -> Any:
            items = copy.copy(self).agenerate(function(*args, **kwargs), catchable=True)
            resume: Callable[[Any], Awaitable[Any]] = items.asend
            value: Any = None
            try:
                while (item := await _next_or_end(resume(value))) is not _END:
                    try:
                        resume, value = items.asend, (yield item)
                    except GeneratorExit:
                        raise
                    except BaseException as thrown:
                        resume, value = items.athrow, thrown
            finally:
                await items.aclose()

        kinds = {
            inspect.iscoroutinefunction: acall,
            inspect.isgeneratorfunction: generate,
            inspect.isasyncgenfunction: agenerate,
        }
        wrapper = next((wrapper for is_kind, wrapper in kinds.items() if is_kind(function)), call)
        return cast(F, functools.wraps(function)(wrapper))

    def generate(self, source: Iterable[Any], catchable: bool = False) -> Generator[Any, Any, Any]:
        """The generator is inside the block while it runs, and whoever reads it never is."""
        drive(self._begin(self._outer()))
        self.frame.catchable = self._is_body = catchable
        items, error = _as_generator(source), None
        resume: Callable[[Any], Any] = items.send
        value: Any = None
        try:
            while True:
                with context.inside(self.frame):
                    try:
                        item = resume(value)
                    except StopIteration as end:
                        return end.value
                try:
                    resume, value = items.send, (yield item)
                except GeneratorExit:
                    raise
                except BaseException as thrown:
                    resume, value = items.throw, thrown
        except BaseException as raised:
            error = raised
            raise
        finally:
            try:
                with context.inside(self.frame):
                    items.close()
            finally:
                _replace(error, self._close(error))

    async def agenerate(self, source: AsyncIterable[Any], catchable: bool = False) -> AsyncGenerator[Any, None]:
        await adrive(self._begin(self._outer()))
        self.frame.catchable = self._is_body = catchable
        items: Any = aiter(source)
        resume, value, error, closed_by_reader = anext, items, None, False
        try:
            while True:
                with context.inside(self.frame), self._watch_deadline():
                    if (item := await _next_or_end(resume(value))) is _END:
                        return
                try:
                    resume, value = anext, items
                    yield item
                except BaseException as thrown:
                    closed_by_reader = isinstance(thrown, GeneratorExit)
                    if closed_by_reader or not hasattr(items, "athrow"):
                        raise
                    resume, value = items.athrow, thrown
        except BaseException as raised:
            error = raised
            raise
        finally:
            try:
                with context.inside(self.frame):
                    if hasattr(items, "aclose"):
                        await items.aclose()
            finally:
                closing = adrive(self._finish(error)) if closed_by_reader else self._aclose(error)
                _replace(error, await closing)

    def _begin(self, outer: Frame) -> Flow[H]:
        handle = yield from self.open(outer)
        self.frame.block = self
        self._users: set[object] = {self}  # its own code, and each continuation that has not finished
        self._unclosed = [True]  # whoever pops this closes the block, so that two threads never both do
        try:
            yield Sleep(0)
        except Abandoned:  # its task was cancelled while it waited for the ledger, so nobody else will close it
            yield from self._finish(asyncio.CancelledError())
            raise
        return handle

    def _finish(self, error: BaseException | None, ticket: object = None) -> Flow[BaseException | None]:
        """Its own code is done, or the continuation with this ticket. The last one closes the block.

        If its own code failed or was killed, the block closes at once, since the work that it prepared will not run.
        """
        closes_now = ticket is None and error is not None
        if ticket is None and error is None and len(self._users) > 1:
            refusal, _ = yield from runtime().guard.check(self.frame.scope)
            closes_now = refusal is not None and refusal.killed
        self._users.discard(ticket or self)
        if self._users and not closes_now:
            return error
        try:
            self._unclosed.pop()
        except IndexError:
            return error
        self.frame.ended_at = time.monotonic()
        if self._is_body and isinstance(error, asyncio.CancelledError):  # its reader has left, which is no failure
            return (yield from self.close(None)) or error
        leaving = yield from self.close(error)
        if self._is_body and isinstance(leaving, RunKilled):
            leaving.handled = error is None or (isinstance(error, RunKilled) and error.handled)
        return leaving

    def _close(self, error: BaseException | None) -> BaseException | None:
        if in_garbage_collector():
            runtime().guard.watchdog.soon(lambda: drive(self._finish(None)))
            return error
        return drive(self._finish(error))

    async def _aclose(self, error: BaseException | None) -> BaseException | None:
        if isinstance(error, GeneratorExit):  # a coroutine that is being closed may not wait
            return self._close(error)
        return await adrive(self._finish(error))

    def _outer(self) -> Frame:
        if self._binding:
            raise TailstopError("This block is already open. Call tailstop.run() or tailstop.agent() for each use")
        runtime()
        if sending.get():  # an application in this process is answering a guarded request, with calls of its own
            sending.set(False)
        return context.current()

    def _step_in(self) -> None:
        generator = context.enclosing_generator(sys._getframe(1))
        self._binding = Binding(self.frame, tied_to=generator)
        # While a generator is suspended its task is somewhere else, and must not be cancelled there.
        if self.seconds_left is not None and not generator:
            self._deadline = self._watch_deadline().__enter__()

    def _step_out(self, error: BaseException | None) -> BaseException | None:
        assert self._binding
        in_generator = self._binding.tied_to is not None
        if not self._binding.leave() and not in_generator and not isinstance(error, GeneratorExit):
            log.warning(LEFT_ELSEWHERE, self.frame.scope.run.id)
        deadline, self._deadline, self._binding = self._deadline, None, None
        refusal = deadline.end() if deadline else None
        return KillSignal(refusal) if refusal and isinstance(error, asyncio.CancelledError) else error

    def _watch_deadline(self) -> Watch:
        return Watch(runtime().guard.watchdog, self._check, self.seconds_left, KillSignal)

    def _check(self) -> tuple[Refusal | None, float | None]:
        """Only a deadline cancels a block. A kill waits for its next call, so that no write is cut in half."""
        refusal, self.seconds_left = drive(runtime().guard.check(self.frame.scope))
        return refusal, self.seconds_left


class Continuation(Block[None]):
    """Work that was prepared in `frame` and runs later. If it is dropped and never runs, it still lets the run end."""

    def __init__(self, frame: Frame) -> None:
        self._prepared_in, self._ticket = frame, object()
        self._blocks: list[Block[Any]] = [one.block for one in frame.outwards() if one.block and one.ended_at is None]
        for block in self._blocks:
            block._users.add(self._ticket)
        self._if_dropped = weakref.finalize(self, _release_soon, self._blocks, self._ticket)

    def open(self, outer: Frame) -> Flow[None]:
        self.frame = Frame(self._prepared_in.scope, stops=True, outer=self._prepared_in)
        if any(block.seconds_left is not None for block in self._blocks):
            _, self.seconds_left = yield from runtime().guard.check(self.frame.scope)

    def close(self, error: BaseException | None) -> Flow[BaseException | None]:
        self._if_dropped.detach()
        leaving = yield from _release(self._blocks, self._ticket, error)
        return RunKilled(kill) if (kill := kill_in(leaving)) else leaving

    def once(self, function: Callable[..., Any], is_async: bool) -> Callable[..., Any]:
        """For a background task. Nobody waits for its result, so a kill just ends it."""

        def call(*args: Any, **kwargs: Any) -> None:
            with suppress(RunKilled), self:
                function(*args, **kwargs)

        async def acall(*args: Any, **kwargs: Any) -> None:
            with suppress(RunKilled):
                async with self:
                    await function(*args, **kwargs)

        return functools.wraps(function)(acall if is_async else call)


def _release(blocks: list[Block[Any]], ticket: object, error: BaseException | None) -> Flow[BaseException | None]:
    for block in blocks:
        error = yield from block._finish(error, ticket)
    return error


def _release_soon(blocks: list[Block[Any]], ticket: object) -> None:
    if parts := started():
        parts.guard.watchdog.soon(lambda: drive(_release(blocks, ticket, None)))


def _continued(result: Any) -> Any:
    """What a decorated function returns, with a generator kept in the run. Flask's views put one first in a tuple."""
    if inspect.isgenerator(result) or isinstance(result, map | filter | itertools.chain):
        return Continuation(context.current()).generate(result, catchable=True)
    if inspect.isasyncgen(result):
        return Continuation(context.current()).agenerate(result, catchable=True)
    if inspect.iscoroutine(result):
        return _await_in(Continuation(context.current()), result)
    if type(result) is tuple and result and (first := _continued(result[0])) is not result[0]:
        return (first, *result[1:])
    return result


async def _await_in(continuation: Continuation, coroutine: Any) -> Any:
    async with continuation:
        return await coroutine


async def _next_or_end(item: Awaitable[Any]) -> Any:
    try:
        return await item
    except StopAsyncIteration:
        return _END


def _as_generator(items: Iterable[Any]) -> Generator[Any, Any, Any]:
    return (yield from items)


def ceilings(**limits: Any) -> Ceilings:
    for name, value in limits.items():
        whole = name in ("max_tokens", "max_steps")
        if value is not None:
            try:
                number = math.nan if isinstance(value, bool | str) else float(value)
            except (TypeError, OverflowError):
                number = math.nan
            if not 0 <= number < 1e15 or (whole and not number.is_integer()):
                raise TailstopError(f"{name} must be a {'whole ' * whole}number, 0 or more, not {value!r}")
            limits[name] = int(number) if whole else number
    return Ceilings(**limits)


def describe(error: BaseException | None) -> str | None:
    """A span's error. It is the type alone, since a message can quote a prompt."""
    if error is None or isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code):
        return None
    return type(error).__name__


def _replace(error: BaseException | None, leaving: BaseException | None) -> None:
    if leaving is not None and leaving is not error:
        raise leaving.with_traceback(error.__traceback__ if error else None) from (
            None if isinstance(error, KillSignal | asyncio.CancelledError) else error
        )
