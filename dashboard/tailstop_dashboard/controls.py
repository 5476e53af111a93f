"""What a person can decide: killing and resuming a run, and approving a tool call."""

import time
from dataclasses import dataclass, field

import msgspec
import streamlit as st
from msgspec import structs

from tailstop.client import ApiError, run_path
from tailstop.core.approvals import Approval
from tailstop.core.format import plural
from tailstop.core.runs import RunSummary
from tailstop.errors import TailstopError
from tailstop_dashboard import api, ceilings, clock, links, widgets

BY = "the dashboard"
APPROVALS_SHOWN = 5
AWAY_SECONDS = 90  # longer than a background tab waits between refreshes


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
            _check_unchanged(run)
            api.post(run_path(run.id, "kill"), {"by": BY, "reason": reason})
            st.rerun()


@st.dialog("Resume this run?")
@api.errors_shown()
def resume(run: RunSummary) -> None:
    breach = api.get("ceilings", id=run.id).get(run.id, {}).get("spent_ceiling")
    spent = ceilings.CeilingUse(breach["setting"], breach["spent"], breach["most"]) if breach else None
    of_agent = bool(breach and breach["of_agent"])  # new ceilings then go to that agent
    known = {} if of_agent else {use.ceiling: use for use in ceilings.uses_of(run)[run.id]}
    known |= {spent.ceiling: spent} if spent else {}
    widgets.quiet(f"{run.task} · {run.id}")
    whose = "One of its agents has spent a ceiling of its own" if of_agent else "It has spent a ceiling"
    st.text("Its calls will be let through again." + (f" {whose}: {spent}." if spent else ""))
    raised: dict[str, float | None] = {}
    with st.form("resume", border=False):
        with st.grid(2, min_column_width=150):
            for name in [name for name in ceilings.KINDS if name != "max_tool_calls" or name in known]:
                use, key = known.get(name), f"resume-{run.id}-{name}"
                if use and use is spent:  # not as the field's default, which would come back when it is cleared
                    twice = float(f"{2 * max(use.most, use.spent):.2g}")
                    st.session_state.setdefault(key, int(twice) if name in ceilings.UNITS else twice)
                raised[name] = ceilings.number_input(name, None, f"Now {use}" if use else "No change", key)
        reason = st.text_input("Reason", placeholder="Optional", max_chars=2000)
        if not st.form_submit_button("Resume run", type="primary"):
            return
    used = {} if of_agent else api.get("limits", id=run.id)[run.id]["spent"]
    for name, value in raised.items():
        if value is not None and name in used and value <= used[name]:  # it would only be killed again
            widgets.notice(
                "red", f"{_field(name)} must be above the {ceilings.amount(name, used[name])} that it has used."
            )
            return
    try:
        api.post(run_path(run.id, "resume"), {"by": BY, "reason": reason, **raised})
    except ApiError as error:
        raise ApiError(error.status, _with_field_names(str(error))) from error
    st.rerun()


def _field(name: str) -> str:
    return f"“{ceilings.KINDS[name][0]} at most”"


def _with_field_names(refusal: str) -> str:
    """The ledger names the command's options."""
    for name in ceilings.KINDS:
        refusal = refusal.replace("--" + name.replace("_", "-"), _field(name))
    return refusal


def _check_unchanged(seen: RunSummary) -> None:
    """A kill would mark a run that has meanwhile ended well as killed and escalated, for good."""
    now = api.run(seen.id)
    if now.kill:
        raise TailstopError(f"This run has already been killed: {now.kill.reason}")
    if now.ended and (not seen.ended or now.updated_at != seen.updated_at):
        raise TailstopError(f"This run has ended ({now.status}), so it was not killed.")


