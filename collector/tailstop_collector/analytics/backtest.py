"""What a configuration would have done to the stored runs."""

import heapq
from collections.abc import Callable
from functools import partial
from typing import Literal

from msgspec import Struct, field

from tailstop.core.budgets import BACKSTOP, NO_CEILINGS, Budget, Ceilings, limits_of
from tailstop.core.config import Config
from tailstop.core.events import NANOS_PER_USD
from tailstop.core.facts import Facts
from tailstop.core.rules import Action
from tailstop.core.runs import Outcome, RunSummary
from tailstop.core.selectors import selects
from tailstop.errors import TailstopError
from tailstop_collector.analytics.baselines import silences
from tailstop_collector.analytics.history import stored_events
from tailstop_collector.analytics.replay import Replayer, Trip, succeeded
from tailstop_collector.analytics.selection import Selection
from tailstop_collector.analytics.what_if import NOTE, WhatIf, WhatIfs
from tailstop_collector.store import Store


class Effect(Struct):
    runs: int = 0
    successes: int = 0
    saved_usd: float = 0.0  # what came after the kill, in the runs that did not succeed
    saved_tokens: int = 0

    def add(self, success: bool, nanos: int, tokens: int) -> None:
        self.runs += 1
        if success:
            self.successes += 1
        else:
            self.saved_usd += nanos / NANOS_PER_USD
            self.saved_tokens += tokens


class BacktestEntry(Struct):
    """One rule or budget, or something else in the file that would have changed the runs."""

    name: str
    kind: Literal["rule", "budget", "setting"]
    action: Literal[Action, "none"]
    shadow: bool = False
    replayed: bool = True
    note: str | None = None
    alone: Effect = field(default_factory=Effect)
    added: Effect = field(default_factory=Effect)  # runs that no other would kill, and what it saves by being sooner


class Hit(Struct):
    id: str
    task: str
    rule: str
    action: Action
    shadow: bool
    reason: str
    step: int
    steps: int
    outcome: Outcome | None
    success: bool
    cost_usd: float
    after_usd: float


class Backtest(Struct):
    entries: list[BacktestEntry]
    runs: int = 0
    steps: int = 0
    successes: int = 0
    assumed_successes: int = 0  # finished with no outcome
    cost_usd: float = 0.0
    estimated_runs: int = 0  # whose cost is partly an estimate
    killed: Effect = field(default_factory=Effect)  # by all rules and budgets together, without those in shadow
    hits: list[Hit] = []  # successful runs first, then the largest savings
    hits_total: int = 0
    what_ifs: list[WhatIf] = []
    what_if_note: str = NOTE


def backtest(
    store: Store,
    config: Config,
    selection: Selection,
    name: str | None = None,
    limit: int = 100,
    ceilings_given: Callable[[str], Ceilings] = lambda run_id: NO_CEILINGS,
    kind: str | None = None,
) -> Backtest:
    """`hits` lists the runs that would be killed.

    With a name, it lists those that this rule or budget trips on, and only the runs that it applies to are counted.
    `kind` chooses between a rule and a budget of one name.
    """
    replayer = Replayer(store, config)
    report = Backtest(_entries(store, replayer.config))
    entries = {(entry.name, str(entry.kind)): entry for entry in report.entries if entry.kind != "setting"}
    named = [source for source in entries if source[0] == name and kind in (None, source[1])]
    if name is not None and not named:
        known = ", ".join(dict(entries.keys()))
        raise TailstopError(f'no {kind or "rule or budget"} is named "{name}"; there are {known}')
    scopes = _scopes(replayer.config, named)
    ranked: list[tuple[bool, float, str, Hit]] = []
    what_ifs = WhatIfs(config)
    for run, events in stored_events(store, *selection.where()):
        if scopes and not any(applies(run.task, run.labels) for applies in scopes):
            continue
        what_ifs.add(run, events)
        facts, trips = replayer.replay(run, events)
        meets_backstop = any(trip.verdict.rule.partition(".")[0] == BACKSTOP for trip in trips)
        if meets_backstop and run.guarded and (given := ceilings_given(run.id)) != NO_CEILINGS:
            facts, trips = replayer.replay(run, events, given=given)
        _count(report, run, facts)
        if not trips:
            continue
        _credit(report, entries, succeeded(run), facts, trips)
        for trip in trips:
            if trip.kills if name is None else trip.source in named:
                hit = _hit(run, facts, trip)
                report.hits_total += 1
                keep = heapq.heappush if len(ranked) < limit else heapq.heappushpop
                keep(ranked, (hit.success, hit.after_usd, hit.id, hit))
                break
    report.hits = [hit for *_, hit in sorted(ranked, reverse=True)]
    report.what_ifs = what_ifs.results()
    return report


