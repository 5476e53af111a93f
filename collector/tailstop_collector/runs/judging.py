"""Applies rules and budgets to the runs that no guard has seen. A guarded run is only folded, for its story."""

from collections.abc import Iterable, Sequence

from msgspec import structs

from tailstop.core.budgets import NO_CEILINGS, Amount, Limit, any_shared, passed, run_limits
from tailstop.core.config import Config
from tailstop.core.events import NS_PER_SECOND, Event
from tailstop.core.facts import Facts
from tailstop.core.meter import Baselines, Meter, Verdict
from tailstop.core.runs import Flag
from tailstop.ledger import Charge, Kill, Ledger, Notify, Total
from tailstop_collector.runs.state import Memo, Tracked, amount_of, kill_of


class Breach(Verdict):
    """A budget's verdict."""


class Judging:
    def __init__(self, config: Config, baselines: Baselines, ledger: Ledger) -> None:
        self.config, self.baselines = config, baselines
        self._ledger = ledger
        complete = config.with_built_ins()
        self._judge = Meter(complete, baselines)
        self._budgets = complete.budgets
        self._timed_budgets = any(budget.max_seconds is not None and budget.per == "run" for budget in self._budgets)
        self._usual_limits: dict[str, list[Limit]] = {}  # by task, for a run with no labels and no raised ceiling

    def catch_up(self, run: Tracked) -> None:
        """Folds and judges the events that are new."""
        task, labels, see = run.summary.task, run.summary.labels, self._judge.see
        limits = [] if run.guarded else self._limits_in_reach(run)

        def see_with_limits(facts: Facts, event: Event) -> Sequence[Verdict]:
            verdicts = see(facts, event, task, labels)
            return [*verdicts, *_breaches(limits, facts)] if limits else verdicts

        for verdict in run.memo.fold.advance(run.assembly.events, see_with_limits, run.checkpoints):
            if not run.guarded:
                self.act(run, verdict)
                limits = _pending(limits, run.memo, run.killable)

    def watches_clock(self, task: str) -> bool:
        return self._timed_budgets or self._judge.watches_clock(task)

    def by_clock(self, memo: Memo, task: str, labels: dict[str, str], run_now_ns: int) -> list[Verdict]:
        """What trips in a running run while nothing arrives. `run_now_ns` is the present by the run's own clock."""
        if not memo.live:
            return []
        facts = memo.fold.now.facts
        facts.latest_ns = max(facts.latest_ns, run_now_ns)
        limits = _pending(self._limits(memo, task, labels), memo, killable=True)
        return [*self._judge.tick(facts, run_now_ns, task, labels), *_breaches(limits, facts)]

    def act(self, run: Tracked, verdict: Verdict) -> None:
        memo, real = run.memo, not verdict.shadow
        ceiling = isinstance(verdict, Breach) and verdict.action == "kill"
        memo.looped |= real and verdict.loop
        memo.hit_ceiling |= ceiling
        if real and verdict.action == "kill" and (memo.kill or run.killable):
            if not memo.kill:
                kill = Kill(run.id, verdict.rule, verdict.reason, None, None, verdict.notify, ceiling, verdict.loop)
                self.kill(run, kill)
            return
        new = memo.flag(Flag(verdict.rule, verdict.action, verdict.reason, verdict.step, verdict.shadow))
        if new and real and verdict.action == "alert" and memo.live:
            self._ledger.do(Notify(run.info(), verdict.rule, verdict.reason, verdict.step, notify=verdict.notify))

    def kill(self, run: Tracked, kill: Kill) -> None:
        """The webhook leaves now, before the spans are committed. If they never are, a resend finds the same kill."""
        facts = run.memo.fold.now.facts
        kill = structs.replace(kill, run=run.info())
        if not run.guarded:
            spent, failed_tool = _spent(facts), facts.last_failed_tool or None
            kill = structs.replace(kill, step=facts.steps, spent=spent, last_failed_tool=failed_tool)
        run.memo.kill = kill_of(self._ledger.do(kill))

    def charge(self, runs: Iterable[Tracked]) -> None:
        """Tells the budgets that many runs share what these have spent in all."""
        if any_shared(self._budgets):
            totals = [Total(run.info(), run.spent(), run.heard_ns) for run in runs if run.memo.live and not run.guarded]
            if totals:
                self._ledger.do(Charge(totals))

    def _limits(self, memo: Memo, task: str, labels: dict[str, str]) -> list[Limit]:
        if labels or memo.raised or len(self._usual_limits) > 1000:
            return run_limits(self._budgets, task, labels, memo.raised or NO_CEILINGS)
        if task not in self._usual_limits:
            self._usual_limits[task] = run_limits(self._budgets, task, labels)
        return self._usual_limits[task]

    def _limits_in_reach(self, run: Tracked) -> list[Limit]:
        """None unless the run's totals pass one, since asking at each event is slow."""
        summary = run.summary
        limits = self._limits(run.memo, summary.task, summary.labels)
        tokens, seconds = summary.input_tokens + summary.output_tokens, (summary.end_ns - summary.start_ns) / 1e9
        if passed(limits, summary.cost_nanos, tokens, summary.steps, seconds, summary.tool_calls):
            return _pending(limits, run.memo, run.killable)
        return []


def _pending(limits: list[Limit], memo: Memo, killable: bool) -> list[Limit]:
    """Those that would still change something if they were passed."""
    flagged = {flag.rule for flag in memo.flags}
    return [
        limit
        for limit in limits
        if not (limit.stops and memo.kill) and (limit.name not in flagged or (limit.stops and killable))
    ]


def _breaches(limits: list[Limit], facts: Facts) -> list[Verdict]:
    found = (
        passed([limit], facts.cost_nanos, facts.tokens, facts.steps, facts.seconds, facts.tool_calls)
        for limit in limits
    )
    return [
        Breach(limit.name, "kill" if limit.stops else "alert", reason, facts.steps, notify=limit.notify)
        for limit, reason in filter(None, found)
    ]


def _spent(facts: Facts) -> Amount:
    return amount_of(facts.cost_nanos, facts.tokens, facts.steps, facts.tool_calls, int(facts.seconds * NS_PER_SECOND))
