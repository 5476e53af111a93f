"""A real gateway process on a free port."""

import os
import secrets
import subprocess
import sys

import pytest
import urllib3

from tailstop.ledger import GetRuns, Kill, open_ledger
from tests.support.waiting import eventually

CHAT = "/openai/v1/chat/completions"


def chat_body(text="Where is my refund?", **more):
    return {"model": "gpt-4.1", "messages": [{"role": "user", "content": text}], **more}


class Gateway:
    def __init__(self, home, config, *options, env=None):
        self.home, self.options, self.env = home, options, env or {}
        self.http = urllib3.PoolManager(maxsize=64, retries=False, timeout=60)
        self.log = home / "gateway.log"
        self.configure(config)

    def __enter__(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "tailstop_cli", "gateway", "--port=0", *self.options],
                env={**os.environ, "TAILSTOP_HOME": str(self.home), **self.env},
                cwd=self.home,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        self.url = self.process.stdout.readline().strip()
        assert self.url, self.log.read_text()
        assert self.request("GET", "/healthz").status == 200
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()
        assert "Traceback" not in self.log.read_text(), self.log.read_text()

    def configure(self, text):
        (draft := self.home / "draft.yaml").write_text(text)
        draft.replace(self.home / "tailstop.yaml")

    def request(self, method, path, **arguments):
        return self.http.request(method, self.url + path, **arguments)

    def chat(self, body=None, *, path=CHAT, headers=None, stream=False, **said):
        """`said` becomes the X-Tailstop headers. A stream is left unread."""
        named = {f"X-Tailstop-{name.replace('_', '-')}": str(value) for name, value in said.items()}
        body = (body or chat_body()) | ({"stream": True} if stream else {})
        return self.request("POST", path, json=body, headers=named | (headers or {}), preload_content=not stream)


class Books:
    """The ledger of a home, as its owner sees it."""

    def __init__(self, home):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TAILSTOP_HOME", str(home))
            self.ledger = open_ledger()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.ledger.close()

    def run(self, run_id):
        return self.ledger.do(GetRuns([run_id])).get(run_id)

    def settled(self, run_id, steps=1):
        """The run, once it has made so many steps and holds nothing."""
        return eventually(
            lambda: (run := self.run(run_id)) and run.spent.steps >= steps and not run.held.tokens and run
        )

    def kill(self, run_id):
        self.ledger.do(Kill(run_id, reason="Stopped by the test"))


@pytest.fixture
def run_id():
    return f"run-{secrets.token_hex(6)}"
