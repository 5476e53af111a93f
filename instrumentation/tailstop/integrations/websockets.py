"""The websockets library, which carries Realtime, Live and Responses connections that no HTTP hook sees.

A metered connection gets a reader of its own, a thread or a task. It shows the guard each message as it arrives,
whether or not the application is listening, and queues it. The application's `recv` takes from that queue, so the
guard can also wake it with an error event.
"""

import asyncio
import queue
import threading
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from contextlib import nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from websockets.exceptions import ConnectionClosed
from websockets.protocol import State

from tailstop.integrations import around
from tailstop.sdk import outgoing
from tailstop.sdk.runtime import adrive, drive

if TYPE_CHECKING:
    from tailstop.guard.sockets import Message, ModelSocket, Output

TICK_SECONDS = 0.25
_CHECKED = "_tailstop_checked"


def hook(client: Any) -> None:
    if client.__name__ == "websockets.client":
        _hook_protocol(client)
    elif client.__name__ == "websockets.sync.client":
        _hook_threads(client)
    else:
        _hook_tasks(client, meters=client.__name__ == "websockets.asyncio.client")


def _hook_protocol(client: Any) -> None:
    @around(client.ClientProtocol, "send_request")
    def send_request(original: Any, protocol: Any, request: Any) -> None:
        if not hasattr(protocol, _CHECKED):  # someone does the I/O by themselves
            outgoing.refuse_unmetered(_url_of(protocol))
        original(protocol, request)


def _hook_threads(client: Any) -> None:
    @around(client.ClientConnection, "handshake")
    def handshake(original: Any, connection: Any, *args: Any, **options: Any) -> None:
        socket = None
        if outgoing.is_model_socket(url := _url_of(connection.protocol)):
            try:
                socket = drive(outgoing.open_socket(url))
            except BaseException:
                connection.close_socket()
                raise
        original(connection, *args, **options)
        if socket:
            ThreadConnection(connection, socket)


def _hook_tasks(client: Any, meters: bool) -> None:
    @around(client.ClientConnection, "handshake")
    async def handshake(original: Any, connection: Any, *args: Any, **options: Any) -> None:
        socket = None
        if outgoing.is_model_socket(url := _url_of(connection.protocol)):
            try:
                socket = await adrive(outgoing.open_socket(url, can_meter=meters))
            except BaseException:
                if meters:  # Trio's nursery closes the other kind
                    connection.transport.abort()
                raise
        await original(connection, *args, **options)
        if socket:
            TaskConnection(connection, socket)


def _url_of(protocol: Any) -> str:
    setattr(protocol, _CHECKED, True)
    uri = protocol.uri
    host = f"[{uri.host}]" if ":" in uri.host else uri.host
    port = "" if uri.port == (443 if uri.secure else 80) else f":{uri.port}"
    return f"{'wss' if uri.secure else 'ws'}://{host}{port}{uri.resource_name}"


class Metered:
    """Puts its own methods on one connection. None in the queue says that the connection has closed."""

    _inbox: Any

    def __init__(self, connection: Any, socket: "ModelSocket") -> None:
        from tailstop.guard import sockets

        self._connection, self._socket, self._sockets = connection, socket, sockets
        self._send, self._recv, self._close = connection.send, connection.recv, connection.close
        self._killed_run = ""  # the application has been told of its kill
        socket.behind_gateway = sockets.GATEWAY_HEADER in connection.response.headers
        for name in ("send", "recv", "recv_streaming", "close"):
            setattr(connection, name, getattr(self, name))

    def _queue(self, out: "Output") -> None:
        for message in out.to_caller:
            self._inbox.put_nowait(message)

    def _closing(self, out: "Output") -> Any:
        assert out.close
        return self._close(self._sockets.POLICY_VIOLATION, self._sockets.close_reason(out.close))

    def _raise_if_ignored(self, out: "Output") -> None:
        """An application that asks again after the error event gets the exception, or it might ask for ever."""
        if out.refusal and out.refusal.killed:
            if self._killed_run == out.refusal.run_id:
                raise outgoing.error_for(out.refusal)
            self._killed_run = out.refusal.run_id


