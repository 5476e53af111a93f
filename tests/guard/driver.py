"""The least that drives a guard: a real ledger, real HTTP, and the spans in a list."""

import io
import json
from dataclasses import dataclass, field

import urllib3

from tailstop.config.file import ConfigFile
from tailstop.core.refusal import Refusal
from tailstop.guard.guard import Guard
from tailstop.guard.model_call import begin_call
from tailstop.guard.scope import Scope
from tailstop.guard.tool_call import GuardedTool
from tailstop.ledger import Ceilings, GetRuns, RunInfo, open_ledger
from tailstop.providers.errors import ErrorReply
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
    error_reply: ErrorReply | None = None  # what the application got in place of a response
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
        self.ledger, self._guards = None, []
        self.restart()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._close()
        self.http.clear()

    def _close(self):
        while self._guards:
            self._guards.pop().close()
        self.ledger.close()

    def configure(self, text):
        (self.home / "tailstop.yaml").write_text(text)
        self.restart()

    def restart(self):
        """As a new process would be: nothing is left but the ledger."""
        if self.ledger:
            self._close()
        self.config_file = ConfigFile()
        self.ledger = open_ledger(self.config_file)
        self.guard = self.another_guard(self.name)

    def another_guard(self, name):
        self._guards.append(Guard(self.ledger, self.config_file, self.spans.append, name, proxy=name != "sdk"))
        return self._guards[-1]

    def do(self, flow):
        return self.guard.driver.run(flow)

    def tool(self, name, arguments, scope=None, guard=None):
        return GuardedTool(guard or self.guard, name, arguments, scope or in_run())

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

    def send(self, path, body, scope=None, method="POST", headers=None, api="", timeout=30, answer=None, **reading):
        """`answer` stands in for the network: it gets the guard's edits, and gives a response."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        url, headers, outcome = path if "://" in path else self.provider.url + path, headers or {}, Outcome()

        def request(edits, seconds):
            options = {"headers": headers | edits.headers, "timeout": min(timeout, seconds or timeout)}
            return self.http.request(method, edits.url(url), edits.body or data, preload_content=False, **options)

        def on_refusal(refusal):
            outcome.refusal = refusal

        call = begin_call(self.guard, method, url, headers, data, scope or in_run(), api=api, on_refusal=on_refusal)
        if call is None:
            response = self.http.request(method, url, body=data)
            return Outcome(status=response.status, chunks=[response.data])
        try:
            transport = Transport((lambda edits, _: answer(edits)) if answer else request, outcome)
            _read(self.do(call.run(transport)), outcome, **reading)
        except urllib3.exceptions.HTTPError as error:
            outcome.error = error
        outcome.run_id = call.scope.run.id
        return outcome


def canned(body, status=200, headers=None):
    headers = {"content-type": "application/json"} if headers is None else headers
    return urllib3.HTTPResponse(io.BytesIO(body), headers, status, preload_content=False)


class NeverSent(urllib3.exceptions.HTTPError):
    pass


def _read(body, outcome, on_chunk=lambda outcome: False):
    """`on_chunk` returns True to leave."""
    for chunk in [body] if isinstance(body, bytes) else body:
        outcome.chunks += [chunk] if chunk else []
        if on_chunk(outcome):
            break
    if not isinstance(body, bytes):
        body.close()


class Transport:
    """The application gets the reply's body alone. The rest goes into the outcome."""

    def __init__(self, send, outcome):
        self.send, self._outcome = send, outcome

    def never_sent(self, error):
        return isinstance(error, NeverSent)

    def head(self, response):
        self._outcome.status = response.status
        return response.status, response.headers, False

    def chunks(self, response):
        return response.stream(decode_content=False)

    def closer(self, response):
        return response.close

    def hang_up(self, response):
        return response.shutdown

    def with_body(self, response, body, altered):
        return body

    def refuse(self, error):
        self._outcome.error_reply = error
        return b""

    def broken(self, reason):
        return urllib3.exceptions.ProtocolError(reason)