@dataclass
class _Queue:
    """The calls that this viewer has been shown, in their order on the page.

    An answered call keeps its place until the viewer clears it. If it left, the next one would slide under the pointer.
    """

    calls: dict[str, Approval] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)  # by call, why this viewer's answer was not taken
    drawn_at: float = 0

    def update(self, pending: list[Approval]) -> int:
        """Gives the number of pending calls that are not shown yet."""
        ids = {approval.id for approval in pending}
        for run_id in {call.run_id for call in self.calls.values() if call.status == "pending" and call.id not in ids}:
            known = {approval.id: approval for approval in _listed(run=run_id)}
            for call in [call for call in self.calls.values() if call.run_id == run_id]:
                self.calls[call.id] = known.get(call.id) or structs.replace(call, status="withdrawn")
        new = [approval for approval in pending if approval.id not in self.calls]
        room = max(0, APPROVALS_SHOWN - len(ids & self.calls.keys()))
        self.calls |= {approval.id: approval for approval in new[:room]}
        self.drawn_at = time.monotonic()
        return len(new[room:])

    def answer(self, approval_id: str, verb: str) -> None:
        decision = {"by": BY, "reason": st.session_state.get(f"reason-{approval_id}", "")}
        try:
            self.calls[approval_id] = msgspec.convert(api.post(f"approvals/{approval_id}/{verb}", decision), Approval)
            self.faults.pop(approval_id, None)
        except TailstopError as error:
            self.faults[approval_id] = str(error)

    def clear(self) -> None:
        self.calls = {key: call for key, call in self.calls.items() if call.status == "pending"}


def _listed(**query: str | None) -> list[Approval]:
    """Oldest first."""
    listed = msgspec.convert(api.get("approvals", **query, limit=1000)["approvals"], list[Approval])
    return sorted(listed, key=lambda approval: approval.requested_at)


def approvals(run_id: str | None = None) -> None:
    """The tool calls that wait for a person, each with its arguments in full."""
    queue: _Queue = st.session_state.setdefault(f"approvals-{run_id}", _Queue())
    if time.monotonic() - queue.drawn_at > AWAY_SECONDS:
        queue.clear()
    hidden = queue.update(_listed(run=run_id, status="pending"))
    if not queue.calls:
        return
    states = api.get("ceilings", id=list({call.run_id for call in queue.calls.values()}))
    with st.card(
        "Waiting for approval", caption="An approval covers these arguments only. No answer means no."
    ) as card:
        unanswered = all(call.status == "pending" for call in queue.calls.values())
        card.header_extras.button("Clear answered", on_click=queue.clear, type="tertiary", disabled=unanswered)
        for call in queue.calls.values():
            _approval(queue, call, killed=bool(states.get(call.run_id, {}).get("kill")), linked=run_id is None)
        if hidden:
            widgets.quiet(f"{plural(hidden, 'newer call')} will show as these are answered.")


def _approval(queue: _Queue, approval: Approval, *, killed: bool, linked: bool) -> None:
    about = [approval.task, approval.run_id, f"until {clock.moment(approval.expires_at)}"]
    if approval.cause == "unfinished":
        about.append(f"operation {approval.operation_id}")
    waits, fault = approval.status == "pending", queue.faults.get(approval.id)
    widgets.notice("orange" if waits and not killed else "gray", approval.question, " · ".join(about))
    st.code(approval.arguments, language="json", wrap_lines=True)
    with st.container(horizontal=True, vertical_alignment="center"):
        if not waits:
            by = approval.by and f" by {approval.by}"
            result = f"{approval.tool} was {'already ' * bool(fault)}{approval.status}{by}."
            tone: widgets.Tone = "red" if fault else "green" if approval.status == "approved" else "gray"
            widgets.result(tone, f"Your answer came too late: {result}" if fault else result)
        elif killed or fault:
            widgets.result("red", widgets.sentence(fault or "Its run was killed, so this call cannot be approved."))
        else:
            hint = "Reason (optional); the model reads it if you deny"
            key = f"reason-{approval.id}"
            st.text_input("Reason", key=key, placeholder=hint, max_chars=2000, label_visibility="collapsed")
        for verb, icon in ("approve", ":material/check:"), ("deny", ":material/block:"):
            st.button(
                verb.capitalize(),
                key=f"{verb}-{approval.id}",
                icon=icon,
                disabled=not waits or (killed and verb == "approve"),
                on_click=queue.answer,
                args=[approval.id, verb],
            )
        if linked:
            links.button("Open run", links.link("run", id=approval.run_id))
