"""A scripted model provider on loopback that the official SDKs accept, and that keeps its own bill.

As a process: `python -m tests.support.provider --port P [--reply JSON | --script module:function]`.
"""

import argparse
import asyncio
import collections
import contextlib
import itertools
import json
import pkgutil
import socket
import sys
import threading
import zlib
from dataclasses import replace

import pytest
from aiohttp import web

from tests.support.provider_formats import FORMATS, error_body, token_count_body
from tests.support.provider_rules import complaint
from tests.support.provider_script import Reply, Request, answer_to

__all__ = ["Provider", "Reply", "Request", "in_turn", "looping"]
UPLOADS = ("/v1/traces", "/langsmith/", "/crewai/")  # the frameworks' own tracing


def in_turn(*replies):
    """A script that gives these replies one after another, then repeats the last."""
    turns = itertools.chain(replies, itertools.repeat(replies[-1]))
    return lambda request: next(turns)


def looping(tool="search", arguments=None, **reply):
    """A script that asks for the same tool call for ever."""
    return lambda request: Reply(text="", tool_calls=[(tool, arguments or {"query": "refund"})], **reply)


class Provider:
    def __init__(self, script=None, *, port=0, max_output=32_768, keep_requests=True):
        self.script, self.max_output, self.keep_requests = script or Reply(), max_output, keep_requests
        self._socket = socket.create_server(("127.0.0.1", port), backlog=2048)
        self.port = self._socket.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.config = "upstreams:\n" + "".join(
            f'  - {{name: {api}, api: {api}, url: "{self.url}"}}\n' for api in ("openai", "anthropic", "gemini")
        )
        self.environment = {
            "OPENAI_BASE_URL": f"{self.url}/v1",
            "ANTHROPIC_BASE_URL": self.url,
            "GOOGLE_GEMINI_BASE_URL": self.url,
            "AWS_ENDPOINT_URL_BEDROCK_RUNTIME": self.url,
        }
        self._serial = itertools.count(1)
        self.in_flight = 0
        self.reset(self.script)

    def reset(self, script=None):
        self.script = script or Reply()
        self.requests, self.calls, self.disconnects = [], 0, 0
        self.bill_usd, self.input_tokens, self.output_tokens, self.most_in_flight = 0.0, 0, 0, 0
        self._stored, self.conversations, self.uploads = {}, collections.defaultdict(list), []

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="fake-provider", daemon=True)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _start(self):
        server = web.Server(self._handle, handler_cancellation=True, access_log=None)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.05)
        await self._runner.setup()
        await web.SockSite(self._runner, self._socket, backlog=2048).start()

    async def _handle(self, http):
        if http.path == "/bill":
            names = ["calls", "bill_usd", "input_tokens", "output_tokens", "disconnects", "in_flight", "most_in_flight"]
            return web.json_response({name: getattr(self, name) for name in names})
        request = Request(http.method, http.raw_path, http.headers.copy(), await http.content.read())
        if request.route.startswith(UPLOADS):
            self.uploads.append(request)
            return web.json_response({})
        if self.keep_requests:
            self.requests.append(request)
        if http.headers.get("Upgrade", "").lower() == "websocket":
            return await _echo(http)
        if request.api not in FORMATS:
            return self._free_route(request)
        request.number, self.calls = self.calls, self.calls + 1
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            return await self._call(http, request)
        except (asyncio.CancelledError, ConnectionError):
            request.disconnected = True
            self.disconnects += 1
            raise asyncio.CancelledError from None
        finally:
            self.in_flight -= 1

    def _free_route(self, request):
        if request.api == "count":
            return web.json_response(token_count_body(request))
        if stored := self._stored.get(request.route.removesuffix("/cancel").rpartition("/responses/")[2]):
            return web.json_response(stored)
        if "/conversations/" in request.route and request.route.endswith("/items"):
            items = self.conversations[request.route.split("/")[-2]]
            items += request.json.get("items", [])
            return web.json_response({"object": "list", "data": items[::-1], "has_more": False})
        if request.route.endswith("/models"):
            return web.json_response({"object": "list", "data": [{"id": "gpt-4.1", "object": "model"}]})
        return web.json_response(error_body(request.api, 404, "No such route."), status=404)

    async def _call(self, http, request):
        if request.api == "responses" and (conversation := request.json.get("conversation")):
            request.conversation = self.conversations[str(conversation)]
        if fault := complaint(request):
            return web.json_response(error_body(request.api, 400, fault), status=400)
        reply = self.script(request) if callable(self.script) else self.script
        if (request.limit or 0) > self.max_output:
            too_large = f"max_tokens is too large: {request.limit}. This model supports at most {self.max_output}"
            reply = Reply(status=400, text=f"{too_large} completion tokens, whereas you provided {request.limit}.")
        if reply.status != 200:
            await _pause(reply)
            body = reply.body or error_body(request.api, reply.status, reply.text)
            return web.json_response(body, status=reply.status, headers=reply.headers)
        answer = request.answer = answer_to(request, reply, next(self._serial), self.max_output)
        self.bill_usd += answer.cost_usd
        self.input_tokens += answer.input_tokens
        self.output_tokens += answer.output_tokens
        await _pause(reply)
        wire = FORMATS[request.api]
        if request.api == "responses" and request.json.get("conversation"):
            given = request.messages if isinstance(request.messages, list) else []
            request.conversation += [*given, *wire.whole(request, answer)["output"]]
        headers = {"X-Request-Id": f"req_{answer.id}", **reply.headers}
        if reply.gzip:
            headers["Content-Encoding"] = "gzip"
        if request.stream:
            headers["Content-Type"] = wire.stream_type
            return await _stream(http, reply, headers, reply.chunks or wire.stream(request, answer))
        body = reply.body or wire.whole(request, answer)
        if request.json.get("background"):
            self._stored[body["id"]] = body
            body = {**body, "status": "queued", "output": [], "usage": None}
        data = json.dumps(body).encode()
        headers["Content-Type"] = "application/json"
        if reply.break_after is not None or reply.stall_after is not None:
            return await _stream(http, reply, headers, [data[: len(data) // 2], data[len(data) // 2 :]])
        return web.Response(body=zlib.compress(data, wbits=31) if reply.gzip else data, headers=headers)


async def _pause(reply):
    if reply.delay:
        await asyncio.sleep(reply.delay)
    if reply.stall_after is None:
        await _until(reply.gate)


async def _until(gate):
    while gate and not gate.is_set():
        await asyncio.sleep(0.01)


async def _stream(http, reply, headers, chunks):
    response = web.StreamResponse(headers=headers)
    await response.prepare(http)
    gzip = zlib.compressobj(wbits=31) if reply.gzip else None
    for sent, chunk in enumerate(chunks):
        if sent == reply.break_after:
            http.transport.close()
            return response
        if sent == reply.stall_after:
            await (_until(reply.gate) if reply.gate else asyncio.Future())
        if sent and reply.chunk_delay:
            await asyncio.sleep(reply.chunk_delay)
        await response.write(gzip.compress(chunk) + gzip.flush(zlib.Z_SYNC_FLUSH) if gzip else chunk)
    with contextlib.suppress(ConnectionError):  # an SDK may hang up as soon as it has the last event
        await response.write_eof(gzip.flush() if gzip else b"")
    return response


async def _echo(http):
    websocket = web.WebSocketResponse(protocols=["realtime"])
    await websocket.prepare(http)
    async for message in websocket:
        await (websocket.send_str if isinstance(message.data, str) else websocket.send_bytes)(message.data)
    return websocket


@pytest.fixture
def provider():
    with Provider() as started:
        yield started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--reply", type=json.loads, default={}, help="a Reply's fields as JSON")
    parser.add_argument("--script", type=pkgutil.resolve_name, help="module:function")
    options = parser.parse_args()
    script = options.script or replace(Reply(), **options.reply)
    with Provider(script, port=options.port, keep_requests=False) as started:
        sys.stdout.write(started.url + "\n")
        sys.stdout.flush()
        threading.Event().wait()


if __name__ == "__main__":
    main()
