"""Stands between an MCP client on our stdin and stdout and a server that we start."""

import asyncio
import contextlib
import os
import signal
import sys
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor

from tailstop.errors import TailstopError, log
from tailstop.guard.scope import Scope
from tailstop.mcp import jsonrpc
from tailstop.mcp.jsonrpc import MAX_MESSAGE_BYTES, BadMessage, Cancellation, Message, RequestId, ToolRequest
from tailstop.mcp.tool_calls import ToolCalls

READ_BYTES = 1 << 18
LAST_CALLS_SECONDS = 1  # after the client's last line, before the server's input is closed
EXIT_SECONDS = 3  # between asking the server to end and killing it
MAX_ABANDONED = 10_000
TOO_LARGE = f"a message was larger than the limit of {MAX_MESSAGE_BYTES >> 20} MiB"

ScopeOf = Callable[[ToolRequest], Scope]


async def serve(command: Sequence[str], calls: ToolCalls, scope_of: ScopeOf, seconds: float | None) -> int:
    """Gives the server's exit status."""
    pipe = asyncio.subprocess.PIPE
    try:
        server = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe)
    except OSError as error:
        raise TailstopError(f"cannot start {command[0]}: {error.strerror}") from error
    relay = Relay(server, calls, scope_of, seconds)
    loop = asyncio.get_running_loop()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(relay.end_server))
    await relay.run()
    status = await server.wait()
    return status if status >= 0 else 128 - status


class Relay:
    def __init__(
        self, server: asyncio.subprocess.Process, calls: ToolCalls, scope_of: ScopeOf, seconds: float | None
    ) -> None:
        assert server.stdin and server.stdout
        self._server, self._to_server, self._from_server = server, server.stdin, server.stdout
        self._calls, self._scope_of, self._seconds = calls, scope_of, seconds
        self._writer = ThreadPoolExecutor(1)  # a client that is slow to read must not hold up a deadline
        self._in_flight: dict[RequestId, asyncio.Task[None]] = {}
        self._awaited: dict[RequestId, asyncio.Future[tuple[Message, bytes]]] = {}
        self._abandoned: dict[RequestId, None] = {}  # the client has had our answer, so a late one is dropped

    async def run(self) -> None:
        client = asyncio.create_task(self._read_client())
        async for line in _lines(lambda: self._from_server.read(READ_BYTES)):
            await self._server_said(line)
        client.cancel()
        self._fail_awaited("The MCP server ended during this call.")
        await self._wait_for_calls()
        for task in self._in_flight.values():
            task.cancel()
        await self._wait_for_calls()
        await self._calls.close()
        self._to_server.close()

    def end_server(self) -> None:
        self._to_server.close()
        self._signal(self._server.terminate)
        asyncio.get_running_loop().call_later(EXIT_SECONDS, self._signal, self._server.kill)

    def _signal(self, send: Callable[[], None]) -> None:
        with contextlib.suppress(ProcessLookupError):
            send()

    async def _read_client(self) -> None:
        async for line in _lines(_read_stdin()):
            try:
                await self._client_said(line)
            except BadMessage as bad:
                await self._tell_client(bad.answer)
        await self._wait_for_calls()
        self._to_server.close()

    async def _wait_for_calls(self) -> None:
        if self._in_flight:
            await asyncio.wait(self._in_flight.values(), timeout=LAST_CALLS_SECONDS)

    async def _client_said(self, line: bytes | None) -> None:
        if line is None:
            raise BadMessage(jsonrpc.INVALID_REQUEST, TOO_LARGE)
        message = jsonrpc.from_client(line)
        line = line.replace(b"\r", b"")  # white space to JSON, but the end of a line to some servers
        if isinstance(message, ToolRequest):
            if message.id in self._in_flight:
                raise BadMessage(jsonrpc.INVALID_REQUEST, f"the id {message.id!r} belongs to a call in flight")
            self._in_flight[message.id] = asyncio.create_task(self._call(message, line))
            await asyncio.sleep(0)  # lets it reach the server before the next line does
        elif isinstance(message, Cancellation) and message.id in self._in_flight:
            self._in_flight[message.id].cancel()
        else:
            await self._tell_server(line)

    async def _server_said(self, line: bytes | None) -> None:
        if line is None:
            log.error("Dropped the server's answer: %s", TOO_LARGE)
            self._fail_awaited(f"Tailstop dropped the server's answer: {TOO_LARGE}.")
            return
        response = jsonrpc.response_in(line) if self._awaited or self._abandoned else None
        if response and (awaited := self._awaited.pop(response["id"], None)) and not awaited.done():
            awaited.set_result((response, line))
        elif response and response["id"] in self._abandoned:
            del self._abandoned[response["id"]]
        else:
            self._calls.learn_schemas("", line)
            await self._tell_client(line)

    async def _call(self, request: ToolRequest, line: bytes) -> None:
        from_server: tuple[Message | None, bytes] = None, b""

        async def ask(meta: Message) -> Message:
            nonlocal from_server
            from_server = await self._ask_server(request.id, jsonrpc.with_meta(line, meta))
            return from_server[0]

        try:
            response = await self._calls.answer(request, self._scope_of(request), ask, self._seconds)
        finally:
            del self._in_flight[request.id]
        await self._tell_client(from_server[1] if response is from_server[0] else jsonrpc.encode(response))

    async def _ask_server(self, request_id: RequestId, line: bytes) -> tuple[Message, bytes]:
        self._abandoned.pop(request_id, None)
        answer = self._awaited[request_id] = asyncio.Future[tuple[Message, bytes]]()
        try:
            await self._tell_server(line)
            return await answer
        except asyncio.CancelledError:
            self._awaited.pop(request_id, None)
            self._abandoned[request_id] = None
            if len(self._abandoned) > MAX_ABANDONED:
                del self._abandoned[next(iter(self._abandoned))]
            self._to_server.write(jsonrpc.cancellation(request_id) + b"\n")
            raise

    def _fail_awaited(self, text: str) -> None:
        while self._awaited:
            request_id, awaited = self._awaited.popitem()
            response = jsonrpc.tool_error(request_id, text)
            if not awaited.done():
                awaited.set_result((response, jsonrpc.encode(response)))

    async def _tell_server(self, line: bytes) -> None:
        with contextlib.suppress(ConnectionError):  # it has ended, which the end of its output will show
            self._to_server.write(line + b"\n")
            await self._to_server.drain()

    async def _tell_client(self, line: bytes) -> None:
        try:
            await asyncio.wrap_future(self._writer.submit(_write_stdout, line + b"\n"))
        except BrokenPipeError:
            self.end_server()


