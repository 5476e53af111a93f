"""Applies the rules to a run as its events arrive."""

from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec import Struct

from tailstop.core.config import Config
from tailstop.core.events import Event
from tailstop.core.facts import Facts

Baselines = dict[str, dict[str, float]]  # by task, then by how a rule writes it: "p99(steps)"


class Verdict(Struct, gc=False, omit_defaults=True):
    rule: str
    action: Literal["alert", "nudge", "kill"]
    reason: str
    step: int
    shadow: bool = False
    loop: bool = False
    notify: list[str] | None = None
    nudge: str = ""


class Judge:
    def __init__(self, config: Config, baselines: Baselines | None = None) -> None:
        self.config = config

    def see(self, facts: Facts, event: Event, task: str, labels: Mapping[str, str]) -> Sequence[Verdict]:
        facts.add(event)
        if facts.repeats >= 6 and "loop" not in facts.tripped:
            facts.tripped += ("loop",)
            return [Verdict("loop", "kill", "repeated one call", facts.steps, loop=True)]
        if facts.repeats >= 3 and "loop-nudge" not in facts.tripped:
            facts.tripped += ("loop-nudge",)
            return [Verdict("loop-nudge", "nudge", "repeated one call", facts.steps, loop=True, nudge="Stop.")]
        return ()

    def watches_clock(self, task: str) -> bool:
        return False

    def tick(self, facts: Facts, now_ns: int, task: str, labels: Mapping[str, str]) -> Sequence[Verdict]:
        return ()
