"""The OTLP receiver for HTTP, and what it shares with the one for gRPC."""

import asyncio
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import ClassVar

from fastapi import APIRouter, Request, Response
from google.protobuf.json_format import MessageToJson
from google.protobuf.message import Message
from google.rpc import code_pb2
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from starlette.requests import ClientDisconnect

from tailstop.core.events import NS_PER_SECOND
from tailstop.core.tokens import Token
from tailstop.errors import TailstopError, log
from tailstop_collector.ingest import write_queue
from tailstop_collector.ingest.pipeline import Ingest
from tailstop_collector.normalize.reading import MAX_CLOCK_LEAD_NS
from tailstop_collector.otlp.decoding import JSON, PROTOBUF, media_type, unpack
from tailstop_collector.otlp.spans import MAX_REQUEST_BYTES, BadRequest, Signal, TooLarge, Unsupported
from tailstop_collector.store import Overloaded

MAX_WAITING_BYTES = 2 * MAX_REQUEST_BYTES  # of bodies that are not yet read into spans
_INLINE_BYTES = 4096  # reading so little is quicker than handing it to a thread
_BODY_SECONDS = 120
_LATE_NS = 3600 * NS_PER_SECOND
_WARN_EVERY_SECONDS = 60
_next_warning = 0.0

router = APIRouter(tags=["otlp"])
_readers = ThreadPoolExecutor(2, "otlp")  # more would only contend for the interpreter, and hold more memory


class _Busy(Exception):
    pass


class _BodyMemory:
    """A request's share of the memory for bodies. Only the event loop's thread uses it."""

    taken: ClassVar[int] = 0

    def __init__(self) -> None:
        self.size = 0

    def take(self, size: int) -> None:
        self.size += size
        _BodyMemory.taken += size
        if self.size > MAX_REQUEST_BYTES:
            raise TooLarge
        if _BodyMemory.taken > MAX_WAITING_BYTES:
            raise _Busy

    def give_back(self) -> None:
        _BodyMemory.taken -= self.size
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
    memory = _BodyMemory()
    live = "import" not in request.query_params
    if not live and request.scope["caller"].role != "admin":
        return _answer(request, Status(code=code_pb2.PERMISSION_DENIED, message="an import needs the admin token"), 403)
    try:
        stored, answer = await _take(request, signal, live, memory)
        memory.give_back()
        await asyncio.wait_for(asyncio.wrap_future(stored), write_queue.REQUEST_SECONDS)
    except BadRequest as error:
        status = 413 if isinstance(error, TooLarge) else 415 if isinstance(error, Unsupported) else 400
        return _answer(request, Status(code=code_pb2.INVALID_ARGUMENT, message=str(error)), status)
    except (_Busy, TimeoutError, ClientDisconnect):
        return _unavailable(request, "too many requests are waiting, or this one came or was stored too slowly", 1)
    except Exception as error:
        return _unavailable(request, *retry_after(error))
    finally:
        memory.give_back()
    return _answer(request, answer)


async def _take(request: Request, signal: Signal, live: bool, memory: _BodyMemory) -> tuple[Future[None], Message]:
    headers, ingest = request.headers, request.app.state.collector.ingest
    content_type, encoding = media_type(headers.get("content-type", "")), headers.get("content-encoding", "")
    if int(headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
        raise TooLarge
    chunks = []
    async with asyncio.timeout(_BODY_SECONDS):
        async for chunk in request.stream():
            memory.take(len(chunk))
            chunks.append(chunk)

    def read() -> tuple[Future[None], Message]:
        body = b"".join(chunks)
        chunks.clear()
        return hand_over(ingest, unpack(body, encoding), content_type, signal, live, request.scope["caller"])

    if memory.size <= _INLINE_BYTES and not encoding:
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


def hand_over(
    ingest: Ingest, body: bytes, content_type: str, signal: Signal, live: bool = True, sender: Token | None = None
) -> tuple[Future[None], Message]:
    """The answer may be sent once the future is done."""
    stored, request = ingest.receive(body, content_type, signal, live, sender)
    notice = request.fault or (_clock_notice(*request.last_times) if live and request.last_times else "")
    logs = signal == "logs"
    answer = ExportLogsServiceResponse() if logs else ExportTraceServiceResponse()
    if notice:
        answer.partial_success.error_message = notice
        setattr(answer.partial_success, "rejected_log_records" if logs else "rejected_spans", request.rejected)
        _warn(notice)
    return stored, answer


def retry_after(error: Exception) -> tuple[str, int]:
    """The cause, and the seconds to wait. A sender drops its batch on a 500, so even our own fault asks for a retry."""
    if not isinstance(error, TailstopError):
        log.error("could not take a request", exc_info=error)
        return "the spans could not be stored; see the collector's log", 1
    return str(error), max(round(error.retry_after_seconds), 1) if isinstance(error, Overloaded) else 1


def _clock_notice(start_ns: int, end_ns: int) -> str:
    lead_ns = end_ns - time.time_ns()
    hours = f"{abs(lead_ns) / (3600 * NS_PER_SECOND):.1f} hours"
    if end_ns < start_ns:
        return "a span ends before it starts, so its length is taken as 0; check the sender's clock"
    if lead_ns > MAX_CLOCK_LEAD_NS:
        return f"a span ends {hours} in the future; check the sender's clock"
    return f"a span ended {hours} ago: it comes late, or the sender's clock is slow" if lead_ns < -_LATE_NS else ""


def _warn(notice: str) -> None:
    """Most exporters do not show an answer's notice, so it is logged too."""
    global _next_warning
    if time.monotonic() >= _next_warning:
        _next_warning = time.monotonic() + _WARN_EVERY_SECONDS
        log.warning("OTLP: %s", notice)
