"""The meter says which limits apply to a run or a call, and what the rules and budgets make of it.

It is pure: the caller loads the state, hands over the time, and saves the outcome. There are two ways in.

- Before a call, the ledger asks `Meter.run_limits` and `Meter.shared_budgets` what applies, `holds.fit` whether the
  call fits, and the functions below whether a limit is already spent. Rules see each event through `Meter.see`.
- After the fact, the collector and backtests hand each event to `ObservedRun.see`, which asks the same methods.

So both ways give the same verdicts, except that a guard refuses the call that would pass a limit, while an
observed run is found out by that call.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache

from msgspec import Struct, structs

from tailstop.core.accounts import (
    RUN,
    Account,
    Agent,
    Allowance,
    AppliedLimit,
    InnerAccounts,
    MeteredRun,
    Overrun,
    RunInfo,
    SharedAccount,
    SharedBudget,
    charge_afterwards,
)
from tailstop.core.budgets import (
    NO_CEILINGS,
    UNLIMITED,
    Amount,
    Budget,
    Ceilings,
    Limit,
    Measure,
    Spending,
    limit_of,
    limits_of,
)
from tailstop.core.config import Config
from tailstop.core.events import Event, Mark, Step, ToolCall
from tailstop.core.facts import Facts
from tailstop.core.verdicts import Baselines, RuleSet, Verdict
from tailstop.core.webhooks import DRILL_LABEL

CEILING = "ceiling"  # the name of a limit that was given in code, in a header or with `resume`


class Selected(Struct):
    """The budgets that select a task and its labels, by where their accounts are kept."""

    whole_run: list[Limit] = []
    inner: list[tuple[Budget, list[Limit]]] = []  # for an agent or a tool in the run
    shared: list[tuple[Budget, list[Limit]]] = []
    resolved: dict[object, tuple[list[Limit], Ceilings]] = {}  # a cache for `Meter.run_limits`


class Meter:
    def __init__(self, config: Config, baselines: Baselines | None = None) -> None:
        """`config` must already hold the built-in rules and budgets that are wanted."""
        rules = RuleSet(config, baselines)
        self.see, self.tick, self.has_timed_rules = rules.see, rules.tick, rules.has_timed_rules
        self._budgets = [(budget, limits_of(budget)) for budget in config.budgets]
        self._select = lru_cache(4096)(self._selected_by)
        self.has_shared_budgets = any(budget.shared for budget in config.budgets)
        self.has_inner_budgets = any(not budget.shared and budget.per != "run" for budget in config.budgets)
        self.has_shared_alerts = any(one.shared and not limit.stops for one, its in self._budgets for limit in its)
        self.has_deadlines = any(budget.max_seconds is not None and budget.per == "run" for budget in config.budgets)

    def selected(self, task: str, labels: Mapping[str, str]) -> Selected:
        return self._select(task, *labels.items())

    def run_limits(self, chain: Sequence[MeteredRun], *, deciding: bool = False) -> list[AppliedLimit]:
        """The limits on each run as a whole. `chain` is a run and then those around it.

        A guard stops at the first limit that is in the way. `deciding` leaves out those that cannot be the first.
        """
        applied = []
        around = NO_CEILINGS
        for run in reversed(chain):
            info, raised = run.info, run.raised.get(RUN)
            selected = self._select(info.task, *info.labels.items())
            key = (info.ceilings, info.lower_only, raised, around, deciding)
            if (found := selected.resolved.get(key)) is None:
                if len(selected.resolved) >= 256:
                    selected.resolved.clear()
                limits, chosen = _resolve(selected.whole_run, info, raised, around)
                found = selected.resolved[key] = _without_covered(limits) if deciding else limits, chosen
            limits, around = found
            for limit in limits:
                applied.append(AppliedLimit(limit, run.account, run))
        return applied

    def inner_limits(
        self,
        chain: Sequence[MeteredRun],
        now_ns: int,
        agents: Sequence[Agent] = (),
        tools: Collection[str] = (),
        allowance: Allowance | None = None,
    ) -> list[AppliedLimit]:
        """The limits on these agents and tools, and on the allowance."""
        run, applied = chain[0], []
        for agent in agents:
            if agent.ceilings != NO_CEILINGS:
                limits, key = [limit_of(f"agent:{agent.name}", agent.ceilings)], f"worker\n{agent.name}\n{agent.worker}"
                applied += _apply(limits, run, key, now_ns, scope=f'the agent "{agent.name}"', kills=True)
        if allowance:
            limits, key = [limit_of(allowance.name, allowance.ceilings)], f"allowance\n{allowance.name}"
            applied += _apply(limits, run, key, now_ns, scope=f'the "{allowance.name}" allowance', kills=False)
        for member in chain if agents or tools else ():
            for budget, limits in self.selected(member.info.task, member.info.labels).inner:
                for value in _account_values(budget, member.info, member.info.labels, agents, tools):
                    key, scope = f"{budget.per}\n{budget.name}\n{value}", f'the {budget.per} "{value}"'
                    tool = value if budget.per == "tool" else None
                    applied += _apply(limits, member, key, now_ns, scope=scope, kills=tool is None, tool=tool)
        return applied

    def shared_budgets(
        self,
        chain: Sequence[MeteredRun],
        at_ns: int,
        agents: Sequence[Agent] = (),
        tools: Collection[str] = (),
        call_labels: Mapping[str, str] | None = None,
    ) -> dict[bytes, SharedBudget]:
        """By their accounts' keys. A call's own labels outrank its run's, since two callers may use one run id."""
        found: dict[bytes, SharedBudget] = {}
        for run in chain if DRILL_LABEL not in chain[0].info.labels else ():
            labels = {**run.info.labels, **call_labels} if call_labels and run is chain[0] else run.info.labels
            for budget, limits in self.selected(run.info.task, labels).shared:
                for value in _account_values(budget, run.info, labels, agents, tools):
                    empty = SharedAccount.empty(budget, value, at_ns)
                    found.setdefault(empty.key, SharedBudget(empty, limits, run))
        return found

    def _selected_by(self, task: str, *labels: tuple[str, str]) -> Selected:
        selected, by_name = Selected(), dict(labels)
        for budget, limits in self._budgets:
            if not budget.selects(task, by_name):
                continue
            if budget.shared:
                selected.shared.append((budget, limits))
            elif budget.per == "run":
                selected.whole_run += limits
            else:
                selected.inner.append((budget, limits))
        return selected


