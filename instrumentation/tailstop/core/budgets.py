"""Ceilings on dollars, tokens, steps and seconds."""

from typing import Literal

from msgspec import Struct


class Budget(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    name: str
    per: str = "run"
    task: str = "*"
    labels: dict[str, str] = {}
    every: Literal["hour", "day", "month"] | None = None
    time_zone: str = "UTC"
    max_usd: float | None = None
    max_tokens: int | None = None
    max_steps: int | None = None
    max_seconds: float | None = None
    then: Literal["stop", "alert"] = "stop"


BUILT_IN_BUDGETS = [Budget(name="backstop", max_usd=25, max_steps=1000)]
