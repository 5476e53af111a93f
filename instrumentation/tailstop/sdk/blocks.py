"""The ways to put code inside a run or an agent: `with`, `async with`, and a decorator of any kind of function."""

import asyncio
import copy
import functools
import inspect
import math
import sys
from collections.abc import AsyncGenerator, Callable, Generator
from contextvars import Token
from types import TracebackType
from typing import Any, Generic, TypeVar, cast

from tailstop.core.refusal import Refusal
from tailstop.errors import TailstopError
from tailstop.guard.driver import Flow
from tailstop.guard.watchdog import Watch
from tailstop.ledger import Ceilings
from tailstop.process import in_garbage_collector
from tailstop.sdk import context
from tailstop.sdk.context import Frame
from tailstop.sdk.errors import KillSignal
from tailstop.sdk.runtime import adrive, drive, runtime, switch_on

F = TypeVar("F", bound=Callable[..., Any])
H = TypeVar("H")  # what `as` binds


class Block(Generic[H]):
    """A subclass says what opening and closing mean. Both are flows, since they ask the ledger."""

    frame: Frame
    seconds_left: float | None = None
    _token: Token[Frame | None] | None = None
    _deadline: Watch | None = None

    def open(self, outer: Frame) -> Flow[H]:
        """Sets `frame`, and `seconds_left` if there is a deadline."""
        raise NotImplementedError

    def close(self, error: BaseException | None) -> Flow[BaseException | None]:
        """The error that is to leave the block."""
        raise NotImplementedError

    def __enter__(self) -> H:
        handle = drive(self.open(self._outer()))
        self._step_in()
        return handle

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        _replace(error, self._close(self._step_out(error)))

    async def __aenter__(self) -> H:
        handle = await adrive(self.open(self._outer()))
        self._step_in()
        return handle

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        _replace(error, await self._aclose(self._step_out(error)))

    def __call__(self, function: F) -> F:
        def call(*args: Any, **kwargs: Any) -> Any:
            with copy.copy(self):
                return function(*args, **kwargs)

        async def acall(*args: Any, **kwargs: Any) -> Any:
            async with copy.copy(self):
                return await function(*args, **kwargs)

        def generate(*args: Any, **kwargs: Any) -> Any:
            return (yield from copy.copy(self).generate(function(*args, **kwargs)))

        async def agenerate(*args: Any, **kwargs: Any) -> Any:
            items = copy.copy(self).agenerate(function(*args, **kwargs))
            try:
                async for item in items:
                    yield item
            finally:
                await items.aclose()

        kinds = {
            inspect.iscoroutinefunction: acall,
            inspect.isgeneratorfunction: generate,
            inspect.isasyncgenfunction: agenerate,
        }
        wrapper = next((wrapper for is_kind, wrapper in kinds.items() if is_kind(function)), call)
        return cast(F, functools.wraps(function)(wrapper))

    def generate(self, items: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """The generator is inside the block while it runs, and whoever reads it never is."""
        drive(self.open(self._outer()))
        sent, error = None, None
        try:
            while True:
                with context.inside(self.frame):
                    try:
                        item = items.send(sent)
                    except StopIteration as end:
                        return end.value
                sent = yield item
        except BaseException as raised:
            error = raised
            raise
        finally:
            try:
                with context.inside(self.frame):
                    items.close()
            finally:
                _replace(error, self._close(error))

    async def agenerate(self, items: AsyncGenerator[Any, Any]) -> AsyncGenerator[Any, None]:
        await adrive(self.open(self._outer()))
        error = None
        try:
            while True:
                with context.inside(self.frame), self._watch_deadline():
                    try:
                        item = await anext(items)
                    except StopAsyncIteration:
                        return
                yield item
        except BaseException as raised:
            error = raised
            raise
        finally:
            try:
                with context.inside(self.frame):
                    await items.aclose()
            finally:
                _replace(error, await self._aclose(error))

    def _close(self, error: BaseException | None) -> BaseException | None:
        if in_garbage_collector():
            runtime().guard.watchdog.soon(lambda: drive(self.close(None)))
            return error
        return drive(self.close(error))

    async def _aclose(self, error: BaseException | None) -> BaseException | None:
        if isinstance(error, GeneratorExit):  # a coroutine that is being closed may not wait
            return self._close(error)
        return await adrive(self.close(error))

    def _outer(self) -> Frame:
        if self._token:
            raise TailstopError("This block is already open. Call tailstop.run() or tailstop.agent() for each use")
        switch_on()
        runtime()
        return context.current()

    def _step_in(self) -> None:
        self._token = context.enter(self.frame)
        # While a generator is suspended its task is somewhere else, and must not be cancelled there.
        if self.seconds_left is not None and not sys._getframe(2).f_code.co_flags & _GENERATORS:
            self._deadline = self._watch_deadline().__enter__()

    def _step_out(self, error: BaseException | None) -> BaseException | None:
        assert self._token
        context.leave(self.frame, self._token)
        deadline, self._deadline, self._token = self._deadline, None, None
        refusal = deadline.end() if deadline else None
        return KillSignal(refusal) if refusal and isinstance(error, asyncio.CancelledError) else error

    def _watch_deadline(self) -> Watch:
        return Watch(runtime().guard.watchdog, self._check, self.seconds_left, KillSignal)

    def _check(self) -> tuple[Refusal | None, float | None]:
        """Only a deadline cancels a block. A kill waits for its next call, so that no write is cut in half."""
        refusal, self.seconds_left = drive(runtime().guard.check(self.frame.scope))
        return refusal, self.seconds_left


_GENERATORS = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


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
