"""Drives a guard from an event loop, which must never wait on a ledger across the network."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from types import TracebackType
from typing import Protocol, TypeVar

from tailstop.config.file import ConfigFile
from tailstop.export import Exporter
from tailstop.guard import Guard, Refusal, Wait
from tailstop.ledger import open_ledger

CHECK_SECONDS = 0.5  # how soon a silent call learns of a kill
LEDGER_THREADS = 128

Result = TypeVar("Result")
Admitted = TypeVar("Admitted", covariant=True)


class Admissible(Protocol[Admitted]):
    def admit(self) -> Admitted | Wait | Refusal: ...


class Guarded(Protocol):
    """A model call or a tool call."""

    def check(self) -> Refusal | None: ...
    def seconds_left(self) -> float | None: ...


class Stopped(Exception):
    def __init__(self, refusal: Refusal) -> None:
        self.refusal = refusal


class Driver:
    def __init__(self, guard: Guard) -> None:
        self.guard = guard
        self._threads = ThreadPoolExecutor(LEDGER_THREADS, "tailstop-ledger")

    def named(self, name: str) -> "Driver":
        """Another guard on the same ledger."""
        desk = self.guard.desk
        return Driver(Guard(desk.ledger, desk.config_file, desk.emit, name))

    async def ask(self, operation: Callable[..., Result], *arguments: object) -> Result:
        """Runs what touches the ledger. A cancellation waits for it, so that the caller can settle what it held."""
        if not self.guard.remote:
            return operation(*arguments)
        answer = asyncio.get_running_loop().run_in_executor(self._threads, operation, *arguments)
        try:
            return await asyncio.shield(answer)
        except asyncio.CancelledError:
            await asyncio.wait([answer])
            raise

    async def admit(self, guarded: Admissible[Admitted]) -> Admitted:
        while isinstance(answer := await self.ask(guarded.admit), Wait):
            await asyncio.sleep(answer.seconds)
        if isinstance(answer, Refusal):
            raise Stopped(answer)
        return answer

    def watch(self, guarded: Guarded) -> "Watch":
        return Watch(self, guarded.check, guarded.seconds_left)


@contextmanager
def open_driver(config_file: ConfigFile, name: str) -> Iterator[Driver]:
    with closing(Exporter()) as exporter, closing(open_ledger(config_file)) as ledger:
        yield Driver(Guard(ledger, config_file, exporter.emit, name))


class Watch:
    """A block that a kill or a deadline ends with Stopped. A call that ends before the first look costs one timer."""

    def __init__(
        self, driver: Driver, check: Callable[[], Refusal | None], seconds_left: Callable[[], float | None]
    ) -> None:
        self._driver, self._check, self._seconds_left = driver, check, seconds_left
        self._refusal: Refusal | None = None
        self._looking: asyncio.Task[None] | None = None
        self._interrupter = asyncio.timeout(None)

    async def __aenter__(self) -> None:
        await self._interrupter.__aenter__()
        self._timer = asyncio.get_running_loop().call_later(self._pause(), self._start_looking)

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._timer.cancel()
        if self._looking:
            self._looking.cancel()
        try:
            await self._interrupter.__aexit__(kind, error, traceback)
        except TimeoutError:
            assert self._refusal
            raise Stopped(self._refusal) from None
        finally:
            if self._looking:
                await asyncio.wait([self._looking])

    def _pause(self) -> float:
        left = self._seconds_left()
        return CHECK_SECONDS if left is None else min(CHECK_SECONDS, max(left, 0) + 0.01)

    def _start_looking(self) -> None:
        self._looking = asyncio.create_task(self._look())

    async def _look(self) -> None:
        while not (refusal := await self._driver.ask(self._check)):
            await asyncio.sleep(self._pause())
        self._refusal = refusal
        self._interrupter.reschedule(0)
