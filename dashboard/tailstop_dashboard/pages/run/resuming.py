"""The dialog that lifts a kill, and raises ceilings."""

import streamlit as st

from tailstop.client import run_path
from tailstop.core.runs import RunSummary
from tailstop_dashboard import api, ceilings, controls, widgets
from tailstop_dashboard.ceilings import CeilingUse


@st.dialog("Resume this run?")
@api.errors_shown()
def resume(run: RunSummary) -> None:
    breach = api.get("ceilings", id=run.id).get(run.id, {}).get("spent_ceiling")
    spent = CeilingUse(breach["setting"], breach["spent"], breach["most"]) if breach else None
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
    if fault := _fault(raised, {} if of_agent else _used(run), spent):
        widgets.notice("red", fault)
    else:
        api.post(run_path(run.id, "resume"), {"by": controls.BY, "reason": reason, **raised})
        st.rerun()


def _used(run: RunSummary) -> dict[str, float]:
    used: dict[str, float] = api.get("limits", id=run.id)[run.id]["spent"]
    return used


def _fault(raised: dict[str, float | None], used: dict[str, float], spent: CeilingUse | None) -> str:
    """A ceiling that the run has reached would only kill it again."""
    least = {name: used[name] for name in used if raised.get(name) is not None}
    if spent:
        least[spent.ceiling] = max(spent.most, spent.spent)
    for name, floor in least.items():
        if (raised[name] or 0) <= floor:
            return f"“{ceilings.KINDS[name][0]} at most” must be above {ceilings.amount(name, floor)}."
    return ""
