"""Ceilings on dollars, tokens, steps and seconds."""

import math
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Annotated, Literal, Protocol
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from msgspec import Meta, Struct, structs

from tailstop.core.events import NANOS_PER_USD, NS_PER_SECOND
from tailstop.core.format import exact_money
from tailstop.core.selectors import check_per, selects

UNLIMITED = 1 << 62
LARGEST = 10**15  # of any one charge, so that sums fit in 64 bits
BACKSTOP = "backstop"
TURNS_IN_ALL = 10  # a run may spend this many times what the backstop allows one turn
WARN_AT = 0.4  # of the backstop's dollars for a turn
LOCAL = ".local"  # ends the name of a process's own entry when the collector has another of that name

Count = Annotated[int, Meta(ge=0, le=LARGEST)]
Number = Annotated[float, Meta(ge=0, le=10**9)]
Period = Literal["hour", "day", "month"]
Measure = Literal["nanos", "tokens", "steps", "tool_calls", "time_ns"]

SETTINGS: dict[Measure, str] = {
    "nanos": "max_usd",
    "tokens": "max_tokens",
    "steps": "max_steps",
    "tool_calls": "max_tool_calls",
    "time_ns": "max_seconds",
}
_RANGES: list[tuple[str, tuple[type[float], ...], int]] = [
    ("max_usd", (int, float), 10**9),
    ("max_tokens", (int,), LARGEST),
    ("max_steps", (int,), LARGEST),
    ("max_seconds", (int, float), 10**9),
    ("max_tool_calls", (int,), LARGEST),
]
_MOST = {name: most for name, _, most in _RANGES}


class Spending(Protocol):
    nanos: int
    tokens: int
    steps: int
    tool_calls: int


class Amount(Struct, gc=False, omit_defaults=True):
    nanos: Count = 0
    tokens: Count = 0
    steps: Count = 0
    tool_calls: Count = 0
    time_ns: int = 0  # spent inside calls

    def minus(self, other: "Amount") -> "Amount":
        return Amount(*(getattr(self, measure) - getattr(other, measure) for measure in SETTINGS))


