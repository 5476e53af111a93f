"""A run between its calls: starting, ending, marks, its status, and the totals of a run that has no guard."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import ClassVar

from msgspec import Struct, field, msgpack

from tailstop.core.accounts import DAY_NS, RUN, Agent, Allowance, AppliedLimit, Overrun, RunInfo
from tailstop.core.budgets import NO_CEILINGS, UNLIMITED, Amount
from tailstop.core.events import NS_PER_SECOND, Event, Mark
from tailstop.core.facts import PEAK_COLUMNS, Facts
from tailstop.core.identity import SILENCE_NS, owner_in
from tailstop.core.meter import by_turn, ceilings_in_force, exhausted, note_turn, share_used, time_left
from tailstop.core.problems import of_failure
from tailstop.core.refusal import Refusal
from tailstop.core.tokens import Forbidden
from tailstop.ledger import alerts, holds, memory, problems
from tailstop.ledger.kills import enforce, obey
from tailstop.ledger.pauses import refusal_by_pause
from tailstop.ledger.records import Receipt, RunRecord, RunStatus
from tailstop.ledger.transaction import Operation, Transaction, encode, new_request_id

MOST_ENTRIES = 256
GRACE_NS = 2 * NS_PER_SECOND  # a tick comes this long after a deadline, so that the run's own process is first


def enter(tx: Transaction, info: RunInfo) -> list[RunRecord]:
    """Loads the run and those around it, and starts its clock. A later caller can only add labels or lower ceilings."""
    run = tx.run_or_new(info)
    known = run.info
    if known != info and not run.kill:
        if info.ceilings not in (known.ceilings, NO_CEILINGS):
            known.lower_only = info.lower_only and (known.lower_only or known.ceilings == NO_CEILINGS)
            known.ceilings = known.ceilings.lowered(info.ceilings)
        if run.history.hooked and not run.guarded:  # the hook could only guess the task
            known.task = info.task
        known.labels = {**info.labels, **known.labels}
        known.session = known.session or info.session
        known.trace_id = known.trace_id or info.trace_id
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


def limits_on(
    tx: Transaction,
    chain: list[RunRecord],
    agents: Sequence[Agent] = (),
    tools: Collection[str] = (),
    *,
    allowance: Allowance | None = None,
    labels: dict[str, str] | None = None,
    at_ns: int | None = None,
) -> list[AppliedLimit]:
    """Every limit on a call, with its account loaded. Shared budgets are left out unless `at_ns` picks their window."""
    settings = tx.settings
    meter, limits = settings.meter, by_turn(settings.run_limits(chain))
    if agents or tools or allowance:
        limits = limits + meter.inner_limits(chain, tx.now, agents, tools, allowance)
    if at_ns is None or not meter.has_shared_budgets:
        return limits
    if budgets := meter.shared_budgets(chain, at_ns, agents, tools, labels):
        accounts = tx.accounts(budgets)
        limits = limits.copy()  # the settings keep the run's own for its next call
        for key, budget in budgets.items():
            limits += budget.applied_to(accounts.setdefault(key, budget.empty), tx.now)
    return limits


def see(tx: Transaction, run: RunRecord, event: Event) -> None:
    facts, turn = run.facts, run.facts.turns.number
    verdicts = tx.settings.meter.see(facts, event, run.info.task, run.info.labels)
    if facts.turns.number != turn:
        note_turn(facts, run.account, event)  # unlike the facts, the account has what inner runs spent
    if verdicts:
        obey(tx, run, verdicts, event.worker or event.agent)


def judge_clock(tx: Transaction, run: RunRecord, worker: str = "") -> None:
    if verdicts := tx.settings.meter.tick(run.facts, tx.now, run.info.task, run.info.labels):
        obey(tx, run, verdicts, worker)


def kill_in(chain: list[RunRecord]) -> Refusal | None:
    for run in reversed(chain):
        if run.kill:
            return run.kill
    return None


def status_of(tx: Transaction, chain: list[RunRecord], limits: list[AppliedLimit]) -> RunStatus:
    """Also kills the run if a deadline has passed, and otherwise has a tick come back for it."""
    run = chain[0]
    status = RunStatus(kill_in(chain))
    for applied in limits:
        if applied.limit.caps:
            status.capped = run.capped = True
        if applied.limit.time_ns == UNLIMITED or (left_ns := time_left(applied, tx.now)) is None:
            continue
        if applied.kills and not left_ns and not status.refusal:
            status.refusal = enforce(tx, run, Overrun(applied, "time_ns"))
        if status.seconds_left is None or left_ns / NS_PER_SECOND < status.seconds_left:
            status.seconds_left = left_ns / NS_PER_SECOND
        if applied.kills and applied.key == RUN:
            owner = tx.known_run(applied.run.info.id)
            owner.due_ns = min(owner.due_ns, tx.now + left_ns + GRACE_NS)
    return status


def full_status(tx: Transaction, chain: list[RunRecord], limits: list[AppliedLimit]) -> RunStatus:
    status = status_of(tx, chain, limits)
    status.used = share_used(limits, tx.now)
    status.spent, status.ceilings = chain[0].account.spent, ceilings_in_force(limits)
    return status


def lacks_ceiling(tx: Transaction, run: RunRecord, limits: list[AppliedLimit]) -> Refusal | None:
    if not tx.settings.config.require_ceiling or ceilings_in_force(limits).max_usd is not None:
        return None
    reason = f'`require_ceiling` is on, and the task "{run.info.task}" has no dollar ceiling; give it max_usd'
    return Refusal(run.info.id, "require_ceiling", reason)


def too_many_agents(run: RunRecord, marks: Sequence[Mark], at_most: dict[str, int]) -> Refusal | None:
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
    """Shows the rules marks that come with no call, such as an agent's start."""

    for_agents: ClassVar[bool] = True
    run: RunInfo
    marks: list[Mark]
    agents: list[Agent] = []
    at_most: dict[str, int] = {}
    request_id: int = field(default_factory=new_request_id)

    def sole_run(self) -> str:
        return self.run.id

    def apply(self, tx: Transaction) -> RunStatus:
        chain = enter(tx, self.run)
        run, key, refusal = chain[0], f"observe {self.request_id}", None
        if self.marks and key not in run.history.receipts:
            refusal = too_many_agents(run, self.marks, self.at_most)
            if not refusal and not kill_in(chain):
                run.history.keep_receipt(key, Receipt())
                for mark in self.marks:
                    see(tx, run, mark)
        status = full_status(tx, chain, limits_on(tx, chain, self.agents))
        status.refusal = status.refusal or refusal or (None if self.marks else refusal_by_pause(tx, chain))
        return status


