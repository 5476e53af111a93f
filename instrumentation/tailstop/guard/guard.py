"""What all calls through one guard share: the ledger, the configuration, and what it remembers of their runs.

The SDK, the gateway and the MCP proxy each have one. `model_call.py` and `tool_call.py` take a call through it.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Literal

from msgspec import msgpack, structs

from tailstop import ledger, process
from tailstop.config.file import ConfigFile
from tailstop.core.config import Config
from tailstop.core.events import Mark
from tailstop.core.fingerprints import of_error
from tailstop.core.identity import Naming
from tailstop.core.lru import LruCache
from tailstop.core.policies import Policy, policy_for
from tailstop.core.prices import Prices, Served
from tailstop.core.refusal import Refusal
from tailstop.core.tokens import Forbidden, Token, digest_of
from tailstop.errors import TailstopError, log, report_own_fault
from tailstop.export import Exporter, Span, resource
from tailstop.guard import identity, snapshots
from tailstop.guard.driver import Blocking, Driver, Flow
from tailstop.guard.memory import BackgroundCalls, HeldContext, LastReply, PromptSize, Quirks, RunMemory
from tailstop.guard.scope import Scope
from tailstop.guard.spans import mark_span
from tailstop.guard.transcript import Transcript
from tailstop.guard.transport import sending
from tailstop.guard.watchdog import Watchdog
from tailstop.home import own_secret
from tailstop.policies.lean_context import ContextTrimmer
from tailstop.providers.routes import find_route

REFRESH_SECONDS = 1.0  # how soon an edit of the collector's file reaches a guard
REMEMBERED_BYTES = 128 << 20
RUN_BYTES = 16_000  # what a run weighs besides its last request, which also bounds their number

Clearance = tuple[Refusal | None, float | None]  # why the run must stop, and the seconds that it has left
MarkKind = Literal["agent", "handoff", "state", "progress"]


class Guard:
    """A `proxy` runs outside the agent's process, and knows of a run only what its requests show."""

    def __init__(
        self, books: ledger.Ledger, config_file: ConfigFile, emit: Callable[[Span], None], name: str, *, proxy: bool
    ) -> None:
        self.ledger, self.config_file, self.emit, self.name, self.proxy = books, config_file, emit, name, proxy
        self.driver, self.watchdog = Driver(books), Watchdog()
        self.config, self.prices = Config(), Prices()  # as of the latest call
        self.runs: LruCache[str, RunMemory] = LruCache(REMEMBERED_BYTES)
        self.replies: LruCache[int, tuple[LastReply, PromptSize | None]] = LruCache(1_000_000)  # by transcript
        self.held_contexts: LruCache[str, HeldContext] = LruCache(20_000)
        self.quirks: LruCache[tuple[str, str], Quirks] = LruCache(1000)  # by host and model
        self.served: LruCache[tuple[str, str], tuple[Served, ...]] = LruCache(1000)  # likewise
        self.background, self.trimmer = BackgroundCalls(), ContextTrimmer()
        self._own_config, self._collector_config, self._refresh_at = Config(), Config(), 0.0
        self._snapshots = snapshots.folder(None)
        self._last_placed: tuple[Scope, Scope] | None = None  # as given, and as placed
        self._warned_of_unmetered = False
        self._token: Token | None = None  # this process's own, if that is a personal agent's
        self._use_naming(self.config)
        process.at_exit(process.ExitStage.SETTLE_CALLS, self.flush)
        process.after_fork(self._forget_calls)

    def flush(self) -> None:
        """Settles the calls that are still open, since the process is ending."""
        self.watchdog.abandon_all()
        self.driver.run(self.background.give_up())

    def close(self) -> None:
        process.forget(self)
        self.driver.close()
        self.flush()
        self.watchdog.close()

    def _forget_calls(self) -> None:
        """A forked child leaves its parent's calls to the parent."""
        self.driver.reset()
        self.watchdog.reset()
        self.background.clear()
        self._last_placed = None

    def watches(self, method: str, url: str) -> bool:
        """A quick test, before a request's body is read."""
        return (method == "POST" or bool(self.background)) and not sending.get() and find_route(method, url) is not None

    # Configuration

    def refresh(self) -> Flow[None]:
        """Takes up the collector's prices and policies. Where both files speak, the collector's has the last word."""
        own, now = self.config_file.current(), time.monotonic()
        if own is self._own_config and now < self._refresh_at:
            return
        theirs = self._collector_config = (yield ledger.ForGuards()) or self._collector_config
        if secret := own_secret():
            yield from self._learn_token(secret)
        config = ledger.merge_configs(theirs, own)
        if config != self.config:
            self._use_naming(config)
            self._snapshots = snapshots.folder(config.snapshots)
            self.prices, self.config, self._last_placed = Prices(config.prices), config, None
        self._own_config, self._refresh_at = own, now + REFRESH_SECONDS

    def _learn_token(self, secret: str) -> Flow[None]:
        """Its labels and task choose the policies. If the collector refuses it, the call's admission says so."""
        with suppress(TailstopError):
            token = yield ledger.FindToken(digest_of(secret))
            if token and token.owner and token != self._token:
                self._token, self._last_placed = token, None

    def policy(self, scope: Scope) -> Policy | None:
        policies = self.config.policies
        return policy_for(policies, scope.run.task, scope.run.labels, scope.policy) if policies else scope.policy

    def delegation_limits(self, scope: Scope) -> dict[str, int]:
        policy = self.policy(scope)
        return policy.delegation.at_most() if policy and policy.delegation else {}

    # Runs

    def place(self, scope: Scope, transcript: Transcript | None = None) -> Flow[Scope]:
        """The scope with a run, and with what a kill's webhook says of that run. Every call begins here."""
        yield from self.refresh()
        if (last := self._last_placed) and last[0] is scope:
            return last[1]
        placed = self._with_labels(scope)
        placed = self._with_location(placed if scope.run.id else (yield from identity.find_run(placed, transcript)))
        if scope.run.id and not scope.sources:
            self._last_placed = scope, placed
        return placed

    def describe(self, scope: Scope) -> Flow[Scope]:
        """The scope with the task and labels that its attributes give."""
        yield from self.refresh()
        return self._with_labels(scope)

    def start(self, scope: Scope, entry: str = "") -> Flow[Clearance]:
        """`entry` tells apart the blocks that are in one run at once."""
        return self._ask(scope, "starting a run", lambda placed: ledger.Start(placed.run, entry), place=True)

    def end(
        self, scope: Scope, entry: str = "", abandon_holds: bool = False, error: str | None = None
    ) -> Flow[Refusal | None]:
        """The kill, if the run was killed."""
        yield from self.background.give_up(scope.run.id)
        refusal, _ = yield from self._ask(
            scope,
            "ending a run",
            lambda _: ledger.End(scope.run.id, entry, abandon_holds, of_error(error) if error else 0),
        )
        self.runs.drop(scope.run.id)
        return refusal if refusal and refusal.killed else None

    def check(self, scope: Scope) -> Flow[Clearance]:
        return self._ask(scope, "checking a run", lambda _: ledger.Check(scope.run.id, scope.agents, under_way=True))

    def mark(self, scope: Scope, kind: MarkKind, name: str = "", value: int = 0) -> Flow[Refusal | None]:
        """A new agent or a handoff past a delegation limit is refused, and has not happened."""
        if not scope.run.id:
            return None
        now = time.time_ns()
        mark = Mark(now, now, kind, scope.agent, scope.worker, scope.depth, name, value)

        def observe(placed: Scope) -> ledger.Observe:
            limits = self.delegation_limits(scope) if kind in ("agent", "handoff") else {}
            return ledger.Observe(placed.run, [mark], scope.agents, limits)

        refusal, _ = yield from self._ask(scope, "recording a run's structure", observe, place=True)
        self.emit(mark_span(scope, self.name, mark, refusal.reason if refusal and not refusal.killed else ""))
        return refusal

    def admit_unmetered(self, scope: Scope) -> Flow[Refusal | None]:
        """Refuses a model connection whose usage we cannot read, where it would escape a ceiling or a kill."""
        try:
            scope = yield from self.place(scope)
            status: ledger.RunStatus = yield ledger.Observe(scope.run, [], scope.agents)
        except Exception:
            report_own_fault("checking a connection")
            return self.refusal_after_fault(scope)
        if status.refusal:
            return (yield from self.describe_refusal(scope, status.refusal))
        if status.capped:
            reason = "a WebSocket to a model cannot be metered, and this run has a ceiling; use HTTP"
            return Refusal(scope.run.id, "unmetered", reason)
        if not self._warned_of_unmetered:
            self._warned_of_unmetered = True
            log.warning("Tailstop cannot meter one of this program's model connections, so its cost is in no figure")
        return None

    def _with_labels(self, scope: Scope) -> Scope:
        task, labels = self._naming.describe(scope.sources)
        described = scope.described(task, self._process_labels | labels)
        if not (token := self._token or scope.token):
            return described
        run = described.run
        with suppress(Forbidden):  # the task then stays as it is, and the call is refused for it
            if named := scope.run.task or task:
                token.check_task(named)
            run = structs.replace(run, task=token.fixed_task(run.task))
        return structs.replace(described, run=structs.replace(run, labels=token.fixed_labels(run.labels)))

    def _use_naming(self, config: Config) -> None:
        self._naming = Naming(config.task_attribute, config.label_attributes)
        _, self._process_labels = self._naming.describe([resource()])

    def _with_location(self, scope: Scope) -> Scope:
        snapshot = scope.run.snapshot or snapshots.location(self._snapshots, scope.run.id)
        run = structs.replace(scope.run, snapshot=snapshot, trace_id=scope.trace_id)
        if not self.proxy:  # a proxy is not the process to stop
            run.resource = run.resource or resource()
        return structs.replace(scope, run=run)

    def _ask(
        self,
        scope: Scope,
        doing: str,
        operation: Callable[[Scope], ledger.Operation[ledger.RunStatus]],
        place: bool = False,
    ) -> Flow[Clearance]:
        """After a fault of ours the run goes on, since each of its calls is checked again."""
        try:
            status: ledger.RunStatus = yield operation((yield from self.place(scope)) if place else scope)
        except Exception:
            report_own_fault(doing)
            return None, None
        return (
            yield from self.describe_refusal(scope, status.refusal)
        ) if status.refusal else None, status.seconds_left

    # Memory

    def memory(self, run_id: str, request: bytes | None = None) -> RunMemory:
        """With `request`, that becomes the run's latest."""
        memory = self.runs.get(run_id)
        if memory and request is None:
            return memory
        memory = memory or RunMemory()
        memory.request = request or b""
        return self.runs.put(run_id, memory, RUN_BYTES + len(memory.request))

    def held_context(self, name: str, owner: str) -> Flow[HeldContext | None]:
        """What the provider keeps under this id. Another process may have made it."""
        if held := self.held_contexts.get(name):
            return held
        note: ledger.Recalled | None = yield ledger.Recall([identity.held_key(name)], owner)
        return msgpack.decode(note.value, type=HeldContext) if note and note.value else None

    # Refusals

    def describe_refusal(self, scope: Scope, refusal: Refusal) -> Flow[Refusal]:
        """The ledger's refusal with the run's last answer and, for a kill, the place of its snapshot."""
        memory = self.memory(scope.run.id)
        if scope.cli:
            with suppress(TailstopError):  # the ledger may be away
                refusal = yield ledger.AddNextStep(refusal)
        refusal = structs.replace(refusal, last_answer=memory.last_answer)
        if refusal.killed:
            try:
                refusal.snapshot = yield from self._save_snapshot(scope, refusal, memory)
            except Exception:
                report_own_fault("saving a snapshot")
        return refusal

    def refusal_after_fault(self, scope: Scope) -> Refusal | None:
        """As when the ledger is out of reach: a killed run or a call under a ceiling is refused, and others go on."""
        return self.ledger.refusal_unchecked(scope.run, scope.agents)

    def _save_snapshot(self, scope: Scope, kill: Refusal, memory: RunMemory) -> Flow[str | None]:
        """A process that only finds the run killed leaves alone the snapshot of the one that saw it happen."""
        where = snapshots.location(self._snapshots, kill.run_id)
        if not memory.unsaved and (memory.saved or (kill.step and snapshots.may_exist(where))):
            return memory.saved or where
        memory.unsaved, memory.saved = False, where
        status: ledger.RunStatus = yield ledger.Check(kill.run_id, under_way=True)
        contents = snapshots.contents(scope.run, kill, status.spent, memory)
        saved: str | None = yield Blocking(partial(snapshots.save, where, kill.run_id, contents))
        memory.saved = saved
        return saved


@contextmanager
def open_proxy(config_file: ConfigFile, name: str) -> Iterator[Guard]:
    """A proxy's guard, with a ledger and an exporter of its own."""
    with (
        closing(Exporter()) as exporter,
        closing(ledger.open_ledger(config_file)) as books,
        closing(Guard(books, config_file, exporter.emit, name, proxy=True)) as guard,
    ):
        yield guard
