"""What the calls of one guard share: the ledger, the configuration, and what it remembers of their runs."""

import os
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime

from msgspec import msgpack, structs

from tailstop.config.file import ConfigFile
from tailstop.core.config import Config
from tailstop.core.events import NANOS_PER_USD
from tailstop.core.policies import Policy, policy_for
from tailstop.core.prices import Prices
from tailstop.errors import report_own_fault
from tailstop.export import Span, resource
from tailstop.guard import identity, snapshots
from tailstop.guard.answers import Refusal
from tailstop.guard.lean import Lean
from tailstop.guard.memory import Answered, Held, Measured, Quirks, Recent, RunMemory
from tailstop.guard.scope import Scope
from tailstop.guard.transcript import Transcript
from tailstop.ledger import Ceilings, Check, End, ForGuards, Ledger, Observe, Recall, Start
from tailstop.ledger import Refusal as Stop
from tailstop.providers.json_body import Json, read_any

PUBLISHED_SECONDS = 1.0  # how soon an edit of the collector's file reaches a guard
REMEMBERED_BYTES = 128 << 20
RUN_BYTES = 16_000  # what a run weighs besides its last request, which also bounds their number


class Desk:
    def __init__(self, ledger: Ledger, config_file: ConfigFile, emit: Callable[[Span], None], name: str) -> None:
        self.ledger, self.config_file, self.emit, self.name = ledger, config_file, emit, name
        self.runs: Recent[str, RunMemory] = Recent(REMEMBERED_BYTES)
        self.answers: Recent[int, tuple[Answered, Measured | None]] = Recent(1_000_000)  # by transcript, in messages
        self.held: Recent[str, Held] = Recent(20_000)
        self.quirks: Recent[tuple[str, str], Quirks] = Recent(1000)  # by host and model
        self.lean = Lean()
        self.config, self.prices = Config(), Prices()  # as of the latest call
        self._own, self._theirs, self._ask_again_at = Config(), Config(), 0.0
        self._snapshots = snapshots.folder(None)
        self._placed: tuple[Scope, Scope, int] | None = None  # the latest, and the process that placed it

    def refresh(self) -> None:
        """Takes up the collector's prices and policies. Where both files speak, the collector's has the last word."""
        own, now = self.config_file.current(), time.monotonic()
        if own is self._own and now < self._ask_again_at:
            return
        theirs = self._theirs = self.ledger.do(ForGuards()) or self._theirs
        config = structs.replace(
            own,
            prices=[price for price in own.prices if price not in theirs.prices] + theirs.prices,
            policies=[policy for policy in own.policies if policy not in theirs.policies] + theirs.policies,
            capture_content=own.capture_content or theirs.capture_content,
            snapshots=own.snapshots or theirs.snapshots,
        )
        if config != self.config:
            self._snapshots = snapshots.folder(config.snapshots)
            self.prices, self.config, self._placed = Prices(config.prices), config, None
        self._own, self._ask_again_at = own, now + PUBLISHED_SECONDS

    def policy(self, scope: Scope) -> Policy | None:
        policies = self.config.policies
        return policy_for(policies, scope.run.task, scope.run.labels, scope.policy) if policies else scope.policy

    def delegation(self, scope: Scope) -> dict[str, int]:
        policy = self.policy(scope)
        return policy.delegation.at_most() if policy and policy.delegation else {}

    def memory(self, run_id: str) -> RunMemory:
        return self.runs.get(run_id) or self.runs.put(run_id, RunMemory(), RUN_BYTES)

    def note_request(self, run_id: str, body: bytes) -> RunMemory:
        memory = self.runs.get(run_id) or RunMemory()
        memory.request = body
        return self.runs.put(run_id, memory, RUN_BYTES + len(body))

    def recall(self, name: str) -> Held | None:
        if held := self.held.get(name):
            return held
        noted = self.ledger.do(Recall([identity.held_key(name)]))
        return msgpack.decode(noted.value, type=Held) if noted and noted.value else None

    def place(self, scope: Scope, transcript: Transcript | None = None) -> Scope:
        """The scope with a run, and with what a kill's webhook says of that run. Each call begins here."""
        self.refresh()
        if (placed := self._placed) and placed[0] is scope and placed[2] == os.getpid():
            return placed[1]
        if not scope.run.id:
            keys = identity.keys_sought(scope, transcript)
            return self._described(identity.named(scope, self.ledger.do(Recall(keys)) if keys else None))
        self._placed = placed = scope, self._described(scope), os.getpid()
        return placed[1]

    def snapshot_location(self, run_id: str) -> str:
        return snapshots.location(self._snapshots, run_id)

    def _described(self, scope: Scope) -> Scope:
        run = structs.replace(scope.run, snapshot=scope.run.snapshot or self.snapshot_location(scope.run.id))
        if self.name == "sdk":  # a proxy is not the process to stop
            run.resource = run.resource or resource()
        return structs.replace(scope, run=run)

    def ask(
        self, scope: Scope, doing: str, operation: Callable[[], Start | End | Observe | Check]
    ) -> tuple[Refusal | None, float | None]:
        """Why the run must stop, and the seconds that it has left. After a fault it goes on: its calls are checked."""
        try:
            standing = self.ledger.do(operation())
        except Exception:
            report_own_fault(doing)
            return None, None
        return self.refusal(scope, standing.refusal) if standing.refusal else None, standing.seconds_left

    def standing(self, scope: Scope) -> tuple[Refusal | None, float | None]:
        return self.ask(scope, "checking a run", lambda: Check(scope.run.id, scope.agents))

    def refusal(self, scope: Scope, stop: Stop) -> Refusal:
        memory = self.memory(scope.run.id)
        refusal = Refusal(run_id=stop.run_id, rule=stop.rule, reason=stop.reason, killed=stop.killed)
        refusal.last_answer = memory.last_answer
        if stop.killed:
            try:
                refusal.snapshot = self._snapshot(scope, stop, memory)
            except Exception:
                report_own_fault("saving a snapshot")
        return refusal

    def refusal_after_fault(self, scope: Scope) -> Refusal | None:
        """As when the ledger is out of reach: a call under a user's ceiling is refused, and others go on."""
        ceilings = [scope.run.ceilings, *(agent.ceilings for agent in scope.agents)]
        unlimited = all(one == Ceilings() for one in ceilings) and not scope.run.parent_id
        if unlimited and not self.config.budgets:
            return None
        reason = "Tailstop could not check this call against its ceiling; its log has the cause"
        return Refusal(run_id=scope.run.id, rule="fault", reason=reason, killed=False)

    def _snapshot(self, scope: Scope, stop: Stop, memory: RunMemory) -> str | None:
        """A process that only finds the run killed leaves alone the snapshot of the one that saw it happen."""
        where = self.snapshot_location(stop.run_id)
        if not memory.unsaved and (memory.saved or (stop.step and snapshots.may_exist(where))):
            return memory.saved or where
        memory.unsaved, memory.saved = False, where
        snapshot = self._contents(scope, stop, memory)
        if self.name != "sdk" and where.startswith(snapshots.S3):  # a server's other calls must not wait for S3
            threading.Thread(target=snapshots.save, args=(where, stop.run_id, snapshot)).start()
        else:
            memory.saved = snapshots.save(where, stop.run_id, snapshot)
        return memory.saved

    def _contents(self, scope: Scope, stop: Stop, memory: RunMemory) -> Json:
        spent, reply = self.ledger.do(Check(stop.run_id)).spent, memory.reply
        try:
            request = read_any(memory.request) if memory.request else None
        except ValueError:
            request = None
        return {
            "run_id": stop.run_id,
            "task": scope.run.task,
            "session": scope.run.session,
            "labels": scope.run.labels,
            "saved_at": datetime.now(UTC).isoformat(),
            "rule": stop.rule,
            "reason": stop.reason,
            "steps": spent.steps,
            "tool_calls": spent.tool_calls,
            "tokens": spent.tokens,
            "cost_usd": spent.nanos / NANOS_PER_USD,
            "last_answer": memory.last_answer,
            "last_reply": reply and {"text": reply.text, "tool_calls": [structs.asdict(call) for call in reply.asked]},
            "request": request,
        }