class Start(Operation[RunStatus]):
    for_agents: ClassVar[bool] = True
    run: RunInfo
    entry: str = ""

    def sole_run(self) -> str:
        return self.run.id

    def apply(self, tx: Transaction) -> RunStatus:
        chain = enter(tx, self.run)
        run, limits = chain[0], limits_on(tx, chain)
        status = full_status(tx, chain, limits)
        status.refusal = status.refusal or lacks_ceiling(tx, run, limits) or self._spent(tx, run, limits)
        if status.refusal is None:
            if self.entry not in run.entries:
                run.entries = [*run.entries[1 - MOST_ENTRIES :], self.entry]
        elif not run.entries:
            run.stop_clock(tx.now)
        return status

    def _spent(self, tx: Transaction, run: RunRecord, limits: list[AppliedLimit]) -> Refusal | None:
        """A run that ended with nothing left does not start again."""
        overrun = None if run.entries or run.holds else exhausted(limits, run)
        return enforce(tx, run, overrun) if overrun else None


class End(Operation[RunStatus]):
    for_agents: ClassVar[bool] = True
    run_id: str
    entry: str = ""
    abandon_holds: bool = False  # all of the run's processes are gone
    error: int = 0  # the fingerprint of what the block failed with

    def apply(self, tx: Transaction) -> RunStatus:
        if not (run := tx.run(self.run_id)):
            return RunStatus()
        chain = tx.chain(run)
        if self.abandon_holds:
            holds.expire(tx, run, UNLIMITED)
        status = full_status(tx, chain, limits_on(tx, chain))
        if self.error and self.entry in run.entries and not status.refusal:
            self._count_failure(tx, run)
        run.entries = [entry for entry in run.entries if entry != self.entry and not self.abandon_holds]
        if not run.entries:
            run.stop_clock(tx.now)
            run.active_ns = tx.now
            if not run.holds and not run.account.in_flight:
                run.due_ns = tx.now + DAY_NS
        return status

    def _count_failure(self, tx: Transaction, run: RunRecord) -> None:
        """A run that a pause or a budget refused has failed as it was meant to."""
        info, history = run.info, run.history
        refused = history.hit_ceiling or any(flag.action == "pause" for flag in history.flags)
        if not refused and (problem := of_failure(info.task, run.facts, self.error)):
            history.problem = problem
            tx.changed(run)
            problems.count_failure(
                tx, problems.Occurrence(problem, info.id, info.session, info.labels, run.account.nanos)
            )


