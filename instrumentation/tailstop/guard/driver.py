"""Runs the guard's flows, in sync code or on an event loop.

A flow is a generator that does no waiting of its own. It yields what it needs: a ledger operation, a sleep, a send or a
read. The driver does that, and sends back the result or throws in the error. So each flow is written once, and serves
the sync SDK, the async SDK, the gateway and MCP alike.

On an event loop, an operation that the ledger cannot answer at once goes to a thread. If the task is cancelled
meanwhile, the cancellation is not held up: the rest of the flow runs on that thread, so that no hold is left behind.
"""

import asyncio
import contextvars
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, TypeVar

from msgspec import Struct

from tailstop.guard.watchdog import Interrupter, on_asyncio
from tailstop.ledger import Ledger, Operation, WouldBlock

THREADS = 128

T = TypeVar("T")


class Sleep(Struct, gc=False):
    """A sleep of no time does not wait. It only lets the driver say that the task has gone (see Abandoned)."""

    seconds: float


class Io(Struct):
    """Call this. Under the async driver it returns an awaitable."""

    function: Callable[[], Any]
    interrupter: Interrupter | None = None


class Read(Struct):
    """Take the next of these chunks, or None at their end. Under the async driver they are an async iterable."""

    chunks: Any
    interrupter: Interrupter
    iterator: Any = None


class Blocking(Struct):
    """Call this, which may take long and is not async."""

    function: Callable[[], Any]


Need = Operation[Any] | Sleep | Io | Read | Blocking
Flow = Generator[Need, Any, T]


class Abandoned(BaseException):
    """Thrown into a flow in place of a sleep, a send or a read that was never begun, since its task has gone."""


class Driver:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.reset()

    def reset(self) -> None:
        """A forked child has none of its parent's threads."""
        self._threads = ThreadPoolExecutor(THREADS, "tailstop-ledger")

    def close(self) -> None:
        self._threads.shutdown()

    def run(self, flow: Flow[T]) -> T:
        return _drive(flow, self._do)

    async def arun(self, flow: Flow[T]) -> T:
        resume: Callable[[Any], Need] = flow.send
        value: Any = None
        while True:
            try:
                need = resume(value)
            except StopIteration as end:
                result: T = end.value
                return result
            finally:
                value = None  # an error that stayed here would keep its own frames alive
            resume, on_thread = flow.send, None
            try:
                if isinstance(need, Operation):
                    try:
                        value = self._ledger.do_nowait(need)
                        continue
                    except WouldBlock:
                        on_thread = self._submit(partial(self._ledger.do, need))
                elif isinstance(need, Blocking):
                    on_thread = self._submit(need.function)
                value = await (_result_of(on_thread) if on_thread else _ado(need))
            except GeneratorExit:  # the loop has gone, and nothing can be awaited
                flow.close()
                raise
            except BaseException as error:
                if on_thread and not (on_thread.done() and on_thread.exception() is error):
                    self._submit(partial(self._wind_up, flow, on_thread))
                    raise
                resume, value = flow.throw, error

    def _do(self, need: Need) -> Any:
        if isinstance(need, Operation):
            return self._ledger.do(need)
        if isinstance(need, Read):
            need.iterator = need.iterator or iter(need.chunks)
            return next(need.iterator, None)
        if isinstance(need, Sleep):
            return time.sleep(need.seconds) if need.seconds else None
        return need.function()

    def _submit(self, function: Callable[[], T]) -> Future[T]:
        try:
            return self._threads.submit(contextvars.copy_context().run, function)
        except RuntimeError:  # the interpreter is exiting, and starts no thread
            done: Future[T] = Future()
            done.set_result(function())
            return done

    def _wind_up(self, flow: Flow[Any], pending: Future[Any]) -> None:
        """Runs the rest of a flow whose task was cancelled while it waited for `pending`."""

        def do(need: Need) -> Any:
            if not isinstance(need, Operation | Blocking):
                raise Abandoned
            return self._do(need)

        error = pending.exception()
        with suppress(BaseException):  # nobody is left to hear how it ends
            _drive(flow, do, *((flow.throw, error) if error else (flow.send, pending.result())))


def _drive(flow: Flow[T], do: Callable[[Need], Any], resume: Any = None, value: Any = None) -> T:
    resume = resume or flow.send
    while True:
        try:
            need = resume(value)
        except StopIteration as end:
            result: T = end.value
            return result
        finally:
            value = None  # an error that stayed here would keep its own frames alive
        try:
            resume, value = flow.send, do(need)
        except BaseException as error:
            resume, value = flow.throw, error


async def _ado(need: Need) -> Any:
    if isinstance(need, Read):
        need.iterator = need.iterator or aiter(need.chunks)
        with need.interrupter:
            return await anext(need.iterator, None)
    if isinstance(need, Io):
        with need.interrupter or nullcontext():
            return await need.function()
    assert isinstance(need, Sleep)
    if not need.seconds:
        return None
    if on_asyncio():
        return await asyncio.sleep(need.seconds)
    import anyio

    return await anyio.sleep(need.seconds)


async def _result_of(future: Future[T]) -> T:
    if on_asyncio():
        return await asyncio.shield(asyncio.wrap_future(future))
    import anyio.to_thread

    return await anyio.to_thread.run_sync(future.result)
