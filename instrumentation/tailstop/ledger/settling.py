"""What follows a call: its real cost replaces its hold, and the rules see it."""

import random
from typing import ClassVar, Literal

from msgspec import structs

from tailstop.core.budgets import LARGEST, UNLIMITED, Amount, Measure
from tailstop.core.events import NS_PER_SECOND, Step, ToolCall
from tailstop.core.refusal import Refusal
from tailstop.core.tool_dedupe import Report
from tailstop.ledger import alerts, holds, memory
from tailstop.ledger.admitting import Admit
from tailstop.ledger.answers import Admitted, RunStatus
from tailstop.ledger.covers import Cover, call_covers
from tailstop.ledger.kills import hit, kill, note_hit, overspent
from tailstop.ledger.records import LEASE_NS, Hold, RunRecord
from tailstop.ledger.room import nearly_spent
from tailstop.ledger.runs import enter, see, standing
from tailstop.ledger.transaction import Operation, Transaction

MOST_MISSING = 10  # replies in a row without usage
FREE_ERRORS = 2  # in a row; the SDKs make this many retries with a backoff of their own
FIRST_BACKOFF_SECONDS = 0.25
LONGEST_BACKOFF_SECONDS = 10

Outcome = Literal["reported", "missing", "interrupted", "error", "rejected"]


