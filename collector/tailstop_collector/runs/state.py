"""A run that ingest holds in memory, and the row that stands for it in the store."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any, Protocol

import msgspec
from msgspec import Struct, field, structs

from tailstop.core.budgets import LARGEST, NO_CEILINGS, Amount, Ceilings
from tailstop.core.config import Config
from tailstop.core.events import NANOS_PER_USD, NS_PER_SECOND, Event, Mark, Step
from tailstop.core.identity import SILENCE_SECONDS, owner_in
from tailstop.core.problems import Signature, of_failure, of_kill, of_loop
from tailstop.core.profile import Profile
from tailstop.core.runs import Flag, KillRecord, Outcome, RunSummary, Status
from tailstop.core.story import story
from tailstop.ledger import Kill, Refusal, RunInfo, RunState
from tailstop_collector.normalize.record import Record
from tailstop_collector.runs.assemble import Assembly
from tailstop_collector.runs.fold import MOST, Fold, Restart, figures_of
from tailstop_collector.runs.spending import Spending, add_spending
from tailstop_collector.runs.summary import Endings
from tailstop_collector.runs.tally import RunFigures
from tailstop_collector.runs.trimmed import NeedsWholeRun

FORMAT_VERSION = 2  # of the store
_MEMO_PREFIX = bytes([FORMAT_VERSION])  # format 1 has none

_OUTCOMES: dict[str, Outcome] = {"success": "success", "failure": "failure"}


class LedgerPort(Protocol):
    """The ledger as ingest reaches it. During an outage its answers are provisional."""

    def do(self, operation: Any) -> Any: ...


class Memo(Struct, array_like=True):
    """What cannot be worked out again from a run's spans, and the fold, which can."""

    fold: Fold = field(default_factory=Fold)
    live: bool = False  # some of it was not imported
    guarded: bool = False
    kill: KillRecord | None = None
    killed_ns: int = 0
    was_killed: bool = False
    resumes: int = 0
    raised: Ceilings | None = None
    flags: list[Flag] = []
    looped: bool = False
    hit_ceiling: bool = False
    outcome: Outcome | None = None  # a person's, which overrides the application's
    expects_end: bool = True  # false when no span will ever say that the run is over
    raised_by_account: dict[str, Ceilings] | None = None  # format 1 has only `raised`, which is the run's own
    outdated: bool = False  # an earlier format wrote it, so its fold is empty
    problem: Signature | None = None  # of its latest kill or failure, as the ledger counted it

    def flag(self, flag: Flag) -> bool:
        """False when the rule has flagged the run before."""
        if any(known.rule == flag.rule and known.shadow == flag.shadow for known in self.flags):
            return False
        self.flags.append(flag)
        return True

    def heed(self, state: RunState) -> None:
        """Copies the kills, resumes and flags that the ledger has recorded."""
        for resumed in state.resumes[self.resumes :]:
            if resumed.rule:  # else only its ceilings were changed
                self.fold.restart(resumed.rule, max(0, resumed.at_ns - self.killed_ns) if self.killed_ns else 0)
                self.kill, self.killed_ns, self.was_killed = None, 0, True
        self.resumes, self.raised = len(state.resumes), None if state.raised == NO_CEILINGS else state.raised
        self.raised_by_account = state.raised_by_account or None
        if stop := state.kill:
            self.kill, self.killed_ns = kill_of(stop), state.killed_ns
        for flag in state.flags:
            self.flag(flag)
        self.problem = state.problem or self.problem
        self.guarded |= state.guarded
        self.looped |= state.looped
        self.hit_ceiling |= state.hit_ceiling


_encode_memo = msgspec.msgpack.Encoder().encode
_decode_memo = msgspec.msgpack.Decoder(Memo).decode


def pack_memo(memo: Memo, *, ended: bool) -> bytes:
    """The profile is most of a memo. An ended run seldom goes on, so `Tracked.restore` then works it out again."""
    facts = memo.fold.now.facts
    profile, facts.profile = facts.profile, None if ended else facts.profile
    try:
        return _MEMO_PREFIX + _encode_memo(memo)
    finally:
        facts.profile = profile


def unpack_memo(packed: bytes) -> Memo:
    """The facts of an earlier format are left out, since they have another shape."""
    if packed.startswith(_MEMO_PREFIX):
        return _decode_memo(packed[1:])
    (_, restarts), *rest = msgspec.msgpack.decode(packed)
    return structs.replace(msgspec.convert([[[], restarts], *rest], Memo), outdated=True)


