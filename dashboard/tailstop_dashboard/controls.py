"""What a person can decide: killing and resuming a run, and approving a tool call."""

import msgspec
import streamlit as st

from tailstop.client import run_path
from tailstop.core.approvals import Approval
from tailstop.core.format import plural
from tailstop.core.runs import RunSummary
from tailstop_dashboard import api, ceilings, clock, links, widgets

BY = "the dashboard"
APPROVALS_SHOWN = 5


@st.dialog("Kill this run?")
@api.errors_shown()
def kill(run: RunSummary) -> None:
    widgets.quiet(f"{run.task} · {run.id}")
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
def resume(run: RunSummary) -> None:
    used = ceilings.uses_of(run)[run.id]
    widgets.quiet(f"{run.task} · {run.id}")
    st.text("Its calls will be let through again. A ceiling that it has spent must be raised.")
    known = {use.ceiling: use for use in used}
    raised: dict[str, float | None] = {}
    with st.form("resume", border=False):
        with st.grid(2, min_column_width=150):
            for name in [name for name in ceilings.KINDS if name != "max_tool_calls" or name in known]:
                use = known.get(name)
                hit = run.hit_ceiling and use in used[:1]
                twice = float(f"{2 * max(use.most, use.spent):.2g}") if use and hit else None
                raised[name] = ceilings.number_input(name, twice, f"Now {use}" if use else "No change")
        reason = st.text_input("Reason", placeholder="Optional", max_chars=2000)
        if st.form_submit_button("Resume run", type="primary"):
            api.post(run_path(run.id, "resume"), {"by": BY, "reason": reason, **raised})
            st.rerun()


def approvals(run_id: str | None = None) -> None:
    """The tool calls that wait for a person, each with its arguments in full."""
    listed = api.get("approvals", run=run_id, status="pending", limit=1000)["approvals"]
    if not listed:
        return
    waiting = sorted(msgspec.convert(listed, list[Approval]), key=lambda approval: approval.requested_at)
    with st.card("Waiting for approval", caption="An approval covers these arguments only. No answer means no."):
        for approval in waiting[:APPROVALS_SHOWN]:
            _approval(approval, linked=run_id is None)
        if len(waiting) > APPROVALS_SHOWN:
            widgets.quiet(f"{plural(len(waiting) - APPROVALS_SHOWN, 'newer call')} will show as these are answered.")


def _approval(approval: Approval, linked: bool) -> None:
    about = [approval.task, approval.run_id, f"until {clock.moment(approval.expires_at)}"]
    if approval.cause == "unfinished":
        about.append(f"operation {approval.operation_id}")
    widgets.notice("orange", approval.question, " · ".join(about))
    st.code(approval.arguments, language="json", wrap_lines=True)
    with st.container(horizontal=True, vertical_alignment="center"):
        hint = "Reason (optional); the model reads it if you deny"
        reason = st.text_input(
            "Reason", key=f"reason-{approval.id}", placeholder=hint, max_chars=2000, label_visibility="collapsed"
        )
        for verb, icon in ("approve", ":material/check:"), ("deny", ":material/block:"):
            if st.button(verb.capitalize(), key=f"{verb}-{approval.id}", icon=icon):
                api.post(f"approvals/{approval.id}/{verb}", {"by": BY, "reason": reason})
                st.rerun()
        if linked:
            links.button("Open run", links.link("run", id=approval.run_id))
