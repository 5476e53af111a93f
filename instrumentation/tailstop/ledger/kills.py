"""Killing and resuming runs, and acting on what the meter says."""

from collections.abc import Sequence
from typing import ClassVar

from msgspec import field, structs

from tailstop.core.accounts import RUN, Breach, Overrun, RunInfo
from tailstop.core.budgets import (
    BACKSTOP,
    NO_CEILINGS,
    SETTINGS,
    UNLIMITED,
    Amount,
    Ceilings,
    in_words,
    limit_of,
)
from tailstop.core.meter import by_turn
from tailstop.core.problems import Signature, of_kill
from tailstop.core.refusal import Refusal
from tailstop.core.rules import BUILT_IN_RULES, LOOP
from tailstop.core.runs import Flag
from tailstop.core.verdicts import Verdict
from tailstop.core.webhooks import DRILL_LABEL
from tailstop.errors import TailstopError
from tailstop.ledger import alerts, outbox, problems
from tailstop.ledger.queries import RunState, state_of, used_of
from tailstop.ledger.records import Resumed, RunRecord
from tailstop.ledger.transaction import Operation, Transaction, decode_run, new_request_id

BY_HAND = "manual"  # the rule of a person's kill


def kill(
    tx: Transaction,
    run: RunRecord,
    refusal: Refusal,
    notify: list[str] | None = None,
    breach: Breach | None = None,
    last_failed_tool: str | None = None,
    problem: Signature | None = None,
) -> Refusal:
    """The first kill stands."""
    if run.kill:
        return run.kill
    tx.changed(run)
    tx.count("kills")
    run.kill = refusal = structs.replace(refusal, killed=True, enforced=run.guarded or run.history.hooked)
    run.stop_clock(tx.now)
    history = run.history
    history.killed_ns, history.breach, history.notify = tx.now, breach, notify
    history.hit_ceiling |= refusal.ceiling
    info = run.info
    history.problem = problem or of_kill(info.task, run.facts, refusal.rule, for_loop=False)
    counted = problems.count(
        tx, problems.Occurrence(history.problem, info.id, info.session, info.labels, run.account.nanos)
    )
    history.digested = not (counted.is_news or refusal.rule == BY_HAND or DRILL_LABEL in info.labels)
    outbox.send_about_run(
        tx,
        "run.killed",
        run,
        notify,
        rule=refusal.rule,
        reason=refusal.reason,
        step=refusal.step,
        enforced=refusal.enforced,
        last_failed_tool=last_failed_tool or run.facts.last_failed_tool or None,
        snapshot=run.info.snapshot,
        **counted.fields,
    )
    return refusal


def enforce(tx: Transaction, run: RunRecord, overrun: Overrun) -> Refusal:
    """A run's or an agent's ceiling kills its run. Any other refuses this call, and alerts once."""
    applied, reason = overrun.applied, overrun.reason(tx.now)
    limit = applied.limit
    note_ceiling_hit(tx, run)
    if applied.kills:
        owner = tx.known_run(applied.run.info.id)
        refusal = Refusal(owner.info.id, limit.name, reason, owner.account.steps, ceiling=True)
        return kill(tx, owner, refusal, limit.notify, overrun.breach)
    if applied.shared and applied.shared.end_ns:
        reason += f"; it renews at {outbox.moment(applied.shared.end_ns):%Y-%m-%d %H:%M} UTC"
    alerts.alert_once(tx, applied, reason)
    return Refusal(run.info.id, limit.name, reason, run.account.steps, ceiling=True)


def note_ceiling_hit(tx: Transaction, run: RunRecord) -> None:
    if not run.history.hit_ceiling:
        run.history.hit_ceiling = True
        tx.changed(run)