async def _lines(read: Callable[[], Awaitable[bytes]]) -> AsyncIterator[bytes | None]:
    """Each line that is not blank, or None for one past the limit."""
    begun: bytearray | None = bytearray()
    while True:
        chunk = await read()
        *ends, rest = (chunk or b"\n").split(b"\n")
        for end in ends:
            if begun is None or len(begun) + len(end) > MAX_MESSAGE_BYTES:
                yield None
            elif (line := bytes(begun) + end).strip():
                yield line
            begun = bytearray()
        if not chunk:
            return
        if begun is not None:
            begun += rest
            begun = begun if len(begun) <= MAX_MESSAGE_BYTES else None


def _read_stdin() -> Callable[[], Awaitable[bytes]]:
    """An event loop cannot wait on every kind of stdin, such as a file. A thread can."""
    loop = asyncio.get_running_loop()
    chunks = asyncio.Queue[bytes](4)

    def read() -> None:
        with contextlib.suppress(RuntimeError, CancelledError):  # the server has ended, and the loop with it
            while True:
                try:
                    chunk = os.read(sys.stdin.fileno(), READ_BYTES)
                except OSError:
                    chunk = b""
                asyncio.run_coroutine_threadsafe(chunks.put(chunk), loop).result()
                if not chunk:
                    return

    threading.Thread(target=read, daemon=True).start()
    return chunks.get


def _write_stdout(data: bytes) -> None:
    left = memoryview(data)
    while left:
        left = left[os.write(sys.stdout.fileno(), left) :]
