"""A ledger of each kind with a clock that tests move, and short ways to say what a guard would."""

import itertools
import threading
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tailstop.config.file import ConfigFile, parse
from tailstop.core.events import Step, ToolCall
from tailstop.core.tokens import SHARED
from tailstop.ledger import Admit, Admitted, CallCost, Ceilings, GetRuns, Ledger, Publish, RunInfo, Settle, Tick, serve
from tailstop.ledger.client import open_database
from tailstop.ledger.engine import Engine
from tailstop.ledger.remote import Remote

RATE = 10_000  # nanodollars an output token, so that a dollar buys 100,000

numbers = itertools.count(1)


def usd(dollars):
    return round(dollars * 1e9)


def run(id="run", task="task", *, session=None, labels=None, parent_id=None, **ceilings):
    return RunInfo(id, task, session, labels or {}, Ceilings(**ceilings), parent_id)


def fixed(dollars, tokens=0):
    """A call whose whole cost shows in its request."""
    return CallCost(tokens, usd(dollars))


def writing(limit=None, most=128_000, input_usd=0.0, **more):
    return CallCost(0, usd(input_usd), RATE, limit, most, **more)


def step(dollars=0.0, tokens=0, **more):
    more = {"reply": next(numbers), "tools_asked": 1, **more}
    return Step(0, more.pop("end_ns", 0), cost_nanos=usd(dollars), tokens=tokens, **more)


def tool_call(tool="search", **more):
    return ToolCall(
        0, more.pop("end_ns", 0), tool=tool, **{"arguments": next(numbers), "result": next(numbers), **more}
    )


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        request = self.rfile.read(int(self.headers["Content-Length"]))
        body = b"" if self.server.down else serve(self.server.ledger, request, self.server.caller)
        self.send_response(503 if self.server.down else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class World:
    def __init__(self, folder, address=None, remote=False):
        self.folder, self.address, self.server, self.opened = folder, address, None, []
        self.set_time("2027-03-10T12:00:00Z")
        if remote:
            served = self.process(collector=True)
            self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
            self.server.ledger, self.server.caller, self.server.down = served, SHARED["admin"], False
            threading.Thread(target=self.server.serve_forever, args=(0.005,), daemon=True).start()
        self.ledger = self.process()

    def process(self, own_config=None, collector=False):
        """The ledger as another process would open it."""
        file = None
        if own_config is not None:
            (path := self.folder / f"own{next(numbers)}.yaml").write_text(own_config)
            file = ConfigFile(path)
        if self.server:
            backend = Remote(f"http://127.0.0.1:{self.server.server_port}", file)
        else:
            backend = Engine(open_database(self.address), file, collector, lambda: self.now_ns)
        self.opened.append(Ledger(backend, file))
        return self.opened[-1]

    def close(self):
        for ledger in reversed(self.opened):
            ledger.close()
        if self.server:
            self.server.shutdown()
            self.server.server_close()

    def set_time(self, text):
        self.now_ns = int(datetime.fromisoformat(text).timestamp()) * 10**9

    def pass_time(self, seconds):
        self.now_ns += round(seconds * 1e9)
        self.do(Tick())

    def do(self, operation):
        return self.ledger.do(operation)

    def configure(self, text, **more):
        self.do(Publish(parse(text), **more))

    def admit(self, info, cost=None, call_id=None, **more):
        return self.do(Admit(info, call_id or f"call{next(numbers)}", cost or CallCost(), **more))

    def call(self, info, dollars=0.0, tokens=0, *, event=None, outcome="reported", ledger=None, **more):
        """Admits a call and, if it may go, settles it at once. Gives the answer to the first."""
        ledger, call_id = ledger or self.ledger, f"call{next(numbers)}"
        answer = ledger.do(Admit(info, call_id, fixed(dollars, tokens), **more))
        if isinstance(answer, Admitted):
            event = event or (
                tool_call(more["tool"], cost_nanos=usd(dollars)) if "tool" in more else step(dollars, tokens)
            )
            self.settled = ledger.do(Settle(info.id, call_id, event, outcome))
        return answer

    def calls_that_pass(self, times, *arguments, **more):
        return sum(isinstance(self.call(*arguments, **more), Admitted) for _ in range(times))

    def die_holding(self, info, cost, call_id):
        doomed = self.process()
        assert isinstance(doomed.do(Admit(info, call_id, cost)), Admitted)
        doomed.close()

    def state(self, run_id="run"):
        return self.do(GetRuns([run_id])).get(run_id)
