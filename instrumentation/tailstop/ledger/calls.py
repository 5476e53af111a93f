"""Admitting a call before it is made, and settling it afterwards.

`Admit` loads the run and the limits on the call, and asks the meter whether the call fits. The answer is one of:

- `Admitted`: the call's worst case is now held on each of its accounts, so calls beside it cannot spend that money;
- `Wait`: calls in flight are in the way, or the provider keeps failing, and nothing was recorded;
- `Rejected`: the run is killed or paused, or a budget is spent.

`Settle` replaces the hold with the real cost, shows the call to the rules, and kills the run if it has overspent.

Either may be sent twice. An admitted call is known by its hold, and a settled one by having none. Where that does
not give the first answer again, the run keeps a receipt. A call that passes two guards is the job of handover.py.
"""

import random
from typing import ClassVar, Literal

from msgspec import field, structs

from tailstop.core.accounts import Agent, Allowance, AppliedLimit, Overrun, RunInfo, bounded, charge_afterwards
from tailstop.core.budgets import LARGEST, Amount
from tailstop.core.events import NS_PER_SECOND, Mark, Step, ToolCall
from tailstop.core.holds import Busy, CallCost, Fits, binding_measure, fit, nearly_spent, pressure
from tailstop.core.meter import overspent
from tailstop.core.refusal import PAUSE, Refusal
from tailstop.core.runs import Flag
from tailstop.core.tool_dedupe import Report
from tailstop.ledger import alerts, handover, holds, memory
from tailstop.ledger.kills import begin_turn, enforce, kill, note_ceiling_hit
from tailstop.ledger.pauses import refusal_by_pause
from tailstop.ledger.records import LEASE_NS, Admitted, Hold, Receipt, Rejected, RunRecord, RunStatus, Wait
from tailstop.ledger.runs import enter, judge_clock, kill_in, lacks_ceiling, limits_on, see, status_of, too_many_agents
from tailstop.ledger.transaction import Operation, Transaction

WAIT_SECONDS = 0.02
MAX_MISSING_USAGE = 10  # replies in a row
FREE_ERRORS = 2  # in a row; the SDKs make this many retries with a backoff of their own
FIRST_BACKOFF_SECONDS = 0.25
LONGEST_BACKOFF_SECONDS = 10

CallOutcome = Literal["reported", "missing", "interrupted", "error", "rejected"]


