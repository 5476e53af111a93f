"""Stopping a run, and a person's leave for it to go on."""

from collections.abc import Sequence
from typing import ClassVar

from msgspec import structs

from tailstop.core.budgets import (
    BACKSTOP,
    NO_CEILINGS,
    SETTINGS,
    UNLIMITED,
    Amount,
    Ceilings,
    Measure,
    in_words,
    limit_of,
)
from tailstop.core.meter import Verdict
from tailstop.core.refusal import Refusal
from tailstop.core.runs import Flag
from tailstop.errors import TailstopError
from tailstop.ledger import alerts, outbox
from tailstop.ledger.answers import RunInfo
from tailstop.ledger.covers import Cover, run_covers
from tailstop.ledger.records import RUN, Breach, Resumed, RunRecord
from tailstop.ledger.states import RunState, state_of
from tailstop.ledger.transaction import Operation, Transaction, decode_run


def kill(
    tx: Transaction,
    run: RunRecord,
    stop: Refusal,
    notify: list[str] | None = None,
    breach: Breach | None = None,
    last_failed_tool: str | None = None,
) -> Refusal:
    """The first kill stands."""
    if run.kill:
        return run.kill
    tx.changed(run)
    tx.count("kills")
    run.kill = stop = structs.replace(stop, killed=True, enforced=run.guarded)
    run.stop_clock(tx.now)
    history = run.history
    history.killed_ns, history.breach, history.notify = tx.now, breach, notify
    history.hit_ceiling |= stop.ceiling
    outbox.send_about_run(
        tx,
        "run.killed",
        run,
        notify,
        rule=stop.rule,
        reason=stop.reason,
        step=stop.step,
        enforced=stop.enforced,
        last_failed_tool=last_failed_tool or run.facts.last_failed_tool or None,
        snapshot=run.info.snapshot,
    )
    return stop


def hit(tx: Transaction, run: RunRecord, cover: Cover, measure: Measure, detail: str = "") -> Refusal:
    """A run's or an agent's ceiling kills its run. Any other refuses this call, and alerts once."""
    reason = cover.reason(measure, tx.now) + detail
    note_hit(tx, run)
    if cover.kills:
        stop = Refusal(cover.run.info.id, cover.limit.name, reason, cover.run.account.steps, ceiling=True)
        return kill(tx, cover.run, stop, cover.limit.notify, cover.breach(measure))
    if cover.shared and cover.shared.end_ns:
        reason += f"; it renews at {outbox.moment(cover.shared.end_ns):%Y-%m-%d %H:%M} UTC"
    alerts.alert_once(tx, cover, reason)
    return Refusal(run.info.id, cover.limit.name, reason, run.account.steps, ceiling=True)


def note_hit(tx: Transaction, run: RunRecord) -> None:
    if not run.history.hit_ceiling:
        run.history.hit_ceiling = True
        tx.changed(run)


def overspent(tx: Transaction, run: RunRecord, covers: list[Cover]) -> Refusal | None:
    """A call can cost more than its request showed, and a tool can run unasked or for too long."""
    for cover in covers:
        limit, account = cover.limit, cover.account
        if cover.kills and limit.stops:
            if account.nanos > limit.nanos:
                return hit(tx, run, cover, "nanos")
            if account.tokens > limit.tokens:
                return hit(tx, run, cover, "tokens")
            if account.tool_calls > limit.tool_calls:
                return hit(tx, run, cover, "tool_calls")
        elif cover.tool is not None and limit.stops and account.time_ns >= limit.time_ns:
            return hit(tx, run, cover, "time_ns")
    return None


def obey(tx: Transaction, run: RunRecord, verdicts: Sequence[Verdict], worker: str) -> None:
    for verdict in verdicts:
        run.history.looped |= verdict.loop and not verdict.shadow
        if verdict.action == "kill" and not verdict.shadow:
            kill(tx, run, Refusal(run.info.id, verdict.rule, verdict.reason, verdict.step), verdict.notify)
            continue
        flag = Flag(verdict.rule, verdict.action, verdict.reason, verdict.step, verdict.shadow)
        alerts.flag(tx, run, flag, verdict.notify)
        if verdict.action == "nudge" and not verdict.shadow:
            run.history.leave_note(worker, verdict.nudge)


