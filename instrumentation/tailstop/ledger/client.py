"""A process's handle on its ledger, whether that is a file, PostgreSQL or a collector.

`Ledger.do` hands an operation to the backend. A background thread renews the holds of calls in flight, and checks
deadlines. A guard's operations go through the `Link`, and still get an answer when the ledger cannot be reached.
"""

import os
import random
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from msgspec import structs

from tailstop import process
from tailstop.config.file import ConfigFile
from tailstop.core.accounts import Agent, RunInfo
from tailstop.core.config import Config
from tailstop.core.lru import LruCache
from tailstop.core.pauses import Pause
from tailstop.core.refusal import Refusal
from tailstop.core.tokens import Forbidden, Token
from tailstop.deadline import Deadline
from tailstop.errors import TailstopError, log
from tailstop.home import private_folder, remote_url
from tailstop.ledger import remote
from tailstop.ledger.calls import Admit, Settle
from tailstop.ledger.database import Database
from tailstop.ledger.engine import Engine
from tailstop.ledger.errors import UNAVAILABLE, LedgerUnreachable, TokenRefused, WouldBlock
from tailstop.ledger.holds import Renew
from tailstop.ledger.journal import FollowThread
from tailstop.ledger.kills import Kill, Resume
from tailstop.ledger.link import Link
from tailstop.ledger.maintenance import Erase, ForGuards, Tick
from tailstop.ledger.memory import Recall, Recalled
from tailstop.ledger.outage import Outage
from tailstop.ledger.pauses import EndPause, StartPause
from tailstop.ledger.records import Admitted, Rejected, RunStatus, Wait
from tailstop.ledger.runs import Check, End, Observe, Start
from tailstop.ledger.sqlite import SqliteFile, refuse_network_disk
from tailstop.ledger.tokens import FindToken, Own
from tailstop.ledger.tool_records import Claim, Finish, Ruling
from tailstop.ledger.transaction import Operation, Result

FILE_NAME = "ledger.sqlite"
REMEMBERED_NAMES = 20_000
RENEW_SECONDS = 5
LONGEST_CALL_SECONDS = 3600  # a hold that is never settled is renewed this long
LONGEST_WAIT_SECONDS = 900  # the hold in the way may be the waiting caller's own open stream
LONGEST_POLL_SECONDS = 0.5
RESTART_SECONDS = 30.0  # that a call under a ceiling waits for the ledger to come back
PROBE_SECONDS = 0.25  # between the background thread's tries in an outage
TICK_SENDING_SECONDS = 2.0  # the rest of a long backlog waits for the next tick
EXIT_SECONDS = 0.3  # that a collector or a webhook which does not answer may hold up an exit


