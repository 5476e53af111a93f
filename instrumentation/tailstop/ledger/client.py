"""A process's handle on its ledger, whether that is a file, PostgreSQL or a collector.

`Ledger.do` hands an operation to the backend. A background thread renews the holds of calls in flight, and checks
deadlines. When the ledger cannot be reached, a guard's operations still get an answer: `Outage` gives it from what
this process remembers, and what they would have written waits in the `Backlog`, ahead of any later operation.
"""

import os
import random
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec import structs

from tailstop import process
from tailstop.config.file import ConfigFile
from tailstop.core.accounts import RunInfo
from tailstop.core.budgets import NO_CEILINGS, limits_of
from tailstop.core.refusal import Refusal
from tailstop.errors import TailstopError, log
from tailstop.home import private_folder, remote_url
from tailstop.ledger import remote
from tailstop.ledger.backlog import Backlog
from tailstop.ledger.calls import Admit, Settle
from tailstop.ledger.database import Database
from tailstop.ledger.engine import Engine
from tailstop.ledger.errors import UNAVAILABLE, LedgerUnreachable, NotAllowed, WouldBlock
from tailstop.ledger.holds import Renew
from tailstop.ledger.maintenance import ForGuards, Tick
from tailstop.ledger.memory import Recall
from tailstop.ledger.records import Admitted, Rejected, RunStatus, Wait
from tailstop.ledger.runs import Check, End, Observe, Start
from tailstop.ledger.sqlite import SqliteFile
from tailstop.ledger.tool_records import Finish
from tailstop.ledger.transaction import Operation, Result

FILE_NAME = "ledger.sqlite"
RENEW_SECONDS = 5
LONGEST_CALL_SECONDS = 3600  # a hold that is never settled is renewed this long
LONGEST_WAIT_SECONDS = 900  # the hold in the way may be the waiting caller's own open stream
LONGEST_POLL_SECONDS = 0.5
RESTART_SECONDS = 30.0  # that a call under a ceiling waits for the ledger to come back
PROBE_SECONDS = 1.0  # between tries, for operations that can do without the ledger
REMEMBERED_RUNS = 4096
EXIT_SECONDS = 0.3  # that a collector or a webhook which does not answer may hold up an exit


class Outage:
    """Answers for a ledger that is away. It learns from earlier answers which runs are killed or have a ceiling."""

    def __init__(self, config_file: ConfigFile | None) -> None:
        self._config_file = config_file
        self._kills: OrderedDict[str, Refusal] = OrderedDict()
        self._capped: OrderedDict[str, None] = OrderedDict()  # run ids and tasks
        self.probe_at = 0.0  # until then, calls that can do without the ledger do not try it
        self._since = 0.0
        self._has_answered = False
        self._token_refused = False  # its token has never been accepted: a wrong setting, which no waiting mends

    def failed(self, error: TailstopError, retry_seconds: float) -> None:
        if not self.probe_at:
            log.warning("%s", error)
            self._since = time.monotonic()
        self.probe_at = time.monotonic() + retry_seconds
        if isinstance(error, NotAllowed) and not self._has_answered:
            self._token_refused = True

    def answered(self) -> None:
        self.probe_at, self._has_answered, self._token_refused = 0.0, True, False

    def note(self, run_id: str, refusal: Refusal | None) -> None:
        if refusal and refusal.killed:
            self._kills[run_id] = refusal
            if len(self._kills) > REMEMBERED_RUNS:
                self._kills.popitem(last=False)
        elif self._kills:
            self._kills.pop(run_id, None)

    def note_ceiling(self, run: RunInfo) -> None:
        """A ceiling that the run did not bring along is a budget, which its task's next run will have too."""
        self._capped[run.id if run.ceilings != NO_CEILINGS or run.parent_id else run.task] = None
        if len(self._capped) > REMEMBERED_RUNS:
            self._capped.popitem(last=False)

    def kill_of(self, run_id: str) -> Refusal | None:
        return self._kills.get(run_id)

    def capped(self, run: RunInfo) -> bool:
        if run.ceilings != NO_CEILINGS or any(key in self._capped for key in (run.id, run.task, run.parent_id)):
            return True
        if not self._config_file:
            return False
        own = self._config_file.current()
        chosen = (budget for budget in own.budgets if budget.selects(run.task, run.labels))
        return own.require_ceiling or any(limits_of(budget)[0].caps for budget in chosen)

    def needs_ledger(self, admit: Admit) -> bool:
        if self._token_refused or self.capped(admit.run):
            return True
        return any(agent.ceilings != NO_CEILINGS for agent in admit.agents)

    def admit(self, admit: Admit, error: TailstopError, waited: float) -> Admitted | Wait | Rejected:
        if kill := self.kill_of(admit.run.id):
            return Rejected(kill)
        if not self.needs_ledger(admit):
            return Admitted()
        waited = min(waited, time.monotonic() - self._since)
        if admit.patient and isinstance(error, LedgerUnreachable) and waited < RESTART_SECONDS:
            return Wait(0.1, str(error))
        return Rejected(Refusal(admit.run.id, "ledger-unreachable", f"the run's ceiling cannot be checked: {error}"))


