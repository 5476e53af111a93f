"""The tool calls that wait for a person, each with its arguments in full."""

import msgspec
import streamlit as st

from tailstop.core.approvals import Approval
from tailstop.core.format import plural
from tailstop_dashboard import api, blocks, clock, decisions, links

SHOWN = 5


def show(run_id: str | None = None) -> None:
    listed = api.get("approvals", run=run_id, status="pending", limit=1000)["approvals"]
    if not listed:
        return
    waiting = sorted(msgspec.convert(listed, list[Approval]), key=lambda approval: approval.requested_at)
    with st.card("Waiting for approval", caption="An approval covers these arguments only. No answer means no."):
        for approval in waiting[:SHOWN]:
            _one(approval, linked=run_id is None)
        if len(waiting) > SHOWN:
            blocks.quiet(f"{plural(len(waiting) - SHOWN, 'newer call')} will show as these are answered.")


def _one(approval: Approval, linked: bool) -> None:
    about = [approval.task, approval.run_id, f"until {clock.moment(approval.expires_at)}"]
    about += [f"operation {approval.operation_id}"] * (approval.cause == "unfinished")
    blocks.notice("orange", approval.question, " · ".join(about))
    st.code(approval.arguments, language="json", wrap_lines=True)
    with st.container(horizontal=True, vertical_alignment="center"):
        hint = "Reason (optional); the model reads it if you deny"
        reason = st.text_input(
            "Reason", key=f"reason-{approval.id}", placeholder=hint, max_chars=2000, label_visibility="collapsed"
        )
        for verb, icon in ("approve", ":material/check:"), ("deny", ":material/block:"):
            if st.button(verb.capitalize(), key=f"{verb}-{approval.id}", icon=icon):
                api.post(f"approvals/{approval.id}/{verb}", {"by": decisions.BY, "reason": reason})
                st.rerun()
        if linked:
            links.button("Open run", links.link("run", id=approval.run_id))
