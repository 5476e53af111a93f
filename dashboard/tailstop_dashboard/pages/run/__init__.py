"""Why is this run in the tail?"""

import streamlit as st

from tailstop.core.runs import Run
from tailstop_dashboard import api, approvals, blocks, decisions, links
from tailstop_dashboard.pages.run import header, pictures, steps, story

REFRESH_SECONDS = 3


def show() -> None:
    if not st.query_params.get("id"):
        links.follow("runs")
    run = api.run(st.query_params["id"])
    header.show(run)
    if run.status == "running":
        st.fragment(_live_body, run_every=REFRESH_SECONDS)(run.id)
    else:
        _body(run)


@api.errors_shown()
def _live_body(run_id: str) -> None:
    run = api.run(run_id)
    if run.status != "running":
        st.rerun()  # the buttons change with the status
    _body(run)


def _body(run: Run) -> None:
    state = decisions.states_of(run)[run.id]
    used = decisions.uses(run, state)
    view = {name: links.number(name) for name in ("first", "last", "step", "page") if name in st.query_params}
    fold = st.query_params.get("fold") != "False"
    drawn = api.get("charts/run", id=run.id, fold=fold, limit=steps.PAGE_SIZE, **view)
    task = api.get("charts/yardstick", id=run.id) or {}
    story.tell(run, state, drawn["series"], task)
    with st.container():
        approvals.show(run.id)
    story.figures(run, used, task)
    if not drawn["waterfall"]:
        blocks.quiet("This run has made no model call and no tool call so far.")
        return
    pictures.strip(run, drawn)
    with st.container():  # keeps the charts below in place when a step opens
        steps.chosen(run, drawn["steps"]["spans"])
    pictures.growth(run, drawn["series"], used, task)
    pictures.structure(run, drawn)
    steps.folded(run, drawn["steps"])
