"""What every page shares: the navigation, the look, and the question for the token."""

import json
from collections.abc import Callable
from typing import NamedTuple

import streamlit as st
from streamlit.navigation.page import StreamlitPage

from tailstop.access import Access, Denied
from tailstop.client import ApiError
from tailstop.core.tokens import PREFIX
from tailstop.errors import TailstopError
from tailstop_dashboard import api, filters, links, widgets
from tailstop_dashboard.pages import alerts, problems, rules, run, runs, spend, tail


class Page(NamedTuple):
    show: Callable[[], None]
    title: str
    icon: str = ""  # a page without one is not in the navigation
    filtered: bool = False  # it shows `filters.bar`


# By path, in the navigation's order.
PAGES = {
    ".": Page(tail.show, "Tail", ":material/bar_chart:", filtered=True),
    "spend": Page(spend.show, "Spend", ":material/payments:", filtered=True),
    "runs": Page(runs.show, "Runs", ":material/list:", filtered=True),
    "run": Page(run.show, "Run"),
    "problems": Page(problems.show, "Problems", ":material/bug_report:", filtered=True),
    "rules": Page(rules.show, "Rules", ":material/rule:"),
    "alerts": Page(alerts.show, "Alerts", ":material/notifications:"),
}


def main(access: Access) -> None:
    st.set_page_config(page_icon=widgets.asset("icon.svg"), layout="wide")
    st.logo(widgets.asset("logo.svg"))
    st.html(f"<style>{widgets.asset('page.css')}</style>")
    page = _navigation()
    st.set_page_config(page_title=f"{page.title} · Tailstop")
    if not st.session_state.get("turned_away") and _may_read(access):
        with api.errors_shown():
            page.run()
    else:
        _sign_in()


def _navigation() -> StreamlitPage:
    pages = st.session_state["pages"] = {
        path: st.Page(
            page.show,
            title=page.title,
            icon=page.icon or None,
            url_path=None if path == "." else path,
            default=path == ".",
            visibility="visible" if page.icon else "hidden",
        )
        for path, page in PAGES.items()
    }
    chosen = st.navigation(list(pages.values()), position="top")
    links.arrive(chosen.url_path or ".")
    filtered = [path for path, page in PAGES.items() if page.filtered]
    script = f"{widgets.asset('navigation.js')} followLinks({json.dumps(filtered)}, {json.dumps(filters.CARRIED)});"
    st.html(f"<script>{script}</script>", unsafe_allow_javascript=True)
    return chosen


def _may_read(access: Access) -> bool:
    """The dashboard checks the token itself. Otherwise it would expose a collector with no tokens to the network."""
    secret = st.session_state.get("token", "")
    try:
        role = api.get("me")["role"] if secret.startswith(PREFIX) else access.caller(secret).role
    except (Denied, ApiError):
        return False
    except TailstopError as error:
        widgets.notice("red", widgets.sentence(str(error)))
        st.stop()
    return bool(role != "agent")


def _sign_in() -> None:
    def keep() -> None:
        token = st.session_state.pop("typed_token").strip()
        st.session_state.update(token=token, turned_away=not (token.isascii() and token.isprintable()))

    with st.container(horizontal_alignment="center"), st.form("sign-in", width=440, clear_on_submit=True):
        widgets.heading(
            "Sign in",
            "An admin's or a reader's personal token works too. It is kept until you close or reload this tab.",
        )
        st.text_input("Admin token", type="password", key="typed_token", autocomplete="off")
        if st.session_state.get("token"):
            widgets.notice("red", "That is not the admin token, nor a valid token of an admin or a reader.")
        st.form_submit_button("Sign in", type="primary", on_click=keep)
