"""Evaluates the rules on a run's facts as its events arrive, for the meter."""

import math
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from operator import attrgetter
from typing import Literal

from msgspec import Struct

from tailstop.core.accounts import Breach
from tailstop.core.config import Config
from tailstop.core.events import Event
from tailstop.core.expressions import Compound, Fact, Node, Number, Reader, Statistic, compiled, explained, leaves
from tailstop.core.facts import Facts
from tailstop.core.loop_signs import SIGNS, Loop, LoopSettings
from tailstop.core.profile import Profile
from tailstop.core.rules import RUN_FACTS, SPEND_FACTS, Action, Rule
from tailstop.core.selectors import has_labels
from tailstop.core.story import story, what_repeats

Baselines = dict[str, dict[str, float]]  # by task, then as a rule writes it: "p99(steps)"

MAX_NUDGES = 3  # from one rule to one run, each for another loop
_ADVICE = "Change your approach, or stop and say what is in the way. If this goes on, the run may be stopped."


class Verdict(Struct, gc=False, omit_defaults=True):
    """What a rule or a budget says of a run."""

    rule: str
    action: Action
    reason: str
    step: int
    shadow: bool = False
    loop: bool = False
    notify: list[str] | None = None
    nudge: str = ""  # what the model is told
    breach: Breach | None = None  # the ceiling that was hit, when a budget that stops gave the verdict
    kind: Literal["rule", "budget"] = "rule"  # one of each may have the same name


class _Check:
    """A rule, with one task's baselines filled in."""

    def __init__(self, rule: Rule, baselines: Mapping[str, float]) -> None:
        self.rule, self.name, self.baselines = rule, rule.name, baselines
        condition = rule.condition
        branches = condition.operands if condition.operator == "or" else (condition,)
        self.branches = [(branch, compiled(branch, self.bind)) for branch in branches if isinstance(branch, Compound)]
        self.holds = compiled(condition, self.bind)
        self.floors = _floors(condition, SIGNS)

    def bind(self, leaf: Fact | Statistic) -> Reader[Facts] | float:
        if isinstance(leaf, Statistic):
            return self.baselines[str(leaf)]
        name = leaf.name
        if name in SIGNS:
            return lambda facts: facts.signs.get(name, 0) if facts.signs else 0
        return attrgetter(name)

    def verdict(self, facts: Facts) -> Verdict:
        rule = self.rule
        loop = facts.loop
        holding = [branch for branch, holds in self.branches if holds(facts)]
        branch = next((branch for branch in holding if loop and Fact(loop.sign) in leaves(branch)), holding[0])
        figures = {str(leaf): compiled(leaf, self.bind)(facts) for leaf in leaves(branch)}
        is_loop = not SIGNS.keys().isdisjoint(figures)
        loop = loop if is_loop else None
        reason = f"{story(facts, loop)} ({branch.text})" if loop else f"{explained(branch, figures)}. {story(facts)}"
        nudge = ""
        if rule.then == "nudge":
            seen = f"You {what_repeats(loop)}" if loop else f"This run has reached a limit ({branch.text})"
            nudge = rule.message or f"{seen}. {_ADVICE}"
        return Verdict(rule.name, rule.then, reason, facts.steps, rule.shadow, is_loop, rule.notify, nudge)


class _Checks(Struct):
    """One task's rules. Most events leave each fact below the lowest level that a rule names, and skip those rules."""

    always: list[_Check]  # they name no level that must be reached
    loopless: list[_Check]  # they can hold with no loop fact raised
    everything: list[_Check]
    floors: dict[str, float]  # of the loop facts
    run_floors: dict[str, float]
    timed: list[_Check]
    settings: LoopSettings
    need_profile: bool


