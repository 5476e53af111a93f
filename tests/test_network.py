"""Our own requests on ordinary networks: proxies, private certificates, small bodies and slow peers."""

import gzip
import os
import ssl
import subprocess
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import msgspec
import pytest
import urllib3
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

from tailstop import webhooks
from tailstop.core.webhooks import Notice, Webhook
from tailstop.export import Span
from tailstop.export.otlp import Sender
from tailstop.network import HttpClient, proxy_for
from tests.support import needs
from tests.support.relay import Handler as RelayHandler
from tests.support.relay import relay_to

NOTICE = Notice("webhook.test", "now", {})


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        too_large = len(body) > 1 << 20
        if not too_large:
            body = gzip.decompress(body) if self.headers["Content-Encoding"] else body
            self.server.requests.append((self.path, self.headers, body))
        self.send_response(413 if too_large else 200)
        self.send_header("Content-Type", "text/html" if too_large else "application/x-protobuf")
        self.end_headers()
        self.wfile.write(b"<html>" if too_large else b"")

    def do_CONNECT(self):
        self.send_response(200)
        self.end_headers()
        self.server.requests.append(self.path)
        RelayHandler(self.connection, self.client_address, self.server)

    def log_message(self, *_):
        pass


@contextmanager
def serving(context=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        if context:
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.shutdown()


def post_webhook(url):
    return webhooks.post(Webhook(name="hook", url=url), "id", NOTICE)


def test_a_request_goes_through_the_proxy_with_both_passwords(monkeypatch):
    with serving() as proxy:
        monkeypatch.setenv("http_proxy", f"http://me:p%40ss@127.0.0.1:{proxy.server_port}")
        monkeypatch.setenv("no_proxy", "inside.invalid")
        assert post_webhook("http://ana:a@b@hooks.invalid/x?y=1").error is None
    [(path, headers, _)] = proxy.requests
    assert path == "http://hooks.invalid/x?y=1"
    assert (headers["Proxy-Authorization"], headers["Authorization"]) == ("Basic bWU6cEBzcw==", "Basic YW5hOmFAYg==")
    assert [proxy_for(url) for url in ("http://inside.invalid:1", "http://127.0.0.1:1")] == [None, None]


def test_a_private_authority_is_trusted_once_it_is_named_also_through_a_proxy(tmp_path, monkeypatch):
    pem = tmp_path / "both.pem"
    options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = (
        "-addext",
        "subjectAltName=IP:127.0.0.1,DNS:hooks.invalid",
        "-addext",
        "keyUsage=digitalSignature,keyCertSign",
    )
    subprocess.run([needs.program("openssl"), *options.split(), *names, "-keyout", pem, "-out", pem], check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    with serving(context) as server:
        url = f"https://127.0.0.1:{server.server_port}/"
        assert "SSL_CERT_FILE" in post_webhook(url).error
        monkeypatch.setenv("SSL_CERT_FILE", str(pem))
        assert post_webhook(url).error is None
        with serving() as proxy:
            proxy.target_port, proxy.fault = server.server_port, None
            monkeypatch.setenv("https_proxy", f"127.0.0.1:{proxy.server_port}")
            assert post_webhook("https://hooks.invalid/").error is None
        assert proxy.requests == ["hooks.invalid:443"]


@pytest.mark.parametrize("fault", ["frozen", "dripping"])
def test_the_deadline_is_for_the_whole_exchange(monkeypatch, fault):
    monkeypatch.setattr(webhooks, "TIMEOUT_SECONDS", 0.2)
    with serving() as server, relay_to(server.server_port) as relay:
        relay.fault, url = fault, f"http://127.0.0.1:{relay.port}"
        assert post_webhook(url).error == "the endpoint did not answer in time"
        with closing(HttpClient(url, {})) as http, pytest.raises(urllib3.exceptions.TimeoutError):
            http.post("/", b"x", 0.2)


def test_every_span_passes_a_proxy_that_limits_bodies():
    def line(number, size):
        attributes = {"text": os.urandom(size).hex(), "cost": 1}
        return msgspec.json.encode(Span("call", "1" * 32, f"{number:016x}", "", 1, 2, attributes))

    lines = b"\n".join([b"{}", *(line(number, 200_000) for number in range(1, 9)), line(9, 1_200_000)])
    with serving() as server:
        assert Sender().send(f"http://127.0.0.1:{server.server_port}", lines)
    groups = [TracesData.FromString(body).resource_spans[0].scope_spans[0] for _, _, body in server.requests]
    assert [len(span.attributes) for group in groups for span in group.spans] == [2] * 8 + [1]