class Kill(Operation[Refusal]):
    for_agents: ClassVar[bool] = True
    run_id: str
    rule: str = "manual"
    reason: str = ""
    by: str | None = None
    step: int | None = None
    notify: list[str] | None = None
    ceiling: bool = False
    loop: bool = False
    run: RunInfo | None = None  # these three describe a run that no guard has seen
    spent: Amount | None = None
    last_failed_tool: str | None = None

    def apply(self, tx: Transaction) -> Refusal:
        run = tx.run_or_new(structs.replace(self.run, id=self.run_id)) if self.run else tx.known_run(self.run_id)
        if run.kill:
            return run.kill
        if self.spent and not run.guarded:
            run.account.add(run.account.spent, -1)
            run.account.add(self.spent)
        run.history.looped |= self.loop
        reason = self.reason or "killed on request"
        step = run.account.steps if self.step is None else self.step
        if self.by and not reason.endswith(f"by {self.by}"):
            reason += f" (by {self.by})"
        stop = Refusal(self.run_id, self.rule, reason, step, ceiling=self.ceiling)
        return kill(tx, run, stop, self.notify, self._breach(tx, run), self.last_failed_tool)

    def _breach(self, tx: Transaction, run: RunRecord) -> Breach | None:
        for cover in run_covers(tx, [run]) if self.ceiling else ():
            if cover.limit.name == self.rule and (measure := cover.limit.passed_by(run.account.spent)):
                return cover.breach(measure)
        return None


class Resume(Operation[RunState]):
    """Lifts the kill, replaces the ceilings that are given, or both."""

    run_id: str
    by: str
    reason: str = ""
    ceilings: Ceilings = NO_CEILINGS

    def apply(self, tx: Transaction) -> RunState:
        run = tx.known_run(self.run_id)
        if run.history.erased:
            tx.delete_run(self.run_id)
            return structs.replace(state_of(tx, run), kill=None)
        if not run.kill and self.ceilings == NO_CEILINGS:
            raise TailstopError(f'the run "{self.run_id}" is not killed; give a ceiling if you mean to change one')
        history, stop = run.history, run.kill
        self._raise_ceilings(run)
        if history.breach and (fault := _still_spent(tx, run, history.breach)):
            raise TailstopError(fault)
        rule, step = (stop.rule, stop.step) if stop else (None, run.account.steps)
        history.resumes.append(Resumed(tx.now, self.by, self.reason, rule, step, self.ceilings))
        tx.changed(run)
        if stop:
            _lift(tx, run, stop)
        more = {"rule": rule, "step": step, "by": self.by, "reason": self.reason, "ceilings": self.ceilings.given()}
        outbox.send_about_run(tx, "run.resumed", run, history.notify, **more)
        return state_of(tx, run)

    def _raise_ceilings(self, run: RunRecord) -> None:
        """They go to the agent whose ceiling killed the run, else to the run."""
        if self.ceilings != NO_CEILINGS:
            history = run.history
            key = history.breach.account if history.breach else RUN
            history.raised[key] = history.raised.get(key, NO_CEILINGS).replaced(self.ceilings.given())


class ResumeRule(Operation[list[str]]):
    """Lifts every kill by one rule or budget, except where a ceiling is still spent. Returns the runs' ids."""

    rule: str
    by: str
    reason: str = ""
    ceilings: Ceilings = NO_CEILINGS

    def apply(self, tx: Transaction) -> list[str]:
        stored = (decode_run(record) for (record,) in tx.rows("SELECT record FROM runs WHERE changed IS NOT NULL"))
        ids = sorted(run.info.id for run in stored if run.kill and run.kill.rule == self.rule)
        resumed, faults = [], []
        for run in [run for run_id in ids if (run := tx.run(run_id)) and run.kill]:
            raised = dict(run.history.raised)
            try:
                resumed.append(Resume(run.info.id, self.by, self.reason, self.ceilings).apply(tx).id)
            except TailstopError as fault:
                run.history.raised = raised
                faults.append(fault)
        if faults and not resumed:
            raise faults[0]
        return resumed


def _still_spent(tx: Transaction, run: RunRecord, breach: Breach) -> str | None:
    """A ceiling counts as raised when `resume` or the configuration has put it above what was spent."""
    setting, measure = SETTINGS[breach.measure], breach.measure
    raised = run.history.raised.get(breach.account, NO_CEILINGS)
    if setting in raised.given():
        limit = getattr(limit_of("", raised), measure)
    else:
        limits = [cover.limit for cover in run_covers(tx, [run])]
        limits += [own[0] for _, own in tx.settings.chosen(run.info).others]
        unlisted = UNLIMITED if breach.budget == BACKSTOP else breach.limit  # it may be in the agent's own file
        limit = next((getattr(one, measure) for one in limits if one.name == breach.budget), unlisted)
    account = run.account_for(breach.account, tx.now)
    used = run.clock_ns(tx.now) - account.opened_ns if measure == "time_ns" else getattr(account, measure)
    if limit > max(breach.limit, used):
        return None
    option = "--" + setting.replace("_", "-")
    return (
        f'the run "{run.info.id}" has spent its budget "{breach.budget}"; resume it with a higher ceiling:'
        f" {option} above {in_words(measure, max(breach.limit, used))}"
    )


def _lift(tx: Transaction, run: RunRecord, stop: Refusal) -> None:
    history = run.history
    run.facts.resume(stop.rule, tx.now - history.killed_ns)
    run.kill, run.active_ns, run.due_ns = None, tx.now, tx.now
    run.entries.clear()
    history.breach, history.killed_ns, history.restart_due = None, 0, True
    history.usage_missing = history.errors = history.not_before_ns = 0
    history.nudges.clear()