class Ledger:
    def __init__(self, backend: Engine | remote.Remote, config_file: ConfigFile | None = None) -> None:
        self.backend, self.local = backend, backend.local
        self._outage = Outage(config_file)
        self._backlog = Backlog(backend.address, remote.OwnLimits(config_file).encoded)
        self._forget_calls()
        process.after_fork(self._forget_calls)
        process.at_exit(process.ExitStage.FLUSH_LEDGER, self._flush_at_exit)

    def do(self, operation: Operation[Result]) -> Result:
        handle = _HANDLERS.get(type(operation))
        result: Result = handle(self, operation, True) if handle else self.backend.apply(operation)
        return result

    def do_nowait(self, operation: Operation[Result]) -> Result:
        """`do` for an event loop. Raises WouldBlock rather than wait for the disk, the network or a lock held long."""
        handle = _HANDLERS.get(type(operation))
        result: Result = handle(self, operation, False) if handle else self.backend.apply(operation, wait=False)
        return result

    def deliver(self) -> None:
        """Starts on the webhooks that are due, and returns at once."""
        self.backend.deliver()

    def flush(self, seconds: float = 2.0) -> None:
        """Sends what an outage held back, and waits for the webhooks under way."""
        if self._backlog.waiting:
            with suppress(RuntimeError):  # some Pythons start no thread while they exit
                sender = threading.Thread(target=self._try_backlog, name="tailstop-ledger-flush", daemon=True)
                sender.start()
                sender.join(max(seconds, EXIT_SECONDS))
            self._backlog.warn_of_unsent()
        self.backend.flush(seconds)

    def close(self) -> None:
        process.forget(self)
        self._closed.set()
        self.flush(0)
        self._backlog.close()
        self.backend.close()

    def _flush_at_exit(self) -> None:
        self.flush(EXIT_SECONDS)

    def _forget_calls(self) -> None:
        self._calls: dict[str, tuple[str, float]] = {}  # those in flight, each with its run and when it began
        self._waiting: dict[str, float] = {}  # calls that were told to wait, and since when
        self._deadlines: dict[str, float] = {}  # of the runs that this process has started
        self._unheld: dict[str, Admit] = {}  # calls that went ahead in an outage, with no hold
        self._renew_at = time.monotonic() + RENEW_SECONDS
        self._closed = threading.Event()
        self._unstarted = threading.Lock()  # taken by whoever starts the background thread

    def _admit(self, admit: Admit, wait: bool) -> Admitted | Wait | Rejected:
        now = time.monotonic()
        waited = now - self._waiting.get(admit.call_id, now)
        if waited > LONGEST_WAIT_SECONDS:
            admit = structs.replace(admit, patient=False)
        try:
            answer: Admitted | Wait | Rejected = self._apply(
                admit, wait, optional=self._outage.probe_at > now and not self._outage.needs_ledger(admit)
            )
        except UNAVAILABLE as error:
            answer = self._outage.admit(admit, error, waited)
            if isinstance(answer, Admitted):
                self._unheld[admit.call_id] = admit
        self._start_thread()
        if isinstance(answer, Wait):
            self._waiting[admit.call_id] = now - waited
            pause = min(waited / 4, LONGEST_POLL_SECONDS) * random.uniform(0.5, 1)
            return Wait(max(answer.seconds, pause), answer.reason)
        self._waiting.pop(admit.call_id, None)
        self._outage.note(admit.run.id, answer.refusal if isinstance(answer, Rejected) else None)
        if isinstance(answer, Admitted):
            self._calls[admit.call_id] = (answer.took_over or admit.run).id, now
            if answer.capped:
                self._outage.note_ceiling(admit.run)
        return answer

    def _settle(self, settle: Settle, wait: bool) -> RunStatus:
        if self._unheld and (admit := self._unheld.get(settle.call_id)):
            settle = structs.replace(settle, unheld=admit)
        call = self._calls.pop(settle.call_id, None)
        try:
            answer = self._status(settle, settle.run_id, wait)
        except WouldBlock:
            if call:
                self._calls[settle.call_id] = call
            raise
        self._unheld.pop(settle.call_id, None)
        return answer or RunStatus(self._outage.kill_of(settle.run_id))

    def _enter(self, operation: Start | Observe, wait: bool) -> RunStatus:
        run = operation.run
        self._start_thread()
        answer = self._status(operation, run.id, wait)
        if answer is None:
            return RunStatus(self._outage.kill_of(run.id), run.ceilings.max_seconds, capped=self._outage.capped(run))
        if answer.capped:
            self._outage.note_ceiling(run)
        if isinstance(operation, Start) and answer.seconds_left is not None and not answer.refusal:
            self._deadlines[run.id] = time.monotonic() + answer.seconds_left
        return answer

    def _end(self, end: End, wait: bool) -> RunStatus:
        answer = self._status(end, end.run_id, wait)
        self._deadlines.pop(end.run_id, None)
        return answer or RunStatus(self._outage.kill_of(end.run_id))

    def _finish(self, finish: Finish, wait: bool) -> RunStatus:
        return self._status(finish, finish.run_id, wait) or RunStatus(self._outage.kill_of(finish.run_id))

    def _check(self, check: Check, wait: bool) -> RunStatus:
        return self._status(check, check.run_id, wait) or RunStatus(self._outage.kill_of(check.run_id))

    def _look_up(self, operation: Recall | ForGuards, wait: bool) -> Any:
        try:
            return self._apply(operation, wait, optional=self._outage.probe_at > time.monotonic())
        except UNAVAILABLE:
            return None

    def _status(self, operation: Operation[RunStatus], run_id: str, wait: bool) -> RunStatus | None:
        """None during an outage, and what writes is then sent later."""
        try:
            answer: RunStatus = self._apply(operation, wait, optional=self._outage.probe_at > time.monotonic())
        except UNAVAILABLE:
            if not operation.reads_only:
                self._backlog.add(operation)
                self._start_thread()
            return None
        self._outage.note(run_id, answer.refusal)
        return answer

    def _apply(self, operation: Operation[Any], wait: bool, optional: bool) -> Any:
        """`optional`: the ledger failed a moment ago and this can do without it, so it waits for no timeout."""
        if optional:
            raise LedgerUnreachable("the ledger did not answer a moment ago")
        try:
            if self._backlog.waiting or self._backlog.has_orphans:
                if not wait:
                    raise WouldBlock
                self._send_backlog()
            result = self.backend.apply(operation, wait=wait)
        except UNAVAILABLE as error:
            self._outage.failed(error, retry_seconds=0 if self.local else PROBE_SECONDS)
            raise
        self._outage.answered()
        return result

    def _send_backlog(self) -> None:
        if self._backlog.has_orphans:
            self._backlog.send_orphans(self.backend.apply)
        if self._backlog.waiting:
            self._backlog.send(self.backend.apply)

    def _try_backlog(self) -> None:
        with suppress(*UNAVAILABLE):
            self._backlog.send(self.backend.apply)

    def _start_thread(self) -> None:
        if self._unstarted.acquire(False):
            threading.Thread(
                target=_run_in_background, args=(weakref.ref(self), self._closed), name="tailstop-ledger", daemon=True
            ).start()

    def _each_second(self) -> None:
        """With no collector, nobody else would expire holds, prune or retry webhooks."""
        self._backlog.send_orphans(self.backend.apply)
        self._send_backlog()
        if time.monotonic() >= self._renew_at:
            self._renew()
            self._renew_at = time.monotonic() + RENEW_SECONDS
        for run_id, deadline in self._deadlines.copy().items():
            if time.monotonic() >= deadline:
                answer = self.backend.apply(Check(run_id))
                if self._deadlines.pop(run_id, None) and answer.seconds_left and not answer.refusal:
                    self._deadlines[run_id] = time.monotonic() + answer.seconds_left
        if isinstance(self.backend, Engine):
            self.backend.apply(Tick())
            self.backend.deliver()

    def _renew(self) -> None:
        now = time.monotonic()
        by_run: dict[str, list[str]] = {}
        for call_id, (run_id, began) in self._calls.copy().items():
            if now - began > LONGEST_CALL_SECONDS:
                self._calls.pop(call_id, None)
                self._unheld.pop(call_id, None)
            elif now - began > 1:
                by_run.setdefault(run_id, []).append(call_id)
        for call_id, began in self._waiting.copy().items():
            if now - began > LONGEST_CALL_SECONDS:
                self._waiting.pop(call_id, None)
        for run_id, call_ids in by_run.items():
            self.backend.apply(Renew(run_id, call_ids))