Uses = list[tuple[object, ...]]  # for each model or tool, its name and then its figures


class Bookkeeping(Struct):
    """What the store keeps of a run beside the Run itself."""

    first_seq: int  # its spans lie between this and `revision`
    revision: int  # drawn from the same counter as `seq`, anew for each version of the row
    start_ns: int
    end_ns: int
    heard_ns: int  # when its latest span arrived, by the collector's clock
    ended: bool
    unnamed: bool  # inferred from a session or a transcript
    by_session: bool
    cost_nanos: int
    tokens: int
    memo: bytes  # what ingest needs to go on with the run
    format: int = FORMAT_VERSION  # in which the row was worked out; 0 stands for 1
    last_seq: int = 0  # if not 0, a closer bound on its spans than `revision`
    problem_kind: str = ""
    problem_tool: str = ""
    problem_rule: str = ""


class RunRow(Struct):
    run: RunSummary
    peaks: Sequence[int]
    models: Uses
    tools: Uses
    bookkeeping: Bookkeeping
    spending: Spending


class Tracked:
    """A run in memory. It can also be a trace with no model, tool or agent span yet, which has no row."""

    def __init__(self, run_id: str, first_seq: int, revision: int = 0, heard_ns: int = 0, memo: bytes = b"") -> None:
        self.id, self.first_seq, self.heard_ns = run_id, first_seq, heard_ns
        self.revision = revision  # of its row; 0 when it has none
        self.memo = unpack_memo(memo) if memo else Memo()
        self.checkpoints: list[bytes] = []
        self.tallied: RunFigures | None = None  # what `/metrics` has counted of it
        self._dropped = 0, 0  # what `_until_kill` gave for the events that were trimmed
        self._start_over()

    def restore(self, records: list[Record]) -> None:
        """`records` are those that the memo's fold has seen."""
        self._assemble(records)
        now = self.memo.fold.now
        if now.facts.profile is None:
            now.facts.profile = Profile()
            for event in self.assembly.events[: now.events]:
                if not isinstance(event, Mark):
                    now.facts.profile.add(event)
        if self.memo.outdated:  # they are folded again, and what the rules say of them has been dealt with
            self.memo.fold.restarts.append(Restart(len(self.assembly.events)))
            self.memo.outdated = False

    def add(self, records: list[Record]) -> list[Record]:
        """Gives the earlier records whose `counted` has changed. A trimmed run may raise NeedsWholeRun."""
        before = self.summary
        keep, recounted = self._assemble(records)
        after, fold = self.summary, self.memo.fold
        if before.ended and not after.ended and fold.now.kill_rules and not self.memo.kill:
            fold.restart()
        # Other rules apply under another task or labels.
        fold.rewind(keep if (before.task, before.labels) == (after.task, after.labels) else 0, self.checkpoints)
        if fold.now.events < self.assembly.first_event:
            raise NeedsWholeRun
        return recounted

    def trim(self) -> None:
        """Lets go of the early spans. Afterwards only `add` may change the run."""
        if not self.assembly.spare_nodes:
            return
        self._endings.any_awaited(self.records)
        del self.records[1:]  # the first gives the run's trace
        self._endings.seen = 1
        dropped = self.assembly.drop_events(self.memo.fold.trim(self.assembly.trim(), self.checkpoints))
        self._dropped = _until_kill(self.memo.kill, dropped, *self._dropped)

    def remove(self, span_id: str) -> list[Record]:
        """Takes out one span, or all of them if `span_id` is empty."""
        removed = [record for record in self.records if span_id in ("", record.span_id)]
        if removed:
            left = [record for record in self.records if span_id not in ("", record.span_id)]
            self._start_over()
            self._assemble(left)
            self.forget_fold()
        return removed

    def forget_fold(self) -> None:
        self.memo.fold.rewind(0, self.checkpoints)

    def heed(self, state: RunState) -> None:
        """Unless the ledger's run is another token's, which took the id while the ledger did not know it."""
        if not self.records or owner_in(state.labels) in ("", self.owner):
            self.memo.heed(state)

    @property
    def owner(self) -> str:
        return owner_in(self.summary.labels)

    @property
    def guarded(self) -> bool:
        """Of a personal token's run, only the ledger can say so, since a guard's span would exempt it from rules."""
        return self.memo.guarded or (self.summary.guarded and not self.owner)

    @property
    def is_charged_by_spans(self) -> bool:
        """After an outage a guard's spans can arrive before its ledger's records, which will charge those calls."""
        if self.guarded or not self.memo.live:
            return False
        return not self.summary.guarded or self._unguarded_calls > 0

    @property
    def killable(self) -> bool:
        return self.memo.live and not self.summary.ended

    def info(self) -> RunInfo:
        summary = self.summary
        resource = msgspec.json.decode(summary.resource or "{}")
        trace_id = self.records[0].trace_id if self.records else ""
        session = summary.session or None
        return RunInfo(self.id, summary.task, session, summary.labels, resource=resource, trace_id=trace_id)

    def spent(self) -> Amount:
        summary = self.summary
        tokens = summary.input_tokens + summary.output_tokens
        return amount_of(summary.cost_nanos, tokens, summary.steps, summary.tool_calls)

    def figures(self) -> RunFigures | None:
        """None for an import, and for a trace that is not a run."""
        summary, memo = self.summary, self.memo
        if not (memo.live and summary.is_run):
            return None
        models = [(name, use[2], use[3], use[4]) for name, use in self._models.items()]
        if of_tools := summary.cost_nanos - sum(use[4] for use in self._models.values()):
            models.append(("", 0, 0, of_tools))
        over, killed = summary.ended or bool(memo.kill), bool(memo.kill or memo.was_killed)
        return RunFigures(summary.task, over, summary.steps, summary.cost_nanos, memo.looped, killed, models)

    def describe(self, kill: Kill) -> Kill:
        """Adds what the ledger needs to kill a run that no guard has reported to it."""
        if self.guarded:
            return structs.replace(kill, run=self.info())
        facts = self.memo.fold.now.facts
        time_ns = int(facts.seconds * NS_PER_SECOND)
        spent = amount_of(facts.cost_nanos, facts.tokens, facts.steps, facts.tool_calls, time_ns)
        failed_tool = facts.last_failed_tool or None
        problem = of_kill(self.summary.task, facts, kill.rule, for_loop=kill.loop)
        return structs.replace(
            kill, run=self.info(), step=facts.steps, spent=spent, last_failed_tool=failed_tool, problem=problem
        )

    def problem(self) -> Signature | None:
        """The ledger's signature stands, so that a run that went on after its kill stays in the same problem."""
        summary, memo, facts = self.summary, self.memo, self.memo.fold.now.facts
        counted = memo.problem
        if counted and counted.kind != "failure":
            return counted
        if memo.kill:
            return of_kill(summary.task, facts, memo.kill.rule, for_loop=memo.looped and not memo.hit_ceiling)
        if summary.failed and (failure := counted or self.failure()):
            return failure
        return of_loop(summary.task, facts) if memo.looped else None

    def failure(self) -> Signature | None:
        """A run that was killed, or that a pause or a budget refused, has failed as it was meant to."""
        summary, memo = self.summary, self.memo
        refused = memo.kill or (memo.hit_ceiling and self.guarded) or any(flag.action == "pause" for flag in memo.flags)
        return of_failure(summary.task, memo.fold.now.facts, summary.error) if summary.failed and not refused else None

    def row(self, config: Config, now_ns: int) -> RunRow:
        summary, memo, now = self.summary, self.memo, self.memo.fold.now
        if not summary.ended:
            memo.expects_end = self._endings.any_awaited(self.records)
        steps_after, nanos_after = self._after(memo.kill) if memo.kill else (0, 0)
        problem = self.problem()
        run = RunSummary(
            id=self.id,
            task=summary.task,
            session=summary.session or None,
            status=self._status(config, now_ns),
            outcome=memo.outcome or _OUTCOMES.get(summary.outcome),
            labels=summary.labels,
            models=list(summary.models),
            started_at=datetime.fromtimestamp(summary.start_ns / NS_PER_SECOND, UTC),
            updated_at=datetime.fromtimestamp(summary.end_ns / NS_PER_SECOND, UTC),
            seconds=(summary.end_ns - summary.start_ns) / NS_PER_SECOND,
            spans=self.spans,
            steps=summary.steps,
            tool_calls=summary.tool_calls,
            errors=summary.errors,
            input_tokens=summary.input_tokens,
            cache_read_tokens=summary.cache_read_tokens,
            cache_write_tokens=summary.cache_write_tokens,
            output_tokens=summary.output_tokens,
            context_tokens=summary.context_tokens,
            cost_usd=summary.cost_nanos / NANOS_PER_USD,
            cost_estimated=summary.cost_estimated,
            guarded=self.guarded,
            looped=memo.looped,
            hit_ceiling=memo.hit_ceiling,
            escalated=bool(summary.escalated or memo.kill or memo.was_killed),
            story=story(now.facts),
            clock_skewed=summary.skewed,
            kill=memo.kill,
            steps_after_kill=steps_after,
            cost_usd_after_kill=nanos_after / NANOS_PER_USD,
            flags=memo.flags,
            problem=problem.id if problem else None,
            ended=summary.ended,
        )
        spending = add_spending(run, now.facts, summary.cost_nanos, nanos_after)
        bookkeeping = Bookkeeping(
            first_seq=self.first_seq,
            revision=self.revision,
            start_ns=summary.start_ns,
            end_ns=summary.end_ns,
            heard_ns=self.heard_ns,
            ended=summary.ended,
            unnamed=summary.unnamed,
            by_session=summary.by_session,
            cost_nanos=min(summary.cost_nanos, MOST),
            tokens=summary.input_tokens + summary.output_tokens,
            memo=pack_memo(memo, ended=summary.ended),
        )
        if problem:
            bookkeeping.problem_kind, bookkeeping.problem_tool = problem.kind, problem.tool
            bookkeeping.problem_rule = problem.rule
        return RunRow(run, now.facts.peaks(), _uses(self._models), _uses(now.tools), bookkeeping, spending)

    def _start_over(self) -> None:
        self.assembly = Assembly()
        self.summary = self.assembly.summary()
        self.records: list[Record] = []
        self._models: dict[str, list[int]] = {}
        self.spans = self._unguarded_calls = 0
        self._endings = Endings()

    def _assemble(self, records: list[Record]) -> tuple[int, list[Record]]:
        change = self.assembly.add(records)
        self.summary = self.assembly.summary()
        self.records += records
        self.spans += len(records)
        self._count(record for record in records if record.counted)
        self._count(change.recounted)
        return change.keep, change.recounted

    def _count(self, records: Iterable[Record]) -> None:
        """One that is not `counted` was until now, and is taken off."""
        for record in records:
            sign = 1 if record.counted else -1
            if not record.guard:
                self._unguarded_calls += sign
            if record.kind == "step":
                use = self._models.get(record.model) or figures_of(record.model, self._models, 6)
                use[0] += sign
                use[1] += sign * record.failed
                use[2] += sign * record.input_tokens
                use[3] += sign * record.output_tokens
                use[4] += sign * record.cost_nanos
                use[5] += sign * (record.end_ns - record.start_ns)

    def _status(self, config: Config, now_ns: int) -> Status:
        if self.memo.kill:
            return "killed"
        if self.summary.ended:
            return "failed" if self.summary.failed else "finished"
        if now_ns - self.heard_ns < silence_limit_ns(self.summary.unnamed, config):
            return "running"
        return status_after_silence(self.summary.unnamed, self.memo)

    def _after(self, kill: KillRecord) -> tuple[int, int]:
        """The steps that followed the kill, and what was spent from the first of them on."""
        steps, nanos = _until_kill(kill, self.assembly.events, *self._dropped)
        return (self.summary.steps - kill.step, self.summary.cost_nanos - nanos) if steps > kill.step else (0, 0)


