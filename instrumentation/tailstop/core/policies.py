"""How a task's runs are shaped before they need killing. Each part is off until it is declared."""

from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Literal

from msgspec import Struct, structs

from tailstop.core.format import plural
from tailstop.core.selectors import matches_any, selects

APPROVAL_SECONDS = 3600
LONGEST_APPROVAL_SECONDS = 30 * 86_400


class State(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    tools: list[str] | None = None  # names or patterns; None is all of them
    next: list[str] | None = None  # the states that may follow; None is any
    max_visits: int | None = None
    precondition: str | None = None  # "module:function"; it must hold to enter
    postcondition: str | None = None  # and this to leave

    def __post_init__(self) -> None:
        _at_least(1, max_visits=self.max_visits)
        _names_functions(precondition=self.precondition, postcondition=self.postcondition)

    def allows(self, tool: str) -> bool:
        return self.tools is None or matches_any(tool, self.tools)


class ToolPolicy(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    writes: bool = False
    approval: bool = False
    approval_seconds: float = APPROVAL_SECONDS
    retry_failed: bool = False  # a write that reports an error has applied nothing
    repeats: Literal["run", "reuse", "block"] = "run"

    def __post_init__(self) -> None:
        if self.writes and self.repeats == "reuse":
            raise ValueError("repeats: reuse is for tools that only read")
        if self.repeats not in ("run", "reuse", "block"):
            raise ValueError("repeats must be run, reuse or block")
        if not 0 < self.approval_seconds <= LONGEST_APPROVAL_SECONDS:
            raise ValueError("approval_seconds must be above 0, and at most 30 days")

    def joined(self, later: "ToolPolicy") -> "ToolPolicy":
        """What either one sets. A default lifts nothing, so no entry can undo `writes` or `approval`."""
        defaults = structs.asdict(ToolPolicy())
        parts = structs.asdict(self)
        parts |= {name: value for name, value in structs.asdict(later).items() if value != defaults[name]}
        if parts["writes"] and parts["repeats"] == "reuse":
            parts["repeats"] = "run"
        return ToolPolicy(**parts)


class LeanContext(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    max_result_chars: int | None = None
    keep_steps: int | None = None  # the results of so many latest steps are never stale
    block_steps: int = 4  # at least so many steps go stale at once, since each change costs the prompt cache
    payback_steps: int | None = 20  # and only if what that costs comes back within so many steps
    summariser: str | None = None  # "module:function"
    exempt_tools: list[str] = []

    def __post_init__(self) -> None:
        _at_least(200, max_result_chars=self.max_result_chars)
        _at_least(1, keep_steps=self.keep_steps, block_steps=self.block_steps, payback_steps=self.payback_steps)
        if self.max_result_chars is None and self.keep_steps is None:
            raise ValueError("needs max_result_chars or keep_steps")
        if self.summariser is not None and self.keep_steps is None:
            raise ValueError("a summariser needs keep_steps, which says when a result is stale")
        _names_functions(summariser=self.summariser)


class Delegation(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    max_depth: int | None = None
    max_agents: int | None = None
    max_handoffs: int | None = None

    def __post_init__(self) -> None:
        _at_least(0, **structs.asdict(self))

    def at_most(self) -> dict[str, int]:
        """By the name of the fact."""
        return {name.removeprefix("max_"): most for name, most in structs.asdict(self).items() if most is not None}


class WhenLow(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    model: str
    left: float = 0.25  # the share of the tightest ceiling

    def __post_init__(self) -> None:
        if not 0 < self.left < 1:
            raise ValueError("left is the share of the budget that is left, between 0 and 1")


class Escalation(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    model: str
    max_usd: float
    max_calls: int = 1

    def __post_init__(self) -> None:
        _at_least(1, max_calls=self.max_calls)
        if not 0 < self.max_usd < float("inf"):
            raise ValueError("max_usd must be above 0")


class Routing(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    model: str | None = None  # where nothing else applies
    states: dict[str, str] = {}
    agents: dict[str, str] = {}
    when_low: WhenLow | None = None
    escalation: Escalation | None = None


class Policy(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    task: str = "*"
    labels: dict[str, str] = {}
    states: dict[str, State] | None = None  # a run begins in the first
    max_refused_moves: int | None = None
    tools: dict[str, ToolPolicy] | None = None  # by name or pattern
    dry_run: bool | None = None
    context: LeanContext | None = None
    delegation: Delegation | None = None
    routing: Routing | None = None

    def __post_init__(self) -> None:
        _at_least(1, max_refused_moves=self.max_refused_moves)
        if self.states:
            named = [name for state in self.states.values() for name in state.next or ()]
            for name in [*named, *(self.routing.states if self.routing else ())]:
                if name not in self.states:
                    raise ValueError(f'unknown state "{name}"; the states are {", ".join(self.states)}')

    def state_of(self, entered: str) -> str:
        return entered or next(iter(self.states or ()), "")

    def for_tool(self, name: str, in_code: ToolPolicy | None = None) -> ToolPolicy:
        matching = [rules for pattern, rules in (self.tools or {}).items() if matches_any(name, [pattern])]
        return reduce(ToolPolicy.joined, matching, in_code or ToolPolicy())


def policy_for(
    policies: Iterable[Policy], task: str, labels: Mapping[str, str], in_code: Policy | None
) -> Policy | None:
    """Each part comes from the last policy to declare it, and the one in code comes after the file's.

    The entries of `tools` add up instead, so that one policy cannot drop an approval that another asks for.
    """
    chosen = [policy for policy in policies if selects(policy.task, policy.labels, task, labels)]
    chosen += [in_code] if in_code else []
    if len(chosen) < 2:
        return chosen[0] if chosen else None
    merged = Policy()
    for policy in chosen:
        for name, part in structs.asdict(policy).items():
            if part is not None:
                setattr(merged, name, part)
    merged.tools = {}
    for pattern, rules in (entry for policy in chosen for entry in (policy.tools or {}).items()):
        merged.tools[pattern] = merged.tools.get(pattern, rules).joined(rules)
    return merged


def _names_functions(**functions: object) -> None:
    for name, function in functions.items():
        if isinstance(function, str) and not all(function.partition(":")):
            raise ValueError(f'{name} must be written as "module:function"')


def _at_least(least: int, **values: int | None) -> None:
    for name, value in values.items():
        if value is not None and value < least:
            raise ValueError(f"{name} must be at least {least}")


REMEMBERED_TURNS = 8


class Itinerary(Struct, omit_defaults=True):
    """A turn is a step of a graph, whose nodes run side by side and run again when the graph is resumed."""

    latest: str = ""
    visits: dict[str, int] = {}
    turns: dict[str, list[str]] = {}  # the states entered in each, oldest first
    refused: int = 0

    def origins(self, turn: str) -> list[str]:
        """The states that a move in this turn can come from."""
        before = [states for name, states in self.turns.items() if name != turn]
        if turn in self.turns:
            return before[-1] if before else [self.latest]
        return before[-1] if before and self.latest in before[-1] else [self.latest]

    def objection(self, states: Mapping[str, State], origins: list[str], to: str) -> str:
        if to not in states:
            return f"there is no such state; the states are {', '.join(states)}"
        following = [states[origin].next if origin in states else None for origin in origins]
        if all(names is not None and to not in names for names in following):
            allowed = ", ".join(dict.fromkeys(name for names in following for name in names or ()))
            return f"{origins[-1]} leads only to {allowed}" if allowed else f"no state follows {origins[-1]}"
        if (most := states[to].max_visits) and self.visits.get(to, 0) >= most:
            return f"it has had the {plural(most, 'visit')} that it allows"
        return ""

    def arrive(self, state: str, turn: str, visit: bool) -> None:
        if turn and state not in self.turns.get(turn, ()):
            earlier = list(self.turns.items())[1 - REMEMBERED_TURNS :] or [("", [self.latest])]
            self.turns = {**dict(earlier), turn: [*self.turns.get(turn, ()), state]}
        self.visits[state] = self.visits.get(state, 0) + visit
        self.latest = state
