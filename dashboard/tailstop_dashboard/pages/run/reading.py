"""The Run page's transcript, its comparison with another run, and its snapshot. `assets/transcript.js` draws them."""

import json
from typing import Any
from urllib.parse import quote

import msgspec
import streamlit as st

from tailstop.client import ApiError, run_path
from tailstop.core.format import cost_of, duration, plural, status_of
from tailstop.core.runs import RunSummary
from tailstop.core.transcript import CAPTURE_ADVICE, Agent, Comparison, Row, Snapshot, Transcript
from tailstop_dashboard import api, links, widgets

USUAL = "usual"
LAST_PAGE = 10**9
VIEW = {"id", "step", "span", "page", "search", "agent", "fold", "versus", "list", "at"}  # what the script may change


@st.fragment
@api.errors_shown()
def card(run: RunSummary) -> None:
    """A fragment, so that opening a step does not draw the charts again."""
    if st.query_params.get("id") != run.id:  # a step of the other run was opened
        st.rerun()
    versus = st.query_params.get("versus")
    with st.card("Comparison" if versus else "Transcript") as frame:
        view = {"versus": None if versus else USUAL, "page": None, "step": None}
        label = "Back to the transcript" if versus else "Compare with a usual run"
        frame.header_extras.button(label, on_click=links.change, kwargs=view, icon=":material/compare_arrows:")
        if versus:
            _comparison(run, versus)
        else:
            _transcript(run)


def snapshot(run: RunSummary) -> None:
    try:
        saved = api.get(run_path(run.id, "snapshot")) if run.kill else None
    except ApiError as error:
        if error.status != 403:
            raise
        return
    if saved and msgspec.convert(saved, Snapshot).messages:
        with st.expander("The last messages before the kill, from its snapshot"):
            _draw("snapshot", saved)


def _transcript(run: RunSummary) -> None:
    step, page, search = links.number("step", 0), links.number("page", 0), st.query_params.get("search", "").strip()
    agent = links.number("agent", 0, least=0) if "agent" in st.query_params else None
    view = {"search": search, "agent": agent, "fold": st.query_params.get("fold") != "False"}
    if run.status == "running":
        st.session_state["watched"] = run.id  # so that the page stays at its end when it ends
    if st.session_state.get("watched") == run.id and not (step or page or search):
        page = LAST_PAGE
    read = msgspec.convert(
        api.get(run_path(run.id, "transcript"), step=step or None, page=page or None, **view), Transcript
    )
    if read.rows and not read.has_text:
        widgets.quiet(CAPTURE_ADVICE)
    worded = {
        "rows": list(map(_row, read.rows)),
        "turns": [msgspec.to_builtins(turn) | {"figures": turn.figures} for turn in read.turns],
        "agents": [_agent(agent, read.agents) for agent in read.agents],
    }
    _draw("transcript", msgspec.to_builtins(read) | worded | view | {"id": run.id, "step": step, "raw": _raw(run)})


def _comparison(run: RunSummary, versus: str) -> None:
    typed = links.bound("versus", "" if versus == USUAL else versus)
    typed["on_change"] = lambda: links.change(versus=st.session_state[typed["key"]].strip() or USUAL, page=None)
    st.text_input("Other run", placeholder="Another run's id", label_visibility="collapsed", width=340, **typed)
    query = {"versus": "" if versus == USUAL else versus, "page": links.number("page", 0) or None}
    if not (found := api.get(run_path(run.id, "comparison"), **query)):
        widgets.quiet("No other run of this task has finished well. Give a run's id to compare with that one.")
        return
    compared = msgspec.convert(found, Comparison)
    widgets.notice("gray", compared.summary)
    pairs = [
        {"left": one.left and _row(one.left), "right": one.right and _row(one.right)}
        | {"match": one.match, "sign": one.sign}
        for one in compared.pairs
    ]
    titles = [
        ("This run", _about(run)),
        ("A usual run" if versus == USUAL else "The other run", _about(compared.other)),
    ]
    _draw("comparison", found | {"id": run.id, "pairs": pairs, "titles": titles})


def _about(run: RunSummary) -> str:
    return " · ".join([run.id, status_of(run), plural(run.steps, "step"), cost_of(run), duration(run.seconds)])


def _row(row: Row) -> api.Json:
    calls = [
        msgspec.to_builtins(call) | {"figures": call.figures, "started": _since_start(call.start_seconds)}
        for call in row.calls
    ]
    worded = {"label": row.label, "cost": row.cost, "figures": row.figures, "started": _since_start(row.start_seconds)}
    return dict(msgspec.to_builtins(row), **worded, calls=calls)


def _since_start(seconds: float) -> str:
    return f"{duration(seconds)} into the run"


def _agent(agent: Agent, agents: list[Agent]) -> api.Json:
    parent = None if agent.parent is None else agents[agent.parent].name
    about = f"{agent.name}, {'handed the work' if agent.handoff else 'started'} by {parent}" if parent else agent.name
    return dict(msgspec.to_builtins(agent), figures=agent.figures, about=about)


def _raw(run: RunSummary) -> api.Json | None:
    if not (span_id := st.query_params.get("span")):
        return None
    detail = api.get(run_path(run.id, "spans", quote(span_id, safe="")))
    shown = {name: detail[name] for name in ("name", "span_id", "attributes", "resource", "events")}
    return {"span_id": span_id, "text": json.dumps(shown)}


def _draw(kind: str, data: dict[str, Any]) -> None:
    def change_view() -> None:
        asked = st.session_state[kind].get("view") or {}
        links.change(**{name: value for name, value in asked.items() if name in VIEW})

    script, style = widgets.asset("transcript.js"), widgets.asset("transcript.css")
    mount = st.components.v2.component("transcript", js=script, css=style)
    mount(key=kind, data={**data, "kind": kind}, on_view_change=change_view)