def _until_kill(kill: KillRecord | None, events: list[Event], steps: int, nanos: int) -> tuple[int, int]:
    """Counts on as far as the first step after the kill. That step is counted, and its cost is not."""
    for event in events:
        steps += type(event) is Step
        if kill and steps > kill.step:
            break
        nanos += 0 if isinstance(event, Mark) else event.cost_nanos
    return steps, nanos


def kill_of(stop: Refusal) -> KillRecord:
    return KillRecord(stop.rule, stop.reason, stop.step, stop.enforced)


def amount_of(nanos: int, tokens: int, steps: int, tool_calls: int, time_ns: int = 0) -> Amount:
    return Amount(min(nanos, LARGEST), min(tokens, LARGEST), steps, tool_calls, time_ns)


def silence_limit_ns(unnamed: bool, config: Config) -> int:
    """How long a run that has not ended stays `running` with no new span."""
    return int((SILENCE_SECONDS if unnamed else config.abandon_after_seconds) * NS_PER_SECOND)


def status_after_silence(unnamed: bool, memo: Memo) -> Status:
    """A run is abandoned only if its end was to be announced. Any other run can end only by falling silent."""
    return "abandoned" if memo.expects_end and not unnamed else "finished"


def _uses(by_name: dict[str, list[int]]) -> Uses:
    return [
        (name, *(use if max(use) <= MOST else (min(figure, MOST) for figure in use)))
        for name, use in sorted(by_name.items())
        if use[0]
    ]