class Ceilings(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    max_usd: Number | None = None
    max_tokens: Count | None = None
    max_steps: Count | None = None
    max_seconds: Number | None = None
    max_tool_calls: Count | None = None

    def __post_init__(self) -> None:
        for name, kinds, most in _RANGES:
            value = getattr(self, name)
            if value is not None and (type(value) not in kinds or not 0 <= value <= most):
                if not isinstance(value, float) or not 0 <= value <= most or kinds[-1](value) != value:
                    kind = "a number" if float in kinds else "a whole number"
                    raise ValueError(f"{name} must be {kind} from 0 to {most:,}, not {value!r}")
                structs.force_setattr(self, name, kinds[-1](value))  # 1e6 tokens, or NumPy's kind of float

    def given(self) -> dict[str, float]:
        return {name: value for name, value in structs.asdict(self).items() if value is not None}

    def lowered(self, other: "Ceilings") -> "Ceilings":
        mine = self.given()
        return self.replaced({name: min(value, mine.get(name, value)) for name, value in other.given().items()})

    def replaced(self, values: Mapping[str, float]) -> "Ceilings":
        return structs.replace(self, **values)


NO_CEILINGS = Ceilings()


class Budget(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    name: Annotated[str, Meta(min_length=1, max_length=200)]
    per: Annotated[str, Meta(min_length=1)] = "run"
    task: str = "*"
    labels: dict[str, str] = {}
    deliverable: str | None = None
    agent: str = "*"
    tool: str = "*"
    every: Period | None = None
    time_zone: str = "UTC"
    max_usd: Number | None = None
    max_tokens: Count | None = None
    max_steps: Count | None = None
    max_seconds: Number | None = None
    max_tool_calls: Count | None = None
    max_concurrent: Annotated[int, Meta(ge=1)] | None = None
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    expected_steps: Count | None = None
    then: Literal["stop", "alert"] = "stop"
    notify: list[str] | None = None
    enabled: bool = True
    warn_at: float | str | list[float | str] | None = None  # shares of its ceilings, such as 80% or 0.8

    def __post_init__(self) -> None:
        if self.warning_shares and self.ceilings == NO_CEILINGS:
            raise ValueError("`warn_at` is a share of a ceiling, so it needs one such as max_usd")
        others = (self.max_concurrent, self.max_output_tokens, self.expected_steps)
        if self.ceilings == NO_CEILINGS and others == (None, None, None):
            raise ValueError("it limits nothing; give max_usd, max_tokens, max_steps or max_seconds")
        check_per(self.per, ("run", "agent", "tool", "session", "task", "all"), "every")
        if self.tool != "*" and self.per != "tool":
            raise ValueError("`tool` needs `per: tool`")
        if self.agent != "*" and self.per not in ("agent", "tool"):
            raise ValueError("`agent` needs `per: agent` or `per: tool`")
        if self.time_zone != "UTC":
            try:
                ZoneInfo(self.time_zone)
            except (ZoneInfoNotFoundError, ValueError, OSError):
                raise ValueError(f'unknown time zone "{self.time_zone}"; use a name such as Asia/Tokyo') from None

    @property
    def ceilings(self) -> Ceilings:
        return Ceilings(self.max_usd, self.max_tokens, self.max_steps, self.max_seconds, self.max_tool_calls)

    @property
    def warning_shares(self) -> list[float]:
        given = self.warn_at if isinstance(self.warn_at, list) else [] if self.warn_at is None else [self.warn_at]
        return sorted(set(map(_share, given)))

    @property
    def shared(self) -> bool:
        """Whether its spending is kept apart from any one run's."""
        return self.every is not None or self.per not in ("run", "agent", "tool")

    def selects(self, task: str, labels: Mapping[str, str]) -> bool:
        if not self.enabled or self.deliverable not in (None, labels.get("deliverable", task)):
            return False
        return selects(self.task, self.labels, task, labels)


def _share(given: float | str) -> float:
    try:
        share = float(given[:-1]) / 100 if isinstance(given, str) and given.endswith("%") else float(given)
    except ValueError:
        share = 0
    if not 0 < share < 1:
        shown = given if isinstance(given, str) else f"{given:g}"
        raise ValueError(f'`warn_at` is a share between 0% and 100%, such as 80%, not "{shown}"')
    return share


BUILT_IN_BUDGETS = [Budget(name=BACKSTOP, max_usd=25, max_steps=1000)]


class Limit(Struct, frozen=True, gc=False):
    """A budget or a ceiling given in code, in the integers that are compared before each call."""

    name: str
    ceilings: Ceilings
    nanos: int
    tokens: int
    steps: int
    tool_calls: int
    time_ns: int
    concurrent: int = UNLIMITED
    output: int = UNLIMITED
    stops: bool = True
    backstop: bool = False
    caps: bool = True  # a user chose it, and it stops calls: it is not the backstop and not only an alert
    notify: list[str] | None = None
    turn_start: Amount | None = None  # what the run had spent before this turn, in each measure that counts the turn
    share: float = 0  # if not 0, it only warns when this much of `ceilings` is used

    def warning_at(self, share: float) -> "Limit":
        """To reach the share is enough, so the limit lies just below it."""
        given = {measure: most for measure in SETTINGS if (most := getattr(self, measure)) != UNLIMITED}
        below = {measure: max(0, math.ceil(round(most * share, 6)) - 1) for measure, most in given.items()}
        warning = limit_of(f"{self.name}.{share * 100:g}%", self.ceilings)
        return structs.replace(warning, stops=False, caps=False, notify=self.notify, share=share, **below)

    def whole(self, measure: Measure) -> int:
        """The ceiling of which a warning is a share."""
        most: int = getattr(limit_of("", self.ceilings), measure)
        return self.whole("steps") if most == UNLIMITED and measure == "tool_calls" else most

    def in_turn(self, start: Amount, raised: Ceilings) -> "Limit":
        """The backstop, or its warning, as a limit on the whole run while this turn lasts.

        A ceiling that a person raised is for the whole run, and stays as it is.
        """
        times, kept = TURNS_IN_ALL if self.stops else 1 / WARN_AT, raised.given() if self.stops else ()
        moved: dict[Measure, int] = {}
        counted = Amount()
        for measure in ("nanos", "tokens", "steps", "tool_calls"):
            most, before = getattr(self, measure), getattr(start, measure)
            if most != UNLIMITED and SETTINGS[measure] not in kept:
                moved[measure] = min(before + most, round(times * most), UNLIMITED - 1)
                setattr(counted, measure, before if moved[measure] == before + most else 0)
        # A warning keeps its ceilings, by which it is known to have been given.
        shown = {SETTINGS[name]: n / NANOS_PER_USD if name == "nanos" else n for name, n in moved.items() if self.stops}
        ceilings = self.ceilings.replaced({name: min(n, _MOST[name]) for name, n in shown.items()})
        return structs.replace(self, ceilings=ceilings, turn_start=counted, **moved)

    def raised(self, ceilings: Ceilings) -> "Limit":
        """With a person's ceilings in place of its own of the same kind. A limit that only alerts stays as it is."""
        mine = self.ceilings.given()
        given = {name: value for name, value in ceilings.given().items() if name in mine}
        return self._with(self.ceilings.replaced(given)) if self.stops else self

    def beside(self, chosen: Ceilings) -> "Limit | None":
        """What is left of the backstop for a run whose user chose these ceilings.

        Its dollars and tokens give way to a ceiling on either, its counts of calls to any ceiling but time, and
        whatever else it says to any ceiling at all.
        """
        given = chosen.given().keys()
        if not given:
            return self
        if given & {"max_usd", "max_tokens"}:
            return None
        kept = Ceilings(max_usd=self.ceilings.max_usd, max_tokens=self.ceilings.max_tokens)
        if given == {"max_seconds"}:
            kept = structs.replace(self.ceilings, max_seconds=None)
        return structs.replace(self._with(kept), concurrent=UNLIMITED, output=UNLIMITED)

    def passed_by(self, spent: Spending, time_ns: int) -> Measure | None:
        """The first measure that is over this limit. To spend exactly the limit is allowed."""
        if spent.nanos > self.nanos:
            return "nanos"
        if spent.tokens > self.tokens:
            return "tokens"
        if spent.steps > self.steps:
            return "steps"
        if spent.tool_calls > self.tool_calls:
            return "tool_calls"
        return "time_ns" if time_ns > self.time_ns else None

    def _with(self, ceilings: Ceilings) -> "Limit":
        new = limit_of(self.name, ceilings)
        return structs.replace(self, ceilings=ceilings, **{measure: getattr(new, measure) for measure in SETTINGS})


@lru_cache(1024)
def limit_of(name: str, ceilings: Ceilings) -> Limit:
    def scaled(value: float | None, unit: int = 1) -> int:
        return UNLIMITED if value is None else round(value * unit)

    return Limit(
        name,
        ceilings,
        nanos=scaled(ceilings.max_usd, NANOS_PER_USD),
        tokens=scaled(ceilings.max_tokens),
        steps=scaled(ceilings.max_steps),
        tool_calls=scaled(ceilings.max_tool_calls),
        time_ns=scaled(ceilings.max_seconds, NS_PER_SECOND),
    )


def limits_of(budget: Budget) -> list[Limit]:
    """The budget's limit, and then those that only alert: at shares of it, at its expected steps, the backstop's."""
    stops, backstop = budget.then == "stop", budget.name.removesuffix(LOCAL) == BACKSTOP
    limit = structs.replace(
        limit_of(budget.name, budget.ceilings),
        concurrent=budget.max_concurrent or UNLIMITED,
        output=budget.max_output_tokens or UNLIMITED,
        stops=stops,
        backstop=backstop,
        caps=stops and not backstop and budget.ceilings != NO_CEILINGS,
        notify=budget.notify,
    )
    limits = [limit, *map(limit.warning_at, budget.warning_shares)]
    if budget.expected_steps is not None:
        expected = limit_of(f"{budget.name}.expected", Ceilings(max_steps=budget.expected_steps))
        limits.append(structs.replace(expected, stops=False, caps=False, notify=budget.notify))
    if backstop and stops and budget.max_usd and budget.per == "run" and not budget.shared:
        warning = limit_of(f"{budget.name}.warning", Ceilings(max_usd=budget.max_usd * WARN_AT))
        limits.append(structs.replace(warning, stops=False, backstop=True, caps=False, notify=budget.notify))
    if budget.per == "tool":  # a tool's steps are its calls
        return [structs.replace(one, tool_calls=min(one.steps, one.tool_calls), steps=UNLIMITED) for one in limits]
    return limits


def in_words(measure: Measure, value: int) -> str:
    if measure == "nanos":
        return exact_money(value / NANOS_PER_USD)
    if measure == "time_ns":
        return f"{round(value / NS_PER_SECOND, 2):,.10g} s"
    unit = measure.replace("_", " ")
    return f"{value:,} {unit.removesuffix('s') if value == 1 else unit}"


def window(every: Period, time_zone: str, now_ns: int) -> tuple[int, int]:
    """The start and end of the hour, day or month that holds this moment."""
    now = datetime.fromtimestamp(now_ns // NS_PER_SECOND, UTC if time_zone == "UTC" else ZoneInfo(time_zone))
    start = now.replace(minute=0, second=0)
    if every == "hour":
        end = start.astimezone(UTC) + timedelta(hours=1)
    elif every == "day":
        start = start.replace(hour=0, fold=0)
        end = start + timedelta(days=1)
    else:
        start = start.replace(day=1, hour=0, fold=0)
        end = (start + timedelta(days=32)).replace(day=1)
    return int(start.timestamp()) * NS_PER_SECOND, int(end.timestamp()) * NS_PER_SECOND
