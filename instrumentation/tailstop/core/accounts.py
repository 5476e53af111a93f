"""Accounts, which hold what has been spent, and the limits that are measured on them.

A run has one account for all that it spends, and one for each agent, tool and allowance that has a limit of its own.
A budget that spans runs has a `SharedAccount` for each of its values and windows. An `AppliedLimit` pairs a limit
with its account, and is the one place where the two are compared.

The ledger stores accounts as msgpack arrays, so a new field goes last and has a default.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import Protocol

import xxhash
from msgspec import Struct, field

from tailstop.core.budgets import (
    LARGEST,
    NO_CEILINGS,
    UNLIMITED,
    Amount,
    Budget,
    Ceilings,
    Limit,
    Measure,
    in_words,
    window,
)
from tailstop.core.events import NS_PER_SECOND, Event, Mark, Step, ToolCall

RUN = ""  # the key of a run's own account
DAY_NS = 86_400 * NS_PER_SECOND
KEEP_WINDOW_NS = 35 * DAY_NS
KEEP_SESSION_NS = 90 * DAY_NS
MAX_WORKERS = 256  # whose enclosing agents are remembered

_window = lru_cache(256)(window)


class RunInfo(Struct, gc=False, omit_defaults=True):
    id: str
    task: str
    session: str | None = None
    labels: dict[str, str] = {}
    ceilings: Ceilings = NO_CEILINGS
    parent_id: str | None = None
    resource: dict[str, str | int | float | bool] = {}  # the host, process, container or pod
    snapshot: str | None = None  # where the guard saves one if the run is killed
    lower_only: bool = False  # its ceilings came from the caller's headers, so the backstop stays
    trace_id: str = ""  # of the application's trace that it began in, if any


class Agent(Struct, frozen=True, omit_defaults=True):
    name: str
    worker: str = ""
    ceilings: Ceilings = NO_CEILINGS


class Allowance(Struct, frozen=True):
    """A part of a run's budget that is set aside for some of its calls. Spending it refuses those and kills nothing."""

    name: str
    ceilings: Ceilings


class Account(Struct, array_like=True, gc=False):
    nanos: int = 0
    tokens: int = 0
    steps: int = 0
    tool_calls: int = 0
    time_ns: int = 0
    held_nanos: int = 0
    held_tokens: int = 0
    in_flight: int = 0
    opened_ns: int = 0  # on its run's clock
    alerted: dict[str, Ceilings] | None = None  # by budget, the ceilings that its alert was about

    @property
    def spent(self) -> Amount:
        return Amount(self.nanos, self.tokens, self.steps, self.tool_calls, self.time_ns)

    def hold(self, amount: Amount, in_flight: bool, sign: int) -> None:
        self.held_nanos += sign * amount.nanos
        self.held_tokens += sign * amount.tokens
        self.in_flight += sign * in_flight

    def add(self, amount: Amount, sign: int = 1) -> None:
        for measure in amount.__struct_fields__:
            setattr(self, measure, max(0, getattr(self, measure) + sign * getattr(amount, measure)))

    def set_spent(self, amount: Amount) -> None:
        for measure in amount.__struct_fields__:
            setattr(self, measure, getattr(amount, measure))


class SharedAccount(Struct, array_like=True, gc=False):
    budget: str
    per: str
    value: str
    start_ns: int = 0
    end_ns: int = 0  # 0: it has no window
    account: Account = field(default_factory=Account)
    keep_until_ns: int = UNLIMITED
    copied: dict[int, Amount] = {}  # what other ledgers have brought in, by their identity

    @classmethod
    def empty(cls, budget: Budget, value: str, at_ns: int) -> "SharedAccount":
        """The budget's account for this value, in the window that holds `at_ns`."""
        if not budget.every:
            return cls(budget.name, budget.per, value)
        start_ns, end_ns = _window(budget.every, budget.time_zone, at_ns - at_ns % (60 * NS_PER_SECOND))
        return cls(budget.name, budget.per, value, start_ns, end_ns, keep_until_ns=end_ns + KEEP_WINDOW_NS)

    @property
    def key(self) -> bytes:
        name = f"{self.budget}\n{self.per}\n{self.value}\n{self.start_ns}-{self.end_ns}"
        return xxhash.xxh3_128_digest(name.encode())


class MeteredRun(Protocol):
    """What the meter needs to know of a run, whether the ledger keeps it or it is rebuilt from spans."""

    info: RunInfo
    account: Account

    @property
    def raised(self) -> dict[str, Ceilings]:
        """The ceilings that a person gave with `resume`, by the key of their account."""

    @property
    def turn_start(self) -> Amount | None:
        """What it had spent when its turn began. None in its first turn."""

    def clock_ns(self, now_ns: int) -> int:
        """How long it has been running."""

    def account_for(self, key: str, now_ns: int) -> Account:
        """Opens the account if it is new."""