def _scopes(config: Config, named: list[tuple[str, str]]) -> list[Callable[[str, dict[str, str]], bool]]:
    """For each of these rules and budgets, whether it applies to a task and its labels."""
    rules = [rule for rule in config.rules if (rule.name, "rule") in named]
    budgets = [one for one in config.budgets if any((limit.name, "budget") in named for limit in limits_of(one))]
    return [*(partial(selects, rule.task, rule.labels) for rule in rules), *(budget.selects for budget in budgets)]


def _entries(store: Store, config: Config) -> list[BacktestEntry]:
    silent = silences(store, config)
    entries = []
    for rule in config.rules:
        skipped = "is switched off" if not rule.enabled else "watches a window of time" if rule.over else None
        note = f"not replayed, as it {skipped}" if skipped else silent.get(rule.name)
        entries.append(BacktestEntry(rule.name, "rule", rule.then, rule.shadow, not skipped, note))
    for budget in config.budgets:
        entries += _budget_entries(budget)
    not_replayed = {
        "policies": (
            config.policies,
            "a policy changes the requests, and so the replies; only their cost is estimated",
        ),
        "prices": (config.prices, "stored runs keep their cost until `tailstop reprice`"),
        "require_ceiling": (config.require_ceiling, "stored runs do not show the ceilings that their code set"),
    }
    for name, (given, cause) in not_replayed.items():
        if given:
            entries.append(BacktestEntry(name, "setting", "none", replayed=False, note=f"not replayed, as {cause}"))
    return entries


def _budget_entries(budget: Budget) -> list[BacktestEntry]:
    """The budget's own, and one for each alert that comes with it."""
    entries = [
        BacktestEntry(limit.name, "budget", "kill" if limit.stops and budget.per != "tool" else "alert")
        for limit in limits_of(budget)
    ]
    own = entries[0]
    guard_only = " and ".join(name for name in ("max_concurrent", "max_output_tokens") if getattr(budget, name))
    if budget.shared or not budget.enabled:
        cause = "its account is kept apart from any one run" if budget.enabled else "it is switched off"
        for entry in entries:
            entry.replayed, entry.note = False, f"not replayed, as {cause}"
    elif guard_only and budget.ceilings == NO_CEILINGS:
        own.replayed, own.note = False, f"not replayed, as only a guard can apply {guard_only}"
    elif guard_only:
        own.note = f"replayed without {guard_only}, which only a guard can apply"
    elif budget.per == "tool" and budget.then == "stop":
        own.note = "replayed as an alert; a guard would refuse the tool and let the run go on"
    return entries


def _count(report: Backtest, run: RunSummary, facts: Facts) -> None:
    report.runs += 1
    report.steps += facts.steps
    report.cost_usd += run.cost_usd
    report.estimated_runs += run.cost_estimated
    if succeeded(run):
        report.successes += 1
        report.assumed_successes += run.outcome is None


def _credit(
    report: Backtest, entries: dict[tuple[str, str], BacktestEntry], success: bool, facts: Facts, trips: list[Trip]
) -> None:
    end = Trip(trips[0].verdict, facts.cost_nanos, facts.tokens)
    kills = [trip for trip in trips if trip.kills]
    if kills:
        report.killed.add(success, *_between(kills[0], end))
    for trip in {trip.source: trip for trip in reversed(trips)}.values():
        entry = entries[trip.source]
        if entry.action != "kill":
            entry.alone.add(success, 0, 0)
            continue
        entry.alone.add(success, *_between(trip, end))
        other = next((kill for kill in kills if kill is not trip), None)
        entry.added.add(success, *_between(trip, other or end))
        if other:
            entry.added.runs -= 1
            entry.added.successes -= success


def _between(first: Trip, second: Trip) -> tuple[int, int]:
    return max(0, second.cost_nanos - first.cost_nanos), max(0, second.tokens - first.tokens)


def _hit(run: RunSummary, facts: Facts, trip: Trip) -> Hit:
    verdict = trip.verdict
    return Hit(
        id=run.id,
        task=run.task,
        rule=verdict.rule,
        action=verdict.action,
        shadow=verdict.shadow,
        reason=verdict.reason,
        step=verdict.step,
        steps=facts.steps,
        outcome=run.outcome,
        success=succeeded(run),
        cost_usd=run.cost_usd,
        after_usd=(facts.cost_nanos - trip.cost_nanos) / NANOS_PER_USD,
    )
