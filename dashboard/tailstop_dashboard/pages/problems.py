"""Kills, loops and failures grouped by their cause, and what is paused."""

import msgspec
import streamlit as st

from tailstop.core.format import count, marked_money, plural
from tailstop.core.problems import Problem
from tailstop_dashboard import api, clock, controls, filters, links, pausing, widgets
from tailstop_dashboard import run_columns as columns
from tailstop_dashboard.links import Query
from tailstop_dashboard.period import ALL_TIME
from tailstop_dashboard.table import Cell, Column, paged
from tailstop_dashboard.widgets import Figure, Tone

LISTED = 60
ROWS = 20
STATES = ["open", "muted", "resolved", "all"]
TONES: dict[str, Tone] = {"open": "orange", "recurred": "red", "muted": "gray", "resolved": "green"}
MUTES = {"For an hour": "1h", "For a day": "1d", "For a week": "7d", "Until it is reopened": None}


def show() -> None:
    pausing.card()
    if filters.store_is_empty():
        return
    if problem_id := st.query_params.get("id"):
        _one(problem_id)
        return
    with filters.bar() as query:
        links.switch("state", STATES, resets=["problems_page"])
    _list(query, links.choice("state", STATES))


def _list(query: Query, state: str) -> None:
    found = api.get("problems", **query, state=None if state == "all" else state, limit=LISTED)
    listed = msgspec.convert(found["problems"], list[Problem])
    shown: list[Column[Problem]] = [
        Column("State", lambda one: Cell(_state(one), badge=TONES[_state(one)]), 95),
        Column("Problem", lambda one: Cell(one.title, one.error or "")),
        Column("Task", lambda one: one.task, 160),
        Column("Most hit", lambda one: Cell("".join(_labels(one)[:1]), "".join(_labels(one)[1:2])), 210),
        Column("Runs", lambda one: count(one.runs), 70, numeric=True),
        Column("Cost", lambda one: marked_money(one.usd, one.estimated_runs), 85, numeric=True),
        Column(
            "Last seen",
            lambda one: Cell(clock.ago(one.last_seen), f"first {clock.ago(one.first_seen)}"),
            150,
            numeric=True,
        ),
    ]
    with st.card("Problems", caption="Runs that were killed, looped or failed, grouped by task, tool and error."):
        if not listed:
            widgets.quiet(f"No {'' if state == 'all' else state + ' '}problem matches these filters.")
            return
        paged("problems", listed, shown, ROWS, link=lambda one: links.link("problems", id=one.id))
        if found["total"] > len(listed):
            widgets.quiet(f"These are the {len(listed)} largest of {found['total']:,}.")


def _one(problem_id: str) -> None:
    listed = msgspec.convert(api.get("problems", problem=problem_id)["problems"], list[Problem])
    if not listed:
        widgets.heading("No stored run has this problem", "Its spans may not have arrived yet.")
        links.button("All problems", links.link("problems"))
        return
    [problem] = listed
    widgets.heading(problem.title, f"{problem.task} · {problem.id}", [(TONES[_state(problem)], _state(problem))])
    _actions(problem)
    if problem.by:
        until = f" until {clock.moment(problem.muted_until)}" if problem.muted_until else ""
        verb = (
            "Resolved"
            if problem.recurred
            else "Last changed"
            if problem.status == "open"
            else problem.status.capitalize()
        )
        widgets.quiet(f"{verb} by {problem.by}{until}" + (f": {problem.reason}" if problem.reason else "."))
    widgets.tiles(
        [
            Figure("Runs", count(problem.runs)),
            Figure("Cost", marked_money(problem.usd, problem.estimated_runs)),
            Figure("First seen", clock.ago(problem.first_seen)),
            Figure("Last seen", clock.ago(problem.last_seen)),
        ]
    )
    left, right = st.columns([3, 2])
    with left.card("The latest run's error"):
        if problem.error:
            st.code(problem.error, language=None, wrap_lines=True)
        else:
            widgets.quiet("No error text is stored. Guards send a tool's text only with `capture_content`.")
    with right.card("Labels most hit"):
        for text in _labels(problem) or ["Its runs have no labels."]:
            st.text(text)


def _actions(problem: Problem) -> None:
    change: api.Json = {}
    with st.container(horizontal=True, vertical_alignment="center"):
        links.button("All problems", links.link("problems"), ":material/arrow_back:")
        links.button(f"See {plural(problem.runs, 'run')}", links.link("runs", problem=problem.id, since=ALL_TIME))
        links.button("Latest run", columns.link_to(problem.example_run))
        if problem.status != "open":
            change = {"status": "open"} if st.button("Reopen") else {}
        else:
            if st.button("Resolve", icon=":material/check:"):
                change = {"status": "resolved"}
            if length := st.menu_button("Mute", list(MUTES), icon=":material/notifications_off:"):
                change = {"status": "muted", "for": MUTES[length]}
        if st.button("Pause task", icon=":material/pause:"):
            pausing.dialog(problem.task)
    if change:
        api.post(f"problems/{problem.id}", {"by": controls.BY, **change})
        st.rerun()


def _state(problem: Problem) -> str:
    return "recurred" if problem.recurred else problem.status


def _labels(problem: Problem) -> list[str]:
    return [f"{label.name}={label.value} ({label.runs:,})" for label in problem.labels]
