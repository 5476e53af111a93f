"""Why is this run in the tail?"""

import streamlit as st

from tailstop.core.runs import Run
from tailstop_dashboard import api, blocks, decisions, links
from tailstop_dashboard.pages.run import header, pictures, steps

REFRESH_SECONDS = 3


def show() -> None:
    run_id = st.query_params.get("id")
    if not run_id:
        links.follow("runs")
        return
    run = api.run(run_id)
    state = api.get("ceilings", id=run_id).get(run_id)
    used = decisions.uses(run, state)
    header.title(run, used)
    if run.status == "running":
        st.fragment(_body, run_every=REFRESH_SECONDS)(run_id, run.status)
    else:
        _body(run_id, run.status)


@api.errors_shown()
def _body(run_id: str, status: str) -> None:
    run = api.run(run_id)
    if run.status != status:
        st.rerun()  # the buttons change with the status
    state = api.get("ceilings", id=run_id).get(run_id)
    used = decisions.uses(run, state)
    drawn = _drawn(run)
    header.story(run, state)
    header.figures(run, used, drawn["task"])
    if not drawn["strip"]:
        blocks.quiet("This run has made no model call and no tool call so far.")
        return
    pictures.strip(run, drawn)
    steps.chosen(run, drawn["steps"]["spans"])
    pictures.growth(run, drawn, used)
    pictures.structure(drawn)
    steps.folded(run, drawn["steps"])


def _drawn(run: Run) -> api.Json:
    view = {name: links.number(name) for name in ("first", "last", "step", "page") if name in st.query_params}
    answer: api.Json = api.get("charts/run", id=run.id, fold=st.query_params.get("fold") != "False", **view)
    return answer
