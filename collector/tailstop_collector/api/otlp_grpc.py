"""OTLP over gRPC."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc

from tailstop.access import Denied
from tailstop.core.tokens import Token
from tailstop.errors import TailstopError
from tailstop_collector.api.otlp import hand_over, retry_after
from tailstop_collector.ingest.pipeline import Ingest
from tailstop_collector.ingest.write_queue import wait_until_stored
from tailstop_collector.otlp.decoding import PROTOBUF
from tailstop_collector.otlp.spans import MAX_REQUEST_BYTES, BadRequest, Signal, TooLarge

_WORKERS = 16  # most of them wait for a commit
_SERVICES: dict[str, Signal | None] = {
    "opentelemetry.proto.collector.trace.v1.TraceService": "traces",
    "opentelemetry.proto.collector.logs.v1.LogsService": "logs",
    "opentelemetry.proto.collector.metrics.v1.MetricsService": None,
}
# Without the second, a second collector would silently share the port.
_OPTIONS = [("grpc.max_receive_message_length", MAX_REQUEST_BYTES), ("grpc.so_reuseport", 0)]
_reading = threading.Semaphore(2)

Authorize = Callable[[str], Token]


def serve(ingest: Ingest, address: str, authorize: Authorize) -> grpc.Server:
    """`authorize` is given a request's authorization header."""
    server = grpc.server(ThreadPoolExecutor(_WORKERS, "grpc"), options=_OPTIONS)
    for service, signal in _SERVICES.items():
        export: grpc.RpcMethodHandler[bytes, bytes]
        export = grpc.unary_unary_rpc_method_handler(partial(_export, ingest, authorize, signal))
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, {"Export": export})])
    try:
        server.add_insecure_port(address)
    except RuntimeError as error:
        raise TailstopError(f"cannot listen for gRPC on {address}; choose another --grpc-port") from error
    server.start()
    return server


def _export(
    ingest: Ingest, authorize: Authorize, signal: Signal | None, body: bytes, context: grpc.ServicerContext
) -> bytes:
    try:
        sender = authorize(str(dict(context.invocation_metadata()).get("authorization", "")))
    except Denied as denial:
        if denial.status == 503:
            context.abort(grpc.StatusCode.UNAVAILABLE, str(denial))
        context.abort(grpc.StatusCode.UNAUTHENTICATED, f"send a token as `authorization: Bearer <token>`: {denial}")
    if sender.role == "reader":
        context.abort(
            grpc.StatusCode.PERMISSION_DENIED, f'the token "{sender.name}" is a reader\'s, and sends no spans'
        )
    if signal is None:
        return b""
    try:
        with _reading:
            stored, answer = hand_over(ingest, body, PROTOBUF, signal, sender=sender)
        wait_until_stored(stored)
    except BadRequest as error:
        code = grpc.StatusCode.RESOURCE_EXHAUSTED if isinstance(error, TooLarge) else grpc.StatusCode.INVALID_ARGUMENT
        context.abort(code, str(error))
    except Exception as error:
        context.abort(grpc.StatusCode.UNAVAILABLE, retry_after(error)[0])
    return answer.SerializeToString()
