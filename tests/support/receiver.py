"""A webhook receiver that keeps only what the `standardwebhooks` library verifies."""

import base64
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from standardwebhooks import Webhook

from tests.support.waiting import eventually

SECRET = "whsec_" + base64.b64encode(b"a secret that only tests use").decode()


class Receiver(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/hook"
        self.config = f'webhooks:\n  - {{name: oncall, url: "{self.url}", secret_env: ONCALL_SECRET}}\n'
        self.status = 200
        self.events = []
        self.ids = []

    def of_type(self, kind):
        return [event["data"] for event in self.events if event["type"] == kind]

    def wait_for(self, kind):
        return eventually(lambda: self.of_type(kind))[0]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        event = Webhook(SECRET).verify(body, dict(self.headers))
        self.server.ids.append(self.headers["webhook-id"])
        self.server.events.append(event)
        self.send_response(self.server.status)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def receiver(monkeypatch):
    monkeypatch.setenv("ONCALL_SECRET", SECRET)
    with Receiver() as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()