class Check(Operation[RunStatus]):
    for_agents: ClassVar[bool] = True
    reads_only: ClassVar[bool] = True
    run_id: str
    agents: list[Agent] = []
    under_way: bool = False  # it asks for a call that has begun, which a pause lets finish

    def apply(self, tx: Transaction) -> RunStatus:
        if not (run := tx.run(self.run_id)):
            return RunStatus()
        chain = tx.chain(run)
        if run.running_since_ns:
            judge_clock(tx, run)
        status = full_status(tx, chain, limits_on(tx, chain, self.agents))
        if not (status.refusal or self.under_way):
            status.refusal = refusal_by_pause(tx, chain)
        return status


class Total(Struct):
    run: RunInfo
    spent: Amount
    at_ns: int  # of its latest step, which decides the window that its growth is charged to
    by_session: bool = False  # so a coding CLI's hook may be reporting it too


class Charge(Operation[None]):
    """Charges shared budgets for runs that no guard has seen. Each total replaces the run's earlier one."""

    totals: list[Total]

    def apply(self, tx: Transaction) -> None:
        meter, charges = tx.settings.meter, []
        for total in sorted(self.totals, key=lambda total: total.run.id):
            budgets = meter.shared_budgets([RunRecord(total.run)], min(total.at_ns, tx.now))
            with suppress(Forbidden):  # another token took the id while the ledger did not know the run
                if total.by_session:
                    _update_hooked(tx, total)
                if budgets and not (run := tx.run_or_new(total.run)).guarded and not run.history.erased:
                    charges.append((run, total.spent, budgets))
        accounts = tx.accounts(key for _, _, budgets in charges for key in budgets)
        for run, spent, budgets in charges:
            run.active_ns = tx.now
            run.account.set_spent(spent)
            for key, budget in budgets.items():
                shared = accounts.setdefault(key, budget.empty)
                limits = budget.applied_to(shared, tx.now)
                name = f"{shared.budget}\n{shared.value}"
                shared.account.add(spent.minus(run.history.charged.get(name, Amount())))
                run.history.charged[name] = spent
                alerts.watch(tx, limits, after_the_fact=True)


def _update_hooked(tx: Transaction, total: Total) -> None:
    """Tells a session's hook what the telemetry says: its task, labels and totals, and after a silence its new run."""
    key = memory.session_key(total.run.session or "")
    noted = memory.Recall([key], owner_in(total.run.labels)).apply(tx)
    earlier = noted and tx.run(noted.run_id)
    if not earlier or not earlier.history.hooked or earlier.guarded or tx.now - total.at_ns >= SILENCE_NS:
        return
    if earlier.kill and earlier.info.id != total.run.id:  # a break lifts no kill
        return
    run = tx.run_or_new(total.run)
    if not run.guarded and not run.history.erased:
        run.history.hooked, run.active_ns = True, tx.now
        run.info.task, run.info.labels = total.run.task, total.run.labels | run.info.labels
        run.account.set_spent(total.spent)
        memory.keep(tx, run.info.id, {key: memory.SESSION_NOTE})
