"""The Rules page: what rule stops them?"""

import streamlit as st

from tailstop_dashboard import api, links, widgets
from tailstop_dashboard.pages.rules import budgets, rules, suggestions, webhooks, yaml_editor

TABS = {"rules": rules, "budgets": budgets, "webhooks": webhooks, "suggestions": suggestions, "yaml": yaml_editor}
MAX_WARNINGS = 5


def show() -> None:
    state = api.get("config")
    tab = links.choice("tab", list(TABS))
    with st.container(horizontal=True, vertical_alignment="center"):
        links.switch("tab", list(TABS), list(st.query_params), lambda name: name.capitalize().replace("Yaml", "YAML"))
        widgets.quiet(f"Changes are written to {state['path']}, and apply at once.")
    if message := st.session_state.pop("saved", None):
        widgets.notice("green", message)
    if state["faults"]:
        widgets.notice(
            "red",
            "The file has faults, so its last good version is in force. Mend it under YAML.",
            "\n".join(state["faults"]),
        )
    warnings = st.container()  # filled last, so that the file can be edited even if the ledger is down
    TABS[tab].show(state)
    with warnings:
        _missing_labels()


def _missing_labels() -> None:
    messages = [missing["message"] for missing in api.get("rules/missing-labels")["missing"]]
    if len(messages) > MAX_WARNINGS:
        messages[MAX_WARNINGS:] = [f"`tailstop rules check` lists {len(messages) - MAX_WARNINGS:,} more."]
    if messages:
        widgets.notice("orange", "A missing label keeps these from applying.", "\n".join(messages))
