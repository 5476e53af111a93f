"""What every page shares: the navigation, the look, and the question for the token."""

import streamlit as st

from tailstop.access import Access, Denied
from tailstop_dashboard import api, widgets
from tailstop_dashboard.pages import alerts, rules, run, runs, tail


def main(access: Access) -> None:
    st.set_page_config(page_icon=widgets.asset("icon.svg"), layout="wide")
    st.logo(widgets.asset("logo.svg"))
    st.html(f"<style>{widgets.asset('page.css')}</style>")
    pages = st.session_state["pages"] = {
        ".": st.Page(tail.show, title="Tail", icon=":material/bar_chart:", default=True),
        "runs": st.Page(runs.show, title="Runs", icon=":material/list:", url_path="runs"),
        "run": st.Page(run.show, title="Run", url_path="run", visibility="hidden"),
        "rules": st.Page(rules.show, title="Rules", icon=":material/rule:", url_path="rules"),
        "alerts": st.Page(alerts.show, title="Alerts", icon=":material/notifications:", url_path="alerts"),
    }
    page = st.navigation(list(pages.values()), position="top")
    st.set_page_config(page_title=f"{page.title} · Tailstop")
    if _is_admin(access) and not st.session_state.get("turned_away"):
        with api.errors_shown():
            page.run()
    else:
        _sign_in()


def _is_admin(access: Access) -> bool:
    """The dashboard checks the token itself. Otherwise it would expose a collector with no tokens to the network."""
    try:
        return access.role(st.session_state.get("token")) == "admin"
    except Denied:
        return False


def _sign_in() -> None:
    def keep() -> None:
        token = st.session_state.pop("typed_token").strip()
        st.session_state.update(token=token, turned_away=not (token.isascii() and token.isprintable()))

    with st.container(horizontal_alignment="center"), st.form("sign-in", width=440, clear_on_submit=True):
        widgets.heading("Sign in", "The token is kept until you close or reload this tab.")
        st.text_input("Admin token", type="password", key="typed_token", autocomplete="off")
        if st.session_state.get("token"):
            widgets.notice("red", "That is not the admin token.")
        st.form_submit_button("Sign in", type="primary", on_click=keep)