def _resolve(
    budgeted: list[Limit], run: RunInfo, raised: Ceilings | None, around: Ceilings
) -> tuple[list[Limit], Ceilings]:
    """One run's limits, and the ceilings that a user chose for it or, as `around` says, for a run around it."""
    chosen = around if run.lower_only else around.lowered(run.ceilings)
    for limit in budgeted:
        if limit.caps:
            chosen = chosen.lowered(limit.ceilings)
    limits = [kept for limit in budgeted if (kept := limit.beside(chosen) if limit.backstop else limit)]
    if run.ceilings != NO_CEILINGS:
        limits.append(limit_of(CEILING, run.ceilings))
    if raised:  # a person's ceilings replace all others of their kind, and hold even where there were none
        limits = [*(limit.raised(raised) for limit in limits), limit_of(CEILING, raised)]
    return limits, chosen


def _without_covered(limits: list[Limit]) -> list[Limit]:
    """Leaves out each limit that stops calls and, in every measure, is no lower than one before it."""
    kept, lowest = [], [UNLIMITED] * 6
    for limit in limits:
        if limit.stops and not limit.backstop and limit.concurrent == UNLIMITED:
            levels = limit.nanos, limit.tokens, limit.steps, limit.tool_calls, limit.time_ns, limit.output
            before, lowest = lowest, list(map(min, lowest, levels))
            if lowest == before:
                continue
        kept.append(limit)
    return kept


def note_turn(facts: Facts, spent: Spending, first: Event) -> None:
    """Notes where a turn began, once its first step is in `spent`."""
    if isinstance(first, Step):
        nanos, tokens = spent.nanos - first.cost_nanos, spent.tokens - first.tokens
        facts.turns.start = max(nanos, 0), max(tokens, 0), max(spent.steps - 1, 0), spent.tool_calls


