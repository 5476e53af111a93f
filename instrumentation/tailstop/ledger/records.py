"""What the ledger keeps. Records are stored as msgpack arrays, so a new field goes last and has a default."""

import xxhash
from msgspec import Struct, field

from tailstop.core.budgets import UNLIMITED, Amount, Ceilings, Measure
from tailstop.core.events import NS_PER_SECOND
from tailstop.core.facts import Facts
from tailstop.core.itinerary import Itinerary
from tailstop.core.refusal import Refusal
from tailstop.core.runs import Flag
from tailstop.core.tool_dedupe import Tally
from tailstop.ledger.answers import Admitted, Agent, RunInfo

DAY_NS = 86_400 * NS_PER_SECOND
LEASE_NS = 20 * NS_PER_SECOND  # a hold expires this long after its process was last heard from
RUN = ""  # the key of a run's own account


def key_of(text: str) -> bytes:
    """Rows are keyed by hash, so that an erased run's kill can outlast its name."""
    return xxhash.xxh3_128_digest(text.encode())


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

    def hold(self, amount: Amount, flies: bool, sign: int) -> None:
        self.held_nanos += sign * amount.nanos
        self.held_tokens += sign * amount.tokens
        self.in_flight += sign * flies

    def add(self, amount: Amount, sign: int = 1) -> None:
        for measure in amount.__struct_fields__:
            setattr(self, measure, max(0, getattr(self, measure) + sign * getattr(amount, measure)))


class SharedAccount(Struct, array_like=True, gc=False):
    budget: str
    per: str
    value: str
    start_ns: int = 0
    end_ns: int = 0  # 0: it has no window
    account: Account = field(default_factory=Account)
    keep_until_ns: int = UNLIMITED
    copied: dict[int, Amount] = {}  # what other ledgers have brought in, by their identity

    @property
    def key(self) -> bytes:
        return key_of(f"{self.budget}\n{self.per}\n{self.value}\n{self.start_ns}-{self.end_ns}")


class Breach(Struct, array_like=True, gc=False):
    """Which ceiling was hit, which `resume` needs to know."""

    budget: str
    account: str
    measure: Measure
    limit: int


class Hold(Struct, array_like=True, gc=False):
    answer: Admitted
    at_ns: int
    expires_ns: int  # 0 once it has become an estimate
    agents: list[Agent]
    tool: str | None
    accounts: list[tuple[str, str]]  # each a run's id and a key in that run
    shared: list[bytes]
    limited_by: str = ""  # the budget that set the output limit
    partial: bool = False  # that limit was only a share of what was left
    source: str = ""  # the kind of guard that a tool call passed through
    took_from: str = ""  # the call's id at an earlier guard
    nudged: bool = False  # by that guard, whose words are not the user's


class Resumed(Struct):
    at_ns: int
    by: str
    reason: str
    rule: str | None  # of the kill that it lifted
    step: int
    ceilings: Ceilings


class History(Struct, gc=False, omit_defaults=True):
    """What few runs have. It is saved as a map, where an unused field takes no room."""

    killed_ns: int = 0
    breach: Breach | None = None
    notify: list[str] | None = None  # those who heard of the kill
    raised: dict[str, Ceilings] = {}  # by account
    resumes: list[Resumed] = []
    restart_due: bool = False  # it was resumed and has made no call since
    flags: list[Flag] = []
    looped: bool = False
    hit_ceiling: bool = False
    nudges: dict[str, str] = {}  # by worker, until its next call
    outgrown: bool = False  # a reply outgrew its share of the budget, and none has fitted in all that was left since
    side_by_side: bool = False  # it has had calls in flight together
    usage_missing: int = 0  # replies in a row
    errors: int = 0  # in a row
    last_error_ns: int = 0
    not_before_ns: int = 0
    settled_late: list[str] = []  # the latest calls that went ahead with no hold
    taken_over: dict[str, bool] = {}  # calls that another guard counts, until their own settles: did it cut them?
    charged: dict[str, Amount] = {}  # the total that an unguarded run was last charged to each shared budget
    erased: bool = False
    has_journal: bool = False
    itinerary: Itinerary | None = None
    waiting_since_ns: int = 0  # for a person, with the clock stopped

    def leave_note(self, worker: str, text: str) -> None:
        self.nudges = {**dict(list(self.nudges.items())[-15:]), worker: text}


class RunRecord(Struct, array_like=True, gc=False):
    info: RunInfo
    guarded: bool = False
    kill: Refusal | None = None
    account: Account = field(default_factory=Account)
    accounts: dict[str, Account] = {}  # of its agents, tools and allowances
    holds: dict[str, Hold] = {}
    entries: list[str] = []  # the blocks that have started it and not ended
    elapsed_ns: int = 0  # before the clock last started
    running_since_ns: int = 0
    active_ns: int = 0
    due_ns: int = UNLIMITED  # no later than the next thing that a tick must do for it
    last_nanos: int = 0  # these three are of the latest step
    last_tokens: int = 0
    last_time_ns: int = 0
    longest_reply: int = 0
    facts: Facts = field(default_factory=Facts)
    tally: Tally = field(default_factory=Tally)
    history: History = field(default_factory=History)
    capped: bool = False  # it has been under a user's ceiling, so it is kept for longer

    def clock_ns(self, now_ns: int) -> int:
        return self.elapsed_ns + (max(0, now_ns - self.running_since_ns) if self.running_since_ns else 0)

    def start_clock(self, now_ns: int) -> None:
        self.stop_clock(now_ns)
        self.running_since_ns = now_ns

    def stop_clock(self, now_ns: int) -> None:
        """It ends a wait for a person, which the rules' `seconds` leave out too."""
        self.elapsed_ns, self.running_since_ns = self.clock_ns(now_ns), 0
        if since_ns := self.history.waiting_since_ns:
            self.history.waiting_since_ns = 0
            if self.facts.started_ns is not None:
                self.facts.started_ns += now_ns - since_ns

    def begin_wait(self, now_ns: int) -> None:
        self.stop_clock(now_ns)
        self.history.waiting_since_ns = now_ns

    def account_for(self, key: str, now_ns: int) -> Account:
        if key == RUN:
            return self.account
        if key not in self.accounts:
            self.accounts[key] = Account(opened_ns=self.clock_ns(now_ns))
        return self.accounts[key]
