"""A real collector process on a free port."""

import os
import subprocess
import sys

import pytest
import urllib3

from tests.support.waiting import eventually, free_port


class Collector:
    def __init__(self, home, config="", *, env=None, grpc=False):
        self.home, self.env = home, env or {}
        self.port, self.grpc_port = free_port(), free_port() if grpc else 0
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = urllib3.PoolManager(retries=False, timeout=60)
        if config:
            self.configure(config)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()

    def configure(self, text):
        (self.home / "tailstop.yaml").write_text(text)

    def start(self):
        command = [sys.executable, "-m", "tailstop_cli", "collector", f"--port={self.port}"]
        self.process = subprocess.Popen(
            [*command, f"--grpc-port={self.grpc_port}"],
            env={**os.environ, "TAILSTOP_HOME": str(self.home), **self.env},
            cwd=self.home,
        )
        eventually(self._ready, seconds=90)
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def request(self, method, path, **arguments):
        return self.http.request(method, self.url + path, **arguments)

    def get(self, path, **query):
        """The JSON at `/api/v1/<path>`, or None for a 404."""
        response = self.request("GET", f"/api/v1/{path}", fields=query)
        assert response.status in (200, 404), response.data
        return response.json() if response.status == 200 else None

    def post(self, path, **body):
        response = self.request("POST", f"/api/v1/{path}", json=body)
        assert response.status == 200, response.data
        return response.json()

    def send(self, body, content_type="application/x-protobuf", signal="traces"):
        response = self.request(
            "POST", f"/v1/{signal}", body=body, headers=self.http.headers | {"Content-Type": content_type}
        )
        assert response.status == 200, response.data

    def _ready(self):
        assert self.process.poll() is None, "the collector exited"
        try:
            return self.request("GET", "/healthz").status == 200
        except urllib3.exceptions.HTTPError:
            return False


@pytest.fixture
def collector(home):
    with Collector(home) as started:
        yield started