class RuleSet:
    def __init__(self, config: Config, baselines: Baselines | None = None) -> None:
        self._settings = config.loops
        self._rules = [rule for rule in config.rules if rule.enabled and rule.over is None]
        self._baselines = baselines or {}
        self._checks_of = lru_cache(maxsize=1024)(self._compile)

    def see(self, facts: Facts, event: Event, task: str, labels: Mapping[str, str]) -> Sequence[Verdict]:
        """Fold the event into the facts, and give the verdicts of the rules that it trips."""
        checks = self._checks_of(task)
        if checks.need_profile and facts.profile is None:
            facts.profile = Profile()
        facts.add(event, checks.settings)
        if facts.signs:
            floors = checks.floors
            for sign, count in facts.signs.items():
                if count >= floors[sign]:
                    return _verdicts(checks.everything, facts, labels)
        for name, floor in checks.run_floors.items():
            if getattr(facts, name) >= floor:
                return _verdicts(checks.loopless, facts, labels)
        return _verdicts(checks.always, facts, labels) if checks.always else ()

    def has_timed_rules(self, task: str) -> bool:
        return bool(self._checks_of(task).timed)

    def tick(self, facts: Facts, now_ns: int, task: str, labels: Mapping[str, str]) -> Sequence[Verdict]:
        """The verdicts of rules on `seconds`, which can trip while nothing happens."""
        timed = self._checks_of(task).timed
        if not timed:
            return ()
        facts.latest_ns = max(facts.latest_ns, now_ns)
        return _verdicts(timed, facts, labels)

    def _compile(self, task: str) -> _Checks:
        baselines = self._baselines.get(task, {})
        checks = [
            _Check(rule, baselines)
            for rule in self._rules
            if fnmatchcase(task, rule.task) and _has_history(rule, baselines)
        ]
        loopless = {check: _floors(check.rule.condition, RUN_FACTS) for check in checks if check.floors is None}
        return _Checks(
            always=[check for check, floors in loopless.items() if floors is None],
            loopless=list(loopless),
            everything=checks,
            floors=dict.fromkeys(SIGNS, math.inf) | _lowest([check.floors or {} for check in checks]),
            run_floors=_lowest([floors or {} for floors in loopless.values()]),
            timed=[check for check in checks if "seconds" in check.rule.facts],
            settings=self._settings.for_task(task),
            need_profile=any(not check.rule.facts.isdisjoint(SPEND_FACTS) for check in checks),
        )


def _has_history(rule: Rule, baselines: Mapping[str, float]) -> bool:
    """A rule stays silent for a task that lacks one of its baselines."""
    return all(str(statistic) in baselines for statistic in rule.statistics)


def _verdicts(checks: list[_Check], facts: Facts, labels: Mapping[str, str]) -> Sequence[Verdict]:
    verdicts: tuple[Verdict, ...] = ()
    for check in checks:
        if check.name not in facts.tripped and check.holds(facts) and has_labels(labels, check.rule.labels):
            if check.rule.then == "nudge" and check.floors and (loop := facts.loop):
                if not _is_another_loop(check.name, loop, facts):
                    continue
            else:
                facts.tripped += (check.name,)
            verdicts += (check.verdict(facts),)
    return verdicts


def _is_another_loop(rule: str, loop: Loop, facts: Facts) -> bool:
    facts.nudged_for = facts.nudged_for or {}
    steps = facts.nudged_for.setdefault(rule, [])
    if steps and loop.first_step <= steps[-1]:
        return False
    steps.append(facts.steps)
    if len(steps) == MAX_NUDGES:
        facts.tripped += (rule,)
    return True


def _floors(node: Node, names: Collection[str]) -> dict[str, float] | None:
    """Levels of these facts, one of which must be reached for the condition to hold. None if there are none such."""
    match node:
        case Compound(">" | ">=" | "==", (Fact(name), Number(value))) if name in names and value > 0:
            return {name: value}
        case Compound("and", operands):
            return next(filter(None, (_floors(operand, names) for operand in operands)), None)
        case Compound("or", operands) if all(parts := [_floors(operand, names) or {} for operand in operands]):
            return _lowest(parts)
    return None


def _lowest(parts: list[dict[str, float]]) -> dict[str, float]:
    return {name: min(part.get(name, math.inf) for part in parts) for name in set().union(*parts)}
