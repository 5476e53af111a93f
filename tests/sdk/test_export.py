import os
import socket
import stat
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tailstop.export import Exporter, Span, deliver_spooled, new_span_id, new_trace_id
from tests.support.waiting import eventually


class Backend(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.status, self.spans, self.headers = 200, [], []
        self.content_type = "application/x-protobuf"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def accept(self, body):
        for group in ExportTraceServiceRequest.FromString(body).resource_spans:
            self.resource = {pair.key: pair.value for pair in group.resource.attributes}
            self.spans += [span for scope in group.scope_spans for span in scope.spans]

    @property
    def names(self):
        return [span.name for span in self.spans]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.headers.append(self.headers)
        if self.server.status == 200:
            self.server.accept(body)
        self.send_response(self.server.status)
        self.send_header("Content-Length", "0")
        self.send_header("Content-Type", self.server.content_type)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def backend(home, monkeypatch):
    with Backend() as started:
        monkeypatch.setenv("TAILSTOP_URL", started.url)
        yield started


@pytest.fixture
def exporter(backend):
    made = Exporter()
    yield made
    made.close()


def span(name, **attributes):
    return Span(name, new_trace_id(), new_span_id(), "", 1, 2, attributes)


def spooled(home):
    return list(home.glob("spool/*/*"))


def test_a_span_arrives_unasked_with_its_values(backend, exporter, home):
    exporter.emit(
        Span(
            "chat",
            "ab" * 16,
            "cd" * 8,
            "ef" * 8,
            5,
            9,
            {"n": 1, "b": True, "x": 0.5, "l": ["a"], "s": "\ud800", "none": None},
            "boom",
            True,
        )
    )
    (sent,) = eventually(lambda: backend.spans)
    kinds = {pair.key: pair.value.WhichOneof("value") for pair in sent.attributes}
    assert kinds == {"n": "int_value", "b": "bool_value", "x": "double_value", "l": "array_value", "s": "string_value"}
    assert (sent.trace_id.hex(), sent.parent_span_id.hex(), sent.end_time_unix_nano) == ("ab" * 16, "ef" * 8, 9)
    assert (sent.status.message, sent.kind) == ("boom", sent.SPAN_KIND_CLIENT)
    assert backend.resource["process.pid"].int_value == os.getpid()
    eventually(lambda: not spooled(home))


@pytest.mark.parametrize("status", [503, 401])
def test_spans_wait_on_disk_until_the_collector_takes_them(status, backend, exporter, home):
    backend.status = status
    for name in "abc":
        exporter.emit(span(name))
        exporter.flush(30)
    assert {stat.S_IMODE(path.stat().st_mode) for path in spooled(home)} == {0o600}
    backend.status = 200
    exporter.flush(30)
    assert (backend.names, spooled(home)) == (["a", "b", "c"], [])


def test_spans_that_a_login_page_answered_are_kept(backend, exporter, home):
    backend.content_type = "text/html"
    exporter.emit(span("a"))
    exporter.flush(30)
    assert spooled(home)


def test_a_batch_that_is_refused_for_good_does_not_block_later_ones(backend, exporter):
    backend.status = 400
    exporter.emit(span("bad"))
    exporter.flush(30)
    backend.status = 200
    exporter.emit(span("good"))
    exporter.flush(30)
    assert backend.names == ["good"]


def test_a_collector_that_starts_later_gets_all_but_a_torn_line(home):
    exporter = Exporter()
    exporter.emit(span("kept"))
    exporter.close()
    with spooled(home)[0].open("ab") as file:
        file.write(b'["torn", "ab')

    def refuse(body):
        raise OSError("full")

    with pytest.raises(OSError, match="full"):
        deliver_spooled(refuse)
    with Backend() as collector:
        deliver_spooled(collector.accept)
        deliver_spooled(collector.accept)
    assert collector.names == ["kept"]


def test_the_spool_keeps_the_newest_within_its_limit(home, monkeypatch):
    monkeypatch.setenv("TAILSTOP_SPOOL_MB", "3")
    exporter = Exporter()
    for number in range(60):
        exporter.emit(span(str(number), text="x" * 100_000))
    exporter.close()
    assert sum(path.stat().st_size for path in spooled(home)) <= 3 << 20
    with Backend() as collector:
        deliver_spooled(collector.accept)
    assert collector.names[-1] == "59"


def test_spans_are_sent_although_the_home_cannot_be_written(backend, home):
    (home / "spool").touch()
    exporter = Exporter()
    exporter.emit(span("in memory"))
    exporter.close()
    assert backend.names == ["in memory"]


def test_forked_workers_that_are_killed_lose_nothing_and_repeat_nothing(backend, exporter):
    backend.status = 503
    exporter.emit(span("parent"))
    for _ in range(3):
        if (pid := os.fork()) == 0:
            exporter.emit(span("child"))
            os.kill(os.getpid(), 9)
        os.waitpid(pid, 0)
    exporter.flush(30)
    backend.status = 200
    exporter.flush(30)
    assert sorted(backend.names) == ["child"] * 3 + ["parent"]
    assert len({sent.span_id for sent in backend.spans}) == 4


def test_a_collector_that_never_answers_does_not_hold_up_a_flush(home, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        monkeypatch.setenv("TAILSTOP_URL", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        exporter = Exporter()
        exporter.emit(span("waiting"))
        start = time.monotonic()
        exporter.flush(0.1)
        assert time.monotonic() - start < 20  # the post itself waits for 30 s
        assert spooled(home)
    exporter.close()


def test_a_copy_goes_to_another_backend_and_neither_sees_the_others_key(backend, monkeypatch):
    monkeypatch.setenv("TAILSTOP_TOKEN", "ours")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-key=theirs")
    with Backend() as other:
        exporter = Exporter(copy_to=other.url)
        exporter.emit(span("chat"))
        exporter.flush(30)
        exporter.close()
    assert backend.names == other.names == ["chat"]
    assert (backend.headers[0]["Authorization"], backend.headers[0]["x-key"]) == ("Bearer ours", None)
    assert (other.headers[0]["Authorization"], other.headers[0]["x-key"]) == (None, "theirs")
