"""A real dashboard process, and how to tell that a browser has finished drawing one of its pages."""

import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager

import urllib3

from tailstop.client import Client
from tailstop_cli.stack import is_healthy
from tests.support.waiting import eventually, free_port

LAPTOP = {"width": 1366, "height": 860}
DRAWN = """() => document.querySelector('[data-testid=stApp]')?.dataset.testScriptState === 'notRunning'
    && document.querySelector('.ts, [data-testid=stCard]')
    && !document.querySelector('[data-testid=stSkeleton], [data-stale=true]')
    && [...document.querySelectorAll('[data-testid=stVegaLiteChart]')].every(chart => chart.querySelector('svg'))"""


class Dashboard:
    def __init__(self, collector_url, env=None):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.env = {**os.environ, "TAILSTOP_URL": collector_url, **(env or {})}

    def __enter__(self):
        command = [sys.executable, "-m", "tailstop_dashboard", f"--port={self.port}"]
        self.process = subprocess.Popen(command, env=self.env)
        eventually(self._ready, seconds=90)
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def _ready(self):
        assert self.process.poll() is None, "the dashboard exited"
        try:
            return urllib3.request("GET", f"{self.url}/_stcore/health", retries=False).status == 200
        except urllib3.exceptions.HTTPError:
            return False


def drawn(page):
    page.wait_for_function(DRAWN, timeout=90_000)
    errors = page.get_by_test_id("stException")
    assert not errors.count(), errors.first.inner_text()
    return page


@contextmanager
def demo(seconds_of_work=20):
    """`tailstop demo` on free ports, after some work by its agents. Gives an API client and the pages' URL."""
    port, dashboard_port = free_port(), free_port()
    ports = [f"--port={port}", f"--dashboard-port={dashboard_port}", "--grpc-port=0", "--gateway-port=0"]
    with subprocess.Popen([sys.executable, "-m", "tailstop_cli", "demo", *ports], stdout=subprocess.DEVNULL) as process:
        try:
            url = f"http://127.0.0.1:{port}"
            eventually(lambda: is_healthy(url), seconds=120)
            time.sleep(seconds_of_work)
            yield Client(url), f"http://127.0.0.1:{dashboard_port}"
        finally:
            process.terminate()


def click(page, name):
    name = re.compile(f"{name}$")
    page.get_by_role("button", name=name).or_(page.get_by_role("link", name=name)).filter(visible=True).click()