class Admit(Operation[Admitted | Wait | Rejected]):
    for_agents: ClassVar[bool] = True
    run: RunInfo
    call_id: str
    cost: CallCost = field(default_factory=CallCost)
    agents: list[Agent] = []  # outermost first
    tool: str | None = None  # None for a model call
    source: str = ""  # the kind of guard that a tool call is passing through
    reports: list[Report] = []  # the tool calls that the request's transcript shows
    marks: list[Mark] = []
    at_most: dict[str, int] = {}  # limits on depth, agents and handoffs
    takes_over: tuple[str, str] | None = None  # the run and call of another guard's hold on this same request
    allowance: Allowance | None = None
    takes_advice: bool = True  # the guard can pass a nudge or budget pressure on to the model
    patient: bool = True  # False turns a wait into a refusal
    prompted: bool = False  # the request brings a new prompt from a person at a coding CLI

    def sole_run(self) -> str:
        return self.takes_over[0] if self.takes_over else self.run.id

    def apply(self, tx: Transaction) -> Admitted | Wait | Rejected:
        info, earlier = self.run, None
        if self.takes_over or self.tool is not None:
            info, earlier = handover.find(tx, self.run, self.call_id, self.takes_over, self.tool, self.source)
        chain = enter(tx, info)
        run = chain[0]
        if first_answer := self._first_answer(chain):
            return first_answer
        if self.prompted and run.kill:
            begin_turn(tx, run)
            enter(tx, info)

        agents, labels = (earlier.hold.agents, earlier.hold.labels) if earlier else (self.agents, self.labels_in(run))
        reported = {report.call.tool for report in self.reports} if self.reports and self.tool is None else ()
        tools = reported or _listed(self.tool)
        loaded = limits_on(tx, chain, agents, tools, allowance=self.allowance, labels=labels, at_ns=tx.now)
        limits = [applied for applied in loaded if applied.tool is None] if reported else loaded
        if earlier:
            handover.begin(tx, run, earlier)

        fits = fit(run, limits, self.cost, self.tool is not None)
        status = status_of(tx, chain, limits)
        refusal = status.refusal or refusal_by_pause(tx, chain, labels) or lacks_ceiling(tx, run, limits)
        if not refusal and self.marks:
            refusal = too_many_agents(run, self.marks, self.at_most)
        if not refusal and (wait := self._wait(tx, run, fits)):
            if self.patient:
                tx.discard()
                return wait
            refusal = Refusal(info.id, "busy", wait.reason, run.account.steps)

        # The reported tool calls have happened whether or not this call may, and they can kill the run.
        repeated = self._record_events(tx, run, loaded, with_marks=refusal is None)
        refusal = refusal or kill_in(chain)
        if not refusal and self.reports and (overrun := overspent(limits, tx.now)):
            refusal = enforce(tx, run, overrun)
        if not refusal and isinstance(fits, Overrun):
            refusal = enforce(tx, run, fits)
        if refusal:
            tx.count("refusals")
            if refusal.kind == "pause" and all(flag.action != "pause" for flag in run.history.flags):
                alerts.flag(tx, run, Flag(PAUSE, "pause", refusal.reason, refusal.step))
            run.history.keep_receipt(f"admit {self.call_id}", Receipt(None if refusal.killed else refusal, repeated))
            return Rejected(refusal, repeated)

        assert isinstance(fits, Fits)
        answer = self._admitted(tx, run, limits, fits, status, advise=self.takes_advice and not earlier)
        hold = self.new_hold(answer, tx.now, agents, labels)
        hold.limited_by, hold.partial, hold.source = fits.limited_by, fits.partial, self.source
        if earlier:
            handover.inherit(hold, run, earlier)
        holds.place(tx, chain, limits, self.call_id, hold)
        answer.step, answer.repeated = run.account.steps, repeated
        alerts.watch(tx, limits)
        return answer

    def labels_in(self, run: RunRecord) -> dict[str, str] | None:
        """The call's own labels, if they say anything else than the run's."""
        labels = self.run.labels
        return labels if labels and not labels.items() <= run.info.labels.items() else None

    def new_hold(self, answer: Admitted, now_ns: int, agents: list[Agent], labels: dict[str, str] | None) -> Hold:
        return Hold(answer, now_ns, now_ns + LEASE_NS, agents, self.tool, accounts=[], shared=[], labels=labels)

    def _first_answer(self, chain: list[RunRecord]) -> Admitted | Rejected | None:
        """None unless this operation has been applied before. A refusal by a kill holds only while the kill does."""
        run = chain[0]
        if hold := run.holds.get(self.call_id):
            return hold.answer
        receipt = run.history.receipts.get(f"admit {self.call_id}") if run.history.receipts else None
        if receipt and (refusal := receipt.refusal or kill_in(chain)):
            return Rejected(refusal, receipt.repeated)
        return None

    def _wait(self, tx: Transaction, run: RunRecord, fits: Fits | Overrun | Busy) -> Wait | None:
        if isinstance(fits, Busy):
            applied = fits.applied
            return Wait(WAIT_SECONDS, f'calls in flight take up the budget "{applied.limit.name}" of {applied.scope}')
        if run.history.not_before_ns > tx.now and self.tool is None and isinstance(fits, Fits):
            seconds = min(1.0, (run.history.not_before_ns - tx.now) / NS_PER_SECOND)
            return Wait(seconds, f"the provider has failed {run.history.errors} times in a row")
        return None

    def _record_events(
        self, tx: Transaction, run: RunRecord, limits: list[AppliedLimit], with_marks: bool
    ) -> list[int]:
        """Gives the positions of the reports that had been counted before."""
        repeated = []
        for position, report in enumerate(self.reports):
            if run.tally.counts(report):
                see(tx, run, report.call)
                _charge_reported(tx, run, report.call, limits)
            else:
                repeated.append(position)
        for mark in self.marks if with_marks else ():
            see(tx, run, mark)
        judge_clock(tx, run, self._worker)
        return repeated

    @property
    def _worker(self) -> str:
        return (self.agents[-1].worker or self.agents[-1].name) if self.agents else ""

    def _admitted(
        self, tx: Transaction, run: RunRecord, limits: list[AppliedLimit], fits: Fits, status: RunStatus, advise: bool
    ) -> Admitted:
        is_tool = self.tool is not None
        answer = Admitted(
            output_limit=fits.output_limit,
            for_budget=bool(fits.limited_by),
            held=Amount(fits.nanos, fits.tokens, steps=int(not is_tool), tool_calls=int(is_tool)),
            seconds_left=status.seconds_left,
            capped=status.capped,
        )
        if advise and (nudges := run.history.nudges):
            answer.nudge = nudges.pop(self._worker, None) or nudges.pop("", None)
        if advise and status.capped and not is_tool and run.account.steps:
            answer.pressure = pressure(run, limits, self.cost, fits, tx.now)
        return answer


