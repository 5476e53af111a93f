"""OTLP over HTTP."""

import asyncio
from concurrent.futures import Future, ThreadPoolExecutor
from typing import ClassVar

from fastapi import APIRouter, Request, Response
from google.protobuf.json_format import MessageToJson
from google.protobuf.message import Message
from google.rpc import code_pb2
from google.rpc.status_pb2 import Status
from starlette.requests import ClientDisconnect

from tailstop_collector.otlp.decoding import JSON, PROTOBUF, media_type, unpack
from tailstop_collector.otlp.receiving import hand_over, retry_after
from tailstop_collector.otlp.spans import MAX_REQUEST_BYTES, BadRequest, Signal, TooLarge, Unsupported

MAX_WAITING_BYTES = 2 * MAX_REQUEST_BYTES  # of bodies that are not yet read into spans
_INLINE_BYTES = 4096  # reading so little is quicker than handing it to a thread
_BODY_SECONDS = 120

router = APIRouter(tags=["otlp"])
_readers = ThreadPoolExecutor(2, "otlp")  # more would only contend for the interpreter, and hold more memory


class _Busy(Exception):
    pass


class _Room:
    """A request's share of the memory for bodies. Only the event loop's thread uses it."""

    taken: ClassVar[int] = 0

    def __init__(self) -> None:
        self.size = 0

    def take(self, size: int) -> None:
        self.size += size
        _Room.taken += size
        if self.size > MAX_REQUEST_BYTES:
            raise TooLarge
        if _Room.taken > MAX_WAITING_BYTES:
            raise _Busy

    def give_back(self) -> None:
        _Room.taken -= self.size
        self.size = 0


@router.post("/v1/traces")
async def traces(request: Request) -> Response:
    """OTLP spans. A 200 means that they are on disk and that the API shows them."""
    return await _export(request, "traces")


@router.post("/v1/logs")
async def logs(request: Request) -> Response:
    """OTLP logs. Those of Claude Code, Codex and the Gemini CLI are counted, and others dropped."""
    return await _export(request, "logs")


@router.post("/v1/metrics")
async def metrics(request: Request) -> Response:
    """Accepted and dropped."""
    async for _ in request.stream():
        pass
    return _answer(request, Status())


async def _export(request: Request, signal: Signal) -> Response:
    room = _Room()
    live = "import" not in request.query_params
    if not live and request.scope.get("role") != "admin":
        return _answer(request, Status(code=code_pb2.PERMISSION_DENIED, message="an import needs the admin token"), 403)
    try:
        stored, answer = await _take(request, signal, live, room)
        room.give_back()
        await asyncio.wrap_future(stored)
    except BadRequest as error:
        status = 413 if isinstance(error, TooLarge) else 415 if isinstance(error, Unsupported) else 400
        return _answer(request, Status(code=code_pb2.INVALID_ARGUMENT, message=str(error)), status)
    except (_Busy, TimeoutError, ClientDisconnect):
        return _unavailable(request, "too many requests are waiting, or this one came too slowly", 1)
    except Exception as error:
        return _unavailable(request, *retry_after(error))
    finally:
        room.give_back()
    return _answer(request, answer)


async def _take(request: Request, signal: Signal, live: bool, room: _Room) -> tuple[Future[None], Message]:
    headers, ingest = request.headers, request.app.state.collector.ingest
    content_type, encoding = media_type(headers.get("content-type", "")), headers.get("content-encoding", "")
    if int(headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
        raise TooLarge
    chunks = []
    async with asyncio.timeout(_BODY_SECONDS):
        async for chunk in request.stream():
            room.take(len(chunk))
            chunks.append(chunk)

    def read() -> tuple[Future[None], Message]:
        body = b"".join(chunks)
        chunks.clear()
        return hand_over(ingest, unpack(body, encoding), content_type, signal, live)

    if room.size <= _INLINE_BYTES and not encoding:
        return read()
    return await asyncio.get_running_loop().run_in_executor(_readers, read)


def _unavailable(request: Request, cause: str, seconds: int) -> Response:
    response = _answer(request, Status(code=code_pb2.UNAVAILABLE, message=cause), 503)
    response.headers["Retry-After"] = str(seconds)
    return response


def _answer(request: Request, message: Message, status: int = 200) -> Response:
    """In the request's own encoding, and in JSON where that is neither or the request is an import."""
    if "protobuf" in request.headers.get("content-type", "").lower() and "import" not in request.query_params:
        return Response(message.SerializeToString(), status, media_type=PROTOBUF)
    return Response(MessageToJson(message, indent=None) if message.ByteSize() else "{}", status, media_type=JSON)
