"""What the ledger answers to guards, and what it keeps.

Most records are stored as msgpack arrays, so a new field goes last and has a default.
"""

import xxhash
from msgspec import Struct, field

from tailstop.core.accounts import RUN, Account, Agent, Breach, RunInfo
from tailstop.core.budgets import NO_CEILINGS, UNLIMITED, Amount, Ceilings
from tailstop.core.events import NS_PER_SECOND
from tailstop.core.facts import Facts
from tailstop.core.policies import Itinerary
from tailstop.core.problems import Signature
from tailstop.core.refusal import Refusal
from tailstop.core.runs import Flag
from tailstop.core.tool_dedupe import Tally

LEASE_NS = 20 * NS_PER_SECOND  # a hold expires this long after its process was last heard from
MAX_RECEIPTS = 32  # for each run


def key_of(text: str) -> bytes:
    """Rows are keyed by hash, so that an erased run's kill can outlast its name."""
    return xxhash.xxh3_128_digest(text.encode())


class RunStatus(Struct, gc=False, omit_defaults=True):
    refusal: Refusal | None = None
    seconds_left: float | None = None
    capped: bool = False  # a user's ceiling applies
    # Settle does not fill in these three.
    used: float = 0.0  # the largest share used of any ceiling that a user chose
    spent: Amount = field(default_factory=Amount)
    ceilings: Ceilings = NO_CEILINGS
    retry: bool = False  # the reply was cut at a share of the budget, and a new attempt gets all that is left
    counted: bool = True  # False when another guard has counted this call
    cut_elsewhere: bool = False  # that guard cut the reply short, so it alone knows the usage


class Admitted(Struct, tag=True, gc=False, omit_defaults=True):
    output_limit: int | None = None  # None leaves the request as it is
    for_budget: bool = False  # a reply that ends at the limit has hit a ceiling
    held: Amount = field(default_factory=Amount)
    nudge: str | None = None
    pressure: str | None = None
    seconds_left: float | None = None
    capped: bool = False
    step: int = 0
    repeated: list[int] = []  # the positions of the reports that had been counted before
    took_over: RunInfo | None = None  # the run that the call is charged to, when another guard had admitted it


class Wait(Struct, tag=True, gc=False):
    """Nothing was recorded. Send the same operation again after this long."""

    seconds: float
    reason: str


class Rejected(Struct, tag=True, gc=False):
    refusal: Refusal
    repeated: list[int] = []


class Receipt(Struct, gc=False, omit_defaults=True):
    """Shows that an operation has been applied, with the parts of its answer that cannot be worked out again."""

    refusal: Refusal | None = None
    repeated: list[int] = []
    retry: bool = False
    counted: bool = True
    cut_elsewhere: bool = False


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
    took_from: str = ""  # the call's id at an earlier guard; see handover.py
    nudged: bool = False  # that guard added a nudge, which must not be taken for a message of the user's
    labels: dict[str, str] | None = None  # the call's own, when they are not its run's


class Resumed(Struct):
    at_ns: int
    by: str
    reason: str
    rule: str | None  # of the kill that it lifted
    step: int
    ceilings: Ceilings
    kill_reason: str = ""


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
    receipts: dict[str, Receipt] = {}  # of the latest operations that need one, by their kind and id
    taken_over: dict[str, bool] = {}  # for each call that another guard took over, whether it cut the reply short
    charged: dict[str, Amount] = {}  # the total that an unguarded run was last charged to each shared budget
    erased: bool = False
    has_journal: bool = False
    itinerary: Itinerary | None = None
    waiting_since_ns: int = 0  # for a person, with the clock stopped
    hooked: bool = False  # a coding CLI's hook reports its tool calls; see sessions.py
    tools_begun: dict[str, int] = {}  # when each of those that are open began
    tools_ended: dict[str, int] = {}  # by worker, when its latest ended
    problem: Signature | None = None  # of its latest kill or failure
    digested: bool = False  # Slack was not told of its latest kill, since it knew of the problem

    def keep_receipt(self, key: str, receipt: Receipt) -> None:
        self.receipts[key] = receipt
        if len(self.receipts) > MAX_RECEIPTS:
            del self.receipts[next(iter(self.receipts))]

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

    @property
    def raised(self) -> dict[str, Ceilings]:
        return self.history.raised

    @property
    def turn_start(self) -> Amount | None:
        """A call is admitted before its step is seen. So once a turn is over, the next counts as begun."""
        turns = self.facts.turns
        return self.account.spent if turns.is_over else Amount(*turns.start) if turns.start else None

    @property
    def outgrown(self) -> bool:
        return self.history.outgrown

    @property
    def side_by_side(self) -> bool:
        return self.history.side_by_side

    def clock_ns(self, now_ns: int) -> int:
        return self.elapsed_ns + (max(0, now_ns - self.running_since_ns) if self.running_since_ns else 0)

    def start_clock(self, now_ns: int) -> None:
        self.stop_clock(now_ns)
        self.running_since_ns = now_ns

    def stop_clock(self, now_ns: int) -> None:
        """Also ends a wait for a person's approval, and takes that wait out of the rules' `seconds`."""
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