class Settle(Operation[RunStatus]):
    for_agents: ClassVar[bool] = True
    run_id: str
    call_id: str
    event: Step | ToolCall
    outcome: CallOutcome = "reported"
    cut_short: bool = False  # the reply ended at the output limit that a budget set
    can_retry: bool = False
    key: int = 0  # these two make a tool call's Report
    source: str = ""
    remember: dict[int, bytes] = {}  # notes for `Recall`
    unheld: Admit | None = None  # what would have admitted a call that went ahead while the ledger was away

    def sole_run(self) -> str:
        return self.run_id

    def apply(self, tx: Transaction) -> RunStatus:
        run = self._hold_late(tx, self.unheld) if self.unheld else tx.run(self.run_id)
        if run is None:
            return RunStatus()
        chain = tx.chain(run) if run.info.parent_id else [run]
        if (hold := run.holds.get(self.call_id)) is None:
            return self._without_hold(tx, chain)

        # The hold names its shared accounts, so their limits are looked up only when one may have something to say.
        has_alerts = tx.settings.meter.has_shared_alerts
        at_ns = hold.at_ns if self.cut_short or has_alerts or hold.tool is not None else None
        limits = limits_on(tx, chain, hold.agents, _listed(hold.tool), labels=hold.labels, at_ns=at_ns)
        counted = self._is_first_report(run) or not hold.expires_ns
        if counted:
            self._charge(tx, run)
            see(tx, run, structs.replace(self.event, user_message=0) if hold.nudged else self.event)
            self._note_outcome(tx, run, hold)
        else:
            holds.cancel(tx, run, self.call_id)

        self._note_length(run, hold)
        retry = self.cut_short and self.can_retry and hold.partial
        if self.cut_short and not retry:
            refusal: Refusal | None = self._refuse_cut_reply(tx, run, hold, limits)
        else:
            overrun = overspent(limits, tx.now)
            refusal = enforce(tx, run, overrun) if overrun else None
        alerts.watch(tx, limits)
        if self.remember:
            memory.keep(tx, self.run_id, self.remember)

        status = status_of(tx, chain, limits)
        if refusal or retry or self.unheld or not counted:
            receipt = Receipt(None if refusal and refusal.killed else refusal, retry=retry, counted=counted)
            run.history.keep_receipt(f"settle {self.call_id}", receipt)
            _complete(status, receipt)
        return status

    def _without_hold(self, tx: Transaction, chain: list[RunRecord]) -> RunStatus:
        """The call has been settled already, or another guard has taken it over."""
        run, key = chain[0], f"settle {self.call_id}"
        if taken_over := handover.outcome(run, self.call_id):
            run.history.keep_receipt(key, taken_over)
        status = status_of(tx, chain, limits_on(tx, chain))
        _complete(status, run.history.receipts.get(key, Receipt()))
        return status

    def _hold_late(self, tx: Transaction, admit: Admit) -> RunRecord:
        """Places an empty hold, whatever the limits say, since the call has been made."""
        chain = enter(tx, admit.run)
        run = chain[0]
        if self.call_id not in run.holds and f"settle {self.call_id}" not in run.history.receipts:
            answer = Admitted(held=Amount(steps=int(admit.tool is None), tool_calls=int(admit.tool is not None)))
            hold = admit.new_hold(answer, tx.now, admit.agents, admit.labels_in(run))
            limits = limits_on(
                tx, chain, hold.agents, _listed(hold.tool), allowance=admit.allowance, labels=hold.labels, at_ns=tx.now
            )
            holds.place(tx, chain, limits, self.call_id, hold)
            for report in admit.reports:
                if run.tally.counts(report):
                    see(tx, run, report.call)
                    _charge_reported(tx, run, report.call, limits)
        return run

    def _is_first_report(self, run: RunRecord) -> bool:
        event = self.event
        return isinstance(event, Step) or not self.source or run.tally.counts(Report(event, self.key, self.source))

    def _charge(self, tx: Transaction, run: RunRecord) -> None:
        event = self.event
        figures = nanos, tokens, time_ns = event.cost_nanos, event.tokens, event.end_ns - event.start_ns
        if not (0 <= nanos <= LARGEST and 0 <= tokens <= LARGEST and 0 <= time_ns <= LARGEST):
            nanos, tokens, time_ns = map(bounded, figures)
        holds.release(tx, run, self.call_id, nanos, tokens, time_ns)
        run.active_ns = tx.now
        if isinstance(event, Step) and self.outcome in ("reported", "missing"):
            run.last_nanos, run.last_tokens, run.last_time_ns = nanos, tokens, time_ns
            if event.context_tokens > 0 and not event.estimated:
                run.longest_reply = max(run.longest_reply, tokens - event.context_tokens)

    def _note_outcome(self, tx: Transaction, run: RunRecord, hold: Hold) -> None:
        """Counts a model's errors and replies without usage, for as long as they come in a row."""
        history = run.history
        if hold.tool is not None:
            return
        if self.outcome == "reported":
            history.usage_missing = history.errors = history.not_before_ns = history.last_error_ns = 0
        elif self.outcome == "missing":
            history.errors = history.not_before_ns = 0
            history.usage_missing += self.event.cost_nanos > 0
            if history.usage_missing >= MAX_MISSING_USAGE:
                reason = f"{MAX_MISSING_USAGE} replies in a row reported no usage, so the run's cost is only a guess"
                kill(tx, run, Refusal(self.run_id, "missing-usage", reason, run.account.steps))
        elif self.outcome == "error" and hold.at_ns >= history.last_error_ns:  # parallel failures count as one
            history.errors += 1
            history.last_error_ns = tx.now
            if history.errors > FREE_ERRORS:
                doublings = min(history.errors - FREE_ERRORS - 1, 20)
                seconds = min(FIRST_BACKOFF_SECONDS * 2**doublings, LONGEST_BACKOFF_SECONDS) * random.uniform(0.5, 1)
                history.not_before_ns = tx.now + int(seconds * NS_PER_SECOND)

    def _note_length(self, run: RunRecord, hold: Hold) -> None:
        """Once a reply has outgrown its share of a budget, calls get all that is left, until a reply fits in that."""
        if self.cut_short:
            run.history.outgrown |= hold.partial
            handover.note_cut(run, hold)
        elif hold.limited_by and not hold.partial and self.outcome == "reported":
            run.history.outgrown = False

    def _refuse_cut_reply(self, tx: Transaction, run: RunRecord, hold: Hold, limits: list[AppliedLimit]) -> Refusal:
        """Only a budget that is spent kills. A stream that outgrew its share of one is refused, and may be retried."""
        tokens = hold.answer.output_limit or 0
        detail = f", and a reply was cut short at the {tokens:,} tokens that it could pay for"
        reason = f'the budget "{hold.limited_by}" is nearly spent{detail}'
        if applied := next((applied for applied in reversed(limits) if applied.limit.name == hold.limited_by), None):
            measure = binding_measure(applied)
            if not hold.partial or nearly_spent(applied, measure):
                return enforce(tx, run, Overrun(applied, measure, detail))
            note_ceiling_hit(tx, run)
            reason = f"a reply was cut short at its share of the budget, {tokens:,} tokens; a new attempt gets more"
        return Refusal(self.run_id, hold.limited_by, reason, run.account.steps, ceiling=True)


def _charge_reported(tx: Transaction, run: RunRecord, call: ToolCall, limits: list[AppliedLimit]) -> None:
    """A tool that shows only in the transcript has run already, so its budget can alert but not refuse."""
    charged = [applied for applied in limits if applied.tool in (None, call.tool)]
    charge_afterwards(call, charged, run.account)
    alerts.watch(tx, charged)
    own = [applied for applied in limits if applied.tool == call.tool]
    alerts.watch(tx, own, after_the_fact=True)
    if any(applied.limit.stops and applied.passed(tx.now) for applied in own):
        note_ceiling_hit(tx, run)


def _complete(status: RunStatus, receipt: Receipt) -> None:
    status.refusal = status.refusal or receipt.refusal
    status.retry = receipt.retry and not status.refusal
    status.counted, status.cut_elsewhere = receipt.counted, receipt.cut_elsewhere


def _listed(tool: str | None) -> list[str]:
    return [] if tool is None else [tool]
