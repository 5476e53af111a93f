"""The filters that pages share. Their names in the URL are the API's own."""

import shlex
import time
from datetime import UTC, datetime, timedelta

import streamlit as st

from tailstop.coding_clis import CLIS
from tailstop_dashboard import api, clock, links, widgets
from tailstop_dashboard.links import Query

ALL_TIME = "all"
PERIODS = {
    "15m": "Last 15 minutes",
    "1h": "Last hour",
    "6h": "Last 6 hours",
    "24h": "Last 24 hours",
    "7d": "Last 7 days",
    "30d": "Last 30 days",
    ALL_TIME: "All time",
}
CHOICES_KEPT_SECONDS = 20

FIRST_TRACE = """\
# Run a program of yours as one run, with a ceiling.
tailstop run --max-usd 5 -- python agent.py

# Or send spans from anything that speaks OpenTelemetry.
export OTEL_EXPORTER_OTLP_ENDPOINT={url}

# Or stop this Tailstop, and watch simulated agents go wrong on data of their own.
tailstop demo"""


def choices() -> api.Json:
    fetched_at, known = st.session_state.get("choices", (0, None))
    if not known or not known["newest"] or time.monotonic() - fetched_at > CHOICES_KEPT_SECONDS:
        known = api.get("charts/choices")
        st.session_state["choices"] = time.monotonic(), known
    return dict(known)


def store_is_empty() -> bool:
    """With an empty store, this also shows how to send the first trace, and reloads when it comes."""
    if choices()["newest"]:
        return False
    widgets.heading("No runs yet", "This page fills as soon as the first one arrives.")
    _offer_session_logs()
    st.code(FIRST_TRACE.format(url=api.client().url), language="bash")
    _await_first_run()
    return True


def _offer_session_logs() -> None:
    if found := {cli.title: folder for cli in CLIS if (folder := cli.logs_path())}:
        about = f"# This machine has sessions of {' and '.join(found)}. Import them; prompts and code stay out."
        st.code(f"{about}\ntailstop import {shlex.join(map(str, found.values()))}", language="bash")


def recent_period() -> str:
    """The last day, unless that would leave the page empty."""
    newest = choices()["newest"]
    return "24h" if newest and datetime.now(UTC) - datetime.fromisoformat(newest) < timedelta(hours=12) else ALL_TIME


def show(default_period: str) -> Query:
    """Adds the filters for time, task, model and label to a horizontal container, and gives the API's query."""
    since = st.query_params.get("since", default_period)
    options = dict.fromkeys([*PERIODS, since])
    st.selectbox(
        "Period",
        options,
        format_func=_period,
        accept_new_options=True,
        width=190,
        **links.bound("since", since, resets=("page", "until", "pick")),
    )
    task, model = one_of("task", "Task", choices()["tasks"]), one_of("model", "Model", choices()["models"])
    labels = st.query_params.get_all("label")
    st.multiselect(
        "Label",
        dict.fromkeys([*choices()["labels"], *labels]),
        placeholder="Any label",
        accept_new_options=True,
        select_all=False,
        **links.bound("label", labels),
    )
    until = st.query_params.get("until")
    return {
        "since": None if since == ALL_TIME else since,
        "until": until,
        "task": task,
        "model": model,
        "label": labels,
    }


def one_of(name: str, label: str, options: list[str], placeholder: str = "", *, typed: bool = True) -> str | None:
    value = st.query_params.get(name) or None
    st.selectbox(
        label,
        dict.fromkeys([*options, value] if value else options),
        index=None,
        placeholder=placeholder or f"Any {label.lower()}",
        accept_new_options=typed,
        **links.bound(name, value),
    )
    return value


def shared(query: Query) -> Query:
    """The query as another page's URL needs it, where no `since` would mean that page's default."""
    return query | {"since": query.get("since") or ALL_TIME}


def _period(since: str) -> str:
    if since in PERIODS:
        return PERIODS[since]
    try:
        start = clock.moment(datetime.fromisoformat(since))
        until = st.query_params.get("until")
        return f"{start} to {clock.moment(datetime.fromisoformat(until))}" if until else f"Since {start}"
    except (ValueError, OverflowError):
        return f"Last {since}"


@st.fragment(run_every=2)
@api.errors_shown()
def _await_first_run() -> None:
    if choices()["newest"]:
        st.rerun()
