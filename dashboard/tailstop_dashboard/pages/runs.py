"""Every run, searched, sorted and paged by the collector."""

from datetime import datetime
from typing import Any, get_args

import msgspec
import streamlit as st

from tailstop.core.format import count, marked_money, plural
from tailstop.core.runs import RunSummary, Status
from tailstop_dashboard import api, ceilings, clock, controls, filters, links, live, period, widgets
from tailstop_dashboard import run_columns as columns
from tailstop_dashboard.links import Query
from tailstop_dashboard.table import Cell, Column, page_number, pager, table

PAGE_SIZE = 25
REFRESH_SECONDS = 3
RUN_ORDERS = {
    "Run": "task",
    "Status": "status",
    "Steps": "steps",
    "Cost": "cost_usd",
    "Time": "seconds",
    "Started": "started_at",
}
SESSION_ORDERS = {"Runs": "runs", "Killed": "killed", "Steps": "steps", "Cost": "cost_usd", "Last active": "updated_at"}


def show() -> None:
    if filters.store_is_empty():
        return
    with filters.bar(period.ALL_TIME) as query:
        query["status"] = filters.one_of("status", "Status", list(get_args(Status)))
    with st.container(horizontal=True, vertical_alignment="bottom"):
        query["search"] = _typed("search", "Search", "Id, task, session or story", ":material/search:", width=290)
        query["where"] = _typed(
            "where", "Filter", "A condition, such as looped or steps > 20", ":material/filter_list:"
        )
        as_rule = links.link("rules", when=query["where"], task=query["task"], label=query["label"])
        links.button("Make it a rule", as_rule, ":material/rule:", disabled=not query["where"])
        by_session = st.query_params.get("sessions") == "True"
        st.toggle("By session", **links.bound("sessions", by_session, resets=("page", "order")))
    query |= filters.from_links(
        session="Session", rule="Rule", waste="Waste", problem="Problem", cost_rank="Places by cost"
    )
    if run := st.session_state.pop("to_kill", None):
        controls.kill(run)
    (_sessions if by_session else _runs)(query)


def _typed(name: str, label: str, example: str, icon: str, **layout: Any) -> str | None:
    value = st.query_params.get(name, "")
    st.text_input(label, placeholder=example, icon=icon, **layout, **links.bound(name, value))
    return value.strip() or None


@live.every(REFRESH_SECONDS)
def _runs(query: Query) -> None:
    order = st.query_params.get("order", "-started_at")
    listed = query | {"order": order}
    offset, answer = _page_of("runs", listed)
    total, runs = answer["total"], msgspec.convert(answer["runs"], list[RunSummary])
    shown = [columns.RUN, columns.STATUS, columns.STORY, columns.STEPS, columns.COST, columns.TIME, columns.STARTED]
    if running := [run for run in runs if run.status == "running"]:
        used = ceilings.uses_of(*running)
        shown += [
            Column("Budget gone", lambda run: _budget(run, used.get(run.id, [])), 130, wrap=True),
            Column("", _kill_button, 60),
        ]
    widgets.quiet(plural(total, "run") if total else "No run matches these filters.")
    if runs and (
        run_id := table(
            "runs",
            runs,
            _sortable(shown, RUN_ORDERS, order),
            link=lambda run: columns.link_to(run.id, listed, offset + runs.index(run)),
        )
    ):
        # Only a running run has the button, though it may have ended since its row was drawn.
        st.session_state["to_kill"] = msgspec.structs.replace(api.run(run_id), ended=False)
        st.rerun()  # a dialog opened in here would close at the next refresh
    pager(total, PAGE_SIZE, links.number("page"), to_top=True)


@live.every(REFRESH_SECONDS)
def _sessions(query: Query) -> None:
    order = st.query_params.get("order", "-updated_at")
    answer = _page_of("sessions", query | {"order": order})[1]
    if not answer["total"]:
        widgets.quiet("None of these runs belongs to a session. Name one with tailstop.run(session=...) or session.id.")
        return
    widgets.quiet(plural(answer["total"], "session"))
    shown: list[Column[api.Json]] = [
        Column("Session", lambda row: str(row["session"])),
        Column("Runs", lambda row: count(row["runs"]), 110, numeric=True),
        Column("Killed", lambda row: count(row["killed"]), 110, numeric=True),
        Column("Steps", lambda row: count(row["steps"]), 110, numeric=True),
        Column("Cost", lambda row: marked_money(row["cost_usd"], row["estimated_runs"]), 110, numeric=True),
        Column("Last active", lambda row: clock.ago(datetime.fromisoformat(row["updated_at"])), 150, numeric=True),
    ]
    table(
        "sessions",
        answer["sessions"],
        _sortable(shown, SESSION_ORDERS, order),
        link=lambda row: links.link("runs", query, session=row["session"]),
    )
    pager(answer["total"], PAGE_SIZE, links.number("page"), to_top=True)


def _page_of(path: str, query: Query) -> tuple[int, api.Json]:
    """The offset and the answer for the URL's page, or for the last one when the list has shrunk."""
    asked = (links.number("page") - 1) * PAGE_SIZE
    answer = api.get(path, **query, limit=PAGE_SIZE, offset=asked)
    offset = (page_number(answer["total"], PAGE_SIZE) - 1) * PAGE_SIZE
    return offset, answer if offset == asked else api.get(path, **query, limit=PAGE_SIZE, offset=offset)


def _sortable(shown: list[Column[Any]], fields: dict[str, str], order: str) -> list[Column[Any]]:
    def with_link(column: Column[Any], field: str) -> Column[Any]:
        arrow = {field: " ↑", f"-{field}": " ↓"}.get(order, "")
        url = links.changed(order=field if order == f"-{field}" else f"-{field}", page=None)
        return msgspec.structs.replace(column, title=column.title + arrow, link=url)

    return [with_link(column, fields[column.title]) if column.title in fields else column for column in shown]


def _budget(run: RunSummary, used: list[ceilings.CeilingUse]) -> Cell:
    if run.status != "running":
        return Cell("")
    if not used:
        return Cell("no ceiling set", tone="gray")
    fullest = used[0]
    return Cell(str(fullest), bar=fullest.share, tone="orange" if fullest.share >= 0.8 else "blue")


def _kill_button(run: RunSummary) -> Cell:
    return Cell("Kill", action=run.id) if run.status == "running" else Cell("")
