"""A guarded run between its calls: starting, ending, marks and the deadline."""

from collections.abc import Sequence
from typing import ClassVar

from msgspec import msgpack

from tailstop.core.budgets import NO_CEILINGS, UNLIMITED
from tailstop.core.events import NS_PER_SECOND, Event, Mark
from tailstop.core.facts import PEAK_COLUMNS, Facts
from tailstop.core.refusal import Refusal
from tailstop.ledger import holds
from tailstop.ledger.answers import Agent, RunInfo, RunStatus
from tailstop.ledger.covers import Cover, call_covers, ceilings_in_force
from tailstop.ledger.kills import hit, obey
from tailstop.ledger.records import DAY_NS, RUN, RunRecord
from tailstop.ledger.room import share_used
from tailstop.ledger.transaction import Operation, Transaction, encode

MOST_ENTRIES = 256
GRACE_NS = 2 * NS_PER_SECOND  # a tick comes this long after a deadline, so that the run's own process is first


def enter(tx: Transaction, info: RunInfo) -> list[RunRecord]:
    """The run, woken, and those around it. What a later caller says of it can only add labels and lower ceilings."""
    run = tx.run_or_new(info)
    known = run.info
    if known != info and not run.kill:
        tx.covers = None
        if info.ceilings not in (known.ceilings, NO_CEILINGS):
            known.lower_only = info.lower_only and (known.lower_only or known.ceilings == NO_CEILINGS)
            known.ceilings = known.ceilings.lowered(info.ceilings)
        known.labels = {**info.labels, **known.labels}
        known.session = known.session or info.session
        known.parent_id = known.parent_id or info.parent_id
        known.resource = info.resource or known.resource
        known.snapshot = info.snapshot or known.snapshot
    run.guarded = True
    chain = tx.chain(run) if known.parent_id else [run]
    for member in chain:
        member.active_ns = tx.now
    if not run.running_since_ns and not run.kill:
        run.start_clock(tx.now)
        if run.history.restart_due:
            run.history.restart_due = False
            resumed = next(resumed for resumed in reversed(run.history.resumes) if resumed.rule)
            run.facts.resume(resumed.rule or "", tx.now - resumed.at_ns)
    return chain


def see(tx: Transaction, run: RunRecord, event: Event) -> None:
    if verdicts := tx.settings.judge.see(run.facts, event, run.info.task, run.info.labels):
        obey(tx, run, verdicts, event.worker or event.agent)


def judge_clock(tx: Transaction, run: RunRecord, worker: str = "") -> None:
    if verdicts := tx.settings.judge.tick(run.facts, tx.now, run.info.task, run.info.labels):
        obey(tx, run, verdicts, worker)


def kill_in(chain: list[RunRecord]) -> Refusal | None:
    for run in reversed(chain):
        if run.kill:
            return run.kill
    return None


def standing(tx: Transaction, chain: list[RunRecord], covers: list[Cover]) -> RunStatus:
    """Kills the run if a deadline has passed."""
    run = chain[0]
    result = RunStatus(kill_in(chain))
    for cover in covers:
        limit = cover.limit
        if limit.time_ns != UNLIMITED and limit.stops:
            used_ns = cover.used("time_ns", tx.now)
            if used_ns >= limit.time_ns and cover.kills and not result.refusal:
                result.refusal = hit(tx, run, cover, "time_ns")
            if cover.kills or cover.tool is not None:
                left = max(0, limit.time_ns - used_ns) / NS_PER_SECOND
                result.seconds_left = left if result.seconds_left is None else min(left, result.seconds_left)
            if cover.kills and cover.key == RUN:
                cover.run.due_ns = min(cover.run.due_ns, tx.now + limit.time_ns - used_ns + GRACE_NS)
        if limit.caps:
            result.capped = run.capped = True
    return result


def full_standing(tx: Transaction, chain: list[RunRecord], covers: list[Cover]) -> RunStatus:
    result = standing(tx, chain, covers)
    result.used = share_used(covers, tx.now)
    result.spent, result.ceilings = chain[0].account.spent, ceilings_in_force(covers)
    return result