class Ledger:
    def __init__(self, backend: Engine | remote.Remote, config_file: ConfigFile | None = None) -> None:
        self.local = backend.local
        self.link = Link(backend, config_file)
        self._outage, self._backlog = self.link.outage, self.link.backlog
        self._remembered = self._outage.remembered
        self._owned: LruCache[tuple[str, ...], dict[str, str]] = LruCache(REMEMBERED_NAMES)
        self._forget_calls()
        process.after_fork(self._forget_calls)
        process.at_exit(process.ExitStage.FLUSH_LEDGER, self._flush_at_exit)

    @property
    def backend(self) -> Engine | remote.Remote:
        return self.link.backend

    def do(self, operation: Operation[Result]) -> Result:
        handle = _HANDLERS.get(type(operation))
        result: Result = handle(self, operation, True) if handle else self.backend.apply(operation)
        return result

    def do_nowait(self, operation: Operation[Result]) -> Result:
        """`do` for an event loop. Raises WouldBlock rather than wait for the disk, the network or a lock held long."""
        handle = _HANDLERS.get(type(operation))
        result: Result = handle(self, operation, False) if handle else self.backend.apply(operation, wait=False)
        return result

    def refusal_unchecked(self, run: RunInfo, agents: Sequence[Agent]) -> Refusal | None:
        """For a call that a fault of ours kept from the ledger: refused if it is killed, is paused or has a ceiling."""
        if (known := self._kill_of(run) or self._outage.pause_of(run)) or not self._outage.needs_ledger(run, agents):
            return known
        return Refusal(run.id, "fault", "Tailstop could not check this call against its ceiling; its log has the cause")

    def deliver(self) -> None:
        """Starts on the webhooks that are due, and returns at once."""
        self.backend.deliver()

    def flush(self, seconds: float = 2.0) -> None:
        """Sends what an outage held back, and waits for the webhooks under way."""
        if self._backlog.waiting:
            with suppress(RuntimeError):  # some Pythons start no thread while they exit
                sender = threading.Thread(target=self.link.try_backlog, name="tailstop-ledger-flush", daemon=True)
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
        run, needed = admit.run, self._outage.needs_ledger(admit.run, admit.agents)
        try:
            answer: Admitted | Wait | Rejected = self._apply(admit, wait, needed)
            if not isinstance(answer, Wait):
                self._remembered.note(run.id, answer.refusal if isinstance(answer, Rejected) else None)
            if isinstance(answer, Rejected) and answer.refusal.kind == "pause":
                self._outage.runs.put(run.id, run)
                if not self._outage.pause_of(run):
                    self._for_guards(ForGuards(), wait)
        except UNAVAILABLE as error:
            answer = self._admit_in_outage(admit, error, waited)
        except Forbidden as error:
            answer = Rejected(_refusal_of(run.id, error))
        self._start_thread()
        if isinstance(answer, Wait):
            self._waiting[admit.call_id] = now - waited
            pause = min(waited / 4, LONGEST_POLL_SECONDS) * random.uniform(0.5, 1)
            return Wait(max(answer.seconds, pause), answer.reason)
        self._waiting.pop(admit.call_id, None)
        if isinstance(answer, Admitted):
            self._calls[admit.call_id] = (answer.took_over or admit.run).id, now
            if answer.capped:
                self._outage.note_ceiling(admit.run)
        return answer

    def _admit_in_outage(self, admit: Admit, error: TailstopError, waited: float) -> Admitted | Wait | Rejected:
        run = admit.run
        if isinstance(error, TokenRefused):
            return Rejected(_refusal_of(run.id, error))
        with suppress(WouldBlock, TailstopError):  # a file that another process has locked can still be read
            status = self.backend.apply(Check(run.id, under_way=True), wait=False)
            self._remembered.note(run.id, status.refusal or self._kill_of(run))
            if settings := self.backend.apply(ForGuards(self._remembered.digest), wait=False):
                self._remembered.keep_settings(settings)
        if known := self._kill_of(run) or self._outage.pause_of(run):
            return Rejected(known)
        if self._outage.needs_ledger(run, admit.agents):
            waited = min(waited, time.monotonic() - (self._outage.failing_since or 0))
            if admit.patient and isinstance(error, LedgerUnreachable) and waited < RESTART_SECONDS:
                return Wait(0.1, str(error))
            return Rejected(Refusal(run.id, "ledger-unreachable", f"the run's ceiling cannot be checked: {error}"))
        answer = self._outage.stand_in(admit)
        if isinstance(answer, Admitted):
            self._unheld[admit.call_id] = admit
        elif isinstance(answer, Rejected):
            self._pass_on_kill(answer.refusal)
        return answer

    def _kill_of(self, run: RunInfo) -> Refusal | None:
        return self._outage.kill_of(run.id, run.parent_id)

    def _pass_on_kill(self, refusal: Refusal | None) -> None:
        """The stand-in's kill is for good, so the ledger must hear of it."""
        if refusal and refusal.killed and not self._outage.kill_of(refusal.run_id):
            self._remembered.note(refusal.run_id, refusal)
            kill = Kill(refusal.run_id, rule=refusal.rule, reason=refusal.reason, step=refusal.step)
            self._backlog.add(structs.replace(kill, ceiling=refusal.ceiling))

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
        return answer or self._status_in_outage(settle, settle.run_id)

    def _enter(self, operation: Start | Observe, wait: bool) -> RunStatus:
        run = self._outage.runs.put(operation.run.id, operation.run)
        self._start_thread()
        answer = self._status(operation, run.id, wait)
        if answer is None:
            if not (self._outage.needs_ledger(run) or self._kill_of(run)):
                return self._status_in_outage(operation, run.id)
            answer = RunStatus(self._kill_of(run), run.ceilings.max_seconds, capped=self._outage.needs_ledger(run))
        elif isinstance(operation, Start) and not answer.refusal:
            self._remembered.forget_kill(run.id)  # another process on this home may have left one, since resumed
        if answer.capped:
            self._outage.note_ceiling(run)
        if isinstance(operation, Start) and answer.seconds_left is not None and not answer.refusal:
            self._deadlines[run.id] = time.monotonic() + answer.seconds_left
        return answer

    def _end(self, end: End, wait: bool) -> RunStatus:
        answer = self._status(end, end.run_id, wait)
        self._deadlines.pop(end.run_id, None)
        return answer or self._status_in_outage(end, end.run_id)

    def _finish(self, finish: Finish, wait: bool) -> RunStatus:
        return self._status(finish, finish.run_id, wait) or RunStatus(self._outage.kill_of(finish.run_id))

    def _check(self, check: Check, wait: bool) -> RunStatus:
        if status := self._status(check, check.run_id, wait):
            return status
        status = self._status_in_outage(check, check.run_id)
        if not (status.refusal or check.under_way) and (run := self._outage.runs.get(check.run_id)):
            status.refusal = self._outage.pause_of(run)
        return status

    def _recall(self, recall: Recall, wait: bool) -> Recalled | None:
        try:
            recalled: Recalled | None = self._apply(recall, wait, needed=False)
        except UNAVAILABLE:
            return self._outage.stand_in(recall)
        return recalled

    def _for_guards(self, _: ForGuards, wait: bool) -> Config | None:
        with suppress(*UNAVAILABLE):
            if settings := self._apply(ForGuards(self._remembered.digest), wait, needed=False):
                self._remembered.keep_settings(settings)
        return self._remembered.config

    def _pause(self, change: StartPause | EndPause, wait: bool) -> Pause:
        """The home remembers it at once, for a process that starts during an outage."""
        pause = self.backend.apply(change, wait=wait)
        self._for_guards(ForGuards(), wait)
        return pause

    def _claim(self, claim: Claim, wait: bool) -> Any:
        try:
            return self._apply(claim, wait, needed=bool(claim.rules.writes or claim.rules.approval))
        except Forbidden as error:
            return Ruling("stopped", _refusal_of(claim.run.id, error))

    def _find_token(self, find: FindToken, wait: bool) -> Token | None:
        """In an outage, the token is as this home last saw it."""
        try:
            token: Token | None = self._apply(find, wait, needed=False)
        except UNAVAILABLE:
            return self._remembered.token(find.digest)
        if token:
            self._remembered.keep_token(find.digest, token)
        return token

    def _own(self, own: Own, wait: bool) -> Any:
        """In an outage no name is known to be another's. The ledger then refuses what was held back for such a run."""
        key = own.owner, *own.names
        with suppress(*UNAVAILABLE):
            known = self._owned.get(key)
            return self._owned.put(key, self._apply(own, wait, needed=False)) if known is None else known
        return {}

    def _follow_thread(self, follow: FollowThread, wait: bool) -> Any:
        return self._apply(follow, wait, needed=self._outage.needs_ledger(follow.run))

    def _kill(self, kill: Kill, wait: bool) -> Refusal:
        refusal = self.backend.apply(kill, wait=wait)
        if refusal.enforced:
            self._remembered.note(kill.run_id, refusal)
        return refusal

    def _resume(self, resume: Resume, wait: bool) -> Any:
        state = self.backend.apply(resume, wait=wait)
        self._remembered.forget_kill(resume.run_id)
        return state

    def _tick(self, tick: Tick, wait: bool) -> None:
        """Through this a collector sends what ended processes left in its home."""
        self.backend.apply(tick, wait=wait)
        with suppress(LedgerUnreachable), Deadline(TICK_SENDING_SECONDS):
            self.link.send_all()

    def _erase(self, erase: Erase, wait: bool) -> int:
        """What waits in the home goes to the ledger first, or it would bring the runs back."""
        if not wait:
            raise WouldBlock
        self.link.send_all()
        for backlog in self.link.backlogs:
            backlog.erase_set_aside(lambda operation: erase.names(_run_of(operation)))
        return self.backend.apply(erase)

    def _status(self, operation: Operation[RunStatus], run_id: str, wait: bool) -> RunStatus | None:
        """None during an outage, and what writes is then sent later."""
        needed = not self._outage.is_on and self._outage.had_ceiling(run_id)
        try:
            answer: RunStatus = self._apply(operation, wait, needed)
        except (*UNAVAILABLE, KeyboardInterrupt) as error:
            if not operation.reads_only:
                self._backlog.add(operation)
                self._start_thread()
            if isinstance(error, KeyboardInterrupt):
                raise
            return None
        except Forbidden as error:
            return RunStatus(_refusal_of(run_id, error))
        self._remembered.note(run_id, answer.refusal)
        return answer

    def _status_in_outage(self, operation: Operation[RunStatus], run_id: str) -> RunStatus:
        status = self._outage.stand_in(operation)
        self._pass_on_kill(status.refusal)
        status.refusal = self._outage.kill_of(run_id) or status.refusal
        return status

    def _apply(self, operation: Operation[Any], wait: bool, needed: bool) -> Any:
        try:
            return self.link.apply(operation, wait, needed)
        except UNAVAILABLE:
            self._start_thread()
            raise

    def _start_thread(self) -> None:
        if self._unstarted.acquire(False):
            arguments = weakref.ref(self), self._closed, self._outage
            with suppress(RuntimeError):  # the interpreter is exiting
                threading.Thread(target=_run_in_background, args=arguments, name="tailstop-ledger", daemon=True).start()

    def _each_second(self) -> None:
        """With no collector, nobody else would expire holds, prune or retry webhooks."""
        if time.monotonic() >= self._renew_at:
            self._renew()
            self._renew_at = time.monotonic() + RENEW_SECONDS
        self.link.keep_up()
        for run_id, deadline in self._deadlines.copy().items():
            if time.monotonic() >= deadline:
                answer = self.backend.apply(Check(run_id, under_way=True))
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
    Recall: Ledger._recall,
    ForGuards: Ledger._for_guards,
    Claim: Ledger._claim,
    FindToken: Ledger._find_token,
    Own: Ledger._own,
    FollowThread: Ledger._follow_thread,
    Kill: Ledger._kill,
    Resume: Ledger._resume,
    StartPause: Ledger._pause,
    EndPause: Ledger._pause,
    Tick: Ledger._tick,
    Erase: Ledger._erase,
}


def _refusal_of(run_id: str, error: TailstopError) -> Refusal:
    return Refusal(run_id, "token", str(error))


def _run_of(operation: Operation[Any]) -> RunInfo:
    """As much of its run as an operation in the backlog tells."""
    described = getattr(operation, "unheld", None) or operation
    return getattr(described, "run", None) or RunInfo(getattr(operation, "run_id", ""), "")


def _run_in_background(reference: "weakref.ref[Ledger]", closed: threading.Event, outage: Outage) -> None:
    while not closed.wait(PROBE_SECONDS if outage.is_on else 1) and (ledger := reference()):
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
        refuse_network_disk(private_folder())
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
    ledger = Ledger(Engine(database, config_file, collector), config_file)
    if collector or config_file is None:
        database.transact(lambda _: None, writes=False)
    elif not database.local:
        ledger.link.try_first_contact()
    return ledger


def serve(ledger: Ledger, body: bytes, caller: Token) -> bytes:
    """A collector's answer to a remote process. Errors travel inside it."""
    assert isinstance(ledger.backend, Engine)
    return remote.answer(ledger.backend, body, caller)