_HANDLERS: dict[type, Callable[[Ledger, Any, bool], Any]] = {
    Admit: Ledger._admit,
    Settle: Ledger._settle,
    Start: Ledger._enter,
    Observe: Ledger._enter,
    End: Ledger._end,
    Check: Ledger._check,
    Finish: Ledger._finish,
    Recall: Ledger._look_up,
    ForGuards: Ledger._look_up,
}


def _run_in_background(reference: "weakref.ref[Ledger]", closed: threading.Event) -> None:
    while not closed.wait(1) and (ledger := reference()):
        try:
            ledger._each_second()
        except TailstopError as error:
            log.debug("%s", error)
        except Exception:
            log.exception("Tailstop failed while keeping its ledger")
        del ledger


def open_database(address: str | None = None) -> Database:
    """PostgreSQL at this address, else the file in the home."""
    if not address:
        return SqliteFile(private_folder() / FILE_NAME)
    if not address.startswith(("postgresql://", "postgres://")):
        raise TailstopError("TAILSTOP_LEDGER must start with postgresql://")
    try:
        from tailstop.ledger.postgres import Postgres
    except ImportError as error:
        raise TailstopError("a PostgreSQL ledger needs Tailstop's `fleet` extra: pip install '.[fleet]'") from error
    return Postgres(address)


def open_ledger(config_file: ConfigFile | None = None, *, collector: bool = False) -> Ledger:
    """Configuration chooses it, never what happens to be reachable."""
    if not collector and (url := remote_url()):
        return Ledger(remote.Remote(url, config_file), config_file)
    database = open_database(os.environ.get("TAILSTOP_LEDGER", "").strip())
    return Ledger(Engine(database, config_file, collector), config_file)


def serve(ledger: Ledger, body: bytes, admin: bool) -> bytes:
    """A collector's answer to a remote process. Errors travel inside it."""
    assert isinstance(ledger.backend, Engine)
    return remote.answer(ledger.backend, body, admin)
