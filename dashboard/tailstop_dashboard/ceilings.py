"""How ceilings are shown and typed. The collector says which ones a run has."""

from typing import Literal, NamedTuple

import streamlit as st

from tailstop.core.format import count, duration, money, short
from tailstop.core.runs import RunSummary
from tailstop_dashboard import api

KINDS = {
    "max_usd": ("Dollars", money),
    "max_steps": ("Steps", count),
    "max_tokens": ("Tokens", short),
    "max_seconds": ("Seconds", duration),
    "max_tool_calls": ("Tool calls", count),
}
UNITS = {"max_steps": " steps", "max_tokens": " tokens", "max_tool_calls": " tool calls"}


class CeilingUse(NamedTuple):
    ceiling: str
    spent: float
    most: float

    @property
    def share(self) -> float:
        return self.spent / self.most if self.most else 1.0

    def __str__(self) -> str:
        return f"{KINDS[self.ceiling][1](self.spent)} of {amount(self.ceiling, self.most)}"


def uses_of(*runs: RunSummary) -> dict[str, list[CeilingUse]]:
    """By id, each run's ceilings, the fullest first."""
    limits = api.get("limits", id=[run.id for run in runs])
    return {run.id: uses(**limits[run.id]) if run.id in limits else [] for run in runs}


def uses(spent: dict[str, float], ceilings: api.Json) -> list[CeilingUse]:
    found = [CeilingUse(name, spent[name], ceilings[name]) for name in KINDS if ceilings.get(name) is not None]
    return sorted(found, key=lambda use: -use.share)


def number_input(
    name: str,
    value: float | None,
    placeholder: str,
    key: str | None = None,
    persist_state: Literal["session"] | None = None,
) -> float | None:
    label = f"{KINDS[name][0]} at most"
    if name in UNITS:
        return st.number_input(
            label,
            0,
            value=None if value is None else int(value),
            placeholder=placeholder,
            key=key,
            persist_state=persist_state,
        )
    return st.number_input(
        label,
        0.0,
        value=None if value is None else float(value),
        format="%g",
        placeholder=placeholder,
        key=key,
        persist_state=persist_state,
    )


def amount(ceiling: str, value: float) -> str:
    return KINDS[ceiling][1](value) + UNITS.get(ceiling, "")