def by_turn(limits: list[AppliedLimit]) -> list[AppliedLimit]:
    """These limits on whole runs, with the backstop moved up by what each run had spent before its turn."""
    for at, applied in enumerate(limits):
        if applied.limit.backstop and (start := applied.run.turn_start):
            limit = applied.limit.in_turn(start, applied.run.raised.get(RUN, NO_CEILINGS))
            limits = [*limits[:at], structs.replace(applied, limit=limit), *limits[at + 1 :]]
    return limits


def _apply(
    limits: list[Limit], run: MeteredRun, key: str, now_ns: int, *, scope: str, kills: bool, tool: str | None = None
) -> list[AppliedLimit]:
    account = run.account_for(key, now_ns)
    if raised := run.raised.get(key):
        limits = [limit.raised(raised) for limit in limits]
    return [AppliedLimit(limit, account, run, key, scope, kills, tool=tool) for limit in limits]


def _account_values(
    budget: Budget, run: RunInfo, labels: Mapping[str, str], agents: Sequence[Agent], tools: Collection[str]
) -> Iterable[str]:
    """The agents, tool, session or label value that the budget keeps an account for."""
    match budget.per:
        case "agent":
            return dict.fromkeys(agent.name for agent in agents if fnmatchcase(agent.name, budget.agent))
        case "tool":
            if budget.agent == "*" or any(fnmatchcase(agent.name, budget.agent) for agent in agents):
                return [tool for tool in tools if fnmatchcase(tool, budget.tool)]
            return []
        case "run":
            return [run.id]
        case "task":
            return [run.task]
        case "all":
            return [""]
        case "session":
            return [run.session] if run.session else []
        case label:
            return [labels[label]] if label in labels else []


def time_left(applied: AppliedLimit, now_ns: int) -> int | None:
    """In nanoseconds, under a limit on time. None if it is not one that ends a call under way."""
    ends_calls = applied.limit.stops and (applied.kills or applied.tool is not None)
    return max(0, applied.left("time_ns", now_ns)) if ends_calls else None


def overspent(limits: list[AppliedLimit], now_ns: int) -> Overrun | None:
    """A call can cost more than its request showed, and a tool can run unasked or for too long."""
    for applied in limits:
        if not applied.limit.stops:
            continue
        if applied.kills and (measure := applied.passed(now_ns)):
            return Overrun(applied, measure)
        if applied.tool is not None and applied.left("time_ns") <= 0:
            return Overrun(applied, "time_ns")
    return None


def exhausted(limits: list[AppliedLimit], run: MeteredRun) -> Overrun | None:
    """A limit of this run's that has been spent to the last, so that the run may not start again."""
    measures: tuple[Measure, ...] = ("nanos", "tokens", "steps")
    for applied in limits:
        for measure in measures if applied.run is run and applied.limit.stops else ():
            if applied.used(measure, 0) > 0 and applied.left(measure) <= 0:
                return Overrun(applied, measure)
    return None


def share_used(limits: list[AppliedLimit], now_ns: int) -> float:
    """The largest share that is used of any ceiling that a user chose."""
    used = 0.0
    for applied in limits:
        limit, account = applied.limit, applied.account
        if limit.caps:
            shares = account.nanos / (limit.nanos or 1), account.tokens / (limit.tokens or 1)
            used = max(used, *shares, account.steps / (limit.steps or 1))
            if limit.time_ns != UNLIMITED:
                used = max(used, applied.used("time_ns", now_ns) / (limit.time_ns or 1))
    return used


def ceilings_in_force(limits: list[AppliedLimit], with_backstop: bool = False) -> Ceilings:
    """The lowest of each kind on the run as a whole."""
    ceilings = NO_CEILINGS
    for applied in limits:
        limit = applied.limit
        if applied.kills and applied.key == RUN and (limit.stops if with_backstop else limit.caps):
            ceilings = limit.ceilings if ceilings is NO_CEILINGS else ceilings.lowered(limit.ceilings)
    return ceilings