class AppliedLimit(Struct):  # an observed run and its limits refer to each other, so it must not have gc=False
    limit: Limit
    account: Account
    run: MeteredRun  # that owns the account or, for a shared account, that the budget selected
    key: str = RUN  # of the account within that run
    scope: str = "the run"  # as a reason names it
    kills: bool = True  # a run's or an agent's limit; any other only refuses calls
    shared: SharedAccount | None = None
    tool: str | None = None  # when it is that tool's budget

    def used(self, measure: Measure, now_ns: int) -> int:
        """Time is wall-clock time for a run or an agent, and otherwise the time spent inside calls."""
        if measure == "time_ns" and self.kills:
            return self.run.clock_ns(now_ns) - self.account.opened_ns
        used: int = getattr(self.account, measure)
        return used

    def left(self, measure: Measure, now_ns: int = 0) -> int:
        """Negative once the limit is passed. `now_ns` matters only for time."""
        most: int = getattr(self.limit, measure)
        return most - self.used(measure, now_ns)

    def passed(self, now_ns: int) -> Measure | None:
        """The first measure of which more has been used than the limit allows."""
        limit = self.limit
        return limit.passed_by(self.account, 0 if limit.time_ns == UNLIMITED else self.used("time_ns", now_ns))


class Breach(Struct, array_like=True, gc=False):
    """The ceiling that killed a run, as it is stored for `resume`."""

    budget: str
    account: str
    measure: Measure
    limit: int
    for_turn: bool = False  # the next turn has a higher limit


class Overrun(Struct, gc=False):
    """A limit that has been passed, or that the next call would pass."""

    applied: AppliedLimit
    measure: Measure
    detail: str = ""  # ends the reason

    def reason(self, now_ns: int) -> str:
        applied, measure = self.applied, self.measure
        before = getattr(applied.limit.turn_start, measure, 0)
        used, most = (in_words(measure, n - before) for n in (applied.used(measure, now_ns), self.breach.limit))
        if share := applied.limit.share:
            whole = in_words(measure, applied.limit.whole(measure))
            return f"{applied.scope} has used {used}, which is {share * 100:g}% or more of its budget of {whole}"
        if applied.limit.backstop and not applied.limit.stops:
            return f"{'this turn' if before else applied.scope} has used {used}; the backstop warns at {most}"
        return f"{'this turn' if before else applied.scope} has used {used} of its budget of {most}{self.detail}"

    @property
    def breach(self) -> Breach:
        limit = self.applied.limit
        counts_turn = limit.turn_start is None or getattr(limit.turn_start, self.measure) > 0
        for_turn = limit.backstop and counts_turn and self.measure != "time_ns"
        return Breach(limit.name, self.applied.key, self.measure, getattr(limit, self.measure), for_turn)


class SharedBudget(Struct, gc=False):
    """A budget that spans runs and applies to a call. The caller loads its account by `empty.key`."""

    empty: SharedAccount
    limits: list[Limit]
    run: MeteredRun

    def applied_to(self, shared: SharedAccount, now_ns: int) -> list[AppliedLimit]:
        shared.value = self.empty.value  # erasing blanks it
        if not shared.end_ns:
            shared.keep_until_ns = now_ns + KEEP_SESSION_NS if shared.per == "session" else UNLIMITED
        scope = "this installation" if shared.per == "all" else f'the {shared.per} "{shared.value}"'
        tool = shared.value if shared.per == "tool" else None
        return [
            AppliedLimit(limit, shared.account, self.run, scope=scope, kills=False, shared=shared, tool=tool)
            for limit in self.limits
        ]


class InnerAccounts(Struct, array_like=True):
    """The accounts of the agents and tools of a run that is rebuilt from its events."""

    accounts: dict[str, Account] = {}
    paths: dict[str, list[str]] = {}  # by worker, the names of the agents around it and then its own
    latest: list[str] = []  # the path of the latest event

    def agents_of(self, event: Event) -> list[Agent]:
        """The event's agent and those around it, outermost first."""
        if not event.agent:
            return []
        worker = f"{event.agent}\n{event.worker}\n{event.depth}"
        if worker not in self.paths:
            if len(self.paths) >= MAX_WORKERS:
                del self.paths[next(iter(self.paths))]
            self.paths[worker] = [*self._around(event), event.agent]
        self.latest = self.paths[worker]
        return [Agent(name) for name in self.latest]

    def _around(self, event: Event) -> list[str]:
        """A new worker is inside the agent that its start names or, failing that, inside the latest to act."""
        if isinstance(event, Mark) and event.kind == "agent" and event.name:
            return next((path for path in reversed(self.paths.values()) if path[-1] == event.name), [event.name])
        return self.latest[: max(event.depth - 1, 0)]


def charge_afterwards(call: Step | ToolCall, limits: Iterable[AppliedLimit], run: Account) -> None:
    """Charges a call that had no hold to the run's account and to each other account of these limits, once."""
    accounts = {id(run): (run, False)} | {id(one.account): (one.account, one.tool is not None) for one in limits}
    for account, is_tools_own in accounts.values():
        account.steps += isinstance(call, Step)
        account.tool_calls += isinstance(call, ToolCall)
        account.nanos = bounded(account.nanos + call.cost_nanos, UNLIMITED)
        account.tokens = bounded(account.tokens + call.tokens, UNLIMITED)
        if is_tools_own:
            account.time_ns = bounded(account.time_ns + bounded(call.end_ns - call.start_ns), UNLIMITED)


def bounded(figure: int, most: int = LARGEST) -> int:
    """Keeps a figure that came from outside within what can be stored."""
    return min(max(figure, 0), most)
