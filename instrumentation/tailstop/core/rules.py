"""Conditions on a run's facts, or on the runs of a window of time, and what follows when one holds."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from tailstop.core.expressions import BEFORE, Compound, Fact, Statistic, leaves, parse
from tailstop.core.loop_signs import SIGNS
from tailstop.core.selectors import check_per, selects

Action = Literal["alert", "nudge", "kill", "pause"]
LOOP = "loop"  # the built-in rule that kills

SPEND_FACTS = {
    "cache_rate": "The share of input tokens that were read from the cache.",
    "wasted_usd": "Dollars lost to cache misses, loops, failing tools and large results.",
    "largest_result_tokens": "The size of the largest tool result.",
}
RUN_FACTS = {
    "steps": "Model calls, with retries.",
    "tool_calls": "Tool calls.",
    "tokens": "Input and output tokens, with cached ones.",
    "cost_usd": "Dollars spent.",
    "seconds": "Time since the run began, without any time that it stood killed.",
    "context_tokens": "The size of the latest prompt.",
    "depth": "The deepest nesting of agents.",
    "agents": "Agents started.",
    "handoffs": "Handoffs from one agent to another.",
    "errors": "Model and tool calls that failed.",
    **SPEND_FACTS,
}
LOOP_FACTS = {name: sign.meaning for name, sign in SIGNS.items()}
WINDOW_FACTS = {
    "runs": "Runs that were active in the window.",
    "loop_rate": "The share of them on which a loop rule fired.",
    "ceiling_rate": "The share that hit a budget.",
    "escalation_rate": "The share that was handed to a person.",
    "kill_rate": "The share that was killed.",
    "cost_variance": "The sample variance of their cost in dollars.",
    "spend_usd": "Dollars spent within the window.",
    "cache_rate": "The share of their input tokens that were read from the cache.",
    "wasted_usd": "Dollars that they lost to cache misses, loops, failing tools and large results.",
    "tool_uses": "Their calls of the rule's `tool`, or of any tool.",
    "tool_error_rate": "The share of those calls that failed.",
    "tool_results_usd": "Dollars that they spent on carrying the results of those calls.",
}
FACTS = RUN_FACTS | LOOP_FACTS

_SECONDS_PER = {"s": 1, "m": 60, "h": 3600, "d": 86400}


class Rule(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    name: Annotated[str, Meta(min_length=1, max_length=200)]
    when: str
    then: Action
    task: str = "*"
    labels: dict[str, str] = {}
    over: str | None = None
    per: str | None = None  # what a window rule groups runs by: task (the default), all, or a label
    message: Annotated[str, Meta(min_length=1, max_length=2000)] | None = None  # what a nudge tells the model
    shadow: bool = False
    enabled: bool = True
    notify: list[str] | None = None
    tool: Annotated[str, Meta(min_length=1)] | None = None  # a pattern; a window rule then sees the runs that used it
    pause_for: str | None = field(default=None, name="for")  # by default as long as `over`

    def __post_init__(self) -> None:
        if self.over is not None:
            window_seconds(self.over)
            check_per(self.per or "task", ("session", "task", "all"), "over")
            if self.then not in ("alert", "pause"):
                raise ValueError(
                    f'a rule with "over" watches many runs, so it can only alert or pause, not {self.then}'
                )
        elif self.per is not None:
            raise ValueError('"per" groups the runs of a window, so it needs "over"')
        elif self.tool is not None:
            raise ValueError('"tool" chooses the runs of a window, so it needs "over"')
        elif self.then == "pause":
            raise ValueError('"then: pause" stops a group of runs, so it needs a window such as "over: 15m"')
        if self.pause_for is not None:
            window_seconds(self.pause_for, "for")
            if self.then != "pause":
                raise ValueError('"for" is the length of a pause, so it needs "then: pause"')
        if self.message and self.then != "nudge":
            raise ValueError('"message" is the text of a nudge, so it needs "then: nudge"')
        parse_condition(self.when, windowed=self.over is not None)

    @property
    def condition(self) -> Compound:
        return parse_condition(self.when, windowed=self.over is not None)

    @property
    def statistics(self) -> set[Statistic]:
        return {leaf for leaf in leaves(self.condition) if isinstance(leaf, Statistic)}

    @property
    def facts(self) -> set[str]:
        return {leaf.name for leaf in leaves(self.condition) if isinstance(leaf, Fact)}


@lru_cache(maxsize=1024)
def parse_condition(text: str, *, windowed: bool = False) -> Compound:
    condition = parse(text, FACTS | WINDOW_FACTS, FACTS)
    for leaf in leaves(condition):
        if isinstance(leaf, Statistic) and leaf.function == BEFORE:
            if not windowed:
                raise ValueError(f'"{leaf}" compares two windows, so it needs one such as "over: 1d"')
            leaf = leaf.fact if isinstance(leaf.fact, Fact) else leaf
        if isinstance(leaf, Fact) and leaf.name not in (WINDOW_FACTS if windowed else FACTS):
            if windowed:
                raise ValueError(f'"{leaf.name}" is a fact of one run; over a window, write "p95({leaf.name})"')
            raise ValueError(f'"{leaf.name}" is a fact of many runs, so it needs a window such as "over: 15m"')
    return condition


def window_seconds(over: str, setting: str = "over") -> int:
    match = re.fullmatch(r"([1-9][0-9]{0,4}) ?([smhd])", over)
    if not match:
        raise ValueError(f'"{setting}" is a length of time such as 90s, 15m, 6h or 7d, not {over!r}')
    return int(match[1]) * _SECONDS_PER[match[2]]


# Each level that kills lies some steps past one that nudges. A share of failures is no proof, and only nudges.
LOOP_LEVELS = [
    ("repeats >= 3 and stale_results >= 2", "repeats >= 6 and stale_results >= 5"),
    ("repeats >= 3 and stale_calls >= 4", "repeats >= 5 and stale_calls >= 9"),  # short answers, which show little
    ("stale_calls >= 6", "stale_calls >= 19"),
    ("stuck_checks >= 7 and errors_in_8 >= 1", "stuck_checks >= 12 and errors_in_8 >= 1"),
    ("stale_results >= 14", "stale_results >= 23"),
    ("repeats >= 4 and stale_results >= 1", None),
    ("same_errors >= 5", None),
    ("errors_in_8 >= 7", None),
    ("errors_in_24 >= 16", None),
    ("stalled_steps >= 8", "stalled_steps >= 16"),
    ("idle_replies >= 4", "idle_replies >= 8"),
    ("swelling_steps >= 8", "swelling_steps >= 12"),
    ("bounces >= 4", "bounces >= 8"),
    ("compactions >= 3", "compactions >= 6"),
    (None, "retries >= 15"),  # a model whose calls fail cannot be told
]
BUILT_IN_RULES = [
    Rule(name="loop-nudge", when=" or ".join(nudge for nudge, _ in LOOP_LEVELS if nudge), then="nudge"),
    Rule(name=LOOP, when=" or ".join(kill for _, kill in LOOP_LEVELS if kill), then="kill"),
]


def kills_loops(rules: list[Rule], task: str, labels: Mapping[str, str]) -> bool:
    """False where the user's own `loop` is switched off, only watches, or is for other runs."""
    return all(
        rule.enabled and not rule.shadow and rule.then == "kill" and selects(rule.task, rule.labels, task, labels)
        for rule in rules
        if rule.name == LOOP
    )