class ThreadConnection(Metered):
    def __init__(self, connection: Any, socket: "ModelSocket") -> None:
        self._inbox: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        super().__init__(connection, socket)
        self._reader = threading.Thread(target=self._read, name="tailstop-websocket", daemon=True)
        self._unstarted = [self._reader]
        self._updating = threading.Lock()  # the guard's updates of a session must not overtake the application's

    def send(self, message: Any, *args: Any, **options: Any) -> None:
        self._start()
        if self._connection.state is not State.OPEN or (whole := _whole(message)) is None:
            self._send(message, *args, **options)
            return
        with self._updating if self._sockets.is_session_update(whole) else nullcontext():
            out = drive(self._socket.from_caller(whole, outgoing.current_scope()))
            self._raise_if_ignored(out)
            self._deliver(out, whole, partial(self._send, whole, *args, **options))

    def recv(self, timeout: float | None = None, decode: bool | None = None) -> Any:
        self._start()
        try:
            message = self._inbox.get(timeout=timeout if timeout is None else max(timeout, 0))
        except queue.Empty:
            raise TimeoutError(f"timed out in {timeout:.1f}s") from None
        if message is None:
            self._inbox.put(None)
            return self._recv(timeout, decode)
        return _decoded(message, decode)

    def recv_streaming(self, decode: bool | None = None) -> Iterator[Any]:
        yield self.recv(decode=decode)

    def close(self, *args: Any, **options: Any) -> None:
        self._close(*args, **options)
        if self._reader.is_alive():
            self._reader.join()  # so that an open response is settled before its run ends

    def _start(self) -> None:
        """Not at the handshake, since the library warns of a read that comes before the `with` block."""
        with suppress(IndexError):
            self._unstarted.pop().start()

    def _read(self) -> None:
        driver = self._socket.guard.driver
        try:
            while True:
                try:
                    flow = self._socket.from_server(self._recv(TICK_SECONDS))
                except TimeoutError:
                    flow = self._socket.tick()
                with self._updating, suppress(ConnectionClosed):  # what has arrived is still to be read
                    self._deliver(driver.run(flow))
        except ConnectionClosed:
            driver.run(self._socket.close())
        finally:
            self._inbox.put(None)

    def _deliver(self, out: "Output", own: object = None, send_own: Any = None) -> None:
        self._queue(out)
        for message in out.to_server:
            send_own() if message is own else self._send(message)
        if out.close:
            self._closing(out)


class TaskConnection(Metered):
    def __init__(self, connection: Any, socket: "ModelSocket") -> None:
        self._inbox: asyncio.Queue[Message | None] = asyncio.Queue()
        super().__init__(connection, socket)
        self._reader = asyncio.create_task(self._read(), name="tailstop-websocket")

    async def send(self, message: Any, *args: Any, **options: Any) -> None:
        if isinstance(message, AsyncIterable):
            message = [fragment async for fragment in message]
        if self._connection.state is not State.OPEN or (whole := _whole(message)) is None:
            await self._send(message, *args, **options)
            return
        out = await adrive(self._socket.from_caller(whole, outgoing.current_scope()))
        self._raise_if_ignored(out)
        await self._deliver(out, whole, partial(self._send, whole, *args, **options))

    async def recv(self, decode: bool | None = None) -> Any:
        if (message := await self._inbox.get()) is None:
            self._inbox.put_nowait(None)
            return await self._recv(decode)
        return _decoded(message, decode)

    async def recv_streaming(self, decode: bool | None = None) -> AsyncIterator[Any]:
        yield await self.recv(decode)

    async def close(self, *args: Any, **options: Any) -> None:
        await self._close(*args, **options)
        await asyncio.wait([self._reader])  # so that an open response is settled before its run ends

    async def _read(self) -> None:
        driver = self._socket.guard.driver
        try:
            while True:
                try:
                    async with asyncio.timeout(TICK_SECONDS):
                        flow = self._socket.from_server(await self._recv())
                except TimeoutError:
                    flow = self._socket.tick()
                with suppress(ConnectionClosed):  # what has arrived is still to be read
                    await self._deliver(await driver.arun(flow))
        except (ConnectionClosed, asyncio.CancelledError):
            await driver.arun(self._socket.close())
        finally:
            self._inbox.put_nowait(None)

    async def _deliver(self, out: "Output", own: object = None, send_own: Any = None) -> None:
        self._queue(out)
        for message in out.to_server:
            await (send_own() if message is own else self._send(message))
        if out.close:
            await self._closing(out)


def _whole(message: Any) -> "Message | None":
    """A message that may have been given in fragments. None for what the library will reject."""
    if isinstance(message, str):
        return message
    if isinstance(message, bytes | bytearray | memoryview):
        return bytes(message)
    if isinstance(message, dict) or not isinstance(message, Iterable) or not (fragments := list(message)):
        return None
    return "".join(fragments) if isinstance(fragments[0], str) else b"".join(fragments)


def _decoded(message: "Message", decode: bool | None) -> "Message":
    if isinstance(message, str):
        return message.encode() if decode is False else message
    return message.decode() if decode else message