def obey(tx: Transaction, run: RunRecord, verdicts: Sequence[Verdict], worker: str) -> None:
    for verdict in verdicts:
        run.history.looped |= verdict.loop and not verdict.shadow
        if verdict.action == "kill" and not verdict.shadow:
            problem = of_kill(run.info.task, run.facts, verdict.rule, for_loop=verdict.loop)
            refusal = Refusal(run.info.id, verdict.rule, verdict.reason, verdict.step)
            kill(tx, run, refusal, verdict.notify, problem=problem)
            continue
        flag = Flag(verdict.rule, verdict.action, verdict.reason, verdict.step, verdict.shadow)
        alerts.flag(tx, run, flag, verdict.notify)
        if verdict.action == "nudge" and not verdict.shadow:
            run.history.leave_note(worker, verdict.nudge)


class Kill(Operation[Refusal]):
    for_agents: ClassVar[bool] = True
    run_id: str
    rule: str = BY_HAND
    reason: str = ""
    by: str | None = None
    step: int | None = None
    notify: list[str] | None = None
    ceiling: bool = False
    loop: bool = False
    run: RunInfo | None = None  # these three describe a run that no guard has seen
    spent: Amount | None = None
    last_failed_tool: str | None = None
    breach: Breach | None = None  # the ceiling that such a run has passed
    request_id: int = field(default_factory=new_request_id)
    problem: Signature | None = None  # by the collector's facts, for a run that no guard has seen

    def apply(self, tx: Transaction) -> Refusal:
        tx.once(self.request_id, bool, lambda: self._kill(tx))  # a second copy must not undo a resume
        run = tx.known_run(self.run_id)
        killed = not self._is_for_the_hook(run)
        return run.kill or structs.replace(self._refusal(run), killed=killed, enforced=run.guarded)

    def _is_for_the_hook(self, run: RunRecord) -> bool:
        """Telemetry tells of a loop later than the hook does, perhaps when the person has begun another turn."""
        return run.history.hooked and self.loop and self.rule == LOOP

    def _kill(self, tx: Transaction) -> bool:
        run = tx.run_or_new(structs.replace(self.run, id=self.run_id)) if self.run else tx.known_run(self.run_id)
        if run.kill or self._is_for_the_hook(run):
            return False
        if self.spent and not run.guarded:
            run.account.set_spent(self.spent)
        run.history.looped |= self.loop
        kill(tx, run, self._refusal(run), self.notify, self.breach, self.last_failed_tool, self.problem)
        return True

    def _refusal(self, run: RunRecord) -> Refusal:
        reason = self.reason or "killed on request"
        if self.by and not reason.endswith(f"by {self.by}"):
            reason += f" (by {self.by})"
        step = run.account.steps if self.step is None else self.step
        return Refusal(self.run_id, self.rule, reason, step, ceiling=self.ceiling)


