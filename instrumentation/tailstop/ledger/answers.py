"""What guards tell the ledger about a run, and what it answers."""

from msgspec import Struct, field

from tailstop.core.budgets import NO_CEILINGS, Amount, Ceilings
from tailstop.core.refusal import Refusal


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


class Agent(Struct, frozen=True, omit_defaults=True):
    name: str
    worker: str = ""
    ceilings: Ceilings = NO_CEILINGS


class Allowance(Struct, frozen=True):
    """A part of a run's budget that is set aside for some of its calls. Spending it refuses those and kills nothing."""

    name: str
    ceilings: Ceilings


class RunStatus(Struct, gc=False, omit_defaults=True):
    refusal: Refusal | None = None
    seconds_left: float | None = None
    capped: bool = False  # a user's ceiling applies
    used: float = 0.0  # as in Admitted. A settle leaves out this and the next two.
    spent: Amount = field(default_factory=Amount)
    ceilings: Ceilings = NO_CEILINGS
    retry: bool = False  # the reply was cut at a share of the budget, and a new attempt gets all that is left
    counted: bool = True  # False when another guard has counted this call
    cut_elsewhere: bool = False  # and has cut its reply, so that it alone knows the usage


class Admitted(Struct, tag=True, gc=False, omit_defaults=True):
    output_limit: int | None = None  # None leaves the request as it is
    for_budget: bool = False  # a reply that ends at the limit has hit a ceiling
    held: Amount = field(default_factory=Amount)
    nudge: str | None = None
    pressure: str | None = None
    seconds_left: float | None = None
    used: float = 0.0  # the largest share used of any ceiling that a user chose
    capped: bool = False
    step: int = 0
    repeated: list[int] = []  # the positions of the reports that had been counted before
    took_over: RunInfo | None = None


class Wait(Struct, tag=True, gc=False):
    """Nothing was recorded. Send the same operation again after this long."""

    seconds: float
    reason: str


class Rejected(Struct, tag=True, gc=False):
    refusal: Refusal
    repeated: list[int] = []
