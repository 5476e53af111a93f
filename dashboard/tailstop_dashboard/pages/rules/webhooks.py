"""The list of webhooks, and the form of one."""

from typing import get_args
from urllib.parse import urlsplit

import streamlit as st

from tailstop.core.webhooks import EventType, Webhook
from tailstop_dashboard import api
from tailstop_dashboard.pages.rules.section import Section
from tailstop_dashboard.table import Cell, Column

FORMATS = ["standard", "slack"]


def show(state: api.Json) -> None:
    section = Section("webhooks", Webhook, state)
    if section.is_open():
        _editor(section)
        return

    def variable(name: str | None) -> Cell | str:
        if name in state["unset_variables"]:
            return Cell(f"${name}", "not set, so nothing is sent", tone="red")
        return f"${name}" if name else ""

    section.show_list(
        [
            Column("Name", lambda webhook: webhook.name, 220),
            # The path of a Slack address is its secret.
            Column("Host", lambda webhook: urlsplit(webhook.url).hostname or variable(webhook.url_env)),
            Column("Format", lambda webhook: webhook.format, 140),
            Column("Signed with", lambda webhook: variable(webhook.secret_env) or "not signed", 260),
        ],
        "Each gets every kill, resume and alert, unless a rule says whom to notify. Send a test from the Alerts page.",
    )


def _editor(section: Section[Webhook]) -> None:
    start = section.opened()
    with st.card("Edit the webhook" if section.editing else "New webhook", width=760):
        fields = section.name_and(start, "format", FORMATS)
        fields["url"] = section.typed(start, "url", "URL", "https://example.com/hook")
        hint = "For an address that is itself a secret, as Slack's are."
        fields["url_env"] = section.typed(start, "url_env", "Or a variable that holds the URL", "SLACK_URL", hint)
        hint = "The name of a variable in the collector's environment. The secret itself is never in the file."
        fields["secret_env"] = section.typed(
            start, "secret_env", "Variable with the signing secret", "ONCALL_SECRET", hint
        )
        events = st.multiselect(
            "Events", get_args(EventType), start.get("events"), **section.kept("events"), placeholder="Every event"
        )
        fields["events"] = events or None
        webhook = section.checked(fields) if fields["name"] and (fields["url"] or fields["url_env"]) else None
        with st.container(horizontal=True, vertical_alignment="center"):
            section.buttons(webhook)
