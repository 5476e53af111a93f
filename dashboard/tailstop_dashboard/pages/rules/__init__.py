"""What rule stops them?"""

import streamlit as st

from tailstop_dashboard import api, blocks, links
from tailstop_dashboard.pages.rules import budgets, rules, suggestions, text, webhooks

TABS = {"rules": rules, "budgets": budgets, "webhooks": webhooks, "suggestions": suggestions, "yaml": text}


def show() -> None:
    state = api.get("config")
    tab = links.choice("tab", list(TABS))
    with st.container(horizontal=True, vertical_alignment="center"):
        links.switch("tab", list(TABS), list(st.query_params), lambda name: name.capitalize().replace("Yaml", "YAML"))
        blocks.quiet(f"Changes are written to {state['path']}, and apply at once.")
    if message := st.session_state.pop("saved", None):
        blocks.notice("green", message)
    if state["faults"]:
        blocks.notice(
            "red",
            "The file has faults, so its last good version is in force. Mend it under YAML.",
            "\n".join(state["faults"]),
        )
    TABS[tab].show(state)
