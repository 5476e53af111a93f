"""A reply that passes through the guard chunk by chunk, as the application reads it."""

from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING, Generic, TypeVar

from tailstop.sdk import tasks

if TYPE_CHECKING:
    from tailstop.sdk.exchange import Exchange, Wire

R = TypeVar("R")


class Body(Generic[R]):
    def __init__(self, exchange: "Exchange", wire: "Wire[R]", response: R) -> None:
        self._exchange, self._wire = exchange, wire
        self._chunks: Iterator[bytes] = iter(wire.chunks(response))
        self._close = wire.closer(response)

    def __iter__(self) -> Iterator[bytes]:
        exchange = self._exchange
        while chunk := self._read():
            passed = exchange.feed(chunk)
            if exchange.call.due:
                exchange.check_now()
            if passed and not exchange.refusal:
                yield passed
        rest, refusal = exchange.finish()
        self._close()
        if refusal:
            rest = exchange.last_words(self._wire, refusal)
        if rest:
            yield rest

    def close(self) -> None:
        self._exchange.abandon()
        self._close()

    def __del__(self) -> None:
        self._exchange.abandon_soon()

    def _read(self) -> bytes:
        """Empty at the end, and once the call is cut."""
        try:
            return b"" if self._exchange.refusal else next(filter(None, self._chunks), b"")
        except BaseException as error:
            if self._exchange.fail(error) is None:
                raise
            return b""


class AsyncBody(Generic[R]):
    def __init__(self, exchange: "Exchange", wire: "Wire[R]", response: R) -> None:
        self._exchange, self._wire = exchange, wire
        self._chunks: AsyncIterator[bytes] = aiter(wire.chunks(response))
        self._close = wire.closer(response)
        self._ended = False
        self._reading = tasks.Cancellable()
        exchange.interrupt = self._reading.interrupt

    def __aiter__(self) -> "AsyncBody[R]":
        return self

    async def __anext__(self) -> bytes:
        exchange = self._exchange
        while chunk := await self._read():
            passed = exchange.feed(chunk)
            if exchange.call.due:
                await tasks.ask(exchange.remote, exchange.check_now)
            if passed and not exchange.refusal:
                return passed
        if not self._ended:
            self._ended = True
            rest, refusal = await tasks.ask(exchange.remote, exchange.finish)
            await self._close()
            if refusal:
                rest = exchange.last_words(self._wire, refusal)
            if rest:
                return rest
        raise StopAsyncIteration

    async def aclose(self) -> None:
        try:
            await tasks.ask(self._exchange.remote, self._exchange.abandon)
        finally:
            await self._close()

    def drop(self) -> None:
        """For a library that closes its connection without awaiting."""
        if self._exchange.remote:
            self._exchange.abandon_soon()
        else:
            self._exchange.abandon()

    def __del__(self) -> None:
        self._exchange.abandon_soon()

    async def _read(self) -> bytes:
        exchange = self._exchange
        try:
            with self._reading:
                if not (exchange.refusal or self._ended):
                    async for chunk in self._chunks:
                        if chunk:
                            return chunk
        except GeneratorExit:
            raise
        except BaseException as error:
            if await tasks.ask(exchange.remote, exchange.fail, error) is None:
                raise
        return b""
