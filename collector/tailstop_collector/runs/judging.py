"""Hands the runs that no guard has seen to the meter, and acts on its verdicts.

The ledger has judged a guarded run already, so that is only folded, for its story.
"""

from collections.abc import Iterable
from functools import partial

from tailstop.core.accounts import RUN, InnerAccounts, RunInfo
from tailstop.core.budgets import Amount
from tailstop.core.config import Config
from tailstop.core.meter import Meter, ObservedRun
from tailstop.core.runs import Flag
from tailstop.core.verdicts import Baselines, Verdict
from tailstop.ledger import Charge, CountFailures, Kill, Notify, Occurrence, Total
from tailstop_collector.runs.state import LedgerPort, Memo, Tracked, kill_of

FAILURES_AT_ONCE = 100  # in one transaction


class Judging:
    def __init__(self, config: Config, baselines: Baselines, ledger: LedgerPort) -> None:
        self.config, self.baselines = config, baselines
        self._ledger = ledger
        self._meter = Meter(config.with_built_ins(), baselines)

    def catch_up(self, run: Tracked) -> None:
        """Folds and judges the events that are new."""
        summary, fold, events, first = run.summary, run.memo.fold, run.assembly.events, run.assembly.first_event
        if run.guarded:
            see = partial(self._meter.see, fold.now.facts, task=summary.task, labels=summary.labels)
            for _ in fold.advance(events, first, see, run.checkpoints):
                pass
            return
        observed = self._observed(run.memo, RunInfo(run.id, summary.task, labels=summary.labels), run.killable)
        tokens, time_ns = summary.input_tokens + summary.output_tokens, summary.end_ns - summary.start_ns
        observed.expect(Amount(summary.cost_nanos, tokens, summary.steps, summary.tool_calls, time_ns))
        for verdict in fold.advance(events, first, observed.see, run.checkpoints):
            self.act(run, verdict)

    def watches_clock(self, task: str) -> bool:
        return self._meter.has_deadlines or self._meter.has_timed_rules(task)

    def by_clock(self, memo: Memo, task: str, labels: dict[str, str], run_now_ns: int) -> list[Verdict]:
        """What trips in a running run while nothing arrives. `run_now_ns` is the present by the run's own clock."""
        if not memo.live:
            return []
        return self._observed(memo, RunInfo("", task, labels=labels), killable=True).tick(run_now_ns)

    def act(self, run: Tracked, verdict: Verdict) -> None:
        memo, real = run.memo, not verdict.shadow
        memo.looped |= real and verdict.loop
        memo.hit_ceiling |= verdict.breach is not None
        if real and verdict.action == "kill" and (memo.kill or run.killable):
            if not memo.kill:
                self._kill(run, verdict)
            if memo.kill:
                return
        new = memo.flag(Flag(verdict.rule, verdict.action, verdict.reason, verdict.step, verdict.shadow))
        if new and real and verdict.action == "alert" and memo.live:
            self._ledger.do(Notify(run.info(), verdict.rule, verdict.reason, verdict.step, notify=verdict.notify))

    def charge(self, runs: Iterable[Tracked]) -> None:
        """Tells the budgets that many runs share, and a session's hook, what these have spent in all."""
        totals = [
            Total(run.info(), run.spent(), run.heard_ns, run.summary.by_session)
            for run in runs
            if (self._meter.has_shared_budgets or run.summary.by_session) and run.is_charged_by_spans
        ]
        if totals:
            self._ledger.do(Charge(totals))

    def count_failures(self, runs: Iterable[Tracked]) -> None:
        """Tells the ledger of each run that has just failed, unless a guard saw its end and has done so."""
        failures = []
        for run in runs:
            summary, memo = run.summary, run.memo
            if summary.failed and memo.live and not (memo.problem or summary.ended_by_guard) and summary.is_run:
                memo.problem = run.failure()
                if memo.problem:
                    failures.append(
                        Occurrence(memo.problem, run.id, summary.session or None, summary.labels, run.spent().nanos)
                    )
        for first in range(0, len(failures), FAILURES_AT_ONCE):
            self._ledger.do(CountFailures(failures[first : first + FAILURES_AT_ONCE]))

    def _observed(self, memo: Memo, info: RunInfo, killable: bool) -> ObservedRun:
        def wanted(name: str, kills: bool) -> bool:
            """Whether this limit's verdict would still change something."""
            if kills and (memo.kill or killable):
                return not memo.kill
            return all(flag.rule != name for flag in memo.flags)

        now = memo.fold.now
        if now.inner is None and self._meter.has_inner_budgets:
            now.inner = InnerAccounts()
        raised = memo.raised_by_account or ({RUN: memo.raised} if memo.raised else None)
        return ObservedRun(self._meter, info, now.facts, inner=now.inner, raised=raised, wanted=wanted)

    def _kill(self, run: Tracked, verdict: Verdict) -> None:
        """The webhook leaves now, before the spans are committed. If they never are, a resend finds the same kill."""
        kill = Kill(
            run_id=run.id,
            rule=verdict.rule,
            reason=verdict.reason,
            notify=verdict.notify,
            ceiling=verdict.breach is not None,
            loop=verdict.loop,
            breach=verdict.breach,
        )
        kill = run.describe(kill)
        if (refusal := self._ledger.do(kill)).killed:  # else the run's hook decides
            run.memo.kill, run.memo.problem = kill_of(refusal), kill.problem
