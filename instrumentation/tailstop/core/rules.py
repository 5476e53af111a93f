"""Conditions on a run's facts, and what follows when one holds."""

from typing import Literal

from msgspec import Struct


class Rule(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    name: str
    when: str
    then: Literal["alert", "nudge", "kill"]
    task: str = "*"
    labels: dict[str, str] = {}
    over: str | None = None
    shadow: bool = False
    notify: list[str] | None = None


BUILT_IN_RULES: list[Rule] = []
