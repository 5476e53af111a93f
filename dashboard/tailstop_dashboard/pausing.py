"""What is paused, and the buttons that start and end a pause."""

import glob
from urllib.parse import quote

import msgspec
import streamlit as st

from tailstop.core.pauses import Pause
from tailstop_dashboard import api, clock, controls, filters, widgets
from tailstop_dashboard.table import Cell, Column, paged

ROWS = 5
LENGTHS = {"30 minutes": "30m", "1 hour": "1h", "8 hours": "8h", "1 day": "1d", "Until it is ended": None}


def card() -> None:
    pauses = msgspec.convert(api.get("pauses")["pauses"], list[Pause])
    shown: list[Column[Pause]] = [
        Column("What", lambda pause: Cell(pause.subject, pause.id), 280),
        Column("Why", lambda pause: pause.reason, wrap=True),
        Column("By", lambda pause: pause.by, 170),
        Column("Until", lambda pause: clock.moment(pause.until) if pause.until else "it is ended", 190),
        Column("", lambda pause: Cell("Unpause", action=pause.id), 100),
    ]
    about = "These runs' calls are refused. None is killed." if pauses else "Nothing is paused."
    with st.card("Pauses", caption=about) as box:
        if box.header_extras.button("Pause…", icon=":material/pause:"):
            dialog()
        if pauses and (pause_id := paged("pauses", pauses, shown, ROWS)):
            api.post(f"pauses/{quote(pause_id, safe='')}/end", {"by": controls.BY})
            st.rerun()


@st.dialog("Pause runs")
@api.errors_shown()
def dialog(task: str | None = None) -> None:
    known = filters.choices()
    widgets.quiet("Guards refuse the calls of each run that matches all of these. A run with no guard goes on.")
    with st.form("pause", border=False):
        tasks = list(dict.fromkeys([*([task] if task else []), *known["tasks"]]))
        task = st.selectbox("Task", tasks, 0 if task else None, placeholder="Any task", accept_new_options=True)
        label = st.selectbox("Label", known["labels"], None, placeholder="Any, or name=value", accept_new_options=True)
        session = st.text_input("Session", placeholder="Any session").strip()
        everything = st.checkbox("Pause everything")
        length = st.selectbox("For", list(LENGTHS), 1)
        reason = st.text_input("Reason", placeholder="Optional", max_chars=2000)
        if not st.form_submit_button("Pause", type="primary"):
            return
    name, _, value = (label or "").partition("=")
    if label and not (name and value):
        widgets.notice("red", f'The label "{label}" needs the form name=value.')
        return
    # A name from a trace is no pattern. One that was typed may be.
    labels = {name: glob.escape(value) if label in known["labels"] else value} if label else {}
    chosen = {"task": glob.escape(task) if task in tasks else task, "labels": labels, "session": session or None}
    api.post("pauses", {**chosen, "all": everything, "for": LENGTHS[length], "by": controls.BY, "reason": reason})
    st.rerun()
