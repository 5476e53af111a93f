"""What a person can do to a run, and how much of its budget is gone."""

from functools import reduce
from typing import NamedTuple

import msgspec
import streamlit as st

from tailstop.client import run_path
from tailstop.core.budgets import NO_CEILINGS, Budget, Ceilings, run_limits
from tailstop.core.events import NANOS_PER_USD
from tailstop.core.format import count, duration, money, short
from tailstop.core.runs import Run
from tailstop_dashboard import api, blocks

BY = "the dashboard"
CEILINGS = {
    "max_usd": ("Dollars", money),
    "max_steps": ("Steps", count),
    "max_tokens": ("Tokens", short),
    "max_seconds": ("Seconds", duration),
    "max_tool_calls": ("Tool calls", count),
}
UNITS = {"max_steps": " steps", "max_tokens": " tokens", "max_tool_calls": " tool calls"}


class Use(NamedTuple):
    ceiling: str
    spent: float
    most: float

    @property
    def share(self) -> float:
        return self.spent / self.most if self.most else 1.0

    def __str__(self) -> str:
        return f"{CEILINGS[self.ceiling][1](self.spent)} of {amount(self.ceiling, self.most)}"


def states_of(*runs: Run) -> dict[str, api.Json]:
    """The ledger's view of each run. It knows neither the backstop nor most unguarded runs, so the file fills in."""
    known = api.get("ceilings", id=[run.id for run in runs])
    budgets = msgspec.convert(api.get("config")["config"].get("budgets", []), list[Budget])
    for run in runs:
        state = known.setdefault(run.id, {})
        if not state.get("ceilings"):
            limits = run_limits(budgets, run.task, run.labels, Ceilings(**state.get("raised", {})))
            stopping = (limit.ceilings for limit in limits if limit.stops)
            state["ceilings"] = reduce(Ceilings.lowered, stopping, NO_CEILINGS).given()
    return dict(known)


def uses(run: Run, state: api.Json) -> list[Use]:
    """Each ceiling of the run, the fullest first."""
    in_ledger = state.get("spent", {})
    spent = {
        "max_usd": max(run.cost_usd, in_ledger.get("nanos", 0) / NANOS_PER_USD),
        "max_steps": max(run.steps, in_ledger.get("steps", 0)),
        "max_tokens": max(run.input_tokens + run.output_tokens, in_ledger.get("tokens", 0)),
        "max_seconds": state.get("seconds") or run.seconds,
        "max_tool_calls": run.tool_calls,
    }
    return against(spent, state["ceilings"])


def against(spent: dict[str, float], ceilings: api.Json) -> list[Use]:
    found = [Use(name, spent[name], ceilings[name]) for name in CEILINGS if ceilings.get(name) is not None]
    return sorted(found, key=lambda use: -use.share)


@st.dialog("Kill this run?")
@api.errors_shown()
def kill(run: Run) -> None:
    blocks.quiet(f"{run.task} · {run.id}")
    if run.guarded:
        st.text("Its next call will be refused, until a person resumes it.")
    else:
        st.text("No guard stands in this run's path, so only a webhook's receiver can stop it.")
    with st.form("kill", border=False):
        reason = st.text_input("Reason", placeholder="Optional", max_chars=2000)
        if st.form_submit_button("Kill run", type="primary"):
            api.post(run_path(run.id, "kill"), {"by": BY, "reason": reason})
            st.rerun()


@st.dialog("Resume this run?")
@api.errors_shown()
def resume(run: Run) -> None:
    used = uses(run, states_of(run)[run.id])
    blocks.quiet(f"{run.task} · {run.id}")
    st.text("Its calls will be let through again. A ceiling that it has spent must be raised.")
    known = {use.ceiling: use for use in used}
    ceilings: dict[str, float | None] = {}
    with st.form("resume", border=False):
        with st.grid(2, min_column_width=150):
            for name in [name for name in CEILINGS if name != "max_tool_calls" or name in known]:
                use = known.get(name)
                twice = (
                    float(f"{2 * max(use.most, use.spent):.2g}") if use and run.hit_ceiling and use is used[0] else None
                )
                ceilings[name] = ceiling_input(name, twice, f"Now {use}" if use else "No change")
        reason = st.text_input("Reason", placeholder="Optional", max_chars=2000)
        if st.form_submit_button("Resume run", type="primary"):
            api.post(run_path(run.id, "resume"), {"by": BY, "reason": reason, **ceilings})
            st.rerun()


def ceiling_input(name: str, value: float | None, placeholder: str, key: str | None = None) -> float | None:
    label = f"{CEILINGS[name][0]} at most"
    if name in UNITS:
        return st.number_input(label, 0, value=None if value is None else int(value), placeholder=placeholder, key=key)
    return st.number_input(
        label, 0.0, value=None if value is None else float(value), format="%g", placeholder=placeholder, key=key
    )


def amount(ceiling: str, value: float) -> str:
    return CEILINGS[ceiling][1](value) + UNITS.get(ceiling, "")
