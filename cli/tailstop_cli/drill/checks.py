"""The drill, and what must be true after it."""

import contextlib
import os
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

import psutil
from standardwebhooks import Webhook, WebhookVerificationError

from tailstop.config.file import ConfigFile, merged
from tailstop.core.budgets import Ceilings
from tailstop.core.format import plural
from tailstop.core.webhooks import DRILL_LABEL
from tailstop.ledger import Check, Deliveries, GetRuns, Kill, RunInfo
from tailstop.sdk.runtime import Runtime
from tailstop.testing import ScriptedModel
from tailstop.webhooks import new_secret
from tailstop_cli.drill import ALLOWED_STEPS, HANGING, LONGEST_SECONDS, RETRYING, agent
from tailstop_cli.supervisor.supervising import KILLED_STATUS, Supervisor
from tailstop_cli.supervisor.tree import is_alive

WEBHOOK_SECONDS = 10
SECRET_VARIABLE = "TAILSTOP_DRILL_SECRET"


@dataclass
class Finding:
    check: str
    passed: bool
    detail: str


class Drill:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._ledger = runtime, runtime.ledger
        ceilings = Ceilings(max_usd=0.01, max_steps=ALLOWED_STEPS, max_seconds=LONGEST_SECONDS)
        self._run = RunInfo(f"drill-{uuid.uuid4().hex[:12]}", "drill", labels={DRILL_LABEL: "true"}, ceilings=ceilings)
        self._calls = 0
        self._workers: set[psutil.Process] = set()
        self._hanging, self._over = threading.Event(), threading.Event()

    def findings(self) -> Iterator[Finding]:
        with ScriptedModel(self._reply) as provider:
            command = [sys.executable, "-P", "-m", agent.__name__, provider.base_url]
            try:
                status = self._supervise(command)
                yield self._retries_stop(status)
                yield self._workers_end()
                yield self._holds_settle()
                yield self._restart_is_refused(command)
                yield self._webhook_arrives()
            finally:
                self._over.set()
                for worker in filter(is_alive, self._workers):
                    worker.kill()

    def _supervise(self, command: list[str]) -> int:
        supervisor = Supervisor(self._runtime, say=lambda _: None, ctrl_c_ends=True)
        status = supervisor.run(command, self._run)
        if supervisor.asked_to_end:  # the checks would judge the signal, and not the breaker
            raise KeyboardInterrupt
        return status

    def _reply(self, request: dict[str, Any]) -> str:
        role, pid = request["user"].split()
        self._calls += 1
        self._workers.add(psutil.Process(int(pid)))
        if self._calls > 3 * ALLOWED_STEPS:  # nothing is stopping it, so the other checks need a kill by hand
            self._ledger.do(Kill(self._run.id, reason="the drill's allowance did not hold"))
        if role == HANGING:
            self._hanging.set()
        {HANGING: self._over, RETRYING: self._hanging}[role].wait(LONGEST_SECONDS)
        return f"{self._calls} is not the largest."

    def _retries_stop(self, status: int) -> Finding:
        passed = 0 < self._calls <= ALLOWED_STEPS and status == KILLED_STATUS
        detail = f"the provider got {plural(self._calls, 'call')} of {ALLOWED_STEPS} allowed; exit status {status}"
        return Finding("retries stop", passed, detail)

    def _workers_end(self) -> Finding:
        living = sum(map(is_alive, self._workers))
        detail = f"{living} of {plural(len(self._workers), 'worker')} still running"
        return Finding("workers end", bool(self._workers) and not living, detail)

    def _holds_settle(self) -> Finding:
        state = self._ledger.do(GetRuns([self._run.id]))[self._run.id]
        detail = f"{plural(state.open_calls, 'hold')} left; {state.spent.steps} of {self._calls} calls charged"
        return Finding("holds settle", not state.open_calls and state.spent.steps == self._calls, detail)

    def _restart_is_refused(self, command: list[str]) -> Finding:
        before = self._calls
        status = self._supervise(command)
        passed = (
            status == KILLED_STATUS and self._calls == before and bool(self._ledger.do(Check(self._run.id)).refusal)
        )
        detail = f"{plural(self._calls - before, 'new call')}; exit status {status}"
        return Finding("a restart does not revive the run", passed, detail)

    def _webhook_arrives(self) -> Finding:
        give_up = time.monotonic() + WEBHOOK_SECONDS
        while True:
            deliveries = self._ledger.do(Deliveries(1000))
            ours = [found for found in deliveries if (found.run_id, found.type) == (self._run.id, "run.killed")]
            if all(found.state == "delivered" or found.attempts > 1 for found in ours) or time.monotonic() > give_up:
                break
            time.sleep(0.1)
        outcomes = [f"{found.webhook}: {found.error or found.state}" for found in ours]
        passed = bool(ours) and all(found.state == "delivered" for found in ours)
        return Finding("the webhook arrives", passed, "; ".join(outcomes) or "no webhook takes run.killed")


class _WebhookHandler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        try:
            marked = Webhook(os.environ[SECRET_VARIABLE]).verify(body, dict(self.headers))["data"]["drill"]
        except WebhookVerificationError:
            marked = False
        self.send_response(204 if marked else 400)
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


@contextlib.contextmanager
def own_receiver(config_file: ConfigFile) -> Iterator[None]:
    """Gives a set-up with no webhook a temporary one, so that signing and delivery are still tried.

    Inside the block, this process and its children read a copy of the configuration that names it.
    """
    with HTTPServer(("127.0.0.1", 0), _WebhookHandler) as server, tempfile.TemporaryDirectory() as folder:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        webhook = {"name": "the drill's own receiver", "url": url, "secret_env": SECRET_VARIABLE}
        copy = Path(folder, "tailstop.yaml")
        copy.write_text(merged(config_file.read()[0], "webhooks", [webhook]), encoding="utf-8")
        os.environ.update({"TAILSTOP_CONFIG": str(copy), SECRET_VARIABLE: new_secret()})
        try:
            yield
        finally:
            server.shutdown()