class Resume(Operation[RunState]):
    """Lifts the kill, replaces the ceilings that are given, or both."""

    run_id: str
    by: str
    reason: str = ""
    ceilings: Ceilings = NO_CEILINGS
    request_id: int = field(default_factory=new_request_id)

    def apply(self, tx: Transaction) -> RunState:
        tx.once(self.request_id, type(None), lambda: self.resume(tx))
        return state_of(tx, tx.run(self.run_id) or RunRecord(RunInfo(self.run_id, "")))

    def resume(self, tx: Transaction) -> None:
        run = tx.known_run(self.run_id)
        if run.history.erased:  # only its kill was left
            tx.delete_run(self.run_id)
            return
        if not run.kill and self.ceilings == NO_CEILINGS:
            raise TailstopError(f'the run "{self.run_id}" is not killed; give a ceiling if you mean to change one')
        history, refusal = run.history, run.kill
        self._raise_ceilings(run)
        if history.breach and (fault := _still_spent(tx, run, history.breach)):
            raise TailstopError(fault)
        rule, step = (refusal.rule, refusal.step) if refusal else (None, run.account.steps)
        why = refusal.reason if refusal else ""
        history.resumes.append(Resumed(tx.now, self.by, self.reason, rule, step, self.ceilings, why))
        tx.changed(run)
        if refusal:
            _lift(tx, run, refusal)
        more = {"rule": rule, "step": step, "by": self.by, "reason": self.reason, "ceilings": self.ceilings.given()}
        outbox.send_about_run(tx, "run.resumed", run, history.notify, **more)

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
    request_id: int = field(default_factory=new_request_id)

    def apply(self, tx: Transaction) -> list[str]:
        return tx.once(self.request_id, list[str], lambda: self._resume_all(tx))

    def _resume_all(self, tx: Transaction) -> list[str]:
        stored = (decode_run(record) for (record,) in tx.rows("SELECT record FROM runs WHERE changed IS NOT NULL"))
        ids = sorted(run.info.id for run in stored if run.kill and run.kill.rule == self.rule)
        resumed, faults = [], []
        for run in [run for run_id in ids if (run := tx.run(run_id)) and run.kill]:
            raised = dict(run.history.raised)
            try:
                Resume(run.info.id, self.by, self.reason, self.ceilings).resume(tx)
                resumed.append(run.info.id)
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
        meter = tx.settings.meter
        limits = [applied.limit for applied in by_turn(meter.run_limits([run]))]
        limits += [own[0] for _, own in meter.selected(run.info.task, run.info.labels).inner]
        unlisted = UNLIMITED if breach.budget == BACKSTOP else breach.limit  # it may be in the agent's own file
        limit = next((getattr(one, measure) for one in limits if one.name == breach.budget), unlisted)
    used = used_of(tx, run, breach)
    if limit > max(breach.limit, used):
        return None
    option = "--" + setting.replace("_", "-")
    return (
        f'the run "{run.info.id}" has spent its budget "{breach.budget}"; resume it with a higher ceiling:'
        f" {option} above {in_words(measure, max(breach.limit, used))}"
    )


def _lift(tx: Transaction, run: RunRecord, refusal: Refusal) -> None:
    history = run.history
    run.facts.resume(refusal.rule, tx.now - history.killed_ns)
    run.kill, run.active_ns, run.due_ns = None, tx.now, tx.now
    run.entries.clear()
    history.breach, history.killed_ns, history.restart_due = None, 0, True
    history.usage_missing = history.errors = history.not_before_ns = 0
    history.nudges.clear()


def ends_only_the_turn(run: RunRecord) -> bool:
    """Whether a person's next prompt lifts the run's kill: it is by a built-in rule, or by the backstop of one turn."""
    if not run.kill or run.history.erased:
        return False
    return breach.for_turn if (breach := run.history.breach) else run.kill.rule == LOOP


def begin_turn(tx: Transaction, run: RunRecord) -> None:
    """A person at a coding CLI has sent a prompt. Unlike a resume, this leaves the rules as they were."""
    facts, history, refusal = run.facts, run.history, run.kill
    if refusal and not ends_only_the_turn(run):
        return
    facts.resume(LOOP)
    built_in = [rule.name for rule in BUILT_IN_RULES]
    facts.tripped = tuple(rule for rule in facts.tripped if rule not in built_in)
    facts.nudged_for = {rule: steps for rule, steps in (facts.nudged_for or {}).items() if rule not in built_in}
    facts.turns.end()
    history.nudges.clear()
    if refusal:
        resumed = Resumed(tx.now, "a new prompt", "", refusal.rule, refusal.step, NO_CEILINGS, refusal.reason)
        history.resumes.append(resumed)
        run.kill, run.active_ns, run.due_ns = None, tx.now, tx.now
        history.breach, history.killed_ns, history.restart_due = None, 0, False
        tx.changed(run)
        more = {
            "rule": resumed.rule,
            "step": resumed.step,
            "by": resumed.by,
            "reason": "",
            "ceilings": NO_CEILINGS.given(),
        }
        outbox.send_about_run(tx, "run.resumed", run, history.notify, **more)
