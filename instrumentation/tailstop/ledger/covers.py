"""Which limits a call falls under, and the account that each is measured on."""

from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache

from msgspec import Struct

from tailstop.core import budgets
from tailstop.core.budgets import NO_CEILINGS, UNLIMITED, Budget, Ceilings, Limit, Measure
from tailstop.core.events import NS_PER_SECOND
from tailstop.core.webhooks import DRILL_LABEL
from tailstop.ledger.answers import Agent, Allowance, RunInfo
from tailstop.ledger.records import DAY_NS, RUN, Account, Breach, RunRecord, SharedAccount
from tailstop.ledger.transaction import Transaction

KEEP_WINDOW_NS = 35 * DAY_NS
KEEP_SESSION_NS = 90 * DAY_NS

limit_of = lru_cache(1024)(budgets.limit_of)


class Cover(Struct, gc=False):
    limit: Limit
    account: Account
    run: RunRecord  # the run that it kills, or that brought it in
    key: str = RUN  # of the account within that run
    scope: str = "the run"  # as a reason names it
    kills: bool = True  # and its seconds are wall-clock time, not time inside calls
    shared: SharedAccount | None = None
    tool: str | None = None  # when it is that tool's budget

    def used(self, measure: Measure, now_ns: int) -> int:
        if measure == "time_ns" and self.kills:
            return self.run.clock_ns(now_ns) - self.account.opened_ns
        used: int = getattr(self.account, measure)
        return used

    def reason(self, measure: Measure, now_ns: int) -> str:
        return f"{self.scope} {budgets.has_used(measure, self.used(measure, now_ns), getattr(self.limit, measure))}"

    def breach(self, measure: Measure) -> Breach:
        return Breach(self.limit.name, self.key, measure, getattr(self.limit, measure))


def run_covers(tx: Transaction, chain: list[RunRecord]) -> list[Cover]:
    """The limits on each of these runs as a whole. A ceiling on a run lifts the backstop from it and those inside."""
    covers = []
    capped = False
    for run in reversed(chain):
        limits = tx.settings.chosen(run.info).run
        for limit in limits:
            capped = capped or limit.caps
        if run.info.ceilings != NO_CEILINGS:
            limits = [*limits, limit_of("ceiling", run.info.ceilings)]
            capped = capped or not run.info.lower_only
        if run.history.raised and RUN in run.history.raised:
            limits = _raised([limit for limit in limits if not (capped and limit.backstop)], run.history.raised[RUN])
        for limit in limits:
            if not (capped and limit.backstop):
                covers.append(Cover(limit, run.account, run))
    return covers


def call_covers(
    tx: Transaction,
    chain: list[RunRecord],
    agents: Sequence[Agent] = (),
    tools: Collection[str] = (),
    allowance: Allowance | None = None,
    at_ns: int | None = None,
) -> list[Cover]:
    """Every limit on one call. Shared ones are left out unless `at_ns` says which of their windows is meant."""
    if tx.covers is not None and not allowance and (not agents or all(a.ceilings == NO_CEILINGS for a in agents)):
        return tx.covers
    covers = run_covers(tx, chain)
    run = chain[0]
    if len(chain) == 1 and not tx.settings.chosen(run.info).others:
        tx.covers = covers.copy()
    for agent in agents:
        if agent.ceilings != NO_CEILINGS:
            limits = [limit_of(f"agent:{agent.name}", agent.ceilings)]
            covers += _inside(
                tx, run, limits, f"worker\n{agent.name}\n{agent.worker}", f'the agent "{agent.name}"', True
            )
    if allowance:
        limits = [limit_of(allowance.name, allowance.ceilings)]
        covers += _inside(tx, run, limits, f"allowance\n{allowance.name}", f'the "{allowance.name}" allowance', False)
    shared: dict[bytes, tuple[SharedAccount, list[Limit], RunRecord]] = {}
    for member in chain:
        for budget, limits in tx.settings.chosen(member.info).others:
            for value in scope_values(budget, member.info, agents, tools):
                if not budget.shared:
                    tool = value if budget.per == "tool" else None
                    key = f"{budget.per}\n{budget.name}\n{value}"
                    covers += _inside(
                        tx, member, limits, key, f'the {budget.per} "{value}"', budget.per == "agent", tool
                    )
                elif at_ns is not None and DRILL_LABEL not in run.info.labels:
                    blank = blank_account(budget, value, at_ns)
                    shared.setdefault(blank.key, (blank, limits, member))
    if shared:
        accounts = tx.accounts(shared)
        for shared_key, (blank, limits, member) in shared.items():
            account = accounts.setdefault(shared_key, blank)
            account.value = blank.value  # erasing blanks it
            covers += shared_covers(tx, account, limits, member)
    return covers


def scope_values(
    budget: Budget, run: RunInfo, agents: Sequence[Agent] = (), tools: Collection[str] = ()
) -> Iterator[str]:
    """The agents, tool, session or label value that the budget would keep an account for."""
    names = dict.fromkeys(agent.name for agent in agents if fnmatchcase(agent.name, budget.agent))
    match budget.per:
        case "agent":
            yield from names
        case "tool":
            if names or budget.agent == "*":
                yield from (tool for tool in tools if fnmatchcase(tool, budget.tool))
        case "run":
            yield run.id
        case "task":
            yield run.task
        case "all":
            yield ""
        case "session":
            if run.session:
                yield run.session
        case label:
            if label in run.labels:
                yield run.labels[label]


def blank_account(budget: Budget, value: str, at_ns: int) -> SharedAccount:
    if not budget.every:
        return SharedAccount(budget.name, budget.per, value)
    start_ns, end_ns = _window(budget.every, budget.time_zone, at_ns - at_ns % (60 * NS_PER_SECOND))
    return SharedAccount(budget.name, budget.per, value, start_ns, end_ns, keep_until_ns=end_ns + KEEP_WINDOW_NS)


def shared_covers(tx: Transaction, shared: SharedAccount, limits: list[Limit], run: RunRecord) -> list[Cover]:
    if not shared.end_ns:
        shared.keep_until_ns = tx.now + KEEP_SESSION_NS if shared.per == "session" else UNLIMITED
    scope = "this installation" if shared.per == "all" else f'the {shared.per} "{shared.value}"'
    tool = shared.value if shared.per == "tool" else None
    return [Cover(limit, shared.account, run, RUN, scope, False, shared, tool) for limit in limits]


def ceilings_in_force(covers: list[Cover]) -> Ceilings:
    ceilings = NO_CEILINGS
    for cover in covers:
        if cover.kills and cover.key == RUN and cover.limit.caps:
            ceilings = cover.limit.ceilings if ceilings is NO_CEILINGS else ceilings.lowered(cover.limit.ceilings)
    return ceilings


_window = lru_cache(256)(budgets.window)


def _inside(
    tx: Transaction, run: RunRecord, limits: list[Limit], key: str, scope: str, kills: bool, tool: str | None = None
) -> list[Cover]:
    account = run.account_for(key, tx.now)
    if raised := run.history.raised.get(key):
        limits = [limit.raised(raised) if limit.stops else limit for limit in limits]
    return [Cover(limit, account, run, key, scope, kills, None, tool) for limit in limits]


def _raised(limits: list[Limit], ceilings: Ceilings) -> list[Limit]:
    """A person's ceilings replace all others of their kind, and are ceilings even where there were none."""
    return [limit.raised(ceilings) if limit.stops else limit for limit in limits] + [limit_of("ceiling", ceilings)]
