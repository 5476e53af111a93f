"""The list of webhooks, and the form of one."""

from typing import get_args
from urllib.parse import urlsplit

import streamlit as st

from tailstop.core.webhooks import EventType, Webhook
from tailstop_dashboard import api
from tailstop_dashboard.pages.rules.editing import Section
from tailstop_dashboard.table import Column

FORMATS = ["standard", "slack"]


def show(state: api.Json) -> None:
    section = Section("webhooks", Webhook, state)
    if section.is_open():
        _editor(section)
        return
    section.show_list(
        [
            Column("Name", lambda webhook: webhook.name, 220),
            # The path of a Slack address is its secret.
            Column("Host", lambda webhook: urlsplit(webhook.url).hostname or f"${webhook.url_env}"),
            Column("Format", lambda webhook: webhook.format, 140),
            Column(
                "Signed with", lambda webhook: f"${webhook.secret_env}" if webhook.secret_env else "not signed", 260
            ),
        ],
        "Each gets every kill, resume and alert, unless a rule says whom to notify. Send a test from the Alerts page.",
    )


def _editor(section: Section[Webhook]) -> None:
    start, key = section.opened(), section.key
    with st.card("Edit the webhook" if section.editing else "New webhook", width=760):
        left, right = st.columns(2)
        fields = {
            "name": left.text_input("Name", start.get("name", ""), key=key("name")).strip(),
            "format": right.segmented_control(
                "Format",
                FORMATS,
                default=start.get("format", "standard"),
                required=True,
                format_func=str.capitalize,
                key=key("format"),
            ),
            "url": st.text_input(
                "URL", start.get("url", ""), key=key("url"), placeholder="https://example.com/hook"
            ).strip(),
            "url_env": st.text_input(
                "Or a variable that holds the URL",
                start.get("url_env", ""),
                key=key("url_env"),
                placeholder="SLACK_URL",
                help="For an address that is itself a secret, as Slack's are.",
            ).strip(),
            "events": st.multiselect(
                "Events", get_args(EventType), start.get("events"), key=key("events"), placeholder="Every event"
            )
            or None,
            "secret_env": st.text_input(
                "Variable that holds the signing secret",
                start.get("secret_env", ""),
                key=key("secret_env"),
                placeholder="ONCALL_SECRET",
                help="The name of a variable in the collector's environment. The secret itself is never in the file.",
            ).strip(),
        }
        webhook = section.checked(fields) if fields["name"] and (fields["url"] or fields["url_env"]) else None
        with st.container(horizontal=True, vertical_alignment="center"):
            section.buttons(webhook)
