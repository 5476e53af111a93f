"""Waiting, blocking work and cancellation on the application's event loop."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from types import TracebackType
from typing import Any, Self, TypeVar

T = TypeVar("T")


class Interrupted(Exception):
    pass


def on_asyncio() -> bool:
    """A coroutine that is not is on Trio, which httpx supports through anyio."""
    return asyncio._get_running_loop() is not None


async def sleep(seconds: float) -> None:
    if on_asyncio():
        await asyncio.sleep(seconds)
    else:
        import anyio

        await anyio.sleep(seconds)


async def ask(remote: bool, function: Callable[..., T], *arguments: Any) -> T:
    """Calls something that touches the ledger. It completes even if the task is cancelled, so no hold is left."""
    if remote and on_asyncio():
        return await asyncio.shield(asyncio.to_thread(function, *arguments))
    return function(*arguments)


class Cancellable:
    """A stretch of a task that another thread can cut short with Interrupted. Outside asyncio it cannot."""

    def __init__(self) -> None:
        self._task: asyncio.Task[Any] | None = None
        self._cancelled = False

    def __enter__(self) -> Self:
        self._task = asyncio.current_task() if on_asyncio() else None
        self._cancelled = False
        self._cancelling_before = self._task.cancelling() if self._task else 0
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if self.end() and isinstance(error, asyncio.CancelledError):
            raise Interrupted from None

    @property
    def possible(self) -> bool:
        return self._task is not None

    def end(self) -> bool:
        """Whether the task was cancelled by `interrupt` and by nobody else."""
        task, self._task = self._task, None
        return bool(task and self._cancelled and task.uncancel() <= self._cancelling_before)

    def interrupt(self) -> None:
        if task := self._task:
            with suppress(RuntimeError):  # its loop has closed
                task.get_loop().call_soon_threadsafe(self._cancel)

    def _cancel(self) -> None:
        if self._task and not self._cancelled:
            self._cancelled = self._task.cancel()