def gate(tx: Transaction, run: RunRecord, covers: list[Cover]) -> Refusal | None:
    if not tx.settings.config.require_ceiling or ceilings_in_force(covers).max_usd is not None:
        return None
    reason = f'`require_ceiling` is on, and the task "{run.info.task}" has no dollar ceiling; give it max_usd'
    return Refusal(run.info.id, "require_ceiling", reason)


def too_many(run: RunRecord, marks: Sequence[Mark], at_most: dict[str, int]) -> Refusal | None:
    """Refuses marks that would take depth, agents or handoffs past a limit."""
    if not at_most or not marks:
        return None
    facts = msgpack.decode(encode(run.facts), type=Facts)
    for mark in marks:
        facts.add(mark)
    for name, before, after in zip(PEAK_COLUMNS, run.facts.peaks(), facts.peaks(), strict=True):
        if after > before and after > at_most.get(name, after):
            reason = f"this would bring the run's {name} to {after}, and at most {at_most[name]} is allowed"
            return Refusal(run.info.id, f"max_{name}", reason, run.account.steps)
    return None


class Observe(Operation[RunStatus]):
    for_agents: ClassVar[bool] = True
    run: RunInfo
    marks: list[Mark]
    agents: list[Agent] = []
    at_most: dict[str, int] = {}

    def sole_run(self) -> str:
        return self.run.id

    def apply(self, tx: Transaction) -> RunStatus:
        chain = enter(tx, self.run)
        refusal = too_many(chain[0], self.marks, self.at_most)
        for mark in () if refusal or kill_in(chain) else self.marks:
            see(tx, chain[0], mark)
        result = full_standing(tx, chain, call_covers(tx, chain, self.agents))
        result.refusal = result.refusal or refusal
        return result


class Start(Operation[RunStatus]):
    for_agents: ClassVar[bool] = True
    run: RunInfo
    entry: str = ""

    def sole_run(self) -> str:
        return self.run.id

    def apply(self, tx: Transaction) -> RunStatus:
        chain = enter(tx, self.run)
        run, covers = chain[0], call_covers(tx, chain)
        result = full_standing(tx, chain, covers)
        result.refusal = result.refusal or gate(tx, run, covers) or self._spent(tx, run, covers)
        if result.refusal is None:
            if self.entry not in run.entries:
                run.entries = [*run.entries[1 - MOST_ENTRIES :], self.entry]
        elif not run.entries:
            run.stop_clock(tx.now)
        return result

    def _spent(self, tx: Transaction, run: RunRecord, covers: list[Cover]) -> Refusal | None:
        """A run that ended with nothing left does not start again."""
        for cover in covers if not run.entries and not run.holds else ():
            for measure in ("nanos", "tokens", "steps"):
                if (
                    cover.run is run
                    and cover.limit.stops
                    and 0 < cover.used(measure, 0) >= getattr(cover.limit, measure)
                ):
                    return hit(tx, run, cover, measure)
        return None


class End(Operation[RunStatus]):
    for_agents: ClassVar[bool] = True
    run_id: str
    entry: str = ""
    abandon_holds: bool = False  # all of the run's processes are gone

    def apply(self, tx: Transaction) -> RunStatus:
        if not (run := tx.run(self.run_id)):
            return RunStatus()
        chain = tx.chain(run)
        if self.abandon_holds:
            holds.expire(tx, run, UNLIMITED)
        result = full_standing(tx, chain, call_covers(tx, chain))
        run.entries = [entry for entry in run.entries if entry != self.entry and not self.abandon_holds]
        if not run.entries:
            run.stop_clock(tx.now)
            run.active_ns = tx.now
            if not run.holds and not run.account.in_flight:
                run.due_ns = tx.now + DAY_NS
        return result


class Check(Operation[RunStatus]):
    for_agents: ClassVar[bool] = True
    reads_only: ClassVar[bool] = True
    run_id: str
    agents: list[Agent] = []

    def apply(self, tx: Transaction) -> RunStatus:
        if not (run := tx.run(self.run_id)):
            return RunStatus()
        chain = tx.chain(run)
        if run.running_since_ns:
            judge_clock(tx, run)
        return full_standing(tx, chain, call_covers(tx, chain, self.agents))
