"""What a model call needs of an HTTP library. Each SDK hook and the gateway supply a Transport."""

from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, Protocol

from msgspec import Struct

from tailstop.guard.driver import Driver, Flow, Io, Read
from tailstop.providers.errors import ErrorReply
from tailstop.providers.routes import with_model

# One library can be another's transport. The request is then guarded by the outer one only.
sending: ContextVar[bool] = ContextVar("tailstop-sending", default=False)


class Edits(Struct, gc=False):
    """How the request that is sent differs from the application's."""

    body: bytes | None = None
    headers: dict[str, str] = {}  # in lower case
    model: str = ""  # when routing has changed a model that the address names

    def url(self, url: str) -> str:
        return with_model(url, self.model) if self.model else url


class Transport(Protocol):
    """For an async library, `send` and what `closer` gives are coroutine functions, and `chunks` is async."""

    def send(self, edits: Edits, seconds: float | None) -> Any:
        """Gives the response once its headers have come."""

    def never_sent(self, error: BaseException) -> bool:
        """Whether this error from `send` proves that the provider did not get the request."""

    def head(self, response: Any) -> tuple[int, Mapping[str, str], bool]:
        """The status, the headers, and whether `chunks` has undone the content encoding."""

    def chunks(self, response: Any) -> Any: ...

    def closer(self, response: Any) -> Callable[[], Any]:
        """What gives back or drops the connection, whatever `with_body` does to the response later."""

    def hang_up(self, response: Any) -> Callable[[], None] | None:
        """What ends a blocking read from another thread. It must not keep the response alive."""

    def with_body(self, response: Any, body: "bytes | ReplyStream", altered: bool) -> Any:
        """The response for the application, which reads this body in place of the connection."""

    def refuse(self, error: ErrorReply) -> Any:
        """A response for the application that no provider sent."""

    def broken(self, reason: str) -> Exception:
        """What the library raises when a reply ends early."""


class OpenReply(Struct):
    """The open reply. The application's response owns it, so that dropping that response frees it."""

    read: Read
    close: Callable[[], Any] | None  # None once it is closed


def close_connection(connection: OpenReply | None) -> Flow[None]:
    if connection and (close := connection.close):
        connection.close = None
        yield Io(close)


class ReplyStream:
    """A reply that passes through the guard as the application reads it. Closing it settles the call."""

    def __init__(
        self,
        driver: Driver,
        *,
        read: Callable[[], Flow[bytes]],
        close: Callable[[], Flow[object]],
        drop: Callable[[], None],
    ) -> None:
        self._driver, self._close = driver, close
        self.next_chunk = read  # a flow; it gives nothing at the end
        self.drop = drop  # settles soon, for a place that may not wait

    def __iter__(self) -> Iterator[bytes]:
        while chunk := self._driver.run(self.next_chunk()):
            yield chunk

    def __aiter__(self) -> "ReplyStream":
        return self

    async def __anext__(self) -> bytes:
        if chunk := await self._driver.arun(self.next_chunk()):
            return chunk
        raise StopAsyncIteration

    def close(self) -> None:
        self._driver.run(self._close())

    async def aclose(self) -> None:
        await self._driver.arun(self._close())

    def __del__(self) -> None:
        self.drop()
