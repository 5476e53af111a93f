"""The change in spend and its causes, as the Tail and Spend pages word them."""

import time

import streamlit as st

from tailstop.core.format import money, percent, signed_money
from tailstop_dashboard import api, filters, links, widgets
from tailstop_dashboard.links import Query
from tailstop_dashboard.table import Cell, Column, table

KEPT_SECONDS = 20  # the Tail page is redrawn more often than causes change
KINDS = {
    "runs": "Number of runs",
    "steps": "Steps",
    "prompt": "Prompt",
    "tool_results": "Tool results",
    "tool_errors": "Tool errors",
    "loops": "Loops",
    "cache": "Cache",
    "output": "Output",
    "price": "Price",
}


def explained(query: Query, versus: str | None) -> api.Json | None:
    """None when there are no runs to compare with."""
    if not (versus or query["since"]) or versus in query["label"]:
        return None
    asked, asked_at, found = st.session_state.get("explained", (None, 0, {}))
    if asked != (query, versus) or time.monotonic() - asked_at > KEPT_SECONDS:
        found = api.get("explain", **query, versus=versus)
        st.session_state["explained"] = (dict(query), versus), time.monotonic(), found
    return found if found["before_runs"] else None


def change_of(found: api.Json, versus: str | None) -> str:
    change, other = found["after_usd"] - found["before_usd"], versus or "the period before"
    if not change:
        return f"the same as in {other}"
    share = f" ({percent(abs(change) / found['before_usd'])})" if found["before_usd"] else ""
    return f"{money(abs(change))}{share} {'more' if change > 0 else 'less'} than in {other}"


def headline(query: Query, versus: str | None) -> None:
    """The change and its largest cause, which lead to the Spend page."""
    if not (found := explained(query, versus)):
        return
    note = "No cause stands out from chance."
    if causes := found["causes"]:
        note = f"Largest cause, {signed_money(causes[0]['usd'])}: {causes[0]['story']}"
    is_up = causes and found["after_usd"] > found["before_usd"]
    with st.container(horizontal=True, vertical_alignment="center"):
        widgets.notice("orange" if is_up else "gray", f"Spend was {change_of(found, versus)}.", note)
        links.button("See why", links.link("spend", filters.shared(query), versus=versus), ":material/payments:")


def causes_table(found: api.Json, query: Query, versus: str | None) -> None:
    story = "Chance, and changes too slight to name." if found["causes"] else "No cause stands out from chance."
    rows = [*found["causes"], {"kind": "other", "usd": found["other_usd"], "story": story}]
    most = max(abs(row["usd"]) for row in rows) or 1

    def dollars(row: api.Json) -> Cell:
        tone: widgets.Tone = "gray" if row["kind"] == "other" else "orange" if row["usd"] > 0 else "green"
        return Cell(signed_money(row["usd"]), bar=abs(row["usd"]) / most, tone=tone)

    columns: list[Column[api.Json]] = [
        Column("Change", dollars, width=170, numeric=True),
        Column("Kind", lambda row: KINDS.get(row["kind"], "Other"), width=140),
        Column("Cause", lambda row: row["story"], wrap=True, code=True),
    ]
    table("causes", rows, columns, link=lambda row: _runs_of(row, found, query, versus))


def _runs_of(cause: api.Json, found: api.Json, query: Query, versus: str | None) -> str:
    """For a fall, they are the runs of both sides, since the later one may have none."""
    if (where := cause.get("where")) is None:
        return ""
    labels, changes = query["label"], {name: where[name] for name in ("task", "model") if name in where}
    if cause["usd"] < 0 and versus:
        labels = [label for label in labels if label.partition("=")[0] != versus.partition("=")[0]]
    elif cause["usd"] < 0:
        changes["since"] = found["before_since"]
    labels = [*labels, *(f"{name}={value}" for name, value in where.get("labels", {}).items())]
    return links.link("runs", filters.shared(query) | changes, label=labels, order="-cost_usd")
