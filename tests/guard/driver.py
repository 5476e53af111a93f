"""The least that drives a guard: a real ledger, real HTTP, and the spans in a list."""

import json
import time
from dataclasses import dataclass, field

import urllib3

from tailstop.config.file import ConfigFile
from tailstop.guard import AGAIN, Guard, Refusal, Scope, Wait
from tailstop.ledger import Ceilings, GetRuns, RunInfo, open_ledger
from tests.guard.formats import CHAT


def in_run(run_id="job", task="support", session=None, **more):
    ceilings = {name: more.pop(name) for name in list(more) if name.startswith("max_")}
    return Scope(RunInfo(run_id, task, session, ceilings=Ceilings(**ceilings)), **more)


@dataclass
class Outcome:
    run_id: str = ""
    status: int = 0
    chunks: list[bytes] = field(default_factory=list)
    refusal: Refusal | None = None
    error: Exception | None = None

    @property
    def body(self):
        return b"".join(self.chunks)

    @property
    def json(self):
        return json.loads(self.body)


class Agent:
    def __init__(self, home, provider, name="sdk"):
        self.home, self.provider, self.name = home, provider, name
        self.spans = []
        self.http = urllib3.PoolManager(retries=False, maxsize=32)
        self.ledger = None
        self.restart()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.ledger.close()
        self.http.clear()

    def configure(self, text):
        (self.home / "tailstop.yaml").write_text(text)
        self.restart()

    def restart(self):
        """As a new process would be: nothing is left but the ledger."""
        if self.ledger:
            self.ledger.close()
        self.config_file = ConfigFile()
        self.ledger = open_ledger(self.config_file)
        self.guard = self.another_guard(self.name)

    def another_guard(self, name):
        return Guard(self.ledger, self.config_file, self.spans.append, name)

    @property
    def steps(self):
        return [span.attributes for span in self.spans if span.client]

    @property
    def tool_calls(self):
        return [span.attributes for span in self.spans if span.name.startswith("execute_tool")]

    @property
    def actions(self):
        return self.steps[-1].get("tailstop.actions", [])

    def state(self, run_id="job"):
        return self.ledger.do(GetRuns([run_id]))[run_id]

    def usd(self, run_id="job"):
        return self.state(run_id).spent.nanos / 1e9

    def ask(self, wire=CHAT, messages=None, scope=None, stream=False, limit=None, tools=False, more=None, **driving):
        body = wire.body(messages or [wire.user("Hello")], stream, limit, tools) | (more or {})
        return self.send(wire.path(stream), body, scope, **driving)

    def send(self, path, body, scope=None, method="POST", headers=None, api="", **driving):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        url, headers = self.provider.url + path, headers or {}
        call = self.guard.begin(method, url, headers, data, scope or in_run(), api)
        if call is None:
            response = self.http.request(method, url, body=data)
            return Outcome(status=response.status, chunks=[response.data])
        while True:
            while isinstance(answer := call.admit(), Wait):
                time.sleep(answer.seconds)
            outcome = Outcome(call.scope.run.id)
            if isinstance(answer, Refusal):
                outcome.refusal = answer
            else:
                request = method, answer.url(url), answer.body or data, headers | answer.headers
                outcome.refusal = self._attempt(call, outcome, *request, **driving)
            if outcome.refusal is not AGAIN:
                return outcome

    def _attempt(self, call, outcome, method, url, body, headers, timeout=30, on_chunk=lambda outcome: False):
        """`on_chunk` returns True to leave."""
        response = None
        try:
            seconds = min(timeout, call.seconds_left() or timeout)
            response = self.http.request(method, url, body, headers=headers, preload_content=False, timeout=seconds)
            outcome.status = response.status
            call.respond(response.status, response.headers)
            for chunk in response.stream(decode_content=False):
                shown = call.feed(chunk)
                if call.due and (refusal := call.check()):
                    return refusal
                outcome.chunks += [shown] if shown else []
                if on_chunk(outcome):
                    break
        except urllib3.exceptions.HTTPError as error:
            outcome.error = error
            return call.fail(error)
        finally:
            if response:
                response.close()
        outcome.chunks += [rest] if (rest := call.drain()) else []
        return call.finish()