class ObservedRun:
    """A run that is judged after the fact, from its events. Its clock is the time of its latest event.

    `facts` and `inner` are all of its state, and the caller may store them. A limit gives a verdict at every event
    once it is passed, for as long as `wanted` says yes to its name and to whether it would kill.
    """

    def __init__(
        self,
        meter: Meter,
        info: RunInfo,
        facts: Facts | None = None,
        *,
        inner: InnerAccounts | None = None,
        raised: dict[str, Ceilings] | None = None,
        wanted: Callable[[str, bool], bool] = lambda name, kills: True,
    ) -> None:
        self.info, self.facts, self.raised = info, facts or Facts(), raised or {}
        self.account, self.inner = Account(), inner or InnerAccounts()
        self._meter, self._wanted = meter, wanted
        self._limits = meter.run_limits([self])
        self._turn: tuple[tuple[int, ...], list[AppliedLimit]] = (), self._limits  # a start, and the limits from it
        self._has_inner_limits = meter.has_inner_budgets and bool(meter.selected(info.task, info.labels).inner)

    @property
    def ceilings(self) -> Ceilings:
        return ceilings_in_force(self._run_limits(), with_backstop=True)

    @property
    def turn_start(self) -> Amount | None:
        return Amount(*self.facts.turns.start) if self.facts.turns.start else None

    def expect(self, totals: Amount) -> None:
        """Says what all of the events to come add up to, so that limits out of reach are not checked at each."""
        self._limits = [applied for applied in self._limits if applied.limit.passed_by(totals, totals.time_ns)]
        self._turn = (), self._limits

    def see(self, event: Event) -> Sequence[Verdict]:
        """Adds the event to the run, and gives the verdicts of the rules and then of the budgets."""
        facts, turn = self.facts, self.facts.turns.number
        verdicts = self._meter.see(facts, event, self.info.task, self.info.labels)
        if facts.turns.number != turn:
            note_turn(facts, Amount(facts.cost_nanos, facts.tokens, facts.steps, facts.tool_calls), event)
        limits = self._run_limits()
        if self._has_inner_limits:
            limits = limits + self._charge_inner(event)
        return [*verdicts, *passed] if limits and (passed := self._verdicts(limits)) else verdicts

    def tick(self, now_ns: int) -> list[Verdict]:
        """The verdicts that fall while nothing happens."""
        self.facts.latest_ns = max(self.facts.latest_ns, now_ns)
        timed = self._meter.tick(self.facts, now_ns, self.info.task, self.info.labels)
        return [*timed, *self._verdicts(self._run_limits())]

    def clock_ns(self, now_ns: int) -> int:
        started_ns = self.facts.started_ns
        return 0 if started_ns is None else max(0, now_ns - started_ns)

    def account_for(self, key: str, now_ns: int) -> Account:
        accounts = self.inner.accounts
        return accounts.get(key) or accounts.setdefault(key, Account(opened_ns=self.clock_ns(now_ns)))

    def _run_limits(self) -> list[AppliedLimit]:
        if self._turn[0] is not self.facts.turns.start:
            self._turn = self.facts.turns.start, by_turn(self._limits)
        return self._turn[1]

    def _charge_inner(self, event: Event) -> list[AppliedLimit]:
        tools = [event.tool] if isinstance(event, ToolCall) else []
        limits = self._meter.inner_limits([self], event.start_ns, self.inner.agents_of(event), tools)
        if limits and not isinstance(event, Mark):
            charge_afterwards(event, limits, self.account)
        return limits

    def _verdicts(self, limits: list[AppliedLimit]) -> list[Verdict]:
        facts, account, verdicts = self.facts, self.account, []
        account.nanos, account.tokens = facts.cost_nanos, facts.tokens
        account.steps, account.tool_calls = facts.steps, facts.tool_calls
        for applied in limits:
            if not (measure := applied.passed(facts.latest_ns)):
                continue
            limit, overrun = applied.limit, Overrun(applied, measure)
            kills = limit.stops and applied.kills
            if self._wanted(limit.name, kills):
                verdict = Verdict(
                    rule=limit.name,
                    action="kill" if kills else "alert",
                    reason=overrun.reason(facts.latest_ns),
                    step=facts.steps,
                    notify=limit.notify,
                    breach=overrun.breach if limit.stops else None,
                    kind="budget",
                )
                verdicts.append(verdict)
        return verdicts
