"""The whole file, as YAML."""

import difflib

import streamlit as st

from tailstop_dashboard import api, widgets
from tailstop_dashboard.pages.rules import backtest
from tailstop_dashboard.pages.rules.section import save

EXAMPLE = """\
rules:
  - {name: far-in-the-tail, when: "steps > 1.5 * p99(steps)", then: kill}
budgets:
  - {name: ticket, per: run, max_usd: 0.50}"""


def show(state: api.Json) -> None:
    typed = st.session_state.get("yaml")
    opened = st.session_state.get("yaml_opened", state)
    if typed is None or (opened["version"] != state["version"] and typed in (state["text"], opened["text"])):
        _load(state)  # no typing is lost by this
    opened = st.session_state["yaml_opened"]
    text = st.text_area(
        "tailstop.yaml",
        key="yaml",
        persist_state="session",
        height=400,
        placeholder=EXAMPLE,
        label_visibility="collapsed",
    )
    faults = api.post("config/check", {"text": text})["faults"]
    if faults and text != state["text"]:
        widgets.notice("orange", "This cannot be saved yet.", "\n".join(faults))
    overtaken = state["version"] != opened["version"]
    if overtaken:
        widgets.notice(
            "orange",
            "Someone else has changed the file since you opened it, so yours cannot be saved over it.",
            "Copy your changes, and load theirs. This is what they changed:",
        )
        st.code(changes(opened["text"], state["text"]), language="diff", wrap_lines=True)
    with st.container(horizontal=True, vertical_alignment="center"):
        report = backtest.button(None if faults else text)
        # Not disabled while the text is faulty or unchanged: the click is what hands over the latest typing.
        if st.button("Save", type="primary" if report else "secondary", disabled=overtaken) and not faults:
            save(text, opened["version"], "Saved the file.", "rules")
        st.button("Load theirs" if overtaken else "Discard changes", on_click=_load, args=[state], type="tertiary")
    if report:
        backtest.show(report)


def changes(before: str, after: str) -> str:
    return "\n".join(list(difflib.unified_diff(before.splitlines(), after.splitlines(), lineterm="", n=1))[2:])


def _load(state: api.Json) -> None:
    st.session_state.update(yaml=state["text"], yaml_opened=state)
