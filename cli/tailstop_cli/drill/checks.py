"""The drill, and what must be true after it."""

import sys
import threading
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import psutil

from tailstop.core.budgets import Ceilings
from tailstop.core.format import plural
from tailstop.core.webhooks import DRILL_LABEL
from tailstop.ledger import Check, Deliveries, GetRuns, Kill, RunInfo
from tailstop.sdk.runtime import Runtime
from tailstop_cli.drill import ALLOWED_STEPS, HANGING, LONGEST_SECONDS, RETRYING, agent
from tailstop_cli.scripted_provider import Message, ScriptedProvider
from tailstop_cli.supervisor.supervising import KILLED_STATUS, Supervisor
from tailstop_cli.supervisor.tree import is_alive

WEBHOOK_SECONDS = 10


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
        with ScriptedProvider(self._reply) as provider:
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

    def _reply(self, request: dict[str, Any]) -> Message:
        role, pid = request["user"].split()
        self._calls += 1
        self._workers.add(psutil.Process(int(pid)))
        if self._calls > 3 * ALLOWED_STEPS:  # nothing is stopping it, so the other checks need a kill by hand
            self._ledger.do(Kill(self._run.id, reason="the drill's allowance did not hold"))
        if role == HANGING:
            self._hanging.set()
        {HANGING: self._over, RETRYING: self._hanging}[role].wait(LONGEST_SECONDS)
        return {"content": f"{self._calls} is not the largest."}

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
