"""What the run is, and what can be done about it."""

import math
from urllib.parse import parse_qs

import streamlit as st

from tailstop.client import run_path
from tailstop.core.runs import Run
from tailstop_dashboard import api, blocks, clock, decisions, links, run_columns

NEARBY = 10  # how far a run may have moved in a live list and still be found
LIST_QUERY = ("task", "status", "model", "session", "rule", "label", "since", "until", "search", "where", "order")


def show(run: Run) -> None:
    about = [run.id, clock.moment(run.started_at), *run.models[:3], *map("=".join, run.labels.items())]
    about += [f"session {run.session}"] if run.session else []
    badges = [run_columns.badge(run)]
    badges += [
        ("orange", text) for text, holds in [("looped", run.looped), ("hit a ceiling", run.hit_ceiling)] if holds
    ]
    with st.container(horizontal=True):
        blocks.heading(run.task, " · ".join(about), badges)
        with st.container(horizontal=True, width="content", gap="xsmall"):
            _outcome(run)
            if run.status == "killed" and st.button("Resume", icon=":material/play_arrow:"):
                decisions.resume(run)
            if run.status in ("running", "abandoned") and st.button("Kill", icon=":material/stop:"):
                decisions.kill(run)
            _neighbours(run)


def _outcome(run: Run) -> None:
    key = f"outcome-{run.id}-{run.outcome}"
    options = {"success": ":material/thumb_up: Success", "failure": ":material/thumb_down: Failure"}
    outcome = st.segmented_control(
        "Outcome",
        options,
        default=run.outcome,
        format_func=options.__getitem__,
        key=key,
        required=True,
        size="large",
        label_visibility="collapsed",
    )
    if outcome and outcome != run.outcome:
        api.post(run_path(run.id, "outcome"), {"outcome": outcome})
        st.rerun()


def _neighbours(run: Run) -> None:
    if "list" not in st.query_params:
        return
    listed = {name: values for name, values in parse_qs(st.query_params["list"]).items() if name in LIST_QUERY}
    at = links.number("at", 0, least=0)
    start = max(0, at - NEARBY)
    _, nearby = api.runs(**listed, offset=start, limit=2 * NEARBY + 1)
    ids = [other.id for other in nearby]
    # A run that has left the list, as a killed one leaves the running, has given its place to the next.
    place = ids.index(run.id) if run.id in ids else at - start - 0.5
    before, after = math.ceil(place) - 1, math.floor(place) + 1
    if st.button("Previous", icon=":material/chevron_left:", disabled=not 0 <= before < len(ids)):
        links.follow(run_columns.link_to(ids[before], listed, start + before))
    if st.button("Next", icon=":material/chevron_right:", icon_position="right", disabled=after >= len(ids)):
        links.follow(run_columns.link_to(ids[after], listed, start + after))