class Settle(Operation[RunStatus]):
    for_agents: ClassVar[bool] = True
    run_id: str
    call_id: str
    event: Step | ToolCall
    outcome: Outcome = "reported"
    cut_short: bool = False
    can_retry: bool = False
    key: int = 0  # these two make a tool call's Report
    source: str = ""
    remember: dict[int, bytes] = {}
    unheld: Admit | None = None  # what would have admitted a call that went ahead while the ledger was away

    def sole_run(self) -> str:
        return self.run_id

    def apply(self, tx: Transaction) -> RunStatus:
        run = self._hold_late(tx, self.unheld) if self.unheld else tx.run(self.run_id)
        if run is None:
            return RunStatus()
        chain = tx.chain(run) if run.info.parent_id else [run]
        if (hold := run.holds.get(self.call_id)) is None:
            result = standing(tx, chain, call_covers(tx, chain))
            if self.call_id in run.history.taken_over:
                result.counted, result.cut_elsewhere = False, run.history.taken_over.pop(self.call_id)
            return result
        at_ns = hold.at_ns if self.cut_short or tx.settings.alerts or hold.tool is not None else None
        covers = call_covers(tx, chain, hold.agents, _listed(hold.tool), None, at_ns)
        counted = self._is_first_report(run) or not hold.expires_ns
        if counted:
            self._charge(tx, run)
            see(tx, run, structs.replace(self.event, user_message=0) if hold.nudged else self.event)
            self._note_outcome(tx, run, hold)
        else:
            holds.cancel(tx, run, self.call_id)
        if self.cut_short and hold.took_from in run.history.taken_over:
            run.history.taken_over[hold.took_from] = True
        retry = self.cut_short and self.can_retry and hold.partial
        if hold.limited_by and self.outcome == "reported" and not (self.cut_short or hold.partial):
            run.history.outgrown = False
        run.history.outgrown |= self.cut_short and hold.partial
        stop = self._cut(tx, run, hold, covers) if self.cut_short and not retry else overspent(tx, run, covers)
        if tx.settings.alerts:
            alerts.watch(tx, covers)
        if self.remember:
            memory.keep(tx, self.run_id, self.remember)
        result = standing(tx, chain, covers)
        result.refusal, result.counted = result.refusal or stop, counted
        result.retry = retry and not result.refusal
        return result

    def _hold_late(self, tx: Transaction, admit: Admit) -> RunRecord:
        chain = enter(tx, admit.run)
        run = chain[0]
        if self.call_id not in run.holds and self.call_id not in run.history.settled_late:
            answer = Admitted(held=Amount(steps=int(admit.tool is None), tool_calls=int(admit.tool is not None)))
            hold = Hold(answer, tx.now, tx.now + LEASE_NS, admit.agents, admit.tool, [], [])
            covers = call_covers(tx, chain, admit.agents, _listed(admit.tool), admit.allowance, tx.now)
            holds.place(tx, chain, covers, self.call_id, hold)
            for report in admit.reports:
                if run.tally.counts(report):
                    see(tx, run, report.call)
        if self.call_id in run.holds:
            run.history.settled_late = [*run.history.settled_late[-31:], self.call_id]
        return run

    def _charge(self, tx: Transaction, run: RunRecord) -> None:
        event = self.event
        figures = nanos, tokens, time_ns = event.cost_nanos, event.tokens, event.end_ns - event.start_ns
        if not (0 <= nanos <= LARGEST and 0 <= tokens <= LARGEST and 0 <= time_ns <= LARGEST):
            nanos, tokens, time_ns = (min(max(figure, 0), LARGEST) for figure in figures)
        holds.release(tx, run, self.call_id, nanos, tokens, time_ns)
        run.active_ns = tx.now
        if isinstance(event, Step) and self.outcome in ("reported", "missing"):
            run.last_nanos, run.last_tokens, run.last_time_ns = nanos, tokens, time_ns
            if 0 < event.context_tokens < tokens - run.longest_reply and not event.estimated:
                run.longest_reply = tokens - event.context_tokens

    def _is_first_report(self, run: RunRecord) -> bool:
        event = self.event
        return isinstance(event, Step) or not self.source or run.tally.counts(Report(event, self.key, self.source))

    def _note_outcome(self, tx: Transaction, run: RunRecord, hold: Hold) -> None:
        history = run.history
        if hold.tool is not None:
            return
        if self.outcome == "reported":
            history.usage_missing = history.errors = history.not_before_ns = history.last_error_ns = 0
        elif self.outcome == "missing":
            history.errors = history.not_before_ns = 0
            history.usage_missing += self.event.cost_nanos > 0
            if history.usage_missing >= MOST_MISSING:
                reason = f"{MOST_MISSING} replies in a row reported no usage, so the run's cost is only a guess"
                kill(tx, run, Refusal(self.run_id, "missing-usage", reason, run.account.steps))
        elif self.outcome == "error" and hold.at_ns >= history.last_error_ns:  # parallel failures count as one
            history.errors += 1
            history.last_error_ns = tx.now
            if history.errors > FREE_ERRORS:
                doublings = min(history.errors - FREE_ERRORS - 1, 20)
                seconds = min(FIRST_BACKOFF_SECONDS * 2**doublings, LONGEST_BACKOFF_SECONDS) * random.uniform(0.5, 1)
                history.not_before_ns = tx.now + int(seconds * NS_PER_SECOND)

    def _cut(self, tx: Transaction, run: RunRecord, hold: Hold, covers: list[Cover]) -> Refusal:
        """Only a budget that is spent kills. A stream that outgrew its share of one is refused, and may be retried."""
        tokens = hold.answer.output_limit or 0
        detail = f", and a reply was cut short at the {tokens:,} tokens that it could pay for"
        for cover in reversed(covers):
            if cover.limit.name == hold.limited_by:
                limit, account = cover.limit, cover.account
                tokens_bind = account.tokens / (limit.tokens or 1) > account.nanos / (limit.nanos or 1)
                measure: Measure = "tokens" if limit.nanos == UNLIMITED or tokens_bind else "nanos"
                if not hold.partial or nearly_spent(cover, measure):
                    return hit(tx, run, cover, measure, detail)
                note_hit(tx, run)
                reason = f"a reply was cut short at its share of the budget, {tokens:,} tokens; a new attempt gets more"
                return Refusal(self.run_id, limit.name, reason, run.account.steps, ceiling=True)
        reason = f'the budget "{hold.limited_by}" is nearly spent{detail}'
        return Refusal(self.run_id, hold.limited_by, reason, run.account.steps, ceiling=True)


def _listed(tool: str | None) -> list[str]:
    return [] if tool is None else [tool]
