"""OTLP over HTTP and gRPC, against a real collector."""

import gzip
import json
import zlib

import grpc
import pytest
from google.rpc.status_pb2 import Status
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

from tailstop_collector.otlp.spans import MAX_DEPTH, MAX_REQUEST_BYTES
from tests.collector.normalize.building import JSON, PROTOBUF, as_json, as_protobuf, chat, log, new_trace
from tests.support.collector import Collector

SERVICES = "/opentelemetry.proto.collector."


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Collector(tmp_path_factory.mktemp("home"), grpc=True) as started:
        yield started


@pytest.fixture
def export(server):
    with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}", compression=grpc.Compression.Gzip) as channel:
        yield lambda body, service="trace.v1.TraceService": channel.unary_unary(f"{SERVICES}{service}/Export")(body)


def post(server, body, content_type=PROTOBUF, encoding="", signal="traces"):
    headers = {"Content-Type": content_type, "Content-Encoding": encoding}
    return server.request("POST", f"/v1/{signal}", body=body, headers=headers)


def in_two_members(body):
    return gzip.compress(body[:50]) + gzip.compress(body[50:])


@pytest.mark.parametrize(("encode", "content_type"), [(as_protobuf, PROTOBUF), (as_json, f"{JSON}; charset=utf-8")])
@pytest.mark.parametrize(
    ("encoding", "pack"),
    [
        ("", bytes),
        ("gzip", gzip.compress),
        ("gzip", in_two_members),
        ("deflate", zlib.compress),
        ("deflate", lambda body: zlib.compress(body, wbits=-15)),
    ],
)
def test_every_encoding_is_taken_and_answered_in_kind(server, encode, content_type, encoding, pack):
    trace = new_trace()
    response = post(server, pack(encode([chat(trace, 0, 1)])), content_type, encoding)
    assert (response.status, response.data) == (200, b"" if content_type == PROTOBUF else b"{}")
    assert content_type.startswith(response.headers["Content-Type"])
    assert server.get(f"runs/{trace}")["steps"] == 1


@pytest.mark.parametrize("signal", ["traces", "logs", "metrics"])
def test_an_empty_request_succeeds(server, signal):
    assert post(server, b"", signal=signal).status == post(server, b"{}", JSON, signal=signal).status == 200


def test_a_bad_span_is_a_partial_success(server):
    spans = [chat(trace := new_trace(), 0, 1), chat("0" * 32, 0, 1)]
    notice = ExportTraceServiceResponse.FromString(post(server, as_protobuf(spans)).data).partial_success
    assert notice.rejected_spans == 1 and "trace id" in notice.error_message
    assert post(server, as_json(spans), JSON).json()["partialSuccess"]["rejectedSpans"] == "1"
    assert server.get(f"runs/{trace}")["steps"] == 1


def test_a_slow_clock_is_reported_to_the_sender(server):
    notice = post(server, as_json([chat(new_trace(), -27 * 3600, -27 * 3600 + 1)]), JSON).json()["partialSuccess"]
    assert "hours ago" in notice["errorMessage"] and "rejectedSpans" not in notice


@pytest.mark.parametrize(
    ("body", "content_type", "encoding", "status", "cause"),
    [
        (b"\xff\xff", PROTOBUF, "", 400, "not an OTLP protobuf"),
        (b'{"resourceSpans": 5}', JSON, "", 400, "resourceSpans"),
        (b"{", JSON, "", 400, "truncated"),
        (b'{"a":' + b"[" * 100_000, JSON, "", 400, "nested deeper"),
        (b"plain", PROTOBUF, "gzip", 400, "not valid gzip"),
        (gzip.compress(b"{}")[:-4], JSON, "gzip", 400, "cut short"),
        (b"{}", "text/plain", "", 415, "Content-Type"),
        (b"{}", JSON, "br", 415, "Content-Encoding"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_is_refused_with_its_cause(server, body, content_type, encoding, status, cause):
    response = post(server, body, content_type, encoding)
    message = Status.FromString(response.data).message if content_type == PROTOBUF else response.json()["message"]
    assert response.status == status and cause in message


def test_the_limits_on_size_and_depth(server, export):
    too_large = bytes(MAX_REQUEST_BYTES + 1)
    assert post(server, gzip.compress(too_large, 1), encoding="gzip").status == 413
    assert post(server, too_large).status == 413
    with pytest.raises(grpc.RpcError) as refusal:
        export(too_large)
    assert refusal.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    for depth, status in ((MAX_DEPTH, 200), (MAX_DEPTH + 1, 400)):
        spans = [chat(new_trace(), 0, 1, more={"deep": json.loads("[" * depth + "]" * depth)})]
        assert post(server, as_json(spans), JSON).status == post(server, as_protobuf(spans)).status == status


@pytest.mark.parametrize("over_grpc", [False, True])
def test_a_batch_with_a_huge_value_is_counted_and_the_value_cut_short(server, export, over_grpc):
    trace = new_trace()
    spans = [chat(trace, n / 10, n / 10 + 0.05, more={"note": "x" * 11_000_000 * (n == 0)}) for n in range(500)]
    (export if over_grpc else server.send)(as_protobuf(spans))
    assert server.get(f"runs/{trace}")["steps"] == 500
    note = server.get(f"runs/{trace}/spans/{spans[0]['spanId']}")["attributes"]["note"]
    assert len(note) < 1_100_000 and note.endswith("[cut short]")


def test_the_sdks_grpc_exporter(server):
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter(f"127.0.0.1:{server.grpc_port}", insecure=True)))
    attributes = {"gen_ai.operation.name": "chat", "gen_ai.usage.input_tokens": 7}
    with provider.get_tracer("app").start_as_current_span("chat", attributes=attributes) as span:
        pass
    provider.shutdown()
    assert server.get(f"runs/{span.get_span_context().trace_id:032x}")["input_tokens"] == 7


def test_logs_metrics_and_bad_data_over_grpc(server, export):
    event = {"event.name": "gemini_cli.api_response", "session.id": "over-grpc", "input_token_count": 7}
    export(as_protobuf([log(0, event)]), "logs.v1.LogsService")
    server.send(as_json([log(1, event)]), JSON, "logs")
    assert server.get("runs/over-grpc")["input_tokens"] == 14
    assert export(b"anything", "metrics.v1.MetricsService") == b""
    with pytest.raises(grpc.RpcError) as refusal:
        export(b"\xff\xff")
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
